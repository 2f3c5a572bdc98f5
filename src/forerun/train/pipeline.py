"""From a recipe to a stored predictor, with its errors on the test split beside the baselines'."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from forerun._progress import Progress, silent
from forerun.errors import ForerunError
from forerun.models.card import Card
from forerun.models.predictor import Predictor
from forerun.models.storage import save_predictor
from forerun.train import parity, scoring, tabular
from forerun.train.corpus import corpus_of
from forerun.train.examples import Rows, each_row, only, rows_of
from forerun.train.memory import train_memory
from forerun.train.power import train_power
from forerun.train.recipe import Recipe
from forerun.train.regression.training import Examples, train_regression
from forerun.train.report import provenance
from forerun.train.splits import Split, split_each_set, split_groups
from forerun.train.summed import train_summed
from forerun.train.tuning import Tuning, require_tunable, tune
from forerun.train.utilisation import train_utilisation

RANDOM_SPLIT_WARNING = (
    "A random split puts near-copies of one model on both sides, so these errors and the intervals are too small "
    "for any model that is really new. Use the grouped split."
)
_SPECIALISTS: dict[str, Callable[[Recipe, Rows, Split, Progress], Predictor]] = {
    "memory": train_memory,
    "utilisation": train_utilisation,
}


@dataclass(frozen=True)
class Run:
    """How to train, as opposed to what."""

    scores_test: bool = True
    trials: int = 0
    executor: str = "local"  # of the trials


@dataclass(frozen=True)
class Outcome:
    card: Card
    notes: list[str] = field(default_factory=list)
    curves: list[list[float]] = field(default_factory=list)  # each member's validation error at each check
    tuning: Tuning | None = None


def train_predictor(
    recipe: Recipe, out: Path, progress: Progress = silent, run: Run | None = None, rows: Rows | None = None
) -> Outcome:
    """`rows` takes the place of those that the recipe chooses."""
    run, specialist = run or Run(), _SPECIALISTS.get(recipe.family)
    require_possible(recipe, out, run)
    rows = rows_of(recipe) if rows is None else rows
    if specialist:
        rows = tabular.teaching_rows(recipe, rows)
        split = split_each_set(each_row(rows), recipe.test_share, recipe.folds, recipe.seed)
    else:
        groups = (row.group for row in each_row(rows))
        split = split_groups(groups, recipe.test_share, recipe.folds, recipe.seed, recipe.test_groups)
    # Nothing but the last step gets the test rows.
    seen, kept_back = (
        only(rows, lambda row: row.group not in split.test),
        only(rows, lambda row: row.group in split.test),
    )
    corpus = cache(lambda: corpus_of(seen, recipe.costs, progress))

    notes, curves, tuning = [RANDOM_SPLIT_WARNING] * (recipe.split == "random"), list[list[float]](), None
    predictor: Any
    examples = Examples.of(recipe, list(each_row(seen))) if recipe.target else None
    if run.trials:
        tuning = tune(recipe, examples or corpus(), split, run.trials, run.executor, progress)
        recipe = replace(recipe, options=tuning.options)
    if specialist:
        predictor = specialist(recipe, seen, split, progress)
    else:
        origin = provenance(recipe, each_row(seen), split.test) | ({"tuning": tuning.to_dict()} if tuning else {})
        if examples:
            predictor = train_regression(recipe, examples, split, origin, progress)
            notes += examples.notes
        else:
            predictor, curves, resumed = train_summed(recipe, corpus(), split, origin, progress)
            notes += ["It went on from the checkpoints of an earlier run."] * resumed
    notes += [
        f"{device} is not learned: all of its rows are in test families. Measure more families on it, or change --seed."
        for device in sorted({row.device for row in each_row(kept_back)} - predictor.card.devices.keys())
        if not examples
    ]
    notes += [f"It replaced the predictor that was in {out}."] * (out / "card.json").exists()
    save_predictor(predictor, out)
    (out / parity.FILE).unlink(missing_ok=True)  # an earlier predictor's
    if run.scores_test:
        if examples:
            scored = scoring.score_features(predictor, examples, list(each_row(kept_back)), progress)
            card = replace(predictor.card, metrics=scoring.metrics_of(scored, with_mae=True))
        else:
            scored = scoring.score(predictor, corpus(), kept_back, progress)
            card = replace(predictor.card, metrics=scoring.metrics_of(scored), valid_range=corpus().valid_range)
        save_predictor(predictor := replace(predictor, card=card), out)
        parity.save(scored, card, out)
        notes += scoring.lost_to_baselines(card.metrics, recipe.family)
    # After scoring, since the baselines give no energy.
    if not examples and (law := train_power(recipe, seen, progress)):
        save_predictor(predictor := predictor.with_power_law(law), out)
    return Outcome(predictor.card, notes, curves, tuning)


def require_possible(recipe: Recipe, out: Path, run: Run) -> None:
    """Checked first, so that half an hour of training is not lost to a typo."""
    require_writable(out)
    if run.trials:
        require_tunable(recipe, run.executor)


def require_writable(out: Path, flag: str = "--out") -> None:
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ForerunError(f"Cannot write to {out}: {existing} is not a writable folder. Choose another {flag}.")
