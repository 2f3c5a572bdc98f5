"""The steps of a generation, against a real `generate` on the CPU and against counts made by hand."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from language_models import CONFIGS, SERVED, generation, source
from torch.utils._python_dispatch import TorchDispatchMode

from forerun.errors import ForerunError
from forerun.models.priors.memory.allocator import CachingAllocator
from forerun.models.priors.memory.growth import outgrown_bytes
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.graph import Graph
from forerun.workloads.formulas import count_flops, resolve_call
from forerun.workloads.generation.engine import EngineKernels
from forerun.workloads.generation.steps import Steps
from forerun.workloads.pytorch.lifetimes import held_by

CPU = DispatchConfig.for_device("cpu", None, "torch-2.14")
HEAVY = ("mm", "addmm", "bmm", "_scaled_dot_product_flash_attention_for_cpu", "cat", "argmax")
LLAMA = source("llama")


class Watcher(TorchDispatchMode):
    """The operands' shapes of the heavy operators, by step."""

    def __init__(self):
        super().__init__()
        self.steps = [Counter()]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (kind := func.overloadpacket.__name__) in HEAVY:
            operands = args[0] if kind == "cat" else args[:3]
            shapes = tuple(tuple(each.shape) for each in operands if torch.is_tensor(each))
            self.steps[-1][kind, shapes] += kind != "cat" or len(shapes[-1]) > 2
            self.steps += [Counter()] * (kind == "argmax")
        return func(*args, **(kwargs or {}))


def heavy(graph):
    calls = [resolve_call(graph, op) for op in graph.ops if op.kind in HEAVY]
    calls = [call for call in calls if call.kind != "cat" or len(call.inputs[-1].shape) > 2]
    return Counter(
        (call.kind, tuple(t.shape for t in call.inputs[: None if call.kind == "cat" else 3])) for call in calls
    )


def really_generated(name, prompts):
    model, watcher = source(name).real_model_spec().module.to(torch.bfloat16).eval(), Watcher()
    mask = (torch.arange(10) >= 10 - torch.tensor(prompts)[:, None]).long()
    with watcher:
        arguments = {"max_new_tokens": 14, "eos_token_id": None, "return_dict_in_generate": True}
        result = model.generate(input_ids=5 * mask, attention_mask=mask, **arguments)
    caches = [value for value in vars(result).values() if hasattr(value, "layers")]
    return watcher.steps[:-1], sum(t.numel() * t.element_size() for t in held_by(caches[0]) if t.dim())


@pytest.mark.parametrize(
    ("name", "prompts"), [*((name, (10, 10)) for name in (*CONFIGS, "deepseek_v32")), ("llama", (3, 10))]
)
def test_every_step_and_the_cache_are_those_of_a_real_generate(name, prompts):
    steps, cache_bytes = really_generated(name, prompts)
    graph = generation(name, CPU, seq=prompts)
    assert len(steps) == 14 and not graph.warnings
    for number, real in enumerate(steps):
        assert heavy(Steps(graph)[number]) == +real, number
    assert graph.generation.kv_cache_bytes == cache_bytes
    if name in SERVED:  # transformers keeps one token less than a window
        served = generation(name, seq=10, batch=2, runtime="serving")
        assert served.generation.kv_cache_bytes == pytest.approx(
            cache_bytes, rel=0.07 * ("sliding_window" in CONFIGS[name])
        )


@pytest.mark.parametrize("name", SERVED)
def test_an_engine_multiplies_by_the_models_weights_and_shards_share_them_out(name):
    def product_flops(graph):
        ops = [op for op in graph.ops if op.kind in ("mm", "addmm", "_grouped_mm", "_engine_mm")]
        return count_flops(Graph(graph.tensors, tuple(ops), graph.step))

    model = source(name)
    eager, served = (generation(model, new_tokens=1, runtime=runtime) for runtime in ("eager", "serving"))
    assert product_flops(served) == product_flops(eager)
    assert served.step.parameter_bytes == eager.step.parameter_bytes
    halved = generation(model, new_tokens=1, runtime="serving", tensor_parallel=2)
    assert 0.5 <= product_flops(halved) / product_flops(served) < (0.6 if name == "deepseek" else 0.52)
    assert sum(op.kind == "all_reduce" for op in halved.ops) == 2 * 2 + 2  # two a layer, the embedding and the logits


def test_a_served_layer_is_four_products_and_a_few_passes():
    stages = generation(LLAMA, runtime="serving", tensor_parallel=4).generation.stages
    assert [(stage.kind, *stage.sizes) for stage in stages if ".1." in stage.module] == [
        ("pass", 128, 128),
        ("linear", 16 + 2 * 16, 64),  # each of the two key heads is on two GPUs
        ("pass", 32, 32),
        ("pass", 32, 32),
        ("attention", 1, 1, 16, 0),
        ("linear", 64, 16),
        ("all_reduce", 64),
        ("pass", 128, 128),
        ("linear", 48, 64),
        ("pass", 48, 24),
        ("linear", 64, 24),
        ("all_reduce", 64),
    ]


