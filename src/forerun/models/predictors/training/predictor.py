"""Predicts a job's step. Another predictor costs one pass's kernels, and this one schedules and corrects them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card
from forerun.models.core.costs import LATENCY
from forerun.models.core.interface import Basis, Cost, Estimate, JobTiming, LayerTimes, Timing
from forerun.models.core.intervals import LOW_SIDE_SHARE, IntervalWidth
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.host import host_factors
from forerun.models.predictors.training import intervals
from forerun.models.predictors.training.collective_law import CollectiveLaw
from forerun.models.predictors.training.energy import job_energy
from forerun.models.predictors.training.job_prior import JobPrior
from forerun.models.predictors.training.parts import TRANSFER_PARTS, Part
from forerun.models.predictors.training.terms import as_corrected, is_like_the_rows, list_terms, part_factors
from forerun.models.priors.training.pipeline import OPTIMIZER, JobRun
from forerun.models.priors.training.streams import COMMUNICATION
from forerun.workloads.core.layout import Layout

COMPUTE, BUBBLE = "compute", "bubble"
_OPTIMIZER_LAYER = "(optimizer)"
_WAITING_LAYERS = {COMMUNICATION: "(communication)", BUBBLE: "(pipeline bubble)"}
_LIKELIEST, _NO_TRANSFERS = 0, 1  # the first two scenarios
_WITHOUT_TRANSFERS = np.array([part not in TRANSFER_PARTS for part in Part], float)
_LARGEST_WEIGHT = 10


@dataclass(frozen=True)
class TrainingPredictor:
    """`weights` are those of `terms`. The ones on kernels hold only over the predictor that they were fitted over."""

    card: Card
    weights: Mapping[str, float]
    law: CollectiveLaw
    kernels: AdditivePredictor
    knows_kernels: bool = True

    costs = (LATENCY,)

    def over(self, kernels: AdditivePredictor) -> "TrainingPredictor":
        """Return the predictor that schedules another's kernels, as they are."""
        return self if kernels is self.kernels else replace(self, kernels=kernels, knows_kernels=False)

    def changes(self, captured: CapturedStep) -> bool:
        """Whether a step's latency is any other than that of its kernels, run once."""
        return bool(captured.settings.beyond_plain_step()) or self._corrects(captured) or _is_qlora(captured)

    def _corrects(self, captured: CapturedStep) -> bool:
        return self.knows_kernels and captured.settings.mode == "train" and is_like_the_rows(captured)

    def estimate(self, captured: CapturedStep) -> Estimate:
        """Return the costs of one optimiser step on all of the job's GPUs."""
        if captured.settings.mode != "train":
            raise ForerunError(f"{self.card.name} predicts training steps. Add --mode train, or choose another.")
        corrects = self._corrects(captured)
        one_pass = self.kernels.estimate(as_corrected(captured) if corrects else captured)
        assert one_pass.timing is not None
        prior = JobPrior.from_pass(captured, one_pass.timing, self.law)
        measured = intervals.measured_width(self.card, captured, one_pass.timing.kernel_s) if corrects else None
        guesses = list(intervals.job_guesses(captured, self.law))
        if measured:
            host_ends = host_factors(self.kernels.card, captured.device, bool(captured.settings.host_cpu))
            guesses += intervals.kernel_guesses(captured, host_ends, not measured.reasons, self.weights)

        ends = [scenario for guess in guesses for scenario in guess.scenarios()]
        likeliest = part_factors(list(list_terms(captured, corrects)), self.weights)
        run = prior.run(likeliest[:, None] * np.transpose([np.ones(len(Part)), _WITHOUT_TRANSFERS, *ends]))
        job = JobTiming(_split_ms(run, prior.layout.passes), run)
        if not self.changes(captured):
            return replace(one_pass, job=job)

        total_s = run.pipeline.total_s
        width = measured or intervals.pass_width(one_pass.costs[LATENCY])
        width = width.widened(*intervals.layout_widenings(captured), low_side_share=LOW_SIDE_SHARE)
        width = intervals.with_guesses(width, guesses, np.log(total_s[_NO_TRANSFERS + 1 :] / total_s[_LIKELIEST]))
        latency = _latency(
            1e3 * float(total_s[_LIKELIEST]), width, "learned" if measured else one_pass.costs[LATENCY].basis
        )
        busy_share = _busy_share(run, prior.layout)
        energy = job_energy(one_pass.costs, latency, busy_share, captured.device, prior.layout.devices)
        warnings = [] if measured else list(one_pass.warnings)
        if width.reasons:
            warnings.append(f"The job's time is extrapolated: {'; '.join(width.reasons)}.")
        # Any other cost that the kernels' predictor learned is that of one plain pass.
        others = {} if captured.settings.beyond_plain_step() else one_pass.costs
        timing = _timing(one_pass.timing, job.split_ms)
        return Estimate({**others, LATENCY: latency, **energy}, one_pass.assumptions, tuple(warnings), timing, job)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"weights": np.array([self.weights[name] for name in self.card.terms])}

    @classmethod
    def from_arrays(cls, card: Card, arrays: Mapping[str, NDArray[Any]], kernels: Any) -> "TrainingPredictor":
        weights = dict(zip(card.terms, arrays["weights"].tolist(), strict=True))
        if not all(abs(weight) < _LARGEST_WEIGHT for weight in weights.values()) or not card.fitted["op_classes"]:
            raise ValueError("the card is not a training predictor's")
        return cls(card, weights, CollectiveLaw.from_dict(card.fitted["collectives"]), kernels)


