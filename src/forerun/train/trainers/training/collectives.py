"""Fits the law of collectives to NCCL's timings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from forerun.data.measurement import Measurement
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Errors
from forerun.models.core.costs import LATENCY
from forerun.models.predictors.training.collective_law import (
    FABRIC,
    LINK_KINDS,
    MEASURED_RANKS,
    CollectiveLaw,
    LinkConstants,
    Messages,
    errors_key,
    fabric_key,
    link_kind,
)
from forerun.models.priors.kernels.roofline import PCIE_GB_S
from forerun.models.priors.training.streams import Floats
from forerun.models.priors.training.transfers import ALL_REDUCE
from forerun.train.data.left_out_errors import summarise_errors

_LONG_BYTES = 2**23  # a job's time is in messages at least so long, which therefore count most
_SHORT_WEIGHT = 0.3
_PULL = 0.3  # of each constant's log to where it starts


class Timed(NamedTuple):
    """One collective that was timed."""

    device: str
    link_gb_s: float
    is_all_reduce: bool
    bytes: int
    ranks: int
    time_s: float


def read_collective(row: Measurement, captured: CapturedStep) -> Timed:
    """Return what a row of one collective says."""
    (kernel,) = captured.launches.kernels
    call = kernel.call
    size_bytes = max(tensor.bytes for tensor in call.inputs + call.outputs)
    link_gb_s = captured.device.link_gb_s or PCIE_GB_S
    return Timed(
        row.device, link_gb_s, call.kind == ALL_REDUCE, size_bytes, call.attrs["devices"], row.costs[LATENCY] / 1e3
    )


def fit_law(timed: Sequence[Timed]) -> CollectiveLaw:
    """Return the law, with its errors on machines that it has not seen."""
    constants = {}
    errors: dict[str, Errors] = {}
    fabric_factors: dict[str, float] = {}
    for kind in LINK_KINDS:
        rows = [each for each in timed if link_kind(each.link_gb_s) == kind]
        links = sorted({each.link_gb_s for each in rows})  # GPUs with one link are one design of machine
        if len(links) < 2 or not {each.ranks for each in _long(rows)} >= set(MEASURED_RANKS):
            raise ForerunError(f"Collectives over {kind} need rows of two kinds of GPU, among 2, 4 and 8. Add some.")
        constants[kind] = _fitted(rows)
        ratios = defaultdict(list)
        for link_gb_s in links:
            own = _long(each for each in rows if each.link_gb_s == link_gb_s)
            if kind == FABRIC:
                fabric_factors[fabric_key(link_gb_s)] = round(
                    float(np.exp(np.median(_log_errors(constants[kind], own)))), 4
                )
            # One machine of two lies twice as far from the other as from the law, so then neither is left out.
            others = (
                _fitted([each for each in rows if each.link_gb_s != link_gb_s]) if len(links) > 2 else constants[kind]
            )
            for each, log_error in zip(own, _log_errors(others, own), strict=True):
                ratios[errors_key(kind, each.ranks)].append(np.exp(log_error))
        errors |= {key: summarise_errors(found) for key, found in ratios.items()}
    return CollectiveLaw(constants, fabric_factors, errors)


def _long(rows: Iterable[Timed]) -> list[Timed]:
    return [each for each in rows if each.bytes >= _LONG_BYTES]


def _log_errors(constants: LinkConstants, rows: Sequence[Timed]) -> Floats:
    link_gb_s, is_all_reduce, size_bytes, ranks, time_s = np.array([each[1:] for each in rows], float).T
    messages = Messages(is_all_reduce.astype(bool), size_bytes, ranks, ranks)  # each row is of one node
    errors: Floats = np.log(time_s / constants.times_s(messages, link_gb_s))
    return errors


def _fitted(rows: Sequence[Timed]) -> LinkConstants:
    weights = np.array([1.0 if each.bytes >= _LONG_BYTES else _SHORT_WEIGHT for each in rows])
    start = np.log(astuple(LinkConstants()))

    def residuals(logs: Floats) -> Floats:
        return np.concatenate([weights * _log_errors(LinkConstants(*np.exp(logs)), rows), _PULL * (logs - start)])

    return LinkConstants(*(float(f"{value:.4g}") for value in np.exp(least_squares(residuals, start).x)))
