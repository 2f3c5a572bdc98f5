"""The optimiser of a training step: one that a setting names, or a copy of the user's own."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from forerun.errors import ForerunError
from forerun.workloads.core.precision import STATE_NOTE
from forerun.workloads.pytorch.layers import first_line
from forerun.workloads.pytorch.operators import tensors_in
from forerun.workloads.pytorch.recorder import Recorder

# Makes optimisers for a module that is Forerun's own copy.
OptimizerMaker = Callable[[nn.Module], list[Optimizer]]

_LEARNING_RATE = 1e-7  # a timed model must not drift or diverge


def named(name: str) -> OptimizerMaker:
    """Return a maker of the optimiser that `--optimizer` names."""

    def make(module: nn.Module) -> list[Optimizer]:
        parameters = [p for p in module.parameters() if p.grad is not None]
        if name == "none" or not parameters:
            return []
        if name == "sgd":
            return [torch.optim.SGD(parameters, _LEARNING_RATE, momentum=0.9, foreach=True)]
        if name == "adamw-fused":
            return [torch.optim.AdamW(parameters, _LEARNING_RATE, fused=True)]
        adam = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
        return [adam(parameters, _LEARNING_RATE, foreach=True)]

    return make


def users_own(given: Any, module: nn.Module) -> OptimizerMaker:
    """Return a maker of copies of the user's optimiser.

    `given` is an optimiser of `module`, several of them, or a class or function that takes the parameters.
    """
    while "_orig_mod" in module._modules or isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = next(module.children())
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    if not callable(given):
        _checked(given)

    def make(own: nn.Module) -> list[Optimizer]:
        # A function may ignore its argument and reach for the user's real parameters, which must never be stepped.
        meta_copies = dict(own.named_parameters(remove_duplicate=False))
        stand_ins = {key: meta_copies[name] for key, name in names.items() if name in meta_copies}
        stand_ins |= {id(parameter): parameter for parameter in meta_copies.values()}
        optimizers = _checked(_made_by(given, own) if callable(given) else given)
        for key in (id(p) for each in optimizers for group in each.param_groups for p in group["params"]):
            if key not in stand_ins:
                whose = (
                    f"{names[key]}, which the settings replace"
                    if key in names
                    else "parameters that are not this model's"
                )
                raise ForerunError(
                    f"The optimiser holds {whose}. Pass the module that it was made for, "
                    "or a function such as `lambda parameters: torch.optim.RMSprop(parameters)`."
                )
        return [_copy_optimizer(each, dict(stand_ins)) for each in optimizers]

    return make


def _made_by(function: Callable[[list[nn.Parameter]], Any], module: nn.Module) -> Any:
    try:
        return function([p for p in module.parameters() if p.requires_grad])
    except Exception as error:
        raise ForerunError(
            f"Cannot make the optimiser: {first_line(error)}. It is called with one argument, the list of parameters."
        ) from error


def _checked(given: Any) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) and given else [given]
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise ForerunError(
                f"Cannot use this {type(optimizer).__name__} as the optimizer. Give a name like adamw, a torch.optim "
                "optimiser, or a function that makes one from the parameters."
            )
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise ForerunError(
                f"{type(optimizer).__name__} runs the model again and again within a step, which cannot be captured. "
                "Ask about another optimiser."
            )
    return optimizers


def _copy_optimizer(original: Optimizer, stand_ins: dict[int, Any]) -> Optimizer:
    """The same class and options, with no state, hooks or scheduler. `stand_ins` is `deepcopy`'s memo."""
    meta_copy = stand_ins[id(original)] = object.__new__(type(original))
    stand_ins.setdefault(id(original.state), defaultdict(dict))
    for group in original.param_groups:
        numbers = (value for value in group.values() if isinstance(value, torch.Tensor) and value.numel() == 1)
        stand_ins |= {id(number): number.item() for number in numbers}
    kept = {key: value for key, value in vars(original).items() if key != "step" and "hooks" not in key}
    for inner in _wrapped_by(original):
        if id(inner) not in stand_ins:
            _copy_optimizer(inner, stand_ins)
    meta_copy.__setstate__(copy.deepcopy(kept, stand_ins))
    return meta_copy


def _wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimisers that this one holds, as Lookahead holds one."""
    held = (item for v in vars(optimizer).values() for item in (v if isinstance(v, list | tuple) else [v]))
    return [item for item in held if isinstance(item, Optimizer)]


def record_step(make: OptimizerMaker, module: nn.Module, recorder: Recorder) -> list[Optimizer]:
    """Record a step in steady state, and return the optimisers that took it."""
    try:
        optimizers = make(module)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if group.get("capturable"):  # it insists on a real card, and only moves the step counter there
                    group["capturable"] = False
            optimizer.step()  # the first step only creates the state
            recorder.tracker.enter(_state_tensors(optimizer), "optimizer")
        with recorder.recording("optimizer"):
            for optimizer in optimizers:
                optimizer.step()
    except (ForerunError, MemoryError):
        raise
    except Exception as error:
        raise ForerunError(
            f"The optimiser's step cannot be captured: {first_line(error)}. "
            "It has to be made of PyTorch's own operators; otherwise ask about adamw, adam or sgd."
        ) from error
    return optimizers


def _state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    entries = (entry for each in (optimizer, *_wrapped_by(optimizer)) for entry in each.state.values())
    return list(tensors_in(value for entry in entries if isinstance(entry, dict) for value in entry.values()))


def describe(optimizers: list[Optimizer]) -> str:
    """Name the optimisers, as part of a sentence."""
    return " and ".join(map(_name, optimizers)) or "no optimiser"


def _name(optimizer: Optimizer) -> str:
    name = type(optimizer).__name__
    if optimizer.defaults.get("fused"):
        name = f"fused {name}"
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["momentum"]:
        name += " with momentum"
    return name


def state_assumptions(optimizers: list[Optimizer]) -> list[str]:
    """Say what type the state has: it follows the weights', which surprises those who expect 12 bytes a weight."""
    moments = [tensor for each in optimizers for tensor in _state_tensors(each) if tensor.dim()]  # not step counters
    if not moments:
        return []
    dtypes = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in moments})
    sentence = f"{STATE_NOTE}{' and '.join(dtypes)}"
    if all(tensor.element_size() < 4 for tensor in moments):
        return [f"{sentence}, with no float32 master weights. Mixed precision, as in --precision amp-bf16, has both."]
    return [f"{sentence}."]
