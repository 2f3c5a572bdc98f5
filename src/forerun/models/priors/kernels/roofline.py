"""The roofline: what each kernel would take if one resource of the device were all that limited it."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.devices import Device
from forerun.models.priors.kernels.features import (
    LATER_FEATURES,
    OP_CLASSES,
    SHAPE_FEATURES,
    UNITS,
    KernelTable,
    is_among,
)
from forerun.workloads.core.runtimes import Runtime

# A stored predictor corrects the revision that it was trained with. The first has one power limit and one latency,
# and the first two charge streaming kernels for issue, and take a CPU's rate for a ceiling. The fourth adds Winograd's
# algorithm, a CPU's rate for convolutions, the least time of tiny products, looped launches, and autograd's engine.
REVISION = 4
# Each scales with another figure of the data sheet, which is what lets a correction travel to a new device.
TERMS = (
    "matrix",  # arithmetic at the peak rate
    "memory",  # traffic at the memory's bandwidth
    "issue",  # instructions, at units x clock: strided access, small windows, poorly filled tiles
    "hidden",  # extra passes over memory inside a library call
    "latency",  # the fixed time to start and drain a kernel
)
DEVICE_FEATURES = (
    *("bytes_over_cache", "waves"),
    *("graph_replay", "duration", "no_tensor_cores"),  # on GPUs only, and the rest only for their products
    *("small_tile_waste", "square_tile_waste", "wide_tile_waste"),  # the last wave's idle SMs
    *("ridge", "plain_fp32", "fp8", "flops_per_clock", "throttling", "weights_over_cache"),
)


class _Efficiency(NamedTuple):
    """What good kernels reach of a data sheet's figures."""

    bandwidth_share: float
    peak_share: float
    kernel_latency_s: float


_BY_KIND = {"gpu": _Efficiency(0.9, 1.0, 2e-6), "cpu": _Efficiency(0.5, 0.55, 10e-6)}
_ATTENTION_PEAK_REACHED = 0.8  # its softmax keeps the tensor cores waiting
# With 128 fp32 lanes an SM needs every issue slot for its peak, and a product has loads to issue too.
_SHARED_ISSUE_PEAK_REACHED, _FIRST_SHARED_ISSUE_PEAK_REACHED = 0.75, 0.7
_LANES_THAT_LEAVE_ISSUE_SLOTS = 96
_USUAL_CLOCK_MHZ = 2500  # at which a GPU has that `kernel_latency_s`
_COPIES_IN_A_LOOP = 6
_MEMORY_ROUND_TRIP_S = 0.3e-6
_ELEMENTS_PER_CLOCK = 10  # per SM or core
_MATRIX_FLOPS_PER_ISSUED_FLOP = 32
_IRREGULAR = [SHAPE_FEATURES.index(name) for name in ("unvectorised", "transposing", "strided", "casts")]
_STREAMED_BYTES_PER_CLOCK = 32  # for each SM, from the L2
_LEAST_STREAMED_WIDTH = 9  # as a power of two: a norm over a shorter row leaves most of its block idle
PCIE_GB_S = 32  # for a device that states no link
_LINK_REACHED = 0.6
_COLLECTIVE_LATENCY_S = 8e-6
# On a CPU one library can be so much quicker than the one that was probed. So its rate counts as issue, which a
# correction may move far, and only this multiple of it as a ceiling.
_CPU_LIBRARY_SPREAD = 5
_BARE_LAUNCH_SHARE = 0.35
# On an operator's usual time. Steps that wait for the host take over three times as long in training as in inference.
_BACKWARD_HOST_FACTOR = 2.2
_WINOGRAD_GAIN = 2  # 16 products in place of 36, less its transforms
_LEAST_WINOGRAD_CHANNELS = 16
_CLOCKS_PER_MATRIX = 1000  # of an SM: each of a batch's products takes a block, however little of its tile it fills
_LOOPED_LAUNCH_S = 4e-6  # from a loop in C++
_HIDDEN_SHARE = 0.03  # of any kernel's traffic, so that the correction has something to scale
# A chip that promises many FLOPs a watt throttles: this gives 94% of peak on an RTX 3090 and 70% on an H100.
_THROTTLING_W_PER_TFLOPS = 0.3
# The most that a watt was seen to buy from tensor cores as wide as the A100's. Wider ones waste less.
_HALF_TFLOPS_PER_W, _AMPERE_FLOPS_PER_CLOCK = 0.65, 2048
# Without tensor cores a watt buys far less. By first compute capability: the peak that the RTX 4090 can issue over
# its power limit, then what the A100 40 GB was measured at, and the V100, T4 and P4.
_FP32_TFLOPS_PER_W = (((8, 9), 0.137), ((8, 0), 0.066), ((0, 0), 0.058))
_FIRST_WITH_TENSOR_CORES, _NEWEST = (7, 0), (99, 0)  # compute capabilities
_KNEE = 8  # how sharply the power limit takes over
_USUAL_FLOPS_PER_CLOCK = 512


