"""Walks a function of linalg, tensor and loop operators, and lists its nests."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from forerun.errors import ForerunError
from forerun.workloads.mlir.maps import Index, affine_map, applied, slopes_of
from forerun.workloads.mlir.nests import Access, Buffer, Nest, Sizes, View, class_of, dense_strides
from forerun.workloads.mlir.program import MAX_OPS, OPAQUE

ASSUMED_TRIPS = 100
MAX_WORK = 2**62  # elements of a tensor, or trips of a nest
_DYNAMIC = -(2**63)
_LOWEST = re.compile(r"0xF[FC]|-3\.\d+[eE]\+38|-6\.55\d+e\+04")  # minus infinity is printed in hexadecimal
_ALIASES = (
    *("tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape", "tensor.cast", "tensor.bitcast"),
    *("memref.collapse_shape", "memref.expand_shape", "memref.reshape", "memref.cast", "memref.reinterpret_cast"),
    *("bufferization.to_buffer", "bufferization.to_tensor", "memref.assume_alignment", "flow.tensor.reshape"),
    *("util.optimization_barrier", "builtin.unrealized_conversion_cast"),
)
_EMPTIES = ("tensor.empty", "memref.alloc", "memref.alloca", "bufferization.alloc_tensor")
_GLOBALS = ("memref.get_global", "util.global.load", "ml_program.global_load", "ml_program.global_load_const")
_FREE = (
    *("linalg.yield", "affine.yield", "scf.yield", "scf.condition", "scf.reduce", "tensor.yield", "arith.constant"),
    *("arith.bitcast", "memref.dealloc", "cf.assert", "ub.poison", "tensor.dim", "memref.dim", "scf.reduce.return"),
)
_INDEX_OPS: dict[str, Callable[[Sequence[float]], float]] = {
    **dict.fromkeys(("arith.addi", "arith.index_cast"), sum),
    **dict.fromkeys(("arith.minsi", "arith.minui"), min),
    **dict.fromkeys(("arith.maxsi", "arith.maxui"), max),
    **dict.fromkeys(("arith.divsi", "arith.divui"), lambda pair: pair[0] // (pair[1] or 1)),
    **dict.fromkeys(("arith.remsi", "arith.remui"), lambda pair: pair[0] % (pair[1] or 1)),
    "arith.subi": lambda pair: pair[0] - pair[1],
    "arith.muli": math.prod,
}


@lru_cache(maxsize=4096)
def _shaped(kind: str) -> tuple[Sizes, str] | None:
    """None for a scalar. A size that is not known is -1."""
    if not (match := re.match(r"(?:tensor|memref)<((?:[\d?*]+x)*)(\w+)", kind)):
        return None
    is_narrowed = match[2] == "f64" and kind.startswith("tensor")  # as IREE does by default
    shape = tuple(int(size) if size.isdecimal() else -1 for size in match[1].split("x")[:-1])
    return shape, "f32" if is_narrowed else match[2]


class _Level:
    """The scalar work in one loop's own body."""

    def __init__(self) -> None:
        self.ops: Counter[str] = Counter()
        self.reads: list[Access] = []
        self.writes: list[Access] = []


