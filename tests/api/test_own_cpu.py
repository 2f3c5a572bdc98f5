"""`--device cpu` fits the predictor to this machine on first use. The probes here are small, and really run."""

from dataclasses import replace

import pytest

import forerun
from forerun.collectors import probe_steps
from forerun.collectors.machine import Machine
from forerun.workloads.core.settings import Settings

MODEL = "chain:mlp(widths=512x768x512)"
INFERENCE = '{{ model = "chain:mlp(widths=512x{}x512)", batch = 64, runtime = ["eager", "onnxruntime"] }}'
JOBS = [
    *map(INFERENCE.format, (256, 384, 512, 1024, 2048)),
    '{ model = "chain:mlp(widths=512x512x512)", batch = 64, mode = "train" }',
]
pytestmark = pytest.mark.fits_own_cpu


@pytest.fixture
def timings(probed, monkeypatch, tmp_path):
    """The rows of each time that the probes ran. One thread, since the tests keep the other cores busy."""
    monkeypatch.setattr("forerun.collectors.host.usable_cores", lambda: 1)
    method = "min_time_s = 0.02\nmax_time_s = 0.02\nenergy_s = 0\nprofile = false"
    (tmp_path / "probes.toml").write_text(f"{method}\njobs = [{', '.join(JOBS)}]")
    monkeypatch.setattr(probe_steps, "CAMPAIGN", str(tmp_path / "probes.toml"))
    monkeypatch.setattr(probe_steps, "BUSY_CORES", 1000)
    runs, time_steps = [], probe_steps.time_steps

    def recorded(*arguments):
        runs.append(time_steps(*arguments))
        return runs[-1]

    monkeypatch.setattr(probe_steps, "time_steps", recorded)
    return runs


def latency(**question):
    return forerun.predict(MODEL, device="cpu", batch=64, **question).costs["latency_ms"]


def test_the_first_question_times_the_probes_and_later_ones_reuse_them(timings, forerun_cli):
    answer = forerun.predict(MODEL, device="cpu", batch=64)
    assert "Latency is calibrated on 6 measurements" in " ".join(answer.assumptions)
    assert [row.settings.mode for row in timings[0]] == ["infer"] * 5 + ["train"]
    first = answer.costs["latency_ms"]
    assert latency() == first and latency(runtime="compiled").basis == "extrapolated"
    assert forerun.Scorer(device="cpu", batch=64).score([MODEL])[0].value == pytest.approx(first.value, rel=1e-4)
    assert len(timings) == 1
    assert forerun_cli("devices", "cpu", "--probe").status == 0
    assert len(list(Machine.named("cpu").probes_path.parent.glob(f"{Machine.named('cpu').probes_path.stem}.*.*"))) == 0


def test_the_answer_follows_the_timings(timings, monkeypatch, home):
    quick = latency()
    slow_rows = [replace(row, costs={"latency_ms": 3 * row.costs["latency_ms"]}) for row in timings[0]]
    monkeypatch.setattr(probe_steps, "time_steps", lambda *_: slow_rows)
    (kept,) = (home / "cache" / "probes").glob("*.*.json")
    kept.write_text("{")  # damaged, so it is made again
    assert latency().value / quick.value == pytest.approx(3, rel=0.15)


def test_onnx_runtime_has_probes_of_its_own(timings):
    answer = forerun.predict(MODEL, device="cpu", batch=64, runtime="onnxruntime")
    assert "calibrated on 5 measurements" in " ".join(answer.assumptions)
    assert {row.settings.runtime for row in timings[0]} == {"onnxruntime"}


def test_a_busy_machine_is_not_fitted_and_the_answer_says_so(timings, monkeypatch, home):
    monkeypatch.setattr(probe_steps, "_SPARE_SHARE", -1)
    monkeypatch.setattr(probe_steps, "BUSY_CORES", -1)
    answer = forerun.predict(MODEL, device="cpu")
    assert timings == [[]] and "Ask again when it is idle" in answer.warnings[-1]
    assert not list((home / "cache" / "probes").glob("*.*.json"))
    doubted, plain = answer.costs["latency_ms"], forerun.predict(MODEL, device=Machine.named("cpu").device)
    assert doubted.value == pytest.approx(plain.costs["latency_ms"].value)
    assert doubted.low < plain.costs["latency_ms"].low and doubted.high > plain.costs["latency_ms"].high


def test_ceilings_that_were_probed_on_a_busy_machine_give_a_wide_interval(timings, monkeypatch):
    monkeypatch.setattr(Machine, "was_busy", True)
    answer = forerun.predict(MODEL, device="cpu")
    cost = answer.costs["latency_ms"]
    assert timings == [] and "busy while its ceilings were probed" in " ".join(answer.warnings)
    assert cost.low < cost.value / 8 and cost.high > 8 * cost.value and cost.basis == "extrapolated"


def test_the_probes_stop_when_their_time_is_spent(timings, monkeypatch):
    monkeypatch.setattr(probe_steps, "BUDGET_S", 0.001)
    reports = []
    assert probe_steps.time_steps(Settings(), 1, lambda *report: reports.append(report)) == []
    assert len(reports) == 2 and reports[-1][1] == reports[-1][2]
