"""A user's own serving results, as rows under load. The readings here are made up."""

import json

import pytest
from language_models import CONFIGS

from forerun.backends.resolving import check_settings
from forerun.data.dataset import Dataset
from forerun.data.importers.table import read_measurements
from forerun.devices import find_device
from forerun.errors import ForerunError

RESULT = {
    "date": "20260131-120000",
    "backend": "openai",
    "label": None,
    "model_id": "acme/tiny",
    "num_prompts": 100,
    "request_rate": 4.0,
    "burstiness": 1.0,
    "max_concurrency": None,
    "duration": 26.0,
    "completed": 100,
    "total_input_tokens": 6430,
    "total_output_tokens": 2100,
    "mean_ttft_ms": 50.0,
    "p99_ttft_ms": 90.0,
    "mean_tpot_ms": 10.0,
    "mean_e2el_ms": 250.0,
}
COSTS = {"latency_ms": 250, "ttft_ms": 50, "tpot_ms": 10}
SERVED = {"mode": "generate", "runtime": "serving", "stack": "vllm-0.11"}


def read(tmp_path, text, name="results.json", **flags):
    (tmp_path / name).write_text(text)
    flags = {"device": "h100", "stack": "vllm-0.11"} | flags
    return read_measurements(tmp_path / name, flags, lambda name: (find_device(name), ""), check_settings)


def test_a_table_of_loads_may_use_a_benchmarks_headings(tmp_path):
    text = "model,request_rate,max_concurrency,input_len,output_len,Mean TTFT (ms),TPOT (ms),latency_s\n"
    text += "hf:acme/tiny,2.5,,64,21,50,10,0.25\nhf:acme/tiny,inf,8,64,21,50,10,0.25\n"
    by_rate, by_clients = read(tmp_path, text, "loads.csv").rows.values()
    assert by_rate.settings.chosen() == SERVED | {"rate": 2.5, "seq": 64, "new_tokens": 21}
    assert (by_clients.settings.concurrency, by_clients.settings.rate, by_clients.costs) == (8, None, COSTS)
    with pytest.raises(ForerunError, match="Row 3: column rate: inf is no rate"):
        read(tmp_path, text.replace("inf,8", "inf,"), "loads.csv")
    with pytest.raises(ForerunError, match="Write 1500, or put ; between"):
        read(tmp_path, text.replace(",64,", ",1 500,"), "loads.csv")


@pytest.mark.parametrize(
    ("changes", "load"),
    [
        ({}, {"rate": 4}),
        ({"burstiness": float("inf")}, {"rate": 4, "arrivals": "constant"}),
        ({"request_rate": "inf", "max_concurrency": 8}, {"concurrency": 8}),
        ({"max_concurrency": 64}, {"rate": 4}),
        ({"request_rate": 400, "max_concurrency": 8}, {"concurrency": 8}),
        ({"tensor_parallel": "2"}, {"rate": 4, "tensor_parallel": 2}),
        ({"input_lens": [9, 5, 7], "output_lens": [3, 0, 4]}, {"rate": 4, "seq": [9, 7], "new_tokens": [3, 4]}),
    ],
)
def test_vllms_result_is_a_row_under_the_load_that_it_ran(tmp_path, changes, load):
    (row,) = read(tmp_path, json.dumps(RESULT | changes)).rows.values()
    assert row.settings.chosen() == SERVED | {"seq": 64, "new_tokens": 21} | load
    assert (row.model, row.costs, row.is_usable) == ("hf:acme/tiny", COSTS, True)


def test_a_burst_is_a_trace_and_a_run_with_failures_is_set_aside(tmp_path):
    changes = ({"request_rate": "inf"}, {"completed": 60}, {"completed": 0, "mean_ttft_ms": 0.0})
    found = read(tmp_path, "\n".join(json.dumps(RESULT | each) for each in changes), stack=None)
    burst, lossy, failed = found.rows.values()
    assert burst.settings.trace.summary() == {"requests": 100, "duration_s": 0, "mean_seq": 64, "mean_new_tokens": 21}
    assert (lossy.rebuild, failed.status) == ("not_described", "failed")
    assert "Row 2: 40 of its 100 requests failed" in found.notes[0] and "newest vLLM" in found.notes[1]


def test_a_faulty_result_is_refused(tmp_path):
    with pytest.raises(ForerunError, match="Row 1: mean_ttft_ms: 'soon' is not a finite number"):
        read(tmp_path, json.dumps(RESULT | {"mean_ttft_ms": "soon"}))
    with pytest.raises(ForerunError, match="do not name the GPU"):
        read(tmp_path, json.dumps(RESULT), device=None)


def test_a_folder_of_results_is_imported_as_one_table(forerun_cli, tmp_path):
    (folder := tmp_path / "sweep").mkdir()
    (config := folder / "config.json").write_text(json.dumps(CONFIGS["llama"]))
    for rate in (2, 4):
        (folder / f"openai-{rate}qps.json").write_text(json.dumps(RESULT | {"request_rate": rate}))
    command = ("data", "import", folder, "--device", "h100", "--set", f"model={config}", "--set", "stack=vllm-0.11")
    assert "Did you mean" in forerun_cli(*command, "--set", "tensor_paralel=2").error
    assert forerun_cli(*command, "--set", "tensor-parallel=2", "--json").json["usable"] == 2
    rows = Dataset.find("sweep").rows()
    assert {(row.settings.rate, row.settings.tensor_parallel, row.settings.stack) for row in rows} == {
        (2, 2, "vllm-0.11"),
        (4, 2, "vllm-0.11"),
    }
    assert forerun_cli(*command, "--set", "tensor-parallel=2", "--json").json["added"] == 0
