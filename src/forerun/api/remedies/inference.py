"""What would make inference or a generation fit."""

from collections.abc import Iterator
from itertools import islice

from forerun.api.query import Query
from forerun.api.remedies.variants import (
    GPU_COUNTS,
    Change,
    Variant,
    as_remedy,
    captured_with,
    has_spare,
    larger_device,
    narrower_precision,
)
from forerun.models.core.captured_step import CapturedStep
from forerun.models.priors.engines.judging import suggest_tunings
from forerun.models.priors.memory.platform import usable_bytes
from forerun.results.fit import Remedy
from forerun.results.generation import GPUS_IN_A_MACHINE
from forerun.workloads.core.precision import WEIGHT_BITS
from forerun.workloads.core.settings import Settings


def inference_remedies(query: Query, question: Settings, captured: CapturedStep) -> Iterator[Remedy]:
    """Yield the remedies, the mildest first. Each needs a capture, so one that plainly adds nothing is left out."""
    generates = captured.settings.mode == "generate"
    narrower = narrower_precision(captured)
    if captured.engine and captured.engine.step.batch > captured.engine.max_requests:  # nothing else helps without this
        narrower["max_requests"] = captured.engine.step.batch
    variants = captured_with(query, question, narrower) if narrower else []
    plain_and_leanest = [Variant({}, captured), *variants]
    for change in suggest_tunings(captured.engine) if captured.engine else ():
        if change != narrower:
            variants += captured_with(query, question, change)
    may_narrow = generates and not any(has_spare(query, each.captured) for each in variants)
    narrowed = list(_narrow_weights(query, question, captured, narrower)) if may_narrow else []
    yield from (as_remedy(query, variant) for variant in (*variants, *narrowed))
    if generates:  # the widest weights that one machine can hold
        unspared = (each for each in narrowed if not has_spare(query, each.captured))
        sharded = (
            remedy for each in (plain_and_leanest[-1], *unspared) for remedy in _fewest_shards(query, question, each)
        )
        yield from islice(sharded, 1)
    yield from larger_device(query, question, plain_and_leanest)


def _narrow_weights(query: Query, question: Settings, captured: CapturedStep, narrower: Change) -> Iterator[Variant]:
    for bits in (bits for bits in sorted(WEIGHT_BITS, reverse=True) if bits < (captured.settings.weight_bits or 16)):
        for variant in captured_with(query, question, narrower | {"weight_bits": bits}):
            yield variant
            if has_spare(query, variant.captured):
                return


def _fewest_shards(query: Query, question: Settings, variant: Variant) -> Iterator[Remedy]:
    own, weight_bytes = variant.captured.settings.tensor_parallel or 1, variant.captured.trace.lasting_bytes
    for count in (count for count in GPU_COUNTS if own < count <= GPUS_IN_A_MACHINE):
        if weight_bytes * own < count * usable_bytes(variant.captured.device):
            for sharded in captured_with(query, question, variant.change | {"tensor_parallel": count}):
                if has_spare(query, sharded.captured):
                    yield as_remedy(query, sharded)
                    return
