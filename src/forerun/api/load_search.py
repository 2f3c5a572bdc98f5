"""Finds the highest rate, or the most clients, at which a server keeps its budgets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from forerun.api.budgets import Budget, Check
from forerun.api.query import Query
from forerun.api.remedies import suggest_remedies
from forerun.data.costs import CAPACITY
from forerun.errors import ForerunError
from forerun.results.load_fit import LoadFit
from forerun.results.prediction import Prediction
from forerun.workloads.core.settings import LOADS, Settings, flag_name

RATE, CONCURRENCY = "rate", "concurrency"
_LIGHTEST_SHARE = 0.001  # of the highest rate: hardly any request then meets another
_RATE_PRECISION = 1.015
_DIGITS = 3


def find_load(query: Query, settings: Settings, setting: str, budgets: Sequence[Budget]) -> LoadFit:
    """Find the highest load that keeps the budgets. `settings` hold a load of 1, in place of the one to find."""
    captured = query.capture(settings)

    @cache
    def answer_at(load: float) -> Prediction:
        asked = replace(captured.settings, **{setting: load})  # type: ignore[arg-type]
        return query.prediction(captured.moved(captured.device, asked))

    def checks_at(load: float) -> list[Check]:
        return [budget.check(answer_at(load)) for budget in budgets]

    first = answer_at(1)
    if first.fits is False:
        remedies = suggest_remedies(query, settings.without_load(), query.capture(settings.without_load()))
        return LoadFit(setting=setting, limited_by="memory", prediction=first, remedies=remedies)
    # More load only helps a budget on throughput or on energy, so those are checked at the end.
    limits = [place for place, budget in enumerate(budgets) if budget.tightens_with_load]
    capacity = first.costs[CAPACITY]
    if setting == RATE:
        least, most, most_safe = map(_rounded_down, (_LIGHTEST_SHARE * capacity.value, capacity.value, capacity.low))
    else:
        least, most, most_safe = 1, first.most_in_flight, first.most_in_flight  # type: ignore[attr-defined]

    def highest(most: float, is_kept: Callable[[Check], bool]) -> float | None:
        return _highest(lambda load: all(is_kept(checks_at(load)[place]) for place in limits), least, most, setting)

    largest = highest(most, lambda check: check.is_met)
    checks = tuple(checks_at(largest or least))
    if largest is None or not all(check.is_met for check in checks):
        return LoadFit(setting=setting, limited_by="budget", prediction=answer_at(largest or least), checks=checks)
    safe = highest(min(largest, most_safe), lambda check: check.is_met and check.is_sure)
    return LoadFit(
        setting=setting,
        largest=largest,
        largest_safe=safe if safe and all(check.is_met for check in checks_at(safe)) else None,
        limited_by="capacity" if largest == most else "budget",
        prediction=answer_at(largest),
        checks=checks,
    )


def load_to_find(given: dict[str, object], find: str | None, has_budgets: bool) -> str | None:
    """Return the setting of a load that `fit` has to find, or None if it has to find a size."""
    named = None if find is None else str(find).strip().lower()
    if loads := [name for name in LOADS if given.get(name) is not None]:
        raise ForerunError(
            f"fit finds the load, so leave out {flag_name(loads[0])}. To check one, use `forerun predict --require`."
        )
    is_served = has_budgets or any(given.get(name) is not None for name in ("arrivals", "replicas", "shared_prefix"))
    if named not in (RATE, CONCURRENCY) and not is_served:
        return None
    if named not in (None, RATE, CONCURRENCY) or str(given.get("mode")).strip().lower() != "generate":
        raise ForerunError(
            "Only a server has a load to find, within budgets. Use --mode generate, with --find rate or concurrency."
        )
    if given.get("batch") is not None:
        raise ForerunError("A server makes its own batches. Leave out --batch, or limit them with --max-requests.")
    return named or RATE


def _highest(passes: Callable[[float], bool], least: float, most: float, setting: str) -> float | None:
    """Bisect between a load that passes and one that does not."""
    if passes(most):
        return most
    if not passes(least):
        return None
    while True:
        if setting == RATE:
            # Waits hardly grow until the server is busy, so the first tries are near the top.
            middle = _rounded_down((least + most) / 2)
            if most < _RATE_PRECISION * least or middle <= least:
                return least
        elif (middle := max(int(least) + 1, round(math.sqrt(least * most)))) >= most:
            return least
        least, most = (middle, most) if passes(middle) else (least, middle)


def _rounded_down(rate: float) -> float:
    """As a person would type it."""
    unit = 10.0 ** (math.floor(math.log10(rate)) - _DIGITS + 1)
    return float(f"{math.floor(rate / unit + 1e-9) * unit:.{_DIGITS}g}")
