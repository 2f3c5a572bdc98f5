"""From a program's corrected dispatches to its costs. The widenings are judgements, as in `uncertainty`."""

import math
from collections.abc import Iterator

import numpy as np

from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card, Regime
from forerun.models.core.costs import LATENCY, within_limits
from forerun.models.core.interface import Cost, Estimate, LayerTimes, Timing
from forerun.models.core.intervals import IntervalWidth, Widening
from forerun.models.core.uncertainty import unseen_reason
from forerun.models.learned.ensemble import Corrected
from forerun.models.priors.mlir.table import COSTS, FEATURES, OP_CLASSES
from forerun.workloads.core.llvm_targets import stand_in_for
from forerun.workloads.mlir.dispatches import Launch, read_launches, unknown_operators

_OTHER_PROCESSOR = math.log(2.6)  # a Zen 1 took twice as long as its clock would say
_LARGER = math.log(1.6)
_OTHER_TUNING = math.log(1.3)
_OTHER_VERSION = math.log(1.5)
_OTHER_STYLE = math.log(1.5)
_OTHER_TYPE = math.log(2)
_MIXED_TIME = math.log(4)
_GUESSED_TIME, _GUESSED_CODE = math.log(50), math.log(2)  # code is as long, however often it runs
_UNKNOWN_OPERATOR = math.log(3)
_UNFAMILIAR_DISPATCH = math.log(2.5)
_UNKNOWN_WORK_FACTOR = 30  # its arithmetic is not counted at all
_MEASURED_TYPES = ("fp32", "fp16", "bf16", "i32", "i8")


def program_estimate(card: Card, captured: CapturedStep, corrected: Corrected, exact: tuple[str, ...]) -> Estimate:
    """Return a program's costs. None of them is `exact`, but one with no code of its own has no instructions."""
    learned = [name for name in COSTS if name in corrected.others]
    if LATENCY in card.fitted["outputs"]:
        learned.insert(0, LATENCY)
    launches = read_launches(captured.graph)
    costs: dict[str, Cost] = {}
    names_by_reasons: dict[tuple[str, ...], list[str]] = {}
    for name in learned:
        costs[name], reasons = _cost(card.about(name), name, captured, corrected, launches)
        if reasons:
            names_by_reasons.setdefault(reasons, []).append(name.removesuffix("_ms"))
    warnings = [_warning(names, reasons) for reasons, names in names_by_reasons.items()]
    how = (
        f"Compiled by {captured.stack} for {captured.target}, with default flags. The call runs on one thread, "
        "warmed up. Instructions and spills are counted in the code, however often they run."
    )
    return Estimate(costs, (how,), tuple(warnings), _timing(launches, corrected) if LATENCY in costs else None)


def _warning(names: list[str], reasons: tuple[str, ...]) -> str:
    *others, last = names
    listed = f"{', '.join(others)} and {last}" if others else last
    verb = "is" if listed == "latency" else "are"
    return f"{listed.capitalize()} {verb} extrapolated: {'; '.join(reasons)}."


def _cost(
    card: Card, name: str, captured: CapturedStep, corrected: Corrected, launches: tuple[Launch, ...]
) -> tuple[Cost, tuple[str, ...]]:
    prior_inputs = corrected.prior_inputs
    parts = corrected.times.total_s * prior_inputs.counts if name == LATENCY else corrected.parts[name]
    if not parts.any():
        return Cost(0, 0, 0, "analytical"), ()
    shares = parts / parts.sum()
    style = prior_inputs.step.precision
    nearest = min(card.regimes, key=lambda regime: (regime.precision != style, -regime.errors.high))
    unfamiliar_share = float(shares @ (1 - corrected.times.trust))
    interval = IntervalWidth.from_errors(nearest.errors).widened(
        *_set_up_widenings(card, name, captured, corrected, nearest),
        *_program_widenings(name, captured, launches),
        Widening.for_share(_UNFAMILIAR_DISPATCH, unfamiliar_share, "some dispatches are unlike any that were measured"),
    )
    unknown_share = float(shares @ (prior_inputs.op_class == OP_CLASSES.index("unknown")))
    if _UNKNOWN_WORK_FACTOR * unknown_share > interval.high_factor:
        interval = interval._replace(above=math.log(_UNKNOWN_WORK_FACTOR * unknown_share))
    value, low, high = (within_limits(name, end) for end in interval.around(name, corrected.value(name)))
    return Cost(value, low, high, interval.basis), interval.reasons


def _set_up_widenings(
    card: Card, name: str, captured: CapturedStep, corrected: Corrected, nearest: Regime
) -> Iterator[Widening]:
    """How the question differs from the rows that the card describes."""
    prior_inputs = corrected.prior_inputs
    if name == LATENCY and not card.has_seen(prior_inputs.device):
        yield Widening(_OTHER_PROCESSOR, unseen_reason(card, prior_inputs.device))
    _, largest = card.valid_range.get(name, (0, math.inf))
    if corrected.value(name) > largest:
        yield Widening(_LARGER, "the program is larger than any that was measured")
    stand_in = stand_in_for(captured.target)
    if stand_in != captured.target:
        yield Widening(_OTHER_TUNING, f"{captured.target} is taken for {stand_in}")
    if nearest.stack != prior_inputs.stack:
        yield Widening(_OTHER_VERSION, f"the measurements are of {nearest.stack}")
    if nearest.precision != prior_inputs.step.precision:
        yield Widening(_OTHER_STYLE, "no program of this kind was measured")


def _program_widenings(name: str, captured: CapturedStep, launches: tuple[Launch, ...]) -> Iterator[Widening]:
    """What the program holds that no measured one did."""
    step = captured.graph.step
    is_time = name == LATENCY
    if step.precision not in _MEASURED_TYPES:
        yield Widening(_OTHER_TYPE, f"no {step.precision} program was measured")
    if any(each.dispatch.sums_wider_floats for each in launches):
        yield Widening(_MIXED_TIME if is_time else _OTHER_TYPE, "no product that sums in a wider float was measured")
    if step.is_guessed:
        yield Widening(_GUESSED_TIME if is_time else _GUESSED_CODE, "its work had to be assumed")
    if unknown_operators(captured.graph):
        yield Widening(_UNKNOWN_OPERATOR, "some operators have no formula")


def _timing(launches: tuple[Launch, ...], corrected: Corrected) -> Timing:
    prior_inputs, times_s = corrected.prior_inputs, corrected.times.total_s
    repeats = np.array([float(each.repeats) for each in launches])
    once_s = times_s * prior_inputs.counts / np.bincount(prior_inputs.kernel_of, repeats)
    launch_s = once_s[prior_inputs.kernel_of] * repeats
    call_s = float(prior_inputs.host_s.sum())
    total_s = call_s + float(launch_s.sum())
    parts = [(each.place, each.operator, seconds) for each, seconds in zip(launches, launch_s.tolist(), strict=True)]
    parts.append(("(the call)", "", call_s))
    places, operators, seconds = zip(*sorted(parts, key=lambda part: -1e3 * part[2]), strict=True)
    layers = LayerTimes(places, operators, 1e3 * np.array(seconds), np.array(seconds) / total_s)
    memory_s = float(launch_s @ prior_inputs.features[prior_inputs.kernel_of, FEATURES.index("memory_share")]) / 2
    shares = {"compute": 1 - (memory_s + call_s) / total_s, "memory": memory_s / total_s, "launches": call_s / total_s}
    return Timing(shares, layers, times_s, prior_inputs.host_s)
