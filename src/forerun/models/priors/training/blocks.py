"""A training step as numbered blocks with their weights and gradients. They hold at any batch or length."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import filterfalse, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun._util.numbering import numbered
from forerun.models.priors.operators import Operators
from forerun.workloads.core.graph import Graph

ROOT = 0  # as a block's number: all that lies in no numbered block
# As in "layers.3", or in "layer_3.mlp". With nothing inside it, a name like "ln_1" is a single layer's.
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])|(?<=_)\d+(?=\.)")
_LARGEST_BLOCK_SHARE = 1 / 8  # of the weights
_MOST_LAYERS_IN_BLOCK = 8  # with weights. A bottleneck of a ResNet has as many.

Integers = NDArray[np.int64]


class Turn(NamedTuple):
    """The operators `start:stop`, during which one block runs forward or backward."""

    block: int
    start: int
    stop: int


class Weights(NamedTuple):
    """An entry for each weight's storage."""

    storage: Integers
    bytes: Integers
    rows: Integers  # its first dimension, which is the one that FSDP cuts
    first_read: Integers  # positions in forward
    last_read: Integers
    block: Integers  # ROOT if several read it


class Gradients(NamedTuple):
    """An entry for each gradient's storage, in the order that they are finished."""

    storage: Integers
    bytes: Integers
    rows: Integers  # as its weight's
    ready: Integers  # the position after the last operator that writes it
    block: Integers


@dataclass(frozen=True)
class Blocks:
    """Blocks are numbered from 1, in the order that they first run."""

    count: int
    forward: list[Turn]
    backward: list[Turn]
    backward_start: int
    optimizer_start: int
    weights: Weights
    gradients: Gradients
    gradient_element_bytes: int  # of most of them

    @classmethod
    def from_operators(cls, operators: Operators) -> "Blocks":
        memo = operators.graph.stream_memo
        if cls not in memo:
            memo[cls] = cls._found_in(operators)
        blocks: Blocks = memo[cls]
        return blocks

    @classmethod
    def _found_in(cls, operators: Operators) -> "Blocks":
        graph = operators.graph
        optimizer_start = operators.phase_starts.get("optimizer", len(graph.ops))
        backward_start = operators.phase_starts.get("backward", optimizer_start)
        weights = _weights(graph, backward_start)
        block_of = _block_of_operators(operators, weights)
        is_one_blocks = block_of[weights.first_read] == block_of[weights.last_read]
        weights = weights._replace(block=np.where(is_one_blocks, block_of[weights.first_read], ROOT))
        gradients, element_bytes = _gradients(graph, range(backward_start, optimizer_start), block_of)
        return cls(
            count=int(block_of.max(initial=0)),
            forward=_turns(block_of, 0, backward_start),
            backward=_turns(block_of, backward_start, optimizer_start),
            backward_start=backward_start,
            optimizer_start=optimizer_start,
            weights=weights,
            gradients=gradients,
            gradient_element_bytes=element_bytes,
        )


def _weights(graph: Graph, backward_start: int) -> Weights:
    """Every weight is still the root's. One that is never read counts as read first of all."""
    read = {index: tensor for index, tensor in enumerate(graph.tensors) if tensor.role == "parameter"}
    found: dict[int, list[int]] = {}  # by storage: bytes, rows, first read, last read
    for position, op in enumerate(graph.ops[:backward_start]):
        for index in op.inputs:
            if tensor := read.get(index):
                entry = found.setdefault(tensor.storage, [tensor.bytes, (*tensor.shape, 1)[0], position, position])
                entry[-1] = position
    for number, storage in enumerate(graph.storages):
        if storage.role == "parameter":
            found.setdefault(number, [0, 1, 0, 0])[0] = storage.bytes
    columns = np.array([[number, *entry, ROOT] for number, entry in found.items()], np.int64).reshape(-1, 6)
    return Weights(*columns.T)


def _block_of_operators(operators: Operators, weights: Weights) -> Integers:
    """A block is a module's name up to an index, like "model.layers.3". A large stage gives way to its own blocks.

    Single layers, like those of a Sequential, take its place only if they are many, or it is most of the model.
    """
    labels = operators.labels
    holders = [[name[: index.end()] for index in _INDEX.finditer(name)] for name in labels.modules]
    total_bytes = int(weights.bytes.sum())
    layers_of: defaultdict[str, set[str]] = defaultdict(set)
    held: Counter[str] = Counter()
    in_inner_blocks: Counter[str] = Counter()
    in_inner_layers: Counter[str] = Counter()
    for module, size in zip(labels.module_of[weights.first_read].tolist(), weights.bytes.tolist(), strict=True):
        for name, inner in pairwise([*holders[module], ""]):
            held[name] += size
            if inner == labels.modules[module]:
                in_inner_layers[name] += size
                layers_of[name].add(inner)
            elif inner:
                in_inner_blocks[name] += size

    def is_stage(name: str) -> bool:
        is_stack = len(layers_of[name]) > _MOST_LAYERS_IN_BLOCK or held[name] > total_bytes / 2
        inner_bytes = in_inner_blocks[name] + in_inner_layers[name] * is_stack
        return held[name] > _LARGEST_BLOCK_SHARE * total_bytes and inner_bytes > held[name] / 2

    blocks = set(filterfalse(is_stage, held))
    _, block_of_module = numbered(["", *(next(filter(blocks.__contains__, names), "") for names in holders)])
    return block_of_module[1:][labels.module_of].astype(np.int64)


def _gradients(graph: Graph, backward: range, block_of: Integers) -> tuple[Gradients, int]:
    storages = {number: storage for number, storage in enumerate(graph.storages) if storage.role == "gradient"}
    ready: dict[int, int] = {}
    by_element_bytes: Counter[int] = Counter()
    for position in backward:
        for index in graph.ops[position].outputs:
            if (tensor := graph.tensors[index]).storage in storages:
                ready[tensor.storage] = position + 1
                by_element_bytes[tensor.element_bytes] += storages[tensor.storage].bytes
    # A product may give a gradient transposed. Its last view has the weight's shape.
    rows = {tensor.storage: (*tensor.shape, 1)[0] for tensor in graph.tensors if tensor.storage in storages}
    in_order = sorted(ready.items(), key=lambda item: item[1])
    entries = [(number, storages[number].bytes, rows[number], at, block_of[at - 1]) for number, at in in_order]
    columns = np.array(entries, np.int64).reshape(-1, 5)
    return Gradients(*columns.T), max(by_element_bytes, key=by_element_bytes.__getitem__, default=4)


def _turns(block_of: Integers, start: int, stop: int) -> list[Turn]:
    """The root's operators in the middle of a block, such as a sum of two gradients, do not end its turn."""
    positions = start + np.flatnonzero(block_of[start:stop] != ROOT)
    blocks = block_of[positions]
    firsts = np.flatnonzero(np.diff(blocks, prepend=ROOT))
    lasts = np.flatnonzero(np.diff(blocks, append=ROOT))
    return list(map(Turn, blocks[firsts].tolist(), positions[firsts].tolist(), (positions[lasts] + 1).tolist()))
