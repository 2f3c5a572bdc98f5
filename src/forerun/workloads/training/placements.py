"""Finds which tensors tensor parallelism cuts, by following the data. It knows nothing of any model.

A product of whole rows with a weight is cut by columns, and so is all that is made from its result. The next product
with a weight sums over the cut, which leaves each GPU a partial sum to all-reduce. Backward follows by the same rules.
A weight stays whole if its result meets whole rows, or is normalised, before it reaches that second product. So
does the first of two products with nothing between them, which are the factors of one weight, as LoRA's are.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import cycle
from typing import NamedTuple

from forerun.workloads.core.graph import Graph, Op, Tensor
from forerun.workloads.formulas import count_work, resolve_call
from forerun.workloads.training.editing import factors
from forerun.workloads.training.vocabulary import token_table

_NARROWEST_CUT = 16  # a result this many times narrower than its input, such as a router's or LoRA's, stays whole
_COPIES_A_WEIGHT = ("_to_copy", "_dequantise")
_KEEPS_PARTIAL = ("add", "_to_copy")
_NEEDS_WHOLE_ROWS = ("native_layer_norm", "_fused_rms_norm", "_softmax", "_safe_softmax")
_TAKES_CUT_LOGITS = ("nll_loss_forward", "nll_loss2d_forward")


class PartialSum(NamedTuple):
    """A tensor of which each GPU has one term."""

    tensor: int
    dtype: str  # of the product that it comes from. It is sent before autocast widens it.


class Placements(NamedTuple):
    """What tensor parallelism does to a graph, whatever its batch and length."""

    cut_dims: dict[int, int]  # by tensor
    reduced_before: dict[int, list[PartialSum]]  # by an operator's position: those that it reads
    joins_layers: bool  # whether any pair of layers shares a cut


class _Cut(NamedTuple):
    """The part of a layout that is shared out: the steps from `low` up to `high`, in elements."""

    low: int
    high: int


class _Axis(NamedTuple):
    """A cut as one view sees it. A dimension may merge several, such as batch and heads, of which one is cut."""

    dim: int
    within: _Cut


def find_placements(graph: Graph, shares: int) -> Placements:
    """Return where `shares` GPUs cut the graph's tensors, and where they exchange results."""
    key = Placements, shares
    if key not in graph.stream_memo:
        whole: set[int] = set()
        # A factor that is cut makes its neighbours look wrong too, so those are judged only once it is whole.
        while more := (walk := _Walk(graph, shares, whole)).first_factors - whole or walk.regretted - whole:
            whole |= more
        graph.stream_memo[key] = Placements(walk.cut_dims(), dict(walk.reduced_before), walk.joins_layers)
    placements: Placements = graph.stream_memo[key]
    return placements


