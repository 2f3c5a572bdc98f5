"""What requests take of an engine's KV pool, which is handed out in blocks of tokens."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from forerun.workloads.core.generation import STAGE_SIZES, Generation, Stage
from forerun.workloads.core.graph import Step
from forerun.workloads.generation import serving


class LayerGroup(NamedTuple):
    """The attention layers that share one sliding window."""

    window: int  # 0: they keep every token
    layers: int
    bytes_per_token: int  # of them all, on one GPU


def layer_groups(generation: Generation, step: Step) -> list[LayerGroup]:
    """Group a served generation's attention layers by their window."""
    by_window: defaultdict[int, list[Stage]] = defaultdict(list)
    for stage in generation.stages:
        names = STAGE_SIZES[stage.kind]
        if "window" in names:
            by_window[stage.sizes[names.index("window")]].append(stage)
    groups = []
    for window, stages in by_window.items():
        one_token = replace(generation, prompt_tokens=(1,), new_tokens=(1,), stages=tuple(stages))
        groups.append(LayerGroup(window, len(stages), serving.cache_bytes(one_token, replace(step, batch=1))))
    return groups


@dataclass(frozen=True)
class Paging:
    """One engine's way of laying a model's cache out."""

    groups: tuple[LayerGroup, ...]
    block_tokens: int
    # Tokens that have left a window are freed only once the step that reads them is done.
    in_flight_tokens: int = 0
    state_bytes: int = 0  # a request's recurrent state on one GPU, whatever its length

    @classmethod
    def keeping_every_token(cls, groups: list[LayerGroup], block_tokens: int) -> "Paging":
        return cls(tuple(group._replace(window=0) for group in groups), block_tokens)

    @property
    def bytes_per_token(self) -> int:
        return sum(group.bytes_per_token for group in self.groups)

    def needed_bytes(self, requests: Mapping[int, int]) -> int:
        """`requests` counts those of each length in tokens."""
        cache_bytes = sum(group.bytes_per_token * self._held_tokens(requests, group.window) for group in self.groups)
        return cache_bytes + self.state_bytes * sum(requests.values())

    def _held_tokens(self, requests: Mapping[int, int], window: int) -> int:
        whole = sum(count * self._in_blocks(length) for length, count in requests.items())
        if not window:
            return whole
        most = self._in_blocks(window) + self.block_tokens  # a window may start within a block
        windowed = sum(count * min(most, self._in_blocks(length)) for length, count in requests.items())
        return min(whole, windowed + self.in_flight_tokens)

    def _in_blocks(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_tokens) * self.block_tokens
