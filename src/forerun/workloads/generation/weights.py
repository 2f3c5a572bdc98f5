"""The weights that an engine holds on each GPU: how each stage's are quantised, and what they all take."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from forerun.workloads.core.generation import EXPERT_STAGES, WEIGHT_STAGES, Generation, Stage
from forerun.workloads.core.graph import ELEMENT_BYTES, Graph, Step
from forerun.workloads.core.weight_formats import WIDE_BITS, Narrowing
from forerun.workloads.generation.dataflow import Part
from forerun.workloads.generation.engine import DTYPES
from forerun.workloads.generation.pipeline import stages_by_gpu
from forerun.workloads.generation.staging import parts_by_stage
from forerun.workloads.quantisation.declaration import EMBEDDING
from forerun.workloads.quantisation.plan import NarrowWeight, Plan

_MATRICES = {"experts": 3, "ungated_experts": 2}  # the way up, the way down and any gate
# vLLM's Marlin and TensorRT-LLM kernels pad MXFP4 experts to multiples of these. Its other kernels pad less.
_MXFP4_WIDTH_TILE = 256
_MXFP4_INNER_TILE = 128


def element_bytes(precision: str) -> int:
    """Return the bytes of an activation, and of a weight that is not quantised."""
    return 2 if precision == "fp8" else ELEMENT_BYTES[DTYPES[precision]]


def as_stored(generation: Generation, parts: list[Part], plan: Plan) -> Generation:
    """Return the generation with each stage quantised as the checkpoint's layers in it are."""
    narrow = _narrow_by_stage(parts, plan)
    stages = []
    narrowings = {}
    groups = parts_by_stage(parts)
    for stage in generation.stages:
        if stage.kind in WEIGHT_STAGES:
            elements = sum(_elements(part.kind, part.sizes) for part in groups[stage.module])
            narrowing = _padded(_mean(narrow[stage.module], elements), stage, narrow[stage.module])
            if stage.kind not in EXPERT_STAGES:
                stage = stage._replace(kind="linear" if narrow[stage.module] else "plain_linear")
            if stage.kind != "plain_linear":
                narrowings[stage.module] = narrowing
        stages.append(stage)
    return replace(generation, stages=tuple(stages), narrowings=tuple(narrowings.items()))


def uneven_stages(parts: list[Part], plan: Plan) -> list[str]:
    """Return the modules of those stages whose layers are not all in one format."""
    groups = parts_by_stage(parts)
    uneven = []
    for module, narrow in _narrow_by_stage(parts, plan).items():
        formats = {stored for each in narrow for stored in each.formats}
        elements = sum(_elements(part.kind, part.sizes) for part in groups[module])
        if len(formats) > 1 or 0 < sum(each.weight.elements for each in narrow) < elements:
            uneven.append(module)
    return uneven


def _narrow_by_stage(parts: list[Part], plan: Plan) -> Mapping[str, list[NarrowWeight]]:
    by_module = defaultdict(list)
    for each in plan.narrow:
        by_module[each.weight.module].append(each)
    groups = parts_by_stage(parts)
    return {name: [each for part in group for each in by_module[part.module]] for name, group in groups.items()}


def _elements(kind: str, sizes: tuple[int, ...]) -> int:
    """Count the weights of a linear or of experts, as a part or as a stage."""
    return _MATRICES[kind] * math.prod(sizes[:3]) if kind in EXPERT_STAGES else math.prod(sizes)


def _mean(narrow: list[NarrowWeight], elements: int) -> Narrowing:
    """Return the mean narrowing of a stage's `elements`. Those that are not in `narrow` are wide."""
    wide_elements = max(0, elements - sum(each.weight.elements for each in narrow))
    bits = sum(each.weight.elements * each.narrowing.bits for each in narrow) + wide_elements * WIDE_BITS
    operands = {each.narrowing.operands for each in narrow}
    is_even = len(operands) == 1 and not wide_elements
    return Narrowing(bits / elements, operands.pop() if is_even else None)


def _padded(narrowing: Narrowing, stage: Stage, narrow: list[NarrowWeight]) -> Narrowing:
    if stage.kind not in EXPERT_STAGES or not any(each.is_padded for each in narrow):
        return narrowing
    width, inner = stage.sizes[:2]
    padded = _rounded_up(width, _MXFP4_WIDTH_TILE) * _rounded_up(inner, _MXFP4_INNER_TILE)
    return narrowing._replace(bits=narrowing.bits * padded / (width * inner))


def _rounded_up(size: int, tile: int) -> int:
    return math.ceil(size / tile) * tile


def weight_bytes(captured: Graph, parts: list[Part], generation: Generation, step: Step, plan: Plan) -> int:
    """Return the size of the fullest GPU's weights.

    What no stage multiplies by, such as a norm or a vision encoder, is whole on each.
    """
    wide_bits = 8 * element_bytes(step.precision)
    elements = {t.storage: captured.storages[t.storage].bytes // t.element_bytes for t in captured.tensors}
    multiplied = {storage for part in parts if part.kind != "embedding" for storage in part.weights}
    looked_up = sum(elements[storage] for storage in {s for part in parts for s in part.weights} - multiplied)
    whole = step.parameters - sum(elements[storage] for storage in multiplied) - looked_up
    if generation.pipeline_stages > 1:  # an embedding that is tied to the output layer is at both ends
        looked_up = sum(elements[storage] for part in parts if part.kind == "embedding" for storage in part.weights)
    kinds = {part.module: part.kind for part in parts if part.weights}
    found = []
    for place, stages in enumerate(stages_by_gpu(generation.stages)):
        embeds = place == 0
        bits: float = (whole + (looked_up // generation.devices if embeds else 0)) * wide_bits
        for stage in stages:
            if stage.kind in WEIGHT_STAGES:
                narrowing = generation.narrowing(stage, step.precision)
                bits += _elements(stage.kind, stage.sizes) * (narrowing.bits if narrowing else wide_bits)
        for weight, narrowing, _ in plan.narrow:
            saved_bits = weight.elements * (wide_bits - narrowing.bits)
            if weight.module not in kinds:
                bits -= saved_bits
            elif weight.kind == EMBEDDING and embeds:
                bits -= saved_bits / generation.devices
        found.append(round(bits / 8))
    return max(found)
