"""Check a parsed device file and build the device from it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from forerun._util.records import Bounds, UnknownKeyError, check_keys, is_number
from forerun.devices.device import ARCHITECTURES, FIGURES, FPGA_COUNTS, FPGA_FIGURES, PRECISIONS, Device
from forerun.devices.platforms import PLATFORMS
from forerun.errors import ForerunError, did_you_mean, join_or


@dataclass(frozen=True)
class _Range(Bounds):
    unit: str
    example: float


# Wide enough for hardware that is not built yet, narrow enough to catch a unit that is off by 1000.
_SHARED = {
    "clock_mhz": _Range(100, 20_000, "MHz, not GHz or Hz", 2520),
    "l2_mib": _Range(0.1, 2000, "MiB, not KiB or bytes", 72),
    "l3_mib": _Range(0.1, 4000, "MiB, not KiB or bytes", 24),
    "power_w": _Range(1, 10_000, "watts", 450),
    "launch_us": _Range(0.1, 1000, "microseconds", 8),
}
_RANGES = {
    "gpu": {
        "sm_count": _Range(1, 2000, "SMs or compute units, not CUDA cores", 128),
        "memory_gib": _Range(0.25, 4000, "GiB, not MiB or bytes", 24),
        "ecc_gib": _Range(0.01, 500, "GiB, not MiB or bytes", 1.5),
        "usable_gib": _Range(0.25, 4000, "GiB, not MiB or bytes", 23.5),
        "host_gib": _Range(0.01, 500, "GiB, not MiB or bytes", 2),
        "blas_workspace_mib": _Range(1, 2000, "MiB, not KiB or bytes", 128),
        "bandwidth_gb_s": _Range(10, 100_000, "GB/s, not TB/s, MB/s or bytes/s", 1008),
        "link_gb_s": _Range(1, 20_000, "GB/s one way, not Gb/s or bytes/s", 450),
        "network_gb_s": _Range(0.1, 20_000, "GB/s one way for a whole node, not Gb/s or bytes/s", 400),
        **_SHARED,
    },
    "cpu": {
        "core_count": _Range(1, 2000, "physical cores", 14),
        "memory_gib": _Range(0.25, 16_000, "GiB, not MiB or bytes", 64),
        "bandwidth_gb_s": _Range(1, 10_000, "GB/s, not TB/s, MB/s or bytes/s", 76.8),
        "conv_tflops": _Range(0.001, 500, "TFLOPS, not GFLOPS", 0.4),
        **_SHARED,
    },
    "fpga": {
        "clock_mhz": _Range(10, 2000, "MHz, not GHz, Hz or a period in ns", 200),
        "lut": _Range(2000, 50_000_000, "LUTs, not thousands of them", 53200),
        "ff": _Range(4000, 100_000_000, "flip-flops, not thousands of them", 106400),
        "dsp": _Range(1, 100_000, "DSP blocks", 220),
        "bram_18k": _Range(1, 30_000, "blocks of 18 Kb, not Kb or bits", 280),
    },
}
_REQUIRED = {
    "gpu": ("sm_count", "clock_mhz", "memory_gib", "bandwidth_gb_s", "l2_mib"),
    "cpu": ("core_count", "clock_mhz", "bandwidth_gb_s", "l2_mib"),
    "fpga": ("architecture", "part", *FPGA_COUNTS),
}
_TEXT_EXAMPLES = {"architecture": '"7-series"', "part": '"xc7z020clg400-1"'}
_ALL_FIGURES = tuple(dict.fromkeys((*FIGURES, *FPGA_FIGURES)))
_NAMES = ("name", "label", "vendor")
_KEYS = ("name", "kind", "label", "vendor", "platform", "aliases", *_ALL_FIGURES, "peak_tflops", "sources", "earlier")

# FLOPs that one SM or core does in one clock. Today's best: 256 in fp32 and fp64, 16,384 in fp8.
_LEAST_RATE = 0.5
_MOST_RATE = dict.fromkeys(PRECISIONS, 100_000) | {"fp32": 2000, "fp64": 2000}


def build_device(table: Mapping[str, Any]) -> Device:
    """Return the device that `table` describes, or raise an error that names the key and the remedy."""
    _check_keys(table)
    for key, example in (("name", 'name = "my-gpu"'), ("kind", 'kind = "gpu", "cpu" or "fpga"')):
        if key not in table:
            raise ForerunError(f"{key} is missing. Add {example} at the top.")
    kind: Any = _text("kind", table["kind"]).casefold()
    if kind not in _RANGES:
        raise ForerunError(f'kind is {_show(table["kind"])}. Write "gpu", "cpu" or "fpga".')
    if kind == "fpga" and "peak_tflops" in table:
        raise ForerunError("[peak_tflops] does not apply to an FPGA. Remove it and its entries, or change kind.")
    device = Device(
        kind=kind,
        platform_name=_platform(table["platform"], kind) if "platform" in table else "",
        aliases=_texts("aliases", table.get("aliases", [])),
        peak_tflops={} if kind == "fpga" else _peaks(table.get("peak_tflops", {})),
        **_figures(table, kind),
        **_names(table),
    )
    _check_rates(device)
    if 4 * (device.ecc_gib or 0) > (device.memory_gib or 0):
        raise ForerunError(f"ecc_gib = {device.ecc_gib:g} is implausible. Give what ECC takes, such as a sixteenth.")
    if (device.usable_gib or 0) > (device.memory_gib or 0):
        raise ForerunError(f"usable_gib = {device.usable_gib:g} is over memory_gib. Lower it, or leave the line out.")
    if device.host_gib and device.host_gib >= 0.8 * (device.usable_gib or device.memory_gib or 0):
        raise ForerunError(f"host_gib = {device.host_gib:g} leaves the GPU too little. Give what the system keeps.")
    sources = _sources(table.get("sources", {}), device)
    return replace(device, sources=sources, earlier=_earlier(table.get("earlier", {}), kind))


def _check_keys(table: Mapping[str, Any]) -> None:
    # TOML files a line under the last [header] above it, which surprises whoever appends one.
    for header in ("peak_tflops", "sources"):
        section = table.get(header, {})
        if not isinstance(section, dict):
            raise ForerunError(f"{header} must be a table. Write [{header}] on a line, its entries below.")
        for key, value in section.items():
            if key in _KEYS and (header == "peak_tflops" or is_number(value)):
                raise ForerunError(f"{key} does not belong under [{header}]. Move it above every [header].")
    for key, value in table.items():
        if key in PRECISIONS:
            raise ForerunError(f"{key} is a peak. Move it under a [peak_tflops] line at the end.")
        if key not in _KEYS and isinstance(value, dict) and "name" in value:
            raise ForerunError(f"the device is nested under {_show(key)}. Remove that [header] line.")
        _require_known("key", [key], _KEYS)


def _platform(value: object, kind: str) -> str:
    name = _text("platform", value).casefold()
    known = [platform.name for platform in PLATFORMS.values() if platform.kind == kind]
    if name not in known:
        choices = join_or(f'"{each}"' for each in known)
        raise ForerunError(f"platform is {_show(value)}. Write {choices}, or leave the line out.")
    return name


def _names(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _text(key, table[key]) for key in _NAMES if key in table}


def _figures(table: Mapping[str, Any], kind: str) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    ranges = _RANGES[kind]
    for key in _ALL_FIGURES:
        if key not in table:
            continue
        if key in ranges:
            figures[key] = _quantity(key, table[key], ranges[key])
        elif key == "compute_capability" and kind == "gpu":
            figures[key] = _capability(table[key])
        elif key in _TEXT_EXAMPLES and kind == "fpga":
            figures[key] = _part(table[key]) if key == "part" else _architecture(table[key])
        else:
            remedy = f"Use {_REQUIRED[kind][0]}" if key.endswith("_count") and kind != "fpga" else "Remove it"
            article = "an" if kind == "fpga" else "a"
            raise ForerunError(f"{key} does not apply to {article} {kind.upper()}. {remedy}, or change kind.")
    for key in _REQUIRED[kind]:
        if key not in figures:
            example = _TEXT_EXAMPLES.get(key) or ranges[key].example
            place = "" if kind == "fpga" else " above [peak_tflops]"
            raise ForerunError(f"{key} is missing. Add a line such as {key} = {example}{place}.")
    return figures


def _quantity(key: str, value: object, allowed: _Range) -> float:
    number = _number(key, value, allowed.example)
    if number not in allowed:
        raise ForerunError(
            f"{key} = {_show(value)} is implausible (expected {allowed.low} to {allowed.high}). "
            f"Give it in {allowed.unit}, as in {key} = {allowed.example}."
        )
    if not key.endswith("_count") and key not in FPGA_COUNTS:
        return float(number)
    if number != int(number):
        raise ForerunError(f"{key} = {number} must be a whole number, as in {key} = {allowed.example}.")
    return int(number)


def _number(key: str, value: object, example: float) -> float:
    if not is_number(value):
        raise ForerunError(f"{key} is {_show(value)}. Write a number without quotes or units, as in {key} = {example}.")
    if not 0 < value < 1e300:  # Also refuses nan, and integers too big for a float.
        optional = key not in (*_REQUIRED["gpu"], *_REQUIRED["cpu"], *FPGA_COUNTS, "fp32")
        raise ForerunError(
            f"{key} is {_show(value)}. Write a positive, finite number, as in {key} = {example}"
            f"{', or leave the line out' if optional else ''}."
        )
    return value


def _capability(value: object) -> str:
    text = str(value).strip() if isinstance(value, str | float) else ""
    if not re.fullmatch(r"[1-9][0-9]?\.[0-9]", text):
        raise ForerunError(
            f'compute_capability is {_show(value)}. Write it as in "8.9", or leave it out if the GPU is not NVIDIA\'s.'
        )
    return text


def _architecture(value: object) -> str:
    name = _text("architecture", value).casefold()
    if name not in ARCHITECTURES:
        choices = join_or(f'"{known}"' for known in ARCHITECTURES)
        raise ForerunError(f"architecture is {_show(value)}. Write {choices}, whichever is nearest.")
    return name


def _part(value: object) -> str:
    # It is written into the tools' scripts, where any other character could end the command.
    part = _text("part", value)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", part):
        raise ForerunError(
            f"part is {_show(value)}. Write it as the vendor's tool takes it, as in part = {_TEXT_EXAMPLES['part']}."
        )
    return part


def _peaks(section: Mapping[str, Any]) -> dict[str, float]:
    _require_known("precision under [peak_tflops]", section, PRECISIONS)
    if "fp32" not in section:
        raise ForerunError("fp32 is missing. Add a line such as fp32 = 82.6 under [peak_tflops].")
    return {key: float(_number(key, section[key], 82.6)) for key in PRECISIONS if key in section}


def _check_rates(device: Device) -> None:
    for precision, peak in device.peak_tflops.items():
        rate = peak * 1e6 / (device.parallel_units * device.clock_mhz)
        if not _LEAST_RATE <= rate <= _MOST_RATE[precision]:
            unit = "core" if device.platform.runs_on_host else "SM"
            raise ForerunError(
                f"{precision} = {peak:g} is implausible: it means {rate:.3g} FLOPs per {unit} per clock. "
                f"Give it in TFLOPS, not GFLOPS or PFLOPS, and check {_REQUIRED[device.kind][0]}."
            )


def _sources(section: Mapping[str, Any], device: Device) -> dict[str, str]:
    """Turn "source -> figures", which is short to write, into "figure -> sources"."""
    backing: dict[str, list[str]] = {figure: [] for figure in device.figures()}
    for source, figures in section.items():
        if not isinstance(figures, list):
            raise ForerunError(
                f'{_show(source)} under [sources] must list figures, as in "Data sheet" = ["fp32", "l2_mib"].'
            )
        for figure in _texts("a list under [sources]", figures):
            _require_known("figure under [sources]", [figure], backing)
            backing[figure].append(_text("a source under [sources]", source))
    return {figure: "; ".join(sources) for figure, sources in backing.items() if sources}


def _earlier(section: object, kind: str) -> dict[str, float]:
    if not isinstance(section, dict):
        raise ForerunError("earlier must be a table of corrected figures, as in earlier = { l2_mib = 50 }.")
    ranges = _RANGES[kind]
    _require_known("figure under earlier", section, ranges)
    return {key: _quantity(key, value, ranges[key]) for key, value in section.items()}


def _text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip() or re.search(r"[\x00-\x1f\x7f-\x9f]", value):
        raise ForerunError(f"{key} is {_show(value)}. Write one line of text in quotes.")
    return value.strip()


def _texts(key: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ForerunError(f'{key} is {_show(value)}. Write a list, as in ["one", "two"].')
    return tuple(_text(f"an entry of {key}", entry) for entry in value)


def _require_known(what: str, keys: Collection[str], known: Collection[str]) -> None:
    try:
        check_keys(keys, known)
    except UnknownKeyError as error:
        hint = did_you_mean(error.key, known) or f" Use {join_or(known)}."
        raise ForerunError(f"{_show(error.key)} is not a known {what}.{hint}") from None


def _show(value: object) -> str:
    try:
        text = repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "too long"
    return text if len(text) <= 60 else f"{text[:57]}..."
