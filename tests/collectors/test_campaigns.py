"""Reading campaigns, and the jobs that they stand for."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.collectors.campaign import Campaign, Range, Section, read_campaign
from forerun.collectors.plan import Plan
from forerun.collectors.runner import dry_run
from forerun.collectors.timing import Method
from forerun.workloads.frontends import resolve_source

GEMMS = """\
seed = 1
min_time_s = 0.2

[[jobs]]
model = "generated:mlp(seed=1)"
batch = [1, 2]
mode = ["infer", "train"]

[[jobs]]   # model = "a comment"
model = "kernel:gemm"
samples = 200
max_gflops = 0.01
cache = "cold"
[jobs.parameters]
m = { low = 1, high = 512 }
n = { low = 8, high = 512, multiple = 8 }
k = [64, 128]
"""


def jobs_of(tmp_path, text, kind="cpu"):
    (tmp_path / "campaign.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(dry_run(read_campaign(str(tmp_path / "campaign.toml")), kind)[0])


def test_lists_make_a_grid_and_samples_are_seeded_distinct_and_within_limits(tmp_path):
    jobs = jobs_of(tmp_path, GEMMS)
    firsts, repeats = ([job for job in jobs if job.repeat == repeat] for repeat in (0, 1))
    assert [(job.settings.batch, job.settings.mode) for job in firsts[:4]] == [
        (1, "infer"),
        (1, "train"),
        (2, "infer"),
        (2, "train"),
    ]
    sizes = [resolve_source(job.model)._parameters for job in firsts[4:]]
    assert len({job.model for job in firsts[4:]}) == 200
    assert all(2 * size["m"] * size["n"] * size["k"] <= 1e7 and size["n"] % 8 == 0 for size in sizes)
    assert {(job.method.cache, job.method.min_time_s) for job in firsts[4:]} == {("cold", 0.2)}
    assert len(repeats) == 10 and {job.model for job in repeats} < {job.model for job in firsts}
    assert jobs == jobs_of(tmp_path, GEMMS) != jobs_of(tmp_path, GEMMS.replace("seed = 1\n", "seed = 2\n"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_campaign_saved_on_windows_gives_the_same_jobs(tmp_path, encoding):
    assert jobs_of(tmp_path, GEMMS.replace("\n", "\r\n").encode(encoding)) == jobs_of(tmp_path, GEMMS)


@given(st.integers(1, 500), st.integers(64, 5000), st.sampled_from([1, 8, 64]), st.integers(0, 9))
def test_draws_stay_in_their_range(low, span, multiple, seed):
    section = Section(("generated:mlp(seed=1)",), Method(), 1, {"batch": Range(low, low + span, multiple)}, samples=5)
    batches = [job.settings.batch for job in Plan(Campaign(Path(), "test", (section,), seed=seed), "cpu")]
    assert batches and all(low <= batch <= low + span and batch % multiple == 0 for batch in batches)


def test_shapes_come_from_a_real_models_graph(tmp_path):
    jobs = jobs_of(
        tmp_path, '[[jobs]]\nmodel = ["kernel:conv", "kernel:gemm"]\nshapes_from = "timm:resnet18"\nbatch = 4'
    )
    models = [job.model for job in jobs if not job.repeat]
    assert models[0] == "kernel:conv(channels=3,filters=64,size=224,window=7,stride=2,groups=1)"
    assert models[-1] == "kernel:gemm(m=1,n=1000,k=512,repeats=1,layout=nt)" and len(models) == 12


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed = 1\n", "sead = 1\n", "line 1: there is no key 'sead'. Did you mean seed"),
        ("min_time_s = 0.2", 'min_time_s = "0.2"', "line 2: min_time_s is '0.2'. Give a number"),
        ("batch = [1, 2]", "bacth = [1, 2]", "line 6: there is no key 'bacth'. Did you mean batch"),
        ("batch = [1, 2]", "batch = [1, 0]", "line 6: --batch is 0"),
        ("batch = [1, 2]", "batch = []", "line 6: batch is an empty list"),
        ("batch = [1, 2]", "batch = { low = 1, high = 8 }", "line 6: batch is a range, so these jobs need a count"),
        ("batch = [1, 2]", "budget_s = 5", "line 6: budget_s is for the whole campaign"),
        ("batch = [1, 2]", "seq = 128", "line 6: seq only applies to Hugging Face models"),
        ("seed = 1\n", "batch = 4\n", "line 1: batch is for one set of jobs"),
        ('cache = "cold"', 'mode = ["infer", "train"]', "line 13: mode does not apply to a kernel"),
        ('cache = "cold"', "checkpointing = true", 'line 13: checkpointing needs mode = "train"'),
        ("low = 8, high = 512", "low = 3, high = 5", "line 16: n has no multiple of 8"),
        ('"train"]', '"trian"]', "line 7: --mode trian is not supported"),
        ('"kernel:gemm"', '"kernel:gem"', "line 10: parameters does not apply to kernel:gem. Did you mean kernel:gemm"),
        ("generated:mlp(seed=1)", "timm:resnet1", "line 5: timm has no model 'resnet1'"),
        ('cache = "cold"', 'cache = "cool"', "line 13: cache is 'cool'. Choose warm or cold"),
        ("multiple = 8", "multipel = 8", "line 16: n is"),
        ("k = [64, 128]", "kk = [64, 128]", "line 17: kernel:gemm has no parameter 'kk'"),
        ("k = [64, 128]", "", "line 10: kernel:gemm needs k"),
        ("max_gflops = 0.01", "max_tensor_mb = 0.001", "line 10: these jobs are all impossible or over their limits"),
        ("[[jobs]]\n", "[[job]]\n", "line 4: there is no key 'job'. Did you mean jobs"),
        ("samples = 200", "samples = ", "at line 11"),
    ],
)
def test_a_mistake_is_named_with_its_line_before_anything_runs(forerun_cli, tmp_path, old, new, message):
    (tmp_path / "campaign.toml").write_text(GEMMS.replace(old, new))
    assert (
        message
        in forerun_cli("collect", tmp_path / "campaign.toml", "--out", tmp_path / "rows", "--device", "cpu").error
    )
    assert not (tmp_path / "rows").exists()


def shipped_campaigns(*devices):
    """The names of those that say they are for one of these devices."""
    names = sorted(path.stem for path in Path(__file__).parents[2].glob("collectors/*.toml"))
    return [name for name in names if read_campaign(name).device in devices]


def planned_jobs(forerun_cli, name, device):
    lines = forerun_cli("collect", name, "--dry-run", "--device", device, "--json").out.splitlines()
    return list(map(json.loads, lines))


@pytest.mark.parametrize(("name", "least_jobs"), [("cpu-probes", 30), ("onnxruntime", 300)])
def test_the_campaigns_for_a_cpu_alone_plan_onnx_runtime_there(forerun_cli, name, least_jobs):
    assert name in shipped_campaigns("cpu")
    jobs = planned_jobs(forerun_cli, name, "cpu")
    assert len(jobs) > least_jobs and any(job.get("runtime") == "onnxruntime" for job in jobs)


@pytest.mark.parametrize("name", shipped_campaigns("auto", "cuda"))
def test_every_shipped_campaign_plans_for_a_gpu_that_is_not_here(forerun_cli, name):
    jobs = planned_jobs(forerun_cli, name, "cuda")
    assert len(jobs) > 200
    assert sum(job["repeat"] for job in jobs) / len(jobs) == pytest.approx(0.05, abs=0.01)
