"""The answer for a server under load, and its forms."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from forerun._util.text import in_binary_units, significant
from forerun.data.costs import CACHE_USE, CAPACITY, COST_SPECS, IN_FLIGHT, PERCENTILES, WAITS, percentile_name
from forerun.models.core.interface import Cost, LoadPoint
from forerun.models.priors.engines import EngineBudget
from forerun.results.load_plot import save_load_plot
from forerun.results.prediction import Prediction, cost_fact

_WORK_NAMES = {"products": "matrix products", "other_kernels": "other kernels", "host": "waiting for the host"}
_LEAST_SHARE_SHOWN = 0.0005


@dataclass(frozen=True, kw_only=True, repr=False)
class LoadPrediction(Prediction):
    """What a server's users wait at some traffic, and how much traffic it holds."""

    engine: EngineBudget | None  # if the weights' size is known
    spans: tuple[str, str]  # the prompts' lengths and the counts of new tokens, each like "512" or "100 to 2,000"
    load: float  # clients, or else requests a second
    throughput_costs: Mapping[str, Cost]
    split: Mapping[str, float]  # the share of a GPU's time by kind of work, and idle
    preemptions_per_request: float
    most_in_flight: int  # about how many requests it runs at once; any more wait
    _curve: Callable[[], list[LoadPoint]] = field(compare=False)

    @property
    def rates(self) -> dict[str, Cost]:
        return dict(self.throughput_costs)

    @property
    def is_overloaded(self) -> bool:
        return bool((self.settings["rate"] or 0) > self.costs[CAPACITY].value)

    @property
    def may_be_overloaded(self) -> bool:
        return bool((self.settings["rate"] or 0) > self.costs[CAPACITY].low)

    @property
    def device_count(self) -> int:
        return super().device_count * int(self.settings["replicas"] or 1)

    @property
    def global_batch(self) -> int:
        """Its energy and its FLOPs are those of one request."""
        return 1

    def curve(self) -> list[LoadPoint]:
        """Run the server from a light load to a full one, and return the waits at each."""
        return self._curve()

    def to_dict(self) -> dict[str, Any]:
        load = {
            "overloaded": self.is_overloaded,
            "may_be_overloaded": self.may_be_overloaded,
            "throughput": {name: asdict(rate) for name, rate in self.rates.items()},
            "preemptions_per_request": self.preemptions_per_request,
            "most_in_flight": self.most_in_flight,
            "split": dict(self.split),
        }
        return super().to_dict() | {"load": load, "engine": self.engine and asdict(self.engine)}

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draw the waits against the load, with this load marked, in a .png, .svg or .pdf file."""
        asked = LoadPoint(self.load, self.costs)
        capacity = None if self.settings["concurrency"] else self.costs[CAPACITY]
        save_load_plot(file, self.title, self.curve, asked, capacity, is_on_curve=not self.settings["trace"])

    @property
    def load_name(self) -> str:
        """As in "20 requests a second"."""
        if clients := self.settings["concurrency"]:
            return f"{clients:,} clients" if clients > 1 else "1 client"
        if trace := self.settings["trace"]:
            count = trace.get("requests") or len(trace["seq"])
            return f"a trace of {count:,} requests" if count > 1 else "a trace of 1 request"
        return "1 request a second" if self.load == 1 else f"{self.load:g} requests a second"

    @property
    def title(self) -> str:
        prompts, new_tokens = self.spans
        lengths = f"{prompts} prompt and {new_tokens} new tokens"
        return f"{self.workload.name} on {self.place}: serving {self.load_name}, {lengths}, {self.precision_label}"

    def _facts(self) -> list[list[str]]:
        costs, is_several = self.costs, self.device_count > 1
        requests, tokens = (significant(rate) for rate in self.throughput.values())
        cache_use = costs[CACHE_USE]
        facts = [
            ["Load", self._busyness()],
            *(cost_fact(name, costs[name]) for name in WAITS if name in costs),
            cost_fact(CAPACITY, costs[CAPACITY], " requests/s"),
            ["Throughput", f"{requests} requests/s, {tokens} new tokens/s"],
            cost_fact(IN_FLIGHT, costs[IN_FLIGHT], " requests"),
            [
                "Cache use",
                f"{cache_use.value:.0%} of the pool  (90% interval {cache_use.low:.0%} to {cache_use.high:.0%})",
            ],
        ]
        if self.preemptions_per_request:
            facts.append(["Preemptions", f"{significant(100 * self.preemptions_per_request)} for 100 requests"])
        wordings = {"energy_j": " a request", "power_w": " on each GPU" * is_several}
        for name in (name for name in wordings if name in costs):
            label, text = cost_fact(name, costs[name])
            facts.append([label, text.replace("  (", f"{wordings[name]}  (", 1)])
        return [*facts, *self._price_facts(), *self._pool_facts()]

    def _busyness(self) -> str:
        used = self.throughput["requests_per_s"] / self.costs[CAPACITY].value
        if self.is_overloaded:
            return "overloaded: requests come faster than they are answered"
        doubt = ", so it may be overloaded" if self.may_be_overloaded else ""
        return f"{min(1.0, used):.0%} of the highest rate{doubt}"

    def _pool_facts(self) -> list[list[str]]:
        fit = ["Fit", self.verdict or "not known"]
        memory = [cost_fact(name, cost) for name, cost in self.costs.items() if name == "memory_bytes"]
        if (engine := self.engine) is None:
            return [*memory, fit]
        each = " on each GPU" if self.device_count > 1 else ""
        pool = f"{in_binary_units(engine.pool_bytes)}{each} at a memory share of {engine.memory_share:g}"
        return [*memory, ["KV pool", f"{pool}: {engine.pool_tokens:,} tokens"], fit]

    def _tables(self) -> list[tuple[str, list[list[str]]]]:
        waits = [["", *(f"p{percent}" for percent in PERCENTILES)]]
        for name in (name for name in WAITS if name in self.costs):
            costs = [self.costs[percentile_name(name, percent)] for percent in PERCENTILES]
            waits.append([COST_SPECS[name].label, *map(_with_ends, costs)])
        split = [
            [_WORK_NAMES.get(kind, kind), f"{share:.1%}"]
            for kind, share in self.split.items()
            if share > _LEAST_SHARE_SHOWN
        ]
        return [
            ("Percentiles over requests, in ms, with their 90% intervals", waits),
            ("Where a GPU's time goes", split),
        ]

    def _numeric_columns(self, count: int) -> range:
        return range(1, count)

    def _commands(self) -> list[tuple[str, str]]:
        heading = "To start each replica" if (self.settings["replicas"] or 1) > 1 else "To start the engine"
        return [(heading, self.engine.command)] if self.engine else []


def _with_ends(cost: Cost) -> str:
    value, low, high = map(significant, (cost.value, cost.low, cost.high))
    return f"{value} ({low}-{high})"
