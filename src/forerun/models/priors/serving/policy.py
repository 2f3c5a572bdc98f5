"""From an engine's rules and its pool to what its scheduler needs."""

from functools import cache

from forerun.models.priors.engines import Engine
from forerun.models.priors.serving.scheduler import Policy


def policy_for(engine: Engine, prefix_tokens: int, shortest_prompt: int, longest: int, batches: int) -> Policy:
    """Return the policy of one of an engine's queues.

    Data-parallel ranks run in step, so they are one queue with all their room. A pipeline keeps several `batches` in
    flight, so it is as many queues, which share the room.
    """
    paging, ranks = engine.paging, engine.generation.attention_ranks
    prefix_tokens -= prefix_tokens % paging.block_tokens  # only whole blocks are found again
    whole_layers_bytes = sum(group.bytes_per_token for group in paging.groups if not group.window)
    token_bytes = 0 if engine.reserves_whole_request else whole_layers_bytes
    shared_bytes = whole_layers_bytes * min(prefix_tokens, shortest_prompt - 1)

    @cache
    def reserved_bytes(length: int) -> float:
        # A last block is taken whole. Layers with a window stop growing early, so they are counted at their longest.
        needed_bytes = paging.state_bytes
        for group in paging.groups:
            if group.window:
                needed_bytes += group.bytes_per_token * (min(length, group.window) + paging.block_tokens)
        needed_bytes += whole_layers_bytes * (paging.block_tokens - 1)
        return needed_bytes + (whole_layers_bytes * length - shared_bytes if engine.reserves_whole_request else 0)

    # A request that runs alone is always given room: the verdict says whether it has any.
    pool_bytes = ranks * (engine.pool_bytes - whole_layers_bytes * prefix_tokens) / batches
    return Policy(
        max_requests=max(1, ranks * engine.max_requests // batches),
        batch_tokens=ranks * engine.chunk_tokens,
        chunk_tokens=engine.chunk_tokens,
        pool_bytes=max(pool_bytes, reserved_bytes(longest) + token_bytes * (longest + 1)),
        reserved_bytes=reserved_bytes,
        token_bytes=token_bytes,
        prefix_tokens=prefix_tokens,
        mixes_prefill=engine.mixes_prefill,
        schedules_ahead=engine.schedules_ahead,
    )
