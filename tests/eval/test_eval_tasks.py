"""The shipped tasks and entries, and how a task is pinned and exported."""

import gzip
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import small_task

from forerun._util.progress import silent
from forerun.data.dataset import Dataset
from forerun.data.measurement import Measurement
from forerun.eval.labels import load_labels
from forerun.eval.pinning import is_hidden, pin_task
from forerun.eval.predictions import Predictions
from forerun.eval.scoring import score
from forerun.eval.task import ROLES, find_task, shipped_tasks
from forerun.workloads.core.settings import Settings

ROOT = Path(__file__).parents[2]
# A task never changes. Add a line for a new one, and never edit one.
DIGESTS = {
    "datacentre-energy": "72789c11550fb914a457",
    "datacentre-latency": "0f2145a44836a8e044f3",
    "tensorrt-latency": "a9c197a6591ab1f643dc",
    "cpu-kernels": "fbef44ec77ea089e4366",
    "distributed-training": "66317b6bfa7bf97ea3c4",
    "energy": "ef10040f1dff42af92e5",
    "few-shot-latency": "0f2a9668604640118dee",
    "fpga-exemplar": "eeb1eb5e31ca88ff6161",
    "fpga-synthetic": "8c8d44324c37ab847d01",
    "gemm-kernels": "3b6a11b00ece67581d42",
    "gpu-utilisation": "3020b77243f303fcfbe4",
    "llm-generation": "af8fb341e0358a4de158",
    "mlir": "9d2f23c609e1b270bed8",
    "serving-load": "701dde834b230b874fcd",
    "slowdown": "dd6dae00274f2bdd8b1f",
    "training-memory": "f9c83fb77e89eb87e9e3",
    "unseen-gpu": "00d687aba02eba804bf9",
    "vision-latency": "6d2d237b37f04785072a",
}


def leaks(task):
    labelled = [task.rows[role] for role in ("train", "adapt")]
    return {
        column
        for column in ("sample_id", "group", "graph")
        if any(set(getattr(rows, column)) & set(getattr(task.test, column)) for rows in labelled)
    }


def test_the_shipped_tasks_are_as_they_were_pinned():
    assert {task.name: task.pin.digest for task in shipped_tasks()} == DIGESTS
    assert all(task.folder.name == task.name and task.pin.counts["test"] <= 5000 for task in shipped_tasks())


@pytest.mark.parametrize("name", DIGESTS)
def test_no_task_leaks_a_graph_or_a_group(name):
    task = find_task(name)
    if task.spec.group_by == "device":  # the same networks are meant to be on both sides
        assert leaks(task) <= {"graph"} and not set(task.test.device) & set(task.rows["train"].device)
    else:
        assert not leaks(task) and len(set(task.test.graph)) >= 30
    if adapted := task.rows["adapt"].series:
        assert set(adapted) == set(task.test.series) and not set(task.test.device) & set(task.rows["train"].device)


def test_the_shipped_entries_pass_the_check(forerun_cli):
    checked = forerun_cli("eval", "check", "--entries", ROOT / "eval/entries")
    assert checked.status == 0, checked.out
    assert "ok      cpu-kernels/trees: MAPE" in checked.out


def test_without_the_public_data_the_message_says_how_to_import_it(forerun_cli, tmp_path):
    remedy, file = "Run: forerun data import timm", ROOT / "eval/entries/vision-latency/trees/predictions.csv"
    assert remedy in forerun_cli("eval", "export", "vision-latency", "--out", tmp_path / "task").error
    assert remedy in forerun_cli("eval", "score", "vision-latency", file).error
    (board,) = forerun_cli("eval", "leaderboard", "vision-latency", "--json").json
    assert remedy in board["warnings"][0] and len(board["entries"]) >= 8
    listed = {task["name"]: task["has_data"] for task in forerun_cli("eval", "tasks", "--json").json}
    assert (listed["cpu-kernels"], listed["vision-latency"]) == (True, False)
    assert "Did you mean cpu-kernels" in forerun_cli("eval", "leaderboard", "cpu-kernel").error


def test_one_graph_under_two_families_stays_out_of_training(small, tmp_path):
    own, tested = Dataset(small.folder / "own"), small.test.sample_id[0]
    rows = [replace(row, group=f"family {row.sample_id}") for row in own.rows()[:30] if row.sample_id != tested]
    original = replace(own.rows_with([tested])[tested], group="test a")
    twin = replace(original, run="again", group="innocent")
    (other := Dataset(tmp_path / "twins" / "own")).add([original, twin, replace(rows[0], group="test b"), *rows[1:]])
    other.add_machine(own.machine(original.machine))
    spec = small_task.SPEC.replace('group_by = "shape"\ntest_share = 0.3', 'test_groups = ["test *"]')
    (tmp_path / "twins" / "task.toml").write_text(spec)
    task = pin_task(tmp_path / "twins", silent)
    assert not leaks(task) and tested in task.test.sample_id and task.pin.counts["train"] > 20
    assert all(twin.sample_id not in task.rows[role].sample_id for role in ROLES)


