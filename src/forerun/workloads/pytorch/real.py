"""The step that capture describes, with real tensors on a real device."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from forerun.errors import ForerunError
from forerun.workloads.core.generation import pair_lengths
from forerun.workloads.core.settings import Settings
from forerun.workloads.pytorch import generating, training, variants
from forerun.workloads.pytorch.cuda_choices import plain_attention
from forerun.workloads.pytorch.model_spec import Inputs, ModelSpec, Precision
from forerun.workloads.pytorch.modes import set_mode
from forerun.workloads.pytorch.switches import switches_set
from forerun.workloads.pytorch.timed_generation import TimedGeneration

_RANDOM_BLOCK = 2**20 + 7  # odd, so that its repeats do not line up with a tensor's rows


@contextmanager
def real_step(spec: ModelSpec, settings: Settings, device: str) -> Iterator[Callable[[], Any]]:
    """Yield a function that runs one step. It changes `spec.module`, so that must be nobody else's."""
    settings.require_measurable()
    generates = settings.mode == "generate"
    if generates:
        if (settings.tensor_parallel or 1) > 1 or settings.weight_bits or settings.precision == "fp8":
            raise ForerunError("Only one device with unquantised weights can be measured. Use `forerun predict`.")
        spec, settings = generating.prepare_generation(spec, settings)
    precision = Precision.from_model(spec, settings)
    train = settings.mode == "train"
    module, inputs = real_model(spec, settings, device)
    forward: Any = module
    if settings.runs_under.fuses_kernels:
        # Left with earlier steps' code, the compiler would make shapes dynamic, and in the end give up.
        torch.compiler.reset()
        forward = torch.compile(module, dynamic=False)
    forward = partial(forward, *inputs.args, **inputs.kwargs)
    if generates:
        inputs.kwargs["input_ids"].random_(forward.func.get_input_embeddings().num_embeddings)  # to spread over experts
        forward = partial(generating.generate, module, inputs.kwargs, max(pair_lengths(1, settings.new_tokens or 1)[1]))
    autocast = partial(torch.autocast, device, precision.autocast_dtype) if precision.autocast_dtype else nullcontext

    @cache
    def labels(count: int, classes: int) -> torch.Tensor:
        return torch.randint(classes, (count,), device=device)

    @cache
    def optimizers() -> list[torch.optim.Optimizer]:
        return spec.optimizer_for(settings)(module)

    def infer() -> Any:
        with autocast():
            return forward()

    def learn() -> None:
        with autocast():
            output = forward()  # held to the step's end, as training loops hold it
            loss, _ = training.compute_loss(output, labels)
        loss.backward()
        for optimizer in optimizers():
            optimizer.step()
            optimizer.zero_grad()

    with (
        switches_set(precision.name, settings.cudnn_benchmark),
        chosen_attention(settings),
        torch.set_grad_enabled(train or settings.autograd),
    ):
        step = forward
        if train:
            step = learn
        elif precision.autocast_dtype:
            step = infer
        yield TimedGeneration(step, module, device) if generates else step


def real_model(spec: ModelSpec, settings: Settings, device: str) -> tuple[nn.Module, Inputs]:
    """Return `spec.module`, changed to be as the settings ask, and inputs for it, both on the device."""
    if spec.quantisation:
        raise ForerunError("A quantised config cannot be run with random weights. Remove its quantization_config.")
    precision = Precision.from_model(spec, settings)
    # Converted before it moves: in its own type it may not fit.
    module = _with_random_weights(spec.module.to(precision.dtype) if precision.converts else spec.module, device)
    variants.apply(module, settings)
    set_mode(module, settings.mode == "train")
    return module, spec.inputs(settings).on_device(settings, precision.dtype, device, random_like).fitted(module)


def chosen_attention(settings: Settings) -> AbstractContextManager[Any]:
    """Return a context in which a model attends as `--attention` asks."""
    if settings.attention == "eager":
        return mock.patch("torch.nn.functional.scaled_dot_product_attention", plain_attention)
    return nullcontext()


def own_copy(module: nn.Module) -> nn.Module:
    """Return a deep copy of a user's module, unwrapped from `torch.compile`, for `real_step` to change."""
    # Computed tensors, such as weight norm keeps, cannot be deep-copied.
    kept = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(value): value.detach().clone() for value in kept if torch.is_tensor(value) and not value.is_leaf}
    return copy.deepcopy(module._modules.get("_orig_mod") or module, computed)


def random_like(tensor: torch.Tensor) -> torch.Tensor:
    """Fill a dense tensor with normal values. One block is repeated, since drawing costs more than most kernels."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    block = _random_blocks()[random.randrange(_RANDOM_BLOCK) :][:_RANDOM_BLOCK]
    whole = len(flat) // len(block) * len(block)
    flat[:whole].view(-1, len(block)).copy_(block)
    flat[whole:].copy_(block[: len(flat) - whole])
    return tensor


@cache
def _random_blocks() -> torch.Tensor:
    # Kept on the host, so that it does not count towards a GPU's peak memory.
    return torch.randn(2 * _RANDOM_BLOCK, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _with_random_weights(module: nn.Module, device: str) -> nn.Module:
    """Zeros draw less power than real values, and many models start some weights at zero."""
    tensors = [t for t in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(t)]
    if any(tensor.is_meta for tensor in tensors):
        places = dict(module.named_parameters(remove_duplicate=False))
        module.to_empty(device=device)
        first_names: dict[int, str] = {}
        for name, original in places.items():  # that has untied them
            owner, _, attribute = name.rpartition(".")
            first = module.get_parameter(first_names.setdefault(id(original), name))
            setattr(module.get_submodule(owner), attribute, first)
        for name, parameter in module.named_parameters():
            is_norms_scale = parameter.dim() == 1 and name.endswith("weight")
            parameter.detach().fill_(1 if is_norms_scale else 0)
        for buffer in module.buffers():
            buffer.fill_(1 if buffer.is_floating_point() else 0)
    module.to(device)
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.is_floating_point() and not parameter.any():
            parameter.detach().normal_(std=0.02)
    return module


def host_tensors_kept() -> AbstractContextManager[Any]:
    """A context in which capture leaves a tensor on the host, as a real run does, and so sees no wait for its value."""
    return torch._C.DisableTorchFunction()


def hold_stream(cycles: int) -> None:
    """Keep the current CUDA stream busy without touching memory."""
    torch.cuda._sleep(cycles)


def free_cublas_workspaces() -> None:
    """Free cuBLAS's workspaces. `empty_cache` leaves them, so they would count towards the wrong job."""
    torch._C._cuda_clearCublasWorkspaces()
