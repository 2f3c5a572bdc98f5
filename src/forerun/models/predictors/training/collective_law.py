"""A collective's time. Within a node it is learned from NCCL's own timings; a network follows from its rate."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from forerun.models.core.card import Errors
from forerun.models.priors.training.links import Group, is_fabric
from forerun.models.priors.training.transfers import ALL_REDUCE

FABRIC, PCIE = LINK_KINDS = ("fabric", "pcie")
_MEASURED_RANKS = 8  # the most in a node
USUAL_GB_S = {FABRIC: 450, PCIE: 32}
# Judgements, which training corrects by one factor: what a ring gets of a network, and each hop between nodes.
_NETWORK_SHARE = 0.8
_NETWORK_HOP_S = 4e-6


class Message(NamedTuple):
    """A collective. Each field is a number, or an array with an entry for each of many."""

    is_all_reduce: Any  # or else half of one: an all-gather or a reduce-scatter
    bytes: Any  # of the whole buffer
    ranks: Any

    @property
    def sent_bytes(self) -> Any:
        """What each GPU sends round a ring."""
        return (1 + self.is_all_reduce) * self.bytes * (self.ranks - 1) / self.ranks

    @property
    def steps(self) -> Any:
        return (1 + self.is_all_reduce) * (self.ranks - 1)


@dataclass(frozen=True)
class LinkConstants:
    """The law's constants for one kind of link. The defaults are where a fit starts, and all are positive."""

    start_us: float = 5.0
    step_us: float = 1.0
    ramp_us: float = 1.0  # a short message does not fill the ring
    share: float = 0.7  # of the link's rate, for a long message among 8 GPUs
    all_reduce_gain: float = 1.0  # on that share
    per_halving_of_ranks: float = 1.0  # likewise
    per_doubling_of_link: float = 1.0

    def time_s(self, message: Message, ranks_in_node: Any, link_gb_s: Any, usual_gb_s: float) -> Any:
        halvings = np.log2(_MEASURED_RANKS / np.minimum(ranks_in_node, _MEASURED_RANKS))
        share = self.share * self.all_reduce_gain**message.is_all_reduce * self.per_halving_of_ranks**halvings
        share = share * self.per_doubling_of_link ** np.log2(link_gb_s / usual_gb_s).clip(-1, 1)
        moving_us = message.sent_bytes / (1e3 * link_gb_s * np.minimum(share, 1))
        return 1e-6 * (self.start_us + self.step_us * message.steps + np.sqrt(self.ramp_us * moving_us) + moving_us)


@dataclass(frozen=True)
class CollectiveLaw:
    """The constants for each of LINK_KINDS, and the errors on long messages of a GPU that was left out."""

    constants: Mapping[str, LinkConstants]
    unseen_device: Mapping[str, Errors]

    def node_s(self, message: Message, ranks_in_node: Any, link_gb_s: float) -> Any:
        """Return the time if only the links within a node limited it."""
        kind = link_kind(link_gb_s)
        return self.constants[kind].time_s(message, ranks_in_node, link_gb_s, USUAL_GB_S[kind])

    def times_s(self, kind: Any, size_bytes: Any, group: Group, link_gb_s: float) -> tuple[Any, Any]:
        """Return the times that the node's links and the network each take. A ring runs at the pace of the slower."""
        message = Message(kind == ALL_REDUCE, size_bytes, group.ranks)
        node_s = self.node_s(message, group.ranks_in_node, link_gb_s) * (group.ranks_in_node > 1)
        network_s = message.steps * _NETWORK_HOP_S + message.sent_bytes / (1e9 * _NETWORK_SHARE * group.network_gb_s)
        return node_s, network_s * group.spans_nodes

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "CollectiveLaw":
        constants = {kind: LinkConstants(**record["constants"][kind]) for kind in LINK_KINDS}
        if not all(0 < value < np.inf for each in constants.values() for value in asdict(each).values()):
            raise ValueError("a collective's constant is malformed")
        return cls(constants, {kind: Errors(**record["unseen_device"][kind]) for kind in LINK_KINDS})


def link_kind(link_gb_s: float) -> str:
    """Return which of LINK_KINDS a card's link is."""
    return FABRIC if is_fabric(link_gb_s) else PCIE
