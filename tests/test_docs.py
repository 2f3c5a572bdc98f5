"""What the README and the docs show really runs."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]


def test_the_readme_shows_what_the_demo_prints(forerun_cli):
    command, shown = re.search(r"```text\n\$ forerun (.*?)\n(.*?)```", PAGES[0].read_text(), re.DOTALL).groups()
    assert command in (ROOT / "Makefile").read_text()
    assert forerun_cli(*shlex.split(command)).out.startswith(shown.removesuffix("  ...\n"))


@pytest.fixture
def run_block(forerun_cli, tmp_path, monkeypatch):
    """Runs the first shell block under a heading, beside a copy of the examples. Returns what each line printed."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)

    def run_line(line, server):
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            return runpy.run_path(arguments[0])
        if program == "curl":
            arguments = [each.replace("localhost:8000", server.url) for each in arguments]
            return subprocess.check_output([program, "-sf", "--noproxy", "*", *arguments], text=True)
        result = forerun_cli(*arguments, *["--no-track"] * (arguments[0] == "train"))
        assert (program, result.status) == ("forerun", 0), result.err
        return result.out

    def run(heading, page=PAGES[0], server=None):
        block = re.search(rf"# {heading}\n.*?```sh\n(.*?)```", page.read_text(), re.DOTALL)[1]
        return [run_line(line, server) for line in block.splitlines() if not line.startswith("forerun serve")]

    return run


def test_the_readme_predicts(run_block):
    printed = run_block("Predict your model")
    assert len(printed) == 7 and all("90% interval" in text for text in printed)


def test_the_page_on_training_jobs_predicts(run_block):
    job, qlora, pipeline, fit = run_block("Training jobs", ROOT / "docs/training-jobs.md")
    assert "hours  (90% interval" in job and "4-bit weights" in qlora and "pipeline bubble" in pipeline
    assert "--loss fused" in fit


def test_the_page_on_serving_predicts(run_block):
    rate, clients, fit = run_block("Serving under load", ROOT / "docs/serving.md")
    assert "serving 20 requests a second" in rate and "a million tokens" in rate and "serving 32 clients" in clients
    assert "The highest rate that keeps the budgets on l4 is" in fit


@pytest.mark.pools
def test_the_readme_trains(run_block):
    trained, predicted = run_block("Train a predictor on your spreadsheet")
    assert 5 < float(re.search(r"latency_ms +\d+ +([\d.]+)%", trained)[1]) < 45
    assert "on my-cpu" in predicted


def test_the_readme_enters_the_leaderboard(run_block):
    board = run_block("Enter the leaderboard")[-1]
    assert 15 < float(re.search(r"\n +\d+=? +mine +([\d.]+)% .* self-reported\n", board)[1]) < 45
    script = re.search(r"```py\n(.*?)```", (ROOT / "docs/leaderboard.md").read_text(), re.DOTALL)[1]
    assert len(script.splitlines()) <= 10 and script in Path("examples/entry.py").read_text()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl on the PATH")
@pytest.mark.parametrize(("heading", "page"), [("Serve it", "README.md"), ("The service", "docs/service.md")])
def test_the_service_answers_as_shown(run_block, server, heading, page):
    assert json.loads(run_block(heading, ROOT / page, server)[-1])["device"] == "l4"


@pytest.mark.parametrize("code", PYTHON, ids=range(len(PYTHON)))
def test_python_blocks_print_a_prediction(code, capsys):
    exec(code, {})
    assert "90% interval" in capsys.readouterr().out


def test_the_documented_campaign_plans(forerun_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("def build(): ...")
    Path("c.toml").write_text(re.search(r"```toml\n(.*?)```", (ROOT / "docs/collecting.md").read_text(), re.DOTALL)[1])
    assert " 500  kernel:gemm " in forerun_cli("collect", "c.toml", "--dry-run", "--device", "cpu").out


def test_the_examples_run(forerun_cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = re.search("forerun (.*)", (ROOT / "examples/two_towers.py").read_text())[1]
    layers = forerun_cli(*shlex.split(command), "--json").json["layers"]
    assert {"vision", "text"} <= {layer["name"].partition(".")[0] for layer in layers}
    table = forerun_cli("predict", "--table", "examples/questions.csv", "--json")
    assert (table.status, table.out.count('"latency_ms": {')) == (0, 4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
