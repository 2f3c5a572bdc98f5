"""Which operators a compiler merges into one kernel, and what traffic is left.

Libraries keep matrix products, convolutions and attention. Some can add a residual to their result and apply an
activation before they store it, which is called an epilogue. A compiler that writes kernels also makes one of a chain
of the other operators, and keeps its intermediate results in registers: that part is a rough copy of Inductor.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.devices.platforms import Platform
from forerun.models.priors.kernels.nodes import Node, only_readers
from forerun.workloads.core.graph import Tensor
from forerun.workloads.formulas import Work

# Lightest first: a fused kernel is filed under its heaviest member.
_JOINS_ITS_PRODUCER = ("copy", "elementwise", "batch_norm", "reduce", "softmax", "group_norm", "layer_norm")
_STARTS_A_KERNEL = ("pad", "concat", "gather", "resample", "avg_pool", "max_pool")
_WEIGHT = {op_class: rank for rank, op_class in enumerate(_JOINS_ITS_PRODUCER + _STARTS_A_KERNEL)}

# Inductor's `decide_layout_opt`: how channels-last changes the time of grouped and of other convolutions.
_GROUPED_FACTOR, _OTHER_FACTOR = 1.358, 0.8


@dataclass(frozen=True, kw_only=True)
class FusionRules:
    """What one compiler merges on one platform."""

    merges_chains: bool = False
    spans_reductions: bool = False  # a chain goes on where a reduction's result is spread over its rows again
    adds_residual: tuple[str, ...] = ()  # the op classes whose epilogue can
    applies_activation: tuple[str, ...] = ()  # likewise
    activations: tuple[str, ...] = ()  # the kinds of operator that count as one
    norm_adds_residual: bool = False  # a layer norm takes in the sum before it


INDUCTOR = FusionRules(merges_chains=True)
HAND_WRITTEN = FusionRules(merges_chains=True, spans_reductions=True)  # a trainer's, in which a norm is one kernel


class Fused(NamedTuple):
    """One kernel that is left."""

    node: Node  # its heaviest operator
    work: Work
    fused_ops: int = 1  # without its epilogue's
    epilogue_flops: int = 0  # for each element of the result
    channels_last: bool = False  # whatever the strides of its tensors say
    members: Sequence[Node] = ()


@dataclass
class _Group:
    order: int
    is_chain: bool
    members: list[Node] = field(default_factory=list)
    reads: dict[int, int] = field(default_factory=dict)  # bytes by storage
    writes: dict[int, int] = field(default_factory=dict)
    needed_outside: set[int] = field(default_factory=set)


def fuse(nodes: Sequence[Node], rules: FusionRules) -> list[Fused]:
    """Return the kernels, in an order that can run."""
    groups: list[_Group] = []
    writer: dict[int, _Group] = {}
    read_once = only_readers(nodes) if rules.activations or rules.norm_adds_residual else {}
    for node in nodes:
        work = node.operator.work
        # Joining the latest producer can never create a cycle.
        producers = (writer[tensor.storage] for tensor in node.inputs if tensor.storage in writer)
        group = max(producers, key=lambda each: each.order, default=None)
        if group is None or not _can_join(group, node, rules, read_once):
            group = _Group(len(groups), rules.merges_chains and work.op_class in _WEIGHT and not work.waits)
            groups.append(group)
        group.members.append(node)
        for tensor in node.inputs:
            if (source := writer.get(tensor.storage)) is not group:
                # A lookup reads only part of its table.
                read = min(tensor.bytes, work.bytes)
                earlier = group.reads.get(tensor.storage, 0)
                group.reads[tensor.storage] = read + earlier if work.op_class == "concat" else max(read, earlier)
                if source is not None:
                    source.needed_outside.add(tensor.storage)
        for tensor in node.outputs:
            group.writes[tensor.storage] = min(tensor.bytes, work.bytes)
            writer[tensor.storage] = group
    return [_merged(group) for group in groups]


def _can_join(group: _Group, node: Node, rules: FusionRules, read_once: Mapping[int, int]) -> bool:
    last = group.members[-1]
    if group.is_chain:
        return _continues_chain(last, node) or (rules.spans_reductions and _ends_norm(group, node))
    if not (last.outputs and node.outputs):
        return False
    result = last.outputs[0]
    if result.storage not in read_once or result.elements != node.outputs[0].elements:
        return False
    if node.op_class == "layer_norm":
        return rules.norm_adds_residual and len(group.members) == 1 and _is_residual_sum(last)
    return _fits_epilogue(group, node, result, rules)


def _continues_chain(last: Node, node: Node) -> bool:
    call, last_call = node.operator.call, last.operator.call
    if node.op_class not in _JOINS_ITS_PRODUCER or node.operator.work.waits or not last.outputs:
        return False
    if node.operator.phase != last.operator.phase:
        return False
    # A result that is broadcast to a larger one has to be finished first.
    return max(t.elements for t in call.inputs + call.outputs) <= max(
        t.elements for t in last_call.outputs + (last_call.inputs if last.op_class != "reduce" else ())
    )


def _ends_norm(group: _Group, node: Node) -> bool:
    """Whether an operator joins a chain's reduction to the rows that it was taken over."""
    if node.op_class not in _JOINS_ITS_PRODUCER or node.operator.phase != group.members[-1].operator.phase:
        return False
    reduced = (tensor for member in group.members if member.op_class == "reduce" for tensor in member.inputs)
    return max(tensor.elements for tensor in node.inputs + node.outputs) in {tensor.elements for tensor in reduced}


