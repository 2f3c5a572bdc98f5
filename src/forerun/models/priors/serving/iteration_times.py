"""The time of any iteration, read from tables of its kernels' times."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from forerun.models.priors.serving.parts import TOKEN_PARTS, Part

Floats = NDArray[np.float64]

CACHED_OFFSET = 256  # added to a count of cached tokens, so that none has a logarithm too
# Priors of the host's times, which training corrects.
_HOST_STEP_S = 500e-6
_HOST_REQUEST_S = 5e-6
_LAUNCH_S = 30e-6
_FRONT_END_S = 8e-3
_TOKENISING_S = 2e-6


@dataclass(frozen=True)
class KernelTables:
    """The seconds of one GPU's kernels in an iteration, at a few sizes."""

    tokens: Floats
    token_s: Floats  # by each of `TOKEN_PARTS`, and by tokens
    shared_s: Floats  # likewise, of the kernels that take the tokens of all data-parallel ranks
    requests: Floats
    output_s: Floats  # by requests: the layers that see only each one's last token
    lengths: Floats
    decode_attention_s: Floats  # by requests and by their mean length
    chunks: Floats
    cached: Floats
    first_chunk_s: Floats  # a prompt's attention, by the chunk's tokens and those before it
    further_chunk_s: Floats  # what it adds to an iteration that has another
    launches: int


