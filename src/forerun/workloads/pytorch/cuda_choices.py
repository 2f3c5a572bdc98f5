"""The choices that PyTorch makes above the dispatcher for CUDA tensors, made for `meta` tensors.

These kernels sit under the autocast key of a backend (IPU) that no longer uses it. A key only fires in a
thread that switches it on, so outside a capture, and in other threads, they do nothing.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.settings import FLASH_ATTENTION
from forerun.workloads.pytorch import autocast, shapes

aten = torch.ops.aten
_KEY = torch._C.DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_KEY_SET = torch._C.DispatchKeySet(_KEY)
_HALF = (torch.float16, torch.bfloat16)
_active = threading.local()


@contextmanager
def cuda_dispatch(dispatch_config: DispatchConfig, casts: autocast.Casts) -> Iterator[None]:
    """Inside the context, this thread's `meta` tensors take the device's kernels and autocast's casts."""
    _register()
    _active.dispatch_config = dispatch_config
    _active.casts = casts
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY), torch._C._SetExcludeDispatchKeyGuard(_KEY, False):
            yield
    finally:
        del _active.dispatch_config, _active.casts


@cache
def _register() -> tuple[torch.library.Library, ...]:
    """The libraries must stay alive for their kernels to stay registered."""
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, _KEY.name)
    library = torch.library.Library("aten", "IMPL")
    for name in autocast.POLICIES.keys() | _CHOICES.keys():
        packet, _, overload = name.partition(".")
        func = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, partial(_dispatch, func, autocast.POLICIES.get(name), _CHOICES.get(name)), _KEY.name)
    return everything, library


