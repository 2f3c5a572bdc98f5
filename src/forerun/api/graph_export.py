"""Saves a model's graph, so that it can be asked about where the model cannot go."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from forerun._util.outputs import OutputKind, require_free
from forerun._util.text import in_binary_units, printable
from forerun.api.query import Query
from forerun.errors import ForerunError
from forerun.workloads.cache import Lookup
from forerun.workloads.captured_model import CapturedModel
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.graph import SUFFIX, Graph
from forerun.workloads.core.settings import LOADS, Settings, flag_name
from forerun.workloads.frontends import Source
from forerun.workloads.frontends.saved import SavedGraphSource, with_origin

USUAL_DEVICE = "a100-sxm-80gb"
_APPLIED_LATER = ("clock_mhz", "cudnn_benchmark", "host_cpu", *LOADS)


@dataclass(frozen=True, repr=False)
class SavedGraph(os.PathLike[str]):
    """A path, with a summary."""

    file: str
    operators: int
    parameters: int
    size_bytes: int
    warnings: tuple[str, ...]

    def __fspath__(self) -> str:
        return self.file

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        summary = f"Saved {self.file}: {self.operators:,} operators in {in_binary_units(self.size_bytes)}."
        holds = "It holds the layers' names and shapes, and no weights or code."
        return "\n".join(map(printable, (summary, holds, *(f"Warning: {each}" for each in self.warnings))))


def save_graph(query: Query, settings: Settings, out: str | os.PathLike[str]) -> SavedGraph:
    """Capture one step, and write its graph with the question that it answers."""
    if query.source.runtime:
        raise ForerunError("An MLIR program is a graph already. Ask about the file itself.")
    later = settings.applied_after_capture()
    later += [flag_name(name) for name in _APPLIED_LATER if getattr(settings, name)]
    if settings.runs_under.captured_as:
        later.append(f"--runtime {settings.runtime}")
    if later:
        raise ForerunError(f"A graph does not record {later[0]}. Leave it out here, and give it with the question.")
    name = os.path.expanduser(out)  # noqa: PTH111 (Path raises on an unknown user)
    if not name or name.endswith(("/", os.sep)) or Path(name).is_dir():
        raise ForerunError(f"--out {name!r} names no file. Give one, like model{SUFFIX}.")
    path = Path(name.removesuffix(".gz").removesuffix(".json").removesuffix(".graph") + SUFFIX)
    require_free(path, replaces=OutputKind("a graph from `forerun capture`", _is_captured))
    if os.path.realpath(query.source.name) == os.path.realpath(path):
        raise ForerunError(f"{path} is the model that is being captured. Choose another --out.")
    captured = query.capture(settings)
    resolved = query.resolve(settings)
    dispatch_config = resolved.dispatch_config(captured.stack)
    graph = with_origin(captured.graph, resolved.settings, dispatch_config, query.source.is_quantised)
    if not graph.generation:
        captured.require_kernels()
    if model := _at_other_sizes(query.source, resolved.settings, dispatch_config):
        graph = replace(graph, other_sizes=model.to_whole_record())
    try:
        graph.save(path)
    except OSError as error:
        raise ForerunError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    return SavedGraph(str(path), len(graph.ops), graph.step.parameters, path.stat().st_size, graph.warnings)


def _at_other_sizes(source: Source, settings: Settings, dispatch_config: DispatchConfig) -> CapturedModel | None:
    """The model cannot be captured again where the file goes, so look into the sizes that people ask about now."""
    if isinstance(source, SavedGraphSource):
        return source.model
    model = Lookup(source, settings, dispatch_config, warn=lambda _: None).model(is_thorough=True)
    return model if model and model.graphs else None


def _is_captured(path: Path) -> bool:
    """A dataset's graphs have no origin."""
    try:
        return bool(Graph.load(path).origin)
    except ForerunError:
        return False