def _is_qlora(captured: CapturedStep) -> bool:
    return captured.settings.mode == "train" and bool(captured.graph.step.checkpoint_bits)


def _latency(value_ms: float, width: IntervalWidth, basis: Basis) -> Cost:
    return Cost(
        value_ms, value_ms * width.low_factor, value_ms * width.high_factor, "extrapolated" if width.reasons else basis
    )


def _split_ms(run: JobRun, passes: int) -> dict[str, float]:
    """Communication is what the step would save if every transfer were free. The rest is the busiest stage's."""
    free_s = float(run.pipeline.total_s[_NO_TRANSFERS])
    compute_s = max(float(stage.busy_s(passes)[_NO_TRANSFERS]) for stage in run.stages)
    optimizer_s = max(float(stage.optimizer_s[_NO_TRANSFERS]) for stage in run.stages)
    split_s = {
        COMPUTE: compute_s,
        COMMUNICATION: max(0.0, float(run.pipeline.total_s[_LIKELIEST]) - free_s),
        BUBBLE: max(0.0, free_s - compute_s - optimizer_s) if len(run.stages) > 1 else 0.0,
        OPTIMIZER: optimizer_s,
    }
    return {part: 1e3 * time_s for part, time_s in split_s.items()}


def _busy_share(run: JobRun, layout: Layout) -> float:
    """The share of a step for which a GPU computes, over all stages. An offloaded optimiser leaves it idle."""
    busy_s = [stage.busy_s(layout.passes) + stage.optimizer_s * (not layout.offload) for stage in run.stages]
    return float(np.mean(busy_s, axis=0)[_NO_TRANSFERS] / run.pipeline.total_s[_LIKELIEST])


def _timing(one_pass: Timing, split_ms: Mapping[str, float]) -> Timing:
    total_ms = math.fsum(split_ms.values())
    waiting = {part: split_ms[part] / total_ms for part in _WAITING_LAYERS if split_ms[part]}
    busy_share = 1 - sum(waiting.values())
    shares = {limit: share * busy_share for limit, share in one_pass.time_shares.items()}
    layers = sorted(_layers(one_pass.layer_times, split_ms), key=lambda layer: -layer[2])
    names, operators, times_ms = zip(*layers, strict=True)
    layer_times = LayerTimes(names, operators, np.array(times_ms), np.array(times_ms) / total_ms)
    return replace(one_pass, time_shares=shares | waiting, layer_times=layer_times)


def _layers(one_pass: LayerTimes, split_ms: Mapping[str, float]) -> Iterator[tuple[str, str, float]]:
    """The layers share out the time of computing as they do in one pass."""
    layers = list(zip(one_pass.names, one_pass.operators, one_pass.latency_ms.tolist(), strict=True))
    own = [layer for layer in layers if layer[0] != _OPTIMIZER_LAYER]
    factor = split_ms[COMPUTE] / sum(time_ms for _, _, time_ms in own)
    yield from ((name, operator, factor * time_ms) for name, operator, time_ms in own)
    if split_ms[OPTIMIZER]:
        operator = next((operator for name, operator, _ in layers if name == _OPTIMIZER_LAYER), "")
        yield _OPTIMIZER_LAYER, operator, split_ms[OPTIMIZER]
    yield from ((name, "", split_ms[part]) for part, name in _WAITING_LAYERS.items() if split_ms[part])
