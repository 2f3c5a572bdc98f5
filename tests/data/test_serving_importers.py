"""The importers of servers under load. The readings here are made up, and live only in temporary folders."""

import csv
import json

import pytest
from language_models import CONFIGS

from forerun.data.dataset import Dataset
from forerun.data.importers import aiconfigurator_load, llmservingsim
from forerun.eval.task import find_task
from forerun.workloads.core.request_trace import RequestTrace

LLAMA = json.dumps(CONFIGS["llama"])
SAMPLE_LINE = {
    "silicon_data_source": "silicon_concurrency=8",
    "backend": "vllm",
    "backend_version": "0.19.0",
    "model_path": "acme/Tiny-Instruct",
    "system": "b200_sxm",
    "precision": "",
    "mode": "agg",
    "isl": 64,
    "osl": 16,
    "batch_size": 8.0,
    **dict.fromkeys(("tp_size", "pp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size"), 1.0),
    "silicon_ttft_ms": 40.5,
    "silicon_tpot_ms": 6.25,
}
STAGES = """experiment,stage,model,tensor_parallelism,max_num_batched_tokens,max_num_seqs,arrivals,rate_per_s,\
system_prompt_tokens,output_tokens,system_prompts,users_per_system_prompt,mean_prompt_tokens,requests_per_s,\
ttft_mean_s,e2e_mean_s
a-general,0,acme/Tiny,2,2048,128,constant,8,10,21,3,2,50.6,7.9,0.02,0.22
a-general,1,acme/Tiny,2,2048,128,constant,20,10,21,3,2,50.6,12,5,6
a-codegen,0,acme/Tiny,2,2048,128,constant,five,10,21,3,2,50.6,5,0.02,0.22
"""


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def package(folder, **changes_by_id):
    lines = [["id", *SAMPLE_LINE], *([id_, *(SAMPLE_LINE | each).values()] for id_, each in changes_by_id.items())]
    files = {
        "systems/silicon_sample.csv": "\n".join(",".join(map(str, line)) for line in lines),
        "model_configs/acme--Tiny_config.json": LLAMA,
        "model_configs/acme--Experts_config.json": json.dumps(CONFIGS["llama"] | {"num_experts": 8}),
    }
    return written(folder, files)


def test_every_aggregated_line_becomes_a_row_under_its_own_id(forerun_cli, tmp_path):
    command = ("data", "import", "aiconfigurator-serving", "--from", tmp_path)
    assert "silicon_sample.csv. Give the package's folder" in forerun_cli(*command).error
    package(
        tmp_path,
        plain={"tp_size": 2},
        narrow={"precision": "fp4", "silicon_data_source": "", "backend_version": ""},
        workers={"batch_size": 2},
        apart={"mode": "disagg"},
        stranger={"model_path": "acme/Other"},
        elsewhere={"system": "abacus"},
        broken={"silicon_ttft_ms": "nan"},
    )
    assert forerun_cli(*command, "--json").json["added"] == 6
    dataset = Dataset.find("aiconfigurator-serving")
    rows = {row.run: row for row in dataset.rows()}
    assert (rows["plain"].costs, rows["plain"].group) == ({"ttft_ms": 40.5, "tpot_ms": 6.25}, "tiny")
    assert rows["plain"].settings.chosen() == {
        "mode": "generate",
        "runtime": "serving",
        "stack": "vllm-0.19.0",
        "precision": "bf16",
        "concurrency": 8,
        "seq": 64,
        "new_tokens": 16,
        "tensor_parallel": 2,
    }
    plain, narrow = (dataset.graph(rows[run].graph_hash) for run in ("plain", "narrow"))
    assert (plain.step.batch, plain.generation.prompt_tokens, plain.generation.quantisation) == (1, (64,), None)
    assert (narrow.generation.weight_bits, narrow.generation.kv_bits) == (4, 8) and narrow.generation.quantisation
    assert rows["narrow"].settings.concurrency == 8 and "as many as the batch" in rows["narrow"].note
    assert rows["workers"].settings.replicas == 4
    set_aside = {run: row.rebuild for run, row in rows.items() if not row.is_usable}
    assert set_aside == {"stranger": "unknown_model", "elsewhere": "unknown_device", "broken": "unreadable"}
    assert forerun_cli(*command, "--json").json["added"] == 0


@pytest.mark.parametrize(
    ("sizes", "batch", "layout"),
    [
        ((8, 1, 8, 1), 8, (8, None)),
        ((4, 1, 1, 4), 8, (4, 4)),
        ((1, 8, 1, 8), 1, (None, 8)),
        ((4, "", 1, 4), 2, (None, 4)),  # only the batch shows that each GPU has its own requests
        ((64, 1, 8, 8), 8, (8, 8)),
        ((1, 16, 4, 4), 1, (None, 4)),
        ((4, 4, 1, 16), 2, (4, 4)),
        ((4, "", 2, 2), 8, None),
        ((1, 4, 4, 1), 2, None),
        ((72, 1, 72, 1), 8, None),
    ],
)
def test_upstreams_parallel_sizes_give_a_layout_or_a_reason(tmp_path, sizes, batch, layout):
    cells = dict(zip(("tp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size"), sizes, strict=True))
    ((row, *_),) = aiconfigurator_load._lines(
        package(tmp_path, run=cells | {"model_path": "acme/Experts", "batch_size": batch})
    )
    if layout is None:
        assert row.rebuild == "not_described" and row.note
    else:
        assert (row.settings.tensor_parallel, row.settings.expert_parallel) == layout
        assert row.is_usable and row.settings.concurrency == 8


