"""The importers of NeuSight and aiconfigurator, on small files in upstream's layout, and reading their rows."""

import hashlib
import io
import json
import tarfile
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forerun.data.dataset import Dataset
from forerun.data.importers import import_source
from forerun.data.importers.archives import unpacked
from forerun.data.importers.neusight import ROOT, read_label
from forerun.data.measurement import Measurement, Rebuild
from forerun.errors import ForerunError
from forerun.train.data.rows import rebuild_graph
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.settings import Settings
from forerun.workloads.formulas import count_flops, count_work, resolve_call

GPT = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 1}
NCCL = {"nccl_dtype": "half", "num_gpus": 4, "message_size": 256, "latency": 0.004}
ATTENTION = {
    "op_name": "generation_attention",
    "kernel_source": "vllm_flash_attn",
    "batch_size": 4,
    "isl": 1,
    "step": 63,
    "num_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "window_size": 0,
    "latency": 0.02,
    "attn_dtype": "bfloat16",
    "kv_cache_dtype": "bfloat16",
}
EXPERTS = {
    "moe_dtype": "fp8",
    "num_tokens": 16,
    "hidden_size": 2048,
    "inter_size": 768,
    "topk": 8,
    "num_experts": 128,
    "moe_tp_size": 2,
    "moe_ep_size": 1,
    "distribution": "balanced",
    "latency": 0.1,
}
GEMM = {"gemm_dtype": "bfloat16", "m": 3, "n": 64, "k": 32, "latency": 0.002}
REDUCE = {"version": "0.24.0", "allreduce_dtype": "bfloat16", "num_gpus": 4, "message_size": 8192, "latency": 0.005}


