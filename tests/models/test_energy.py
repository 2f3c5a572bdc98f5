"""Energy, power and price. The readings that a law is fitted to here are made up."""

import json
import shutil
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import forerun
from forerun._util.progress import silent
from forerun.data.dataset import Dataset
from forerun.data.measurement import Measurement
from forerun.devices import catalogue, find_device
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Errors
from forerun.models.core.interface import Cost
from forerun.models.predictors.power import Constants, Measured, chip_key
from forerun.models.storage import load_predictor
from forerun.train.data.rows import load_recipe_rows
from forerun.train.pipeline import train_predictor
from forerun.train.recipe import Recipe
from forerun.train.trainers.power import collect_readings, fit_power_law, train_power
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import resolve_source

ROOT = Path(__file__).parents[2]
A100 = find_device("a100-pcie-40gb")
GPUS = [device for device in catalogue() if device.kind == "gpu" and "fp16" in device.peak_tflops]
SMALL, LARGE = "kernel:dense(rows=64,outputs=512,inputs=512)", "kernel:dense(rows=8192,outputs=8192,inputs=8192)"


@cache
def graph_of(model, precision):
    inputs = None if isinstance(model, str) else torch.empty(1, model.in_features)
    return resolve_source(model, inputs).capture(Settings(precision=precision), DispatchConfig())


def estimate(model, device, latency, precision="bf16", law=None, **settings):
    captured = CapturedStep(graph_of(model, precision), device, Settings(stack="torch-2.7.1", **settings))
    latency = latency if isinstance(latency, Cost) else Cost(latency, latency, latency, "learned")
    return (law or load_predictor().power_law).estimate(captured, latency)


def test_an_idle_card_draws_what_upstream_read_and_a_busy_one_its_limit():
    for name, clock_mhz, idle_w in (("a100-pcie-40gb", 900, 47), ("a100-pcie-40gb", 1410, 67), ("h100", 1830, 118)):
        power = estimate(SMALL, find_device(name), 100, clock_mhz=clock_mhz).costs["power_w"]
        assert power.value == pytest.approx(idle_w, rel=0.12) and power.basis == "learned"
    busy = estimate(LARGE, A100, 4.2)
    assert 240 < busy.costs["power_w"].value <= busy.costs["power_w"].high == pytest.approx(250)
    assert "250 W limit" in busy.assumptions[0]


@given(
    st.sampled_from(GPUS),
    st.sampled_from([SMALL, LARGE]),
    st.floats(0.01, 1e4),
    st.floats(1, 3),
    st.integers(200, 2800),
)
def test_power_is_under_the_limit_and_follows_the_clock(device, model, time_ms, doubt, clock_mhz):
    latency = Cost(time_ms, time_ms / doubt, time_ms * doubt, "learned")
    costs, faster = (
        estimate(model, device, latency, "fp16", clock_mhz=mhz).costs for mhz in (clock_mhz, clock_mhz + 90)
    )
    energy, power = costs["energy_j"], costs["power_w"]
    assert 0 < power.low < power.value <= power.high <= device.power_w
    assert 0 < energy.low < energy.value < energy.high
    assert energy.value == pytest.approx(power.value * time_ms / 1e3)
    assert faster["power_w"].value >= power.value


def test_the_latencys_doubt_counts_as_far_as_energy_depends_on_time():
    law = replace(load_predictor().power_law, unseen_model=Errors(100, 5.0, 1 / 1.15, 1.15))  # under the latency's 1.3

    def width(model, time_ms):
        latency = Cost(time_ms, time_ms / 1.3, time_ms * 1.3, "learned")
        energy = estimate(model, A100, latency, law=law, clock_mhz=600)
        return energy.costs["energy_j"].high / energy.costs["energy_j"].value

    assert 1.3 < width(SMALL, 100) < 1.4 and width(LARGE, 10) < 1.22


def test_a_file_with_a_locked_clock_is_the_card_at_that_clock():
    card = find_device("a10")
    by_setting = estimate(LARGE, card, 30, clock_mhz=900).costs["energy_j"]
    by_file = estimate(LARGE, replace(card.at_clock(900), name="mine"), 30).costs["energy_j"]
    assert by_file.value == pytest.approx(by_setting.value) and by_file.basis == "extrapolated"
    # Over 60 ms, since the power limit would hold the free card's energy down in a shorter step.
    locked, free = (estimate(LARGE, card, 60, clock_mhz=mhz).costs for mhz in (900, None))
    assert free["power_w"].value < 0.95 * card.power_w and locked["energy_j"].value < 0.8 * free["energy_j"].value


