"""Stages that take their costs from the predictors."""

import json
import math
import re
import shutil
from dataclasses import astuple
from pathlib import Path

import pytest
from helpers import TINY_LLAMA, TWIN_OF_4090

import forerun

ROOT = Path(__file__).parents[2]
TAGGER = {"model": "net/jet_tagger.py:build"}


@pytest.fixture
def staged(tmp_path):
    """One sensor and one stage, in a folder that is not the working one."""
    (tmp_path / "net").mkdir()
    shutil.copy(ROOT / "examples/jet_tagger.py", tmp_path / "net")

    def run(rate, top="", **keys):
        stage = "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
        text = f'{top}\nsensor.s = {{ rate = "{rate}", size = "1 kB" }}\n[stage.m]\nfrom = "s"\n{stage}'
        (tmp_path / "p.toml").write_text(text)
        return forerun.pipeline(tmp_path / "p.toml").alternatives[0]

    return run


def predicted(**question):
    return forerun.predict(f"{ROOT}/examples/jet_tagger.py:build", **question)


def ends(cost):
    return astuple(cost)[:3]


def test_a_gpus_intervals_and_basis_reach_the_totals(staged, tmp_path):
    (tmp_path / "mine.toml").write_text(TWIN_OF_4090)
    question = {"batch": 4096, "precision": "fp16", "predictor": "mlp"}
    found = staged("400 MHz", **TAGGER, device="mine.toml", **question)
    costs = predicted(device=tmp_path / "mine.toml", **question).costs
    steps_per_s = 400e6 / 4096
    watts = [steps_per_s * each for each in ends(costs["energy_j"])]
    assert ends(found.costs["power_w"]) == pytest.approx(watts)
    assert ends(found.costs["useful_samples_per_j"]) == pytest.approx([400e6 / watts[end] for end in (0, 2, 1)])
    assert ends(found.devices["my-gpu"]) == tuple(math.ceil(steps_per_s * ms / 1e3) for ms in ends(costs["latency_ms"]))
    assert ends(found.costs["latency_ms"]) == pytest.approx([ms + 4095 / 400e3 for ms in ends(costs["latency_ms"])])
    assert found.costs["useful_samples_per_j"].basis == costs["energy_j"].basis == "extrapolated"
    assert (found.parts[-1].power_source, found.fits) == ("predicted", True)
    assert found.devices["my-gpu"].low < found.devices["my-gpu"].high


def test_an_idle_gpu_is_warned_of_until_its_power_is_given(staged):
    bare, told = (staged("1 Hz", **TAGGER, device="l4", **keys) for keys in ({}, {"idle_power": "20 W"}))
    assert "m: Its devices are idle for 100% of the time" in " ".join(bare.warnings)
    assert "idle" not in " ".join(told.warnings)
    assert told.costs["power_w"].value == pytest.approx(20, rel=0.01)


def test_a_fixed_count_warns_where_the_interval_needs_more(staged):
    rate = 0.99 * predicted(device="l4").throughput["samples_per_s"]
    found = staged(f"{rate} Hz", **TAGGER, device="l4", count=1, busy_power="50 W")
    assert "1 may be too few" in " ".join(found.warnings)
    assert (found.costs["power_w"].value, found.costs["power_w"].high) == pytest.approx((49.5, 50))
    assert found.parts[-1].power_source == "given"


def test_gpus_that_share_a_model_are_counted_together(staged, tmp_path):
    (tmp_path / "net/config.json").write_text(json.dumps(TINY_LLAMA))
    question = {"device": "h100", "mode": "generate", "runtime": "serving", "batch": 4, "seq": 16, "new_tokens": 4}
    costs = forerun.predict(tmp_path / "net", tensor_parallel=2, **question).costs
    rate = 2.2 * 4e3 / costs["latency_ms"].value  # the work of 2.2 pairs
    found = staged(f"{rate} Hz", model="net", tensor_parallel=2, **question)
    assert found.devices["h100-sxm"].value == 6
    assert found.costs["power_w"].value == pytest.approx(rate * costs["energy_j"].value / 4)


