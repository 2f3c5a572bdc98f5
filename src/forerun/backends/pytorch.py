"""PyTorch: eager, compiled, or under a Megatron-style trainer."""

from dataclasses import replace
from typing import TYPE_CHECKING

from forerun.backends.kernels import KernelBackend
from forerun.devices import Device
from forerun.errors import ForerunError
from forerun.workloads.core.precision import FLOAT32_PRECISIONS
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.stacks import CURRENT_TORCH

if TYPE_CHECKING:
    from forerun.models.predictor_set import PredictorSet


class PyTorchBackend(KernelBackend):
    """Runs a model as it is written, one operator at a time."""

    launcher = "Eager PyTorch"

    def default_stack(self, device: Device, predictors: "PredictorSet") -> str:
        return CURRENT_TORCH


class CompiledBackend(PyTorchBackend):
    """Runs it through `torch.compile`, which fuses kernels."""

    launcher = "torch.compile in its default mode"


class MegatronBackend(PyTorchBackend):
    """Trains it as Megatron-LM, NeMo and nanotron do, with fused kernels that were written by hand."""

    launcher = "A Megatron-style trainer with fused kernels"

    def with_defaults(self, settings: Settings, device: Device) -> Settings:
        usual = "bf16" if "bf16" in device.peak_tflops else "fp16"
        return replace(settings, precision=settings.precision or usual)

    def check(self, settings: Settings, device: Device) -> None:
        super().check(settings, device)
        if settings.mode != "train":
            raise ForerunError("--runtime megatron is a trainer. Add --mode train, or choose another runtime.")
        if device.platform.runs_on_host:
            raise ForerunError(f"--runtime megatron needs a GPU, and {device.name} is none. Choose one.")
        if settings.precision in FLOAT32_PRECISIONS:
            raise ForerunError("--runtime megatron runs the model in 16 bits. Use --precision bf16, fp16 or fp8.")
