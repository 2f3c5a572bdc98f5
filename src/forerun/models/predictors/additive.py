"""A predictor of any general family: a prior for each kernel, times the family's correction, added up."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from forerun.devices import Device
from forerun.devices.hosts import Host
from forerun.errors import ForerunError
from forerun.models.core.captured_step import KERNEL, CapturedStep
from forerun.models.core.card import Card, nearest_stack
from forerun.models.core.costs import LATENCY, MEMORY_COSTS, within_limits
from forerun.models.core.interface import Cost, Estimate, Timing
from forerun.models.core.intervals import NOTABLE_SHARE, Widening
from forerun.models.core.prior_inputs import PriorInputs, build_prior
from forerun.models.core.uncertainty import assess_coverage, beyond_range
from forerun.models.learned import serialisation
from forerun.models.learned.ensemble import Corrected, Ensemble
from forerun.models.learned.families import family_named
from forerun.models.predictors import breakdown, power
from forerun.models.predictors.batching import batch_steps
from forerun.models.predictors.blend import Blend
from forerun.models.predictors.calibration import Adjustable, Calibration
from forerun.models.predictors.crossover import host_bound_until
from forerun.models.predictors.fpga.estimate import design_estimate
from forerun.models.predictors.host import (
    HOST_REMEDY,
    KNOWN_HOST,
    corrected_on_host,
    guesses_host,
    host_assumption,
    stated_host,
)
from forerun.models.predictors.latency import Latency, LatencyEstimator, unfamiliar_share
from forerun.models.predictors.mlir import program_estimate
from forerun.workloads.core.stacks import CURRENT_TORCH

# By `Runtime.prior`: what turns corrected units into costs, where they are no kernels on a timeline.
_OWN_ESTIMATES = {"layers": design_estimate, "dispatches": program_estimate}
_MOST_PEERS = 8
_LEAST_CLOCK_SHARE, _ODD_CLOCK = 1 / 3, 1.15  # of those measured; a judged factor beyond them


@dataclass(frozen=True)
class AdditivePredictor:
    """Predicts a step's latency, and any other cost that it learned, from those of its kernels."""

    card: Card
    ensemble: Ensemble
    calibrations: tuple[Calibration, ...] = ()
    doubts: tuple[Widening, ...] = ()  # about the device's figures. They widen each latency, and are not stored.

    @property
    def costs(self) -> tuple[str, ...]:
        """The costs that it learned. With a power law of its own, energy and power are among them."""
        learned = self.ensemble.encoding.costs
        return learned if self.power_law is None else learned + power.COSTS

    @cached_property
    def power_law(self) -> power.PowerLaw | None:
        return power.read_power_law(self.card)

    @cached_property
    def served_tables(self) -> dict[Any, Any]:
        """The kernels' times of the servers that it was last asked about, as `serving.kernel_tables` keeps them."""
        return {}

    def with_power_law(self, law: power.PowerLaw) -> "AdditivePredictor":
        return replace(self, card=replace(self.card, fitted={**self.card.fitted, "power": law.to_dict()}))

    def with_calibration(self, new: Calibration) -> "AdditivePredictor":
        calibrations = (*(old for old in self.calibrations if old.device.name != new.device.name), new)
        fitted = {**self.card.fitted, "calibrations": [each.to_dict() for each in calibrations]}
        return AdditivePredictor(replace(self.card, fitted=fitted), self.ensemble, calibrations)

    def device_calibration(self, device: Device) -> Calibration | None:
        named = (each for each in self.calibrations if each.device.name == device.name)
        return next((each for each in named if each.applied_to(self.card).has_seen(device)), None)

    def corrected(self, captured: CapturedStep, device: Device, host: Host | None = None) -> Corrected:
        """Return the step's corrected prior. `device` is the step's, as this predictor knows it."""
        captured.require_kernels()
        if captured.schema is not self.card.schema:
            raise ForerunError(f"{self.card.name} has learned nothing that applies to {device.name}. Choose another.")
        card = self.card
        has_memory = not set(self.costs).isdisjoint(MEMORY_COSTS)
        reads_edges = family_named(card.family).reads_edges
        prior_inputs = build_prior(captured, device, reads_edges, has_memory, card.prior_revision)
        return corrected_on_host(self.ensemble, prior_inputs, card.has_run(device, captured.settings.runtime), host)

    def find_peers(self, device: Device) -> tuple[str, ...] | None:
        """Return a few devices of its kind that one with no data sheet may be like, or None if it has a data sheet."""
        if device.has_data_sheet:
            return None
        alike = [name for name, seen in self.card.about(LATENCY).devices.items() if seen.kind == device.kind]
        stride = max(1, math.ceil(len(alike) / _MOST_PEERS))
        return tuple(alike[::stride])

    def uncalibrated(self, captured: CapturedStep, device: Device, base_stack: str | None = None) -> Adjustable:
        """Return a step as a calibration sees it. `base_stack` answers for the current torch."""
        if captured.stack != CURRENT_TORCH or base_stack is None:
            base_stack = self.card.measured_stack(device, captured.stack)
        captured = self._as_learned(captured, base_stack)
        return self._adjustable(captured, self.corrected(captured, device), self.find_peers(device))

    def _as_learned(self, captured: CapturedStep, stack: str) -> CapturedStep:
        """The step under that stack, and with the prior that this predictor learned to correct."""
        if (captured.stack, captured.has_tf32_transposes) == (stack, self.card.has_tf32_transposes):
            return captured
        settings = replace(captured.settings, stack=stack)
        return replace(captured, settings=settings, has_tf32_transposes=self.card.has_tf32_transposes)

    def _measured_stack(self, captured: CapturedStep) -> str:
        """The stack whose rows answer for the step's. A calibration's come first."""
        calibration = self.device_calibration(captured.device)
        calibrated = [regime.stack for regime in calibration.regimes] if calibration else []
        measured = self.card.measured_stack(captured.device, captured.stack, captured.regime[2:])
        return nearest_stack(captured.stack, calibrated, [measured])

    def _adjustable(self, captured: CapturedStep, corrected: Corrected, peers: tuple[str, ...] | None) -> Adjustable:
        if peers is None:
            return Adjustable(corrected.prior_inputs, corrected.times)
        on_peers = {name: self.corrected(captured, self.card.devices[name]) for name in peers}
        return Adjustable(corrected.prior_inputs, corrected.times, Blend.from_peers(captured, on_peers))

    def calibration_for(self, device: Device, stack: str) -> Calibration | None:
        """Return the calibration to use, if any. Ten rows of a new stack do not overrule thousands of an old one."""
        calibration = self.device_calibration(device)
        is_its_stack = calibration is not None and any(stack == regime.stack for regime in calibration.regimes)
        return calibration if is_its_stack or stack not in self.card.stacks_measured_on(device) else None

    def _host(self, captured: CapturedStep, device: Device, calibration: Calibration | None) -> Host | None:
        """The host that the step states, unless this predictor has timed the user's own."""
        host = stated_host(captured.settings)
        is_open = host and guesses_host(self.card.about(LATENCY), self.ensemble.encoding.scales, calibration, device)
        return host if is_open else None

    def estimate(self, captured: CapturedStep) -> Estimate:
        """Return the step's costs with their intervals, and what a user has to be told about them."""
        if own_estimate := _OWN_ESTIMATES.get(captured.settings.runs_under.prior):
            corrected = self.corrected(captured, self.card.as_trained(captured.device))
            return own_estimate(self.card, captured, corrected, self.ensemble.encoding.exact)
        return self._estimate_kernels(captured)

    def _estimate_kernels(self, captured: CapturedStep) -> Estimate:
        stack = self._measured_stack(captured)
        calibration = self.calibration_for(captured.device, stack)
        captured = self._as_learned(captured, _base_stack(stack, calibration))
        device = calibration.device if calibration else self.card.as_trained(captured.device)
        host = self._host(captured, device, calibration)
        corrected = self.corrected(captured, device, host)

        costs: dict[str, Cost] = {}
        warnings: list[str] = []
        timing = None
        energy = Estimate()
        if LATENCY in self.costs:
            step = self._adjustable(captured, corrected, calibration.peers if calibration else None)
            latency = self._latency_estimator(calibration, step.prior_inputs, stack, host).latency(step)
            costs[LATENCY] = _adjusted(latency.cost, captured)
            warnings += _latency_warnings(latency, captured)
            timing = _timing(latency, captured, self.card.prior_revision)
            energy = self.energy_by_law(captured, costs[LATENCY])
            if calibration and (line := calibration.lines.get(power.POWER)):
                is_alike = any(regime.key[2:] == captured.regime[2:] for regime in calibration.regimes)
                energy = power.calibrated(energy, line, costs[LATENCY], device, is_alike)
        for name in corrected.others:
            if not (captured.device.has_data_sheet or self.card.about(name).has_seen(captured.device)):
                continue  # nothing at all is known of it
            costs[name], reasons = self._other_cost(name, corrected)
            if reasons:
                warnings.append(f"{name} is extrapolated: {'; '.join(reasons)}.")
        unknown = sorted({each.call.kind for each in captured.launches.kernels if each.work.op_class == "unknown"})
        if unknown:
            warnings.append(f"No formula for {', '.join(unknown)}: costed by bytes alone, which may be far too low.")
        assumptions = (calibration.summary, *energy.assumptions) if calibration else energy.assumptions
        if host:
            assumptions = (host_assumption(host, captured.device), *assumptions)
        elif captured.settings.host_cpu:
            warnings.append(KNOWN_HOST)
        return Estimate({**costs, **energy.costs}, assumptions, tuple(warnings), timing)

    def kernel_times_s(self, captured: CapturedStep) -> NDArray[Any]:
        """Return the seconds of each of a step's distinct kernels, as `estimate` takes them."""
        stack = self._measured_stack(captured)
        calibration = self.calibration_for(captured.device, stack)
        captured = self._as_learned(captured, _base_stack(stack, calibration))
        if calibration is None:
            return self.corrected(captured, self.card.as_trained(captured.device)).times.total_s
        step = self._adjustable(captured, self.corrected(captured, calibration.device), calibration.peers)
        return step.under(calibration.weights)[1].total_s

    def energy_by_law(self, captured: CapturedStep, latency: Cost) -> Estimate:
        """By its own law, or else the shipped one, unless it learned energy or power as it learns any other cost."""
        has_learned_it = any(cost in self.ensemble.encoding.costs for cost in power.COSTS)
        if has_learned_it or captured.device.platform.runs_on_host:
            return Estimate()
        law = self.power_law or power.shipped_power_law()
        return law.estimate(captured, latency) if law else Estimate()

    def latencies(self, captured_steps: Sequence[CapturedStep]) -> list[Cost]:
        """Return the latencies as `estimate` gives them, with the work that the steps share done once."""
        by_regime = defaultdict(list)
        for place, captured in enumerate(captured_steps):
            by_regime[captured.regime, captured.settings.clock_mhz, captured.settings.host_cpu].append(place)
        costs: dict[int, Cost] = {}
        for places in by_regime.values():
            alike = [captured_steps[place] for place in places]
            costs.update(zip(places, self._regime_latencies(alike), strict=True))
        return [costs[place] for place in range(len(captured_steps))]

    def _regime_latencies(self, alike: Sequence[CapturedStep]) -> Iterator[Cost]:
        """The steps share a regime, a clock and a host."""
        stack = self._measured_stack(alike[0])
        calibration = self.calibration_for(alike[0].device, stack)
        alike = [self._as_learned(captured, _base_stack(stack, calibration)) for captured in alike]
        device = calibration.device if calibration else self.card.as_trained(alike[0].device)
        peers = calibration.peers if calibration else None
        host = self._host(alike[0], device, calibration)
        _, _, mode, runtime, _ = alike[0].regime

        steps: Iterable[Adjustable]
        can_batch = family_named(self.card.family).sees_kernels_alone and mode != KERNEL
        if can_batch and self.ensemble.encoding.costs == (LATENCY,) and peers is None:
            has_run = self.card.has_run(device, runtime)
            steps = batch_steps(self.ensemble, alike, device, has_run, self.card.prior_revision, host)
        else:
            steps = (self._adjustable(captured, self.corrected(captured, device, host), peers) for captured in alike)
        estimator = None
        for captured, step in zip(alike, steps, strict=True):
            estimator = estimator or self._latency_estimator(calibration, step.prior_inputs, stack, host)
            yield _adjusted(estimator.latency(step).cost, captured)

    def _latency_estimator(
        self, calibration: Calibration | None, example: PriorInputs, stack: str, host: Host | None
    ) -> LatencyEstimator:
        scales = self.ensemble.encoding.scales
        example = replace(example, stack=stack)
        return LatencyEstimator(self.card.about(LATENCY), scales, calibration, example, bool(host), self.doubts)

    def _other_cost(self, name: str, corrected: Corrected) -> tuple[Cost, tuple[str, ...]]:
        prior_inputs = corrected.prior_inputs
        card = self.card.about(name)
        unfamiliar = unfamiliar_share(prior_inputs, corrected.times)
        interval = assess_coverage(card, prior_inputs).interval(unfamiliar, 0.0, prior_inputs.step.is_guessed)
        interval = interval.widened(*beyond_range(card, prior_inputs.sizes))
        value, low, high = (within_limits(name, end) for end in interval.around(name, corrected.others[name]))
        return Cost(value, low, high, interval.basis), interval.reasons

    def arrays(self) -> dict[str, NDArray[Any]]:
        return serialisation.ensemble_to_arrays(self.ensemble)

    @classmethod
    def from_arrays(cls, card: Card, arrays: Mapping[str, NDArray[Any]]) -> "AdditivePredictor":
        calibrations = tuple(map(Calibration.from_dict, card.fitted.get("calibrations", ())))
        if any(peer not in card.devices for each in calibrations for peer in each.peers or ()):
            raise ValueError("a calibration blends a device that the card lacks")
        loaded = cls(card, serialisation.load_ensemble(card, arrays), calibrations)
        if loaded.power_law and LATENCY not in loaded.costs:
            raise ValueError("a power law needs a latency")
        return loaded


