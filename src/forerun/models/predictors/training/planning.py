"""Places a stage's transfers among its launches, and times them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictors.training.collective_law import CollectiveLaw
from forerun.models.predictors.training.parts import Part
from forerun.models.priors.memory.job import state_bytes
from forerun.models.priors.training import optimizer
from forerun.models.priors.training.links import Links
from forerun.models.priors.training.pipeline import BACKWARD, FORWARD
from forerun.models.priors.training.stages import Stage
from forerun.models.priors.training.streams import Floats, TimedTransfer
from forerun.models.priors.training.transfers import (
    ALL_GATHER,
    ALL_REDUCE,
    COLLECTIVES,
    Transfer,
    closing_transfers,
    pass_transfers,
)
from forerun.workloads.core.settings import ADAMW_8BIT

# Judgements. Training corrects those that its rows depend on.
_HOOK_S = 100e-6  # the host's time to set up a transfer
_STOLEN_SHARE = 0.1  # of a collective's time, by which the kernels beside it are slower
_COPY_BANDWIDTH_SHARE = 0.85
_HOST_LINK_SHARE = 0.75
_ADDING_PASSES = 3  # over a gradient, to add it to the sum so far


class Transfers(NamedTuple):
    """Some transfers, with an entry for each. Their moments are places among a phase's launches."""

    issued: list[int]
    needed: list[int]
    local_s: Floats  # within the node
    local_part: NDArray[np.intp]
    network_s: Floats
    copy_s: Floats

    def times_s(self, factors: Floats) -> Floats:
        """Return the times by transfer and scenario."""
        local_s: Floats = self.local_s[:, None] * factors[self.local_part]
        return local_s.clip(min=np.outer(self.network_s, factors[Part.NETWORK]))

    def timed(self, factors: Floats) -> list[TimedTransfer]:
        if not self.issued:
            return []
        times_s = self.times_s(factors)
        is_collective = self.local_part[:, None] == Part.LINK
        stolen_s = (self.copy_s[:, None] + _STOLEN_SHARE * times_s * is_collective) * factors[Part.OVERLAP]
        blocks = (self.local_part == Part.LAYER_LINK).tolist()
        return list(map(TimedTransfer, self.issued, self.needed, times_s, stolen_s, blocks))


class Phase(NamedTuple):
    """A stage's forward or backward."""

    name: str
    launches: slice
    transfers: Transfers
    more_host_s: Floats  # by launch
    adding_s: float  # of new gradients to the earlier ones


class StagePlan(NamedTuple):
    """All that one stage does in a step."""

    phases: list[Phase]  # of an ordinary pass if there are several, and then of the last
    optimizer_work: float  # factors on the captured optimiser's device time and host time
    optimizer_calls: float
    own_optimizer_s: float  # of one that takes the captured one's place
    own_optimizer_part: int
    closing: Transfers
    receiving: Transfers


