"""A collective's time. Within a node it is learned from NCCL's own timings; a network follows from its rate."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from forerun.models.core.card import Errors
from forerun.models.priors.training.links import Group, is_fabric
from forerun.models.priors.training.transfers import ALL_REDUCE

FABRIC, PCIE = LINK_KINDS = ("fabric", "pcie")
MEASURED_RANKS = (2, 4, 8)  # in a node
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

    def time_s(self, message: Message, ranks_in_node: Any, link_gb_s: Any) -> Any:
        halvings = np.log2(MEASURED_RANKS[-1] / np.minimum(ranks_in_node, MEASURED_RANKS[-1]))
        share = self.share * self.all_reduce_gain**message.is_all_reduce * self.per_halving_of_ranks**halvings
        moving_us = message.sent_bytes / (1e3 * link_gb_s * share)
        return 1e-6 * (self.start_us + self.step_us * message.steps + np.sqrt(self.ramp_us * moving_us) + moving_us)


@dataclass(frozen=True)
class CollectiveLaw:
    """A fabric is the same in every machine, so each one that was measured has its own factor. PCIe is not."""

    constants: Mapping[str, LinkConstants]  # for each of LINK_KINDS
    fabric_factors: Mapping[str, float]  # on the time, by `fabric_key`
    errors: Mapping[str, Errors]  # on long messages in a machine that was not measured, by `errors_key`

    def unseen_errors(self, link_gb_s: float, ranks_in_node: int) -> Errors | None:
        """Return how far off a collective within a node may be, or None on a fabric that was measured."""
        if fabric_key(link_gb_s) in self.fabric_factors:
            return None
        return self.errors[errors_key(link_kind(link_gb_s), ranks_in_node)]

    def times_s(self, kind: Any, size_bytes: Any, group: Group, link_gb_s: float) -> tuple[Any, Any]:
        """Return the times that the node's links and the network each take. A ring runs at the pace of the slower."""
        message = Message(kind == ALL_REDUCE, size_bytes, group.ranks)
        node_s = self.constants[link_kind(link_gb_s)].time_s(message, group.ranks_in_node, link_gb_s)
        node_s *= self.fabric_factors.get(fabric_key(link_gb_s), 1.0) * (group.ranks_in_node > 1)
        network_s = message.steps * _NETWORK_HOP_S + message.sent_bytes / (1e9 * _NETWORK_SHARE * group.network_gb_s)
        return node_s, network_s * group.spans_nodes

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "CollectiveLaw":
        constants = {kind: LinkConstants(**record["constants"][kind]) for kind in LINK_KINDS}
        if not all(0 < value < np.inf for each in constants.values() for value in asdict(each).values()):
            raise ValueError("a collective's constant is malformed")
        errors = {
            key: Errors(**record["errors"][key])
            for key in (errors_key(kind, n) for kind in LINK_KINDS for n in MEASURED_RANKS)
        }
        return cls(constants, {key: float(factor) for key, factor in dict(record["fabric_factors"]).items()}, errors)


def fabric_key(link_gb_s: float) -> str:
    """Name a generation of a fabric by its rate."""
    return f"{link_gb_s:g} GB/s"


def errors_key(kind: str, ranks_in_node: int) -> str:
    """Name a kind of link, with the nearest count of GPUs that was measured and is no smaller."""
    return f"{kind} among {next((ranks for ranks in MEASURED_RANKS if ranks >= ranks_in_node), MEASURED_RANKS[-1])}"


def link_kind(link_gb_s: float) -> str:
    """Return which of LINK_KINDS a card's link is."""
    return FABRIC if is_fabric(link_gb_s) else PCIE
