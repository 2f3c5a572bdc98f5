"""What a run's requests waited, and what the server did meanwhile."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.data.costs import TPOT, TTFT, WAITS
from forerun.models.core.costs import LATENCY
from forerun.models.predictors.serving.server import Server
from forerun.models.priors.serving.iteration_times import Floats, IterationTimes
from forerun.models.priors.serving.load import steady_requests
from forerun.models.priors.serving.parts import Part
from forerun.models.priors.serving.scheduler import Run
from forerun.workloads.core.settings import Settings

_KINDS_OF_WORK = {
    "products": (Part.DECODE_PRODUCT, Part.PREFILL_PRODUCT, Part.DECODE_EXPERTS, Part.PREFILL_EXPERTS),
    "attention": (Part.DECODE_ATTENTION, Part.PREFILL_ATTENTION),
    "other_kernels": (Part.DECODE_PASS, Part.PREFILL_PASS),
    "communication": (Part.DECODE_COLLECTIVE, Part.PREFILL_COLLECTIVE),
    "host": (Part.HOST_STEP, Part.HOST_REQUEST, Part.LAUNCHES),
}


class Window(NamedTuple):
    """The requests of a run that count, and the time that they span."""

    run: Run
    requests: slice
    start_s: float
    end_s: float

    @classmethod
    def of(cls, run: Run, is_steady: bool) -> "Window":
        """A rate stands for a long run, so its start and end are left out. Clients and traces count whole."""
        count = len(run.arrival_s)
        if not is_steady:
            return cls(run, slice(count), float(run.arrival_s[0]), float(run.finish_s.max()))
        steady = steady_requests(count)
        start_s, end_s = run.arrival_s[steady.start], run.arrival_s[steady.stop]
        if run.admitted_s[steady.stop] - end_s > end_s - start_s:  # far overloaded: they came before the server filled
            start_s, end_s = run.admitted_s[steady.start], run.first_token_s[steady.start : steady.stop].max()
        return cls(run, steady, float(start_s), float(end_s))

    @property
    def span_s(self) -> float:
        return self.end_s - self.start_s

    def waits_ms(self) -> dict[str, Floats]:
        """Return each request's waits. One with a single new token has no time per token."""
        run = self.run
        arrival_s, first_token_s, finish_s, new_tokens = (
            each[self.requests] for each in (run.arrival_s, run.first_token_s, run.finish_s, run.new_tokens)
        )
        decodes = new_tokens > 1
        return {
            TTFT: 1e3 * (first_token_s - arrival_s),
            TPOT: 1e3 * (finish_s - first_token_s)[decodes] / (new_tokens[decodes] - 1),
            LATENCY: 1e3 * (finish_s - arrival_s),
        }

    def overlaps_s(self, start_s: Floats, end_s: Floats) -> Floats:
        """Return how much of each of some spans lies within the window."""
        found: Floats = end_s.clip(self.start_s, self.end_s) - start_s.clip(self.start_s, self.end_s)
        return found

    def stretch_shares(self) -> Floats:
        """Return the share of each stretch that lies within the window."""
        start_s, end_s = self.run.stretches["start_s"], self.run.stretches["end_s"]
        return np.asarray(self.overlaps_s(start_s, end_s) / (end_s - start_s))

    def time_mean(self, values: Floats) -> float:
        """Return the mean over time of a figure of each stretch, which is 0 between them."""
        stretches = self.run.stretches
        return float(self.overlaps_s(stretches["start_s"], stretches["end_s"]) @ values / self.span_s)

    def mean_count(self, start_s: Floats, end_s: Floats) -> float:
        """Return how many requests are between two of their times, on average."""
        return float(self.overlaps_s(start_s, end_s).sum() / self.span_s)


