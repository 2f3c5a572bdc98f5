"""A generation's costs, added up from those of single steps."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.costs import LATENCY
from forerun.models.core.feature_schema import runtime_traits
from forerun.models.core.interface import Basis, Cost, Estimate, Predictor, Timing
from forerun.models.core.intervals import IntervalWidth, Widening
from forerun.models.predictors import breakdown
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.training.energy import job_energy
from forerun.workloads.core.generation import Generation
from forerun.workloads.core.graph import Graph
from forerun.workloads.generation.steps import Steps

PREFILL, DECODE_STEP = "prefill_ms", "decode_step_ms"
_ENERGY, _POWER = "energy_j", "power_w"
_EVEN_STRETCHES = 8  # and as many remainders of a length, which change how well a kernel's tiles fit
_MOST_DEPARTURES = 12  # steps at which requests finish, each of which starts a stretch
_BASES: tuple[Basis, ...] = ("measured", "learned", "extrapolated", "analytical")
# No data calibrates these widenings of the slow end of an interval: they are judgements.
_NARROW_SERVED_WEIGHTS = math.log(1.4)
_NARROW_EAGER_WEIGHTS = math.log(2.5)
_UNMEASURED_SHARDS = math.log(2)
_UNMEASURED_KERNELS = math.log(1.3)
_UNMEASURED_STAGES = ("recurrence", "indexer")
_MOST_MEASURED_DEVICES = 8


class _Stretch(NamedTuple):
    """Steps that are costed as the one in their middle."""

    steps: int
    estimate: Estimate


def captured_prefill(captured: CapturedStep) -> CapturedStep:
    """The step over the prompts, which also gives each request its first token."""
    return with_graph(captured, Steps(captured.graph)[0])


def captured_decode(captured: CapturedStep, share: float = 0.5) -> CapturedStep:
    """The decode step that far through the generation: the first at 0 and the last at 1."""
    steps = _generation(captured).decode_steps
    if not steps:
        raise ForerunError("A generation of one token has no decode step. Raise --new-tokens.")
    return with_graph(captured, Steps(captured.graph)[1 + round(share * (steps - 1))])


def costs_given(predictor: Predictor) -> tuple[str, ...]:
    """Return the names of the costs that a predictor can give for a generation."""
    if not isinstance(predictor, AdditivePredictor):
        return predictor.costs
    return (LATENCY, PREFILL, DECODE_STEP, _ENERGY, _POWER) if LATENCY in predictor.costs else ()


def estimate_workload(predictor: Predictor, captured: CapturedStep) -> Estimate:
    """Return a predictor's estimate of a step or of a whole generation.

    The graph of a generation holds only a few of its steps, so no predictor can cost it directly.
    """
    if captured.graph.generation is None or not isinstance(predictor, AdditivePredictor):
        return predictor.estimate(captured)
    generation = captured.graph.generation
    stretches = [_Stretch(steps, predictor.estimate(step)) for steps, step in representative_steps(captured)]
    prefill, *decodes = stretches
    costs = {LATENCY: _total(stretches, LATENCY), PREFILL: _total([prefill], LATENCY)}
    if decodes:
        costs[DECODE_STEP] = _total(decodes, LATENCY, 1 / generation.decode_steps)
    if all(_ENERGY in each.estimate.costs for each in stretches):
        costs |= {_ENERGY: _total(stretches, _ENERGY, _devices_at_work(generation)), _POWER: _mean_power(stretches)}
        if generation.pipeline_stages > 1:  # each GPU waits while the batch is at the other stages
            busy_share = 1 / generation.pipeline_stages
            costs |= job_energy(costs, costs[LATENCY], busy_share, captured.device, generation.device_count)
    widenings = list(_widenings(generation, captured.graph.step.precision))
    if widenings:
        costs = {name: _widened(name, cost, widenings) for name, cost in costs.items()}
    caveats = [widening.reason for widening in widenings]
    # Each step has its own figures in these, so the two that take longest speak for the rest.
    longest = max(decodes, key=lambda each: each.steps * each.estimate.costs[LATENCY].value, default=prefill)
    said = {"Prefill": prefill.estimate.warnings, "Decode": longest.estimate.warnings}
    shared = [warning for warning in said["Prefill"] if warning in said["Decode"]]
    own = [f"{phase}: {each[0].lower()}{each[1:]}" for phase in said for each in said[phase] if each not in shared]
    return Estimate(
        costs, prefill.estimate.assumptions, (*shared, *own, *caveats), _timing(stretches, longest.estimate.timing)
    )


def representative_steps(captured: CapturedStep) -> list[tuple[int, CapturedStep]]:
    """Return ordinary steps that stand for a generation, each with how often it runs. A step stands for itself."""
    generation = captured.graph.generation
    if generation is None:
        return [(1, captured)]
    if not captured.steps:
        graphs = Steps(captured.graph)
        captured.steps.extend([(count, with_graph(captured, graphs[at])) for at, count in _stretches(generation)])
    return [
        (count, step.moved(captured.device, with_graph(captured, step.graph).settings))
        for count, step in captured.steps
    ]


def total_flops(captured: CapturedStep) -> int:
    """Return the FLOPs of a step, a job's step or a generation, over all its passes and GPUs."""
    generation = captured.graph.generation
    if generation is None:
        layout = captured.settings.layout
        return captured.flops * layout.tensor_parallel * layout.all_passes
    return _devices_at_work(generation) * sum(steps * step.flops for steps, step in representative_steps(captured))


