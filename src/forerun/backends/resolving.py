"""From a model, a device and settings to the backend that runs them. Predicting and collecting both start here."""

from dataclasses import dataclass, replace
from functools import cache
from pkgutil import resolve_name

from forerun.backends.interface import Backend
from forerun.devices import Device
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.runtimes import EAGER, RUNTIMES, SERVING, YOSYS
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import Source

_backend_class = cache(resolve_name)


@dataclass(frozen=True)
class Resolved:
    """A model and a device, with settings that their backend accepts."""

    source: Source
    device: Device
    settings: Settings
    backend: Backend

    def dispatch_config(self, stack: str) -> DispatchConfig:
        """Return what capture has to know of the device and the stack."""
        device = self.device
        has_cuda_libraries = device.platform.has_cuda_libraries
        config = DispatchConfig.for_device(device.kind, device.capability, stack, has_cuda_libraries)
        if self.source.is_quantised:
            return config.for_narrow_weights(device.capability, device.peak_tflops)
        return config


def find_backend(runtime: str) -> Backend:
    """Return the backend of a runtime, by its name."""
    declared = RUNTIMES[runtime]
    backend: Backend = _backend_class(declared.backend)(declared)
    return backend


def resolve(source: Source, device: Device, settings: Settings, fpga_flow: str | None = None) -> Resolved:
    """Fill in what the model and the device imply, and check the settings.

    On an FPGA, a question that names no runtime gets `fpga_flow`, or else the flow that the model's file is for.
    """
    settings = source.with_model_defaults(settings)
    if device.platform.is_synthesised:
        fpga_flow = fpga_flow or source.choices().runtime
    elif source.is_served and settings.runs_under is EAGER:
        settings = replace(settings, runtime=SERVING.name)
    settings = check_settings(settings, device, fpga_flow)
    return Resolved(source, device, settings, find_backend(settings.runtime))


def check_settings(settings: Settings, device: Device, fpga_flow: str | None = None) -> Settings:
    """Return the settings with an FPGA's flow and the runtime's defaults filled in, if their backend accepts them."""
    if device.platform.is_synthesised and settings.runs_under is EAGER:
        settings = replace(settings, runtime=fpga_flow or YOSYS.name)
    backend = find_backend(settings.runtime)
    settings = backend.with_defaults(settings, device)
    backend.check(settings, device)
    if settings.stack:
        backend.check_stack(settings.stack, device)
    return settings