class Outcome(NamedTuple):
    """What all of a server's queues did under one load, at one speed."""

    windows: list[Window]
    waits_ms: dict[str, Floats]  # each request's, without a kind of wait that none has
    used_queues: int
    copies: float  # how many queues each one that was run stands for

    @classmethod
    def of(cls, server: Server, settings: Settings, runs: Sequence[Run]) -> "Outcome":
        windows = [Window.of(run, is_steady=bool(settings.rate)) for run in runs]
        if settings.trace:  # the queues share one clock
            end_s = max(window.end_s for window in windows)
            windows = [window._replace(start_s=0.0, end_s=end_s) for window in windows]
        each = [window.waits_ms() for window in windows]
        pooled = {name: np.concatenate([waits[name] for waits in each]) for name in WAITS}
        waits_ms = {name: waits for name, waits in pooled.items() if len(waits)}
        if settings.trace:
            return cls(windows, waits_ms, len(runs), 1)
        if clients := settings.concurrency:
            return cls(windows, waits_ms, min(clients, server.queues), clients / -(-clients // server.queues))
        return cls(windows, waits_ms, server.queues, server.queues)

    @property
    def requests(self) -> float:
        """Those that count, in all queues."""
        return self.copies * len(self.waits_ms[LATENCY])

    @property
    def requests_per_s(self) -> float:
        return self.requests / self.windows[0].span_s

    @property
    def in_flight(self) -> float:
        """The mean count of requests that are sent and not yet answered."""
        return self.copies * sum(each.mean_count(each.run.arrival_s, each.run.finish_s) for each in self.windows)

    @property
    def cache_bytes(self) -> float:
        """What the requests hold of all queues' pools, on average."""
        return self.copies * sum(each.time_mean(each.run.stretches["cache_bytes"]) for each in self.windows)

    @property
    def peak_cache_bytes(self) -> float:
        return max(float(each.run.stretches["cache_bytes"].max()) for each in self.windows)

    @property
    def preemptions_per_request(self) -> float:
        runs = [window.run for window in self.windows]
        return sum(run.preemptions for run in runs) / sum(len(run.arrival_s) for run in runs)

    def split(self, times: IterationTimes, working_share: float) -> dict[str, float]:
        """Return the share of the time that a GPU spends on each kind of work, and idle."""
        by_part = np.mean(
            [times.by_part(each.run.stretches) @ each.stretch_shares() / each.span_s for each in self.windows], axis=0
        )
        shares = {kind: working_share * float(by_part[list(parts)].sum()) for kind, parts in _KINDS_OF_WORK.items()}
        return shares | {"idle": max(0.0, 1 - sum(shares.values()))}


def mean_waits_by_part_ms(window: Window, times: IterationTimes) -> dict[str, Floats]:
    """Return what each `Part` adds to the mean of each wait.

    That is how the mean moves with the part's factor, as long as the order of events stays the same.
    """
    run, stretches = window.run, window.run.stretches
    edges_s = np.column_stack([stretches["start_s"], stretches["end_s"]]).ravel()
    spent_s = np.cumsum(times.by_part(stretches), axis=1)
    until_edge_s = np.concatenate([np.zeros((len(Part), 1)), np.repeat(spent_s, 2, axis=1)[:, :-1]], axis=1)

    def until_s(moments_s: Floats) -> Floats:
        return np.array([np.interp(moments_s, edges_s, part_s) for part_s in until_edge_s])

    arrival_s, new_tokens = run.arrival_s[window.requests], run.new_tokens[window.requests]
    front_end_s = np.array(list(map(times.front_end_s, run.prompt_tokens[window.requests].tolist())))
    seen = until_s(arrival_s + front_end_s)
    first, last = until_s(run.first_token_s[window.requests]), until_s(run.finish_s[window.requests])
    before_s = first - seen
    before_s[Part.FRONT_END] = front_end_s
    found = {TTFT: before_s.mean(1), LATENCY: (before_s + last - first).mean(1)}
    if (decodes := new_tokens > 1).any():
        found[TPOT] = ((last - first)[:, decodes] / (new_tokens[decodes] - 1)).mean(1)
    return {name: 1e3 * parts_s for name, parts_s in found.items()}
