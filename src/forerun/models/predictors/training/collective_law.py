"""A collective's time. Within a node it is learned from NCCL's own timings; a network follows from its rate."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.core.card import Errors
from forerun.models.priors.training.links import Group, is_fabric
from forerun.models.priors.training.streams import Floats
from forerun.models.priors.training.transfers import ALL_REDUCE

FABRIC, PCIE = LINK_KINDS = ("fabric", "pcie")
MEASURED_RANKS = (2, 4, 8)  # in a node
# Judgements, which training corrects by one factor: what a ring gets of a network, and each hop between nodes.
_NETWORK_SHARE = 0.8
_NETWORK_HOP_S = 4e-6


class Messages(NamedTuple):
    """Collectives, with an entry for each."""

    is_all_reduce: NDArray[np.bool_]  # or else half of one: an all-gather or a reduce-scatter
    bytes: Floats  # of the whole buffer
    ranks: Floats
    ranks_in_node: Floats

    @property
    def sent_bytes(self) -> Floats:
        """What each GPU sends."""
        return np.where(self.is_all_reduce, 2.0, 1.0) * self.bytes * (self.ranks - 1) / self.ranks

    @property
    def steps(self) -> Floats:
        """The hops that follow one another. NCCL all-reduces between nodes up and down a tree, and not round a ring."""
        tree_depth = np.ceil(np.log2(self.ranks / self.ranks_in_node))
        return np.where(self.is_all_reduce, 2 * (self.ranks_in_node - 1 + tree_depth), self.ranks - 1)


@dataclass(frozen=True)
class LinkConstants:
    """The law's constants for one kind of link. The defaults are where a fit starts, and all are positive."""

    start_us: float = 5.0
    step_us: float = 1.0
    ramp_us: float = 1.0  # a short message does not fill the ring
    share: float = 0.7  # of the link's rate, for a long message among 8 GPUs
    all_reduce_gain: float = 1.0  # on that share
    per_halving_of_ranks: float = 1.0  # likewise

    def times_s(self, messages: Messages, link_gb_s: float | Floats) -> Floats:
        halvings = np.log2(MEASURED_RANKS[-1] / np.minimum(messages.ranks_in_node, MEASURED_RANKS[-1]))
        gain = np.where(messages.is_all_reduce, self.all_reduce_gain, 1.0)
        share = self.share * gain * self.per_halving_of_ranks**halvings
        moving_us = messages.sent_bytes / (1e3 * link_gb_s * share)
        total_us: Floats = self.start_us + self.step_us * messages.steps + np.sqrt(self.ramp_us * moving_us) + moving_us
        return 1e-6 * total_us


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

    def times_s(
        self, kinds: str | NDArray[np.str_], sizes_bytes: Floats, group: Group, link_gb_s: float
    ) -> tuple[Floats, Floats]:
        """Return the times that the node's links and the network each take. A ring runs at the pace of the slower."""
        ranks, ranks_in_node = np.array(group.ranks, float), np.array(group.ranks_in_node, float)
        messages = Messages(np.asarray(kinds == ALL_REDUCE), sizes_bytes, ranks, ranks_in_node)
        node_s = self.constants[link_kind(link_gb_s)].times_s(messages, link_gb_s)
        node_s *= self.fabric_factors.get(fabric_key(link_gb_s), 1.0) * (group.ranks_in_node > 1)
        network_s = messages.steps * _NETWORK_HOP_S + messages.sent_bytes / (1e9 * _NETWORK_SHARE * group.network_gb_s)
        return node_s, network_s * group.spans_nodes

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "CollectiveLaw":
        constants = {kind: LinkConstants(**record["constants"][kind]) for kind in LINK_KINDS}
        errors = {
            key: Errors(**record["errors"][key])
            for key in (errors_key(kind, n) for kind in LINK_KINDS for n in MEASURED_RANKS)
        }
        fabric_factors = {key: float(factor) for key, factor in dict(record["fabric_factors"]).items()}
        ends = [end for each in errors.values() for end in (each.low, each.high)]
        fitted = [value for each in constants.values() for value in asdict(each).values()]
        if not all(0 < value < math.inf for value in (*fitted, *fabric_factors.values(), *ends)):
            raise ValueError("a collective's constant is malformed")
        return cls(constants, fabric_factors, errors)


def fabric_key(link_gb_s: float) -> str:
    """Name a generation of a fabric by its rate."""
    return f"{link_gb_s:g} GB/s"


def errors_key(kind: str, ranks_in_node: int) -> str:
    """Name a kind of link, with the nearest count of GPUs that was measured and is no smaller."""
    return f"{kind} among {next((ranks for ranks in MEASURED_RANKS if ranks >= ranks_in_node), MEASURED_RANKS[-1])}"


def link_kind(link_gb_s: float) -> str:
    """Return which of LINK_KINDS a card's link is."""
    return FABRIC if is_fabric(link_gb_s) else PCIE
