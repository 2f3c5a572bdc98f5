"""Fits the law of collectives to NCCL's timings."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from forerun.data.measurement import Measurement
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.costs import LATENCY
from forerun.models.predictors.training.collective_law import (
    LINK_KINDS,
    USUAL_GB_S,
    CollectiveLaw,
    LinkConstants,
    Message,
    link_kind,
)
from forerun.models.priors.kernels.roofline import PCIE_GB_S
from forerun.models.priors.training.streams import Floats
from forerun.models.priors.training.transfers import ALL_REDUCE
from forerun.train.data.left_out_errors import summarise_errors

_LONG_BYTES = 2**23  # a job's time is in messages at least so long, which therefore count most
_SHORT_WEIGHT = 0.3
_PULL = 1.0  # of each constant's log to where it starts
_NOISE = 0.1  # in natural logs; a larger error counts less than its square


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
    """Return the law, with its errors on each GPU when that is left out."""
    constants, errors = {}, {}
    for kind in LINK_KINDS:
        rows = [each for each in timed if link_kind(each.link_gb_s) == kind]
        # GPUs with one link speed are one machine's design, so they leave together.
        links = sorted({each.link_gb_s for each in rows})
        if len(links) < 2:
            raise ForerunError(f"Collectives over {kind} need rows of two kinds of GPU. Add some, or leave all out.")
        constants[kind] = _fitted(rows, kind)
        ratios: list[float] = []
        for link_gb_s in links:
            others = _fitted([each for each in rows if each.link_gb_s != link_gb_s], kind)
            long = [each for each in rows if each.link_gb_s == link_gb_s and each.bytes >= _LONG_BYTES]
            ratios += np.exp(_log_errors(others, _columns(long), kind)).tolist()
        errors[kind] = summarise_errors(ratios)
    return CollectiveLaw(constants, errors)


def _columns(rows: Sequence[Timed]) -> Floats:
    return np.array([each[1:] for each in rows], float).T


def _log_errors(constants: LinkConstants, columns: Floats, kind: str) -> Floats:
    link_gb_s, is_all_reduce, size_bytes, ranks, time_s = columns
    predicted_s = constants.time_s(Message(is_all_reduce, size_bytes, ranks), ranks, link_gb_s, USUAL_GB_S[kind])
    errors: Floats = np.log(time_s / predicted_s)
    return errors


def _fitted(rows: Sequence[Timed], kind: str) -> LinkConstants:
    columns = _columns(rows)
    weights = np.where(columns[2] >= _LONG_BYTES, 1.0, _SHORT_WEIGHT)
    start = np.log(astuple(LinkConstants()))

    def residuals(logs: Floats) -> Floats:
        errors = _log_errors(LinkConstants(*np.exp(logs)), columns, kind)
        return np.concatenate([weights * errors, _PULL * _NOISE * (logs - start)])

    found = least_squares(residuals, start, loss="soft_l1", f_scale=_NOISE).x
    return LinkConstants(*(float(f"{value:.4g}") for value in np.exp(found)))
