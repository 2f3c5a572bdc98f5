"""QLoRA as bitsandbytes runs it: each product widens its frozen weight first, in forward and in backward."""

from collections.abc import Mapping

from forerun.workloads.core.graph import Graph
from forerun.workloads.core.weight_formats import Narrowing
from forerun.workloads.training.editing import Editor, factors


def with_weights_dequantised(graph: Graph, narrowings: Mapping[int, Narrowing]) -> Graph:
    """Return the graph with a kernel before each product that reads one of these storages."""
    editor = Editor(graph)
    for position, op in enumerate(graph.ops):
        weight = graph.tensors[factors(op)[1]] if factors(op) else None
        if weight is None or weight.storage not in narrowings:
            continue
        columns = weight.shape[-1]
        packed_columns = max(1, round(columns * narrowings[weight.storage].bits / 8))
        rows = weight.elements // columns
        packed = editor.add_tensor(
            weight._replace(shape=(rows, packed_columns), strides=(packed_columns, 1), dtype="uint8")
        )
        wide = editor.add_temporary(weight._replace(shape=(rows, columns), strides=(columns, 1)), position)
        editor.put(position, [op._replace(kind="_dequantise", inputs=(packed,), outputs=(wide,), attrs=()), op])
    return editor.finished()
