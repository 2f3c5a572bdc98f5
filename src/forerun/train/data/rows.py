"""A recipe's rows, and their graphs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

from forerun._util.progress import Progress
from forerun._util.workers import map_in_workers
from forerun.data.costs import TPOT, TTFT
from forerun.data.dataset import Dataset
from forerun.data.graph_pack import BY_HASH, packed_graph, write_pack
from forerun.data.measurement import Measurement
from forerun.devices import Device
from forerun.errors import ForerunError, join_or
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.costs import LATENCY
from forerun.models.core.feature_schema import KERNELS, feature_schema
from forerun.models.learned.families import family_named
from forerun.models.predictors.generation import DECODE_STEP, PREFILL, captured_decode, captured_prefill
from forerun.train.data.splits import kernel_bucket
from forerun.train.recipe import Recipe
from forerun.workloads.cache import load_or_capture
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.front_ends import front_end_for
from forerun.workloads.core.graph import Graph
from forerun.workloads.frontends import resolve_source

Rows = Mapping[Dataset, Sequence[Measurement]]
_Example = TypeVar("_Example")
_GRAPHS_PER_JOB = 50
_JOBS_WORTH_WORKERS = 8


@lru_cache(maxsize=2**16)
def matches(text: str, patterns: tuple[str, ...]) -> bool:
    """Return whether a text matches any of some patterns, like "real-*"."""
    return any(fnmatchcase(text, pattern) for pattern in patterns)


def load_recipe_rows(recipe: Recipe) -> Rows:
    """Return the rows that a recipe chooses and that have any of its costs, in order of sample id."""

    def teaches(row: Measurement) -> bool:
        return (
            row.is_usable
            and bool(row.features) == bool(recipe.target)
            and any(cost in recipe.costs for cost in costs_taught(row))
            # Its graph is that of the library's kernel, which runs at another speed.
            and not front_end_for(row.model).is_custom_kernel
            and matches(row.settings.runtime, recipe.runtimes or ("*",))
            and not matches(row.group, recipe.leave_out)
            and not matches(f"{row.run} under {row.settings.stack}", recipe.leave_out_runs)
        )

    def usable_rows(dataset: Dataset) -> Iterator[Measurement]:
        for row in filter(teaches, _sampled(dataset, recipe)):
            is_kernel = not row.features and front_end_for(row.group).is_kernel
            is_gpus_kernel = is_kernel and dataset.device_of(row).platform.queues_kernels
            yield replace(row, group=kernel_bucket(row.model)) if is_gpus_kernel else row

    datasets = map(Dataset.find, recipe.datasets)
    found = {dataset: sorted(usable_rows(dataset), key=lambda row: row.sample_id) for dataset in datasets}
    if LATENCY in recipe.costs and not family_named(recipe.family, bool(recipe.target)).trainer_ref:
        found = _plain_steps(found, recipe)
    if missing := [c for c in recipe.costs if not any(c in costs_taught(row) for row in each_row(found))]:
        among = " among the recipe's devices and runs" if recipe.devices or recipe.runs else ""
        raise ForerunError(
            f"No usable row of {', '.join(recipe.datasets)} has {join_or(missing)}{among}. Change the recipe."
        )
    _require_one_quantity(found)
    if recipe.split == "random":
        return {dataset: [replace(row, group=row.sample_id) for row in rows] for dataset, rows in found.items()}
    return found


def _plain_steps(rows: dict[Dataset, list[Measurement]], recipe: Recipe) -> dict[Dataset, list[Measurement]]:
    """An additive family learns one pass of kernels, and a training job's step is more than that."""
    plain = {dataset: [row for row in found if not row.settings.beyond_plain_step()] for dataset, found in rows.items()}
    if any(rows.values()) and not any(plain.values()):
        flags = next(each_row(rows)).settings.beyond_plain_step()
        raise ForerunError(
            f"The {recipe.family} family learns one pass on one GPU, and every row of {', '.join(recipe.datasets)} "
            f"is of a training job, with settings like {flags[0]}. Add a dataset of plain steps, or change the family."
        )
    return plain


def _sampled(dataset: Dataset, recipe: Recipe) -> Iterator[Measurement]:
    def is_under(pattern: str | None, run: str) -> bool:
        first = next((each for each in recipe.kernel_rows if matches(run, (each,))), None)
        return first == pattern and matches(run, recipe.runs or ("*",))

    runs = {run for table in dataset.tables(["run"]) for run in table["run"].unique().to_pylist()}
    for pattern, most in (*recipe.kernel_rows.items(), (None, None)):
        where = {"run": partial(is_under, pattern), "device": partial(matches, patterns=recipe.devices or ("*",))}
        if any(map(where["run"], runs)):
            yield from dataset.stream(most, recipe.seed, where)


def _require_one_quantity(rows: Rows) -> None:
    runtimes = {row.settings.runtime for row in each_row(rows)}
    apart = [each for each in runtimes if feature_schema(each) is not KERNELS]
    if len(runtimes) > 1 and apart:
        raise ForerunError(
            f"The rows are of the runtimes {' and '.join(sorted(runtimes))}, whose figures are different quantities. "
            f'Choose one in a recipe, like runtimes = ["{min(apart)}"].'
        )


