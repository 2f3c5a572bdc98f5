"""What a recipe may set for each family. A field's type gives its limits, and where tuning searches."""

from dataclasses import dataclass
from typing import Annotated

from forerun._util.records import Bounds


@dataclass(frozen=True)
class Range(Bounds):
    """An option's bounds, and the span that tuning searches. With no span, it is not tuned."""

    search: tuple[float, float] | None = None  # on a log scale, unless it starts at 0


_Width = Annotated[int, Range(4, 2048, (16, 128), multiple=4)]
_Steps = Annotated[int, Range(100, 10**6)]
_RowsPerStep = Annotated[int, Range(1, 1024)]
_LearningRate = Annotated[float, Range(1e-6, 1, (5e-4, 2e-2))]
_Penalty = Annotated[float, Range(0, 100, (3e-3, 0.3))]
_Noise = Annotated[float, Range(0, 100, (0, 0.3))]
_Dropout = Annotated[float, Range(0, 1)]
_Weight = Annotated[float, Range(0.01, 100)]
_Patience = Annotated[int, Range(0, 100)]  # checks with no gain before it stops early; 0 never stops
_Count = Annotated[int, Range(1, 5000)]
_Depth = Annotated[int, Range(1, 10, (3, 9))]
_Shrinkage = Annotated[float, Range(1e-4, 1, (0.02, 0.4))]
_Share = Annotated[float, Range(0.05, 1, (0.2, 1))]


@dataclass(frozen=True)
class Descent:
    """The options that the three kinds of network share."""

    width: _Width = 96
    steps: _Steps = 5000
    rows_per_step: _RowsPerStep = 32
    learning_rate: _LearningRate = 0.004
    weight_decay: _Penalty = 0.05
    # Sums can be matched by many wrong splits between kernels. This favours the split that physics gives.
    pull_to_prior: _Penalty = 0.05
    feature_noise: _Noise = 0.1
    term_dropout: _Dropout = 0.1  # share of rows seen with no device term, as a new device will be
    cpu_weight: _Weight = 0.2
    compiled_weight: _Weight = 0.4
    patience: _Patience = 6


@dataclass(frozen=True)
class MlpOptions(Descent):
    """The options of the `mlp` family."""

    width: Annotated[int, Range(1, 2048, (32, 192))] = 96
    pull_to_roofline: _Penalty = 0.05  # on the arithmetic and bandwidth terms, in place of `pull_to_prior`
    kernels_per_step: Annotated[int, Range(1, 10**5)] = 512  # rows of single GPU kernels, where there are so many
    kernel_weight: _Weight = 0.5  # of those, against the step's other rows


@dataclass(frozen=True)
class JobOptions:
    """The options of the `training` family."""

    steps: Annotated[int, Range(1, 100)] = 8  # of Gauss-Newton
    pull: Annotated[float, Range(1e-6, 1e6)] = 0.06  # of each weight to 0, over the square of its spread
    noise: Annotated[float, Range(1e-3, 1)] = 0.03  # in natural logs; a larger error counts less than its square


@dataclass(frozen=True)
class ServingOptions:
    """The options of the `serving` family."""

    rounds: Annotated[int, Range(1, 20)] = 1  # of running every row's queue, and then fitting
    pull: Annotated[float, Range(1e-6, 1e6)] = 0.2  # of each weight to 0, over the square of its spread
    noise: Annotated[float, Range(1e-3, 1)] = 0.05  # in natural logs; a larger error counts less than its square
    first_token_weight: Annotated[float, Range(0, 10)] = 0.25  # of a row's TTFT, against its time per token


@dataclass(frozen=True)
class DeepOptions(Descent):
    """The options of the `gnn`, `transformer` and `tokens` families."""

    width: _Width = 48
    steps: _Steps = 3000
    rows_per_step: _RowsPerStep = 16
    pull_to_prior: _Penalty = 0.02
    layers: Annotated[int, Range(1, 12, (1, 3))] = 2


@dataclass(frozen=True)
class TreeOptions:
    """The options of the `trees` family."""

    count: _Count = 300
    depth: _Depth = 7
    shrinkage: _Shrinkage = 0.15
    rows_per_leaf: Annotated[float, Range(0, 10**6, (0.1, 10))] = 1.0  # each kernel counts by its share of a row
    row_share: _Share = 0.7
    feature_share: _Share = 0.4
    pull_to_prior: _Penalty = 0.02
    term_dropout: _Dropout = 0.1
    cpu_weight: _Weight = 0.2
    compiled_weight: _Weight = 0.4
    patience: _Patience = 3


@dataclass(frozen=True)
class ForestOptions:
    """The options of the `forest` family."""

    count: _Count = 60
    depth: _Depth = 9
    rows_per_leaf: Annotated[int, Range(1, 10**6, (1, 20))] = 2
    feature_share: _Share = 0.3


@dataclass(frozen=True)
class TableOptions:
    """The options of the `lut` family."""

    pull_to_prior: _Penalty = 0.02


@dataclass(frozen=True)
class NoOptions:
    """The options of a family that has none."""


@dataclass(frozen=True)
class Boosting:
    """The options of the `memory` and `utilisation` families."""

    count: _Count = 300
    depth: Annotated[int, Range(1, 10)] = 4
    shrinkage: Annotated[float, Range(1e-4, 1)] = 0.06
    rows_per_leaf: Annotated[int, Range(1, 10**6)] = 15
    row_share: Annotated[float, Range(0.05, 1)] = 0.7
    feature_share: Annotated[float, Range(0.05, 1)] = 0.4


# The rest are for a target that is learned from features.


@dataclass(frozen=True)
class AttentionOptions:
    """The options of the `attention` and `transformer` families, on features."""

    width: Annotated[int, Range(4, 2048, (16, 48), multiple=4)] = 24
    layers: Annotated[int, Range(1, 12)] = 1  # of each of its two encoders
    steps: _Steps = 1000
    rows_per_step: _RowsPerStep = 64
    learning_rate: _LearningRate = 0.01
    weight_decay: _Penalty = 0.05
    feature_noise: _Noise = 0.03
    # In its place, on features that are the same throughout each group of rows; less where groups outnumber them.
    group_noise: _Noise = 1.1
    sparsity: Annotated[float, Range(0, 1)] = 0.003  # a penalty on the linear part's weights
    starts_linear: bool = True  # from a ridge fit, so that the network learns what a line leaves


@dataclass(frozen=True)
class FeatureTrees:
    """The options of the `trees` family, on features."""

    count: _Count = 400
    depth: _Depth = 6
    shrinkage: _Shrinkage = 0.05
    rows_per_leaf: Annotated[int, Range(1, 10**6, (1, 20))] = 2
    row_share: _Share = 0.7
    feature_share: _Share = 0.5


@dataclass(frozen=True)
class FeatureForest:
    """The options of the `forest` family, on features."""

    count: _Count = 100
    depth: Annotated[int, Range(1, 14, (4, 12))] = 12
    rows_per_leaf: Annotated[int, Range(1, 10**6, (1, 20))] = 2
    feature_share: _Share = 0.5


@dataclass(frozen=True)
class FeatureTree(FeatureForest):
    """The options of the `tree` family, which is a forest of one."""

    count: Annotated[int, Range(1, 1)] = 1
    rows_per_leaf: Annotated[int, Range(1, 10**6, (1, 20))] = 5
    feature_share: _Share = 1.0
