"""Finds which tensors tensor parallelism cuts, by following the data. It knows nothing of any model.

A product of whole rows with a weight is cut by columns, and so is all that is made from its result. The next product
with a weight sums over the cut, which leaves each GPU a partial sum to all-reduce. Backward follows by the same rules.
A weight stays whole if its result meets whole rows, or is normalised, before it reaches that second product.
"""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from forerun.workloads.core.graph import Graph, Op, Tensor
from forerun.workloads.training.editing import factors
from forerun.workloads.training.vocabulary import token_table

_NARROWEST_CUT = 16  # a result this many times narrower than its input, such as a router's or LoRA's, stays whole
_COPIES_A_WEIGHT = ("_to_copy", "_dequantise")
_KEEPS_PARTIAL = ("add", "_to_copy")
_NEEDS_WHOLE_ROWS = ("native_layer_norm", "_fused_rms_norm", "_softmax", "_safe_softmax")
_TAKES_CUT_LOGITS = ("nll_loss_forward", "nll_loss2d_forward")


class Placements(NamedTuple):
    """What tensor parallelism does to a graph, whatever its batch and length."""

    cut_dims: dict[int, int]  # by tensor
    reduced_before: dict[int, list[int]]  # by an operator's position: the partial sums that it reads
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
        while (walk := _Walk(graph, shares, whole)).regretted - whole:
            whole |= walk.regretted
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
        self._partial: set[int] = set()
        self._weight_of = {tensor.storage: tensor.storage for tensor in tensors if tensor.role == "parameter"}
        self.regretted: set[int] = set()
        self.reduced_before: defaultdict[int, list[int]] = defaultdict(list)
        self.joins_layers = False

        table = token_table(graph)
        if table is not None and table.storage in self._weight_of:
            self._cut(table, 0)
        for position, op in enumerate(graph.ops):
            is_view = op.inputs and op.outputs and tensors[op.inputs[0]].storage == tensors[op.outputs[0]].storage
            if op.outputs and op.phase != "optimizer" and not is_view:
                self._visit(position, op)
        self._cut_like_weights(graph)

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
        if partial := [index for index in op.inputs if self._tensors[index].storage in self._partial]:
            self._partial -= {self._tensors[index].storage for index in partial}
            if op.kind in _KEEPS_PARTIAL and len(partial) == len(inputs):
                self._partial.add(result.storage)
                return
            self.reduced_before[position] += dict.fromkeys(partial)
        if factors(op):
            self._multiply(op, result)
        elif op.kind == "embedding" and self._axis(inputs[0]):
            self._partial.add(result.storage)
        else:
            self._follow(op, inputs)

    def _multiply(self, op: Op, result: Tensor) -> None:
        left, right = (self._tensors[index] for index in factors(op))
        left_axis = self._axis(left)
        weight = self._weight_of.get(right.storage)
        is_summed = left_axis is not None and left_axis.dim == len(left.shape) - 1
        if weight is not None and weight not in self._cuts and op.phase == "forward":
            inputs, outputs = right.shape[-2:]
            if is_summed:
                self._cut(right, -2)
                self.joins_layers = True
            elif weight not in self._whole and outputs % self._shares == 0 and outputs * _NARROWEST_CUT > inputs:
                self._cut(right, -1)
        right_axis = self._axis(right)
        if is_summed or (right_axis and right_axis.dim == len(right.shape) - 2):
            self._partial.add(result.storage)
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
        """The optimiser's state, and a table's gradient, come from no cut tensor. They have a weight's shape."""
        stepped = {index for op in graph.ops if op.phase == "optimizer" for index in op.inputs + op.outputs}
        weights = (tensor for tensor in self._tensors if tensor.role == "parameter" and tensor.storage in self._cuts)
        cut_of = {tensor.shape: self._cuts[tensor.storage] for tensor in weights if tensor.is_contiguous}
        scattered = (op.outputs[0] for op in graph.ops if op.kind == "embedding_dense_backward")
        for tensor in map(self._tensors.__getitem__, (*stepped, *scattered)):
            if tensor.shape in cut_of and tensor.role != "parameter":
                self._cuts.setdefault(tensor.storage, cut_of[tensor.shape])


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
    for dim in (from_right, axis.dim):
        if 0 <= dim < len(result.shape) and result.shape[dim] == size:
            return dim, axis.within
    is_joined = len(result.shape) == len(source.shape) and result.shape[axis.dim] > size  # as by `cat`
    return (axis.dim, None) if is_joined else None
