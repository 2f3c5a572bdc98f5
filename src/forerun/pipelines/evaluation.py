"""Follows the samples through a pipeline, and adds up what they cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from forerun._util.text import significant
from forerun.models.core.interface import Cost
from forerun.pipelines.figures import in_hertz, prefixed
from forerun.pipelines.intervals import combined, given_cost, total
from forerun.pipelines.outcome import PartResult, PipelineResult, PowerSource
from forerun.pipelines.parts import Part, Pipeline
from forerun.pipelines.streams import Stream, arriving, leaving
from forerun.pipelines.work import Predict, Work, at_size, estimate_work

_ROUNDING = 1 - 1e-9  # a load of exactly two devices needs two
_IDLE_WORTH_A_WARNING = 0.25
_OVERFLOW = "The figures overflow. Check the exponents and the units."
_ZERO = given_cost(0)


def evaluate(pipeline: Pipeline, predict: Predict) -> PipelineResult:
    """Work out a pipeline's rates, power, devices and yield. `predict` answers for the stages that name a model."""
    streams: dict[str, Stream] = {}
    done_ms: dict[str, Cost | None] = {}  # from sensing until a sample leaves the part, on its slowest path
    parts = []
    for part in pipeline.parts:
        stream = arriving(part, [streams[name] for name in part.inputs], pipeline.relevant_share)
        streams[part.name] = leaving(part, stream)
        work = estimate_work(part, stream.size_bytes, predict)
        parts.append(_part_result(part, stream, streams[part.name], work, pipeline.technology_factor))
        before = [time for name in part.inputs if (time := done_ms[name])]
        times = [combined(lambda *each: max(each), *before) if before else None, parts[-1].latency_ms]
        done_ms[part.name] = total(*filter(None, times)) if any(times) else None
    output = streams[pipeline.output]
    power_w = total(*(part.power_w for part in parts))
    costs = {
        "power_w": power_w,
        "useful_samples_per_j": combined(lambda watts: output.relevant_hz / watts, power_w) if power_w.low else None,
        "latency_ms": done_ms[pipeline.output],
    }
    for cost in filter(None, costs.values()):
        if not math.isfinite(cost.high):
            raise pipeline.section.fault(_OVERFLOW)
    return PipelineResult(
        name=pipeline.name,
        file=str(pipeline.section.file),
        costs={name: cost for name, cost in costs.items() if cost},
        sensed_hz=output.sensed_hz,
        sensed_bytes_per_s=sum(part.output_bytes_per_s for part in parts if part.kind == "sensor"),
        output_hz=output.rate_hz,
        output_bytes_per_s=output.rate_hz * output.size_bytes,
        useful_hz=output.relevant_hz,
        precision=output.relevant_share,
        recall=output.passed.true_positive,
        parts=tuple(parts),
        assumptions=tuple(_assumptions(pipeline, parts, costs["latency_ms"] is not None)),
    )


def _part_result(part: Part, stream: Stream, output: Stream, work: Work, technology_factor: float) -> PartResult:
    assumptions = list(work.assumptions)
    warnings = list(work.warnings)
    busy = work.busy_s and work.busy_s.scaled(stream.rate_hz)  # how many devices or lanes, on average
    count = _count(part, stream, busy, work.group) if busy else given_cost(part.count or 1)
    if busy and busy.high * _ROUNDING > count.high * part.utilisation:
        needed = _needed(busy.high, part, work.group)
        warnings.append(f"{count.value:,.0f} may be too few: the slow end of the interval needs {needed:,} devices.")
    predicted_w = work.energy_j.scaled(stream.rate_hz) if work.energy_j else _ZERO
    power_w = _power_w(part, stream, busy or _ZERO, count, predicted_w)
    if technology_factor != 1 and work.energy_j:
        power_w = replace(power_w, basis="extrapolated")
    busy_share = busy and combined(lambda load: min(1, load / count.value), busy)
    draws_when_busy = work.energy_j or part.busy_power_w
    if busy_share and draws_when_busy and part.idle_power_w is None and 1 - busy_share.value > _IDLE_WORTH_A_WARNING:
        warnings.append(
            f"Its devices are idle for {1 - busy_share.value:.0%} of the time, and what they draw then is left out. "
            "Add idle_power."
        )
    if work.prediction and not work.energy_j:
        assumptions.append(f"Its power on {work.prediction.device} is the file's figure, not a prediction.")
    filling_s = (work.batch - 1) / stream.rate_hz if stream.rate_hz else 0
    has_latency = work.delay_s or part.latency_s is not None
    latency_s = total(work.delay_s or _ZERO, given_cost((part.latency_s or 0) + filling_s))
    rates = output.filters.get((part.name, "filter"))
    return PartResult(
        name=part.name,
        kind=part.kind,
        inputs=part.inputs,
        input_hz=stream.rate_hz,
        output_hz=output.rate_hz,
        output_bytes=output.size_bytes,
        output_bytes_per_s=output.rate_hz * output.size_bytes,
        relevant_share=output.relevant_share,
        true_positive=rates.true_positive if rates else None,
        false_positive=rates.false_positive if rates else None,
        count=count if busy or part.count else None,
        busy_share=busy_share,
        power_w=power_w.scaled(1 / technology_factor),
        predicted_power_w=predicted_w.value / technology_factor,
        power_source=_power_source(part, work),
        latency_ms=latency_s.scaled(1e3) if has_latency else None,
        prediction=work.prediction,
        assumptions=tuple(assumptions),
        warnings=tuple(warnings),
    )


