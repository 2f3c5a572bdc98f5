"""An interval's widenings are fitted by leaving a kind of thing out. The rows are made up, in temporary folders."""

import math
from dataclasses import replace
from itertools import product

import pytest
from helpers import capture, made_up_recipe

from forerun._util.progress import silent
from forerun.data.dataset import Dataset
from forerun.data.measurement import Measurement
from forerun.devices import find_device
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.gaps import Gap, gap_size
from forerun.models.core.prior_inputs import build_prior
from forerun.models.core.uncertainty import balance_doublings
from forerun.models.priors.kernels.roofline import kernel_time
from forerun.models.storage import load_predictor
from forerun.train.data.corpus import load_corpus
from forerun.train.data.rows import load_recipe_rows
from forerun.train.pipeline import Run, train_predictor
from forerun.train.trainers import gaps
from forerun.workloads.core.settings import Settings

DEVICES = ("t4", "l4", "a10")


def made_up_rows(folder, newer_stack_factor):
    """Steps that take just what the prior says under one stack, and a multiple of that under a newer one."""
    dataset, rows = Dataset(folder), []
    for number, width in enumerate(range(2048, 2048 + 48 * 128, 128)):
        model = f"chain:mlp(widths={width}x{width}x{width})"
        graph = capture(model, batch=4096)
        graph_hash = dataset.add_graph(graph)
        for name, (stack, factor) in product(DEVICES, (("2.4", 1), ("2.9", newer_stack_factor))):
            settings, device = Settings.parse({"batch": 4096, "stack": stack}), find_device(name)
            prior = build_prior(CapturedStep(graph, device, settings), device)
            costs = {"latency_ms": 1e3 * factor * prior.total_s(kernel_time(prior.roofline_s))}
            row = Measurement("test", stack, model, name, settings, "made up", costs=costs)
            rows.append(replace(row, group=f"g{number % 8}", graph_hash=graph_hash))
    dataset.add(rows)
    return folder


@pytest.mark.parametrize(("factor", "least", "most"), [(1, 1.0, 1.1), (1.6, 1.45, 1.8)])
def test_another_stack_widens_an_interval_as_far_as_a_stack_left_out_was_missed(tmp_path, factor, least, most):
    recipe = made_up_recipe(made_up_rows(tmp_path / "rows", factor), "mlp", fits_gaps=True, devices_left_out=0)
    train_predictor(recipe, tmp_path / "out", run=Run(scores_test=False))
    card = load_predictor(tmp_path / "out").card
    assert list(card.gap_factors) == ["gpu stack"]  # the rows have no other gap to leave out
    assert least < math.exp(gap_size(card, "gpu", Gap.STACK)) < most
    assert math.exp(gap_size(card, "gpu", Gap.RUN)) == pytest.approx(1.7)  # so that one stays a judgement


def test_each_device_loses_its_newest_stack(tmp_path):
    recipe = made_up_recipe(made_up_rows(tmp_path / "rows", 1), "mlp")
    hidden = gaps.regimes_to_hide(load_corpus(load_recipe_rows(recipe), recipe.costs, silent))
    assert hidden == {Gap.STACK: {(name, "torch-2.9", "infer", "eager", "fp32") for name in DEVICES}}


def test_the_hosts_factor_covers_nine_in_ten_and_needs_several_hosts():
    card = replace(load_predictor("mlp").card, gap_factors={})
    waiting = [(f"gpu{number % 5}", 2 ** ((number - 50) / 50)) for number in range(101)]
    assert gaps.with_host_factor(card, waiting).gap_factors == {"gpu host": pytest.approx(2**0.92, abs=0.02)}
    assert gaps.with_host_factor(card, [("gpu", ratio) for _, ratio in waiting]) is card


def test_the_errors_of_gpus_left_out_already_hold_their_distance_from_the_others():
    card = replace(load_predictor("mlp").card, devices={name: find_device(name) for name in DEVICES}, gap_factors={})
    doublings = balance_doublings(find_device("l4"), map(find_device, ("t4", "a10")))
    factors = gaps.with_balance_factor(card, [(), ("l4",)]).gap_factors
    assert doublings > 0 and factors == {"gpu balance": pytest.approx(2**doublings, abs=1e-3)}
    assert gaps.with_balance_factor(card, [()]) is card
