"""Shares a served model's layers out between the stages of a pipeline."""

import re
from itertools import accumulate

from forerun.errors import ForerunError
from forerun.workloads.core.generation import Stage

_LAYER = re.compile(r".*?\.\d+(?=[.+]|$)")  # a module's path, up to its place in a list of layers


def with_hand_overs(stages: tuple[Stage, ...], count: int, width: int) -> tuple[Stage, ...]:
    """Return the stages cut into `count` runs of whole layers. `width` is that of the residual stream."""
    if count == 1:
        return stages
    starts: dict[str, int] = {}
    for position, stage in enumerate(stages):
        if layer := _LAYER.match(stage.module):
            starts.setdefault(layer[0], position)
    if count > len(starts):
        raise ForerunError(
            f"--pipeline-parallel {count} is more than the model's {len(starts)} layers. "
            f"Choose {max(1, len(starts))} or fewer."
        )
    layers = list(starts.items())
    cut = list(stages)
    for first in reversed(list(accumulate(_layer_counts(len(layers), count)[:-1]))):
        module, position = layers[first]
        cut.insert(position, Stage("hand_over", module, (2 * width,)))  # a layer's result and the residual
    return tuple(cut)


def _layer_counts(layers: int, count: int) -> list[int]:
    """As vLLM's `get_pp_indices`, which gives spare layers to the stages just before the one with the output layer."""
    each, spare = divmod(layers, count)
    return [each] * (count - spare - 1) + [each + 1] * spare + [each]


def stages_by_gpu(stages: tuple[Stage, ...]) -> list[tuple[Stage, ...]]:
    """Return what a GPU at each place in the pipeline runs, without the hand-overs."""
    runs: list[list[Stage]] = [[]]
    for stage in stages:
        if stage.kind == "hand_over":
            runs.append([])
        else:
            runs[-1].append(stage)
    return [tuple(run) for run in runs]