def test_each_gpu_of_a_sharded_step_takes_a_batch(staged):
    question = {"device": "l4", "mode": "train", "batch": 8, "sharding": "ddp", "devices": 4}
    answer = predicted(**question)
    rate = 5 / 4 * answer.throughput["samples_per_s"]  # of five GPUs
    found = staged(f"{rate} Hz", **TAGGER, **question)
    assert (found.devices["l4"].value, found.parts[-1].busy_share.value) == pytest.approx((8, 5 / 8))
    assert found.costs["power_w"].value == pytest.approx(5 * answer.costs["power_w"].value)


def test_a_technology_factor_makes_a_predicted_power_extrapolated(staged):
    question = {"model": "torchvision:resnet18", "input": "3x64x64", "batch": 512, "precision": "bf16"}
    now, later = (
        staged("1 kHz", top, device="a100-pcie-40gb", **question).costs["power_w"]
        for top in ("", "technology_factor = 4")
    )
    assert (now.basis, later.basis, later.high) == ("learned", "extrapolated", pytest.approx(now.high / 4))


def test_an_fpga_is_timed_by_its_cycles_and_powered_by_the_file(staged):
    design = {"device": "xcu250", "precision": "fixed<8,3>", "reuse": 4}
    found, costs = staged("120 MHz", **TAGGER, **design, power="40 W"), predicted(**design).costs
    assert (costs["interval_cycles"].value, found.devices["xcu250"].value) == (4, 3)  # each takes 50 MHz
    assert found.costs["latency_ms"].value == pytest.approx(costs["cycles"].value / 200e3)
    assert astuple(found.costs["power_w"]) == (120, 120, 120, "analytical")
    assert "Its power on xcu250 is the file's figure, not a prediction." in found.parts[-1].assumptions
    assert staged("120 MHz", **TAGGER, **design, power="40 W", clock="480 MHz").devices["xcu250"].value == 1


def test_a_design_that_does_not_fit_or_meet_its_clock_says_so(staged):
    design = {"device": "lfe5u-85f", "precision": "fixed<8,3>", "reuse": 16}
    found = staged("1 MHz", **TAGGER, **design, power="2 W", clock="400 MHz")
    assert (found.fits, found.to_dict()["verdict"]) == (False, "does not fit")
    assert re.search("m: This does not fit lfe5u-85f.*m: The clock is above the pre", " ".join(found.warnings))
    unclocked, costs = staged("1 MHz", **TAGGER, **design, power="2 W"), predicted(**design).costs
    assert unclocked.costs["latency_ms"].high == pytest.approx(costs["cycles"].high / costs["fmax_mhz"].low / 1e3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"device": "xcu250"}, "line 3, stage.m: Forerun predicts no power on xcu250"),
        ({"device": "i9-10940x"}, "predicts no power on i9-10940x"),
        ({}, "device is missing"),
        ({"device": "rtx409"}, "stage.m: .*rtx4090"),
        ({"device": "l4", "bach": 2}, "line 7, stage.m.bach: There is no such key. Did you mean batch"),
        ({"device": "l4", "batch": 0}, "line 3, stage.m: --batch is 0"),
        ({"device": "l4", "devices": 2}, "write count"),
        ({"device": "l4", "clock": "1 GHz"}, "clock only applies to an FPGA"),
        ({"device": "l4", "predictor": "mine"}, "There is no predictor '/.*/mine'"),
        ({"device": "l4", "model": "jet_tagger.py:build"}, "There is no file /.*/jet_tagger.py"),
    ],
)
def test_a_stages_faulty_question_is_named(staged, keys, message):
    with pytest.raises(forerun.ForerunError, match=message):
        staged("1 Hz", **TAGGER | keys)


def test_the_docs_show_what_the_example_prints(forerun_cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/pipelines.md").read_text()
    command, shown = re.search(r"```text\n\$ forerun (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert forerun_cli(*command.split()).out.startswith(shown)