def test_each_step_outside_the_data_is_named_and_widens_the_interval():
    def doubt(device=A100, **changes):
        found = estimate(SMALL, device, 10, **changes)
        return found.costs["energy_j"].high / found.costs["energy_j"].value, found.assumptions[0]

    known, relative, stranger = (doubt(find_device(name))[0] for name in ("a100-pcie-40gb", "a30", "l40s"))
    assert 1.05 < known < relative < stranger < doubt(find_device("mi300x"))[0]
    h100 = {"device": find_device("h100"), "clock_mhz": 1830}  # whose power was measured in bf16 alone
    for usual, changes, reason in (
        (h100, {"precision": "fp16"}, "in fp16"),
        ({}, {"runtime": "compiled"}, "compiled inference"),
    ):
        assert doubt(**usual, **changes)[0] > doubt(**usual)[0] and reason in doubt(**usual, **changes)[1]
    assert "near this clock" in doubt(find_device("h100"), clock_mhz=900)[1]
    assert "reading weights" in estimate(nn.Linear(8192, 8192, device="meta"), A100, 0.11).assumptions[0]


def test_a_card_with_no_power_limit_gets_a_note_and_a_cpu_nothing(tmp_path):
    lines = (ROOT / "data/devices/l4.toml").read_text().partition("[sources]")[0].splitlines()
    (file := tmp_path / "card.toml").write_text("\n".join(line for line in lines if "power_w" not in line))
    answer = forerun.predict(SMALL, device=file)
    assert "energy_j" not in answer.costs and "states no power_w" in str(answer)
    assert "power_w" not in forerun.predict(SMALL, device="i9-10940x").costs


def test_a_predictor_with_no_law_borrows_the_shipped_one_and_a_damaged_law_is_refused(forerun_cli, tmp_path):
    old = ROOT / "tests/formats/v1/predictor"
    assert "energy_j" not in load_predictor(old).costs and "energy_j" in load_predictor().costs
    costs = forerun.predict(LARGE, device="h100", predictor=old).costs
    assert costs["energy_j"].value == pytest.approx(costs["power_w"].value * costs["latency_ms"].value / 1e3)
    folder = shutil.copytree(ROOT / "models/mlp", tmp_path / "mine")
    card = json.loads((folder / "card.json").read_text())
    card["fitted"]["power"]["constants"]["static"] = -1
    (folder / "card.json").write_text(json.dumps(card))
    assert "power law is malformed" in forerun_cli("predict", SMALL, "--device", "l4", "--predictor", folder).error


def test_training_finds_the_constants_that_made_its_rows(tmp_path):
    constants = Constants(static=0.16, tensor=0.35, knee_mhz=900, rise=0.5)
    truth = replace(load_predictor().power_law, constants=constants, kernel_factors={})
    dataset, rows = Dataset(tmp_path / "rows"), []
    for size in range(1024, 8193, 1024):
        graph_hash = dataset.add_graph(graph_of(model := f"kernel:dense(rows={size},outputs=4096,inputs=4096)", "bf16"))
        for clock_mhz in range(600, 1401, 160):
            time_ms = 0.5 + size / clock_mhz / 3
            costs = {"energy_j": estimate(model, A100, time_ms, law=truth, clock_mhz=clock_mhz).costs["energy_j"].value}
            settings = Settings(precision="bf16", stack="torch-2.7.1", clock_mhz=clock_mhz)
            row = Measurement("made-up", "", model, A100.name, settings, "", costs=costs | {"latency_ms": time_ms})
            rows.append(replace(row, group=str(size), graph_hash=graph_hash))
    dataset.add(rows)
    recipe = Recipe(family="roofline", datasets=(str(dataset.folder),), folds=2)
    assert train_predictor(recipe, tmp_path / "out").card.metrics.keys() == {"latency_ms"}
    law = load_predictor(tmp_path / "out").power_law
    found, wanted = (asdict(each.constants) for each in (law, truth))
    assert all(found[name] == pytest.approx(wanted[name], rel=0.1) for name in ("static", "tensor", "knee_mhz", "rise"))
    assert law.unseen_model.rows < len(rows) and law.unseen_model.mape_percent < 1 and law.unseen_chip is None
    assert train_power(replace(recipe, costs=("latency_ms", "energy_j")), load_recipe_rows(recipe), silent) is None
    assert train_power(recipe, {dataset: rows[:20]}, silent) is None


