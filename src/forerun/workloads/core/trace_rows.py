"""Checks a trace's rows, whether they came from a file or were given as a value. Nothing here opens a file."""

import json
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from forerun.errors import ForerunError, join_or
from forerun.workloads.core.request_trace import MAX_REQUESTS, RequestTrace

LENGTH_COLUMNS = ("seq", "new_tokens")
MAX_TOKENS = 2**24
TOO_MANY = f"it has more than {MAX_REQUESTS:,} requests, the limit. Keep a part of it, like its busiest hour."

_ARRIVAL = re.compile(r"(?:arrival(?:_time)?|timestamp)(?:[_,/:]+(?:in_)?(?P<unit>[a-z]+))?")
_PER_SECOND = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e3, "msec": 1e3, "milliseconds": 1e3, "us": 1e6, "ns": 1e9}
_PER_SECOND |= {"microseconds": 1e6, "min": 1 / 60}
_DATE_AND_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d")
_LONGEST_S = 366 * 86_400
_INLINE = re.compile(r'\s*(\[\s*[\[{\]]|\{\s*["}])')
_FORMS = 'Give rows, like [{"arrival_s": 0, "seq": 500, "new_tokens": 100}], or a list under each of those names.'

# A row's number as the user counts it, and its cells by column.
NumberedRow = tuple[int, Mapping[str, Any]]


def is_inline(text: str) -> bool:
    """Whether text is a trace's rows as JSON, rather than the name of a file."""
    return _INLINE.match(text) is not None


def plain_number(cell: Any) -> float:
    """Return a cell that is a finite number already."""
    if isinstance(cell, numbers.Real) and not isinstance(cell, bool):
        with suppress(OverflowError):
            if math.isfinite(cell):
                return float(cell)
    raise ForerunError(f"{cell!r:.40} is not a finite number. Write one such as 12.5, with no unit or quotes.")


