"""What a family sees of one step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.costs import HOST, LATENCY, cost_floor
from forerun.models.core.network import (
    TermKind,
    architecture_term,
    major_stack_term,
    setup_term,
    stack_term,
    term_vector,
)
from forerun.models.core.prior_inputs import PriorInputs
from forerun.models.learned.feature_range import FeatureRange
from forerun.models.learned.scales import Scales
from forerun.models.priors.kernels.roofline import kernel_time


@dataclass(frozen=True)
class Inputs:
    """One step as one member sees it. Arrays have a row for each distinct kernel, however often it is launched."""

    prior_inputs: PriorInputs
    feature_range: FeatureRange
    terms: NDArray[np.float32]  # 1 for the device, its architecture and the stack, among those seen in training
    outputs: tuple[str, ...]  # the costs, latency first, and perhaps HOST last
    totals: Mapping[str, float]  # the priors of the costs besides latency
    exact: tuple[str, ...] = ()  # costs that are left at their priors
    term_kinds: tuple[TermKind, ...] = ()  # as in `Encoding`

    def amounts(self, cost: str) -> tuple[NDArray[np.float64], float]:
        """The prior of a cost besides latency, with its floor: each kernel's part, and a rest that takes no factor."""
        total, floor = self.totals[cost], cost_floor(cost)
        if not self.prior_inputs.schema.counted:
            return self.shares * total, 0.0
        parts = self.prior_inputs.amounts(cost)
        if cost in self.exact:
            return 0 * parts, float(parts.sum()) + floor
        return parts * total / (parts.sum() + floor), floor

    @property
    def op_class_count(self) -> int:
        """How many of the first features only say which op class a kernel is of."""
        return int(self.feature_range.low.shape[-2])

    @property
    def kernel_features(self) -> NDArray[np.float32]:
        """Each kernel's kind and shape, whatever step it is in."""
        return self._nearest[0]

    @property
    def trust(self) -> NDArray[np.float32]:
        """1 for a kernel like those in training, and towards 0 beyond them."""
        return self._nearest[1]

    def by_output(self, factors: Any) -> Any:
        """Return factors by kernel and output. Where a family gave none for the host, it takes the device's."""
        lacks_host = HOST in self.outputs and np.shape(factors)[1:] == (len(self.outputs) - 1,)
        return np.column_stack([factors, factors[:, 0]]) if lacks_host else factors

    @cached_property
    def _nearest(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        return self.feature_range.inputs(self.prior_inputs)

    @cached_property
    def prior_s(self) -> NDArray[np.float64]:
        """The prior's seconds for one launch of each kernel."""
        found: NDArray[np.float64] = kernel_time(self.prior_inputs.roofline_s)
        return found

    @cached_property
    def shares(self) -> NDArray[np.float64]:
        """Each kernel's share of the device's time, by the prior. They add up to 1."""
        return self.prior_inputs.shares(self.prior_s)

    @cached_property
    def features(self) -> NDArray[np.float32]:
        """The kernel's own, what limits it, a little about the whole step, and last the terms."""
        prior_inputs = self.prior_inputs
        busy_s = float(self.prior_s @ prior_inputs.counts)
        host_s = float(prior_inputs.host_s.sum())
        step = [prior_inputs.step.mode == "train", np.clip(math.log10(busy_s) + 2, -3, 3), host_s / (host_s + busy_s)]
        shared = np.tile(np.concatenate([step, self.terms]), (len(self.prior_s), 1))
        limits = prior_inputs.roofline_s / self.prior_s[:, None]
        return np.concatenate([self.kernel_features, 2 * limits, shared], axis=1, dtype=np.float32)


@dataclass(frozen=True)
class Encoding:
    """What the members of one predictor have in common."""

    terms: tuple[str, ...]  # the devices, architectures and stacks that have a term of their own
    outputs: tuple[str, ...]
    scales: Scales
    exact: tuple[str, ...] = ()
    term_kinds: tuple[TermKind, ...] = ()  # of each term. Only fitting needs them, so they are not stored.
    largest_streaming_factor: float | None = None  # on the prior of a dense elementwise kernel far beyond a GPU's cache

    @property
    def costs(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name != HOST)

    def inputs(self, prior_inputs: PriorInputs, feature_range: FeatureRange, is_seen: bool) -> Inputs:
        device, stack = prior_inputs.device, prior_inputs.stack
        shared = stack_term(stack), major_stack_term(stack), architecture_term(device, prior_inputs.runs_under)
        own = (device.name, setup_term(device.name, stack)) if is_seen else ()
        terms = term_vector(self.terms, *shared, *own)
        totals = {cost: self.scales.total(prior_inputs, is_seen, cost) for cost in self.costs if cost != LATENCY}
        timed = self.scales.timed(prior_inputs, is_seen)
        return Inputs(timed, feature_range, terms, self.outputs, totals, self.exact, self.term_kinds)
