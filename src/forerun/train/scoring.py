"""A predictor's answers for the test split, beside those of baselines that learned from the same rows."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from forerun._util.progress import Progress
from forerun._util.workers import map_in_workers
from forerun.data.measurement import Measurement
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.costs import MEMORY_COSTS, cost_floor
from forerun.models.core.interface import Cost, Predictor
from forerun.models.core.prior_inputs import build_prior
from forerun.models.learned.ensemble import Ensemble
from forerun.models.learned.families import family_named
from forerun.models.predictors.tabular.predictor import RegressionPredictor, mean_outputs
from forerun.train.data.corpus import Corpus
from forerun.train.data.rows import Rows, filter_rows, map_captured, timed_steps
from forerun.train.trainers.additive import Job, build_encoding, ensemble, is_worth_workers, run_job
from forerun.train.trainers.tabular.training import Examples
from forerun.workloads.core.front_ends import front_end_for

BASELINES = ("flops", "roofline", "lut")
FEATURE_BASELINES = ("mean", "forest", "trees")
OWN = "predictor"  # beside the baselines' names
_CLEAR_LOSS = 1.5  # times a baseline's error


class Scored(NamedTuple):
    """One cost of one test row: as measured, as predicted, and by each baseline."""

    cost: str
    device: str
    measured: float
    predicted: Cost
    baselines: Mapping[str, float]

    def error(self, who: str) -> float:
        return abs((self.predicted.value if who == OWN else self.baselines[who]) - self.measured)

    def error_percent(self, who: str) -> float:
        return 100 * self.error(who) / max(self.measured, cost_floor(self.cost))


def score(predictor: Predictor, corpus: Corpus, rows: Rows, progress: Progress) -> list[Scored]:
    """Answer the test rows with a predictor and with the baselines.

    Where whole models are tested, single kernels are not: they would outnumber them.
    """
    models = filter_rows(rows, lambda row: not front_end_for(row.group).is_kernel)
    if any(models.values()) and not corpus.is_kernel.all():
        corpus = corpus.only(~corpus.is_kernel)
        rows = models
    baselines: dict[str, Ensemble] = {}
    for found in map_in_workers(partial(_baseline, corpus), BASELINES[::-1], is_worth_workers(corpus)):
        baselines = dict([found]) | baselines
        progress("Fitting baselines", len(baselines), len(BASELINES))
    return [each for found in map_captured(partial(_answers, predictor, baselines), rows, progress) for each in found]


def score_jobs(
    predictor: Predictor, baselines: Mapping[str, Predictor], rows: Rows, progress: Progress
) -> list[Scored]:
    """Answer the test rows of training jobs, or of servers, with a predictor and with the baselines."""
    return [
        each for found in map_captured(partial(_job_answers, predictor, baselines), rows, progress) for each in found
    ]


def _job_answers(
    predictor: Predictor, baselines: Mapping[str, Predictor], row: Measurement, captured: CapturedStep
) -> list[Scored]:
    own = predictor.estimate(captured).costs
    others = {name: baseline.estimate(captured).costs for name, baseline in baselines.items()}
    return [
        Scored(cost, row.device, row.costs[cost], own[cost], {name: each[cost].value for name, each in others.items()})
        for cost in predictor.costs
        if cost in own
    ]


def score_features(
    predictor: RegressionPredictor, examples: Examples, rows: Sequence[Measurement], progress: Progress
) -> list[Scored]:
    """Answer the test rows of a table with a predictor and with the baselines."""
    features = [row.features for row in rows]
    cost = predictor.target.name
    others = dict[str, list[float]]()
    inputs = examples.layout.inputs(features)
    for family in FEATURE_BASELINES:
        progress("Fitting baselines", len(others), len(FEATURE_BASELINES))
        weights = examples.fit(Job(family, family_named(family, of_features=True).options(), 0, frozenset()))
        others[family] = examples.target.scale.inverse(
            mean_outputs(family, examples.layout, [weights], inputs)
        ).tolist()
    return [
        Scored(cost, row.device, row.costs[cost], estimate.costs[cost], dict(zip(others, theirs, strict=True)))
        for row, estimate, *theirs in zip(rows, predictor.estimates(features), *others.values(), strict=True)
    ]


def _baseline(corpus: Corpus, family: str) -> tuple[str, Ensemble]:
    job = Job(family, family_named(family).options(), 0, frozenset())
    encoding = build_encoding(corpus, family)
    fitted = run_job(corpus, encoding, job)
    assert fitted
    return family, ensemble(job, [fitted.member], encoding)


def _answers(
    predictor: Predictor, baselines: Mapping[str, Ensemble], row: Measurement, captured: CapturedStep
) -> list[Scored]:
    return [each for step in timed_steps(row, captured) for each in _step_answers(predictor, baselines, *step)]


def _step_answers(
    predictor: Predictor, baselines: Mapping[str, Ensemble], row: Measurement, captured: CapturedStep
) -> list[Scored]:
    costs = predictor.estimate(captured).costs
    card = predictor.card
    prior_inputs = build_prior(
        captured, card.as_trained(captured.device), with_memory=not set(predictor.costs).isdisjoint(MEMORY_COSTS)
    )
    others = {
        name: baseline.corrected(prior_inputs, card.has_seen(captured.device)) for name, baseline in baselines.items()
    }
    return [
        Scored(
            cost, row.device, row.costs[cost], costs[cost], {name: each.value(cost) for name, each in others.items()}
        )
        for cost in predictor.costs
        if cost in row.costs and cost in costs
    ]


def compute_metrics(scored: Sequence[Scored], with_mae: bool = False) -> dict[str, Any]:
    """Return the errors by cost, and then for the predictor and each baseline.

    The MAE stands alone for a target that reaches zero.
    """
    metrics: dict[str, Any] = {}
    for cost in dict.fromkeys(each.cost for each in scored):
        found = [each for each in scored if each.cost == cost]
        metrics[cost] = {"rows": len(found)}
        for who in (OWN, *found[0].baselines):
            own = metrics[cost][who] = (
                {"mae": float(f"{np.mean([e.error(who) for e in found]):.4g}")} if with_mae else {}
            )
            if not with_mae or min(each.measured for each in found) > 0:
                percents = [each.error_percent(who) for each in found]
                own |= {"mape_percent": _rounded(np.mean(percents)), "median_percent": _rounded(np.median(percents))}
        covered = [each.predicted.low <= each.measured <= each.predicted.high for each in found]
        metrics[cost][OWN]["coverage_percent"] = _rounded(100 * np.mean(covered))
    return metrics


def lost_to_baselines(metrics: Mapping[str, Any], family: str) -> list[str]:
    """Return a note for each cost on which a baseline does clearly better."""
    notes = []
    for cost, found in metrics.items():
        metric, slack = ("mape_percent", 1) if "mape_percent" in found[OWN] else ("mae", 0)
        error, best = min((found[name][metric], name) for name in found.keys() - {"rows", OWN})
        if best != family and found[OWN][metric] > _CLEAR_LOSS * error + slack:
            notes.append(f"On {cost}, the baseline {best} does clearly better. Add rows, or train the family {best}.")
    return notes


def _rounded(value: Any) -> float:
    return round(float(value), 2)
