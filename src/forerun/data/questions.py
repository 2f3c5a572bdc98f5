"""A user's table as questions: a model, a device and settings on each row."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.data import vllm_results
from forerun.data.measurement import LEADING_COLUMNS
from forerun.data.own_rows import OWN_COLUMNS, has_features, ran_without_tf32, read_rows, recorded_devices
from forerun.data.part_paths import lone_part_notes
from forerun.data.tables import Row, Table, read_table
from forerun.data.traces import with_trace_read
from forerun.data.units import names_a_cost
from forerun.devices import Device
from forerun.errors import ForerunError, did_you_mean, join_or
from forerun.workloads.core.settings import JOB_SETTINGS, LOADS, NAMES, SETTING_SPECS, Settings, flag_name
from forerun.workloads.core.value_types import refuse_thousands

if TYPE_CHECKING:
    from forerun.data.dataset import Dataset

# Columns like host, host_id and cpu describe a user's machines, and are no misspellings.
_NEVER_GUESSED = ("host_cpu", "tokens", "samples", "loss")
# What serving benchmarks call them. These count only in a table that has a load.
_LOAD_SYNONYMS = {"request_rate": "rate", "qps": "rate", "max_concurrency": "concurrency"}
_SERVING_SYNONYMS = {
    **dict.fromkeys(("input_len", "input_tokens", "prompt_tokens", "isl"), "seq"),
    **dict.fromkeys(("output_len", "output_tokens", "osl"), "new_tokens"),
    **dict.fromkeys(("mean_e2el_ms", "e2el_ms", "mean_latency_ms"), "latency_ms"),
    "mean_ttft_ms": "ttft_ms",
    "mean_tpot_ms": "tpot_ms",
}


@dataclass(frozen=True)
class Question:
    """What one row of a table asks."""

    row: int
    model: str
    device: str | Device  # as the record of its machine has it, for a stored row
    settings: Settings
    warnings: tuple[str, ...]
    is_strict: bool = False  # its settings are to be read with `strict_settings`


class HasFeaturesError(ForerunError):
    """The table is of stored rows with features, which are no questions about models."""

    def __init__(self, path: str | os.PathLike[str], table: Table) -> None:
        super().__init__(
            f"The rows of {path} have features in place of models. Name what to learn with --target, or ask a "
            "--predictor that learned from them."
        )
        self.table = table


def read_question_table(
    path: str | os.PathLike[str],
    defaults: Mapping[str, Any],
    also_read: Sequence[str] = (),
    dataset: "Dataset | None" = None,
) -> tuple[Table, list[Question | ForerunError]]:
    """Read a table, and return it beside its questions. A stored row's machine may be recorded in `dataset`."""
    defaults = with_trace_read({name: value for name, value in defaults.items() if value is not None})
    needs_device = "device" not in defaults
    synonyms = {"batch_size": "batch"}
    if needs_device:  # with --device, a gpu column may well be a count or an index
        synonyms["gpu"] = "device"
    table, notes = _read(path, [name for name in ("model", "device") if name not in defaults]), list[str]()
    if set(vllm_results.KEYS) <= set(table.columns):
        table, notes = vllm_results.as_measurements(table, defaults)
    if any(name in table.columns for name in (*LOADS, *_LOAD_SYNONYMS)) and _has_lengths(table):
        synonyms |= _LOAD_SYNONYMS | _SERVING_SYNONYMS
    table = _renamed(table, synonyms)
    if has_features(table):
        raise HasFeaturesError(path, table)
    exported = OWN_COLUMNS if "sample_id" in table.columns else ()
    known = (*NAMES, *LEADING_COLUMNS, *exported, *also_read)
    ignored = [column for column in table.columns if column not in known and not names_a_cost(column)]
    for column in ignored:
        # Ignoring a misspelt setting would answer another question than the one that was asked.
        lacking = [name for name in NAMES if name not in (*table.columns, *_NEVER_GUESSED)]
        for_any_step = [name for name in lacking if _is_for_any_step(name)]
        # A job's and a generation's settings need a closer match, since "weights" and "network" are no misspellings.
        hint = did_you_mean(column, for_any_step, cutoff=0.66) or did_you_mean(column, lacking, cutoff=0.8)
        if hint:
            raise ForerunError(f"{path} has the column {column!r}, which is not a setting.{hint} Rename it.")
    warnings: tuple[str, ...] = (f"These columns were ignored: {', '.join(ignored)}.",) if ignored else ()
    warnings += (*notes, *lone_part_notes(path))
    questions: list[Question | ForerunError] = []
    devices = recorded_devices(path, table, dataset)
    for row in table.rows:
        try:
            question = _question(table, row, defaults, warnings)
            questions.append(replace(question, device=devices.get(row.number, question.device)))
        except ForerunError as error:
            questions.append(ForerunError(f"Row {row.number}: {error}"))
    return table, questions


