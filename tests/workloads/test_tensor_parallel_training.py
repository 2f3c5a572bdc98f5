"""One GPU's share of a training step, and the fused loss, on tiny models of several designs."""

import re
from collections import Counter
from functools import cache

import pytest
from helpers import AMPERE, capture, meta
from language_models import CONFIGS
from torch import nn

from forerun import ForerunError
from forerun.models.priors.operators import Operators
from forerun.models.priors.training.stages import split_into_stages
from forerun.workloads.cache import Lookup
from forerun.workloads.core.layout import Layout
from forerun.workloads.core.settings import Settings
from forerun.workloads.formulas import count_work, resolve_call
from forerun.workloads.frontends.huggingface import HuggingFaceSource
from forerun.workloads.training import Rewrites, local_graph
from forerun.workloads.training.editing import factors

BATCH, SEQ, HIDDEN, VOCABULARY, LAYERS = 3, 20, 64, 1024, 2
_ENCODER = {"hidden_size": HIDDEN, "intermediate_size": 96, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
_T5 = {"d_model": HIDDEN, "d_kv": 16, "d_ff": 96, "num_layers": LAYERS, "num_heads": 4, "decoder_start_token_id": 0}
MODELS = {name: CONFIGS[name] for name in ("llama", "gpt2", "qwen3_moe", "gemma2")} | {
    "bert": _ENCODER | {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
    "t5": _T5 | {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]},
    "vit": _ENCODER | {"model_type": "vit", "architectures": ["ViTForImageClassification"], "image_size": 64},
}
LANGUAGE_MODELS = [name for name in MODELS if name != "vit"]
RECIPES = {
    "plain": {},
    "eager": {"attention": "eager"},
    "autocast": {"precision": "amp-bf16"},
    "checkpointing": {"checkpointing": True},
    "lora": {"lora_rank": 2},
    "wide-lora": {"lora_rank": 16},  # as wide, for its layer, as a head is
    "qlora": {"lora_rank": 2, "weight_bits": 4},
}
CASES = [(name, recipe) for name in MODELS for recipe in RECIPES]
_IN_A_BLOCK = re.compile(r"\.\d+(\.|$)")
_KEPT_WHOLE = re.compile(r"lora_|mlp\.gate$")  # adapters and routers


def source(name, **changes):
    return HuggingFaceSource(name, MODELS[name] | {"vocab_size": VOCABULARY, "dtype": "bfloat16"} | changes)


def training(name, **settings):
    return Settings.parse({"mode": "train", "batch": BATCH, "seq": None if name == "vit" else SEQ} | settings)


@cache
def step(name, recipe="plain"):
    return source(name).capture(training(name, **RECIPES[recipe]), AMPERE)


@cache
def share(name, recipe="plain"):
    return local_graph(step(name, recipe), Rewrites(shares=2))


def in_blocks(graph):
    return [op for op in graph.ops if _IN_A_BLOCK.search(op.module) and not _KEPT_WHOLE.search(op.module)]


def product_flops(graph, ops):
    return sum(work.flops for op in ops if (work := count_work(resolve_call(graph, op))).matrices)


def matrix_bytes(graph):
    """Of the blocks' weights that are multiplied with, which leaves out norms, biases and tables."""
    readers = (op for op in in_blocks(graph) if op.kind in ("t", "transpose", "addmm", "_to_copy"))
    tensors = (graph.tensors[index] for op in readers for index in op.inputs)
    storages = {tensor.storage for tensor in tensors if tensor.role == "parameter" and len(tensor.shape) > 1}
    return sum(graph.storages[number].bytes for number in storages)


def role_bytes(graph, role):
    return sum(storage.bytes for storage in graph.storages if storage.role == role)


def messages(graph, phase):
    return [graph.tensors[op.inputs[0]] for op in graph.ops if (op.kind, op.phase) == ("all_reduce", phase)]


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_each_gpu_has_half_of_the_blocks_flops_and_weights(name, recipe):
    whole, half = step(name, recipe), share(name, recipe)
    assert product_flops(whole, in_blocks(whole)) == 2 * product_flops(half, in_blocks(half)) > 0
    assert matrix_bytes(whole) == 2 * matrix_bytes(half) > 0


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_a_share_is_well_formed_and_its_products_fit_together(name, recipe):
    graph = share(name, recipe)
    graph.require_well_formed()
    for op in graph.ops:
        if op.kind in ("mm", "addmm", "bmm"):
            left, right = (graph.tensors[index].shape for index in factors(op))
            assert (left[:-2], left[-1]) == (right[:-2], right[-2]), op
            assert graph.tensors[op.outputs[0]].shape == (*left[:-1], right[-1]), op
    for tensor in graph.tensors:
        # A sum of gradients that takes the place of its first term has no bytes of its own.
        if tensor.role == "activation" and (size := graph.storages[tensor.storage].bytes):
            assert tensor.bytes <= size


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_gradients_and_moments_are_cut_as_their_weights_are(name, recipe):
    graph = share(name, recipe)
    stepped = {graph.tensors[index] for op in graph.ops if op.phase == "optimizer" for index in op.inputs}
    trained = {tensor.storage for tensor in stepped if tensor.role == "parameter"}
    trained_bytes = sum(graph.storages[number].bytes for number in trained)
    # T5's small table of position biases stays whole, though its gradient is that of one GPU's heads.
    assert role_bytes(graph, "gradient") == pytest.approx(trained_bytes, rel=0.002 * (name == "t5"))
    assert role_bytes(graph, "optimizer") == pytest.approx(2 * trained_bytes, abs=4 * len(trained))  # step counts


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_each_half_of_a_block_has_one_all_reduce_in_each_direction(name, recipe):
    graph = share(name, recipe)
    # An adapter also reduces its own narrow result, which is not counted. The ViT has three tokens fewer.
    forward, backward = (
        [each for each in messages(graph, phase) if each.elements >= BATCH * (SEQ - 3) * HIDDEN]
        for phase in ("forward", "backward")
    )
    # T5's decoder also attends to the encoder, and its two stacks each look tokens up.
    halves, lookups = {"t5": (5 * LAYERS, 2), "vit": (2 * LAYERS, 0)}.get(name, (2 * LAYERS, 1))
    assert len(forward) == halves + lookups
    plain_count = halves + lookups  # the output layer takes the lookup's place, and so does the encoder's result
    if recipe == "checkpointing":  # a block's last all-reduce is run again only if backward needs its result
        assert plain_count + halves // 2 <= len(backward) <= plain_count + halves
    elif "lora" in recipe:  # the first attention of a stack passes no gradient on
        assert len(backward) == plain_count - max(1, lookups)
    else:
        assert len(backward) == plain_count
    if recipe == "autocast" and "moe" not in name:  # autocast narrows neither a lookup nor the experts' product
        assert Counter(each.dtype for each in forward + backward)["float32"] == lookups


@pytest.mark.parametrize("rewrites", [Rewrites(shares=2), Rewrites(shares=2, fuses_loss=True)])
@pytest.mark.parametrize("recipe", ["plain", "eager"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "qwen3_moe"])
def test_a_derived_graph_gives_the_share_that_a_capture_gives(name, recipe, rewrites):
    model = resizable(name, recipe)
    # The graphs share what is found in the first. Its sizes equal those of heads and rows, which could mislead.
    for batch, seq in ((4, HIDDEN), (5, 33), (2, 16)):
        derived = model.derive(training(name, batch=batch, seq=seq, **RECIPES[recipe]))
        assert local_graph(derived, rewrites) == local_graph(fresh(name, recipe, batch, seq), rewrites)


@cache
def resizable(name, recipe):
    return Lookup(source(name), training(name, **RECIPES[recipe]), AMPERE, warn=None).model()


@cache
def fresh(name, recipe, batch, seq):
    return source(name).capture(training(name, batch=batch, seq=seq, **RECIPES[recipe]), AMPERE)


@pytest.mark.parametrize(("batch", "seq"), [(1, 1), (1, 16), (2, 2), (4, 4), (4, 16), (2, 32), (1, HIDDEN), (1, 96)])
@pytest.mark.parametrize(("name", "recipe"), [("llama", "eager"), ("gpt2", "plain")])
def test_sizes_that_equal_the_models_own_do_not_mislead(name, recipe, batch, seq):
    whole = fresh(name, recipe, batch, seq)
    half = local_graph(whole, Rewrites(shares=2))
    assert product_flops(whole, in_blocks(whole)) == 2 * product_flops(half, in_blocks(half))
    assert [each.elements for each in messages(half, "forward")] == [batch * seq * HIDDEN] * (2 * LAYERS + 1)


def test_a_vocabulary_is_padded_to_equal_aligned_shares():
    graph = local_graph(source("gpt2", vocab_size=1001).capture(training("gpt2"), AMPERE), Rewrites(shares=2))
    lookup = next(op for op in graph.ops if op.kind == "embedding")
    assert graph.tensors[lookup.inputs[0]].shape == (512, HIDDEN)


def test_layers_that_work_in_place_are_cut_too():
    class Block(nn.Sequential):
        def forward(self, rows):
            return rows.clone().add_(super().forward(rows))

    blocks = (Block(nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 32)) for _ in range(2))
    whole = capture(nn.Sequential(*blocks), meta(5, 32), mode="train")
    half = local_graph(whole, Rewrites(shares=2))
    assert product_flops(whole, whole.ops) == 2 * product_flops(half, half.ops)
    assert [each.elements for each in messages(half, "forward")] == [5 * 32] * 2


