"""Training in fp8 as Transformer Engine does it: the blocks' products take narrow copies of their factors."""

import re

from forerun.errors import ForerunError
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.weight_formats import FP8_DTYPE
from forerun.workloads.training.editing import Editor, factors

_IN_A_BLOCK = re.compile(r"(^|\.)\d+(\.|$)|_\d+\.")


def with_float8_products(graph: Graph) -> Graph:
    """Return the graph with both factors of each linear layer in a numbered block cast to fp8."""
    editor = Editor(graph)
    cast: set[int] = set()  # a cast also writes the transposed copy that backward reads
    for position, op in enumerate(graph.ops):
        if op.kind not in ("mm", "addmm") or not _IN_A_BLOCK.search(op.module):
            continue
        casts = []
        narrow = []
        for index in factors(op):
            wide = graph.tensors[index]
            narrow.append(editor.add_temporary(wide._replace(dtype=FP8_DTYPE), position))
            if wide.storage not in cast:
                cast.add(wide.storage)
                casts.append(op._replace(kind="_quantise", inputs=(index,), outputs=(narrow[-1],), attrs=()))
        editor.put(position, [*casts, op._replace(kind="_scaled_mm", inputs=tuple(narrow), attrs=())])
    if not cast:
        raise ForerunError(
            "Training in fp8 needs linear layers in numbered blocks, and this model has none. Use --precision bf16."
        )
    return editor.finished()
