"""The part of a step that each GPU of a pipeline runs. With no pipeline, the one stage is the whole step."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.models.priors.operators import Operators
from forerun.models.priors.training.blocks import ROOT, Blocks, Integers, Turn
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.layout import Layout, nearest_divisors


@dataclass(frozen=True, eq=False)
class Stage:
    """An equal number of blocks. The first stage also has all that runs before them, and the last all that follows."""

    index: int
    forward: range  # positions of operators
    backward: range
    blocks: Blocks  # of the whole step
    shards: int  # into which the replicas cut each weight, if they gather them
    received_bytes: int  # from the stage before, in each pass

    @cached_property
    def forward_turns(self) -> list[Turn]:
        return [turn for turn in self.blocks.forward if turn.start in self.forward]

    @cached_property
    def backward_turns(self) -> list[Turn]:
        return [turn for turn in self.blocks.backward if turn.start in self.backward]

    @cached_property
    def holds_weight(self) -> NDArray[np.bool_]:
        """For each of the step's weights. Both ends of a pipeline hold a table that the output layer shares."""
        weights = self.blocks.weights
        return _within(weights.first_read, self.forward) | _within(weights.last_read, self.forward)

    @cached_property
    def holds_gradient(self) -> NDArray[np.bool_]:
        """For each of the step's gradients, whether this stage finishes it."""
        return _within(self.blocks.gradients.ready - 1, self.backward)

    @cached_property
    def padded_weight_bytes(self) -> Integers:
        """For each of the step's weights, with the rows that make its shards equal."""
        return self._padded(self.blocks.weights.bytes, self.blocks.weights.rows)

    @cached_property
    def block_weight_bytes(self) -> list[int]:
        """By block, what is gathered for it."""
        return self._by_block(self.blocks.weights.block, self.padded_weight_bytes * self.holds_weight)

    @cached_property
    def block_gradient_bytes(self) -> list[int]:
        """By block, what is reduced for it. Gradients are padded as their weights are."""
        gradients = self.blocks.gradients
        found = self._by_block(gradients.block, self._padded(gradients.bytes, gradients.rows) * self.holds_gradient)
        found[ROOT] += self.borrowed_bytes
        return found

    @cached_property
    def gradient_bytes(self) -> int:
        return int(self.blocks.gradients.bytes[self.holds_gradient].sum()) + self.borrowed_bytes

    @cached_property
    def trained_share(self) -> float:
        """Of the step's gradients, and so of its optimiser."""
        return self.gradient_bytes / max(1, int(self.blocks.gradients.bytes.sum()))

    @cached_property
    def borrowed_bytes(self) -> int:
        """The gradients of the weights that an earlier stage holds too."""
        weights = self.blocks.weights
        is_borrowed = self.holds_weight & (weights.first_read < self.forward.start)
        sizes = weights.bytes[is_borrowed]
        return int(sizes[np.isin(sizes, self.blocks.gradients.bytes)].sum())  # a frozen one has no gradient

    def _padded(self, sizes: Integers, rows: Integers) -> Integers:
        padded: Integers = sizes + sizes // rows.clip(1) * (-rows % self.shards)
        return padded

    def _by_block(self, blocks: Integers, sizes: Integers) -> list[int]:
        found: list[int] = np.bincount(blocks, sizes, self.blocks.count + 1).astype(np.int64).tolist()
        return found


def _within(positions: Integers, stretch: range) -> NDArray[np.bool_]:
    return (stretch.start <= positions) & (positions < stretch.stop)


def split_into_stages(operators: Operators, layout: Layout) -> list[Stage]:
    """Return the stages in the order of forward."""
    blocks = Blocks.from_operators(operators)
    if layout.stages > 1 and (not blocks.count or blocks.count % layout.stages):
        raise ForerunError(_refusal(blocks.count, layout.stages))
    firsts = [1 + index * blocks.count // layout.stages for index in range(1, layout.stages)]
    entries = [next((turn for turn in blocks.forward if turn.block == first), None) for first in firsts]
    starts = [0, *(turn.start for turn in entries if turn), blocks.backward_start]
    stops = [blocks.optimizer_start, *_backward_stops(blocks, firsts), blocks.backward_start]
    if len(starts) <= layout.stages or starts != sorted(starts) or stops != sorted(stops, reverse=True):
        raise ForerunError("This model's blocks do not run one after another, so it has no pipeline. Use --devices.")
    shards = layout.replicas if layout.gathers_weights else 1
    received = [0, *(block_input_bytes(operators.graph, turn) for turn in entries if turn)]
    return [
        Stage(index, range(*starts[index : index + 2]), range(stops[index + 1], stops[index]), blocks, shards, size)
        for index, size in enumerate(received)
    ]


def _backward_stops(blocks: Blocks, firsts: list[int]) -> Iterator[int]:
    """A stage's backward ends where an earlier block's begins. Frozen early blocks have none."""
    for first in firsts:
        yield next((turn.start for turn in blocks.backward if turn.block < first), blocks.optimizer_start)


def block_input_bytes(graph: Graph, turn: Turn) -> int:
    """Return the size of the latest earlier result that a block reads. Each stage makes its own masks and positions."""
    written: set[int] = set()
    read = []
    for op in graph.ops[turn.start : turn.stop]:
        inputs = (graph.tensors[index] for index in op.inputs)
        read += [tensor for tensor in inputs if tensor.role == "activation" and tensor.storage not in written]
        written.update(graph.tensors[index].storage for index in op.outputs)
    return max(read, key=lambda tensor: tensor.storage).bytes if read else 0  # storages are numbered as they are made


def _refusal(layers: int, stages: int) -> str:
    if layers < 2:
        return "--pipeline-parallel needs numbered layers, as in a Sequential or a ModuleList. Leave it out."
    return (
        f"--pipeline-parallel {stages} does not divide the model's {layers} layers. "
        f"Use {nearest_divisors(layers, stages)}."
    )
