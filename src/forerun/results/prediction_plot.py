"""The picture of a prediction: memory over the step, and the roofline."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from forerun._util.text import in_binary_units, significant
from forerun.models.core.interface import Cost, MemoryUse
from forerun.results.chart_data import ChartData, MemoryChart, Roofline
from forerun.results.figures import saved_figure

_MOST_POINTS = 1500
_NEAR_ENOUGH_TO_DRAW = 2.5  # a card over this many times the peak would flatten the picture


def save_plot(
    file: str | os.PathLike[str],
    title: str,
    chart_data: ChartData,
    *,
    use: MemoryUse | None,
    memory_bytes: Cost | None,
    verdict: str | None,
    is_prefill: bool,
    draw_above: Callable[[Any], None] | None = None,
) -> None:
    """Draw both charts in a file, and any other above them. `use` is None on a device with no memory of its own."""
    with saved_figure(file, title, (13, 8.6 if draw_above else 5.4)) as figure:
        charts = figure
        if draw_above:
            above, charts = figure.subfigures(2, 1, height_ratios=(3, 5))
            draw_above(above.subplots())
        left, right = charts.subplots(1, 2, width_ratios=(3, 2))
        context_bytes = use.context_bytes if use else 0
        _draw_memory(left, chart_data.memory(context_bytes, _MOST_POINTS), use, memory_bytes, verdict)
        _draw_roofline(right, chart_data.roofline(), is_prefill)


def _draw_memory(axes: Any, chart: MemoryChart, use: MemoryUse | None, cost: Cost | None, verdict: str | None) -> None:
    edges = chart.edges
    labels, colours, heights = zip(*((band.label, band.colour, band.size_bytes) for band in chart.bands), strict=True)
    top = cost.high if use and cost else chart.peak_bytes
    unit, per_unit = ("GiB", 2**30) if top >= 2**30 else ("MiB", 2**20)
    axes.stackplot(edges, np.array(heights) / per_unit, labels=labels, colors=colours, step="post", linewidth=0)
    peak = chart.peak_at, chart.peak_bytes / per_unit  # it may be too thin to see
    axes.plot(*peak, "o", color="black", markersize=4, clip_on=False, label="the tensors' peak")
    if use and cost:
        label = f"with the cache: {in_binary_units(cost.value)}"
        axes.axhline(cost.value / per_unit, color="black", linewidth=1, label=label)
        band = {"color": "black", "alpha": 0.08, "linewidth": 0, "zorder": 0}
        axes.axhspan(cost.low / per_unit, cost.high / per_unit, label="its 90% interval", **band)
        if use.usable_bytes < _NEAR_ENOUGH_TO_DRAW * top:
            label = f"the card: {in_binary_units(use.usable_bytes)}"
            axes.axhline(use.usable_bytes / per_unit, color="#B00020", linestyle="--", label=label)
            top = max(top, use.usable_bytes)
    for phase, start in chart.phase_starts.items():
        axes.axvline(start, color="grey", linewidth=0.6, linestyle=":")
        at_end = phase == "optimizer"  # too short to hold its name
        place = {"ha": "right" if at_end else "left", "va": "top", "transform": axes.get_xaxis_transform()}
        axes.text(start, 0.99, "optimiser \N{RIGHTWARDS ARROW} " if at_end else f" {phase}", color="dimgrey", **place)
    axes.set(xlim=(0, edges[-1] * 1.005), ylim=(0, 1.12 * top / per_unit), xlabel="Operators run", ylabel=unit)
    axes.set_title("Memory over the step" + (f": {verdict}" if verdict else ""), loc="left")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=4, frameon=False)


def _draw_roofline(axes: Any, chart: Roofline, is_prefill: bool) -> None:
    for dots in chart.dots:
        areas = 8 + 1500 * np.array(dots.time_share)
        axes.scatter(dots.flops_per_byte, dots.tflops, areas, dots.colour, alpha=0.6, linewidths=0, label=dots.label)
    span = chart.flops_per_byte_span
    bandwidth_tb_s = chart.bandwidth_gb_s / 1e3
    for name, peak in chart.peak_tflops.items():
        corners = np.array([span[0], peak / bandwidth_tb_s, span[1]])
        axes.plot(corners, np.minimum(corners * bandwidth_tb_s, peak), color="black", linewidth=1)
        axes.annotate(f"{name}: {significant(peak)}", (span[1], peak), (4, 0), textcoords="offset points", va="center")
    axes.set(xscale="log", yscale="log", xlim=span, ylim=chart.tflops_span)
    axes.set(xlabel="FLOPs a byte", ylabel="TFLOP/s")
    title = "Roofline of the prefill" if is_prefill else "Roofline"
    axes.set_title(f"{title} at {chart.bandwidth_gb_s:,.0f} GB/s", loc="left")
    if chart.dots:
        note = "A dot's area is its kernel's share of the time"
        legend = axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=3, frameon=False, title=note)
        for handle in legend.legend_handles:
            handle.set_sizes([60])
