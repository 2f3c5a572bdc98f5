"""What every predictor provides, and the records that it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card
from forerun.models.priors.memory.verdict import Verdict
from forerun.models.priors.training.pipeline import JobRun

Basis = Literal["measured", "learned", "extrapolated", "analytical"]


@dataclass(frozen=True)
class Cost:
    """A predicted cost and its 90% interval. The cost's name carries the unit."""

    value: float
    low: float
    high: float
    basis: Basis

    def scaled(self, factor: float) -> "Cost":
        """Return the cost and its interval times a positive factor."""
        return Cost(self.value * factor, self.low * factor, self.high * factor, self.basis)

    def inverse(self, amount: float) -> "Cost":
        """Return an amount over the cost, as a rate is to a time."""
        return Cost(amount / self.value, amount / self.high, amount / self.low, self.basis)

    def at_most(self, limit: float) -> "Cost":
        return Cost(min(self.value, limit), min(self.low, limit), min(self.high, limit), self.basis)


@dataclass(frozen=True)
class LayerCost:
    """The part of a step that is spent in one module's own operators, not its children's."""

    name: str
    operator: str  # the costliest kind in it
    latency_ms: float
    share: float


class LayerTimes(NamedTuple):
    """Layers' costs as columns, the costliest first. A generation adds up those of many steps."""

    names: Sequence[str]
    operators: Sequence[str]
    latency_ms: NDArray[np.float64]
    shares: NDArray[np.float64]


@dataclass(frozen=True)
class Timing:
    """A step's time, by what limits it and by layer."""

    time_shares: Mapping[str, float]  # "compute", "memory" and "launches"; they add up to 1
    layer_times: LayerTimes  # they add up to the latency
    kernel_s: NDArray[np.float64]  # for each of the step's distinct kernels
    host_s: NDArray[np.float64]  # for each launch
    host_bound_until_batch: int | None = None

    @property
    def layers(self) -> tuple[LayerCost, ...]:
        names, operators, latency_ms, shares = self.layer_times
        return tuple(map(LayerCost, names, operators, latency_ms.tolist(), shares.tolist()))


@dataclass(frozen=True)
class JobTiming:
    """Where an optimiser step's time goes, on the busiest stage."""

    split_ms: Mapping[str, float]  # "compute", "communication", "bubble" and "optimizer"; they add up to the latency
    run: JobRun  # under its first scenario, it is the step as it is likeliest to run


class LoadPoint(NamedTuple):
    """What requests wait at one load."""

    load: float  # clients, or else requests a second
    waits: Mapping[str, Cost]


@dataclass(frozen=True)
class UnderLoad:
    """What a server does under a load, besides its costs."""

    alone: CapturedStep  # its longest request, with no other
    point: LoadPoint
    lengths: tuple[tuple[int, int], ...]  # a prompt's tokens and the new tokens, of each kind of request
    is_drifting: bool  # its clients' answers were taken to vary a little in length
    requests_per_client: int  # 0 without clients
    most_in_flight: int  # about how many requests it runs at once
    rates: Mapping[str, Cost]  # "requests_per_s" and "tokens_per_s", which counts new tokens
    peak_cache_bytes: int  # on one GPU
    preemptions_per_request: float
    time_shares: Mapping[str, float]  # as in `Timing`, of the time that it is busy
    split: Mapping[str, float]  # of all the time, by kind of work
    curve: Callable[[], list[LoadPoint]]  # runs it from a light load to a full one


@dataclass(frozen=True)
class MemoryUse:
    """A GPU's memory when a step's tensors peak."""

    split_bytes: Mapping[str, int]  # they add up to `memory_bytes`
    peak_phase: str  # "forward", "backward" or "optimizer"
    context_bytes: int  # part of the split's overhead
    usable_bytes: int  # the card's memory, less what the driver keeps
    stage_bytes: tuple[int, ...] = ()  # `memory_bytes` on each stage of a pipeline


@dataclass(frozen=True)
class LayerUse:
    """One layer of an FPGA design, with the normalisation and activation that were joined to it."""

    name: str
    kind: str
    reuse: int  # as it was made legal
    costs: Mapping[str, float]  # over all layers they add up to the design's, before rounding


@dataclass(frozen=True)
class ChipUse:
    """What an FPGA offers, and what each layer of a design takes of it."""

    imitates: str  # the tool and the stage
    bram_kb: int  # the size of what `bram` counts
    available: Mapping[str, int]
    layers: tuple[LayerUse, ...]  # in the order that they run


@dataclass(frozen=True)
class Estimate:
    """One predictor's part of an answer."""

    costs: Mapping[str, Cost] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    timing: Timing | None = None
    job: JobTiming | None = None
    memory: MemoryUse | None = None
    verdict: Verdict | None = None
    chip: ChipUse | None = None
    load: UnderLoad | None = None


class Stored(Protocol):
    """What a predictor's folder holds, whether it reads graphs or features."""

    @property
    def card(self) -> Card: ...

    @property
    def costs(self) -> tuple[str, ...]:
        """The names of the costs that it learned."""

    def arrays(self) -> Mapping[str, NDArray[Any]]:
        """What is stored beside the card."""


class Predictor(Stored, Protocol):
    """A stored predictor that reads a model's graph."""

    def estimate(self, captured: CapturedStep) -> Estimate: ...
