"""A job's energy: its GPUs draw one pass's power while they compute, and much less while they wait."""

import math
from collections.abc import Mapping

from forerun.devices import Device
from forerun.models.core.interface import Cost
from forerun.models.predictors.power import ENERGY, POWER

_WAITING_SHARES = (0.2, 0.1, 0.35)  # of the power limit, and the ends of that. A judgement.


def job_energy(
    one_pass: Mapping[str, Cost], latency: Cost, busy_share: float, device: Device, devices: int
) -> dict[str, Cost]:
    """Return the energy of a step on all its GPUs, and the mean power of one. `busy_share` is of the latency."""
    if POWER not in one_pass:
        return {}
    busy = one_pass[POWER]
    busy_w = (busy.value, busy.low, busy.high)
    waiting_w = (
        min(draw_w, share * (device.power_w or draw_w)) for draw_w, share in zip(busy_w, _WAITING_SHARES, strict=True)
    )
    value, low, high = (
        busy_share * at_work + (1 - busy_share) * at_rest for at_work, at_rest in zip(busy_w, waiting_w, strict=True)
    )
    basis = "extrapolated" if devices > 1 and busy.basis == "learned" else busy.basis
    energy_j = value * latency.value / 1e3 * devices
    below = math.hypot(math.log(value / low), math.log(latency.value / latency.low))
    above = math.hypot(math.log(high / value), math.log(latency.high / latency.value))
    return {
        ENERGY: Cost(energy_j, energy_j * math.exp(-below), energy_j * math.exp(above), basis),
        POWER: Cost(value, low, high, basis),
    }
