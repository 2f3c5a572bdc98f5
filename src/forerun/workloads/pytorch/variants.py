"""Changes to a module that the settings ask for. Each returns what it did, for the assumptions."""

from contextlib import nullcontext
from functools import cache, partial
from typing import NoReturn

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from forerun.errors import ForerunError, did_you_mean
from forerun.workloads.core.settings import Settings
from forerun.workloads.pytorch.modes import overrides_hidden

FOLDED = "Branches and norms that timm can fold for deployment are folded."
# Those that `apply` reads.
SETTINGS = (
    "reparameterize",
    "lora_rank",
    "lora_targets",
    "weight_bits",
    "checkpointing",
    "attention",
    "channels_last",
)


def apply(module: nn.Module, settings: Settings) -> list[str]:
    """Make every change that the settings ask for, in place, and return an assumption for each that needs one."""
    may_switch_modes = settings.reparameterize or settings.lora_rank or settings.checkpointing
    with overrides_hidden(module) if may_switch_modes else nullcontext():
        return _apply(module, settings)


def _apply(module: nn.Module, settings: Settings) -> list[str]:
    notes = []
    if settings.reparameterize:
        notes.append(reparameterize(module))
    if settings.lora_rank:
        is_qlora = bool(settings.weight_bits) and not str(settings.precision).startswith("amp-")
        notes.append(add_lora(module, settings.lora_rank, settings.lora_targets, is_qlora))
    if settings.checkpointing:
        notes.append(add_checkpointing(module))
    if settings.attention == "eager":
        use_own_attention(module)
    if settings.channels_last:
        with torch._C.DisableTorchFunction():
            tensors = (*module.parameters(), *module.buffers())
            images = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor) and tensor.dim() == 4]
        for tensor in images:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)
    return notes


def use_own_attention(module: nn.Module) -> None:
    """Do as transformers' `attn_implementation="eager"` does, which often takes the softmax in fp32."""
    for layer in module.modules():
        # Not through the property, which also reaches nested configs that a copy shares with the user's module.
        if hasattr(config := getattr(layer, "config", None), "_attn_implementation_internal"):
            vars(config)["_attn_implementation_internal"] = "eager"


def reparameterize(module: nn.Module) -> str:
    """Fold the branches and norms that timm can fold, in place."""
    from timm.utils import reparameterize_model

    module.train(False)
    reparameterize_model(module, inplace=True)
    return FOLDED


def can_fold(module: nn.Module) -> bool:
    """Whether any layer has one of the methods that timm folds by."""
    names = _folding_methods()
    return any(hasattr(layer, name) for layer in module.modules() for name in names)


@cache
def _folding_methods() -> set[str]:
    """Ask timm itself, by seeing what it looks for in a layer."""
    from timm.utils import reparameterize_model

    names = set()

    class Probe(nn.Module):
        def __getattr__(self, name: str) -> NoReturn:
            names.add(name)
            raise AttributeError(name)

    model = nn.Sequential(Probe())
    names.clear()
    reparameterize_model(model, inplace=True)
    return names


def add_lora(module: nn.Module, rank: int, chosen: str | None, is_qlora: bool = False) -> str:
    """Add adapters, in place. PEFT keeps them in fp32, and QLoRA's trainers in the model's own 16 bits."""
    import peft
    from peft.tuners.tuners_utils import cast_adapter_dtype
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS
    from transformers.pytorch_utils import Conv1D

    targets = USUAL_TARGETS.get(getattr(getattr(module, "config", None), "model_type", None))
    if chosen:
        targets = None if chosen == "all-linear" else _existing_layers(module, chosen.split(","))
    where = ", ".join(targets) if targets else "every linear layer"
    if not targets:
        head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
        # The exact type: attention's output projection is a subclass that is never called.
        linear = (nn.Linear, Conv1D)  # the second is GPT-2's
        targets = [name for name, m in module.named_modules() if type(m) in linear and m is not head and name]
    if not targets:
        raise ForerunError("The model has no linear layer for LoRA to adapt. Leave out --lora-rank.")
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules=targets), module)
    except ValueError as error:
        raise ForerunError(f"PEFT cannot adapt {where}. Name linear layers in --lora-targets.") from error
    if is_qlora:
        return f"LoRA of rank {rank} on {where}, in 16 bits; all other weights are frozen."
    cast_adapter_dtype(module, "default")  # to fp32, as `get_peft_model` does
    return f"LoRA of rank {rank} on {where}, in fp32; all other weights are frozen."


def _existing_layers(module: nn.Module, targets: list[str]) -> list[str]:
    """PEFT passes over a misspelt name if any other matches."""
    names = [f".{name}" for name, _ in module.named_modules()]
    for target in targets:
        if not any(name.endswith(f".{target}") for name in names):
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in names}) or " Try all-linear."
            raise ForerunError(f"--lora-targets names {target!r}, and the model has no such layer.{hint}")
    return targets


def add_checkpointing(module: nn.Module) -> str:
    if getattr(module, "supports_gradient_checkpointing", False):
        module.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
        return "Checkpointing is the model's own, one segment a layer."
    if hasattr(module, "set_grad_checkpointing"):
        try:
            module.set_grad_checkpointing(True)  # type: ignore[operator]
            return "Checkpointing is the model's own."
        except AssertionError:
            pass  # timm's way of saying that this model has none
    blocks = _repeated_blocks(module)
    if not blocks:
        raise ForerunError(
            "The model has no Sequential or ModuleList whose blocks could be checkpointed. "
            "Call torch.utils.checkpoint in its forward method, and leave out --checkpointing."
        )
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return f"Each of {len(blocks)} blocks in the outermost module lists is checkpointed."


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.Sequential | nn.ModuleList):
        return [child for child in module.children() if next(child.parameters(), None) is not None]
    return [block for child in module.children() for block in _repeated_blocks(child)]
