"""`forerun calibrate`. Apart from one real run, the timings are made up and live in temporary folders."""

import csv
import json

import numpy as np
import pytest
from helpers import capture
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun.devices import find_device
from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictors.calibration import TRAITS
from forerun.models.storage import load_predictor
from forerun.train.calibration.posterior import most_informative
from forerun.workloads.core.settings import Settings

PRODUCTS = [f"kernel:gemm(m={size},n=4096,k=4096)" for size in (1024, 2048, 4096, 8192, 3000)]
STREAMS = [f"kernel:elementwise(rows={size},width=8192)" for size in (8192, 12000, 16384, 20000, 10000)]


def latency(model, device, **settings):
    return forerun.predict(model, device=device, **settings).costs["latency_ms"]


def made_up_ms(model, like="l4"):
    """A card whose products take twice the predicted time, and whose memory is as predicted."""
    return latency(model, like).value * (2 if "gemm" in model else 1)


def write_table(folder, rows):
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "rows.csv"


@pytest.fixture
def calibrated(forerun_cli, tmp_path):
    def run(device, *flags, like="l4", extra=(), out="out"):
        rows = [[model, made_up_ms(model, like) / 1e3] for model in PRODUCTS[:-1] + STREAMS[:-1]]
        table = write_table(tmp_path, [["Model", "Latency (s)"], *rows, *extra])
        return forerun_cli(
            "calibrate", "--device", device, "--table", table, "--out", tmp_path / out, "--json", *flags
        ).json

    return run


def test_each_kind_of_kernel_gets_its_own_factor_and_a_narrower_interval(calibrated, tmp_path):
    report = calibrated("l4")
    assert report["mape_percent"]["before"] == pytest.approx(25) and report["mape_percent"]["after"] < 3
    for model in (PRODUCTS[-1], STREAMS[-1]):
        answer, before = forerun.predict(model, device="l4", predictor=tmp_path / "out"), latency(model, "l4")
        after = answer.costs["latency_ms"]
        assert after.value == pytest.approx(made_up_ms(model), rel=0.04)
        assert after.low < made_up_ms(model) < after.high < after.low * before.high / before.low
        assert sum(layer.latency_ms for layer in answer.layers) == pytest.approx(after.value)
        assert "calibrated on 8 measurements of l4" in " ".join(answer.assumptions)


def test_what_was_not_timed_is_not_called_learned(calibrated, tmp_path):
    calibrated("l4")
    out = tmp_path / "out"
    assert latency(PRODUCTS[-1], "t4", predictor=out) == latency(PRODUCTS[-1], "t4")
    questions = {
        "the measurements are fp32, not bf16": (PRODUCTS[-1], {"precision": "bf16"}),
        "unlike the steps that were timed": ("chain:mlp(widths=8x8x8)", {}),
    }
    for reason, (model, changes) in questions.items():
        answer = forerun.predict(model, device="l4", predictor=out, **changes)
        assert answer.costs["latency_ms"].basis == "extrapolated" and reason in answer.warnings[0]


def test_a_new_stack_leaves_the_cards_old_ones_alone(calibrated, tmp_path):
    calibrated("rtx4090", "--stack", "2.14", like="rtx4090")
    new = forerun.predict(PRODUCTS[-1], device="rtx4090", predictor=tmp_path / "out")
    assert new.settings["stack"] == "torch-2.14.1"
    assert new.costs["latency_ms"].value == pytest.approx(made_up_ms(PRODUCTS[-1], "rtx4090"), rel=0.04)
    assert latency(PRODUCTS[-1], "rtx4090", predictor=tmp_path / "out", stack="2.9.1") == latency(
        PRODUCTS[-1], "rtx4090"
    )


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_device_with_no_data_sheet_is_known_by_its_name(calibrated, forerun_cli, tmp_path, kind):
    report, out = calibrated("Pixel 9", "--kind", kind), tmp_path / "out"
    assert report["mape_percent"]["before"] is None and "no data sheet" in report["warnings"][0]
    answer = forerun.predict(PRODUCTS[-1], device="pixel 9", predictor=out)
    assert answer.costs["latency_ms"].value == pytest.approx(made_up_ms(PRODUCTS[-1]), rel=0.1)
    assert (list(answer.costs), answer.fits) == (["latency_ms"], None)
    question = ("predict", PRODUCTS[0], "--device", "Pixel 9")
    assert "Unknown device" in forerun_cli(*question).error
    assert "no data sheet" in forerun_cli(*question, "--predictor", out, "--plot", tmp_path / "a.png").error


