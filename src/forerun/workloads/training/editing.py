"""Changes a captured graph's operators and tensors, and keeps its storages' lifetimes right."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from forerun.workloads.core.graph import BEFORE_THE_STEP, Graph, Op, Storage, Tensor

# Where the two factors start among a product's inputs.
_FIRST_FACTOR = {"mm": 0, "addmm": 1, "bmm": 0, "baddbmm": 1, "_grouped_mm": 0}


def factors(op: Op) -> tuple[int, ...]:
    """Return the two factors of a matrix product, and none for another operator."""
    first = _FIRST_FACTOR.get(op.kind)
    return () if first is None else op.inputs[first : first + 2]


class Editor:
    """Collects changes to a graph. Positions are always those of the original."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.tensors = list(graph.tensors)
        self.storages = list(graph.storages)
        self._in_place_of: dict[int, Sequence[Op]] = {}
        self._resized_dims: Mapping[int, int] = {}

    def put(self, position: int, ops: Sequence[Op]) -> None:
        """Run these operators, which may be none, in place of one."""
        self._in_place_of[position] = ops

    def add_tensor(self, tensor: Tensor) -> int:
        """Return the number of a new view of a storage."""
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_temporary(self, like: Tensor, position: int) -> int:
        """Return the number of a new tensor, whose storage lasts for what runs in place of one operator."""
        tensor = like._replace(storage=len(self.storages), role="activation")
        self.storages.append(Storage(tensor.bytes, "activation", position, position + 1))
        return self.add_tensor(tensor)

    def scale_storage(self, number: int, factor: float) -> None:
        size_bytes, role, born, freed = self.storages[number]
        self.storages[number] = Storage(round(size_bytes * factor), role, born, freed)

    def resize(self, dims: Mapping[int, int], numerator: int, denominator: int) -> None:
        """Scale one dimension of each of some tensors, and their storages with it. `dims` is by tensor."""
        tensors = self.tensors
        self._resized_dims = dims
        for index, dim in dims.items():
            shape, strides, *rest = tensors[index]
            tensors[index] = Tensor._make((*_resized(shape, strides, dim, numerator, denominator), *rest))
        for number in {tensors[index].storage for index in dims} if self.storages else ():
            self.scale_storage(number, numerator / denominator)

    def finished(self, name: Hashable = None) -> Graph:
        """Return the changed graph.

        Changes that have a `name` are the same at every batch and length, so their results share what is worked out.
        """
        original = self._graph
        ops, storages = self._moved() if self._in_place_of else (original.ops, self.storages)
        graph = replace(original, tensors=tuple(self.tensors), ops=ops, storages=tuple(storages), other_sizes=None)
        if name is not None:
            if name not in original.stream_memo:
                original.stream_memo[name] = {"stream_memo": {}, "operator_classes": self._operator_classes()}
            vars(graph).update(original.stream_memo[name])
        return graph

    def _moved(self) -> tuple[tuple[Op, ...], list[Storage]]:
        """The operators, and the storages with their lifetimes in those operators' positions."""
        before = self._graph.ops
        ops: list[Op] = []
        lengths = np.ones(len(before), np.int64)
        done = 0
        for position, run in sorted(self._in_place_of.items()):
            ops += (*before[done:position], *run)
            lengths[position] = len(run)
            done = position + 1
        ops += before[done:]
        if not self.storages:
            return tuple(ops), []
        moved = np.concatenate([[0], lengths.cumsum(), [BEFORE_THE_STEP]])  # which is the last place, too
        sizes, roles, born, freed = zip(*self.storages, strict=True)
        starts = moved[list(born)].clip(max=len(ops) - 1)
        stops = np.maximum(moved[list(freed)], starts + 1)
        return tuple(ops), list(map(Storage._make, zip(sizes, roles, starts.tolist(), stops.tolist(), strict=True)))

    def _operator_classes(self) -> list[int]:
        """Operators that were alike still are, if their tensors were resized alike. A new one is like no other."""
        firsts: dict[Hashable, int] = {}
        classes: list[int] = []
        dim_of = self._resized_dims.get
        for position, (op, was) in enumerate(zip(self._graph.ops, self._graph.operator_classes, strict=True)):
            for each in self._in_place_of.get(position, (op,)):
                key = (was, *map(dim_of, op.inputs + op.outputs)) if each is op else len(classes)
                classes.append(firsts.setdefault(key, len(classes)))
        return classes


@lru_cache(maxsize=4096)
def _resized(
    shape: tuple[int, ...], strides: tuple[int, ...], dim: int, numerator: int, denominator: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = list(shape)
    sizes[dim] = -(-shape[dim] * numerator // denominator)
    outer = (-(-stride * numerator // denominator) if stride > strides[dim] else stride for stride in strides)
    return tuple(sizes), tuple(outer)
