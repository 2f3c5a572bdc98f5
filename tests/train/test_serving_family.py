"""Training the `serving` family. The readings are made up, and live only in temporary folders."""

import csv
import json
from itertools import product

import pytest

import forerun
from forerun.models.storage import load_predictor

SLOWER = 1.5  # than the shipped predictor says
QUESTION = {"device": "h200", "mode": "generate", "stack": "vllm", "seq": 256, "new_tokens": 64, "max_requests": 32}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    for experts in (16, 24, 32, 48):
        config = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "dtype": "bfloat16"}
        config |= {"hidden_size": 4096, "intermediate_size": 16_384, "num_hidden_layers": 2, "vocab_size": 1024}
        config |= {"num_local_experts": experts, "num_experts_per_tok": 8}
        (folder / f"{experts}.json").write_text(json.dumps(config))
    return sorted(folder.iterdir())


def waits(model, clients, **more):
    return forerun.predict(model, **QUESTION, concurrency=clients, **more).costs


def write_table(path, models):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["model", "group", *QUESTION, "concurrency", "ttft_ms", "tpot_ms"])
        for model, clients in product(models, (1, 2, 4, 8, 12, 16, 24, 32)):
            costs = waits(model, clients)
            slower = [SLOWER * costs[name].value for name in ("ttft_ms", "tpot_ms")]
            writer.writerow([model, model.stem, *QUESTION.values(), clients, *slower])
    return path


def test_it_learns_slower_experts_and_carries_that_to_another_model(models, forerun_cli, tmp_path):
    *seen, unseen = models
    table, out = write_table(tmp_path / "servers.csv", seen), tmp_path / "mine"
    result = forerun_cli("train", "--table", table, "--family", "serving", "--out", out, "--no-track")
    assert result.status == 0, result.err
    errors = load_predictor(out).card.metrics["tpot_ms"]
    assert errors["predictor"]["mape_percent"] < 8 < 20 < errors["uncorrected"]["mape_percent"]
    shipped, own = (waits(unseen, 6, predictor=each)["tpot_ms"].value for each in (None, out))
    assert own == pytest.approx(SLOWER * shipped, rel=0.08)


def test_one_models_results_are_sent_to_calibrate(models, forerun_cli, tmp_path):
    table = write_table(tmp_path / "servers.csv", models[:1])
    result = forerun_cli("train", "--table", table, "--family", "serving", "--out", tmp_path / "mine", "--no-track")
    assert result.status == 2
    assert "calibrate" in result.err
    assert not (tmp_path / "mine").exists()
