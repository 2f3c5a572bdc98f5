"""A graph that was captured earlier."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.workloads.captured_model import CapturedModel
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.graph import MAX_OPS, Graph
from forerun.workloads.core.precision import FLOAT32_PRECISIONS, FP32, FP32_STRICT
from forerun.workloads.core.runtimes import EAGER
from forerun.workloads.core.settings import ADAMW_8BIT, NAMES, Settings, flag_name
from forerun.workloads.fpga.choices import Choices
from forerun.workloads.fpga.summary import design_runtime
from forerun.workloads.frontends.source import Source, user_path
from forerun.workloads.frontends.versions import file_digest
from forerun.workloads.mlir.dispatches import TEXT
from forerun.workloads.quantisation.support import Support
from forerun.workloads.resizing.sizes import SizeNotHeldError, Sizes

_AGAIN = "Capture it again with this --device and --stack."


def with_origin(graph: Graph, settings: Settings, dispatch_config: DispatchConfig, is_quantised: bool) -> Graph:
    """Note in a graph which question it answers, so that it can be saved apart from its model."""
    if settings.precision == "fp8" and graph.step.precision != "fp8":  # it only described the checkpoint
        settings = replace(settings, precision=None)
    origin: dict[str, Any] = {"settings": settings.for_capture().chosen(), "target": dispatch_config.to_dict()}
    if is_quantised:
        origin["is_quantised"] = True
    return replace(graph, origin=origin)


class SavedGraphSource(Source):
    """A graph in a file. It answers the question that it was captured for, at the sizes for which it holds."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        stored = Graph.load(path)
        self._graph = graph = stored.relabelled(other_sizes=None) if stored.other_sizes else stored
        if graph.ops and graph.ops[0].kind == TEXT:
            raise ForerunError(f"{path} is the graph of an MLIR program. Ask about the program itself.")
        self.is_served = bool(graph.generation and graph.generation.stages)
        with self._as_damage(ForerunError):
            self._settings = Settings.parse(graph.origin["settings"]) if graph.origin else None
            self._dispatch_config = DispatchConfig(**graph.origin["target"]) if graph.origin else None
            Support(DispatchConfig()).meets(graph.conditions)  # which raises if any is malformed
            self.model = CapturedModel.from_whole_record(stored.other_sizes) if stored.other_sizes else None
        if self._settings and self._settings.precision == FP32 and graph.step.precision == FP32_STRICT:
            self._settings = replace(self._settings, precision=FP32_STRICT)  # as the graph itself was migrated
        self.is_quantised = bool(graph.origin and graph.origin.get("is_quantised"))

    @contextmanager
    def _as_damage(self, *others: type[Exception]) -> Iterator[None]:
        faults: tuple[type[Exception], ...] = (
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            ArithmeticError,
            *others,
        )
        try:
            yield
        except faults as error:
            raise ForerunError(f"{self.name} is damaged or is not a graph. Capture the model again.") from error

    @property
    def _resizable(self) -> tuple[str, ...]:
        """The settings that a question may change."""
        if not self.model:
            return ()
        return Sizes._fields if self.model.rules.has_free_seq else ("batch",)

    def longest_seq(self) -> int | None:
        return self.model.rules.positions if self.model and self.model.rules.has_free_seq else super().longest_seq()

    def definition(self) -> Any:
        return file_digest(Path(self.name))

    def choices(self) -> Choices:
        return Choices(runtime=design_runtime(self._graph))

    def with_model_defaults(self, settings: Settings) -> Settings:
        settings = super().with_model_defaults(settings)
        self._require_own(settings)
        if not self._settings:
            return settings
        fixed = {name: getattr(self._settings, name) for name in self._settings.chosen()}
        for name in self._resizable:
            fixed[name] = getattr(settings, name) or fixed.get(name)
        if self._only_switches_tf32(settings) or (settings.precision and settings.has_master_weights):
            fixed.pop("precision", None)
        if settings.optimizer == ADAMW_8BIT:  # which is worked out from the fused one
            fixed.pop("optimizer", None)
        settings = replace(settings, **fixed)
        if settings.mode == "train":  # the question and the graph may each be valid only alone
            settings.check_training()
        return settings

    def _only_switches_tf32(self, settings: Settings) -> bool:
        """The float32 precisions run the same operators, so one graph answers for all three."""
        return settings.precision in FLOAT32_PRECISIONS and self._graph.step.precision in FLOAT32_PRECISIONS

    def capture(self, settings: Settings, dispatch_config: DispatchConfig) -> Graph:
        graph = self._graph
        own = self._dispatch_config
        is_design = bool(design_runtime(graph))
        if dispatch_config.is_synthesised != is_design or (own and own.kind != dispatch_config.kind):
            raise ForerunError(f"{self.name} was captured for another kind of device. {_AGAIN}")
        if not Support(dispatch_config).meets(graph.conditions):
            raise ForerunError(
                f"{self.name} was captured for a device or a stack that runs the model in other types. {_AGAIN}"
            )
        graph = self._at_size(settings)
        if self._only_switches_tf32(settings):
            graph = replace(graph, step=replace(graph.step, precision=str(settings.precision)))
        kinds = {op.kind for op in graph.ops}
        foreign = [] if self.is_served else sorted(kind for kind in kinds if _is_foreign(kind, dispatch_config))
        gains_fusion = own and settings.attention == "sdpa" and _gains_fusion(kinds, own, dispatch_config)
        if gains_fusion or (own and _loses_fusion(foreign)):
            raise ForerunError(f"{self.name} was captured for other attention kernels than would run here. {_AGAIN}")
        if own and settings.attention == "sdpa" and _may_gain_grouped_fusion(kinds, own, dispatch_config):
            warning = f"If its attention has grouped queries, this stack fuses it and needs far less memory. {_AGAIN}"
            graph = replace(graph, warnings=(*graph.warnings, warning))
        if not foreign:
            return graph
        warning = f"The graph was captured for another device or stack: this one would not run {foreign[0]}. {_AGAIN}"
        return replace(graph, step=replace(graph.step, is_guessed=True), warnings=(*graph.warnings, warning))

    def _at_size(self, settings: Settings) -> Graph:
        if not (self.model and self._settings):
            return self._graph
        with self._as_damage():
            rules = self.model.rules
            asked, own = (
                replace(each, batch=each.batch or self._graph.step.batch) for each in (settings, self._settings)
            )
            if rules.sizes(asked) == rules.sizes(own):
                return self._graph
            if graph := self.model.derive(asked):
                graph.require_well_formed()
                if len(graph.ops) > MAX_OPS.get():
                    raise ValueError("too many operators")
                return graph
        sizes = rules.sizes(asked)._asdict()
        flags = " ".join(f"{flag_name(name)} {size}" for name, size in sizes.items() if size and isinstance(size, int))
        raise SizeNotHeldError(
            f"{self.name} holds no graph for {flags}, since the model may run other operators there. "
            "Capture it at that size, or ask about the model itself."
        )

    def _require_own(self, settings: Settings) -> None:
        """A dataset's graph has no origin, so of most settings it cannot tell whether the default is its own."""
        graph = self._graph
        stated = settings.stated
        asked = settings.for_capture()
        if settings.precision == graph.step.precision:  # autocast's graph also answers for master weights
            asked = replace(asked, precision=settings.precision)
        defaults = Settings(runtime=design_runtime(graph) or EAGER.name)
        own: dict[str, Any] = {name: getattr(self._settings, name) for name in NAMES if self._settings}
        own |= vars(graph.step) | (graph.generation.settings if graph.generation else {})
        if self._only_switches_tf32(settings):
            own["precision"] = settings.precision
        for name in (name for name in NAMES if name not in self._resizable):
            value = getattr(asked, name)
            is_default = value in (getattr(defaults, name), getattr(Settings(), name))
            is_open = is_default and not (name in stated and name in own)
            if not is_open and value != own.get(name, ()):
                was = f", as {own[name]}" if isinstance(own.get(name), str | int) and own[name] is not False else ""
                raise ForerunError(
                    f"{flag_name(name)} was fixed when {self.name} was captured{was}. "
                    "Leave it out, or ask about the model itself."
                )


