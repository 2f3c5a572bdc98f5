"""The service's answers and refusals, over HTTP."""

import gzip
import hashlib
import http.client
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import schemathesis
from helpers import TINY_LLAMA, TWIN_OF_4090
from hypothesis import HealthCheck, given, settings
from onnx import helper, numpy_helper
from serving import to_rounding

import forerun
from forerun.eval.task import find_task
from forerun.server.worker import reply_to
from forerun.workloads.core.settings import NAMES

ROOT = Path(__file__).parents[2]
MLP = "chain:mlp(widths=16x64x5)"
ROW = {"model": MLP, "device": "l4"}
KERAS = {
    "class_name": "Sequential",
    "config": {
        "name": "net",
        "layers": [{"class_name": "Dense", "config": {"name": "fc", "units": 8, "batch_input_shape": [None, 16]}}],
    },
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flags(row):
    listed = [(name, value) for name, values in row.items() for value in np.atleast_1d(values) if name != "model"]
    return [row["model"], *(f"--{name.replace('_', '-')}={value}" for name, value in listed), "--json"]


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    assert list(reply.json()) == ["error"]
    return reply.json()["error"]


def saved_onnx(path, **options):
    weights = numpy_helper.from_array(np.ones((16, 8), np.float32), "w")
    x, y = (helper.make_tensor_value_info(name, 1, ["batch", size]) for name, size in (("x", 16), ("y", 8)))
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "net", [x], [y], [weights])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path, **options)
    return Path(path)


@pytest.mark.parametrize(
    ("command", "row"),
    [
        ("predict", {"model": "timm:resnet18", "device": "RTX 4090", "batch": 8, "precision": "amp-fp16"}),
        ("predict", ROW | {"mode": "train", "optimizer": "sgd", "price_per_hour": 0.7}),
        ("predict", {"model": MLP, "device": "xc7z020", "precision": "fixed<8,3>", "reuse": 4}),
        ("compare", {"model": MLP, "device": ["l4", "t4"], "batch": [1, 64], "precision": "bf16"}),
        ("predict", ROW | {"host_cpu": 1.5}),
        ("compare", {"model": MLP, "device": ["l4", "t4"], "host_cpu": "Xeon Platinum 8480C"}),
        ("fit", ROW),
        ("sweep", {"model": MLP, "device": "xc7z020", "precision": ["fixed<8,3>", "fixed<4,2>"], "reuse": [1, 4]}),
    ],
)
def test_answers_equal_the_command_lines(server, forerun_cli, command, row):
    assert server.post(f"/v1/{command}", row).json() == to_rounding(forerun_cli(command, *flags(row)).json)


def test_a_row_is_read_as_a_tables_is(server):
    cells = {"Model": MLP, "device": "l4", "batch": "64", "channels-last": "no", "seq": "", "latency_ms": 3, "group": 1}
    assert server.post("/v1/predict", cells).json() == server.post("/v1/predict", ROW | {"batch": 64}).json()


def test_an_inline_config_and_device_equal_their_files(server, forerun_cli):
    Path("config.json").write_text(json.dumps(config := TINY_LLAMA | {"_name_or_path": "/data/mine"}))
    Path("mine.toml").write_text(TWIN_OF_4090)
    row = {"mode": "generate", "seq": 16, "new_tokens": 4}
    expected = forerun_cli("predict", *flags({"model": "config.json", "device": "mine.toml", **row})).json
    for key in ("model", "config"):
        reply = server.post("/v1/predict", {key: config, "device": tomllib.loads(TWIN_OF_4090), **row})
        assert reply.json() == to_rounding(expected)


@pytest.mark.parametrize("name", ["net.onnx", "net.json", "config.json", "net.graph.json.gz"])
def test_uploads_equal_the_command_lines(server, forerun_cli, name):
    saved_onnx("net.onnx")
    Path("net.json").write_text(json.dumps(KERAS))
    Path("config.json").write_text(json.dumps(TINY_LLAMA), "utf-8-sig")
    forerun.capture(MLP, out="net", batch=4)
    expected = to_rounding(forerun_cli("predict", name, "--device", "l4", "--batch", 4, "--json").json)
    assert server.upload("/v1/predict", Path(name), device="l4", batch=4).json() == expected
    reference = server.upload("/v1/uploads", Path(name)).json()["model"]
    assert server.post("/v1/predict", {"model": reference, "device": "l4", "batch": 4}).json() == expected


