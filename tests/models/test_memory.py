"""Lifetimes against real runs on the CPU, and the memory in a prediction."""

import copy
import json
from itertools import accumulate
from xml.etree import ElementTree

import pytest
import timm.optim
import torch
from helpers import TINY_LLAMA, TWIN_OF_4090, Lambda, capture, meta
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import forerun
from forerun.devices import catalogue
from forerun.models.predictors.memory.baselines import faketensor_bytes, horus_bytes
from forerun.models.priors.memory.trace import PARTS, Trace
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import resolve_source

MIB = 2**20
WIDTH, LAYERS = 4096, 4
WEIGHT_BYTES = 4 * LAYERS * WIDTH**2
SIZES = ("allocated_bytes", "reserved_bytes", "memory_bytes")


def stack_of_layers():
    with torch.device("meta"):
        return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU()) for _ in range(LAYERS)))


def train(model=None, batch=8, **changes):
    model = stack_of_layers() if model is None else model
    return forerun.predict(model, meta(batch, WIDTH), **{"device": "a100", "mode": "train"} | changes)


def peak_of_each_part(graph):
    return dict(zip(PARTS, Trace.from_storages(graph).steady_bytes.max(0).tolist(), strict=True))


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA | changes))
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mode": "train"},
        {"mode": "train", "optimizer": "sgd", "precision": "bf16"},
        {"mode": "train", "checkpointing": True},
        {"mode": "train", "lora_rank": 8},
    ],
    ids=str,
)
def test_the_peak_of_live_tensors_is_that_of_a_real_run(tmp_path, changes):
    source = resolve_source(write_config(tmp_path, dtype="float32", num_hidden_layers=4, vocab_size=200))
    parsed = Settings.parse({"batch": 4, "seq": 128, "attention": "eager"} | changes)
    graph = source.capture(parsed, DispatchConfig.for_device("cpu", None, "torch-2.14"))
    steady = Trace.from_storages(graph).steady_bytes
    held_before_bytes = sum(storage.bytes for storage in graph.storages if storage.born < 0)
    with source.running(parsed, "cpu") as step:
        step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            step()
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    assert steady.sum(1).max() - held_before_bytes == pytest.approx(
        max(accumulate(e.nbytes() for e in events)), rel=0.01
    )


def test_views_and_in_place_results_take_nothing_and_dead_tensors_are_freed():
    def forward(_, x):
        for _ in range(5):
            x = (x * 2).relu_().view(-1)[:].view(256, -1)
        return x

    assert peak_of_each_part(capture(Lambda(forward), meta(256, 1024)))["activations"] == 3 * MIB


def test_a_view_keeps_its_whole_storage_alive():
    def forward(_, x):
        rows = [(x * 2)[0] for _ in range(5)]
        return rows[0]

    assert peak_of_each_part(capture(Lambda(forward), meta(256, 1024)))["activations"] == 6 * MIB


@pytest.mark.parametrize(("optimizer", "copies"), [("sgd", 1), ("adam", 3), ("adamw", 3)])
def test_an_optimiser_holds_its_state_and_its_temporaries(optimizer, copies):
    split = train(optimizer=optimizer).memory.split_bytes
    assert [split[part] / WEIGHT_BYTES for part in ("weights", "gradients", "optimizer")] == [1, 1, copies]


@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (lambda parameters: torch.optim.SGD(parameters, 0.1), 0),
        (lambda parameters: torch.optim.AdamW(parameters, fused=True), 2),
        (lambda parameters: torch.optim.Adam(parameters, amsgrad=True), 4),
        (lambda parameters: torch.optim.Adam(parameters, foreach=False), 2 + 3 / LAYERS),
        (torch.optim.RMSprop, 2),
    ],
)
def test_the_users_own_optimiser_is_counted(make, copies):
    model = stack_of_layers()
    for optimizer in (make, make(model.parameters())):
        answer = train(model, optimizer=optimizer)
        assert answer.memory.split_bytes["optimizer"] / WEIGHT_BYTES == pytest.approx(copies, abs=0.001)
        assert answer.settings["optimizer"] == "own"


