"""Puts narrow weights into a graph that PyTorch ran with wide ones."""

from collections.abc import Mapping
from dataclasses import replace

from forerun.workloads.core.graph import Graph
from forerun.workloads.core.weight_formats import WIDE_BITS, Narrowing
from forerun.workloads.generation.engine import EngineKernels, experts_touched
from forerun.workloads.training.dequantising import with_weights_dequantised
from forerun.workloads.training.editing import factors

_TAKES_NARROW_WEIGHTS = ("mm", "addmm", "_grouped_mm")
_UNMEASURED = "No measurement has narrow weights. The times are a good fused kernel's; bitsandbytes can be much slower."


def narrow_storages(graph: Graph, narrowings: Mapping[int, Narrowing]) -> Graph:
    """Return the graph with these storages narrow, and with the kernels that read them."""
    if not narrowings:
        return graph
    graph = (with_weights_dequantised if graph.step.mode == "train" else _with_fused_products)(graph, narrowings)
    storages = list(graph.storages)
    saved_bytes = 0
    for number, narrowing in narrowings.items():
        wide = storages[number]
        storages[number] = wide._replace(bytes=round(wide.bytes * narrowing.bits / WIDE_BITS))
        saved_bytes += wide.bytes - storages[number].bytes
    step = replace(graph.step, parameter_bytes=graph.step.parameter_bytes - saved_bytes)
    if step.mode == "infer":  # a generation's times are widened as its steps are added up
        step = replace(step, is_guessed=True)
        graph = replace(graph, warnings=(*graph.warnings, _UNMEASURED))
    return replace(graph, storages=tuple(storages), step=step)


def _with_fused_products(graph: Graph, narrowings: Mapping[int, Narrowing]) -> Graph:
    """An engine's kernel takes the place of each product with a narrow weight."""
    tensors = list(graph.tensors)
    ops = list(graph.ops)
    for place, op in enumerate(graph.ops):
        operands = factors(op) if op.kind in _TAKES_NARROW_WEIGHTS else ()
        if not operands or graph.tensors[operands[1]].storage not in narrowings:
            continue
        source, weight = (graph.tensors[index] for index in operands)
        *stack, inputs, outputs = weight.shape
        rows = graph.tensors[op.outputs[0]].shape[0]
        kernels = EngineKernels(graph.step.precision)
        kernels.linear(rows, outputs, inputs, narrowings[weight.storage])
        operand, narrow = kernels.tensors[:2]
        if stack:
            touched = experts_touched(rows, stack[0], 1)
            narrow = narrow._replace(shape=(touched, *narrow.shape), strides=(narrow.elements, *narrow.strides))
        tensors += [operand._replace(storage=source.storage), narrow._replace(storage=weight.storage)]
        ops[place] = op._replace(kind="_engine_mm", inputs=(len(tensors) - 2, len(tensors) - 1), attrs=())
    return replace(graph, tensors=tuple(tensors), ops=tuple(ops))