def test_an_mlir_upload_equals_the_command_lines_and_its_locations_open_nothing(server, forerun_cli, tmp_path):
    file = Path(shutil.copy(ROOT / "examples/dense_layer.mlir", "net.mlir"))
    expected = forerun_cli("predict", file, "--device", "i9-10940x", "--target", "x86-64-v3", "--json").json
    assert server.upload("/v1/predict", file, device="i9-10940x", target="x86-64-v3").json() == to_rounding(expected)
    (secret := tmp_path / "secret").write_text("swordfish\n")
    for place in (f'"{secret}":1:1', f'"name"("{secret}":1:1)'):  # only the second reaches the parser
        file.write_text(f"func.func @f(%a: f32) -> i32 {{ return %a : f32 loc({place}) }}")
        assert "swordfish" not in refusal(server.upload("/v1/predict", file, device="i9-10940x"))


def test_a_batch_goes_on_past_a_row_that_fails(server):
    first, unknown, junk, last = server.post("/v1/predict/batch", [ROW, ROW | {"device": "l44"}, 7, ROW]).json()
    assert first == last == server.post("/v1/predict", ROW).json()
    assert unknown["error"].startswith("Unknown device 'l44'. Did you mean l4")
    assert (junk["status"], junk["error"][:27]) == (400, "A question is a JSON object")


def test_the_charts_add_up_to_the_prediction(server):
    found = server.post("/v1/explain", row := ROW | {"mode": "train", "batch": 4096}).json()
    answer, memory = found["prediction"], found["memory"]
    assert answer == server.post("/v1/predict", row).json()
    tensors = memory["peak_bytes"] - answer["memory"]["context_bytes"]
    assert tensors == pytest.approx(answer["costs"]["allocated_bytes"]["value"], rel=0.05)
    assert list(memory["phase_starts"]) == ["forward", "backward", "optimizer"]
    assert max(max(dots["tflops"]) for dots in found["roofline"]["dots"]) < found["roofline"]["peak_tflops"]["fp32"]


def test_a_repeated_layer_is_summed(server):
    found = server.post("/v1/explain", ROW | {"model": TINY_LLAMA, "seq": 16}).json()
    copies = [each for each in found["prediction"]["layers"] if each["name"].endswith(".self_attn")]
    summed = {each["name"]: each["latency_ms"] for each in found["layers"]}
    assert summed["model.layers.*.self_attn \N{MULTIPLICATION SIGN}2"] == sum(each["latency_ms"] for each in copies)


def test_catalogues(server, forerun_cli):
    assert server.get("/v1/devices").json() == forerun_cli("devices", "--json").json
    assert server.get("/v1/devices/RTX 4090").json() == forerun_cli("devices", "rtx4090", "--json").json
    assert "Did you mean rtx4090" in refusal(server.get("/v1/devices/rtx4091"), 404)
    assert {"timm:resnet50", "torchvision:vit_b_16"} <= set(server.get("/v1/models").json())
    predictors = {each["name"]: each for each in server.get("/v1/predictors").json()}
    assert ("lut" in predictors["yosys"]["costs"], predictors["mine"]["family"]) == (True, "trees")


def test_an_offered_predictor_answers_and_is_followed_when_it_is_trained_again(server, server_folder, forerun_cli):
    def both():
        own = forerun_cli("predict", *flags(ROW | {"predictor": server_folder / "mine"})).json
        assert server.post("/v1/predict", ROW | {"predictor": "mine"}).json() == to_rounding(own)
        return own["costs"]["latency_ms"]

    before = both()
    try:
        shutil.copytree(ROOT / "tests/formats/v3/forest", server_folder / "mine", dirs_exist_ok=True)
        (server_folder / "mine/card.json").touch()
        assert both() != before
    finally:
        shutil.copytree(ROOT / "tests/formats/v3/trees", server_folder / "mine", dirs_exist_ok=True)


def test_the_leaderboard_and_a_scored_entry_equal_the_command_lines(server, forerun_cli):
    task = "fpga-exemplar"
    assert [server.get(f"/v1/leaderboard/{task}").json()] == forerun_cli("eval", "leaderboard", task, "--json").json
    file = ROOT / "eval/entries" / task / "yosys/predictions.csv"
    scored = server.upload(f"/v1/leaderboard/{task}/score", file).json()
    assert scored == forerun_cli("eval", "score", task, file, "--json").json
    Path("short.csv").write_text("\n".join(file.read_text().splitlines()[:-1]))
    missing = find_task(task).test.sample_id[-1]
    message = refusal(server.upload(f"/v1/leaderboard/{task}/score", Path("short.csv")))
    assert message.startswith(f"short.csv is rejected. Missing ids (1): {missing}")
    assert "Did you mean fpga-exemplar" in refusal(server.get("/v1/leaderboard/fpga-exemplr"), 404)


