"""The importers of training jobs. The figures here are made up, and live only in temporary folders."""

import csv
from collections import Counter
from dataclasses import replace

import pytest

from forerun.data.dataset import Dataset
from forerun.data.importers import finetune_tables, fms, import_source, llm_foundry, vtrain
from forerun.data.measurement import Measurement
from forerun.errors import ForerunError
from forerun.train.data.rows import each_row, load_recipe_rows
from forerun.train.recipe import Recipe
from forerun.workloads.core.settings import Settings

VTRAIN = "\ufeff# GPUs,global batch,micro batch,hidden size,attention heads,# layers,sequence length,"
VTRAIN += "tensor parallelism,data parallelism,pipeline parallelism,iteration time (ms)"
FOUNDRY = "model,seq_len_tokens,gpus,gpu,micro_batch,grad_accum,global_batch,tokens_per_s,precision,"
FOUNDRY += "sharding_strategy,activation_checkpointing,activation_cpu_offload,num_params"
FOUNDRY_HEADINGS = "Model|SeqLen (T)|# GPUs|GPU|MicroBatchSize|GradAccum|GlobalBatchSize|Throughput (T/s)|Precision|"
FOUNDRY_HEADINGS += "Sharding Strategy|Activation Checkpointing|Activation CPUOffload|NumParams"
TINY_PARAMETERS = 100 * 32 + 16 * 32 + (12 * 32**2 + 13 * 32) + 2 * 32
FMS = "framework_config,num_gpus,model_name_or_path,per_device_train_batch_size,torch_dtype,peft_method,r,"
FMS += "target_modules,mem_nvidia_mem_reserved,mem_peak_torch_mem_alloc_in_bytes,train_runtime,train_tokens_per_second"
MISTRAL = "mistralai/Mistral-7B-v0.1"


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def imported(source, folder):
    dataset = Dataset(folder / "dataset")
    assert import_source(source, str(folder), dataset) > 0
    assert import_source(source, str(folder), dataset) == 0
    return dataset, list(dataset.rows())


def test_vtrains_runs_share_one_gpus_graph(tmp_path):
    write(tmp_path / "data/ground_truth_single.csv", VTRAIN, "2,4,2,32,2,2,16,1,2,1,50.5")
    write(tmp_path / "data/ground_truth_multi.csv", VTRAIN, "16,24,2,32,2,2,16,2,4,2,70")
    _, rows = imported("vtrain", tmp_path)
    multi, single = sorted(rows, key=lambda row: row.run)
    assert (single.run, single.group, single.costs) == ("single", "gpt-32x2", {"latency_ms": 50.5})
    assert single.settings.beyond_plain_step() == ["--sharding", "--devices", "--runtime megatron"]
    layout = multi.settings.layout
    assert (layout.devices, layout.tensor_parallel, layout.stages, layout.passes) == (16, 2, 2, 3)
    assert (multi.settings.batch, multi.settings.network_gb_s) == (2, 100)
    assert multi.is_usable and multi.graph_hash == single.graph_hash


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("4,4,2,32,2,2,16,1,2,1,50", "take 2 GPUs"),
        ("2,6,2,32,2,2,16,1,2,1,50", "no multiple"),
        ("2,4,0,32,2,2,16,1,2,1,50", "above zero"),
        ("2,4,2,32,2,2,16,1,2,1,", "iteration_time_ms"),
    ],
)
def test_a_faulty_line_of_vtrain_is_kept_as_unreadable(tmp_path, line, cause):
    write(tmp_path / "ground_truth_single.csv", VTRAIN, line)
    _, (row,) = imported("vtrain", tmp_path)
    assert row.rebuild == "unreadable" and cause in row.note


def test_llm_foundrys_models_are_checked_by_their_parameters(tmp_path):
    write(tmp_path / "models.csv", "model,d_model,n_heads,n_layers,expansion_ratio,vocab_size", "1m,32,2,1,4,100")
    write(
        tmp_path / "train.csv",
        FOUNDRY,
        f"1m,16,16,a100_40gb,1,2,32,1024,bf16,SHARD_GRAD_OP,True,False,{TINY_PARAMETERS}",
        f"1m,16,16,h100_80gb,2,1,32,2048,amp_fp8,FULL_SHARD,False,False,{TINY_PARAMETERS}",
        "1m,16,8,a100_80gb,3,1,24,2048,amp_bf16,FULL_SHARD,False,False,999",
        "1m,16,8,a100_80gb,4,2,40,2048,amp_bf16,FULL_SHARD,False,False,999",
        "1m,16,8,a100_80gb,5,1,40,2048,amp_bf16,FULL_SHARD,False,True,999",
        "2m,16,8,a100_80gb,6,1,48,2048,amp_bf16,FULL_SHARD,False,False,999",
        "1m,16,8,tpu,7,1,56,2048,amp_bf16,FULL_SHARD,False,False,999",
    )
    _, rows = imported("llm-foundry", tmp_path)
    a100, h100, *others = sorted(rows, key=lambda row: row.settings.batch or 99)
    assert a100.is_usable and (a100.device, a100.group, a100.costs) == ("a100-sxm-40gb", "mpt-1m", {"latency_ms": 500})
    assert (a100.settings.sharding, a100.settings.accumulate, a100.settings.network_gb_s) == ("zero2", 2, 200)
    assert h100.is_usable and h100.costs == {"latency_ms": 250}
    assert (h100.settings.precision, h100.settings.accumulate, h100.settings.network_gb_s) == ("fp8", None, None)
    reasons = ["model_changed", "not_described", "not_described", "unknown_model", "unreadable"]
    assert [row.rebuild for row in others] == reasons


