"""This machine's `cpu` or `cuda` as a device. It is probed once, and the result is kept under FORERUN_HOME."""

import json
import math
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from forerun._util.paths import home, write_atomically
from forerun._version import __version__
from forerun.collectors import host, onnx_runtime
from forerun.collectors.timing import BUSY_CORES, Method, Reading, noise
from forerun.data.ids import short_digest
from forerun.devices import Device, find_device
from forerun.errors import ForerunError
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.software import library_versions
from forerun.workloads.frontends.mlir import MlirSource

if TYPE_CHECKING:
    from forerun.collectors.cuda import Cuda
    from forerun.collectors.probes import Meter
    from forerun.workloads.frontends import Source

# Stand-ins where the system does not say. They shape the prior a little; the probed rates carry the answer.
_USUAL_CLOCK_MHZ, _USUAL_L2_MIB = 3000, 1
_GPU_FILES = ("nvidia*", "nvhost*", "kfd", "dxg")
_USUAL_HOST_GIB = 2.0  # of a memory that the GPU shares, as on the catalogue's Jetsons
_PROBED = "probed on this machine"


class _Probing(NamedTuple):
    """The figures that the probes found."""

    figures: dict[str, Any]
    busy_cores: float = 0.0  # of other processes, if they were enough to matter


@dataclass(frozen=True)
class Machine:
    """The runner that times steps on this machine's CPU or on one of its GPUs."""

    kind: str  # "cpu" or "cuda"
    threads: int  # on a CPU
    index: int = 0  # of a GPU

    @classmethod
    def named(cls, name: str, threads: int | None = None) -> "Machine":
        """Return the machine that a --device names. `auto` is the GPU if there is one, and otherwise the CPU."""
        if not (match := re.fullmatch(r"(cpu|auto)|(cuda)(?::(\d{1,3}))?", str(name).strip().lower())):
            raise ForerunError(
                f"Cannot run on {name!r}: only on this machine's cpu or cuda, or by synthesis for an FPGA. "
                "For others, use `forerun predict`."
            )
        kind = match[1] or match[2]
        index = int(match[3] or 0)
        cores = host.usable_cores()
        if kind == "auto":
            kind = "cuda" if _gpu_count() else "cpu"
        if kind == "cuda":
            _require_gpu(name, index)
        if threads is not None and (type(threads) is not int or not 1 <= threads <= (psutil.cpu_count() or cores)):
            raise ForerunError(f"threads is {threads!r}. Give a whole number from 1 to {psutil.cpu_count() or cores}.")
        return cls(kind, threads or cores, index)

    @property
    def is_cpu(self) -> bool:
        """Whether it is this machine's processor, and not one of its GPUs."""
        return self.kind == "cpu"

    @property
    def stack(self) -> str:
        version = re.match(r"\d+\.\d+(\.\d+)?", library_versions()["torch"])
        return str(Settings.parse({"stack": version and version[0]}).stack)

    @cached_property
    def meter(self) -> "Meter":
        from forerun.collectors.cpu import CpuMeter
        from forerun.collectors.gpu import GpuMeter

        return GpuMeter(self._cuda) if self.kind == "cuda" else CpuMeter(self.threads)

    def prepared(self) -> AbstractContextManager[Any]:
        return self.meter.prepared()

    def require_runtime(self, settings: Settings) -> None:
        """Refuse a runtime for exported graphs that Forerun cannot run here."""
        if not settings.runs_under.runs_exported_graph:
            return
        if not (self.is_cpu and settings.runs_under.library):
            raise ForerunError(
                f"--runtime {settings.runtime} can be predicted, and not run, on {self.kind}. "
                "Measure with --runtime eager, or with --runtime onnxruntime and --device cpu."
            )
        onnx_runtime.require_installed()

    def read(self, source: "Source", settings: Settings, method: Method) -> Reading:
        if isinstance(source, MlirSource):
            from forerun.collectors.mlir import running

            return running.read(source, settings, method)
        self.require_runtime(settings)
        if settings.runs_under.runs_exported_graph:
            reading = onnx_runtime.read(source, settings, method, self.meter, self.threads)
        else:
            reading = self.meter.read(source.running(settings, self.meter.torch_device), method)
        reading.details |= {"cache": method.cache, "noise": round(noise(reading.samples_ms), 4)}
        return reading

    @cached_property
    def _cuda(self) -> "Cuda":
        from forerun.collectors.cuda import Cuda

        return Cuda(self.index)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        facts = self._cuda.facts() if self.kind == "cuda" else {"label": host.cpu_label()}
        # Hashed: it tells machines apart in a shared dataset without naming them.
        identity = short_digest([platform.node(), facts.pop("uuid", None)])
        return facts | {"host": identity, "cpu": host.cpu_label(), "threads": self.threads}

    @cached_property
    def record(self) -> dict[str, Any]:
        """What a dataset keeps about the machine that ran a row."""
        record = {
            "device": self.device.to_dict(),
            "probes": self._probes,
            "stack": self.stack,
            **{name: self._facts.get(name) for name in ("host", "cpu", "threads", "cuda", "cudnn", "driver")},
            "system": f"{platform.system()} {platform.machine()}",
            "python": platform.python_version(),
            "libraries": library_versions() | {"forerun": __version__},
        }
        return {"id": short_digest(record), **record}

    @cached_property
    def device(self) -> Device:
        facts = self._facts
        probes = self._probes
        if self.is_cpu:
            figures = self._cpu_figures()
            figures["memory_gib"] = round(psutil.virtual_memory().total / 2**30, 1)
        elif listed := self._in_catalogue():
            # The predictor learned from data sheets, so those stay. The host is this machine's own.
            return replace(listed, launch_us=probes["launch_us"], sources={**listed.sources, "launch_us": _PROBED})
        else:
            figures = {name: facts[name] for name in ("compute_capability", "sm_count", "l2_mib", "power_w")} | {
                "kind": "gpu",
                "name": _slug(facts["label"]),
                "clock_mhz": facts["clock_mhz"] or _USUAL_CLOCK_MHZ / 2,
                "memory_gib": round(facts["memory_gib"], 1),
                "host_gib": _USUAL_HOST_GIB if facts.get("is_integrated") else None,
            }
        sources = dict.fromkeys((*self._probed_figures, *probes["peak_tflops"]), _PROBED)
        return Device(label=facts["label"], probed=True, sources=sources, **figures, **probes)

    def _cpu_figures(self) -> dict[str, Any]:
        return {
            "kind": "cpu",
            "name": f"{_slug(host.cpu_label())}-{self.threads}t",
            "core_count": self.threads,
            "clock_mhz": round(host.clock_mhz() or _USUAL_CLOCK_MHZ, -1),
            "l2_mib": host.cache_mib(2) or _USUAL_L2_MIB * self.threads,
            "l3_mib": host.cache_mib(3),
        }

    def unprobed(self, known: Iterable[Device]) -> Device:
        """Return the known device with this CPU's design, or else a stand-in, for a prior that needs only its clock."""
        figures = self._cpu_figures()
        same = (each for each in known if all(getattr(each, name) == value for name, value in figures.items()))
        return next(same, None) or replace(Device.stand_in(figures["name"], "cpu"), clock_mhz=figures["clock_mhz"])

    def _in_catalogue(self) -> Device | None:
        """A slice of a card has its name, but fewer SMs. Some cards have one name for two sizes of memory."""
        label, memory_gib = self._facts["label"], self._facts["memory_gib"]
        for name in (f"{label} {math.ceil(memory_gib)}GB", label):
            with suppress(ForerunError):
                listed = find_device(name)
                if listed.sm_count == self._facts["sm_count"]:
                    return listed
        return None

    @property
    def probes_path(self) -> Path:
        """Where its ceilings are kept. What else was learned of it lies beside them, under the same stem."""
        return home() / "cache" / "probes" / f"{short_digest([self._facts, library_versions().get('torch')])}.json"

    def forget_probes(self) -> None:
        for path in self.probes_path.parent.glob(f"{self.probes_path.stem}.*"):
            with suppress(OSError):
                path.unlink()

    @property
    def _probed_figures(self) -> tuple[str, ...]:
        """Besides the peaks."""
        return ("bandwidth_gb_s", "launch_us", "conv_tflops") if self.is_cpu else ("bandwidth_gb_s", "launch_us")

    @property
    def was_busy(self) -> bool:
        """Whether other processes held this CPU's ceilings down while they were probed."""
        return self._probing.busy_cores > BUSY_CORES

    @cached_property
    def _probes(self) -> dict[str, Any]:
        return self._probing.figures

    @cached_property
    def _probing(self) -> _Probing:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            kept = json.loads(self.probes_path.read_bytes())
            peaks = kept["peak_tflops"]
            figures = {name: kept[name] for name in self._probed_figures}
            if min(peaks["fp32"], *peaks.values(), *figures.values()) > 0:
                return _Probing({"peak_tflops": peaks, **figures})
        return self._probe()

    def _probe(self) -> _Probing:
        from forerun.collectors import probes

        facts = self._facts
        meter = self.meter
        load = host.ForeignLoad()
        capability = float(facts.get("compute_capability") or "inf")
        precisions = ["fp32", "fp16"]
        if capability >= 8:  # or it has none, as a CPU and an AMD card do
            precisions.append("bf16")
        if 8 <= capability < float("inf"):
            precisions.append("tf32")
        cache_mib = facts.get("l2_mib") or host.cache_mib(3) or host.cache_mib(2) or 0
        with meter.prepared():
            found = probes.ceilings(meter, precisions, cache_mib)
        busy = load.cores() or 0
        if self.is_cpu and busy > BUSY_CORES:
            self.warnings.append(
                f"Other processes kept {busy:.1f} cores busy while this CPU was probed, so its ceilings are too low "
                "and were not kept. Ask again when it is idle."
            )
            return _Probing(found, busy)
        with suppress(OSError):
            write_atomically(self.probes_path, json.dumps(found).encode())
        return _Probing(found)

    @cached_property
    def warnings(self) -> list[str]:
        return []


