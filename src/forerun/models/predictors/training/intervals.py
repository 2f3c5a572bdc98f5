"""The interval of a job's step.

It starts as wide as the errors on jobs that were left out of training or, for a step unlike those, as wide as one
pass's own. The step is then run again at the ends of each thing that is a guess, and those add in quadrature.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card, Regime
from forerun.models.core.interface import Cost
from forerun.models.core.intervals import LOW_SIDE_SHARE, IntervalWidth, Widening
from forerun.models.predictors.training.collective_law import FABRIC, CollectiveLaw, link_kind
from forerun.models.predictors.training.parts import ATTENTION_PARTS, Part
from forerun.models.predictors.training.terms import OLD_ATTENTION, has_old_attention, likeness_to_megatron_rows
from forerun.models.priors.training.links import Links
from forerun.models.priors.training.streams import Floats

ADAPTERS = "adapters"
_ROWS_TO_JUDGE_BY = 10
# No data calibrates these: they are judgements, as factors either way.
_OTHER_CARD_OF_CHIP = 1.1
_OTHER_RUNTIME_ON_CARD = 1.15
_UNFAMILIAR_KERNELS = 2.0
_SERVER_HOST = 1.25  # between one server of GPUs on a fabric and another
_OTHER_FABRIC = 1.5
_STATED_NETWORK, _GUESSED_NETWORK = 1.25, 1.6
_HOST_LINK, _HOST_OPTIMIZER = 1.4, 2.0
_NEW_ATTENTION = 1.3
_EIGHT_BIT_WEIGHTS = 2.0  # bitsandbytes also searches each product's input for outliers
_PYTORCHS_MODEL_PARALLELISM = 1.15
_AUTOCAST_GRAPH = 1.5
_NOTABLE = math.log(1.15)


class Guess(NamedTuple):
    """Something that a step's time rests on, with the factors on its parts at either end."""

    low: Mapping[Part, float]
    high: Mapping[Part, float]
    reason: str = ""  # if it moves the step notably

    @classmethod
    def either_way(cls, factors: Mapping[Part, float], reason: str = "") -> "Guess":
        return cls({part: 1 / factor for part, factor in factors.items()}, factors, reason)

    def scenarios(self) -> list[Floats]:
        return [np.array([end.get(part, 1.0) for part in Part]) for end in (self.low, self.high)]


def tuning_of(captured: CapturedStep) -> str:
    """Return the mode of a job's regime. Adapters' times vary far more with the software than full training's."""
    step = captured.graph.step
    return ADAPTERS if 2 * step.trainable_parameters < step.parameters else "train"


def measured_width(card: Card, captured: CapturedStep, kernel_s: Floats) -> IntervalWidth | None:
    """Return the width that the measured jobs give a step like them, or None if none ran on such a chip."""
    device, runtime = captured.device, captured.settings.runtime
    judged = [regime for regime in card.regimes if (regime.own_rows or 0) >= _ROWS_TO_JUDGE_BY]
    on_chip = [regime for regime in judged if _is_same_design(card, regime, captured)]
    if not on_chip or captured.graph.step.is_guessed or captured.settings.clock_mhz:
        return None
    tuning = tuning_of(captured)
    nearest = min(
        judged,
        key=lambda each: (
            each.runtime != runtime,
            each.mode != tuning,
            each not in on_chip,
            each.device != device.name,
        ),
    )
    widenings = [_unfamiliar_kernels(card, captured, kernel_s)]
    if not card.has_seen(device):
        widenings.append(Widening(math.log(_OTHER_CARD_OF_CHIP), f"no job was measured on {device.name}"))
    if (nearest.runtime, nearest.mode) != (runtime, tuning) or nearest not in on_chip:
        what = "adapters" if tuning == ADAPTERS else "all weights"
        reason = f"few or no jobs that train {what} under --runtime {runtime} were measured on this chip"
        widenings.append(Widening(math.log(_OTHER_RUNTIME_ON_CARD), reason))
    elif captured.settings.runs_under.keeps_master_weights:
        reason = f"only small models with checkpointing were measured under --runtime {runtime}"
        unlike = 1 - likeness_to_megatron_rows(captured)
        widenings.append(Widening.for_share(math.log(_OTHER_RUNTIME_ON_CARD), unlike, reason))
    return IntervalWidth.from_errors(nearest.errors).widened(*widenings, low_side_share=LOW_SIDE_SHARE)


def _is_same_design(card: Card, regime: Regime, captured: CapturedStep) -> bool:
    """The same chip with as many SMs, on a fabric. A PCIe card has less power."""
    seen, device = card.devices[regime.device], captured.device
    designs = {(each.compute_capability, each.sm_count, link_kind(each.link_gb_s or 0)) for each in (seen, device)}
    return len(designs) == 1


