"""What fusing kernels saves in memory.

A result that never leaves its kernel takes none. Of a cheap operator in forward, backward needs either the result that
eager PyTorch saves, or earlier results to work it out again. Like Inductor's partitioner, this keeps the smaller set.
The partitioner finds a minimum cut. One greedy pass comes close, as `tests/models/test_compiled_memory.py` checks.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from forerun.models.priors.kernels.fusion import Fused
from forerun.models.priors.kernels.nodes import Node
from forerun.models.priors.memory.trace import FOR_GOOD, PARTS, TICKS_PER_OP, Trace
from forerun.workloads.core.graph import Tensor

_ACTIVATIONS = PARTS.index("activations")
_CHEAP_CLASSES = ("copy", "elementwise", "batch_norm", "softmax", "group_norm", "layer_norm")
_DRAWS_NUMBERS = ("native_dropout", "bernoulli", "rand")  # how their names start
_LARGEST_REDUCTION = 4  # a result that is smaller than its input by more is never worked out again


def fused_trace(trace: Trace, kernels: Sequence[Fused]) -> Trace:
    """Return the requests of a step that runs as these kernels. `trace` has one for each of the graph's storages."""
    step = _Step(trace, kernels)
    step.keep_least_for_backward()
    step.drop_inner_results()
    return replace(trace, bytes=np.array(step.sizes, np.int64), freed=np.array(step.freed, np.int64))


class _Step:
    """A step's storages, while their sizes and lifetimes are being cut down. Every list is by storage."""

    def __init__(self, trace: Trace, kernels: Sequence[Fused]) -> None:
        self.sizes: list[int] = trace.bytes.tolist()
        self.freed: list[int] = trace.freed.tolist()
        self._born: list[int] = trace.born.tolist()
        self._is_passing: list[bool] = ((trace.part == _ACTIVATIONS) & (trace.freed != FOR_GOOD)).tolist()
        self._kernels = kernels
        self._nodes = sorted((node for kernel in kernels for node in kernel.members), key=attrgetter("position"))
        self._readers: defaultdict[int, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for tensor in node.inputs:
                self._readers[tensor.storage].append(node)
        self._kept: set[int] = set()  # for backward

    def keep_least_for_backward(self) -> None:
        """Free each saved result that backward can work out from less, and keep that instead."""
        backward = [node for node in self._nodes if node.operator.phase == "backward"]
        if not backward:
            return
        forward = self._nodes[: -len(backward)]
        start = backward[0].position * TICKS_PER_OP
        held = {t.storage for node in forward for t in node.outputs if self.freed[t.storage] > start}
        saved = held & {tensor.storage for node in backward for tensor in node.inputs}
        # A library's kernel cannot work its inputs out, and the caller holds the model's results.
        for_libraries = {t.storage for node in backward if node.operator.work.matrices for t in node.inputs}
        self._narrow_masks(forward)
        self._share_casts(forward, held)
        sources = self._cheapest_sources(forward, held, fixed=(held - saved) | for_libraries)
        for storage in held:
            for source in sources.get(storage, ()):
                self.freed[source] = max(self.freed[source], self.freed[storage])
                self._kept.add(source)
        for storage in (held & sources.keys()) - self._kept:
            self._readers[storage] = [node for node in self._readers[storage] if node.operator.phase == "forward"]
            positions = [self._born[storage] // TICKS_PER_OP, *(node.position for node in self._readers[storage])]
            self.freed[storage] = (max(positions) + 1) * TICKS_PER_OP

    def drop_inner_results(self) -> None:
        """Give no memory to a result that only its own kernel reads."""
        for members in (kernel.members for kernel in self._kernels if len(kernel.members) > 1):
            positions = {node.position for node in members}
            for storage in {tensor.storage for node in members for tensor in node.inputs} - self._kept:
                is_inner = self._is_passing[storage] and self._born[storage] // TICKS_PER_OP in positions
                if is_inner and all(node.position in positions for node in self._readers[storage]):
                    self.sizes[storage] = 0

    def _narrow_masks(self, forward: Sequence[Node]) -> None:
        """One byte says which place of a pool's window won, or whether dropout kept a value."""
        for node in forward:
            if node.kind == "bernoulli" or (node.op_class == "max_pool" and len(node.outputs) > 1):
                mask = node.outputs[-1]
                self.sizes[mask.storage] = min(self.sizes[mask.storage], mask.elements)

    def _share_casts(self, forward: Sequence[Node], held: set[int]) -> None:
        """Autocast narrows a result again for each layer that reads it. A compiler does so once."""
        first_cast: dict[tuple[Tensor, str], int] = {}
        for node in forward:
            if node.kind == "_to_copy" and (storage := node.outputs[0].storage) in held:
                first = first_cast.setdefault((node.inputs[0], node.outputs[0].dtype), storage)
                if first != storage:
                    self.sizes[storage] = 0
                    self.freed[first] = max(self.freed[first], self.freed[storage])

    def _cheapest_sources(self, forward: Sequence[Node], held: set[int], fixed: set[int]) -> dict[int, set[int]]:
        """For each result of forward, the storages that give it back at the least cost. That may be its own."""
        sources: dict[int, set[int]] = {}
        paid_for = set(held)
        for node in forward:
            is_cheap = node.op_class in _CHEAP_CLASSES
            earlier = set[int]().union(*(sources.get(each.storage, ()) for each in node.inputs if is_cheap))
            # Where they cost anything, all count. Or a sum of residuals would be worked out from the first layer on.
            cost_bytes = 0 if earlier <= paid_for else sum(self.sizes[storage] for storage in earlier)
            for result in node.outputs:
                storage = result.storage
                if not self._is_passing[storage]:
                    continue
                is_worth_it = is_cheap and storage not in fixed and cost_bytes <= self.sizes[storage]
                sources[storage] = earlier if is_worth_it and _can_redo(node, result) else {storage}
                if storage in held:
                    paid_for |= sources[storage]
        return sources


def _can_redo(node: Node, result: Tensor) -> bool:
    """Whether backward may work a cheap operator's result out again. Random numbers are an operator's last result."""
    if node.kind.startswith(_DRAWS_NUMBERS) and result is node.outputs[-1]:
        return False
    return all(tensor.elements <= _LARGEST_REDUCTION * result.elements for tensor in node.inputs)
