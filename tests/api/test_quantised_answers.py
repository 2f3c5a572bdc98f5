"""Answers about quantised checkpoints: their sizes, their types on each card, and when there is no verdict."""

import json

import pytest
from language_models import CONFIGS, generation, source

import forerun
from forerun.errors import ForerunError
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.graph import Graph
from forerun.workloads.generation.steps import Steps

SERVING = {"mode": "generate", "runtime": "serving"}
TINY = CONFIGS["llama"]
BILLION = TINY | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 1024}
BILLION |= {"num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 2048}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "modules_to_not_convert": ["self_attn"]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


def group(weights, target="Linear", **more):
    return {"weights": weights, "targets": [target]} | more


def compressed(*groups, **more):
    return {"quant_method": "compressed-tensors", "config_groups": dict(zip("ab", groups, strict=False))} | more


W8A8 = compressed(group(INT8, input_activations=INT8))
FP8_CACHE = compressed(group(FLOAT8, input_activations=FLOAT8), kv_cache_scheme=FLOAT8)
MIXED = compressed(group(INT8, "re:.*self_attn.*"), group(INT4, "re:.*mlp.*"))


@pytest.fixture
def folder(tmp_path):
    def write(declared, config=TINY):
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": declared}))
        return str(tmp_path)

    return write


def weights_gib(answer):
    return answer.memory.split_bytes["weights"] / 2**30


@pytest.mark.parametrize(
    ("declared", "device", "gib"),
    [
        (compressed(group(INT4), ignore=["lm_head", r"re:.*mlp\.(up|down|gate)_proj"]), "h100", 1.64),
        (compressed(group(INT4, "re:.*self_attn.*")), "h100", 1.64),
        (MIXED, "h100", 0.65),
        (NVFP4, "b200", 0.570),
        (compressed(group(INT4 | {"group_size": 32})), "b200", 0.570),
        (FP8, "a100", 1.03),
    ],
)
def test_the_weights_of_a_billion_parameters(folder, declared, device, gib):
    answer = forerun.predict(folder(declared, BILLION), device=device, new_tokens=1, **SERVING)
    assert weights_gib(answer) == pytest.approx(gib, rel=0.03) and answer.verdict == "fits"


def test_modelopts_file_beside_the_config_is_followed(folder, tmp_path):
    declared = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    answer = forerun.predict(folder(None, BILLION), device="h100", new_tokens=1, **SERVING)
    assert weights_gib(answer) == pytest.approx(1.01, rel=0.03)
    assert (answer.settings["precision"], answer.settings["kv_bits"]) == ("fp8", 8)


def test_a_quantisation_inside_text_config_is_followed(folder):
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava", "dtype": "bfloat16"}
    config |= {"vision_config": vision, "text_config": BILLION | {"quantization_config": compressed(group(INT4))}}
    answer = forerun.predict(folder(None, config), device="h100", new_tokens=1, **SERVING)
    assert weights_gib(answer) == pytest.approx(0.54, rel=0.03)


def test_mxfp4_experts_take_what_vllm_logged_for_gpt_oss_120b(folder):
    config = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "dtype": "bfloat16"}
    config |= {"num_hidden_layers": 36, "num_local_experts": 128}
    answer = forerun.predict(folder({"quant_method": "mxfp4"}, config), device="h100", new_tokens=1, **SERVING)
    memory = answer.costs["memory_bytes"]
    for logged_gib in (64.4, 66.0):  # vllm-project/vllm, issues 33155 and 23278
        assert weights_gib(answer) == pytest.approx(logged_gib, rel=0.03)
        assert memory.high > (logged_gib - weights_gib(answer)) * 2**30 + memory.value


def on(capability, *precisions, stack="vllm-0.36.0"):
    return DispatchConfig.for_device("gpu", capability, stack).for_narrow_weights(capability, precisions)


def operand_types(graph):
    return {graph.tensors[op.inputs[0]].dtype for op in graph.ops if op.kind == "_engine_mm" and "proj" in op.module}


