"""Calibrates memory and power, where a calibration's rows have them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.interface import Cost
from forerun.models.predictor_set import PredictorSet
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.cost_line import CostLine
from forerun.models.predictors.power import ENERGY, POWER
from forerun.train.calibration.fit import LEAST_ROWS, Timed, leave_out_in_turn
from forerun.train.data.left_out_errors import summarise_errors

MEMORY = "memory_bytes"
_Floats = NDArray[np.float64]
_NOISE, _SLOPE_DEVIATION = 0.03, 0.25  # of a reading, as a share; and of the slope, round 1
_SLOPES = (0.25, 4)
_LARGEST_FACTOR = 10  # between a prediction and a reading; a wrong unit is 1,000


class CostErrors(NamedTuple):
    """A cost's errors in percent: before calibration, and after one that left each row out."""

    rows: int
    before: float | None  # None if nothing predicted it
    after: float


class _Reading(NamedTuple):
    step: str  # its graph's hash
    measured: float
    fixed: float  # the part of the prediction that the slope leaves alone
    growing: float


def with_other_costs(
    calibrated: AdditivePredictor, predictors: PredictorSet, rows: Sequence[Timed], notes: list[str]
) -> tuple[AdditivePredictor, dict[str, CostErrors]]:
    """Add a line for each cost to the newest calibration. Why a cost gets none goes to `notes`."""
    lines, errors = {}, {}
    for cost, readings in ((MEMORY, _memory_readings(predictors, rows)), (POWER, _power_readings(calibrated, rows))):
        found = list(readings)
        if not found:
            continue
        steps, *columns = map(np.array, zip(*found, strict=True))
        measured, fixed, growing = columns
        before = (fixed + growing) / measured
        if len(set(steps)) < LEAST_ROWS:
            notes.append(f"{cost} is not calibrated: that takes {LEAST_ROWS} different steps with it.")
        elif before.any() and not 1 / _LARGEST_FACTOR < np.median(before) < _LARGEST_FACTOR:
            notes.append(
                f"{cost} is not calibrated: it is {1 / np.median(before):.3g} times the prediction. Check its unit."
            )
        else:
            lines[cost] = line = _line(steps, measured, fixed, growing)
            before_percent = 100 * float(np.abs(before - 1).mean()) if before.any() else None
            errors[cost] = CostErrors(len(found), before_percent, line.errors.mape_percent)
    is_memory_unused = MEMORY not in lines and any(MEMORY in row.other_costs for row in rows)
    if is_memory_unused and not rows[0].captured.device.platform.has_own_memory:
        notes.append(f"{MEMORY} is calibrated only on a GPU.")
    return calibrated.with_calibration(replace(calibrated.calibrations[-1], lines=lines)), errors


def _memory_readings(predictors: PredictorSet, rows: Sequence[Timed]) -> Iterator[_Reading]:
    uncalibrated = replace(predictors.memory, calibrations=())
    for row in rows:
        if row.other_costs.get(MEMORY) and (estimate := uncalibrated.estimate(row.captured)).memory:
            context_bytes = estimate.memory.context_bytes
            tensor_bytes = estimate.costs[MEMORY].value - context_bytes
            yield _Reading(row.captured.graph.content_hash, row.other_costs[MEMORY], context_bytes, tensor_bytes)


def _power_readings(predictor: AdditivePredictor, rows: Sequence[Timed]) -> Iterator[_Reading]:
    """The law is given the measured latency, so that its errors are not put down to the power."""
    for row in rows:
        if power_w := row.other_costs.get(POWER) or 1e3 * row.other_costs.get(ENERGY, 0) / row.latency_ms:
            latency = Cost(row.latency_ms, row.latency_ms, row.latency_ms, "measured")
            predicted = predictor.energy_by_law(row.captured, latency).costs.get(POWER)
            yield _Reading(row.captured.graph.content_hash, power_w, 0.0, predicted.value if predicted else 0.0)


def _line(steps: NDArray[np.str_], measured: _Floats, fixed: _Floats, growing: _Floats) -> CostLine:
    predicted = np.zeros(len(steps))
    for kept, left_out in leave_out_in_turn(steps.tolist()):
        offset, slope = _fitted(measured[kept], fixed[kept], growing[kept])
        predicted[left_out] = (fixed + offset + slope * growing)[left_out]
    ratios = measured / predicted.clip(measured / _LARGEST_FACTOR)
    return CostLine(*_fitted(measured, fixed, growing), summarise_errors(ratios.tolist()))


def _fitted(measured: _Floats, fixed: _Floats, growing: _Floats) -> tuple[float, float]:
    """Least squares of the relative errors. Rows that are all of one size leave the slope near 1."""
    scale = measured.min()
    design = np.column_stack([scale / measured, growing / measured]) / _NOISE
    wanted = (1 - (fixed + growing) / measured) / _NOISE
    precision = design.T @ design + np.diag([1, _SLOPE_DEVIATION**-2])
    offset, more_slope = np.linalg.solve(precision, design.T @ wanted)
    return float(offset * scale), float(np.clip(1 + more_slope, *_SLOPES))
