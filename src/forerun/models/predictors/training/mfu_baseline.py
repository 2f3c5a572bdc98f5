"""The `mfu` family, a baseline: 6 FLOPs for each parameter and token, at a share of the peak that is fitted by GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card
from forerun.models.core.costs import LATENCY
from forerun.models.core.interface import Basis, Cost, Estimate


def require_language_model(captured: CapturedStep) -> None:
    """Refuse a step that neither family of jobs can learn from."""
    if not captured.graph.step.tokens or captured.settings.mode != "train":
        raise ForerunError(
            "The training and mfu families learn only from the training of language models. Leave other rows out. "
            "`forerun calibrate` takes any model's plain steps, and its jobs then follow from those."
        )


def peak_ms(captured: CapturedStep) -> float:
    """Return an optimiser step's time if its 6 x parameters x tokens FLOPs ran at the GPUs' 16-bit peak."""
    require_language_model(captured)
    step, layout = captured.graph.step, captured.settings.layout
    flops = 6 * step.parameters * (step.tokens or 0) * layout.all_passes
    peaks = captured.device.peak_tflops
    return flops / (layout.devices * peaks.get("fp16", peaks["fp32"]) * 1e9)


@dataclass(frozen=True)
class MfuPredictor:
    """`shares` has an entry for each of the card's devices."""

    card: Card
    shares: NDArray[np.float64]

    costs = (LATENCY,)

    def estimate(self, captured: CapturedStep) -> Estimate:
        name = captured.device.name
        share = dict(zip(self.card.devices, self.shares.tolist(), strict=True)).get(name, float(self.shares.mean()))
        errors = min(self.card.regimes, key=lambda regime: regime.device != name).errors
        value = peak_ms(captured) / share
        basis: Basis = "learned" if name in self.card.devices else "extrapolated"
        return Estimate({LATENCY: Cost(value, value * errors.low, value * errors.high, basis)})

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"shares": self.shares}

    @classmethod
    def from_arrays(cls, card: Card, arrays: Mapping[str, NDArray[Any]]) -> "MfuPredictor":
        shares = arrays["shares"]
        if shares.shape != (len(card.devices),) or not (shares > 0).all():
            raise ValueError("the card is not an mfu predictor's")
        return cls(card, shares)
