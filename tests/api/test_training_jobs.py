"""Training jobs as a user asks about them: recipes, layouts, totals and remedies."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from helpers import meta
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import CONFIGS
from torch import nn

import forerun
from forerun.api.query import build_query
from forerun.workloads.core.settings import Settings

WIDTH, INNER, LAYERS, VOCABULARY, SEQ = 2048, 8192, 8, 32_000, 2048
IN_BLOCKS = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * INNER)  # the weights of their linear layers
PARAMETERS = IN_BLOCKS + 2 * VOCABULARY * WIDTH + (2 * LAYERS + 1) * WIDTH
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 16,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 65_536,
    "dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("job") / "config.json"
    path.write_text(json.dumps(CONFIG))
    return path


@pytest.fixture(scope="module")
def job(model):
    def predict(**changes):
        return forerun.predict(model, **{"device": "h100", "mode": "train", "seq": SEQ, "batch": 4} | changes)

    return predict


def latency(answer):
    return answer.costs["latency_ms"].value


def state_bytes(answer):
    """For each parameter, what a GPU holds in the optimiser's step, when no activation is left."""
    parts = ("weights", "gradients", "optimizer")
    trace = answer._chart_data.trace
    return sum(int(trace.held_bytes(part)[-1]) for part in parts) / PARAMETERS


def test_a_jobs_totals_follow_from_its_step(forerun_cli, model):
    flags = f"--device h100 --mode train --devices 16 --sharding fsdp --seq {SEQ} --batch 4 --accumulate 4"
    answer = forerun_cli("predict", model, *flags.split(), "--tokens", "1B", "--price-per-hour", 2.5, "--json").json
    costs, job = answer["costs"], answer["job"]
    tokens = 16 * 4 * 4 * SEQ
    assert (job["global_batch"], job["steps"], job["nodes"]) == (256, -(-(10**9) // tokens), 2)
    assert sum(job["split_ms"].values()) == pytest.approx(costs["latency_ms"]["value"])
    assert answer["throughput"]["tokens_per_s"] == pytest.approx(1e3 * tokens / costs["latency_ms"]["value"])
    for end in ("value", "low", "high"):
        assert costs["hours"][end] == pytest.approx(job["steps"] * costs["latency_ms"][end] / 3.6e6)
        assert costs["price"][end] == pytest.approx(costs["hours"][end] * 16 * 2.5)
    assert costs["energy_kwh"]["value"] == pytest.approx(costs["hours"]["value"] * 16 * costs["power_w"]["value"] / 1e3)
    flops = 6 * (IN_BLOCKS + VOCABULARY * WIDTH) + 6 * LAYERS * WIDTH * SEQ  # a token's, with causal attention
    assert costs["mfu"]["value"] == pytest.approx(
        flops * answer["throughput"]["tokens_per_s"] / 16 / 989.4e12, rel=1e-3
    )
    assert costs["mfu"]["low"] < costs["mfu"]["value"] < costs["mfu"]["high"] < 0.7
    assert any("400 GB/s each way" in each for each in answer["assumptions"])


@pytest.mark.parametrize(
    ("budget", "is_met"),
    [
        ("hours<100", True),
        ("hours<0.01", False),
        ("price.high<1000", True),
        ("mfu>90%", False),
        ("energy_kwh<50", True),
        ("host_memory<1GiB", False),
        ("host_memory_gib<100", True),
    ],
)
def test_each_of_a_jobs_figures_can_be_required(forerun_cli, model, budget, is_met):
    flags = f"--device h100 --mode train --seq {SEQ} --batch 4 --offload optimizer --tokens 1e8 --price-per-hour 2"
    assert forerun_cli("predict", model, *flags.split(), "--require", budget).status == (0 if is_met else 3)


def test_the_optimiser_steps_once_however_many_passes_there_are(job):
    one, eight = job(), job(accumulate=8)
    assert eight.split_ms["optimizer"] == pytest.approx(one.split_ms["optimizer"])
    assert 8 < eight.split_ms["compute"] / one.split_ms["compute"] < 8.2  # the gradients are added up too
    assert eight.costs["allocated_bytes"].value - one.costs["allocated_bytes"].value == pytest.approx(
        2 * PARAMETERS, rel=0.1
    )
    assert eight.workload.flops == 8 * one.workload.flops


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 2 + 2 + 4),
        ({"optimizer": "adamw-8bit"}, 2 + 2 + 2.03),
        ({"precision": "amp-bf16"}, 16),
        ({"precision": "amp-bf16", "devices": 8}, 16 + 4),  # with DDP's buckets
        ({"precision": "amp-bf16", "devices": 8, "sharding": "zero1"}, 4 + 12 / 8),
        ({"precision": "amp-bf16", "devices": 8, "sharding": "zero3"}, 16 / 8),
        ({"runtime": "megatron", "devices": 8}, 18),
        ({"runtime": "megatron", "devices": 8, "sharding": "zero1"}, 6 + 12 / 8),
        ({"runtime": "megatron", "tensor_parallel": 4}, 18 / 4),
        ({"offload": "optimizer"}, 2),
        ({"offload": "weights"}, 0),
    ],
)
def test_a_gpu_holds_the_bytes_a_parameter_that_its_recipe_is_known_for(job, changes, expected):
    assert state_bytes(job(**changes)) == pytest.approx(expected, abs=0.02)


