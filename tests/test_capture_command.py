"""`forerun capture`."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from helpers import TINY_LLAMA

import forerun

MLP = "chain:mlp(widths=512x2048x10)"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "flags",
    [
        ("--mode", "train", "--seq", 32, "--batch", 4, "--optimizer", "sgd", "--checkpointing"),
        ("--mode", "generate", "--runtime", "serving", "--seq", 32, "--new-tokens", 8),
    ],
)
def test_a_captured_graph_costs_what_its_model_does(forerun_cli, flags):
    Path("config.json").write_text(json.dumps(TINY_LLAMA))
    assert forerun_cli("capture", "config.json", *flags).out.startswith("Saved model.graph.json.gz: ")
    saved = forerun_cli("predict", "model.graph.json.gz", "--device", "l4", "--json").json
    assert saved["costs"] == forerun_cli("predict", "config.json", "--device", "l4", *flags, "--json").json["costs"]


def test_a_graph_holds_no_weights():
    modules = [torch.nn.Linear(512, 512) for _ in range(2)]
    one, other = (Path(forerun.capture(each, torch.randn(4, 512), out=f"{id(each)}.json.gz")) for each in modules)
    assert one.read_bytes() == other.read_bytes() and len(gzip.decompress(one.read_bytes())) < 2000


def test_a_graph_warns_on_a_device_that_would_run_other_kernels():
    Path("config.json").write_text(json.dumps(TINY_LLAMA))
    saved = forerun.capture("config.json", out="net", seq=32, precision="fp16")
    assert "would not run _scaled_dot_product_flash" in " ".join(forerun.predict(saved, device="t4").warnings)
    assert "captured for another" not in " ".join(forerun.predict(saved, device="l4").warnings)


def test_capture_refuses_what_it_would_lose(forerun_cli, tmp_path):
    assert "does not record --runtime compiled" in forerun_cli("capture", MLP, "--runtime", "compiled").error
    assert "names no file" in forerun_cli("capture", MLP, "--out", tmp_path).error
    Path("file").touch()
    assert "Cannot write" in forerun_cli("capture", MLP, "--out", "file/net").error
