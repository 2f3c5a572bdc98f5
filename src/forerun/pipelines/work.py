"""What one sample asks of a part: a device's time, a delay and energy. A model's come from the predictors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from forerun._util.text import significant
from forerun.devices import UnknownDeviceError, find_device
from forerun.models.core.interface import Cost
from forerun.pipelines.intervals import combined, given_cost, inverse
from forerun.pipelines.parts import Part
from forerun.pipelines.quantities import Polynomial
from forerun.results.fpga import DesignPrediction, format_count, percent
from forerun.results.prediction import Prediction

Predict = Callable[[Mapping[str, Any]], Prediction]


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one sample asks of a part. None marks a cost that the part does not have."""

    busy_s: Cost | None = None  # summed over the devices that share it
    delay_s: Cost | None = None
    energy_j: Cost | None = None  # predicted
    batch: int = 1  # the samples that wait for each other
    group: int = 1  # the devices that work as one
    prediction: Prediction | None = None
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def estimate_work(part: Part, size_bytes: float, predict: Predict) -> Work:
    """Return what one sample of this size asks of a part, from the file's figures or from `predict`."""
    if part.question is None:
        if part.bandwidth_bytes_per_s:
            time_s = given_cost(size_bytes / part.bandwidth_bytes_per_s)
        elif part.time_s:
            time_s = given_cost(at_size(part, "time", part.time_s, size_bytes))
        else:
            return Work()
        return Work(busy_s=time_s, delay_s=time_s)
    with part.section.at():
        prediction = predict(part.question)
    if "energy_j" not in prediction.costs and not part.gives_power:
        source = "a vendor's estimator" if isinstance(prediction, DesignPrediction) else "a data sheet"
        raise part.section.fault(
            f"Forerun predicts no power on {prediction.device}. Add one device's, from a measurement or {source}, "
            'like power = "30 W".'
        )
    if isinstance(prediction, DesignPrediction):
        return _design_work(part, prediction, part.question["device"])
    part.section.refuse(["clock"], "only applies to an FPGA; clock_mhz locks a GPU's")
    return _step_work(part, prediction)


def at_size(part: Part, key: str, polynomial: Polynomial, size_bytes: float) -> float:
    """Evaluate the polynomial under a part's `key` for one message size, and refuse a negative result."""
    if (value := polynomial(size_bytes)) < 0:
        raise part.section.fault(f"This is negative for messages of {size_bytes:,.0f} bytes. Check its terms.", key)
    return value


def _step_work(part: Part, prediction: Prediction) -> Work:
    """A step's samples and energy are those of all its GPUs."""
    batch = prediction.global_batch
    group = prediction.device_count
    step_s = _cost(part, prediction, "latency_ms").scaled(1e-3)
    energy_j = prediction.costs.get("energy_j")
    return Work(
        busy_s=step_s.scaled(group / batch),
        delay_s=step_s,
        energy_j=energy_j.scaled(1 / batch) if energy_j and part.busy_power_w is None else None,
        batch=batch,
        group=group,
        prediction=prediction,
        assumptions=prediction.assumptions,
        warnings=prediction.warnings,
    )


def _design_work(part: Part, design: DesignPrediction, device: Any) -> Work:
    cycles, interval = (_cost(part, design, name) for name in ("cycles", "interval_cycles"))
    fmax = design.costs.get("fmax_mhz")
    warnings = list(design.warnings)
    clock_mhz = given_cost(part.clock_hz / 1e6 if part.clock_hz else _target_mhz(part, device))
    origin = "the file's"
    if not part.clock_hz:
        origin = "the lower of the device's target and the predicted Fmax" if fmax else "the device's target"
        clock_mhz = combined(min, clock_mhz, fmax) if fmax else clock_mhz
    elif fmax and clock_mhz.value > fmax.low:
        warnings.append(
            f"The clock is {'above' if clock_mhz.value > fmax.value else 'near'} the predicted Fmax of "
            f"{fmax.value:.0f} MHz (90% interval {fmax.low:.0f} to {fmax.high:.0f}). Lower it, or leave it out."
        )
    period_s = inverse(clock_mhz).scaled(1e-6)
    fullest = max(design.shares.values(), default=0)
    note = (
        f"Each chip holds one copy, which fills {percent(fullest)} of it, takes a sample every "
        f"{format_count(interval.value)} cycles and answers after {format_count(cycles.value)}. "
        f"The clock of {significant(clock_mhz.value)} MHz is {origin}"
        f"{'' if fmax else '; whether the design meets it is not predicted'}."
    )
    busy_s, delay_s = (combined(lambda count, period: count * period, each, period_s) for each in (interval, cycles))
    return Work(
        busy_s=busy_s,
        delay_s=delay_s,
        prediction=design,
        assumptions=(*design.assumptions, note),
        warnings=tuple(warnings),
    )


def _target_mhz(part: Part, device: Any) -> float:
    try:
        clock_mhz = find_device(device).clock_mhz
    except UnknownDeviceError:  # only the predictor knows it
        clock_mhz = None
    if not clock_mhz:
        raise part.section.fault('The device has no clock of its own. Add one, like clock = "200 MHz".')
    return clock_mhz


def _cost(part: Part, prediction: Prediction, name: str) -> Cost:
    if name not in prediction.costs:
        raise part.section.fault(f"The predictor {prediction.predictor} gives no {name} here. Choose another.")
    return prediction.costs[name]
