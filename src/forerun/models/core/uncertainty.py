"""The ways in which a step of kernels lies outside a predictor's training data, and how much each one matters.

Widths are natural logs of a factor. `intervals` adds them up.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from forerun.devices import Device
from forerun.models.core.captured_step import FP32_WITH_TF32, KERNEL
from forerun.models.core.card import Card, Errors, Regime
from forerun.models.core.gaps import Gap, gap_size
from forerun.models.core.intervals import LOW_SIDE_SHARE, IntervalWidth, Widening, total_size
from forerun.models.core.network import stack_term
from forerun.models.core.prior_inputs import PriorInputs
from forerun.workloads.core.stacks import stack_version

# No data calibrates these: they are judgements. Those that rows can be left out for are in `gaps`.
_NO_DATA_FOR_KIND = math.log(3)
_NO_DEVICE_LEFT_OUT = math.log(1.7)
_UNFAMILIAR_KERNEL = math.log(2)
_PER_DOUBLING_OF_BALANCE = math.log(1.3)
_PER_DOUBLING_OF_SIZE = math.log(1.1)
_GUESSED_WORK = math.log(2)
_NOTABLE_GAPS = math.log(1.1)  # together. Under it, an answer is about as sure as a learned one, and is called so.
_ROWS_TO_JUDGE_BY = 10
_MODE_NAMES = {"infer": "inference", "train": "training", KERNEL: "timing of single kernels"}
_POOR_CALIBRATION_PERCENT = 35
_NOTABLE_UNCERTAINTY = 2  # times the width for a step like the measured ones


@dataclass(frozen=True)
class DataCoverage:
    """How a way of running models stands to the training data, whatever the model."""

    nearest: Errors | None  # of the regime most like it; None if no device of its kind was seen
    widenings: tuple[Widening, ...]

    def interval(self, unfamiliar_share: float, host_share: float, is_guessed: bool) -> IntervalWidth:
        """Return the interval of one step. The shares are of its time: in unfamiliar kernels, and on a guessed host."""
        if self.nearest is None:
            return IntervalWidth().widened(*self.widenings)
        widenings = list(self.widenings)
        if is_guessed:
            widenings.append(Widening(_GUESSED_WORK, "the work that the model does had to be assumed"))
        unfamiliar = f"{unfamiliar_share:.0%} of the device's time is in kernels unlike any that were measured"
        widenings.append(Widening.for_share(_UNFAMILIAR_KERNEL, unfamiliar_share, unfamiliar))
        # Only a reason: the host's own time is varied by its gap.
        on_host = f"{host_share:.0%} of the time is the host issuing kernels, which depends on its processor"
        widenings.append(Widening.for_share(0.0, host_share, on_host))
        return IntervalWidth.from_errors(self.nearest).widened(*widenings, low_side_share=LOW_SIDE_SHARE)


def after_calibration(interval: IntervalWidth, errors: Errors, log_uncertainty: float) -> IntervalWidth:
    """Allow for a calibration's own `errors`, and for what its few rows leave open about this step."""
    noise_below, noise_above = -math.log(errors.low), math.log(errors.high)
    interval = interval._replace(below=max(interval.below, noise_below), above=max(interval.above, noise_above))
    is_unlike = log_uncertainty > _NOTABLE_UNCERTAINTY * noise_above
    widenings = [
        Widening(log_uncertainty, "it is unlike the steps that were timed for calibration" if is_unlike else "")
    ]
    if errors.mape_percent > _POOR_CALIBRATION_PERCENT:
        widenings.append(Widening(0.0, f"the calibration missed its own rows by {errors.mape_percent:,.0f}%"))
    return interval.widened(*widenings)


def unseen_keys(kind: str, mode: str, runtime: str, precision: str) -> tuple[str, str]:
    """Return two keys of `Card.unseen_device`: the exact one, which needs enough rows, and the general one."""
    general = f"{kind} {KERNEL}" if mode == KERNEL else kind
    return f"{general} {runtime} {'16-bit' if '16' in precision else precision}", general


