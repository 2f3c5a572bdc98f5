"""From a model's parts to the stages that an engine runs on each GPU, shared out as in Megatron-LM."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator

from forerun.errors import ForerunError
from forerun.workloads.core.generation import EXPERT_STAGES, Generation, Stage
from forerun.workloads.core.layout import divisors, nearest_divisors
from forerun.workloads.generation.dataflow import STREAM, Part, cannot_serve
from forerun.workloads.generation.pipeline import with_hand_overs

_MIXERS = ("attention", "recurrent")  # each GPU has some of their heads
_GATES_PER_HEAD = 2  # of a recurrent layer: how fast it forgets, and how fast it learns


def build_stages(parts: list[Part], tokens: int, asked: Generation, is_chunked: bool = False) -> tuple[Stage, ...]:
    """Return what a GPU does in a step, or one at each place of a pipeline in turn.

    The parts are from a prompt of `tokens` tokens. With `is_chunked`, a window is a fixed chunk.
    """
    devices = asked.devices
    if asked.expert_devices > 1 and not any(part.kind in EXPERT_STAGES for part in parts):
        raise ForerunError(
            "--expert-parallel shares experts out, and this model has none. "
            f"Leave it out, or use --tensor-parallel {asked.expert_devices}."
        )
    linears = [part for part in parts if part.kind == "linear"]
    if not linears or not any(part.kind == "attention" for part in parts):
        raise cannot_serve("", "it has no attention over a cache")
    head = linears[-1]
    for part in linears[:-1]:
        if part.rows != tokens and head not in part.readers:
            raise cannot_serve(part.module, "only some of the tokens pass through it")
    merged = _merged(linears[:-1])

    stages = list[Stage]()
    unreduced = None
    for part in parts:
        # Partial sums wait for the next norm, so that parallel branches share one exchange.
        if unreduced and (part.kind in ("norm", "attention") or part is head):
            stages.append(unreduced)
            unreduced = None
        if part is head:
            stages += _head(part, devices)
        elif part.kind in EXPERT_STAGES:
            stages += _experts(part, asked)
        elif part.kind == "attention":
            stages += _attention(part, devices, is_chunked)
        elif part.kind != "linear":
            stages += _OTHERS[part.kind](part, devices)
        else:
            group = merged[_merging_key(part)]
            if group[0] is part:  # the first stands for all that are merged with it
                stages += _linear(group, devices)
        if devices > 1 and (part.kind in (*EXPERT_STAGES, "embedding") or _splits_inputs(part)):
            width = part.sizes[1] if part.kind == "embedding" else part.sizes[0]
            unreduced = Stage("all_reduce", part.module, (width,))
    return with_hand_overs(tuple(stages), asked.pipeline_stages, head.sizes[1])


def parts_by_stage(parts: list[Part]) -> dict[str, list[Part]]:
    """Return the parts that multiply by weights, under the module that their stage names."""
    *linears, head = (part for part in parts if part.kind == "linear")
    alone = [head, *(part for part in parts if part.kind in EXPERT_STAGES)]
    return {_name(group): group for group in _merged(linears).values()} | {part.module: [part] for part in alone}


def _merged(linears: list[Part]) -> dict[tuple[object, ...], list[Part]]:
    """An engine makes one product of those that read the same values."""
    merged = defaultdict(list)
    for part in linears:
        merged[_merging_key(part)].append(part)
    return merged


def _name(group: list[Part]) -> str:
    owner = group[0].module.rpartition(".")[0]
    return "+".join([group[0].module, *(part.module.removeprefix(f"{owner}.") for part in group[1:])])


def _splits_inputs(part: Part) -> bool:
    """Row-parallel: it closes a branch, and each GPU gets a partial sum."""
    follows_experts = any(source.kind in EXPERT_STAGES for source in part.sources)  # whose results have every column
    return part.kind == "linear" and part.joins_stream and STREAM not in part.sources and not follows_experts


def _splits_outputs(part: Part) -> bool:
    """Column-parallel: all that reads it can work on a share of its columns."""
    can_share = (reader.kind in _MIXERS or _splits_inputs(reader) for reader in part.readers)
    return part.kind == "linear" and bool(part.readers) and all(can_share) and not part.joins_stream


def _is_router(part: Part) -> bool:
    """Whether it is a router, or anything else that leads from the stream straight back to it."""
    return part.joins_stream and STREAM in part.sources


def _merging_key(part: Part) -> tuple[object, ...]:
    if any(reader.kind == "indexer" for reader in part.readers):
        return (part,)
    split_for = _splits_outputs(part) and part.readers[0]
    return part.operand, _is_router(part), _splits_inputs(part), split_for, _is_gate(part)


def _is_gate(part: Part) -> bool:
    """Whether it gives a recurrent layer a number or two for each head. Checkpoints leave such layers wide."""
    return any(reader.state and part.sizes[0] <= _GATES_PER_HEAD * reader.state.shape[1] for reader in part.readers)


def _linear(group: list[Part], devices: int) -> Iterator[Stage]:
    first = group[0]
    outputs = sum(part.sizes[0] for part in group)
    inputs = group[0].sizes[1]
    owner = first.module.rpartition(".")[0]
    module = _name(group)
    if _splits_inputs(first):
        inputs = _share(inputs, devices, "inner width", module)
        if widths := [part.sizes[0] for part in first.fed_by("linear")]:  # an activation, gated or not
            read = sum(widths) // devices + inputs * len(first.fed_by("attention"))
            yield Stage("pass", owner, (read, inputs))
    elif _splits_outputs(first) and first.readers[0].kind == "attention":
        reader = first.readers[0]
        _, kv_heads, copies = _heads(reader, devices)
        _, key_size, value_size, _ = reader.fed_by("cache")[0].sizes
        if not _is_latent(reader):
            # With fewer key heads than GPUs, several GPUs work out the same one.
            outputs += (copies - 1) * (kv_heads * devices // copies) * (key_size + value_size)
        outputs //= devices
    elif _splits_outputs(first):
        outputs = sum(_share(part.sizes[0], devices, "inner width", part.module) for part in group)
    yield Stage("plain_linear" if _is_router(first) else "linear", module, (outputs, inputs))


def _is_latent(attention: Part) -> bool:
    """Whether its keys and values are worked out from what the cache holds."""
    heads, _, value_size = attention.sizes
    return any(each.fed_by("cache") and each.sizes[0] > heads * value_size for each in attention.fed_by("linear"))


def _heads(attention: Part, devices: int) -> tuple[int, int, int]:
    """Each GPU's query heads and key heads, and how many GPUs hold each key head."""
    heads = attention.sizes[0]
    kv_heads = attention.fed_by("cache")[0].sizes[0]
    own = _share(heads, devices, "count of attention heads", attention.module)
    if devices % kv_heads == 0:
        return own, 1, devices // kv_heads
    return own, _share(kv_heads, devices, "count of key-value heads", attention.module), 1


