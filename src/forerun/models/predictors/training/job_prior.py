"""One optimiser step of a job as times that can be scaled: its kernels, its host and its transfers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.interface import Timing
from forerun.models.predictors.training.collective_law import CollectiveLaw
from forerun.models.priors.kernels.schedule import Kernel
from forerun.models.priors.memory.job import state_bytes
from forerun.models.priors.training import optimizer
from forerun.models.priors.training.links import Links
from forerun.models.priors.training.pipeline import BACKWARD, FORWARD, OPTIMIZER, JobRun, StageTimes, run_pipeline
from forerun.models.priors.training.stages import Stage
from forerun.models.priors.training.streams import COMMUNICATION, Floats, Launches, Span, Streams, TimedTransfer
from forerun.models.priors.training.transfers import (
    ALL_GATHER,
    ALL_REDUCE,
    COLLECTIVES,
    Transfer,
    closing_transfers,
    pass_transfers,
)
from forerun.workloads.core.layout import Layout
from forerun.workloads.core.settings import ADAMW_8BIT

# What a scenario has a factor for.
KERNEL_PARTS = ("product", "float8_product", "attention", "attention_backward", "other", "optimizer")
TRANSFER_PARTS = ("link", "layer_link", "network", "host_link", "overlap")
PARTS = (*KERNEL_PARTS, "host", "host_optimizer", *TRANSFER_PARTS)
_OPTIMIZER, _HOST, _HOST_OPTIMIZER, _LINK, _LAYER_LINK, _NETWORK, _HOST_LINK, _OVERLAP = range(5, len(PARTS))

# Judgements. Training corrects those that its rows depend on.
_PYTHON_CALL_S = {"all_reduce": 40e-6, "_dequantise": 60e-6}  # more than an operator of PyTorch's own takes
_HOOK_S = 100e-6  # the host's time to set up a transfer
_STOLEN_SHARE = 0.1  # of a collective's time, by which the kernels beside it are slower
_COPY_BANDWIDTH_SHARE = 0.85
_HOST_LINK_SHARE = 0.75
_ADDING_PASSES = 3  # over a gradient, to add it to the sum so far


class _Transfers(NamedTuple):
    """Some transfers, with an entry for each. Their moments are places among a phase's launches."""

    issued: list[int]
    needed: list[int]
    local_s: Floats  # within the node
    local_part: NDArray[np.intp]
    network_s: Floats
    copy_s: Floats

    def times_s(self, factors: Floats) -> Floats:
        """Return the times by transfer and scenario."""
        return np.maximum(self.local_s[:, None] * factors[self.local_part], np.outer(self.network_s, factors[_NETWORK]))

    def timed(self, factors: Floats) -> list[TimedTransfer]:
        if not self.issued:
            return []
        times_s = self.times_s(factors)
        is_collective = self.local_part[:, None] == _LINK
        stolen_s = (self.copy_s[:, None] + _STOLEN_SHARE * times_s * is_collective) * factors[_OVERLAP]
        blocks = (self.local_part == _LAYER_LINK).tolist()
        return list(map(TimedTransfer, self.issued, self.needed, times_s, stolen_s, blocks))


class _Phase(NamedTuple):
    """A stage's forward or backward."""

    name: str
    launches: slice
    transfers: _Transfers
    more_host_s: Floats  # by launch
    adding_s: float  # of new gradients to the earlier ones


class _StagePlan(NamedTuple):
    """All that one stage does in a step."""

    phases: list[_Phase]  # of an ordinary pass if there are several, and then of the last
    optimizer_work: float  # factors on the captured optimiser's device time and host time
    optimizer_calls: float
    own_optimizer_s: float  # of one that takes the captured one's place
    own_optimizer_part: int
    closing: _Transfers
    receiving: _Transfers