def assess_coverage(card: Card, prior_inputs: PriorInputs) -> DataCoverage:
    """Find the measured regime that is nearest to how a step runs, and each way in which the two differ."""
    device, step, runtime = prior_inputs.device, prior_inputs.step, prior_inputs.runtime
    of_kind = [regime for regime in card.regimes if card.devices[regime.device].kind == device.kind]
    if not of_kind:
        return DataCoverage(None, (Widening(_NO_DATA_FOR_KIND, f"the predictor has seen no {device.kind.upper()}"),))
    is_seen = card.has_seen(device)
    mode = prior_inputs.mode if any(regime.mode == KERNEL for regime in of_kind) else step.mode
    on_device = [regime for regime in of_kind if is_seen and regime.device == device.name]
    alike = [regime for regime in of_kind if (regime.mode, regime.runtime) == (mode, runtime)]
    nearest = min(alike or of_kind, key=_mismatch_with(prior_inputs))
    is_measured_here = nearest in on_device and nearest in alike
    stack = stack_term(prior_inputs.stack)
    what = f"{runtime} {_MODE_NAMES[mode]}"

    exact_key, general_key = unseen_keys(device.kind, mode, runtime, step.precision)
    left_out = card.unseen_device.get(exact_key) or card.unseen_device.get(general_key)

    has_stack = stack in {stack_term(regime.stack) for regime in on_device}
    size_of = partial(gap_size, card, device.kind)
    widenings = []
    if not is_seen:
        widenings.append(_unseen_device(card, device, has_errors=left_out is not None))
    elif not has_stack:
        widenings.append(Widening(size_of(Gap.STACK), f"{prior_inputs.stack} was not measured on {device.name}"))
    elif is_measured_here and stack_term(nearest.stack) != stack:
        widenings.append(Widening(size_of(Gap.STACK), f"{what} was measured only on {nearest.stack}"))
    platforms = (card.devices[regime.device].platform for regime in of_kind)
    if all(platform.has_cuda_libraries != device.platform.has_cuda_libraries for platform in platforms):
        widenings.append(Widening(_NO_DATA_FOR_KIND, f"no device was measured under {device.platform.name}"))
    own_rows = nearest.own_rows
    is_unchecked = False  # by rows left out of this way of running, on any device
    if is_measured_here and own_rows is not None and own_rows < _ROWS_TO_JUDGE_BY:
        all_rows = sum(regime.own_rows or 0 for regime in alike if regime.precision == nearest.precision)
        size = size_of(Gap.RUN_ON_DEVICE if all_rows - own_rows >= _ROWS_TO_JUDGE_BY else Gap.RUN)
        is_unchecked = all_rows < _ROWS_TO_JUDGE_BY and card.prior_revision > 3
        reason = f"only {own_rows} of the rows left out in training are {what} on {device.name}"
        widenings.append(Widening(size * (1 - own_rows / _ROWS_TO_JUDGE_BY), reason))
    if not alike:
        widenings.append(Widening(size_of(Gap.RUN), f"{what} was not measured on any {device.kind.upper()}"))
    elif is_seen and nearest not in on_device:
        reason = f"{what} was not measured on {device.name}"
        if any((regime.mode, regime.runtime) == (KERNEL, runtime) for regime in on_device):
            reason += ", only its kernels"
        widenings.append(Widening(size_of(Gap.RUN_ON_DEVICE), reason))
    if step.precision != nearest.precision:
        both_half = "16" in step.precision and "16" in nearest.precision
        size = size_of(Gap.HALF_PRECISION if both_half else Gap.PRECISION)
        asked = "fp32 with TF32 convolutions" if step.precision == FP32_WITH_TF32 else step.precision
        widenings.append(Widening(size, f"the measurements are {nearest.precision}, not {asked}"))

    if has_stack and total_size(*widenings) < _NOTABLE_GAPS:
        widenings = [Widening(each.size) for each in widenings]
    errors = nearest.errors
    if is_unchecked and left_out and _width(left_out) > _width(errors):
        errors = left_out  # its own are borrowed from unlike runs, so it is no surer than a device never seen
    is_judged = left_out is not None and (exact_key in card.unseen_device or _width(left_out) > _width(errors))
    return DataCoverage(left_out if is_judged and not card.has_run(device, runtime) else errors, tuple(widenings))


def _unseen_device(card: Card, device: Device, has_errors: bool) -> Widening:
    """`has_errors` says whether the card knows how wrong it was on devices left out."""
    in_errors = gap_size(card, device.kind, Gap.BALANCE) / math.log(2)
    doublings = max(0.0, balance_doublings(device, card.devices.values()) - in_errors)
    parts = [Widening(_PER_DOUBLING_OF_BALANCE * doublings)]
    if not has_errors:
        parts.append(Widening(_NO_DEVICE_LEFT_OUT))
    return Widening(total_size(*parts), unseen_reason(card, device))


def _width(errors: Errors) -> float:
    return errors.high / errors.low


def beyond_range(card: Card, sizes: Mapping[str, float]) -> list[Widening]:
    """Return the widenings for a step that is larger or smaller than any in training.

    They are for a cost that is no sum over kernels, such as memory: familiar kernels do not make its step familiar.
    """
    doublings = {}
    for name, size in sizes.items():
        low, high = card.valid_range.get(name, (size, size))
        doublings[name] = max(0.0, math.log2((1 + low) / (1 + size)), math.log2((1 + size) / (1 + high)))
    # The sizes grow together, so each is named but only the farthest counts.
    named = [Widening(0.0, f"its {name} lie outside the training data") for name in sizes if doublings[name] > 1]
    return [Widening(_PER_DOUBLING_OF_SIZE * max(doublings.values())), *named]


def _mismatch_with(prior_inputs: PriorInputs) -> Callable[[Regime], tuple[object, ...]]:
    """Return what sorts regimes from the one most like the step, with the difference that matters most first."""
    precision = prior_inputs.step.precision
    is_kernel = prior_inputs.mode == KERNEL
    stack = stack_term(prior_inputs.stack)
    return lambda regime: (
        (regime.mode == KERNEL) != is_kernel,
        regime.device != prior_inputs.device.name,
        ("16" in regime.precision) != ("16" in precision),
        regime.precision != precision,
        stack_term(regime.stack) != stack,
        [-part for part in (*stack_version(regime.stack), 0)],  # the newest first
    )


def unseen_reason(card: Card, device: Device) -> str:
    """Say that a device was not trained on."""
    return f"{unseen_name(card, device)} is not in the training data"


def unseen_name(card: Card, device: Device) -> str:
    """Name a device that was not trained on, apart from any of the same name that was."""
    return f"{device.name} with these figures" if device.name in card.devices else device.name


def balance_doublings(device: Device, others: Iterable[Device]) -> float:
    """Return how far a device's balance lies from that of the nearest other one of its kind."""
    alike = (seen for seen in others if seen.kind == device.kind)
    return min(math.dist(_balance(device), _balance(seen)) for seen in alike)


def _balance(device: Device) -> list[float]:
    """Arithmetic against issue rate and against bandwidth: ratios that set a design apart, whatever its size."""
    peak = device.peak_tflops.get("fp16", device.peak_tflops["fp32"])
    issue_rate = device.parallel_units * device.clock_mhz
    return [math.log2(peak / issue_rate), math.log2(peak / device.bandwidth_gb_s)]
