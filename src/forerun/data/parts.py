"""Rows as Parquet: the schema, and one part's bytes."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from forerun.data.costs import COSTS, REAL_COSTS, WHOLE_COSTS
from forerun.data.measurement import Measurement, Rebuild, Status
from forerun.data.migration import PLACE_COLUMNS, with_fp32_as_strict
from forerun.errors import ForerunError, did_you_mean
from forerun.workloads.core.settings import Settings

FORMAT_VERSION = 3

_VERSION_KEY = b"forerun_format_version"
_TEXT = (
    "source",
    "run",
    "model",
    "group",
    "device",
    "method",
    "status",
    "graph_hash",
    "rebuild",
    "note",
    "job",
    "machine",
    "model_version",
)
_SAMPLES = ("samples_ms", "device_samples_ms")
SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("sample_id", *_TEXT, "stack", "settings", "details")),
        *((name, pa.float64()) for name in REAL_COSTS),
        *((name, pa.int64()) for name in WHOLE_COSTS),
        *((name, pa.list_(pa.float64())) for name in _SAMPLES),
    ],
    metadata={_VERSION_KEY: str(FORMAT_VERSION)},
)
_NEVER_NULL = ("sample_id", "source", "run", "model", "device", "status", "rebuild", "settings")
_WITH_FEATURES = pa.schema([*SCHEMA, ("features", pa.string()), ("targets", pa.string())], SCHEMA.metadata)


def records_to_table(records: list[dict[str, Any]]) -> Any:
    """Return an Arrow table of records, with the columns for features only if a record has some."""
    return pa.Table.from_pylist(records, _WITH_FEATURES if any(r.get("features") for r in records) else SCHEMA)


def timings_table(like: Measurement, models: Sequence[str], latencies_ms: Sequence[float]) -> Any:
    """Return an Arrow table of rows that differ only in their model and its latency, without an object for each."""
    own = {"sample_id": like.sample_ids(models), "model": models, "latency_ms": latencies_ms}
    shared = records_to_table([row_to_record(like)]).take(pa.repeat(0, len(models)))
    return pa.table([own.get(name, shared[name]) for name in SCHEMA.names], schema=SCHEMA)


def part_bytes(table: Any, zstd_level: int | None = None) -> bytes:
    """Return an Arrow table as the bytes of a Parquet file."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", compression_level=zstd_level, write_statistics=False)
    return bytes(sink.getvalue().to_pybytes())


def is_part(path: Path) -> bool:
    """Say whether Forerun wrote this file as a part, in any format."""
    try:
        return path.is_file() and _VERSION_KEY in (pq.read_schema(path).metadata or {})
    except (pa.ArrowException, OSError):
        return False


def read_part(part: Path, columns: list[str] | None = None) -> Any:
    """Read a part as an Arrow table. A column that the part lacks is left out.

    Raises FileNotFoundError if the part has just been compacted.
    """
    try:
        with pq.ParquetFile(pa.BufferReader(part.read_bytes())) as file:
            version = int((file.schema_arrow.metadata or {})[_VERSION_KEY])
            if version > FORMAT_VERSION:
                raise ForerunError(f"{part} is in a newer dataset format. Upgrade Forerun to open it.")
            table = file.read(columns, use_threads=False)
            _require_whole(table, file.schema_arrow.names)
            if version < 3 and {"settings", "details"} & set(table.column_names):
                places = file.read(PLACE_COLUMNS, use_threads=False)
                return with_fp32_as_strict(table, places, part.parent.parent)
            return table
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise ForerunError(
            f"{part} is damaged or is not Forerun's. Move it away; importing or collecting again restores its rows."
        ) from error


def _require_whole(table: Any, stored_columns: list[str]) -> None:
    """Raises ValueError unless the part has the columns of every format, and those that were read are filled."""
    if not {*_NEVER_NULL, "stack"} <= set(stored_columns):
        raise ValueError("a column is missing")
    if any(table[name].null_count for name in _NEVER_NULL if name in table.column_names):
        raise ValueError("a cell is empty")
    if "sample_id" in table.column_names:
        is_id = pc.match_substring_regex(table["sample_id"], "^[0-9a-f]{20}$")
        if not pc.all(is_id, min_count=0).as_py():
            raise ValueError("an id is malformed")


def row_to_record(row: Measurement) -> dict[str, Any]:
    """Return a row as the cells that are stored for it."""
    unknown = row.costs.keys() - set(COSTS)
    if unknown and not row.features:
        raise ForerunError(f"There is no cost {min(unknown)!r}.{did_you_mean(min(unknown), COSTS)}")
    settings = row.settings.chosen()
    costs: dict[str, Any] = dict(row.costs)
    if row.features:  # whose costs need not be whole, whatever they are called
        costs = {"targets": _packed(row.costs), "features": _packed(row.features)}
    return {
        "sample_id": row.sample_id,
        **{name: getattr(row, name) for name in (*_TEXT, *_SAMPLES)},
        "stack": settings.pop("stack", None),
        "settings": json.dumps(settings),
        "details": json.dumps(row.details),
        **costs,
    }


def _packed(record: Mapping[str, Any]) -> str:
    return json.dumps(dict(record), separators=(",", ":"), allow_nan=False)


@lru_cache(maxsize=1024)
def parse_settings(chosen: str, stack: str | None) -> Settings:
    """Return a stored row's settings, from its JSON of the chosen ones and its stack."""
    return Settings.parse(json.loads(chosen) | {"stack": stack})


def record_to_row(record: dict[str, Any]) -> Measurement:
    """Return the row that stored cells stand for."""
    given = {name: record[name] for name in _TEXT if record.get(name) is not None}
    given |= {name: tuple(record.get(name) or ()) for name in _SAMPLES}
    given |= {"status": Status(record["status"]), "rebuild": Rebuild(record["rebuild"])}
    costs = {name: record[name] for name in COSTS if record.get(name) is not None}
    if packed := record.get("features"):
        features = json.loads(packed).items()
        given["features"] = {name: tuple(value) if isinstance(value, list) else value for name, value in features}
        costs = json.loads(record["targets"])
    return Measurement(
        **given,
        settings=parse_settings(record["settings"], record["stack"]),
        costs=costs,
        details=json.loads(record.get("details") or "{}"),
    )
