"""The predicted collectives and shards, against PyTorch's own DDP, `fully_shard` and tensor parallelism."""

from collections import OrderedDict
from functools import cache

import pytest
import torch
from forking import ForkingContext
from gloo_runs import PRODUCTS, Case, Collective, build, read_runs, run_ranks
from torch import nn

from forerun.api.query import build_query
from forerun.models.priors.memory.trace import FOR_GOOD, PARTS, TICKS_PER_OP
from forerun.models.priors.training.transfers import ALL_GATHER, ALL_REDUCE, closing_transfers, pass_transfers

REPLICATED = [
    Case("llama", "ddp"),
    Case("llama", "ddp", passes=3),
    Case("llama-tied", "ddp"),
    Case("llama-lora", "ddp"),
    Case("cnn-wide", "ddp"),
]
# Three ranks divide none of the Llama's first dimensions, and two divide only some of the CNN's.
SHARDED = [
    Case("llama", "fsdp"),
    Case("llama", "zero2"),
    Case("llama", "fsdp", passes=2),
    Case("llama", "zero2", passes=2),
    Case("llama", "fsdp", is_mixed=True),
    Case("llama", "fsdp", ranks=3),
    Case("llama-tied", "fsdp", ranks=3),
    Case("llama-lora", "fsdp"),
    Case("llama-lora", "fsdp", ranks=3),
    Case("llama-top", "fsdp"),
    Case("llama-checkpointed", "fsdp"),
    Case("cnn", "fsdp"),
    Case("cnn", "zero2", ranks=3),
]
TENSOR_PARALLEL = Case("llama", "tensor")
CASES = [*REPLICATED, *SHARDED, TENSOR_PARALLEL]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the ranks have left their runs. One group of processes runs every case."""
    folder = tmp_path_factory.mktemp("gloo")
    leader = ForkingContext().Process(target=run_ranks, args=(CASES, folder))
    leader.start()
    leader.join()
    assert leader.exitcode == 0
    return folder


@cache
def captured_for(case):
    model, _, inputs = build(case.model)
    settings = {"mode": "train", "devices": case.ranks, "accumulate": case.passes}
    settings |= {"tensor_parallel": case.ranks} if case.sharding == "tensor" else {"sharding": case.sharding}
    settings |= {"precision": "amp-bf16"} if case.is_mixed else {}
    query, parsed = build_query(model, inputs, "a100-sxm-80gb", None, settings)
    return query.capture(parsed)


def buffer_bytes(case):
    return sum(buffer.nbytes for buffer in build(case.model)[0].buffers())


def products_before(graph, position):
    return sum(op.kind in PRODUCTS for op in graph.ops[:position])


def predicted_pass(captured, is_last):
    (stage,) = captured.stages
    found = []
    for transfer in pass_transfers(stage, captured.settings, is_last):
        # In forward a block asks for its own weights. They overlap the block before only since a GPU lags its host.
        is_asked_late = transfer.kind == ALL_GATHER and transfer.needed < stage.forward.stop
        position = transfer.needed if is_asked_late else transfer.issued
        found.append(Collective(transfer.kind, transfer.bytes, products_before(captured.graph, position)))
    return found


@pytest.mark.parametrize("case", REPLICATED + SHARDED, ids=str)
def test_collectives_have_pytorchs_kinds_order_bytes_and_moments(case, folder):
    captured = captured_for(case)
    predicted = [predicted_pass(captured, number == case.passes) for number in range(1, case.passes + 1)]
    assert predicted[-1] and not closing_transfers(captured.stages[0], captured.settings)
    for run in read_runs(case, folder):
        assert predicted == [[each for each in sent if each.kind != "broadcast"] for sent in run.passes]


@pytest.mark.parametrize("case", REPLICATED + SHARDED, ids=str)
def test_only_ddps_broadcast_of_buffers_is_left_out(case, folder):
    passes = read_runs(case, folder)[0].passes
    broadcast_bytes = sum(each.bytes for sent in passes for each in sent if each.kind == "broadcast")
    assert broadcast_bytes == (buffer_bytes(case) if case.sharding == "ddp" else 0)


def test_the_wide_cnn_fills_a_bucket_of_each_size(folder):
    (sent,) = read_runs(Case("cnn-wide", "ddp"), folder)[0].passes
    assert sum(each.kind == ALL_REDUCE for each in sent) == 3


@pytest.mark.parametrize("case", SHARDED, ids=str)
def test_each_rank_holds_the_predicted_shards(case, folder):
    captured = captured_for(case)
    trace = captured.trace
    tick = captured.stages[0].blocks.optimizer_start * TICKS_PER_OP + 1
    is_lasting = trace.freed == FOR_GOOD
    is_held = (trace.born < tick) & (tick < trace.freed)
    predicted = {
        part: int(trace.bytes[(trace.part == PARTS.index(part)) & chosen].sum())
        for part, chosen in (("weights", is_lasting), ("gradients", is_held), ("optimizer", is_lasting))
    }
    runs = read_runs(case, folder)
    narrowed_bytes = buffer_bytes(case) // 2 * case.is_mixed  # the capture narrows buffers too
    for run in runs:
        assert predicted["weights"] == pytest.approx(run.held_bytes["weights"], abs=narrowed_bytes)
        assert predicted["gradients"] == run.held_bytes["gradients"]
    # The optimiser's state has no padding, so the ranks differ. The prediction is their mean.
    mean_bytes = sum(run.held_bytes["optimizer"] for run in runs) / case.ranks
    assert predicted["optimizer"] == pytest.approx(mean_bytes, abs=4 * len(runs[0].weight_shapes))  # step counts


def test_blocks_are_the_modules_that_one_would_shard():
    def block():
        return nn.Sequential(OrderedDict(ln_1=nn.LayerNorm(8), mlp=nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))))

    model = nn.Sequential(OrderedDict((f"layer_{number}", block()) for number in range(3)))
    query, settings = build_query(model, torch.ones(2, 8), "a100-sxm-80gb", None, {"mode": "train"})
    (stage,) = query.capture(settings).stages
    assert stage.block_weight_bytes == [0, *(sum(weight.nbytes for weight in each.parameters()) for each in model)]


def test_tensor_parallelism_cuts_the_weights_as_dtensor_does(folder):
    graph = captured_for(TENSOR_PARALLEL).operators.graph
    shapes = {each.storage: each.shape for each in graph.tensors if each.role == "parameter" and each.is_contiguous}
    for run in read_runs(TENSOR_PARALLEL, folder):
        assert sorted(shapes.values()) == sorted(run.weight_shapes)


def test_tensor_parallelism_has_dtensors_all_reduces_in_forward(folder):
    """In backward, DTensor reduces each column-wise layer's gradient, where Megatron sums a block's first."""
    graph = captured_for(TENSOR_PARALLEL).operators.graph
    predicted = [
        Collective(ALL_REDUCE, graph.tensors[op.inputs[0]].bytes, products_before(graph, position))
        for position, op in enumerate(graph.ops)
        if op.kind == ALL_REDUCE and op.phase == "forward"
    ]
    (sent,) = read_runs(TENSOR_PARALLEL, folder)[0].passes
    end_of_forward = [each.kind for each in sent].index(ALL_GATHER)  # of the logits, for PyTorch's plain loss
    assert predicted and predicted == sent[:end_of_forward]


def test_tensor_parallelism_has_dtensors_flops(folder):
    operators = captured_for(TENSOR_PARALLEL).operators
    counted = zip(operators.distinct, operators.counts, strict=True)
    flops = sum(count * operator.work.flops for operator, count in counted if operator.call.kind in PRODUCTS)
    assert flops == read_runs(TENSOR_PARALLEL, folder)[0].product_flops > 0
