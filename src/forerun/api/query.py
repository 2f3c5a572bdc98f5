"""From a model, a device and settings to one answer."""

import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from forerun.api.pricing import checked_price, with_price
from forerun.backends.interface import Backend
from forerun.backends.resolving import Resolved, check_settings, find_backend, resolve
from forerun.data.traces import with_trace_read
from forerun.devices import Device, UnknownDeviceError, find_device, find_fpga
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.feature_schema import KERNELS, feature_schema
from forerun.models.predictor_set import PredictorSet
from forerun.results.prediction import Prediction
from forerun.workloads.cache import load_or_capture
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import Source, resolve_source

if TYPE_CHECKING:
    from forerun.collectors.machine import Machine

_Path = str | os.PathLike[str]


def predict(
    model: Any,
    inputs: Any = None,
    *,
    device: _Path | None = None,
    predictor: _Path | None = None,
    price_per_hour: float | None = None,
    **settings: Any,
) -> Prediction:
    """Predict what one step of `model` costs on `device`, with no need for the device or the weights.

    Args:
        model: A MODEL string such as "timm:resnet50", or an `nn.Module`, which is left untouched.
        inputs: A tensor, tuple or dict with the batch dimension. Meta tensors will do.
        device: A catalogue name, a TOML file, or "cpu" or "cuda" for this machine's. Only an hls4ml configuration
            that names its part needs none.
        predictor: A shipped predictor's name, or a folder.
        price_per_hour: Of one device, in any currency. The answer's `price` is that of a million samples or tokens.
        **settings: The command line's flags with `_` for `-`, such as `batch=64, precision="amp-fp16"`.
            `optimizer` may also be a `torch.optim` optimiser of the module, a list of them, or a class or function
            that makes one from the parameters. It is left untouched too.

    Raises:
        ForerunError: For bad input, naming the cause and the remedy.
    """
    price = checked_price(price_per_hour)
    query, parsed = build_query(model, inputs, device, predictor, settings)
    return with_price(query.prediction(query.capture(parsed, foresees=True)), price)


def build_query(
    model: Any, inputs: Any, device: _Path | None, predictor: _Path | None, settings: dict[str, Any]
) -> tuple["Query", Settings]:
    """Find the predictors, the device and the model's source, and read the settings."""
    predictors = PredictorSet.load(predictor)
    known = list(predictors.chosen.card.devices.values())
    # A device with no data sheet is the predictor's own, so if that is all it knows there is no other to mean.
    usual = known[0] if len(known) == 1 and not known[0].has_data_sheet else None
    device_or_machine = usual if device is None else resolve_device(device, predictors)
    source, parsed = parse_question(model, inputs, settings)
    return Query(source, device_or_machine or resolve_device(own_part(source)), predictors), parsed


def resolve_device(device: Any, predictors: PredictorSet | None = None) -> "Device | Machine":
    """Find a described device, this machine's own, or one that the chosen predictor knows."""
    if isinstance(device, Device):
        return device
    is_torch_device = type(device).__module__ == "torch"
    if is_torch_device or (isinstance(device, str) and re.fullmatch(r"cpu|cuda(:\d+)?", device.strip().lower())):
        from forerun.collectors.machine import Machine

        return Machine.named(str(device))
    try:
        return find_device(device)
    except UnknownDeviceError as error:
        own = predictors.own_device(error.name) if predictors else None
        if own is None:
            raise
        return own


def device_and_stack(device: "Device | Machine", predictors: PredictorSet) -> tuple[Device, str]:
    """Return the device, and its stack where a question names none."""
    if not isinstance(device, Device):
        return device.device, device.stack
    usual = check_settings(Settings(), device, predictors.fpga_runtime)
    return device, find_backend(usual.runtime).default_stack(device, predictors)


def fitted_predictors(predictors: PredictorSet, device: "Device | Machine", settings: Settings) -> PredictorSet:
    """Return the predictors that answer. On this machine's CPU, the first question fits them to it."""
    if isinstance(device, Device) or feature_schema(settings.runtime) is not KERNELS:
        return predictors
    from forerun.api import own_cpu

    def capture(model: str, probed: Settings) -> CapturedStep:
        return Query(resolve_source(model), device, predictors).capture(probed)

    return own_cpu.fitted(predictors, device, settings, capture)


