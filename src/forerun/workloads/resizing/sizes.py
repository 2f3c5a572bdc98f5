"""The sizes in a question, and what a model makes of those that are left out."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from forerun.errors import ForerunError
from forerun.workloads.core.generation import DEFAULT_NEW_TOKENS, pair_lengths
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.settings import Settings

DEFAULT_TOKENS = 512

Lengths = int | tuple[int, ...]  # one for all requests, or one for each


class Sizes(NamedTuple):
    """The settings in which a captured model's graphs differ. One that does not apply is 0."""

    batch: int
    seq: Lengths = 0
    new_tokens: Lengths = 0

    @property
    def is_listed(self) -> bool:
        return isinstance(self.seq, tuple) or isinstance(self.new_tokens, tuple)


class SizeNotHeldError(ForerunError):
    """A saved graph does not hold for a size, though its model may well take it."""


def without_sizes(settings: Settings) -> Settings:
    """Return the settings that stay the same over a captured model's graphs."""
    return replace(settings, batch=None, seq=None, new_tokens=None)


@dataclass(frozen=True)
class SizeRules:
    """All that has to be known of a model to fill in a question's sizes, and to say what was filled in."""

    batch: int = 1  # where none is given
    takes_seq: bool = False
    own_seq: Lengths = 0  # where the inputs fix it
    positions: int | None = None  # that the config has
    most_positions: int | None = None  # that the runtime may stretch them to
    notes_at: int = 0  # where the notes on lengths go, among a graph's assumptions
    is_resizable: bool = True  # false if the inputs grow in some other way than by their first dimensions

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "SizeRules":
        rules = cls(**record)
        return replace(rules, own_seq=tuple(record["own_seq"])) if isinstance(record["own_seq"], list) else rules

    @property
    def has_free_seq(self) -> bool:
        return self.takes_seq and not self.own_seq

    def sizes(self, settings: Settings) -> Sizes:
        """Return the sizes that the question is answered for."""
        if settings.mode != "generate":
            usual = min(DEFAULT_TOKENS, self.positions or DEFAULT_TOKENS) if self.takes_seq else 0
            return Sizes(settings.batch or self.batch, self.own_seq or settings.seq or usual)
        settings = settings.without_load()
        new_tokens = settings.new_tokens or DEFAULT_NEW_TOKENS
        room = self.positions - max(pair_lengths(1, new_tokens)[1]) if self.positions else DEFAULT_TOKENS
        seq = self.own_seq or settings.seq or max(1, min(DEFAULT_TOKENS, room))
        return Sizes(settings.batch or len(pair_lengths(seq, new_tokens)[0]), seq, new_tokens)

    def accepts(self, settings: Settings) -> bool:
        """Whether each size that is given applies to the model. If not, capturing says why."""
        return self.takes_seq or not settings.seq

    def asking(self, settings: Settings, sizes: Sizes) -> Settings:
        """Return the same question at other sizes."""
        seq = sizes.seq if self.takes_seq else None
        return replace(settings.without_load(), batch=sizes.batch, seq=seq, new_tokens=sizes.new_tokens or None)

    def excess(self, sizes: Sizes) -> int:
        """Return the longest request's count of tokens if the model has no positions for that many, or else 0."""
        prompts, new_tokens = pair_lengths(sizes.seq, sizes.new_tokens or 1)
        longest = max(map(sum, zip(prompts, new_tokens, strict=True))) - 1
        return longest if self.most_positions and longest > self.most_positions else 0

    def with_notes(self, graph: Graph, settings: Settings) -> Graph:
        """Return the graph with what has to be said of the question's lengths."""
        assumptions, warnings = self._notes(settings)
        before, after = graph.assumptions[: self.notes_at], graph.assumptions[self.notes_at :]
        return graph.relabelled(assumptions=(*before, *assumptions, *after), warnings=(*graph.warnings, *warnings))

    def without_notes(self, graph: Graph, settings: Settings) -> Graph:
        """Undo `with_notes`."""
        assumptions, warnings = self._notes(settings)
        return graph.relabelled(
            assumptions=tuple(each for each in graph.assumptions if each not in assumptions),
            warnings=tuple(each for each in graph.warnings if each not in warnings),
        )

    def _notes(self, settings: Settings) -> tuple[list[str], list[str]]:
        settings = settings.without_load()
        sizes = self.sizes(settings)
        is_open = not (settings.seq or self.own_seq)
        assumptions = []
        if settings.mode == "generate":
            if not settings.new_tokens:
                assumptions.append(f"Each request generates {sizes.new_tokens} tokens (set it with --new-tokens).")
            if is_open:
                assumptions.append(f"Each prompt has {sizes.seq:,} tokens (set it with --seq).")
        elif sizes.seq:
            hint = " (set it with --seq)" if is_open else ""
            assumptions.append(f"Every sequence has {sizes.seq:,} tokens{hint}, with no padding.")
        if not (tokens := self.excess(sizes)):
            return assumptions, []
        beyond = f"{tokens:,} tokens is beyond the config's {self.most_positions:,} positions"
        return assumptions, [f"{beyond}; a real run may refuse it."]
