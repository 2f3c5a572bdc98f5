"""What fusing kernels saves in memory.

A result that never leaves its kernel takes none. Of a chain in forward, backward needs either the results that eager
PyTorch saves, or the chain's inputs to work them out again. Like Inductor's partitioner, this keeps the smaller set.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from forerun.models.priors.kernels.fusion import Fused
from forerun.models.priors.kernels.nodes import Node
from forerun.models.priors.memory.trace import FOR_GOOD, PARTS, TICKS_PER_OP, Trace

_ACTIVATIONS = PARTS.index("activations")
_DRAWS_NUMBERS = ("native_dropout", "bernoulli", "rand")  # how their names start


def fused_trace(trace: Trace, kernels: Sequence[Fused]) -> Trace:
    """Return the requests of a step that runs as these kernels. `trace` has one for each of the graph's storages."""
    readers: defaultdict[int, list[Node]] = defaultdict(list)  # by storage
    for node in (node for kernel in kernels for node in kernel.members):
        for tensor in node.inputs:
            readers[tensor.storage].append(node)
    sizes, born, freed = trace.bytes.tolist(), trace.born.tolist(), trace.freed.tolist()
    is_passing = ((trace.part == _ACTIVATIONS) & (trace.freed != FOR_GOOD)).tolist()

    for members in (kernel.members for kernel in kernels if len(kernel.members) > 1):
        positions = {node.position for node in members}
        read = {tensor.storage for node in members for tensor in node.inputs if is_passing[tensor.storage]}
        inner = {storage for storage in read if born[storage] // TICKS_PER_OP in positions}
        random = {t.storage for node in members if node.kind.startswith(_DRAWS_NUMBERS) for t in node.outputs}
        saved = {}  # by storage, the tick at which backward first reads it
        for storage in inner:
            others = [node for node in readers[storage] if node.position not in positions]
            if not others:
                sizes[storage] = 0
            elif members[0].operator.phase == "forward" and storage not in random and all(map(_can_redo, others)):
                saved[storage] = TICKS_PER_OP * min(node.position for node in others)
        if not saved:
            continue
        inputs = [storage for storage in read - inner if freed[storage] <= min(saved.values())]
        if sum(sizes[storage] for storage in inputs) < sum(sizes[storage] for storage in saved):
            for storage in inputs:
                freed[storage] = max(freed[each] for each in saved)
            for storage in saved:
                sizes[storage] = 0
    return replace(trace, bytes=np.array(sizes, np.int64), freed=np.array(freed, np.int64))


def _can_redo(reader: Node) -> bool:
    """Whether a reader's own kernel could work a saved result out again. A library's cannot."""
    return reader.operator.phase == "backward" and reader.operator.work.matrices is None