@dataclass(frozen=True)
class JobPrior:
    """The launches are those of one pass through every stage."""

    layout: Layout
    host_s: Floats
    device_s: Floats
    waits: NDArray[np.bool_]
    part_of: NDArray[np.intp]
    optimizer_launches: slice
    plans: list[_StagePlan]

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
        planner = _Planner(captured, law, np.flatnonzero(is_collective[launches.kernel_of]))
        stepping = planner.launches_in(range(captured.stages[0].blocks.optimizer_start, len(captured.operators.place_of)))
        part_of = np.array([*map(_part, launches.kernels)], np.intp)[launches.kernel_of]
        part_of[stepping] = _OPTIMIZER
        plans = [*map(planner.plan, captured.stages)]
        return cls(captured.settings.layout, host_s, device_s, launches.waits, part_of, stepping, plans)

    @cached_property
    def device_shares(self) -> dict[str, float]:
        """Each of KERNEL_PARTS' share of the kernels' time, over all of a step's passes."""
        part_s = np.bincount(self.part_of, self.device_s, len(KERNEL_PARTS))
        part_s[_OPTIMIZER] *= sum(plan.optimizer_work for plan in self.plans) / self.layout.passes
        return dict(zip(KERNEL_PARTS, (part_s / part_s.sum()).tolist(), strict=True))

    @property
    def passes_of_work(self) -> float:
        """How much the GPUs of one pipeline do in a step between them, in runs of the captured step."""
        optimizer_share = self.device_s[self.optimizer_launches].sum() / self.device_s.sum()
        stepped = sum(plan.optimizer_work for plan in self.plans)
        return float(self.layout.passes * (1 - optimizer_share) + stepped * optimizer_share)

    def run(self, factors: Floats) -> JobRun:
        """Run the step. `factors` has a row for each of PARTS, and a column for each scenario."""
        launches = Launches(np.outer(self.host_s, factors[_HOST]), self.device_s[:, None] * factors[self.part_of], self.waits)
        stages, spans = zip(*(self._run_stage(plan, launches, factors) for plan in self.plans), strict=True)
        return JobRun(run_pipeline(stages, self.layout.passes), list(stages), list(spans))

    def _run_stage(self, plan: _StagePlan, launches: Launches, factors: Floats) -> tuple[StageTimes, list[list[Span]]]:
        streams = Streams.at_rest(factors.shape[1])
        laps = []
        for phase in plan.phases:
            host_s, device_s, waits = (column[phase.launches] for column in launches)
            host_s = host_s + np.outer(phase.more_host_s, factors[_HOST])
            streams.run(phase.name, Launches(host_s, device_s, waits), phase.transfers.timed(factors))
            streams.occupy(phase.name, np.full(factors.shape[1], phase.adding_s))
            if self.layout.stages > 1:  # the host waits for what the next stage sends
                streams.synchronise()
            laps.append(streams.lap())
        host_s, device_s, waits = (column[self.optimizer_launches] for column in launches)
        streams.run(OPTIMIZER, Launches(host_s * plan.optimizer_calls, device_s * plan.optimizer_work, waits))
        streams.occupy(OPTIMIZER, plan.own_optimizer_s * factors[plan.own_optimizer_part])
        streams.occupy(COMMUNICATION, plan.closing.times_s(factors).sum(0))
        laps.append(streams.lap())
        lengths_s, spans = zip(*(*laps[:2], *laps[-3:]), strict=True)
        return StageTimes(*lengths_s, plan.receiving.times_s(factors).sum(0)), list(spans)  # type: ignore[call-arg]


def _part(kernel: Kernel) -> int:
    if kernel.work.op_class == "attention":
        return PARTS.index("attention_backward" if kernel.call.kind.endswith("backward") else "attention")
    if kernel.work.matrices:
        return PARTS.index("float8_product" if kernel.call.kind == "_scaled_mm" else "product")
    return PARTS.index("other")


