"""What would make a training step fit: each lever alone, and then the fewest that fit together."""

from bisect import bisect_left
from typing import Any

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
from forerun.results.fit import Remedy
from forerun.workloads.core.layout import FSDP, OFFLOADED_OPTIMIZER, OFFLOADED_WEIGHTS, divisors
from forerun.workloads.core.settings import ADAMW_8BIT, FUSED_LOSS, Settings

_USUAL_LORA_RANK = 16
_QLORA_BITS = 4


def training_remedies(query: Query, question: Settings, captured: CapturedStep) -> list[Remedy]:
    """Return the remedies that fit, the mildest first, and then the others. Each replica keeps its samples a step."""
    search = _Search(query, question, captured)
    alone = [variant for change in (*search.mild, *_strong_changes(captured)) for variant in search.variants(change)]
    found = [search.fewest_passes(variant) for variant in alone]
    # A strong change is joined to mild ones only where those are not enough.
    together = search.lightened({})
    for variant in found if not together else ():
        if variant.change in _strong_changes(captured) and not search.fits(variant.change):
            together += search.lightened(variant.change)
    found += together
    if not captured.device.is_only_gpu:
        found += search.fewest_gpus({})
        if not any(search.fits(variant.change) for variant in found if "devices" not in variant.change):
            found += search.fewest_gpus(_qlora(captured.settings))
    distinct = {tuple(sorted(variant.change.items())): variant for variant in found}
    remedies = [as_remedy(query, variant) for variant in distinct.values()]
    remedies += larger_device(query, question, [Variant({}, captured), *search.variants(search.all_mild)])
    return sorted(remedies, key=lambda remedy: remedy.verdict == "does not fit")


def _mild_changes(captured: CapturedStep) -> list[Change]:
    """Those that train the same weights with the same optimiser, the cheapest first."""
    settings = captured.settings
    changes = [narrower_precision(captured)]
    if captured.graph.step.tokens and not settings.loss:
        changes.append({"loss": FUSED_LOSS})
    if captured.graph.step.batch > 1:
        changes.append(_accumulating(captured, 1))
    if not settings.checkpointing:
        changes.append({"checkpointing": True})
    return [change for change in changes if change]


def _strong_changes(captured: CapturedStep) -> list[Change]:
    """Those that cost much time, or change what is learned."""
    settings = captured.settings
    changes: list[Change] = []
    if not settings.lora_rank:  # adapters have next to no state
        changes += [{"optimizer": ADAMW_8BIT}] if settings.optimizer in ("adamw", "adamw-fused") else []
        changes += [{"offload": OFFLOADED_OPTIMIZER}] if not settings.offload else []
    changes += [{"offload": OFFLOADED_WEIGHTS}] if settings.offload != OFFLOADED_WEIGHTS else []
    changes += [{"lora_rank": _USUAL_LORA_RANK}] if not settings.lora_rank else []
    is_narrow = _QLORA_BITS in (settings.weight_bits, captured.graph.step.checkpoint_bits)
    return changes + ([_qlora(settings)] if captured.graph.step.tokens and not is_narrow else [])


def _qlora(settings: Settings) -> Change:
    return {"weight_bits": _QLORA_BITS} | ({} if settings.lora_rank else {"lora_rank": _USUAL_LORA_RANK})


def _accumulating(captured: CapturedStep, batch: int) -> Change:
    return {"batch": batch, "accumulate": captured.settings.layout.passes * captured.graph.step.batch // batch}


class _Search:
    """Tries changes to one question, and each only once."""

    def __init__(self, query: Query, question: Settings, captured: CapturedStep) -> None:
        self._query = query
        self._question = question
        self._captured = captured
        self._tried: dict[frozenset[tuple[str, Any]], list[Variant]] = {}
        self.mild = [change for change in _mild_changes(captured) if self.variants(change)]
        self.all_mild = {name: value for change in self.mild for name, value in change.items()}

    def variants(self, change: Change) -> list[Variant]:
        key = frozenset(change.items())
        if key not in self._tried:
            self._tried[key] = captured_with(self._query, self._question, change)
        return self._tried[key]

    def fits(self, change: Change) -> bool:
        return any(has_spare(self._query, variant.captured) for variant in self.variants(change))

    def lightened(self, strong: Change) -> list[Variant]:
        """Return the strong change with as few mild ones as it needs to fit, or nothing if all are too few."""
        change = self.all_mild | strong
        if not self.fits(change):
            return []
        for mild in reversed(self.mild):
            without = {name: value for name, value in change.items() if name not in mild}
            if without and self.fits(without):
                change = without
        return [self.fewest_passes(variant) for variant in self.variants(change)]

    def fewest_passes(self, variant: Variant) -> Variant:
        """Return a variant that accumulates with the largest batch that still fits, if any does."""
        if "accumulate" not in variant.change or not self.fits(variant.change):
            return variant
        changes = [
            variant.change | _accumulating(self._captured, batch)
            for batch in divisors(self._captured.graph.step.batch)[:-1]
        ]
        fitting = bisect_left(changes, True, lo=1, key=lambda change: not self.fits(change))
        return self.variants(changes[fitting - 1])[0]

    def fewest_gpus(self, strong: Change) -> list[Variant]:
        """Return the fewest GPUs that fit under FSDP with mild changes, and then the fewest that need none."""
        layout = self._captured.settings.layout
        size = layout.tensor_parallel * layout.stages
        counts = [size * replicas for replicas in GPU_COUNTS if replicas > layout.replicas]
        if layout.replicas > 1 and layout.sharding != FSDP:
            counts.insert(0, layout.devices)
        changes = [strong | {"sharding": FSDP, "devices": count} for count in counts]
        lean = bisect_left(changes, True, key=lambda change: self.fits(self.all_mild | change))
        plain = bisect_left(changes, True, lo=lean, key=self.fits)
        found = [variant for change in changes[lean : lean + 1] for variant in self.lightened(change)]
        return found + [variant for change in changes[plain : plain + 1] for variant in self.variants(change)]
