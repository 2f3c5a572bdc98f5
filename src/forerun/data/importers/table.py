"""A user's own measurements: a table of questions, with cost columns."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from forerun._progress import Progress
from forerun.data.dataset import Dataset, machine_id_of
from forerun.data.ids import short_digest
from forerun.data.importers.rebuild import Line, add_rebuilt
from forerun.data.measurement import WHOLE_COSTS, Measurement, Rebuild, Status
from forerun.data.questions import Question, read_question_table
from forerun.data.tables import Row, Table
from forerun.data.units import SHARES, CostColumn, cost_columns
from forerun.devices import Device
from forerun.errors import ForerunError, one_of
from forerun.workloads.frontends import is_program
from forerun.workloads.mlir.parsing import iree_stack
from forerun.workloads.mlir.targets import named_target
from forerun.workloads.settings import IREE

# From a cell of the device column to the device, and to its stack where the row names none.
Locate = Callable[[str], tuple[Device, str]]

_FAULTS_SHOWN = 5
_NEVER_ZERO = ("_ms", "_bytes")
_LARGEST_COST = 1e18


class Measurements(NamedTuple):
    rows: dict[int, Measurement]  # by their number in the file
    devices: set[Device]
    notes: list[str]  # on how the columns were read


def read_measurements(path: str | os.PathLike[str], defaults: Mapping[str, Any], locate: Locate) -> Measurements:
    """A faulty cell refuses the whole file: a predictor fitted to the rest would hide the fault."""
    table, questions = read_question_table(path, defaults, also_read=("status", "rebuild", "method"))
    try:
        columns, notes = cost_columns(table.columns)
    except ForerunError as error:
        raise ForerunError(f"In {path}, {error}") from error
    located, rows, faults = cache(locate), {}, []
    for line, question in zip(table.rows, questions, strict=True):
        if isinstance(question, ForerunError):
            faults.append(str(question))
            continue
        try:
            rows[line.number] = _measurement(Path(path).name, table, line, question, columns, located)
        except ForerunError as error:
            faults.append(f"Row {line.number}: {error}")
    refuse_faults(path, faults)
    notes += next(question.warnings for question in questions if isinstance(question, Question))
    return Measurements({n: row for n, (row, _) in rows.items()}, {device for _, device in rows.values()}, notes)


def refuse_faults(path: str | os.PathLike[str], faults: Sequence[str]) -> None:
    """Each fault begins "Row N: ". One that many rows share is said once."""
    alike = defaultdict(list)
    for fault in faults:
        alike[fault.partition(": ")[2]].append(fault)
    shown = list(alike.values())[:_FAULTS_SHOWN]
    said = [first + f" The same goes for {len(rest):,} more of the rows." * bool(rest) for first, *rest in shown]
    if left := len(faults) - sum(map(len, shown)):
        said.append(f"{left:,} more rows have faults.")
    if said:
        raise ForerunError(f"In {path}: {' '.join(said)}")


def import_table(found: Measurements, dataset: Dataset, progress: Progress) -> tuple[int, list[str]]:
    """Store the rows with their graphs. Return how many were new, and a note on each that cannot be used."""
    for device in found.devices:
        dataset.add_device(device)
    failed: list[Measurement] = []  # not stored, so that they are tried again
    added = add_rebuilt(map(Line, found.rows.values()), dataset, progress, failed.append)
    outcomes, notes = {row.sample_id: row for row in chain(failed, dataset.stream())}, []
    for number, row in found.rows.items():
        if not (kept := outcomes[row.sample_id]).is_usable:
            why = kept.note or f"it is marked {kept.status if kept.rebuild is Rebuild.EXACT else kept.rebuild}."
            notes.append(f"Row {number} ({row.model}) is left out: {why}")
        elif row.group not in ("", kept.group):
            notes.append(f"Row {number} is stored already, in the group {kept.group}, and stays in that one.")
    return added, notes


def _measurement(
    source: str, table: Table, line: Row, question: Question, columns: Sequence[CostColumn], locate: Locate
) -> tuple[Measurement, Device]:
    status, rebuild = (_choice(line, name, kind) for name, kind in (("status", Status), ("rebuild", Rebuild)))
    costs = {each.cost: _cost(table, line, each) for each in columns if each.name in line.cells}
    if status is Status.OK and rebuild is Rebuild.EXACT and not costs:
        raise ForerunError(f"{one_of(each.name for each in columns)} is empty. Fill it in, or remove the row.")
    device, stack = locate(question.device)
    settings = question.settings
    if is_program(question.model):
        settings, stack = replace(settings, runtime=IREE, target=named_target(settings.target)), iree_stack()
    settings = settings.suited(device.kind, device.name)
    if settings.runtime in ("hls4ml", "vivado") and not settings.stack:
        raise ForerunError("the tool's version is not given. Add a stack column, with a value like vitis-2023.2.")
    if settings.runtime == "serving" and not settings.stack:
        raise ForerunError("the engine is not given. Add a stack column, with a value like vllm-0.11.")
    row = Measurement(
        source=source,
        run=short_digest(costs),  # so that new readings of an old question are added
        model=question.model,
        device=device.name,
        settings=replace(settings, stack=settings.stack or stack),
        method=str(line.cells.get("method", "not stated")),
        status=status,
        costs=costs,
        group=str(line.cells.get("group", "")),
        rebuild=rebuild,
        machine=machine_id_of(device),
    )
    if "sample_id" in line.cells:  # Forerun's own export: it stays the same row
        row = replace(row, **{name: str(line.cells.get(name, "")) for name in ("source", "run", "note")})  # type: ignore[arg-type]
    return row, device


def _choice(line: Row, column: str, kind: Any) -> Any:
    """The first choice is the default."""
    choices = {each.value: each for each in kind}
    given = str(line.cells.get(column, next(iter(choices)))).lower().replace(" ", "_")
    if given not in choices:
        raise ForerunError(f"column {column}: {given!r} is not {one_of(choices)}.")
    return choices[given]


def _cost(table: Table, line: Row, column: CostColumn) -> float:
    try:
        given = table.number(line.cells[column.name])
    except ForerunError as error:
        raise ForerunError(f"column {column.name}: {error}") from error
    value = (
        round(given * column.factor) if column.cost in WHOLE_COSTS and given < _LARGEST_COST else given * column.factor
    )
    if value < 0 or (not value and column.cost.endswith(_NEVER_ZERO)):
        raise ForerunError(f"column {column.name}: {given:g} is not positive. Correct it, or remove the row.")
    if column.cost in SHARES and value > 1:
        raise ForerunError(f"column {column.name}: {given:g} is over the whole. For percent, add (%) to the heading.")
    if value >= _LARGEST_COST:
        raise ForerunError(f"column {column.name}: {given:g} is too large. Check the heading's unit.")
    return value