def test_eager_shards_follow_the_plan_of_transformers():
    whole, halved = generation(LLAMA), generation(LLAMA, tensor_parallel=2)
    assert 2 * halved.generation.kv_cache_bytes == whole.generation.kv_cache_bytes
    assert 2 * count_flops(Steps(halved)[5]) == pytest.approx(count_flops(Steps(whole)[5]), rel=1e-3)
    assert sum(op.kind == "all_reduce" for op in Steps(halved)[5].ops) == 5
    assert halved.step.parameters == whole.step.parameters


@pytest.mark.parametrize(("batch", "touched"), [(1, 2), (4, 5), (64, 8)])
def test_a_decode_step_reads_only_the_experts_that_were_picked(batch, touched):
    step = Steps(generation("mixtral", runtime="serving", batch=batch))[1]
    stacks = {tensor.shape for tensor in step.tensors if tensor.role == "parameter" and len(tensor.shape) == 3}
    assert stacks == {(touched, 192, 64), (touched, 64, 96)}


@pytest.mark.parametrize("runtime", ["eager", "serving"])
@pytest.mark.parametrize(
    ("settings", "quantisation", "narrow", "bits"),
    [
        ({"precision": "fp8"}, None, 61_440, 8),
        ({"weight_bits": 4}, None, 61_440, 4 + 20 / 128),
        ({}, {"quant_method": "awq", "bits": 4}, 61_440, 4 + 20 / 128),
        ({}, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, 36_864, 4 + 8 / 32),
        ({}, {"quant_method": "fp8", "ignore": ["re:.*down_proj$"]}, 49_152, 8),
        ({}, {"quant_method": "aqlm"}, 0, 16),
    ],
)
def test_quantisation_narrows_the_layers_and_not_the_embeddings(runtime, settings, quantisation, narrow, bits):
    graph = generation(source("llama", quantization_config=quantisation), runtime=runtime, **settings)
    assert graph.step.parameter_bytes == pytest.approx(2 * (87_360 - narrow) + narrow * bits / 8, abs=8)
    assert ("not modelled" in " ".join(graph.warnings)) == (not narrow)


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 40)), min_size=1, max_size=5), st.integers(0, 39))
def test_mixed_requests_do_the_work_that_they_would_do_apart(requests, number):
    def flops_and_cache(some):
        prompts, new_tokens = zip(*some, strict=True)
        graph = generation(LLAMA, runtime="serving", seq=prompts, new_tokens=new_tokens)
        return number < max(new_tokens) and count_flops(Steps(graph)[number]), graph.generation.kv_cache_bytes

    apart = [flops_and_cache([request]) for request in requests]
    assert flops_and_cache(requests) == tuple(map(sum, zip(*apart, strict=True)))


@pytest.mark.parametrize(("runtime", "passes"), [("eager", 3), ("serving", 1)])
def test_a_million_tokens_take_at_most_three_forward_passes(runtime, passes):
    model, calls = source("mistral", sliding_window=4096), []
    model.model_spec.module.register_forward_hook(lambda *_: calls.append(1))
    graph = generation(model, runtime=runtime, seq=100_000, new_tokens=1_000_000)
    assert len(calls) == passes and not graph.step.is_guessed
    assert graph.generation.kv_cache_bytes == pytest.approx(2 * 2 * 2 * 16 * 2 * 4096, rel=1e-3)
    assert "beyond the config's 256 positions" in graph.warnings[0]


def test_the_blocks_that_a_cache_outgrows_are_those_of_the_allocator():
    graph, allocator = generation(LLAMA, batch=4096, seq=50, new_tokens=101), CachingAllocator()
    blocks = [allocator.allocate(4096 * 64 * 50) for _ in range(4)]
    for length in range(51, 151):
        for place, old in enumerate(blocks):
            blocks[place] = allocator.allocate(4096 * 64 * length)
            allocator.free(old)
    left_bytes = allocator.reserved_bytes - graph.generation.kv_cache_bytes
    assert outgrown_bytes(graph) == pytest.approx(left_bytes, rel=0.1) and left_bytes > 2**30


@pytest.mark.parametrize(
    ("model", "settings", "said"),
    [
        ("llama", {"runtime": "serving", "tensor_parallel": 3}, "does not divide the count of attention heads"),
        ("llama", {"tensor_parallel": 4}, "does not divide the config's num_key_value_heads, which is 2"),
        ("gpt2", {"tensor_parallel": 2}, "no plan to share GPT2LMHeadModel"),
        (
            source("llama", model_type="mamba2", architectures=["Mamba2ForCausalLM"], num_heads=8, head_dim=16),
            {"runtime": "serving"},
            "no attention over a cache",
        ),
        (
            source("llama", model_type="doge", architectures=["DogeForCausalLM"]),
            {"runtime": "serving"},
            "reads its cache",
        ),
        (source("llama", architectures=["LlamaModel"]), {}, "LlamaModel is none"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(model, settings, said):
    with pytest.raises(ForerunError, match=said):
        generation(model, **settings)


@pytest.mark.parametrize("inner", [64, 96])
def test_experts_end_in_a_sum_even_where_they_are_as_wide_as_the_model(inner):
    kernels = EngineKernels("bf16")
    kernels.experts(tokens=10, width=64, inner=inner, experts=8, active=2)
    assert kernels.tensors[kernels.ops[-1].outputs[0]].shape == (10, 64)
