"""A Forerun predictor's answers for a task, and training one on the task's own rows."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from forerun._util.paths import content_folder, home
from forerun._util.progress import Progress
from forerun.data.features import Features
from forerun.data.measurement import Measurement
from forerun.errors import ForerunError, join_or
from forerun.eval.entries import NO_DATA, OWN_SPLIT
from forerun.eval.labels import load_rebuilt_rows, regrouped
from forerun.eval.predictions import ENDS, Predictions
from forerun.eval.task import Task
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.costs import LATENCY
from forerun.models.core.interface import Cost, Predictor
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.generation import costs_given, estimate_workload
from forerun.models.predictors.memory.baselines import BASELINES
from forerun.models.predictors.tabular.predictor import RegressionPredictor
from forerun.models.predictors.training.predictor import TrainingPredictor
from forerun.models.storage import load_stored
from forerun.train.calibration.fit import Timed, calibrate
from forerun.train.data.leakage import rows_seen
from forerun.train.data.rows import Rows, each_row, map_captured
from forerun.train.pipeline import Run, train_predictor
from forerun.train.recipe import Recipe, read_recipe

FORMULAS = {name.lower(): formula for name, formula in BASELINES.items()}
_DIGITS = 5

_Answer = Callable[[Any], dict[str, float]]  # from a captured step or from features, to figures by column


@dataclass(frozen=True)
class EvalResult:
    """A predictor's answers for a task, with what an entry's card says of it."""

    predictions: Predictions
    ms_per_prediction: float  # of processor time, from a captured graph; the median
    trained_on: str
    description: str


def run_family(task: Task, family_or_recipe: str, progress: Progress) -> EvalResult:
    """Train a family on a task's own rows, and answer its test rows.

    Of a recipe, only the family and its options count. The predictor is kept under FORERUN_HOME.
    """
    family_or_recipe = family_or_recipe.lower() if family_or_recipe.lower() in FORMULAS else family_or_recipe
    if family_or_recipe in FORMULAS:
        if task.spec.costs != ("memory_bytes",):
            raise ForerunError(f"{family_or_recipe} gives only memory_bytes. Choose another --family for {task.name}.")
        answers = dict.fromkeys(task.test.series, partial(_by_formula, family_or_recipe))
        found = _answered(task, load_rebuilt_rows(task, "test"), answers, progress)
        return EvalResult(*found, NO_DATA, f"Forerun's version of the {family_or_recipe} estimate.")
    is_recipe = family_or_recipe.endswith(".toml") or (content_folder("train") / f"{family_or_recipe}.toml").is_file()
    target = task.spec.costs[0] if task.spec.features else ""
    given = read_recipe(family_or_recipe) if is_recipe else None
    if given and bool(given.target) != bool(target):
        if family_or_recipe.endswith(".toml") or family_or_recipe != given.family:
            raise ForerunError(
                f"The recipe {given.name} does not read what {task.name} gives. Choose another --family."
            )
        given = None  # a family of that name reads features too
    recipe = replace(
        given or Recipe(family_or_recipe, family_or_recipe, target=target),
        target=target,
        **dict.fromkeys(("leave_out", "leave_out_runs", "devices", "runs", "runtimes", "test_groups"), ()),  # type: ignore[arg-type]
        datasets=task.spec.datasets,
        costs=task.spec.costs,
        kernel_rows={},
        other_hosts=False,
        test_share=0,
        devices_left_out=0,
        fits_gaps=False,
        split="grouped",
    )
    rows = regrouped(task, "train", load_rebuilt_rows(task, "train"))
    out = predictor_folder(task, family_or_recipe)
    notes = train_predictor(recipe, out, progress, Run(scores_test=False), rows).notes
    result = run_predictor(task, load_stored(out), progress)
    return replace(result, predictions=replace(result.predictions, notes=(f"The predictor is kept in {out}.", *notes)))


def predictor_folder(task: Task, family_or_recipe: str) -> Path:
    """Return where `run_family` keeps the predictor that it trains."""
    return home() / "predictors" / task.name / Path(family_or_recipe).stem


def run_predictor(task: Task, predictor: Predictor | RegressionPredictor, progress: Progress) -> EvalResult:
    """Answer a task's test rows with a stored predictor. One that trained on any of them is refused."""
    card = predictor.card
    rows = load_rebuilt_rows(task, "test")
    generates = all(row.settings.mode == "generate" for row in each_row(rows))
    given = costs_given(predictor) if generates and not isinstance(predictor, RegressionPredictor) else predictor.costs
    if card.reads_features != task.spec.features:
        theirs, ours = ("features", "graphs") if card.reads_features else ("graphs", "features")
        raise ForerunError(f"{card.name} reads {theirs}, and the rows of {task.name} have {ours}. Try --family.")
    if lacking := [cost for cost in task.spec.costs if cost not in given]:
        raise ForerunError(f"{card.name} did not learn {join_or(lacking)}, which {task.name} asks for. Try --family.")
    if seen := rows_seen(card, list(each_row(rows))):
        raise ForerunError(
            f"{card.name} cannot be ranked on {task.name}: its card shows that it trained on {len(seen):,} of the "
            f"{task.pin.counts['test']:,} test rows, such as {seen[0].model}. Train on the task's own rows, with "
            f"--family {card.family}."
        )
    if isinstance(predictor, RegressionPredictor):
        answers: dict[str, _Answer] = dict.fromkeys(task.test.series, partial(_by_features, predictor))
    else:
        predictors = dict.fromkeys(task.test.series, predictor) | _adapted(task, predictor, progress)
        answers = {series: partial(_by_predictor, each, task.spec.costs) for series, each in predictors.items()}
    is_calibrated = bool(card.fitted.get("calibrations"))
    is_own = card.provenance.get("rows_sha256") == task.pin.labels_sha256["train"] and not is_calibrated
    sources = ", ".join(str(source["name"]) for source in card.provenance["sources"])
    trained_on = OWN_SPLIT if is_own else f"{card.provenance['rows']:,} rows of {sources}"[:400]
    calibrated = ", calibrated on each series' rows to adapt to" if task.pin.counts["adapt"] else ""
    return EvalResult(
        *_answered(task, rows, answers, progress), trained_on, f"Forerun's {card.family} family{calibrated}."
    )


