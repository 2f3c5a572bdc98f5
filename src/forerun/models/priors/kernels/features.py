"""Kernels as numbers: the quantities that the prior needs, and the features that the correction sees.

Nothing here depends on a device's figures, so one table serves every device of a platform.
"""

import math
import struct
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.devices.platforms import Platform
from forerun.models.priors.kernels.aten_helpers import is_atens_depthwise, is_only_channels_last
from forerun.models.priors.kernels.narrow_products import rate_multiple
from forerun.models.priors.kernels.schedule import Kernel, Schedule
from forerun.models.priors.kernels.variants import VARIANT_FEATURES, variant_features
from forerun.models.priors.operators import REMEMBERED
from forerun.workloads.formulas import Operand, shared_operand

OP_CLASSES = (
    *("matmul", "bmm", "conv", "grouped_conv", "depthwise_conv", "attention", "recurrent"),
    *("batch_norm", "layer_norm", "group_norm", "softmax", "reduce", "max_pool", "avg_pool", "resample"),
    *("elementwise", "copy", "concat", "pad", "gather", "foreach", "unknown", "collective"),
)
SHAPE_FEATURES = (
    *("cpu", "compiled", "backward", "fused_ops", "bytes", "intensity", "window", "window_alignment"),
    *("m", "n", "k", "repeats", "m_alignment", "n_alignment", "k_alignment", "misaligned", "n_padding", "m_padding"),
    *("channels_last", "width", "width_alignment", "channels", "channel_alignment", "stride", "pointwise_conv"),
    *("unvectorised", "strided", "transposing", "broadcast", "casts", "wide_elements", "in_place", "operands"),
    *("run_length", "extra_operand", "weight_share", "write_share", "atens_depthwise", "serial_steps", "alone"),
)
# These come after the device's features, since a stored predictor reads only as many as it knows.
LATER_FEATURES = ("exported", "built_engine", "epilogue", *VARIANT_FEATURES, "looped_launches")
# These run over a flat range. Their shape would only tell the network which model it is looking at.
_SHAPE_BLIND = ("elementwise", "copy", "foreach", "matmul")
_HALF_TYPES = ("float16", "bfloat16")
# Which of a device's peaks a kernel's arithmetic runs at.
UNITS = ("vector", "float32", "tf32", "float16", "bfloat16", "float64", "float8_e4m3fn")
_CONVOLUTIONS = ("conv", "grouped_conv")
CUDNN_OP_CLASSES = (*_CONVOLUTIONS, "recurrent")  # those of its kernels that tensor cores can run
LARGE_TILES = {"square_tiles": (128, 128), "wide_tiles": (128, 256)}  # of a product's result, as libraries cut it
QUANTITIES = (
    *("flops", "bytes", "weight_bytes", "hidden_bytes", "elements", "tiles", "launches", "serial_steps"),
    *LARGE_TILES,
)

# ATen gives these a thread for each output pixel, and that thread loops over the batch and the channels.
_LOOPS_OVER_PLANES = ("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d")
# Tensor cores want channels last, so cuDNN transposes on the way in and out. As shares of a convolution's traffic.
_TRANSPOSING_PASSES, _POINTWISE_TRANSPOSING_PASSES = 1.5, 0.3
_TILE = 64
_SPLIT_K = 1024  # libraries split a longer reduction when the result has few tiles
_SPLIT_KEYS = 256  # and attention shares out the keys when it has few queries
_STREAMED_BYTES = 8  # an engine loads weights in bulk: so many cost the issue of one element, whatever their type
_ELEMENTS_PER_BLOCK = 1024
_KEPT_IN_16_BITS = ("attention", "recurrent", "layer_norm", "group_norm", "softmax", "reduce", "gather", "unknown")

_NO_FEATURES = dict.fromkeys(SHAPE_FEATURES, 0.0)
_SCALAR = shared_operand((), (), "float32")
_FEATURES_START = 2 + len(QUANTITIES)
_FEATURES_END = _FEATURES_START + len(SHAPE_FEATURES)
_ROW_LENGTH = _FEATURES_END + len(LATER_FEATURES)
_pack_row = struct.Struct(f"{_ROW_LENGTH}d").pack
_bytes = attrgetter("bytes")


@lru_cache(maxsize=64)
def is_among(op_classes: tuple[str, ...]) -> NDArray[np.bool_]:
    """Return, for each of OP_CLASSES, whether it is one of these."""
    return np.array([op_class in op_classes for op_class in OP_CLASSES])


