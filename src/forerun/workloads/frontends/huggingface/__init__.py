"""Hugging Face models, built from a config alone. No weights are fetched and no hub code is run."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.errors import ForerunError, did_you_mean
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends.huggingface import dtype as dtypes
from forerun.workloads.frontends.huggingface.config import SIDECARS, checkpoint_folder, read_config
from forerun.workloads.frontends.huggingface.limits import LAYER_COUNTS, bounded_build, check_counts
from forerun.workloads.frontends.huggingface.renaming import own_class_name
from forerun.workloads.frontends.source import Building, TorchSource
from forerun.workloads.quantisation import declared_in

if TYPE_CHECKING:
    from forerun.workloads.pytorch.model_spec import ModelSpec

_SIZES = (*LAYER_COUNTS, "hidden_size", "intermediate_size", "num_attention_heads", "n_embd", "d_model", "vocab_size")
# Each of these can name code or weights on the hub.
_REMOTE_KEYS = ("auto_map", "use_pretrained_backbone", "trust_remote_code", "quantization_config")


def gpt_config(depth: int, width: int, heads: int, inner: int, positions: int, vocabulary: int) -> dict[str, Any]:
    """Return a config of GPT-2's design at any size, with its activation as one kernel."""
    sizes = {"n_layer": depth, "n_embd": width, "n_head": heads, "n_inner": inner, "n_positions": positions}
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": vocabulary, **sizes}
    check_counts(config, "chain:gpt")
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None}
    return config | no_special_tokens | {"activation_function": "gelu_pytorch_tanh", "dtype": "float32"}


def local_source(name: str, path: Path, examples: Any = None) -> "HuggingFaceSource":
    """Return the model of a config's file, or of a checkpoint's folder."""
    config = read_config(path)
    folder = checkpoint_folder(path)
    stored_dtype = dtypes.stored_in(folder) if folder and not dtypes.is_stated(config) else None
    return HuggingFaceSource(name, config, examples, stored_dtype=stored_dtype)


