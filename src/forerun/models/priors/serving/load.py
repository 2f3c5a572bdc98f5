"""The requests that one queue of a server gets."""

import math
import random
from itertools import accumulate
from typing import NamedTuple

from forerun.workloads.core.request_trace import RequestTrace

Mix = tuple[tuple[int, int], ...]  # a prompt's tokens and the new tokens, of each kind of request

REQUESTS_PER_CLIENT = 10  # as serving benchmarks are usually run
DRIFT = 0.1  # of an answer's length, either way
_DRIFT_STEPS = 50
_SEED = 0


class Requests(NamedTuple):
    """Requests in the order that they are sent. Each one that `arrival_s` lacks is sent when another is answered."""

    arrival_s: list[float]
    prompt_tokens: list[int]
    new_tokens: list[int]


def at_rate(mix: Mix, count: int, rate_per_s: float, is_poisson: bool, queues: int = 1) -> Requests:
    """Return one queue's requests, when `queues` take turns at those of a rate."""
    gaps = [1.0] * count
    if is_poisson:
        generator = random.Random(_SEED)
        gaps = [generator.gammavariate(queues, 1.0) for _ in range(count)]
    # Those that count have exactly the rate that was asked for: near saturation, 2% more would double the wait.
    counted = gaps[steady_requests(count)]
    scale_s = len(counted) * queues / rate_per_s / math.fsum(counted)
    return Requests([scale_s * each for each in accumulate(gaps[:-1], initial=0.0)], *_drawn(mix, count))


def steady_requests(count: int) -> slice:
    """Return those of a rate's requests that count. Earlier ones find an empty server, and later an emptying one."""
    return slice(round(0.25 * count), round(0.85 * count))


def saturating(mix: Mix, running: int, count: int) -> Requests:
    """Return requests that all wait from the start. The first are part of the way through, as in a busy server."""
    prompt_tokens, new_tokens = _drawn(mix, count)
    # Evenly spaced, their prompts would never meet in an iteration, and the server would seem a few percent quicker.
    generator = random.Random(_SEED)
    for place, share in enumerate(sorted((generator.random() for _ in range(running)), reverse=True)):
        done = int(new_tokens[place] * share)
        prompt_tokens[place] += done
        new_tokens[place] -= done
    return Requests([0.0] * count, prompt_tokens, new_tokens)


def from_clients(mix: Mix, clients: int, count: int) -> Requests:
    """Return the requests of clients that start together, and each send again when they are answered."""
    return Requests([0.0] * min(clients, count), *_drawn(mix, count))


def out_of_step(prompt_tokens: int, new_tokens: int) -> Mix:
    """Return requests whose answers are a little shorter or longer, and as long on average.

    Real clients drift apart. With answers of exactly one length, those that start together would stay together.
    """
    shifts = [round(new_tokens * DRIFT * place / _DRIFT_STEPS) for place in range(-_DRIFT_STEPS, _DRIFT_STEPS + 1)]
    return tuple((prompt_tokens, new_tokens + shift) for shift in shifts)


def from_trace(trace: RequestTrace, queues: int) -> list[Requests]:
    """Return the requests of each queue, when they take turns at a trace's."""
    columns = (trace.arrival_s, trace.seq, trace.new_tokens)
    turns = range(min(queues, len(trace)))
    return [Requests(*(list(column[turn::queues]) for column in columns)) for turn in turns]  # type: ignore[arg-type]


def _drawn(mix: Mix, count: int) -> tuple[list[int], list[int]]:
    """Evenly spaced through the mix, so that few requests have its mean too, and then shuffled."""
    generator = random.Random(_SEED + 1)
    ordered = sorted(mix, key=sum)
    drawn = [ordered[(2 * place + 1) * len(mix) // (2 * count)] for place in range(count)]
    if len(mix) > 1:
        generator.shuffle(drawn)
    return [prompt for prompt, _ in drawn], [new for _, new in drawn]