def test_a_live_optimiser_keeps_its_groups_and_is_left_untouched():
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False))
    groups = [{"params": model[0].parameters(), "momentum": 0.9}, {"params": model[1].parameters()}]
    optimizer = torch.optim.SGD(groups, 0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = copy.deepcopy(optimizer.state_dict())
    answer = forerun.predict(model, meta(1, 512), device="t4", mode="train", optimizer=optimizer)
    assert answer.memory.split_bytes["optimizer"] == MIB
    assert optimizer.state_dict() == before and model[0].weight.grad is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": torch.optim.LBFGS}, "runs the model again and again"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "not this model's"),
        ({"optimizer": 3}, "Cannot use this int as the optimizer"),
        ({"optimizer": torch.optim.SGD, "mode": "infer"}, "only applies to a training step"),
        ({"optimizer": lambda: None}, "called with one argument"),
        ({"optimizer": lambda _: torch.optim.SGD(nn.Linear(1, 1).parameters())}, "not this model's"),
        ({"sharding": "fsdp"}, "needs a count of GPUs"),
        ({"devices": 2, "mode": "infer"}, "is for training"),
        ({"sharding": "ddp", "devices": 2, "device": "i9-10940x"}, "only applies to GPUs"),
        ({"lora_rank": 4, "lora_targets": "q_proj"}, "no such layer"),
    ],
)
def test_what_cannot_be_answered_is_refused(changes, message):
    with pytest.raises(forerun.ForerunError, match=message):
        train(**changes)


@pytest.mark.parametrize(
    "make",
    [
        lambda model: timm.optim.Lookahead(torch.optim.Adam(model.parameters())),
        lambda model: lambda _: torch.optim.AdamW([{"params": layer.parameters()} for layer in model]),
        lambda model: lambda parameters: [torch.optim.Adam([each], torch.tensor(0.1)) for each in parameters],
    ],
    ids=["wrapper", "closure", "several"],
)
def test_no_form_of_optimiser_reaches_the_real_weights(make):
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False))
    model(torch.ones(512)).sum().backward()
    before = copy.deepcopy(model.state_dict())
    answer = forerun.predict(model, meta(1, 512), device="t4", mode="train", optimizer=make(model))
    assert answer.memory.split_bytes["optimizer"] >= 4 * MIB
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_frozen_layers_have_no_gradients_state_or_saved_activations():
    model = stack_of_layers()
    whole = peak_of_each_part(capture(model, meta(2**14, WIDTH), mode="train"))
    model[:3].requires_grad_(False)
    frozen = peak_of_each_part(capture(model, meta(2**14, WIDTH), mode="train"))
    assert (frozen["weights"], frozen["gradients"]) == (WEIGHT_BYTES, WEIGHT_BYTES / 4)
    assert frozen["optimizer"] == whole["optimizer"] / 4
    assert whole["activations"] - frozen["activations"] >= 5 * 4 * 2**14 * WIDTH


def test_autocast_keeps_fp32_weights_and_a_narrow_copy_of_each():
    plain, mixed, narrow = (
        peak_of_each_part(capture(stack_of_layers(), meta(1, WIDTH), mode="train", precision=precision))
        for precision in ("fp32", "amp-bf16", "bf16")
    )
    assert plain["weights"] == mixed["weights"] == mixed["gradients"] == 2 * narrow["weights"]
    assert mixed["activations"] >= WEIGHT_BYTES / 2 > 100 * narrow["activations"]