def check_kind(kind: str | None) -> None:
    """Check `--kind`, which says what a device with no data sheet is."""
    if kind not in (None, "cpu", "gpu"):
        raise ForerunError(f"--kind {kind} is not supported. Choose cpu or gpu.")


def own_part(source: Source) -> str:
    """Return the FPGA that an hls4ml configuration names, for a question that names no device."""
    is_configuration = source.name.lower().endswith((".yml", ".yaml"))
    part = source.choices().part if is_configuration else None
    if not part:
        raise ForerunError("No device was given. Add --device, like --device rtx4090; `forerun devices` lists them.")
    if not (device := find_fpga(part)):
        raise ForerunError(f"The part {part!r:.60} is not in the catalogue. Add --device, with a name or a TOML file.")
    return device.name


def parse_question(model: Any, inputs: Any, settings: dict[str, Any]) -> tuple[Source, Settings]:
    """Read a model and its settings. An optimiser that is no name is the user's own, and goes with the model."""
    settings = with_trace_read(settings)
    optimizer = settings.get("optimizer")
    is_own = not (optimizer is None or isinstance(optimizer, str))
    parsed = Settings.parse(settings | {"optimizer": None} if is_own else settings)
    if is_own and parsed.mode != "train":
        raise ForerunError('An optimiser only applies to a training step. Add mode="train".')
    source = resolve_source(model, inputs)
    if is_own:
        source.use_optimizer(optimizer)
    return source, parsed


class Query:
    """Asks about one model on one device."""

    def __init__(self, source: Source, device: "Device | Machine", predictors: PredictorSet) -> None:
        self.source = source
        self.predictors = predictors
        self._machine: Machine | None = None
        self._warnings: list[str] = []
        if isinstance(device, Device):
            self.device = device
        elif source.runtime and device.is_cpu:
            # Probing a CPU takes longer than compiling a program for it, so a known one's figures stand in.
            known = find_backend(source.runtime).predictor(predictors).card.devices
            self.device = device.unprobed(known.values())
        else:
            self.device, self._machine = device.device, device

    def on(self, device: Device) -> "Query":
        """Return the same query on another device."""
        return Query(self.source, device, self.predictors)

    def resolve(self, settings: Settings) -> Resolved:
        """Find the backend of these settings, and have it check them."""
        return resolve(self.source, self.device, settings, self.predictors.fpga_runtime)

    def capture(self, settings: Settings, is_strict: bool = False, foresees: bool = False) -> CapturedStep:
        """Capture the step, and fill in the settings that were left to the model.

        `is_strict` is for a row that was stored when "fp32" meant no TF32. With `foresees`, a model that has to be
        captured is at once prepared for other sizes.
        """
        if is_strict and self.device.has_tf32:
            from forerun.data.migration import strict_settings

            settings = strict_settings(settings, lambda asked: self.capture(asked).graph)
        resolved = self.resolve(settings)
        settings = resolved.settings
        stack = settings.stack or self._default_stack(resolved.backend)
        may_describe_checkpoint = settings.precision == "fp8" and self.source.is_quantised
        if settings.captured_precision and not may_describe_checkpoint:
            self.device.require_precision(settings.captured_precision)
        dispatch_config = resolved.dispatch_config(stack)
        graph = load_or_capture(self.source, settings, dispatch_config, self._warnings.append, foresees)
        settings = resolved.backend.completed(replace(settings, stack=stack), graph, self.device)
        return CapturedStep(graph, self.device, settings)

    def prediction(self, captured: CapturedStep) -> Prediction:
        """Have the step's backend answer for it."""
        predictors = fitted_predictors(self.predictors, self._machine or self.device, captured.settings)
        answer = find_backend(captured.settings.runtime).predict(self.source, captured, predictors)
        warnings = [*answer.warnings, *self._warnings, *(self._machine.warnings if self._machine else ())]
        return replace(answer, warnings=tuple(dict.fromkeys(warnings)))

    def _default_stack(self, backend: Backend) -> str:
        if self._machine and backend.runtime.is_pytorch:
            return self._machine.stack
        installed = backend.installed_stack() if self._machine else None
        return installed or backend.default_stack(self.device, self.predictors)
