"""An engine's iterations: continuous batching, chunked prefill, and a cache with admission and preemption.

Between two events only the requests' lengths change, so a stretch of decode steps is added up in one go. The work then
grows with the count of requests, not with that of their tokens.
"""

import math
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.priors.serving.iteration_times import Floats, IterationTimes
from forerun.models.priors.serving.load import Requests

# Iterations with the same requests. The counts are those of each iteration, and the cache is as the last leaves it.
STRETCH = np.dtype(
    [
        (name, np.float64)
        for name in (
            *("start_s", "end_s", "steps", "requests", "decodes", "context", "tokens", "fullest_tokens"),
            *("chunk_attention_s", "waiting_s", "cache_bytes"),
        )
    ]
)


class Policy(NamedTuple):
    """How an engine chooses each iteration's work, and its limits."""

    max_requests: int
    batch_tokens: int  # of one iteration
    chunk_tokens: int  # of one prompt in it
    pool_bytes: float
    # A request takes `reserved_bytes` of its longest length while it runs, and `token_bytes` for each token so far.
    reserved_bytes: Callable[[int], float]
    token_bytes: float
    prefix_tokens: int = 0  # of each prompt, which are in the cache already
    mixes_prefill: bool = True  # if not, decoding waits while there is a prompt to read
    schedules_ahead: bool = False  # it chooses an iteration's requests as the one before starts


class Run(NamedTuple):
    """What happened to each request, and in each stretch of iterations."""

    arrival_s: Floats
    admitted_s: Floats
    first_token_s: Floats
    finish_s: Floats
    prompt_tokens: NDArray[np.int64]
    new_tokens: NDArray[np.int64]
    stretches: NDArray[np.void]
    preemptions: int


def simulate(requests: Requests, policy: Policy, times: IterationTimes) -> Run:
    """Run an engine until every request is answered. The pool has to hold the longest one."""
    return _Scheduler(requests, policy, times).run()


