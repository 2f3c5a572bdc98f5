import gzip
import json
import sys

import pytest
from helpers import AMPERE, capture

from forerun import ForerunError
from forerun.workloads import cache
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import resolve_source


def ask(model="timm:test_vit", target=AMPERE, **settings):
    """The graph, whether the model had to be built for it, and the warnings."""
    cache.forget()  # as in a new process
    source, warnings = resolve_source(model), []
    graph = cache.load_or_capture(source, Settings.parse(settings), target, warnings.append)
    return graph, "model_spec" in vars(source), list(dict.fromkeys(warnings))


def test_a_graph_survives_serialisation_with_its_hash():
    graph = capture("timm:test_resnet", mode="train", precision="amp-bf16")
    restored = Graph.from_bytes(graph.to_bytes(), "memory")
    assert (restored, restored.content_hash) == (graph, graph.content_hash)
    assert capture("timm:test_resnet", mode="train", precision="amp-fp16").content_hash != graph.content_hash


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 7}, "newer graph format"), ({"tensors": []}, "damaged"), ({"ops": [[1]]}, "damaged")],
)
def test_a_bad_graph_is_refused(change, message):
    record = json.loads(gzip.decompress(capture("timm:test_resnet").to_bytes())) | change
    with pytest.raises(ForerunError, match=message):
        Graph.from_bytes(gzip.compress(json.dumps(record).encode()), "file")


def test_a_repeated_question_builds_no_model():
    first, built, _ = ask(batch=2)
    assert built
    assert ask(batch=2) == (first, False, [])
    assert not ask(batch=2, runtime="compiled", stack="2.4")[1]
    assert ask(batch=3)[1] and ask(batch=2, target=DispatchConfig("cpu", ("cpu",)))[1]


def test_a_new_library_version_is_noticed(monkeypatch):
    ask()
    monkeypatch.setattr(cache.files, "software_digest", lambda: "another")
    assert ask()[1]


def test_an_edit_to_the_models_source_is_noticed(tmp_path, monkeypatch):
    ask("timm:test_resnet")
    copy = tmp_path / "vision_transformer.py"
    copy.write_text("original")
    monkeypatch.setattr(sys.modules["timm.models.vision_transformer"], "__file__", str(copy))
    assert ask()[1] and not ask()[1]
    copy.write_text("edited")
    assert ask()[1]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-40], lambda data: b"\xff[" + data])
def test_a_corrupt_entry_is_reported_once_and_replaced(home, damage):
    graph, _, _ = ask()
    entry = max(home.glob("cache/graphs/*"), key=lambda path: path.stat().st_mtime_ns)
    entry.write_bytes(damage(entry.read_bytes()))
    again, _, (warning,) = ask()
    assert again == graph and "was corrupt" in warning
    assert ask() == (graph, False, [])


def test_an_unwritable_home_still_gives_an_answer(home):
    home.write_text("a file, where a folder should be")
    graph, _, (warning,) = ask()
    assert graph.step.batch == 1 and "Set FORERUN_HOME" in warning