@pytest.mark.parametrize(
    ("declared", "target", "operands", "precision", "bits"),
    [
        (FP8, on((9, 0), "fp8"), "float8_e4m3fn", "fp8", None),
        (FP8, on(None, "fp8"), "float8_e4m3fn", "fp8", None),
        (FP8, on((8, 0)), "bfloat16", "bf16", 8),
        (FP8, on((7, 5)), "float16", "fp16", 8),
        (compressed(group(FLOAT8)), on((9, 0), "fp8"), "bfloat16", "bf16", 8),
        (W8A8, on((8, 0)), "int8", "bf16", 8),
        (W8A8, on((9, 0), "fp8"), "float8_e4m3fn", "bf16", 8),
        (NVFP4, on((10, 0), "fp8"), "float8_e4m3fn", "bf16", 4),
        (NVFP4, on((9, 0), "fp8"), "bfloat16", "bf16", 4),
    ],
)
def test_activations_are_narrow_where_the_card_has_the_arithmetic(declared, target, operands, precision, bits):
    graph = generation(source("llama", quantization_config=declared), target, runtime="serving")
    graph = Graph.from_bytes(graph.to_bytes(), "the graph")
    assert operand_types(graph) == operand_types(Steps(graph)[5]) == {operands}
    assert (graph.step.precision, graph.generation.weight_bits) == (precision, bits)


def test_narrow_activations_speed_a_long_prefill_up(folder):
    def prefill_ms(declared):
        model = folder(declared, BILLION | {"num_hidden_layers": 2})
        return forerun.predict(model, device="h100", batch=32, new_tokens=1, **SERVING).costs["prefill_ms"].value

    # At this width aiconfigurator's fp8 products (H100, vLLM) take from 0.67 of their bf16 time (2,048 inputs
    # to 8,192 outputs) to 1.14 (7,168 to 2,048). Attention and the norms gain nothing.
    assert prefill_ms(W8A8) < 0.9 * prefill_ms(compressed(group(INT8)))


def test_a_card_with_no_kernel_for_the_format_is_refused(folder):
    with pytest.raises(ForerunError, match=r"from compute capability 7\.5, and this card has 7\.0"):
        forerun.predict(folder(FP8), device="v100-sxm-32gb", **SERVING)


@pytest.mark.parametrize(
    ("dtype", "device", "asked", "precision"),
    [
        ("float32", "h100", {}, "bf16"),
        ("float32", "h100", {"stack": "sglang"}, "fp16"),
        ("float32", "h100", {"precision": "fp32"}, "fp32"),
        ("float16", "h100", {}, "fp16"),
        ("bfloat16", "t4", {}, "fp16"),
        (None, "t4", {}, "fp16"),
    ],
)
def test_an_engine_runs_in_16_bits_unless_told_otherwise(folder, dtype, device, asked, precision):
    answer = forerun.predict(folder(None, TINY | {"dtype": dtype}), device=device, new_tokens=1, **SERVING, **asked)
    assert answer.settings["precision"] == precision


def test_a_precision_that_the_card_lacks_is_still_refused(folder):
    with pytest.raises(ForerunError, match="has no bf16"):
        forerun.predict(folder(None), device="t4", precision="bf16", **SERVING)


@pytest.mark.parametrize(
    ("name", "declared", "asked", "stack", "share"),
    [
        ("llama", FP8_CACHE, None, "vllm", 0.5),
        ("llama", FP8_CACHE, 16, "vllm", 1),
        ("llama", FP8_CACHE, None, "sglang", 1),
        ("llama", NVFP4 | {"kv_cache_scheme": FLOAT8}, None, "sglang", 0.5),
        ("llama", {"quant_method": "compressed-tensors", "kv_cache_scheme": FLOAT8}, None, "vllm", 0.5),
        ("deepseek", None, 8, "vllm", 0.5),
    ],
)
def test_a_narrow_cache_takes_and_moves_half_the_bytes(name, declared, asked, stack, share):
    def cache_and_traffic(graph):
        assert not graph.step.has_unmodelled_weights
        traffic = sum(tensor.bytes for tensor in Steps(graph)[5].tensors if tensor.role == "buffer")
        return graph.generation.kv_cache_bytes, traffic

    model, target = source(name, quantization_config=declared), on((9, 0), "fp8", stack=stack)
    narrow = cache_and_traffic(generation(model, target, runtime="serving", kv_bits=asked))
    assert narrow == tuple(share * each for each in cache_and_traffic(generation(name, runtime="serving")))


@pytest.mark.parametrize(
    ("declared", "device", "asked"),
    [
        (FP8_CACHE, "h100", SERVING),
        (FP8_CACHE, "a100", SERVING | {"kv_bits": 16}),
        (MIXED, "t4", SERVING),
        (AWQ | {"bits": 3}, "l4", SERVING),
        (AWQ, "l4", SERVING | {"weight_bits": 8}),
        (AWQ, "l4", {"mode": "generate"}),
        (FP8, "l4", {"mode": "infer"}),
        ({"quant_method": "hqq"}, "l4", SERVING),
    ],
)
def test_an_answers_own_settings_give_the_same_answer(folder, declared, device, asked):
    model = folder(declared)
    first = forerun.predict(model, device=device, seq=16, **asked)
    second = forerun.predict(model, device=device, **first.settings)
    assert (second.costs, second.verdict, second.settings) == (first.costs, first.verdict, first.settings)


