"""From measured jobs and collectives to a `training` predictor, and from the jobs alone to the `mfu` baseline."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from forerun._util.progress import Progress
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card, Regime
from forerun.models.core.costs import LATENCY
from forerun.models.core.shipped import shipped_card
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.training.collective_law import CollectiveLaw
from forerun.models.predictors.training.intervals import tuning_of
from forerun.models.predictors.training.job_prior import JobPrior
from forerun.models.predictors.training.mfu_baseline import MfuPredictor, peak_ms, require_language_model
from forerun.models.predictors.training.predictor import TrainingPredictor
from forerun.models.predictors.training.terms import Term, as_corrected, is_like_the_rows, list_terms
from forerun.models.storage import load_predictor
from forerun.train.data.left_out_errors import summarise_errors
from forerun.train.data.rows import Rows, filter_rows, map_captured
from forerun.train.data.splits import Split
from forerun.train.recipe import Recipe
from forerun.train.trainers.card_errors import provenance
from forerun.train.trainers.training.collectives import fit_law, read_collective
from forerun.train.trainers.training.weights import Job, linearised_at_best
from forerun.train.trainers.whole_step import Sample, load_samples
from forerun.workloads.core.front_ends import front_end_for

_Kept = NDArray[np.bool_]  # for each sample, whether a fit sees it


class _Scheduled(NamedTuple):
    """What the `training` family keeps of a row's step."""

    prior: JobPrior
    terms: list[Term]
    op_classes: set[str]
    tuning: str


class _AtPeak(NamedTuple):
    """What the baseline keeps of it."""

    time_ms: float
    tuning: str


def train_jobs(recipe: Recipe, rows: Rows, split: Split, progress: Progress) -> TrainingPredictor:
    """Train on rows of training steps. With no rows of collectives, the shipped law of those is kept."""
    collectives = filter_rows(rows, lambda row: front_end_for(row.model).is_kernel)
    if timed := list(map_captured(read_collective, collectives, progress)):
        law = fit_law(timed)
    else:
        law = CollectiveLaw.from_dict(shipped_card("training").fitted["collectives"])
    samples = load_samples(job_rows(rows), partial(_summary, law), progress)
    jobs = [
        Job(each.summary.prior, each.summary.terms, each.row.costs[LATENCY] / 1e3, each.row.source, each.row.group)
        for each in samples
    ]
    problem = linearised_at_best(jobs, recipe.options, progress)
    weights = problem.solved(np.ones(len(jobs), bool), recipe.options)

    def left_out(is_kept: _Kept) -> list[float]:
        others = problem.solved(is_kept, recipe.options)
        return [1e3 * jobs[place].predicted_s(others) for place in np.flatnonzero(~is_kept)]

    op_classes = sorted({op_class for each in samples for op_class in each.summary.op_classes})
    card = _card(recipe, rows, split, samples, left_out)
    card = replace(card, terms=tuple(weights), fitted={"collectives": law.to_dict(), "op_classes": op_classes})
    return TrainingPredictor(card, weights, law, _kernel_predictor())


def train_mfu(recipe: Recipe, rows: Rows, split: Split, progress: Progress) -> MfuPredictor:
    """Fit one share of the peak for each GPU: the median of its rows'."""
    rows = job_rows(rows)
    samples = load_samples(rows, _at_peak, progress)
    ideal_ms = np.array([each.summary.time_ms for each in samples])
    shares = ideal_ms / [each.row.costs[LATENCY] for each in samples]
    devices = np.array([each.row.device for each in samples])

    def median(device: str, is_kept: _Kept) -> float:
        is_own = is_kept & (devices == device)
        return float(np.median(shares[is_own if is_own.any() else is_kept]))

    def left_out(is_kept: _Kept) -> list[float]:
        return [ideal_ms[place] / median(devices[place], is_kept) for place in np.flatnonzero(~is_kept)]

    card = _card(recipe, rows, split, samples, left_out)
    return MfuPredictor(card, np.array([median(name, np.ones(len(samples), bool)) for name in card.devices]))


def job_rows(rows: Rows) -> Rows:
    """Return the rows of training steps."""
    found = filter_rows(rows, lambda row: row.settings.mode == "train" and not front_end_for(row.model).is_kernel)
    if len({row.group for each in found.values() for row in each}) < 2:
        raise ForerunError("This family learns from timed training steps of two models or more. Add such rows.")
    return found


def _kernel_predictor() -> AdditivePredictor:
    return cast(AdditivePredictor, load_predictor())


def _summary(law: CollectiveLaw, captured: CapturedStep) -> _Scheduled:
    require_language_model(captured)
    corrects = is_like_the_rows(captured)
    terms = list(list_terms(captured, corrects))
    captured = as_corrected(captured) if corrects else captured
    # Many layouts run the same kernels, which are costed once.
    key = _summary, captured.graph.step, captured.regime, captured.settings.host_cpu, captured.settings.clock_mhz
    memo = captured.operators.graph.stream_memo
    timing = memo[key] = memo.get(key) or _kernel_predictor().estimate(captured).timing
    assert timing is not None
    op_classes = {each.work.op_class for each in captured.launches.kernels}
    return _Scheduled(JobPrior.from_pass(captured, timing, law), terms, op_classes, tuning_of(captured))


def _at_peak(captured: CapturedStep) -> _AtPeak:
    return _AtPeak(peak_ms(captured), tuning_of(captured))


def _card(
    recipe: Recipe, rows: Rows, split: Split, samples: Sequence[Sample[Any]], left_out: Callable[[_Kept], list[float]]
) -> Card:
    """Each model is left out in turn. `left_out` takes which samples are kept, and predicts the others."""
    groups = np.array([each.row.group for each in samples])
    predicted_ms = np.zeros(len(samples))
    for group in set(groups):
        predicted_ms[groups == group] = left_out(groups != group)
    # A job's software is seldom stated, and its precision tells little, so a regime goes by neither.
    by_regime = defaultdict(list)
    for sample, predicted in zip(samples, predicted_ms, strict=True):
        row = sample.row
        by_regime[row.device, sample.summary.tuning, row.settings.runtime].append(row.costs[LATENCY] / predicted)
    regimes = (
        Regime(device, "torch", tuning, runtime, "16-bit", summarise_errors(ratios), len(ratios))
        for (device, tuning, runtime), ratios in sorted(by_regime.items())
    )
    return Card(
        name=recipe.name,
        family=recipe.family,
        features=(),
        terms=(),
        devices=dict(sorted({sample.row.device: sample.device for sample in samples}.items())),
        regimes=tuple(regimes),
        unseen_device={},
        provenance=provenance(recipe, (row for found in rows.values() for row in found), split.test),
    )
