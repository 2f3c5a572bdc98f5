"""A generation as an engine such as vLLM or SGLang runs it: its kernels in any step, and its memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from forerun.workloads.core.generation import FIRST_DECODE, PREFILL, Generation, Stage, pair_lengths
from forerun.workloads.core.graph import BEFORE_THE_STEP, Graph, Step, Storage
from forerun.workloads.generation import mixing, weights
from forerun.workloads.generation.dataflow import split_into_parts
from forerun.workloads.generation.engine import EngineKernels, Spread
from forerun.workloads.generation.pipeline import stages_by_gpu
from forerun.workloads.generation.staging import build_stages
from forerun.workloads.quantisation.plan import Plan
from forerun.workloads.resizing.sizes import Sizes

CHUNK_TOKENS = 8192  # engines cut a longer prefill into pieces, which bounds its activations
_POOLS = ("parameter", "buffer", "activation")  # an engine's tensors live in these, by their role
_STREAM_COPIES = 3  # the residual, the layer's input and its result
_INDEX_SCALE_BYTES = 4  # an indexer's key is kept in fp8, with one fp32 scale
_UNEVEN = "The layers of {} are not all in one format. Each is counted in its own, but vLLM refuses such a checkpoint."


def serving_graph(short_prefill: Graph, asked: Generation, step: Step, plan: Plan, is_chunked: bool = False) -> Graph:
    """Return the graph of a served generation.

    `short_prefill` is the model's own, for one prompt. `asked` has no stages yet. With `is_chunked`, the model's
    windows are fixed chunks, and do not slide.
    """
    assert short_prefill.generation
    tokens = short_prefill.generation.prompt_tokens[0]
    parts = split_into_parts(short_prefill, tokens)
    generation = replace(asked, stages=build_stages(parts, tokens, asked, is_chunked))
    if plan.method:
        generation = weights.as_stored(generation, parts, plan)
    step = replace(step, parameter_bytes=weights.weight_bytes(short_prefill, parts, generation, step, plan))
    warnings = tuple(_UNEVEN.format(module) for module in weights.uneven_stages(parts, plan)[:1])
    return _with_kernels(Graph((), (), step, warnings=warnings, generation=generation))


class ServedGraph:
    """A served model at any size, since an engine runs the same stages whatever its requests are."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        self._generation = generation = Generation.from_dict(record["generation"])
        self.region = {"op_count": len(generation.stages)}

    @classmethod
    def from_graph(cls, graph: Graph) -> "ServedGraph":
        assert graph.generation
        notes = {"assumptions": graph.assumptions, "warnings": graph.warnings, "conditions": graph.conditions}
        return cls({"step": asdict(graph.step), "generation": graph.generation.to_dict(), **notes})

    def holds(self, sizes: Sizes) -> bool:
        return True

    def at(self, sizes: Sizes) -> Graph:
        """Return the graph that a capture at those sizes would give."""
        record = self.record
        prompts, new_tokens = pair_lengths(sizes.seq, sizes.new_tokens)
        generation = replace(self._generation, prompt_tokens=prompts, new_tokens=new_tokens)
        step = Step(**record["step"] | {"batch": sizes.batch, "tokens": generation.total_new_tokens(sizes.batch)})
        notes = tuple(record["assumptions"]), tuple(record["warnings"])
        conditions = tuple(map(tuple, record["conditions"]))
        return _with_kernels(Graph((), (), step, *notes, generation=generation, conditions=conditions))


def _with_kernels(graph: Graph) -> Graph:
    """Add the prefill's and the first decode step's kernels, and the memory, to a graph that has only stages."""
    assert graph.generation
    step = graph.step
    generation = replace(graph.generation, kv_cache_bytes=cache_bytes(graph.generation, step))
    kernels = EngineKernels(step.precision)
    for number, phase in enumerate((PREFILL, FIRST_DECODE)[: 1 + generation.decode_steps]):
        kernels.phase = phase
        run_step(kernels, generation, running_requests(generation, step.batch, number))
    end = len(kernels.ops)
    storages = (
        Storage(step.parameter_bytes, "parameter", BEFORE_THE_STEP, end),
        Storage(generation.kv_cache_bytes, "kv_cache", 0, end),
        Storage(activation_bytes(generation, step), "activation", 0, end),
    )
    pooled = [tensor._replace(storage=_POOLS.index(tensor.role)) for tensor in kernels.tensors]
    copied, ops = kernels.unshared()  # a stored graph keeps its bytes, since tasks pin its hash
    tensors = tuple(map(pooled.__getitem__, copied))
    graph = replace(graph, tensors=tensors, ops=ops, storages=storages, generation=generation)
    vars(graph)["operator_classes"] = tuple(kernels.originals)
    return graph


def running_requests(generation: Generation, batch: int, step_number: int) -> Counter[tuple[int, int]]:
    """Return the requests of a step, as the kernels take them. Step 0 is the prefill. A finished request leaves."""
    found = Counter[tuple[int, int]]()
    for (prompt, new), count in generation.requests(batch).items():
        if step_number < new:
            found[1 if step_number else prompt, prompt + step_number] += count
    return found


