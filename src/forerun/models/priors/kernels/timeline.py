"""Two clocks: the host issues kernels into a queue, and the device runs them in order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class CriticalPath(NamedTuple):
    """The launches whose host time, and whose device time, the step's length is the sum of."""

    host_s: float
    on_host: NDArray[np.bool_]
    on_device: NDArray[np.bool_]

    def total_s(self, device_s: NDArray[np.float64]) -> float:
        return self.host_s + float(device_s[self.on_device].sum())


def critical_path(
    host_s: NDArray[np.float64], device_s: NDArray[np.float64], waits: NDArray[np.bool_], overlapped: bool
) -> CriticalPath:
    """A kernel starts once it has been issued and the one before it is done.

    So between two waits the time is the largest, over all kernels, of the host's time up to that kernel plus
    the device's time from it on. On a CPU nothing is `overlapped`: one set of cores does both.
    """
    on_device = np.ones(len(device_s), np.bool_)
    if not overlapped:
        return CriticalPath(float(host_s.sum()), on_device, on_device)
    on_host = np.zeros(len(host_s), np.bool_)
    lead = host_s.cumsum() - (device_s.cumsum() - device_s)
    start = 0
    for stop in (*(np.flatnonzero(waits) + 1), len(device_s)):
        if stop > start:
            turn = start + int(lead[start:stop].argmax())
            on_host[start : turn + 1] = True
            on_device[start:turn] = False
            start = stop
    return CriticalPath(float(host_s[on_host].sum()), on_host, on_device)


def stretch_times(
    host_s: NDArray[np.float64], device_s: NDArray[np.float64], starts: Sequence[int]
) -> tuple[NDArray[np.float64], ...]:
    """Return three times for each stretch of launches with no wait inside: the host's, the device's, and its length.

    The length is that on an idle device. The launches are the first axis, and any other axis is kept.
    """
    if not len(starts):
        return host_s, device_s, device_s
    host_until, device_until = host_s.cumsum(0), device_s.cumsum(0)
    lead = np.maximum.reduceat(host_until - (device_until - device_s), starts)
    running_s = np.add.reduceat(device_s, starts)
    lead_before = (host_until - host_s - device_until + device_s)[starts]
    return np.add.reduceat(host_s, starts), running_s, running_s + lead - lead_before
