"""The kernels that real models run, as parameters of the built-in ones."""

import math
from functools import cache
from typing import Any

from forerun.collectors.mlir.subgraphs import subgraphs_of
from forerun.workloads.cache import graph_for
from forerun.workloads.formulas import Call, Work, call_of, work_of
from forerun.workloads.frontends import source_of
from forerun.workloads.frontends.builtin import PARAMETERS, PROGRAM, name_of
from forerun.workloads.settings import Settings, Target

_Found = tuple[str, dict[str, Any]]
_ROW_NORMS = {"native_layer_norm": "layer_norm", "_fused_rms_norm": "rms_norm", "_softmax": "softmax"}


@cache
def kernels_of(model: str) -> list[_Found]:
    """Each distinct kernel of one sample's inference that a built-in one can stand for, in order of appearance.

    Then each distinct run of operators that a program can.
    """
    graph = graph_for(source_of(model), Settings(), Target(), warn=lambda message: None)
    calls = (call_of(graph, op) for op in graph.ops)
    found = filter(None, (_as_builtin(call, work_of(call)) for call in calls if call.inputs))
    programs = {str(parameters): (PROGRAM, parameters) for parameters in subgraphs_of(graph)}
    return list(({name_of(*kernel): kernel for kernel in found} | programs).values())


def _as_builtin(call: Call, work: Work) -> _Found | None:
    shape = call.inputs[0].shape
    image = {"channels": shape[1], "size": shape[2]} if len(shape) == 4 and shape[2] == shape[3] else None
    rows = {"rows": math.prod(shape[:-1]), "width": shape[-1]} if shape else None
    if work.matrices and work.family in ("matmul", "bmm"):
        layout = "".join("n" if matrix.strides[-1] == 1 else "t" for matrix in call.inputs[-2:])
        return "kernel:gemm", work.matrices._asdict() | {"layout": layout}
    if call.kind == "convolution" and image and not call.attrs.get("transposed"):
        filters, _, window, _ = call.inputs[1].shape
        sliding = image | {"window": window, "stride": call.attrs["stride"][0]}
        if work.family == "depthwise_conv":
            return "kernel:depthwise", sliding
        return "kernel:conv", sliding | {"filters": filters, "groups": call.attrs["groups"]}
    if work.family == "attention":
        sizes = {"heads": shape[1], "tokens": shape[2], "head_size": shape[3], "kv_heads": call.inputs[1].shape[1]}
        return "kernel:attention", sizes | {"causal": int(bool(call.attrs.get("is_causal")))}
    if call.kind in _ROW_NORMS and rows:
        return "kernel:row_norm", rows | {"op": _ROW_NORMS[call.kind]}
    if work.family in ("batch_norm", "group_norm") and image:
        return "kernel:image_norm", image | {"op": work.family}
    if call.kind in PARAMETERS["kernel:elementwise"]["op"] and rows:  # type: ignore[operator]
        return "kernel:elementwise", rows | {"op": call.kind}
    return None
