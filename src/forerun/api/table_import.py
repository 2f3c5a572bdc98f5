"""A user's table of measurements, as a dataset or as a recipe."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun._util.progress import Progress, silent
from forerun.api.query import check_kind, device_and_stack, resolve_device
from forerun.backends.resolving import check_settings
from forerun.data.dataset import Dataset
from forerun.data.importers.corrections import Differing
from forerun.data.importers.entries import Measurements
from forerun.data.importers.feature_table import read_feature_table, stored_feature_rows
from forerun.data.importers.storing import Imported, import_table
from forerun.data.importers.table import read_measurements
from forerun.data.measurement import Measurement
from forerun.data.part_paths import dataset_folder, table_name
from forerun.data.questions import HasFeaturesError
from forerun.data.tables import Table
from forerun.data.tables.columns import column_name
from forerun.devices import Device, UnknownDeviceError
from forerun.errors import ForerunError, did_you_mean, join_or
from forerun.models.learned.families import family_named
from forerun.models.predictor_set import PredictorSet
from forerun.train.data.rows import costs_taught
from forerun.train.recipe import Recipe, usual_family
from forerun.workloads.core.settings import NAMES, SETTING_SPECS

_LEAST_ROWS, _LEAST_GROUPS = 20, 3
_STEPS_PER_ROW, _LEAST_STEPS = 2, 300


def _read(
    path: str | os.PathLike[str],
    device: str | None,
    kind: str | None,
    dataset: Dataset | None = None,
    assignments: Sequence[str] = (),
) -> Measurements:
    """Without `kind`, a name that the catalogue lacks is more likely a slip than a device with no data sheet."""
    check_kind(kind)
    predictors, unlisted = PredictorSet.load(), dict[str, Device]()

    def locate(name: str | Device) -> tuple[Device, str]:
        try:
            return device_and_stack(resolve_device(name, predictors), predictors)
        except UnknownDeviceError as error:
            if kind is None:
                raise ForerunError(f"{error} For a device with no data sheet, add --kind cpu or --kind gpu.") from error
            return device_and_stack(
                unlisted.setdefault(error.name.casefold(), Device.stand_in(error.name, kind)), predictors
            )

    if device is not None:
        locate(device)  # a fault of the flag, not of each row
    try:
        found = read_measurements(path, _assigned(assignments) | {"device": device}, locate, check_settings, dataset)
    except ForerunError as error:
        if not re.search("there is no '(model|device)' column", str(error)):
            raise
        raise ForerunError(f"{error} To learn one column from the others, add --target COLUMN instead.") from error
    found.notes.extend(
        f"{each.name} is taken as a {each.kind.upper()} with no data sheet." for each in unlisted.values()
    )
    return found


def _assigned(assignments: Sequence[str]) -> dict[str, Any]:
    """Return the values of `--set`, each of which is like "tensor_parallel=2"."""
    cells = Table((), ())
    readers: dict[type, Callable[[object], Any]] = {int: cells.whole_number, float: cells.number, bool: cells.flag}
    values: dict[str, Any] = {}
    for text in assignments:
        label, _, value = text.partition("=")
        name = column_name(label)
        if not value.strip() or name not in ("model", *NAMES):
            hint = did_you_mean(name, NAMES) if value.strip() else ""
            raise ForerunError(f"Cannot read --set {text}.{hint} Give the model or a setting, like stack=vllm-0.11.")
        read = readers.get(SETTING_SPECS[name].type.cell_type, str) if name in NAMES else str
        try:
            values[name] = read(value.strip())
        except ForerunError as error:
            raise ForerunError(f"Cannot read --set {text}: {error}") from error
    return values


def import_file(
    path: str,
    device: str | None,
    kind: str | None,
    dataset: Dataset,
    progress: Progress,
    differing: Differing,
    assignments: Sequence[str] = (),
) -> Imported:
    """Import a table of measurements of models, or any of Forerun's own parts. `assignments` fill its empty cells."""
    try:
        found = _read(path, device, kind, dataset, assignments)
    except HasFeaturesError as error:
        found = stored_feature_rows(path, error.table)
    return import_table(found, dataset, progress, differing)


def import_features(
    path: str,
    target: str,
    group_by: str | None,
    ignore: Sequence[str],
    dataset: Dataset,
    differing: Differing = Differing.UNSAID,
) -> Imported:
    """Import a table whose `target` column is to be learned from the others."""
    return import_table(_read_features(path, target, group_by, ignore), dataset, silent, differing)


def _read_features(path: str, target: str, group_by: str | None, ignore: Sequence[str]) -> Measurements:
    if not (name := column_name(target)):
        raise ForerunError("--target is empty. Name the column to learn.")
    return read_feature_table(path, name, group_by and column_name(group_by), list(map(column_name, ignore)))