def test_hidden_devices_keep_their_graphs_in_training_and_are_scored_as_one_pool(tmp_path):
    def row(device, tokens, stack="sglang-0.5.14"):
        settings = Settings(runtime="serving", precision="bf16", stack=stack)
        model = f"kernel:linear(tokens={tokens},outputs=64,inputs=64)"
        return Measurement("own", "", model, device, settings, "made up", costs={"latency_ms": 1.0})

    rows = [*(row(device, tokens) for device in ("a10", "l4") for tokens in (1, 2, 3)), row("h200", 1)]
    Dataset(tmp_path / "own").add([*rows, row("a10", 4, "vllm-0.24.0")])
    (tmp_path / "task.toml").write_text(
        'name = "pool"\nversion = 1\nsummary = "s"\ndatasets = ["own"]\ncosts = ["latency_ms"]\n'
        'headline = "mape_percent"\ngroup_by = "device"\ntest_groups = ["l4", "h200"]\n[[train]]\nstacks = ["sglang-*"]'
    )
    task = pin_task(tmp_path, silent)
    assert task.pin.counts == {"train": 3, "adapt": 0, "test": 4} and leaks(task) == {"graph"}
    assert [is_hidden(task.spec, each) for each in rows[2:4]] == [False, True]
    guesses = np.array([1.4 if device == "h200" else 1 for device in task.test.device])
    scores = score(task, load_labels(task), Predictions({"latency_ms": guesses}))
    assert scores.headline == pytest.approx(10)
    assert {device: each.headline for device, each in scores.by_device.items()} == {"h200": 40, "l4": 0}


def test_the_unseen_gpus_are_neusights():
    assert Counter(find_task("unseen-gpu").test.device) == {"h100-sxm": 22, "a100-pcie-80gb": 10, "l4": 10}


def test_a_pinned_task_cannot_change(forerun_cli, small):
    assert "a task never changes" in forerun_cli("eval", "pin", "small").error
    Path("small/task.toml").write_text(small_task.SPEC.replace("A few kernels", "Better words"))
    assert forerun_cli("eval", "leaderboard", "small").out.startswith("small: Better words")
    with Path("small/rows.parquet").open("ab") as file:
        file.write(b"0")
    assert "not the file that was pinned" in forerun_cli("eval", "leaderboard", "small").error
    Path("small/task.toml").write_text(small_task.SPEC.replace("mape_percent", "spearman"))
    assert "changed after it was pinned" in forerun_cli("eval", "leaderboard", "small").error


def test_a_fuller_dataset_is_the_same_task_and_a_changed_label_is_not(forerun_cli, small):
    own, before = Dataset(small.folder / "own"), load_labels(small)["latency_ms"]
    rows = own.rows()
    own.add(replace(row, run="more") for row in rows)
    assert (load_labels(small)["latency_ms"] == before).all()
    shutil.rmtree(own.folder / "rows")
    changed = small.test.sample_id[0]
    Dataset(own.folder).add(replace(r, costs={"latency_ms": 1.0}) if r.sample_id == changed else r for r in rows)
    assert "labels of small are not those that it pinned" in forerun_cli("eval", "leaderboard", "small").error


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("test_share", "test_shares", "Did you mean test_share"),
        ("mape_percent", "kendall", "headline has to be mape_percent"),
        ('"small"', '"../small"', "the name has to be"),
        ("0.3", "0", "A [[test]] part of small has no rows"),
        ("test_share = 0.3", 'test_groups = ["gem *"]', "No group of small's data matches 'gem *'"),
        ("[[references]]", '[[adapt]]\nname = "a"\nmost = 5\n[[references]]', "[[adapt]] and [[test]] differ"),
        ("version = 1\n", "", "it has no version"),
    ],
)
def test_a_faulty_task_is_refused(forerun_cli, small, old, new, said):
    Path("small/pin.json").unlink()
    Path("small/task.toml").write_text(small_task.SPEC.replace(old, new))
    assert said in forerun_cli("eval", "pin", "small").error


def test_an_export_has_the_graphs_and_no_test_label(forerun_cli, small):
    assert forerun_cli("eval", "export", "small", "--out", "task").status == 0
    train, test, template = (pd.read_csv(f"task/{name}.csv") for name in ("train", "test", "template"))
    assert list(template) == ["sample_id", "latency_ms"] and template.latency_ms.isna().all()
    assert list(template.sample_id) == list(test.sample_id) == small.test.sample_id
    assert [*test, "latency_ms"] == list(train) and not set(train.group) & set(test.group)
    text = "".join(path.read_text() for path in Path("task").iterdir() if path.is_file())
    assert repr(float(train.latency_ms[0]))[:9] in text
    assert not any(
        repr(label)[:12] in text for label in load_labels(small)["latency_ms"].tolist() if len(repr(label)) > 12
    )
    product = test[test.family == "gemm"].iloc[0]
    graph = json.loads(gzip.decompress(Path("task", product.graph).read_bytes()))
    sizes = dict(pair.split("=") for pair in product.model[12:-1].split(","))
    assert product.flops == 2 * int(sizes["m"]) * int(sizes["n"]) * int(sizes["k"]) * int(sizes["repeats"])
    assert {"mm", "bmm"} & {op[0] for op in graph["ops"]}
    assert "may hold your predictions" in forerun_cli("eval", "export", "small", "--out", "task").error
    command = ("train", "--table", "task/train.csv", "--family", "flops", "--out", "own", "--no-test", "--no-track")
    assert forerun_cli(*command).status == 0
    assert forerun_cli("eval", "run", "small", "--predictor", "own", "--json").json["rows"] == len(test)
