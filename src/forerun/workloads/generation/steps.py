"""Any one step of a generation, as an ordinary graph."""

from dataclasses import replace
from difflib import SequenceMatcher

from forerun.workloads.engine import EngineKernels
from forerun.workloads.generation import serving
from forerun.workloads.generation.record import FIRST_DECODE, LAST_DECODE, PREFILL, Generation
from forerun.workloads.graph import Graph, Op, Tensor


def step_graph(graph: Graph, number: int) -> Graph:
    """Step 0 is the prefill, and the decode steps count from 1."""
    generation, step = graph.generation, replace(graph.step, mode="infer")
    if generation is None or not 0 <= number <= generation.decode_steps:
        raise ValueError(f"the graph has no step {number}")
    if generation.stages:
        requests, kernels = serving.running(generation, step.batch, number), EngineKernels(step.precision)
        serving.run_step(kernels, generation, requests)
        tokens = sum(new * count for (new, _), count in requests.items())
        return kernels.graph(replace(step, batch=requests.total(), tokens=tokens))
    if 1 < number < generation.decode_steps:
        tensors, ops = _between(graph, generation, number)
    else:
        tensors, ops = graph.tensors, _ops_of(graph, (PREFILL, FIRST_DECODE, LAST_DECODE)[min(number, 2)])
    tokens = step.batch * (1 if number else max(generation.prompt_tokens))
    return Graph(tensors, tuple(op._replace(phase="forward") for op in ops), replace(step, tokens=tokens))


def _ops_of(graph: Graph, phase: str) -> list[Op]:
    return [op for op in graph.ops if op.phase == phase]


def _between(graph: Graph, generation: Generation, number: int) -> tuple[tuple[Tensor, ...], list[Op]]:
    """The last step's operators, at sizes between the first's and their own.

    Once the context fills a sliding window, a layer may run other operators. Those come from the nearer side of that.
    """
    first, last = _ops_of(graph, FIRST_DECODE), _ops_of(graph, LAST_DECODE)
    context = max(generation.prompt_tokens) + number
    window = min((layer.window for layer in generation.caches if layer.window), default=0)
    is_late = context >= window if window else 2 * number > generation.decode_steps
    keys = [[(op.kind, op.module, len(op.inputs), len(op.outputs)) for op in ops] for ops in (first, last)]
    blocks = [("equal", 0, len(first), 0, len(last))]
    if keys[0] != keys[1]:
        blocks = list(SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes())
    tensors, ops = list(graph.tensors), []
    for change, start, stop, late_start, late_stop in blocks:
        early, late = first[start:stop], last[late_start:late_stop]
        ops += late if is_late or change == "equal" else early
        for old, new in zip(early, late, strict=True) if change == "equal" else ():
            for before, after in zip(old.inputs + old.outputs, new.inputs + new.outputs, strict=True):
                small, large = graph.tensors[before], graph.tensors[after]
                if small.shape != large.shape and len(small.shape) == len(large.shape):
                    tensors[before] = tensors[after] = _grown(small, large, number, generation)
    return tuple(tensors), ops


def _grown(first: Tensor, last: Tensor, number: int, generation: Generation) -> Tensor:
    done, span = number - 1, generation.decode_steps - 1
    # A size that grew by less than one a step met a window on the way.
    shape = tuple(
        min(b, a + done) if 0 <= b - a < span else a + (b - a) * done // span
        for a, b in zip(first.shape, last.shape, strict=True)
    )
    strides, stride = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (last.strides[dim], -dim)):
        if last.strides[dim]:
            strides[dim], stride = stride, stride * shape[dim]
    return last._replace(shape=shape, strides=tuple(strides))
