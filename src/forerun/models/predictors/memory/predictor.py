"""The `memory` family: the CUDA context, plus the allocator's replay, plus a learned correction."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from forerun._util.text import in_binary_units
from forerun.data.costs import HOST_MEMORY
from forerun.devices import is_same_chip
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card, nearest_stack
from forerun.models.core.interface import Basis, Cost, Estimate, MemoryUse
from forerun.models.core.intervals import LOW_SIDE_SHARE, IntervalWidth, Widening, total_size
from forerun.models.learned.trees import Correction, Offset
from forerun.models.predictors.calibration import Calibration
from forerun.models.predictors.cost_line import CostLine
from forerun.models.predictors.memory.footprint import FEATURES, KINDS, Footprint
from forerun.models.predictors.memory.intervals import interval_widenings, is_like_the_data
from forerun.models.priors.engines import judging
from forerun.models.priors.memory import platform
from forerun.models.priors.memory.growth import outgrown_bytes
from forerun.models.priors.memory.job import offloaded_bytes, stream_pool_bytes
from forerun.models.priors.memory.trace import TICKS_PER_OP
from forerun.models.priors.memory.verdict import Room, Verdict

# Gaps between blocks depend on the exact order of requests, which a user's own loop changes.
_LEAST_SPARE_SHARE = 0.05
_CONTEXT_MARGIN_SHARE = 0.5  # of a context that was not measured
_HOST_MARGIN_SHARE = 0.5  # of what the host keeps of a shared memory
_ALLOCATED_MARGIN_SHARE = 0.02
# Judgements of how far a runtime for exported graphs may lie above its tensors' peak, and below it. An engine's
# memory is planned when it is built. ONNX Runtime's arena grows by doubling, and holds the weights too.
_PLANNED_MARGIN_SHARE, _GROWN_MARGIN_SHARE = 0.5, 1.0
_LEAST_ARENA_SHARE = 0.7
_HOST_MEMORY_ENDS = (0.9, 1.5)  # a judgement


class Context(NamedTuple):
    """What the process takes of the card outside the allocator."""

    bytes: int
    margin_bytes: int
    is_measured: bool
    line: CostLine | None = None  # of the calibration whose offset it includes


class Span(NamedTuple):
    """A count of bytes and its 90% interval, before rounding."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class MemoryPredictor:
    """Predicts a step's peak memory on a card, and whether it fits. Of a shared memory it gives only the verdict."""

    card: Card
    corrections: Mapping[str, Correction]  # by kind of step, for those that the data had
    is_users: bool = False  # then it was measured under the software that they run
    calibrations: tuple[Calibration, ...] = ()  # the latency predictor's, some of which may hold memory too

    costs = ("memory_bytes",)

    def room(self, captured: CapturedStep) -> Room | None:
        """Return the memory that the step's tensors may take, or None if the device does not state its memory."""
        if captured.device.memory_gib is None:
            return None
        if not captured.device.platform.has_own_memory:
            return Room.for_shared_memory(captured.device.memory_gib)
        captured = self._as_measured(captured)
        context = self._context(captured)
        room_bytes = max(0, platform.usable_bytes(captured.device) - context.bytes)
        is_exported = captured.settings.runs_under.runs_exported_graph
        if is_exported:
            margin_share = _arena_margin_share(captured)
        else:
            margin_share = max(_LEAST_SPARE_SHARE, total_size(*interval_widenings(self.card, captured, trust=1)))
        margin_bytes = room_bytes * margin_share / (1 + margin_share)
        host_margin_bytes = _HOST_MARGIN_SHARE * platform.host_bytes(captured.device)
        margins = (Widening(size) for size in (margin_bytes, context.margin_bytes, host_margin_bytes))
        return Room(room_bytes, int(total_size(*margins)), is_cached=not is_exported)

    def has_spare(self, captured: CapturedStep) -> bool:
        """Whether the step fits, and is not tight for memory."""
        if captured.engine:
            return captured.engine.holds(with_spare=True)
        room = self.room(captured)
        return room is not None and room.holds(captured.trace, with_spare=True)

    def estimate(self, captured: CapturedStep) -> Estimate:
        """Return the step's memory, what it is made of, and the verdict."""
        room = self.room(captured)
        if room is None:
            return Estimate()
        if not captured.device.platform.has_own_memory:
            return _judged(captured, room.verdict(captured.trace), room, 0, room.bytes)
        captured = self._as_measured(captured)
        context = self._context(captured)
        if captured.settings.runs_under.runs_exported_graph:
            return _arena_estimate(captured, room, context)
        footprint = Footprint.from_step(captured)
        correction = self.corrections.get(footprint.kind)
        offset = correction.predict(footprint.features) if correction else Offset()
        widenings = interval_widenings(self.card, captured, offset.trust)
        if not is_like_the_data(self.card, captured):  # cuDNN picks other algorithms there
            offset = offset._replace(value=0.0)
        widening_share = total_size(*widenings)
        if captured.engine:
            verdict = judging.judge_fit(captured.engine)
        else:
            verdict = room.verdict(captured.trace, footprint.reserved_bytes)
        if verdict == "does not fit":  # the figure must not say otherwise
            offset = offset._replace(value=max(0.0, offset.value))
        reserved = _calibrated(reserved_span(footprint, offset, widening_share), context.line, footprint.least_bytes)
        if verdict != "does not fit":
            reserved = _with_outgrown(reserved, captured)
            reserved = _within_room(reserved, captured.trace.least_bytes, room.bytes)
        usable_bytes = platform.usable_bytes(captured.device)
        total = _with_context(reserved, context, math.inf if verdict == "does not fit" else usable_bytes)

        basis = _basis(captured, widenings)
        allocated = _allocated_span(captured, footprint, reserved, widening_share)
        costs = {
            "allocated_bytes": _cost(allocated, "analytical"),
            "reserved_bytes": _cost(reserved, basis),
            "memory_bytes": _cost(total, basis),
            **_host_memory(captured),
        }
        use = _use(captured, costs, context, usable_bytes)
        judged = _judged(captured, verdict, room, context.bytes, usable_bytes)
        return replace(judged, costs=costs, assumptions=tuple(_assumptions(captured, context, widenings)), memory=use)

    def _as_measured(self, captured: CapturedStep) -> CapturedStep:
        """Where a question names no stack, a user's own predictor answers for the one that it learned on this card."""
        if not self.is_users or "stack" in captured.settings.stated:
            return captured
        stack = nearest_stack(captured.stack, self.card.stacks_measured_on(captured.device))
        if stack == captured.stack:
            return captured
        return captured.moved(captured.device, replace(captured.settings, stack=stack))

    def _context(self, captured: CapturedStep) -> Context:
        measured = self.card.fitted["context_bytes"].get(captured.device.name, {}).get(captured.stack)
        if measured and self.card.has_seen(captured.device):
            context = Context(measured.get(KINDS[captured.uses_cudnn]) or max(measured.values()), 0, True)
        else:
            usual_bytes = platform.usual_context_bytes(captured.device, captured.stack)
            context = Context(usual_bytes, int(_CONTEXT_MARGIN_SHARE * usual_bytes), False)
        more_bytes = sum(_beside_context(captured).values())
        if line := self._line(captured):
            context_bytes = max(0, round(context.bytes + line.offset))
            context = Context(context_bytes, int((line.errors.high - 1) * context_bytes), False, line)
        margin_bytes = context.margin_bytes + int(_CONTEXT_MARGIN_SHARE * more_bytes)
        return context._replace(bytes=context.bytes + more_bytes, margin_bytes=margin_bytes)

    def _line(self, captured: CapturedStep) -> CostLine | None:
        """A context is a runtime's own, so rows of another say nothing of it."""
        for calibration in self.calibrations:
            runtimes = {regime.runtime for regime in calibration.regimes}
            if is_same_chip(calibration.device, captured.device) and captured.settings.runtime in runtimes:
                return calibration.lines.get("memory_bytes")
        return None

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: a for kind, each in self.corrections.items() for name, a in each.arrays(kind).items()}

    @classmethod
    def from_arrays(cls, card: Card, arrays: Mapping[str, NDArray[Any]]) -> "MemoryPredictor":
        contexts = [each for stacks in dict(card.fitted["context_bytes"]).values() for each in dict(stacks).values()]
        sizes = [size for by_kind in contexts for size in dict(by_kind).values()]
        if card.features != FEATURES or not all(type(size) is int and size >= 0 for size in sizes):
            raise ValueError("the card is not a memory predictor's")
        return cls(card, {kind: Correction.from_arrays(arrays, kind, len(FEATURES)) for kind in card.terms})


