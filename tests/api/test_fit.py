"""`fit`: the largest size that fits, and what would help when none does."""

import json
import shlex

import pytest
import torch
from helpers import TINY_LLAMA, Lambda, meta
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import forerun

WIDE_LLAMA = TINY_LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}


def config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(WIDE_LLAMA | changes))
    return folder


def check_against_predictions(found, model, **question):
    def verdict(size):
        return forerun.predict(model, **question, **{found.setting: size}).verdict

    assert found.prediction.settings[found.setting] == found.largest
    assert verdict(found.largest) == found.prediction.verdict != "does not fit" == verdict(found.largest + 1)
    assert verdict(found.largest_safe) == "fits" and 0.75 * found.largest < found.largest_safe <= found.largest


@settings(max_examples=12)
@given(
    widths=st.lists(st.integers(8, 200), min_size=2, max_size=4),
    device=st.sampled_from(["p4", "t4", "rtx4090", "a100-sxm-40gb"]),
    mode=st.sampled_from(["infer", "train"]),
)
def test_the_largest_batch_fits_and_the_next_does_not(widths, device, mode):
    model = f"chain:cnn(widths=3x{'x'.join(map(str, widths))}x10,size=100,batch_norm=1)"
    check_against_predictions(forerun.fit(model, device=device, mode=mode), model, device=device, mode=mode)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_given_a_batch_it_finds_the_length(tmp_path, attention):
    question = {"device": "l4", "batch": 2, "mode": "train", "attention": attention}
    found = forerun.fit(config(tmp_path, max_position_embeddings=10**6), **question)
    assert (found.setting, found.limited_by) == ("seq", "memory")
    check_against_predictions(found, tmp_path, **question)


def test_the_length_stops_at_the_models_own_limit(forerun_cli, tmp_path):
    question = ("fit", config(tmp_path, max_position_embeddings=1000), "--device", "l4", "--find", "seq")
    found = forerun_cli(*question, "--json").json
    assert (found["largest"], found["limited_by"], found["prediction"]["fits"]) == (1000, "limit", True)
    assert "a limit of the model" in forerun_cli(*question).out


def test_a_live_module_with_batch_norm_starts_from_two_samples():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 4096), nn.BatchNorm1d(4096))
    found = forerun.fit(model, meta(8, 4096), device="t4", mode="train")
    assert forerun.predict(model, meta(found.largest, 4096), device="t4", mode="train").fits
    assert not forerun.predict(model, meta(found.largest + 1, 4096), device="t4", mode="train").fits


def test_a_model_whose_operators_change_with_the_batch_is_still_searched():
    def forward(_, x):
        return torch.cat([part.exp() for part in x.split(300)])

    found = forerun.fit(Lambda(forward), meta(1, 2**20), device="t4")
    fits = [forerun.predict(Lambda(forward), meta(found.largest + n, 2**20), device="t4").fits for n in (0, 1)]
    assert fits == [True, False]


def test_memory_that_is_quadratic_in_the_batch_is_searched_too():
    model = Lambda(lambda _, x: (x @ x.T).softmax(-1))
    found = forerun.fit(model, meta(4, 128), device="rtx4090")
    sizes = (found.largest_safe, found.largest, found.largest + 1)
    verdicts = [forerun.predict(model, meta(size, 128), device="rtx4090").verdict for size in sizes]
    assert verdicts == ["fits", "tight", "does not fit"]


def test_a_batch_that_the_model_refuses_is_a_limit():
    model = Lambda(lambda self, x: x + self.table[: len(x)], table=nn.Parameter(torch.zeros(64, 1024)))
    found = forerun.fit(model, meta(4, 1024), device="t4")
    assert (found.largest, found.largest_safe, found.limited_by) == (64, 64, "limit")


def test_more_gpus_are_offered_with_checkpointing_where_neither_is_enough(tmp_path):
    model = config(tmp_path, hidden_size=4096, intermediate_size=16384, num_hidden_layers=16, vocab_size=1000)
    remedies = forerun.fit(model, device="l4", mode="train", seq=16384).remedies
    assert {r.flags: r.verdict for r in remedies}["--checkpointing"] == "does not fit"
    assert any(r.flags.startswith("--checkpointing --sharding fsdp") and r.verdict == "fits" for r in remedies)


def test_when_nothing_fits_each_remedy_carries_the_figure_that_predict_gives(forerun_cli, tmp_path):
    model = config(tmp_path, dtype="float32", hidden_size=4096, intermediate_size=32768, num_hidden_layers=3)
    question = (model, "--device", "rtx4090", "--mode", "train", "--seq", 1024)
    found = forerun.fit(model, device="rtx4090", mode="train", seq=1024)
    assert (found.largest, found.prediction.fits) == (None, False)
    assert (found.remedies[0].flags, found.remedies[0].verdict) == ("--precision bf16", "fits")
    assert {"devices", "device", "offload", "weight_bits"} <= {name for each in found.remedies for name in each.change}
    for remedy in found.remedies:
        answer = forerun_cli("predict", *question, *shlex.split(remedy.flags), "--json").json
        assert (answer["costs"]["memory_bytes"]["value"], answer["verdict"]) == (
            remedy.memory_bytes.value,
            remedy.verdict,
        )
    assert "Nothing fits rtx4090, not even --batch 1" in forerun_cli("fit", *question).out


def test_checkpointing_is_offered_where_activations_are_the_cause(tmp_path):
    model = config(tmp_path, num_hidden_layers=8, vocab_size=1000, max_position_embeddings=10**6)
    remedy = forerun.fit(model, device="l4", mode="train", seq=32768).remedies[0]
    assert (remedy.flags, remedy.verdict) == ("--checkpointing", "fits")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device t4 --find width", "Choose batch, seq, rate or concurrency"),
        ("--device t4 --find batch --batch 4", "--batch is what fit has to find"),
        ("--device t4 --batch 4 --find seq", "Only a Hugging Face text model's length"),
        ("--device i9-10940x", "memory of i9-10940x is not known"),
    ],
)
def test_a_question_with_nothing_to_find_is_refused(forerun_cli, flags, message):
    assert message in forerun_cli("fit", "chain:mlp(widths=8x8)", *flags.split()).error
