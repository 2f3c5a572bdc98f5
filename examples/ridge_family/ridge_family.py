"""A predictor family in a package of its own: each kernel's log factor is linear in its features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from forerun.plugins import Inputs, Range, Task


@dataclass(frozen=True)
class Options:
    penalty: Annotated[float, Range(1e-6, 1e6, search=(0.01, 100))] = 1.0


def fit(task: Task) -> dict[str, np.ndarray]:
    """For small factors, a step's log factor is the mean of its kernels', weighted by their shares."""
    read = [(sample.inputs.shares @ sample.inputs.features, -sample.log_errors()) for sample in task.training]
    features, wanted = map(np.array, zip(*read, strict=True))
    penalty, slopes = task.options.penalty * np.eye(features.shape[1]), []
    for column in wanted.T:
        rows = np.isfinite(column)  # a row need not have every cost
        slopes.append(np.linalg.solve(features[rows].T @ features[rows] + penalty, features[rows].T @ column[rows]))
    return {"slopes": np.column_stack(slopes)}


def log_factors(weights: Mapping[str, np.ndarray], inputs: Inputs) -> np.ndarray:
    return inputs.features @ weights["slopes"] * inputs.trust[:, None]