def test_blis_stages_are_rows_at_a_rate_and_its_comparison_adds_only_other_runs(forerun_cli, tmp_path):
    assert "cannot be downloaded. Add --from DIR" in forerun_cli("data", "import", "blis").error
    means_ms = {("same", "general"): {0: 220}, ("lite", "general-lite"): {0: 100, 1: 500, -1: 400}}
    means_ms["odd", "reasoning-lite"] = {0: 900}
    comparison = [
        "subset,experiment,workload,model,hardware,tp,cpu_offload,gpu_mem_util,max_num_batched_tokens,"
        "stage_index,metric_name,actual_ms",
        *(
            f"full,{run},{workload},acme/Tiny,L40S,1,False,0.95,1024,{stage},{metric},{value}"
            for (run, workload), stages in means_ms.items()
            for stage, latency_ms in stages.items()
            for metric, value in (("e2e_mean", latency_ms), ("ttft_mean", 40))
        ),
    ]
    files = {"stages.csv": STAGES, "comparison.csv": "\n".join(comparison), "model_configs/tiny/config.json": LLAMA}
    assert forerun_cli("data", "import", "blis", "--from", written(tmp_path, files), "--json").json["added"] == 6
    rows = Dataset.find("blis").rows()
    usable = {(row.run, row.settings.rate): row for row in rows if row.is_usable}
    assert set(usable) == {("stages", 8), ("overloaded", 20), ("comparison", 2), ("comparison", 6)}
    stage, lite = usable["stages", 8], usable["comparison", 2]
    assert stage.costs == pytest.approx({"latency_ms": 220, "ttft_ms": 20, "tpot_ms": 10})
    assert (stage.settings.seq, stage.settings.new_tokens, stage.settings.arrivals) == (51, 21, "constant")
    assert (lite.device, lite.settings.memory_share, lite.settings.max_batch_tokens) == ("l40s", 0.95, 1024)
    assert sorted(row.rebuild for row in rows if not row.is_usable) == ["not_described", "unreadable"]


def test_a_replayed_trace_is_one_row_that_survives_an_export(forerun_cli, tmp_path):
    engine = {"tensor_parallel_size": 1, "data_parallel_size": 2, "enable_expert_parallel": False, "dtype": "bfloat16"}
    engine |= {"max_num_seqs": 4, "max_num_batched_tokens": 512, "kv_cache_dtype": "auto"}
    keys = ("arrival_time", "input_toks", "output_toks", "queued_ts", "first_token_ts", "last_token_ts")
    requests = [(1_777_000_000.5, 30, 11, 10.5, 11, 12), (1_777_000_000.25, 90, 21, 10.25, 10.5, 14.5)]
    run = "bench/examples/RTXPRO6000/Tiny/vllm"
    files = {
        f"{run}/meta.json": json.dumps({"model": "acme/Tiny", "vllm_version": "0.19.0", "engine_kwargs": engine}),
        f"{run}/requests.jsonl": "\n".join(json.dumps(dict(zip(keys, each, strict=True))) for each in requests),
        "configs/model/acme/Tiny.json": LLAMA,
    }
    assert forerun_cli("data", "import", "llmservingsim", "--from", written(tmp_path, files)).status == 0
    dataset = Dataset.find("llmservingsim")
    (row,) = dataset.rows()
    assert (row.settings.trace, row.settings.replicas) == (RequestTrace((0, 0.25), (90, 30), (21, 11)), 2)
    assert row.costs == pytest.approx({"latency_ms": 2875, "ttft_ms": 375, "tpot_ms": 150})
    assert dataset.graph(row.graph_hash).generation.prompt_tokens == (90,)
    assert forerun_cli("data", "export", "llmservingsim", "--out", tmp_path / "rows.csv").status == 0
    again = forerun_cli("data", "import", tmp_path / "rows.csv", "--out", dataset.folder, "--json").json
    assert (again["added"], again["corrected"], again["rows"]) == (0, 0, 1)
    (tmp_path / run / "meta.json").write_text("{}")
    assert "engine_kwargs" in forerun_cli("data", "import", "llmservingsim", "--from", tmp_path).error


def test_the_public_traces_have_the_means_that_upstream_published(shared):
    root = shared("llmservingsim")
    row = llmservingsim._line(root, root / "bench/examples/RTXPRO6000/Llama-3.1-8B/vllm/meta.json").row
    assert row.costs == pytest.approx({"latency_ms": 28200.7, "ttft_ms": 7097.2, "tpot_ms": 32.5}, abs=0.05)


def test_the_task_tests_every_row_that_aiconfigurator_was_scored_on(shared):
    root = shared("aiconfigurator")
    with (root / "recomputed_predictions.csv").open() as stream:
        scored = {line["id"] for line in csv.DictReader(stream) if not line["error"]}
    rows = [line.row for line in aiconfigurator_load._lines(root / "aiconfigurator_core")]
    assert len(rows) == 3619 and not any(row.rebuild == "unreadable" for row in rows)
    tested = set(find_task("serving-load").test.sample_id)
    assert sum(row.run in scored and row.sample_id in tested for row in rows) == 119