def test_mistral_7b_holds_ten_bytes_a_parameter_and_two_cublas_workspaces(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["MistralForCausalLM"], "model_type": "mistral"}')
    question = {"mode": "train", "precision": "bf16", "seq": 256, "checkpointing": True, "optimizer": "adamw"}
    answer = forerun.predict(tmp_path, device="a100-sxm-80gb", **question)
    assert answer.costs["allocated_bytes"].value == pytest.approx(10 * 7_241_732_096 + 2 * 8_519_680, rel=0.001)
    assert answer.memory.peak_phase == "optimizer"


def test_a_prompts_keys_and_values_are_named(tmp_path):
    answer = forerun.predict(write_config(tmp_path), device="l4", batch=4, seq=512)
    assert answer.memory.split_bytes["kv_cache"] == 2 * 2 * (4 * 512 * 2 * 8) * 2


def test_sharding_is_analytical_and_moves_what_its_design_says():
    alone, ddp, fsdp = train(), train(sharding="ddp", devices=8), train(sharding="fsdp", devices=8)
    assert ddp.memory.split_bytes["gradients"] == 2 * WEIGHT_BYTES
    assert fsdp.memory.split_bytes["optimizer"] == 2 * WEIGHT_BYTES / 8
    assert fsdp.costs["allocated_bytes"].value < alone.costs["allocated_bytes"].value / 2
    assert ddp.memory.context_bytes > alone.memory.context_bytes
    assert {answer.costs[name].basis for answer in (ddp, fsdp) for name in SIZES} == {"analytical"}


def test_fsdp_finds_the_repeated_blocks_however_they_are_nested():
    with torch.device("meta"):
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(32)]
    flat = nn.Sequential(*layers)
    nestings = (flat, nn.Sequential(flat), nn.Sequential(flat[:16], flat[16:]))
    assert len({train(model, sharding="fsdp", devices=8).costs["allocated_bytes"].value for model in nestings}) == 1


def test_compiled_code_keeps_nothing_that_stays_inside_a_kernel():
    model = Lambda(lambda self, x: (x * self.scale).exp().sin().cos(), scale=nn.Parameter(torch.ones(WIDTH)))
    eager, compiled = (train(model, batch=1024, runtime=runtime, optimizer="none") for runtime in ("eager", "compiled"))
    assert compiled.costs["allocated_bytes"].value <= eager.costs["allocated_bytes"].value - 2 * 4 * 1024 * WIDTH
    assert train(batch=2**18, device="t4", runtime="compiled").verdict == "does not fit"


def test_sparse_gradients_are_named_as_not_modelled():
    embedding = nn.Embedding(100, 8, sparse=True)
    answer = forerun.predict(embedding, meta(4, dtype=torch.int64), device="t4", mode="train", optimizer="sgd")
    assert "Sparse gradients are counted as dense" in answer.warnings[0]


def test_the_context_belongs_to_a_card_and_a_stack(tmp_path):
    def ask(device="a100-sxm-40gb", **changes):
        return forerun.predict("chain:mlp(widths=900x900x900x10)", device=device, mode="train", batch=64, **changes)

    measured, newer = ask(stack="2.4"), ask(stack="2.9.1")
    assert measured.memory.context_bytes == 1429 * MIB > 2 * newer.memory.context_bytes
    assert [answer.costs["memory_bytes"].basis for answer in (measured, newer)] == ["learned", "extrapolated"]
    assert measured.costs["memory_bytes"].high - measured.costs["memory_bytes"].low < 60 * MIB
    assert newer.costs["memory_bytes"].high - newer.costs["memory_bytes"].low > 400 * MIB
    assert "no data for torch-2.9.1" in " ".join(newer.assumptions)
    (tmp_path / "gpu.toml").write_text(TWIN_OF_4090.replace("my-gpu", "a100-sxm-40gb"))
    assert ask(tmp_path / "gpu.toml", stack="2.4").memory.context_bytes < 600 * MIB


@pytest.fixture(scope="module")
def convolutions():
    return resolve_source("chain:cnn(widths=3x64x128x128x10,size=96,batch_norm=1)").model_spec.module


