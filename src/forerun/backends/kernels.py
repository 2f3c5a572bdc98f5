"""What PyTorch and the serving engines share: a step is kernels, and three predictors cost it between them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from forerun._util.text import in_binary_units
from forerun.backends import training
from forerun.backends.checks import DESIGN_SETTINGS, given_settings, refuse_on, refuse_target
from forerun.backends.interface import Backend, Estimates, latency_first
from forerun.data.costs import KV_CACHE
from forerun.devices import Device
from forerun.devices.hosts import find_host
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.feature_schema import KERNELS
from forerun.models.core.interface import Cost, Estimate, Predictor, Timing
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.generation import estimate_workload, representative_steps
from forerun.models.predictors.training.mfu_baseline import MfuPredictor
from forerun.models.predictors.training.predictor import BUBBLE
from forerun.models.priors.memory.platform import usable_bytes
from forerun.models.priors.training.streams import COMMUNICATION
from forerun.results.chart_data import ChartData
from forerun.results.generation import GenerationPrediction, list_assumptions
from forerun.results.prediction import Prediction
from forerun.results.training import TrainingPrediction
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.precision import FLOAT32_PRECISIONS, FP32
from forerun.workloads.core.settings import ADAMW_8BIT, FLASH_ATTENTION, Settings, flag_name
from forerun.workloads.frontends import Source

if TYPE_CHECKING:
    from forerun.models.predictor_set import PredictorSet

_SEVERAL_GPUS = ("tensor_parallel", "pipeline_parallel", "devices")
_ENGINE_GPUS = ("tensor_parallel", "expert_parallel", "pipeline_parallel")
_GPU_SETTINGS = (*_SEVERAL_GPUS, "devices_per_node", "network_gb_s", "offload", "clock_mhz", "weight_bits", "host_cpu")
_FIRST_WITH_FLASH_ATTENTION = (8, 0)  # a compute capability


class KernelBackend(Backend):
    """A backend that launches kernels on a GPU or a CPU."""

    launcher = "The runtime"  # what launches them, as the subject of a sentence in the answer

    def check(self, settings: Settings, device: Device) -> None:
        refuse_target(settings)
        if device.platform.is_synthesised:
            refuse_on(device, "runtime", settings.runtime)
        if device.platform.runs_on_host and settings.sharding:
            raise ForerunError(f"Sharding only applies to GPUs, and {device.name} is none. Leave out --sharding.")
        given = given_settings(settings)
        for name, value in given.items():
            if name in DESIGN_SETTINGS:
                refuse_on(device, name, value)
        for name in _GPU_SETTINGS:
            if device.platform.runs_on_host and given.get(name, 1) != 1:
                raise ForerunError(f"{flag_name(name)} only applies to GPUs, and {device.name} is none. Leave it out.")
        if settings.cudnn_benchmark and (device.platform.runs_on_host or not settings.runs_under.is_pytorch):
            raise ForerunError("--cudnn-benchmark only applies to PyTorch on a GPU. Leave it out.")
        # A training job's pipeline may span machines, and an engine's is taken to be in one.
        in_one_machine = _ENGINE_GPUS if settings.mode == "generate" else ("tensor_parallel",)
        for name in in_one_machine:
            if device.is_only_gpu and given.get(name, 1) > 1:
                raise ForerunError(f"{device.name} is the only GPU of its machine. Leave out {flag_name(name)}.")
        if device.is_only_gpu and (settings.devices_per_node or 1) > 1:
            raise ForerunError(f"{device.name} is the only GPU of its machine. Leave out --devices-per-node.")
        if device.platform.runs_on_host and settings.optimizer == ADAMW_8BIT:
            raise ForerunError(f"{ADAMW_8BIT} is modelled only on GPUs, and {device.name} is none. Choose another.")
        if settings.offload and (device.host_gib or not device.platform.has_own_memory):
            raise ForerunError(f"{device.name} shares the host's memory, so nothing is gained. Leave out --offload.")
        if settings.attention == FLASH_ATTENTION:
            _require_flash_attention(settings, device)
        if settings.mode == "train" and settings.precision == "fp8":
            device.require_precision("fp8")
        if settings.host_cpu:
            find_host(settings.host_cpu)  # refuses an unknown one before the model is captured

    def predictor(self, predictors: "PredictorSet") -> Predictor:
        return predictors.chosen

    def completed(self, settings: Settings, graph: Graph, device: Device) -> Settings:
        filled = super().completed(settings, graph, device)
        if graph.generation:
            return replace(filled, **graph.generation.settings).without_sizes_of_load()
        if settings.has_master_weights:  # the graph's own precision is that of the narrow copy
            filled = replace(filled, precision=settings.precision)
        layout = filled.layout
        if layout.devices == 1:
            return filled
        devices_per_node = 1 if device.is_only_gpu else filled.devices_per_node
        return replace(filled, devices=layout.devices, sharding=layout.sharding, devices_per_node=devices_per_node)

    def estimate(self, captured: CapturedStep, predictors: "PredictorSet") -> Estimates:
        if captured.graph.generation:
            memory = predictors.memory.estimate(captured)
            return Estimates(memory=memory, latency=estimate_workload(predictors.latency, captured))
        chosen = predictors.chosen
        timer: Predictor = predictors.training if captured.settings.mode == "train" else predictors.latency
        if isinstance(chosen, MfuPredictor):
            raise ForerunError("The mfu family is a baseline for the leaderboard. Choose another --predictor.")
        if not captured.device.has_data_sheet:  # the shipped predictors would answer for its placeholder figures
            return Estimates(whole=(timer if chosen is predictors.latency else chosen).estimate(captured))
        latency = timer.estimate(captured)
        utilisation = _while_busy(predictors.utilisation.estimate(captured), latency)
        estimates = Estimates(latency=latency, memory=predictors.memory.estimate(captured), utilisation=utilisation)
        if not isinstance(chosen, AdditivePredictor) or chosen.card.schema is not KERNELS:
            return estimates
        if chosen is predictors.latency:
            return _yielding_to(estimates.latency, estimates, captured)
        if captured.settings.beyond_plain_step():  # it learned from single passes
            return estimates
        own = chosen.estimate(captured)
        return replace(_yielding_to(own, estimates, captured), chosen=own)

    def predict(self, source: Source, captured: CapturedStep, predictors: "PredictorSet") -> Prediction:
        estimates = self.estimate(captured, predictors)
        fields = self.answer_fields(source, captured, estimates, predictors)
        if estimates.timing and captured.device.has_data_sheet:
            fields["_chart_data"] = _build_chart_data(captured, estimates.timing)
        if job := estimates.job:
            fields["costs"] |= training.job_costs(captured, fields["costs"])
            fields["assumptions"] = training.still_holding(fields["assumptions"], captured.settings)
            layout, steps = captured.settings.layout, training.job_steps(captured)
            return TrainingPrediction(**fields, layout=layout, split_ms=job.split_ms, steps=steps, _run=job.run)
        if captured.graph.generation is None:
            return Prediction(**fields)
        cache_bytes = captured.graph.generation.kv_cache_bytes
        cache = {KV_CACHE: Cost(cache_bytes, cache_bytes, cache_bytes, "analytical")}
        fields["costs"] = latency_first({**estimates.latency.costs, **cache, **estimates.memory.costs})
        return self.generation_answer(source, captured, fields)

    def generation_answer(self, source: Source, captured: CapturedStep, fields: dict[str, Any]) -> Prediction:
        """Return the answer for generating tokens."""
        return GenerationPrediction(**fields)

    def run_assumptions(self, captured: CapturedStep) -> list[str]:
        graph, device = captured.graph, captured.device
        if graph.generation:
            assumptions = list(list_assumptions(graph.generation, captured.stack))
        else:
            tuning = ", with cudnn.benchmark on" if captured.settings.cudnn_benchmark else ""
            assumptions = [
                f"{self.launcher} ({captured.stack}), warmed up{tuning}; the inputs are already on the device."
            ]
        if captured.settings.precision == FP32 and device.has_tf32:
            assumptions.append(
                "As in PyTorch, convolutions use TF32 and matrix products do not. --precision tf32 uses it in both, "
                "and fp32-strict in neither."
            )
        if captured.settings.mode == "train":
            assumptions += training.list_assumptions(captured)
        return assumptions


def _while_busy(utilisation: Estimate, latency: Estimate) -> Estimate:
    """A job's SMs are idle while it waits for a transfer or for another stage."""
    shares = latency.timing.time_shares if latency.timing else {}
    busy_share = 1 - shares.get(COMMUNICATION, 0.0) - shares.get(BUBBLE, 0.0)
    return replace(utilisation, costs={name: cost.scaled(busy_share) for name, cost in utilisation.costs.items()})


