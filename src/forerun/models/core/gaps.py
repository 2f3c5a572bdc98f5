"""The kinds of gap between a question and a predictor's training data, and how far each widens an interval."""

import math
from enum import StrEnum

from forerun.models.core.card import Card


class Gap(StrEnum):
    """Something about a question that was not measured."""

    STACK = "stack"
    HALF_PRECISION = "half precision"  # where another one was
    PRECISION = "precision"
    RUN_ON_DEVICE = "run on the device"  # a mode and a runtime that other devices were measured in
    RUN = "run"  # and that none was
    HOST = "host"  # the processor that issues a GPU's kernels
    BALANCE = "balance"  # no widening: how far a device's ratios may lie from any seen, as those left out did


# For where the rows did not allow a gap to be left out in training.
_JUDGED_FACTORS = {
    Gap.STACK: 1.12,
    Gap.HALF_PRECISION: 1.15,
    Gap.PRECISION: 1.4,
    Gap.RUN_ON_DEVICE: 1.25,
    Gap.RUN: 1.7,
    Gap.HOST: 1.8,
    Gap.BALANCE: 1.0,
}


def gap_key(kind: str, gap: Gap) -> str:
    """Return a key of `Card.gap_factors`."""
    return f"{kind} {gap}"


def gap_size(card: Card, kind: str, gap: Gap) -> float:
    """Return the natural log of a gap's factor, on this kind of device."""
    return math.log(card.gap_factors.get(gap_key(kind, gap), _JUDGED_FACTORS[gap]))