def test_zero_2_keeps_the_whole_weights_and_so_gathers_them_once(job):
    zero2, fsdp = (job(devices=16, sharding=sharding, network_gb_s=5) for sharding in ("zero2", "fsdp"))
    assert zero2.memory.split_bytes["weights"] > 2 * PARAMETERS > 2 * fsdp.memory.split_bytes["weights"]
    assert zero2.split_ms["communication"] < 0.8 * fsdp.split_ms["communication"]


def test_offloading_reports_the_hosts_memory_and_takes_its_time(job):
    plain, offloaded = job(precision="amp-bf16"), job(precision="amp-bf16", offload="optimizer")
    assert offloaded.costs["host_memory_bytes"].value == pytest.approx(16 * PARAMETERS, rel=1e-3)
    assert "host_memory_bytes" not in plain.costs
    assert latency(offloaded) > 3 * latency(plain)
    assert offloaded.costs["power_w"].value < 0.6 * plain.costs["power_w"].value  # it mostly waits


def test_a_fused_loss_saves_the_logits_and_no_flops(job):
    plain, fused = job(checkpointing=True, batch=16), job(checkpointing=True, batch=16, loss="fused")
    saved_bytes = plain.costs["allocated_bytes"].value - fused.costs["allocated_bytes"].value
    assert saved_bytes > 8 * 16 * SEQ * VOCABULARY
    assert fused.workload.flops == plain.workload.flops
    assert latency(fused) < latency(plain)


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_narrows_the_blocks_weights_and_pays_to_widen_them(job, bits):
    lora, qlora = (job(lora_rank=8, batch=1, seq=256, weight_bits=each) for each in (None, bits))
    saved_bytes = lora.memory.split_bytes["weights"] - qlora.memory.split_bytes["weights"]
    assert saved_bytes == pytest.approx(IN_BLOCKS * (16 - bits) / 8, rel=0.03)
    assert latency(qlora) > 1.1 * latency(lora)
    assert qlora.verdict == "fits"


def test_a_quantised_checkpoint_trains_as_qlora_with_no_flag(job, tmp_path):
    declared = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": declared}))
    answer = forerun.predict(tmp_path, device="h100", mode="train", seq=SEQ, batch=4, lora_rank=8)
    flagged = job(lora_rank=8, weight_bits=4)
    assert (answer.weight_bits, answer.verdict) == (4, "fits")
    for cost in ("latency_ms", "allocated_bytes"):
        assert answer.costs[cost].value == pytest.approx(flagged.costs[cost].value, rel=0.01)


def test_qlora_under_autocast_keeps_no_wide_copy_of_a_narrow_weight(job):
    answer = job(lora_rank=8, weight_bits=4, precision="amp-bf16", batch=1, seq=16)
    wide_bytes = 4 * (PARAMETERS - IN_BLOCKS)
    assert answer.memory.split_bytes["weights"] == pytest.approx(wide_bytes + IN_BLOCKS * 4.16 / 8, rel=0.01)
    assert answer.memory.split_bytes["activations"] < IN_BLOCKS


