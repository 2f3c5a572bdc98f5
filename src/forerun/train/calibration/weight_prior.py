"""The prior over a calibration's weights, before it sees a row. All widths are natural logs."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.predictors.blend import COUNTS, Blend, weight_names
from forerun.models.predictors.calibration import TRAITS, Adjustable

_Floats = NDArray[np.float64]
# With a data sheet. The noise is about the shipped predictor's error on devices that it knows.
_TRAIT, _NOISE = {"gpu": 0.035, "cpu": 0.15}, {"gpu": 0.06, "cpu": 0.14}
_CLOCKS = ((0.7, 0.7), (0.4, 0.1))  # the host's and the device's: far off, or about as near as on a GPU left out
DOUBTS = np.array([0.7, 0.3] + [0.3] * (len(TRAITS) - 2))  # for the interval, in place of those
# With none. These were chosen on HELP's training and validation devices.
_BLEND_CLOCK, _BLEND_TRAIT, _BLEND_NOISE = 0.4, 0.4, 0.04
_PART, _GROUP, _NEEDLESS = 2.5, 1.0, 1.5
_UNLIKELY = -3.0


class WeightPrior(NamedTuple):
    """A Gaussian over the weights, with the noise that a timing is expected to have."""

    means: _Floats
    deviations: _Floats
    noise: float
    noise_deviation: float  # of its log


def weight_priors(steps: Sequence[Adjustable], measured_s: _Floats | None = None) -> list[WeightPrior]:
    """Return rival priors, of which the rows choose one."""
    blends = [step.blend for step in steps if step.blend]
    if not blends:
        kind = steps[0].prior_inputs.device.kind
        traits = [_TRAIT[kind]] * (len(TRAITS) - 2)
        return [WeightPrior(np.zeros(len(TRAITS)), np.array([*each, *traits]), _NOISE[kind], 0.5) for each in _CLOCKS]

    even = _even_logs(steps, blends)
    by_group = len(weight_names(blends[0].peers)) - len(even) - 1
    deviations = np.repeat(
        [_BLEND_CLOCK, _BLEND_TRAIT, _PART, _GROUP, _NEEDLESS], [2, len(TRAITS) - 2, len(even), by_group, 1]
    )
    # A device follows its peers, or else bare counts. It runs needless operators, or else drops them.
    is_peer = np.arange(len(even)) < len(blends[0].peers)
    unlikely_parts = [~is_peer, is_peer] if is_peer.any() and measured_s is not None else [np.zeros_like(is_peer)]
    logits = [-_UNLIKELY]
    if any(blend.needless_share.any() for blend in blends):
        logits.append(_UNLIKELY)
    priors = []
    for is_unlikely, logit in product(unlikely_parts, logits):
        means = np.concatenate([np.zeros(len(TRAITS)), even + _UNLIKELY * is_unlikely, np.zeros(by_group), [logit]])
        if measured_s is not None:
            means[:2] = log_shortfall(steps, measured_s, means)
        priors.append(WeightPrior(means, deviations, _BLEND_NOISE, 1.0))
    return priors


def log_shortfall(steps: Sequence[Adjustable], measured_s: _Floats, weights: _Floats) -> float:
    """Return the median log of measured over predicted time, under some weights."""
    return float(np.median(np.log(measured_s / [step.under(weights).total_s for step in steps])))


def _even_logs(steps: Sequence[Adjustable], blends: Sequence[Blend]) -> _Floats:
    """Weights that give each part an equal share of the predicted time. On a GPU, a count shares its own clock's."""
    own_s = np.array(
        [(step.times.total_s @ step.prior_inputs.counts, step.prior_inputs.host_s.sum()) for step in steps]
    )
    parts = np.array(
        [s.prior_inputs.counts @ (b.device_parts + b.host_parts) for s, b in zip(steps, blends, strict=True)]
    )
    wanted_s = np.tile(own_s.sum(1, keepdims=True), parts.shape[1])
    if steps[0].prior_inputs.device.platform.queues_kernels:
        wanted_s[:, -len(COUNTS) :] = own_s[:, [int(count == "launches") for count in COUNTS]]
    return np.asarray(-np.log((parts / wanted_s).mean(0).clip(1e-9) * parts.shape[1]))
