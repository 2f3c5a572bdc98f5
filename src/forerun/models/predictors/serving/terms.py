"""The learned terms of a server. Each is a log factor on some of its parts, and applies where its name says."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forerun.models.priors.engines import Engine
from forerun.models.priors.serving.iteration_times import Floats
from forerun.models.priors.serving.parts import DECODE_PARTS, HOST_PARTS, KERNEL_PARTS, PREFILL_PARTS, Part
from forerun.workloads.core.generation import EXPERT_STAGES

# How large a weight is expected to be. The kernels' predictor knows products well, and an engine's host not at all.
SLIGHT, MODEST, LARGE = 0.05, 0.2, 0.7
_PRODUCTS = (Part.DECODE_PRODUCT, Part.PREFILL_PRODUCT)
_EXPERTS = (Part.DECODE_EXPERTS, Part.PREFILL_EXPERTS)
_COLLECTIVES = (Part.DECODE_COLLECTIVE, Part.PREFILL_COLLECTIVE)
_ATTENTION = (Part.DECODE_ATTENTION, Part.PREFILL_ATTENTION)
_FIRST_BLACKWELL = (10, 0)
_BELOW_A_BYTE = 6  # bits of a weight, with its scales


class Term(NamedTuple):
    """A weight, and the parts that it acts on."""

    name: str
    parts: tuple[Part, ...]
    spread: float  # of the weight, before any row is seen


def list_terms(engine: Engine, corrects_kernels: bool) -> Iterator[Term]:
    """Yield the terms that apply to a server."""
    under = f" under {engine.name}"
    yield from _each(HOST_PARTS, LARGE)
    yield from _each(HOST_PARTS, LARGE, under)
    if not engine.schedules_ahead:
        yield from _each((Part.HOST_STEP, Part.HOST_REQUEST), LARGE, " with no scheduling ahead")
    if engine.generation.attention_ranks > 1:
        yield from _each((Part.HOST_STEP, Part.LAUNCHES), LARGE, " with data-parallel attention")
    if corrects_kernels:
        yield from _kernel_terms(engine, under)


def _kernel_terms(engine: Engine, under: str) -> Iterator[Term]:
    generation = engine.generation
    yield from _each((*_PRODUCTS, Part.DECODE_PASS, Part.PREFILL_PASS, *_ATTENTION), SLIGHT)
    yield from _each((*_EXPERTS, *_COLLECTIVES), MODEST)
    yield from _each(KERNEL_PARTS, SLIGHT, under)
    if (engine.device.capability or (0, 0))[0] == _FIRST_BLACKWELL[0]:
        yield from _each(KERNEL_PARTS, SLIGHT, " on Blackwell")
        yield Term("decoding on Blackwell", DECODE_PARTS, SLIGHT)
        yield Term("prefill on Blackwell", PREFILL_PARTS, SLIGHT)
    if generation.kv_bits == 8:
        yield from _each(_ATTENTION, MODEST, " over an fp8 cache")
    for kind in sorted({stage.kind for stage in generation.stages} - {"attention"}):
        if kind.endswith("attention"):
            yield from _each(_ATTENTION, MODEST, f" with {kind.replace('_', ' ')}")
    if generation.attention_ranks > 1:
        yield from _each((*_EXPERTS, *_COLLECTIVES), MODEST, " with data-parallel attention")
    for kinds, parts in ((("linear",), _PRODUCTS), (EXPERT_STAGES, _EXPERTS)):
        if narrow := _narrow_format(engine, kinds):
            yield from _each(parts, MODEST, narrow)


def _narrow_format(engine: Engine, kinds: tuple[str, ...]) -> str:
    """That of the largest stage of those kinds, in words; or nothing, if it is not narrow."""
    generation = engine.generation
    stages = [stage for stage in generation.stages if stage.kind in kinds]
    largest = max(reversed(stages), key=lambda stage: stage.sizes[0] * stage.sizes[1], default=None)
    narrowing = largest and generation.narrowing(largest, engine.step.precision)
    if not narrowing:
        return ""
    bits = 4 if narrowing.bits < _BELOW_A_BYTE else 8
    return f" of {bits}-bit weights and {'narrow' if narrowing.operands else '16-bit'} activations"


def _each(parts: Sequence[Part], spread: float, where: str = "") -> Iterator[Term]:
    return (Term(part.name.lower() + where, (part,), spread) for part in parts)


def term_matrix(terms: Sequence[Term]) -> Floats:
    """Return whether each term (columns) acts on each `Part` (rows)."""
    return np.array([[part in term.parts for term in terms] for part in Part], float)


def part_factors(terms: Sequence[Term], weights: Mapping[str, float]) -> Floats:
    """Return the factor on each `Part`. A term that no row had counts for nothing."""
    return np.exp(term_matrix(terms) @ [weights.get(term.name, 0.0) for term in terms])


def own_terms(engine: Engine) -> list[Term]:
    """Return the terms that a user's own results set, for their device and engine."""
    where = f" of {engine.name} on {engine.device.name}, as calibrated"
    groups = {"decoding": DECODE_PARTS, "prefill": PREFILL_PARTS}
    return [
        Term(f"everything{where}", tuple(Part)[: Part.FRONT_END], LARGE),
        *(Term(name + where, parts, MODEST) for name, parts in groups.items()),
        *_each(HOST_PARTS, LARGE, where),
    ]
