"""A graph that was captured earlier."""

from pathlib import Path

from forerun.errors import ForerunError
from forerun.workloads.circuit.choices import Choices
from forerun.workloads.circuit.summary import runtime_of
from forerun.workloads.frontends.source import Source
from forerun.workloads.graph import Graph
from forerun.workloads.settings import NAMES, Settings, Target


class SavedGraphSource(Source):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._graph = Graph.load(path)
        self.is_served = bool(self._graph.generation and self._graph.generation.stages)

    def choices(self) -> Choices:
        return Choices(runtime=runtime_of(self._graph))

    def capture(self, settings: Settings, target: Target) -> Graph:
        if (target.kind == "fpga") != bool(runtime_of(self._graph)):
            raise ForerunError(f"{self.name} was captured for another kind of device. Ask about the model itself.")
        defaults, settings = Settings(runtime=runtime_of(self._graph) or "eager"), settings.for_capture()
        own = vars(self._graph.step) | (self._graph.generation.settings if self._graph.generation else {})
        for name in NAMES:
            if getattr(settings, name) not in (getattr(defaults, name), own.get(name, ())):
                raise ForerunError(
                    f"--{name.replace('_', '-')} was fixed when {self.name} was captured. "
                    "Leave it out, or ask about the model itself."
                )
        return self._graph