class _Walk:
    """One pass over the step, with some weights kept whole."""

    def __init__(self, graph: Graph, shares: int, whole: set[int]) -> None:
        self._tensors = tensors = graph.tensors
        self._shares = shares
        self._whole = whole
        # Each of these is by storage.
        self._cuts: dict[int, _Cut] = {}
        self._origins: dict[int, frozenset[int]] = {}  # the weights whose columns a cut result comes from
        self._partial: dict[int, str] = {}  # with the type that it is sent in
        self._made_by: dict[int, int] = {}  # the weight of the product whose very result it is
        self._weight_of = {tensor.storage: tensor.storage for tensor in tensors if tensor.role == "parameter"}
        self.regretted: set[int] = set()
        self.first_factors: set[int] = set()
        self.reduced_before: defaultdict[int, list[PartialSum]] = defaultdict(list)
        self.joins_layers = False

        table = token_table(graph)
        if table is not None and table.storage in self._weight_of:
            self._cut(table, 0)
        for position, op in enumerate(graph.ops):
            if not op.outputs or op.phase == "optimizer":
                continue
            storage = tensors[op.outputs[0]].storage
            if not op.inputs or tensors[op.inputs[0]].storage != storage or op.kind == "add":  # it may take a term in
                self._visit(position, op)
            elif storage in self._made_by and _changes_values(graph, op):
                del self._made_by[storage]
        self._cut_like_weights(graph)
        if table is not None and table.storage in self._cuts:
            self._cut_gradients_of(table, graph)

    def cut_dims(self) -> dict[int, int]:
        axes = ((index, self._axis(tensor)) for index, tensor in enumerate(self._tensors))
        return {index: axis.dim for index, axis in axes if axis}

    def _axis(self, tensor: Tensor) -> _Axis | None:
        cut = self._cuts.get(self._weight_of.get(tensor.storage, tensor.storage))
        return _axis_in(tensor.shape, tensor.strides, cut, self._shares) if cut else None

    def _cut(self, tensor: Tensor, dim: int, within: _Cut | None = None) -> None:
        low, high = within or (1, tensor.shape[dim])
        stride = tensor.strides[dim]
        self._cuts[self._weight_of.get(tensor.storage, tensor.storage)] = _Cut(stride * low, stride * high)

    def _visit(self, position: int, op: Op) -> None:
        inputs = [self._tensors[index] for index in op.inputs]
        result = self._tensors[op.outputs[0]]
        if op.kind in _COPIES_A_WEIGHT and inputs[0].storage in self._weight_of:
            self._weight_of[result.storage] = self._weight_of[inputs[0].storage]
            return
        terms = {each.storage: at for at, each in zip(op.inputs, inputs, strict=True) if each.storage in self._partial}
        if partial := [PartialSum(index, self._partial.pop(storage)) for storage, index in terms.items()]:
            # In backward a whole term may come between the layers that read one input, and they share an all-reduce.
            if op.kind in _KEEPS_PARTIAL and (len(partial) == len(inputs) or op.phase == "backward"):
                self._partial[result.storage] = partial[0].dtype
                return
            self.reduced_before[position] += partial
        if factors(op):
            self._multiply(op, result)
        elif op.kind == "embedding" and self._axis(inputs[0]):
            self._partial[result.storage] = result.dtype
        else:
            self._follow(op, inputs)

    def _multiply(self, op: Op, result: Tensor) -> None:
        left, right = (self._tensors[index] for index in factors(op))
        left_axis = self._axis(left)
        weight = self._weight_of.get(right.storage)
        is_summed = left_axis is not None and left_axis.dim == len(left.shape) - 1
        if weight is not None and weight not in self._cuts and op.phase == "forward":
            inputs, outputs = right.shape[-2:]
            self._made_by[result.storage] = weight
            if is_summed and left.storage in self._made_by:
                self.first_factors.add(self._made_by[left.storage])
            if is_summed:
                self._cut(right, -2)
                self.joins_layers = True
            elif weight not in self._whole and outputs % self._shares == 0 and outputs * _NARROWEST_CUT > inputs:
                self._cut(right, -1)
        right_axis = self._axis(right)
        if is_summed or (right_axis and right_axis.dim == len(right.shape) - 2):
            self._partial[result.storage] = result.dtype
            return
        for factor, axis in ((left, left_axis), (right, right_axis)):
            if axis:
                self._cut(result, axis.dim - len(factor.shape), axis.within)
                self._origins[result.storage] = self._origins_of(left, right) if weight is None else frozenset([weight])
                if op.kind == "addmm" and (bias := self._tensors[op.inputs[0]]).storage in self._weight_of:
                    self._cut(bias, -1)
                return

    def _origins_of(self, *tensors: Tensor) -> frozenset[int]:
        return frozenset[int]().union(*(self._origins.get(tensor.storage, ()) for tensor in tensors))

    def _follow(self, op: Op, inputs: list[Tensor]) -> None:
        """Any other operator's results are cut as its inputs are."""
        cut = [(each, axis) for each in inputs if each.storage in self._cuts and (axis := self._axis(each))]
        if not cut:
            return
        origins = self._origins_of(*inputs)
        results = [self._tensors[index] for index in op.outputs]
        for result in results:
            if found := next(filter(None, (_carried(source, axis, result) for source, axis in cut)), None):
                self._cut(result, *found)
                self._origins[result.storage] = origins
        if op.phase == "forward" and self._needs_whole_rows(op, inputs, *cut[0], results[0]):
            self.regretted |= origins
            for result in results:  # or every later layer would be blamed too
                self._cuts.pop(result.storage, None)

    def _needs_whole_rows(self, op: Op, inputs: list[Tensor], source: Tensor, axis: _Axis, result: Tensor) -> bool:
        if result.storage not in self._cuts:
            return op.kind not in _TAKES_CUT_LOGITS
        if axis.dim != len(source.shape) - 1:
            return False
        others = (each for each in inputs if each.storage not in self._cuts and each.storage not in self._weight_of)
        return op.kind in _NEEDS_WHOLE_ROWS or any(each.shape == source.shape for each in others)

    def _cut_like_weights(self, graph: Graph) -> None:
        """The optimiser's state comes from no cut tensor. It comes in lists that are in the order of the weights."""
        stepped = (self._tensors[at] for op in graph.ops if op.phase == "optimizer" for at in op.inputs + op.outputs)
        weights: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # storages, by shape
        others: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for storage, tensor in {tensor.storage: tensor for tensor in stepped}.items():
            (weights if tensor.role == "parameter" else others)[tensor.shape].append(storage)
        for shape, storages in others.items():
            for storage, weight in zip(storages, cycle(weights[shape])):
                if weight in self._cuts:
                    self._cuts.setdefault(storage, self._cuts[weight])

    def _cut_gradients_of(self, table: Tensor, graph: Graph) -> None:
        """A table's gradient is scattered from whole rows."""
        for op in graph.ops:
            if op.kind == "embedding_dense_backward" and (result := self._tensors[op.outputs[0]]).shape == table.shape:
                self._cut(result, 0)


def _changes_values(graph: Graph, op: Op) -> bool:
    """Whether an operator that gives its input back works in place, and is no view."""
    return count_work(resolve_call(graph, op)).launches > 0


@lru_cache(maxsize=4096)
def _axis_in(shape: tuple[int, ...], strides: tuple[int, ...], cut: _Cut, shares: int) -> _Axis | None:
    """The outermost dimension of a view that lies in the cut and can be shared out."""
    for dim in sorted(range(len(shape)), key=lambda dim: -strides[dim]):
        size, stride = shape[dim], strides[dim]
        if 0 < stride < cut.high and stride * size > cut.low and size % shares == 0:
            return _Axis(dim, _Cut(max(1, cut.low // stride), min(size, max(1, cut.high // stride))))
    return None


def _carried(source: Tensor, axis: _Axis, result: Tensor) -> tuple[int, _Cut | None] | None:
    """Where a cut dimension of an input is in a result, or None if it is summed away."""
    size = source.shape[axis.dim]
    from_right = axis.dim + len(result.shape) - len(source.shape)
    # Broadcasting lines dimensions up from the right. A statistic of each row keeps the first ones.
    keeps_first = from_right < axis.dim and result.shape[: axis.dim + 1] == source.shape[: axis.dim + 1]
    for dim in (axis.dim,) if keeps_first else (from_right, axis.dim):
        if 0 <= dim < len(result.shape) and result.shape[dim] == size:
            return dim, axis.within
    is_joined = len(result.shape) == len(source.shape) and result.shape[axis.dim] > size  # as by `cat`
    return (axis.dim, None) if is_joined else None
