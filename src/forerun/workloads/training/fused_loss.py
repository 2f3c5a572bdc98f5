"""The output layer and cross-entropy taken in chunks, as Liger's fused kernel takes them.

The three products stay as they are. Between them, one kernel turns a chunk's logits into their gradient in place.
"""

from forerun.errors import ForerunError
from forerun.workloads.core.graph import Graph
from forerun.workloads.training.editing import Editor, factors

_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")


def with_fused_loss(graph: Graph) -> Graph:
    """Return the graph with no tensor as large as all logits."""
    position = _output_layer(graph)
    product = graph.ops[position]
    logits = graph.tensors[product.outputs[0]]
    editor = Editor(graph)
    kernel = product._replace(kind="_fused_cross_entropy", inputs=product.outputs, attrs=())
    editor.put(position, [product, kernel])

    wide = {logits.storage}
    for later, op in enumerate(graph.ops[position + 1 :], position + 1):
        if factors(op) or not any(graph.tensors[index].storage in wide for index in op.inputs):
            continue
        results = [graph.tensors[index] for index in op.outputs]
        if results and 2 * results[0].elements > logits.elements:  # a shift by one token leaves nearly all
            wide.add(results[0].storage)
            editor.put(later, [])
        elif results and op.kind in _LOSSES:
            editor.put(later, [op._replace(kind="zeros", inputs=(), attrs=())])
    if graph.storages:
        for number in wide - {logits.storage}:
            editor.scale_storage(number, 0)
        # A chunk's logits are as large as the layer's whole input.
        layer_input = graph.tensors[factors(product)[0]]
        editor.scale_storage(logits.storage, min(1, layer_input.elements / logits.elements))
    return editor.finished()


def _output_layer(graph: Graph) -> int:
    """The position of the product whose result reaches the loss."""
    wanted: int | None = None
    for position in reversed(range(len(graph.ops))):
        op = graph.ops[position]
        if wanted is None and op.kind in _LOSSES:
            wanted = graph.tensors[op.inputs[0]].storage
        elif op.inputs and op.outputs and graph.tensors[op.outputs[0]].storage == wanted:
            if factors(op):
                return position
            wanted = graph.tensors[op.inputs[0]].storage
    raise ForerunError("--loss fused needs a step that ends in a linear layer and cross-entropy. Leave it out.")