def _devices_at_work(generation: Generation) -> int:
    """The GPUs that run a step's kernels at the same time. Those kernels cover a pipeline's stages in turn."""
    return generation.devices * generation.attention_ranks


def _generation(captured: CapturedStep) -> Generation:
    if captured.graph.generation is None:
        raise ValueError("the graph is no generation")
    return captured.graph.generation


def with_graph(captured: CapturedStep, graph: Graph) -> CapturedStep:
    """Return an ordinary step of a generation, on the same device and stack."""
    settings = replace(captured.settings, mode="infer", batch=graph.step.batch, seq=None, new_tokens=None)
    return CapturedStep(graph, captured.device, settings)


def _stretches(generation: Generation) -> list[tuple[int, int]]:
    """A step near the middle of each, with remainders taken in turn, and its count of steps. First, the prefill."""
    steps = generation.decode_steps
    departures = sorted(set(generation.new_tokens))
    even = (1 + steps * part // _EVEN_STRETCHES for part in range(_EVEN_STRETCHES + 1))
    edges = sorted({0, *even, *departures[:: math.ceil(len(departures) / _MOST_DEPARTURES)]})
    found = []
    for place, (start, stop) in enumerate(pairwise(edges)):
        middle = (start + stop) // 2
        half = _EVEN_STRETCHES // 2
        shift = (place - middle + half) % _EVEN_STRETCHES - half if stop - start >= _EVEN_STRETCHES else 0
        found.append((middle + shift, stop - start))
    return found


def _total(stretches: Sequence[_Stretch], name: str, factor: float = 1) -> Cost:
    """The steps run the same kernels, so their errors go the same way, and the ends add up too."""
    return weighted_sum([(factor * each.steps, each.estimate.costs[name]) for each in stretches])


def _mean_power(stretches: Sequence[_Stretch]) -> Cost:
    """The power of one GPU, averaged over time."""
    times_ms = [each.steps * each.estimate.costs[LATENCY].value for each in stretches]
    if not all(_POWER in each.estimate.costs for each in stretches):
        return _total(stretches, _ENERGY, 1e3 / sum(times_ms))
    shares = (time_ms / sum(times_ms) for time_ms in times_ms)
    return weighted_sum([(share, each.estimate.costs[_POWER]) for share, each in zip(shares, stretches, strict=True)])


def weighted_sum(costs: Sequence[tuple[float, Cost]]) -> Cost:
    """Return the sum of costs whose errors go the same way, each times its weight."""
    value, low, high = (sum(weight * getattr(cost, end) for weight, cost in costs) for end in ("value", "low", "high"))
    return Cost(value, low, high, max((cost.basis for _, cost in costs), key=_BASES.index))


def _widenings(generation: Generation, precision: str) -> Iterator[Widening]:
    """What no measurement of a kernel covers. Each reason is a whole warning."""
    is_eager = not runtime_traits(generation.runtime).is_engine
    if generation.weight_bits or (is_eager and precision == "fp8"):
        what = f"{generation.weight_bits}-bit weights" if generation.weight_bits else "fp8 in eager PyTorch"
        reason = f"No measurement has {what}. The times are those of a good fused kernel"
        if is_eager:
            yield Widening(_NARROW_EAGER_WEIGHTS, f"{reason}; bitsandbytes, for one, can be slower than 16 bits.")
        else:
            yield Widening(_NARROW_SERVED_WEIGHTS, f"{reason}.")
    if is_eager and generation.devices > 1:
        reason = "No measurement shares an eager model between GPUs, which costs the host more time."
        yield Widening(_UNMEASURED_SHARDS, reason)
    if any(stage.kind in _UNMEASURED_STAGES for stage in generation.stages):
        reason = (
            "No measurement has the kernels of recurrent layers or of sparse attention. Their times are worked out."
        )
        yield Widening(_UNMEASURED_KERNELS, reason)
    if _devices_at_work(generation) > _MOST_MEASURED_DEVICES:
        yield Widening(_UNMEASURED_SHARDS, f"No measurement shares a model between over {_MOST_MEASURED_DEVICES} GPUs.")


def _widened(name: str, cost: Cost, widenings: Sequence[Widening]) -> Cost:
    """Slower kernels take more time and energy, but no more power."""
    if name == _POWER:
        return replace(cost, basis="analytical")
    interval = IntervalWidth(above=math.log(cost.high / cost.value)).widened(*widenings)
    return replace(cost, high=cost.value * interval.high_factor, basis="analytical")


def _timing(stretches: Sequence[_Stretch], longest: Timing | None) -> Timing | None:
    """Its kernels' times are those of the prefill, and its crossover is that of the `longest` stretch."""
    by_limit: defaultdict[str, float] = defaultdict(float)
    layers = []
    for steps, estimate in stretches:
        if estimate.timing is None:
            return None
        for limit, share in estimate.timing.time_shares.items():
            by_limit[limit] += steps * share * estimate.costs[LATENCY].value
        layers.append((steps, estimate.timing.layer_times))
    total_ms = sum(by_limit.values())
    first = stretches[0].estimate.timing
    return first and replace(
        first,
        host_bound_until_batch=longest.host_bound_until_batch if longest else None,
        time_shares={limit: time_ms / total_ms for limit, time_ms in by_limit.items()},
        layer_times=breakdown.over_steps(layers, total_ms),
    )