def _timed(row: Measurement, captured: CapturedStep) -> tuple[str, Timed]:
    return row.sample_id, Timed(row.model, captured, row.costs[LATENCY])


def _adapted(task: Task, predictor: Predictor, progress: Progress) -> dict[str, Predictor]:
    pinned = task.rows["adapt"]
    if not pinned.sample_id:
        return {}
    if not isinstance(predictor, AdditivePredictor) or task.spec.costs != (LATENCY,):
        raise ForerunError(f"Only latency can be calibrated. Enter {task.name} with a file of predictions.")
    timed = dict(map_captured(_timed, load_rebuilt_rows(task, "adapt"), progress))
    by_series = defaultdict(list)
    for sample_id, series in zip(pinned.sample_id, pinned.series, strict=True):
        by_series[series].append(timed[sample_id])
    adapted: dict[str, Predictor] = {}
    for series, rows in by_series.items():
        progress("Calibrating", len(adapted), len(by_series))
        adapted[series] = calibrate(predictor, rows)[0]
    return adapted


def _by_formula(name: str, captured: CapturedStep) -> dict[str, float]:
    return {"memory_bytes": FORMULAS[name](captured.graph)}


def _by_predictor(predictor: Predictor, costs: tuple[str, ...], captured: CapturedStep) -> dict[str, float]:
    if (
        isinstance(predictor, AdditivePredictor)
        and LATENCY in predictor.costs
        and captured.settings.beyond_plain_step()
    ):
        predictor = cast(TrainingPredictor, load_stored("training")).over(predictor)  # it knows only single passes
    given = estimate_workload(predictor, captured).costs
    answer = dict[str, float]()
    for name in costs:
        if not (cost := given.get(name)):
            raise ForerunError(f"{predictor.card.name} gives no {name} on {captured.device.name}. Try --family.")
        answer |= _columns(name, cost)
    return answer


def _by_features(predictor: RegressionPredictor, features: Features) -> dict[str, float]:
    ((name, cost),) = predictor.estimates([features])[0].costs.items()
    return _columns(name, cost)


def _columns(name: str, cost: Cost) -> dict[str, float]:
    return {name: cost.value, name + ENDS[0]: cost.low, name + ENDS[1]: cost.high}


def _one(
    answers: Mapping[str, _Answer], series_of: Mapping[str, str], row: Measurement, captured: CapturedStep | None = None
) -> tuple[str, tuple[dict[str, float], float]]:
    # A new step, so that its time includes the work that other rows would have shared.
    alone = CapturedStep(captured.graph, captured.device, captured.settings) if captured else row.features
    sample_id = row.sample_id
    start_s = time.process_time()
    answer = answers[series_of[sample_id]](alone)
    return sample_id, (answer, 1e3 * (time.process_time() - start_s))


def _answered(task: Task, rows: Rows, answers: Mapping[str, _Answer], progress: Progress) -> tuple[Predictions, float]:
    series_of = dict(zip(task.test.sample_id, task.test.series, strict=True))
    one = partial(_one, answers, series_of)
    by_id = dict(map(one, each_row(rows)) if task.spec.features else map_captured(one, rows, progress))
    found, times_ms = zip(*map(by_id.__getitem__, task.test.sample_id), strict=True)
    columns = {name: np.array([float(f"{each[name]:.{_DIGITS}g}") for each in found]) for name in found[0]}
    return Predictions(columns), float(f"{statistics.median(times_ms):.3g}")
