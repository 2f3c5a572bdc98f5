"""Fits the weights of a job's terms by Gauss-Newton steps. A step's log time is nearly linear in them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun._util.progress import Progress
from forerun.models.predictors.training.job_prior import JobPrior
from forerun.models.predictors.training.parts import Part
from forerun.models.predictors.training.terms import Term, part_factors, term_matrix
from forerun.models.priors.training.streams import Floats
from forerun.train.options import JobOptions

_NUDGE = 0.05  # in natural logs. It is large, to smooth the turn from waiting on the host to waiting on the GPU.
_SCENARIOS = np.exp(_NUDGE * np.column_stack([np.zeros(len(Part)), np.eye(len(Part))]))
_REWEIGHTINGS = 20
_STRIDE = 0.5  # of the way to the linear problem's answer. A whole one overshoots where the host takes over.


class Job(NamedTuple):
    """One measured step."""

    prior: JobPrior
    terms: list[Term]
    time_s: float
    source: str
    group: str

    def predicted_s(self, weights: Mapping[str, float]) -> float:
        return float(self.prior.run(part_factors(self.terms, weights)[:, None]).pipeline.total_s[0])


class Linearised(NamedTuple):
    """The jobs' log errors as a linear function of the weights, near some that fit them."""

    names: list[str]
    spreads: Floats
    slopes: Floats  # by job and term
    targets: Floats  # what the slopes times the weights should come to
    importance: Floats

    def solved(self, is_kept: NDArray[np.bool_], options: JobOptions) -> dict[str, float]:
        """Return the weights that fit the jobs that are kept, with the least absolute error, under a pull to 0."""
        pulls = options.pull / self.spreads**2
        weights: Floats = np.zeros(len(self.names))
        for _ in range(_REWEIGHTINGS):
            emphasis = is_kept * self.importance / np.hypot(self.targets - self.slopes @ weights, options.noise)
            weighted = self.slopes.T * emphasis
            weights = np.linalg.solve(weighted @ self.slopes + np.diag(pulls), weighted @ self.targets).astype(float)
        return dict(zip(self.names, weights.round(4).tolist(), strict=True))


def linearised_at_best(jobs: Sequence[Job], options: JobOptions, progress: Progress) -> Linearised:
    """Return the problem near the weights that fit all the jobs. Fits that leave some out start from it."""
    spreads = {term.name: term.spread for job in jobs for term in job.terms}
    names = sorted(spreads)
    # A source's rows share their software and their machine, so many of them say little more than a few.
    rows_of = Counter(job.source for job in jobs)
    importance = np.array([rows_of[job.source] ** -0.5 for job in jobs])
    weights: dict[str, float] = {}
    for done in range(1, options.steps + 1):
        slopes, targets = zip(*(_linearised(job, names, weights) for job in jobs), strict=True)
        problem = Linearised(
            names, np.array([spreads[name] for name in names]), np.array(slopes), np.array(targets), importance
        )
        best = problem.solved(np.ones(len(jobs), bool), options)
        weights = {name: _STRIDE * best[name] + (1 - _STRIDE) * weights.get(name, 0.0) for name in names}
        progress("Fitting jobs", done, options.steps)
    return problem


def _linearised(job: Job, names: list[str], weights: Mapping[str, float]) -> tuple[Floats, float]:
    log_s = np.log(job.prior.run(part_factors(job.terms, weights)[:, None] * _SCENARIOS).pipeline.total_s)
    own = (log_s[1:] - log_s[0]) / _NUDGE @ term_matrix(job.terms)
    slopes = np.zeros(len(names))
    slopes[[names.index(term.name) for term in job.terms]] = own
    return slopes, np.log(job.time_s) - log_s[0] + own @ [weights.get(term.name, 0.0) for term in job.terms]