def test_calibrations_of_several_devices_add_up(calibrated, tmp_path):
    calibrated("l4")
    calibrated("t4", "--predictor", tmp_path / "out", like="t4", out="both")
    for device in ("l4", "t4"):
        found = latency(PRODUCTS[-1], device, predictor=tmp_path / "both").value
        assert found == pytest.approx(made_up_ms(PRODUCTS[-1], device), rel=0.04)


def test_a_disturbed_timing_is_shown_and_steers_little_and_a_bad_model_is_listed(calibrated, tmp_path):
    slow = "kernel:gemm(m=5000,n=4096,k=4096)"
    report = calibrated("l4", extra=[[slow, 3 * made_up_ms(slow) / 1e3], ["kernel:nothing", 1]])
    assert report["rows"][-1]["after_ms"] / report["rows"][-1]["measured_ms"] == pytest.approx(1 / 3, rel=0.05)
    assert report["warnings"][0].startswith("Row 11 (kernel:nothing) is left out")
    assert "Check its timing" in report["warnings"][1]
    found = latency(PRODUCTS[-1], "l4", predictor=tmp_path / "out").value
    assert found == pytest.approx(made_up_ms(PRODUCTS[-1]), rel=0.05)


@pytest.mark.parametrize("factor", [0.1, 5, 20])
def test_one_factor_on_everything_is_found_when_some_steps_wait_for_the_host(forerun_cli, tmp_path, factor):
    models = [*PRODUCTS[:2], *STREAMS[:2], *(f"chain:mlp(widths={'x'.join('8' * depth)})" for depth in (3, 6, 9))]
    table = write_table(tmp_path, [["model", "latency_ms"], *([m, factor * latency(m, "l4").value] for m in models)])
    report = forerun_cli("calibrate", "--device", "l4", "--table", table, "--out", tmp_path / "out", "--json").json
    assert report["mape_percent"]["after"] < 6


def test_rows_that_disagree_give_a_wide_interval_and_say_so(forerun_cli, tmp_path):
    rows = [[model, made_up_ms(model) * factor] for model, factor in zip(PRODUCTS, (1, 3, 0.4, 2, 0.6), strict=True)]
    forerun_cli(
        "calibrate",
        "--device",
        "l4",
        "--table",
        write_table(tmp_path, [["model", "latency_ms"], *rows]),
        "--out",
        tmp_path / "out",
    )
    answer = forerun.predict(PRODUCTS[1], device="l4", predictor=tmp_path / "out")
    assert answer.costs["latency_ms"].high > 2 * answer.costs["latency_ms"].value
    assert "missed its own rows" in answer.warnings[0]


