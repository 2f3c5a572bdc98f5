"""The answer to a question, and its forms as JSON, text and HTML."""

import html
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from forerun._util.text import align_columns, format_notes, in_binary_units, printable, scaled, significant
from forerun.data.costs import COST_SPECS
from forerun.errors import ForerunError
from forerun.models.core.interface import Cost, LayerCost, MemoryUse
from forerun.models.priors.memory.verdict import Verdict
from forerun.results.chart_data import ChartData
from forerun.results.prediction_plot import save_plot

_LAYERS_SHOWN = 6
_LAYERS_IN_JSON = 20
_LIMIT_NAMES = {"compute": "compute", "memory": "memory", "launches": "kernel launches"}
_LIMIT_NAMES |= {"communication": "communication", "bubble": "pipeline bubble"}
_PART_NAMES = {"optimizer": "optimiser", "kv_cache": "KV cache", "cache": "allocator's cache"}
_PHASE_NAMES = {"forward": "in the forward pass", "backward": "in backward", "optimizer": "in the optimiser's step"}
_SM_COSTS = ("sm_activity", "sm_occupancy")


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The model that an answer is about, and its size."""

    name: str
    parameters: int
    trainable_parameters: int
    flops: int  # of one step over the whole batch; a multiply-add is two


@dataclass(frozen=True, kw_only=True, repr=False)
class Prediction:
    """What one step of a model costs on one device."""

    workload: Workload
    device: str
    settings: Mapping[str, Any]  # with the defaults filled in
    costs: Mapping[str, Cost]
    throughput: Mapping[str, float]  # "samples_per_s" and, for text models, "tokens_per_s"
    time_shares: Mapping[str, float]
    layers: tuple[LayerCost, ...]
    fits: bool | None  # true if the verdict is "tight" too; None if it cannot be told
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    predictor: str
    verdict: Verdict | None = None
    memory: MemoryUse | None = None  # on GPUs
    price_per_hour: float | None = None  # of one device, in any currency
    host_bound_until_batch: int | None = None  # roughly; None unless the GPU waits for the host at this batch
    checkpoint_bits: int | None = None  # of most of a checkpoint's narrow weights, unless the precision says so
    _chart_data: ChartData | None = field(default=None, compare=False)

    @property
    def bound(self) -> str:
        """What takes most of the time: one of the keys of `time_shares`, or "" if no latency was predicted."""
        return max(self.time_shares, key=self.time_shares.__getitem__, default="")

    @property
    def rates(self) -> dict[str, Cost]:
        """The throughput, with its intervals."""
        latency = self.costs.get("latency_ms")
        return {name: latency.inverse(rate * latency.value) for name, rate in self.throughput.items() if latency}

    @property
    def is_overloaded(self) -> bool:
        """Whether requests come faster than a server answers them, so that its queue grows without end."""
        return False

    @property
    def may_be_overloaded(self) -> bool:
        """Whether a server is overloaded at the slow end of its interval."""
        return False

    @property
    def standing(self) -> str:
        """The verdict as a table shows it, or "" if there is none."""
        return "overloaded" if self.is_overloaded and self.fits is not False else self.verdict or ""

    @property
    def price(self) -> dict[str, Cost]:
        """The prices "per_million_samples" and, for text models, "per_million_tokens", in the given currency."""
        if self.price_per_hour is None:
            return {}
        per_s = self.price_per_hour * self.device_count / 3600
        return {
            f"per_million_{name.removesuffix('_per_s')}": rate.inverse(1e6 * per_s) for name, rate in self.rates.items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            "workload": asdict(self.workload),
            "device": self.device,
            "settings": dict(self.settings),
            "costs": {name: asdict(cost) for name, cost in self.costs.items()},
            "throughput": dict(self.throughput),
            "price": self._price_record(),
            "bound": self.bound,
            "host_bound_until_batch": self.host_bound_until_batch,
            "time_shares": dict(self.time_shares),
            "layers": [asdict(layer) for layer in self.layers[:_LAYERS_IN_JSON]],
            "fits": self.fits,
            "verdict": self.verdict,
            "memory": self.memory and asdict(self.memory) | {"stage_bytes": list(self.memory.stage_bytes)},
            "assumptions": list(self.assumptions),
            "warnings": list(self.warnings),
            "predictor": self.predictor,
        }

    def _price_record(self) -> dict[str, Any] | None:
        if self.price_per_hour is None:
            return None
        prices = {name: asdict(cost) for name, cost in self.price.items()}
        return {"per_hour": self.price_per_hour, "devices": self.device_count, **prices}

    @property
    def weight_bits(self) -> int | None:
        """The width of most narrow weights, whether the question or the checkpoint made them so."""
        return self.checkpoint_bits or self.settings.get("weight_bits")

    @property
    def precision_label(self) -> str:
        """As in "bf16 with 4-bit weights"."""
        bits = f" with {self.weight_bits}-bit weights" if self.weight_bits else ""
        return f"{self.settings['precision']}{bits}"

    @property
    def device_count(self) -> int:
        """How many GPUs share the work."""
        names = ("tensor_parallel", "expert_parallel", "pipeline_parallel", "devices")
        shards, spread, stages, devices = (int(self.settings.get(name) or 1) for name in names)
        return max(devices, max(shards, spread) * stages)

    @property
    def global_batch(self) -> int:
        """The samples of one step, over all its passes and GPUs."""
        return int(self.settings["batch"])

    @property
    def place(self) -> str:
        """The device's name, after the count of them if there are several."""
        return f"{self.device_count:,} x {self.device}" if self.device_count > 1 else self.device

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draw memory over the step, and the roofline, in a .png, .svg or .pdf file."""
        self._plot(file)

    def _plot(self, file: str | os.PathLike[str], draw_above: Callable[[Any], None] | None = None) -> None:
        if self._chart_data is None:
            raise ForerunError("There is nothing to draw, since the device has no data sheet. Describe it in a file.")
        save_plot(
            file,
            self.title,
            self._chart_data,
            use=self.memory,
            memory_bytes=self.costs.get("memory_bytes"),
            verdict=self.verdict,
            is_prefill=self.settings["mode"] == "generate",
            draw_above=draw_above,
        )

    def __repr__(self) -> str:
        lines = [printable(self.title), "", *align_columns(self._facts(), indent="  ")]
        for heading, rows in self._tables():
            lines += ["", heading, *align_columns(rows, right=self._numeric_columns(len(rows[0])), indent="  ")]
        for heading, command in self._commands():
            lines += ["", heading, f"  {printable(command)}"]
        for heading, notes in self._notes():
            lines += ["", *format_notes(heading, notes)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def table(rows: list[list[str]]) -> str:
            cells = ("".join(f'<td style="text-align:left">{html.escape(cell)}</td>' for cell in row) for row in rows)
            return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"

        parts = [f"<p><b>{html.escape(self.title)}</b></p>", table(self._facts())]
        parts += [f"<p><b>{html.escape(heading)}</b></p>{table(rows)}" for heading, rows in self._tables()]
        parts += [f"<p><b>{heading}</b></p><pre>{html.escape(line)}</pre>" for heading, line in self._commands()]
        for heading, notes in self._notes():
            parts.append(f"<p><b>{heading}</b></p><ul>{''.join(f'<li>{html.escape(n)}</li>' for n in notes)}</ul>")
        return "".join(parts)

    @property
    def title(self) -> str:
        """The question, in one line."""
        settings = self.settings
        step = "training step" if settings["mode"] == "train" else "inference"
        length = f" of {settings['seq']:,} tokens" if settings.get("seq") else ""
        return (
            f"{self.workload.name} on {self.place}: {step}, batch {settings['batch']}{length}, {self.precision_label}"
        )

    def _facts(self) -> list[list[str]]:
        workload = self.workload
        batch = self.host_bound_until_batch
        rates = (f"{significant(rate)} {name.replace('_per_', '/')}" for name, rate in self.throughput.items())
        counts = ("", "M", "B", "T")
        parameters, trainable = (
            f"{count:,}" if count < 1e6 else scaled(count / 1e3, counts)
            for count in (workload.parameters, workload.trainable_parameters)
        )
        if self.settings["mode"] == "train" and workload.trainable_parameters != workload.parameters:
            parameters += f", {trainable} of them trainable"
        shares = ", ".join(f"{_LIMIT_NAMES[limit]} {share:.0%}" for limit, share in self.time_shares.items())
        facts = [
            *(cost_fact(name, cost) for name, cost in self.costs.items() if name == "latency_ms"),
            ["Throughput", ", ".join(rates)],
            *(cost_fact(name, cost) for name, cost in self.costs.items() if name not in self._shown_apart()),
            *self._price_facts(),
            *self._memory_facts(),
            ["Parameters", parameters],
            ["FLOPs", f"{scaled(workload.flops, ('', 'k', 'M', 'G', 'T', 'P'))} a step"],
            ["Bound by", shares and f"{_LIMIT_NAMES[self.bound]}  ({shares})"],
            ["", f"the GPU waits for the host until about batch {batch:,}" if batch else ""],
            *self._utilisation_facts(),
        ]
        return [fact for fact in facts if fact[1]]

    def _price_facts(self) -> list[list[str]]:
        if self.price_per_hour is None:
            return []
        name, cost = list(self.price.items())[-1]  # tokens, if there are any
        value, low, high = map(significant, (cost.value, cost.low, cost.high))
        hourly = f"{self.price_per_hour:g} an hour"
        if self.device_count > 1:
            hourly = f"{self.device_count} x {hourly}"
        what = name.replace("per_", "a ").replace("_", " ")
        return [["Cost", f"{value} {what} at {hourly}  (90% interval {low} to {high}, {cost.basis})"]]

    def _shown_apart(self) -> set[str]:
        memory = {"allocated_bytes", "reserved_bytes", "memory_bytes"} if self.memory else set()
        return {"latency_ms", *memory, *(_SM_COSTS if self._utilisation_facts() else ())}

    def _memory_facts(self) -> list[list[str]]:
        if self.memory is None:
            return [["Fit", self.verdict]] if self.verdict else []
        facts = [cost_fact("memory_bytes", self.costs["memory_bytes"])]
        if "reserved_bytes" in self.costs:  # only PyTorch's allocator tells the two apart
            allocated = in_binary_units(self.costs["allocated_bytes"].value)
            reserved = in_binary_units(self.costs["reserved_bytes"].value)
            facts.append(["", f"PyTorch allocates {allocated} and reserves {reserved}"])
        offered = in_binary_units(self.memory.usable_bytes)
        return [*facts, ["Fit", f"{self.verdict or 'not known'}  (the card offers {offered})"]]

    def _utilisation_facts(self) -> list[list[str]]:
        if not self.costs.keys() >= set(_SM_COSTS):
            return []
        costs = [self.costs[name] for name in _SM_COSTS]
        active, occupied = (f"{cost.value:.0%} ({cost.low:.0%} to {cost.high:.0%})" for cost in costs)
        return [["SMs", f"active {active}, occupancy {occupied}, {costs[0].basis}"]]

    def _tables(self) -> list[tuple[str, list[list[str]]]]:
        tables = [("Costliest layers", self._layer_rows())] if self.layers else []
        if self.memory:
            parts = self.memory.split_bytes.items()
            total = self.costs["memory_bytes"].value
            rows = [[_PART_NAMES.get(p, p), in_binary_units(size), f"{size / total:.1%}"] for p, size in parts if size]
            tables.insert(0, (f"Memory at its peak, {_PHASE_NAMES[self.memory.peak_phase]}", rows))
        return tables

    def _numeric_columns(self, count: int) -> range:
        return range(count - 2, count)

    def _layer_rows(self) -> list[list[str]]:
        shown = list(self.layers[:_LAYERS_SHOWN])
        rest = self.layers[_LAYERS_SHOWN:]
        if rest:
            name = f"{len(rest):,} other layers" if len(rest) > 1 else "1 other layer"
            shown.append(LayerCost(name, "", sum(r.latency_ms for r in rest), sum(r.share for r in rest)))
        return [[row.name, row.operator, f"{significant(row.latency_ms)} ms", f"{row.share:.1%}"] for row in shown]

    def _commands(self) -> list[tuple[str, str]]:
        """Lines to paste into a shell, each with its heading."""
        return []

    def _notes(self) -> list[tuple[str, tuple[str, ...]]]:
        sections = (("Assumptions", self.assumptions), ("Warnings", self.warnings))
        return [(heading, notes) for heading, notes in sections if notes]


def cost_fact(name: str, cost: Cost, counted: str = "") -> list[str]:
    """Return a cost's line of an answer. `counted` stands for the unit of a cost that has none."""
    spec = COST_SPECS[name]
    ends = (cost.value, cost.low, cost.high)
    if spec.unit == "bytes":
        value, low, high = map(in_binary_units, ends)
        unit = ""
    else:
        value, low, high = map(significant, ends)
        unit = f" {spec.unit}".rstrip() or counted
    return [spec.label, f"{value}{unit}  (90% interval {low} to {high}{unit}, {cost.basis})"]
