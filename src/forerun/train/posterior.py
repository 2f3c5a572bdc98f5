"""Fits a calibration's weights to a few step times, and picks the steps that would say most about them."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.devices import Device
from forerun.models.calibration import TRAITS, Adjustable, doubt_of

_Floats = NDArray[np.float64]


class Prior(NamedTuple):
    """Standard deviations, as natural logs."""

    host: float
    device: float
    trait: float
    noise: float

    def variances(self, trait_scale: float = 1.0) -> _Floats:
        return np.array([self.host**2, self.device**2, *[(self.trait * trait_scale) ** 2] * (len(TRAITS) - 2)])


def prior_of(device: Device) -> Prior:
    noise = 0.06 if device.kind == "gpu" else 0.14  # about the shipped predictor's errors on devices that it knows
    return Prior(0.7, 0.7, 0.09, noise) if device.has_data_sheet else Prior(2.0, 4.0, 0.15, noise)


# The rows choose among multiples of the trait's and the noise's size. Ten say little, so the usual ones are favoured.
_SCALES = tuple(2 ** (step / 2) for step in range(-3, 8))
_SCALE_DEVIATION = 0.5
_ITERATIONS = 10
_LARGEST_MOVE = 1.0
_DEGREES_OF_FREEDOM = 4  # of Student's t, so that one disturbed timing cannot steer the fit
NOISE_IN_INTERVAL = 2.13  # its 95th percentile


class Posterior(NamedTuple):
    weights: _Floats
    covariance: _Floats
    noise: float

    def reach(self, gradient: _Floats) -> float:
        """Half the width of a step's 90% interval, as a log."""
        return math.hypot(NOISE_IN_INTERVAL * self.noise, doubt_of(self.covariance, gradient))


def fit_posterior(steps: Sequence[Adjustable], measured_s: _Floats, prior: Prior) -> Posterior:
    """A step waits for the host or for the device, so there are local optima: start with the host scaled, and not."""

    def errors(weights: _Floats) -> _Floats:
        return np.array(
            [math.log(each / step.under(weights).total_s) for step, each in zip(steps, measured_s, strict=True)]
        )

    def badness(found: Posterior) -> float:
        misfit = (_DEGREES_OF_FREEDOM + 1) * np.log1p((errors(found.weights) / prior.noise) ** 2 / _DEGREES_OF_FREEDOM)
        return float(misfit.sum() + (found.weights**2 / prior.variances()).sum())

    shift = float(np.median(errors(np.zeros(len(TRAITS)))))
    hosts = (0.0, shift) if abs(shift) > prior.host / 2 else (0.0,)
    starts = (np.array([host, shift, *[0.0] * (len(TRAITS) - 2)]) for host in hosts)
    return min((_descend(steps, measured_s, prior, start) for start in starts), key=badness)


def _descend(steps: Sequence[Adjustable], measured_s: _Floats, prior: Prior, weights: _Floats) -> Posterior:
    """Gauss-Newton on the log of each step's time."""
    trust = np.ones(len(steps))
    for _ in range(_ITERATIONS):
        adjusted = [step.under(weights) for step in steps]
        slopes = np.array([each.gradient for each in adjusted])
        targets = np.log(measured_s / [each.total_s for each in adjusted]) + slopes @ weights
        root = np.sqrt(trust)
        best = _most_likely(slopes * root[:, None], targets * root, prior)
        errors = (targets - slopes @ best.weights) / best.noise
        trust = (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM + errors**2)
        move = best.weights - weights
        weights = weights + move / max(1.0, np.abs(move).max() / _LARGEST_MOVE)
    return best._replace(weights=weights)


def _most_likely(slopes: _Floats, targets: _Floats, prior: Prior) -> Posterior:
    """Bayesian linear regression, at the scales that explain the rows best."""
    scales = np.array(list(product(_SCALES, _SCALES)))
    variances = np.array([prior.variances(scale) for scale in scales[:, 0]])
    noise_variances = (prior.noise * scales[:, 1]) ** 2
    precisions = slopes.T @ slopes / noise_variances[:, None, None] + np.eye(len(TRAITS)) / variances[:, None, :]
    pulls = slopes.T @ targets / noise_variances[:, None]
    means = np.linalg.solve(precisions, pulls[..., None])[..., 0]
    misfit = targets @ targets / noise_variances - (pulls * means).sum(1)
    volume = np.linalg.slogdet(precisions)[1] + np.log(variances).sum(1) + len(targets) * np.log(noise_variances)
    best = int((misfit + volume + ((np.log(scales) / _SCALE_DEVIATION) ** 2).sum(1)).argmin())
    return Posterior(means[best], np.linalg.inv(precisions[best]), math.sqrt(noise_variances[best]))


def most_informative(steps: Sequence[Adjustable], count: int, prior: Prior) -> list[int]:
    """Greedily, the steps whose times would leave the least doubt about all of them."""
    slopes = np.array([step.under(np.zeros(len(TRAITS))).gradient for step in steps])
    covariance, chosen = slopes * prior.variances() @ slopes.T, list[int]()
    for _ in range(min(count, len(steps))):
        spread = covariance.diagonal() + prior.noise**2
        gains = (covariance**2).sum(0) / spread
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        covariance = covariance - np.outer(covariance[best], covariance[best]) / spread[best]
    return chosen
