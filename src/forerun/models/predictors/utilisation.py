"""The `utilisation` family: how busy a step keeps the SMs, as DCGM counts it, from the timeline and a correction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.captured_step import FP32_WITH_TF32, CapturedStep
from forerun.models.core.card import Card
from forerun.models.core.interface import Cost, Estimate
from forerun.models.core.intervals import IntervalWidth, Widening
from forerun.models.core.prior_inputs import PriorInputs
from forerun.models.learned.trees import Correction, Offset
from forerun.models.predictors.host import prior_on_host, stated_host
from forerun.models.priors.kernels.features import OP_CLASSES, QUANTITIES, is_among
from forerun.models.priors.kernels.roofline import TERMS, kernel_time
from forerun.workloads.core.precision import FP32

COSTS = ("sm_activity", "sm_occupancy")
# Products hold many registers, so few of their warps fit an SM. Round figures, for the trees to correct.
_OCCUPANCY = {"matmul": 0.2, "bmm": 0.2, "conv": 0.25, "grouped_conv": 0.25, "attention": 0.2, "recurrent": 0.2}
_USUAL_OCCUPANCY = 0.7
_GROUPS = {
    "products": ("matmul", "bmm", "attention", "recurrent"),
    "convolutions": ("conv", "grouped_conv", "depthwise_conv"),
    "norms": ("batch_norm", "layer_norm", "group_norm"),
    "optimizer": ("foreach",),
}
FEATURES = (*COSTS, "busy", "host", "launches", "batch", "input", "parameters", "fill", "matrix_share", *_GROUPS)
_LEAST_SHARE, _MOST_SHARE = 0.002, 0.97
# Judgements, in log odds.
_OTHER_REGIME = 0.7
_UNFAMILIAR_STEP = 1.3
_NOTABLE_DISTRUST = 0.2


@dataclass(frozen=True)
class UtilisationPredictor:
    """Predicts the share of the time that a GPU's SMs are active, and the share of their warps in use."""

    card: Card
    corrections: Mapping[str, Correction]  # by cost, in log odds

    costs = COSTS

    def estimate(self, captured: CapturedStep) -> Estimate:
        """Return both shares, or nothing for a device that does not run CUDA's kernels, whose warps they count."""
        if not captured.device.platform.has_cuda_libraries:
            return Estimate()
        features = extract_features(captured)
        is_measured = self._is_measured(captured)
        knows_mode = any(regime.mode == captured.graph.step.mode for regime in self.card.regimes)
        costs = {}
        for name in COSTS:
            offset = self.corrections[name].predict(features) if knows_mode else Offset()
            distrust = 1 - offset.trust
            widenings = [Widening(_UNFAMILIAR_STEP * distrust)]
            if not is_measured:
                widenings.append(Widening(_OTHER_REGIME))
            value, low, high = predict_shares(features, name, offset, *widenings)
            is_learned = is_measured and distrust <= _NOTABLE_DISTRUST
            costs[name] = Cost(value, low, high, "learned" if is_learned else "extrapolated")
        costs["sm_occupancy"] = _at_most(costs["sm_occupancy"], costs["sm_activity"])  # an idle SM holds no warps
        if offset.trust <= 1 / 2:
            return Estimate(costs)
        return Estimate(costs, ("SM activity allows for waiting on a simple data loader, as the measured runs did.",))

    def _is_measured(self, captured: CapturedStep) -> bool:
        """Whether the step's regime is one of the card's."""
        if captured.settings.beyond_plain_step() or not self.card.has_seen(captured.device):
            return False
        device, stack, mode, runtime, arithmetic = captured.regime
        stack = self.card.measured_stack(captured.device, stack)
        measured = {(r.device, r.stack, r.mode, r.runtime, _without_cudnn_tf32(r.precision)) for r in self.card.regimes}
        return (device, stack, mode, runtime, _without_cudnn_tf32(arithmetic)) in measured

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: a for cost, each in self.corrections.items() for name, a in each.arrays(cost).items()}

    @classmethod
    def from_arrays(cls, card: Card, arrays: Mapping[str, NDArray[Any]]) -> "UtilisationPredictor":
        if card.features != FEATURES:
            raise ValueError("the card is not a utilisation predictor's")
        return cls(card, {cost: Correction.from_arrays(arrays, cost, len(FEATURES)) for cost in COSTS})


def _at_most(cost: Cost, limit: Cost) -> Cost:
    return Cost(min(cost.value, limit.value), min(cost.low, limit.low), min(cost.high, limit.high), cost.basis)


def _without_cudnn_tf32(arithmetic: str) -> str:
    """This family does not see cuDNN's TF32 switch: its corrections stand for the rows as they were run."""
    return FP32 if arithmetic == FP32_WITH_TF32 else arithmetic


def log_odds(share: float) -> float:
    """Return the logit of a share, which is first kept clear of 0 and 1."""
    share = min(_MOST_SHARE, max(_LEAST_SHARE, share))
    return math.log(share / (1 - share))


def predict_shares(
    features: NDArray[np.float64], cost: str, offset: Offset, *widenings: Widening
) -> tuple[float, float, float]:
    """The prior, corrected, and the ends of its interval."""
    centre = float(features[FEATURES.index(cost)]) + offset.value
    interval = IntervalWidth(offset.below, offset.above).widened(*widenings)
    odds = (centre, centre - interval.below, centre + interval.above)
    value, low, high = (1 / (1 + math.exp(-each)) for each in odds)
    return value, low, high


def extract_features(captured: CapturedStep) -> NDArray[np.float64]:
    """Return a step's FEATURES. They rest on the roofline alone, so that no latency predictor moves them."""
    graph = captured.operators.graph
    table = captured.table_for(_without_cudnn_tf32(captured.arithmetic))
    clock_mhz = captured.settings.clock_mhz
    prior_inputs = PriorInputs.from_kernels(
        captured.launches, table, graph.step, captured.device, captured.stack, clock_mhz, revision=1
    )
    prior_inputs = prior_on_host(prior_inputs, stated_host(captured.settings))
    kernel_s = kernel_time(prior_inputs.roofline_s)
    busy_s = float(kernel_s[prior_inputs.kernel_of].sum())
    shares = prior_inputs.shares(kernel_s)
    fill = np.minimum(1, table.quantities[:, QUANTITIES.index("tiles")] / captured.device.parallel_units)
    running = 1 - prior_inputs.roofline_s[:, TERMS.index("latency")] / kernel_s
    active = shares * fill * running * busy_s / prior_inputs.total_s(kernel_s)
    occupancy = np.array([_OCCUPANCY.get(op_class, _USUAL_OCCUPANCY) for op_class in OP_CLASSES])[table.op_class]
    input_bytes = sum(storage.bytes for storage in graph.storages if storage.role == "input")
    sizes = (busy_s * 1e6, prior_inputs.host_s.sum() * 1e6, len(prior_inputs.host_s), graph.step.batch, input_bytes)
    return np.array(
        [
            *map(log_odds, (active.sum(), active @ occupancy)),
            *(math.log2(1 + size) for size in (*sizes, graph.step.parameter_bytes)),
            shares @ fill,
            shares @ (prior_inputs.roofline_s[:, TERMS.index("matrix")] / kernel_s),
            *(shares @ is_among(group)[table.op_class] for group in _GROUPS.values()),
        ]
    )
