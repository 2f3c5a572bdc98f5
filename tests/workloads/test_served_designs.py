"""Served models with a recurrent state, chunked attention or an indexer, against transformers' own runs."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from language_models import OTHER_MIXERS, generation, source

from forerun.errors import ForerunError
from forerun.workloads.core.generation import REQUEST_STAGES
from forerun.workloads.core.graph import Graph
from forerun.workloads.formulas import count_flops, count_work, resolve_call
from forerun.workloads.generation.engine import EngineKernels
from forerun.workloads.generation.mixing import within_chunks
from forerun.workloads.generation.serving import run_step

model = cache(source)
DESIGNS = (*OTHER_MIXERS, "lfm2")


@cache
def served(name, **settings):
    return generation(model(name), runtime="serving", **settings)


def stage_of(name, kind, **settings):
    return next(stage for stage in served(name, **settings).generation.stages if stage.kind == kind)


def work(name, stage, requests):
    """The work of each kernel of one stage."""
    graph, kernels = served(name), EngineKernels("bf16")
    run_step(kernels, replace(graph.generation, stages=(stage,)), requests)
    step = kernels.graph(graph.step)
    return [count_work(resolve_call(step, op)) for op in step.ops]


def real_cache_bytes(name):
    """What transformers keeps of two requests of 12 tokens, but for what an engine is known to keep otherwise."""
    module = source(name).real_model_spec().module.to(torch.bfloat16).eval()
    tokens = torch.full((2, 10), 5)
    result = module.generate(tokens, max_new_tokens=3, eos_token_id=None, return_dict_in_generate=True)
    total = 0
    for layer in next(value for value in vars(result).values() if hasattr(value, "layers")).layers:
        kept = [getattr(layer, "keys", None), getattr(layer, "values", None)]
        kept += getattr(layer, "recurrent_states", {}).values()
        # A convolution never reads the oldest of the tokens that transformers keeps for it.
        kept += (each[..., 1:] for each in getattr(layer, "conv_states", {}).values())
        total += sum(each.numel() * each.element_size() for each in kept if each is not None)
        for keys in getattr(layer, "compressed_states", {}).values():  # in fp8, each with an fp32 scale
            total += keys.numel() + 4 * keys[..., 0].numel()
    return total


@pytest.mark.parametrize("name", DESIGNS)
def test_the_cache_and_the_states_are_those_of_a_real_generate(name):
    graph = served(name, batch=2, new_tokens=3)
    assert graph.generation.kv_cache_bytes == real_cache_bytes(name)
    assert not graph.warnings and Graph.from_bytes(graph.to_bytes(), name) == graph


@pytest.mark.parametrize("name", DESIGNS)
def test_an_engine_multiplies_by_the_models_weights(name):
    def product_flops(graph, kinds, module=""):
        ops = [op for op in graph.ops if op.kind in kinds and op.module.endswith(module)]
        return count_flops(Graph(graph.tensors, tuple(ops), graph.step))

    eager, engine = generation(model(name), new_tokens=1), served(name, new_tokens=1)
    stacked = product_flops(eager, ["bmm"], "experts")  # Llama 4 runs all eight for each token, and an engine one
    assert product_flops(engine, ["_engine_mm"]) == product_flops(eager, ["mm", "addmm", "_grouped_mm"]) + stacked / 8
    assert engine.step.parameter_bytes == eager.step.parameter_bytes


@pytest.mark.parametrize("name", DESIGNS)
def test_only_request_stages_tell_one_long_request_from_many_short_ones(name):
    for stage in served(name).generation.stages:
        if stage.kind != "last_tokens":
            is_alike = work(name, stage, {(6, 6): 1}) == work(name, stage, {(1, 30): 6})
            assert is_alike == (stage.kind not in REQUEST_STAGES), stage


@pytest.mark.parametrize(
    ("name", "channels", "heads"), [("qwen3_5", 2 * 2 * 8 + 4 * 16, 4), ("nemotron_h", 8 * 16 + 2 * 2 * 8, 8)]
)
def test_shards_share_a_recurrent_state_out(name, channels, heads):
    assert stage_of(name, "short_convolution").sizes == (channels, 4)
    assert stage_of(name, "recurrence", tensor_parallel=2).sizes == (heads // 2, 8, 16, channels // 2, 4)
    assert 2 * served(name, tensor_parallel=2).generation.kv_cache_bytes == served(name).generation.kv_cache_bytes


def test_decoding_reads_and_writes_each_state_once_however_long_the_request():
    stage = stage_of("qwen3_5", "recurrence")
    (short,), (long,) = (work("qwen3_5", stage, {(1, length): 5}) for length in (2, 100_000))
    assert short == long and short.bytes == 5 * (2 * 4 * 8 * 16 * 4 + 2 * (96 + 64))


def test_a_step_of_prompts_and_decodes_runs_both_kinds_of_kernel():
    for name, kind in (("qwen3_5", "recurrence"), ("deepseek", "latent_attention")):
        stage = stage_of(name, kind)
        apart = work(name, stage, {(100, 300): 1}) + work(name, stage, {(1, 50): 7})
        assert sorted(work(name, stage, {(100, 300): 1, (1, 50): 7}), key=str) == sorted(apart, key=str)


def test_latent_attention_takes_a_chunk_of_a_prompt_as_a_prefill():
    stage = stage_of("deepseek", "latent_attention")
    (whole,), (first,) = (work("deepseek", stage, {(length, length): 1}) for length in (300, 200))
    widening, second = work("deepseek", stage, {(100, 300): 1})
    assert first.flops + second.flops == whole.flops and widening.matrices.m == 200


@given(st.integers(1, 70), st.integers(0, 70), st.integers(1, 20))
def test_chunked_attention_sees_the_pairs_of_a_chunked_mask(new, cached, chunk):
    pieces = within_chunks({(new, cached + new): 3}, chunk)
    pairs = sum(count * sum(range(length - each + 1, length + 1)) for (each, length), count in pieces.items())
    assert pairs == 3 * sum(position % chunk + 1 for position in range(cached, cached + new))


def test_a_chunk_is_no_sliding_window():
    stage = stage_of("llama4", "chunked_attention")
    assert work("llama4", stage, {(1, 33): 1})[0].flops == 4 * 4 * 16  # the first token of a chunk sees only itself
    assert served("llama4", seq=100, new_tokens=1).generation.kv_cache_bytes == 128 * (16 + 100)


def test_sparse_attention_stops_growing_and_its_indexer_does_not():
    attention, indexer = (stage_of("deepseek_v32", kind) for kind in ("sparse_attention", "indexer"))
    assert indexer.sizes == (2, 16, 12) and attention.sizes[-1] == 12  # more than the captured prompt has
    assert work("deepseek_v32", attention, {(1, 12): 1}) == work("deepseek_v32", attention, {(1, 9000): 1})
    assert work("deepseek_v32", indexer, {(1, 9000): 1})[1].flops == 2 * 2 * 16 * 9000
    few = generation(source("deepseek_v32", index_topk=3), runtime="serving")
    assert {stage.sizes[-1] for stage in few.generation.stages if stage.kind == "sparse_attention"} == {3}


def test_layers_may_share_an_indexer():
    kinds = [stage.kind for stage in served("glm5").generation.stages]
    assert (kinds.count("indexer"), kinds.count("sparse_attention")) == (1, 2)


@pytest.mark.parametrize(
    ("name", "wide"), [("qwen3_5", ["re:.*in_proj_[ab]$"]), ("glm5", ["re:.*weights_proj$"]), ("nemotron_h", [])]
)
def test_a_checkpoint_may_leave_small_layers_wide(name, wide):
    quantised = source(name, quantization_config={"quant_method": "fp8", "ignore": wide})
    engine, eager = (generation(quantised, runtime=runtime, new_tokens=1) for runtime in ("serving", "eager"))
    assert engine.step.parameter_bytes == pytest.approx(eager.step.parameter_bytes, abs=8) and not engine.warnings
    assert engine.step.parameter_bytes < 0.7 * served(name).step.parameter_bytes


def test_a_state_of_another_kind_is_refused():
    sizes = {"lru_width": 64, "block_types": ["recurrent", "attention"], "head_dim": 16}
    other = source("llama", model_type="recurrent_gemma", architectures=["RecurrentGemmaForCausalLM"], **sizes)
    with pytest.raises(ForerunError, match="conv_1d: it runs a convolution that opens no recurrent layer"):
        generation(other, runtime="serving")


@pytest.mark.parametrize(
    ("architecture", "own"),
    [
        ("LLaMAForCausalLM", "LlamaForCausalLM"),
        ("OwnLMHeadModel", "LlamaForCausalLM"),
        ("OwnForSequenceClassification", "LlamaForSequenceClassification"),
        ("OwnModel", "LlamaModel"),
    ],
)
def test_a_renamed_architecture_is_its_model_types_class_with_that_head(architecture, own):
    spec = source("llama", architectures=[architecture]).model_spec
    assert type(spec.module).__name__ == own and f"so this is its {own}" in spec.warnings[0]


def test_a_head_that_the_model_type_lacks_is_refused():
    with pytest.raises(ForerunError, match="names the architecture 'OwnForRewardModeling'"):
        generation(source("llama", architectures=["OwnForRewardModeling"]))