class _Scheduler:
    """A request is its place in `Requests`. It is on its way, then waits, is prefilled, decodes and is done."""

    def __init__(self, requests: Requests, policy: Policy, times: IterationTimes) -> None:
        self._requests = requests
        self._policy = policy
        self._times = times
        count = len(requests.prompt_tokens)
        self._longest = [sum(each) for each in zip(requests.prompt_tokens, requests.new_tokens, strict=True)]
        self._to_read = list(requests.prompt_tokens)  # a preempted request needs its own answer so far too
        self._arrival_s = list(requests.arrival_s)
        self._admitted_s = [math.nan] * count
        self._first_token_s = [math.nan] * count
        self._finish_s = [math.nan] * count

        sent = enumerate(zip(requests.arrival_s, requests.prompt_tokens, strict=False))
        self._on_the_way = sorted([(sent_s + times.front_end_s(prompt), each) for each, (sent_s, prompt) in sent])
        self._waiting = deque[int]()
        self._prefilling: dict[int, int] = {}  # the tokens that each has read
        self._decoding: dict[int, int] = {}  # the decode step that ends each; the newest is last
        self._ends: list[tuple[int, int]] = []  # the same as a heap, which keeps preempted requests' old entries

        # A preempted request's blocks stay in the prefix cache, until the others' new tokens take them one by one.
        self._gone_at: dict[int, int] = {}  # the count of decoded tokens at which none of its own are left

        self._now_s = 0.0
        self._chosen_at_s = 0.0  # a request that the engine sees later misses the next iteration
        self._step = 0  # counts decode steps
        self._decoded = 0  # and their tokens
        self._context = 0  # the sum of the decoding requests' lengths
        self._cache_bytes = 0.0
        self._preemptions = 0
        self._stretches: list[tuple[float, ...]] = []

    def run(self) -> Run:
        on_the_way, waiting = self._on_the_way, self._waiting
        while on_the_way or waiting or self._prefilling or self._decoding:
            while on_the_way and on_the_way[0][0] <= self._chosen_at_s:
                waiting.append(heappop(on_the_way)[1])
            has_preempted = self._make_room()
            if (waiting or self._prefilling) and (chunks := self._choose_chunks(admits=not has_preempted)):
                self._prefill(chunks)
            elif self._decoding:
                self._decode()
            elif waiting:
                raise ValueError("the pool does not hold a request")
            else:
                self._now_s = self._chosen_at_s = max(self._now_s, on_the_way[0][0])
        times_s = (self._arrival_s, self._admitted_s, self._first_token_s, self._finish_s)
        arrival_s, admitted_s, first_token_s, finish_s = map(np.array, times_s)
        prompts, new_tokens = np.array(self._requests.prompt_tokens), np.array(self._requests.new_tokens)
        stretches = np.array(self._stretches, STRETCH)
        return Run(arrival_s, admitted_s, first_token_s, finish_s, prompts, new_tokens, stretches, self._preemptions)

    def _held_bytes(self, request: int, length: int) -> float:
        policy = self._policy
        own_tokens = length - self._shared_tokens(request)
        return policy.reserved_bytes(self._longest[request]) + policy.token_bytes * own_tokens

    def _shared_tokens(self, request: int) -> int:
        """A prompt's last token is always read, since the first new one comes of it."""
        prefix_tokens = self._policy.prefix_tokens
        return prefix_tokens and min(prefix_tokens, self._requests.prompt_tokens[request] - 1)

    def _make_room(self) -> bool:
        """Send the newest requests back to wait, until the others have room for a token each."""
        policy, before = self._policy, self._preemptions
        while self._cache_bytes + policy.token_bytes * len(self._decoding) > policy.pool_bytes:
            if self._prefilling:
                request, read = self._prefilling.popitem()
                length = self._to_read[request] + 1
            else:
                request, end = self._decoding.popitem()
                length = self._to_read[request] = self._longest[request] - (end - self._step)
                self._context -= length
                read = length - 1
            self._gone_at[request] = self._decoded + read
            self._cache_bytes -= self._held_bytes(request, length)
            self._waiting.appendleft(request)
            self._preemptions += 1
        return self._preemptions > before

    def _choose_chunks(self, admits: bool) -> dict[int, int]:
        """Return the prompt tokens that each request reads in the next iteration. The first to come is first served."""
        policy, waiting, prefilling = self._policy, self._waiting, self._prefilling
        decodes = len(self._decoding)
        budget = policy.batch_tokens - decodes * policy.mixes_prefill
        chunks = {}
        for request, read in prefilling.items():
            if budget > 0:
                chunks[request] = tokens = min(self._to_read[request] - read, budget, policy.chunk_tokens)
                budget -= tokens
        while admits and waiting and budget > 0 and decodes + len(prefilling) < policy.max_requests:
            request = waiting[0]
            found = max(self._shared_tokens(request), self._gone_at.get(request, 0) - self._decoded)
            unread = self._to_read[request] - found
            needed_bytes = self._held_bytes(request, self._to_read[request] + 1)
            if self._cache_bytes + needed_bytes + policy.token_bytes * decodes > policy.pool_bytes:
                break
            self._cache_bytes += needed_bytes
            prefilling[waiting.popleft()] = found
            chunks[request] = tokens = min(unread, budget, policy.chunk_tokens)
            budget -= tokens
            if math.isnan(self._admitted_s[request]):
                self._admitted_s[request] = self._now_s
        return chunks

    def _prefill(self, chunks: dict[int, int]) -> None:
        prefilling, start_s = self._prefilling, self._now_s
        decodes = len(self._decoding) * self._policy.mixes_prefill
        context = self._context if decodes else 0
        sizes = [(tokens, prefilling[request]) for request, tokens in chunks.items()]
        time_s, *details = self._times.mixed(decodes, context, sizes)
        self._pass(time_s, time_s)
        self._cache_bytes += self._policy.token_bytes * decodes
        counts = (1, decodes + len(chunks), decodes, context, decodes + sum(chunks.values()))
        self._stretches.append((start_s, self._now_s, *counts, *details, self._cache_bytes))
        if decodes:
            self._advance(1)
        for request, tokens in chunks.items():
            prefilling[request] += tokens
            if prefilling[request] == self._to_read[request]:
                self._start_decoding(request, prefilling.pop(request) + 1)

    def _start_decoding(self, request: int, length: int) -> None:
        if math.isnan(self._first_token_s[request]):
            self._first_token_s[request] = self._now_s
        if length == self._longest[request]:
            self._finish(request)
            return
        end = self._decoding[request] = self._step + self._longest[request] - length
        heappush(self._ends, (end, request))
        self._context += length

    def _decode(self) -> None:
        """Run decode steps until a request ends or comes, or the pool is full."""
        policy, decodes, start_s = self._policy, len(self._decoding), self._now_s
        first_s, growth_s, steps = self._times.decoding(decodes, self._context)
        steps = min(steps, self._ends[0][0] - self._step)
        if policy.token_bytes:
            steps = min(steps, int((policy.pool_bytes - self._cache_bytes) // (policy.token_bytes * decodes)))
        if self._on_the_way and not self._waiting:
            until_s = max(0.0, self._on_the_way[0][0] - start_s)
            steps = min(steps, _steps_within(until_s, first_s, growth_s) + policy.schedules_ahead)
        steps = max(1, steps)
        self._pass(steps * (first_s + growth_s * (steps - 1) / 2), first_s + growth_s * (steps - 1))
        self._cache_bytes += policy.token_bytes * decodes * steps
        counts = (steps, decodes, decodes, self._context + decodes * (steps - 1) / 2, decodes)
        fullest_tokens = self._times.own_share(decodes)
        self._stretches.append((start_s, self._now_s, *counts, fullest_tokens, 0.0, 0.0, self._cache_bytes))
        self._advance(steps)

    def _pass(self, time_s: float, last_step_s: float) -> None:
        self._now_s += time_s
        self._chosen_at_s = self._now_s - last_step_s * self._policy.schedules_ahead

    def _advance(self, steps: int) -> None:
        """Give every decoding request so many tokens."""
        ends, decoding = self._ends, self._decoding
        self._step += steps
        self._decoded += steps * len(decoding)
        self._context += steps * len(decoding)
        while ends and ends[0][0] <= self._step:
            end, request = heappop(ends)
            if decoding.get(request) == end:
                del decoding[request]
                self._context -= self._longest[request]
                self._finish(request)

    def _finish(self, request: int) -> None:
        self._finish_s[request] = self._now_s
        self._cache_bytes -= self._held_bytes(request, self._longest[request])
        following = len(self._arrival_s)
        if following < len(self._longest):  # its client sends again
            self._arrival_s.append(self._now_s)
            seen_s = self._now_s + self._times.front_end_s(self._requests.prompt_tokens[following])
            heappush(self._on_the_way, (seen_s, following))


def _steps_within(time_s: float, first_s: float, growth_s: float) -> int:
    """The fewest steps that take so long, if each takes `growth_s` more than the one before."""
    linear_s = first_s - growth_s / 2
    return math.ceil(2 * time_s / (linear_s + math.sqrt(linear_s**2 + 2 * growth_s * time_s)))
