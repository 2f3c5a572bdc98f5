"""Predicts what a server's users wait. It runs the queue three times: as is likeliest, and at each end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun._util.text import significant
from forerun.data.costs import CACHE_USE, CAPACITY, IN_FLIGHT, PERCENTILES, TPOT, TTFT, percentile_name
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card, Errors
from forerun.models.core.interface import Basis, Cost, Estimate, LoadPoint, UnderLoad
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.power import ENERGY, POWER
from forerun.models.predictors.serving import intervals
from forerun.models.predictors.serving.energy import Typical, mean_power, typical_iterations
from forerun.models.predictors.serving.figures import Outcome
from forerun.models.predictors.serving.server import Server
from forerun.models.predictors.serving.terms import Term, list_terms, own_terms, part_factors
from forerun.models.priors.engines import Engine
from forerun.models.priors.serving.iteration_times import IterationTimes
from forerun.workloads.core.request_trace import RequestTrace
from forerun.workloads.core.settings import Settings

_LARGEST_WEIGHT = 10
_CURVE_SHARES = (0.03, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.87, 0.93, 0.98)  # of the highest rate
_CURVE_POINTS = 10
_WITHOUT_ROOM = (
    "The waits and the highest rate are those of a pool with room for the longest request. With more room they "
    "would be far better, so do not plan on them."
)


@dataclass(frozen=True)
class ServingPredictor:
    """`weights` are those of `terms`. The ones on kernels hold only over the predictor that they were fitted over."""

    card: Card
    weights: Mapping[str, float]
    kernels: AdditivePredictor
    knows_kernels: bool = True

    costs = (TPOT, TTFT)

    def over(self, kernels: AdditivePredictor) -> "ServingPredictor":
        """Return the predictor that queues another's kernels, as they are."""
        return self if kernels is self.kernels else replace(self, kernels=kernels, knows_kernels=False)

    def terms(self, engine: Engine) -> list[Term]:
        """Return the terms that apply to a server."""
        return [*list_terms(engine, self.knows_kernels), *own_terms(engine)]

    def estimate(self, captured: CapturedStep) -> Estimate:
        """Return the waits, the throughput and the energy of a server under the question's load."""
        settings = captured.settings
        if not settings.is_under_load:
            raise ForerunError(f"{self.card.name} predicts servers under load. Add --rate, or choose another.")
        server = Server.from_question(captured, self.kernels)
        engine = server.engine
        terms = self.terms(engine)
        factors = part_factors(terms, self.weights)
        width = intervals.iteration_width(self.card, engine, terms)
        times = [server.times(factors * end) for end in (1, *intervals.end_factors(width))]
        # A full server's order of events is the same at any speed, so one run gives both ends.
        per_s = server.capacity_per_s(times[0])
        capacity = Cost(per_s, per_s / width.high_factor, per_s / width.low_factor, width.basis)
        first_token = intervals.nearest_errors(self.card, TTFT, engine)
        point_at = partial(_load_point, server, times, capacity, first_token)

        point, outcomes = point_at(settings)
        likeliest = outcomes[0]
        costs = dict(point.waits)
        costs[IN_FLIGHT] = _between([each.in_flight for each in outcomes], width.basis)
        pools_bytes = server.queues * server.policy.pool_bytes
        costs[CACHE_USE] = _between([each.cache_bytes / pools_bytes for each in outcomes], width.basis)
        costs[CAPACITY] = capacity
        rates = _rates(server, settings, outcomes, capacity)
        typical = typical_iterations(self.kernels, server.captured, likeliest.windows)
        working_share, gpu_share = server.working_share(likeliest.used_queues), server.gpu_share(likeliest.used_queues)
        if power := mean_power(self.kernels, typical, working_share):
            costs |= {ENERGY: _energy(power, rates["requests_per_s"], server.device_count), POWER: power}

        load = UnderLoad(
            alone=server.captured,
            point=point,
            lengths=server.mix,
            is_drifting=server.is_drifting,
            requests_per_client=round(likeliest.requests / settings.concurrency) if settings.concurrency else 0,
            most_in_flight=server.most_running,
            rates=rates,
            peak_cache_bytes=round(likeliest.peak_cache_bytes * gpu_share + server.prefix_bytes),
            preemptions_per_request=likeliest.preemptions_per_request,
            time_shares=_time_shares(typical),
            split=likeliest.split(times[0], working_share),
            curve=lambda: [point_at(each)[0] for each in _other_loads(server, settings, capacity)],
        )
        of_load = _load_warnings(settings, capacity, point) if engine.holds() else [_WITHOUT_ROOM]
        warnings = [*of_load, *(settings.trace.notes if settings.trace else ())]
        if width.reasons:
            warnings.append(f"The server's times are extrapolated: {'; '.join(width.reasons)}.")
        assumptions = list(typical[0].estimate.assumptions)
        if own_terms(engine)[0].name in self.weights:
            assumptions.insert(0, f"Calibrated on your own results of {engine.name} on {engine.device.name}.")
        return Estimate(costs, tuple(assumptions), tuple(warnings), load=load)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"weights": np.array([self.weights[name] for name in self.card.terms])}

    @classmethod
    def from_arrays(cls, card: Card, arrays: Mapping[str, NDArray[Any]], kernels: Any) -> "ServingPredictor":
        weights = dict(zip(card.terms, arrays["weights"].tolist(), strict=True))
        if not all(abs(weight) < _LARGEST_WEIGHT for weight in weights.values()) or TTFT not in card.other_costs:
            raise ValueError("the card is not a serving predictor's")
        return cls(card, weights, kernels)