def test_llm_foundrys_readme_gives_the_same_rows_as_a_csv(tmp_path):
    line = "7b,512,8,a100_80gb,2,1,16,4096,amp_bf16,FULL_SHARD,False,False,5"
    write(tmp_path / "copy/train.csv", FOUNDRY, line)
    table = [f"| {FOUNDRY_HEADINGS} | MFU |", "| --- " * 14 + "|", f"|  {line.replace(',', ' | ')} | 1 |"]
    readme = tmp_path / "scripts/train/benchmarking/README.md"
    write(readme, "# Runs", "| a | b |", "| 1 | 2 |", "", *table, "", "## More", *table[:2], "| 7b | 512 |")
    whole, cut = llm_foundry._read_folder(tmp_path)
    assert [whole] == list(llm_foundry._read_folder(tmp_path / "copy"))
    assert (whole.row.costs, whole.config["n_embd"], whole.config["n_positions"]) == ({"latency_ms": 2000}, 4096, 512)
    assert cut.row.note == "line 12: it has 2 cells, not 14"
    write(readme, "# Runs")
    with pytest.raises(ForerunError, match="has no table with the headings"):
        llm_foundry._read_folder(tmp_path)


def fms_rows(tmp_path, *lines):
    return [line.row for line in fms._read_file(write(tmp_path / "a100_80gb.csv", FMS, *lines))]


def test_a_plain_fine_tuning_run_keeps_its_id_and_gains_a_row_for_its_time(tmp_path):
    memory, time = fms_rows(tmp_path, f"none,1,{MISTRAL},2,bfloat16,,,,900,5000,7,4096")
    settings = Settings(mode="train", checkpointing=True, stack="torch-2.4.1", batch=2, seq=4096, precision="bf16")
    stored = Measurement("fms-acceleration", "a100_80gb", f"hf:{MISTRAL}", "a100-sxm-80gb", settings, "")
    assert memory.sample_id == stored.sample_id
    assert memory.costs == {"allocated_bytes": 5000, "memory_bytes": 900 * 2**20}
    assert (time.run, time.costs) == ("a100_80gb/none", {"latency_ms": 2000})
    assert time.settings == replace(settings, attention="flash_attention_2")


def test_sharded_and_quantised_fine_tuning_runs_are_rows(tmp_path):
    gptq, failed, experts, stopped = fms_rows(
        tmp_path,
        "accelerated-peft-autogptq,2,TheBloke/Mistral-7B-v0.1-GPTQ,2,float16,lora,16,q_proj c_attn,900,5000,7,1024",
        f"none,2,{MISTRAL},4,bfloat16,,,,81000,,,",
        "baseline-peft-bnb,1,mistralai/Mixtral-8x7B-Instruct-v0.1,2,bfloat16,lora,16,q_proj,900,5000,7,1024",
        f"accelerated-peft-bnb-foak,1,{MISTRAL},2,bfloat16,lora,16,q_proj,900,5000,7,1024",
        f"none,1,{MISTRAL},2,bfloat16,,,,900,5000,7,0",
    )
    assert (gptq.run, gptq.model, gptq.group) == ("a100_80gb/accelerated-peft-autogptq", f"hf:{MISTRAL}", "mistral-7b")
    settings = gptq.settings
    assert (settings.weight_bits, settings.sharding, settings.devices, settings.lora_targets) == (
        4,
        "fsdp",
        2,
        "q_proj",
    )
    assert gptq.costs["latency_ms"] == 8000  # its tokens a second are each GPU's
    assert (failed.status, experts.rebuild, stopped.rebuild) == ("out_of_memory", "model_changed", "unreadable")


