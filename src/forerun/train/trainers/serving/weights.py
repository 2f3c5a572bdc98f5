"""Fits the weights of a server's terms. While the order of events holds, a mean wait is a sum over its parts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forerun.data.costs import TTFT
from forerun.models.predictors.serving.figures import Outcome, mean_waits_by_part_ms
from forerun.models.predictors.serving.server import Server
from forerun.models.predictors.serving.terms import Term, part_factors, term_matrix
from forerun.models.priors.serving.iteration_times import Floats
from forerun.train.options import ServingOptions
from forerun.workloads.core.settings import Settings

_STEPS = 30
_STRIDE = 0.5
_OUTLIER = 0.7  # in natural logs. A row that is further off was run in some way that its source does not state.


class Observation(NamedTuple):
    """One measured mean, and what each `Part` gives of it at a factor of 1."""

    cost: str
    measured_ms: float
    parts_ms: Floats
    terms: list[Term]

    def predicted_ms(self, weights: Mapping[str, float]) -> float:
        return float(self.parts_ms @ part_factors(self.terms, weights))


def observe(
    server: Server, settings: Settings, terms: list[Term], weights: Mapping[str, float], costs: Mapping[str, float]
) -> list[Observation]:
    """Run a row's queue under some weights, and return an observation for each wait that it measured."""
    factors = part_factors(terms, weights)
    times = server.times(factors)
    windows = Outcome.of(server, settings, server.runs(server.requests(settings), times)).windows
    each = [mean_waits_by_part_ms(window, times) for window in windows]
    return [
        Observation(cost, costs[cost], np.mean([waits[cost] for waits in each], axis=0) / factors, terms)
        for cost in each[0]
        if costs.get(cost) and all(cost in waits for waits in each)
    ]


class Problem:
    """Observations as arrays. Only the weights of `free` are fitted, and the others stay as in `fixed`."""

    def __init__(
        self,
        observations: Sequence[Observation],
        free: Sequence[Term],
        fixed: Mapping[str, float],
        options: ServingOptions,
    ) -> None:
        spreads = {term.name: term.spread for term in free}
        self._names = sorted(spreads)
        self._fixed = fixed
        self._options = options
        self._pulls = options.pull / np.array([spreads[name] for name in self._names]) ** 2
        self._log_measured = np.log([each.measured_ms for each in observations])
        self._importance = np.array([options.first_token_weight if each.cost == TTFT else 1 for each in observations])
        # Observations with the same terms share their matrix of parts by weights.
        kinds = {terms: place for place, terms in enumerate({tuple(each.terms): 0 for each in observations})}
        self._kind_of = np.array([kinds[tuple(each.terms)] for each in observations])
        self._matrices = np.array([self._matrix(terms) for terms in kinds])
        others = {name: weight for name, weight in fixed.items() if name not in spreads}
        fixed_factors = np.array([part_factors(terms, others) for terms in kinds])
        self._parts_ms = np.array([each.parts_ms for each in observations]) * fixed_factors[self._kind_of]

    def _matrix(self, terms: Sequence[Term]) -> Floats:
        selection = np.array([[term.name == name for name in self._names] for term in terms], float)
        matrix: Floats = term_matrix(terms) @ selection.reshape(len(terms), len(self._names))
        return matrix

    def solved(self, emphasis: Floats) -> dict[str, float]:
        """Return the weights with about the least absolute log error, under a pull to 0. Each row has its emphasis."""
        weights: Floats = np.zeros(len(self._names))
        for _ in range(_STEPS):
            parts_ms = self._parts_ms * np.exp(self._matrices @ weights)[self._kind_of]
            errors = self._log_measured - np.log(parts_ms.sum(1))
            slopes = np.zeros((len(errors), len(weights)))
            for kind, matrix in enumerate(self._matrices):
                own = self._kind_of == kind
                slopes[own] = parts_ms[own] / parts_ms[own].sum(1, keepdims=True) @ matrix
            robust = 1 / np.hypot(errors, self._options.noise) / (1 + (errors / _OUTLIER) ** 2)
            weighted = slopes.T * (emphasis * self._importance * robust)
            step = np.linalg.solve(weighted @ slopes + np.diag(self._pulls), weighted @ errors - self._pulls * weights)
            weights = weights + _STRIDE * step.clip(-1, 1)
        return {**self._fixed, **dict(zip(self._names, weights.round(4).tolist(), strict=True))}
