"""The picture of one optimiser step: what each stage computes and sends, and when it waits."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from forerun._util.text import significant
from forerun.models.priors.training.pipeline import BACKWARD, FORWARD, OPTIMIZER, JobRun
from forerun.models.priors.training.streams import COMMUNICATION

SPLIT_NAMES = {
    "compute": "compute",
    COMMUNICATION: "exposed communication",
    "bubble": "pipeline bubble",
    OPTIMIZER: "optimiser",
}
_COLOURS = {FORWARD: "#56B4E9", BACKWARD: "#0072B2", OPTIMIZER: "#009E73", COMMUNICATION: "#E69F00"}
_MOST_LABELS = 8


def draw_timeline(axes: Any, run: JobRun, passes: int, split_ms: Mapping[str, float]) -> None:
    """Draw two lanes for each stage: its kernels above, and its transfers below. A gap is a wait."""
    bars: defaultdict[tuple[int, str], list[tuple[float, float]]] = defaultdict(list)
    for stage, phase, is_last, start_s in run.pipeline.slots:
        place = 4 if phase == OPTIMIZER else 2 * is_last + (phase == BACKWARD)
        for kind, from_s, until_s in run.spans[stage][place]:
            if until_s > from_s:
                _add(bars[stage, kind], 1e3 * (start_s + from_s), 1e3 * (until_s - from_s))
    for kind, colour in _COLOURS.items():
        lanes = [(stage, spans) for (stage, own), spans in bars.items() if own == kind]
        for number, (stage, spans) in enumerate(lanes):
            lane = (stage + 0.62, 0.26) if kind == COMMUNICATION else (stage + 0.08, 0.5)
            label = None if number else SPLIT_NAMES[kind] if kind == OPTIMIZER else kind
            axes.broken_barh(spans, lane, color=colour, linewidth=0, snap=False, label=label)

    stages = len(run.stages)
    labelled = range(0, stages, -(-stages // _MOST_LABELS))
    names = [f"stage {stage + 1}" if stages > 1 else "each GPU" for stage in labelled]
    axes.set_yticks([stage + 0.45 for stage in labelled], names)
    axes.set(ylim=(stages, 0), xlabel="ms")
    axes.set_xlim(left=0)
    if (shown := run.pipeline.passes_run) < passes:
        axes.set_xlabel(f"ms, with {shown} of the {passes:,} passes drawn")
    parts = (f"{SPLIT_NAMES[part]} {significant(time_ms)}" for part, time_ms in split_ms.items() if time_ms)
    axes.set_title(f"One step of {significant(sum(split_ms.values()))} ms: {', '.join(parts)}", loc="left")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _add(bars: list[tuple[float, float]], start_ms: float, length_ms: float) -> None:
    """Bars that touch are joined, or a seam would show between them."""
    if bars and abs(sum(bars[-1]) - start_ms) < 1e-6:
        bars[-1] = bars[-1][0], bars[-1][1] + length_ms
    else:
        bars.append((start_ms, length_ms))
