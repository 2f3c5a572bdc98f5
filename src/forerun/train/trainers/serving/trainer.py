"""From measured servers to a `serving` predictor."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from forerun._util.progress import Progress
from forerun.data.costs import TPOT, TTFT
from forerun.data.measurement import Measurement
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import ROWS_FOR_OWN_INTERVAL, Card, Regime, Validation
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.serving.intervals import engine_of, kind_of_model
from forerun.models.predictors.serving.predictor import ServingPredictor
from forerun.models.predictors.serving.server import Server
from forerun.models.predictors.serving.terms import Term, list_terms
from forerun.models.priors.serving.iteration_times import Floats
from forerun.models.storage import load_predictor
from forerun.train.data.left_out_errors import summarise_errors
from forerun.train.data.rows import Rows, each_row, map_captured
from forerun.train.data.splits import Split
from forerun.train.recipe import Recipe
from forerun.train.trainers.card_errors import provenance
from forerun.train.trainers.serving.weights import Observation, Problem, observe


class Served(NamedTuple):
    """A row, with the server that it measured."""

    row: Measurement
    server: Server
    terms: list[Term]

    @property
    def regime(self) -> tuple[str, str, str]:
        """Its device, its engine and its kind of model."""
        return self.row.device, engine_of(str(self.row.settings.stack)), kind_of_model(self.server.engine)


Observed = list[tuple[Served, Observation]]


def train_servers(recipe: Recipe, rows: Rows, split: Split, progress: Progress) -> ServingPredictor:
    """Train on rows of servers under load. The intervals come from leaving each model out in turn."""
    if len({row.group for row in each_row(rows) if row.costs.keys() >= {TPOT, TTFT}}) < 2:
        raise ForerunError(
            "This family learns from servers of two models or more, with ttft_ms and tpot_ms. To adapt the shipped "
            "predictor to fewer, use `forerun calibrate`."
        )
    served = load_served(rows, progress)
    observed = observe_all(served, {}, progress)
    for _ in range(recipe.options.rounds - 1):
        observed = observe_all(served, _problem(recipe, observed).solved(_emphasis(observed)), progress)
    return fit_predictor(recipe, observed, split.test)


def load_served(rows: Rows, progress: Progress) -> list[Served]:
    """Return each row with its server."""
    return list(map_captured(_served, rows, progress))


def fit_predictor(recipe: Recipe, observed: Observed, test_groups: Collection[str]) -> ServingPredictor:
    """Return the predictor that fits some observations."""
    problem, emphasis = _problem(recipe, observed), _emphasis(observed)
    weights = problem.solved(emphasis)
    served = list({each.row.sample_id: each for each, _ in observed}.values())
    groups = np.array([each.row.group for each, _ in observed])
    left_out = {group: problem.solved(emphasis * (groups != group)) for group in set(groups)}
    ratios = [seen.measured_ms / seen.predicted_ms(left_out[each.row.group]) for each, seen in observed]
    errors = {cost: Validation(_regimes(observed, ratios, cost), {}) for cost in (TPOT, TTFT)}
    card = Card(
        name=recipe.name,
        family=recipe.family,
        features=(),
        terms=tuple(weights),
        devices=dict(sorted({each.row.device: each.server.captured.device for each in served}.items())),
        regimes=errors[TPOT].regimes,
        unseen_device={},
        provenance=provenance(recipe, (each.row for each in served), test_groups),
    )
    return ServingPredictor(replace(card, other_costs={TTFT: errors[TTFT]}), weights, _kernel_predictor())


def observe_all(served: Sequence[Served], weights: Mapping[str, float], progress: Progress) -> Observed:
    """Run every row's queue under some weights."""
    observed = []
    for done, each in enumerate(served, 1):
        settings = each.server.captured.settings
        observed += [(each, seen) for seen in observe(each.server, settings, each.terms, weights, each.row.costs)]
        progress("Running queues", done, len(served))
    return observed


def _kernel_predictor() -> AdditivePredictor:
    return cast(AdditivePredictor, load_predictor())


def _served(row: Measurement, captured: CapturedStep) -> Served:
    server = Server.from_question(captured, _kernel_predictor())
    return Served(row, server, list(list_terms(server.engine, corrects_kernels=True)))


def _problem(recipe: Recipe, observed: Observed) -> Problem:
    terms = [term for each, _ in observed for term in each.terms]
    return Problem([seen for _, seen in observed], terms, {}, recipe.options)


def _emphasis(observed: Observed) -> Floats:
    """The rows of one model under one release on one device share their flags, so many say little more than a few."""
    sweeps = [(each.row.group, each.row.device, each.row.settings.stack) for each, _ in observed]
    sizes = Counter(sweeps)
    return np.array([sizes[sweep] ** -0.5 for sweep in sweeps])


def _regimes(observed: Observed, ratios: Sequence[float], cost: str) -> tuple[Regime, ...]:
    """One sweep's errors go the same way, so a regime takes those of every device under its engine."""
    by_engine, by_kind, own = defaultdict(list), defaultdict(list), Counter[tuple[str, str, str]]()
    for (each, seen), ratio in zip(observed, ratios, strict=True):
        if seen.cost == cost:
            _, engine, kind = each.regime
            by_engine[engine, kind].append(ratio)
            by_kind[kind].append(ratio)
            own[each.regime] += 1
    regimes = []
    for (device, engine, kind), count in sorted(own.items()):
        pooled = by_engine[engine, kind] if len(by_engine[engine, kind]) >= ROWS_FOR_OWN_INTERVAL else by_kind[kind]
        regimes.append(Regime(device, engine, kind, "serving", "any", summarise_errors(pooled), count))
    return tuple(regimes)