def filter_rows(rows: Rows, keeps: Callable[[Measurement], bool]) -> Rows:
    """Return the rows that pass a test, still by dataset."""
    return {dataset: list(filter(keeps, found)) for dataset, found in rows.items()}


def each_row(rows: Rows) -> Iterator[Measurement]:
    """Iterate over the rows of all the datasets."""
    return (row for found in rows.values() for row in found)


def timed_steps(row: Measurement, captured: CapturedStep) -> list[tuple[Measurement, CapturedStep]]:
    """Return the single steps that a row times. A generation's total is no step's, so only its two phases teach."""
    if captured.graph.generation is None:
        return [(row, captured)]
    phases = ((PREFILL, captured_prefill), (DECODE_STEP, captured_decode))
    return [
        (replace(row, costs={LATENCY: row.costs[cost]}), step(captured)) for cost, step in phases if cost in row.costs
    ]


def costs_taught(row: Measurement) -> Collection[str]:
    """Return the costs that training can learn from a row. A generation's phases teach latency."""
    if row.settings.is_under_load:  # its latency is mostly other requests' steps
        return row.costs.keys() & {TTFT, TPOT}
    if row.settings.mode != "generate":
        return row.costs.keys()
    has_phases = PREFILL in row.costs or DECODE_STEP in row.costs
    return (LATENCY,) if has_phases else ()


def map_captured(
    make: Callable[[Measurement, CapturedStep], _Example], rows: Rows, progress: Progress
) -> Iterator[_Example]:
    """Yield what `make` returns for each row and its captured step.

    Graphs are too large to keep, so `make` takes what it needs of each. Workers have to be able to import it.
    """
    jobs = []
    for dataset, found in rows.items():
        by_graph = defaultdict(list)
        for row in found:
            by_graph[row.graph_hash or row.model].append(row)
        groups = list(by_graph.values())
        jobs += [(dataset.folder, groups[at : at + _GRAPHS_PER_JOB]) for at in range(0, len(groups), _GRAPHS_PER_JOB)]
    for done, batch in enumerate(map_in_workers(partial(_load, make), jobs, len(jobs) > _JOBS_WORTH_WORKERS), 1):
        progress("Reading graphs", done, len(jobs))
        yield from batch


_resolve_source = lru_cache(maxsize=1)(resolve_source)  # so that a model is built once for all of its rows


def rebuild_graph(dataset: Dataset, row: Measurement) -> Graph:
    """Return a row's stored graph, or capture it from the model's name."""
    if row.graph_hash:
        return dataset.graph(row.graph_hash)
    return packed_graph(dataset.folder, row.sample_id) or capture_by_name(dataset, row)


def pack_graphs(name_or_folder: str) -> None:
    """Capture a dataset's rows that have no graph, and keep the graphs, so that reading it needs no torch.

    The other rows' graphs are moved into one file too.
    """
    dataset = Dataset.find(name_or_folder)
    rows = [row for row in dataset.rows() if row.is_usable and not row.graph_hash and not row.features]
    write_pack(dataset.folder, {row.sample_id: capture_by_name(dataset, row) for row in rows})
    by_model = sorted((row.model, row.graph_hash) for row in dataset.rows() if row.graph_hash)  # alike ones together
    if hashes := list(dict.fromkeys(graph_hash for _, graph_hash in by_model)):
        write_pack(dataset.folder, {graph_hash: dataset.graph(graph_hash) for graph_hash in hashes}, BY_HASH)
        for graph_hash in hashes:
            dataset.graph_path(graph_hash).unlink(missing_ok=True)


def capture_by_name(dataset: Dataset, row: Measurement) -> Graph:
    """Return the graph that a row's model has today."""
    # Any other name could make training run a stranger's file.
    if not front_end_for(row.model).is_rebuilt_by_name:
        raise ForerunError(f"{dataset.folder} has no graph for {row.model}. Collect or import it again.")
    return load_or_capture(
        _resolve_source(row.model), row.settings, _dispatch_config(dataset.device_of(row), row), lambda _: None
    )


def _dispatch_config(device: Device, row: Measurement) -> DispatchConfig:
    return DispatchConfig.for_device(device.kind, device.capability, str(row.settings.stack))


def _load(
    make: Callable[[Measurement, CapturedStep], _Example], job: tuple[Path, list[list[Measurement]]]
) -> list[_Example]:
    examples = []
    dataset = Dataset(job[0])
    for rows in job[1]:
        captured_steps: dict[object, CapturedStep] = {}
        for row in rows:
            device = dataset.device_of(row)
            key = row.graph_hash or (row.settings.for_capture(), _dispatch_config(device, row))
            if key not in captured_steps:
                captured_steps[key] = CapturedStep(rebuild_graph(dataset, row), device, row.settings)
            examples.append(make(row, captured_steps[key].moved(device, row.settings)))
    return examples
