"""A graph that was captured earlier."""

import re
from dataclasses import replace
from pathlib import Path

from forerun.errors import ForerunError
from forerun.workloads.circuit.choices import Choices
from forerun.workloads.circuit.summary import runtime_of
from forerun.workloads.frontends.source import Source
from forerun.workloads.graph import Graph
from forerun.workloads.mlir.dispatches import TEXT
from forerun.workloads.settings import NAMES, Settings, Target


class SavedGraphSource(Source):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._graph = Graph.load(path)
        if self._graph.ops and self._graph.ops[0].kind == TEXT:
            raise ForerunError(f"{path} is the graph of an MLIR program. Ask about the program itself.")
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
        graph, foreign = self._graph, _foreign_kernels(self._graph, target)
        if not foreign or self.is_served:
            return graph
        warning = (
            f"The graph was captured for another device or stack: this one would not run {foreign[0]}. "
            "Capture it again with this --device."
        )
        return replace(graph, step=replace(graph.step, is_guessed=True), warnings=(*graph.warnings, warning))


def _foreign_kernels(graph: Graph, target: Target) -> list[str]:
    """Those that PyTorch chose for the graph's own target, and cannot choose for this one."""

    def is_foreign(kind: str) -> bool:
        if fused := re.match(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?", kind):
            return ("cpu" if fused[2] else fused[1]) not in target.attention_kernels
        return "cudnn" in kind and target.kind == "cpu"

    return sorted(filter(is_foreign, {op.kind for op in graph.ops}))