def roofline_s(
    table: KernelTable, device: Device, looped: bool = False, revision: int = REVISION
) -> NDArray[np.float64]:
    """Seconds for each kernel (rows) under each of TERMS (columns). A `looped` kernel is replayed with no model.

    The table's quantities may have a further axis in front, and then so has the result.
    """
    first = revision == 1
    quantities = table.quantities.transpose(-1, *range(table.quantities.ndim - 1))
    flops, traffic, weight_bytes, hidden_bytes, elements, tiles, launches, serial_steps, *_ = quantities
    units, cache_bytes = device.parallel_units, device.cache_mib * 2**20
    efficiency = _BY_KIND[device.kind]
    is_vector = table.unit == UNITS.index("vector")
    # Too few tiles leave units idle, and the last wave is half empty on average.
    busy = tiles / (tiles + units / 2)

    matrix_s = np.where(is_vector, 0.0, flops / (1e12 * _tflops(device, first)[1][table.unit])) / busy
    matrix_s /= np.where(table.op_class == OP_CLASSES.index("attention"), _ATTENTION_PEAK_REACHED, 1.0)
    if revision > 3:
        matrix_s /= _library_gains(table, device)
    issued_flops = flops / np.where(is_vector, 1, _MATRIX_FLOPS_PER_ISSUED_FLOP)
    # Each tap of a depthwise filter is also a load, and channels-first kernels work out its address too.
    tap_cost = np.where(_feature(table, "atens_depthwise"), 12, 4)
    issued_flops *= np.where(table.op_class == OP_CLASSES.index("depthwise_conv"), tap_cost, 1)
    streams = _is_streaming(table) & (device.platform.queues_kernels and revision > 2)
    clocks_per_s = units * device.clock_mhz * 1e6
    issue_s = np.where(streams, 0.0, elements / (_ELEMENTS_PER_CLOCK * clocks_per_s))
    issue_s = (issue_s + issued_flops / (device.peak_tflops["fp32"] * 1e12)) / np.sqrt(busy)
    # Activations that fit the cache are mostly still in it. Weights never are.
    missed = 0.15 + 0.85 * traffic**2 / (traffic**2 + (0.7 * cache_bytes) ** 2)
    bandwidth = device.bandwidth_gb_s * 1e9 * (1 if device.probed else efficiency.bandwidth_share)
    if looped:  # over a few copies of its operands, which all stay in the cache if they fit
        spilled = 1 / (1 + (cache_bytes / (_COPIES_IN_A_LOOP * traffic).clip(1)) ** 4)
        weight_bytes = weight_bytes * (0.3 + 0.7 * spilled)
    memory_s = (weight_bytes + (traffic - weight_bytes) * missed) / bandwidth
    memory_s = np.maximum(memory_s, streams * traffic / (_STREAMED_BYTES_PER_CLOCK * clocks_per_s))
    hidden_s = (hidden_bytes + _HIDDEN_SHARE * traffic) * np.sqrt(missed) / bandwidth
    latency_s = launches * efficiency.kernel_latency_s
    if device.platform.queues_kernels and device.has_data_sheet and not first:
        latency_s *= _USUAL_CLOCK_MHZ / device.clock_mhz
    is_collective = table.op_class == OP_CLASSES.index("collective")
    memory_s = np.where(is_collective, traffic / (_LINK_REACHED * 1e9 * (device.link_gb_s or PCIE_GB_S)), memory_s)
    latency_s = np.where(is_collective, _COLLECTIVE_LATENCY_S, latency_s)
    issue_s = np.maximum(issue_s, serial_steps * _MEMORY_ROUND_TRIP_S)
    if device.platform.has_cuda_libraries and revision > 3:
        matrices = (table.op_class == OP_CLASSES.index("bmm")) * 2 ** _feature(table, "repeats")
        issue_s = np.maximum(issue_s, matrices * _CLOCKS_PER_MATRIX / clocks_per_s)
        latency_s = latency_s + (2 ** _feature(table, "looped_launches") - 1) * _LOOPED_LAUNCH_S
    if device.platform.runs_on_host and revision > 2:
        issue_s, matrix_s = np.maximum(issue_s, matrix_s), matrix_s / _CPU_LIBRARY_SPREAD
    return np.stack([matrix_s, memory_s, issue_s, hidden_s, latency_s], axis=-1)


