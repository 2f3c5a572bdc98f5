import gc
import json
import os
import shutil
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import pytest
import small_task
from forking import ForkedModule, ForkingContext
from hypothesis import settings
from serving import serving

from forerun.cli import main
from forerun.collectors.machine import Machine
from forerun.eval.task import read_task

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# These take longest, in this order. They go first, so that parallel workers finish together.
LONG_FILES = (
    "collectors/test_collect.py",
    "collectors/test_ray.py",
    "server/test_page.py",
    "test_docs.py",
    "api/test_quantised_answers.py",
    "api/test_training_jobs.py",
    "train/test_families.py",
    "test_packaging.py",
    "collectors/test_measure.py",
    "models/test_collectives_on_gloo.py",
    "server/test_server.py",
    "train/test_tracking.py",
    "data/test_features.py",
    "collectors/test_synthesis.py",
    "eval/test_eval_site.py",
    "train/test_calibrate.py",
    "train/test_gpu_learning.py",
    "server/test_server_workers.py",
    "train/test_tuning.py",
    "workloads/test_tensor_parallel_training.py",
    "collectors/test_vendor.py",
    "data/test_fpga_importers.py",
    "train/test_training.py",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put the files with the most tests first
    # The libraries make millions of objects, and at the default threshold the search for cycles takes much of a run.
    gc.set_threshold(50_000, 20)


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_collection_finish():
    gc.freeze()  # what the test modules imported is never garbage


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test gets its own FORERUN_HOME."""
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def no_pools(request, monkeypatch):
    """A pool's processes take longer to import torch than a test's jobs take, so only marked tests start one."""
    if not request.node.get_closest_marker("pools"):
        monkeypatch.setattr("forerun._util.workers.worker_count", lambda jobs: 1)


@pytest.fixture(autouse=True)
def forked_workers(request, monkeypatch):
    """The workers of pools and campaigns are forked, unless the test is marked as needing new interpreters."""
    if not request.node.get_closest_marker("spawns"):
        contexts = SimpleNamespace(get_context=lambda method: ForkingContext())
        monkeypatch.setattr("forerun._util.workers.multiprocessing", contexts)
        monkeypatch.setattr("forerun.collectors.worker.subprocess", SimpleNamespace(Popen=ForkedModule, PIPE=PIPE))


@pytest.fixture(autouse=True)
def unfitted_cpu(request, monkeypatch):
    """Timing networks on this CPU takes 20 s in each new FORERUN_HOME, so only marked tests do it."""
    if not request.node.get_closest_marker("fits_own_cpu"):
        monkeypatch.setattr("forerun.api.own_cpu.fitted", lambda predictors, *_: predictors)


@pytest.fixture
def shared():
    def folder_of(source):
        folder = Path(__file__).parents[2] / "shared" / "data" / source
        if not folder.is_dir():
            pytest.skip(f"the public {source} measurements are not beside the checkout, in ../shared")
        return folder

    return folder_of


class Result:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one message of a refusal."""
        assert (self.status, self.out) == (2, "")
        assert self.err.startswith("Error: ") and self.err.count("\n") == 1, self.err
        return self.err


@pytest.fixture
def forerun_cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Result(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def probes_folder(tmp_path_factory):
    """This CPU's real probes, taken once, and kept even if the machine is busy."""
    folder = tmp_path_factory.mktemp("probed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_HOME", str(folder))
        patch.setattr("forerun.collectors.host.ForeignLoad.cores", lambda _: None)
        patch.setattr("forerun.collectors.probes._PROBING_S", 0)
        patch.setattr("forerun.collectors.probes._LONG_ENOUGH_S", 0.003)
        patch.setattr("forerun.collectors.probes.random_like", lambda tensor: tensor.fill_(1))  # drawing takes seconds
        for threads in (None, 1):
            assert Machine.named("cpu", threads).device.probed
    return folder


@pytest.fixture
def probed(probes_folder, home):
    shutil.copytree(probes_folder, home)


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_HOME", str(tmp_path_factory.mktemp("pinning")))
        return small_task.make(tmp_path_factory.mktemp("task")).folder


@pytest.fixture
def small(small_folder, tmp_path, monkeypatch):
    """A copy of the small task, in the folder `small` of the working folder."""
    monkeypatch.chdir(tmp_path)
    return read_task(shutil.copytree(small_folder, tmp_path / "small"))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="session")
def server_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    shutil.copytree(Path(__file__).parent / "formats/v3/trees", folder / "mine")
    return folder


@pytest.fixture(scope="session")
def server(server_folder):
    """It has one worker, since each takes seconds to import torch."""
    flags = ("--workers", 1, "--predictor", "mine", "--operators", 3000, "--upload-mib", 2)
    with serving(server_folder, *flags) as started:
        yield started


@pytest.fixture(scope="session")
def guarded_server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("guarded"), "--workers", 1, FORERUN_TOKEN="s3cret") as started:
        yield started
