"""Training the `training` family and its baseline. The readings are made up, and live only in temporary folders."""

import csv
import json
import shutil
from dataclasses import astuple, replace
from itertools import product

import numpy as np
import pytest
from helpers import capture, resigned

import forerun
from forerun.cli import main
from forerun.devices import find_device
from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictors.training.collective_law import LinkConstants
from forerun.models.storage import load_predictor
from forerun.train.trainers.training.collectives import Timed, fit_law
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.stacks import CURRENT_TORCH

SLOWER = 1.3  # than the shipped predictor says
WIDTHS, UNSEEN_WIDTH = (1024, 1536, 2048, 3072), 2560
SEQ, VOCABULARY = 1024, 8192
LAYOUTS = [
    {"batch": 32, "devices": devices, "sharding": sharding, "accumulate": accumulate}
    for (devices, sharding), accumulate in product([(2, "ddp"), (8, "zero1"), (8, "fsdp")], [1, 4])
]
QUESTION = {"device": "a100-sxm-80gb", "mode": "train", "seq": SEQ}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for width in (*WIDTHS, UNSEEN_WIDTH):
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 128}
        config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
        config |= sizes | {"num_hidden_layers": 2, "vocab_size": VOCABULARY}
        (folder / f"{width}.json").write_text(json.dumps(config))
    return {int(path.stem): str(path) for path in folder.iterdir()}


def latency(model, **settings):
    return forerun.predict(model, **QUESTION | settings).costs["latency_ms"]