def test_a_price_gives_the_cost_of_a_million_with_the_latencys_interval(forerun_cli):
    question = ("predict", LARGE, "--device", "h100", "--precision", "bf16")
    answer = forerun_cli(*question, "--price-per-hour", 3.6, "--json").json
    latency, price = answer["costs"]["latency_ms"], answer["price"]["per_million_samples"]
    assert all(price[end] == pytest.approx(latency[end]) for end in ("value", "low", "high"))
    assert "a million samples at 3.6 an hour" in forerun_cli(*question, "--price-per-hour", 3.6).out
    assert forerun_cli(*question, "--json").json["price"] is None
    for bad in (0, -1, "nan", "inf"):
        assert "above 0" in forerun_cli(*question, "--price-per-hour", bad).error


def test_a_price_counts_every_gpu_that_shares_the_work(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 64}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 100, "dtype": "bfloat16"}
    (file := tmp_path / "config.json").write_text(json.dumps(config | sizes))
    question = {"device": "h100", "price_per_hour": 3.6, "seq": 8}
    shared = forerun.predict(str(file), mode="generate", runtime="serving", tensor_parallel=2, new_tokens=4, **question)
    time_ms = shared.costs["latency_ms"].value
    assert shared.price["per_million_tokens"].value == pytest.approx(2 * time_ms / 4)
    assert shared.costs["energy_j"].value == pytest.approx(2 * shared.costs["power_w"].value * time_ms / 1e3)
    sharded = forerun.predict(str(file), mode="train", sharding="ddp", devices=4, **question)
    assert sharded.price["per_million_tokens"].value == pytest.approx(4 * sharded.costs["latency_ms"].value / (4 * 8))
    assert "4 x 3.6 an hour" in str(sharded)


def test_a_table_may_give_each_row_its_price(forerun_cli, tmp_path):
    cells = "".join(f'"{SMALL}",l4,{price}\n' for price in (2, "", "free"))
    (file := tmp_path / "table.csv").write_text(f"model,device,price_per_hour\n{cells}")
    own, usual, bad = map(
        json.loads, forerun_cli("predict", "--table", file, "--price-per-hour", 1, "--json").out.splitlines()
    )
    assert (own["price"]["per_hour"], usual["price"]["per_hour"]) == (2, 1) and "Row 4" in bad["error"]
    assert "a million samples" in forerun_cli("predict", "--table", file).out


def made_up_readings(tmp_path, truth, device, models, times_ms):
    dataset, rows = Dataset(tmp_path / "rows"), []
    for model in models:
        graph_hash = dataset.add_graph(graph_of(model, "bf16"))
        for run, time_ms in enumerate(times_ms):
            costs = {"energy_j": estimate(model, device, time_ms, law=truth).costs["energy_j"].value}
            settings = Settings(precision="bf16", stack="torch-2.7.1")
            row = Measurement(
                "made-up", str(run), model, device.name, settings, "", costs=costs | {"latency_ms": time_ms}
            )
            rows.append(replace(row, group=model, graph_hash=graph_hash))
    dataset.add(rows)
    return collect_readings({dataset: rows}, silent)


def test_training_finds_which_kind_of_kernel_is_costly(tmp_path):
    truth = replace(load_predictor().power_law, constants=Constants(), kernel_factors={"softmax": 2.0})
    kinds = ("softmax", "layer_norm")
    models = [f"kernel:row_norm(op={kind},rows={rows},width=4096)" for kind in kinds for rows in (8192, 16384, 32768)]
    law = fit_power_law(made_up_readings(tmp_path, truth, A100, models, np.geomspace(1, 6, 30).tolist()))
    # Six models do not overrule the pull to no factor.
    assert 1.3 < law.kernel_factors["softmax"] / law.kernel_factors["layer_norm"] < 2


def test_a_card_that_was_held_below_its_limit_is_predicted_there(tmp_path):
    shipped = load_predictor().power_law
    capped = Measured((1410, 1410), ("bf16",), held_w=210)
    truth = replace(shipped, chips={chip_key(A100): capped})
    models = [f"kernel:dense(rows={rows},outputs=8192,inputs=8192)" for rows in (6144, 7168, 8192)]
    law = fit_power_law(made_up_readings(tmp_path, truth, A100, models, np.geomspace(2, 12, 30).tolist()))
    busy = estimate(LARGE, A100, 4.2, law=law)
    assert busy.costs["power_w"].value == 210 and busy.costs["power_w"].high < 220
    assert "210 W allows, to which the measured card was held" in busy.assumptions[0]
