"""A column's cells as features: numbers with or without units, categories, or traces."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from forerun.data.features import Feature, category
from forerun.data.tables.cells import show
from forerun.data.tables.table import Table
from forerun.errors import ForerunError

LARGEST = 1e30
_MISSING = frozenset({"-", "--", "?", "n/a", "na", "nan", "null", "unknown", "\N{EN DASH}", "\N{EM DASH}"})
_MOSTLY = 0.8  # of a column's cells are numbers, and so the others are slips
_PREFIXES = {"": 1.0, "n": 1e-9, "u": 1e-6, "\u00b5": 1e-6, "\u03bc": 1e-6, "m": 1e-3, "k": 1e3, "K": 1e3}
_PREFIXES |= {letter: 1e3**power for power, letter in enumerate("MGTP", 2)}
_PREFIXES |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGT", 1)}
# Only these count, so that a part's name like 8480C or 4090D stays a category.
_BASES = {base: (base, 1.0) for base in ("B", "B/s", "T/s", "Hz", "W", "J", "V", "s", "m", "FLOPS", "%")}
_BASES |= {"bit": ("B", 1 / 8), "b/s": ("B/s", 1 / 8), "bps": ("B/s", 1 / 8), "FLOP/s": ("FLOPS", 1.0)}
_BASES |= {"hz": ("Hz", 1.0), "min": ("s", 60.0), "h": ("s", 3600.0)}
_UNITS = {p + name: (base, scale * size) for p, scale in _PREFIXES.items() for name, (base, size) in _BASES.items()}
_WITH_UNIT = re.compile(r"(.{0,400}[\d.]) ?([^\d\s.,]{1,8})")


class Reader(NamedTuple):
    """Of one column."""

    kind: str
    unit: str = ""
    is_mixed: bool = False  # its cells have several units, so a bare number could be in any

    @classmethod
    def fitting(cls, table: Table, cells: Sequence[object]) -> "Reader":
        cells = [cell for cell in cells if not is_missing(cell)]
        if cells and sum(_trace(cell) is not None for cell in cells) >= _MOSTLY * len(cells):
            return cls("trace")
        units = Counter(unit for cell in cells if (unit := _unit_if_number(table, cell)) is not None)
        if units.total() < _MOSTLY * len(cells):
            return cls("category")
        del units[""]
        return cls("number", max(sorted(units), key=units.__getitem__, default=""), len(units) > 1)

    def read(self, table: Table, cell: object) -> Feature | None:
        """None for a cell that says that the value is missing."""
        if is_missing(cell):
            return None
        if self.kind == "category":  # a workbook gives the part 7763 as a number
            return category(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell))
        if self.kind == "number":
            return self._number(table, cell)
        if (trace := _trace(cell)) is None:
            raise ForerunError(f"{show(cell)} is not a list of numbers. Write one like [0.5, 0.7].")
        return trace

    def _number(self, table: Table, cell: object) -> float:
        digits, unit = _split(cell)
        value = table.number(digits)
        if self.is_mixed and not unit:
            raise ForerunError(f"{show(cell)} has no unit, and the others have several. Add one, like {self.unit}.")
        if unit not in ("", self.unit):
            if not self.unit or _UNITS[unit][0] != _UNITS[self.unit][0]:
                wanted = f"in {self.unit}" if self.unit else "a bare number"
                raise ForerunError(f"{show(cell)} is in {unit}, and the column is {wanted}. Correct it.")
            value = float(f"{value * _UNITS[unit][1] / _UNITS[self.unit][1]:.12g}")
        if abs(value) > LARGEST:
            raise ForerunError(f"{show(cell)} is over {LARGEST:g}. Use a larger unit.")
        return value


def is_missing(cell: object) -> bool:
    if isinstance(cell, str):
        return cell.casefold() in _MISSING
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _split(cell: object) -> tuple[object, str]:
    match = _WITH_UNIT.fullmatch(cell) if isinstance(cell, str) else None
    return (match[1], match[2]) if match and match[2] in _UNITS else (cell, "")


def _unit_if_number(table: Table, cell: object) -> str | None:
    digits, unit = _split(cell)
    try:
        return None if table.style.read(digits, whole=False) is None else unit
    except ForerunError:  # it is ambiguous, which reading it will say
        return unit


def _trace(cell: object) -> tuple[float, ...] | None:
    if isinstance(cell, str) and cell.startswith("[") and cell.count("[") == 1:
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return None
    if isinstance(cell, list) and cell and all(type(each) in (int, float, Decimal) for each in cell):
        return tuple(map(float, cell)) if all(abs(each) <= LARGEST for each in cell) else None
    return None
