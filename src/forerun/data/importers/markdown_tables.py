"""The tables in a README, which is where some sources publish their measurements."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from forerun._util.decoding import decode_bytes
from forerun.data.tables import Row, Table
from forerun.data.tables.columns import column_name
from forerun.data.tables.table import make_row
from forerun.errors import ForerunError


def read_markdown_tables(file: Path, columns: Mapping[str, str]) -> Table:
    """Return, as one, every table that has these headings. `columns` gives each heading its column's name."""
    text = decode_bytes(file.read_bytes()) or ""
    names = {column_name(heading): name for heading, name in columns.items()}
    rows = tuple(_rows(text, names))
    if not rows:
        raise ForerunError(f"{file} has no table with the headings {', '.join(columns)}. Give an unchanged copy.")
    return Table(tuple(columns.values()), rows)


def _rows(text: str, names: Mapping[str, str]) -> Iterator[Row]:
    headings: list[str] = []
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip() for cell in line.strip().removeprefix("|").removesuffix("|").split("|")]
        is_rule = not line.strip(" |:-")
        if len(cells) == 1:
            headings = []
        elif names.keys() <= set(map(column_name, cells)):
            headings = list(map(column_name, cells))
        elif headings and not is_rule:
            problem = None if len(cells) == len(headings) else f"it has {len(cells)} cells, not {len(headings)}"
            pairs = zip(headings, cells, strict=False)
            yield make_row(number, ((names[key], cell or None) for key, cell in pairs if key in names), problem)