def _is_foreign(kind: str, dispatch_config: DispatchConfig) -> bool:
    """Whether PyTorch cannot choose this kernel with that device and stack."""
    if fused := re.match(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?", kind):
        return ("cpu" if fused[2] else fused[1]) not in dispatch_config.attention_kernels
    if "cudnn" in kind:
        return not dispatch_config.has_cudnn
    return kind == "_safe_softmax" and not dispatch_config.fallback_in_fp32


def _loses_fusion(foreign: list[str]) -> bool:
    """Unfused attention can take many times the memory. cuDNN's kernel only stands in for another fused one."""
    return any("attention" in kind and "cudnn" not in kind for kind in foreign)


def _gains_fusion(kinds: set[str], own: DispatchConfig, dispatch_config: DispatchConfig) -> bool:
    has_more = set(dispatch_config.attention_kernels) - {"cudnn", *own.attention_kernels}
    return bool(has_more and kinds & {"_softmax", "_safe_softmax"})


def _may_gain_grouped_fusion(kinds: set[str], own: DispatchConfig, dispatch_config: DispatchConfig) -> bool:
    is_unfused = "bmm" in kinds and not kinds.isdisjoint({"_softmax", "_safe_softmax"})
    return is_unfused and dispatch_config.efficient_takes_groups and not own.efficient_takes_groups


def load_source(spec: str, examples: Any) -> SavedGraphSource:
    """Load a saved graph. Its inputs were fixed at capture, so example inputs are not used."""
    return SavedGraphSource(user_path(spec))
