"""A server's power and energy, from those of its typical iterations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.interface import Cost, Estimate
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.generation import weighted_sum, with_graph
from forerun.models.predictors.power import POWER
from forerun.models.predictors.serving.figures import Window
from forerun.workloads.generation.engine import EngineKernels
from forerun.workloads.generation.serving import run_step

_FOR_EVER_MS = 1e12  # a step that takes so long draws only the static power


class Typical(NamedTuple):
    """An iteration that stands for a share of the time."""

    share: float
    step: CapturedStep
    estimate: Estimate


def typical_iterations(kernels: AdditivePredictor, captured: CapturedStep, windows: Sequence[Window]) -> list[Typical]:
    """Return the mean iteration that only decodes, and the mean one that reads prompts, if there are any."""
    generation = captured.graph.generation
    assert generation is not None
    stretches = np.concatenate([window.run.stretches for window in windows])
    spent_s = np.concatenate([window.stretch_shares() for window in windows]) * (
        stretches["end_s"] - stretches["start_s"]
    )
    total_s = sum(window.span_s for window in windows)
    found = []
    for reads_prompts in (False, True):
        weights = spent_s * ((stretches["tokens"] > stretches["decodes"]) == reads_prompts)
        if not weights.any():
            continue
        requests, decodes, context, tokens = (
            np.average(stretches[name], weights=weights) / generation.attention_ranks
            for name in ("requests", "decodes", "context", "tokens")
        )
        batch = {(1, max(2, round(context / decodes))): round(decodes)} if round(decodes) else {}
        if reads_prompts or not batch:
            prompts = max(1, round(requests - decodes))
            chunk = max(1, round((tokens - decodes) / prompts))
            batch[chunk, chunk] = prompts
        engine_kernels = EngineKernels(captured.graph.step.precision)
        run_step(engine_kernels, generation, batch)
        in_all = sum(new * count for (new, _), count in batch.items())
        sizes = replace(captured.graph.step, mode="infer", batch=sum(batch.values()), tokens=in_all)
        step = with_graph(captured, engine_kernels.graph(sizes))
        found.append(Typical(float(weights.sum() / total_s), step, kernels.estimate(step)))
    return found


def mean_power(kernels: AdditivePredictor, typical: Sequence[Typical], busy_gpus_share: float) -> Cost | None:
    """Return one GPU's mean power, idle time included. Only `busy_gpus_share` of them get requests at all."""
    idle = kernels.energy_by_law(typical[0].step, Cost(_FOR_EVER_MS, _FOR_EVER_MS, _FOR_EVER_MS, "learned")).costs
    if POWER not in idle or not all(POWER in each.estimate.costs for each in typical):
        return None
    busy = [(busy_gpus_share * each.share, each.estimate.costs[POWER]) for each in typical]
    return weighted_sum([*busy, (max(0.0, 1 - sum(share for share, _ in busy)), idle[POWER])])