def _dispatch(func: Any, policy: autocast.Policy | None, choice: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_KEY_SET), torch._C.DisableTorchFunction():
        if policy and _active.casts.apply_now():
            args, kwargs = policy(_active.casts, args, kwargs)
        if choice and args[0].is_meta and (result := choice(_active.dispatch_config, *args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


def _needs_gradient(*tensors: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _attention_kernel(
    dispatch_config: DispatchConfig,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    dropout: float,
) -> str | None:
    """The first fused kernel that takes these inputs, after ATen's `sdp_utils.cpp`."""
    if any(tensor.dim() != 4 or tensor.stride(-1) != 1 for tensor in (query, key, value)):
        return None
    head_size = query.shape[-1]
    value_size = value.shape[-1]
    half = query.dtype in _HALF
    aligned = (head_size | value_size) % (8 if half else 4) == 0
    learned_mask = mask is not None and _needs_gradient(mask)
    heads_suit = query.shape[1] == key.shape[1] or (
        dispatch_config.efficient_takes_groups and key.shape[1] == value.shape[1]
    )
    takes = {
        "cudnn": not learned_mask and half and aligned and max(head_size, value_size) <= 128,
        "flash": half and mask is None and head_size == value_size <= 256,
        FLASH_ATTENTION: half and head_size == value_size <= 256 and (mask is None or _is_window(mask)),
        "efficient": aligned and heads_suit and query.dtype != torch.float64,
        "cpu": head_size == value_size and not (dropout or learned_mask),
    }
    cuda = torch.backends.cuda  # `sdpa_kernel` sets these
    allowed: dict[str, Any] = {"cudnn": cuda.cudnn_sdp_enabled, "efficient": cuda.mem_efficient_sdp_enabled}
    usable = (k for k in dispatch_config.attention_kernels if takes[k] and allowed.get(k, cuda.flash_sdp_enabled)())
    return next(usable, None)


def _is_window(mask: torch.Tensor) -> bool:
    """Whether a mask may be a sliding window's, which transformers gives FlashAttention as a number."""
    return mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1] == 1 and mask.shape[2] == mask.shape[3]


def _attention(
    dispatch_config: DispatchConfig,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(f"queries {tuple(query.shape)} do not fit keys {tuple(key.shape)}")
    if enable_gqa and query.shape[-3] % key.shape[-3]:
        raise ValueError(f"{key.shape[-3]} key heads do not divide {query.shape[-3]} query heads")
    if not dispatch_config.attention_kernels:
        with choosing_again():
            return plain_attention(query, key, value, mask, dropout, is_causal, scale, enable_gqa)
    kernel = _attention_kernel(dispatch_config, query, key, value, mask, dropout)
    if kernel is None:
        if dispatch_config.fallback_in_fp32:
            return None  # PyTorch's own fallback, which is what CUDA runs too
        return plain_attention(query, key * 1.0, value, mask, dropout, is_causal, scale, enable_gqa)  # it scales both
    if kernel == FLASH_ATTENTION:
        kernel, is_causal, mask = "flash", is_causal or mask is not None, None
    if mask is not None:
        if mask.dtype == torch.bool:
            zero = torch.scalar_tensor(0.0, dtype=query.dtype, device=shapes.META)
            mask = torch.where(mask, zero, -math.inf)
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    if kernel == "flash":
        head_size = query.shape[-1]
        if padding := -head_size % 8:
            query, key, value = (torch.constant_pad_nd(t, (0, padding)) for t in (query, key, value))
        result = aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal, scale=scale)[0]
        return result[..., :head_size] if padding else result
    if kernel == "cpu":
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, dropout, is_causal, attn_mask=mask, scale=scale)[0]
    fused = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    return fused(query, key, value, mask, _needs_gradient(query, key, value), dropout, is_causal, scale=scale)[0]


def plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Attention as models spell it out when they do not use the fused operator, whose arguments these are."""
    mask = attn_mask
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], dim=-3) for t in (key, value))
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.transpose(-2, -1)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch.dropout(scores.softmax(-1), dropout_p, True) @ value


def choosing_again() -> Any:
    """Let the operators inside a kernel go through these choices too."""
    return torch._C._SetExcludeDispatchKeyGuard(_KEY, False)


def _dropout(dispatch_config: DispatchConfig, tensor: torch.Tensor, probability: float, train: bool) -> Any:
    if dispatch_config.has_gpu_kernels and train and 0 < probability < 1 and tensor.numel():
        return torch.native_dropout(tensor, probability, True)[0]
    return None


def _batch_norm(dispatch_config: DispatchConfig, image: torch.Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, training, momentum, epsilon, use_cudnn = rest
    if not dispatch_config.has_cudnn or not use_cudnn or weight is None or bias is None or image.dim() < 3:
        return None
    if image.dtype == torch.bfloat16 or weight.dtype != torch.float32:
        return None
    layout = torch.channels_last if image.dim() == 4 else torch.channels_last_3d
    image = image.contiguous(memory_format=layout if shapes.suggests_channels_last(image) else torch.contiguous_format)
    return torch.cudnn_batch_norm(image, weight, bias, mean, variance, training, momentum, epsilon)[0]


def _instance_norm(dispatch_config: DispatchConfig, *args: Any) -> Any:
    with choosing_again():  # it is batch norm inside
        return aten.instance_norm.default.decompose(*args)


def _rms_norm(
    dispatch_config: DispatchConfig, rows: torch.Tensor, shape: list[int], weight: Any = None, eps: Any = None
) -> Any:
    if not dispatch_config.has_gpu_kernels or (weight is not None and weight.dtype != rows.dtype):
        return None
    return _FusedRmsNorm.apply(rows, shape, weight, eps)


class _FusedRmsNorm(torch.autograd.Function):
    """Calls the fused operators directly: for `meta`, autograd would take them apart."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, shape: list[int], weight: Any, eps: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result, scale = aten._fused_rms_norm(rows, shape, weight, eps)
        context.save_for_backward(rows, scale, weight)
        context.shape = shape
        return result

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        rows, scale, weight = context.saved_tensors
        wanted = [True, context.needs_input_grad[2]]
        of_rows, of_weight = aten._fused_rms_norm_backward(gradients[0], rows, context.shape, scale, weight, wanted)
        return of_rows, None, of_weight, None


def _mish_backward(dispatch_config: DispatchConfig, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():  # for `meta`, autograd would take it apart
        return None if torch.is_grad_enabled() else aten.mish_backward(*args)


def _softmax(fused: Any, dispatch_config: DispatchConfig, scores: torch.Tensor, dim: int, dtype: Any = None) -> Any:
    if dispatch_config.has_gpu_kernels and scores.dtype == torch.float16 and dtype == torch.float32:
        return fused(scores, dim, True)  # converts as it goes, with no separate cast
    return None


def _cross_entropy(dispatch_config: DispatchConfig, *args: Any) -> Any:
    with choosing_again():  # autocast acts on the softmax and the loss inside
        return aten.cross_entropy_loss.default.decompose(*args)


def _recurrent(mode: int, packed: bool, dispatch_config: DispatchConfig, sequence: torch.Tensor, *args: Any) -> Any:
    """cuDNN's RNN. It stands in for oneDNN's on CPUs and for Metal's, which are one fused call too."""
    batch_sizes = args[0].tolist() if packed else []
    state, weights, _, layers, dropout, train, bidirectional, *rest = args[1:] if packed else args
    hidden, cell = state if isinstance(state, list) else (state, None)
    if _active.casts.apply_now():
        # cuDNN's autocast rule is fp16 whichever type was asked for.
        sequence, hidden, *weights = (t.to(torch.float16) for t in (sequence, hidden, *weights))
        cell = None if cell is None else cell.to(torch.float16)
    size = (hidden if cell is None else cell).shape[-1]
    projection = hidden.shape[-1] if hidden.shape[-1] != size else 0
    per_stack = len(weights) // (layers * (2 if bidirectional else 1))
    flat = shapes.empty((0,), sequence.dtype)
    output, last_hidden, last_cell, *_ = torch._cudnn_rnn(
        *(sequence, weights, per_stack, flat, hidden, cell, mode, size, projection, layers),
        *(bool(rest and rest[0]), dropout, train, bidirectional, batch_sizes, None),
    )
    return (output, last_hidden) if cell is None else (output, last_hidden, last_cell)


def _one_hot(dispatch_config: DispatchConfig, indices: torch.Tensor, classes: int = -1) -> Any:
    if classes < 0:
        classes = int(indices.max()) + 1
    zeros = torch.zeros((*indices.shape, classes), dtype=torch.int64, device=shapes.META)
    return zeros.scatter_(-1, indices.unsqueeze(-1), 1)


_CHOICES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "rms_norm": _rms_norm,
    "softmax.int": partial(_softmax, aten._softmax),
    "log_softmax.int": partial(_softmax, aten._log_softmax),
    "cross_entropy_loss": _cross_entropy,
    "one_hot": _one_hot,
    "mish_backward": _mish_backward,
    **{
        f"{name}.{overload}": partial(_recurrent, mode, overload == "data")
        for mode, name in enumerate(("rnn_relu", "rnn_tanh", "lstm", "gru"))
        for overload in ("input", "data")
    },
}
