"""The record of one device, and the names of its figures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from forerun.devices.platforms import PLATFORMS, Platform, usual_platform
from forerun.errors import ForerunError, join_or

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp8", "fp64")
FIGURES = (
    "compute_capability",
    "sm_count",
    "core_count",
    "clock_mhz",
    "memory_gib",
    "ecc_gib",
    "usable_gib",
    "host_gib",
    "bandwidth_gb_s",
    "l2_mib",
    "l3_mib",
    "power_w",
    "launch_us",
    "link_gb_s",
    "network_gb_s",
    "blas_workspace_mib",
    "conv_tflops",
)
# These vary with the host and its software, while the chip stays the same.
_STORED_IF_SET = ("link_gb_s", "network_gb_s", "usable_gib", "host_gib", "blas_workspace_mib", "conv_tflops")
SET_UP_FIGURES = ("launch_us", *_STORED_IF_SET)
ARCHITECTURES = ("ultrascale+", "7-series", "ecp5")
FPGA_COUNTS = ("lut", "ff", "dsp", "bram_18k")
FPGA_FIGURES = ("architecture", "part", "clock_mhz", *FPGA_COUNTS)

_STAND_INS: dict[str, dict[str, Any]] = {
    "gpu": {"kind": "gpu", "sm_count": 40, "clock_mhz": 1500, "bandwidth_gb_s": 320, "l2_mib": 8}
    | {"peak_tflops": {"fp32": 8.0, "tf32": 16.0, "fp16": 32.0, "bf16": 32.0}},
    "cpu": {"kind": "cpu", "core_count": 4, "clock_mhz": 2500, "bandwidth_gb_s": 30, "l2_mib": 8}
    | {"peak_tflops": {"fp32": 0.3, "fp16": 0.6, "bf16": 0.6}},
}

_Value = TypeVar("_Value")


class _FrozenMap(Mapping[str, _Value]):
    """A read-only mapping that, unlike MappingProxyType, can be hashed, copied and sent to a worker."""

    def __init__(self, items: Mapping[str, _Value]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> _Value:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU, a CPU or an FPGA as its data sheet describes it.

    `peak_tflops` is dense, with fp32 accumulation; a precision that the device lacks has no key.
    `sources` has the same keys as `figures()`. An FPGA states only `FPGA_FIGURES`, and the others only `FIGURES`.
    """

    name: str
    kind: Literal["gpu", "cpu", "fpga"]
    label: str = ""
    vendor: str | None = None
    platform_name: str = ""  # empty where the platform is the usual one for the kind and the vendor
    aliases: tuple[str, ...] = ()
    compute_capability: str | None = None
    sm_count: int | None = None
    core_count: int | None = None
    clock_mhz: float = 200.0  # on an FPGA, the clock that a design aims for
    memory_gib: float | None = None
    ecc_gib: float | None = None  # what error correction takes of that, as the card is shipped
    usable_gib: float | None = None  # the total that CUDA reports, where it is known
    host_gib: float | None = None  # what the system and the process keep of that, if the host has no other memory
    bandwidth_gb_s: float = 0.0
    l2_mib: float = 0.0
    l3_mib: float | None = None
    power_w: float | None = None
    launch_us: float | None = None  # the host's time for a layer that does next to no work
    link_gb_s: float | None = None  # to the other GPUs of its machine, one way
    network_gb_s: float | None = None  # all of a usual node's links to other nodes, one way
    blas_workspace_mib: float | None = None  # PyTorch's for each handle, where no compute capability says it
    conv_tflops: float | None = None  # what a CPU's float32 convolutions reach, which may be above its products' peak
    probed: bool = False  # the peaks and the bandwidth are rates that were reached, not a data sheet's
    peak_tflops: Mapping[str, float] = field(default_factory=dict)
    architecture: str = ""  # one of ARCHITECTURES
    part: str = ""  # with package and speed grade, as the vendor's tool takes it
    lut: int = 0
    ff: int = 0
    dsp: int = 0
    bram_18k: int = 0  # blocks of 18 Kb: two for each of Vivado's tiles
    sources: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    # Figures that the catalogue once gave and has corrected. Stored predictors and datasets still hold them.
    earlier: Mapping[str, float] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", self.label or self.name)
        if self.platform_name == usual_platform(self.kind, self.vendor).name:
            object.__setattr__(self, "platform_name", "")  # so that stating it changes no id
        object.__setattr__(self, "aliases", tuple(self.aliases))
        object.__setattr__(self, "peak_tflops", _FrozenMap(self.peak_tflops))
        object.__setattr__(self, "sources", _FrozenMap(self.sources))
        object.__setattr__(self, "earlier", _FrozenMap(self.earlier))

    @classmethod
    def stand_in(cls, name: str, kind: str) -> "Device":
        """Return a placeholder for a device with no data sheet.

        Its figures only give kernels their proportions. Measured rows set the scale.
        """
        return cls(name=name, **_STAND_INS[kind])

    def at_clock(self, clock_mhz: float | None) -> "Device":
        """Return the device locked as by `nvidia-smi -lgc`: the peaks follow the clock, and the memory does not."""
        if clock_mhz is None:
            return self
        return replace(self, clock_mhz=clock_mhz, peak_tflops=self.peaks_at(clock_mhz))

    def peaks_at(self, clock_mhz: float) -> dict[str, float]:
        """Return `peak_tflops` at another clock."""
        return {name: peak * clock_mhz / self.clock_mhz for name, peak in self.peak_tflops.items()}

    @cached_property
    def has_data_sheet(self) -> bool:
        """Whether the figures are the device's own, and not a stand-in's."""
        return self.platform.is_synthesised or self != Device.stand_in(self.name, self.kind)

    @cached_property
    def platform(self) -> Platform:
        """The software platform that it runs on."""
        if self.platform_name:
            return PLATFORMS[self.platform_name]
        return usual_platform(self.kind, self.vendor)

    @property
    def has_tf32(self) -> bool:
        """Whether it is known to have TF32. A stand-in is not, since its peaks are placeholders."""
        return "tf32" in self.peak_tflops and self.has_data_sheet

    @property
    def is_only_gpu(self) -> bool:
        """Whether it is built into its host, with no link to another GPU."""
        return bool(self.host_gib) and not self.link_gb_s

    @property
    def parallel_units(self) -> int:
        """A GPU's SMs or compute units, or a CPU's cores."""
        units = self.core_count if self.platform.runs_on_host else self.sm_count
        if units is None:
            raise ValueError(f"{self.name}: a GPU needs sm_count and a CPU needs core_count")
        return units

    @property
    def cache_mib(self) -> float:
        """The size of the last cache before memory."""
        return self.l3_mib or self.l2_mib

    @property
    def capability(self) -> tuple[int, int] | None:
        """The CUDA compute capability in a form that sorts: as text, "12.0" is less than "8.9"."""
        if self.compute_capability is None:
            return None
        major, minor = self.compute_capability.split(".")
        return int(major), int(minor)

    def require_precision(self, precision: str, whose: str = "") -> None:
        """Refuse a precision that the device lacks. `whose` follows the precision's name in the message."""
        is_fixed = precision.startswith(("fixed<", "ufixed<"))
        if self.platform.is_synthesised:
            if is_fixed:
                return
            raise ForerunError(
                f"{self.name} is an FPGA and has no {precision}{whose}. "
                "Give a fixed-point type, as in --precision 'fixed<16,6>'."
            )
        available = [name for name in ("fp32", "tf32", "fp16", "bf16", "fp8") if name in self.peak_tflops]
        if self.platform.has_cuda_libraries:  # capture knows CUDA's autocast rules only
            available += [f"amp-{name}" for name in ("fp16", "bf16") if name in available]
        if precision not in (*available, "fp32-strict"):
            other = ", or an FPGA, as in --device xcu250" if is_fixed else ""
            raise ForerunError(f"{self.name} has no {precision}{whose}. Use --precision {join_or(available)}{other}.")

    def require_amd(self) -> None:
        """Refuse an FPGA that hls4ml cannot build for."""
        if self.architecture == "ecp5":
            raise ForerunError(f"hls4ml has no backend for {self.name}. Use --runtime yosys, or one of AMD's parts.")

    def figures(self) -> dict[str, float | str]:
        """Return every figure that the device states, the peaks under their precisions' names."""
        if self.platform.is_synthesised:
            return {key: getattr(self, key) for key in FPGA_FIGURES}
        stated = {key: value for key in FIGURES if (value := getattr(self, key)) is not None}
        return {**stated, **self.peak_tflops}

    @cached_property
    def chip_figures(self) -> Mapping[str, float | str]:
        """The figures without those of the set-up."""
        return {name: value for name, value in self.figures().items() if name not in SET_UP_FIGURES}

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-ready data, from which `Device(**data)` rebuilds the device."""
        # Stored ids hash this, so one kind's fields never appear in another's.
        if self.platform.is_synthesised:
            facts: dict[str, Any] = self.figures()
        else:
            facts = {key: getattr(self, key) for key in FIGURES if key not in _STORED_IF_SET or getattr(self, key)}
            facts |= {"probed": self.probed, "peak_tflops": dict(self.peak_tflops)}
        if self.platform_name:
            facts["platform_name"] = self.platform_name
        return {
            "name": self.name,
            "kind": self.kind,
            "label": self.label,
            "vendor": self.vendor,
            "aliases": list(self.aliases),
            **facts,
            "sources": dict(self.sources),
        }