def _fits_epilogue(group: _Group, node: Node, result: Tensor, rules: FusionRules) -> bool:
    """An epilogue is a sum, an activation, or both in that order."""
    head, *epilogue = group.members
    if _is_residual_sum(node):
        return head.op_class in rules.adds_residual and not epilogue
    if node.kind not in rules.activations or any(tensor.storage != result.storage for tensor in node.variables):
        return False
    return head.op_class in rules.applies_activation and all(map(_is_residual_sum, epilogue))


def _is_residual_sum(node: Node) -> bool:
    return node.kind == "add" and [tensor.elements for tensor in node.variables] == [node.outputs[0].elements] * 2


def _merged(group: _Group) -> Fused:
    members = group.members
    is_sum_and_norm = len(members) > 1 and members[-1].op_class == "layer_norm"
    if not (group.is_chain or is_sum_and_norm):
        return _with_epilogue(members)
    heaviest = max(members, key=lambda node: _WEIGHT[node.op_class])
    written = [size for storage, size in group.writes.items() if storage in group.needed_outside]
    traffic = sum(group.reads.values()) + (sum(written) or max(group.writes.values(), default=0))
    flops = sum(node.operator.work.flops for node in members)
    work = heaviest.operator.work._replace(flops=flops, bytes=traffic, launches=1)
    return Fused(heaviest, work, len(members), members=members)


def _with_epilogue(members: Sequence[Node]) -> Fused:
    head, *epilogue = members
    work = head.operator.work
    if not epilogue:
        return Fused(head, work, members=members)
    residual_bytes = sum(node.outputs[0].bytes for node in epilogue if _is_residual_sum(node))
    flops = sum(node.operator.work.flops for node in epilogue) // max(1, head.outputs[0].elements)
    return Fused(head, work._replace(bytes=work.bytes + residual_bytes), epilogue_flops=flops, members=members)


def prefers_channels_last(contractions: Sequence[tuple[Work, int]], platform: Platform) -> bool:
    """Return whether Inductor would lay these convolutions out with channels last. Each comes with its count."""
    gain = sum(
        count * work.flops * (1 - (_GROUPED_FACTOR if work.op_class == "grouped_conv" else _OTHER_FACTOR))
        for work, count in contractions
        if work.op_class.endswith("conv")
    )
    return platform.runs_on_host or gain >= 0
