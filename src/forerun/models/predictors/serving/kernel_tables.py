"""Costs an engine's kernels at every size that a load can give them, in one call of the kernels' predictor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.generation import with_graph
from forerun.models.priors.serving.iteration_times import Floats, KernelTables
from forerun.models.priors.serving.parts import Part
from forerun.workloads.core.generation import EXPERT_STAGES, REQUEST_STAGES, Generation, Stage
from forerun.workloads.generation.engine import EngineKernels
from forerun.workloads.generation.serving import run_step

_MOST_KEPT = 256
_BATCHED_CHUNKS = 4  # what a further chunk adds is read from so many at once
_EVEN_TOKENS = 256  # a kernel with so many tokens counts half as decoding and half as prefill
_TRANSFERS = ("all_reduce", "dispatch", "combine", "hand_over")

_Requests = Mapping[tuple[int, int], int]  # as `run_step` takes them
_Stages = list[tuple[Stage, int]]  # one of each that are alike, and their count


class Extent(NamedTuple):
    """The largest sizes that one rank's iterations can have."""

    tokens: int
    requests: int
    length: int


def build_tables(predictor: AdditivePredictor, captured: CapturedStep, extent: Extent) -> KernelTables:
    """Return the times of the served model's kernels, up to those sizes."""
    generation = captured.graph.generation
    assert generation is not None
    # Sizes are rounded up, so that questions about one set-up share their tables.
    extent = Extent(*(2 ** (size - 1).bit_length() for size in extent))
    kernels = generation.stages, generation.narrowings, generation.kv_bits, generation.weight_bits
    settings = captured.settings
    key = (
        kernels,
        generation.device_count,
        captured.graph.step.precision,
        captured.device,
        settings.stack,
        settings.clock_mhz,
        extent,
    )
    known = predictor.served_tables
    if key not in known:
        if len(known) >= _MOST_KEPT:
            known.clear()
        known[key] = _costed(predictor, captured, generation, extent)
    tables: KernelTables = known[key]
    return tables


def _costed(
    predictor: AdditivePredictor, captured: CapturedStep, generation: Generation, extent: Extent
) -> KernelTables:
    tokens, requests = _grid(1, extent.tokens, 2), _grid(1, extent.requests, 1)
    lengths = [0, *_grid(min(128, extent.length), extent.length, 1)]
    chunks = _grid(min(32, extent.tokens), extent.tokens, 1)
    cached = [0, *_grid(min(512, extent.length), extent.length, 0.5)]
    body, attention, output = _split(generation)

    batch = _Batch(generation, captured.graph.step.precision)
    for size in tokens:
        batch.add(body, {(1, 1): size})
    for size in requests:
        batch.add(output, {(1, 1): size})
    for size in requests:
        for length in lengths:
            batch.add(attention, {(1, max(2, length)): size})
    for count in (1, _BATCHED_CHUNKS):
        for size in chunks:
            for before in cached:
                batch.add(attention, {(size, size + before): count})
    counts = (len(tokens), len(requests), len(requests) * len(lengths))
    by_part_s = batch.seconds(predictor, captured)
    token_s, output_s, decode_s, chunk_s = np.split(by_part_s, np.cumsum(counts), axis=1)

    first_s, batched_s = chunk_s.sum(0).reshape(2, len(chunks), len(cached))
    own_s, shared_s = _by_phase(token_s, np.array(tokens)), np.zeros((Part.DECODE_ATTENTION, len(tokens)))
    if generation.attention_ranks > 1:
        shared_s[Part.DECODE_EXPERTS :], own_s[Part.DECODE_EXPERTS :] = own_s[Part.DECODE_EXPERTS :], 0
    return KernelTables(
        tokens=np.array(tokens, float),
        token_s=own_s,
        shared_s=shared_s,
        requests=np.array(requests, float),
        output_s=output_s.sum(0),
        lengths=np.array(lengths, float),
        decode_attention_s=np.maximum.accumulate(decode_s.sum(0).reshape(len(requests), len(lengths)), axis=1),
        chunks=np.array(chunks, float),
        cached=np.array(cached, float),
        first_chunk_s=first_s,
        further_chunk_s=np.maximum((batched_s - first_s) / (_BATCHED_CHUNKS - 1), batched_s / _BATCHED_CHUNKS / 10),
        launches=sum(op.phase == captured.graph.ops[0].phase for op in captured.graph.ops),
    )


