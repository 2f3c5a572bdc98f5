"""Fits the `mlp` family."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.models.core import network
from forerun.models.core.costs import HOST, LATENCY
from forerun.models.core.feature_schema import KERNELS
from forerun.models.core.network import TermKind
from forerun.models.priors.kernels.roofline import TERMS, kernel_time
from forerun.train.data.checkpoint import Arrays
from forerun.train.data.fit_task import Sample, Task
from forerun.train.fitters.descent import Output, gradient_descent, huber_loss, torch_device
from forerun.train.fitters.kernel_batches import KernelBatches
from forerun.train.fitters.threads import one_torch_thread
from forerun.train.options import MlpOptions

_PADDING = 512
_SIBLING_DROPOUT = 1.5  # times that of an architecture's term
_NOISE_ROWS = 50_000  # drawn once and reused, to save time
_KERNEL_PULL = 0.1  # a kernel that was timed alone needs less of the prior than one in a sum
_HOST_PULL, _HOST_TERM_PULL = 0.01, 2e-4
# Rows of built engines do not say which layers fell back to a slower path, so they pass for unlike kernels' times.
_BUILT_ENGINE_PULL = 6
_ROOFLINE_TERMS = ("matrix", "memory")


def fit(task: Task) -> Arrays:
    """Fit one member: a small network that corrects each kernel's roofline terms."""
    kernel_rows, models = task.training.apart()
    is_large = task.costs == (LATENCY,) and len(kernel_rows) >= task.options.kernels_per_step
    member = _Network(task, is_large)
    if not is_large:
        with one_torch_thread():
            return member.completed(gradient_descent(task, member.weights, member.forward))
    kernel_loss = partial(member.kernel_loss, KernelBatches(kernel_rows))
    fitted = gradient_descent(replace(task, training=models), member.weights, member.forward, kernel_loss)
    return member.completed(fitted)


