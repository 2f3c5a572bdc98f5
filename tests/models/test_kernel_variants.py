"""The features that tell kernels of one op class apart, and the prior's rules that rest on them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import capture
from torch.nn import functional

from forerun.devices import find_device
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.network import FEATURES
from forerun.models.core.prior_inputs import build_prior
from forerun.models.priors.kernels.roofline import TERMS, kernel_time
from forerun.models.priors.kernels.variants import VARIANT_FEATURES
from forerun.workloads.core.settings import Settings


class Applies(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.empty(()))

    def forward(self, x):
        return self.function(x, self.weight)


def prior(function, shape=(8, 16, 32, 32), device="h100", revision=3, **settings):
    graph = capture(Applies(function), torch.empty(shape, device="meta"), **settings)
    device = find_device(device) if isinstance(device, str) else device
    captured = CapturedStep(graph, device, Settings.parse({"stack": "2.9.1", **settings}))
    return build_prior(captured, device, revision=revision)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, _: x + x, {}),
        (lambda x, _: x * x[:1, :, :1, :1], {"index_dims": 3, "inner_size": 10}),
        (lambda x, _: x.transpose(1, 2).contiguous(), {"index_dims": 4, "inner_size": 5}),
        (lambda x, _: x.var(1), {"two_moments": 1}),
        (lambda x, _: x.softmax(-1), {}),
        (lambda x, _: x.softmax(1), {"across_rows": 1}),
        (lambda x, _: torch.cat([x, x]), {}),
        (lambda x, _: torch.cat([x, x[..., ::2]], -1), {"scattered_parts": 1}),
        (lambda x, _: functional.unfold(x, 3), {"windowed": 2}),
        (lambda x, _: functional.conv2d(x, x[:4, :, :1, :7], dilation=2), {"dilated": 1, "oblong_window": 1}),
    ],
)
def test_each_variant_is_told_from_the_plain_kernel(function, expected):
    features = prior(function).features.max(0)
    found = {name: features[FEATURES.index(name)] for name in VARIANT_FEATURES}
    assert {name: value for name, value in found.items() if value} == expected


@pytest.mark.parametrize("device", ["h100", "h20", "b200"])
def test_a_large_streaming_kernel_takes_its_bandwidths_time(device):
    def seconds(function, revision=3):
        return kernel_time(prior(function, (2**14, 2**14), device, revision, precision="bf16").roofline_s).sum()

    bandwidths_s = 2 * 2 * 2**28 / (0.9e9 * find_device(device).bandwidth_gb_s)
    assert seconds(lambda x, _: x.relu()) == pytest.approx(bandwidths_s, rel=0.08)
    assert seconds(lambda x, _: x.relu(), revision=2) > 1.04 * seconds(lambda x, _: x.relu())
    assert seconds(lambda x, _: x.T.contiguous()) == seconds(lambda x, _: x.T.contiguous(), revision=2)


def test_a_cpus_rate_is_no_ceiling_but_is_still_its_prior():
    old, new = (prior(lambda x, _: x @ x, (4096, 4096), "i9-10940x", each).roofline_s for each in (2, 3))
    assert new[0, TERMS.index("matrix")] == pytest.approx(old[0, TERMS.index("matrix")] / 5)
    assert kernel_time(new) == pytest.approx(kernel_time(old), rel=0.01)


def test_the_host_spends_less_on_summing_gradients():
    def twice_read(x, weight):
        scaled = x * weight
        return scaled.sin() * scaled.cos()

    old, new = (prior(twice_read, revision=each, mode="train", optimizer="none") for each in (2, 3))
    sums = new.features[new.kernel_of, FEATURES.index("sums_gradients")] > 0
    assert sums.sum() == 1 and new.host_s == pytest.approx(old.host_s * np.where(sums, 0.35, 1))


def test_the_host_spends_longer_on_backward_kernels_of_a_gpu():
    for device, factor in (("h100", 2.2), ("i9-10940x", 1)):
        training = {"device": device, "mode": "train", "optimizer": "none"}
        old, new = (prior(lambda x, weight: (x * weight).sin(), revision=each, **training) for each in (3, 4))
        is_backward = new.features[new.kernel_of, FEATURES.index("backward")] > 0
        assert is_backward.any() and new.host_s == pytest.approx(old.host_s * np.where(is_backward, factor, 1))


def revised(function, term, *arguments, **settings):
    """The seconds of a term under the third prior, and under the fourth."""
    priors = (prior(function, *arguments, revision=each, **settings) for each in (3, 4))
    return [each.roofline_s[:, TERMS.index(term)].sum() for each in priors]


@pytest.mark.parametrize(
    ("device", "window", "options", "gain"),
    [
        ("v100-sxm-16gb", 3, {}, 2),
        ("v100-sxm-16gb", 3, {"stride": 2}, 1),
        ("v100-sxm-16gb", 3, {"dilation": 2}, 1),
        ("v100-sxm-16gb", 5, {}, 1),
        ("h100", 3, {}, 1),  # in TF32, on the tensor cores
    ],
)
def test_winograd_halves_a_plain_3x3_convolution_in_float32(device, window, options, gain):
    def convolve(x, _):
        return functional.conv2d(x, x[..., :window, :window], **options)

    old_s, new_s = revised(convolve, "matrix", (64, 64, 32, 32), device)
    assert old_s / new_s == pytest.approx(gain)


def test_tiny_products_take_a_block_each_and_large_ones_are_as_they_were():
    old_s, new_s = revised(lambda x, _: x @ x, "issue", (2**18, 8, 8))
    assert new_s > 5 * old_s
    old_s, new_s = revised(lambda x, _: x @ x, "issue", (16, 1024, 1024))
    assert new_s == old_s


def test_unfolding_takes_a_launch_for_each_image():
    old_s, new_s = revised(lambda x, _: functional.unfold(x, 3), "latency", (101, 16, 32, 32))
    assert new_s - old_s == pytest.approx(100 * 4e-6, rel=1e-4)


@pytest.mark.parametrize(
    ("function", "runtime", "gain"),
    [
        (lambda x, _: functional.conv2d(x, x[..., :3, :3]), "eager", 3),
        (lambda x, _: x @ x, "eager", 1),
        (lambda x, _: x @ x, "onnxruntime", 3),
    ],
)
def test_a_cpus_rate_for_convolutions_holds_for_all_but_pytorchs_products(function, runtime, gain):
    plain = find_device("i9-10940x")
    quicker = replace(plain, conv_tflops=3 * plain.peak_tflops["fp32"])
    priors = (prior(function, (64, 64, 32, 32), device, 4, runtime=runtime) for device in (plain, quicker))
    plain_s, quicker_s = (each.roofline_s[:, TERMS.index("matrix")].sum() for each in priors)
    assert plain_s / quicker_s == pytest.approx(gain)
