"""Whether an engine holds a batch, and what a user has to be told about that."""

from collections.abc import Iterator
from typing import Any

from forerun._util.text import in_binary_units
from forerun.models.priors.engines.engine import Engine
from forerun.models.priors.memory.verdict import Verdict
from forerun.workloads.core.settings import flag_name

_ROUND_TOKENS = 1024
_LEAST_SHARE = 0.01
_FIRST_WITH_FP8_CACHE = (8, 0)  # on older cards, most attention kernels take none


def judge_fit(engine: Engine) -> Verdict:
    """It is also tight if the memory holds the batch, but the engine may refuse the length, the card or the format."""
    if not engine.holds():
        return "does not fit"
    may_refuse = engine.is_too_long or not _supports_card(engine) or engine.unloadable_traits or engine.layout_fault
    return "fits" if engine.holds(with_spare=True) and not may_refuse else "tight"


def suggest_tunings(engine: Engine) -> list[dict[str, Any]]:
    """Return the smallest changes of the engine's own settings with which it would hold the batch."""
    needed: dict[str, Any] = {"max_requests": engine.step.batch} if engine.step.batch > engine.max_requests else {}
    share = {"memory_share": max(_LEAST_SHARE, engine.highest_share)}
    cache = {"kv_bits": 8}
    capability = engine.device.capability
    choices: list[list[dict[str, Any]]] = [[{}], [share, cache], [share | cache]]
    if capability and capability < _FIRST_WITH_FP8_CACHE:
        choices = [[{}], [share]]
    for changes in choices:
        if enough := [needed | change for change in changes if engine.tuned(needed | change).holds()]:
            return enough
    return []


def list_warnings(engine: Engine) -> Iterator[str]:
    """Say why a batch does not plainly fit, and what would stop the engine from starting."""
    if not engine.holds():
        yield f"This does not fit: {_shortfall(engine)} {_remedy(engine)} The latency is as if it did."
    elif not engine.holds(with_spare=True):
        yield (
            f"This is a tight fit: {_held(engine)} takes {in_binary_units(engine.batch_bytes)} of {engine.name}'s KV "
            f"pool of about {in_binary_units(engine.pool_bytes)}, which may be "
            f"{in_binary_units(engine.margin_bytes)} smaller."
        )
    if engine.is_too_long:
        yield (
            f"{engine.name} refuses {engine.length_flag} {engine.request_tokens}, since the config allows "
            f"{engine.max_positions:,} tokens. Lower --seq or --new-tokens, or extend the config's RoPE."
        )
    if not _supports_card(engine):
        major, minor = engine.least_capability
        yield (
            f"{engine.name} needs compute capability {major}.{minor} or higher, so it may not start on "
            f"{engine.device.name}. Choose another --stack, --runtime eager, or another card."
        )
    if traits := engine.unloadable_traits:
        yield (
            f"{engine.name} does not load {' or '.join(traits)} by itself in {engine.settings.stack}, so it may not "
            "start. Choose another --stack, or another checkpoint."
        )
    if engine.layout_fault:
        yield engine.layout_fault
    if engine.chunk_tokens > (engine.settings.max_batch_tokens or engine.chunk_tokens):
        yield (
            f"{engine.name} needs a token in each step for each of its {engine.started_requests:,} requests, so "
            f"--max-batch-tokens {engine.settings.max_batch_tokens} is raised to that."
        )
    yield from _start_up_warning(engine)


def list_assumptions(engine: Engine) -> Iterator[str]:
    """Say what the engine's budget rests on."""
    source = "" if engine.settings.memory_share else ", its default (set it with --memory-share)"
    yield f"{engine.name} takes {100 * engine.share:g}% {engine.share_meaning}{source}."
    what = "the server at its fullest" if engine.settings.is_under_load else "the batch"
    yield (
        f"Memory is what {what} needs, with prompts read {engine.chunk_tokens:,} tokens at a time. nvidia-smi will "
        "show the whole pool as used."
    )
    if (engine.start_up_tokens or 0) > engine.request_tokens:
        yield (
            f"{engine.name} is started with {engine.length_flag}. Without it, its pool has to hold one request of "
            f"{engine.start_up_tokens:,} tokens."
        )
    if state_bytes := engine.paging.state_bytes:
        yield (
            f"Each request also takes {in_binary_units(state_bytes)} of the pool for its recurrent state. The pool is "
            "taken to be divided between states and tokens as the requests need, with no states kept for prefixes."
        )
    has_windows = any(group.window for group in engine.groups)
    if has_windows and not any(group.window for group in engine.paging.groups):
        yield f"{engine.name}'s pool is taken to keep every token, even in layers with a sliding window."


def _held(engine: Engine) -> str:
    return "the longest request" if engine.settings.is_under_load else "the batch"


def _supports_card(engine: Engine) -> bool:
    capability = engine.device.capability
    return capability >= engine.least_capability if capability else engine.runs_without_cuda


def _shortfall(engine: Engine) -> str:
    name, device = engine.name, engine.device.name
    if engine.has_room():
        return (
            f"the memory would hold the batch, but {name} runs {engine.max_requests:,} requests at once and the rest "
            f"would wait. The command raises {engine.requests_flag}."
        )
    if engine.is_share_too_high:
        return f"a share of {engine.share:g} leaves {name} too little of {device} to start and run."
    if not engine.pool_bytes:
        weights = in_binary_units(engine.step.parameter_bytes)
        return f"{weights} of weights leave {name} no memory for its KV cache on {device}, so it would not start."
    return (
        f"{_held(engine)} needs {in_binary_units(engine.batch_bytes)} of KV cache, and {name}'s pool on {device} has "
        f"{in_binary_units(engine.pool_bytes)}, which holds {engine.pool_requests:,} such requests at once."
    )


def _remedy(engine: Engine) -> str:
    flags = [" ".join(f"{flag_name(name)} {value}" for name, value in each.items()) for each in suggest_tunings(engine)]
    return f"It would fit with {', or with '.join(flags)}." if flags else "`forerun fit` says what would."


def _start_up_warning(engine: Engine) -> Iterator[str]:
    full_tokens = engine.start_up_tokens
    if not full_tokens or not engine.longest_request() or engine.is_share_too_high:
        return
    safe_tokens = engine.longest_request(engine.margin_bytes)
    if safe_tokens >= full_tokens:
        return
    outcome = "may refuse" if engine.longest_request() >= full_tokens else "refuses"
    needed_bytes = engine.paging.needed_bytes({full_tokens: 1})
    if safe_tokens >= _ROUND_TOKENS:
        remedy = f"It starts with {engine.length_flag} {safe_tokens - safe_tokens % _ROUND_TOKENS} or less."
    else:
        remedy = f"The most that it may start with is about {engine.length_flag} {engine.longest_request()}."
    yield (
        f"Without {engine.length_flag}, {engine.name} {outcome} to start: one request of the config's "
        f"{full_tokens:,} tokens needs {in_binary_units(needed_bytes)} of its KV pool, which has "
        f"{in_binary_units(engine.pool_bytes)}. {remedy}"
    )
