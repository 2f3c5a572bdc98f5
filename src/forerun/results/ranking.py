"""The rows of a comparison: what each device is ranked by, and at which point of the sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from forerun.models.core.interface import Cost
from forerun.results.prediction import Prediction

MEASURES = ("latency", "throughput", "energy", "cost")
SWEPT = ("seq", "new_tokens", "batch")


@dataclass(frozen=True)
class Entry:
    """One device at one point of the sweep."""

    device: str
    asked: Mapping[str, Any]  # the point, by SWEPT
    prediction: Prediction | None = None
    error: str = ""  # why there is no prediction
    rank: int | None = None  # within its point; None if it does not fit, or lacks what is ranked by
    overlaps_previous: bool = False

    @property
    def may_fit(self) -> bool:
        """Whether it has a prediction, and is not known to be too large, or to have too much traffic."""
        return self.prediction is not None and self.prediction.fits is not False and not self.prediction.is_overloaded

    @property
    def measures(self) -> dict[str, Cost]:
        """Those of MEASURES that it has. Energy is joules a token or sample, and cost is that of a million."""
        answer = self.prediction
        if answer is None or "latency_ms" not in answer.costs:
            return {}
        latency = answer.costs["latency_ms"]
        unit = throughput_unit(answer)
        first = next(iter(answer.rates.values()))  # of samples or of requests
        rate = answer.rates[f"{unit}s_per_s"]
        amount = answer.global_batch * rate.value / first.value  # that its energy is for
        energy = answer.costs.get("energy_j")
        found = {
            "latency": latency,
            "throughput": rate,
            "energy": energy and energy.scaled(1 / amount),
            "cost": answer.price.get(f"per_million_{unit}s"),
        }
        return {name: cost for name, cost in found.items() if cost}

    def to_dict(self) -> dict[str, Any]:
        """Return its row of what `--json` prints."""
        standing = {"device": self.device, "rank": self.rank, "overlaps_previous": self.overlaps_previous}
        if self.prediction is None:
            return standing | {"settings": dict(self.asked), "error": self.error}
        return self.prediction.to_dict() | standing


def throughput_unit(answer: Prediction) -> str:
    """Return what an answer's throughput counts: "token" or "sample"."""
    return "token" if "tokens_per_s" in answer.throughput else "sample"


def merit(entry: Entry, measure: str) -> float:
    """Return a figure to sort by, of which less is better."""
    value = entry.measures[measure].value
    return -value if measure == "throughput" else value


def ranked(entries: Sequence[Entry], measure: str) -> list[Entry]:
    """Rank one point's entries by a measure.

    After those with a rank come those without the measure, those that do not fit, and those with no answer.
    """
    ranking = [entry for entry in entries if entry.may_fit and measure in entry.measures]
    ranking.sort(key=lambda entry: merit(entry, measure))
    costs = [entry.measures[measure] for entry in ranking]
    overlaps = [False, *(a.low <= b.high and b.low <= a.high for a, b in pairwise(costs))]
    rest = sorted(
        (entry for entry in entries if not (entry.may_fit and measure in entry.measures)),
        key=lambda each: (
            not each.prediction,
            not each.may_fit,
            "latency" in each.measures and merit(each, "latency"),
        ),
    )
    return [*(replace(each, rank=at + 1, overlaps_previous=overlaps[at]) for at, each in enumerate(ranking)), *rest]


def sweep_point(rows: Sequence[Entry]) -> dict[str, Any]:
    """Return the swept settings of one point, with the model's defaults if any device gave an answer."""
    settings = next((row.prediction.settings for row in rows if row.prediction), rows[0].asked)
    return {name: settings[name] for name in SWEPT if settings.get(name)}


def point_name(rows: Sequence[Entry], without: str = "") -> str:
    """Name one point, like "batch 8, 512 tokens", leaving out the setting `without`."""
    point = {name: value for name, value in sweep_point(rows).items() if name != without}
    said = {name: "/".join(map(str, each)) if isinstance(each, list) else f"{each:,}" for name, each in point.items()}
    forms = {
        "batch": "batch {}",
        "seq": "{} prompt tokens" if "new_tokens" in sweep_point(rows) else "{} tokens",
        "new_tokens": "{} new token" if point.get("new_tokens") == 1 else "{} new tokens",
    }
    return ", ".join(form.format(said[name]) for name, form in forms.items() if name in said)
