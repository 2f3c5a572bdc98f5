"""A question once its model has been captured, with what several predictors need of it worked out once."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from forerun.devices import Device
from forerun.devices.platforms import Platform
from forerun.errors import ForerunError
from forerun.models.core.feature_schema import PRIORS, FeatureSchema, Prior
from forerun.models.priors.engines import Engine, engine_for
from forerun.models.priors.kernels.features import CUDNN_OP_CLASSES, OP_CLASSES, KernelTable, build_kernel_table
from forerun.models.priors.kernels.schedule import Schedule, schedule
from forerun.models.priors.memory.arena import arena_trace
from forerun.models.priors.memory.fused import fused_trace
from forerun.models.priors.memory.job import stage_trace
from forerun.models.priors.memory.platform import cublas_workspace_bytes
from forerun.models.priors.memory.trace import Trace, kernel_requests
from forerun.models.priors.operators import Operators
from forerun.models.priors.prior_table import PriorTable
from forerun.models.priors.training.stages import Stage, split_into_stages
from forerun.workloads.core.graph import Graph, Step
from forerun.workloads.core.llvm_targets import named_target
from forerun.workloads.core.precision import FP32, FP32_STRICT, INT8, TF32
from forerun.workloads.core.settings import Settings
from forerun.workloads.fpga.summary import Summary, read_summaries
from forerun.workloads.training import Rewrites, local_graph

# The arithmetic of a step whose convolutions run in TF32 and whose products run in full float32.
FP32_WITH_TF32 = "fp32+tf32"
KERNEL = "kernel"  # as a regime's mode
MOST_LAUNCHES_OF_KERNEL = 5


def timing_mode(step: Step, launches: int, device: Device) -> str:
    """Return the mode of a step's regime, which is KERNEL for a lone operator on a GPU.

    Single kernels are timed otherwise than models are, and their errors do not average out.
    """
    is_kernel = device.platform.queues_kernels and not step.parameters and launches <= MOST_LAUNCHES_OF_KERNEL
    return KERNEL if is_kernel else step.mode


@dataclass
class _WorkedOut:
    """What follows from a step's graph on any device. Moved copies of the step share it."""

    operators: dict[Rewrites, Operators] = field(default_factory=dict)
    # By those rewrites, the runtime and the platform.
    kernels: dict[tuple[Rewrites, str, Platform], tuple[Schedule, KernelTable]] = field(default_factory=dict)