class IterationTimes:
    """Tables with a factor on each `Part`, as plain lists: the scheduler reads them one entry at a time.

    `ranks` run in step, each with its own share of the requests, so an iteration takes as long as the fullest's.
    """

    def __init__(self, tables: KernelTables, factors: Floats, ranks: int = 1) -> None:
        self._tables = tables
        self._factors = factors
        self._ranks = ranks
        tokens, requests = (np.arange(axis[-1] + 1) for axis in (tables.tokens, tables.requests))
        self._token_s = np.interp(tokens, tables.tokens, factors[TOKEN_PARTS] @ tables.token_s).tolist()
        self._shared_s = np.interp(tokens, tables.tokens, factors[TOKEN_PARTS] @ tables.shared_s).tolist()
        output_s = factors[Part.DECODE_PRODUCT] * np.interp(requests, tables.requests, tables.output_s)
        self._request_s = (output_s + factors[Part.HOST_REQUEST] * _HOST_REQUEST_S * requests).tolist()
        self._step_s = float(factors[Part.HOST_STEP]) * _HOST_STEP_S
        self._launches_s = float(factors[Part.LAUNCHES]) * _LAUNCH_S * tables.launches
        self._front_end = float(factors[Part.FRONT_END])

        self._lengths = tables.lengths.tolist()
        by_length = factors[Part.DECODE_ATTENTION] * tables.decode_attention_s.T
        self._attention_s = [np.interp(requests, tables.requests, each).tolist() for each in by_length]
        self._log_chunks = np.log(tables.chunks).tolist()
        self._log_cached = np.log(tables.cached + CACHED_OFFSET).tolist()
        chunk_tables = (tables.further_chunk_s, tables.first_chunk_s)
        self._log_chunk_s = [np.log(factors[Part.PREFILL_ATTENTION] * each + 1e-12).tolist() for each in chunk_tables]
        self._chunk_s = cache(self._interpolated_chunk_s)

    def front_end_s(self, prompt_tokens: int) -> float:
        """Return the time from a client's sending a request to the engine's seeing it."""
        return self._front_end * (_FRONT_END_S + _TOKENISING_S * prompt_tokens)

    def own_share(self, requests: int) -> int:
        """Return how many of the requests the fullest rank has."""
        return -(-requests // self._ranks)

    def decoding(self, decodes: int, context: int) -> tuple[float, float, int]:
        """Return the seconds of an iteration that only decodes, what each next one adds, and for how many that holds.

        `context` is the sum of the requests' lengths.
        """
        own = self.own_share(decodes)
        attention_s, growth_s, steps = self._decode_attention(own, context / decodes)
        tokens_s = self._token_s[own] + self._shared_s[own]
        return self._step_s + self._request_s[own] + tokens_s + attention_s, growth_s, steps

    def mixed(self, decodes: int, context: int, chunks: list[tuple[int, int]]) -> tuple[float, int, float, float]:
        """Return the seconds of an iteration with chunks of prompts, each as its tokens and those before them.

        Also return the fullest rank's tokens, the seconds of the chunks' attention, and those lost to launches.
        """
        ranks = self._ranks
        own = self.own_share(decodes)
        prompt_tokens = sum([new for new, _ in chunks])
        mean_tokens = tokens = -(-(decodes + prompt_tokens) // ranks)
        if ranks > 1:
            chunks = sorted(chunks, reverse=True)[::ranks]
            tokens = min(max(mean_tokens, own + chunks[0][0]), len(self._token_s) - 1)
        attention_s = self._chunk_s(*chunks[0], True)
        for new, cached in chunks[1:]:
            attention_s += self._chunk_s(new, cached, False)
        kernels_s = self._token_s[tokens] + self._shared_s[mean_tokens] + attention_s
        if decodes:
            kernels_s += self._decode_attention(own, context / decodes)[0]
        waiting_s = max(0.0, self._launches_s - kernels_s)
        requests = min(own + len(chunks), len(self._request_s) - 1)
        return self._step_s + self._request_s[requests] + kernels_s + waiting_s, tokens, attention_s, waiting_s

    def by_part(self, stretches: "NDArray[np.void]") -> Floats:
        """Return the seconds of each `Part`, in each of a run's stretches."""
        tables, factors, steps = self._tables, self._factors, stretches["steps"]
        requests = np.ceil(stretches["requests"] / self._ranks)
        mean_tokens = np.ceil(stretches["tokens"] / self._ranks)
        found = np.zeros((len(Part), len(stretches)))
        for part, (own_s, shared_s) in enumerate(zip(tables.token_s, tables.shared_s, strict=True)):
            found[part] = np.interp(stretches["fullest_tokens"], tables.tokens, own_s)
            found[part] += np.interp(mean_tokens, tables.tokens, shared_s)
        found[Part.DECODE_PRODUCT] += np.interp(requests, tables.requests, tables.output_s)
        found[Part.HOST_STEP] = _HOST_STEP_S
        found[Part.HOST_REQUEST] = _HOST_REQUEST_S * requests
        found *= factors[:, None] * steps
        found[Part.PREFILL_ATTENTION] = stretches["chunk_attention_s"]
        is_launch_bound = stretches["waiting_s"] > 0  # then its kernels' times do not matter
        found[: Part.HOST_STEP, is_launch_bound] = 0
        rest_s = (stretches["end_s"] - stretches["start_s"] - found.sum(0)).clip(min=0)
        found[Part.LAUNCHES] = rest_s * is_launch_bound
        found[Part.DECODE_ATTENTION] = rest_s * ~is_launch_bound
        return found

    def _decode_attention(self, requests: int, length: float) -> tuple[float, float, int]:
        """Its seconds, their growth with each token, and the steps to the table's next length."""
        lengths = self._lengths
        above = min(bisect_right(lengths, length), len(lengths) - 1)
        below_s = self._attention_s[above - 1][requests]
        growth_s = (self._attention_s[above][requests] - below_s) / (lengths[above] - lengths[above - 1])
        return below_s + growth_s * (length - lengths[above - 1]), growth_s, int(lengths[above] - length) + 1

    def _interpolated_chunk_s(self, tokens: int, cached: int, is_first: bool) -> float:
        row, down = _place(self._log_chunks, math.log(tokens))
        column, across = _place(self._log_cached, math.log(cached + CACHED_OFFSET))
        upper, lower = self._log_chunk_s[is_first][row : row + 2]
        left = upper[column] + down * (lower[column] - upper[column])
        right = upper[column + 1] + down * (lower[column + 1] - upper[column + 1])
        return math.exp(left + across * (right - left))


def _place(axis: list[float], value: float) -> tuple[int, float]:
    """The point of an axis that is below the value, and how far it is from there to the next."""
    below = max(0, min(bisect_right(axis, value), len(axis) - 1) - 1)
    return below, max(0.0, (value - axis[below]) / (axis[below + 1] - axis[below]))