def test_flash_attention_takes_no_mask_for_a_sliding_window(tmp_path):
    windowed = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 1024}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | windowed))
    question = {"device": "a100", "mode": "train", "seq": 8192}
    masked, flash = (forerun.predict(tmp_path, attention=each, **question) for each in ("sdpa", "flash_attention_2"))
    assert flash.workload.flops < masked.workload.flops
    assert latency(flash) < latency(masked)


def test_traffic_follows_the_link_and_the_network(job):
    def exposed_share(**changes):
        answer = job(sharding="fsdp", **changes)
        return answer.split_ms["communication"] / latency(answer)

    assert exposed_share(devices=8) < 0.15 < 0.5 < exposed_share(devices=8, device="rtx4090")
    assert exposed_share(devices=16) < 0.15 < 0.5 < exposed_share(devices=16, network_gb_s=1.25)
    assert exposed_share(devices=16, network_gb_s=1.25, devices_per_node=16) < 0.15


def test_eight_pcie_cards_do_not_rank_as_the_cheapest_for_fsdp(model):
    prices = {"rtx4090": 0.4, "h100": 2.5}
    question = {"mode": "train", "seq": SEQ, "devices": 8, "sharding": "fsdp", "tokens": "1B"}
    found = forerun.compare(model, device=list(prices), price_per_hour=prices, **question)
    assert found.best.device == "h100-sxm"
    assert "Job's price" in str(found)


def test_a_vision_model_scales_under_ddp_and_counts_its_job_in_samples():
    question = {"device": "a100", "mode": "train", "batch": 256, "precision": "amp-fp16", "samples": "1.28M"}
    one, eight = (forerun.predict("timm:resnet18", devices=devices, **question) for devices in (1, 8))
    assert 7 < one.costs["hours"].value / eight.costs["hours"].value < 8
    assert (eight.settings["sharding"], eight.steps) == ("ddp", 625)
    with pytest.raises(forerun.ForerunError, match="Give the job's size with --samples"):
        forerun.predict("timm:resnet18", **question | {"samples": None, "tokens": "1B"})


def test_a_pipelines_bubble_shrinks_with_its_passes_and_its_first_stage_holds_most(job):
    few, many = (job(runtime="megatron", pipeline_parallel=4, accumulate=passes, loss="fused") for passes in (4, 64))
    assert few.settings["devices"] == 4
    assert 0.3 < few.split_ms["bubble"] / latency(few) < 3 / 7
    assert many.split_ms["bubble"] == pytest.approx(few.split_ms["bubble"], rel=0.05)
    first, second, third, _ = many.memory.stage_bytes
    assert many.costs["memory_bytes"].value == first > second > third


def test_tensor_parallelism_is_quicker_within_a_node_than_across_two(job):
    one, within, across = (
        job(batch=16, tensor_parallel=size, devices_per_node=per_node) for size, per_node in ((1, 8), (4, 8), (4, 2))
    )
    assert latency(one) / 4 < latency(within) < latency(one) / 2
    assert across.split_ms["communication"] > within.split_ms["communication"]
    assert within.workload.flops == one.workload.flops


def test_fp8_trains_the_blocks_products_quicker_and_keeps_master_weights(job):
    bf16, fp8 = (job(batch=16, precision=precision, devices=8, sharding="fsdp") for precision in ("amp-bf16", "fp8"))
    assert 0.6 < latency(fp8) / latency(bf16) < 1
    assert state_bytes(fp8) == pytest.approx(state_bytes(bf16))


def test_a_scorer_gives_a_jobs_latency(job, model):
    question = {"mode": "train", "seq": SEQ, "batch": 4, "devices": 8, "accumulate": 2}
    assert forerun.Scorer(device="h100", **question).score([model]) == [job(**question).costs["latency_ms"]]


