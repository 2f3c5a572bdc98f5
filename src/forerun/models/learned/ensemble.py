"""A few members of one family, whose corrections are averaged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.costs import HOST, LATENCY, cost_floor
from forerun.models.core.network import FEATURES
from forerun.models.core.prior_inputs import PriorInputs
from forerun.models.learned.feature_range import FeatureRange
from forerun.models.learned.inputs import Encoding, Inputs
from forerun.models.priors.kernels.features import OP_CLASSES
from forerun.models.priors.kernels.roofline import kernel_time

Weights = Mapping[str, NDArray[Any]]
# Natural logs, by kernel and output. A third axis gives each of the prior's terms its own.
LogFactors = Callable[[Weights, Inputs], NDArray[Any]]

_LARGEST_LOG_FACTOR = 40
_ROWS_AT_ONCE = 640  # kernels times members, so that a network's layers stay in the cache
# On its host's time. Served rows are of large models, whose kernels hide it, so they leave that factor all but free.
_LARGEST_ENGINE_FACTOR = 1.3
_NOT_STREAMING = [FEATURES.index(name) for name in ("cpu", "fused_ops", "unvectorised", "transposing", "casts")]
_FAR_BEYOND_CACHE = 2  # as a power of two


@dataclass(frozen=True)
class KernelTimes:
    """The corrected seconds of one launch of each distinct kernel, and how far each is trusted, from 0 to 1."""

    total_s: NDArray[np.float64]
    terms_s: NDArray[np.float64]  # by the prior's terms
    trust: NDArray[np.float32]

    def at_most(self, longest_s: NDArray[np.float64]) -> "KernelTimes":
        kept = np.minimum(1, longest_s / self.total_s)
        return KernelTimes(self.total_s * kept, self.terms_s * kept[:, None], self.trust)


@dataclass(frozen=True)
class Corrected:
    """A step's costs, once an ensemble has corrected their prior."""

    prior_inputs: PriorInputs  # with the host's time corrected
    times: KernelTimes
    others: Mapping[str, float]  # the costs besides latency
    parts: Mapping[str, NDArray[np.float64]]  # of those, by kernel

    def value(self, cost: str) -> float:
        return 1e3 * self.prior_inputs.total_s(self.times.total_s) if cost == LATENCY else self.others[cost]

    @property
    def host_share(self) -> float:
        """The share of the latency that is the host's time."""
        launch_s = self.times.total_s[self.prior_inputs.kernel_of]
        path = self.prior_inputs.critical_path(launch_s)
        return path.host_s / max(path.total_s(launch_s), 1e-30)


@dataclass(frozen=True)
class Member:
    """One set of weights, with its own range: on a kernel that only other members saw, its output would be noise."""

    weights: Weights
    feature_range: FeatureRange

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.weights.items()}

    @classmethod
    def stacked(cls, members: Sequence["Member"]) -> "Member":
        """Join members of one size, along a new first axis of every array."""
        weights = {name: np.array([member.weights[name] for member in members]) for name in members[0].weights}
        names = (each.name for each in fields(FeatureRange))
        ranges = (np.array([getattr(member.feature_range, name) for member in members]) for name in names)
        return cls(weights, FeatureRange(*ranges))


@dataclass(frozen=True)
class Ensemble:
    """The learned part of an additive predictor."""

    log_factors: LogFactors
    members: tuple[Member, ...]
    encoding: Encoding
    takes_stacks: bool = False  # as in `Family`

    @cached_property
    def _stacks(self) -> dict[int, tuple[Member, ...]]:
        """By the most members in one."""
        return {}

    def _asked(self, kernel_count: int) -> tuple[Member, ...]:
        """The members, in stacks where the family takes them: a small step's time is mostly that of NumPy's calls."""
        if not self.takes_stacks:
            return self.members
        most = min(len(self.members), max(1, _ROWS_AT_ONCE // max(1, kernel_count)))
        if most not in self._stacks:
            runs = [list(alike) for _, alike in groupby(self.members, attrgetter("shapes"))]
            stacks = (run[start : start + most] for run in runs for start in range(0, len(run), most))
            self._stacks[most] = tuple(map(Member.stacked, stacks))
        return self._stacks[most]

    def corrected(self, prior_inputs: PriorInputs, is_seen: bool = True) -> Corrected:
        """Apply the members' mean correction to a prior. `is_seen` says whether the device's own terms apply.

        `encoding.inputs` lays out each kernel's shape, the device and the stack as features. It also rescales the prior
        for a device on which that is far off; in the default predictor, no GPU needs it. From the features, each member
        gives a log factor for each of the kernel's five times, and for the host's time to issue it. In the default
        predictor a member is a network of two small layers.
        """
        asked = self._asked(len(prior_inputs.op_class))
        first = self.encoding.inputs(prior_inputs, asked[0].feature_range, is_seen)
        each = [first, *(replace(first, feature_range=member.feature_range) for member in asked[1:])]
        timed, outputs = first.prior_inputs, first.outputs
        by_member = [
            inputs.by_output(self.log_factors(member.weights, inputs))
            for member, inputs in zip(asked, each, strict=True)
        ]
        logs = np.concatenate(by_member) if self.takes_stacks else np.array([*map(np.atleast_3d, by_member)])
        if logs.shape[1:3] != (len(prior_inputs.op_class), len(outputs)):
            raise ValueError(f"the log factors have the shape {logs.shape[1:3]}, not that of kernels by outputs")
        # By member, kernel, output and term. An output's factor is its kernel's corrected time over the prior's.
        terms_s = timed.roofline_s[:, None] * np.exp(logs.clip(-_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR))
        prior_s = first.prior_s
        trust = np.vstack([inputs.trust for inputs in each]).mean(0)
        factors = dict(zip(outputs, kernel_time(terms_s).mean(0).T / prior_s, strict=True))

        times = KernelTimes(prior_s, timed.roofline_s, trust)
        if LATENCY in factors:
            times = KernelTimes(prior_s * factors.pop(LATENCY), terms_s[:, :, 0].mean(0), trust)
        if largest := self.encoding.largest_streaming_factor:
            times = times.at_most(np.where(_only_streams(prior_inputs), largest * prior_s, np.inf))
        if HOST in factors:
            timed = timed.with_host_factors(factors.pop(HOST))
        if prior_inputs.runs_under.is_engine:
            ends = (prior_inputs.host_s * _LARGEST_ENGINE_FACTOR**power for power in (-1, 1))
            timed = replace(timed, host_s=timed.host_s.clip(*ends))
        others, parts = {}, {}
        for cost, found in factors.items():
            amounts, rest = first.amounts(cost)
            others[cost] = max(0.0, float(amounts @ found) + rest - cost_floor(cost))
            parts[cost] = prior_inputs.amounts(cost) if cost in first.exact else amounts * found
        return Corrected(timed, times, others, parts)


def _only_streams(prior_inputs: PriorInputs) -> NDArray[np.bool_]:
    """A GPU's dense elementwise kernels that are far larger than its cache."""
    features = prior_inputs.features
    is_dense = (prior_inputs.op_class == OP_CLASSES.index("elementwise")) & ~features[:, _NOT_STREAMING].any(1)
    found: NDArray[np.bool_] = is_dense & (features[:, FEATURES.index("bytes_over_cache")] >= _FAR_BEYOND_CACHE)
    return found
