"""Open a table file and hand it to the reader for its format."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from forerun._util.decoding import decode_bytes
from forerun.data.tables.columns import column_name
from forerun.data.tables.delimited import read_delimited
from forerun.data.tables.jsonl import read_json
from forerun.data.tables.limits import MAX_FILE_BYTES, MAX_LINES, MAX_ROWS, MIB, TooLargeError
from forerun.data.tables.parquet import read_parquet
from forerun.data.tables.table import Table
from forerun.data.tables.workbook import read_workbook
from forerun.errors import ForerunError

_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, xz, zstd
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_SAVE_AS = "Save the table as UTF-8 CSV, TSV, xlsx, JSON Lines or Parquet."


def read_table(
    path: str | os.PathLike[str], *, required: Sequence[str], max_rows: int = MAX_ROWS, if_too_large: str = ""
) -> Table:
    """Read the table whose header has the `required` columns.

    A fault in one row is reported in its `problem`. A fault in the whole file raises ForerunError.
    `if_too_large` replaces the advice to split the file.
    """
    file = Path(path)
    try:
        return table_in(file_bytes(file), file.suffix, required=required, max_rows=max_rows)
    except ForerunError as error:
        said = f"{error.cause} {if_too_large}" if if_too_large and isinstance(error, TooLargeError) else error
        raise ForerunError(f"Cannot read {file}: {said}") from error.__cause__


def file_bytes(file: Path) -> bytes:
    """Return the bytes of a table's file. An error leaves naming the file to the caller."""
    try:
        if file.is_dir():
            raise ForerunError("it is a folder. Name the table file inside it.")
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise ForerunError("there is no such file. Check the path.") from None
    except OSError as error:
        raise ForerunError(f"{error.strerror}. Check the path and the file's permissions.") from None
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"the file is over {MAX_FILE_BYTES // MIB} MiB.")
    return data


def table_in(data: bytes, suffix: str, *, required: Sequence[str], max_rows: int = MAX_ROWS) -> Table:
    """Do as `read_table` does, for the bytes of a file with this suffix."""
    suffix, required = suffix.lower(), [column_name(name) for name in required]
    # The content decides before the name does, since files get renamed.
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, required, max_rows)
    if data.startswith(b"PAR1"):
        return read_parquet(data, required, max_rows)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ForerunError(
            "it is an old .xls workbook, or one with a password. Save it as xlsx or CSV, with no password."
        )
    if data.startswith(_COMPRESSED):
        raise ForerunError("the file is compressed. Unpack it first.")
    text = _to_text(data)
    if not text.strip(" \t\n,;"):
        raise ForerunError("the file is empty. Add column names and at least one row.")
    if text.count("\n") > MAX_LINES:
        raise TooLargeError(f"the file has more than {MAX_LINES:,} lines.")
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return read_json(text, required, max_rows)
    return read_delimited(text, required, max_rows, tabs_first=suffix in (".tsv", ".tab"))


def _to_text(data: bytes) -> str:
    """Return the text, with every line end as a line feed."""
    text = decode_bytes(data)
    if text is None:
        raise ForerunError(f"the file is binary, damaged or in an unknown encoding. {_SAVE_AS}")
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")  # DOS's end mark
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ForerunError(f"the file is binary or damaged (control character on line {line}). {_SAVE_AS}")
    return text
