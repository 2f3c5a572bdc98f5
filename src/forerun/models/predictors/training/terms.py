"""The learned terms of a job. Each is a log factor on some of its parts, and applies where its name says."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictors.training.parts import KERNEL_PARTS, Part
from forerun.models.priors.training.streams import Floats

_HALF_PRECISIONS = ("fp16", "bf16", "amp-fp16", "amp-bf16")
_MEASURED_SHARES = 8  # of a layer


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
    for part in (Part.LAYER_LINK, Part.NETWORK, Part.OVERLAP):
        yield Term(part.name.lower(), (part,))
    # Every collective waits for the slowest GPU, and more nodes hold a slower one.
    yield Term("each doubling of the nodes", KERNEL_PARTS, math.log2(layout.nodes))
    yield Term("each further share of a layer", (Part.HOST,), min(layout.tensor_parallel, _MEASURED_SHARES) - 1)
    if not corrects_kernels:
        return
    runtime = captured.settings.runtime
    chip = f"capability {captured.device.compute_capability}"
    yield Term(f"host under {runtime}", (Part.HOST,))
    yield Term(f"kernels under {runtime}", KERNEL_PARTS)
    yield Term(f"kernels on {chip}", KERNEL_PARTS)
    for part in KERNEL_PARTS:
        yield Term(part.name.lower(), (part,))
        yield Term(f"{part.name.lower()} under {runtime}", (part,))
        yield Term(f"{part.name.lower()} on {chip}", (part,))


def term_matrix(terms: list[Term]) -> Floats:
    """Return how often each term (columns) counts on each `Part` (rows)."""
    return np.array([[term.amount * (part in term.parts) for term in terms] for part in Part])


def part_factors(terms: list[Term], weights: Mapping[str, float]) -> Floats:
    """Return the factor on each `Part`. A term that no row had counts for nothing."""
    factors: Floats = np.exp(term_matrix(terms) @ [weights.get(term.name, 0.0) for term in terms])
    return factors
