"""A question with some settings changed, and what it then needs."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.api.query import Query
from forerun.data.costs import HOST_MEMORY
from forerun.devices import Device, catalogue
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.costs import LATENCY
from forerun.models.priors.memory.platform import usable_bytes
from forerun.results.fit import Remedy
from forerun.workloads.core.settings import Settings

Change = dict[str, Any]
GPU_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512)


class Variant(NamedTuple):
    """A change, and the step that it gives."""

    change: Change
    captured: CapturedStep


def captured_with(query: Query, question: Settings, change: Change) -> list[Variant]:
    """Return the one variant, or none: not every model takes every setting, nor every card every precision."""
    with suppress(ForerunError):
        captured = query.capture(Settings.parse(question.given() | change))
        if captured.trace and not captured.graph.step.has_unmodelled_weights:
            return [Variant(change, captured)]
    return []


def has_spare(query: Query, captured: CapturedStep, device: Device | None = None) -> bool:
    """Whether a step fits and is not tight, on its own device or on another."""
    return query.predictors.memory.has_spare(captured.moved(device, captured.settings) if device else captured)


def as_remedy(query: Query, variant: Variant) -> Remedy:
    """Return a variant's memory and verdict and, for a training step that can run, its speed."""
    captured = variant.captured
    estimate = query.predictors.memory.estimate(captured)
    verdict = estimate.verdict or "does not fit"
    rate = None
    if captured.settings.mode == "train" and verdict != "does not fit":
        samples = captured.graph.step.batch * captured.settings.layout.all_passes
        rate = query.predictors.training.estimate(captured).costs[LATENCY].inverse(1e3 * samples)
    return Remedy(
        change=variant.change,
        memory_bytes=estimate.costs["memory_bytes"],
        verdict=verdict,
        samples_per_s=rate,
        host_memory_bytes=estimate.costs.get(HOST_MEMORY),
    )


def narrower_precision(captured: CapturedStep) -> Change:
    """Return the change to 16 bits, or none if the step is that narrow or the card cannot be."""
    settings = captured.settings
    half = next((name for name in ("bf16", "fp16") if name in captured.device.peak_tflops), None)
    if half and settings.runs_under.runs_exported_graph:  # ONNX Runtime has few kernels in bf16
        half = "fp16"
    is_wide = settings.precision not in ("fp16", "bf16", "fp8", "int8") and not settings.runs_under.keeps_master_weights
    return {"precision": half} if half and is_wide else {}


def _may_replace(card: Device, own: Device) -> bool:
    """A board is replaced by a board and a card by a card, and nobody gives up tensor cores for memory."""
    loses_tensor_cores = _has_tensor_cores(own) and not _has_tensor_cores(card)
    return own.vendor in (card.vendor, None) and card.is_only_gpu == own.is_only_gpu and not loses_tensor_cores


def _has_tensor_cores(device: Device) -> bool:
    return device.peak_tflops.get("fp16", 0) > device.peak_tflops["fp32"]


def larger_device(query: Query, question: Settings, variants: list[Variant]) -> Iterator[Remedy]:
    """The vendor's smallest card that has room to spare, and among those the slowest, which is likely the cheapest."""
    own = query.device
    cards = [card for card in catalogue() if card.platform.has_own_memory and _may_replace(card, own)]
    cards.sort(key=lambda card: (usable_bytes(card), card.peak_tflops.get("fp16", 0), card.bandwidth_gb_s))
    for change, captured in variants:
        for card in cards:
            if usable_bytes(card) > usable_bytes(own) and has_spare(query, captured, card):
                for _, there in captured_with(query.on(card), question, change):
                    yield as_remedy(query, Variant(change | {"device": card.name}, there))
                    return
