"""One step on one device, as the arrays that the network and the timeline read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from forerun.devices import Device
from forerun.errors import ForerunError
from forerun.models import host, prior, timeline
from forerun.models.features import QUANTITIES, KernelTable
from forerun.models.fpga import table as layers
from forerun.models.kernels import Schedule
from forerun.workloads.circuit.summary import Summary
from forerun.workloads.graph import Step

KERNEL = "kernel"  # as a regime's mode
MOST_LAUNCHES_OF_KERNEL = 5
_LEAST_WEIGHT = 1e-3


def mode_of(step: Step, launches: int, device: Device) -> str:
    """A GPU's single kernels are timed otherwise than models are, and their errors do not average out."""
    is_kernel = device.kind == "gpu" and not step.parameters and launches <= MOST_LAUNCHES_OF_KERNEL
    return KERNEL if is_kernel else step.mode


@dataclass(frozen=True)
class Problem:
    # One row for each distinct kernel.
    family: NDArray[np.intp]
    features: NDArray[np.float32]
    roofline_s: NDArray[np.float64]
    flops: NDArray[np.float64]
    # One entry for each launch.
    kernel_of: NDArray[np.intp]
    host_s: NDArray[np.float64]
    waits: NDArray[np.bool_]

    device: Device
    stack: str
    runtime: str
    step: Step
    # Worked out only for the predictors that read them.
    edges: NDArray[np.int32] = field(default_factory=lambda: np.zeros((2, 0), np.int32))  # between launches
    replayed_bytes: tuple[float, ...] = ()  # allocated, reserved, and with the context
    # Of an FPGA design, whose layers take the place of kernels: each one's prior, by `fpga.table.COSTS`.
    layer_costs: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def of_design(cls, blocks: Sequence[Summary], step: Step, device: Device, stack: str) -> "Problem":
        """A layer's weight in the design stands where a kernel's time does, so that it counts by that in training."""
        family, features, amounts = layers.tabulate(blocks, device.architecture)
        weights = np.zeros((len(blocks), len(prior.TERMS)))
        weights[:, prior.TERMS.index("hidden")] = (amounts / amounts.sum(0).clip(1e-9)).mean(1) + _LEAST_WEIGHT
        flops, none = np.array([block.flops for block in blocks], np.float64), np.zeros(len(blocks))
        edges = [(source, at) for at, block in enumerate(blocks) for source in block.sources if source >= 0]
        return cls(
            *(family, features, weights, flops, np.arange(len(blocks)), none, none > 0),
            *(device, stack, blocks[0].runtime, replace(step, precision=layers.style_of(blocks))),
            edges=np.array(edges, np.int32).reshape(-1, 2).T,
            layer_costs=amounts,
        )

    @property
    def is_design(self) -> bool:
        return self.device.kind == "fpga"

    @property
    def mode(self) -> str:
        return mode_of(self.step, len(self.kernel_of), self.device)

    def amounts(self, cost: str) -> NDArray[np.float64]:
        if cost not in layers.COSTS:
            raise ForerunError(f"An FPGA design has no {cost}. Choose among {', '.join(layers.COSTS)}.")
        return self.layer_costs[:, layers.COSTS.index(cost)]

    @classmethod
    def of(
        cls,
        schedule: Schedule,
        table: KernelTable,
        step: Step,
        device: Device,
        stack: str,
        clock_mhz: int | None = None,
        first_prior: bool = False,
    ) -> "Problem":
        running = device.at_clock(clock_mhz)
        is_looped = schedule.runtime == "serving" and mode_of(step, len(schedule.waits), device) == KERNEL
        terms_s = prior.roofline_s(table, running, step.precision, is_looped, first_prior)
        of_device = prior.device_features(table, running, step.precision, schedule.runtime, terms_s)
        return cls(
            table.family,
            np.column_stack([table.features, of_device]),
            terms_s,
            table.quantities[:, QUANTITIES.index("flops")],
            schedule.kernel_of,
            schedule.host_s * (device.launch_us or host.USUAL_LAUNCH_US) / host.USUAL_LAUNCH_US,
            schedule.waits,
            device,
            stack,
            schedule.runtime,
            step,
        )

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        """How often each distinct kernel is launched."""
        return np.bincount(self.kernel_of, minlength=len(self.family))

    @property
    def sizes(self) -> dict[str, float]:
        """As in a card's valid range."""
        counted = {"flops": float(self.flops @ self.counts), "launches": len(self.kernel_of)}
        return {"samples": self.step.batch, "parameters": self.step.parameters, **counted}

    def with_host_factors(self, by_kernel: NDArray[np.float64]) -> "Problem":
        return replace(self, host_s=self.host_s * by_kernel[self.kernel_of])

    def critical_path(self, launch_s: NDArray[np.float64], host_factor: float = 1.0) -> timeline.CriticalPath:
        return timeline.critical_path(self.host_s * host_factor, launch_s, self.waits, self.device.kind == "gpu")

    def total_s(self, kernel_s: NDArray[np.float64], host_factor: float = 1.0) -> float:
        launch_s = kernel_s[self.kernel_of]
        return self.critical_path(launch_s, host_factor).total_s(launch_s)

    def shares(self, kernel_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each distinct kernel's part of the device's busy time."""
        busy_s = kernel_s * self.counts
        shares: NDArray[np.float64] = busy_s / max(busy_s.sum(), 1e-30)
        return shares
