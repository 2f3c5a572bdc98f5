"""The GPUMemNet and fms-acceleration importers. The readings here are made up, and live only in temporary folders."""

import csv
from collections import Counter

import openpyxl
import pytest

from forerun.data.dataset import Dataset
from forerun.data.importers import fms, gpumemnet

MIB = 2**20
COLUMNS = ["Filename", "Activations-Params", "Activation Function", "Total Parameters", "Batch Size"]
COLUMNS += ["Max GPU Memory (MiB)", "Avg SMACT", "Avg SMOCC"]
MLP_LAYERS = [
    ("linear", 20, 820),
    ("batch_normalization", 20, 40),
    ("GELU", 20, 0),
    ("linear", 5, 105),
    ("Softmax", 5, 0),
]
CNN_LAYERS = [("conv2d", 800, 224), ("ReLU", 800, 0), ("dropout", 800, 0), ("linear", 5, 45)]
MLP_NAME = "input:40_output:5_depth:1_arch:pyramid_batch:7.out"
CNN_NAME = "input_channels:3_num_classes:5_depth:1_arch:{}_base_filters:8_batch:{}_input_size:10_act:relu.out"
FMS_COLUMNS = "framework_config,num_gpus,model_name_or_path,per_device_train_batch_size,torch_dtype,peft_method,r,"
FMS_COLUMNS += "target_modules,mem_nvidia_mem_reserved,mem_peak_torch_mem_alloc_in_bytes,train_runtime"


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def imported(forerun_cli, source, folder):
    assert forerun_cli("data", "import", source, "--from", folder, "--json").json["added"]
    assert forerun_cli("data", "import", source, "--from", folder, "--json").json["added"] == 0
    return sorted(Dataset.find(source).rows(), key=lambda row: (row.settings.batch or 0, row.model))


def test_a_layer_list_becomes_the_network_that_it_describes(forerun_cli, tmp_path):
    rows = [
        [MLP_NAME, MLP_LAYERS, "GELU", 965, 7, 1500, 0.25, -1],
        [MLP_NAME, MLP_LAYERS, "GELU", 999, 8, 1500, 0.25, 0.1],
        [MLP_NAME, MLP_LAYERS, "GELU", 965, 9, "lots", 0.25, 0.1],
    ]
    write_csv(tmp_path / "Datasets/MLP/mlp_data_step2.csv", [COLUMNS, *rows])
    unreadable, exact, changed = imported(forerun_cli, "gpumemnet", tmp_path)
    assert exact.model == "chain:mlp(widths=40x20x5,activation=gelu,batch_norm=1,dropout=0,softmax=1)"
    assert (exact.group, exact.device, exact.settings.optimizer) == ("mlp-pyramid", "a100-sxm-40gb", "adam")
    assert exact.costs == {"memory_bytes": 1500 * MIB, "sm_activity": 0.25}
    assert [row.rebuild for row in (exact, changed, unreadable)] == ["exact", "model_changed", "unreadable"]
    assert "line 4" in unreadable.note


def test_a_run_that_was_out_of_memory_keeps_its_graph_and_has_no_cost(forerun_cli, tmp_path):
    branching = [CNN_LAYERS[0], ("conv2d", 800, 800), CNN_LAYERS[-1]]
    rows = [
        [CNN_NAME.format("uniform", 2), CNN_LAYERS, "ReLU", 269, 2, 39000, 0.5, 0.1, "OOM_CRASH"],
        [CNN_NAME.format("dense", 3), branching, "ReLU", 1069, 3, 2000, 0.5, 0.1, "SUCCESSFUL"],
        [CNN_NAME.format("uniform", 4), [], "ReLU", 0, 4, 2000, 0.5, 0.1, "SUCCESSFUL"],
    ]
    write_csv(tmp_path / "cnn_data_step1.csv", [[*COLUMNS, "Status"], *rows])
    crashed, *others = imported(forerun_cli, "gpumemnet", tmp_path)
    assert (crashed.status, crashed.costs, crashed.details) == ("out_of_memory", {}, {"reached_bytes": 39000 * MIB})
    assert Dataset.find("gpumemnet").graph(crashed.graph_hash).step.parameters == 269
    assert [row.rebuild for row in others] == ["not_described"] * 2


