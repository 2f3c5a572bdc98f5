"""The requests that a server really got, or is to be tried with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

MAX_REQUESTS = 1_000_000
_DECIMALS = 6  # a wall clock's seconds, as a float, hold no more


@dataclass(frozen=True, repr=False)
class RequestTrace:
    """Requests in the order of their arrival, with the first at 0 s. The three are equally long."""

    arrival_s: tuple[float, ...]
    seq: tuple[int, ...]
    new_tokens: tuple[int, ...]
    notes: tuple[str, ...] = field(default=(), compare=False)  # on how its file was read, for the answer's warnings

    @classmethod
    def in_order(cls, arrival_s: Sequence[float], seq: Sequence[int], new_tokens: Sequence[int]) -> "RequestTrace":
        """Return the trace of requests in any order, timed by any clock. Those that arrive together keep theirs."""
        order = sorted(range(len(arrival_s)), key=arrival_s.__getitem__)
        start_s = arrival_s[order[0]]
        return cls(
            tuple(round(float(arrival_s[at] - start_s), _DECIMALS) for at in order),
            tuple(seq[at] for at in order),
            tuple(new_tokens[at] for at in order),
        )

    def __len__(self) -> int:
        return len(self.arrival_s)

    def __repr__(self) -> str:
        return f"<{len(self):,} requests in {self.arrival_s[-1]:,.6g} s>"

    @cached_property
    def longest(self) -> tuple[int, int]:
        """The prompt's length and the count of new tokens of the request that has most tokens in all."""
        return max(zip(self.seq, self.new_tokens, strict=True), key=sum)

    def to_columns(self) -> dict[str, list[Any]]:
        """Return it ready for JSON, in a form that the setting accepts."""
        return {"arrival_s": list(self.arrival_s), "seq": list(self.seq), "new_tokens": list(self.new_tokens)}

    def summary(self) -> dict[str, float]:
        """Return the few figures that stand for it in an answer."""
        return {
            "requests": len(self),
            "duration_s": self.arrival_s[-1],
            "mean_seq": sum(self.seq) / len(self),
            "mean_new_tokens": sum(self.new_tokens) / len(self),
        }