def run_step(kernels: EngineKernels, generation: Generation, requests: Mapping[tuple[int, int], int]) -> None:
    """Add one step's kernels to `kernels`, stage by stage. A stage that is like an earlier one repeats its kernels."""
    rows = sum(new * count for (new, _), count in requests.items())
    narrowings = dict(generation.narrowings)
    done: dict[tuple[Any, ...], tuple[range, int]] = {}
    for stage in generation.stages:
        kernels.module = stage.module
        alike = (stage.kind, stage.sizes, narrowings.get(stage.module), rows)
        if earlier := done.get(alike):
            positions, rows = earlier
            kernels.repeat(positions)
        else:
            start = len(kernels.ops)
            rows = _run_stage(kernels, generation, stage, requests, rows)
            done[alike] = range(start, len(kernels.ops)), rows


def _run_stage(
    kernels: EngineKernels, generation: Generation, stage: Stage, requests: Mapping[tuple[int, int], int], rows: int
) -> int:
    """Add the kernels of a stage that takes so many tokens, and return how many go on."""
    match stage.kind, stage.sizes:
        case "pass", (read, written):
            kernels.elementwise(rows, read, written)
        case "linear", (outputs, inputs):
            kernels.linear(rows, outputs, inputs, generation.narrowing(stage, kernels.precision))
        case "plain_linear", (outputs, inputs):
            kernels.plain_linear(rows, outputs, inputs)
        case "attention", (heads, kv_heads, head_size, window):
            kernels.attention(requests, heads, kv_heads, head_size, window, generation.kv_bits)
        case "chunked_attention", (heads, kv_heads, head_size, window):
            pieces = mixing.within_chunks(requests, window)
            kernels.attention(pieces, heads, kv_heads, head_size, kv_bits=generation.kv_bits)
        case "latent_attention" | "sparse_attention", sizes:
            mixing.latent_attention(kernels, requests, sizes, generation.kv_bits, stage.kind == "sparse_attention")
        case "indexer", (heads, head_size, selected):
            mixing.indexer(kernels, requests, heads, head_size, selected)
        case "short_convolution", (channels, _):
            mixing.short_convolution(kernels, requests, channels, state_bytes(stage, kernels.precision))
        case "recurrence", sizes:
            mixing.recurrence(kernels, requests, sizes)
        case "experts" | "ungated_experts", (width, inner, experts, active):
            narrowing = generation.narrowing(stage, kernels.precision)
            spread = Spread(generation.expert_devices, generation.attention_ranks)
            is_gated = stage.kind == "experts"
            kernels.experts(rows, width, inner, experts, active, narrowing, is_gated=is_gated, spread=spread)
        case "dispatch", (width,):
            kernels.all_gather(generation.attention_ranks * rows * width, generation.attention_ranks)
        case "combine", (width,):
            kernels.reduce_scatter(generation.attention_ranks * rows * width, generation.attention_ranks)
        case "hand_over", (width,):
            kernels.hand_over(rows * width, generation.devices)
        case "all_reduce", (width,):
            kernels.all_reduce(rows * width, generation.devices)
        case "last_tokens", (width,) if rows > sum(requests.values()):
            rows = sum(requests.values())
            kernels.elementwise(rows, width, width)
    return rows


def cache_bytes(generation: Generation, step: Step) -> int:
    """Return the size of the fullest GPU's keys, values and states, when every request is at its longest."""
    requests = generation.requests(step.batch)
    found = []
    for stages in stages_by_gpu(generation.stages):
        by_window = Counter[int]()
        for stage in stages:
            by_window[stage.window] += token_bytes(stage, step.precision, generation.kv_bits)
        cached_bytes = sum(
            size * count * min(prompt + new - 1, window or prompt + new)
            for window, size in by_window.items()
            for (prompt, new), count in requests.items()
        )
        found.append(cached_bytes + step.batch * sum(state_bytes(stage, step.precision) for stage in stages))
    return max(found)


def token_bytes(stage: Stage, precision: str, kv_bits: int | None) -> int:
    """Return what a stage keeps of each token."""
    element_bytes = kv_bits // 8 if kv_bits else weights.element_bytes(precision)
    match stage.kind, stage.sizes:
        case "attention" | "chunked_attention", (_, kv_heads, head_size, _):
            return 2 * kv_heads * head_size * element_bytes
        case "latent_attention" | "sparse_attention", (_, latent_size, _, _):
            return latent_size * element_bytes
        case "indexer", (_, head_size, _):
            return head_size + _INDEX_SCALE_BYTES
    return 0


def state_bytes(stage: Stage, precision: str) -> int:
    """Return what a stage keeps of each request, whatever its length."""
    match stage.kind, stage.sizes:
        case "short_convolution", (channels, taps):
            return channels * (taps - 1) * weights.element_bytes(precision)
        case "recurrence", (heads, key_size, value_size, _, element_bytes):
            return heads * key_size * value_size * element_bytes
    return 0


def activation_bytes(generation: Generation, step: Step, chunk_tokens: int = CHUNK_TOKENS) -> int:
    """Return the peak of one GPU's activations, while the prompts are prefilled in chunks."""
    tokens = min(chunk_tokens, sum(prompt * count for (prompt, _), count in generation.requests(step.batch).items()))
    each = -(-tokens // step.batch)
    kernels = EngineKernels(step.precision)
    run_step(kernels, generation, {(each, each): step.batch})
    sizes = [tensor.bytes if tensor.role == "activation" else 0 for tensor in kernels.tensors]
    stream_bytes = sizes[kernels.ops[0].outputs[0]]
    distinct = (kernels.ops[position] for position in set(kernels.originals))
    largest_kernel_bytes = max(sum(sizes[index] for index in {*op.inputs, *op.outputs}) for op in distinct)
    return largest_kernel_bytes + _STREAM_COPIES * stream_bytes
