"""One factor for each device and cost, which brings the prior near enough for a family to correct it."""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from forerun.devices import Device
from forerun.models.core.costs import HOST, LATENCY, prior_total, rescaled
from forerun.models.core.prior_inputs import PriorInputs


@dataclass(frozen=True)
class Scales:
    """The factors on the prior, for the devices that a predictor was trained on."""

    devices: Mapping[str, Device]
    factors: Mapping[str, Mapping[str, float]]  # by device and cost; HOST only where the rows waited for the host
    sets_probed_apart: bool = True  # False in predictors of the first three priors

    def __post_init__(self) -> None:
        if not all(0 < factor < math.inf for name in self.factors for factor in dict(self.factors[name]).values()):
            raise ValueError("a scale is not a positive number")

    def without(self, names: Collection[str]) -> "Scales":
        return replace(self, factors={other: found for other, found in self.factors.items() if other not in names})

    def knows_host(self, device: Device) -> bool:
        return HOST in self.factors.get(device.name, ())

    def lookup(self, device: Device, is_seen: bool, cost: str) -> float:
        """Return a device's factor on a cost. One that was not seen gets the median of those like it."""
        if is_seen and cost in (own := self.factors.get(device.name, {})):
            return own[cost]
        if cost == HOST:  # on a CPU the same cores do the host's work
            return self.lookup(device, is_seen, LATENCY) if device.platform.runs_on_host else 1.0
        found = [(self.devices[name], each[cost]) for name, each in self.factors.items() if cost in each]
        alike = [factor for other, factor in found if self._sort(other) == self._sort(device)]
        if alike:
            return statistics.median(alike)
        if not found or cost.endswith("_ms"):  # an unlike device says nothing of this one's times
            return 1.0
        return statistics.median(factor for _, factor in found)

    def _sort(self, device: Device) -> tuple[str, bool, bool]:
        """How far off a prior is depends on where its figures came from."""
        return device.kind, device.has_data_sheet, device.probed and self.sets_probed_apart

    def timed(self, prior_inputs: PriorInputs, is_seen: bool) -> PriorInputs:
        return rescaled(prior_inputs, *(self.lookup(prior_inputs.device, is_seen, name) for name in (LATENCY, HOST)))

    def total(self, prior_inputs: PriorInputs, is_seen: bool, cost: str) -> float:
        """Return the scaled prior of a cost other than latency. `prior_inputs` has not been `timed`."""
        return prior_total(prior_inputs, cost) * self.lookup(prior_inputs.device, is_seen, cost)
