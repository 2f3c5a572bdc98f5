"""What importers share: capturing each row's graph, and checking that it is the model that was measured."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from forerun._util.progress import Progress
from forerun._util.workers import map_in_workers
from forerun.data.dataset import Dataset
from forerun.data.importers.graphs import Question, RowGraphs
from forerun.data.measurement import Measurement, Rebuild, Status
from forerun.data.migration import is_marked_strict, strict_settings
from forerun.data.tables import Row, Table
from forerun.errors import ForerunError
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import Source, front_end_for, model_version, resolve_source
from forerun.workloads.frontends.huggingface import HuggingFaceSource

_ROWS_PER_PART = 1000
_MODELS_WORTH_WORKERS = 20


class Line(NamedTuple):
    """A row that waits for its graph, with what is needed to rebuild and check its model."""

    row: Measurement
    parameters: float | None = None  # as the source counts them
    tolerance: float = 0
    config: Mapping[str, Any] | None = None  # for an `hf:` model, so that an import never needs the hub
    built_by: type[HuggingFaceSource] = HuggingFaceSource
    may_lack_graph: bool = False  # as a collected row does, if its name rebuilds the model


def unreadable(row: Measurement, line_number: int, error: Exception) -> Line:
    """Return a line whose row is set aside, with the error as its note."""
    return Line(replace(row, status=Status.FAILED, rebuild=Rebuild.UNREADABLE, note=f"line {line_number}: {error}"))


def read_lines(
    table: Table, template: Callable[[Row], Measurement], read: Callable[[Row, Measurement], Line | None]
) -> Iterator[Line]:
    """Yield a table's lines, a faulty one as an unreadable row. `read` gives None for a line that is no row."""
    for line in table.rows:
        row = template(line)
        try:
            if line.problem:
                raise ForerunError(line.problem)
            if found := read(line, row):
                yield found
        except KeyError as error:
            yield unreadable(row, line.number, ForerunError(f"it has no {error}"))
        except (ForerunError, ValueError) as error:
            yield unreadable(row, line.number, error)


def add_rebuilt(
    lines: Iterable[Line],
    dataset: Dataset,
    progress: Progress,
    take_failed: Callable[[Measurement], None] | None = None,
) -> int:
    """Store the rows that are not there yet, with their graphs. Return how many those were.

    With `take_failed`, rows whose model cannot be captured go there instead. Damaged graphs are captured again.
    """
    stored = dataset.sample_ids()
    repeats: Counter[str] = Counter()
    new = []
    known = {}
    for line in lines:
        repeats[line.row.sample_id] += 1
        repeat = repeats[line.row.sample_id]
        if repeat > 1:
            line = line._replace(row=replace(line.row, run=f"{line.row.run}#{repeat}"))
        if line.row.sample_id in stored:
            known[line.row.sample_id] = line
        else:
            new.append(line)
    _mend_graphs(known, dataset, progress, take_failed)

    tried = {line.row.sample_id for line in new if line.row.has_outcome}
    added = 0
    waiting: list[Measurement] = []
    try:
        for rows in rebuilt_rows(new, dataset, progress):
            for row in rows:
                if take_failed and has_failed(row) and row.sample_id in tried:
                    take_failed(row)
                else:
                    waiting.append(row)
            if len(waiting) >= _ROWS_PER_PART:
                added += dataset.add(waiting)
                waiting = []
    finally:
        added += dataset.add(waiting)
    return added


def rebuilt_rows(lines: Iterable[Line], dataset: Dataset, progress: Progress) -> Iterator[list[Measurement]]:
    """Yield the rows, some at a time, with their graphs stored or with the reason why they have none."""
    ready = []
    by_model = defaultdict(list)
    for line in lines:
        if line.row.features or (line.row.graph_hash and dataset.has_graph(line.row.graph_hash)):
            ready.append(line.row)
        else:
            # One name may stand for checkpoints that are quantised in different ways.
            checkpoint = line.row.model, repr((line.config or {}).get("quantization_config"))
            by_model[checkpoint].append(line._replace(row=replace(line.row, graph_hash=None)))
    yield ready
    jobs = list(by_model.values())
    is_worth_workers = len(jobs) > _MODELS_WORTH_WORKERS
    rebuilt = map_in_workers(partial(_rebuild, dataset.folder), jobs, is_worth_workers, builds_models=True)
    for done, rows in enumerate(rebuilt, 1):
        progress("Rebuilding models", done, len(jobs))
        yield rows


