"""Pads a vocabulary as Megatron does, so that it divides among GPUs and its products are aligned."""

from forerun.workloads.core.graph import Graph, Tensor
from forerun.workloads.training.editing import Editor

_MULTIPLE = 128  # of each GPU's share
_ALIGNED = 8  # a share that is a multiple of this is as quick as a padded one


def token_table(graph: Graph) -> Tensor | None:
    """Return the table that tokens are looked up in, which is the first that the step reads, or None."""
    lookup = next((op for op in graph.ops if op.kind == "embedding"), None)
    return graph.tensors[lookup.inputs[0]] if lookup else None


def with_padded_vocabulary(graph: Graph, shares: int) -> Graph:
    """Return the graph with a vocabulary that `shares` GPUs can hold equal, aligned parts of."""
    table = token_table(graph)
    if table is None or table.shape[0] % (_ALIGNED * shares) == 0:
        return graph
    size = table.shape[0]
    multiple = _MULTIPLE * shares
    editor = Editor(graph)
    dims = {index: tensor.shape.index(size) for index, tensor in enumerate(graph.tensors) if size in tensor.shape}
    editor.resize(dims, -(-size // multiple) * multiple, size)
    return editor.finished((with_padded_vocabulary, shares))