@pytest.mark.parametrize("shares", [1, 2])
@pytest.mark.parametrize("recipe", ["plain", "autocast", "checkpointing", "qlora"])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_fused_loss_keeps_the_products_and_never_holds_all_logits(name, recipe, shares):
    plain, fused = (local_graph(step(name, recipe), Rewrites(shares, fuses_loss)) for fuses_loss in (False, True))
    fused.require_well_formed()
    assert product_flops(fused, fused.ops) == product_flops(plain, plain.ops)

    def large_storages(graph):
        """Those with a row for each token, which a copy of a weight has not."""
        least_bytes = 2 * BATCH * (SEQ - 1) * VOCABULARY // shares
        by_token = {each.storage for each in graph.tensors if {SEQ, BATCH * SEQ} & set(each.shape)}
        return [number for number in by_token if graph.storages[number].bytes >= least_bytes]

    assert large_storages(plain) and not large_storages(fused)


def test_a_fused_loss_needs_cross_entropy():
    with pytest.raises(ForerunError, match="ends in a linear layer and cross-entropy"):
        local_graph(capture(nn.Conv2d(3, 4, 1), meta(2, 3, 4, 4), mode="train"), Rewrites(fuses_loss=True))


@pytest.mark.parametrize("recipe", ["plain", "eager"])
@pytest.mark.parametrize(
    ("name", "shares", "refusal"),
    [
        ("gpt2", 3, r"4 attention heads\. Use 2 or 4\."),
        ("vit", 8, r"4 attention heads\. Use 4\."),
        ("t5", 3, r"4 attention heads\. Use 2 or 4\."),
        ("llama", 3, r"4 attention heads\. Use 2\."),
        ("llama", 4, r"2 key-value heads\. Use 2\."),
        ("gemma2", 4, r"2 key-value heads\. Use 2\."),
    ],
)
def test_a_size_that_does_not_divide_the_heads_is_refused(name, recipe, shares, refusal):
    with pytest.raises(ForerunError, match=refusal):
        local_graph(step(name, recipe), Rewrites(shares))


def test_a_model_with_no_pair_of_linear_layers_is_refused():
    with pytest.raises(ForerunError, match="needs pairs of linear layers"):
        local_graph(capture(nn.Conv2d(3, 4, 1), meta(2, 3, 4, 4), mode="train"), Rewrites(shares=2))


@pytest.mark.parametrize(("stages", "nearest"), [(4, "3 or 6"), (8, "6")])
def test_stages_that_do_not_divide_the_layers_are_refused(stages, nearest):
    operators = Operators.from_graph(source("llama", num_hidden_layers=6).capture(training("llama"), AMPERE))
    with pytest.raises(ForerunError, match=rf"the model's 6 layers\. Use {nearest}\."):
        split_into_stages(operators, Layout(devices=stages, stages=stages))