def write_table(path, models, time_ms, widths=WIDTHS):
    rows = [
        {"model": models[width], "group": f"w{width}", **QUESTION, **layout, "latency_ms": time_ms(width, layout)}
        for width, layout in product(widths, LAYOUTS)
    ]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def train_command(table, family, out):
    return ["train", "--table", str(table), "--family", family, "--out", str(out), "--no-track"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("jobs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_HOME", str(folder / "home"))
        table = write_table(
            folder / "jobs.csv", models, lambda width, layout: SLOWER * latency(models[width], **layout).value
        )
        with pytest.raises(SystemExit, match="0"):
            main(train_command(table, "training", folder / "predictor"))
    return folder / "predictor"


def test_a_factor_on_every_job_is_recovered_for_another_model_and_layout(trained, models):
    layout = {"batch": 32, "devices": 4, "sharding": "zero2", "accumulate": 2}
    own, shipped = (latency(models[UNSEEN_WIDTH], predictor=each, **layout) for each in (trained, None))
    assert own.value == pytest.approx(SLOWER * shipped.value, rel=0.03)
    assert own.low < SLOWER * shipped.value < own.high
    assert own.basis == "learned"


def test_a_table_with_no_collectives_keeps_the_shipped_law(trained):
    assert load_predictor(trained).law == load_predictor("training").law


def parameters(width):
    return 2 * 16 * width**2 + 2 * VOCABULARY * width + 5 * width


def test_the_baseline_finds_the_share_of_the_peak(forerun_cli, models, tmp_path):
    def at_40_percent_ms(width, layout):
        return 6 * parameters(width) * layout["batch"] * SEQ * layout["accumulate"] / (0.4 * 312e9)

    table = write_table(tmp_path / "jobs.csv", models, at_40_percent_ms)
    assert forerun_cli(*train_command(table, "mfu", tmp_path / "mfu")).status == 0
    baseline = load_predictor(tmp_path / "mfu")
    assert baseline.shares == pytest.approx([0.4])

    settings = Settings.parse({"mode": "train", "seq": SEQ} | LAYOUTS[-1])
    graph = capture(models[UNSEEN_WIDTH], **settings.for_one_gpu().chosen())
    captured = CapturedStep(graph, find_device(QUESTION["device"]), replace(settings, stack=CURRENT_TORCH))
    expected_ms = at_40_percent_ms(UNSEEN_WIDTH, LAYOUTS[-1])
    assert baseline.estimate(captured).costs["latency_ms"].value == pytest.approx(expected_ms)
    with pytest.raises(forerun.ForerunError, match="a baseline for the leaderboard"):
        latency(models[UNSEEN_WIDTH], predictor=tmp_path / "mfu")


@pytest.mark.parametrize("family", ["training", "mfu"])
def test_one_model_is_too_few(forerun_cli, models, tmp_path, family):
    table = write_table(tmp_path / "jobs.csv", models, lambda width, layout: 100, 4 * WIDTHS[:1])
    error = forerun_cli(*train_command(table, family, tmp_path / "out")).error
    assert "Add other models, or a group column with at least 3 values" in error


def test_jobs_of_other_models_are_refused_before_anything_is_saved(forerun_cli, tmp_path):
    lines = [f"chain:mlp(widths={width}x10),w{width},l4,train,{n},{n}" for width in WIDTHS for n in range(2, 8)]
    table = tmp_path / "jobs.csv"
    table.write_text("\n".join(["model,group,device,mode,accumulate,latency_ms", *lines]))
    error = forerun_cli(*train_command(table, "training", tmp_path / "out")).error
    assert "only from the training of language models" in error
    assert not (tmp_path / "out" / "card.json").exists()


def made_up_collectives(constants, link_gb_s):
    """The law, written out again."""
    for is_all_reduce, size_bytes, ranks in product([False, True], [4**power for power in range(4, 16)], [2, 4, 8]):
        steps = (1 + is_all_reduce) * (ranks - 1)
        share = constants.share * constants.all_reduce_gain**is_all_reduce
        share *= constants.per_halving_of_ranks ** {8: 0, 4: 1, 2: 2}[ranks]
        moving_us = steps * size_bytes / ranks / (1e3 * link_gb_s * share)
        time_us = constants.start_us + constants.step_us * steps + (constants.ramp_us * moving_us) ** 0.5 + moving_us
        yield Timed(f"card at {link_gb_s}", link_gb_s, is_all_reduce, size_bytes, ranks, time_us / 1e6)


def test_the_law_of_collectives_recovers_known_constants():
    fabric = LinkConstants(start_us=8, step_us=2, ramp_us=4, share=0.8, all_reduce_gain=1.2, per_halving_of_ranks=0.9)
    pcie = replace(fabric, share=0.2, per_halving_of_ranks=1.8)
    links = [(fabric, 300), (fabric, 450), (pcie, 16), (pcie, 32)]
    timed = [each for constants, link_gb_s in links for each in made_up_collectives(constants, link_gb_s)]
    law = fit_law(timed)
    for kind, known in {"fabric": fabric, "pcie": pcie}.items():
        # Only a few sizes show the ramp, so it stays near where the fit starts.
        found = replace(law.constants[kind], ramp_us=known.ramp_us)
        assert astuple(found) == pytest.approx(astuple(known), rel=0.1)
        assert found.share == pytest.approx(known.share, rel=0.05)
    assert law.fabric_factors == pytest.approx({"300 GB/s": 1, "450 GB/s": 1}, abs=0.01)
    with pytest.raises(forerun.ForerunError, match="over pcie need rows of two kinds of GPU"):
        fit_law([each for each in timed if each.link_gb_s != 16])


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("op_classes",), []),
        (("collectives",), None),
        (("collectives", "constants", "fabric", "share"), 0),
        (("collectives", "fabric_factors", "300 GB/s"), -1),
        (("collectives", "errors", "pcie among 8", "low"), 0),
    ],
)
def test_a_damaged_card_is_refused(trained, tmp_path, path, value):
    folder = shutil.copytree(trained, tmp_path / "damaged")
    card = json.loads((folder / "card.json").read_text())
    record = card["fitted"]
    for key in path[:-1]:
        record = record[key]
    record[path[-1]] = value
    (folder / "card.json").write_text(json.dumps(card))
    with pytest.raises(forerun.ForerunError, match="damaged"):
        load_predictor(folder)


@pytest.mark.parametrize("damage", [lambda weights: weights[1:], lambda weights: weights * np.nan])
def test_damaged_weights_are_refused(trained, tmp_path, damage):
    weights = damage(load_predictor(trained).arrays()["weights"])
    folder = resigned(shutil.copytree(trained, tmp_path / "damaged"), {"weights": weights})
    with pytest.raises(forerun.ForerunError, match="damaged"):
        load_predictor(folder)
