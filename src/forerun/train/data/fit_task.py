"""What a family is given to fit one member. No kernel has a label: only the step's totals do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.costs import HOST, LATENCY
from forerun.models.learned.feature_range import FeatureRange
from forerun.models.learned.inputs import Encoding, Inputs
from forerun.train.data.checkpoint import Checkpoint
from forerun.train.data.corpus import Corpus
from forerun.train.data.kernel_rows import kernel_pools
from forerun.workloads.core.runtimes import RUNTIMES

_Floats = NDArray[np.float64]
_NEGLIGIBLE_SHARE = 2e-4  # of a step
_DEVICE_BALANCE = 0.2
SAMPLES_KEPT = 4096


@dataclass(frozen=True)
class Sample:
    """One measured step."""

    inputs: Inputs
    measured: _Floats  # by cost; NaN where it was not measured

    @cached_property
    def significant(self) -> NDArray[np.intp]:
        """The kernels that matter. To save time, a family may leave the others at their prior while it fits."""
        inputs = self.inputs
        shares = inputs.shares
        if HOST in inputs.outputs:
            shares = np.maximum(shares, inputs.prior_inputs.counts / len(inputs.prior_inputs.kernel_of))
        return np.flatnonzero((shares >= min(_NEGLIGIBLE_SHARE, shares.max())) & (inputs.trust > 0))

    def linearised(self, factors: Any = 1.0, kernels: Any = slice(None)) -> tuple[_Floats, _Floats]:
        """Weights by kernel and output, and a rest by cost: predicted over measured is their weighted factors plus it.

        The timeline is piecewise linear, so latency's hold near these factors. A cost with no label has a ratio of 1.
        """
        inputs = self.inputs
        prior_inputs = self.inputs.prior_inputs
        every = np.ones((len(inputs.prior_s), len(inputs.outputs)))
        rest = np.zeros(len(self.measured))
        every[kernels] = factors
        weights = np.zeros_like(every)
        for column, cost in enumerate(inputs.outputs[: len(rest)]):
            measured = self.measured[column]
            if np.isnan(measured):
                rest[column] = 1
            elif cost != LATENCY:
                weights[:, column], rest[column] = (part / measured for part in inputs.amounts(cost))
            else:
                timed = prior_inputs.with_host_factors(every[:, -1]) if HOST in inputs.outputs else prior_inputs
                path = timed.critical_path((inputs.prior_s * every[:, 0])[prior_inputs.kernel_of])
                counts = np.bincount(prior_inputs.kernel_of, path.on_device, len(every))
                weights[:, 0] = counts * inputs.prior_s * 1e3 / measured
                if HOST in inputs.outputs:
                    weights[:, -1] = (
                        np.bincount(prior_inputs.kernel_of, prior_inputs.host_s * path.on_host) * 1e3 / measured
                    )
                else:
                    rest[0] = path.host_s * 1e3 / measured
        chosen = weights[kernels]
        return chosen, rest + by_cost(weights.sum(0) - chosen.sum(0), len(rest)).clip(0)

    def log_errors(self, log_factors: Any = 0.0) -> _Floats:
        """Of predicted over measured, by cost; NaN where it was not measured."""
        factors = np.exp(self.inputs.by_output(log_factors))
        weights, rest = self.linearised(factors)
        ratios = rest + by_cost((weights * factors).sum(0), len(rest))
        return np.where(np.isnan(self.measured), np.nan, np.log(ratios))


def by_cost(by_output: Any, costs: int) -> Any:
    """Sum outputs into costs, along the last axis of an array or a tensor. The host's part is latency's."""
    outputs = by_output.shape[-1]
    owner = np.eye(costs)[np.arange(outputs) % costs]
    return by_output @ (owner if isinstance(by_output, np.ndarray) else by_output.new_tensor(owner))


class Samples:
    """A sequence of `Sample`, which is read from disk as it is used."""

    def __init__(self, corpus: Corpus, rows: NDArray[np.intp], encoding: Encoding, feature_range: FeatureRange) -> None:
        self._corpus = corpus
        self._rows = rows
        self._encoding = encoding
        self._feature_range = feature_range
        self._kept = lru_cache(SAMPLES_KEPT)(self._read)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, place: int) -> Sample:
        return self._kept(int(self._rows[place]))

    def __iter__(self) -> Iterator[Sample]:
        return map(self._read, self._rows.tolist())

    def _read(self, row: int) -> Sample:
        return Sample(
            self._encoding.inputs(self._corpus.prior_inputs(row), self._feature_range, True), self._corpus.measured[row]
        )

    def importance(self, cpu_weight: float = 1.0, compiled_weight: float = 1.0) -> _Floats:
        """Return a weight for each row, with a mean of 1.

        A family with a hundred near-copies teaches less than a hundred families.
        """
        corpus = self._corpus
        if not len(self):
            return np.zeros(0)
        devices = [corpus.devices[regime[0]] for regime in corpus.regimes]
        regimes = corpus.regime_of[self._rows]
        peers = 2 * corpus.group_of[self._rows] + np.array([device.probed for device in devices])[regimes]
        weights = np.bincount(peers)[peers] ** -0.5
        # Nor does a GPU with a thousand times another's rows say a thousand times as much about GPUs.
        is_gpu = np.array([device.platform.queues_kernels for device in devices])[regimes]
        device_of = np.unique([device.name for device in devices], return_inverse=True)[1][regimes][is_gpu]
        evened = weights[is_gpu] * np.bincount(device_of, weights[is_gpu])[device_of] ** -_DEVICE_BALANCE
        weights[is_gpu] = evened * weights[is_gpu].sum() / (evened.sum() or 1)
        weights *= np.array([cpu_weight if device.platform.runs_on_host else 1 for device in devices])[regimes]
        runtimes = [RUNTIMES[regime[3]] for regime in corpus.regimes]
        weights *= np.array([compiled_weight if runtime.fuses_kernels else 1 for runtime in runtimes])[regimes]
        normalised: _Floats = weights / weights.mean()
        return normalised

    def some(self, count: int) -> "Samples":
        """Return at most `count` samples. They are evenly spaced, so the same every time."""
        return Samples(self._corpus, subsample(self._rows, count), self._encoding, self._feature_range)

    def apart(self) -> tuple["Samples", "Samples"]:
        """The rows of single kernels, and the others."""
        is_kernel = self._corpus.is_kernel[self._rows]
        kernels, others = (self._rows[chosen] for chosen in (is_kernel, ~is_kernel))
        return tuple(Samples(self._corpus, rows, self._encoding, self._feature_range) for rows in (kernels, others))  # type: ignore[return-value]

    def kernel_pools(self) -> Iterator[tuple[Inputs, NDArray[np.intp], _Floats]]:
        """For each regime, its kernel rows as one step; and by launch, the row and its first cost."""
        for prior_inputs, row_of in kernel_pools(self._corpus, self._rows):
            yield (
                self._encoding.inputs(prior_inputs, self._feature_range, True),
                row_of,
                self._corpus.measured[row_of, 0],
            )


def subsample(rows: NDArray[np.intp], most: int) -> NDArray[np.intp]:
    """Return at most `most` of the rows, evenly spaced."""
    stride = max(1, math.ceil(len(rows) / most))
    return rows[::stride]


@dataclass(frozen=True)
class Task:
    """The samples, options and checkpoint with which a family fits one member."""

    training: Samples
    validation: Samples  # of other families, for early stopping; empty if none is left out
    outputs: tuple[str, ...]
    options: Any
    seed: int
    checkpoint: Checkpoint
    host_logs: _Floats  # by term: a first guess at the log of its factor on the host's time

    @property
    def costs(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name != HOST)


def without_some_terms(rows: Sequence[NDArray[Any]], terms: int, share: float, random: np.random.Generator) -> Any:
    """Join steps' features. A share of them hide their device or stack, as a new one will be hidden."""
    joined = np.concatenate(rows)
    kept = random.random((len(rows), terms)) >= share
    joined[:, joined.shape[1] - terms :] *= kept.repeat(list(map(len, rows)), axis=0)
    return joined
