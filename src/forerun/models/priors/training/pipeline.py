"""The 1F1B schedule: a stage runs forward until the pipeline is full, and then backward and forward in turn."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from forerun.models.priors.training.streams import Floats, Span

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
_STEADY_PASSES = 4  # that are run after the pipeline has filled. Any more take as long as the slowest stage.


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
    slots: list[Slot]
    passes_run: int  # which the slots show


class JobRun(NamedTuple):
    """A step under some scenarios."""

    pipeline: PipelineRun
    stages: list[StageTimes]
    spans: list[list[list[Span]]]  # by stage and by the phases of `StageTimes`, each from its own start


def run_pipeline(stages: Sequence[StageTimes], passes: int) -> PipelineRun:
    """Return a step's length. One stage is plain accumulation."""
    count = len(stages)
    passes_run = min(passes, count + _STEADY_PASSES)
    free_s = [np.zeros_like(stages[0].forward_s)] * count
    arrival_s: dict[tuple[int, str, int], Floats] = {}  # by stage, phase and pass
    slots = []
    for stage, phase, number in _in_order(count, passes_run):
        times = stages[stage]
        is_last = number == passes_run - 1
        start_s = np.maximum(free_s[stage], arrival_s.pop((stage, phase, number), 0.0))
        slots.append(Slot(stage, phase, is_last, start_s[0]))
        if phase == FORWARD:
            free_s[stage] = start_s + (times.last_forward_s if is_last else times.forward_s)
            if stage + 1 < count:
                arrival_s[stage + 1, FORWARD, number] = free_s[stage] + stages[stage + 1].receive_s
        else:
            free_s[stage] = start_s + (times.last_backward_s if is_last else times.backward_s)
            # Gradients are sent on before the stage's own are reduced.
            arrival_s[stage - 1, BACKWARD, number] = start_s + times.backward_s + times.receive_s
    # The gradients' norm needs every stage, so none steps early.
    finished_s = np.max(free_s, axis=0)
    slots += [Slot(stage, OPTIMIZER, True, finished_s[0]) for stage in range(count)]
    optimizer_s = np.max([times.optimizer_s for times in stages], axis=0)
    return PipelineRun(finished_s + (passes - passes_run) * _period_s(stages) + optimizer_s, slots, passes_run)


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


def _in_order(stages: int, passes: int) -> Iterator[tuple[int, str, int]]:
    """Each stage's phases in its own order, and each after the one that it waits for: as if all took one tick."""
    ticks = []
    for stage in range(stages):
        warm_up = stages - stage
        for number in range(passes):
            ticks.append((stage + (number if number < warm_up else 2 * number), stage, FORWARD, number))
            ticks.append((2 * (number + stages) - 1 - stage, stage, BACKWARD, number))
    return (tick[1:] for tick in sorted(ticks))
