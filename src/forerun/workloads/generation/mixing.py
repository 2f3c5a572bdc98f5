"""The kernels of the layers that mix a request's tokens in another way than plain attention does."""

from collections import Counter
from collections.abc import Mapping

from forerun.workloads.generation.engine import EngineKernels

Requests = Mapping[tuple[int, int], int]  # how many have each count of new tokens and whole length

_SCAN_CHUNK_TOKENS = 64  # as in flash-linear-attention, whose kernels the engines use
_FLOPS_PER_STATE_ELEMENT = 4  # a token is added to the state, and reads its result from it
_INDEX_KEY_BITS = 8  # whatever the width of the other cache
_SCORE_WIDTH = 2  # an fp32 score, in 16-bit elements


def latent_attention(
    kernels: EngineKernels, requests: Requests, sizes: tuple[int, ...], kv_bits: int | None, is_sparse: bool = False
) -> None:
    """Add attention whose cache holds one latent for all heads. If sparse, a query sees only so many keys."""
    heads, latent_size, head_size, most_keys = sizes
    prompts, _ = _prompts_and_decodes(requests)
    if is_sparse:  # once each query picks keys of its own, they cannot be worked out for all
        prompts = {(new, length): count for (new, length), count in prompts.items() if length <= most_keys}
    if prompts:
        if cached := sum(count * (length - new) for (new, length), count in prompts.items()):
            kernels.linear(cached, 2 * heads * head_size, latent_size)  # earlier chunks' keys and values, again
        kernels.attention(prompts, heads, heads, head_size, most_keys)
    if others := {request: count for request, count in requests.items() if request not in prompts}:
        # Every head reads the one latent as both key and value: these sizes give that traffic and work.
        kernels.attention(others, 2 * heads, 1, latent_size // 2, most_keys, kv_bits)


def indexer(kernels: EngineKernels, requests: Requests, heads: int, head_size: int, selected: int) -> None:
    """Add the scoring of every earlier token, and the choice of those that sparse attention reads."""
    tokens = _tokens(requests)
    kernels.elementwise(tokens, (heads + 1) * head_size, (heads + 1) * head_size)  # rotated, narrowed and cached
    # It has keys and no values, so half the head size gives its traffic and work.
    kernels.attention(requests, heads, 1, -(-head_size // 2), kv_bits=_INDEX_KEY_BITS)
    scores = sum(count * new * (2 * length - new + 1) // 2 for (new, length), count in requests.items())
    each = -(-scores // tokens)
    kernels.elementwise(tokens, _SCORE_WIDTH * each, _SCORE_WIDTH * min(each, selected))


def within_chunks(requests: Requests, chunk_tokens: int) -> Counter[tuple[int, int]]:
    """Return the pieces that attend only within one chunk of a request, each as if it were a request."""
    pieces = Counter[tuple[int, int]]()
    for (new, length), count in requests.items():
        before = (length - new) % chunk_tokens
        first = min(new, chunk_tokens - before)
        whole, last = divmod(new - first, chunk_tokens)
        pieces[first, before + first] += count
        pieces[chunk_tokens, chunk_tokens] += count * whole
        if last:
            pieces[last, last] += count
    return +pieces


def short_convolution(kernels: EngineKernels, requests: Requests, channels: int, state_bytes: int) -> None:
    """Add a causal convolution over a few tokens, the last of which each request keeps."""
    kernels.stateful_pass(_tokens(requests), channels, channels, state_bytes * sum(requests.values()))


def recurrence(kernels: EngineKernels, requests: Requests, sizes: tuple[int, ...]) -> None:
    """Add linear attention or a state-space scan: one pass over the state to decode, and a chunked scan of a prompt."""
    heads, key_size, value_size, read, element_bytes = sizes
    state = heads * key_size * value_size
    written = heads * value_size
    flops_per_token = _FLOPS_PER_STATE_ELEMENT * state
    prompts, decodes = _prompts_and_decodes(requests)
    if tokens := _tokens(decodes):
        kernels.stateful_pass(tokens, read, written, tokens * state * element_bytes, tokens * flops_per_token)
    if tokens := _tokens(prompts):
        chunks = sum(count * -(-new // _SCAN_CHUNK_TOKENS) for (new, _), count in prompts.items())
        states = -(-chunks * state // tokens)  # one is written out for each chunk
        pairs = heads * _SCAN_CHUNK_TOKENS * _SCORE_WIDTH
        state_bytes = sum(prompts.values()) * state * element_bytes
        flops = tokens * flops_per_token // 2
        kernels.elementwise(tokens, read, pairs)  # the scores within each chunk
        kernels.elementwise(tokens, read + pairs, 2 * written)  # what each chunk adds to the state
        kernels.stateful_pass(tokens, read + 2 * written, states + written, state_bytes, flops)  # from chunk to chunk
        kernels.stateful_pass(tokens, read + states + written, written, 0, flops)  # the results


def _prompts_and_decodes(requests: Requests) -> tuple[Requests, Requests]:
    decodes = {(new, length): count for (new, length), count in requests.items() if new == 1 < length}
    return {request: count for request, count in requests.items() if request not in decodes}, decodes


def _tokens(requests: Requests) -> int:
    return sum(new * count for (new, _), count in requests.items())