class Reader:
    def __init__(self, origin: str) -> None:
        self.nests: list[Nest] = []
        self.parameters: list[Buffer] = []
        self.unknown: dict[str, None] = {}  # operators with no formula
        self.guesses: dict[str, None] = {}
        self._origin, self._op_count, self._level = origin, 0, _Level()
        self._trips: list[int] = []
        self._views: dict[Any, View] = {}
        self._indices: dict[Any, Index] = {}
        self._lowest: set[Any] = set()
        self._in_memory: set[Buffer] = set()  # the memrefs

    def read(self, function: Any) -> None:
        blocks = list(function.regions[0].blocks)
        for argument in blocks[0].arguments:
            self._new(argument, function, "input")
        if blocks[1:]:
            self.guesses["each block of a function that branches runs once"] = None
        for block in blocks:
            self._body(function, block)

    def _body(self, owner: Any, block: Any, trips: Sequence[int] = ()) -> None:
        outer, self._level = self._level, _Level()
        self._trips += trips
        self._ops(block)
        level, bounds = self._level, tuple(self._trips)
        if accesses := level.writes + level.reads:
            # A body that only loads adds up in a value, which it stores further out.
            write = level.writes[0] if level.writes else Access(Buffer(1, accesses[0].buffer.dtype), (0,) * len(bounds))
            nest = Nest("loops", owner.name, _place(owner), bounds, level.reads + level.writes[1:], write, level.ops)
            self._add(nest, owner)
        elif bounds and level.ops.keys() - {"index"}:
            self._add(
                Nest(
                    "loops",
                    owner.name,
                    _place(owner),
                    bounds,
                    [],
                    Access(Buffer(1, "f32"), (0,) * len(bounds)),
                    level.ops,
                ),
                owner,
            )
        del self._trips[len(self._trips) - len(trips) :]
        self._level = outer

    def _ops(self, block: Any) -> None:
        for view in block:
            name = (op := view.operation).name
            if (count := self._op_count + 1) > MAX_OPS:
                raise ForerunError(f"{self._origin} has over {MAX_OPS:,} operators, the limit. Give a part of it.")
            self._op_count = count
            if handler := _HANDLERS.get(name):
                handler(self, op)
            elif name in _INDEX_OPS and all(each in self._indices for each in op.operands):
                self._indices[op.result] = applied(_INDEX_OPS[name], [self._indices[each] for each in op.operands])
            elif name.startswith("linalg.") and (maps := _maps_of(op)) is not None:
                self._structured(op, maps)
            elif name not in _FREE:
                self._other(op)

    def _new(self, value: Any, op: Any, role: str = "activation") -> View | None:
        if (shaped := _shaped(str(value.type))) is None:
            return None
        shape = self._known(shaped[0], op)
        self._views[value] = view = View.whole(Buffer(math.prod(shape), shaped[1], role), shape)
        if str(value.type).startswith("memref"):
            self._in_memory.add(view.buffer)
        return view

    def _known(self, shape: Sizes, op: Any, like: Sequence[int] = ()) -> Sizes:
        """Sizes that the type leaves open are the operator's index operands, or else those of `like`."""
        if -1 in shape:
            given = [round(self._indices[each].middle) for each in op.operands if each in self._indices]
            if len(given) < shape.count(-1) and len(like) != len(shape):
                raise ForerunError(
                    f"{self._origin}, {_place(op)}: a dynamic shape of {op.name} does not follow from --input. "
                    "Write its sizes into the type."
                )
            sizes = iter(given[-shape.count(-1) :])
            shape = tuple(like) if len(like) == len(shape) else tuple(next(sizes) if n < 0 else n for n in shape)
        if math.prod(shape) > MAX_WORK:
            raise ForerunError(f"{self._origin}, {_place(op)}: a tensor has over 2^62 elements. Check its sizes.")
        return tuple(max(0, size) for size in shape) if min(shape, default=0) < 0 else shape

    def _view(self, value: Any, op: Any) -> View | None:
        return self._views.get(value) or self._new(value, op)

    def _result(self, op: Any, role: str = "activation") -> View:
        view = self._new(op.results[0], op, role)
        assert view
        return view

    def _add(self, nest: Nest, op: Any) -> None:
        if nest.kind != "loops":
            nest.repeats = math.prod(self._trips)
        if nest.trips * nest.repeats > MAX_WORK:
            raise ForerunError(f"{self._origin}, {_place(op)}: this runs over 2^62 times. Check its sizes.")
        if nest.trips and nest.repeats:
            self.nests.append(nest)
            nest.write.buffer.writer = nest
            for access in nest.reads:
                access.buffer.readers[nest] = None

    def _structured(self, op: Any, maps: list[str]) -> None:
        operands, block, name = list(op.operands), op.regions[0].blocks[0], op.name
        views, slopes = [self._view(each, op) for each in operands], list(map(slopes_of, maps))
        loops, outputs = len(affine_map(maps[0]).names), max(1, len(op.results))
        bounds, strides = [1] * loops, [[0] * loops for _ in views]
        for view, by_dim, own in zip(views, slopes, strides, strict=True):
            for size, stride, moving in zip(view.shape, view.strides, by_dim, strict=True) if view else ():
                for loop, slope in moving:
                    own[loop] += slope * stride * (size > 1)
                    bounds[loop] = size if len(moving) == slope == 1 else bounds[loop]
        start = views[-outputs]
        assert start
        is_tensor = start.buffer not in self._in_memory
        ops, arguments = self._scalar_ops(block), list(block.arguments)
        is_read = [any(True for _ in each.uses) for each in arguments] + [False] * (len(views) - len(arguments))
        reads = [v.access(tuple(s)) for v, s, used in zip(views, strides, is_read, strict=True) if v and used]
        if is_tensor and not ops and all(each.buffer.role == "uniform" for each in reads):  # a fill, in any words
            is_lowest = operands[0] in self._lowest or any(each.buffer.is_lowest for each in reads)
            filled = Buffer(start.buffer.elements, start.buffer.dtype, "uniform", is_lowest=is_lowest)
            self._views[op.results[0]] = View.whole(filled, start.shape)
            return
        if not is_tensor:
            outer = (0,) * len(self._trips)
            write, *reads = (
                Access(a.buffer, outer + a.strides) for a in (Access(start.buffer, tuple(strides[-1])), *reads)
            )
            self._add(Nest("loops", name, _place(op), (*self._trips, *bounds), reads, write, ops), op)
            return
        result = Buffer(math.prod(start.shape), start.buffer.dtype)
        for value, like in zip(op.results, views[-outputs:], strict=True):
            self._views[value] = View.whole(result, like.shape if like else ())
        written = [0] * loops
        for stride, moving in zip(dense_strides(start.shape), slopes[-outputs], strict=True):
            for loop, slope in moving:
                written[loop] += slope * stride
        kind = _kind_of(
            bounds, written, [by_dim for by_dim, used in zip(slopes[:-outputs], is_read, strict=False) if used], ops
        )
        nest = Nest(kind, name, _place(op), tuple(bounds), reads, Access(result, tuple(written)), ops)
        if kind != "elementwise" and is_read[-outputs]:
            del reads[-sum(is_read[-outputs:]) :]
            nest.starts_lowest = start.buffer.is_lowest
            if start.buffer.role not in ("uniform", "empty"):
                nest = self._onto(nest, start, op)
        self._add(nest, op)

    def _onto(self, nest: Nest, start: View, op: Any) -> Nest:
        """IREE adds a computed start afterwards, and copies any other to add onto it."""
        result, shape = nest.write.buffer, start.shape
        if not start.buffer.writer:
            self._copy(start, View.whole(copy := Buffer(result.elements, result.dtype), shape), op)
            nest.reads.append(Access(copy, nest.write.strides, -1))
            nest.accumulates = True
            return nest
        nest.write = nest.write._replace(buffer=Buffer(result.elements, result.dtype))
        self._add(nest, op)
        reads, write = (
            [Access(nest.write.buffer, dense := dense_strides(shape)), Access(start.buffer, dense)],
            Access(result, dense),
        )
        return Nest("elementwise", nest.operator, nest.place, shape, reads, write, Counter(add=1))

    def _scalar_ops(self, block: Any) -> Counter[str]:
        ops: Counter[str] = Counter()
        for view in block:
            name = (op := view.operation).name
            if kind := class_of(name):
                ops[kind] += 1
                if kind == "gather" and (table := self._views.get(op.operands[0])):
                    table.buffer.is_result = True  # so it has to be in memory
            elif name == "scf.if":
                for inner in (inner for region in op.regions for inner in region.blocks):
                    ops += self._scalar_ops(inner) + Counter(select=1)
            elif name not in _FREE:
                ops["div"] += 1
                self.unknown[name.removeprefix(OPAQUE)] = None
        return ops

    def _other(self, op: Any) -> None:
        """Scalar work; arith on whole tensors; or an operator that is known only by its bytes."""
        kind, name = class_of(op.name), op.name.removeprefix(OPAQUE)
        name += f" @{op.attributes['callee'].value}" if name.endswith(".call") else ""
        operands = [view for each in op.operands if (view := self._view(each, op))]
        results = [view for each in op.results if (view := self._new(each, op))]
        if "vector<" in "".join(str(each.type) for each in op.results) or name.startswith("vector."):
            self.unknown[name], operands = None, []
        if not operands and not results:
            self._level.ops[kind or "div"] += 1
            self.unknown |= {} if kind else {name: None}
        elif kind and results:
            reads, write = (
                [each.access(each.strides) for each in operands],
                Access(results[0].buffer, results[0].strides),
            )
            self._add(Nest("elementwise", name, _place(op), results[0].shape, reads, write, Counter({kind: 1})), op)
        else:
            self.unknown[name] = None
            write, *reads = (Access(each.buffer, (1,)) for each in (*results, *operands))
            write.buffer.is_result = True
            self._add(
                Nest("unknown", name, _place(op), (max(a.buffer.elements for a in (write, *reads)),), reads, write), op
            )

    def _alias(self, op: Any) -> None:
        source, shaped = self._view(op.operands[0], op), _shaped(str(op.results[0].type))
        if not source or not shaped:
            return
        shape = self._known(shaped[0], op, source.shape if "cast" in op.name or ".to_" in op.name else ())
        if op.name == "bufferization.to_buffer":
            self._in_memory.add(source.buffer)
        if shape != source.shape and not source.is_dense and source.buffer not in self._in_memory:
            self._copy(source, source := View.whole(Buffer(math.prod(shape), source.buffer.dtype), source.shape), op)
        self._views[op.results[0]] = source if shape == source.shape else View.whole(source.buffer, shape)

    def _constant(self, op: Any) -> None:
        if (kind := str(op.result.type)) in ("index", "i32", "i64"):
            self._indices[op.result] = Index(op.attributes["value"].value)
        elif _shaped(kind):
            is_uniform = "value" in op.attributes and getattr(op.attributes["value"], "is_splat", False)
            view = self._result(op, "input" if "unfoldable" in op.name else "uniform" if is_uniform else "parameter")
            self.parameters += [view.buffer] * (not is_uniform)
            view.buffer.is_lowest = is_uniform and bool(_LOWEST.search(str(op.attributes["value"])))
        elif "value" in op.attributes and _LOWEST.search(str(op.attributes["value"])):
            self._lowest.add(op.result)

    def _global(self, op: Any) -> None:
        if view := self._new(op.results[0], op, "parameter"):
            self.parameters.append(view.buffer)

    def _empty(self, op: Any) -> None:
        self._result(op, "empty" if op.name in _EMPTIES else "uniform")

    def _dim(self, op: Any) -> None:
        view, dim = self._views.get(op.operands[0]), self._indices.get(op.operands[1])
        if view and dim and 0 <= dim.middle < len(view.shape):
            self._indices[op.result] = Index(view.shape[int(dim.middle)])

    def _return(self, op: Any) -> None:
        for view in filter(None, map(self._views.get, op.operands)):
            if view.buffer not in self._in_memory and (not view.buffer.writer or view.part):
                self._copy(view, view := View.whole(Buffer(math.prod(view.shape), view.buffer.dtype), view.shape), op)
            view.buffer.is_result = True

    def _copy(self, source: View, target: View, op: Any) -> None:
        """Between whole blocks of memory, the runtime copies, and no code is needed."""
        is_plain = target.is_dense and (source.is_dense or source.buffer.role == "uniform")
        reads, write = [source.access(source.strides)], Access(target.buffer, target.strides)
        self._add(Nest("transfer" if is_plain else "copy", op.name, _place(op), source.shape, reads, write), op)

    def _part(self, whole: View, shape: Sizes, op: Any) -> View:
        """Of a slice, which may leave out dimensions of one element."""
        sizes, steps = (list(op.attributes[f"static_{name}"]) for name in ("sizes", "strides"))
        kept = [dim for dim, size in enumerate(sizes) if size != 1 or len(sizes) == len(shape)]
        strides = iter([whole.strides[dim] * max(1, steps[dim]) for dim in kept] + [1] * len(shape))
        return View(
            whole.buffer, shape, tuple(next(strides) if n != 1 or len(sizes) == len(shape) else 0 for n in shape)
        )

    def _slice(self, op: Any) -> None:
        whole, shaped = self._view(op.operands[0], op), _shaped(str(op.result.type))
        assert whole and shaped
        self._views[op.result] = self._part(whole, self._known(shaped[0], op), op)._replace(part=self._op_count)

    def _insert(self, op: Any) -> None:
        source, whole = (self._view(each, op) for each in list(op.operands)[:2])
        assert source and whole
        target = View.whole(Buffer(whole.buffer.elements, whole.buffer.dtype), whole.shape)
        whole.buffer.is_result = target.buffer.is_result = True
        self._copy(source, self._part(target, source.shape, op), op)
        self._views.update(dict.fromkeys(op.results, target))

    def _pad(self, op: Any) -> None:
        source, target = self._view(op.operands[0], op), self._result(op)
        assert source
        target.buffer.is_result = True
        self._copy(View.whole(Buffer(1, target.buffer.dtype, "uniform"), target.shape), target, op)
        self._copy(source, target._replace(shape=source.shape), op)

    def _join(self, op: Any) -> None:
        (target := self._result(op)).buffer.is_result = True
        for source in filter(None, (self._view(each, op) for each in op.operands)):
            self._copy(source, target._replace(shape=source.shape), op)

    def _copy_memory(self, op: Any) -> None:
        source, target = (self._view(each, op) for each in op.operands)
        assert source and target
        outer = (0,) * len(self._trips)
        read, write = (Access(each.buffer, outer + each.strides) for each in (source, target))
        self._add(Nest("loops", op.name, _place(op), (*self._trips, *source.shape), [read], write), op)

    def _softmax(self, op: Any) -> None:
        source, dim = self._view(op.operands[0], op), op.attributes["dimension"].value
        assert source
        result = View.whole(Buffer(source.buffer.elements, source.buffer.dtype, is_result=not op.results), source.shape)
        self._views.update(dict.fromkeys(op.results, result))
        order = sorted(range(len(source.shape)), key=lambda other: other == dim)
        shape, read, written = (
            tuple(each[d] for d in order) for each in (source.shape, source.strides, result.strides)
        )
        self._add(
            Nest("softmax", op.name, _place(op), shape, [source.access(read)], Access(result.buffer, written)), op
        )

    def _through(self, text: str, values: Sequence[Any]) -> list[Index | None]:
        """An affine map's results. What depends on data is None."""
        found, operands = affine_map(text), [self._indices.get(each) for each in values]
        if None in operands:
            return [None] * len(found.results)
        known = [each for each in operands if each is not None]
        return [applied(lambda point, at=at: found.at(point)[at], known) for at in range(len(found.results))]  # type: ignore[misc]

    def _apply(self, op: Any) -> None:
        if index := _extreme(
            max if op.name == "affine.max" else min, self._through(str(op.attributes["map"]), list(op.operands))
        ):
            self._indices[op.result] = index

    def _element(self, op: Any) -> None:
        """A load or a store."""
        is_write = op.name.endswith(("store", "insert"))
        source, *values = list(op.operands)[is_write:]
        view, loops = self._view(source, op), range(len(self._trips))
        assert view
        indices = (
            self._through(str(op.attributes["map"]), values)
            if "map" in op.attributes
            else [*map(self._indices.get, values)]
        )
        moves = [
            (index or Index(0, (1,) * len(loops)), stride) for index, stride in zip(indices, view.strides, strict=True)
        ]
        strides = tuple(abs(round(sum(index.slope(loop) * stride for index, stride in moves))) for loop in loops)
        (self._level.writes if is_write else self._level.reads).append(Access(view.buffer, strides))
        view.buffer.is_result = True
        if op.name.startswith("tensor."):
            self._views.update(dict.fromkeys(op.results if is_write else (), view))
            if loops:
                self.guesses["loops over a tensor's elements run as they would over a memref"] = None

    def _loop(self, op: Any) -> None:
        block, values, attributes = op.regions[0].blocks[0], list(op.operands), op.attributes
        ranges = _RANGES[op.name](self, attributes, values)
        trips = []
        for depth, (argument, (low, high, step)) in enumerate(
            zip(block.arguments, ranges, strict=False), len(self._trips)
        ):
            if not (low and high and step and step.middle > 0):
                self.guesses[f"a loop whose length depends on data runs {ASSUMED_TRIPS} times"] = None
                low, high, step = Index(0), Index(ASSUMED_TRIPS), Index(1)
            trips.append(max(0, math.ceil((high.middle - low.middle) / step.middle)))
            slopes = (*map(low.slope, range(depth)), step.middle)
            self._indices[argument] = Index(low.middle + step.middle * (trips[-1] // 2), slopes)
        self._carry(values[len(values) - len(op.results) :], list(block.arguments)[len(ranges) :])
        self._body(op, block, trips)
        self._carry(list(block.operations[len(block.operations) - 1].operands), list(op.results))

    def _carry(self, values: Sequence[Any], into: Sequence[Any]) -> None:
        for value, other in zip(values, into, strict=False):
            if view := self._views.get(value):
                view.buffer.is_result, self._views[other] = True, view

    def _affine_for(self, attributes: Any, values: list[Any]) -> list["_Range"]:
        lows, highs, _ = attributes["operandSegmentSizes"]
        low = _extreme(max, self._through(str(attributes["lowerBoundMap"]), values[:lows]))
        high = _extreme(min, self._through(str(attributes["upperBoundMap"]), values[lows : lows + highs]))
        return [(low, high, Index(attributes["step"].value))]

    def _affine_parallel(self, attributes: Any, values: list[Any]) -> list["_Range"]:
        lows, highs = (str(attributes[f"{end}BoundsMap"]) for end in ("lower", "upper"))
        count, steps = len(affine_map(lows).names), [Index(step.value) for step in attributes["steps"]]
        return list(zip(self._through(lows, values[:count]), self._through(highs, values[count:]), steps, strict=False))

    def _scf_for(self, attributes: Any, values: list[Any]) -> list["_Range"]:
        count = attributes["operandSegmentSizes"][0] if "operandSegmentSizes" in attributes else 1
        ends = [self._indices.get(each) for each in values]
        return list(zip(ends[:count], ends[count : 2 * count], ends[2 * count : 3 * count], strict=True))

    def _scf_forall(self, attributes: Any, values: list[Any]) -> list["_Range"]:
        given, ends = iter(values), (attributes[f"static{name}"] for name in ("LowerBound", "UpperBound", "Step"))
        low, high, step = (
            [self._indices.get(next(given)) if n == _DYNAMIC else Index(n) for n in each] for each in ends
        )
        return list(zip(low, high, step, strict=True))

    def _branches(self, op: Any) -> None:
        """A condition, or a loop that has one."""
        is_loop, first = op.name == "scf.while", len(self.nests)
        for block in (block for region in op.regions for block in region.blocks):
            self._carry(list(op.operands) * is_loop, list(block.arguments))
            self._body(op, block, [ASSUMED_TRIPS]) if is_loop else self._ops(block)
            self._carry(list(block.operations[len(block.operations) - 1].operands), list(op.results))
        if is_loop:
            self.guesses[f"a loop whose length depends on data runs {ASSUMED_TRIPS} times"] = None
        elif op.name.endswith(("if", "switch")):
            self._level.ops["select"] += 1
            self.guesses |= {"every branch of a condition is taken": None} if self.nests[first:] else {}


_Range = tuple[Index | None, Index | None, Index | None]
_RANGES = {
    "affine.for": Reader._affine_for,
    "affine.parallel": Reader._affine_parallel,
    "scf.for": Reader._scf_for,
    "scf.parallel": Reader._scf_for,
    "scf.forall": Reader._scf_forall,
}
_HANDLERS: dict[str, Callable[[Reader, Any], None]] = {
    **dict.fromkeys(_ALIASES, Reader._alias),
    **dict.fromkeys((*_EMPTIES, "tensor.splat", "tensor.from_elements"), Reader._empty),
    **dict.fromkeys(_GLOBALS, Reader._global),
    **dict.fromkeys(_RANGES, Reader._loop),
    **dict.fromkeys(("arith.constant", "util.unfoldable_constant"), Reader._constant),
    **dict.fromkeys(("tensor.dim", "memref.dim"), Reader._dim),
    **dict.fromkeys(("func.return", "util.return"), Reader._return),
    **dict.fromkeys(("tensor.extract_slice", "memref.subview"), Reader._slice),
    **dict.fromkeys(("tensor.insert_slice", "tensor.parallel_insert_slice"), Reader._insert),
    **dict.fromkeys(("affine.apply", "affine.min", "affine.max"), Reader._apply),
    **dict.fromkeys(("affine.load", "affine.store", "memref.load", "memref.store"), Reader._element),
    **dict.fromkeys(("tensor.extract", "tensor.insert"), Reader._element),
    **dict.fromkeys(("scf.if", "affine.if", "scf.while", "scf.index_switch"), Reader._branches),
    **dict.fromkeys(("scf.execute_region", "scf.forall.in_parallel", "memref.alloca_scope"), Reader._branches),
    "tensor.pad": Reader._pad,
    "tensor.concat": Reader._join,
    "memref.copy": Reader._copy_memory,
    "linalg.softmax": Reader._softmax,
}


def _extreme(choose: Callable[..., Index], indices: list[Index | None]) -> Index | None:
    return None if None in indices or not indices else choose(indices)


def _place(op: Any) -> str:
    line = re.search(r'"-":(\d+)', str(op.location))
    return f"line {line[1]}" if line else "no line"


def _maps_of(op: Any) -> list[str] | None:
    from iree.compiler._mlir_libs._mlirDialectsLinalg import get_indexing_maps

    return None if (maps := get_indexing_maps(op)) is None else list(map(str, maps))


def _kind_of(bounds: list[int], written: list[int], inputs: list[Any], ops: Counter[str]) -> str:
    """`inputs` has the slopes of each that the body reads."""
    reduced = {loop for loop, bound in enumerate(bounds) if bound > 1 and not written[loop]}
    if not reduced:
        return "elementwise"
    sliding = {loop for by_dim in inputs for moving in by_dim if len(moving) > 1 for loop, _ in moving} & reduced
    is_product = len(inputs) == 2 and ops["mul"] + ops["int_mul"] == ops["add"] == 1 and ops.total() == 2 + ops["cast"]
    if sliding:
        return "convolution" if is_product else "pooling"
    return "product" if is_product else "reduction"