@dataclass(frozen=True)
class KernelTable:
    """One row for each distinct kernel of a schedule."""

    op_class: NDArray[np.intp]  # places in OP_CLASSES
    unit: NDArray[np.intp]  # places in UNITS
    quantities: NDArray[np.float64]  # columns as in QUANTITIES
    features: NDArray[np.float32]  # columns as in SHAPE_FEATURES
    later_features: NDArray[np.float32]  # columns as in LATER_FEATURES

    def in_int8(self) -> "KernelTable":
        """The table of a 16-bit step once it is quantised: half the traffic, and products at twice the rate."""
        is_narrowed = ~is_among(_KEPT_IN_16_BITS)[self.op_class]
        quantities = self.quantities.copy()
        for name in ("bytes", "weight_bytes"):
            quantities[is_narrowed, QUANTITIES.index(name)] /= 2
        quantities[is_narrowed & (self.unit != UNITS.index("vector")), QUANTITIES.index("flops")] /= 2
        return replace(self, quantities=quantities)

    def with_tf32(self, op_classes: tuple[str, ...]) -> "KernelTable":
        """The table with the float32 products of these op classes on the tensor cores."""
        is_chosen = is_among(op_classes)[self.op_class]
        is_moved = is_chosen & (self.unit == UNITS.index("float32"))
        return replace(self, unit=np.where(is_moved, UNITS.index("tf32"), self.unit))

    def with_tf32_transposes(self) -> "KernelTable":
        """The table with the layout changes of its TF32 convolutions, as 16-bit ones have them."""
        is_convolution = is_among(_CONVOLUTIONS)[self.op_class]
        is_channels_first = self.features[:, SHAPE_FEATURES.index("channels_last")] == 0
        transposes = is_convolution & is_channels_first & (self.unit == UNITS.index("tf32"))
        is_pointwise = self.features[:, SHAPE_FEATURES.index("pointwise_conv")] > 0
        passes = transposes * np.where(is_pointwise, _POINTWISE_TRANSPOSING_PASSES, _TRANSPOSING_PASSES)
        quantities = self.quantities.copy()
        quantities[:, QUANTITIES.index("hidden_bytes")] += passes * quantities[:, QUANTITIES.index("bytes")]
        return replace(self, quantities=quantities)


class _Setting(NamedTuple):
    """All that a kernel's row depends on besides the kernel."""

    runs_on_host: bool
    has_cuda_libraries: bool
    is_compiled: bool
    is_exported: bool
    is_built_engine: bool
    convs_channels_last: bool
    is_alone: bool  # a kernel that is timed alone finds its operands in the cache, and its output's memory ready

    @property
    def runs_atens_cuda_kernels(self) -> bool:
        return self.has_cuda_libraries and not (self.is_compiled or self.is_exported)


def build_kernel_table(schedule: Schedule, platform: Platform) -> KernelTable:
    """Return the quantities and the features of each of a schedule's distinct kernels."""
    setting = _Setting(
        platform.runs_on_host,
        platform.has_cuda_libraries,
        schedule.runtime.fuses_kernels or schedule.runtime.builds_engine,
        schedule.runtime.runs_exported_graph,
        schedule.runtime.builds_engine,
        schedule.convs_channels_last,
        len(schedule.kernel_of) == 1 and not schedule.runtime.is_engine,
    )
    packed = b"".join([_row(kernel, setting) for kernel in schedule.kernels])
    rows = np.frombuffer(packed).reshape(-1, _ROW_LENGTH)
    return KernelTable(
        rows[:, 0].astype(np.intp),
        rows[:, 1].astype(np.intp),
        rows[:, 2:_FEATURES_START].copy(),
        rows[:, _FEATURES_START:_FEATURES_END].astype(np.float32),
        rows[:, _FEATURES_END:].astype(np.float32),
    )


@lru_cache(maxsize=REMEMBERED)
def _row(kernel: Kernel, setting: _Setting) -> bytes:
    """Return the kernel's op class, unit, quantities and features, as doubles."""
    main = _main(kernel)
    weight_bytes = _weight_bytes(kernel)
    features = _NO_FEATURES.copy()
    _add_common_features(features, kernel, main, setting)
    if kernel.work.matrices:
        _add_contraction_features(features, kernel, setting)
    else:
        _add_memory_features(features, kernel, main, weight_bytes)
    quantities = _quantities(kernel, main, weight_bytes, features, setting)
    of_runtime = (setting.is_exported, setting.is_built_engine, _log(1 + kernel.epilogue_flops))
    op_class = OP_CLASSES.index(kernel.work.op_class)
    variant = variant_features(kernel.call, kernel.work, kernel.backward)
    later_features = (*of_runtime, *variant, _log(_looped_launches(kernel, setting)))
    return _pack_row(op_class, _unit(kernel, main), *quantities, *features.values(), *later_features)


