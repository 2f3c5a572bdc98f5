"""What joins a job's GPUs: a fabric such as NVLink or else PCIe within a node, and a network between nodes."""

from dataclasses import dataclass
from typing import NamedTuple

from forerun.devices import Device
from forerun.models.priors.kernels.roofline import PCIE_GB_S
from forerun.workloads.core.layout import Layout
from forerun.workloads.core.settings import Settings

_FASTEST_PCIE_GB_S = 64  # a faster link is a fabric
USUAL_NETWORK_GB_S = 12.5  # 100 Gbit/s Ethernet, for a card whose description states none
# For a card on a fabric, by the first compute capability that had it. Other vendors' cards count as the newest.
_HOST_LINK_GB_S = (((9, 0), 64), ((8, 0), 32), ((0, 0), 16))
_GPUS_ON_OWN_LANES = 4  # with more, two share each PCIe switch's link to the host


class Group(NamedTuple):
    """The GPUs of one collective."""

    ranks: int
    ranks_in_node: int
    network_gb_s: float  # their share of the node's

    @property
    def spans_nodes(self) -> bool:
        return self.ranks > self.ranks_in_node


@dataclass(frozen=True)
class Links:
    """A job's topology. Rates are each way."""

    layout: Layout
    link_gb_s: float
    network_gb_s: float
    host_link_gb_s: float  # that each GPU gets while all of its node's copy at once

    @classmethod
    def for_job(cls, device: Device, settings: Settings) -> "Links":
        layout = settings.layout
        link_gb_s = device.link_gb_s or PCIE_GB_S
        by_age = (rate for oldest, rate in _HOST_LINK_GB_S if (device.capability or (99, 0)) >= oldest)
        host_link_gb_s = next(by_age) if is_fabric(link_gb_s) else link_gb_s
        sharers = 2 if layout.devices_in_node > _GPUS_ON_OWN_LANES else 1
        network_gb_s = settings.network_gb_s or device.network_gb_s or USUAL_NETWORK_GB_S
        return cls(layout, link_gb_s, network_gb_s, host_link_gb_s / sharers)

    @property
    def tensor_group(self) -> Group:
        return self._group(self.layout.tensor_parallel, stride=1)

    @property
    def replica_group(self) -> Group:
        return self._group(self.layout.replicas, stride=self.layout.tensor_parallel)

    def stage_pair(self, earlier: int, later: int) -> Group:
        """Return the group of one GPU of each of two stages."""
        layout = self.layout
        stage_size = layout.tensor_parallel * layout.replicas
        first, last = earlier * stage_size, (later + 1) * stage_size - 1
        in_node = 2 if first // layout.devices_per_node == last // layout.devices_per_node else 1
        return Group(2, in_node, self.network_gb_s / layout.devices_per_node)

    def _group(self, ranks: int, stride: int) -> Group:
        per_node = self.layout.devices_per_node
        in_node = min(ranks, max(1, per_node // stride))
        # Where groups do not tile the nodes, one of them straddles two, and all wait for it.
        if self.layout.nodes > 1 and in_node == ranks > 1 and per_node % (ranks * stride):
            in_node = -(-ranks // 2)
        return Group(ranks, in_node, self.network_gb_s * in_node / per_node)


def is_fabric(link_gb_s: float) -> bool:
    """Whether a card's link to its neighbours is NVLink or its like, and not PCIe."""
    return link_gb_s > _FASTEST_PCIE_GB_S
