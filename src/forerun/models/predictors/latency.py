"""From a step's kernel times to its latency and the interval around it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.captured_step import KERNEL
from forerun.models.core.card import Card
from forerun.models.core.interface import Cost
from forerun.models.core.intervals import Widening
from forerun.models.core.prior_inputs import PriorInputs
from forerun.models.core.uncertainty import after_calibration, assess_coverage
from forerun.models.learned.ensemble import KernelTimes
from forerun.models.learned.scales import Scales
from forerun.models.predictors.calibration import Adjustable, Calibration, weight_uncertainty
from forerun.models.predictors.host import guesses_host, host_factors, stated_host_widening
from forerun.models.priors.kernels.features import OP_CLASSES
from forerun.models.priors.kernels.roofline import TERMS
from forerun.models.priors.kernels.timeline import CriticalPath

_BOOST = 1.25  # over the sustained rate of the prior, for a card that runs above its listed clock
_UNKNOWN_OPERATOR_FACTOR = 30  # its arithmetic is not counted at all


class Latency(NamedTuple):
    """A step's latency, with the calibrated times and the critical path that it is the sum of."""

    cost: Cost
    reasons: tuple[str, ...]  # why it is extrapolated
    prior_inputs: PriorInputs
    times: KernelTimes
    path: CriticalPath
    unknown_host_share: float  # of the latency, on a host that was neither timed nor stated


class LatencyEstimator:
    """Serves all steps that run as `example` does: on its device and stack, in its mode, runtime and precision."""

    def __init__(
        self,
        card: Card,
        scales: Scales,
        calibration: Calibration | None,
        example: PriorInputs,
        is_host_stated: bool,
        doubts: tuple[Widening, ...] = (),
    ) -> None:
        self._doubts = doubts
        self._calibration = calibration
        self._guesses_host = guesses_host(card, scales, calibration, example.device)
        self._is_host_stated = is_host_stated
        self._host_ends = host_factors(card, example.device, is_host_stated)
        self._coverage = assess_coverage(calibration.applied_to(card) if calibration else card, example)

    def latency(self, step: Adjustable) -> Latency:
        """Run the timeline three times: with the likeliest times, and with those at each end of their interval."""
        prior_inputs, times = step.prior_inputs, step.times
        calibration = self._calibration
        if calibration:
            prior_inputs, times, _, gradient = step.under(calibration.weights)
        launch_s = times.total_s[prior_inputs.kernel_of]
        path = prior_inputs.critical_path(launch_s)
        latency_s = path.total_s(launch_s)

        host_share = path.host_s / latency_s if self._guesses_host else 0.0
        unfamiliar = unfamiliar_share(prior_inputs, times)
        unknown_host_share = 0.0 if self._is_host_stated else host_share
        interval = self._coverage.interval(unfamiliar, unknown_host_share, prior_inputs.step.is_guessed)
        if self._is_host_stated:
            interval = interval.widened(stated_host_widening(host_share))
        if calibration:
            log_uncertainty = weight_uncertainty(calibration.covariance, gradient)
            interval = after_calibration(interval, calibration.regimes[0].errors, log_uncertainty)
        interval = interval.widened(*self._doubts)
        low, high = interval.low_factor, interval.high_factor

        quickest_s = times.total_s * low
        if self._guesses_host and prior_inputs.device.has_data_sheet:
            quickest_s = _least_s(prior_inputs).clip(quickest_s, times.total_s)
        is_unknown = prior_inputs.op_class == OP_CLASSES.index("unknown")
        slowest_s = times.total_s * np.where(is_unknown, max(_UNKNOWN_OPERATOR_FACTOR, high), high)
        host_low, host_high = self._host_ends if self._guesses_host else (low, high)
        cost = Cost(
            value=latency_s * 1e3,
            low=prior_inputs.total_s(quickest_s, host_low) * 1e3,
            high=prior_inputs.total_s(slowest_s, host_high) * 1e3,
            basis=interval.basis,
        )
        return Latency(cost, interval.reasons, prior_inputs, times, path, unknown_host_share)


def _least_s(prior_inputs: PriorInputs) -> NDArray[np.float64]:
    """However wide the interval, arithmetic cannot outrun the chip, nor a served model's weights its memory."""
    least_s = prior_inputs.roofline_s[:, TERMS.index("matrix")]
    if prior_inputs.runs_under.is_engine and prior_inputs.mode != KERNEL:
        least_s = np.maximum(least_s, prior_inputs.roofline_s[:, TERMS.index("memory")])
    return least_s / _BOOST


def unfamiliar_share(prior_inputs: PriorInputs, times: KernelTimes) -> float:
    """Return the share of the device's time that is in kernels unlike those in training."""
    return float(prior_inputs.shares(times.total_s) @ (1 - times.trust))