def asks_for_gpu(name: str, has_gpu: bool) -> bool:
    """Return whether a --device means the GPU, where there is one or none."""
    return name.startswith("cuda") or (name == "auto" and has_gpu)


def timed_cpus(kind: str) -> list[int]:
    """Return the processors whose speed a job on "cpu" or "cuda" measures."""
    return host.allowed_cpus() if kind == "cpu" else []


def _require_gpu(name: str, index: int) -> None:
    count = _gpu_count()
    if index >= count:
        gpus = "GPUs" if count > 1 else "GPU"
        raise ForerunError(
            f"There is no {name}: PyTorch finds {count or 'no'} {gpus} here. For a GPU that you do "
            "not have, use `forerun predict` with a name from `forerun devices`."
        )


def _gpu_count() -> int:
    """Asking torch takes seconds, so on Linux the driver's files are looked for first."""
    if sys.platform == "linux" and not any(any(Path("/dev").glob(pattern)) for pattern in _GPU_FILES):
        return 0
    from forerun.collectors.cuda import Cuda

    return Cuda.count()


def _slug(label: str) -> str:
    words = re.sub(r"\((r|tm)\)|@.*|\bcpu\b|\bprocessor\b|\d+-core", "", label.lower())
    return "-".join(re.findall(r"[a-z0-9]+", words)) or "unnamed"