def _looped_launches(kernel: Kernel, setting: _Setting) -> int:
    """ATen unfolds a batch of images with one launch for each."""
    is_looped = setting.runs_atens_cuda_kernels and kernel.call.kind == "im2col"
    return math.prod(kernel.call.inputs[0].shape[:-3]) if is_looped else 1


def _unit(kernel: Kernel, main: Operand) -> int:
    dtype = main.dtype
    if kernel.work.matrices is None or kernel.work.op_class == "depthwise_conv":
        return UNITS.index("float64" if dtype == "float64" else "vector")
    if dtype in UNITS:
        return UNITS.index(dtype)
    return UNITS.index("float16" if main.element_bytes == 1 else "float32")


def _main(kernel: Kernel) -> Operand:
    """The tensor whose shape and layout best describe the kernel."""
    call = kernel.call
    if kernel.work.op_class.endswith("conv"):
        return call.inputs[1 if call.kind.endswith("backward") else 0]
    if kernel.work.op_class in ("attention", "recurrent") or call.kind == "_engine_mm":
        return call.inputs[0]
    return max(call.inputs or call.outputs, key=_bytes, default=_SCALAR)


def _weight_bytes(kernel: Kernel) -> int:
    """Those that no earlier kernel left in the cache."""
    reads_requests_state = kernel.work.op_class == "attention" or kernel.call.kind == "_engine_pass"
    roles = ("parameter", "buffer") if reads_requests_state else ("parameter",)
    return min(kernel.work.bytes, sum([t.bytes for t in kernel.call.inputs if t.role in roles]))


def _quantities(
    kernel: Kernel, main: Operand, weight_bytes: int, features: dict[str, float], setting: _Setting
) -> list[float]:
    work = kernel.work
    elements = work.bytes / main.element_bytes
    tiles = elements / _ELEMENTS_PER_BLOCK
    large_tiles = [0] * len(LARGE_TILES)
    if work.matrices and work.op_class != "depthwise_conv":
        m, n, k, repeats = work.matrices
        across = 1 if work.op_class == "attention" else n
        large_tiles = [math.ceil(m / high) * math.ceil(across / wide) * repeats for high, wide in LARGE_TILES.values()]
        tiles = math.ceil(m / _TILE) * repeats
        if work.op_class != "attention":
            tiles *= math.ceil(n / _TILE) * math.ceil(k / _SPLIT_K)
        elif m <= _TILE:
            tiles *= math.ceil(n / _SPLIT_KEYS)
        if work.op_class == "recurrent":
            tiles //= repeats
    if kernel.call.kind == "_engine_mm":
        elements -= weight_bytes * (1 / main.element_bytes - 1 / _STREAMED_BYTES)
    # Passes over memory that the operator's own inputs and outputs do not show.
    hidden_bytes = 0.0
    on_tensor_cores = setting.has_cuda_libraries and main.dtype in _HALF_TYPES
    if work.op_class in _CONVOLUTIONS and on_tensor_cores and not features["channels_last"]:
        passes = _POINTWISE_TRANSPOSING_PASSES if features["pointwise_conv"] else _TRANSPOSING_PASSES
        hidden_bytes = work.bytes * passes
    serial_steps = 2 ** features["serial_steps"]
    traffic = (work.bytes, weight_bytes, hidden_bytes)
    flops = work.flops / rate_multiple(kernel.call)
    return [flops, *traffic, elements, max(1.0, tiles), work.launches, serial_steps, *large_tiles]


def _log(value: float) -> float:
    return math.log2(value) if value > 1 else 0.0


@lru_cache(maxsize=1024)
def _alignment(size: int) -> float:
    """The power of two that divides `size`, up to 128."""
    return min(7, (size & -size).bit_length() - 1) if size else 0


def _padding(size: int, tile: int) -> float:
    return math.log2(math.ceil(size / tile) * tile / size) if size else 0.0


