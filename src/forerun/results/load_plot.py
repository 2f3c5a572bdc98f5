"""The picture of a server: what requests wait, from a light load to a full one."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from forerun._util.text import significant
from forerun.data.costs import COST_SPECS, WAITS, percentile_name
from forerun.models.core.interface import Cost, LoadPoint
from forerun.results.figures import COLOURS, plain_log_ticks, saved_figure

_TAIL = 99
_RED = "#B00020"


def save_load_plot(
    file: str | os.PathLike[str],
    title: str,
    curve: Callable[[], list[LoadPoint]],
    asked: LoadPoint,
    capacity: Cost | None,
    is_on_curve: bool,
) -> None:
    """Draw each wait against the rate, or against the clients if there is no `capacity`."""
    names = [name for name in WAITS if name in asked.waits]
    with saved_figure(file, title, (13, 5.2)) as figure:
        points = curve()
        is_held = capacity is None or asked.load <= capacity.value
        if is_on_curve and is_held:
            points = sorted([*points, asked], key=lambda point: point.load)
        for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
            _draw_wait(axes, name, points)
            if is_held or not is_on_curve:  # an overloaded server's waits have no end
                marked = [asked.waits[each].value for each in (name, percentile_name(name, _TAIL))]
                axes.plot([asked.load] * 2, marked, "o", color="black", markersize=5, zorder=5)
            axes.axvline(asked.load, color="black", linewidth=0.8, linestyle=":", label="this load")
            _draw_axes(axes, name, capacity)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)


def _draw_wait(axes: Any, name: str, points: Sequence[LoadPoint]) -> None:
    loads = [point.load for point in points]
    means, tails = ([point.waits[each] for point in points] for each in (name, percentile_name(name, _TAIL)))
    axes.plot(loads, [cost.value for cost in means], color=COLOURS[0], label="mean")
    ends = [cost.low for cost in means], [cost.high for cost in means]
    axes.fill_between(loads, *ends, color=COLOURS[0], alpha=0.15, linewidth=0, label="its 90% interval")
    axes.plot(loads, [cost.value for cost in tails], color=COLOURS[1], label=f"p{_TAIL}")


def _draw_axes(axes: Any, name: str, capacity: Cost | None) -> None:
    axes.set(yscale="log", ylabel="ms", xlabel="Requests a second" if capacity else "Clients")
    axes.set_title(COST_SPECS[name].label, loc="left")
    plain_log_ticks(axes.yaxis)
    if capacity is None:
        axes.set_xscale("log")
        plain_log_ticks(axes.xaxis)
        return
    axes.axvline(capacity.value, color=_RED, linestyle="--", label=f"the highest rate: {significant(capacity.value)}")
    axes.axvspan(capacity.low, capacity.high, color=_RED, alpha=0.06, linewidth=0, label="its 90% interval")
    axes.set_xlim(left=0)
