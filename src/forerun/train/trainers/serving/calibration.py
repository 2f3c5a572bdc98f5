"""Adapts a `serving` predictor to a user's own results on one device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from forerun._util.progress import Progress
from forerun._util.text import significant
from forerun.data.costs import TPOT, TTFT
from forerun.data.measurement import Measurement
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Regime, Validation
from forerun.models.predictors.serving.intervals import CALIBRATED
from forerun.models.predictors.serving.predictor import ServingPredictor
from forerun.models.predictors.serving.server import Server
from forerun.models.predictors.serving.terms import own_terms, part_factors
from forerun.train.data.left_out_errors import summarise_errors
from forerun.train.options import ServingOptions
from forerun.train.trainers.serving.trainer import Observed, Served, observe_all
from forerun.train.trainers.serving.weights import Problem
from forerun.workloads.core.settings import LOADS

# A user's rows are of one set-up, so they are trusted more than public ones. An open load's queue moves with the
# weights, so it is run more often.
_OPTIONS = ServingOptions(rounds=4, pull=0.02, noise=0.02, first_token_weight=0.5)
_LEAST_ROWS, _LEAST_ROWS_TO_JUDGE = 2, 5
_LEAST_WIDTH = 1.05  # a server's own runs differ by about so much
_SURELY_OVERLOADED = 1.15  # times the calibrated highest rate


class CheckedWait(NamedTuple):
    """One measured mean, and its prediction before the calibration, and after it with its row left out."""

    row: Measurement
    cost: str
    measured_ms: float
    before_ms: float
    after_ms: float

    @property
    def load_name(self) -> str:
        settings = self.row.settings
        return next(f"{name} {getattr(settings, name)}" for name in LOADS if getattr(settings, name))


def calibrate_servers(
    base: ServingPredictor, rows: Sequence[tuple[Measurement, CapturedStep]], progress: Progress
) -> tuple[ServingPredictor, list[CheckedWait]]:
    """Return the predictor with terms of its own for the rows' device and engines."""
    if len(rows) < _LEAST_ROWS:
        raise ForerunError(f"A server's calibration needs {_LEAST_ROWS} results or more, and there are {len(rows)}.")
    servers = [(row, Server.from_question(captured, base.kernels)) for row, captured in rows]
    served = [Served(row, server, base.terms(server.engine)) for row, server in servers]
    free = [term for each in served for term in own_terms(each.server.engine)]
    weights = fixed = {name: weight for name, weight in base.weights.items() if all(name != each.name for each in free)}
    before_ms: list[float] = []
    for _ in range(_OPTIONS.rounds):
        observed = observe_all(served, weights, progress)
        before_ms = before_ms or [seen.predicted_ms(fixed) for _, seen in observed]
        problem = Problem([seen for _, seen in observed], free, fixed, _OPTIONS)
        weights = problem.solved(np.ones(len(observed)))
    for each in served:
        _refuse_overloaded(each, weights)

    owners = np.array([id(each) for each, _ in observed])
    left_out = {owner: problem.solved(owners != owner) for owner in set(owners)}
    checked = [
        CheckedWait(each.row, seen.cost, seen.measured_ms, before, seen.predicted_ms(left_out[id(each)]))
        for (each, seen), before in zip(observed, before_ms, strict=True)
    ]
    card, device = base.card, served[0].server.captured.device
    regimes = {cost: _regimes(card.about(cost).regimes, observed, checked, cost) for cost in (TPOT, TTFT)}
    calibrated = sorted({*card.fitted.get("calibrated", ()), device.name})
    card = replace(
        card,
        terms=tuple(weights),
        devices={**card.devices, device.name: device},
        regimes=regimes[TPOT],
        other_costs={TTFT: Validation(regimes[TTFT], {})},
        fitted={**card.fitted, "calibrated": calibrated},
    )
    return replace(base, card=card, weights=weights), checked


def _refuse_overloaded(served: Served, weights: Mapping[str, float]) -> None:
    """Its waits depend on how many requests the benchmark sent, which a rate does not say."""
    server, rate = served.server, served.row.settings.rate
    if not rate:
        return
    capacity_per_s = server.capacity_per_s(server.times(part_factors(served.terms, weights)))
    if rate > _SURELY_OVERLOADED * capacity_per_s:
        raise ForerunError(
            f"The result at {rate:g} requests a second is of an overloaded server, which holds about "
            f"{significant(capacity_per_s)}. Its waits depend on how long it ran. Leave it out, or give it as a trace."
        )


def _regimes(
    known: tuple[Regime, ...], observed: Observed, checked: Sequence[CheckedWait], cost: str
) -> tuple[Regime, ...]:
    """With enough rows, their own errors give the interval for their device, engine and kind of model."""
    regimes = {(each.device, each.stack, each.mode): each for each in known}
    for key in {each.regime for each, _ in observed}:
        own = (check for (each, _), check in zip(observed, checked, strict=True) if each.regime == key)
        ratios = [check.measured_ms / check.after_ms for check in own if check.cost == cost]
        if len(ratios) >= _LEAST_ROWS_TO_JUDGE:
            errors = summarise_errors(ratios)
            errors = replace(errors, low=min(errors.low, 1 / _LEAST_WIDTH), high=max(errors.high, _LEAST_WIDTH))
            regimes[key] = Regime(*key, "serving", CALIBRATED, errors, len(ratios))
    return tuple(regimes[key] for key in sorted(regimes))
