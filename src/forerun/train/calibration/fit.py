"""Adapts a latency predictor to one device, from a few steps that were timed on it."""

import hashlib
import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Errors, Regime
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.calibration import Calibration
from forerun.train.calibration.posterior import NOISE_IN_INTERVAL, fit_posterior, most_informative
from forerun.train.data.leakage import fingerprint
from forerun.workloads.core.stacks import CURRENT_TORCH

LEAST_ROWS = 3
_MOST_FOLDS = 30  # up to here, each row is left out alone
_LEAST_SHARE_COVERED = 0.8  # of the rows left out, or the interval is widened; one of ten may be disturbed
_LARGEST_FACTOR = 30  # between a data sheet and the truth; a wrong unit is 60 or 1,000
_WIDEST_FACTOR = 1000
# The timed models are as a rule ones that the predictor learned on other devices. It misses others by this much more.
_NEW_FAMILY = {"gpu": 0.07, "cpu": 0.2}


class Timed(NamedTuple):
    """A step, and its measured latency."""

    model: str
    captured: CapturedStep
    latency_ms: float
    other_costs: Mapping[str, float] = MappingProxyType({})


class Checked(NamedTuple):
    """One row, predicted before calibration, and after it by a calibration that left the row out."""

    model: str
    batch: int
    measured_ms: float
    before_ms: float
    after_ms: float


def calibrate(base: AdditivePredictor, rows: Sequence[Timed]) -> tuple[AdditivePredictor, list[Checked]]:
    """Return the calibrated predictor, and each row's errors before and after.

    All rows are of one device. An earlier calibration of it is replaced, and those of others stay.
    """
    distinct = len({row.captured.graph.content_hash for row in rows})
    if distinct < LEAST_ROWS:
        raise ForerunError(
            f"Calibration needs at least {LEAST_ROWS} different steps, and has {distinct}. "
            "Measure about ten: --suggest FILE lists the most telling ones."
        )
    device = base.card.as_trained(rows[0].captured.device)
    base_stack = _base_stack(base, [row.captured for row in rows])
    steps = [base.uncalibrated(row.captured, device, base_stack) for row in rows]
    measured_s = np.array([row.latency_ms for row in rows]) / 1e3
    before_s = np.array([step.prior_inputs.total_s(step.times.total_s) for step in steps])
    is_known = device.has_data_sheet or base.card.has_seen(device)
    ratio = np.median(measured_s / before_s)
    if is_known and abs(math.log(ratio)) > math.log(_LARGEST_FACTOR):
        raise ForerunError(
            f"The timings are {ratio:.3g} times what {device.name} should take. Check the heading's unit, and that "
            "each step was timed until the device was idle. If they are right, calibrate under a new --device name."
        )
    after_s, reaches = np.zeros((2, len(rows)))
    for kept, left_out in leave_out_in_turn([row.captured.graph.content_hash for row in rows]):
        without = fit_posterior([steps[index] for index in kept], measured_s[kept])
        for index in left_out:
            adjusted = steps[index].under(without.weights)
            after_s[index] = adjusted.total_s
            reaches[index] = without.reach(adjusted.gradient)

    posterior = fit_posterior(steps, measured_s)
    widening = max(1.0, float(np.quantile(np.abs(np.log(after_s / measured_s)) / reaches, _LEAST_SHARE_COVERED)))
    of_new_family = _NEW_FAMILY[device.kind] if device.has_data_sheet else 0.0
    if device.has_data_sheet and device.platform.queues_kernels:  # the worse its rows fit, the more families differ
        of_new_family = max(of_new_family, NOISE_IN_INTERVAL * posterior.noise)
    log_reach = math.hypot(widening * NOISE_IN_INTERVAL * posterior.noise, of_new_family)
    reach = math.exp(min(log_reach, math.log(_WIDEST_FACTOR)))
    mape_percent = round(100 * float(np.abs(after_s / measured_s - 1).mean()), 2)
    errors = Errors(len(rows), mape_percent, round(1 / reach, 4), round(reach, 4))
    runs = {
        (row.captured.stack, step.prior_inputs.mode, step.prior_inputs.runtime, step.prior_inputs.step.precision)
        for row, step in zip(rows, steps, strict=True)
    }
    labels = json.dumps(sorted((row.captured.graph.content_hash, row.latency_ms) for row in rows))
    calibration = Calibration(
        device=device,
        regimes=tuple(Regime(device.name, *run, errors) for run in sorted(runs)),
        weights=posterior.weights,
        covariance=posterior.covariance * widening**2,
        provenance={
            "rows": len(rows),
            "rows_sha256": hashlib.sha256(labels.encode()).hexdigest(),
            "seen": fingerprint((row.model, device.name) for row in rows),
        },
        peers=base.find_peers(device),
        base_stack=base_stack,
    )
    checked = [
        Checked(row.model, row.captured.graph.step.batch, row.latency_ms, 1e3 * before, 1e3 * after)
        for row, before, after in zip(rows, before_s.tolist(), after_s.tolist(), strict=True)
    ]
    return base.with_calibration(calibration), checked


def leave_out_in_turn(graph_hashes: Sequence[str]) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield the places of the rows that each fold keeps, and of those that it leaves out.

    Repeats of a step leave together, or each would vouch for the other.
    """
    folds = np.unique(graph_hashes, return_inverse=True)[1] % _MOST_FOLDS
    for fold in np.unique(folds):
        yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def worth_measuring(base: AdditivePredictor, captured_steps: Sequence[CapturedStep], count: int) -> list[int]:
    """Return the places in `captured_steps` of those to measure, the most informative first."""
    base_stack = _base_stack(base, captured_steps)
    steps = [base.uncalibrated(each, base.card.as_trained(each.device), base_stack) for each in captured_steps]
    return most_informative(steps, count)


def _base_stack(base: AdditivePredictor, captured_steps: Sequence[CapturedStep]) -> str:
    """The measured stack that answers for the current torch, in the steps' commonest way of running."""
    run = statistics.mode(captured.regime[2:] for captured in captured_steps)
    return base.card.measured_stack(captured_steps[0].device, CURRENT_TORCH, run)
