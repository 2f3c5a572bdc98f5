"""How a training job's GPUs are arranged."""

import math
from dataclasses import dataclass

from forerun.errors import ForerunError, join_or

DDP, ZERO1, ZERO2, FSDP = SHARDINGS = ("ddp", "zero1", "zero2", "fsdp")
OFFLOADED_OPTIMIZER, OFFLOADED_WEIGHTS = OFFLOADS = ("optimizer", "weights")
USUAL_DEVICES_PER_NODE = 8


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Ranks are numbered as Megatron numbers them: a layer's shares first, then the replicas, then the stages."""

    devices: int = 1
    tensor_parallel: int = 1
    stages: int = 1
    devices_per_node: int = USUAL_DEVICES_PER_NODE
    sharding: str = DDP
    passes: int = 1  # for each optimiser step
    offload: str | None = None

    def __post_init__(self) -> None:
        size = self.tensor_parallel * self.stages
        if self.devices % size:
            multiples = (self.devices // size * size, -(-self.devices // size) * size)
            raise ForerunError(
                f"One replica takes {size:,} GPUs (--tensor-parallel {self.tensor_parallel} x --pipeline-parallel "
                f"{self.stages}), which does not divide --devices {self.devices}. "
                f"Use --devices {join_or(str(count) for count in multiples if count)}{self._other_sizes()}."
            )

    def _other_sizes(self) -> str:
        """Say what size would divide the GPUs as they are."""
        if self.devices % self.tensor_parallel:
            if self.devices % self.stages:
                return ""
            return f", or --tensor-parallel {nearest_divisors(self.devices // self.stages, self.tensor_parallel)}"
        return f", or --pipeline-parallel {nearest_divisors(self.devices // self.tensor_parallel, self.stages)}"

    @property
    def replicas(self) -> int:
        return self.devices // (self.tensor_parallel * self.stages)

    @property
    def all_passes(self) -> int:
        """The passes of one optimiser step, over all replicas."""
        return self.passes * self.replicas

    @property
    def nodes(self) -> int:
        return -(-self.devices // self.devices_per_node)

    @property
    def devices_in_node(self) -> int:
        """The GPUs of the fullest node."""
        return min(self.devices, self.devices_per_node)

    @property
    def is_one_pass(self) -> bool:
        """Whether a step is the captured graph, run once on one GPU."""
        return self.devices == self.passes == 1 and not self.offload

    @property
    def optimizer_shards(self) -> int:
        """Into how many parts the replicas cut the optimiser's state and its work."""
        return 1 if self.sharding == DDP else self.replicas

    @property
    def gathers_weights(self) -> bool:
        """Whether each block's weights arrive just before it runs, and its gradients leave just after."""
        return self.offload == OFFLOADED_WEIGHTS or (self.replicas > 1 and self.sharding in (ZERO2, FSDP))

    @property
    def frees_weights(self) -> bool:
        """Whether a block gives its weights up after forward, and so gathers them again for backward."""
        return self.offload == OFFLOADED_WEIGHTS or (self.replicas > 1 and self.sharding == FSDP)

    def passes_in_flight(self, stage: int) -> int:
        """Return how many passes a stage has run forward and not yet backward, at most, under 1F1B."""
        return min(self.passes, self.stages - stage)


def nearest_divisors(total: int, wanted: int) -> str:
    """Name the divisors of `total` on either side of a number that is none."""
    below = max(each for each in divisors(total) if each <= wanted)
    above = min((each for each in divisors(total) if each >= wanted), default=below)
    return join_or(map(str, sorted({below, above})))


def divisors(total: int) -> list[int]:
    """Return a number's divisors, the smallest first."""
    small = [each for each in range(1, math.isqrt(total) + 1) if total % each == 0]
    return sorted({*small, *(total // each for each in small)})