def write(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(content), path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def imported(source, folder):
    import_source(source, str(folder), dataset := Dataset.named(source))
    return dataset, {row.run: row for row in dataset.rows()}


def test_aiconfigurators_tables_become_the_engines_kernels(tmp_path):
    tables = {
        "h100_sxm/gemm/trtllm/1.3.0rc20/gemm_perf": [
            *(GEMM, GEMM | {"latency": 0.003}, GEMM | {"gemm_dtype": "nvfp4"}),
            GEMM | {"gemm_dtype": "fp8", "latency": 0.0},
        ],
        "b60/gemm/vllm/0.20.0/gemm_perf": [GEMM | {"gemm_dtype": "fp8_block"}],
        "l40s/attention/vllm/0.24.0/generation_attention_perf": [ATTENTION, ATTENTION | {"kv_cache_dtype": "fp8"}],
        "l40s/moe/vllm/0.24.0/moe_perf": [EXPERTS, EXPERTS | {"moe_ep_size": 2}],
        "l40s/comm/vllm/0.24.0/custom_allreduce_perf": [REDUCE | {"kernel_source": way} for way in ("graph", "eager")],
        "l40s/comm/vllm/0.22.0/custom_allreduce_perf": [REDUCE | {"kernel_source": "graph"}],  # a copy
        "l40s/comm/nccl/2.27.3/nccl_perf": [
            REDUCE | {"version": "2.27.3", "nccl_dtype": "half", "message_size": 256, "op_name": name}
            for name in ("all_reduce", "alltoall")
        ],
        "l40s/comm/nccl/2.23/nccl_perf": [NCCL | {"op_name": "all_gather"}],  # it has no column of versions
        "l40s/comm/nccl/2.24/nccl_perf": [NCCL | {"op_name": "reduce_scatter"}],
    }
    write(tmp_path / "aiconfigurator_core/systems/data", {f"{name}.parquet": rows for name, rows in tables.items()})
    dataset, rows = imported("aiconfigurator", tmp_path)
    assert {run: (row.model.removeprefix("kernel:"), row.costs.get("latency_ms")) for run, row in rows.items()} == {
        "gemm-bfloat16": ("linear(tokens=3,outputs=64,inputs=32)", 0.002),
        "gemm-bfloat16#2": ("linear(tokens=3,outputs=64,inputs=32)", 0.003),
        "gemm-fp8": ("linear(tokens=3,outputs=64,inputs=32)", None),
        "attention-decode-flash_attn": (
            "paged_attention(heads=8,tokens=1,cached=63,head_size=128,kv_heads=2,span=0)",
            0.02,
        ),
        "moe-fp8-balanced": ("experts(tokens=16,width=2048,inner=384,experts=128,active=8)", 0.1),
        "allreduce-custom-graph/0.24.0": ("all_reduce(tokens=2,width=4096,devices=4)", 0.005),
        "nccl/2.27.3": ("all_reduce(tokens=1,width=256,devices=4)", 0.005),
        "nccl/2.23": ("all_gather(tokens=1,width=256,devices=4)", 0.004),
        "nccl/2.24": ("reduce_scatter(tokens=1,width=256,devices=4)", 0.004),
    }
    collectives = (rebuild_graph(dataset, rows[run]) for run in ("nccl/2.27.3", "nccl/2.23", "nccl/2.24"))
    assert [count_work(resolve_call(graph, graph.ops[0])).bytes for graph in collectives] == [
        768,
        384,
        384,
    ]  # sent, of 512
    product, attention = rows["gemm-bfloat16"], rows["attention-decode-flash_attn"]
    assert (product.device, product.group, product.settings.stack) == ("h100-sxm", "kernel:linear", "trtllm-1.3.0")
    assert count_flops(rebuild_graph(dataset, product)) == 2 * 3 * 64 * 32
    assert count_flops(rebuild_graph(dataset, attention)) == 4 * 4 * 8 * 64 * 128
    assert rows["gemm-fp8"].rebuild is Rebuild.UNREADABLE
    assert dataset.rows_with([product.sample_id]) == {product.sample_id: product}
    assert import_source("aiconfigurator", str(tmp_path), dataset) == 0


def test_a_servers_time_per_token_is_a_decode_step_only_under_a_light_load(tmp_path):
    head = "mode,model_path,system,backend,backend_version,precision,pp_size,attention_dp_size,moe_ep_size,tp_size"
    start = "agg,acme/Tiny-Instruct,h200_sxm,vllm,0.19.0rc1,fp8,1,,1,2"
    lines = [f"{start},{end}" for end in ("4,16,32,2.5", "64,16,32,9", "4,64,32,3", "4,16,32,nan")]
    lines += [lines[0].replace("agg", "disagg"), lines[0].replace("Tiny", "Other")]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    files = {
        "systems/silicon_sample.csv": "\n".join([f"{head},batch_size,isl,osl,silicon_tpot_ms", *lines]),
        "model_configs/acme--Tiny_config.json": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"} | sizes,
        "systems/data/none.txt": "",
    }
    write(tmp_path, files)
    rows = imported("aiconfigurator", tmp_path)[0].rows()
    assert Counter(row.rebuild.value for row in rows) == {"exact": 1, "not_described": 2, "unreadable": 1}
    (row,) = (row for row in rows if row.is_usable)
    assert (row.run, row.device, row.costs) == ("serving", "h200", {"decode_step_ms": 2.5})
    asked = {"batch": 4, "seq": 16, "new_tokens": 32, "tensor_parallel": 2, "precision": "fp8", "stack": "vllm-0.19.0"}
    assert row.settings.chosen() == asked | {"mode": "generate", "runtime": "serving"} and row.graph_hash


def test_neusights_operators_sum_over_n(tmp_path):
    head = "OPName,Latency,Device,"
    files = {
        "dataset/train/collect/linear/p2.1.0/Tesla T4.csv": f"{head}B,M,N,K\nlinear,0.05,Tesla T4,1,58,13,141\n",
        "dataset/test/bmm.csv": f"{head}B,M,N,K\nbmm,0.4,NVIDIA L4,5,2,3,7\n",
        "dataset/test/merged.csv": f"{head}B,H\nln,0.4,NVIDIA L4,5,2\n",
        "dataset_amd/train/collect/powu/p2.4.1/MI100.csv": f"{head}B,H\npowu,0.03,AMD Instinct MI100,127,168\n",
    }
    write(tmp_path / ROOT / "data", files)
    dataset, rows = imported("neusight", tmp_path)
    assert {run: (row.model.removeprefix("kernel:"), row.device, row.settings.stack) for run, row in rows.items()} == {
        "train-linear": ("dense(rows=58,outputs=141,inputs=13)", "t4", "torch-2.1"),
        "test-bmm": ("gemm(m=2,n=7,k=3,repeats=5,layout=nn)", "l4", "torch-2.1"),
        "train-powu": ("elementwise(rows=127,width=168,op=pow_scalar)", "mi100", "torch-2.4.1"),
    }
    assert rows["train-linear"].costs == {"latency_ms": 0.05}
    assert [op.kind for op in rebuild_graph(dataset, rows["train-linear"]).ops] == ["t", "addmm"]


def test_neusights_labels_have_upstreams_attention_and_no_optimiser_step(tmp_path):
    label = {"e2e_latency": 3.0, "fw_latency": 1.0, "bwall_latency": 2.0}
    labels = {"gpt3_s-train-8-2": label, "gpt3_s-train-8-2-dp4": label, "gpt3_s-inf-8-2-fusion": "{"}
    write(tmp_path / ROOT, {f"label/Tesla_T4/{name}.json": each for name, each in labels.items()})
    write(tmp_path / ROOT, {"data/DLmodel_configs/gpt3_s.json": GPT})
    dataset, rows = imported("neusight", tmp_path)
    assert (rows["label-dp4"].rebuild, rows["label-fusion"].rebuild) == (Rebuild.NOT_DESCRIBED, Rebuild.UNREADABLE)
    assert rows["label-fusion"].settings.runtime == "compiled"
    assert (rows["label"].group, rows["label"].costs) == ("gpt3", {"latency_ms": 3.0})
    graph = rebuild_graph(dataset, rows["label"])
    assert {op.phase for op in graph.ops} == {"forward", "backward"}
    on_scores = [op for op in graph.ops if op.outputs and graph.tensors[op.outputs[0]].shape == (2, 2, 8, 8)]
    assert [op.kind for op in on_scores][1:5] == ["div", "where", "_softmax", "native_dropout"]


@pytest.mark.parametrize(
    ("label", "gflops"),
    [("bert_large-train-512-2", 2209), ("opt_13-inf-2048-2", 12388), ("switchxl4-inf-512-2", 5634)],
)
def test_the_labels_flops_are_those_of_upstreams_operator_lists(shared, tmp_path, label, gflops):
    with tarfile.open(shared("neusight") / "end-to-end.tar.xz") as archive:
        wanted = [each for each in archive if each.isfile() and ("DLmodel" in each.name or f"{label}.j" in each.name)]
        write(tmp_path, {each.name: archive.extractfile(each).read().decode() for each in wanted})
    line = read_label(tmp_path / ROOT / "label/Tesla_V100-PCIE-32GB" / f"{label}.json", tmp_path / ROOT)
    graph = line.built_by(line.row.model, line.config).capture(line.row.settings.for_capture(), DispatchConfig())
    assert round(count_flops(graph) / 1e9) == gflops


@pytest.mark.parametrize(
    ("source", "files", "said"),
    [
        ("neusight", {}, "Give a clone of NeuSight"),
        ("neusight", {f"{ROOT}/data/dataset/test/ln.csv": "OPName,B\nln,4\n"}, "ln.csv: it has no 'H'"),
        ("neusight", {f"{ROOT}/label/Tesla_T4/notes.json": "{}"}, "Cannot tell what"),
        ("neusight", {"operators.tar.xz": "cut short"}, "Cannot unpack"),
        ("aiconfigurator", {}, "has no aiconfigurator_core/systems/data"),
        ("aiconfigurator", {"systems/data/l40s/gemm/vllm/0.24.0/gemm_perf.parquet": [GEMM | {"m": 0}]}, "tokens"),
    ],
)
def test_a_faulty_copy_is_refused(forerun_cli, tmp_path, source, files, said):
    write(tmp_path, files)
    assert said in forerun_cli("data", "import", source, "--from", tmp_path).error


def test_an_archive_is_unpacked_only_into_its_own_folder(tmp_path):
    def pack(name):
        with tarfile.open(tmp_path / "copy.tar.xz", "w:xz") as archive:
            (member := tarfile.TarInfo(name)).size = 2
            archive.addfile(member, io.BytesIO(b"hi"))

    pack("a/b.txt")
    with unpacked(tmp_path) as root:
        assert (root / "a/b.txt").read_text() == "hi"
    assert not root.exists()
    pack("../b.txt")
    with pytest.raises(ForerunError, match="outside its folder"), unpacked(tmp_path):
        pass


def test_a_sample_keeps_about_so_many_kernels_of_each_kind_and_every_other_row(tmp_path):
    like = Measurement("own", "a", "timm:resnet18", "t4", Settings(precision="fp16"), "made up")
    sizes = {("t4", "gemm", "fp16"): 1200, ("t4", "gemm", None): 400, ("t4", "conv", None): 30}
    sizes |= {("l4", "gemm", None): 300}
    (dataset := Dataset(tmp_path)).add(replace(like, run=str(run)) for run in range(200))
    for (device, kind, precision), count in sizes.items():
        row = replace(like, device=device, settings=Settings(precision=precision))
        dataset.add(replace(row, model=f"kernel:{kind}(m={m})", run="ab"[m % 2]) for m in range(count))

    def ids(**options):
        return {row.sample_id for row in dataset.stream(**options)}

    found = Counter((row.device, row.model[:11], row.settings.precision) for row in dataset.stream(most_kernels=100))
    assert (found.pop(("t4", "timm:resnet", "fp16")), found.pop(("t4", "kernel:conv", None))) == (200, 30)
    assert list(found.values()) == pytest.approx([100] * 3, abs=25)
    assert ids(most_kernels=50) < ids(most_kernels=100) != ids(most_kernels=100, seed=1)
    only = {"run": "b".__eq__, "device": "l4".__eq__}
    assert len(ids(where=only)) == len(ids(where=only, most_kernels=150)) == 150


def test_a_sample_id_hashes_the_question_as_json():
    row = Measurement("own", "r\N{DEGREE SIGN}", 'a "model"', "t4", Settings(seq=8, batch=2), "made up")
    parts = json.dumps(["own", row.model, "t4", {"batch": 2, "seq": 8}, row.run])
    assert row.sample_id == hashlib.sha256(parts.encode()).hexdigest()[:20]