def test_only_an_earlier_try_is_overwritten(calibrated, forerun_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        calibrated("Card", "--kind", "gpu", out="mlp")
    command = ("calibrate", "--table", "rows.csv", "--out", "mlp", "--device")
    assert "add to it with --predictor ./mlp" in forerun_cli(*command, "t4").error
    assert "--predictor ./mlp" in forerun_cli(*command, "CARD", "--predictor", "./mlp").out
    assert [(each.device.name, each.device.kind) for each in load_predictor("./mlp").calibrations] == [("Card", "gpu")]


@pytest.fixture
def small_pool(tmp_path, monkeypatch):
    models = ["chain:mlp(widths=512x512x512)", "chain:cnn(widths=3x16x16x10,size=32)", "generated:transformer(seed=1)"]
    (tmp_path / "calibration-pool.txt").write_text("\n".join(["# comment", *models]))
    monkeypatch.setattr("forerun.api.calibration.content_folder", lambda _: tmp_path)


def test_suggested_steps_come_back_as_a_table_once_filled_in(forerun_cli, small_pool, tmp_path):
    path, command = tmp_path / "to-do.csv", ("calibrate", "--device", "l4", "--precision", "bf16")
    assert "Wrote 5 steps" in forerun_cli(*command, "--suggest", path, "--rows", 5).out
    assert "exists already" in forerun_cli(*command, "--suggest", path).error
    assert "Row 2: latency_ms is empty" in forerun_cli(*command[:3], "--table", path, "--out", tmp_path / "out").error
    path.write_text(path.read_text().replace(",\n", ",2\n"))
    assert "Mean error of 5 rows" in forerun_cli(*command[:3], "--table", path, "--out", tmp_path / "out").out
    assert load_predictor(tmp_path / "out").calibrations[0].regimes[0].precision == "bf16"


def test_a_pool_of_which_nothing_fits_is_refused(forerun_cli, small_pool, tmp_path):
    command = ("calibrate", "--device", "t4", "--batch", 2**24, "--suggest", tmp_path / "to-do.csv")
    assert "No model of the pool runs and fits" in forerun_cli(*command).error


def test_this_machine_is_timed_on_the_spot_and_the_timings_are_kept(
    forerun_cli, small_pool, probed, tmp_path, monkeypatch
):
    # Threads that wait for one another on busy cores can take fifty times as long, which is refused as a wrong unit.
    monkeypatch.setattr("forerun.collectors.host.usable_cores", lambda: 1)
    first = forerun_cli("calibrate", "--device", "cpu", "--rows", 3, "--out", tmp_path / "out", "--json").json
    assert "min_time_s" in forerun_cli("calibrate", "--device", "cpu", "--min-time", -1, "--out", tmp_path / "no").error
    command = (
        "calibrate",
        "--device",
        "cpu",
        "--table",
        tmp_path / "out/measurements.csv",
        "--out",
        tmp_path / "again",
    )
    assert forerun_cli(*command, "--json").json["rows"] == first["rows"] and len(first["rows"]) == 3
    assert "would be overwritten" in forerun_cli("calibrate", "--device", "cpu", "--out", tmp_path / "out").error
    answer = forerun.predict(first["rows"][0]["model"], device="cpu", predictor=tmp_path / "out")
    assert "calibrated on 3 measurements" in " ".join(answer.assumptions)


@pytest.fixture(scope="module")
def steps():
    base, device, chosen = load_predictor("mlp"), find_device("l4"), Settings.parse({"stack": "2.9.1"})
    models = [*PRODUCTS, *STREAMS, "chain:mlp(widths=8x8x8)", "generated:cnn(seed=1)"]
    return [base.uncalibrated(CapturedStep(capture(model), device, chosen), device) for model in models]


def test_the_first_picks_are_unlike_each_other(steps):
    kinds = {min(index // 5, 2) for index in most_informative(steps[:11], 3)}
    assert kinds == {0, 1, 2}


@settings(max_examples=20)
@given(st.integers(0, 11), st.integers(0, 2**16))
def test_the_gradient_is_that_of_the_steps_time(steps, index, seed):
    weights, direction = np.random.default_rng(seed).normal(0, 0.3, (2, len(TRAITS)))
    here, there = (steps[index].under(weights + size * direction) for size in (0, 1e-7))
    assert np.log(there.total_s / here.total_s) / 1e-7 == pytest.approx(here.gradient @ direction, abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([[PRODUCTS[0], "l4", 1]] * 4, "--device l4", "at least 3 different steps, and has 1"),
        ([["kernel:nothing", "l4", 1]], "--device l4", "Row 2 (kernel:nothing) is left out"),
        ([[PRODUCTS[0], "l4", -1]], "--device l4", "-1 is not positive"),
        ([[model, "l4", 5000] for model in PRODUCTS], "--device l4", "Check the heading's unit"),
        ([[PRODUCTS[0], "t4", 1]], "--device l4", "has no row of l4. Give --device t4"),
        ([[PRODUCTS[0], "l4", 1]], "--device l4 --kind cpu", "l4 is a GPU"),
        ([[PRODUCTS[0], "l4", 1]], "--device l4 --predictor memory", "Only a latency predictor"),
        (None, "--device l4", "Only this machine's cpu or cuda can be timed"),
        (None, "--device rtx409", "Did you mean rtx4090"),
        (None, "--device l4 --rows 2", "from 3 to 50"),
    ],
)
def test_a_calibration_that_cannot_work_says_why(forerun_cli, tmp_path, rows, flags, message):
    table = ["--table", write_table(tmp_path, [["model", "device", "latency_ms"], *rows])] if rows else []
    assert message in forerun_cli("calibrate", *flags.split(), *table, "--out", tmp_path / "out").error
    assert not (tmp_path / "out").exists()


def test_a_training_jobs_step_calibrates_nothing(forerun_cli, tmp_path):
    rows = [["model", "mode", "accumulate", "latency_ms"], ["chain:mlp(widths=8x8)", "train", 4, 1]]
    table = write_table(tmp_path, rows)
    error = forerun_cli("calibrate", "--device", "l4", "--table", table, "--out", tmp_path / "out").error
    assert "only a plain step on one device can calibrate it, and it has --accumulate" in error


def test_a_damaged_calibration_is_refused(calibrated, tmp_path):
    calibrated("l4")
    card = json.loads((tmp_path / "out/card.json").read_text())
    card["fitted"]["calibrations"][0]["covariance"].pop()
    (tmp_path / "out/card.json").write_text(json.dumps(card))
    with pytest.raises(forerun.ForerunError, match="is damaged"):
        load_predictor(tmp_path / "out")
