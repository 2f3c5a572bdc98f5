"""The steps of training that differ with what a predictor reads. `pipeline` takes any of them through the rest."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

from forerun._util.progress import Progress
from forerun.models.core.card import Card
from forerun.models.core.interface import Predictor
from forerun.models.learned.families import family_named
from forerun.models.predictors.power import PowerLaw
from forerun.train import scoring
from forerun.train.data.corpus import Corpus, load_corpus
from forerun.train.data.rows import Rows, each_row, filter_rows
from forerun.train.data.splits import Split, split_each_set, split_groups
from forerun.train.recipe import Recipe
from forerun.train.trainers import whole_step
from forerun.train.trainers.additive import train_additive
from forerun.train.trainers.card_errors import provenance
from forerun.train.trainers.power import train_power
from forerun.train.trainers.tabular.training import Examples, train_regression
from forerun.train.trainers.training.trainer import train_mfu
from forerun.train.tuning import Tuning


class Learner(ABC):
    """Splits a recipe's rows, and then fits and scores one predictor."""

    def __init__(self, recipe: Recipe, rows: Rows, progress: Progress) -> None:
        self._recipe = recipe
        self._progress = progress
        self.split = split = self._make_split(rows)
        self._seen = filter_rows(rows, lambda row: row.group not in split.test)
        self._kept_back = filter_rows(rows, lambda row: row.group in split.test)  # only `score` reads their labels
        self.notes: list[str] = []
        self.curves: list[list[float]] = []

    @property
    @abstractmethod
    def examples(self) -> Corpus | Examples:
        """The rows outside the test, as the family reads them."""

    @abstractmethod
    def fit(self, tuning: Tuning | None) -> Any: ...

    @abstractmethod
    def score(self, predictor: Any) -> tuple[list[scoring.Scored], Card]:
        """Its answers for the test, and its card with their errors."""

    def power_law(self) -> PowerLaw | None:
        return None

    def _make_split(self, rows: Rows) -> Split:
        recipe = self._recipe
        groups = (row.group for row in each_row(rows))
        return split_groups(groups, recipe.test_share, recipe.folds, recipe.seed, recipe.test_groups)

    def _origin(self, tuning: Tuning | None) -> dict[str, Any]:
        """For the card. The recipe takes the tuned options from here on."""
        if tuning:
            self._recipe = replace(self._recipe, options=tuning.options)
        origin = provenance(self._recipe, each_row(self._seen), self.split.test)
        return origin | ({"tuning": tuning.to_dict()} if tuning else {})


class FromFeatures(Learner):
    """The learner of a target from a table's features."""

    @cached_property
    def examples(self) -> Examples:
        return Examples.from_rows(self._recipe, list(each_row(self._seen)))

    def fit(self, tuning: Tuning | None) -> Any:
        origin = self._origin(tuning)
        predictor = train_regression(self._recipe, self.examples, self.split, origin, self._progress)
        self.notes += self.examples.notes
        return predictor

    def score(self, predictor: Any) -> tuple[list[scoring.Scored], Card]:
        scored = scoring.score_features(predictor, self.examples, list(each_row(self._kept_back)), self._progress)
        return scored, replace(predictor.card, metrics=scoring.compute_metrics(scored, with_mae=True))


class FromGraphs(Learner):
    """The learner of a family that corrects each kernel's prior."""

    @cached_property
    def examples(self) -> Corpus:
        return load_corpus(self._seen, self._recipe.costs, self._progress)

    def fit(self, tuning: Tuning | None) -> Any:
        predictor = self._fitted(tuning)
        self.notes += [
            f"{device} is not learned: all of its rows are in test families. Measure more families on it, or change "
            "--seed."
            for device in sorted({row.device for row in each_row(self._kept_back)} - predictor.card.devices.keys())
        ]
        return predictor

    def score(self, predictor: Any) -> tuple[list[scoring.Scored], Card]:
        scored = scoring.score(predictor, self.examples, self._kept_back, self._progress)
        card = replace(predictor.card, metrics=scoring.compute_metrics(scored), valid_range=self.examples.valid_range)
        return scored, card

    def power_law(self) -> PowerLaw | None:
        return train_power(self._recipe, self._seen, self._progress)

    def _fitted(self, tuning: Tuning | None) -> Predictor:
        origin = self._origin(tuning)
        predictor, self.curves, resumed = train_additive(
            self._recipe, self.examples, self.split, origin, self._progress
        )
        if resumed:
            self.notes.append("It went on from the checkpoints of an earlier run.")
        return predictor


class WholeStepLearner(FromGraphs):
    """The learner of a family that has a trainer of its own, and fixed costs."""

    def __init__(self, recipe: Recipe, rows: Rows, progress: Progress) -> None:
        super().__init__(recipe, whole_step.training_rows(recipe, rows), progress)

    def _make_split(self, rows: Rows) -> Split:
        return split_each_set(each_row(rows), self._recipe.test_share, self._recipe.folds, self._recipe.seed)

    def _fitted(self, tuning: Tuning | None) -> Predictor:
        train = family_named(self._recipe.family).trainer
        predictor: Predictor = train(self._recipe, self._seen, self.split, self._progress)
        return predictor


class JobLearner(WholeStepLearner):
    """The learner of a family that predicts whole training jobs. Its baseline is the `mfu` family."""

    def _make_split(self, rows: Rows) -> Split:
        return Learner._make_split(self, rows)

    def score(self, predictor: Any) -> tuple[list[scoring.Scored], Card]:
        baseline = train_mfu(self._recipe, self._seen, self.split, self._progress)
        scored = scoring.score_jobs(predictor, {"mfu": baseline}, self._kept_back, self._progress)
        return scored, replace(predictor.card, metrics=scoring.compute_metrics(scored))

    def power_law(self) -> None:
        return None


class ServerLearner(JobLearner):
    """The learner of the family that predicts servers under load. Its baseline is the same queue, uncorrected."""

    def score(self, predictor: Any) -> tuple[list[scoring.Scored], Card]:
        baselines = {"uncorrected": replace(predictor, weights={})}
        scored = scoring.score_jobs(predictor, baselines, self._kept_back, self._progress)
        return scored, replace(predictor.card, metrics=scoring.compute_metrics(scored))


def learner_for(recipe: Recipe, rows: Rows, progress: Progress) -> Learner:
    """Return the learner that suits what the recipe's family reads."""
    if recipe.target:
        return FromFeatures(recipe, rows, progress)
    if family_named(recipe.family).learns_loads:
        return ServerLearner(recipe, rows, progress)
    if family_named(recipe.family).learns_jobs:
        return JobLearner(recipe, rows, progress)
    if family_named(recipe.family).trainer:
        return WholeStepLearner(recipe, rows, progress)
    return FromGraphs(recipe, rows, progress)