def test_no_request_runs_code_or_reads_a_file(server, server_folder, tmp_path):
    """Each of these is a file that the command line would read, in the server's own working folder."""
    (server_folder / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef build(): ...")
    (server_folder / "config.json").write_text(json.dumps(TINY_LLAMA))
    for name in ("mine.toml", "plain"):
        (server_folder / name).write_text(TWIN_OF_4090)
    paths = ("net.py:build", "config.json", str(server_folder), f"{server_folder}/net.py:build", "~", ".")
    for model in paths:
        assert "a server reads no files" in refusal(server.post("/v1/predict", ROW | {"model": model}))
    for model in ("xx:/../net.py:build", f"timm:local-dir:{server_folder}", "hf:a/b@../../x", "timm:"):
        refusal(server.post("/v1/predict", ROW | {"model": model}))
    refusal(server.post("/v1/predict", ROW | {"model": "upload:../../config.json"}), 404)
    for device in ("mine.toml", str(server_folder / "plain"), "..", "~"):
        assert "a server reads no files" in refusal(server.post("/v1/predict", ROW | {"device": device}))
        refusal(server.post("/v1/compare", ROW | {"device": f"l4,{device}"}))
        refusal(server.post("/v1/compare", ROW | {"price_per_hour": {device: 1}}))
    assert "Unknown device" in refusal(server.post("/v1/predict", ROW | {"device": "plain"}))
    assert "offers no predictor" in refusal(server.post("/v1/predict", ROW | {"predictor": f"{server_folder}/mine"}))
    for file in ("net.py", "mine.toml"):
        refusal(server.upload("/v1/predict", server_folder / file, device="l4"), 415)
    for path in ("/page/..%2fapp.py", "/leaderboard/..%2f..%2fconfig.json", "/v1/devices/mine.toml"):
        refusal(server.get(path), 404)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mine", "auto_map": {"AutoModel": "a/b--net.Net"}}, "needs code from the hub"),
        ({"model_type": "timm_wrapper", "architecture": "local-dir:/srv/mine"}, "'architecture' names a file"),
        ({"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "../x"}}, "'checkpoint_path' names a file"),
        ({"model_type": "detr", "backbone": "a/../../b"}, "'backbone' names a file"),
    ],
)
def test_a_config_cannot_point_at_code_or_files(server, config, cause):
    assert cause in refusal(server.post("/v1/predict", ROW | {"model": config}))
    Path("config.json").write_text(json.dumps(config))
    assert cause in refusal(server.upload("/v1/predict", Path("config.json"), device="l4"))


@pytest.mark.parametrize("name", ["net.py", "net.yml", "net.json"])
def test_a_scored_file_is_never_a_model(server, tmp_path, name):
    Path(name).write_text(text := f"open({str(tmp_path / 'ran')!r}, 'w')")
    refusal(server.upload("/v1/leaderboard/fpga-exemplar/score", Path(name)))
    reference = f"upload:{hashlib.sha256(f'{name}{chr(0)}{text}'.encode()).hexdigest()[:32]}/{name}"
    refusal(server.post("/v1/predict", ROW | {"model": reference}), 404)
    if name == "net.json":  # which shows that the reference was worked out rightly
        assert server.upload("/v1/uploads", Path(name)).json() == {"model": reference}
    else:
        assert reply_to("predict", {"model": {"file": str(tmp_path / name)}, "device": "l4"})[0] == 415
    assert not Path("ran").exists()


def test_external_data_is_refused(server):
    file = saved_onnx("net.onnx", save_as_external_data=True, size_threshold=0, location="net.data")
    assert "external data, which is not read here" in refusal(server.upload("/v1/predict", file, device="l4"))


def test_other_sites_and_names_are_refused_without_a_token(server):
    assert "only to localhost" in refusal(server.get("/v1/devices", headers={"Host": "rebound.example"}), 403)
    assert "other site" in refusal(server.post("/v1/predict", ROW, headers={"Origin": "https://a.example"}), 403)
    assert server.post("/v1/predict", ROW, headers={"Origin": server.url}).ok


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "is not JSON"),
        (b'{"model": 1,}', 400, "line 1, column 1"),
        (b"\xff\xff\xff", 400, "not UTF-8"),
        (b"[" * 30 + b"]" * 30, 400, "nests over 20"),
        (b"[" * 9000, 400, "nests over 20"),
        (b"[]" * 20_000, 413, "over 10,000 lists"),
        (ROW | {"input": "1" + " " * 30_000 + "z"}, 400, "Cannot read the input"),
        (ROW | {"input": "1 " * 100_000}, 413, "limit for one setting"),
        (ROW | {"price_per_hour": 10**400}, 400, "--price-per-hour is 1000"),
        ({"device": "l4"}, 400, "needs one model"),
        ({"model": MLP}, 400, "names no device"),
        (ROW | {"bacth": 2}, 400, "Did you mean batch?"),
        (ROW | {"precision": [None]}, 400, "holds a null"),
        (ROW | {"batch": 0}, 400, "--batch is 0"),
        (ROW | {"batch": [[1]]}, 400, "Give a whole number"),
        (ROW | {"price_per_hour": "cheap"}, 400, "price_per_hour: "),
        (ROW | {"model": "org/name"}, 400, "Did you mean hf:org/name?"),
        (ROW | {"model": "timm:resnet5O"}, 400, "Did you mean resnet50"),
        (ROW | {"model": "timm:\ud800"}, 400, "timm has no model"),
        (ROW | {"device": {"name": "x"}}, 400, "In the device"),
        (ROW | {"model": TINY_LLAMA | {"num_hidden_layers": 2000}}, 413, "limit is 1,024"),
        (ROW | {"model": TINY_LLAMA | {"num_hidden_layers": 100}}, 400, "over 3,000 operators"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_questions_get_their_cause(server, body, status, cause):
    body = body if isinstance(body, bytes) else json.dumps(body)
    assert cause in refusal(server.post("/v1/predict", data=body), status)


def test_limits_of_size(server):
    assert "limit is 256" in refusal(server.post("/v1/predict/batch", [ROW] * 257), 413)
    assert "limit is 2,048" in refusal(server.post("/v1/compare", {"model": MLP, "batch": [*range(1, 30)]}), 413)
    assert "1 MiB" in refusal(server.post("/v1/predict", data=iter([b" " * 2**19] * 3)), 413)  # no length is declared
    Path("net.onnx").write_bytes(bytes(3 * 2**20))
    assert "may have 2 MiB" in refusal(server.upload("/v1/uploads", Path("net.onnx")), 413)
    fields = {f"f{number}": "x" * 40_000 for number in range(2)}
    assert "64 KiB in all" in refusal(server.post("/v1/predict", files={"file": ("a.onnx", "x")}, data=fields), 413)
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=20)
    connection.request("POST", "/v1/predict", headers={"Content-Length": str(2**40)})  # and no body follows
    assert connection.getresponse().status == 413


