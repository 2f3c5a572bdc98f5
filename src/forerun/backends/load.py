"""The answer for a server under load: its memory, and what is taken for granted about its traffic."""

from collections.abc import Iterator
from dataclasses import replace

from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.interface import Cost, Estimate, UnderLoad
from forerun.models.priors.serving.load import DRIFT
from forerun.workloads.core.settings import CONSTANT


def at_fullest(alone: Estimate, load: UnderLoad) -> Estimate:
    """From the memory of the longest request alone to that of the server when its cache is fullest."""
    if alone.memory is None or alone.verdict == "does not fit":
        return alone
    more_bytes = max(0, load.peak_cache_bytes - alone.memory.split_bytes["kv_cache"])
    split = {**alone.memory.split_bytes, "kv_cache": alone.memory.split_bytes["kv_cache"] + more_bytes}
    costs = {
        name: Cost(cost.value + more_bytes, cost.low + more_bytes, cost.high + more_bytes, cost.basis)
        for name, cost in alone.costs.items()
    }
    costs = {name: cost.at_most(alone.memory.usable_bytes) for name, cost in costs.items()}
    return replace(alone, costs=costs, memory=replace(alone.memory, split_bytes=split))


def list_assumptions(captured: CapturedStep, load: UnderLoad) -> Iterator[str]:
    """Yield a sentence for each thing that a prediction under load takes for granted about its traffic."""
    settings, engine = captured.settings, load.alone.engine
    assert engine is not None
    turns = "reads prompts in the steps that decode" if engine.mixes_prefill else "stops decoding to read prompts"
    yield (
        f"{engine.name} ({captured.stack}) runs up to {engine.max_requests:,} requests at once and "
        f"{engine.chunk_tokens:,} tokens a step, first come first served, and {turns}. The network is not counted."
    )
    if settings.rate:
        spacing = "evenly spaced" if settings.arrivals == CONSTANT else "at random (Poisson)"
        yield f"Requests arrive {spacing}, and the figures are those of a long run. Real traffic is often burstier."
    if settings.concurrency:
        drift = f" Answers vary by up to {DRIFT:.0%} in length, so clients drift apart." if load.is_drifting else ""
        sent = f"about {load.requests_per_client:,} requests each"
        yield f"The clients start together and send {sent}, as in a benchmark.{drift}"
    if (settings.replicas or 1) > 1:
        yield f"The {settings.replicas:,} replicas take turns at the requests."
    if not settings.shared_prefix:
        yield "No part of a prompt is found in the prefix cache (set it with --shared-prefix)."
    elif lost := settings.shared_prefix % engine.paging.block_tokens:
        yield (
            f"Only whole blocks of {engine.paging.block_tokens:,} tokens are found in the prefix cache, so "
            f"{settings.shared_prefix - lost:,} of the {settings.shared_prefix:,} shared tokens count."
        )
