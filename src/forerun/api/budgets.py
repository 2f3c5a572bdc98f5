"""Budgets for CI, like `latency_ms<20` or `fits`, and whether a prediction keeps them."""

import math
import operator
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from forerun._util.numbers import UNSIGNED_NUMBER, read_number
from forerun._util.text import in_binary_units, significant
from forerun.data.costs import (
    CAPACITY,
    COST_SPECS,
    COSTS,
    HOURS,
    JOB_ENERGY,
    JOB_PRICE,
    PERCENTILES,
    WAITS,
    percentile_name,
)
from forerun.data.units import cost_in_unit
from forerun.errors import ForerunError, did_you_mean
from forerun.models.core.costs import LATENCY
from forerun.models.core.interface import Cost
from forerun.models.priors.fpga.table import RESOURCES
from forerun.results.fpga import DesignPrediction
from forerun.results.prediction import Prediction

_FITS = "fits"
_MOST_BUDGETS = 20
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_OF_MODEL = ("parameters", "flops")  # these hold whether or not the model can run
_RATES = ("samples_per_s", "requests_per_s", "tokens_per_s")
_PRICES = ("per_million_samples", "per_million_requests", "per_million_tokens")
_OTHER_FIGURES = (*_RATES, *_PRICES, *_OF_MODEL)
_WAITS = (*WAITS, *(percentile_name(wait, percent) for wait in WAITS for percent in PERCENTILES))
_UNSTORED_COSTS = tuple(name for name in COST_SPECS if name not in COSTS)
_NEEDS = dict.fromkeys(_PRICES, "--price-per-hour")
_NEEDS |= dict.fromkeys((*set(_WAITS) - {LATENCY}, CAPACITY), "a load, like --mode generate --rate 10")
_NEEDS |= dict.fromkeys((HOURS, JOB_ENERGY), "--tokens or --samples to a training step")
_NEEDS[JOB_PRICE] = "--price-per-hour, and --tokens or --samples, to a training step"
_FORM = re.compile(
    rf"([a-z_]+(?:(?<=_p)[0-9]+[a-z_]*)?)(?:\.(value|low|high))?\s*(<=|>=|<|>)\s*({UNSIGNED_NUMBER})\s*([a-z]+|%)?"
)


@dataclass(frozen=True)
class Check:
    """Whether one answer keeps one budget, and the figure that decided it."""

    budget: str
    is_met: bool
    is_sure: bool  # the whole interval is on one side of the limit
    found: str

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {name.removeprefix("is_"): value for name, value in asdict(self).items()}

    def __str__(self) -> str:
        outcome = "met" if self.is_met else "broken"
        if not self.is_sure:
            outcome += ", but not surely"
        return f"{self.budget} is {outcome}: {self.found}."


@dataclass(frozen=True)
class Budget:
    """A limit on one figure of an answer, or the demand that the model fits."""

    text: str
    figure: str = _FITS
    end: str = "value"  # of the figure's `Cost`
    comparison: str = "<"
    limit: float = 0  # in the figure's own unit
    is_share: bool = False  # of an FPGA's resource

    @classmethod
    def parse(cls, given: str) -> "Budget":
        """Read a budget like `latency_ms<20`, `memory.high<16GiB`, `lut<80%` or `fits`."""
        text = given.strip().lower()
        if text == _FITS:
            return cls(text)
        match = _FORM.fullmatch(text)
        limit = read_number(match[4]) if match else math.nan
        if not match or not math.isfinite(limit):
            raise ForerunError(
                f"Cannot read the budget {given!r:.80}. Write it in quotes, like 'latency_ms<20', 'memory<16GiB', "
                "'tokens_per_s>=500' or fits."
            )
        if re.search(r"M[JW]\b", given):
            raise ForerunError(f"In the budget {given!r:.80}, M may be mega or milli. Give it in J or W.")
        name = match[1]
        unit = match[5] or ""
        is_share = name in RESOURCES and unit == "%"
        figure, factor = (name, 0.01) if is_share else _figure_and_factor(given, name, unit)
        return cls(given.strip(), figure, match[2] or "value", match[3], limit * factor, is_share)

    @property
    def tightens_with_load(self) -> bool:
        """Whether more traffic makes it harder to keep. It shares out a server's energy and price."""
        return self.comparison.startswith("<") and self.figure not in ("energy_j", *_PRICES)

    def check(self, answer: Prediction) -> Check:
        """Check an answer. A model that does not fit its device keeps no budget on a cost, since it never runs."""
        if self.figure == _FITS:
            verdict = answer.verdict or f"whether it fits {answer.device} cannot be told"
            found = f"the verdict is {verdict!r}" if answer.verdict else verdict
            return Check(self.text, answer.fits is True, answer.verdict in ("fits", "does not fit"), found)
        figures = _figures(answer)
        cost = figures.get(self.figure)
        if cost is None:
            remedy = f"Add {_NEEDS[self.figure]}." if self.figure in _NEEDS else f"It has {', '.join(figures)}."
            if self.figure.startswith("tpot") and CAPACITY in figures:
                remedy = "Every answer is one token, so set a budget on ttft_ms."
            raise ForerunError(f"The answer on {answer.device} has no {self.figure} for {self.text!r}. {remedy}")
        limit = self.limit
        if self.is_share:
            if not isinstance(answer, DesignPrediction):
                raise ForerunError(f"{self.text!r} is a share of an FPGA, and {answer.device} is none. Give a count.")
            limit *= answer.chip.available[self.figure]
        keeps = {end: _COMPARISONS[self.comparison](getattr(cost, end), limit) for end in ("value", "low", "high")}
        value, low, high = map(self._shown, (cost.value, cost.low, cost.high))
        found = value if cost.low == cost.high else f"{value} (90% interval {low} to {high}, {cost.basis})"
        if self.is_share:
            found += f" against {self._shown(limit)}"
        is_met = keeps[self.end]
        is_sure = keeps["low"] == keeps["high"]
        if self.figure in _OF_MODEL:
            return Check(self.text, is_met, is_sure, found)
        if answer.fits is False:
            found = f"the model does not fit {answer.device}, so it cannot run there. With room it would be {found}"
            return Check(self.text, is_met=False, is_sure=True, found=found)
        if self.figure in _WAITS and answer.may_be_overloaded:
            holds = f"it holds about {significant(answer.costs[CAPACITY].value)} requests a second"
            if answer.is_overloaded:
                is_sure = answer.settings["rate"] > answer.costs[CAPACITY].high or not keeps["low"]
                return Check(self.text, is_met=False, is_sure=is_sure, found=f"the server is overloaded, as {holds}")
            found += f", and the server may be overloaded, as {holds}"
            return Check(self.text, is_met and self.end != "high", is_sure and not is_met, found)
        if answer.verdict is None and answer.memory:  # withheld, since the weights are not modelled
            found += f", and whether the model fits {answer.device} cannot be told"
            return Check(self.text, is_met, is_sure=False, found=found)
        return Check(self.text, is_met, is_sure, found)

    def _shown(self, value: float) -> str:
        if self.figure.endswith("_bytes"):
            return in_binary_units(value)
        return f"{value:,.0f}" if value >= 1000 or isinstance(value, int) else significant(value, 4)