def _needed(busy: float, part: Part, group: int) -> int:
    if not math.isfinite(groups := busy * _ROUNDING / part.utilisation / group):
        raise part.section.fault(_OVERFLOW)
    return group * max(1, math.ceil(groups))


def _count(part: Part, stream: Stream, busy: Cost, group: int) -> Cost:
    """A stage gets the devices that it needs, unless the file says how many. A link has one lane."""
    needed = combined(lambda load: _needed(load, part, group), busy)
    count = part.count
    if count is None and part.kind == "link":
        count = 1
    if count is None:
        return needed
    if count % group:
        raise part.section.fault(f"The model runs on {group} devices at once. Give a multiple of {group}.", "count")
    if needed.value <= count:
        return given_cost(count)
    if part.bandwidth_bytes_per_s:
        offered, capacity = (
            prefixed(8 * part.bandwidth_bytes_per_s * n, "bit/s") for n in (busy.value, count * part.utilisation)
        )
        raise part.section.fault(
            f"This link is overloaded: it is offered {offered} and carries {capacity}. Raise its bandwidth, or give it "
            f"more lanes: count = {needed.value:.0f}.",
            "bandwidth",
        )
    raise part.section.fault(
        f"This stage is overloaded: samples arrive at {in_hertz(stream.rate_hz)}, which takes {needed.value:,.0f} "
        f"devices, not {count:,}. Raise count, or leave it out.",
        "count",
    )


def _power_w(part: Part, stream: Stream, busy: Cost, count: Cost, predicted_w: Cost) -> Cost:
    energy_j = at_size(part, "energy", part.energy_j, stream.size_bytes) if part.energy_j else 0
    steady, working, idle = (watts or 0 for watts in (part.power_w, part.busy_power_w, part.idle_power_w))

    def watts(busy: float, count: float, predicted: float, uncertainty: float) -> float:
        own = stream.rate_hz * energy_j + count * steady + min(busy, count) * working + max(0, count - busy) * idle
        return predicted + uncertainty * own

    # What does not enter the power must not lend it its basis.
    by_load = working or idle
    return combined(
        watts,
        busy if by_load else _ZERO,
        count if by_load or steady else _ZERO,
        predicted_w,
        given_cost(1, part.tolerance),
    )


def _power_source(part: Part, work: Work) -> PowerSource | None:
    is_given = part.gives_power or part.idle_power_w is not None
    if work.energy_j:
        return "predicted and given" if is_given else "predicted"
    return "given" if is_given else None


def _assumptions(pipeline: Pipeline, parts: Sequence[PartResult], has_latency: bool) -> Iterator[str]:
    yield "The file's figures are taken as exact, unless a part has a tolerance. Rates are steady: nothing queues."
    if sum(part.filter is not None for part in pipeline.parts) > 1:
        yield "Filters err independently of each other."
    if any(part.prediction and part.true_positive is not None for part in parts):
        yield "How well a model filters is the file's figure. Forerun predicts its cost only."
    if (factor := pipeline.technology_factor) != 1:
        yield f"All power is divided by a technology factor of {significant(factor)}."
    if unpowered := [part.name for part in parts if not part.power_source]:
        yield f"No power is given for {_listed(unpowered)}."
    if has_latency and (untimed := [part.name for part in parts if part.kind != "sensor" and not part.latency_ms]):
        yield f"No latency is given for {_listed(untimed)}."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")
