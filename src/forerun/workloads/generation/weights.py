"""Quantised weights: what a config asks for, what they take, and an eager graph that multiplies by them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from forerun.workloads.engine import DTYPES, EngineKernels, experts_touched
from forerun.workloads.graph import ELEMENT_BYTES, Graph, Op
from forerun.workloads.settings import WEIGHT_BITS

_EXEMPTIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules")
_SCALE_BITS = 20 / 128  # a 16-bit scale and a zero point for each 128 weights


def stored_bytes(weights: int, precision: str, bits: int | None) -> int:
    return round(weights * (bits + _SCALE_BITS) / 8) if bits else weights * ELEMENT_BYTES[DTYPES[precision]]


def settings_in(quantisation: Any) -> dict[str, Any]:
    """The settings nearest to a `quantization_config`; none if it is of an unknown kind."""
    if not isinstance(quantisation, Mapping):
        return {}
    method, bits = str(quantisation.get("quant_method")), quantisation.get("bits")
    if method.endswith("fp8"):
        return {"precision": "fp8"}
    groups = quantisation.get("config_groups")  # compressed-tensors
    if isinstance(groups, Mapping) and len(groups) == 1 and isinstance(group := next(iter(groups.values())), Mapping):
        weights = group["weights"] if isinstance(group.get("weights"), Mapping) else {}
        bits = weights.get("num_bits")
        if group.get("input_activations") and (weights.get("type"), bits) == ("float", 8):
            return {"precision": "fp8"}
    if method == "mxfp4" or quantisation.get("load_in_4bit") or quantisation.get("load_in_8bit"):
        bits = 8 if quantisation.get("load_in_8bit") else 4
    return {"weight_bits": int(bits)} if bits in WEIGHT_BITS else {}


def left_out_by(quantisation: Any) -> Callable[[str], bool]:
    """Whether a `quantization_config` keeps the module of this name unquantised."""
    lists = [quantisation.get(key) for key in _EXEMPTIONS] if isinstance(quantisation, Mapping) else []
    names = [str(name) for each in lists if isinstance(each, list) for name in each]
    # A user's regular expression is never run: only its commonest parts are understood.
    patterns = [
        name[3:].rstrip("$").replace(".*", "*").replace("\\", "") if name.startswith("re:") else name for name in names
    ]
    return lambda module: any(fnmatchcase(f".{module.partition('+')[0]}.", f"*.{each}.*") for each in patterns)


def narrowed(graph: Graph, precision: str, bits: int | None, is_left_out: Callable[[str], bool]) -> Graph:
    """An eager graph whose products with weights are an engine's. The output layer and routers stay as they are."""
    tensors, ops, storages = list(graph.tensors), list(graph.ops), list(graph.storages)
    products = [(place, found) for place, op in enumerate(ops) if (found := _weight_of(graph, op)) is not None]
    expert_counts = {tensors[index].shape[0] for _, index in products if len(tensors[index].shape) == 3}
    head = tensors[products[-1][1]].storage if products else None
    for place, index in products:
        op, weight, kernels = ops[place], graph.tensors[index], EngineKernels(precision)
        *stack, inputs, outputs = weight.shape
        if weight.storage == head or (not stack and (outputs in expert_counts or is_left_out(op.module))):
            continue
        rows = tensors[op.outputs[0]].shape[0]
        kernels.linear(rows, outputs, inputs, bits)
        operand, narrow = kernels.tensors[:2]
        if stack:
            touched = experts_touched(rows, stack[0], 1)
            narrow = narrow._replace(shape=(touched, *narrow.shape), strides=(narrow.elements, *narrow.strides))
        source = tensors[op.inputs[op.inputs.index(index) - 1]]
        tensors += [operand._replace(storage=source.storage), narrow._replace(storage=weight.storage)]
        ops[place] = op._replace(kind="_engine_mm", inputs=(len(tensors) - 2, len(tensors) - 1), attrs=())
        whole = graph.storages[weight.storage]
        storages[weight.storage] = whole._replace(
            bytes=stored_bytes(whole.bytes // weight.element_bytes, precision, bits)
        )
    weight_bytes = sum(storage.bytes for storage in storages if storage.role == "parameter")
    step = replace(graph.step, precision=precision, parameter_bytes=weight_bytes)
    return replace(graph, tensors=tuple(tensors), ops=tuple(ops), storages=tuple(storages), step=step)


def _weight_of(graph: Graph, op: Op) -> int | None:
    place = {"mm": 1, "addmm": 2, "_grouped_mm": 1}.get(op.kind)
    return op.inputs[place] if place and graph.tensors[op.inputs[place]].role == "parameter" else None