def _load_point(
    server: Server, times: Sequence[IterationTimes], capacity: Cost, first_token: Errors, settings: Settings
) -> tuple[LoadPoint, list[Outcome]]:
    requests = server.requests(settings, capacity.value)
    outcomes = [Outcome.of(server, settings, server.runs(requests, each)) for each in times]
    waits = {}
    for name in outcomes[0].waits_ms:
        waits[name] = _between([each.waits_ms[name].mean() for each in outcomes], capacity.basis)
        by_end = [_percentiles(each.waits_ms[name]) for each in outcomes]
        for percent, (value, low, high) in zip(PERCENTILES, zip(*by_end, strict=True), strict=True):
            ends = [value, low, high * intervals.TAIL_FACTORS[percent]]
            waits[percentile_name(name, percent)] = _between(ends, capacity.basis)
    if settings.concurrency:  # how far clients keep in step moves the first token, and no iteration's time shows it
        for name in (TTFT, *(percentile_name(TTFT, percent) for percent in PERCENTILES)):
            cost = waits[name]
            ends = [cost.value, cost.low, cost.high, cost.value * first_token.low, cost.value * first_token.high]
            waits[name] = _between(ends, cost.basis)
    return LoadPoint(settings.concurrency or settings.rate or _mean_rate(settings.trace), waits), outcomes


def _percentiles(values: NDArray[np.float64]) -> list[float]:
    ordered = np.sort(values)
    places = np.array(PERCENTILES) / 100 * (len(ordered) - 1)
    found: list[float] = np.interp(places, np.arange(len(ordered)), ordered).tolist()
    return found


def _between(values: Sequence[float], basis: Basis) -> Cost:
    """The first is the likeliest."""
    return Cost(float(values[0]), float(min(values)), float(max(values)), basis)


def _mean_rate(trace: RequestTrace | None) -> float:
    """0 if its requests all come at once."""
    return (len(trace) - 1) / trace.arrival_s[-1] if trace and trace.arrival_s[-1] else 0.0


def _rates(server: Server, settings: Settings, outcomes: Sequence[Outcome], capacity: Cost) -> dict[str, Cost]:
    if settings.rate:
        requests = capacity.at_most(settings.rate)
    else:
        requests = _between([each.requests_per_s for each in outcomes], capacity.basis)
    new_tokens = sum(new for _, new in server.mix) / len(server.mix)
    return {"requests_per_s": requests, "tokens_per_s": requests.scaled(new_tokens)}


def _energy(power: Cost, requests_per_s: Cost, devices: int) -> Cost:
    """Of one request, on all GPUs. The errors of the power and of the throughput are taken to be independent."""
    value = devices * power.value / requests_per_s.value
    below = np.hypot(np.log(power.value / power.low), np.log(requests_per_s.high / requests_per_s.value))
    above = np.hypot(np.log(power.high / power.value), np.log(requests_per_s.value / requests_per_s.low))
    return Cost(value, float(value * np.exp(-below)), float(value * np.exp(above)), power.basis)


def _time_shares(typical: Sequence[Typical]) -> dict[str, float]:
    busy_share = sum(each.share for each in typical)
    shares: dict[str, float] = {}
    for each in typical:
        for limit, share in (each.estimate.timing.time_shares if each.estimate.timing else {}).items():
            shares[limit] = shares.get(limit, 0.0) + share * each.share / busy_share
    return shares


def _other_loads(server: Server, settings: Settings, capacity: Cost) -> Iterator[Settings]:
    """From a light load to a full one, of the question's kind. A trace's lengths are sent at each rate."""
    if not settings.concurrency:
        return (replace(settings, rate=share * capacity.value, trace=None) for share in _CURVE_SHARES)
    most = max(settings.concurrency, 2, 1.5 * server.most_running)
    counts = sorted({round(most ** (place / (_CURVE_POINTS - 1))) for place in range(_CURVE_POINTS)})
    return (replace(settings, concurrency=count) for count in counts)


def _load_warnings(settings: Settings, capacity: Cost, point: LoadPoint) -> Iterator[str]:
    holds, low, high = map(significant, (capacity.value, capacity.low, capacity.high))
    held = f"about {holds} requests a second (90% interval {low} to {high})"
    if settings.rate and settings.rate > capacity.value:
        yield (
            f"The server is overloaded: it holds {held}, and gets {settings.rate:g}. Its queue grows without end, so "
            "the waits are only those of the first requests. Lower --rate, or add --replicas."
        )
    elif settings.rate and settings.rate > capacity.low:
        yield f"The server may be overloaded: it holds {held}. If it is, the waits grow past their intervals."
    elif settings.trace and point.load > capacity.value:
        yield (
            f"The trace sends {significant(point.load)} requests a second, and the server holds {held}. "
            "The waits would grow with a longer trace."
        )
