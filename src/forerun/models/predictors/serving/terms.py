"""The learned terms of a server. Each is a log factor on some of its parts, and applies where its name says.

A dense model with 8- or 16-bit weights has none. Every term that was tried for one made its errors on a model that was
left out larger: what remains there is how each benchmark was run, which its source does not state.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forerun.models.priors.engines import Engine
from forerun.models.priors.serving.iteration_times import Floats
from forerun.models.priors.serving.parts import DECODE_PARTS, HOST_PARTS, PREFILL_PARTS, Part
from forerun.workloads.core.generation import EXPERT_STAGES

# How large a weight is expected to be. The kernels' predictor knows products well, and experts far less.
_SLIGHT, _MODEST, _LARGE = 0.05, 0.2, 0.7
_PRODUCTS = (Part.DECODE_PRODUCT, Part.PREFILL_PRODUCT)
_EXPERTS = (Part.DECODE_EXPERTS, Part.PREFILL_EXPERTS)
_COLLECTIVES = (Part.DECODE_COLLECTIVE, Part.PREFILL_COLLECTIVE)
_ATTENTION = (Part.DECODE_ATTENTION, Part.PREFILL_ATTENTION)
_BELOW_A_BYTE = 6  # bits of a weight, with its scales
_FP8 = "8-bit weights and narrow activations"


class Term(NamedTuple):
    """A weight, and the parts that it acts on."""

    name: str
    parts: tuple[Part, ...]
    spread: float  # of the weight, before any row is seen


def has_experts(engine: Engine) -> bool:
    """Return whether the served model is a mixture of experts."""
    return any(stage.kind in EXPERT_STAGES for stage in engine.generation.stages)


def list_terms(engine: Engine, corrects_kernels: bool) -> Iterator[Term]:
    """Yield the terms that apply to a server."""
    if has_experts(engine):  # routing launches many small kernels, each engine in its own way
        yield from _each((Part.LAUNCHES,), _LARGE, " with experts")
        yield from _each((Part.LAUNCHES,), _MODEST, f" with experts under {engine.name}")
    if engine.generation.attention_ranks > 1:
        yield from _each((Part.HOST_STEP, Part.LAUNCHES), _LARGE, " with data-parallel attention")
    if corrects_kernels:
        yield from _kernel_terms(engine)


def _kernel_terms(engine: Engine) -> Iterator[Term]:
    generation = engine.generation
    for kind in sorted({stage.kind for stage in generation.stages} & {"latent_attention", "recurrence"}):
        yield from _each(_ATTENTION, _MODEST, f" with {kind.replace('_', ' ')}")
    if generation.attention_ranks > 1:
        yield from _each((*_EXPERTS, *_COLLECTIVES), _MODEST, " with data-parallel attention")
    if (narrow := _narrow_format(engine, ("linear",))) not in ("", _FP8):
        yield from _each(_PRODUCTS, _MODEST, f" of {narrow}")
    if not has_experts(engine):
        return
    yield from _each(_EXPERTS, _MODEST)
    yield from _each(_EXPERTS, _SLIGHT, f" under {engine.name}")
    if narrow := _narrow_format(engine, EXPERT_STAGES):
        yield from _each(_EXPERTS, _MODEST, f" of {narrow}")
        yield from _each(_EXPERTS, _LARGE, f" of {narrow} on {engine.device.name}")


def _narrow_format(engine: Engine, kinds: tuple[str, ...]) -> str:
    """That of the largest stage of those kinds, in words; or nothing, if it is not narrow."""
    generation = engine.generation
    stages = [stage for stage in generation.stages if stage.kind in kinds]
    largest = max(reversed(stages), key=lambda stage: stage.sizes[0] * stage.sizes[1], default=None)
    narrowing = largest and generation.narrowing(largest, engine.step.precision)
    if not narrowing:
        return ""
    bits = 4 if narrowing.bits < _BELOW_A_BYTE else 8
    return f"{bits}-bit weights and {'narrow' if narrowing.operands else '16-bit'} activations"


def own_terms(engine: Engine) -> list[Term]:
    """Return the terms that a user's own results set, for their device and engine."""
    where = f" of {engine.name} on {engine.device.name}, as calibrated"
    groups = {"decoding": DECODE_PARTS, "prefill": PREFILL_PARTS}
    return [
        Term(f"everything{where}", tuple(Part)[: Part.FRONT_END], _LARGE),
        *(Term(name + where, parts, _MODEST) for name, parts in groups.items()),
        *_each(HOST_PARTS, _LARGE, where),
    ]


def _each(parts: Sequence[Part], spread: float, where: str = "") -> Iterator[Term]:
    return (Term(part.name.lower() + where, (part,), spread) for part in parts)


def term_matrix(terms: Sequence[Term]) -> Floats:
    """Return whether each term (columns) acts on each `Part` (rows)."""
    return np.array([[part in term.parts for term in terms] for part in Part], float)


def part_factors(terms: Sequence[Term], weights: Mapping[str, float]) -> Floats:
    """Return the factor on each `Part`. A term that no row had counts for nothing."""
    factors: Floats = np.exp(term_matrix(terms) @ np.array([weights.get(term.name, 0.0) for term in terms]))
    return factors