def parse_budgets(given: str | Iterable[str] | None) -> list[Budget]:
    """Read one budget, or a list of them."""
    texts = [] if given is None else list(given) if isinstance(given, list | tuple | set) else [given]
    if len(texts) > _MOST_BUDGETS or not all(isinstance(text, str) for text in texts):
        raise ForerunError(f"Give up to {_MOST_BUDGETS} budgets as text, like 'ttft_p99_ms<1000'.")
    return [Budget.parse(str(text)) for text in texts]


def _figure_and_factor(budget: str, name: str, unit: str) -> tuple[str, float]:
    """A cost takes the units that a table's heading can have: `memory_gib<16`, `memory<16GiB`, `latency_ms<0.2s`."""
    if name in (*_OTHER_FIGURES, *_UNSTORED_COSTS) and not unit:
        return name, 1
    if found := _unstored_in_unit(name, unit):
        return found
    if found := cost_in_unit(name, unit):
        return found
    known = (*COSTS, *_OTHER_FIGURES, *_UNSTORED_COSTS)
    if unit and (name in known or cost_in_unit(name)):
        raise ForerunError(f"In the budget {budget!r:.80}, {unit!r} is no unit of {name}. Leave the unit out.")
    if meant := next((cost for cost in COSTS if cost.rpartition("_")[0] == name), None):
        raise ForerunError(f"The budget {budget!r:.80} needs a unit. Add one to the number, or write {meant}.")
    hint = did_you_mean(name, known) or f" Choose among {', '.join(known)}."
    raise ForerunError(f"In the budget {budget!r:.80}, {name!r:.60} is not a figure of an answer.{hint}")


def _unstored_in_unit(name: str, unit: str) -> tuple[str, float] | None:
    """Read `mfu>40%`, or a size like `host_memory<512GiB`, which takes the units that memory does."""
    if name in _UNSTORED_COSTS and COST_SPECS[name].kind == "share" and unit == "%":
        return name, 0.01
    if percentile := re.fullmatch(r"(\w+)(_p\d+)(_\w+)?", name):  # it takes the units that its mean does
        found = cost_in_unit(percentile[1] + (percentile[3] or ""), unit)
        if found and (cost := found[0].replace("_ms", f"{percentile[2]}_ms")) in _WAITS:
            return cost, found[1]
    for cost in (cost for cost in _UNSTORED_COSTS if COST_SPECS[cost].unit == "bytes"):
        stem = cost.removesuffix("_bytes")
        if name.startswith(stem) and (found := cost_in_unit("memory" + name.removeprefix(stem), unit)):
            return cost, found[1]
    return None


def _figures(answer: Prediction) -> dict[str, Cost]:
    counts = {name: getattr(answer.workload, name) for name in _OF_MODEL}
    exact = {name: Cost(count, count, count, "analytical") for name, count in counts.items()}
    return {**answer.costs, **answer.rates, **answer.price, **exact}
