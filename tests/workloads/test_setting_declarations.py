"""A setting is declared in one place, and everything else follows."""

from dataclasses import replace

import pytest
from declaring import exported, found_with_declaration

from forerun.errors import ForerunError
from forerun.workloads.core.runtimes import EAGER, RUNTIMES
from forerun.workloads.core.settings import Settings

HELP = "Steps whose gradients are summed."
DECLARATION = f"""
    micro_batches: int | None = setting(Count(), {HELP!r}, mode="train")
"""
CODE = """
from click.testing import CliRunner
from forerun.cli import app
from forerun.collectors.campaign import read_campaign
from forerun.data.questions import read_question_table
from forerun.server import labels, openapi, service, validation

found["help"] = CliRunner().invoke(app, ["predict", "--help"]).output

Path("t.csv").write_text("model,device,mode,micro_batches\\nm,t4,train,4\\nm,t4,infer,4\\nm,t4,train,0\\n")
question, *errors = read_question_table("t.csv", {})[1]
found["chosen"] = question.settings.chosen()
found["captured"] = question.settings.for_capture().chosen()
found["errors"] = list(map(str, errors))

Path("c.toml").write_text('[[jobs]]\\nmodel = "timm:resnet18"\\nmode = "train"\\nmicro_batches = [2, 4]\\n')
found["campaign"] = list(read_campaign("c.toml").jobs[0].settings["micro_batches"])

body = openapi.question_body("predict")["requestBody"]["content"]["application/json"]
found["schema"] = body["schema"]["properties"]["micro_batches"]
form = {"model": "timm:resnet18", "device": "t4", "mode": "train", "micro-batches": "4"}
found["validated"] = validation.validate_question("predict", form, service.Service(), None)["micro_batches"]
found["labels"] = labels.labels_script()
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    module, last_field = "forerun.workloads.core.settings", "    # The names that a user gave"
    return found_with_declaration(tmp_path_factory.mktemp("setting"), module, last_field, DECLARATION, CODE)


def test_a_new_setting_is_listed_in_the_help_with_its_topic(found):
    words = " ".join(found["help"].split())
    assert f"--micro-batches N {HELP} --sharding" in words


def test_a_new_setting_is_read_from_tables_and_campaigns(found):
    assert found["chosen"] == {"mode": "train", "micro_batches": 4}
    assert found["campaign"] == [2, 4]


def test_a_new_setting_is_checked_as_it_is_declared(found):
    wrong_mode, zero = found["errors"]
    assert wrong_mode.endswith("Micro batches only applies to a training step. Add --mode train.")
    assert "--micro-batches is 0. Give a whole number" in zero
    assert found["captured"] == {"mode": "train", "micro_batches": 4}


def test_a_new_setting_reaches_the_service_and_its_page(found):
    assert found["schema"] == {"type": "integer", "minimum": 1, "maximum": 2**24, "description": HELP}
    assert found["validated"] == 4
    assert exported(found["labels"], "SETTINGS")["micro_batches"] == {"label": "Micro batches", "isForFpgas": False}


def test_a_runtime_is_accepted_once_it_is_in_the_registry(monkeypatch):
    with pytest.raises(ForerunError, match="--runtime toy is not supported"):
        Settings.parse({"runtime": "toy"})
    monkeypatch.setitem(RUNTIMES, "toy", replace(EAGER, name="toy", tools=("toolkit",)))
    settings = Settings.parse({"runtime": "Toy", "stack": "toolkit 1.2"})
    assert settings.chosen() == {"runtime": "toy", "stack": "toolkit-1.2"}


def test_cudnn_benchmark_changes_no_graph_and_no_id_while_it_is_off():
    off, on = (Settings.parse({"batch": 2, "cudnn_benchmark": value}) for value in (False, True))
    assert off.chosen() == on.for_capture().chosen() == {"batch": 2}
    assert on.chosen() == {"batch": 2, "cudnn_benchmark": True}


def test_cudnn_benchmark_is_refused_on_a_cpu(forerun_cli):
    refusal = forerun_cli("predict", "timm:resnet18", "--device", "i9-10940x", "--cudnn-benchmark").error
    assert "only applies to PyTorch on a GPU" in refusal
