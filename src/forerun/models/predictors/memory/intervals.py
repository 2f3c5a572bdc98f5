"""The ways in which a question lies outside the memory measurements. No data calibrates them: they are judgements."""

from forerun.models.core.captured_step import FP32_WITH_TF32, CapturedStep
from forerun.models.core.card import Card
from forerun.models.core.intervals import Widening
from forerun.models.core.uncertainty import unseen_name
from forerun.workloads.core.precision import FLOAT32_PRECISIONS, FP32

# Each widens the interval by this share of the reserved memory.
_OTHER_PLATFORM = 0.04
_OTHER_MODE_OR_PRECISION = 0.06
_UNFAMILIAR_STEP = 0.08
_NO_LIFETIMES = 0.25
_JOB, _GATHERED_WEIGHTS = 0.08, 0.15
_ENGINE = 0.03
_FUSED = 0.15
_GUESSED_WORK = 0.4
_NOTABLE_NOVELTY = 0.2


def is_like_the_data(card: Card, captured: CapturedStep) -> bool:
    """Whether this mode and precision were measured on any device."""
    step = captured.graph.step
    return any((r.mode, _stored_as(r.precision)) == (step.mode, _stored_as(step.precision)) for r in card.regimes)


def interval_widenings(card: Card, captured: CapturedStep, trust: float) -> list[Widening]:
    """Return each way in which a step lies outside the data, sized as a share of the reserved memory."""
    step, settings = captured.graph.step, captured.settings
    if captured.graph.generation and settings.runs_under.is_engine:
        return [Widening(_ENGINE, "an engine's needs are worked out from its design")]
    widenings = []
    stacks = card.stacks_measured_on(captured.device)
    if not stacks:
        widenings.append(Widening(_OTHER_PLATFORM, f"no data for {unseen_name(card, captured.device)}"))
    elif captured.stack not in stacks:
        widenings.append(Widening(_OTHER_PLATFORM, f"no data for {captured.stack}"))
    if not is_like_the_data(card, captured):
        what = {"train": "training", "generate": "generation"}.get(step.mode, "inference")
        widenings.append(Widening(_OTHER_MODE_OR_PRECISION, f"no data for {step.precision} {what}"))
    elif 1 - trust > _NOTABLE_NOVELTY:
        widenings.append(Widening(_UNFAMILIAR_STEP * (1 - trust), "no data for a step like this one"))
    if settings.runs_under.fuses_kernels:
        widenings.append(Widening(_FUSED, "what fused kernels keep is worked out from their design"))
    if not settings.layout.is_one_pass or (step.mode == "train" and (step.checkpoint_bits or settings.weight_bits)):
        size = _GATHERED_WEIGHTS if settings.layout.gathers_weights else _JOB
        widenings.append(Widening(size, "a job's buffers are worked out from its libraries' design"))
    if step.is_guessed:
        widenings.append(Widening(_GUESSED_WORK, "the work that the model does had to be assumed"))
    if not captured.graph.storages:
        reason = "this graph holds no lifetimes, so each tensor is freed after its last use"
        widenings.append(Widening(_NO_LIFETIMES, reason))
    return widenings


def _stored_as(precision: str) -> str:
    return FP32 if precision in (*FLOAT32_PRECISIONS, FP32_WITH_TF32) else precision
