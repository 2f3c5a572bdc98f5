"""What requests take of an engine's KV pool, which is handed out in blocks of tokens."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from forerun.workloads.core.generation import Generation
from forerun.workloads.core.graph import Step
from forerun.workloads.generation import serving
from forerun.workloads.generation.pipeline import stages_by_gpu


class LayerGroup(NamedTuple):
    """The attention layers that share one sliding window."""

    window: int  # 0: they keep every token
    layers: int
    bytes_per_token: int  # of them all, on one GPU


class States(NamedTuple):
    """The recurrent layers, which keep as much of a short request as of a long one."""

    layers: int = 0
    bytes_per_request: int = 0  # of them all, on one GPU


def layer_groups(generation: Generation, step: Step) -> list[LayerGroup]:
    """Group the attention layers by their window. In a pipeline, they are those of the GPU with the most cache."""
    found = []
    for stages in stages_by_gpu(generation.stages):
        layers, sizes = Counter[int](), Counter[int]()
        for stage in stages:
            if size := serving.token_bytes(stage, step.precision, generation.kv_bits):
                layers[stage.window] += stage.kind != "indexer"  # whose keys go with its attention layer's
                sizes[stage.window] += size
        found.append([LayerGroup(window, layers[window], size) for window, size in sizes.items()])
    return max(found, key=lambda groups: sum(group.bytes_per_token for group in groups))


def recurrent_states(generation: Generation, step: Step) -> States:
    """Return the recurrent layers. In a pipeline, they are those of the GPU with the most state."""
    found = []
    for stages in stages_by_gpu(generation.stages):
        layers = sum(stage.kind == "short_convolution" for stage in stages)
        found.append(States(layers, sum(serving.state_bytes(stage, step.precision) for stage in stages)))
    return max(found, key=lambda states: states.bytes_per_request)


@dataclass(frozen=True)
class Paging:
    """One engine's way of laying a model's cache out."""

    groups: tuple[LayerGroup, ...]
    block_tokens: int
    # Tokens that have left a window are freed only once the step that reads them is done.
    in_flight_tokens: int = 0
    state_bytes: int = 0  # a request's recurrent state on one GPU, whatever its length

    @classmethod
    def keeping_every_token(cls, groups: list[LayerGroup], block_tokens: int, state_bytes: int = 0) -> "Paging":
        return cls(tuple(group._replace(window=0) for group in groups), block_tokens, state_bytes=state_bytes)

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
