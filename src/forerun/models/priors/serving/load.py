"""The requests that one queue of a server gets."""

import math
import random
from itertools import accumulate
from typing import NamedTuple

from forerun.workloads.core.request_trace import RequestTrace

Mix = tuple[tuple[int, int], ...]  # a prompt's tokens and the new tokens, of each kind of request

REQUESTS_PER_CLIENT = 10  # as serving benchmarks are usually run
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
    # The sample has exactly the rate that was asked for: near saturation, 2% more would double the wait.
    scale_s = count * queues / rate_per_s / math.fsum(gaps)
    return Requests([scale_s * each for each in accumulate(gaps[:-1], initial=0.0)], *_drawn(mix, count))


def from_clients(mix: Mix, clients: int, count: int) -> Requests:
    """Return the requests of clients that start together, and each send again when they are answered."""
    return Requests([0.0] * min(clients, count), *_drawn(mix, count))


def from_trace(trace: RequestTrace, queues: int) -> list[Requests]:
    """Return the requests of each queue, when they take turns at a trace's."""
    columns = (trace.arrival_s, trace.seq, trace.new_tokens)
    turns = range(min(queues, len(trace)))
    return [Requests(*(list(column[turn::queues]) for column in columns)) for turn in turns]  # type: ignore[arg-type]


def _drawn(mix: Mix, count: int) -> tuple[list[int], list[int]]:
    """Each kind comes up as often as any other, in a shuffled order."""
    generator = random.Random(_SEED + 1)
    rounds, rest = divmod(count, len(mix))
    drawn = [*mix * rounds, *generator.sample(mix, rest)]
    if len(mix) > 1:
        generator.shuffle(drawn)
    return [prompt for prompt, _ in drawn], [new for _, new in drawn]
