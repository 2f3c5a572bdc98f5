"""Experts spread over GPUs, pipelines, recurrent states and a step's limit, from the stages to the engine's command."""

import gzip
import json
from functools import cache

import pytest
from language_models import CONFIGS, OTHER_MIXERS, generation, source

import forerun
from forerun.devices import find_device
from forerun.errors import ForerunError
from forerun.models.priors.engines import engine_for
from forerun.models.priors.kernels.narrow_products import as_timed, rate_multiple
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.weight_formats import FP8_DTYPE, Narrowing
from forerun.workloads.formulas import count_work, resolve_call
from forerun.workloads.generation.engine import EngineKernels, Spread
from forerun.workloads.generation.pipeline import stages_by_gpu
from forerun.workloads.generation.steps import Steps

model = cache(source)
EXPERT_BYTES = 2 * 8 * 3 * 64 * 96 * 2  # of the tiny Mixtral's two layers
LLAMA_LAYER_BYTES = 30_720 * 2  # of its products


def served(name, layers=2, **settings):
    return generation(model(name, num_hidden_layers=layers), runtime="serving", **settings)


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")

    def asked(name, device="h100", **settings):
        (file := folder / f"{name}.json").write_text(json.dumps((CONFIGS | OTHER_MIXERS)[name]))
        question = {"mode": "generate", "runtime": "serving", "seq": 40, "new_tokens": 3, "batch": 4} | settings
        return forerun.predict(str(file), device=device, **question)

    return asked