class Planner:
    """Plans the stages of one step."""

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

    def plan(self, stage: Stage) -> StagePlan:
        settings, layout = self._settings, self._layout
        phases = [phase for is_last in (False, True)[layout.passes == 1 :] for phase in self._phases(stage, is_last)]
        work = optimizer.OptimizerShare.for_stage(stage, settings).work
        stepping: tuple[float, float, float, int] = (work, stage.trained_share, 0.0, Part.OPTIMIZER)
        if layout.offload:
            own_s = optimizer.host_step_s(stage, settings, state_bytes(self._captured.plain_trace))
            stepping = (0.0, 0.0, own_s, Part.HOST_OPTIMIZER)
        elif settings.optimizer == ADAMW_8BIT:
            stepping = (0.0, 0.0, optimizer.eight_bit_step_s(stage, settings, self._captured.device), Part.OPTIMIZER)
        closing = self._timed(closing_transfers(stage, settings), 0)
        if stage.borrowed_bytes:
            closing = _joined(closing, self._between_stages(0, stage.index, stage.borrowed_bytes))
        # A layer's GPUs all hold the activations, so each sends a part.
        received_bytes = stage.received_bytes / layout.tensor_parallel
        receiving = (
            self._between_stages(stage.index - 1, stage.index, received_bytes) if stage.index else self._timed([], 0)
        )
        return StagePlan(phases, *stepping, closing, receiving)

    def _phases(self, stage: Stage, is_last: bool) -> list[Phase]:
        transfers = pass_transfers(stage, self._settings, is_last)
        in_forward = [each for each in transfers if each.issued < stage.forward.stop]
        in_backward = [each for each in transfers if each.issued >= stage.forward.stop]
        return [
            self._phase(FORWARD, stage.forward, in_forward, 0.0),
            self._phase(BACKWARD, stage.backward, in_backward, self._adding_s(stage, is_last)),
        ]

    def _adding_s(self, stage: Stage, is_last: bool) -> float:
        """Of several passes, all but one add their gradients up. Megatron's products add as they write, in float32."""
        widening = optimizer.master_widening(stage, self._settings)
        if self._layout.offload:
            passes = 0
        elif self._settings.runs_under.keeps_master_weights:
            passes = widening
        else:
            passes = 0 if is_last else _ADDING_PASSES * (widening if stage.shards > 1 else 1)
        return passes * stage.gradient_bytes / stage.shards / self._copy_bytes_per_s

    def _phase(self, name: str, positions: range, transfers: list[Transfer], adding_s: float) -> Phase:
        launches = self.launches_in(positions)
        timed = self._timed(transfers, launches.start)
        count = launches.stop - launches.start
        hooks_s = np.zeros(count + 1)
        np.add.at(hooks_s, timed.issued, _HOOK_S)
        return Phase(name, launches, _joined(self._within_layers(launches), timed), hooks_s[:count], adding_s)

    def _timed(self, transfers: list[Transfer], first_launch: int) -> Transfers:
        kinds = np.array([each.kind for each in transfers], str)
        sizes = np.array([each.bytes for each in transfers], float)
        is_collective = np.isin(kinds, COLLECTIVES)
        node_s, network_s = self._law.times_s(kinds, sizes, self._links.replica_group, self._links.link_gb_s)
        over_pcie_s = sizes / (1e9 * _HOST_LINK_SHARE * self._links.host_link_gb_s)
        return Transfers(
            issued=(self._op_of.searchsorted([each.issued for each in transfers]) - first_launch).tolist(),
            needed=(self._op_of.searchsorted([each.needed for each in transfers]) - first_launch).tolist(),
            local_s=np.where(is_collective, node_s, over_pcie_s),
            local_part=np.where(is_collective, Part.LINK, Part.HOST_LINK),
            network_s=network_s * is_collective,
            copy_s=np.array([each.copied_bytes for each in transfers], float) / self._copy_bytes_per_s,
        )

    def _within_layers(self, launches: slice) -> Transfers:
        """Tensor parallelism's all-reduces are among the launches, and what follows each needs its result."""
        places = self._layer_collectives[slice(*self._layer_collectives.searchsorted([launches.start, launches.stop]))]
        schedule = self._captured.launches
        sizes = np.array([schedule.kernels[each].call.inputs[0].bytes for each in schedule.kernel_of[places]], float)
        node_s, network_s = self._law.times_s(ALL_REDUCE, sizes, self._links.tensor_group, self._links.link_gb_s)
        after = (places + 1 - launches.start).tolist()
        parts = np.full(len(after), Part.LAYER_LINK)
        return Transfers(after, after, node_s, parts, network_s, np.zeros(len(after)))

    def _between_stages(self, earlier: int, later: int, size_bytes: float) -> Transfers:
        """Sending a message is as an all-gather of twice its size between two GPUs."""
        pair = self._links.stage_pair(earlier, later)
        node_s, network_s = self._law.times_s(ALL_GATHER, np.array([2.0 * size_bytes]), pair, self._links.link_gb_s)
        return Transfers([0], [0], node_s, np.array([Part.LINK]), network_s, np.zeros(1))


def _joined(first: Transfers, second: Transfers) -> Transfers:
    times = (np.concatenate(pair) for pair in zip(first[2:], second[2:], strict=True))
    return Transfers(first.issued + second.issued, first.needed + second.needed, *times)
