"""A device's real ceilings: the best rates that PyTorch reaches on it."""

import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from forerun.collectors.cpu import CpuMeter
from forerun.collectors.gpu import GpuMeter
from forerun.collectors.timing import Step
from forerun.workloads.pytorch.real import random_like
from forerun.workloads.pytorch.switches import switches_set

Meter = CpuMeter | GpuMeter

_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_LONG_ENOUGH_S = 0.015
_LARGEST_SIDE = 8192
_LAYERS = 100
_CONV_CHANNELS, _CONV_SIDE = 128, 56
_PROBING_S = 1.5  # of all probes together
_LEAST_ROUNDS = 3
_TURN_S = 0.04  # of one probe in one round
_SAMPLE_S = 0.01  # quicker calls are timed in groups


class _Probe(NamedTuple):
    """Some work, and how much of it one call does: in FLOPs, bytes or layers."""

    step: Step
    amount: float
    precision: str = "fp32"


def ceilings(meter: Meter, precisions: list[str], cache_mib: float) -> dict[str, Any]:
    """Return a device's peak rates, bandwidth and launch time.

    Each is the best of many samples. The probes take turns, since a shared machine has slow spells.
    """
    probes = {precision: _gemm(meter, precision) for precision in precisions}
    probes |= {"bytes": _addition(meter, cache_mib), "layers": _launches(meter)}
    if isinstance(meter, CpuMeter):
        probes["convolution"] = _convolution(meter)
    rounds: list[list[float]] = []
    deadline_s = time.perf_counter() + _PROBING_S
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < deadline_s:
        rounds.append(list(map(_best_rate, probes.values())))
    per_s = dict(zip(probes, map(max, zip(*rounds, strict=True)), strict=True))
    found = {
        "peak_tflops": {precision: _rounded(per_s[precision] / 1e12) for precision in precisions},
        "bandwidth_gb_s": _rounded(per_s["bytes"] / 1e9),
        "launch_us": _rounded(1e6 / per_s["layers"]),
    }
    if "convolution" in per_s:
        found["conv_tflops"] = _rounded(per_s["convolution"] / 1e12)
    return found


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _best_rate(probe: _Probe) -> float:
    """Run a probe for one turn, and return the most that it did in a second."""
    end_s = time.perf_counter() + _TURN_S
    rates: list[float] = []
    with switches_set(probe.precision):
        while not rates or time.perf_counter() < end_s:
            rates.append(probe.amount / _seconds_per_call(probe.step))
    return max(rates)


def _seconds_per_call(step: Step) -> float:
    start_s = time.perf_counter()
    calls = 0
    elapsed_s = 0.0
    while elapsed_s < _SAMPLE_S:
        step()
        calls += 1
        elapsed_s = time.perf_counter() - start_s
    return elapsed_s / calls


def _gemm(meter: Meter, precision: str) -> _Probe:
    """A square product that is large enough to fill the device."""
    side = 256
    with switches_set(precision):
        while True:
            left, right, result = _tensors(meter, (side, side), _DTYPES[precision])
            step = _finishing(meter, partial(torch.mm, left, right.T, out=result))
            # The first call may set the library up, so one slow call says nothing.
            if side >= _LARGEST_SIDE or all(timeit.timeit(step, number=1) > _LONG_ENOUGH_S for _ in range(3)):
                return _Probe(step, 2 * side**3, precision)
            side *= 2


def _convolution(meter: CpuMeter) -> _Probe:
    """A wide 3x3 convolution, with an image for each thread. On a CPU another library runs it than the products."""
    shape = (torch.get_num_threads(), _CONV_CHANNELS, _CONV_SIDE, _CONV_SIDE)
    images = random_like(torch.empty(shape)).contiguous(memory_format=torch.channels_last)
    filters = random_like(torch.empty(_CONV_CHANNELS, _CONV_CHANNELS, 3, 3))
    step = _finishing(meter, partial(nn.functional.conv2d, images, filters, padding=1))
    return _Probe(step, 2 * images.numel() * filters[0].numel())


def _addition(meter: Meter, cache_mib: float) -> _Probe:
    """An addition over several times the cache. What it reads and what it writes both count."""
    elements = int(min(max(3 * cache_mib, 64), 512) * 2**20) // 4
    left, right, result = _tensors(meter, (elements,), torch.float32)
    return _Probe(_finishing(meter, partial(torch.add, left, right, out=result)), 3 * 4 * elements)


def _launches(meter: Meter) -> _Probe:
    """Layers that do next to no work, so that the time is the host's."""
    chain = nn.Sequential(*(nn.ReLU() for _ in range(_LAYERS)))
    tiny = _tensors(meter, (8,), torch.float32)[0]
    return _Probe(_finishing(meter, partial(chain, tiny)), _LAYERS)


def _tensors(meter: Meter, shape: tuple[int, ...], dtype: torch.dtype) -> list[torch.Tensor]:
    return [random_like(torch.empty(shape, dtype=dtype, device=meter.torch_device)) for _ in range(3)]


def _finishing(meter: Meter, work: Callable[[], object]) -> Step:
    return lambda: (work(), meter.synchronise())