def test_optimum_benchmarks_reports_are_read_by_their_settings(tmp_path):
    plain = {
        "model": "NousResearch/Llama-2-7b-hf",
        "experiment_name": "fp16",
        "environment.gpus": "['NVIDIA A100-SXM4-80GB']",
        "backend.version": "2.1.1+cu118",
        "backend.torch_dtype": "float16",
        "backend.use_flash_attention_2": False,
        "benchmark.training_arguments.per_device_train_batch_size": 4,
        "benchmark.dataset_shapes.sequence_length": 64,
        "training.throughput(samples/s)": 8,
    }
    gptq = plain | {"backend.peft_strategy": "lora", "backend.peft_config.r": 2, "backend.quantization_scheme": "gptq"}
    gptq |= {"backend.quantization_config.bits": 4}
    with write(tmp_path / "examples/training-llamas/artifacts/a/full_report.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, gptq)
        writer.writeheader()
        writer.writerows([plain, gptq, plain | {"model": "a/b"}, plain | {"backend.torch_dtype": "int3"}])
    full, narrow, unknown, faulty = (line.row for line in finetune_tables._read_folder(tmp_path))
    assert (full.group, full.device, full.costs) == ("llama-2-7b", "a100-sxm-80gb", {"latency_ms": 500})
    assert (full.settings.attention, full.settings.stack, full.settings.lora_rank) == ("eager", "torch-2.1.1", None)
    assert (narrow.settings.lora_rank, narrow.settings.weight_bits) == (2, 4)
    assert (unknown.rebuild, faulty.rebuild) == ("unknown_model", "unreadable")


def test_torchtunes_figures_are_usable_only_where_settings_describe_them(tmp_path):
    write(
        tmp_path / "torchtune/recipes.csv",
        "model,method,gpus,peak_memory_per_gpu,memory_unit,cpu_offload,tokens_per_s",
        "Llama 3.1 8B,QLoRA,1x 4090,2,GiB,False,4096",
        "Llama 3.1 70B,Full finetune,8x A100,3,GB,True,4096",
        "Llama 3.1 8B,Full finetune,1x 4090,2,GiB,False,4096",
        "Llama 3.1 8B,DoRA,1x 4090,2,GiB,False,4096",
    )
    techniques = ("Baseline,1,100", "+ Compile,2,8192", "+ 8-bit AdamW,3,4096", "+ Magic,1,1")
    write(tmp_path / "torchtune/techniques.csv", "technique,peak_memory_active_gib,tokens_per_s", *techniques)
    rows = [line.row for line in finetune_tables._read_folder(tmp_path)]
    assert [(row.rebuild, row.costs) for row in rows] == [
        ("exact", {"latency_ms": 1000, "allocated_bytes": 2 * 2**30}),
        ("exact", {"latency_ms": 8000, "allocated_bytes": 3 * 10**9}),
        ("not_described", {"latency_ms": 1000, "allocated_bytes": 2 * 2**30}),
        ("unreadable", {}),
        ("not_described", {"allocated_bytes": 2**30}),
        ("exact", {"latency_ms": 1000, "allocated_bytes": 2 * 2**30}),
        ("exact", {"latency_ms": 2000}),
        ("not_described", {"allocated_bytes": 3 * 2**30}),
        ("unreadable", {}),
    ]
    qlora, offloaded = (row.settings for row in rows[:2])
    assert (qlora.weight_bits, qlora.lora_rank, qlora.loss, qlora.runtime) == (4, 8, "fused", "compiled")
    assert (offloaded.devices, offloaded.sharding, offloaded.offload) == (8, "fsdp", "weights")
    assert rows[6].settings.optimizer == "adamw-8bit"


@pytest.mark.parametrize("source", ["vtrain", "llm-foundry", "finetune-tables"])
def test_a_folder_that_is_no_clone_is_refused(forerun_cli, tmp_path, source):
    assert "Give a clone of" in forerun_cli("data", "import", source, "--from", tmp_path).error


def test_additive_families_learn_no_training_job(tmp_path):
    write(tmp_path / "ground_truth_single.csv", VTRAIN, "2,4,2,32,2,2,16,1,2,1,50.5")
    dataset, (job,) = imported("vtrain", tmp_path)
    recipe = Recipe(family="trees", datasets=(str(dataset.folder),))
    with pytest.raises(ForerunError, match="learns one pass on one GPU, and every row"):
        load_recipe_rows(recipe)
    plain = replace(job, settings=job.settings.for_one_gpu(), costs={"latency_ms": 9.0})
    dataset.add([plain, replace(job, run="memory", costs={"memory_bytes": 1000})])
    assert [row.sample_id for row in each_row(load_recipe_rows(recipe))] == [plain.sample_id]
    own_trainer = Recipe(family="memory", datasets=recipe.datasets)
    assert [row.run for row in each_row(load_recipe_rows(own_trainer))] == ["memory"]


def test_the_public_files_are_read_whole(shared):
    def outcomes(lines):
        return Counter(line.row.rebuild for line in lines)

    assert outcomes(vtrain._read_file(shared("vtrain") / "data/ground_truth_single.csv")) == {"exact": 1440}
    assert outcomes(llm_foundry._read_folder(shared("llm-foundry"))).keys() == {"exact"}
    assert outcomes(finetune_tables._read_folder(shared("finetune-tables"))) == {"exact": 48, "not_described": 9}
