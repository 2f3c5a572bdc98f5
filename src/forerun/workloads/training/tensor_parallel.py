"""One GPU's share of a training step whose layers are cut as Megatron cuts them."""

import math

from forerun.errors import ForerunError
from forerun.workloads.core.graph import Graph, Op
from forerun.workloads.core.layout import nearest_divisors
from forerun.workloads.training.editing import Editor
from forerun.workloads.training.placements import PartialSum, find_placements


def one_share(graph: Graph, shares: int) -> Graph:
    """Return the step of one of `shares` GPUs, with the all-reduces that join their results."""
    if (one_share, shares) not in graph.stream_memo:
        _require_whole_heads(graph, shares)
    placements = find_placements(graph, shares)
    if not placements.joins_layers:
        raise ForerunError(
            f"--tensor-parallel {shares} needs pairs of linear layers whose inner size it divides, and this model has "
            "none. Leave it out, and share the work with --devices."
        )
    editor = Editor(graph)
    editor.resize(placements.cut_dims, 1, shares)
    for position, partial_sums in placements.reduced_before.items():
        op = graph.ops[position]
        editor.put(position, [*(_all_reduce(editor, graph, op, each, shares) for each in partial_sums), op])
    return editor.finished((one_share, shares))


def _all_reduce(editor: Editor, graph: Graph, reader: Op, partial_sum: PartialSum, shares: int) -> Op:
    tensor = editor.tensors[partial_sum.tensor]
    width = tensor.shape[-1]
    # Experts give a row for each choice, and a token's rows are added up before they are sent.
    rows = min(tensor.elements // width, graph.step.tokens or tensor.elements)
    message = editor.add_tensor(tensor._replace(shape=(rows * width,), strides=(1,), dtype=partial_sum.dtype))
    return reader._replace(kind="all_reduce", inputs=(message,), outputs=(message,), attrs=(("devices", shares),))


def _require_whole_heads(graph: Graph, shares: int) -> None:
    query_heads = key_heads = 0
    for op in graph.ops:
        if op.phase == "forward" and op.kind.startswith(("_scaled_dot_product", "_softmax", "_safe_softmax")):
            query, key = (graph.tensors[index].shape for index in (op.inputs * 2)[:2])
            if len(query) == 4:
                query_heads, key_heads = math.gcd(query_heads, query[1]), math.gcd(key_heads, key[1])
        elif op.phase == "forward" and op.kind == "expand":
            # Where attention's kernel takes no groups, each key-value head is repeated for its queries first.
            before, after = (graph.tensors[index].shape for index in (op.inputs[0], op.outputs[0]))
            if len(before) == 5 and before[2] == 1 < after[2]:
                key_heads = math.gcd(key_heads, before[1])
    for heads, what in ((query_heads, "attention heads"), (key_heads, "key-value heads")):
        if query_heads and heads % shares:
            raise ForerunError(
                f"--tensor-parallel {shares} does not divide the model's {heads} {what}. "
                f"Use {nearest_divisors(math.gcd(query_heads, key_heads), shares)}."
            )
