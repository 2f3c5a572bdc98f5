"""The learned terms of a job. Each is a log factor on some of its parts, and applies where its name says."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictors.training.parts import ATTENTION_PARTS, KERNEL_PARTS, Part
from forerun.models.predictors.training.planning import MEASURED_SHARES
from forerun.models.priors.training.streams import Floats
from forerun.workloads.core.stacks import stack_version

_HALF_PRECISIONS = ("fp16", "bf16", "amp-fp16", "amp-bf16")
_FIRST_WITH_FLASH_ATTENTION_2 = (2, 2)  # of torch


class Term(NamedTuple):
    """A weight, and how often it counts on each of these parts."""

    name: str
    parts: tuple[Part, ...]
    amount: float = 1.0


def is_like_the_rows(captured: CapturedStep) -> bool:
    """Whether a step trains a model of text in 16 bits on a GPU, as every measured job does."""
    step = captured.graph.step
    return bool(step.tokens) and step.precision in _HALF_PRECISIONS and captured.device.platform.has_cuda_libraries


def list_terms(captured: CapturedStep, corrects_kernels: bool) -> Iterator[Term]:
    """Yield the terms that apply to a step."""
    layout = captured.settings.layout
    yield from map(_of_part, (Part.LAYER_LINK, Part.SKEW, Part.NETWORK, Part.OVERLAP))
    # Every collective waits for the slowest GPU, and more nodes hold a slower one.
    yield Term("each doubling of the nodes", KERNEL_PARTS, math.log2(layout.nodes))
    yield Term("each further share of a layer", (Part.HOST,), min(layout.tensor_parallel, MEASURED_SHARES) - 1)
    if not corrects_kernels:
        return
    on_chip = f" on capability {captured.device.compute_capability}"
    yield from map(_of_part, KERNEL_PARTS)
    yield from (_of_part(part, on_chip) for part in KERNEL_PARTS)
    yield Term(f"kernels on {captured.device.name}", KERNEL_PARTS)
    # Every runtime leaves products and attention to the same libraries.
    under_runtime = f" under {captured.settings.runtime}"
    yield from (_of_part(part, under_runtime) for part in (Part.BATCHED_PRODUCT, Part.OTHER, Part.OPTIMIZER, Part.HOST))
    if stack_version(captured.stack) < _FIRST_WITH_FLASH_ATTENTION_2:
        yield Term("attention before FlashAttention 2", ATTENTION_PARTS)


def _of_part(part: Part, where: str = "") -> Term:
    return Term(part.name.lower() + where, (part,))


def term_matrix(terms: list[Term]) -> Floats:
    """Return how often each term (columns) counts on each `Part` (rows)."""
    return np.array([[term.amount * (part in term.parts) for term in terms] for part in Part])


def part_factors(terms: list[Term], weights: Mapping[str, float]) -> Floats:
    """Return the factor on each `Part`. A term that no row had counts for nothing."""
    factors: Floats = np.exp(term_matrix(terms) @ [weights.get(term.name, 0.0) for term in terms])
    return factors
