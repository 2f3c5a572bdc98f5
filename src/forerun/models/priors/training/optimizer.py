"""How a job's optimiser differs from the captured one: wider with master weights, narrower in 8 bits, and sharded."""

from typing import NamedTuple

from forerun.devices import Device
from forerun.models.priors.training.stages import Stage
from forerun.workloads.core.settings import ADAMW_8BIT, Settings

_MOMENT_BYTES_IN_8_BITS = 1 + 4 / 256  # bitsandbytes gives each 256 values a float32 scale
# From torchtune's one reading on an A100: its kernel searches a table for each value, which is slow.
_CLOCKS_PER_8BIT_WEIGHT = 3.5
_HOST_S_PER_8BIT_TENSOR = 40e-6  # it launches a kernel for each tensor, and waits for it
# Judgements of what the host's optimiser gets of its memory's bandwidth: for one GPU's process, and for a whole node.
_HOST_GB_S, _NODE_GB_S = 40, 100


class OptimizerShare(NamedTuple):
    """One GPU's part of the optimiser, against the captured step's."""

    work: float  # a factor on its kernels' traffic
    state: float  # and on its memory
    master_bytes: int  # of float32 weights beside the model's own

    @classmethod
    def for_stage(cls, stage: Stage, settings: Settings) -> "OptimizerShare":
        share = stage.trained_share / settings.layout.optimizer_shards
        element_bytes = stage.blocks.gradient_element_bytes
        widening = master_widening(stage, settings)
        state = _MOMENT_BYTES_IN_8_BITS / element_bytes if settings.optimizer == ADAMW_8BIT else widening
        master_bytes = widening * stage.gradient_bytes // settings.layout.optimizer_shards if widening > 1 else 0
        return cls(share * widening, share * state, master_bytes)


def master_widening(stage: Stage, settings: Settings) -> int:
    """Return how many times wider the weights that are stepped are than those that are run."""
    return max(1, 4 // stage.blocks.gradient_element_bytes) if settings.has_master_weights else 1


def eight_bit_step_s(stage: Stage, settings: Settings, device: Device) -> float:
    """Return the time of bitsandbytes' AdamW."""
    weights = stage.gradient_bytes / stage.blocks.gradient_element_bytes / settings.layout.optimizer_shards
    searching_s = weights * _CLOCKS_PER_8BIT_WEIGHT / (device.parallel_units * device.clock_mhz * 1e6)
    # It reads a gradient, and rewrites the weight and both moments.
    weight_bytes = stage.blocks.gradient_element_bytes * master_widening(stage, settings)
    moving_s = weights * (3 * weight_bytes + 4 * _MOMENT_BYTES_IN_8_BITS) / (1e9 * device.bandwidth_gb_s)
    return max(searching_s, moving_s) + _HOST_S_PER_8BIT_TENSOR * int(stage.holds_gradient.sum())


def host_step_s(stage: Stage, settings: Settings, state_bytes: float) -> float:
    """Return the time of a fused optimiser on the host. `state_bytes` is the captured step's."""
    share = OptimizerShare.for_stage(stage, settings)
    weight_bytes = share.work * int(stage.blocks.gradients.bytes.sum())
    traffic_bytes = 3 * weight_bytes + 2 * share.state * state_bytes  # it reads the gradients, and rewrites the rest
    return traffic_bytes / (1e9 * min(_HOST_GB_S, _NODE_GB_S / settings.layout.devices_in_node))
