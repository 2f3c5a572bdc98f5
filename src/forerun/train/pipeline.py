"""From a recipe to a stored predictor, with its errors on the test split beside the baselines'."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from forerun._progress import Progress, silent
from forerun.errors import ForerunError
from forerun.models.card import Card
from forerun.models.storage import save_predictor
from forerun.train import parity, scoring
from forerun.train.examples import Rows, rows_of
from forerun.train.learners import SPECIALISTS, FromFeatures, FromGraphs, Specialist
from forerun.train.recipe import Recipe
from forerun.train.tuning import Tuning, require_tunable, tune

RANDOM_SPLIT_WARNING = (
    "A random split puts near-copies of one model on both sides, so these errors and the intervals are too small "
    "for any model that is really new. Use the grouped split."
)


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
    require_possible(recipe, out, run := run or Run())
    kind = FromFeatures if recipe.target else Specialist if recipe.family in SPECIALISTS else FromGraphs
    learner = kind(recipe, rows_of(recipe) if rows is None else rows, progress)
    tuning = tune(recipe, learner.examples, learner.split, run.trials, run.executor, progress) if run.trials else None
    predictor = learner.fit(tuning)
    notes = [RANDOM_SPLIT_WARNING] * (recipe.split == "random") + learner.notes
    notes += [f"It replaced the predictor that was in {out}."] * (out / "card.json").exists()
    save_predictor(predictor, out)
    (out / parity.FILE).unlink(missing_ok=True)  # an earlier predictor's
    if run.scores_test:
        scored, card = learner.score(predictor)
        save_predictor(predictor := replace(predictor, card=card), out)
        parity.save(scored, card, out)
        notes += scoring.lost_to_baselines(card.metrics, recipe.family)
    if law := learner.power_law():  # after scoring, since the baselines give no energy
        save_predictor(predictor := predictor.with_power_law(law), out)
    return Outcome(predictor.card, notes, learner.curves, tuning)


def require_possible(recipe: Recipe, out: Path, run: Run) -> None:
    """Checked first, so that half an hour of training is not lost to a typo."""
    require_writable(out)
    if run.trials:
        require_tunable(recipe, run.executor)


def require_writable(out: Path, flag: str = "--out") -> None:
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ForerunError(f"Cannot write to {out}: {existing} is not a writable folder. Choose another {flag}.")
