"""From a recipe to a stored predictor, with its errors on the test split beside the baselines'."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from forerun._util.outputs import OutputKind, require_free
from forerun._util.progress import Progress, silent
from forerun.errors import ForerunError
from forerun.models.core.card import Card
from forerun.models.storage import predictor_to_replace, save_predictor
from forerun.train import parity, scoring
from forerun.train.data.leakage import rows_seen
from forerun.train.data.rows import Rows, each_row, load_recipe_rows
from forerun.train.learners import learner_for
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
    keeps_others: bool = False  # refuses to replace any predictor but an earlier training of this one


@dataclass(frozen=True)
class TrainingResult:
    """A trained predictor's card, with notes for the user and the course of its fit."""

    card: Card
    notes: list[str] = field(default_factory=list)
    curves: list[list[float]] = field(default_factory=list)  # each member's validation error at each check
    tuning: Tuning | None = None


def train_predictor(
    recipe: Recipe, out: Path, progress: Progress = silent, run: Run | None = None, rows: Rows | None = None
) -> TrainingResult:
    """Train, score and store a predictor. `rows` takes the place of those that the recipe chooses."""
    run = run or Run()
    require_possible(recipe, out, run)
    rows = load_recipe_rows(recipe) if rows is None else rows
    _require_room(recipe, out, run, rows)
    learner = learner_for(recipe, rows, progress)
    tuning = tune(recipe, learner.examples, learner.split, run.trials, run.executor, progress) if run.trials else None
    predictor = learner.fit(tuning)
    notes = [RANDOM_SPLIT_WARNING] if recipe.split == "random" else []
    notes += learner.notes
    if _require_room(recipe, out, run, rows):  # again, since another run may have ended first
        notes.append(f"It replaced the predictor that was in {out}.")
    (out / parity.FILE).unlink(missing_ok=True)  # an earlier predictor's
    save_predictor(predictor, out)
    if run.scores_test:
        scored, card = learner.score(predictor)
        predictor = replace(predictor, card=card)
        save_predictor(predictor, out)
        parity.save(scored, card, out)
        notes += scoring.lost_to_baselines(card.metrics, recipe.family)
    if law := learner.power_law():  # after scoring, since the baselines give no energy
        predictor = predictor.with_power_law(law)
        save_predictor(predictor, out)
    return TrainingResult(predictor.card, notes, learner.curves, tuning)


def require_possible(recipe: Recipe, out: Path, run: Run) -> None:
    """Refuse a training that could not be stored or tuned, so that half an hour is not lost to a typo."""
    _require_room(recipe, out, run)
    if run.trials:
        require_tunable(recipe, run.executor)


def _require_room(recipe: Recipe, out: Path, run: Run, rows: Rows | None = None) -> Card | None:
    """Return the card of the predictor that will be replaced, if any. Costs and devices are known only with `rows`."""
    there = predictor_to_replace(out)
    has_plot = there is not None and bool(there.metrics)
    require_free(out / parity.FILE, replaces=OutputKind("a predictor's parity plot", lambda _: has_plot))
    difference = _difference(there, recipe, rows) if there and run.keeps_others else ""
    if difference:
        raise ForerunError(
            f"{out} holds another predictor, which {difference}. Choose another --out, or add --replace to lose it."
        )
    return there


def _difference(card: Card, recipe: Recipe, rows: Rows | None) -> str:
    """What makes a stored predictor more than an earlier training of this one; empty if nothing does."""
    if (card.name, card.family) != (recipe.name, recipe.family):
        return f"is {card.name} of the {card.family} family"
    if card.fitted.get("calibrations") or card.fitted.get("calibrated"):
        return "has been calibrated"
    if rows is None:
        return ""
    earlier = card.provenance.get("recipe", {})
    costs = [earlier["target"]] if earlier.get("target") else earlier.get("costs") or Recipe(family=card.family).costs
    lost = set(costs) - set(recipe.costs)
    lost |= card.devices.keys() - {row.device for row in each_row(rows)}
    if card.reads_features:
        lost |= set(card.features) - {name for row in each_row(rows) for name in row.features}
    if lost:
        return f"knows {min(lost)}, and this one would not"
    return "" if rows_seen(card, list(each_row(rows))) else "learned from none of these rows"