def _feature(table: KernelTable, name: str) -> NDArray[np.float32]:
    if name in LATER_FEATURES:
        return table.later_features[:, LATER_FEATURES.index(name)]
    return table.features[:, SHAPE_FEATURES.index(name)]


def _library_gains(table: KernelTable, device: Device) -> NDArray[np.float64]:
    """How many times quicker than the device's plain float32 products each kernel's arithmetic is."""
    is_plain = table.unit == UNITS.index("float32")
    if device.platform.has_cuda_libraries:
        return np.where(is_plain & _suits_winograd(table), _WINOGRAD_GAIN, 1.0)
    # PyTorch takes a CPU's products from a BLAS, which may be slow on another vendor's chip. Its convolutions, and all
    # of ONNX Runtime, have kernels of their own.
    avoids_blas = is_among(("conv", "grouped_conv"))[table.op_class] | (_feature(table, "exported") > 0)
    gain = max(1.0, (device.conv_tflops or 0) / device.peak_tflops["fp32"])
    return np.where(is_plain & avoids_blas, gain, 1.0)


def _suits_winograd(table: KernelTable) -> NDArray[np.bool_]:
    """Dense 3x3 convolutions with no stride and no dilation."""
    window = 2 ** _feature(table, "window")
    is_3x3 = np.isclose(window, 9) & (_feature(table, "oblong_window") == 0)
    is_unbroken = (_feature(table, "stride") == 0) & (_feature(table, "dilated") == 0)
    has_channels = np.rint(2 ** _feature(table, "k") / window) >= _LEAST_WINOGRAD_CHANNELS
    found: NDArray[np.bool_] = (table.op_class == OP_CLASSES.index("conv")) & is_3x3 & is_unbroken & has_channels
    return found


def _is_streaming(table: KernelTable) -> NDArray[np.bool_]:
    """Kernels that move 16 bytes with each instruction, so that only bandwidth limits them, however few the SMs."""
    is_irregular = table.features[:, _IRREGULAR].any(1)
    is_wide = _feature(table, "width") >= _LEAST_STREAMED_WIDTH
    is_flat = is_among(("elementwise", "copy", "foreach"))[table.op_class]
    is_engines = _feature(table, "engine_pass") > 0
    is_atens = ~is_irregular & (is_flat | (is_among(("layer_norm",))[table.op_class] & is_wide))
    found: NDArray[np.bool_] = is_engines | is_atens
    return found


def host_shares(table: KernelTable, device: Device, runtime: Runtime, revision: int) -> NDArray[np.float64]:
    """Return the share of an operator's usual time that the host spends on each kernel.

    Autograd sums the gradients of a tensor that was read twice in C++, with no node of its own. Its other kernels cost
    more than forward ones: a node is recorded, queued for the GPU's thread, and often makes several calls.
    """
    shares = np.where(_feature(table, "sums_gradients"), _BARE_LAUNCH_SHARE, 1.0)
    if revision > 3 and device.platform.queues_kernels and not runtime.fuses_kernels:
        shares[_feature(table, "backward") > 0] *= _BACKWARD_HOST_FACTOR
    return shares


def kernel_time(terms_time: Any) -> Any:
    """Join the times of the TERMS, on the last axis, into a kernel's time.

    Arithmetic, traffic and issue overlap, though not perfectly. Hidden passes and latency add.
    """
    matrix, memory, issue, hidden, latency = (terms_time[..., term] for term in range(len(TERMS)))
    overlapped = matrix * matrix * matrix + memory * memory * memory + issue * issue * issue  # `**` is far slower
    return overlapped.clip(1e-30) ** (1 / 3) + hidden + latency