def reserved_span(footprint: Footprint, offset: Offset, widening_share: float = 0.0) -> Span:
    """Return the reserved bytes on an endless card. `widening_share` of them allows for what is outside the data."""
    scale_bytes = footprint.scale_bytes
    value = max(footprint.least_bytes, footprint.reserved_bytes + offset.value * scale_bytes)
    learned = IntervalWidth(offset.below * scale_bytes, offset.above * scale_bytes)
    # A surprise is more often an extra buffer than a missing one.
    interval = learned.widened(Widening(widening_share * footprint.reserved_bytes), low_side_share=LOW_SIDE_SHARE)
    return Span(value, max(value / 2, value - interval.below), value + interval.above)


def _calibrated(span: Span, line: CostLine | None, least_bytes: float) -> Span:
    """The slope moves what the allocator keeps, down to the tensors themselves. It has no say in the verdict."""
    if line is None:
        return span
    value = max(min(least_bytes, span.value), span.value * line.slope)
    low, high = (value * end / max(1.0, span.value) for end in (span.low, span.high))
    return Span(value, min(low, value * line.errors.low), max(high, value * line.errors.high))


def _arena_margin_share(captured: CapturedStep) -> float:
    return _PLANNED_MARGIN_SHARE if captured.settings.runs_under.builds_engine else _GROWN_MARGIN_SHARE