def _require_flash_attention(settings: Settings, device: Device) -> None:
    is_too_old = device.capability is not None and device.capability < _FIRST_WITH_FLASH_ATTENTION
    if is_too_old or not device.platform.has_cuda_libraries:
        raise ForerunError(f"FlashAttention 2 does not run on {device.name}. Leave out --attention.")
    if settings.precision in FLOAT32_PRECISIONS:
        raise ForerunError("FlashAttention 2 takes only 16 bits. Use --precision bf16 or amp-bf16.")


def _yielding_to(own: Estimate, estimates: Estimates, captured: CapturedStep) -> Estimates:
    """Drop what the shipped predictors say of the costs that the user's own predictor gives."""
    if "memory_bytes" in own.costs and not captured.graph.step.has_unmodelled_weights:
        estimates = replace(estimates, memory=_judge_memory(own.costs["memory_bytes"], captured.device))
    if not own.costs.keys().isdisjoint(estimates.utilisation.costs):
        estimates = replace(estimates, utilisation=replace(estimates.utilisation, assumptions=()))
    return estimates


def _judge_memory(memory: Cost, device: Device) -> Estimate:
    """The verdict has to follow the figure that is shown, not the shipped predictor's."""
    if device.memory_gib is None:
        return Estimate()
    offered_bytes = usable_bytes(device) if device.platform.has_own_memory else device.memory_gib * 2**30
    if memory.high <= offered_bytes:
        return Estimate(verdict="fits")
    needed, offered = in_binary_units(memory.high), in_binary_units(offered_bytes)
    warning = f"This needs up to {needed}, and {device.name} offers {offered}."
    return Estimate(verdict="tight" if memory.value <= offered_bytes else "does not fit", warnings=(warning,))


def _build_chart_data(captured: CapturedStep, timing: Timing) -> ChartData:
    """A generation's charts show the memory over its captured steps, and the kernels of its prefill."""
    if captured.graph.generation is None:
        return ChartData.from_step(captured, timing, captured.trace, captured.operators.phase_starts)
    phase_starts = {
        phase.replace("_", " "): start for phase, start in reversed(captured.operators.phase_starts.items())
    }
    _, prefill = representative_steps(captured)[0]
    return ChartData.from_step(prefill, timing, captured.trace, phase_starts)