def trace_from_value(value: Any) -> RequestTrace:
    """Read a list of rows, a list for each column, a data frame, or the JSON text of the first two."""
    if isinstance(value, str) and is_inline(value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ForerunError(f"its text is not whole JSON. {_FORMS}") from None
    if hasattr(value, "column_names"):  # Arrow's tables, and Hugging Face's datasets
        value = {name: value[name] for name in value.column_names}
    elif hasattr(value, "columns"):  # the frames of pandas and Polars
        value = {name: value[name] for name in value.columns}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return _from_columns(value)
    if isinstance(value, list | tuple):
        return _from_records(value)
    raise ForerunError(f"{value!r:.60} is no table. {_FORMS} Only the command line and Python take a file's name.")


def _from_columns(given: Mapping[Any, Any]) -> RequestTrace:
    if "requests" in given and "duration_s" in given:
        raise ForerunError("this is only an answer's summary of a trace. Give the trace itself.")
    labels = {_heading(label): label for label in given}
    wanted = (_arrival_column(list(labels))[0], *LENGTH_COLUMNS)
    columns = {}
    for name in wanted:
        if name not in labels:
            raise ForerunError(f"there is no {name!r} column. {_FORMS}")
        column = given[labels[name]]
        if isinstance(column, str | Mapping) or not hasattr(column, "__len__"):
            raise ForerunError(f"{name} is no list. {_FORMS}")
        if len(column) > MAX_REQUESTS:
            raise ForerunError(TOO_MANY)
        columns[name] = column.to_pylist() if hasattr(column, "to_pylist") else list(column)
    if len({len(column) for column in columns.values()}) > 1:
        counts = ", ".join(f"{name} has {len(column):,}" for name, column in columns.items())
        raise ForerunError(f"its columns differ in length: {counts}. Give each a value for every request.")
    rows = (dict(zip(wanted, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return trace_from_rows(wanted, enumerate(rows, 1))


def _from_records(records: Sequence[Any]) -> RequestTrace:
    if len(records) > MAX_REQUESTS:
        raise ForerunError(TOO_MANY)
    usual = ("arrival_s", *LENGTH_COLUMNS)
    rows = []
    headings: dict[Any, str] = {}
    for number, record in enumerate(records, 1):
        if isinstance(record, list | tuple) and len(record) == len(usual):
            record = dict(zip(usual, record, strict=True))
        if not isinstance(record, Mapping):
            raise ForerunError(f"row {number} is {record!r:.60}. {_FORMS}")
        headings.update((key, _heading(key)) for key in record.keys() - headings.keys())
        rows.append((number, {headings[key]: cell for key, cell in record.items()}))
    return trace_from_rows(sorted(set(headings.values())) or usual, rows)


def _heading(label: Any) -> str:
    return re.sub(r"[\s_()\[\]-]+", "_", str(label).casefold()).strip("_")


def _arrival_column(columns: Sequence[str]) -> tuple[str, float | None]:
    """Return its heading, and how many of its units make a second. That is None if it names no unit."""
    matches = (match for column in columns if (match := _ARRIVAL.fullmatch(column)))
    found = {match[0]: match["unit"] for match in matches if match["unit"] in (None, *_PER_SECOND)}
    # A log may have the time of writing beside that of the arrival.
    names = [name for name in found if name.startswith("arrival")] or list(found)
    if not names:
        among = ", ".join(f"{column!r:.40}" for column in columns[:8]) or "no names"
        raise ForerunError(f"there is no 'arrival_s' column (found {among}). Rename the column that holds it.")
    if len(names) > 1:
        raise ForerunError(f"{join_or(names)} could each be the time of arrival. Keep one.")
    return names[0], _PER_SECOND.get(found[names[0]])


def trace_from_rows(
    columns: Sequence[str],
    rows: Iterable[NumberedRow],
    read_time: Callable[[Any], float] = plain_number,
    read_length: Callable[[Any], float] = plain_number,
) -> RequestTrace:
    """Check every cell, and return the trace. An error names the row and the column."""
    arrival, per_second = _arrival_column(columns)

    def seconds(cell: Any) -> float:
        if isinstance(cell, datetime) or (isinstance(cell, str) and _DATE_AND_TIME.match(cell)):
            return _epoch_s(cell)
        amount = read_time(cell)
        if per_second is None:
            raise ForerunError("the heading has no unit. Rename it, like arrival_s or arrival_ms.")
        return amount / per_second

    def tokens(cell: Any) -> int:
        count = read_length(cell)
        if count % 1 or not 1 <= count <= MAX_TOKENS:
            raise ForerunError(f"{count:g} is no count of tokens. Give a whole number from 1 to {MAX_TOKENS:,}.")
        return int(count)

    readers = {arrival: seconds} | dict.fromkeys(LENGTH_COLUMNS, tokens)
    values: dict[str, list[Any]] = {name: [] for name in readers}
    row_numbers = []
    for number, cells in rows:
        row_numbers.append(number)
        for name, read in readers.items():
            try:
                if cells.get(name) is None:
                    raise ForerunError("it is empty. Fill it in, or remove the row.")
                values[name].append(read(cells[name]))
            except ForerunError as error:
                raise ForerunError(f"row {number}, column {name}: {error}") from error
    if not row_numbers:
        raise ForerunError("it has no requests. Add at least one row.")
    _require_one_clock(values[arrival], row_numbers, arrival)
    return RequestTrace.in_order(*values.values())


def _epoch_s(cell: str | datetime) -> float:
    """A time with no zone is taken as UTC, in which no hour repeats."""
    try:
        moment = datetime.fromisoformat(cell) if isinstance(cell, str) else cell
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise ForerunError(f"{cell!r:.40} is not a time. Write one such as 2026-01-31 12:00:00.250.") from None


def _require_one_clock(arrival_s: Sequence[float], row_numbers: Sequence[int], column: str) -> None:
    """A zero among a wall clock's times would otherwise make a trace of decades."""
    first_s, last_s = min(arrival_s), max(arrival_s)
    if last_s - first_s > _LONGEST_S:
        first, last = (row_numbers[arrival_s.index(each)] for each in (first_s, last_s))
        raise ForerunError(
            f"column {column}: rows {first} and {last} are over a year apart. Check them, and the heading's unit."
        )
