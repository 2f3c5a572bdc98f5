"""From a graph's operators to the kernels that a runtime launches, in order, and the host's time to issue each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun._util.numbering import numbered
from forerun.devices.platforms import Platform
from forerun.models.priors.kernels import aten_helpers, fusion
from forerun.models.priors.kernels.exported import exported_kernels
from forerun.models.priors.kernels.fusion import Fused
from forerun.models.priors.kernels.nodes import model_nodes
from forerun.models.priors.operators import REMEMBERED, Operator, Operators
from forerun.workloads.core.graph import Step
from forerun.workloads.core.runtimes import Runtime
from forerun.workloads.formulas import Call, Work, count_work

Floats = NDArray[np.float64]

# The host's costs are round figures for a recent x86 core. A predictor whose rows waited for the host corrects them.
_US = 1e-6
_VIEW_US = 2.0
_MODULE_CALL_US = 4.0
_OPERATOR_US = 4.0  # Python, the dispatcher and the allocator
_LAUNCH_US = 4.0
_AUTOGRAD_NODE_US = 3.0
_PER_LISTED_TENSOR_US = 1.0
_TRITON_LAUNCH_US = 10.0
_GUARDS_US = 60.0  # a compiled function checks its assumptions on every call
_SYNCHRONISE_US = 10.0
_ENGINE_STEP_US = 500.0  # preparing the batch, launching the graph and reading the tokens
_ENGINE_LAUNCH_US = 30.0
_SESSION_CALL_US = 20.0  # from Python into a runtime for exported graphs, which binds the inputs and the outputs
_NATIVE_NODE_US = 1.0  # its loop over the kernels is C++
# Descriptors, heuristics and workspace of cuDNN and cuBLAS.
_LIBRARY_US = {
    **dict.fromkeys(("conv", "grouped_conv"), 20.0),
    **dict.fromkeys(("matmul", "bmm", "depthwise_conv"), 10.0),
    **dict.fromkeys(("batch_norm", "attention"), 16.0),
    "layer_norm": 6.0,
    "recurrent": 100.0,
}
USUAL_LAUNCH_US = 8.0  # what the probe of a device's `launch_us` would give on such a core
_HELPER_S = (_OPERATOR_US / 2 + _LAUNCH_US) * _US  # a second kernel of one operator does not pass through Python


@dataclass(eq=False, slots=True)
class Kernel:
    """One distinct kernel of a step, and the work that it does."""

    call: Call  # for a fused kernel, its heaviest operator
    work: Work
    backward: bool
    fused_ops: int = 1
    epilogue_flops: int = 0  # as in `Fused`, like the next
    channels_last: bool = False


class _Issue(NamedTuple):
    """What an operator has the host do: the kernels that it launches, and the seconds before the first."""

    kernels: tuple[Kernel, ...]
    host_s: float
    entering_s: float  # in place of that, where the operator before it is another module's


@dataclass(frozen=True)
class Schedule:
    """A step as launches. Networks repeat themselves, so each distinct kernel is listed, and costed, once."""

    kernels: tuple[Kernel, ...]
    kernel_of: NDArray[np.intp]  # for each launch, its place in `kernels`
    op_of: NDArray[np.intp]  # for each launch, its place in the graph
    host_s: Floats  # the host's time since the previous launch
    waits: NDArray[np.bool_]
    runtime: Runtime
    convs_channels_last: bool  # the compiler changes their layout
    flops: int
    fused: Sequence[Fused] = ()  # the kernels with their tensors, if the runtime fuses any


def schedule(operators: Operators, runtime: Runtime, platform: Platform) -> Schedule:
    """Return the kernels that a runtime launches for a graph, with the host's time before each."""
    step = operators.graph.step
    fused: Sequence[Fused] = ()
    if runtime.runs_exported_graph:
        fused = exported_kernels(operators, runtime, platform)
        issues, issue_of = _fused_issues(operators, fused, runtime, platform)
    elif runtime.fuses_kernels:
        rules = fusion.HAND_WRITTEN if runtime.keeps_master_weights else fusion.INDUCTOR
        fused = fusion.fuse(model_nodes(operators), rules)
        issues, issue_of = _fused_issues(operators, fused, runtime, platform)
    elif runtime.is_engine:
        issue_s = _served_s(step)
        issues = [_Issue(_launched_by(each, False), issue_s, issue_s) for each in operators.distinct]
        issue_of = operators.place_of
    else:
        with_helpers = platform.has_cuda_libraries and runtime.is_pytorch
        issues = [_eager_issue(each, platform, with_helpers) for each in operators.distinct]
        issue_of = operators.place_of
    kernels = tuple([kernel for issue in issues for kernel in issue.kernels])

    kernel_counts = np.array([len(issue.kernels) for issue in issues], np.intp)
    launch_counts = kernel_counts[issue_of]
    op_of = np.arange(len(issue_of)).repeat(launch_counts)
    next_launch = launch_counts.cumsum() - launch_counts  # for each operator: its first, or else a later operator's
    number_in_op = np.arange(len(op_of)) - next_launch[op_of]
    kernel_of = (kernel_counts.cumsum() - kernel_counts)[issue_of[op_of]] + number_in_op

    staying_s = np.array([issue.host_s for issue in issues])[issue_of]
    entering_s = np.array([issue.entering_s for issue in issues])[issue_of]
    op_s = np.where(operators.labels.enters_module, entering_s, staying_s)
    op_s[:1] += _step_start_s(step, runtime)
    helper_s = _native_s(platform) if runtime.runs_exported_graph else _HELPER_S
    host_s = np.where(number_in_op, helper_s, np.bincount(next_launch, op_s, len(op_of))[: len(op_of)])

    contractions = [
        (each.work, count)
        for each, count in zip(operators.distinct, operators.counts, strict=True)
        if each.work.matrices
    ]
    return Schedule(
        kernels,
        kernel_of,
        op_of,
        host_s,
        np.array([kernel.work.waits for kernel in kernels], np.bool_)[kernel_of],
        runtime,
        runtime.builds_engine or (runtime.fuses_kernels and fusion.prefers_channels_last(contractions, platform)),
        sum(work.flops * count for work, count in contractions),
        fused,
    )


