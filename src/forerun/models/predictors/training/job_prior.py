"""One optimiser step of a job as times that can be scaled: its kernels, its host and its transfers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.interface import Timing
from forerun.models.predictors.training.collective_law import CollectiveLaw
from forerun.models.predictors.training.parts import Part
from forerun.models.predictors.training.planning import Planner, StagePlan
from forerun.models.priors.kernels.schedule import Kernel
from forerun.models.priors.training.pipeline import OPTIMIZER, JobRun, StageTimes, run_pipeline
from forerun.models.priors.training.streams import COMMUNICATION, Floats, Launches, Span, Streams
from forerun.models.priors.training.transfers import ALL_REDUCE
from forerun.workloads.core.layout import Layout

_STALLED_SHARE = 0.25  # of the host's time, before training corrects it
_ALIGNED = 8  # elements between a matrix's rows
# Judgements of the host's time for a call that goes through Python, beyond that of an operator of PyTorch's own.
_PYTHON_CALL_S = {"all_reduce": 5e-6, "_dequantise": 60e-6}


@dataclass(frozen=True)
class JobPrior:
    """The launches are those of one pass through every stage."""

    layout: Layout
    host_s: Floats
    device_s: Floats
    waits: NDArray[np.bool_]
    part_of: NDArray[np.intp]
    optimizer_launches: slice
    plans: list[StagePlan]

    @classmethod
    def from_pass(cls, captured: CapturedStep, timing: Timing, law: CollectiveLaw) -> "JobPrior":
        """`timing` is that of the step's kernels, run once on one GPU."""
        launches = captured.launches
        kinds = [kernel.call.kind for kernel in launches.kernels]
        is_collective = np.array([kind == ALL_REDUCE for kind in kinds])
        host_s = timing.host_s + np.array([_PYTHON_CALL_S.get(kind, 0.0) for kind in kinds])[launches.kernel_of]
        device_s = (timing.kernel_s * ~is_collective)[launches.kernel_of]
        if not captured.device.platform.queues_kernels:  # one set of cores does both
            host_s, device_s = np.zeros_like(host_s), host_s + device_s
        planner = Planner(captured, law, np.flatnonzero(is_collective[launches.kernel_of]))
        stepping = planner.launches_in(
            range(captured.stages[0].blocks.optimizer_start, len(captured.operators.place_of))
        )
        part_of = np.array([*map(_part, launches.kernels)], np.intp)[launches.kernel_of]
        part_of[stepping] = Part.OPTIMIZER
        plans = [*map(planner.plan, captured.stages)]
        return cls(captured.settings.layout, host_s, device_s, launches.waits, part_of, stepping, plans)

    def run(self, factors: Floats) -> JobRun:
        """Run the step. `factors` has a row for each `Part`, and a column for each scenario."""
        host_s = np.outer(self.host_s, factors[Part.HOST])
        device_s = self.device_s[:, None] * factors[self.part_of] + host_s * (_STALLED_SHARE * factors[Part.STALL])
        launches = Launches(host_s, device_s, self.waits)
        stages, spans = zip(*(self._run_stage(plan, launches, factors) for plan in self.plans), strict=True)
        return JobRun(run_pipeline(stages, self.layout.passes), list(stages), list(spans))

    def _run_stage(self, plan: StagePlan, launches: Launches, factors: Floats) -> tuple[StageTimes, list[list[Span]]]:
        streams = Streams.at_rest(factors.shape[1])
        laps = []
        for phase in plan.phases:
            host_s, device_s, waits = launches.part(phase.launches)
            host_s = host_s + np.outer(phase.more_host_s, factors[Part.HOST])
            streams.run(phase.name, Launches(host_s, device_s, waits), phase.transfers.timed(factors))
            streams.occupy(phase.name, np.full(factors.shape[1], phase.adding_s))
            if self.layout.stages > 1:  # the host waits for what the next stage sends
                streams.synchronise()
            laps.append(streams.lap())
        host_s, device_s, waits = launches.part(self.optimizer_launches)
        streams.run(OPTIMIZER, Launches(host_s * plan.optimizer_calls, device_s * plan.optimizer_work, waits))
        streams.occupy(OPTIMIZER, plan.own_optimizer_s * factors[plan.own_optimizer_part])
        streams.occupy(COMMUNICATION, plan.closing.times_s(factors).sum(0))
        laps.append(streams.lap())
        lengths_s, spans = zip(*laps[:2], *laps[-3:], strict=True)  # a lone pass is the ordinary one too
        return StageTimes._make([*lengths_s, plan.receiving.times_s(factors).sum(0)]), list(spans)


def _part(kernel: Kernel) -> Part:
    if kernel.work.op_class == "attention":
        return Part.ATTENTION_BACKWARD if kernel.call.kind.endswith("backward") else Part.ATTENTION
    if kernel.call.kind in ("bmm", "baddbmm"):
        return Part.BATCHED_PRODUCT
    if kernel.call.kind == "_scaled_mm":
        return Part.FLOAT8_PRODUCT
    if kernel.call.kind in ("mm", "addmm"):
        matrices = kernel.call.inputs[-2:] + kernel.call.outputs
        if any(max(matrix.strides) % _ALIGNED for matrix in matrices):
            return Part.UNALIGNED_PRODUCT
    return Part.PRODUCT if kernel.work.matrices else Part.OTHER
