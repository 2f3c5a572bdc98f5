"""The learned terms of a job. Each is a log factor on some of its parts, and applies where its name says."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictors.training.parts import ATTENTION_PARTS, KERNEL_PARTS, Part
from forerun.models.priors.training.streams import Floats
from forerun.workloads.core.stacks import CURRENT_TORCH, stack_version

_HALF_PRECISIONS = ("fp16", "bf16", "amp-fp16", "amp-bf16")
_FIRST_WITH_FLASH_ATTENTION_2 = (2, 2)  # of torch
OLD_ATTENTION = "attention before FlashAttention 2"
_FLASH, _HOPPER_AND_BLACKWELL = "_scaled_dot_product_flash_attention", (9, 10)
_FLASH_ON_HOPPER = "FlashAttention 2 on Hopper and Blackwell"
# Until a row has such a term. That kernel has none of those chips' own instructions, which cuDNN's uses.
_JUDGED_WEIGHTS = {_FLASH_ON_HOPPER: math.log(1.4)}
_MEASURED_SHARES = 8  # of a layer, at most
_SMALL_PARAMETERS, _FADING_DOUBLINGS = 1.4e9, 2
# How large a weight is expected to be. The kernels' predictor knows products well, and hosts hardly at all.
_SLIGHT, _MODEST, _LARGE = 0.04, 0.15, 0.7
_SPREADS = dict.fromkeys(KERNEL_PARTS, _SLIGHT) | {Part.ATTENTION_BACKWARD: _MODEST}
_SPREADS |= {Part.UNALIGNED_PRODUCT: _LARGE, Part.FLOAT8_PRODUCT: _MODEST}


class Term(NamedTuple):
    """A weight, and the parts that it acts on."""

    name: str
    parts: tuple[Part, ...]
    spread: float  # of the weight, before any row is seen
    amount: float = 1.0  # how often it counts


def is_like_the_rows(captured: CapturedStep) -> bool:
    """Whether a step trains a model of text in 16 bits on a GPU, as every measured job does."""
    step = captured.graph.step
    return bool(step.tokens) and step.precision in _HALF_PRECISIONS and captured.device.platform.has_cuda_libraries


def as_corrected(captured: CapturedStep) -> CapturedStep:
    """Return the step whose kernels the weights correct. What vision rows taught of older stacks has no part in it."""
    if captured.stack == CURRENT_TORCH:
        return captured
    return captured.moved(captured.device, replace(captured.settings, stack=CURRENT_TORCH))


def list_terms(captured: CapturedStep, corrects_kernels: bool) -> Iterator[Term]:
    """Yield the terms that apply to a step."""
    layout = captured.settings.layout
    yield from (_of_part(part, _MODEST) for part in (Part.LAYER_LINK, Part.NETWORK))
    yield _of_part(Part.OVERLAP, _LARGE)
    # Every collective waits for the slowest GPU, and more nodes hold a slower one.
    yield Term("each doubling of the nodes", KERNEL_PARTS, _SLIGHT, math.log2(layout.nodes))
    yield Term(
        "each further share of a layer", (Part.HOST,), _SLIGHT, min(layout.tensor_parallel, _MEASURED_SHARES) - 1
    )
    if corrects_kernels:
        yield from _kernel_terms(captured)


def _kernel_terms(captured: CapturedStep) -> Iterator[Term]:
    runtime = captured.settings.runs_under
    on_chip = f" on capability {captured.device.compute_capability}"
    yield from (_of_part(part, spread) for part, spread in _SPREADS.items())
    yield Term(f"kernels{on_chip}", KERNEL_PARTS, _MODEST)
    yield Term(f"kernels on {captured.device.name}", KERNEL_PARTS, _SLIGHT)
    yield Term("all attention", ATTENTION_PARTS, 2 * _MODEST)
    yield Term(f"attention{on_chip}", ATTENTION_PARTS, _MODEST)
    if has_old_attention(captured):
        yield Term(OLD_ATTENTION, ATTENTION_PARTS, _LARGE)
    elif (captured.device.capability or (0, 0))[0] in _HOPPER_AND_BLACKWELL and _FLASH in captured.operators.kinds:
        yield Term(_FLASH_ON_HOPPER, ATTENTION_PARTS, _LARGE)
    yield _of_part(Part.OTHER, _SLIGHT, f" under {runtime.name}")
    yield _of_part(Part.HOST, _LARGE if runtime.keeps_master_weights else _MODEST, f" under {runtime.name}")
    if runtime.keeps_master_weights:
        yield _of_part(Part.STALL, _LARGE)
        # The only rows of this runtime are quicker than full recomputation could be at the chip's peak. So what they
        # teach of its kernels is kept to steps like theirs.
        name = f"small checkpointed models under {runtime.name}{on_chip}"
        yield Term(name, KERNEL_PARTS, _LARGE, likeness_to_megatron_rows(captured))


def has_old_attention(captured: CapturedStep) -> bool:
    """Whether the step's stack is from before FlashAttention 2."""
    return stack_version(captured.stack) < _FIRST_WITH_FLASH_ATTENTION_2


def likeness_to_megatron_rows(captured: CapturedStep) -> float:
    """Return 1 for a small model with checkpointing, and down to 0 for a model that is larger or has none."""
    doublings = math.log2(max(1.0, captured.graph.step.parameters / _SMALL_PARAMETERS))
    return captured.settings.checkpointing * max(0.0, 1 - doublings / _FADING_DOUBLINGS)


def _of_part(part: Part, spread: float, where: str = "") -> Term:
    return Term(part.name.lower() + where, (part,), spread)


def term_matrix(terms: list[Term]) -> Floats:
    """Return how often each term (columns) counts on each `Part` (rows)."""
    return np.array([[term.amount * (part in term.parts) for term in terms] for part in Part])


def part_factors(terms: list[Term], weights: Mapping[str, float]) -> Floats:
    """Return the factor on each `Part`. A term that no row had counts for nothing, unless it is judged."""
    weights = {**_JUDGED_WEIGHTS, **weights}
    matrix = term_matrix(terms)
    factors: Floats = np.exp(matrix @ [weights.get(term.name, 0.0) for term in terms])
    factors[Part.STALL] *= matrix[Part.STALL].any()  # a step has none unless a term says so
    return factors
