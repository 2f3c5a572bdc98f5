"""Stores a user's table in a dataset, with the graphs and machines of its rows."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from forerun._util.progress import Progress
from forerun.data.dataset import Dataset
from forerun.data.importers.corrections import Differing, changes_from
from forerun.data.importers.entries import Measurements
from forerun.data.importers.rebuild import Line, add_rebuilt, has_failed, rebuilt_rows, row_dispatch_config
from forerun.data.measurement import Measurement, Rebuild
from forerun.data.own_rows import datasets_behind
from forerun.errors import ForerunError
from forerun.workloads.frontends import is_public, model_version, resolve_source


class Imported(NamedTuple):
    """How many rows were added and corrected, and notes for the user."""

    added: int
    corrected: int
    notes: list[str]


def import_table(
    found: Measurements, dataset: Dataset, progress: Progress, differing: Differing = Differing.UNSAID
) -> Imported:
    """Add a table's new rows, apply its corrections, and mend the graphs of those that are there already."""
    changes = changes_from(found, dataset, differing, _Versions(dataset).lookup)
    for device in found.devices:
        dataset.add_device(device)
    corrections = changes.corrected.values()
    _copy_records([*found.rows.values(), *changes.kept.values()], datasets_behind(found.path), dataset)

    own_ids = {entry.own.sample_id for entry in found.entries.values() if entry.own}
    outcomes = {row.sample_id: row for row in changes.kept.values()}
    lines = [Line(each.new, may_lack_graph=each.new.sample_id in own_ids) for each in corrections]
    outcomes |= {row.sample_id: row for rows in rebuilt_rows(lines, dataset, progress) for row in rows}
    applied = {old.sample_id: outcomes[new.sample_id] for old, new in corrections}
    applied = {sample_id: row for sample_id, row in applied.items() if not has_failed(row)}
    dataset.replace(applied)

    failed: list[Measurement] = []  # not stored, so that they are tried again
    rows = (*changes.new.values(), *changes.kept.values())
    lines = [Line(row, may_lack_graph=row.sample_id in own_ids) for row in rows]
    added = add_rebuilt(lines, dataset, progress, failed.append)
    outcomes |= {row.sample_id: row for row in failed}

    notes = found.notes + changes.notes
    by_number = changes.new | changes.kept | {number: each.new for number, each in changes.corrected.items()}
    for number, asked in sorted(by_number.items()):
        if not (row := outcomes.get(asked.sample_id, asked)).is_usable:
            why = row.note or f"it is marked {row.status if row.rebuild is Rebuild.EXACT else row.rebuild}."
            notes.append(f"Row {number} ({row.model}) is left out: {why}")
    return Imported(added, len(applied), notes)


def _copy_records(rows: Iterable[Measurement], origins: list[Dataset], dataset: Dataset) -> None:
    """Copy the machines and graphs that rows name from the first dataset that has them. Other graphs are captured."""
    rows = list(rows)
    for machine_id in {row.machine for row in rows} - {""}:
        if origin := next((each for each in origins if each.has_machine(machine_id)), None):
            dataset.add_machine(origin.machine(machine_id))
    for graph_hash in filter(None, {row.graph_hash for row in rows}):
        if origin := next((each for each in (dataset, *origins) if each.has_graph(graph_hash)), None):
            dataset.copy_graph(graph_hash, origin)


class _Versions:
    """Rows from before models had versions are of today's version, unless the count of parameters has changed."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._resolve_source = cache(resolve_source)
        self._by_graph: dict[tuple[str, str | None], str] = {}

    def lookup(self, row: Measurement) -> str:
        if row.model_version or row.features or is_public(row.model):
            return row.model_version
        key = row.model, row.graph_hash
        if key not in self._by_graph:
            self._by_graph[key] = ""
            with suppress(ForerunError):
                self._by_graph[key] = self._judged(row)
        return self._by_graph[key]

    def _judged(self, row: Measurement) -> str:
        source = self._resolve_source(row.model)
        if row.graph_hash and self._dataset.has_graph(row.graph_hash):
            today = source.capture(row.settings.for_capture(), row_dispatch_config(row, self._dataset, source))
            if today.step.parameters != self._dataset.graph(row.graph_hash).step.parameters:
                return ""
        return model_version(source)