@settings(max_examples=40)
@given(
    batch=st.integers(1, 14).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1))),
    device=st.sampled_from([device.name for device in catalogue() if device.kind == "gpu"]),
    mode=st.sampled_from(["infer", "train"]),
)
def test_every_answer_is_in_order_and_adds_up(convolutions, batch, device, mode):
    answer = forerun.predict(convolutions, meta(batch, 3, 96, 96), device=device, mode=mode)
    allocated, reserved, total = (answer.costs[name] for name in SIZES)
    assert all(0 < cost.low <= cost.value <= cost.high for cost in answer.costs.values())
    assert allocated.value <= reserved.value == total.value - answer.memory.context_bytes
    assert sum(answer.memory.split_bytes.values()) == total.value and min(answer.memory.split_bytes.values()) >= 0
    assert answer.fits == (total.value <= answer.memory.usable_bytes) == (answer.verdict != "does not fit")
    assert answer.costs["sm_occupancy"].value <= answer.costs["sm_activity"].value < 1


@pytest.mark.parametrize(("batch", "verdict"), [(2**15, "fits"), (69_000, "tight"), (2**17, "does not fit")])
def test_each_verdict_but_fits_comes_with_a_warning(batch, verdict):
    answer = train(batch=batch, device="t4")
    assert (answer.verdict, answer.fits) == (verdict, verdict != "does not fit")
    assert any(verdict in warning for warning in answer.warnings) == (verdict != "fits")


def test_a_cpu_gets_a_verdict_and_no_gpu_costs(tmp_path):
    cpu = (
        'name = "c"\nkind = "cpu"\ncore_count = 8\nclock_mhz = 3000\nbandwidth_gb_s = 50\nl2_mib = 8\nmemory_gib = 1\n'
    )
    (tmp_path / "cpu.toml").write_text(cpu + "[peak_tflops]\nfp32 = 1")
    small, large = (train(device=tmp_path / "cpu.toml", mode=mode) for mode in ("infer", "train"))
    assert (small.verdict, large.verdict, list(small.costs)) == ("fits", "does not fit", ["latency_ms"])


def test_a_large_step_keeps_the_sms_busier_than_one_that_waits_for_launches():
    small = forerun.predict("chain:mlp(widths=64x64x10)", device="a100-sxm-40gb", mode="train", batch=8)
    large = train(batch=2**14, device="h100-sxm")
    assert small.costs["sm_activity"].high < 0.1 and large.costs["sm_activity"].value > 0.85
    assert [answer.costs["sm_activity"].basis for answer in (small, large)] == ["learned", "extrapolated"]


def test_the_baselines_on_a_network_small_enough_to_count():
    graph = capture("chain:mlp(widths=100x50x10)", mode="train", batch=4)
    parameters = 101 * 50 + 51 * 10
    assert horus_bytes(graph) == 4 * (4 * (50 + 50 + 10) + parameters + 4 * parameters)
    assert 8 * parameters + 1600 < faketensor_bytes(graph) < 8 * parameters + 3000


def test_the_plot_shows_each_part_the_card_and_the_roofline(forerun_cli, tmp_path, monkeypatch):
    import matplotlib

    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    question = ("predict", "chain:mlp(widths=4096x4096x10)", "--device", "t4", "--mode", "train", "--batch", 200_000)
    assert forerun_cli(*question, "--json", "--plot", tmp_path / "new" / "step.svg").json["verdict"]
    text = " ".join(ElementTree.parse(tmp_path / "new" / "step.svg").getroot().itertext())
    assert all(part in text for part in ("weights", "activations", "CUDA context", "the card", "Roofline at 320 GB/s"))
    assert ".png, .svg or .pdf" in forerun_cli(*question, "--plot", tmp_path / "step.txt").error
    assert "Cannot write" in forerun_cli(*question, "--plot", tmp_path / "new" / "step.svg" / "in.png").error