def _grid(least: int, most: int, per_doubling: float) -> list[int]:
    """Two sizes or more, from `least` until `most` is covered. They are the same for any `most`, as far as they go."""
    sizes = [max(1, 2 ** (least.bit_length() - 1))]
    while sizes[-1] < most or len(sizes) < 2:
        size = sizes[-1]
        if per_doubling > 1 and size > 1:  # a power of two, and then half as much again
            sizes.append(size * 4 // 3 if size % 3 == 0 else size * 3 // 2)
        else:
            sizes.append(size * max(2, round(2 ** (1 / per_doubling))))
    return sizes


def _split(generation: Generation) -> tuple[_Stages, _Stages, _Stages]:
    """The stages that take every token, those that take each request apart, and those after the last layer."""
    narrowings = dict(generation.narrowings)
    groups: tuple[Counter[Stage], ...] = (Counter(), Counter(), Counter())
    firsts: dict[object, Stage] = {}
    is_output = False
    for stage in generation.stages:
        is_output |= stage.kind == "last_tokens"
        first = firsts.setdefault((stage.kind, stage.sizes, narrowings.get(stage.module)), stage)
        groups[2 if is_output else stage.kind in REQUEST_STAGES][first] += 1
    body, attention, output = (list(group.items()) for group in groups)
    return body, attention, output


def _by_phase(by_part_s: Floats, tokens: Floats) -> Floats:
    """Share each DECODE_ part's time with the PREFILL_ part that follows it."""
    found = by_part_s.copy()
    found[1::2] = by_part_s[::2] * tokens / (tokens + _EVEN_TOKENS)
    found[::2] -= found[1::2]
    return found


class _Batch:
    """The kernels of many entries of the tables, as one graph."""

    def __init__(self, generation: Generation, precision: str) -> None:
        self._generation = generation
        self._kernels = EngineKernels(precision)
        self._alone: dict[Stage, Generation] = {}
        self._entries = 0
        self._places: list[tuple[int, int, int]] = []  # for each kernel: its part, its entry and how often it runs

    def add(self, stages: Sequence[tuple[Stage, int]], requests: _Requests) -> None:
        ops = self._kernels.ops
        for stage, count in stages:
            if stage not in self._alone:
                self._alone[stage] = replace(self._generation, stages=(stage,))
            start = len(ops)
            run_step(self._kernels, self._alone[stage], requests)
            self._places += [(_part_of(stage, op.kind), self._entries, count) for op in ops[start:]]
        self._entries += 1

    def seconds(self, predictor: AdditivePredictor, captured: CapturedStep) -> Floats:
        """By part and by entry."""
        step = replace(captured.graph.step, mode="infer", batch=1, tokens=1)
        together = with_graph(captured, self._kernels.graph(step))
        launch_s = predictor.kernel_times_s(together)[together.launches.kernel_of]
        parts, entries, counts = np.array(self._places).T
        found = np.zeros((Part.DECODE_ATTENTION, self._entries))
        np.add.at(found, (parts, entries), counts * launch_s)
        return found


def _part_of(stage: Stage, kernel: str) -> Part:
    if stage.kind in _TRANSFERS:
        return Part.DECODE_COLLECTIVE
    if stage.kind in EXPERT_STAGES:
        return Part.DECODE_EXPERTS
    return Part.DECODE_PRODUCT if kernel == "_engine_mm" else Part.DECODE_PASS
