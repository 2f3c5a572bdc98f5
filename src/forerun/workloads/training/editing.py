"""Changes a captured graph's operators and tensors, and keeps its storages' lifetimes right."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

from forerun.workloads.core.graph import Graph, Op, Storage, Tensor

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
        resized_storages = set()
        for index, dim in dims.items():
            shape, strides, dtype, storage, role = self.tensors[index]
            self.tensors[index] = Tensor(*_resized(shape, strides, dim, numerator, denominator), dtype, storage, role)
            resized_storages.add(storage)
        for number in resized_storages if self.storages else ():
            self.scale_storage(number, numerator / denominator)

    def finished(self) -> Graph:
        """Return the changed graph."""
        graph = replace(self._graph, tensors=tuple(self.tensors), storages=tuple(self.storages), other_sizes=None)
        if not self._in_place_of:
            return graph
        runs = [self._in_place_of.get(position, (op,)) for position, op in enumerate(graph.ops)]
        moved = [0, *accumulate(map(len, runs)), -1]  # the last is for BEFORE_THE_STEP
        end = moved[-2]
        storages = []
        for size_bytes, role, born, freed in self.storages:
            start = min(moved[born], end - 1)
            storages.append(Storage(size_bytes, role, start, max(moved[freed], start + 1)))
        return replace(graph, ops=tuple([op for run in runs for op in run]), storages=tuple(storages))


@lru_cache(maxsize=4096)
def _resized(
    shape: tuple[int, ...], strides: tuple[int, ...], dim: int, numerator: int, denominator: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = list(shape)
    sizes[dim] = -(-shape[dim] * numerator // denominator)
    outer = (-(-stride * numerator // denominator) if stride > strides[dim] else stride for stride in strides)
    return tuple(sizes), tuple(outer)