def _base_stack(stack: str, calibration: Calibration | None) -> str:
    """A calibration's weights only apply to steps that are costed as its own rows were."""
    return calibration.base_stack if calibration and calibration.base_stack and stack == CURRENT_TORCH else stack


def _latency_warnings(latency: Latency, captured: CapturedStep) -> Iterator[str]:
    reasons = list(latency.reasons)
    if _has_odd_clock(captured):
        reasons.append(f"no GPU was measured at {_clock_share(captured):.0%} of its clock")
    if reasons:
        could_state_host = latency.unknown_host_share > NOTABLE_SHARE and not captured.device.launch_us
        remedy = f" {HOST_REMEDY}" if could_state_host else ""
        yield f"Latency is extrapolated: {'; '.join(reasons)}.{remedy}"


def _timing(latency: Latency, captured: CapturedStep, revision: int) -> Timing:
    prior_inputs, times, path = latency.prior_inputs, latency.times, latency.path
    layers = breakdown.by_layer(captured.operators, captured.launches, prior_inputs, times, path)
    crossover = host_bound_until(captured, prior_inputs, times, revision) if captured.device.has_data_sheet else None
    return Timing(breakdown.by_limit(prior_inputs, times, path), layers, times.total_s, prior_inputs.host_s, crossover)


def _clock_share(captured: CapturedStep) -> float:
    return (captured.settings.clock_mhz or captured.device.clock_mhz) / captured.device.clock_mhz


def _has_odd_clock(captured: CapturedStep) -> bool:
    return not _LEAST_CLOCK_SHARE <= _clock_share(captured) <= 1


def _adjusted(latency: Cost, captured: CapturedStep) -> Cost:
    """The latency, with an interval that allows for the settings that a step's kernels do not show."""
    if _has_odd_clock(captured):
        latency = Cost(latency.value, latency.low / _ODD_CLOCK, latency.high * _ODD_CLOCK, "extrapolated")
    return latency
