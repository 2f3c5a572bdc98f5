"""The picture of a prediction: memory over the step, and the roofline."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from forerun._paths import write_atomically
from forerun._text import in_binary_units, printable, significant
from forerun.devices import Device
from forerun.errors import ForerunError, one_of
from forerun.models.case import Case
from forerun.models.features import FAMILIES, UNITS
from forerun.models.memory.trace import PARTS, TICKS_PER_OP, Trace
from forerun.models.predictor import Timing

if TYPE_CHECKING:
    from forerun.prediction import Prediction

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")  # Okabe and Ito's
_FORMATS = (".png", ".svg", ".pdf")
_MOST_POINTS = 1500
_NEAR_ENOUGH_TO_DRAW = 2.5  # a card over this many times the peak would flatten the picture
# Okabe and Ito's colours, which colour-blind readers can tell apart. From the bottom of the stack up.
_PART_STYLES = {
    "weights": ("weights", "#0072B2"),
    "optimizer": ("optimiser", "#56B4E9"),
    "gradients": ("gradients", "#009E73"),
    "kv_cache": ("KV cache", "#CC79A7"),
    "activations": ("activations", "#E69F00"),
    "workspace": ("workspaces", "#D55E00"),
}
_KERNEL_GROUPS = {
    "products": (("matmul", "bmm", "recurrent"), "#0072B2"),
    "convolutions": (("conv", "grouped_conv", "depthwise_conv"), "#009E73"),
    "attention": (("attention",), "#CC79A7"),
    "optimiser": (("foreach",), "#56B4E9"),
}
_OTHER_KERNELS_COLOUR = "#E69F00"


@dataclass(frozen=True, eq=False)
class Drawing:
    """What the picture needs. It is far smaller than the graph, so a prediction can keep it."""

    device: Device
    trace: Trace
    phase_starts: Mapping[str, int]  # by operator
    # One entry for each distinct kernel.
    family: NDArray[np.intp]
    unit: NDArray[np.intp]
    flops: NDArray[np.float64]
    traffic_bytes: NDArray[np.float64]
    time_s: NDArray[np.float64]
    launches: NDArray[np.intp]

    @classmethod
    def of(cls, case: Case, timing: Timing) -> "Drawing":
        table, starts = case.kernel_table, dict[str, int]()
        for position, op in enumerate(case.graph.ops):
            starts.setdefault(op.phase, position)
        flops, traffic_bytes = table.quantities.T[:2]
        launches = np.bincount(case.launches.kernel_of, minlength=len(flops))
        trace = replace(case.trace)  # without what it has cached
        return cls(
            case.device, trace, starts, table.family, table.unit, flops, traffic_bytes, timing.kernel_s, launches
        )


def checked_path(file: str | os.PathLike[str]) -> Path:
    if (path := Path(file).expanduser()).suffix.lower() not in _FORMATS:
        raise ForerunError(f"Cannot tell what kind of picture {path} is. End its name with {one_of(_FORMATS)}.")
    return path


@contextmanager
def picture(file: str | os.PathLike[str], title: str, size_inches: tuple[float, float]) -> Iterator[Any]:
    """A figure to draw on, which is then saved."""
    path = checked_path(file)
    try:
        from matplotlib.figure import Figure  # not pyplot, which would touch the caller's figures
    except ImportError as error:
        raise ForerunError("Plots need matplotlib. Install it with: pip install matplotlib") from error
    figure = Figure(figsize=size_inches, layout="constrained")
    figure.suptitle(printable(title), parse_math=False, fontweight="bold", wrap=True)
    yield figure
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(drawn := io.BytesIO(), format=path.suffix.lower()[1:], dpi=110)
    try:
        write_atomically(path, drawn.getvalue())
    except OSError as error:
        raise ForerunError(f"Cannot write {path}: {error.strerror}. Choose another place for the plot.") from error


def plain_log_ticks(axis: Any) -> None:
    """Numbers like 200 on a logarithmic axis, as many as its span has room for."""
    low, high = axis.get_view_interval()
    firsts = "123456789" if high < 3 * low else "1235" if high < 10 * low else "125" if high < 100 * low else "1"

    def label(value: float, _: Any) -> str:
        return f"{value:,.12g}" if f"{value:e}"[0] in firsts else ""

    axis.set_major_formatter(label)
    axis.set_minor_formatter(label)


def save_plot(prediction: "Prediction", drawing: Drawing, file: str | os.PathLike[str]) -> None:
    with picture(file, prediction.title, (13, 5.4)) as figure:
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        _draw_memory(left, prediction, drawing)
        _draw_roofline(right, drawing, prediction.settings["precision"], prediction.settings["mode"] == "generate")


def _draw_memory(axes: Any, prediction: "Prediction", drawing: Drawing) -> None:
    steady, use = drawing.trace.steady_bytes, prediction.memory
    # Each point is the fullest tick of its stretch, so that no peak is lost.
    stretches = np.array_split(np.arange(len(steady)), min(_MOST_POINTS, -(-len(steady) // TICKS_PER_OP)))
    totals = steady.sum(1)
    shown = steady[[ticks[totals[ticks].argmax()] for ticks in (*stretches, stretches[-1])]]
    edges = np.array([*(ticks[0] for ticks in stretches), len(steady)]) / TICKS_PER_OP
    bands = [("CUDA context", "#BBBBBB", np.full(len(shown), use.context_bytes))] if use else []
    bands += [(*style, shown[:, PARTS.index(part)]) for part, style in _PART_STYLES.items()]
    labels, colours, heights = zip(*(band for band in bands if band[2].any()), strict=True)
    top = prediction.costs["memory_bytes"].high if use else totals.max()
    unit, per_unit = ("GiB", 2**30) if top >= 2**30 else ("MiB", 2**20)
    axes.stackplot(edges, np.array(heights) / per_unit, labels=labels, colors=colours, step="post", linewidth=0)
    peak = (totals.argmax() + 0.5) / TICKS_PER_OP, np.sum(heights, 0).max() / per_unit  # it may be too thin to see
    axes.plot(*peak, "o", color="black", markersize=4, clip_on=False, label="the tensors' peak")
    if use:
        cost = prediction.costs["memory_bytes"]
        label = f"with the cache: {in_binary_units(cost.value)}"
        axes.axhline(cost.value / per_unit, color="black", linewidth=1, label=label)
        band = {"color": "black", "alpha": 0.08, "linewidth": 0, "zorder": 0}
        axes.axhspan(cost.low / per_unit, cost.high / per_unit, label="its 90% interval", **band)
        if use.usable_bytes < _NEAR_ENOUGH_TO_DRAW * top:
            label = f"the card: {in_binary_units(use.usable_bytes)}"
            axes.axhline(use.usable_bytes / per_unit, color="#B00020", linestyle="--", label=label)
            top = max(top, use.usable_bytes)
    for phase, start in drawing.phase_starts.items():
        axes.axvline(start, color="grey", linewidth=0.6, linestyle=":")
        at_end = phase == "optimizer"  # too short to hold its name
        place = {"ha": "right" if at_end else "left", "va": "top", "transform": axes.get_xaxis_transform()}
        axes.text(start, 0.99, "optimiser \N{RIGHTWARDS ARROW} " if at_end else f" {phase}", color="dimgrey", **place)
    axes.set(xlim=(0, edges[-1] * 1.005), ylim=(0, 1.12 * top / per_unit), xlabel="Operators run", ylabel=unit)
    axes.set_title("Memory over the step" + (f": {prediction.verdict}" if prediction.verdict else ""), loc="left")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=4, frameon=False)


def _draw_roofline(axes: Any, drawing: Drawing, precision: str, is_prefill: bool) -> None:
    device, counted = drawing.device, (drawing.flops > 0) & (drawing.traffic_bytes > 0)
    intensity = drawing.flops / np.maximum(drawing.traffic_bytes, 1)
    tflops = drawing.flops / drawing.time_s / 1e12
    share = drawing.time_s * drawing.launches / (drawing.time_s @ drawing.launches)
    left = counted.copy()
    for label, (families, colour) in {**_KERNEL_GROUPS, "other": (FAMILIES, _OTHER_KERNELS_COLOUR)}.items():
        if (chosen := left & np.isin(drawing.family, [FAMILIES.index(family) for family in families])).any():
            areas = 8 + 1500 * share[chosen]
            axes.scatter(intensity[chosen], tflops[chosen], areas, colour, alpha=0.6, linewidths=0, label=label)
            left &= ~chosen

    peak_of_unit = ("fp32", "tf32" if precision == "tf32" else "fp32", "fp16", "bf16", "fp64", "fp8")
    assert len(peak_of_unit) == len(UNITS)
    peaks = {name: device.peak_tflops.get(name) for name in ("fp32", *(peak_of_unit[unit] for unit in drawing.unit))}
    roofs = {peak: name for name, peak in peaks.items() if peak}
    ridges = [peak * 1e3 / device.bandwidth_gb_s for peak in roofs]
    span = np.array([intensity[counted].min(initial=0.25) / 2, 3 * max(*ridges, intensity.max())])
    for (peak, name), ridge in zip(roofs.items(), ridges, strict=True):
        corners = np.array([span[0], ridge, span[1]])
        axes.plot(corners, np.minimum(corners * device.bandwidth_gb_s / 1e3, peak), color="black", linewidth=1)
        axes.annotate(f"{name}: {significant(peak)}", (span[1], peak), (4, 0), textcoords="offset points", va="center")
    lowest = tflops[counted & (share > 1e-3)].min(initial=min(roofs) / 100) / 3
    axes.set(xscale="log", yscale="log", xlim=span, ylim=(lowest, 2.5 * max(roofs)))
    axes.set(xlabel="FLOPs a byte", ylabel="TFLOP/s")
    axes.set_title(f"Roofline{' of the prefill' * is_prefill} at {device.bandwidth_gb_s:,.0f} GB/s", loc="left")
    if counted.any():
        note = "A dot's area is its kernel's share of the time"
        legend = axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=3, frameon=False, title=note)
        for handle in legend.legend_handles:
            handle.set_sizes([60])