@pytest.mark.parametrize("precision", ["bf16", "amp-bf16"])
def test_a_saved_graph_answers_for_any_layout(job, model, tmp_path, precision):
    saved = forerun.capture(
        model, out=tmp_path / "m", mode="train", seq=SEQ, batch=4, precision=precision, device="h100"
    )
    question = {
        "mode": "train",
        "devices": 16,
        "tensor_parallel": 2,
        "sharding": "fsdp",
        "optimizer": "adamw-8bit",
        "loss": "fused",
    }
    answer = forerun.predict(saved, device="h100", precision=precision, **question)
    expected = job(precision=precision, **question)
    assert answer.memory.split_bytes["weights"] == pytest.approx(expected.memory.split_bytes["weights"], rel=0.02)
    assert latency(answer) == pytest.approx(latency(expected), rel=1e-6 if precision == "bf16" else 0.25)
    assert any("autocast's casts" in each for each in answer.warnings) == (precision == "amp-bf16")
    with pytest.raises(forerun.ForerunError, match="does not record --tensor-parallel"):
        forerun.capture(model, out=tmp_path / "other", mode="train", tensor_parallel=2)


def test_autocasts_graph_holds_the_sharded_step_in_its_interval_and_names_the_exact_way(job, model, tmp_path):
    question = {"mode": "train", "device": "h100", "devices": 8, "sharding": "zero1", "precision": "amp-bf16"}
    captured = {"mode": "train", "device": "h100", "seq": SEQ, "batch": 4}
    autocast = forerun.capture(model, out=tmp_path / "autocast", precision="amp-bf16", **captured)
    narrow = forerun.capture(model, out=tmp_path / "narrow", precision="bf16", **captured)
    expected_ms = latency(job(**question))
    cost = forerun.predict(autocast, **question).costs["latency_ms"]
    assert cost.low < expected_ms < cost.value and cost.basis == "extrapolated"
    assert latency(forerun.predict(narrow, **question)) == pytest.approx(expected_ms)


def test_a_saved_graph_refuses_what_its_model_does(model, tmp_path):
    saved = forerun.capture(model, out=tmp_path / "m", mode="train", weight_bits=4, lora_rank=8, device="h100")
    with pytest.raises(forerun.ForerunError, match="needs 16-bit activations"):
        forerun.predict(saved, device="h100", mode="train", precision="fp8")


def test_ddp_on_many_nodes_pays_for_a_trees_hops_and_not_a_rings(job):
    # From 8 nodes to 512, each GPU sends 1.6% more bytes.
    few, many = (job(batch=1, devices=count).split_ms["communication"] for count in (64, 4096))
    assert few < many < 2 * few


@pytest.mark.parametrize("layout", [{"tensor_parallel": 2}, {"pipeline_parallel": 2, "accumulate": 8}])
def test_model_parallelism_in_plain_pytorch_is_extrapolated(job, layout):
    assert job(device="a100", devices=2).costs["latency_ms"].basis == "learned"
    answer = job(device="a100", **layout)
    assert answer.costs["latency_ms"].basis == "extrapolated"
    assert any("only under --runtime megatron" in each for each in answer.warnings)


def test_the_8_bit_optimiser_is_no_quicker_than_its_traffic(job):
    answer = job(device="l4", precision="amp-bf16", optimizer="adamw-8bit")
    # It reads a float32 gradient, and rewrites a float32 weight and two moments of a byte.
    assert answer.split_ms["optimizer"] > 1e3 * PARAMETERS * (4 + 2 * 4 + 2 * 2) / 300e9
    with pytest.raises(forerun.ForerunError, match="adamw-8bit is modelled only on GPUs"):
        job(device="jetson-orin-nano-a78", precision="fp32", optimizer="adamw-8bit")


def test_boards_train_together_over_a_network(job):
    answer = job(device="jetson-agx-orin-64gb", devices=2, network_gb_s=0.125)
    assert answer.layout.nodes == 2
    assert answer.split_ms["communication"] + answer.split_ms["compute"] > 1e3 * 2 * PARAMETERS / 0.125e9
    with pytest.raises(forerun.ForerunError, match="Leave out --devices-per-node"):
        job(device="jetson-agx-orin-64gb", devices=2, devices_per_node=2)


def test_fp8_is_refused_where_no_layer_would_run_in_it():
    with pytest.raises(forerun.ForerunError, match="fp8 needs linear layers in numbered blocks"):
        forerun.predict(
            nn.Sequential(nn.Conv2d(8, 8, 3)), meta(2, 8, 9, 9), device="h100", mode="train", precision="fp8"
        )


