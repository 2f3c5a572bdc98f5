"""What a family sees of one step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.models.costs import HOST, LATENCY, floor_of
from forerun.models.domain import Domain
from forerun.models.network import kernel_time, stack_term, term_vector
from forerun.models.problem import Problem
from forerun.models.scales import Scales


@dataclass(frozen=True)
class Inputs:
    """Arrays have a row for each distinct kernel, however often the step launches it."""

    problem: Problem
    domain: Domain
    terms: NDArray[np.float32]  # 1 for the device and for the stack, among those seen in training
    outputs: tuple[str, ...]  # the costs, latency first, and perhaps HOST last
    totals: Mapping[str, float]  # the priors of the costs besides latency
    exact: tuple[str, ...] = ()  # costs that are left at their priors

    def amounts(self, cost: str) -> tuple[NDArray[np.float64], float]:
        """The prior of a cost besides latency, with its floor: each kernel's part, and a rest that takes no factor."""
        total, floor = self.totals[cost], floor_of(cost)
        if not self.problem.vocabulary.counted:
            return self.shares * total, 0.0
        parts = self.problem.amounts(cost)
        if cost in self.exact:
            return 0 * parts, float(parts.sum()) + floor
        return parts * total / (parts.sum() + floor), floor

    @property
    def families(self) -> int:
        """How many of the first features only say which family a kernel is of."""
        return int(self.domain.low.shape[1])

    @property
    def kernel_features(self) -> NDArray[np.float32]:
        """Each kernel's kind and shape, whatever step it is in."""
        return self._nearest[0]

    @property
    def trust(self) -> NDArray[np.float32]:
        """1 for a kernel like those in training, and towards 0 beyond them."""
        return self._nearest[1]

    def by_output(self, factors: Any) -> Any:
        """From kernels by costs, for a family that scales the host's time as it does the device's."""
        lacks_host = HOST in self.outputs and np.shape(factors)[1:] == (len(self.outputs) - 1,)
        return np.column_stack([factors, factors[:, 0]]) if lacks_host else factors

    @cached_property
    def _nearest(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        return self.domain.inputs(self.problem)

    @cached_property
    def prior_s(self) -> NDArray[np.float64]:
        """For one launch."""
        found: NDArray[np.float64] = kernel_time(self.problem.roofline_s)
        return found

    @cached_property
    def shares(self) -> NDArray[np.float64]:
        """Of the device's time, by the prior. They add up to 1."""
        return self.problem.shares(self.prior_s)

    @cached_property
    def features(self) -> NDArray[np.float32]:
        """The kernel's own, what limits it, a little about the whole step, and last the terms."""
        problem = self.problem
        busy_s, host_s = float(self.prior_s @ problem.counts), float(problem.host_s.sum())
        step = [problem.step.mode == "train", np.clip(math.log10(busy_s) + 2, -3, 3), host_s / (host_s + busy_s)]
        shared = np.tile(np.concatenate([step, self.terms]), (len(self.prior_s), 1))
        limits = problem.roofline_s / self.prior_s[:, None]
        return np.concatenate([self.kernel_features, 2 * limits, shared], axis=1, dtype=np.float32)


@dataclass(frozen=True)
class Encoding:
    """What the members of one predictor have in common."""

    terms: tuple[str, ...]  # the devices and stacks that have a term of their own
    outputs: tuple[str, ...]
    scales: Scales
    exact: tuple[str, ...] = ()

    @property
    def costs(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name != HOST)

    def inputs(self, problem: Problem, domain: Domain, is_seen: bool) -> Inputs:
        terms = term_vector(self.terms, stack_term(problem.stack), problem.device.name if is_seen else "")
        totals = {cost: self.scales.total(problem, is_seen, cost) for cost in self.costs if cost != LATENCY}
        return Inputs(self.scales.timed(problem, is_seen), domain, terms, self.outputs, totals, self.exact)
