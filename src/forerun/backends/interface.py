"""What a backend provides, and the part of an answer that is the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from forerun.devices import Device
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.costs import LATENCY
from forerun.models.core.interface import Cost, Estimate, JobTiming, Predictor, Timing
from forerun.models.predictors.generation import total_flops
from forerun.models.priors.kernels.narrow_products import as_timed
from forerun.results.prediction import Prediction, Workload
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.runtimes import ENGINES, Runtime
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import Source

if TYPE_CHECKING:
    from forerun.models.predictor_set import PredictorSet


@dataclass(frozen=True, kw_only=True)
class Estimates:
    """What the predictors say of one step. Where two give the same cost, the later field's stands."""

    whole: Estimate | None = None  # where one predictor gives all of the answer, and the others are empty
    memory: Estimate = field(default_factory=Estimate)
    utilisation: Estimate = field(default_factory=Estimate)
    latency: Estimate = field(default_factory=Estimate)
    chosen: Estimate = field(default_factory=Estimate)  # the user's predictor's, if that has no latency

    @property
    def judging(self) -> Estimate:
        """The one that gives the verdict."""
        return self.whole or self.memory

    @property
    def others(self) -> tuple[Estimate, ...]:
        """All but the one that gives the verdict."""
        return self.utilisation, self.latency, self.chosen

    @property
    def costs(self) -> dict[str, Cost]:
        """Every cost that any of them gives."""
        return {name: cost for estimate in (self.judging, *self.others) for name, cost in estimate.costs.items()}

    @property
    def timing(self) -> Timing | None:
        """Where the step's time goes, or None if no latency was predicted."""
        return self.judging.timing or self.latency.timing or self.chosen.timing

    @property
    def job(self) -> JobTiming | None:
        """How a training step's time splits, or None for any other step."""
        return self.judging.job or self.latency.job


class Backend(ABC):
    """A way of running models: the settings that it takes, its stack, its predictors and its kind of answer."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def with_defaults(self, settings: Settings, device: Device) -> Settings:
        """Return the settings with those filled in that the runtime does not leave to the model."""
        return settings

    @abstractmethod
    def check(self, settings: Settings, device: Device) -> None:
        """Refuse a device that it cannot run on, or a setting that it has no use for: ignoring one is a guess."""

    @abstractmethod
    def predictor(self, predictors: "PredictorSet") -> Predictor:
        """Return the predictor that the answer is credited to."""

    @abstractmethod
    def default_stack(self, device: Device, predictors: "PredictorSet") -> str:
        """Return the stack of a question that names none."""

    def installed_stack(self) -> str | None:
        """Return the stack that this machine has of it, or None if it has none besides the machine's own."""
        return None

    def check_stack(self, stack: str, device: Device) -> None:
        """Refuse the stack of another runtime."""
        if stack.partition("-")[0] in self.runtime.tools:
            return
        could_serve = stack.startswith(ENGINES) and device.platform.has_cuda_libraries
        remedy = "Add --runtime serving, or leave" if could_serve else "Leave"
        raise ForerunError(f"The stack {stack} does not go with --runtime {self.runtime.name}. {remedy} it out.")

    def completed(self, settings: Settings, graph: Graph, device: Device) -> Settings:
        """Return the settings with those filled in that were left to the model."""
        step = graph.step
        device.require_precision(step.precision, "" if settings.precision else ", which is the model's own")
        return replace(settings, batch=step.batch, mode=step.mode, precision=step.precision)

    def on_machine(self, settings: Settings, machine: Mapping[str, Any]) -> Settings:
        """Return the settings with the stack that a machine's record gives."""
        return replace(settings, stack=self.installed_stack() or machine["stack"])

    def as_measured(self, settings: Settings, graph: Graph, device: Device) -> Settings:
        """Return the settings that a collected row records."""
        device.require_precision(graph.step.precision)
        return replace(settings, batch=graph.step.batch, precision=graph.step.precision)

    def estimate(self, captured: CapturedStep, predictors: "PredictorSet") -> Estimates:
        """Ask the predictors about a step."""
        return Estimates(whole=self.predictor(predictors).estimate(captured))

    def predict(self, source: Source, captured: CapturedStep, predictors: "PredictorSet") -> Prediction:
        """Put the predictors' estimates together as an answer."""
        estimates = self.estimate(captured, predictors)
        return Prediction(**self.answer_fields(source, captured, estimates, predictors))

    def run_assumptions(self, captured: CapturedStep) -> Iterable[str]:
        """Say how the step is taken to be run."""
        return ()

    def answer_fields(
        self, source: Source, captured: CapturedStep, estimates: Estimates, predictors: "PredictorSet"
    ) -> dict[str, Any]:
        """Return the fields of a `Prediction`, for a backend to add its own to."""
        graph, step = captured.graph, captured.graph.step
        judging, timing = estimates.judging, estimates.timing
        settings = captured.settings.to_answer()
        if source.has_own_optimizer:
            settings["optimizer"] = "own"
        assumptions = [*map(as_timed, graph.assumptions), *self.run_assumptions(captured), *judging.assumptions]
        warnings = [*judging.warnings, *graph.warnings]
        for estimate in estimates.others:
            assumptions += estimate.assumptions
            warnings += estimate.warnings
        return {
            "checkpoint_bits": step.checkpoint_bits,
            "workload": Workload(
                name=source.name,
                parameters=step.parameters,
                trainable_parameters=step.trainable_parameters,
                flops=total_flops(captured),
            ),
            "device": captured.device.name,
            "settings": settings,
            "costs": latency_first(estimates.costs),
            "throughput": _throughput(captured, estimates.costs[LATENCY]) if timing else {},
            "time_shares": timing.time_shares if timing else {},
            "layers": timing.layers if timing else (),
            "host_bound_until_batch": timing.host_bound_until_batch if timing else None,
            "fits": None if judging.verdict is None else judging.verdict != "does not fit",
            "verdict": judging.verdict,
            "memory": judging.memory,
            "assumptions": tuple(assumptions),
            "warnings": tuple(dict.fromkeys(warnings)),
            "predictor": self.predictor(predictors).card.name,
        }


def latency_first(costs: Mapping[str, Cost]) -> dict[str, Cost]:
    """Return the costs in the order in which an answer shows them."""
    return dict(sorted(costs.items(), key=lambda item: item[0] != LATENCY))


def _throughput(captured: CapturedStep, latency: Cost) -> dict[str, float]:
    step = captured.graph.step
    generation = captured.graph.generation
    passes = generation.attention_ranks if generation else captured.settings.layout.all_passes
    amounts = {"samples_per_s": step.batch, "tokens_per_s": step.tokens}
    return {name: 1e3 * passes * amount / latency.value for name, amount in amounts.items() if amount}
