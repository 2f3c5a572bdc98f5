"""A graph whose numbers are expressions, which gives a graph for any values of them."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import repeat
from typing import Any

from forerun.workloads.core.generation import Generation
from forerun.workloads.core.graph import Graph, Op, Step, Storage, Tensor

# Each takes what two captures have at one spot, and returns the places of the expressions for it.
PlaceOfNumber = Callable[[int, int], int]
PlacesOfLayout = Callable[[Tensor, Tensor], tuple[tuple[int, ...], tuple[int, ...]]]  # the shape's, and the strides'

INPUT_NOTE = "Input: "  # starts the one assumption that may name sizes
_NUMBER = re.compile(r"(\d+)")
_GROWING_FIELDS = ("batch", "tokens", "prompt_tokens", "new_tokens", "kv_cache_bytes")


class IrregularError(Exception):
    """Two captures differ in a way that does not follow from their sizes, or follows by a rule that is not known."""


def require_same(first: Any, second: Any, what: str) -> None:
    """Raise unless two captures agree on something."""
    if first != second:
        raise IrregularError(f"{what} changes with the size")


class Template:
    """It is plain data, with each distinct layout and list of attributes held once."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        self._stream_memo: dict[Any, Any] = {}

    @classmethod
    def from_pair(
        cls, first: Graph, second: Graph, number: PlaceOfNumber, layout: PlacesOfLayout | None = None
    ) -> "Template":
        """Join two graphs that differ only in their sizes."""

        def plain_layout(one: Tensor, other: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
            return tuple(map(number, one.shape, other.shape)), tuple(map(number, one.strides, other.strides))

        require_same(first.warnings, second.warnings, "a warning")
        require_same(len(first.assumptions), len(second.assumptions), "an assumption")
        require_same(first.conditions, second.conditions, "a condition")
        records = ((first.step, second.step), (first.generation, second.generation))
        return cls(
            {
                **_tensors(first.tensors, second.tensors, layout or plain_layout),
                **_ops(first.ops, second.ops, number),
                **_storages(first.storages, second.storages, number),
                "step": asdict(first.step),
                "generation": first.generation and first.generation.to_dict(),
                "growing": [_growing_fields(one, other, number) for one, other in records],
                "assumptions": [_note(*pair, number) for pair in zip(first.assumptions, second.assumptions)],  # noqa: B905
                "warnings": first.warnings,
                "conditions": first.conditions,
            }
        )

    @property
    def op_count(self) -> int:
        return len(self.record["ops"][0])

    def filled(self, values: Sequence[int]) -> Graph:
        """Return the graph in which each place has that value."""
        record = self.record
        value = values.__getitem__
        layout_of, dtypes, storages, roles = record["tensors"]
        shapes = [tuple(map(value, shape)) for shape, _ in record["layouts"]]
        strides = [tuple(map(value, strides)) for _, strides in record["layouts"]]
        tensors = _rows(Tensor, _picked(shapes, layout_of), _picked(strides, layout_of), dtypes, storages, roles)
        sizes, *lifetimes = record["storages"]
        step, generation = (
            each and replace(each, **{name: _filled(places, values) for name, places in growing.items()})
            for each, growing in zip(self._records, record["growing"], strict=True)
        )
        graph = Graph(
            tensors,
            self._ops(values),
            step,
            tuple(
                "".join(part if type(part) is str else str(values[part]) for part in n) for n in record["assumptions"]
            ),
            tuple(record["warnings"]),
            _rows(Storage, map(value, sizes), *lifetimes),
            generation,
            conditions=tuple(map(tuple, record["conditions"])),
        )
        vars(graph).update(stream_memo=self._stream_memo, operator_classes=self._operator_classes)
        return graph

    @cached_property
    def _operator_classes(self) -> list[int]:
        """Operators that are alike in the template are alike at every size."""
        layout_of, dtypes, _, roles = self.record["tensors"]
        kind_of, _ = _numbered(zip(layout_of, dtypes, roles, strict=True))
        firsts: dict[Any, int] = {}
        return [
            firsts.setdefault((kind, attrs, len(inputs), *_picked(kind_of, (*inputs, *outputs))), position)
            for position, (kind, inputs, outputs, attrs) in enumerate(zip(*self.record["ops"][:4], strict=True))
        ]

    @cached_property
    def _records(self) -> tuple[Any, Any]:
        generation = self.record["generation"]
        return Step(**self.record["step"]), generation and Generation.from_dict(generation)

    def _ops(self, values: Sequence[int]) -> tuple[Op, ...]:
        ops = list(self._ops_without_sizes)
        for attrs, growing, numbers in self._growing_attrs:
            filled = tuple((name, _filled(growing[name], values) if name in growing else own) for name, own in attrs)
            for number in numbers:
                ops[number] = ops[number]._replace(attrs=filled)
        return tuple(ops)

    @cached_property
    def _attrs(self) -> list[tuple[tuple[str, Any], ...]]:
        return [
            tuple((name, tuple(value) if type(value) is list else value) for name, value in attrs)
            for attrs, _ in self.record["attrs"]
        ]

    @cached_property
    def _ops_without_sizes(self) -> tuple[Op, ...]:
        kinds, inputs, outputs, attrs_of, modules, phases = self.record["ops"]
        edges = map(tuple, inputs), map(tuple, outputs)
        return _rows(Op, kinds, *edges, _picked(self._attrs, attrs_of), modules, phases)

    @cached_property
    def _growing_attrs(self) -> list[tuple[Any, dict[str, Any], list[int]]]:
        """Each list of attributes that holds a size, with the places of those and the operators that have it."""
        users: dict[int, list[int]] = {index: [] for index, (_, growing) in enumerate(self.record["attrs"]) if growing}
        for number, index in enumerate(self.record["ops"][3]):
            if index in users:
                users[index].append(number)
        return [(self._attrs[index], self.record["attrs"][index][1], numbers) for index, numbers in users.items()]


def _rows(kind: Any, *columns: Iterable[Any]) -> tuple[Any, ...]:
    """Make named tuples, with no Python call for each."""
    return tuple(map(tuple.__new__, repeat(kind), zip(*columns, strict=True)))


def _columns(rows: Sequence[tuple[Any, ...]], count: int) -> list[Any]:
    return list(zip(*rows, strict=True)) or [()] * count


def _picked(distinct: Sequence[Any], indices: Iterable[int]) -> Iterable[Any]:
    return map(distinct.__getitem__, indices)


def _numbered(keys: Iterable[Hashable]) -> tuple[list[int], list[Any]]:
    """Return each key's index among the distinct ones, and those."""
    indices: dict[Hashable, int] = {}
    return [indices.setdefault(key, len(indices)) for key in keys], list(indices)


def _filled(places: int | Sequence[int], values: Sequence[int]) -> int | tuple[int, ...]:
    return values[places] if isinstance(places, int) else tuple(values[place] for place in places)


def _places(first: Any, second: Any, number: PlaceOfNumber) -> int | tuple[int, ...]:
    """Of a whole number, or a tuple of them."""
    if type(first) is type(second) is int:
        return number(first, second)
    if type(first) is type(second) is tuple and len(first) == len(second) and {*map(type, first + second)} == {int}:
        return tuple(map(number, first, second))
    raise IrregularError(f"{first!r} becomes {second!r}")


def _tensors(first: Sequence[Tensor], second: Sequence[Tensor], layout: PlacesOfLayout) -> dict[str, Any]:
    shapes, strides, *rest = _columns(first, len(Tensor._fields))
    other_shapes, other_strides, *other_rest = _columns(second, len(Tensor._fields))
    require_same(rest, other_rest, "a tensor's type or storage")
    layout_of, distinct = _numbered(zip(shapes, strides, other_shapes, other_strides, strict=True))
    layouts = []
    for shape, stride, other_shape, other_stride in distinct:
        require_same(len(shape), len(other_shape), "a tensor's rank")
        layouts.append(layout(Tensor(shape, stride, "", 0), Tensor(other_shape, other_stride, "", 0)))
    return {"layouts": layouts, "tensors": [layout_of, *rest]}


def _ops(first: Sequence[Op], second: Sequence[Op], number: PlaceOfNumber) -> dict[str, Any]:
    columns, other_columns = (_columns(ops, len(Op._fields)) for ops in (first, second))
    at = Op._fields.index("attrs")
    own_attrs, other_attrs = columns.pop(at), other_columns.pop(at)
    require_same(columns, other_columns, "an operator")
    # By their text too, since 1, 1.0 and True are equal.
    attrs_of, distinct = _numbered(zip(own_attrs, other_attrs, map(repr, own_attrs), strict=True))
    listed = []
    for attrs, others, _ in distinct:
        require_same([name for name, _ in attrs], [name for name, _ in others], "an operator's argument")
        pairs = zip(attrs, others, strict=True)
        listed.append((attrs, {name: _places(a, b, number) for (name, a), (_, b) in pairs if a != b}))
    columns.insert(at, attrs_of)
    return {"attrs": listed, "ops": columns}


def _storages(first: Sequence[Storage], second: Sequence[Storage], number: PlaceOfNumber) -> dict[str, Any]:
    (sizes, *lifetimes), (other_sizes, *other_lifetimes) = (_columns(s, len(Storage._fields)) for s in (first, second))
    require_same(lifetimes, other_lifetimes, "a lifetime")
    return {"storages": [list(map(number, sizes, other_sizes)), *lifetimes]}


def _growing_fields(first: Any, second: Any, number: PlaceOfNumber) -> dict[str, Any]:
    if first is None:
        return {}
    pairs = {name: (getattr(first, name, None), getattr(second, name, None)) for name in _GROWING_FIELDS}
    growing = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    require_same(first, replace(second, **{name: pair[0] for name, pair in growing.items()}), "the step")
    return {name: _places(*pair, number) for name, pair in growing.items()}


def _note(first: str, second: str, number: PlaceOfNumber) -> list[str | int]:
    """Return an assumption as pieces of text, with a place for each size in it."""
    if not first.startswith(INPUT_NOTE):
        require_same(first, second, "an assumption")
    if first == second:
        return [first]
    pieces, others = _NUMBER.split(first), _NUMBER.split(second)
    require_same(pieces[::2], others[::2], "an input")
    return [one if one == other else number(int(one), int(other)) for one, other in zip(pieces, others, strict=True)]