def _read(path: str | os.PathLike[str], required: list[str]) -> Table:
    if files := vllm_results.result_files(path):
        return vllm_results.read_results(files)
    try:
        return read_rows(path, required=required)
    except ForerunError as error:
        if "there is no 'device' column" in str(error) and "'gpu'" in str(error):
            return read_rows(path, required=[*required[:-1], "gpu"])
        if re.search("there is no '(model|device)' column", str(error)) and Path(path).is_file():
            with suppress(ForerunError):
                return read_table(path, required=vllm_results.KEYS)
        raise


def _has_lengths(table: Table) -> bool:
    """Without them, a column like `qps` is more likely a throughput that was measured."""
    return any(_SERVING_SYNONYMS.get(name, name) in ("new_tokens", "trace") for name in table.columns)


def _renamed(table: Table, synonyms: Mapping[str, str]) -> Table:
    names: dict[str, str] = {}
    for other, name in synonyms.items():
        if other in table.columns and name not in (*table.columns, *names.values()):
            names[other] = name
    if not names:
        return table
    rows = (replace(row, cells={names.get(key, key): cell for key, cell in row.cells.items()}) for row in table.rows)
    return replace(table, columns=tuple(names.get(key, key) for key in table.columns), rows=tuple(rows))


def _question(table: Table, row: Row, defaults: Mapping[str, Any], warnings: tuple[str, ...]) -> Question:
    if row.problem:
        raise ForerunError(row.problem)
    cells = {**defaults, **row.cells}
    for column in ("model", "device"):
        if column not in cells:
            raise ForerunError(f"The {column} cell is empty. Fill it in, or remove the row.")
    settings = {name: cells[name] for name in NAMES if name in cells}
    if loads := [name for name in LOADS if name in table.columns and "sample_id" not in table.columns]:
        settings = _as_load(settings, loads)
    generates = str(settings.get("mode")).strip().lower() == "generate"
    readers: dict[type, Callable[[object], Any]] = {int: table.whole_number, float: table.number, bool: table.flag}
    for name, spec in SETTING_SPECS.items():
        read = readers.get(spec.type.cell_type)
        if read is None or name not in row.cells or name not in settings:
            continue
        if generates and spec.type.takes_list and _is_list(cells[name]):
            continue
        try:
            settings[name] = read(cells[name])
        except ForerunError as error:
            raise ForerunError(f"column {name}: {error}") from error
    is_by_flag = "precision" in defaults and "precision" not in row.cells
    is_strict = ran_without_tf32(table, row) and not is_by_flag
    return Question(
        row.number, str(cells["model"]), str(cells["device"]), Settings.parse(settings), warnings, is_strict
    )


def _as_load(settings: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    """Return a row's settings, in a table that has `columns` for a load. Such a row needs no mode."""
    if str(settings.get("rate")).lower() == "inf":  # as benchmarks write the rate of clients that never pause
        settings = {name: cell for name, cell in settings.items() if name != "rate"}
        if "concurrency" not in settings:
            raise ForerunError("column rate: inf is no rate. Give the concurrency, or a trace.")
    if not any(name in settings for name in LOADS):
        if "mode" not in settings and "new_tokens" in settings:
            raise ForerunError(f"{join_or(columns)} is empty. Fill it in, or remove the row.")
        return settings
    for name in ("seq", "new_tokens"):  # 1 500 would pass for a mix of two lengths
        refuse_thousands(flag_name(name), str(settings.get(name)).replace(" ", ","))
    return {"mode": "generate", **settings}


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or bool(re.search(r"[,;\[\s]", str(cell).strip()))


def _is_for_any_step(name: str) -> bool:
    return "generate" not in SETTING_SPECS[name].modes and name not in JOB_SETTINGS
