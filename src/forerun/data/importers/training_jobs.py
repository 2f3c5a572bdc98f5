"""What the importers of training jobs share."""

from dataclasses import replace
from typing import Any, TypeVar

from forerun.data.measurement import Measurement
from forerun.data.tables import Row, Table
from forerun.errors import ForerunError
from forerun.workloads.core.settings import Settings

_Number = TypeVar("_Number", int, float)
_ONE_BY_DEFAULT = ("devices", "tensor_parallel", "pipeline_parallel", "accumulate")


def with_settings(row: Measurement, **given: Any) -> Measurement:
    """Return the row with these settings added, checked as a user's are. A count of 1 is left at its default."""
    given |= {name: None for name in _ONE_BY_DEFAULT if given.get(name) == 1}
    settings = row.settings.to_dict() | given
    if not settings["devices"]:
        settings["sharding"] = None
    return replace(row, settings=Settings.parse(settings))


def count_in(table: Table, line: Row, column: str) -> int:
    """Return a cell that has to be a whole number above zero."""
    return _above_zero(table.whole_number(line.cells[column]), column)


def quantity_in(table: Table, line: Row, column: str) -> float:
    """Return a cell that has to be a number above zero."""
    return _above_zero(table.number(line.cells[column]), column)


def meaning_in(line: Row, column: str, meanings: dict[str, str]) -> str:
    """Return what a cell's word stands for. The keys of `meanings` are in lower case."""
    word = str(line.cells[column])
    if word.lower() not in meanings:
        raise ForerunError(f"{column} is {word!r}, which is none of {', '.join(meanings)}")
    return meanings[word.lower()]


def _above_zero(value: _Number, column: str) -> _Number:
    if value <= 0:
        raise ForerunError(f"{column} is {value}, and has to be above zero")
    return value