@dataclass(frozen=True)
class CapturedStep:
    """A model's graph, with the device and the settings that it runs under."""

    graph: Graph
    device: Device
    settings: Settings  # with the stack filled in
    _worked_out: _WorkedOut = field(default_factory=_WorkedOut, repr=False)
    # A generation's steps and their counts, as `generation.representative_steps` keeps them.
    steps: list[tuple[int, "CapturedStep"]] = field(default_factory=list, repr=False)
    has_tf32_transposes: bool = True  # as in `Card`

    def moved(self, device: Device, settings: Settings) -> "CapturedStep":
        """The same graph elsewhere. Its kernels are not worked out again."""
        return CapturedStep(self.graph, device, settings, self._worked_out, self.steps, self.has_tf32_transposes)

    @property
    def stack(self) -> str:
        return str(self.settings.stack)

    @property
    def regime(self) -> tuple[str, str, str, str, str]:
        """The device, stack, mode, runtime and precision, as a card's `Regime` has them."""
        step = self.graph.step
        if self.prior_table:
            return self.device.name, self.stack, step.mode, self.settings.runtime, self.prior_table.style
        mode = step.mode if step.parameters else timing_mode(step, len(self.launches.waits), self.device)
        return self.device.name, self.stack, mode, self.settings.runtime, self.arithmetic

    @property
    def arithmetic(self) -> str:
        """The precision as it turns out here, which is what cards record. In this sense, "fp32" holds no TF32."""
        if self.settings.precision == INT8:
            return INT8
        precision = self.graph.step.precision
        if precision == FP32 and self._has_cudnn_tf32 and self.settings.runs_under.runs_exported_graph:
            return TF32  # they allow it in products too
        if precision == FP32 and self._has_cudnn_tf32 and self.graph.has_float32_cudnn_kernel:
            return FP32_WITH_TF32
        return FP32 if precision == FP32_STRICT else precision

    @property
    def step_as_run(self) -> Step:
        """The graph's step, with `arithmetic` as its precision."""
        step = self.graph.step
        return step if step.precision == self.arithmetic else replace(step, precision=self.arithmetic)

    @property
    def _has_cudnn_tf32(self) -> bool:
        return self.device.platform.has_cuda_libraries and self.device.has_tf32

    @property
    def prior(self) -> Prior:
        return PRIORS[self.settings.runs_under.prior]

    @property
    def schema(self) -> FeatureSchema:
        return self.prior.schema

    @cached_property
    def prior_table(self) -> PriorTable | None:
        """The step as its runtime's own prior counts it, or None for a step of kernels."""
        tabulate = self.prior.tabulate
        return tabulate(self.graph, self.device, self.settings) if tabulate else None

    @property
    def target(self) -> str:
        """The processor that a program is compiled for."""
        return named_target(self.settings.target)

    @cached_property
    def blocks(self) -> tuple[Summary, ...]:
        """The layers of an FPGA design."""
        return read_summaries(self.graph)

    @property
    def flops(self) -> int:
        if table := self.prior_table:
            return round(float(table.flops[table.unit_of].sum()))
        return self.launches.flops

    @property
    def is_empty(self) -> bool:
        return not (self.graph.ops if self.prior.tabulate else self.launches.kernels)

    @cached_property
    def uses_cudnn(self) -> bool:
        has_its_operators = not self.operators.kinds.isdisjoint(("convolution", "_cudnn_rnn"))
        return has_its_operators and self.device.platform.has_cuda_libraries

    @property
    def operators(self) -> Operators:
        """Those that one GPU runs, which are the graph's own unless a training job's settings change them."""
        known = self._worked_out.operators
        if self._rewrites not in known:
            known[self._rewrites] = Operators.from_graph(local_graph(self.graph, self._rewrites))
        return known[self._rewrites]

    @cached_property
    def _rewrites(self) -> Rewrites:
        return Rewrites.from_settings(self.settings)

    @property
    def launches(self) -> Schedule:
        return self._scheduled()[0]

    @cached_property
    def kernel_table(self) -> KernelTable:
        return self.table_for(self.arithmetic)

    def table_for(self, arithmetic: str) -> KernelTable:
        """The kernels, each on the unit that this arithmetic gives it."""
        table = self._scheduled()[1]
        if arithmetic == INT8:
            table = table.in_int8()
        if not self.device.platform.has_cuda_libraries:
            return table.with_tf32(OP_CLASSES) if arithmetic == TF32 else table
        if arithmetic == TF32:
            table = table.with_tf32(OP_CLASSES)
            return table.with_tf32_transposes() if self.has_tf32_transposes else table
        # Autocast and 16-bit models may keep a convolution in float32 too.
        uses_tf32 = arithmetic != FP32 and self.device.has_tf32
        return table.with_tf32(CUDNN_OP_CLASSES).with_tf32_transposes() if uses_tf32 else table

    def require_kernels(self) -> None:
        if self.is_empty:
            raise ForerunError("The model runs no operator on these inputs. Check that forward uses them.")

    def _scheduled(self) -> tuple[Schedule, KernelTable]:
        if self.graph.generation:
            raise ForerunError("A generation is many steps, and this takes one. Leave out --mode generate.")
        platform = self.device.platform
        key = (self._rewrites, self.settings.runtime, platform)
        known = self._worked_out.kernels
        if key not in known:
            launches = schedule(self.operators, self.settings.runs_under, platform)
            known[key] = launches, build_kernel_table(launches, platform)
        return known[key]

    @cached_property
    def engine(self) -> Engine | None:
        """The serving engine that runs it, or None unless this is a served generation."""
        return engine_for(self.graph, self.device, self.settings)

    @cached_property
    def stages(self) -> list[Stage]:
        """The parts of a training step that a pipeline's GPUs run. With no pipeline there is one."""
        return split_into_stages(self.operators, self.settings.layout)

    @cached_property
    def trace(self) -> Trace:
        """The step's requests for memory, on the fullest device."""
        return max(self.stage_traces, key=lambda trace: trace.least_bytes) if self._is_job else self.plain_trace

    @cached_property
    def stage_traces(self) -> list[Trace]:
        """The requests of one GPU of each of a training step's stages."""
        if not self._is_job:
            return [self.plain_trace]
        return [stage_trace(self.operators.graph, self.plain_trace, stage, self.settings) for stage in self.stages]

    @property
    def _is_job(self) -> bool:
        if not self.settings.beyond_plain_step():
            return False
        if not self.graph.storages:
            raise ForerunError("This graph is too old to hold the lifetimes that a job needs. Capture the model again.")
        return True

    @cached_property
    def plain_trace(self) -> Trace:
        """The requests of one pass and the optimiser, if one device held every stage and shared nothing."""
        runtime = self.settings.runs_under
        if runtime.runs_exported_graph:
            return arena_trace(self.graph, self.launches.fused, self.arithmetic == INT8)
        trace = Trace.from_storages(self.engine.prefilling(self.graph) if self.engine else self.operators.graph)
        if runtime.fuses_kernels:
            trace = fused_trace(trace, self.launches.fused)
        if not self.device.platform.has_cuda_libraries:
            return trace
        return trace.followed_by(kernel_requests(self.operators, cublas_workspace_bytes(self.device, self.stack)))