class _Planner:
    """Places a step's transfers among its launches, and times them."""

    def __init__(self, captured: CapturedStep, law: CollectiveLaw, layer_collectives: NDArray[np.intp]) -> None:
        self._captured = captured
        self._settings = captured.settings
        self._layout = captured.settings.layout
        self._law = law
        self._links = Links.for_job(captured.device, captured.settings)
        self._op_of = captured.launches.op_of
        self._layer_collectives = layer_collectives  # places among the launches
        self._copy_bytes_per_s = 1e9 * captured.device.bandwidth_gb_s * _COPY_BANDWIDTH_SHARE

    def launches_in(self, positions: range) -> slice:
        return slice(*self._op_of.searchsorted([positions.start, positions.stop]).tolist())

    def plan(self, stage: Stage) -> _StagePlan:
        settings, layout = self._settings, self._layout
        phases = [phase for is_last in (False, True)[layout.passes == 1 :] for phase in self._phases(stage, is_last)]
        work = optimizer.OptimizerShare.for_stage(stage, settings).work
        stepping: tuple[float, float, float, int] = (work, stage.trained_share, 0.0, _OPTIMIZER)
        if layout.offload:
            own_s = optimizer.host_step_s(stage, settings, state_bytes(self._captured.plain_trace))
            stepping = (0.0, 0.0, own_s, _HOST_OPTIMIZER)
        elif settings.optimizer == ADAMW_8BIT:
            stepping = (0.0, 0.0, optimizer.eight_bit_step_s(stage, settings, self._captured.device), _OPTIMIZER)
        closing = self._timed(closing_transfers(stage, settings), 0)
        if stage.borrowed_bytes:
            closing = _joined(closing, self._between_stages(0, stage.index, stage.borrowed_bytes))
        # A layer's GPUs all hold the activations, so each sends a part.
        received_bytes = stage.received_bytes / layout.tensor_parallel
        receiving = self._between_stages(stage.index - 1, stage.index, received_bytes) if stage.index else self._timed([], 0)
        return _StagePlan(phases, *stepping, closing, receiving)

    def _phases(self, stage: Stage, is_last: bool) -> list[_Phase]:
        transfers = pass_transfers(stage, self._settings, is_last)
        in_forward = [each for each in transfers if each.issued < stage.forward.stop]
        in_backward = [each for each in transfers if each.issued >= stage.forward.stop]
        return [
            self._phase(FORWARD, stage.forward, in_forward, 0.0),
            self._phase(BACKWARD, stage.backward, in_backward, self._adding_s(stage, is_last)),
        ]

    def _adding_s(self, stage: Stage, is_last: bool) -> float:
        """Of several passes, all but one add their gradients up. Megatron adds every pass's into its own buffer."""
        has_own_buffer = self._settings.runs_under.keeps_master_weights
        if self._layout.offload or (is_last and not has_own_buffer):
            return 0.0
        widening = optimizer.master_widening(stage, self._settings) if has_own_buffer or stage.shards > 1 else 1
        return _ADDING_PASSES * widening * stage.gradient_bytes / stage.shards / self._copy_bytes_per_s

    def _phase(self, name: str, positions: range, transfers: list[Transfer], adding_s: float) -> _Phase:
        launches = self.launches_in(positions)
        timed = self._timed(transfers, launches.start)
        count = launches.stop - launches.start
        hooks = np.bincount(np.minimum(timed.issued, max(0, count - 1)).astype(np.intp), minlength=count)[:count]
        return _Phase(name, launches, _joined(self._within_layers(launches), timed), _HOOK_S * hooks, adding_s)

    def _timed(self, transfers: list[Transfer], first_launch: int) -> _Transfers:
        kinds = np.array([each.kind for each in transfers], str)
        sizes, issued, needed, copied = np.array([each[1:] for each in transfers], float).reshape(-1, 4).T
        is_collective = np.isin(kinds, COLLECTIVES)
        node_s, network_s = self._law.times_s(kinds, sizes, self._links.replica_group, self._links.link_gb_s)
        over_pcie_s = sizes / (1e9 * _HOST_LINK_SHARE * self._links.host_link_gb_s)
        return _Transfers(
            issued=(self._op_of.searchsorted(issued) - first_launch).tolist(),
            needed=(self._op_of.searchsorted(needed) - first_launch).tolist(),
            local_s=np.where(is_collective, node_s, over_pcie_s),
            local_part=np.where(is_collective, _LINK, _HOST_LINK),
            network_s=network_s * is_collective,
            copy_s=copied / self._copy_bytes_per_s,
        )

    def _within_layers(self, launches: slice) -> _Transfers:
        """Tensor parallelism's all-reduces are among the launches, and what follows each needs its result."""
        places = self._layer_collectives[slice(*self._layer_collectives.searchsorted([launches.start, launches.stop]))]
        schedule = self._captured.launches
        sizes = np.array([schedule.kernels[each].call.inputs[0].bytes for each in schedule.kernel_of[places]], float)
        node_s, network_s = self._law.times_s(ALL_REDUCE, sizes, self._links.tensor_group, self._links.link_gb_s)
        after = (places + 1 - launches.start).tolist()
        return _Transfers(after, after, node_s, np.full(len(after), _LAYER_LINK), network_s, np.zeros(len(after)))

    def _between_stages(self, earlier: int, later: int, size_bytes: float) -> _Transfers:
        """Sending a message is as an all-gather of twice its size between two GPUs."""
        pair = self._links.stage_pair(earlier, later)
        node_s, network_s = self._law.times_s(ALL_GATHER, np.array([2.0 * size_bytes]), pair, self._links.link_gb_s)
        return _Transfers([0], [0], node_s, np.array([_LINK]), network_s, np.zeros(1))


def _joined(first: _Transfers, second: _Transfers) -> _Transfers:
    times = (np.concatenate(pair) for pair in zip(first[2:], second[2:], strict=True))
    return _Transfers(first.issued + second.issued, first.needed + second.needed, *times)
