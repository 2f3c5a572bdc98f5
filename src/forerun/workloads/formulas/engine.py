"""The kernels that `generation.engine` builds."""

import math

from forerun.workloads.formulas.registry import Call, Matrices, Work, formula


@formula("_engine_mm")
def product(call: Call) -> Work:
    """The weights may be a stack of experts', which share the rows out."""
    rows, k = call.inputs[0].shape
    *stack, n, _ = call.inputs[1].shape
    matrices = Matrices(-(-rows // math.prod(stack)), n, k, math.prod(stack))
    return Work("bmm" if stack else "matmul", 2 * rows * n * k, call.bytes, matrices=matrices)


@formula("_paged_attention")
def paged_attention(call: Call) -> Work:
    """The query heads that share a key head are one product's rows. Requests count as if of one length."""
    queries, heads, head_size = call.inputs[0].shape
    keys, kv_heads, _ = call.inputs[1].shape
    requests = call.attrs["requests"]
    pairs = call.attrs["pairs"]
    rows = -(-queries // requests) * (heads // kv_heads)
    matrices = Matrices(rows, -(-keys // requests), head_size, requests * kv_heads)
    return Work("attention", 4 * heads * pairs * head_size, call.bytes, matrices=matrices, window=-(-pairs // queries))


@formula("_engine_pass")
def fused_pass(call: Call) -> Work:
    """A pass over a recurrent state says how much arithmetic that takes."""
    return Work("elementwise", 2 * call.inputs[0].elements + call.attrs.get("flops", 0), call.bytes)


@formula("all_reduce")
def all_reduce(call: Call) -> Work:
    """The bytes are those that each device sends round a ring."""
    devices = call.attrs["devices"]
    return Work("collective", bytes=2 * call.inputs[0].bytes * (devices - 1) // devices, window=devices)


@formula("all_gather reduce_scatter")
def half_of_all_reduce(call: Call) -> Work:
    """Each device sends all of the whole message but one share."""
    devices = call.attrs["devices"]
    whole_bytes = max(call.inputs[0].bytes, call.outputs[0].bytes)
    return Work("collective", bytes=whole_bytes * (devices - 1) // devices, window=devices)
