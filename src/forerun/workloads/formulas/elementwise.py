"""Operators that work on each element alone."""

from forerun.workloads.formulas.registry import Call, Work, formula, total_bytes

# A multi-tensor kernel takes a table of this many tensors at most (MultiTensorApply.cuh, two lists).
_TENSORS_PER_FOREACH_LAUNCH = 64


@formula("""
    abs add addcdiv addcmul addr angle bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor __lshift__ __rshift__ bucketize ceil clamp clamp_max clamp_min complex
    conj_physical copysign deg2rad div eq floor floor_divide fmax fmin fmod frac ge gt hardshrink
    hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward heaviside huber_loss huber_loss_backward isin isinf isnan isneginf isposinf le
    leaky_relu leaky_relu_backward lerp linalg_cross logical_and logical_not logical_or logical_xor lt
    masked_fill maximum minimum mse_loss mse_loss_backward mul nan_to_num native_dropout_backward ne neg
    _prelu_kernel _prelu_kernel_backward rad2deg reciprocal relu remainder round rsub searchsorted sgn
    sigmoid_backward sign signbit smooth_l1_loss smooth_l1_loss_backward softshrink softshrink_backward
    sub tanh_backward threshold threshold_backward tril triu trunc where
    _thnn_fused_lstm_cell _thnn_fused_gru_cell
""")
def arithmetic(call: Call) -> Work:
    return Work("elementwise", max(tensor.elements for tensor in call.inputs + call.outputs), call.bytes)


@formula("""
    acos acosh asin asinh atan atan2 atanh binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu cos cosh digamma elu elu_backward erf erfc erfinv exp exp2 expm1
    gelu gelu_backward glu glu_backward hypot lgamma log log10 log1p log2 log_sigmoid_backward
    log_sigmoid_forward logaddexp logit mish mish_backward native_dropout polar pow rrelu_with_noise rsqrt
    sigmoid silu silu_backward sin sinc sinh softplus softplus_backward sqrt tan tanh xlogy
""")
def transcendental(call: Call) -> Work:
    return Work("elementwise", 8 * call.outputs[0].elements, call.bytes)


@formula("""
    arange bernoulli exponential eye fill full full_like hann_window linspace logspace new_full new_ones
    new_zeros normal ones ones_like rand rand_like randint randint_like randn randn_like random randperm
    scalar_tensor tril_indices triu_indices uniform zero zeros zeros_like
""")
def fill(call: Call) -> Work:
    return Work("elementwise", bytes=total_bytes(call.outputs))


def foreach(call: Call) -> Work:
    """One operation over a list of tensors, as optimisers use."""
    launches = max(1, -(-len(call.outputs) // _TENSORS_PER_FOREACH_LAUNCH))
    return Work("foreach", sum(tensor.elements for tensor in call.outputs), call.bytes, launches)


@formula("_quantise _dequantise _fused_cross_entropy")
def library_pass(call: Call) -> Work:
    """The one pass that a library's own kernel makes over a tensor, in a graph that `workloads.training` changed."""
    return Work("elementwise", 2 * call.outputs[0].elements, call.bytes)
