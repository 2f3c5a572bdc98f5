"""The 1F1B schedule: a stage runs forward until the pipeline is full, and then backward and forward in turn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.models.priors.training.streams import Floats, Span

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
_STEADY_PASSES = 4  # that show what a full pipeline does
_SETTLING_PASSES = 10  # for each link between stages. Uneven ones take so long to reach the pace that they keep.


class StageTimes(NamedTuple):
    """How long one stage takes for each part of a step, by scenario."""

    forward_s: Floats
    backward_s: Floats
    last_forward_s: Floats
    last_backward_s: Floats  # with the gradients' reduction
    optimizer_s: Floats
    receive_s: Floats  # a pass's activations from the stage before, or their gradients back

    def busy_s(self, passes: int) -> Floats:
        """Return the time of all its passes."""
        return (passes - 1) * (self.forward_s + self.backward_s) + self.last_forward_s + self.last_backward_s


class Slot(NamedTuple):
    """When a stage starts a phase, in the first scenario."""

    stage: int
    phase: str
    is_last: bool  # it belongs to the step's last pass
    start_s: float


class PipelineRun(NamedTuple):
    """One optimiser step."""

    total_s: Floats
    stages: Sequence[StageTimes]
    passes_run: int  # which the slots show

    @property
    def slots(self) -> list[Slot]:
        """The phases of a step with few enough passes to draw."""
        slots: list[Slot] = []
        finished_s = _finished_s(self.stages, self.passes_run, slots)
        # The gradients' norm needs every stage, so none steps early.
        return slots + [Slot(stage, OPTIMIZER, True, finished_s[0]) for stage in range(len(self.stages))]


class JobRun(NamedTuple):
    """A step under some scenarios."""

    pipeline: PipelineRun
    stages: list[StageTimes]
    spans: list[list[list[Span]]]  # by stage and by the phases of `StageTimes`, each from its own start


def run_pipeline(stages: Sequence[StageTimes], passes: int) -> PipelineRun:
    """Return a step's length. One stage is plain accumulation."""
    count = len(stages)
    settled = min(passes, _STEADY_PASSES + _SETTLING_PASSES * (count - 1))
    finished_s = _finished_s(stages, settled) + (passes - settled) * _period_s(stages)
    optimizer_s = np.max([times.optimizer_s for times in stages], axis=0)
    return PipelineRun(finished_s + optimizer_s, stages, min(passes, count + _STEADY_PASSES))


def _finished_s(stages: Sequence[StageTimes], passes: int, slots: list[Slot] | None = None) -> Floats:
    """Return when every pass is done, and add their phases to `slots`.

    All stages advance together, in rounds. In each, a stage runs forward the pass that the stage before it ran in the
    last round. Then one pass runs backward through them all.
    """
    count = len(stages)
    times = StageTimes._make(np.array(stages).swapaxes(0, 1))  # each by stage and scenario
    # Gradients are sent on before a stage's own are reduced, so even the last pass's take this long to reach stage 0.
    return_s = (times.backward_s + times.receive_s).cumsum(0)
    free_s = np.zeros_like(return_s)
    sent_s = np.zeros((count + 1, *free_s.shape[1:]))  # by the stage that receives
    for returning in range(1 - count, passes):
        with_last_pass = returning + count - passes
        running = slice(max(0, with_last_pass), min(count, returning + count))
        starts_s = np.maximum(free_s[running], sent_s[running] + times.receive_s[running])
        free_s[running] = starts_s + times.forward_s[running]
        if with_last_pass >= 0:
            free_s[with_last_pass] = starts_s[0] + times.last_forward_s[with_last_pass]
        sent_s[1:][running] = free_s[running]
        if slots is not None:
            by_stage = enumerate(starts_s[:, 0].tolist(), running.start)
            slots += [Slot(stage, FORWARD, stage == with_last_pass, start_s) for stage, start_s in by_stage]
        if returning < 0:
            continue
        is_last = returning == passes - 1
        starts_s = np.maximum.accumulate((free_s + return_s)[::-1])[::-1] - return_s
        free_s = starts_s + (times.last_backward_s if is_last else times.backward_s)
        if slots is not None:
            slots += [Slot(stage, BACKWARD, is_last, start_s) for stage, start_s in enumerate(starts_s[:, 0].tolist())]
    finished_s: Floats = free_s.max(0)
    return finished_s


def _period_s(stages: Sequence[StageTimes]) -> Floats:
    """The time from one pass to the next in a full pipeline.

    Between its backward of one pass and of a later one, a stage waits for the round trip to any later stage. The
    passes that are in flight between the two share that trip.
    """
    own_s = np.array([times.forward_s + times.backward_s for times in stages])
    trip_s = (own_s + [2 * times.receive_s for times in stages]).cumsum(0)
    places = np.arange(len(stages))[:, None]
    periods = [
        ((trip_s[first:] - trip_s[first] + own_s[first]) / (1 + places[first:] - first)).max(0)
        for first in range(len(stages))
    ]
    period_s: Floats = np.max(periods, axis=0)
    return period_s
