"""The interval of an iteration's time. The queue is then run at both of its ends."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from forerun.data.costs import TPOT
from forerun.models.core.card import Card, Errors, Regime
from forerun.models.core.intervals import LOW_SIDE_SHARE, IntervalWidth, Widening
from forerun.models.predictors.serving.terms import Term, has_experts
from forerun.models.priors.engines import Engine
from forerun.models.priors.serving.iteration_times import Floats
from forerun.models.priors.serving.parts import Part
from forerun.workloads.core.layout import USUAL_DEVICES_PER_NODE

DENSE, EXPERTS = "dense", "experts"
CALIBRATED = "calibrated"  # in place of a regime's precision, if its errors are of a user's own results
# No data calibrates these: they are judgements, as factors.
_OTHER_SET_UP = 1.15  # the least either way: an engine's rows are of only a few set-ups, whose own errors agree
_OTHER_ARCHITECTURE = 1.2
_OTHER_MAKER = 1.6
_OTHER_WEIGHTS = 1.3
_PIPELINE = 1.3
_MANY_MACHINES = 1.6
_OVER_PCIE = 1.4
_FRONT_END = 2.5  # either way
# On the slow end of a percentile. A real server also stalls now and then, to compile or to collect garbage.
TAIL_FACTORS = {50: 1.0, 90: 1.1, 99: 1.3}


def kind_of_model(engine: Engine) -> str:
    """Return the mode of a server's regime. The times of experts depend on how tokens are routed, so they vary more."""
    return EXPERTS if has_experts(engine) else DENSE


def engine_of(stack: str) -> str:
    """Return the stack of a server's regime, which is its engine with no version."""
    return stack.partition("-")[0]


def nearest_errors(card: Card, cost: str, engine: Engine) -> Errors:
    """Return the errors of a cost on the measured servers that are most like this one."""
    return _nearest_regime(card, cost, engine).errors


def _nearest_regime(card: Card, cost: str, engine: Engine) -> Regime:
    wanted = (kind_of_model(engine), engine_of(str(engine.settings.stack)), engine.device.name)

    def unlikeness(regime: Regime) -> list[bool]:
        return [own != other for own, other in zip(wanted, (regime.mode, regime.stack, regime.device), strict=True)]

    return min(card.about(cost).regimes, key=unlikeness)


def iteration_width(card: Card, engine: Engine, terms: Sequence[Term]) -> IntervalWidth:
    """Return the width of the interval of an iteration's time."""
    nearest = _nearest_regime(card, TPOT, engine)
    width = IntervalWidth.from_errors(nearest.errors)
    if nearest.precision != CALIBRATED:
        least = math.log(_OTHER_SET_UP)
        width = IntervalWidth(max(least, width.below), max(least, width.above))
    return width.widened(*_widenings(card, engine, terms), low_side_share=LOW_SIDE_SHARE)


def _widenings(card: Card, engine: Engine, terms: Sequence[Term]) -> Iterator[Widening]:
    device, generation = engine.device, engine.generation
    if device.capability is None:
        yield Widening(math.log(_OTHER_MAKER), "only servers on NVIDIA's GPUs were measured")
    elif all(seen.capability != device.capability for seen in card.devices.values()):
        yield Widening(math.log(_OTHER_ARCHITECTURE), f"no server was measured on a chip like {device.name}'s")
    if any("-bit weights" in term.name and term.name not in card.terms for term in terms):
        yield Widening(math.log(_OTHER_WEIGHTS), "no server like it was measured with weights of this format")
    if generation.pipeline_stages > 1:
        yield Widening(math.log(_PIPELINE), "no measured server had a pipeline")
    together = generation.device_count // generation.pipeline_stages
    if together > USUAL_DEVICES_PER_NODE:
        yield Widening(math.log(_MANY_MACHINES), "a network between machines is not modelled")
    elif together > 1 and not device.link_gb_s:
        yield Widening(math.log(_OVER_PCIE), "no measured server's GPUs were linked by PCIe")


def end_factors(width: IntervalWidth) -> tuple[Floats, Floats]:
    """Return the further factor on each `Part` at the quick end of an interval, and at the slow end."""
    quick, slow = np.full(len(Part), width.low_factor), np.full(len(Part), width.high_factor)
    quick[Part.FRONT_END], slow[Part.FRONT_END] = 1 / _FRONT_END, _FRONT_END
    return quick, slow