def test_damaged_and_oversized_graphs(server):
    path = Path(forerun.capture(MLP, out="net"))
    record = json.loads(gzip.decompress(path.read_bytes()))
    for text, status, cause in [
        (json.dumps(record | {"ops": record["ops"] * 2000}), 400, "and the limit is 3,000"),
        (" " * 2**23, 400, "unpacks to over 1 MiB"),
        ("{}", 400, "net.graph.json.gz is damaged"),
        (json.dumps(record | {"step": record["step"] | {"batch": "one"}}), 422, "cannot be costed"),
    ]:
        path.write_bytes(gzip.compress(text.encode()))
        message = refusal(server.upload("/v1/predict", path, device="l4"), status)
        assert cause in message and "/" not in message


def test_old_uploads_make_way(server):
    references = []
    for number in range(9):
        Path("net.onnx").write_bytes(bytes([number]) * 2**21)
        references.append(server.upload("/v1/uploads", Path("net.onnx")).json()["model"])
    assert "Upload the file again" in refusal(server.post("/v1/predict", ROW | {"model": references[0]}), 404)
    assert "not an ONNX model" in refusal(server.post("/v1/predict", ROW | {"model": references[1]}))


def test_the_description_has_every_setting(server):
    content = server.get("/openapi.json").json()["paths"]["/v1/predict"]["post"]["requestBody"]["content"]
    assert set(content["application/json"]["schema"]["properties"]) >= set(NAMES)
    assert server.post("/v1/predict", content["application/json"]["example"]).ok


def test_schemathesis_finds_no_server_error(server):
    """A few cases a route. benchmarks/service.py runs many."""
    schema = schemathesis.openapi.from_dict(server.get("/openapi.json").json())
    operations = [found.ok() for found in schema.exclude(path="/v1/leaderboard").get_all_operations()]
    assert len(operations) >= 14
    checks = [schemathesis.checks.not_a_server_error, schemathesis.checks.response_schema_conformance]
    for operation in operations:

        @settings(max_examples=5, suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy())
        def holds(case):
            case.call_and_validate(server.url, session=server.session, checks=checks, timeout=200)

        holds()


def test_a_servers_budgets_and_trace_go_over_http(server):
    question = {"model": "chain:gpt(depth=2,width=1024,heads=8,inner=4096)", "device": "l4", "mode": "generate"}
    question |= {"precision": "bf16", "max_requests": 8}
    found = server.post("/v1/fit", json=question | {"require": ["ttft_p99_ms<30"]}).json()
    assert found["setting"] == "rate"
    assert found["prediction"]["costs"]["ttft_p99_ms"]["value"] < 30
    assert found["prediction"]["settings"]["rate"] == found["largest"]
    assert "budgets as text" in refusal(server.post("/v1/fit", json=question | {"require": [5]}))

    trace = [{"arrival_s": second, "seq": 100, "new_tokens": 10} for second in range(5)]
    answer = server.post("/v1/predict", json=question | {"trace": trace}).json()
    assert answer["throughput"]["requests_per_s"] == pytest.approx(5 / 4, rel=0.02)