def _arena_estimate(captured: CapturedStep, room: Room, context: Context) -> Estimate:
    """The memory of a runtime for exported graphs. What was learned of PyTorch's allocator has no part in it."""
    trace = captured.trace
    verdict = room.verdict(trace)
    usable_bytes = platform.usable_bytes(captured.device)
    peak_bytes = sum(trace.peak_bytes.values())
    weight_bytes = trace.lasting_bytes
    low_bytes = weight_bytes + _LEAST_ARENA_SHARE * (trace.least_bytes - weight_bytes)
    tensors = Span(peak_bytes, low_bytes, peak_bytes * (1 + _arena_margin_share(captured)))
    tensors = _calibrated(tensors, context.line, peak_bytes)
    if verdict != "does not fit":
        tensors = _within_room(tensors, trace.least_bytes, room.bytes)
    total = _cost(
        _with_context(tensors, context, math.inf if verdict == "does not fit" else usable_bytes), "analytical"
    )
    split = {part: size for part, size in trace.peak_bytes.items() if part != "workspace"}
    split |= {"cache": 0, "overhead": int(total.value) - sum(split.values())}
    assumption = (
        "Memory is worked out: the weights, results that reuse one arena, a workspace, and a usual CUDA context of "
        f"{in_binary_units(context.bytes)}. Optimising the graph, or keeping PyTorch's copy of the model, takes more."
    )
    return replace(
        _judged(captured, verdict, room, context.bytes, usable_bytes),
        costs={"memory_bytes": total},
        assumptions=(assumption,),
        memory=MemoryUse(split, "forward", context.bytes, usable_bytes),
    )


def _basis(captured: CapturedStep, widenings: Sequence[Widening]) -> Basis:
    settings = captured.settings
    if not settings.layout.is_one_pass or settings.runs_under.is_engine or settings.weight_bits:
        return "analytical"
    return "extrapolated" if widenings else "learned"


def _beside_context(captured: CapturedStep) -> dict[str, int]:
    """What else lies outside the allocator."""
    settings = captured.settings
    generation = captured.graph.generation
    found = {}
    if settings.layout.devices > 1:
        found["NCCL"] = platform.TRAINING_NCCL_BYTES
    elif (generation.device_count if generation else settings.tensor_parallel or 1) > 1:
        found["NCCL"] = platform.NCCL_BYTES
    if settings.layout.gathers_weights:
        found["the pools of FSDP's streams"] = max(map(stream_pool_bytes, captured.stages))
    if captured.graph.generation and settings.runs_under.is_engine:
        found["the engine's graphs and workspace"] = platform.ENGINE_BYTES
    return found


def _with_outgrown(span: Span, captured: CapturedStep) -> Span:
    """Blocks that the prefill has freed may take in some of a growing cache."""
    more_bytes = outgrown_bytes(captured.graph)
    if not more_bytes:
        return span
    freed_bytes = int(captured.trace.held_bytes("activations").max())
    return Span(span.value + max(0, more_bytes - freed_bytes), span.low, span.high + more_bytes)


def _within_room(span: Span, least_bytes: int, room_bytes: int) -> Span:
    """A step that fits fills the card at most. The allocator then gives back its cache, and may stay well below."""
    low = min(span.low, least_bytes) if span.value > room_bytes else span.low
    return Span(min(span.value, room_bytes), low, min(span.high, room_bytes))


def _with_context(reserved: Span, context: Context, limit_bytes: float) -> Span:
    value = reserved.value + context.bytes
    interval = IntervalWidth(reserved.value - reserved.low, reserved.high - reserved.value)
    interval = interval.widened(Widening(context.margin_bytes))
    return Span(value, value - interval.below, max(value, min(limit_bytes, value + interval.above)))


def _allocated_span(captured: CapturedStep, footprint: Footprint, reserved: Span, widening_share: float) -> Span:
    """cuDNN may need none of the workspace that was assumed, or as much more as the reserved memory allows for."""
    value = min(footprint.allocated_bytes, reserved.value)
    is_job = bool(captured.settings.beyond_plain_step())  # whose tensors are worked out, where a step's are traced
    margin_share = max(_ALLOCATED_MARGIN_SHARE, widening_share if is_job else widening_share / 2)
    more_bytes = max(0, reserved.high - footprint.reserved_bytes) if captured.uses_cudnn else 0
    above = total_size(Widening(margin_share * value), Widening(more_bytes))
    low = min(value, captured.trace.least_bytes) * (1 - margin_share)
    return Span(value, min(low, reserved.low), min(reserved.high, value + above))


