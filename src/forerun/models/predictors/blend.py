"""A device with no data sheet, as a blend of the devices that the predictor knows and of bare counts of work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.captured_step import CapturedStep
from forerun.models.learned.ensemble import Corrected
from forerun.models.priors.kernels.dataflow import needless_ops
from forerun.models.priors.kernels.features import OP_CLASSES, QUANTITIES, SHAPE_FEATURES

_Floats = NDArray[np.float64]
GROUPS = {
    "products": ("matmul", "bmm", "recurrent"),
    "attention": ("attention", "softmax"),
    "conv": ("conv",),
    "grouped_conv": ("grouped_conv",),
    "depthwise_conv": ("depthwise_conv",),
    "norms": ("batch_norm", "layer_norm", "group_norm"),
    "elementwise": ("elementwise", "foreach"),
    "movement": ("copy", "concat", "pad", "gather", "resample"),
    "reductions": ("reduce", "max_pool", "avg_pool"),
}
IN_GROUP = np.array([[op_class in group for group in GROUPS.values()] for op_class in OP_CLASSES], np.float64)
COUNTS = ("flops", "bytes", "launches")
_FINER_GROUPS = (*GROUPS, "pointwise_conv")
_LARGEST_LOG = 80


def weight_names(peers: tuple[str, ...]) -> tuple[str, ...]:
    """Name a blend's weights.

    All are logs, but for the last: the logit of the share of needless operators that the device runs anyway.
    """
    by_group = (f"{count} of {group}" for group in _FINER_GROUPS for count in COUNTS)
    return (*(f"like {peer}" for peer in peers), *COUNTS, *by_group, "needless")


class Blended(NamedTuple):
    """Each kernel's times under a blend's weights, and how they change with those."""

    device_s: _Floats
    host_s: _Floats
    device_slopes: _Floats  # of its log, by weight
    host_slopes: _Floats


@dataclass(frozen=True)
class Blend:
    """What one launch of each kernel would take on each peer, and then its COUNTS."""

    peers: tuple[str, ...]
    device_parts: _Floats
    host_parts: _Floats
    in_group: _Floats
    needless_share: _Floats  # of each kernel's launches

    @classmethod
    def from_peers(cls, captured: CapturedStep, peers: Mapping[str, Corrected]) -> "Blend":
        launches, table = captured.launches, captured.kernel_table

        def by_kernel(by_launch: NDArray[np.float64] | NDArray[np.bool_]) -> _Floats:
            return np.asarray(np.bincount(launches.kernel_of, by_launch) / np.bincount(launches.kernel_of))

        work = (table.quantities[:, QUANTITIES.index(name)] for name in ("flops", "bytes"))
        none = np.zeros(len(table.op_class))
        in_group = IN_GROUP[table.op_class]
        conv = in_group[:, _FINER_GROUPS.index("conv")]
        is_pointwise = conv * table.features[:, SHAPE_FEATURES.index("pointwise_conv")]
        conv -= is_pointwise  # in `in_group` too: they get a group of their own
        return cls(
            tuple(peers),
            np.column_stack([*(peer.times.total_s for peer in peers.values()), *work, none]),
            np.column_stack([*(by_kernel(peer.prior_inputs.host_s) for peer in peers.values()), none, none, none + 1]),
            np.column_stack([in_group, is_pointwise]),
            by_kernel(needless_ops(captured.operators.graph)[launches.op_of]),
        )

    def under(self, weights: _Floats) -> Blended:
        kernels, parts = self.device_parts.shape
        logs = np.tile(weights[:parts], (kernels, 1))
        logs[:, -len(COUNTS) :] += self.in_group @ weights[parts:-1].reshape(-1, len(COUNTS))
        factors = np.exp(logs.clip(-_LARGEST_LOG, _LARGEST_LOG))
        run = (1 + math.tanh(weights[-1] / 2)) / 2  # the logistic function, in a form that cannot overflow
        kept = (1 - self.needless_share * (1 - run)).clip(1e-6)
        needless_slope = self.needless_share * run * (1 - run) / kept
        totals, slopes = [], []
        for parts_s in (self.device_parts * factors, self.host_parts * factors):
            totals.append(parts_s.sum(1).clip(1e-30))
            shares = parts_s / totals[-1][:, None]
            by_group = self.in_group[:, :, None] * shares[:, None, -len(COUNTS) :]
            slopes.append(np.column_stack([shares, by_group.reshape(kernels, -1), needless_slope]))
        return Blended(totals[0] * kept, totals[1] * kept, *slopes)