def _attention(part: Part, devices: int, is_chunked: bool) -> Iterator[Stage]:
    heads, kv_heads, _ = _heads(part, devices)
    _, query_size, result_size = part.sizes
    _, key_size, value_size, window = part.fed_by("cache")[0].sizes
    if devices > 1 and not any(map(_splits_inputs, part.readers)):
        raise cannot_serve(part.module, "no product leads from its heads back to the embedding's stream")
    if any(source.is_rotated for source in part.fed_by("linear")):
        rotated = (heads + kv_heads) * (min(key_size, value_size) if _is_latent(part) else key_size)
        yield Stage("pass", part.module, (rotated, rotated))
    if part.fed_by("cache")[0].readers[0] is not part and not _is_latent(part):
        raise cannot_serve(part.module, "something else reads its cache too")
    yield Stage("pass", part.module, (kv_heads * (key_size + value_size),) * 2)  # into the cache
    latent = (heads, key_size + value_size, (query_size + result_size) // 2)
    if indexers := part.fed_by("indexer"):
        if window or not _is_latent(part):
            raise cannot_serve(part.module, "an indexer picks its keys, and it is not latent attention over all tokens")
        yield Stage("sparse_attention", part.module, (*latent, indexers[0].sizes[2]))
    elif _is_latent(part):
        yield Stage("latent_attention", part.module, (*latent, window))
    else:
        kind = "chunked_attention" if window and is_chunked else "attention"
        yield Stage(kind, part.module, (heads, kv_heads, (key_size + value_size) // 2, window))


def _indexer(part: Part, devices: int) -> Iterator[Stage]:
    """Every GPU runs all of it, since they all need the same choice."""
    if not part.sizes[2] or not any(reader.kind == "attention" for reader in part.readers):
        raise cannot_serve(part.module, "it scores the earlier tokens, and picks none of them for attention")
    yield Stage("indexer", part.module, part.sizes)


def _recurrent(part: Part, devices: int) -> Iterator[Stage]:
    all_channels, taps = part.sizes
    width = channels = _share(all_channels, devices, "count of channels", part.module)
    yield Stage("short_convolution", part.module, (channels, taps))
    if part.state:
        _, all_heads, *matrix = part.state.shape
        heads = _share(all_heads, devices, "count of recurrent heads", part.module)
        # The product that leads back to the stream tells which side of the state is the values'.
        results = [reader.sizes[1] // all_heads for reader in part.readers if _splits_inputs(reader)]
        value_size = max(1, results[0] if results else matrix[-1])
        key_size = max(1, math.prod(matrix) // value_size)
        yield Stage("recurrence", part.module, (heads, key_size, value_size, channels, part.state.element_bytes))
        width = heads * value_size
    yield Stage("pass", part.module, (2 * width, width))  # the gate, with any norm


def _norm(part: Part, devices: int) -> Iterator[Stage]:
    (width,) = part.sizes
    if STREAM in part.sources:
        width *= 2  # it adds the residual too
    elif all(map(_splits_outputs, part.sources)):
        width = -(-width // devices)
    yield Stage("pass", part.module, (width, width))


def _experts(part: Part, asked: Generation) -> Iterator[Stage]:
    width, inner, experts, active = part.sizes
    if asked.expert_devices == 1:
        inner = _share(inner, asked.devices, "inner width", part.module)
    else:
        experts = _own_experts(part, asked)
    if asked.attention_ranks > 1:
        yield Stage("dispatch", part.module, (width,))
    yield Stage(part.kind, part.module, (width, inner, experts, active))
    if asked.attention_ranks > 1:
        yield Stage("combine", part.module, (width,))


def _own_experts(part: Part, asked: Generation) -> int:
    experts, spread = part.sizes[2], asked.expert_devices
    if experts % spread == 0:
        return experts // spread
    counts = [count for count in divisors(experts) if count % asked.devices == 0] or divisors(experts)
    place = bisect(counts, spread)
    nearest = counts[max(0, place - 1) : place + 1]
    raise ForerunError(
        f"--expert-parallel {spread} does not divide the {experts:,} experts of {part.module}. "
        f"Use {' or '.join(map(str, nearest))}."
    )


def _embedding(part: Part, devices: int) -> Iterator[Stage]:
    yield Stage("pass", part.module, (part.sizes[1],) * 2)


def _head(part: Part, devices: int) -> Iterator[Stage]:
    vocabulary, width = part.sizes
    yield Stage("last_tokens", part.module, (width,))
    yield Stage("plain_linear", part.module, (-(-vocabulary // devices), width))
    if devices > 1:  # a gather sends half of what a reduction does
        yield Stage("all_reduce", part.module, (-(-vocabulary // 2),))
    yield Stage("pass", "(sampling)", (vocabulary, 2 * vocabulary))  # to fp32
    yield Stage("pass", "(sampling)", (2 * vocabulary, 4))


def _share(size: int, devices: int, what: str, module: str) -> int:
    if size % devices:
        raise ForerunError(
            f"--tensor-parallel {devices} does not divide the {what} of {module}, which is {size:,}. "
            f"Choose a count of GPUs that does, like {nearest_divisors(size, devices)}."
        )
    return size // devices


_OTHERS = {"norm": _norm, "embedding": _embedding, "indexer": _indexer, "recurrent": _recurrent}