def device_features(
    table: KernelTable, device: Device, runtime: Runtime, terms_s: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Return the DEVICE_FEATURES of each kernel. `terms_s` is the roofline.

    A device enters only as ratios, which mean the same on a device never seen.
    """
    _, traffic, weight_bytes, _, _, tiles, _, _, *large_tiles = table.quantities.T
    units, cache_bytes = device.parallel_units, device.cache_mib * 2**20
    found = np.zeros((len(traffic), len(DEVICE_FEATURES)), np.float32)
    found[:, 0] = np.log2(np.maximum(traffic, 1) / cache_bytes).clip(-5, 4)
    found[:, 1] = np.log2(tiles / units).clip(-4, 7)
    if device.platform.runs_on_host:
        return found
    matrix_s, memory_s = terms_s[:, :2].T
    peak_tflops, sustained_tflops = (rates[table.unit] for rates in _tflops(device, False))
    is_plain = table.unit == UNITS.index("float32")
    waves = np.maximum([tiles, *large_tiles], 1) / units
    of_products = [
        *np.log2(np.ceil(waves) / waves).clip(max=3),
        np.log2(matrix_s.clip(1e-15) / memory_s.clip(1e-15)).clip(-5, 5),
        is_plain,
        table.unit == UNITS.index("float8_e4m3fn"),
        np.log2(peak_tflops * 1e6 / (units * device.clock_mhz) / _USUAL_FLOPS_PER_CLOCK) * ~is_plain,
        4 * np.log2(peak_tflops / sustained_tflops),
        np.log2(np.maximum(weight_bytes, 1) / cache_bytes).clip(-5, 4) + 5,
    ]
    found[:, 2] = runtime.is_engine
    found[:, 3] = np.log2(terms_s.sum(1) / _BY_KIND[device.kind].kernel_latency_s).clip(0, 12)
    found[:, 4] = 2 * ((device.capability or _NEWEST) < _FIRST_WITH_TENSOR_CORES)  # their libraries are of another age
    found[:, 5:] = np.transpose(of_products) * (matrix_s > 0)[:, None]
    return found


@lru_cache(maxsize=256)
def _tflops(device: Device, first: bool) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each of UNITS: the peak that a library can reach, and what the power limit leaves of it."""
    peaks, fp32 = device.peak_tflops, device.peak_tflops["fp32"]
    lanes = fp32 * 1e6 / (2 * device.parallel_units * device.clock_mhz)
    reached = _FIRST_SHARED_ISSUE_PEAK_REACHED if first else _SHARED_ISSUE_PEAK_REACHED
    plain = fp32 * (reached if lanes > _LANES_THAT_LEAVE_ISSUE_SLOTS and not device.probed else 1)
    tf32, half = peaks.get("tf32", plain), peaks.get("fp16", plain)
    tflops = np.array(
        [fp32, plain, tf32, half, peaks.get("bf16", plain), peaks.get("fp64", fp32 / 2), peaks.get("fp8", half)]
    )
    if device.probed:
        return tflops, tflops
    peak_share = _BY_KIND[device.kind].peak_share
    tflops *= peak_share
    if not device.power_w:
        return tflops, tflops
    throttling = _THROTTLING_W_PER_TFLOPS * tflops[:-1].max() / peak_share / device.power_w
    sustained = tflops / (1 + throttling)
    if not device.platform.runs_on_host and not first:
        width = half * 1e6 / (device.parallel_units * device.clock_mhz) / _AMPERE_FLOPS_PER_CLOCK
        bought = device.power_w * _HALF_TFLOPS_PER_W * max(1, width) ** 0.7
        # Short of power, a chip also drops its voltage, so it loses less than its share.
        sustained *= min(1, bought * (1 + throttling) / half) ** 0.6
        newest_first = (rate for oldest, rate in _FP32_TFLOPS_PER_W if (device.capability or _NEWEST) >= oldest)
        allowed = device.power_w * next(newest_first)
        sustained[tflops == plain] = (plain**-_KNEE + allowed**-_KNEE) ** (-1 / _KNEE)
    return tflops, sustained
