"""The learned correction. Written once for NumPy, which predicts, and torch, which trains."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.models.features import FAMILIES, SHAPE_FEATURES
from forerun.models.prior import DEVICE_FEATURES, TERMS

FEATURES = (*SHAPE_FEATURES, *DEVICE_FEATURES)
# How far each term may be corrected down and up, as natural logs. Arithmetic and bandwidth have little room, so
# that a slow kernel is blamed on instruction issue, and does not get faster on a device with more tensor cores.
LOG_BOUNDS = {
    "matrix": (0.25, 0.7),
    "memory": (0.4, 1.2),
    "issue": (4.5, 4.5),
    "hidden": (4.0, 4.0),
    "latency": (3.0, 2.5),
}
assert tuple(LOG_BOUNDS) == TERMS


def weight_shapes(width: int, terms: int, outputs: int) -> dict[str, tuple[int, ...]]:
    """`terms` counts the devices and stacks that have a term of their own."""
    return {
        "input": (len(FAMILIES) + len(FEATURES), width),
        "input_bias": (width,),
        "term_input": (terms, width),
        "hidden": (width, width),
        "hidden_bias": (width,),
        "output": (width, outputs * len(TERMS)),
        "output_bias": (outputs * len(TERMS),),
        "term_output": (terms, outputs * len(TERMS)),
    }


def term_vector(terms: Sequence[str], *names: str) -> NDArray[np.float32]:
    return np.array([term in names for term in terms], np.float32)


def log_corrections(xp: Any, weights: Mapping[str, Any], inputs: Any, terms: Any) -> Any:
    """By kernel, output and TERMS. `terms` is 1 for the device and the stack, if they were seen in training."""
    first = (inputs @ weights["input"] + weights["input_bias"] + terms @ weights["term_input"]).clip(0)
    second = first + (first @ weights["hidden"] + weights["hidden_bias"]).clip(0)
    raw = second @ weights["output"] + weights["output_bias"] + terms @ weights["term_output"]
    raw = raw.reshape(len(raw), raw.shape[1] // len(TERMS), len(TERMS))
    down, up = (np.array if xp is np else raw.new_tensor)(list(LOG_BOUNDS.values())).T
    bounds = xp.where(raw < 0, down, up)
    return bounds * xp.tanh(raw / bounds)


def kernel_time(terms_time: Any) -> Any:
    """Arithmetic, traffic and issue overlap, though not perfectly. Hidden passes and latency add."""
    return (terms_time[..., :3] ** 3).sum(-1).clip(1e-30) ** (1 / 3) + terms_time[..., 3:].sum(-1)