class _Network:
    """A member's weights while they are fitted, with the noise, dropout and penalties that hold them back."""

    def __init__(self, task: Task, is_large: bool) -> None:
        options: MlpOptions = task.options
        example = task.training[0].inputs
        self._options = options
        self._device = torch_device()
        self._in_16_bits = is_large and self._device == "cpu" and _has_bf16_products()  # the noise is far larger
        self._op_class_count = example.op_class_count
        self._term_kinds = np.array(example.term_kinds)
        self._has_host = HOST in task.outputs and example.prior_inputs.schema is KERNELS
        self._outputs = len(task.outputs) - self._has_host

        random = np.random.default_rng(task.seed)
        inputs = example.kernel_features.shape[1]
        shapes = network.weight_shapes(inputs, options.width, len(example.terms), self._outputs, self._has_host)
        arrays = {name: _initial(name, shape, random) for name, shape in shapes.items()}
        # A step that seems to wait for the device has no slope in its host's time. From the prior, descent would never
        # find a slow host, and its kernels would take the blame. So the host's weights are fitted as moves from these.
        self._host_logs = task.host_logs[:, None].astype(np.float32)
        self.weights = {name: self._tensor(array).requires_grad_() for name, array in arrays.items()}
        if self._has_host:
            self._confine_host()
        noise_shape = (_NOISE_ROWS, example.prior_inputs.features.shape[1])
        self._noise = random.standard_normal(noise_shape, np.float32) * options.feature_noise
        pulls = [options.pull_to_roofline if term in _ROOFLINE_TERMS else options.pull_to_prior for term in TERMS]
        self._pulls = self._tensor(pulls)

    def completed(self, fitted: Arrays) -> Arrays:
        """Return fitted weights as a predictor stores them."""
        return fitted | {"host_term": fitted["host_term"] + self._host_logs} if self._has_host else fitted

    def forward(self, batch: Sequence[Sample], random: np.random.Generator | None) -> Output:
        """Correct the significant kernels of some whole steps."""
        kernels = [sample.significant for sample in batch]
        steps = [(sample.inputs, kept) for sample, kept in zip(batch, kernels, strict=True)]
        features = np.concatenate([step.kernel_features[kept] for step, kept in steps])
        trust = np.concatenate([step.trust[kept] for step, kept in steps])
        limits = np.concatenate([step.prior_inputs.roofline_s[kept] / step.prior_s[kept, None] for step, kept in steps])
        terms = np.stack([step.terms for step, _ in steps])
        row_of = np.arange(len(batch)).repeat(list(map(len, kernels)))
        factors, strain = self._corrected(features, trust, limits, terms, row_of, random)
        pulls = np.where([step.prior_inputs.runs_under.builds_engine for step, _ in steps], _BUILT_ENGINE_PULL, 1)
        return Output(factors, strain * self._tensor(pulls[row_of]), kernels)

    def kernel_loss(self, batches: KernelBatches, random: np.random.Generator) -> torch.Tensor:
        """Return the loss on a draw of the kernels that were timed alone."""
        launches, terms, row_of = batches.gather(random.integers(len(batches), size=self._options.kernels_per_step))
        factors, strain = self._corrected(launches.features, launches.trust, launches.limits, terms, row_of, random)
        parts = (factors * self._tensor(launches.weights)).sum(1) + self._tensor(launches.rest)
        ratios = parts.new_zeros(len(terms)).index_add(0, torch.as_tensor(row_of, device=self._device), parts)
        return self._options.kernel_weight * (huber_loss(ratios.log()) / len(terms) + _KERNEL_PULL * strain.mean())

    def _corrected(
        self, features: Any, trust: Any, limits: Any, terms: Any, row_of: Any, random: np.random.Generator | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """By kernel: the factors, and the penalty on them. `terms` is by row, and `row_of` gives a kernel's."""
        kept_terms = terms
        if random:
            features[:, self._op_class_count :] += self._noise[random.integers(_NOISE_ROWS, size=len(features))]
            kept_terms = terms * _kept_terms(self._term_kinds, len(terms), self._options.term_dropout, random)
        logs = self._log_corrections(features, kept_terms, terms, row_of)
        factors = kernel_time(self._tensor(limits)[:, None] * (logs * self._tensor(trust)[:, None, None]).exp())
        return factors, (logs[:, : self._outputs].square() @ self._pulls).sum(1) + self._host_strain()

    def _log_corrections(self, features: Any, terms: Any, host_terms: Any, row_of: Any) -> torch.Tensor:
        """The host keeps all its terms: without them, its time too would be put down to the kernels."""
        count = len(features)
        # Libraries prepare a 16-bit product anew for each shape, so the kernels are padded to a few counts.
        padded = np.arange(math.ceil(count / _PADDING) * _PADDING if self._in_16_bits else count) % count
        inputs = self._tensor(features[padded])
        weights = dict(self.weights)
        if self._has_host:
            weights["host_term"] = weights["host_term"] + self._tensor(self._host_logs)
        with torch.autocast(self._device, torch.bfloat16, enabled=self._in_16_bits):
            logs: torch.Tensor = network.log_corrections(
                torch, weights, inputs, self._tensor(terms), row_of[padded], self._tensor(host_terms)
            )
        return logs[:count].float()

    def _host_strain(self) -> torch.Tensor | float:
        """A slow host is its set-up's own, and must not become that of a GPU never seen."""
        if not self._has_host:
            return 0.0
        shared, own = (self.weights[name].square().sum() for name in ("host_input", "host_term"))
        return _HOST_PULL * shared + _HOST_TERM_PULL * own

    def _confine_host(self) -> None:
        """Keep at zero the weights of whatever the host's time must not depend on."""
        reads = [True] * self._op_class_count + [name in network.HOST_FEATURES for name in network.FEATURES]
        has_term = self._term_kinds == TermKind.SETUP
        for name, is_free in (("host_input", reads), ("host_term", has_term)):
            self.weights[name].register_hook(self._tensor(is_free)[:, None].mul)

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)


def _kept_terms(kinds: NDArray[np.str_], rows: int, share: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """By row and term. They go missing together, as for a new design, a new sibling, or a new stack."""
    of_device, of_stack = random.random((2, rows, 1))
    lacks_design = (of_device < share) & (kinds == TermKind.ARCHITECTURE)
    lacks_device = (of_device < _SIBLING_DROPOUT * share) & np.isin(kinds, (TermKind.DEVICE, TermKind.SETUP))
    lacks_stack = (of_stack < share / 2) & (kinds == TermKind.STACK)
    lacks_setup = (of_stack < share) & (kinds == TermKind.SETUP)
    return np.asarray(~(lacks_design | lacks_device | lacks_stack | lacks_setup))


def _has_bf16_products() -> bool:
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older versions lack it
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _initial(name: str, shape: tuple[int, ...], random: np.random.Generator) -> NDArray[np.float32]:
    """The output starts at zero, so training starts from the prior."""
    scale = shape[0] ** -0.5 if name in ("input", "hidden") else 0.0
    return (random.standard_normal(shape) * scale).astype(np.float32)
