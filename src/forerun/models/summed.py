"""A predictor of any general family: a prior for each kernel, times the family's correction, added up."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.devices import Device
from forerun.errors import ForerunError
from forerun.models import breakdown, members
from forerun.models.calibration import Adjustable, Calibration, doubt_of
from forerun.models.card import Card
from forerun.models.case import Case
from forerun.models.correctors import reads_edges
from forerun.models.costs import LATENCY, MEMORY_COSTS, floor_of, within_limits
from forerun.models.ensemble import Corrected, Ensemble, KernelTimes
from forerun.models.features import FAMILIES
from forerun.models.predictor import Cost, Estimate, Timing
from forerun.models.prior import TERMS
from forerun.models.problem import Problem
from forerun.models.timeline import CriticalPath
from forerun.models.uncertainty import HOST_FACTOR, beyond_range, spread_of

_BOOST = 1.25  # over the sustained rate of the prior, for a card that runs above its listed clock
_UNKNOWN_OPERATOR_FACTOR = 30  # its arithmetic is not counted at all
_SLOW_LINK_GB_S = 10  # PCIe with no peer-to-peer access


class Latency(NamedTuple):
    cost: Cost
    reasons: tuple[str, ...]  # why it is extrapolated
    problem: Problem
    times: KernelTimes
    path: CriticalPath


@dataclass(frozen=True)
class SummedPredictor:
    card: Card
    ensemble: Ensemble
    calibrations: tuple[Calibration, ...] = ()

    @property
    def costs(self) -> tuple[str, ...]:
        return self.ensemble.encoding.costs

    def with_calibration(self, new: Calibration) -> "SummedPredictor":
        calibrations = (*(old for old in self.calibrations if old.device.name != new.device.name), new)
        fitted = {**self.card.fitted, "calibrations": [each.to_dict() for each in calibrations]}
        return SummedPredictor(replace(self.card, fitted=fitted), self.ensemble, calibrations)

    def calibration_of(self, device: Device) -> Calibration | None:
        named = (each for each in self.calibrations if each.device.name == device.name)
        return next((each for each in named if each.applied_to(self.card).has_seen(device)), None)

    def corrected(self, case: Case, device: Device) -> Corrected:
        """`device` is the case's, as this predictor knows it."""
        if not case.launches.kernels:
            raise ForerunError("The model runs no operator on these inputs. Check that forward uses them.")
        problem = case.problem(device, reads_edges(self.card.family), not set(self.costs).isdisjoint(MEMORY_COSTS))
        return self.ensemble.corrected(problem, self.card.has_seen(device))

    def uncalibrated(self, case: Case, device: Device) -> Adjustable:
        corrected = self.corrected(case, device)
        return Adjustable(corrected.problem, corrected.times)

    def calibration_for(self, device: Device, stack: str) -> Calibration | None:
        """Ten rows of a new stack do not overrule thousands of an old one."""
        calibration = self.calibration_of(device)
        is_its_stack = calibration is not None and any(stack == regime.stack for regime in calibration.regimes)
        return calibration if is_its_stack or stack not in self.card.stacks_measured_on(device) else None

    def estimate(self, case: Case) -> Estimate:
        calibration, launches = self.calibration_for(case.device, case.stack), case.launches
        corrected = self.corrected(case, calibration.device if calibration else self.card.as_trained(case.device))
        costs, warnings, timing = {}, [], None
        if LATENCY in self.costs:
            step = Adjustable(corrected.problem, corrected.times)
            costs[LATENCY], reasons, problem, times, path = self.latency(step, calibration)
            warnings += [f"Latency is extrapolated: {'; '.join(reasons)}."] if reasons else []
            if (case.settings.devices or 1) > 1:
                high = costs[LATENCY].high + _exchange_ms(case)
                costs[LATENCY] = replace(costs[LATENCY], high=high, basis="extrapolated")
                warnings.append(
                    "The latency is that of one GPU working alone. Only the top of its interval allows for the traffic "
                    f"between GPUs, at {_SLOW_LINK_GB_S} GB/s."
                )
            layers = breakdown.by_layer(case.graph, launches, problem, times, path)
            timing = Timing(breakdown.by_limit(problem, times, path), layers, times.total_s)
        for name in corrected.others:
            costs[name], reasons = self._other_cost(name, corrected)
            warnings += [f"{name} is extrapolated: {'; '.join(reasons)}."] if reasons else []
        if unknown := sorted({kernel.call.kind for kernel in launches.kernels if kernel.work.family == "unknown"}):
            warnings.append(f"No formula for {', '.join(unknown)}: costed by bytes alone, which may be far too low.")
        return Estimate(costs, (calibration.summary,) if calibration else (), tuple(warnings), timing)

    def latency(self, step: Adjustable, calibration: Calibration | None) -> Latency:
        problem, times, card = step.problem, step.times, self.card.about(LATENCY)
        if calibration:
            problem, times, _, gradient = step.under(calibration.weights)
        launch_s = times.total_s[problem.kernel_of]
        path = problem.critical_path(launch_s)
        latency_s, device = path.total_s(launch_s), problem.device

        # On a CPU the host's time is part of what was learned, and on a GPU whose rows waited for it.
        is_bare_gpu = device.kind == "gpu" and not calibration
        guesses_host = is_bare_gpu and not (self.ensemble.encoding.scales.knows_host(device) and card.has_seen(device))
        host_factor, host_share = (HOST_FACTOR, path.host_s / latency_s) if guesses_host else (None, 0.0)
        card = calibration.applied_to(card) if calibration else card
        spread = spread_of(card, problem, _unfamiliar_share(problem, times), host_share)
        if calibration:
            spread = spread.after_calibration(calibration.regimes[0].errors, doubt_of(calibration.covariance, gradient))
        # However wide the interval, arithmetic cannot outrun the chip.
        floor_s = np.minimum(times.total_s, problem.roofline_s[:, TERMS.index("matrix")] / _BOOST)
        quickest_s = np.maximum(times.total_s * spread.low, floor_s * (guesses_host and device.has_data_sheet))
        is_unknown = problem.family == FAMILIES.index("unknown")
        slowest_s = times.total_s * np.where(is_unknown, max(_UNKNOWN_OPERATOR_FACTOR, spread.high), spread.high)
        cost = Cost(
            value=latency_s * 1e3,
            low=problem.total_s(quickest_s, 1 / host_factor if host_factor else spread.low) * 1e3,
            high=problem.total_s(slowest_s, host_factor or spread.high) * 1e3,
            basis="extrapolated" if spread.reasons else "learned",
        )
        return Latency(cost, spread.reasons, problem, times, path)

    def _other_cost(self, name: str, corrected: Corrected) -> tuple[Cost, tuple[str, ...]]:
        problem, card, floor = corrected.problem, self.card.about(name), floor_of(name)
        spread = spread_of(card, problem, _unfamiliar_share(problem, corrected.times), 0.0)
        spread = spread.joined(beyond_range(card, problem.sizes))
        ends = ((corrected.others[name] + floor) * factor - floor for factor in (1, spread.low, spread.high))
        value, low, high = (within_limits(name, end) for end in ends)
        return Cost(value, low, high, "extrapolated" if spread.reasons else "learned"), spread.reasons

    def arrays(self) -> dict[str, NDArray[Any]]:
        return members.arrays_of(self.ensemble)

    @classmethod
    def from_arrays(cls, card: Card, arrays: Mapping[str, NDArray[Any]]) -> "SummedPredictor":
        calibrations = tuple(map(Calibration.from_dict, card.fitted.get("calibrations", ())))
        return cls(card, members.ensemble_of(card, arrays), calibrations)


def _unfamiliar_share(problem: Problem, times: KernelTimes) -> float:
    return float(problem.shares(times.total_s) @ (1 - times.trust))


def _exchange_ms(case: Case) -> float:
    """Over a ring, with nothing overlapped. DDP reduces gradients; FSDP also gathers the weights twice."""
    step, devices = case.graph.step, case.settings.devices or 1
    gradient_bytes = step.parameter_bytes * step.trainable_parameters / max(1, step.parameters)
    sent_bytes = 2 * gradient_bytes if case.settings.sharding == "ddp" else gradient_bytes + 2 * step.parameter_bytes
    return sent_bytes * (devices - 1) / devices / _SLOW_LINK_GB_S / 1e6