def _add_common_features(features: dict[str, float], kernel: Kernel, main: Operand, setting: _Setting) -> None:
    call, work, shape = kernel.call, kernel.work, main.shape
    result = call.outputs[0] if call.outputs else main
    traffic = work.bytes or 1
    is_image = len(shape) >= 4
    features["cpu"] = setting.runs_on_host
    features["compiled"] = setting.is_compiled
    features["alone"] = setting.is_alone
    features["backward"] = kernel.backward
    features["fused_ops"] = _log(kernel.fused_ops)
    features["bytes"] = _log(work.bytes)
    features["intensity"] = _log(work.flops * main.element_bytes / traffic)
    features["window"] = _log(work.window)
    features["window_alignment"] = _alignment(work.window)
    is_laid_out_anew = setting.convs_channels_last or kernel.channels_last
    features["channels_last"] = is_image and (is_laid_out_anew or main.innermost == len(shape) - 1)
    features["strided"] = not main.is_dense
    features["run_length"] = min(12.0, _log(main.run_length))
    features["write_share"] = min(1.0, result.bytes / traffic)
    if shape and (work.op_class not in _SHAPE_BLIND or kernel.fused_ops > 1):
        features["width"] = _log(shape[-1])
        features["width_alignment"] = _alignment(shape[-1])
        if is_image:
            features["channels"] = _log(shape[1])
            features["channel_alignment"] = _alignment(shape[1])
    if call.kind in _LOOPS_OVER_PLANES and setting.runs_atens_cuda_kernels and not features["channels_last"]:
        features["serial_steps"] = _log(shape[0] * shape[1])
    if stride := call.attrs.get("stride"):
        features["stride"] = _log(stride[0] if isinstance(stride, tuple) else stride)


def _add_contraction_features(features: dict[str, float], kernel: Kernel, setting: _Setting) -> None:
    call, work = kernel.call, kernel.work
    assert work.matrices
    m, n, k, repeats = work.matrices
    is_conv, is_attention = work.op_class.endswith("conv"), work.op_class == "attention"
    is_backward = call.kind.endswith("backward")
    inner = k // work.window if is_conv else k
    features["m"] = _log(m)
    features["n"] = _log(n)
    features["k"] = _log(k)
    features["repeats"] = _log(repeats)
    features["n_alignment"] = _alignment(n)
    features["k_alignment"] = _alignment(inner)
    features["m_alignment"] = _alignment(m) if work.op_class in ("bmm", "attention") else 0
    features["misaligned"] = work.op_class != "depthwise_conv" and bool((inner | (0 if is_attention else n)) % 8)
    features["n_padding"] = _padding(n, _TILE)
    features["m_padding"] = _padding(m, 2 * _TILE)
    features["pointwise_conv"] = is_conv and work.window == 1
    # A bias, or for attention a mask.
    features["extra_operand"] = len(call.inputs) > (3 if is_attention else 2) and not is_backward
    features["wide_elements"] = setting.runs_on_host and call.inputs[0].element_bytes > 2
    if is_conv:
        weight = call.inputs[2 if is_backward else 1]
        features["weight_share"] = weight.bytes / (work.bytes or 1)
        if setting.has_cuda_libraries and not (features["channels_last"] or setting.is_exported):
            features["atens_depthwise"] = is_atens_depthwise(call, work)
        features["channels_last"] = features["channels_last"] or is_only_channels_last(weight)
    else:
        if work.op_class == "matmul":
            features["weight_share"] = min(1.0, call.inputs[-1].bytes / (work.bytes or 1))
        features["channels_last"] = features["channels"] = features["channel_alignment"] = 0
        features["transposing"] = not is_attention and call.inputs[-2].innermost != 1


def _add_memory_features(features: dict[str, float], kernel: Kernel, main: Operand, weight_bytes: int) -> None:
    call, work = kernel.call, kernel.work
    result = call.outputs[0] if call.outputs else main
    operands = [tensor for tensor in call.inputs[:4] if tensor.shape]
    is_flat = work.op_class in ("elementwise", "copy", "concat", "pad")
    for tensor in operands:
        if tensor.elements == result.elements:
            if tensor.innermost != result.innermost:
                features["transposing"] = True
            if tensor.element_bytes != result.element_bytes:
                features["casts"] = True
        if is_flat and tensor.bytes < result.elements * tensor.element_bytes:
            features["broadcast"] = True
        # ATen's fast elementwise kernel needs all operands dense and laid out alike.
        if is_flat and tensor.moving_strides != result.moving_strides:
            features["unvectorised"] = True
    if is_flat and not main.is_dense:
        features["unvectorised"] = True
    features["wide_elements"] = main.element_bytes > 2
    features["in_place"] = call.is_in_place or (bool(call.inputs) and not call.outputs and main is call.inputs[0])
    features["operands"] = _log(len(call.inputs))
    features["weight_share"] = weight_bytes / (work.bytes or 1)
    if work.op_class == "reduce":
        dims = call.attrs.get("dim", ())
        if isinstance(dims, int):
            dims = (dims,)
        reduced = {len(main.shape) - dim % max(1, len(main.shape)) for dim in dims}
        features["transposing"] = bool(reduced) and main.innermost not in reduced
