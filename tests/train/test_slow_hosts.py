"""Other people's slow hosts are learned as hosts, and not as slow kernels. The rows are made up."""

from dataclasses import replace
from itertools import product

import pytest
from helpers import capture, made_up_recipe

from forerun.data.dataset import Dataset
from forerun.data.measurement import Measurement
from forerun.devices import find_device
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.prior_inputs import build_prior
from forerun.models.learned.scales import Scales
from forerun.models.priors.kernels.roofline import kernel_time
from forerun.models.storage import load_predictor
from forerun.train.pipeline import Run, train_predictor
from forerun.workloads.core.settings import Settings

HOST_FACTOR = 4
STACKS = {"a40": "1.4", "a10": "1.6", "v100-sxm-16gb": "1.7", "p100": "1.6", "titan-v": "1.6"}


def chain(width, depth):
    return f"chain:mlp(widths={'x'.join([str(width)] * depth)})"


def step(model, batch, device, stack):
    settings = Settings.parse({"batch": batch, "stack": stack})
    return CapturedStep(capture(model, batch=batch), find_device(device), settings)


def true_ms(captured, host_factor):
    prior = build_prior(captured, captured.device)
    return 1e3 * prior.total_s(kernel_time(prior.roofline_s), host_factor)


def test_a_slow_host_goes_with_its_stacks_major_version_and_leaves_the_kernels_alone(tmp_path):
    dataset, rows = Dataset(tmp_path / "rows"), []
    # Under the prior's own host, every one of these steps would wait for the device.
    for depth, batch, (device, stack) in product(range(4, 12), (192, 256, 4096), STACKS.items()):
        captured = step(model := chain(1024, depth), batch, device, stack)
        costs = {"latency_ms": true_ms(captured, HOST_FACTOR)}
        row = Measurement("test", stack, model, device, captured.settings, "made up", costs=costs)
        rows.append(replace(row, group=f"g{depth}", graph_hash=dataset.add_graph(captured.graph)))
    dataset.add(rows)
    recipe = made_up_recipe(dataset.folder, "mlp", other_hosts=True, devices_left_out=0)
    train_predictor(recipe, tmp_path / "out", run=Run(scores_test=False))
    predictor = load_predictor(tmp_path / "out")

    for stack, host_factor in (("1.5", HOST_FACTOR), ("2.9", 1)):
        captured = step(chain(1024, 6), 192, "rtx-a6000", stack)
        predicted_ms = predictor.estimate(captured).costs["latency_ms"].value
        assert predicted_ms == pytest.approx(true_ms(captured, host_factor), rel=0.25)


def test_a_probed_cpu_takes_no_scale_from_data_sheets():
    listed = find_device("raspberry-pi-4")
    probed = replace(listed, name="mine", probed=True)
    scales = Scales({listed.name: listed}, {listed.name: {"latency_ms": 4.0}})
    assert scales.lookup(probed, False, "latency_ms") == 1
    assert scales.lookup(replace(listed, name="other"), False, "latency_ms") == 4
    assert replace(scales, sets_probed_apart=False).lookup(probed, False, "latency_ms") == 4