def test_a_jobs_size_leaves_its_step_to_a_users_predictor():
    predictor = Path(__file__).parents[1] / "formats" / "v3" / "mlp"
    question = {"device": "t4", "mode": "train", "batch": 4096, "predictor": predictor}
    plain, sized, leaner = (
        forerun.predict("chain:mlp(widths=4096x4096x10)", **question, **more).costs
        for more in ({}, {"samples": 10**6}, {"optimizer": "adamw-8bit"})
    )
    assert {name: sized[name] for name in plain} == plain
    # It learned memory from plain steps, which says nothing of another optimiser's.
    assert (
        leaner["memory_bytes"]
        == forerun.predict(
            "chain:mlp(widths=4096x4096x10)", **question | {"predictor": None}, optimizer="adamw-8bit"
        ).costs["memory_bytes"]
    )


def test_mfu_counts_no_backward_for_a_frozen_backbone():
    width, batch = 4096, 8192
    backbone = nn.Sequential(*(nn.Linear(width, width, bias=False, device="meta") for _ in range(4)))
    network = nn.Sequential(backbone.requires_grad_(False), nn.Linear(width, 8, bias=False, device="meta"))
    answer = forerun.predict(network, meta(batch, width), device="a100", mode="train", precision="bf16")
    flops = 2 * batch * width * (4 * width + 2 * 8)
    assert answer.costs["mfu"].value == pytest.approx(flops / (312e9 * latency(answer)))


def test_mfu_counts_once_what_every_share_of_a_layer_repeats():
    whole, shared = (
        forerun.predict("torchvision:vgg11", device="h100", mode="train", batch=64, tensor_parallel=count)
        for count in (1, 4)
    )
    at_peak_ms = whole.costs["mfu"].value * latency(whole)
    assert 4 * shared.costs["mfu"].value * latency(shared) == pytest.approx(at_peak_ms, rel=0.01)


def test_the_plot_draws_each_stages_timeline(job, tmp_path):
    job(pipeline_parallel=2, devices=4, accumulate=64).plot(tmp_path / "job.svg")
    text = ElementTree.canonicalize(from_file=tmp_path / "job.svg", with_comments=True)
    assert all(
        words in text for words in ("stage 2", "pipeline bubble", "of the 64 passes drawn", "Memory over the step")
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"devices": 12, "tensor_parallel": 8}, "Use --devices 8 or 16, or --tensor-parallel 6 or 12"),
        ({"devices": 8, "tensor_parallel": 2, "pipeline_parallel": 3}, "6 or 12, or --pipeline-parallel 2 or 4"),
        ({"tensor_parallel": 6}, "the model's 16 attention heads. Use 4 or 8"),
        ({"pipeline_parallel": 3}, "the model's 8 layers. Use 2 or 4"),
        ({"weight_bits": 4}, "For QLoRA, add --lora-rank"),
        ({"tokens": "1B", "samples": 5}, "Leave one out"),
        ({"tokens": "lots"}, "like 50000, 1.5B or 1e9"),
        ({"tokens": 0.5}, "Give a whole number"),
        ({"network_gb_s": 0}, "400 Gbit/s is 50"),
        ({"offload": "optimizer", "optimizer": "adamw-8bit"}, "the host run the optimiser"),
        ({"offload": "weights", "device": "jetson-agx-orin-64gb"}, "shares the host's memory"),
        ({"runtime": "megatron", "precision": "fp32"}, "in 16 bits"),
        ({"runtime": "megatron", "mode": "infer"}, "is a trainer"),
        ({"attention": "flash_attention_2", "device": "t4", "precision": "fp16"}, "does not run on t4"),
        ({"precision": "fp8", "device": "a100"}, "fp8"),
        ({"accumulate": 2, "mode": "infer"}, "only applies to a training step"),
    ],
)
def test_what_cannot_run_is_refused_with_the_nearest_that_can(job, changes, message):
    with pytest.raises(forerun.ForerunError, match=message):
        job(**changes)


def test_a_job_cannot_be_measured_as_if_it_were_one_pass():
    with pytest.raises(forerun.ForerunError, match="Leave out --accumulate"):
        forerun.measure(nn.Linear(4, 4), torch.zeros(2, 4), device="cpu", mode="train", accumulate=2)


