"""The answer for a training step, and its forms."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from forerun._util.text import in_binary_units, significant
from forerun.data.costs import HOURS, JOB_ENERGY, JOB_PRICE, MFU
from forerun.models.core.interface import Cost
from forerun.models.priors.training.pipeline import JobRun
from forerun.results.prediction import Prediction
from forerun.results.timeline_plot import SPLIT_NAMES, draw_timeline
from forerun.workloads.core.layout import Layout

_SHARDING_NAMES = {"ddp": "DDP", "zero1": "ZeRO 1", "zero2": "ZeRO 2", "fsdp": "FSDP"}
_TOTALS = (HOURS, JOB_ENERGY, JOB_PRICE)
_MOST_STAGES_SHOWN = 8


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainingPrediction(Prediction):
    """What one optimiser step costs on all of a job's GPUs and, if the job's size was given, what all of it does."""

    layout: Layout
    split_ms: Mapping[str, float]  # "compute", "communication", "bubble" and "optimizer"; they add up to the latency
    steps: int | None = None  # of the whole job
    _run: JobRun | None = field(default=None, compare=False)

    @property
    def global_batch(self) -> int:
        return super().global_batch * self.layout.all_passes

    def to_dict(self) -> dict[str, Any]:
        layout = self.layout
        job = {
            "replicas": layout.replicas,
            "nodes": layout.nodes,
            "global_batch": self.global_batch,
            "steps": self.steps,
            "split_ms": dict(self.split_ms),
            "throughput": {name: asdict(rate) for name, rate in self.rates.items()},
        }
        return super().to_dict() | {"job": job}

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draw memory over the step and the roofline, under a job's timeline, in a .png, .svg or .pdf file."""
        run = self._run
        if run is None or self.layout.is_one_pass:
            super().plot(file)
        else:
            self._plot(file, lambda axes: draw_timeline(axes, run, self.layout.passes, self.split_ms))

    @property
    def title(self) -> str:
        layout = self.layout
        if layout.is_one_pass:
            return super().title
        ways = [f"{_SHARDING_NAMES[layout.sharding]} over {layout.replicas:,}"] if layout.replicas > 1 else []
        sizes = {"tensor parallel": layout.tensor_parallel, "pipeline parallel": layout.stages}
        ways += [f"{name} {size}" for name, size in sizes.items() if size > 1]
        passes = f"{layout.passes:,} passes of " if layout.passes > 1 else ""
        length = f" of {self.settings['seq']:,} tokens" if self.settings.get("seq") else ""
        parts = ["training step", *ways, f"{passes}batch {self.settings['batch']}{length}", self.precision_label]
        return f"{self.workload.name} on {self.place}: {', '.join(parts)}"

    def _facts(self) -> list[list[str]]:
        rewordings = {}
        if self.device_count > 1:
            rewordings["Energy"] = f" for all {self.device_count:,} GPUs  ("
            rewordings |= {"Power": " on each GPU  (", "Memory": " on the fullest GPU  ("}
        rewordings["Host memory"] = " on each node  ("
        facts = [[label, text.replace("  (", rewordings.get(label, "  ("), 1)] for label, text in super()._facts()]
        place = [label for label, _ in facts].index("Throughput")
        return [*self._total_facts(), *facts[:place], *self._rate_facts(facts[place]), *facts[place + 1 :]]

    def _shown_apart(self) -> set[str]:
        return super()._shown_apart() | {MFU, *_TOTALS}

    def _total_facts(self) -> list[list[str]]:
        if not self.steps:
            return []
        steps = f"{self.steps:,} {'step' if self.steps == 1 else 'steps'} of {self.global_batch:,} samples"
        facts = [["The job", steps], ["Time", _with_interval(self.costs[HOURS], " hours")]]
        if JOB_PRICE in self.costs:
            facts.append(["Price", _with_interval(self.costs[JOB_PRICE], "")])
        if JOB_ENERGY in self.costs:
            facts.append(["Electricity", _with_interval(self.costs[JOB_ENERGY], " kWh")])
        return [*facts, ["", ""]]

    def _rate_facts(self, plain: list[str]) -> list[list[str]]:
        name, rate = list(self.rates.items())[-1]  # tokens, if there are any
        interval = f"90% interval {significant(rate.low)} to {significant(rate.high)} {name.replace('_per_', '/')}"
        facts = [[plain[0], f"{plain[1]}  ({interval})"]]
        if mfu := self.costs.get(MFU):
            facts.append(["MFU", f"{mfu.value:.1%}  (90% interval {mfu.low:.1%} to {mfu.high:.1%})"])
        return facts

    def _tables(self) -> list[tuple[str, list[list[str]]]]:
        tables = super()._tables()
        if self.memory and (sizes := self.memory.stage_bytes):
            last = len(sizes) - 1
            shown = range(len(sizes)) if len(sizes) <= _MOST_STAGES_SHOWN else (0, 1, last - 1, last)
            offered_bytes = self.memory.usable_bytes
            rows = [
                [f"stage {each + 1}", in_binary_units(sizes[each]), f"{sizes[each] / offered_bytes:.0%}"]
                for each in shown
            ]
            tables.insert(1, ("Memory of each stage, and its share of the card", rows))
        if not self.layout.is_one_pass:
            total_ms = self.costs["latency_ms"].value
            parts = ((SPLIT_NAMES[part], time_ms) for part, time_ms in self.split_ms.items())
            rows = [
                [name, f"{significant(time_ms)} ms", f"{time_ms / total_ms:.1%}"] for name, time_ms in parts if time_ms
            ]
            tables.insert(0, ("Where a step's time goes", rows))
        return tables


def _with_interval(cost: Cost, unit: str) -> str:
    value, low, high = map(significant, (cost.value, cost.low, cost.high))
    return f"{value}{unit}  (90% interval {low} to {high}{unit}, {cost.basis})"
