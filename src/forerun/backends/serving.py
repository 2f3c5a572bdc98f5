"""A serving engine, such as vLLM."""

from typing import TYPE_CHECKING, Any

from forerun.backends import load
from forerun.backends.interface import Estimates
from forerun.backends.kernels import KernelBackend
from forerun.devices import Device
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.priors.engines import Checkpoint
from forerun.results.generation import GenerationPrediction, list_layout_assumptions, span_of
from forerun.results.load import LoadPrediction
from forerun.results.prediction import Prediction
from forerun.workloads.core.runtimes import ENGINES
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.stacks import NEWEST_STACKS, stack_version
from forerun.workloads.frontends import Source

if TYPE_CHECKING:
    from forerun.models.predictor_set import PredictorSet


class ServingBackend(KernelBackend):
    """Runs a language model, or one of its kernels, as an engine does."""

    launcher = "A CUDA graph"

    def check(self, settings: Settings, device: Device) -> None:
        super().check(settings, device)
        if device.platform.runs_on_host:
            raise ForerunError(f"--runtime serving only applies to GPUs, and {device.name} is none. Leave it out.")
        if not device.platform.has_cuda_libraries:
            raise ForerunError(f"No serving engine is modelled on {device.platform.name}. Use --runtime eager.")

    def default_stack(self, device: Device, predictors: "PredictorSet") -> str:
        """Return the newest vLLM, unless the user brings a predictor of their own servers, which run another."""
        calibration, card = predictors.latency.device_calibration(device), predictors.latency.card
        calibrated = [regime.stack for regime in calibration.regimes] if calibration else []
        trained = [] if card.has_other_hosts else card.stacks_measured_on(device)
        for stacks in (calibrated, trained):
            for engine in ENGINES:
                if releases := [stack for stack in stacks if stack.startswith(engine)]:
                    return max(releases, key=stack_version)
        return NEWEST_STACKS[ENGINES[0]]

    def estimate(self, captured: CapturedStep, predictors: "PredictorSet") -> Estimates:
        if not captured.settings.is_under_load:
            return super().estimate(captured, predictors)
        latency = predictors.serving.estimate(captured)
        assert latency.load is not None
        memory = load.at_fullest(predictors.memory.estimate(latency.load.alone), latency.load)
        return Estimates(memory=memory, latency=latency)

    def predict(self, source: Source, captured: CapturedStep, predictors: "PredictorSet") -> Prediction:
        if not captured.settings.is_under_load:
            return super().predict(source, captured, predictors)
        estimates = self.estimate(captured, predictors)
        served = estimates.latency.load
        assert served is not None
        fields = self.answer_fields(source, served.alone, estimates, predictors)
        fields["assumptions"] = (*load.list_assumptions(captured, served), *fields["assumptions"])
        fields["throughput"] = {name: rate.value for name, rate in served.rates.items()}
        fields["time_shares"] = served.time_shares
        prompts, new_tokens = zip(*served.lengths, strict=True)
        return LoadPrediction(
            **_with_engine(source, served.alone, fields),
            spans=(span_of(prompts), span_of(new_tokens)),
            load=served.point.load,
            throughput_costs=served.rates,
            split=served.split,
            preemptions_per_request=served.preemptions_per_request,
            most_in_flight=served.most_in_flight,
            _curve=served.curve,
        )

    def run_assumptions(self, captured: CapturedStep) -> list[str]:
        if captured.settings.is_under_load and captured.graph.generation:
            return list(list_layout_assumptions(captured.graph.generation))
        return super().run_assumptions(captured)

    def generation_answer(self, source: Source, captured: CapturedStep, fields: dict[str, Any]) -> Prediction:
        return GenerationPrediction(**_with_engine(source, captured, fields))


def _with_engine(source: Source, captured: CapturedStep, fields: dict[str, Any]) -> dict[str, Any]:
    """Add the engine's memory budget and its command line, where the weights' size is known."""
    if captured.engine is None or captured.graph.step.has_unmodelled_weights:
        return fields | {"engine": None}
    checkpoint = Checkpoint.named(source.name, source.is_quantised)
    assumptions = (*fields["assumptions"], *captured.engine.command_notes(checkpoint))
    return fields | {"engine": captured.engine.budget(checkpoint), "assumptions": assumptions}
