"""Fits each device's scales."""

import math
import statistics
from collections import defaultdict
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.costs import HOST, LATENCY, cost_floor
from forerun.models.core.feature_schema import LAYERS
from forerun.models.core.network import major_stack_term, setup_term
from forerun.models.learned.inputs import Encoding
from forerun.models.learned.scales import Scales
from forerun.train.data.corpus import Corpus
from forerun.workloads.core.runtimes import RUNTIMES

_NEAR_ENOUGH = 2  # within this of its data sheet, a device's own term does the rest, and the prior still travels
_GRID = np.arange(-3, 6.01, 0.125)  # natural logs
_GRID_ROWS = 300
_PULL_TO_DATA_SHEET = 0.005
_LEAST_WAITING_ROWS, _LEAST_WAITING_SHARE = 5, 0.2
_LEAST_SHARED_HOSTS = 5  # fewer would pass one slow machine on to every GPU under that stack
_LEAST_EXACT_ROWS, _LEAST_EXACT_SHARE = 20, 0.9


def fit_scales(corpus: Corpus, other_hosts: bool = False) -> Scales:
    """Return each device's usual ratio of measured to prior, by cost.

    With `other_hosts`, a GPU keeps its data sheet's times: a scale would carry one slow machine into every answer.
    """
    factors: dict[str, dict[str, float]] = {}
    is_served = np.array([RUNTIMES[regime[3]].is_engine for regime in corpus.regimes])[corpus.regime_of]
    for name, device in corpus.devices.items():
        found = factors[name] = {}
        for column, cost in enumerate(corpus.costs):
            rows = corpus.on_devices(name) & np.isfinite(corpus.measured[:, column])
            if not rows.any():
                continue
            of_models = rows & ~corpus.is_kernel
            if of_models.any():
                rows = of_models
            measured = corpus.measured[rows, column]
            found[cost] = float(np.median(measured / corpus.prior[rows, column]))
            # An engine's decode steps all take about as long, which would pass for waiting on the host.
            issued = rows & ~is_served
            if cost == LATENCY and device.platform.queues_kernels and issued.any():
                found |= _with_host(corpus.measured[issued, column], *corpus.host_and_busy_ms[issued].T)
        if device.has_data_sheet and other_hosts and device.platform.queues_kernels:
            found |= {name: 1.0 for name in (LATENCY, HOST) if name in found}
        elif device.has_data_sheet:
            found |= {name: 1.0 for name in (LATENCY, HOST) if 1 / _NEAR_ENOUGH < found.get(name, 0) < _NEAR_ENOUGH}
    return Scales(corpus.devices, factors)


def host_term_logs(corpus: Corpus, rows: NDArray[np.intp], encoding: Encoding) -> NDArray[np.float64]:
    """Return, by term, the log of the host's time over its scaled prior, as these rows have it.

    A stack gets the median of its set-ups and the prior, and each set-up whose steps waited for the host gets the rest.
    """
    logs = dict.fromkeys(encoding.terms, 0.0)
    by_stack = defaultdict[str, dict[str, float]](dict)
    for (name, stack), own in _steps_by_setup(corpus, rows).items():
        found = _with_host(corpus.measured[own, 0], *corpus.host_and_busy_ms[own].T)
        if found and setup_term(name, stack) in logs:
            scale = encoding.scales.lookup(corpus.devices[name], True, HOST)
            by_stack[major_stack_term(stack)][setup_term(name, stack)] = math.log(found[HOST] / scale)
    for stack, setups in by_stack.items():
        logs[stack] = statistics.median([0.0, *setups.values()]) if len(setups) >= _LEAST_SHARED_HOSTS else 0.0
        logs |= {setup: log - logs[stack] for setup, log in setups.items()}
    return np.array(list(logs.values()))


def _steps_by_setup(corpus: Corpus, rows: NDArray[np.intp]) -> dict[tuple[str, str], list[int]]:
    """The rows of whole steps whose kernels PyTorch issued to a GPU, by device and stack."""
    by_setup = defaultdict(list)
    if corpus.costs[0] == LATENCY:
        for row in rows[~corpus.is_kernel[rows] & np.isfinite(corpus.measured[rows, 0])].tolist():
            name, stack, _, runtime, _ = corpus.regimes[corpus.regime_of[row]]
            if corpus.devices[name].platform.queues_kernels and RUNTIMES[runtime].is_pytorch:
                by_setup[name, stack].append(row)
    return by_setup


def exact_costs(corpus: Corpus) -> tuple[str, ...]:
    """Return the costs of a design that its prior nearly always hits. A learned factor would only add noise."""
    if corpus.schema is not LAYERS:
        return ()
    is_significant = np.maximum(corpus.measured, corpus.prior) > list(map(cost_floor, corpus.costs))
    hits = (is_significant & (np.abs(corpus.measured - corpus.prior) < 0.01)).sum(0)
    is_exact = hits >= np.maximum(_LEAST_EXACT_ROWS, _LEAST_EXACT_SHARE * is_significant.sum(0))
    return tuple(compress(corpus.costs, is_exact))


def _with_host(
    measured_ms: NDArray[np.float64], host_ms: NDArray[np.float64], busy_ms: NDArray[np.float64]
) -> dict[str, float]:
    """A step takes about the longer of the two times. Empty if few rows wait for the host, as fitted or as given."""
    every = slice(None, None, math.ceil(len(measured_ms) / _GRID_ROWS))
    host, busy = (np.log(part[every] / measured_ms[every]) + _GRID[:, None] for part in (host_ms, busy_ms))
    misfit = np.abs(np.maximum(host[:, None], busy[None])).mean(2)
    misfit += _PULL_TO_DATA_SHEET * np.add.outer(np.abs(_GRID), np.abs(_GRID))
    best_host, best_busy = np.unravel_index(misfit.argmin(), misfit.shape)
    waits = (host[best_host] > busy[best_busy]) | (host_ms[every] > busy_ms[every])
    if waits.sum() < max(_LEAST_WAITING_ROWS, _LEAST_WAITING_SHARE * len(waits)):
        return {}
    return {HOST: math.exp(_GRID[best_host]), LATENCY: math.exp(_GRID[best_busy])}
