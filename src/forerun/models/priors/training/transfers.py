"""What a stage sends and receives, in order, with when each transfer may start and when it has to be done.

Data parallelism follows PyTorch's DDP and `fully_shard`, and `tests/models/test_collectives_on_gloo.py` compares them.
DDP's broadcast of buffers before each forward is left out: a batch norm's statistics are a few kilobytes.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from forerun.models.priors.training.blocks import ROOT, Turn
from forerun.models.priors.training.stages import Stage
from forerun.workloads.core.layout import DDP, OFFLOADED_WEIGHTS, ZERO1
from forerun.workloads.core.settings import Settings

COLLECTIVES = ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER = ("all_reduce", "all_gather", "reduce_scatter")
TO_DEVICE, TO_HOST = "to_device", "to_host"
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 2**20, 25 * 2**20


class Transfer(NamedTuple):
    """A collective among the replicas, or a copy over PCIe. Its moments are positions of operators."""

    kind: str
    bytes: int  # of the whole message, and not of one GPU's shard
    issued: int  # it starts once all before this has run
    needed: int  # and this waits for it
    copied_bytes: int = 0  # the traffic of packing and unpacking it, on the stream that computes


def pass_transfers(stage: Stage, settings: Settings, is_last: bool) -> list[Transfer]:
    """Return the transfers of one pass, forward and backward. Gradients that stay are reduced only in the last."""
    layout = settings.layout
    if layout.gathers_weights:
        found = [*_gathers(stage, settings), *_block_reductions(stage)]
    elif layout.offload or (is_last and layout.replicas > 1):
        found = list(_bucket_reductions(stage, settings))
    else:
        return []
    # Where a block ends and the next begins, the reduction is issued before the prefetch.
    found.sort(key=lambda transfer: (transfer.issued, transfer.kind == ALL_GATHER))
    return [each for transfer in found if transfer.bytes for each in _with_host_copies(transfer, settings)]


def closing_transfers(stage: Stage, settings: Settings) -> list[Transfer]:
    """Return what brings the new weights back after the optimiser's step. Nothing overlaps it."""
    layout = settings.layout
    found = []
    if layout.offload and layout.offload != OFFLOADED_WEIGHTS:
        found.append(Transfer(TO_DEVICE, stage.gradient_bytes // layout.optimizer_shards, 0, 0))
    if layout.sharding == ZERO1 and layout.replicas > 1 and not layout.gathers_weights:
        found.append(Transfer(ALL_GATHER, stage.gradient_bytes, 0, 0))
    return found


def bucket_sizes(stage: Stage) -> list[tuple[int, int]]:
    """Return DDP's buckets, each with its bytes and the position at which it is full."""
    gradients = stage.blocks.gradients
    sizes, ready = (column[stage.holds_gradient].tolist() for column in (gradients.bytes, gradients.ready))
    buckets: list[tuple[int, int]] = []
    held_bytes = stage.borrowed_bytes
    for size, position in zip(sizes, ready, strict=True):
        held_bytes += size
        if held_bytes >= (_BUCKET_BYTES if buckets else _FIRST_BUCKET_BYTES):
            buckets.append((held_bytes, position))
            held_bytes = 0
    return [*buckets, (held_bytes, stage.backward.stop)] if held_bytes else buckets


def _bucket_reductions(stage: Stage, settings: Settings) -> Iterator[Transfer]:
    kind = ALL_REDUCE if settings.layout.sharding == DDP else REDUCE_SCATTER
    end = stage.backward.stop
    if settings.runs_under.keeps_master_weights and not settings.offload:
        # Megatron reduces one buffer after backward. It sums in float32, unless a loss scale protects fp16.
        widening = 1 if settings.precision == "fp16" else 4 // stage.blocks.gradient_element_bytes
        yield Transfer(kind, stage.gradient_bytes * widening, end, end)
        return
    copies = 4 if settings.layout.replicas > 1 else 0  # into the bucket and out again
    for size, position in bucket_sizes(stage):
        yield Transfer(kind, size, position, end, copies * size)


def _gathers(stage: Stage, settings: Settings) -> Iterator[Transfer]:
    """A block's weights are gathered while the block before it runs. The root's stay until backward is done."""

    def gather(block: int, issued: int, needed: int) -> Transfer:
        size = stage.block_weight_bytes[block]
        return Transfer(ALL_GATHER, size, issued, needed, 2 * size)

    def prefetched(start: int, turns: list[Turn]) -> Iterator[Transfer]:
        issued = [start, *(turn.start for turn in turns)]
        return (gather(turn.block, before, turn.start) for before, turn in zip(issued, turns, strict=False))

    yield gather(ROOT, stage.forward.start, stage.forward.start)
    yield from prefetched(stage.forward.start, stage.forward_turns)
    if settings.layout.frees_weights:
        yield from prefetched(stage.backward.start, [*stage.backward_turns, *_needless_prefetch(stage)])


def _needless_prefetch(stage: Stage) -> list[Turn]:
    """The last block to run backward prefetches the one before it, even if that is frozen and never runs."""
    earliest = min((turn.block for turn in stage.backward_turns), default=ROOT)
    frozen = [turn.block for turn in stage.forward_turns if turn.block < earliest]
    return [Turn(block, stage.backward.stop, stage.backward.stop) for block in frozen[-1:]]


def _block_reductions(stage: Stage) -> Iterator[Transfer]:
    """A block's gradients are reduced while the next block runs, whose own then wait for them."""
    end = stage.backward.stop
    last_stop = {turn.block: turn.stop for turn in stage.backward_turns}
    ordered = [*sorted(last_stop.items(), key=lambda item: item[1]), (ROOT, end)]
    for (block, stop), (_, next_stop) in pairwise([*ordered, (ROOT, end)]):
        size = stage.block_gradient_bytes[block]
        yield Transfer(REDUCE_SCATTER, size, stop, next_stop, 2 * size)


def _with_host_copies(transfer: Transfer, settings: Settings) -> Iterator[Transfer]:
    """Offloaded weights come up before they are gathered, and gradients go down after they are reduced."""
    layout = settings.layout
    shards = layout.optimizer_shards
    own_share = transfer._replace(bytes=transfer.bytes // shards, copied_bytes=0)
    if transfer.kind == ALL_GATHER and layout.offload == OFFLOADED_WEIGHTS:
        yield own_share._replace(kind=TO_DEVICE)
    if layout.replicas > 1:
        yield transfer
    if transfer.kind != ALL_GATHER and layout.offload:
        yield own_share._replace(kind=TO_HOST)