def _fused_issues(
    operators: Operators, kernels: Sequence[Fused], runtime: Runtime, platform: Platform
) -> tuple[list[_Issue], NDArray[np.intp]]:
    """Return the distinct issues, and each operator's place among them. The optimiser is not compiled."""
    launched: list[tuple[Any, ...]] = [()] * len(operators.place_of)
    for node, work, fused_ops, epilogue_flops, channels_last, _ in kernels:
        if work.launches:
            launched[node.position] += ((node.operator, work, fused_ops, epilogue_flops, channels_last),)
    distinct, issue_of = numbered(zip(operators.place_of.tolist(), launched, strict=True))
    issues = []
    for place, launches in distinct:
        if launches:
            own = [Kernel(each.call, work, each.phase == "backward", *rest) for each, work, *rest in launches]
            host_s = _fused_s(own[0].work, runtime, platform)
            issues.append(_Issue(tuple(own), host_s, host_s))
        elif operators.distinct[place].phase == "optimizer":
            issues.append(_eager_issue(operators.distinct[place], platform, False))
        else:  # a view, a constant, or a part of another's kernel
            issues.append(_Issue((), 0.0, 0.0))
    return issues, issue_of


def _eager_issue(operator: Operator, platform: Platform, with_helpers: bool) -> _Issue:
    time_us = _eager_us(operator, platform)
    module_us = _MODULE_CALL_US if operator.phase == "forward" else 0.0
    return _Issue(_launched_by(operator, with_helpers), time_us * _US, (time_us + module_us) * _US)


@lru_cache(maxsize=REMEMBERED)
def _launched_by(operator: Operator, with_helpers: bool) -> tuple[Kernel, ...]:
    if not operator.work.launches:
        return ()
    backward = operator.phase == "backward"
    if with_helpers and (calls := aten_helpers.split(operator.call, operator.work)):
        return tuple([Kernel(call, count_work(call), backward) for call in calls])
    return (Kernel(operator.call, operator.work, backward),)


def _step_start_s(step: Step, runtime: Runtime) -> float:
    """Return the host's seconds before a step's first operator."""
    if runtime.is_engine:
        return _ENGINE_STEP_US * _US if step.parameters else 0.0  # a kernel that is timed alone has no engine round it
    if runtime.runs_exported_graph:
        return (_SYNCHRONISE_US + _SESSION_CALL_US) * _US
    guards_us = _GUARDS_US if runtime.fuses_kernels else 0.0
    return (_SYNCHRONISE_US + guards_us) * _US


def _served_s(step: Step) -> float:
    """Return an engine's seconds for one operator. It replays decode steps from a CUDA graph, at no cost."""
    is_prefill = (step.tokens or 0) > step.batch
    return _ENGINE_LAUNCH_US * _US if is_prefill else 0.0


def _eager_us(operator: Operator, platform: Platform) -> float:
    """Return the host's microseconds for one operator in eager PyTorch."""
    work = operator.work
    if not work.launches:
        return _VIEW_US
    time_us = _OPERATOR_US
    if operator.phase == "backward":
        time_us += _AUTOGRAD_NODE_US
    if work.op_class == "foreach":
        time_us += _PER_LISTED_TENSOR_US * len(operator.call.outputs)
    if platform.queues_kernels:
        time_us += _launch_us(work, platform)
        if work.waits:
            time_us += _SYNCHRONISE_US
    return time_us


def _native_s(platform: Platform) -> float:
    """Return the seconds that C++ takes to start a kernel of its own."""
    return (_NATIVE_NODE_US + _LAUNCH_US * platform.queues_kernels) * _US


def _fused_s(work: Work, runtime: Runtime, platform: Platform) -> float:
    """Return the host's seconds for one kernel of a compiled or an exported step."""
    if runtime.runs_exported_graph:
        calls_libraries = platform.queues_kernels and not runtime.builds_engine
        return (_NATIVE_NODE_US + _launch_us(work, platform)) * _US if calls_libraries else _native_s(platform)
    if not platform.queues_kernels:
        return _OPERATOR_US * _US
    if work.matrices is None:
        return _TRITON_LAUNCH_US * _US
    return (_OPERATOR_US + _launch_us(work, platform)) * _US


def _launch_us(work: Work, platform: Platform) -> float:
    library_us = _LIBRARY_US.get(work.op_class, 0.0) if platform.has_cuda_libraries else 0.0
    return _LAUNCH_US * work.launches + library_us
