"""Three clocks: the host issues kernels, one stream computes, and another carries the transfers.

It is the timeline of `kernels.timeline`, taken in stretches between the moments at which transfers start or are
awaited. Every time is an array with an entry for each scenario, so an interval's ends cost little more than its value.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.priors.kernels.timeline import stretch_times

Floats = NDArray[np.float64]
COMMUNICATION = "communication"


class Span(NamedTuple):
    """Something that a stream does, in the first scenario."""

    kind: str  # a phase, or COMMUNICATION
    start_s: float
    end_s: float


class Launches(NamedTuple):
    """Kernels in order. The times are by launch and scenario."""

    host_s: Floats
    device_s: Floats
    waits: NDArray[np.bool_]

    def part(self, places: slice) -> "Launches":
        return Launches(self.host_s[places], self.device_s[places], self.waits[places])


class TimedTransfer(NamedTuple):
    """A transfer whose moments are places among the launches."""

    issued: int
    needed: int
    time_s: Floats
    stolen_s: Floats  # from the stream that computes: packing, and the SMs and bandwidth that the transfer takes
    blocks: bool = False  # it runs on the stream that computes, as a layer's all-reduce does


@dataclass
class Streams:
    """The moments at which the host and the two streams are next free."""

    host_s: Floats
    compute_s: Floats
    transfer_s: Floats
    spans: list[Span] = field(default_factory=list)  # since the last lap

    @classmethod
    def at_rest(cls, scenarios: int) -> "Streams":
        return cls(*np.zeros((3, scenarios)))

    def synchronise(self) -> None:
        """Have the host wait for the device."""
        self.host_s = self.compute_s

    def lap(self) -> tuple[Floats, list[Span]]:
        """Return the time and the spans since the last lap, and count from now on."""
        length_s, spans = self.compute_s, self.spans
        self.host_s = self.host_s - length_s
        self.compute_s = self.transfer_s = np.zeros_like(length_s)
        self.spans = []
        return length_s, spans

    def occupy(self, kind: str, time_s: Floats) -> None:
        """Keep the stream that computes busy for a while."""
        self._advance(kind, self.compute_s + time_s)

    def run(self, phase: str, launches: Launches, transfers: Sequence[TimedTransfer] = ()) -> None:
        """Run the launches and their transfers, until all are done."""
        count = len(launches.waits)
        issued_at = defaultdict(list)
        for transfer in transfers:
            issued_at[transfer.issued].append(transfer)
        after_waits = set((np.flatnonzero(launches.waits) + 1).tolist())
        moments = sorted({0, count, *after_waits, *issued_at, *(transfer.needed for transfer in transfers)})
        issuing_s, running_s, least_s = stretch_times(launches.host_s, launches.device_s, moments[:-1])
        done_s: dict[int, Floats] = {}  # by the moment that waits
        for stretch, moment in enumerate(moments):
            self._await(done_s.pop(moment, None))
            for transfer in issued_at.get(moment, ()):
                self._issue(phase, transfer, done_s)
            self._await(done_s.pop(moment, None))
            if moment < count:
                self._advance(phase, np.maximum(self.compute_s + running_s[stretch], self.host_s + least_s[stretch]))
                self.host_s = (
                    self.compute_s if moments[stretch + 1] in after_waits else self.host_s + issuing_s[stretch]
                )

    def _issue(self, phase: str, transfer: TimedTransfer, done_s: dict[int, Floats]) -> None:
        if transfer.blocks:
            self.occupy(COMMUNICATION, transfer.time_s)
            return
        start_s = np.maximum(self.transfer_s, self.compute_s)
        done_s[transfer.needed] = self.transfer_s = start_s + transfer.time_s
        self.spans.append(Span(COMMUNICATION, start_s[0], self.transfer_s[0]))
        self.occupy(phase, transfer.stolen_s)

    def _await(self, done_s: Floats | None) -> None:
        if done_s is not None:
            self.compute_s = np.maximum(self.compute_s, done_s)

    def _advance(self, kind: str, until_s: Floats) -> None:
        self.spans.append(Span(kind, self.compute_s[0], until_s[0]))
        self.compute_s = until_s
