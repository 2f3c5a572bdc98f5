"""One GPU's requests in a training job, from those of the plain step. They follow the libraries' designs."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.models.priors.memory.trace import FOR_GOOD, PARTS, TICKS_PER_OP, Request, Trace
from forerun.models.priors.training.blocks import ROOT
from forerun.models.priors.training.optimizer import OptimizerShare, master_widening
from forerun.models.priors.training.stages import Stage, block_input_bytes
from forerun.models.priors.training.transfers import bucket_sizes
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.layout import DDP, OFFLOADED_WEIGHTS
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.stacks import stack_version

_FIRST_WITH_FULLY_SHARD = (2, 6)  # of torch
_OPTIMIZER = PARTS.index("optimizer")


def stage_trace(graph: Graph, trace: Trace, stage: Stage, settings: Settings) -> Trace:
    """Return the requests of a GPU that runs this stage. `trace` starts with one for each of the graph's storages."""
    layout = settings.layout
    optimizer = OptimizerShare.for_stage(stage, settings)
    sizes = trace.bytes * _belongs_to(stage, trace)
    is_state = trace.part == _OPTIMIZER
    sizes[is_state] = 0 if layout.offload else np.ceil(trace.bytes[is_state] * optimizer.state)
    own = replace(trace, bytes=sizes, freed=trace.freed.copy())
    more = _in_flight(own, stage, settings)
    if layout.gathers_weights:
        more += _gathered_weights(graph, own, stage, settings) + _sharded_gradients(own, stage, settings)
        is_frozen = graph.step.trainable_parameters < graph.step.parameters
        if is_frozen and layout.replicas > 1 and stack_version(str(settings.stack)) < _FIRST_WITH_FULLY_SHARD:
            more += _held_by_hooks(graph, stage)
    else:
        more += _whole_gradients(own, stage, settings)
        if optimizer.master_bytes and not layout.offload:
            more.append(Request(optimizer.master_bytes, "optimizer", -1, FOR_GOOD))
    return own.followed_by([request for request in more if request.bytes])


def offloaded_bytes(trace: Trace, stage: Stage, settings: Settings) -> int:
    """Return what one GPU of this stage keeps in the host's memory. `trace` is the plain step's."""
    layout = settings.layout
    optimizer = OptimizerShare.for_stage(stage, settings)
    trained_bytes = stage.gradient_bytes / layout.optimizer_shards
    held_bytes = optimizer.state * state_bytes(trace) + 2 * master_widening(stage, settings) * trained_bytes
    if layout.offload == OFFLOADED_WEIGHTS:  # the frozen ones too
        held_bytes += max(0, sum(stage.block_weight_bytes) / layout.optimizer_shards - trained_bytes)
    return round(held_bytes)


def stream_pool_bytes(stage: Stage) -> int:
    """Return what the streams that gather and reduce reserve. The allocator lends no stream another's blocks."""
    return 2 * max(stage.block_weight_bytes[ROOT + 1 :], default=0) + max(stage.block_gradient_bytes)


def state_bytes(trace: Trace) -> int:
    """Return the size of what the optimiser keeps between steps."""
    return int(trace.bytes[(trace.part == _OPTIMIZER) & (trace.freed == FOR_GOOD)].sum())


def _ticks(positions: range) -> range:
    return range(positions.start * TICKS_PER_OP, positions.stop * TICKS_PER_OP)


def _made_in(trace: Trace, positions: range) -> NDArray[np.bool_]:
    ticks = _ticks(positions)
    found: NDArray[np.bool_] = (ticks.start <= trace.born) & (trace.born < ticks.stop) & (trace.freed != FOR_GOOD)
    return found


def _belongs_to(stage: Stage, trace: Trace) -> NDArray[np.bool_]:
    """Every stage has the inputs, the buffers and cuBLAS's workspaces."""
    found = _made_in(trace, stage.forward) | _made_in(trace, stage.backward)
    found |= trace.freed == FOR_GOOD
    found[stage.blocks.weights.storage] = stage.holds_weight
    found[stage.blocks.gradients.storage] = stage.holds_gradient
    return found


def _in_flight(trace: Trace, stage: Stage, settings: Settings) -> list[Request]:
    """What a stage keeps of the passes that it has run forward, while it runs another."""
    passes = settings.layout.passes_in_flight(stage.index)
    is_saved = _made_in(trace, stage.forward) & (trace.freed > _ticks(stage.backward).start)
    size = passes * stage.received_bytes + (passes - 1) * int(trace.bytes[is_saved].sum())
    return [Request(size, "activations", 0, _ticks(stage.backward).stop)]


