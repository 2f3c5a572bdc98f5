"""Reads the file that `--trace` names. Only what a user runs on their own machine may call this."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from forerun.data import vllm_results
from forerun.data.tables import Table
from forerun.data.tables.limits import TooLargeError
from forerun.data.tables.reader import file_bytes, table_in
from forerun.errors import ForerunError
from forerun.workloads.core.request_trace import MAX_REQUESTS, RequestTrace
from forerun.workloads.core.settings import SETTING_SPECS
from forerun.workloads.core.trace_rows import (
    LENGTH_COLUMNS,
    TOO_MANY,
    NumberedRow,
    is_inline,
    trace_from_rows,
    trace_from_value,
)

_LINE_WITH_NUMBERS = re.compile(rb"[0-9][^0-9\n]+[0-9]+[^0-9\n]+[0-9].*")


def with_trace_read(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a user's settings with their trace read, once for all the questions that share it."""
    given = settings.get("trace")
    if given is None:
        return dict(settings)
    is_path = isinstance(given, os.PathLike) or (isinstance(given, str) and not is_inline(given))
    return {**settings, "trace": read_trace(given) if is_path else SETTING_SPECS["trace"].type.parse("--trace", given)}


def read_trace(path: str | os.PathLike[str]) -> RequestTrace:
    """Read a table of requests, or the detailed result of `vllm bench serve`."""
    file = Path(path).expanduser()
    try:
        return _trace_in(file_bytes(file), file.suffix)
    except ForerunError as error:
        said = f"{error.cause} Keep a part of it." if isinstance(error, TooLargeError) else error
        raise ForerunError(f"Cannot read {file}: {said}") from error


def _trace_in(data: bytes, suffix: str) -> RequestTrace:
    if b'"input_lens"' in data or b'"num_prompts"' in data:
        table = table_in(data, suffix, required=())
        results = [cells for _, cells in _whole_rows(table)]
        if len(results) > 1:
            raise ForerunError(f"it holds {len(results):,} runs of vllm bench serve. Keep the line of one.")
        return vllm_results.replayed_trace(table, results[0])
    if _has_too_many_lines(data):
        raise ForerunError(TOO_MANY)
    table = table_in(data, suffix, required=LENGTH_COLUMNS, max_rows=MAX_REQUESTS)
    if len(table.rows) == 1 and isinstance(table.rows[0].cells.get("seq"), list):  # a list for each column
        return trace_from_value(table.rows[0].cells)

    def length(cell: Any) -> int:
        is_digits = isinstance(cell, str) and len(cell) < 10 and cell.isascii() and cell.isdigit()
        return int(cell) if is_digits else table.whole_number(cell)  # the first is many times as quick

    return trace_from_rows(table.columns, _whole_rows(table), table.number, length)


def _has_too_many_lines(data: bytes) -> bool:
    """Counting takes a moment, where reading up to the limit takes many seconds."""
    return data.count(b"\n") >= MAX_REQUESTS and _LINE_WITH_NUMBERS.subn(b"", data)[1] > MAX_REQUESTS


def _whole_rows(table: Table) -> Iterator[NumberedRow]:
    for row in table.rows:
        if row.problem:
            raise ForerunError(f"row {row.number}: {row.problem}")
        yield row.number, row.cells