def test_timm_readings_that_cannot_be_whole_runs_are_set_aside(forerun_cli, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Filename", "Batch Size", "Max GPU Memory (MiB)", "Last Numeric Value"])
    for batch, reading, estimate in ((8, 2000, 300), (16, 2500, 600), (32, 1900, 1200), (64, 9000, 38000)):
        book.active.append([f"test_resnet_{batch}.out", batch, reading, estimate])
    (tmp_path / "Related_works/FakeTensor").mkdir(parents=True)
    book.save(tmp_path / "Related_works/FakeTensor/fake_tensor.xlsx")
    rows = imported(forerun_cli, "gpumemnet", tmp_path)
    assert [row.status for row in rows] == ["ok", "ok", "failed", "failed"]
    assert {(row.model, row.group) for row in rows} == {("timm:test_resnet", "resnet")}
    assert "less than a smaller batch" in rows[2].note and "near the card's size" in rows[3].note


def test_a_real_models_name_carries_down_the_rows(tmp_path):
    rows = [["", "batch_size", "Actual GPU memory"], ["vgg16", 1, 9], ["", 2, 10], ["BERT_base", 3, 11], ["x", 4, 12]]
    write_csv(tmp_path / "data.csv", rows)
    vgg, again, bert, unknown = (line.row for line in gpumemnet._real_models(tmp_path / "data.csv"))
    assert (vgg.model, again.model, again.group) == ("torchvision:vgg16", "torchvision:vgg16", "real-vgg16")
    assert (again.costs, bert.settings.seq, unknown.rebuild) == ({"memory_bytes": 10 * MIB}, 512, "unreadable")


def test_runs_with_pytorchs_own_kernels_are_fine_tuning_rows(forerun_cli, tmp_path):
    model = "bigcode/gpt_bigcode-santacoder"
    rows = [
        ["none", 1, model, "many", "bfloat16", "", "", "", 900, 1, 5.5],  # the next lines still get their config
        ["none", 1, model, 1, "bfloat16", "LoRA", 16, "c_attn c_proj", 900.0, 123456, 5.5],
        ["none", 1, model, 2, "bfloat16", "", "", "", 81000, "", ""],
        ["none", 1, "someone/unlisted", 3, "bfloat16", "", "", "", 900, 1, 5.5],
        ["none", 2, model, 4, "bfloat16", "", "", "", 900, 1, 5.5],
        ["foak-fast-kernels", 1, model, 5, "bfloat16", "", "", "", 900, 1, 5.5],
    ]
    write_csv(tmp_path / "scripts/benchmarks/refs/a100_80gb.csv", [FMS_COLUMNS.split(","), *rows])
    faulty, lora, failed, unlisted, sharded = imported(forerun_cli, "fms-acceleration", tmp_path)
    assert (lora.settings.seq, lora.settings.lora_targets, lora.settings.checkpointing) == (2048, "c_attn,c_proj", True)
    assert lora.costs == {"allocated_bytes": 123456, "memory_bytes": 900 * MIB} and lora.is_usable
    assert (failed.status, unlisted.rebuild, faulty.rebuild) == ("out_of_memory", "unknown_model", "unreadable")
    assert sharded.is_usable and (sharded.settings.devices, sharded.settings.sharding) == (2, "fsdp")


@pytest.mark.parametrize("source", ["gpumemnet", "fms-acceleration"])
def test_a_folder_that_is_no_clone_is_refused(forerun_cli, tmp_path, source):
    assert "Give a clone of" in forerun_cli("data", "import", source, "--from", tmp_path).error


def test_the_public_files_are_read_whole(shared):
    def outcomes(lines):
        return Counter(line.row.status if line.row.rebuild == "exact" else line.row.rebuild for line in lines)

    folder = shared("gpumemnet")
    assert outcomes(gpumemnet._generated("mlp", folder / "Datasets/MLP/mlp_data_step2.csv")) == {"ok": 3000}
    cnns = outcomes(gpumemnet._generated("cnn", folder / "cnn_data_step1.csv"))
    assert cnns == {"ok": 1084, "out_of_memory": 384, "not_described": 593}
    assert outcomes(gpumemnet._real_models(folder / "Results_plotter_for_paper/data.csv")) == {"ok": 18}
    tuned = list(fms._read_file(shared("fms-acceleration") / "scripts/benchmarks/refs/a100_80gb.csv"))
    assert outcomes(line for line in tuned if line.row.run == "a100_80gb") == {"ok": 6, "out_of_memory": 8}
    assert outcomes(tuned) == {"ok": 41, "out_of_memory": 21, "model_changed": 12}