def _whole_gradients(trace: Trace, stage: Stage, settings: Settings) -> list[Request]:
    """Return the gradients' other copies. Where a new one is only added to those, it is freed at once."""
    layout = settings.layout
    gradients = stage.blocks.gradients
    has_own_buffer = settings.runs_under.keeps_master_weights
    more = []
    if layout.passes > 1 or layout.offload or has_own_buffer:
        trace.freed[gradients.storage] = (gradients.ready + 1) * TICKS_PER_OP
        widening = master_widening(stage, settings) if has_own_buffer else 1
        sizes = [*gradients.bytes[stage.holds_gradient].tolist(), stage.borrowed_bytes]
        more += [Request(size * widening, "gradients", -1, FOR_GOOD) for size in sizes if not layout.offload]
    if layout.sharding == DDP and layout.replicas > 1 and not has_own_buffer:
        # DDP keeps a second copy, unless `gradient_as_bucket_view` is set.
        more += [Request(size, "gradients", -1, FOR_GOOD) for size, _ in bucket_sizes(stage)]
    return more


def _gathered_weights(graph: Graph, trace: Trace, stage: Stage, settings: Settings) -> list[Request]:
    """Cut the weights down to this GPU's shard, and return the whole ones that come and go."""
    layout, weights = settings.layout, stage.blocks.weights
    shards = stage.padded_weight_bytes * stage.holds_weight // stage.shards
    trace.bytes[weights.storage] = 0 if layout.offload == OFFLOADED_WEIGHTS else shards
    more = []
    if not layout.offload:  # the master weights take the place of the narrow shards that they are cast to
        master_bytes = OptimizerShare.for_stage(stage, settings).master_bytes
        more.append(Request(master_bytes - master_bytes // master_widening(stage, settings), "weights", -1, FOR_GOOD))
    sizes = stage.block_weight_bytes
    if graph.step.precision.startswith("amp-"):  # a saved graph's. The weights are gathered in the narrow type.
        trace.bytes[_casts_of_weights(graph)] = 0
        sizes = [size // 2 for size in sizes]

    end = stage.backward.stop
    finished = {turn.block: turn.stop for turn in stage.backward_turns}
    spans = [(ROOT, stage.forward.start, end)]
    phases = [(stage.forward, stage.forward_turns), (stage.backward, stage.backward_turns)]
    for positions, turns in phases[: 1 + layout.frees_weights]:
        for issued, turn in zip([positions.start, *(turn.start for turn in turns)], turns, strict=False):
            # A block's weights arrive in one buffer while the block before it runs, and are copied out of it.
            spans.append((turn.block, issued, turn.start + 1))
            spans.append((turn.block, turn.start, turn.stop if layout.frees_weights else finished.get(turn.block, end)))
    return more + [Request(sizes[block], "weights", *_span(start, stop)) for block, start, stop in spans]


def _sharded_gradients(trace: Trace, stage: Stage, settings: Settings) -> list[Request]:
    """A block's gradients are copied into one buffer, which is reduced while the next block runs."""
    layout, gradients = settings.layout, stage.blocks.gradients
    end = stage.backward.stop
    finished = {turn.block: turn.stop for turn in stage.backward_turns} | {ROOT: end}
    stops = np.array([finished.get(block, end) for block in range(stage.blocks.count + 1)])
    trace.freed[gradients.storage] = np.maximum(stops[gradients.block], gradients.ready) * TICKS_PER_OP
    more = []
    ordered = sorted(finished.items(), key=lambda item: item[1])
    for (block, stop), (_, next_stop) in zip(ordered, [*ordered[1:], (ROOT, end)], strict=True):
        size = stage.block_gradient_bytes[block]
        born, freed = _span(stop - 1, max(stop, next_stop - 1))
        more.append(Request(size, "gradients", born, freed))
        if not layout.offload:
            shard_bytes = master_widening(stage, settings) * size // stage.shards
            lifetime = (-1, FOR_GOOD) if layout.passes > 1 else (born, trace.tick_count)
            more.append(Request(shard_bytes, "gradients", *lifetime))
    return more


def _held_by_hooks(graph: Graph, stage: Stage) -> list[Request]:
    """The first FSDP keeps the input of a block with frozen weights, and its gradient, until backward is done."""
    if not stage.forward_turns:
        return []
    size = block_input_bytes(graph, stage.forward_turns[-1])
    spans = [_span(turn.stop, stage.backward.stop) for turn in stage.backward_turns]
    return [Request(size, "activations", *span) for span in 2 * spans]


def _span(start: int, stop: int) -> tuple[int, int]:
    return start * TICKS_PER_OP, max(stop, start + 1) * TICKS_PER_OP


def _casts_of_weights(graph: Graph) -> list[int]:
    casts = (op for op in graph.ops if op.kind == "_to_copy" and op.phase != "optimizer")
    return [graph.tensors[op.outputs[0]].storage for op in casts if graph.tensors[op.inputs[0]].role == "parameter"]
