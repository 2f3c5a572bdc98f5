"""One step on one device, as the arrays that the network and the timeline read."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from forerun.devices import Device
from forerun.errors import ForerunError
from forerun.models.core.captured_step import KERNEL, CapturedStep, timing_mode
from forerun.models.core.feature_schema import FeatureSchema, feature_schema, runtime_traits
from forerun.models.priors.kernels import roofline, timeline
from forerun.models.priors.kernels.dataflow import dataflow_edges
from forerun.models.priors.kernels.features import QUANTITIES, KernelTable
from forerun.models.priors.kernels.schedule import USUAL_LAUNCH_US, Schedule
from forerun.models.priors.memory.platform import usual_context_bytes
from forerun.models.priors.memory.replay import replay
from forerun.models.priors.prior_table import PriorTable
from forerun.workloads.core.graph import Step
from forerun.workloads.core.runtimes import Runtime


@dataclass(frozen=True)
class PriorInputs:
    """The prior of one step, for a family to correct. Layers and dispatches count as kernels here."""

    # One row for each distinct kernel.
    op_class: NDArray[np.intp]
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
    tokens: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 0), np.float32))  # of a program's text
    # Where a `PriorTable` takes the place of kernels: each unit's prior, by the schema's `counted` costs.
    layer_costs: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def from_prior_table(
        cls, prior_table: PriorTable, step: Step, device: Device, stack: str, runtime: str
    ) -> "PriorInputs":
        # The "hidden" term is one that `kernel_time` adds as it is.
        terms_s = np.zeros((len(prior_table.op_class), len(roofline.TERMS)))
        terms_s[:, roofline.TERMS.index("hidden")] = prior_table.time_s
        host_s = np.zeros(len(prior_table.unit_of))
        host_s[0] = prior_table.call_s
        return cls(
            op_class=prior_table.op_class,
            features=prior_table.features,
            roofline_s=terms_s,
            flops=prior_table.flops,
            kernel_of=prior_table.unit_of,
            host_s=host_s,
            waits=np.zeros(len(host_s), np.bool_),
            device=device,
            stack=stack,
            runtime=runtime,
            step=replace(step, precision=prior_table.style),
            edges=np.array(prior_table.edges, np.int32).reshape(-1, 2).T,
            layer_costs=prior_table.amounts,
        )

    @property
    def schema(self) -> FeatureSchema:
        return feature_schema(self.runtime)

    @property
    def runs_under(self) -> Runtime:
        """The declaration of its runtime."""
        return runtime_traits(self.runtime)

    @property
    def mode(self) -> str:
        return timing_mode(self.step, len(self.kernel_of), self.device)

    def amounts(self, cost: str) -> NDArray[np.float64]:
        """Return each unit's prior for a cost that the schema counts."""
        schema = self.schema
        if cost not in schema.counted:
            raise ForerunError(f"{schema.description} has no {cost}. Choose among {', '.join(schema.counted)}.")
        return self.layer_costs[:, schema.counted.index(cost)]

    @classmethod
    def from_kernels(
        cls,
        schedule: Schedule,
        table: KernelTable,
        step: Step,
        device: Device,
        stack: str,
        clock_mhz: int | None = None,
        revision: int = roofline.REVISION,
    ) -> "PriorInputs":
        running = device.at_clock(clock_mhz)
        is_looped = schedule.runtime.is_engine and timing_mode(step, len(schedule.waits), device) == KERNEL
        terms_s = roofline.roofline_s(table, running, is_looped, revision)
        of_device = roofline.device_features(table, running, schedule.runtime, terms_s)
        host_s = schedule.host_s * (device.launch_us or USUAL_LAUNCH_US) / USUAL_LAUNCH_US
        if revision > 2:
            host_s *= roofline.host_shares(table, device, schedule.runtime, revision)[schedule.kernel_of]
        return cls(
            op_class=table.op_class,
            features=np.column_stack([table.features, of_device, table.later_features]),
            roofline_s=terms_s,
            flops=table.quantities[:, QUANTITIES.index("flops")],
            kernel_of=schedule.kernel_of,
            host_s=host_s,
            waits=schedule.waits,
            device=device,
            stack=stack,
            runtime=schedule.runtime.name,
            step=step,
        )

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        """How often each distinct kernel is launched."""
        return np.bincount(self.kernel_of, minlength=len(self.op_class))

    @property
    def sizes(self) -> dict[str, float]:
        """The step's sizes, named as in a card's valid range."""
        counted = {"flops": float(self.flops @ self.counts), "launches": len(self.kernel_of)}
        return {"samples": self.step.batch, "parameters": self.step.parameters, **counted}

    def with_host_factors(self, by_kernel: NDArray[np.float64]) -> "PriorInputs":
        return replace(self, host_s=self.host_s * by_kernel[self.kernel_of])

    def critical_path(self, launch_s: NDArray[np.float64], host_factor: float = 1.0) -> timeline.CriticalPath:
        overlapped = self.device.platform.queues_kernels
        return timeline.critical_path(self.host_s * host_factor, launch_s, self.waits, overlapped)

    def total_s(self, kernel_s: NDArray[np.float64], host_factor: float = 1.0) -> float:
        launch_s = kernel_s[self.kernel_of]
        return self.critical_path(launch_s, host_factor).total_s(launch_s)

    def shares(self, kernel_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each distinct kernel's part of the device's busy time."""
        busy_s = kernel_s * self.counts
        shares: NDArray[np.float64] = busy_s / max(busy_s.sum(), 1e-30)
        return shares


def build_prior(
    captured: CapturedStep,
    device: Device,
    with_edges: bool = False,
    with_memory: bool = False,
    revision: int = roofline.REVISION,
) -> PriorInputs:
    """Return the prior as the arrays that a family corrects. `device` is the step's, as a predictor knows it."""
    if captured.prior_table:
        inputs = PriorInputs.from_prior_table(
            captured.prior_table, captured.graph.step, device, captured.stack, captured.settings.runtime
        )
        if with_edges and captured.prior.tokenise:
            inputs = replace(inputs, tokens=captured.prior.tokenise(captured.graph, captured.settings))
        return inputs
    launches = captured.launches  # from `schedule`, with the host's time before each
    clock_mhz = captured.settings.clock_mhz
    inputs = PriorInputs.from_kernels(
        launches, captured.kernel_table, captured.step_as_run, device, captured.stack, clock_mhz, revision
    )
    if with_edges:
        inputs = replace(inputs, edges=dataflow_edges(captured.operators.graph, launches))
    if with_memory:
        inputs = replace(inputs, replayed_bytes=_replayed_bytes(captured, device))
    return inputs


def _replayed_bytes(captured: CapturedStep, device: Device) -> tuple[int, ...]:
    """The peaks on an endless device: allocated, reserved, and with the context."""
    platform = device.platform
    # CUDA's allocator has no say in a shared memory. CPUs keep the replay, which stored predictors learned on.
    if not (platform.has_own_memory or platform.runs_on_host):
        return (captured.trace.least_bytes,) * 3
    peaks = replay(captured.trace)
    assert peaks is not None  # there is no limit to run into
    context_bytes = usual_context_bytes(device, captured.stack) if platform.has_own_memory else 0
    return peaks.allocated_bytes, peaks.reserved_bytes, peaks.reserved_bytes + context_bytes