def has_failed(row: Measurement) -> bool:
    """Whether the row's model could not be captured."""
    return row.rebuild in (Rebuild.UNKNOWN_MODEL, Rebuild.CAPTURE_FAILED)


def row_dispatch_config(row: Measurement, dataset: Dataset, source: Source) -> DispatchConfig:
    """Return the device and software that the row's graph is captured for."""
    device = dataset.device_of(row)
    config = DispatchConfig.for_device(device.kind, device.capability, str(row.settings.stack))
    return config.for_narrow_weights(device.capability, device.peak_tflops) if source.is_quantised else config


def _mend_graphs(
    lines: Mapping[str, Line], dataset: Dataset, progress: Progress, take_failed: Callable[[Measurement], None] | None
) -> None:
    """Today's capture may differ from the lost one, so its rows are pointed to it. Their ids do not depend on that."""
    damaged = [
        record["sample_id"]
        for table in (dataset.tables(["graph_hash"]) if lines else ())
        for record in table.drop_null().to_pylist()
        if record["sample_id"] in lines and not dataset.has_graph(record["graph_hash"])
    ]
    if not damaged:
        return
    stored = dataset.rows_with(damaged)
    # A row that is set aside has its graph too.
    again = [lines[key]._replace(row=replace(row, rebuild=Rebuild.EXACT, note="")) for key, row in stored.items()]
    mended = {}
    for row in (row for rows in rebuilt_rows(again, dataset, progress) for row in rows):
        old = stored[row.sample_id]
        if has_failed(row):
            if take_failed:
                take_failed(replace(row, note=f"its graph is damaged, and cannot be captured again. {row.note}"))
        elif row.graph_hash != old.graph_hash:
            mended[row.sample_id] = replace(old, graph_hash=row.graph_hash) if row.is_usable else row
    dataset.replace(mended)


def _rebuild(folder: Path, lines: list[Line]) -> list[Measurement]:
    """Capture every configuration of one model, which is built only once."""
    model = lines[0].row.model
    described = next((line for line in lines if line.config), lines[0])  # an unreadable line has no config
    config = described.config
    dataset = Dataset(folder)
    is_set_aside = all(line.row.rebuild is not Rebuild.EXACT for line in lines)
    if is_set_aside and front_end_for(model).library != "timm":  # timm's rows still get their family and graph
        return [line.row for line in lines]
    try:
        source = described.built_by(model, dict(config)) if config else resolve_source(model)
        source.require_known()
        version = model_version(source)
    except ForerunError as error:
        note = str(error)
        return [replace(r, rebuild=Rebuild.UNKNOWN_MODEL, note=note) if r.has_outcome else r for r, *_ in lines]
    try:
        family = source.family()
    except ForerunError:  # its capture will say why
        family = model

    questions = [
        (row.settings.for_capture(), row_dispatch_config(row, dataset, source)) if row.has_outcome else None
        for row, *_ in lines
    ]
    graphs = RowGraphs(source, filter(None, questions))

    @cache
    def captured(
        settings: Settings, dispatch_config: DispatchConfig, is_strict: bool
    ) -> tuple[str, int] | ForerunError:
        try:
            if is_strict:
                settings = strict_settings(settings, lambda asked: graphs.graph(asked, dispatch_config))
            graph = graphs.graph(settings, dispatch_config)
        except ForerunError as error:
            return error
        return dataset.add_graph(graph), graph.step.parameters

    def rebuilt(line: Line, question: Question | None) -> Measurement:
        row = replace(line.row, group=line.row.group or family)
        if question is None:
            return row
        is_strict = is_marked_strict(row)  # which its name and settings alone would not rebuild
        if line.may_lack_graph and not source.needs_stored_graph and not is_strict:
            return row
        if row.model_version not in ("", version):
            return replace(
                row, rebuild=Rebuild.CAPTURE_FAILED, note="the model's files have changed since it was measured."
            )
        result = captured(*question, is_strict)
        if isinstance(result, ForerunError):
            return replace(row, rebuild=Rebuild.CAPTURE_FAILED, note=str(result))
        graph_hash, parameters = result
        row = replace(row, graph_hash=graph_hash)
        if line.parameters is None or abs(parameters - line.parameters) <= line.tolerance:
            return row
        note = f"{line.parameters / 1e6:.2f} M parameters when measured, {parameters / 1e6:.2f} M now"
        return replace(row, rebuild=Rebuild.MODEL_CHANGED, note=note)

    return list(map(rebuilt, lines, questions))