def _cost(span: Span, basis: Basis) -> Cost:
    return Cost(round(span.value), round(span.low), round(span.high), basis)


def _use(captured: CapturedStep, costs: Mapping[str, Cost], context: Context, usable_bytes: int) -> MemoryUse:
    trace, ops = captured.trace, captured.operators.graph.ops
    split = {part: size for part, size in trace.peak_bytes.items() if part != "workspace"}
    reserved_bytes, allocated_bytes = (int(costs[f"{name}_bytes"].value) for name in ("reserved", "allocated"))
    split["cache"] = reserved_bytes - allocated_bytes
    split["overhead"] = int(costs["memory_bytes"].value) - sum(split.values())
    phase = "forward" if captured.graph.generation else ops[min(trace.peak_tick // TICKS_PER_OP, len(ops) - 1)].phase
    # The other stages are taken to have the same cache and context as the fullest.
    beside_bytes = int(costs["memory_bytes"].value) - trace.least_bytes
    stages = captured.stage_traces if captured.settings.layout.stages > 1 else ()
    return MemoryUse(
        split, phase, context.bytes, usable_bytes, tuple(each.least_bytes + beside_bytes for each in stages)
    )


def _host_memory(captured: CapturedStep) -> dict[str, Cost]:
    """What offloading takes of the fullest node. Pinned buffers are rounded up, so it may take a good deal more."""
    settings = captured.settings
    if not settings.offload:
        return {}
    each_bytes = max(offloaded_bytes(captured.plain_trace, stage, settings) for stage in captured.stages)
    size = each_bytes * settings.layout.devices_in_node
    return {HOST_MEMORY: _cost(Span(size, size * _HOST_MEMORY_ENDS[0], size * _HOST_MEMORY_ENDS[1]), "analytical")}


def _assumptions(captured: CapturedStep, context: Context, widenings: Sequence[Widening]) -> Iterator[str]:
    size = in_binary_units(context.bytes)
    if more := _beside_context(captured):
        size += f" with {' and '.join(more)}"
    if context.line:
        yield f"Memory is calibrated on {context.line.errors.rows:,} measurements: the CUDA context takes {size}."
    elif context.is_measured:
        usual = in_binary_units(platform.usual_context_bytes(captured.device, captured.stack))
        yield f"The CUDA context takes {size}, as measured on this card with {captured.stack}. A usual size is {usual}."
    else:
        yield f"The CUDA context takes {size}, a usual size; no other process is on the card."
    if host_bytes := platform.host_bytes(captured.device):
        total = in_binary_units(platform.reported_bytes(captured.device))
        yield (
            f"The GPU shares {total} with the host, of which the system and Python are taken to keep "
            f"{in_binary_units(host_bytes)} (host_gib in the device's file). Your data on the CPU adds to that."
        )
    if captured.engine:
        yield from judging.list_assumptions(captured.engine)
    if outgrown_bytes(captured.graph):
        yield "The allocator keeps the blocks that the KV cache outgrows, and gives them back once the card is full."
    if widenings:
        yield f"Memory is extrapolated: {'; '.join(widening.reason for widening in widenings)}."


def _judged(captured: CapturedStep, verdict: Verdict, room: Room, context_bytes: int, offered_bytes: int) -> Estimate:
    """The verdict as it is given, with its warning."""
    if captured.graph.step.has_unmodelled_weights:  # the graph's own warning says why
        return Estimate()
    if captured.engine:
        return Estimate(verdict=verdict, warnings=tuple(judging.list_warnings(captured.engine)))
    least = in_binary_units(captured.trace.least_bytes + context_bytes)
    offered = in_binary_units(offered_bytes)
    name = captured.device.name
    if verdict == "fits":
        return Estimate(verdict=verdict)
    if verdict == "tight":
        warning = f"This is a tight fit: it needs at least {least} of {name}'s {offered}, and may run out of memory."
    elif captured.trace.least_bytes <= room.bytes:
        warning = (
            f"This does not fit, though it needs only {least} of {name}'s {offered}: the rest is lost in gaps "
            "between blocks. PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may make it fit."
        )
    else:
        warning = (
            f"This does not fit: it needs at least {least}, and {name} offers {offered}. `forerun fit` says what "
            "would. The latency is what it would be with enough memory."
        )
    return Estimate(verdict=verdict, warnings=(warning,))