def _unfamiliar_kernels(card: Card, captured: CapturedStep, kernel_s: Floats) -> Widening:
    launches = captured.launches
    busy_s = kernel_s * np.bincount(launches.kernel_of, minlength=len(kernel_s))
    is_new = np.array([kernel.work.op_class not in card.fitted["op_classes"] for kernel in launches.kernels])
    is_new |= [kernel.call.kind == "_grouped_mm" for kernel in launches.kernels]
    share = float(busy_s[is_new].sum() / busy_s.sum())
    reason = f"{share:.0%} of the time is in kinds of kernel that no measured job ran"
    return Widening.for_share(math.log(_UNFAMILIAR_KERNELS), share, reason)


def pass_width(latency: Cost) -> IntervalWidth:
    """Return the width of one pass's interval."""
    return IntervalWidth(math.log(latency.value / latency.low), math.log(latency.high / latency.value))


def layout_widenings(captured: CapturedStep) -> Iterator[Widening]:
    """Yield the ways in which a job's layout is unlike any that was measured, on whatever chip."""
    settings, layout = captured.settings, captured.settings.layout
    if layout.replicas < layout.devices and not settings.runs_under.keeps_master_weights:
        reason = "the shipped jobs have tensor and pipeline parallelism only under --runtime megatron"
        yield Widening(math.log(_PYTORCHS_MODEL_PARALLELISM), reason)
    if settings.has_master_weights and captured.graph.step.precision.startswith("amp-"):
        narrow = settings.captured_precision
        reason = (
            "this graph has autocast's casts and float32 gradients, which such a job has not, so its time and its "
            f"memory lie high (capture it with --precision {narrow}, and ask with --precision amp-{narrow})"
        )
        yield Widening(math.log(_AUTOCAST_GRAPH) / LOW_SIDE_SHARE, reason)


def kernel_guesses(
    captured: CapturedStep, host_ends: tuple[float, float], is_measured: bool, weights: Mapping[str, float]
) -> Iterator[Guess]:
    """Yield what one pass's own interval allows for, and the errors on measured jobs do not."""
    reason = "the GPU waits for the host, whose processor is not known"
    if is_measured and captured.settings.layout.devices > 1:
        yield Guess.either_way({Part.HOST: _SERVER_HOST})
    else:
        yield Guess({Part.HOST: host_ends[0]}, {Part.HOST: host_ends[1]}, reason)
    if not has_old_attention(captured):
        # Only old kernels were measured on long sequences, so the slow end is as slow as those.
        ends = (1 / _NEW_ATTENTION, max(_NEW_ATTENTION, math.exp(weights.get(OLD_ATTENTION, 0.0))))
        low, high = (dict.fromkeys(ATTENTION_PARTS, end) for end in ends)
        yield Guess(low, high, "much of the time is attention, and no such job was measured with today's kernels")


def job_guesses(captured: CapturedStep, law: CollectiveLaw) -> Iterator[Guess]:
    """Yield the guesses about what lies beyond one pass's kernels."""
    settings, layout = captured.settings, captured.settings.layout
    if layout.devices > 1:
        yield from _link_guesses(captured, law)
    if layout.nodes > 1:
        if settings.network_gb_s:
            yield Guess.either_way({Part.NETWORK: _STATED_NETWORK})
        else:
            reason = "much of the time goes to the network, whose rate is a guess (give it with --network-gb-s)"
            yield Guess.either_way({Part.NETWORK: _GUESSED_NETWORK}, reason)
    if layout.offload:
        factors = {Part.HOST_LINK: _HOST_LINK, Part.HOST_OPTIMIZER: _HOST_OPTIMIZER}
        yield Guess.either_way(factors, "offloading depends on the host's memory and PCIe lanes, which are a guess")
    if (settings.weight_bits or captured.graph.step.checkpoint_bits) == 8:
        yield Guess({}, {Part.PRODUCT: _EIGHT_BIT_WEIGHTS}, "no job over 8-bit weights was measured")


def _link_guesses(captured: CapturedStep, law: CollectiveLaw) -> Iterator[Guess]:
    links = Links.for_job(captured.device, captured.settings)
    is_pcie = link_kind(links.link_gb_s) != FABRIC
    reason = "collectives over PCIe are many times quicker in some machines than in others" if is_pcie else ""
    for part, group in ((Part.LINK, links.replica_group), (Part.LAYER_LINK, links.tensor_group)):
        if errors := law.unseen_errors(links.link_gb_s, group.ranks_in_node):
            yield Guess({part: errors.low}, {part: errors.high}, reason)
    if not is_pcie and captured.device.capability is None:
        factors = dict.fromkeys((Part.LINK, Part.LAYER_LINK), _OTHER_FABRIC)
        yield Guess.either_way(factors, "only NVIDIA's collectives were measured")


def with_guesses(width: IntervalWidth, guesses: list[Guess], log_shifts: Floats) -> IntervalWidth:
    """Widen an interval. `log_shifts` has how far each guess's low end, and then its high end, moved the step."""
    below, above = np.abs(log_shifts).reshape(-1, 2).T
    notable = np.maximum(below, above) > _NOTABLE
    reasons = (guess.reason for guess, is_notable in zip(guesses, notable, strict=True) if is_notable and guess.reason)
    return IntervalWidth(
        math.hypot(width.below, *below), math.hypot(width.above, *above), (*width.reasons, *dict.fromkeys(reasons))
    )