@pytest.mark.parametrize("written", ["1.5B", "1.5e9", "1,500,000,000", "1500 m", 1.5e9, 1_500_000_000])
def test_a_jobs_size_is_read_as_people_write_it(written):
    assert Settings.parse({"mode": "train", "tokens": written}).tokens == 1_500_000_000


def test_fit_gives_remedies_for_the_batch_that_was_asked_about(forerun_cli, model):
    question = ("--device", "rtx3060", "--mode", "train", "--seq", 4096, "--batch", 8)
    found = forerun.fit(model, device="rtx3060", mode="train", seq=4096, batch=8)
    assert (found.asked, found.prediction.fits) == (8, False)
    alone = {"--loss fused", "--batch 1 --accumulate 8", "--offload optimizer", "--weight-bits 4 --lora-rank 16"}
    assert alone <= {remedy.flags for remedy in found.remedies}
    fitting = [remedy for remedy in found.remedies if remedy.verdict == "fits"]
    assert len(fitting[0].change) > 2 and any("devices" in remedy.change for remedy in fitting)
    for remedy in fitting:
        answer = forerun_cli("predict", model, *question, *shlex.split(remedy.flags), "--json").json
        assert (answer["verdict"], answer["job"]["global_batch"] / answer["job"]["replicas"]) == ("fits", 8)
        assert answer["throughput"]["samples_per_s"] == pytest.approx(remedy.samples_per_s.value)
    offloading = next(remedy for remedy in found.remedies if remedy.flags == "--offload optimizer")
    assert offloading.host_memory_bytes.value == pytest.approx(8 * PARAMETERS, rel=0.01)
    assert "Host's memory" in str(found)


def test_fit_says_so_when_the_batch_that_was_asked_about_fits():
    found = forerun.fit(nn.Linear(1024, 1024), meta(2, 1024), device="t4", mode="train", batch=8)
    assert str(found).startswith(f"--batch 8 fits.\nThe largest batch that fits t4 is {found.largest:,}.")
    assert found.prediction.settings["batch"] == 8 and not found.remedies


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    tensor_parallel=st.sampled_from([1, 2, 8]),
    stages=st.sampled_from([1, 2, 8]),
    replicas=st.sampled_from([1, 3, 64]),
    passes=st.integers(1, 40),
    sharding=st.sampled_from(["ddp", "zero1", "zero2", "fsdp"]),
    offload=st.sampled_from([None, "optimizer", "weights"]),
    runtime=st.sampled_from(["eager", "compiled", "megatron"]),
)
def test_any_layout_has_a_sound_answer(job, tensor_parallel, stages, replicas, passes, sharding, offload, runtime):
    layout = {"tensor_parallel": tensor_parallel, "pipeline_parallel": stages, "accumulate": passes}
    devices = tensor_parallel * stages * replicas
    answer = job(devices=devices, sharding=sharding, offload=offload, runtime=runtime, **layout)
    assert all(cost.low <= cost.value <= cost.high for cost in answer.costs.values())
    assert min(answer.split_ms.values()) >= 0
    assert sum(answer.split_ms.values()) == pytest.approx(latency(answer))
    assert sum(layer.latency_ms for layer in answer.layers) == pytest.approx(latency(answer))
    assert sum(answer.time_shares.values()) == pytest.approx(1)
    assert 0 < answer.costs["mfu"].value < 0.7
    assert sum(answer.memory.split_bytes.values()) == answer.costs["memory_bytes"].value


def test_a_megatron_style_trainer_runs_a_norm_as_one_kernel(model):
    def launches(runtime):
        query, settings = build_query(model, None, "h100", None, {"mode": "train", "seq": SEQ, "runtime": runtime})
        captured = query.capture(settings)
        ops = [captured.graph.ops[position] for position in captured.launches.op_of]
        return sum(op.phase == "forward" and op.module == "model.layers.1.post_attention_layernorm" for op in ops)

    assert launches("megatron") == 1 < launches("eager")


def test_all_linear_adapts_the_layers_of_gpt_2(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["gpt2"]))
    answer = forerun.predict(tmp_path, device="a100", mode="train", seq=16, lora_rank=2, lora_targets="all-linear")
    assert answer.workload.trainable_parameters == 2 * 2 * 64 * (1 + 3 + 1 + 1 + 1 + 4 + 4 + 1)