@pytest.mark.parametrize(("spread", "shards"), [(8, 1), (4, 2), (2, 2)])
def test_spread_experts_are_whole_and_the_rest_is_sharded(spread, shards):
    sharded, graph = (served("mixtral", tensor_parallel=shards, expert_parallel=each) for each in (None, spread))
    rest_bytes = sharded.step.parameter_bytes - EXPERT_BYTES // shards
    assert graph.step.parameter_bytes == rest_bytes + EXPERT_BYTES // spread
    assert graph.generation.kv_cache_bytes == sharded.generation.kv_cache_bytes
    assert (graph.generation.attention_ranks, graph.generation.device_count) == (spread // shards, spread)
    assert {stage.sizes for stage in graph.generation.stages if stage.kind == "experts"} == {(64, 96, 8 // spread, 2)}


def test_each_rank_gets_the_other_ranks_tokens_and_sends_their_results_back():
    step = Steps(served("mixtral", expert_parallel=4, batch=5))[1]
    calls = [resolve_call(step, op) for op in step.ops if ".0." in op.module]
    sent = [(call.kind, count_work(call).bytes) for call in calls if count_work(call).op_class == "collective"]
    assert sent == [("all_gather", 3 * 5 * 64 * 2), ("reduce_scatter", 3 * 5 * 64 * 2)]


def test_a_step_waits_for_the_gpu_that_most_experts_were_picked_on():
    def touched(tokens):
        kernels = EngineKernels("bf16")
        kernels.experts(tokens, 64, 32, 32, 8, spread=Spread(devices=8))
        return next(tensor.shape[0] for tensor in kernels.tensors if tensor.role == "parameter")

    # The means are 1 and 12.7. Drawn at random, the busiest of the eight has 2.6 and 16.6.
    assert [touched(1), touched(16), touched(1000)] == [2, 17, 32]


def test_the_answer_counts_every_rank(ask):
    one, four = ask("mixtral", price_per_hour=2), ask("mixtral", expert_parallel=4, price_per_hour=2)
    latency_s = four.costs["latency_ms"].value / 1e3
    assert (four.device_count, four.global_batch) == (4, 16) and "on each of 4 ranks" in str(four)
    assert four.throughput["tokens_per_s"] == pytest.approx(16 * 3 / latency_s)
    assert four.workload.flops == pytest.approx(4 * one.workload.flops, rel=0.03)
    assert four.costs["energy_j"].value == pytest.approx(4 * four.costs["power_w"].value * latency_s, rel=0.01)
    assert four.price["per_million_tokens"].value == pytest.approx(4 * 2 / 3600 * latency_s / 48 * 1e6)


def test_a_pipeline_holds_its_fullest_stages_weights_and_cache():
    whole, cut = served("llama", 5), served("llama", 5, pipeline_parallel=3)
    runs = stages_by_gpu(cut.generation.stages)
    assert [sum(stage.kind == "attention" for stage in run) for run in runs] == [2, 2, 1]
    assert sum(runs, ()) == whole.generation.stages
    assert cut.step.parameter_bytes == whole.step.parameter_bytes - 3 * LLAMA_LAYER_BYTES - 200 * 64 * 2
    assert 5 * cut.generation.kv_cache_bytes == 2 * whole.generation.kv_cache_bytes


def test_a_tied_embedding_is_at_both_ends_of_a_pipeline():
    tied = generation(source("llama", tie_word_embeddings=True), pipeline_parallel=2)
    assert tied.step.parameter_bytes == served("llama", pipeline_parallel=2).step.parameter_bytes


def test_a_pipeline_takes_all_its_stages_time_and_its_gpus_mostly_wait(ask):
    one, two = ask("llama"), ask("llama", pipeline_parallel=2)
    latency_ms, power_w = (two.costs[name].value for name in ("latency_ms", "power_w"))
    assert one.costs["latency_ms"].value < latency_ms < 1.5 * one.costs["latency_ms"].value
    assert two.device_count == 2 and two.workload.flops == one.workload.flops
    assert two.costs["energy_j"].value == pytest.approx(2 * power_w * latency_ms / 1e3)
    assert 2 * two.engine.batch_bytes == one.engine.batch_bytes and "on the fullest GPU" in str(two)


@pytest.mark.parametrize(
    ("stack", "settings", "flags"),
    [
        (
            "vllm",
            {"expert_parallel": 4, "tensor_parallel": 2, "pipeline_parallel": 2},
            "--tensor-parallel-size 2 --data-parallel-size 2 --enable-expert-parallel --pipeline-parallel-size 2",
        ),
        ("vllm", {"max_batch_tokens": 512}, "--max-num-seqs 512 --max-num-batched-tokens 512"),
        (
            "sglang",
            {"expert_parallel": 4, "tensor_parallel": 2, "pipeline_parallel": 2, "max_batch_tokens": 512},
            "--chunked-prefill-size 1024 --tp-size 4 --ep-size 4 --dp-size 2 --enable-dp-attention "
            "--enable-dp-lm-head --pp-size 2",
        ),
        ("sglang", {"expert_parallel": 4, "max_requests": 10}, "--max-running-requests 40 "),
        (
            "trtllm",
            {"expert_parallel": 4, "pipeline_parallel": 2, "max_batch_tokens": 4096},
            "--max_num_tokens 4096 --tp_size 4 --ep_size 4 --enable_attention_dp --pp_size 2",
        ),
    ],
)
def test_the_command_starts_that_layout(ask, stack, settings, flags):
    answer = ask("mixtral", stack=stack, **settings)
    assert flags in answer.engine.command and answer.verdict == "fits"
    assert answer.device_count == settings.get("expert_parallel", 1) * settings.get("pipeline_parallel", 1)
    assert answer.engine.prefill_chunk_tokens == settings.get("max_batch_tokens", answer.engine.prefill_chunk_tokens)


def test_what_an_engine_cannot_do_as_asked_is_said(ask):
    mixed = ask("mixtral", stack="trtllm", expert_parallel=4, tensor_parallel=2)
    assert mixed.verdict == "tight" and "does not share attention between 2 GPUs" in " ".join(mixed.warnings)
    small = ask("mixtral", max_batch_tokens=8, max_requests=16)
    assert small.engine.prefill_chunk_tokens == 16 and "--max-batch-tokens 8 is raised" in " ".join(small.warnings)


def test_a_recurrent_state_takes_room_in_the_pool():
    def paging(stack):
        return engine_for(served("qwen3_5"), find_device("h100"), Settings(stack=stack)).paging

    state_bytes = 4 * 8 * 16 * 4 + 96 * 3 * 2
    assert paging("sglang-0.5.14").needed_bytes({10: 3}) == 3 * (state_bytes + 10 * 128)
    # vLLM's blocks grow from 16 tokens until one holds the state, which is then padded to a block.
    assert (paging("vllm-0.24").block_tokens, paging("vllm-0.24").state_bytes) == (32, 32 * 128)


def test_only_graphs_that_need_it_are_in_the_newer_format():
    def record(graph):
        return json.loads(gzip.decompress(graph.to_bytes()))

    plain, spread = served("mixtral", tensor_parallel=2), served("mixtral", tensor_parallel=2, expert_parallel=2)
    assert (record(plain)["format_version"], record(spread)["format_version"]) == (4, 6)
    assert not {"expert_devices", "pipeline_stages"} & {*record(plain)["generation"], *plain.generation.to_dict()}
    assert Graph.from_bytes(spread.to_bytes(), "spread") == spread
    damaged = record(spread)
    damaged["generation"]["pipeline_stages"] = 2
    with pytest.raises(ForerunError, match="damaged"):
        Graph.from_bytes(gzip.compress(json.dumps(damaged).encode()), "spread")


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("llama", {"expert_parallel": 2}, "this model has none"),
        ("mixtral", {"expert_parallel": 3}, "does not divide the 8 experts of .* Use 2 or 4"),
        ("mixtral", {"expert_parallel": 6, "tensor_parallel": 2}, "Use 4 or 8"),
        ("mixtral", {"expert_parallel": 8, "tensor_parallel": 3}, "parallel 2 or 4, or --expert-parallel 6 or 9"),
        ("llama", {"pipeline_parallel": 3}, "more than the model's 2 layers"),
        ("llama", {"pipeline_parallel": 2, "runtime": "eager"}, "is a serving engine's"),
        ("qwen3_5", {"tensor_parallel": 8}, "does not divide .*linear_attn.* like 4"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(ask, name, settings, said):
    with pytest.raises(ForerunError, match=said):
        ask(name, **settings)


@pytest.mark.parametrize(
    ("narrowing", "multiple"),
    [
        (None, 1),
        (Narrowing(8, FP8_DTYPE), 1),
        (Narrowing(4.5), 1),
        (Narrowing(4.5, FP8_DTYPE), 2),
        (Narrowing(8, "int8"), 2),
    ],
)
def test_fp4_and_int8_products_run_at_twice_the_nearest_peak(narrowing, multiple):
    kernels = EngineKernels("bf16")
    kernels.linear(64, 128, 256, narrowing)
    assert rate_multiple(resolve_call(kernels.graph(served("llama").step), kernels.ops[0])) == multiple


def test_the_answer_says_how_fp4_products_are_timed(tmp_path):
    quantisation = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}}
    (file := tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"] | quantisation))
    said = forerun.predict(str(file), device="b200", mode="generate", runtime="serving", seq=8).assumptions
    assert "at twice the card's fp8 peak" in " ".join(said) and tuple(map(as_timed, said)) == said