class HuggingFaceSource(TorchSource):
    """A transformers model. `stored_dtype` is that of its checkpoint's weights, for a config that states none."""

    build_remedy = "Check the values in the config."

    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        examples: Any = None,
        *,
        stored_dtype: str | None = None,
        warnings: tuple[str, ...] = (),
    ) -> None:
        super().__init__(name, ("hf", config, stored_dtype, warnings), examples)
        self.config = config
        self.is_quantised = declared_in(config) is not None
        self._stored_dtype = stored_dtype
        self._warnings = warnings
        self._sixteen_bits = "bf16"  # what a guess of 16 bits means on the device of the last capture

    def is_hugging_face(self) -> bool:
        return True

    def family(self) -> str:
        return str(self.config.get("model_type") or self.name)

    def definition(self) -> Any:
        remarks = ("_name_or_path", "transformers_version")
        stated = {key: value for key, value in self.config.items() if key not in remarks}
        return stated | {"dtype": self._stored_dtype} if self._stored_dtype else stated

    def surroundings(self) -> AbstractContextManager[None]:
        return _hub_closed()

    def build(self, building: Building) -> "ModelSpec":
        import transformers

        from forerun.workloads.pytorch.huggingface_inputs import inputs_for, position_limit
        from forerun.workloads.pytorch.model_spec import ModelSpec

        module = self._module(building)
        config = module.config
        model_class = type(module)
        assumptions = []
        warnings = list(self._warnings)
        if not self.config.get("architectures"):
            assumptions.append(f"The config names no architecture, so this is {model_class.__name__}, with no head.")
        if defaulted := _defaulted_sizes(config, self.config):
            assumptions.append(f"The config leaves out sizes, so they are transformers' defaults: {defaulted}.")
        if self.config.get("auto_map"):
            warnings.append(
                f"The config names hub code, which is never run: this is transformers' {model_class.__name__}."
            )
        elif self._architecture and not hasattr(transformers, self._architecture):
            warnings.append(
                f"transformers has no {self._architecture!r:.80}, so this is its {model_class.__name__}, "
                "which has the config's model_type and the same head."
            )
        dtype = _stated_dtype(config) or self._stored_dtype
        precision = dtypes.PRECISIONS.get(dtype, "fp32") if dtype else self._guess(module).precision
        return ModelSpec(
            module,
            partial(inputs_for, module),
            precision,
            tuple(assumptions),
            tuple(warnings),
            longest_seq=partial(position_limit, module),
            quantisation=declared_in(self.config),
        )

    def model_spec_for(self, settings: Settings, dispatch_config: DispatchConfig) -> "ModelSpec":
        """Say where the dtype came from, if the config states none and the question leaves it open."""
        spec = self.model_spec
        is_open = not settings.precision and not settings.runs_under.is_engine  # an engine runs 16 bits anyway
        if not is_open or _stated_dtype(spec.module.config):
            return spec
        if self._stored_dtype:
            note = f"The config states no dtype, so it is the checkpoint's, {self._stored_dtype}."
            return replace(spec, assumptions=(*spec.assumptions, note))
        # FlashAttention and bf16 came with the same GPUs.
        lacks_bf16 = dispatch_config.has_gpu_kernels and "flash" not in dispatch_config.attention_kernels
        self._sixteen_bits = "fp16" if lacks_bf16 else "bf16"
        guess = self._guess(spec.module)
        warning = (
            f"The config states no dtype, and no safetensors header could be read, so {guess.precision} is a guess: "
            f"{guess.reason}. Set it with --precision."
        )
        warnings = () if settings.weight_bits else (warning,)  # narrow weights go with 16 bits too
        return replace(spec, precision=guess.precision, warnings=(*spec.warnings, *warnings))

    def _guess(self, module: Any) -> dtypes.Guess:
        parameters = sum(each.numel() for each in module.parameters())
        release = self.config.get("transformers_version")
        guess = dtypes.guessed(module.config, release, parameters, self.is_quantised)
        return guess._replace(precision=self._sixteen_bits) if guess.precision == "bf16" else guess

    def _module(self, building: Building) -> Any:
        import transformers

        from forerun.workloads.frontends.huggingface.tying import mark_untied, untie_marked

        model_class = self._model_class()
        config_class = self._config_class(model_class)
        if model_class is None:
            model_class = transformers.MODEL_MAPPING[config_class]
            model_class = model_class[0] if isinstance(model_class, tuple) else model_class
        given = {key: value for key, value in self.config.items() if key not in SIDECARS.values()}
        with bounded_build(self.name, given, config_class):
            config = config_class.from_dict(_without_remote_keys(given))
            mark_untied(config, given)
            text_config = config.get_text_config()
            if not isinstance(config, model_class.config_class) and isinstance(text_config, model_class.config_class):
                config = text_config
            with building():
                module = model_class(config)
                untie_marked(module)
        return module

    @property
    def _architecture(self) -> str | None:
        names = self.config.get("architectures")
        if not names:
            return None
        return str(names[0] if isinstance(names, list) else names)

    def _model_class(self) -> Any:
        import transformers

        name = self._architecture
        if name is None:
            return None
        found = getattr(transformers, name, None)
        if found is None and (own_name := own_class_name(name, str(self.config.get("model_type")))):
            found = getattr(transformers, own_name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
        raise self._unknown("architecture", name, dir(transformers))

    def _config_class(self, model_class: Any) -> Any:
        from transformers import CONFIG_MAPPING

        model_type = str(self.config.get("model_type"))
        if model_type in CONFIG_MAPPING:
            return CONFIG_MAPPING[model_type]
        if model_class is not None:
            return model_class.config_class
        raise self._unknown("model type", model_type, list(CONFIG_MAPPING.keys()))

    def _unknown(self, what: str, name: str, known: list[str]) -> ForerunError:
        if self.config.get("auto_map"):
            return ForerunError(
                f"{self.name} needs code from the hub ({name}), which Forerun never runs. "
                "If you trust that code, build the model yourself and pass it as FILE.py:CALLABLE."
            )
        hint = did_you_mean(name, known) or " A newer transformers may have it."
        return ForerunError(f"{self.name} names the {what} {name!r}, which transformers does not have.{hint}")


def _stated_dtype(config: Any) -> str | None:
    dtype = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
    return str(dtype).removeprefix("torch.") if dtype else None


def _defaulted_sizes(config: Any, given: dict[str, Any]) -> str:
    """A misspelt key would otherwise go unnoticed."""
    aliases = getattr(config, "attribute_map", {})
    stated = given.keys() | {aliases[key] for key in given.keys() & aliases.keys()}
    sizes = {key: vars(config).get(key) for key in _SIZES if key not in stated}
    return ", ".join(f"{key} {value}" for key, value in sizes.items() if isinstance(value, int))


def _without_remote_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_remote_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_remote_keys(item)
        for key, item in value.items()
        if key not in _REMOTE_KEYS and "_implementation" not in key
    }


@contextmanager
def _hub_closed() -> Iterator[None]:
    """Some models fetch kernels or a backbone as they are built. Stop that, and their advice on the console."""
    from unittest import mock

    from huggingface_hub import constants
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with (
            mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"),
            mock.patch.object(constants, "HF_HUB_OFFLINE", True),
        ):
            yield
    finally:
        logging.set_verbosity(verbosity)