def feature_recipe(family: str | None, target: str, groups: Sequence[str]) -> Recipe:
    """Build the recipe that learns a target from features. Each of `groups` is like "cpu=cores,l?_mib"."""
    patterns: dict[str, list[str]] = {}
    for name, _, listed in (text.partition("=") for text in groups):
        if not name.strip() or not listed.strip():
            raise ForerunError(f"Cannot read --feature-group {name}. Write it like cpu=cores,clock*")
        patterns.setdefault(name.strip(), []).extend(map(column_name, listed.split(",")))
    return Recipe(family=family or usual_family(target), target=column_name(target) or target, feature_groups=patterns)


@contextmanager
def features_recipe(
    path: str, recipe: Recipe, group_by: str | None, ignore: Sequence[str]
) -> Iterator[tuple[Recipe, list[str]]]:
    """Yield a recipe that has a target, with the table as its dataset, and notes on the rows."""
    found = _read_features(path, recipe.target, group_by, ignore)
    rows = list(found.rows.values())
    if len(rows) < _LEAST_ROWS:
        raise ForerunError(
            f"{path} has {len(rows)} rows with {recipe.target}, and training needs {_LEAST_ROWS}. Add rows."
        )
    if recipe.split == "grouped" and (count := len({row.group for row in rows})) < _LEAST_GROUPS:
        groups = "1 group" if count == 1 else f"{count} groups"
        raise ForerunError(
            f"The rows of {path} fall into {groups}, and errors are judged on groups left out, "
            f"which takes {_LEAST_GROUPS}. Add rows, or choose another --group-by."
        )
    with tempfile.TemporaryDirectory() as folder:
        dataset = Dataset(Path(folder) / (dataset_folder(path) or Path(path)).name)
        notes = import_table(found, dataset, silent).notes
        yield _fitted_to(recipe, path, dataset, len(rows)), notes


def _fitted_to(recipe: Recipe, path: str, dataset: Dataset, rows: int) -> Recipe:
    options = recipe.options
    if hasattr(options, "steps"):
        options = replace(options, steps=min(options.steps, max(_LEAST_STEPS, _STEPS_PER_ROW * rows)))
    return replace(recipe, name=table_name(path), datasets=(str(dataset.folder),), options=options)


@contextmanager
def table_recipe(
    path: str, recipe: Recipe, costs_are_chosen: bool, device: str | None, kind: str | None, progress: Progress
) -> Iterator[tuple[Recipe, list[str]]]:
    """`recipe` with the table as its dataset, and notes. Unless they are chosen, its costs are all of the table's."""
    fixed_costs = family_named(recipe.family, bool(recipe.target)).fixed_costs
    found, is_fixed = _read(path, device, kind), costs_are_chosen or bool(fixed_costs)
    present = {cost for row in found.rows.values() for cost in costs_taught(row)}
    if is_fixed and (missing := [cost for cost in recipe.costs if cost not in present]):
        raise ForerunError(
            f"The {recipe.family} family learns {join_or(missing)}, and {path} has none. "
            f"Add it, or choose another {'--cost' if costs_are_chosen else '--family'}."
        )
    with tempfile.TemporaryDirectory() as folder:
        dataset = Dataset(Path(folder) / (dataset_folder(path) or Path(path)).name)
        notes = import_table(found, dataset, progress).notes
        usable = [row for row in dataset.stream() if row.is_usable]
        costs = recipe.costs if is_fixed or not present else tuple(sorted(present))
        faults = {cost: _too_little(path, cost, usable, recipe.split) for cost in costs}
        if all(faults.values()) or (is_fixed and any(faults.values())):
            raise ForerunError(" ".join([next(filter(None, faults.values())), *notes[-3:]]))
        notes += [f"{cost} is not learned: {fault}" for cost, fault in faults.items() if fault]
        costs, needs = tuple(cost for cost in costs if not faults[cost]), all if fixed_costs else any
        notes += [
            f"Row {number} ({row.model}) is left out: it has no {join_or(costs)}."
            for number, row in found.rows.items()
            if row.is_usable and not needs(cost in costs_taught(row) for cost in costs)
        ]
        yield _fitted_to(replace(recipe, costs=costs), path, dataset, len(usable)), notes


def _too_little(path: str, cost: str, usable: list[Measurement], split: str) -> str:
    """Why the cost cannot be learned; empty if it can."""
    if len(rows := [row for row in usable if cost in costs_taught(row)]) < _LEAST_ROWS:
        return (
            f"{path} has {len(rows)} usable rows with {cost}, and training needs {_LEAST_ROWS}. Add rows; for latency, "
            "`forerun calibrate` needs only ten."
        )
    if split == "grouped" and len(groups := {row.group for row in rows}) < _LEAST_GROUPS:
        return (
            f"All rows of {path} with {cost} are in the model family {join_or(sorted(groups))}, and errors are judged "
            f"on families left out. Add other models, or a group column with at least {_LEAST_GROUPS} values."
        )
    return ""