def test_a_16_bit_precision_keeps_the_checkpoint_and_another_width_replaces_it():
    def weight_bytes(declared, **settings):
        model = source("llama", quantization_config=declared)
        return generation(model, runtime="serving", **settings).step.parameter_bytes

    assert weight_bytes(FP8, precision="bf16") == weight_bytes(FP8) < weight_bytes(None)
    assert weight_bytes(AWQ, weight_bits=4) == weight_bytes(AWQ) > weight_bytes(None, weight_bits=4)
    assert weight_bytes(AWQ, weight_bits=8) == weight_bytes(None, weight_bits=8)
    assert weight_bytes({"quant_method": "hqq"}, precision="fp8") == weight_bytes(None, precision="fp8")


@pytest.mark.parametrize("more", [{}, {"lora_rank": 4}, {"runtime": "compiled"}])
def test_a_forward_pass_holds_the_narrow_weights(folder, more):
    wide, narrow = (forerun.predict(folder(each), device="l4", seq=16, **more) for each in (None, AWQ))
    saved_bytes = (weights_gib(wide) - weights_gib(narrow)) * 2**30
    assert saved_bytes == pytest.approx(36_864 * (16 - 4.625) / 8, abs=6 * 512)  # the allocator rounds each up
    assert narrow.workload.flops == pytest.approx(wide.workload.flops, rel=0.01) and narrow.verdict == "fits"


EAGER = {"mode": "generate", "new_tokens": 1}


@pytest.mark.parametrize(
    ("name", "declared", "asked", "why"),
    [
        ("llama", {"quant_method": "gguf"}, SERVING, "the method 'gguf'"),
        ("llama", {"quant_method": "exl2", "bits": 4}, {}, "the method 'exl2'"),
        ("llama", {"group_size": 64, "bits": 4}, SERVING, "names no method"),
        ("llama", AWQ | {"bits": "four"}, SERVING, "a width of 'four' bits"),
        ("llama", NVFP4 | {"quant_algo": "W4A8_AWQ"}, SERVING, "W4A8_AWQ"),
        ("llama", NVFP4 | {"kv_cache_quant_algo": "NVFP4"}, SERVING, "4-bit KV cache"),
        ("llama", MIXED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, SERVING, "sparsity"),
        ("llama", compressed(group(INT4, "re:.*wq")), SERVING, "picks none"),
        ("llama", AWQ, {"mode": "train"}, "only adapters can be trained"),
        ("llama", AWQ, SERVING | {"precision": "fp32"}, "--precision fp32"),
        ("llama", MIXED, EAGER, "widens them to 16 bits in the first forward pass"),
        ("llama", FP8, EAGER, "widens them to 16 bits on this card"),
        ("llama", NVFP4, EAGER, "does not load ModelOpt"),
        ("mixtral", AWQ, EAGER, "no layer for experts"),
        ("mixtral", {"load_in_4bit": True}, SERVING, "Older checkpoints"),
    ],
)
def test_what_is_not_modelled_gets_no_verdict(folder, name, declared, asked, why):
    answer = forerun.predict(folder(declared, CONFIGS[name]), device="a100", seq=16, **asked)
    assert (answer.verdict, answer.fits) == (None, None)
    assert any(why in warning and "no verdict" in warning for warning in answer.warnings)


def test_no_budget_fit_or_measurement_passes_for_another_model(folder, forerun_cli, probed):
    model = folder({"quant_method": "aqlm"})
    assert forerun_cli("predict", model, "--device", "l4", "--require", "fits").status != 0
    assert "not modelled" in forerun_cli("fit", model, "--device", "l4").error
    assert "quantised config cannot be run" in forerun_cli("measure", model, "--device", "cpu").error


def test_a_saved_graph_is_for_the_arithmetic_that_it_was_captured_with(folder, tmp_path):
    saved = forerun.capture(folder(NVFP4), out=tmp_path / "model", device="b200", **SERVING)
    assert forerun.predict(saved, device="b200").costs == forerun.predict(folder(NVFP4), device="b200", **SERVING).costs
    with pytest.raises(ForerunError, match="runs the model in other types"):
        forerun.predict(saved, device="h100")
