"""Runs Hugging Face's own `generate`: for real, or on `meta` with the steps in the middle skipped."""

from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import nn

from forerun.errors import ForerunError
from forerun.workloads.core.generation import (
    LAST_DECODE,
    PHASES,
    CacheLayer,
    Generation,
    pair_lengths,
)
from forerun.workloads.core.runtimes import EAGER
from forerun.workloads.core.settings import Settings
from forerun.workloads.pytorch import lifetimes
from forerun.workloads.pytorch.huggingface_inputs import position_limit
from forerun.workloads.pytorch.model_spec import Inputs, ModelSpec
from forerun.workloads.pytorch.positions import max_positions, yarn_positions
from forerun.workloads.pytorch.recorder import Recorder
from forerun.workloads.pytorch.watched_int import plain, watch
from forerun.workloads.resizing.sizes import Lengths, SizeRules

_OWN_FAULT = "Check that the model's own generate runs."
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# Of transformers' cache layers, those in which nothing grows but keys and values.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttention")
_INDEXED_LAYER = "DynamicCompressedLayer"  # it also keeps an indexer's keys, which may be one for several tokens


def generating_model(spec: ModelSpec) -> Any:
    """Return the model that generates, without its wrappers."""
    model: Any = spec.module
    model = getattr(model, "_orig_mod", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside PEFT's wrapper
    if not (hasattr(model, "can_generate") and hasattr(model, "generate") and model.can_generate()):
        raise ForerunError(
            f"--mode generate needs a Hugging Face language model with its head, such as a ...ForCausalLM, and "
            f"{type(model).__name__} is none. Give one, or leave out --mode."
        )
    if getattr(model.config, "is_encoder_decoder", False) or model.main_input_name != "input_ids":
        raise ForerunError(
            f"Only models that continue a text are generated with, and {type(model).__name__} reads its input with "
            "an encoder. Leave out --mode to predict one forward pass."
        )
    return model


def generation_rules(spec: ModelSpec, settings: Settings) -> SizeRules:
    """Return how the model fills in a generation's sizes."""
    model = generating_model(spec)
    limit = most = position_limit(model)
    is_engine = settings.runs_under.is_engine
    if limit and is_engine:  # some stretch it, and each says itself what it refuses
        most = max(limit, max_positions(model) or 0, yarn_positions(model) or 0)
    return SizeRules(
        takes_seq=bool(spec.longest_seq),
        own_seq=0 if spec.longest_seq else _lengths_in(spec.inputs(settings)),
        positions=limit,
        most_positions=most,
        notes_at=len(spec.assumptions) + (not is_engine),
        is_resizable=bool(spec.longest_seq),
    )


def prepare_generation(spec: ModelSpec, settings: Settings) -> tuple[ModelSpec, Settings]:
    """Fill in the batch and the lengths, and give the model prompts of those lengths as its inputs."""
    rules = generation_rules(spec, settings)
    sizes = rules.sizes(settings)
    lengths = {"seq": sizes.seq, "new_tokens": sizes.new_tokens}
    settings = replace(Settings.parse(settings.without_load().to_dict() | lengths), batch=sizes.batch)
    model = generating_model(spec)
    is_text_only = hasattr(model.config, "vision_config")
    notes = ("The prompts are text only, so the vision encoder does not run.",) if is_text_only else ()
    fault = _OWN_FAULT
    if rules.excess(sizes):
        fault = f"The config has {rules.most_positions:,} positions: lower --seq or --new-tokens."
    return with_prompts(replace(spec, module=model), settings, notes, fault), settings


def _lengths_in(examples: Inputs) -> Lengths:
    given = dict(zip(("input_ids", "attention_mask"), examples.args, strict=False)) | dict(examples.kwargs)
    tokens = given.get("input_ids")
    mask = given.get("attention_mask")
    others = len(examples.tensors()) - (1 if mask is None else 2)
    if not isinstance(tokens, torch.Tensor) or tokens.dim() != 2 or tokens.is_floating_point() or others:
        raise ForerunError("To generate, give input_ids and at most an attention_mask, or no inputs and --seq.")
    if mask is None or mask.is_meta:
        return (tokens.shape[1],) * len(tokens)
    return tuple(mask.sum(1).tolist())


def with_prompts(
    spec: ModelSpec, settings: Settings, notes: tuple[str, ...] = (), fault: str = _OWN_FAULT
) -> ModelSpec:
    """Return the model with padded prompts of the settings' lengths as its inputs."""
    prompts, _ = pair_lengths(settings.seq or 1, settings.new_tokens or 1)
    # An engine pads nothing, so it needs no tensors of the prompts' size.
    kwargs = {} if settings.runs_under.is_engine else _padded(prompts)
    inputs = Inputs((), kwargs, notes, likely_fault=fault)
    return replace(spec, inputs_for=lambda _: inputs)


def _padded(prompts: tuple[int, ...]) -> dict[str, torch.Tensor]:
    """Return prompts that are padded on the left, as a tokeniser pads for generating."""
    starts = max(prompts) - torch.tensor(prompts, device="cpu")
    mask = (torch.arange(max(prompts), device="cpu") >= starts[:, None]).long()
    return {"input_ids": mask, "attention_mask": mask}


def generate(model: Any, inputs: Mapping[str, Any], new_tokens: int) -> Any:
    """Generate greedily, with no early end. This replaces the model's own generation config."""
    from transformers import GenerationConfig

    model.generation_config = GenerationConfig(do_sample=False, use_cache=True, pad_token_id=0)
    return model.generate(**inputs, max_new_tokens=new_tokens)


def record(model: Any, inputs: Mapping[str, Any], settings: Settings, recorder: Recorder) -> Generation:
    """Writes down the prefill and the first and last decode steps, each in its phase."""
    prompts, new_tokens = pair_lengths(settings.seq or 1, settings.new_tokens or 1)
    prepare = model.prepare_inputs_for_generation
    most_new = watch(max(new_tokens))
    phases = iter(PHASES)
    cache = None

    @wraps(prepare)
    def start_step(input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal cache
        cache = next((kwargs[name] for name in _CACHE_NAMES if kwargs.get(name) is not None), None)
        recorder.tracker.enter(lifetimes.held_by(cache), "kv_cache")
        phase = next(phases)
        if phase == LAST_DECODE:
            with recorder.recording(None):
                input_ids, kwargs = _skip(most_new - len(PHASES), input_ids, kwargs, _layers(model, cache))
            for tensor in (input_ids, *lifetimes.held_by(kwargs)):
                recorder.tracker.number(tensor.untyped_storage(), is_result=True)
            recorder.tracker.enter(lifetimes.held_by(cache), "kv_cache")
        recorder.phase = phase
        return prepare(input_ids, *args, **kwargs)

    vars(model)["prepare_inputs_for_generation"] = start_step
    with recorder.recording(PHASES[0]):
        generate(model, inputs, plain(min(most_new, len(PHASES))))
    held = [tensor for tensor in lifetimes.held_by(cache) if tensor.is_meta and tensor.dim()]
    recorder.tracker.enter(held, "kv_cache")
    number = recorder.tracker.number
    caches = tuple(
        CacheLayer(number(layer.keys.untyped_storage()), number(layer.values.untyped_storage()), _window(layer))
        for layer in _layers(model, cache)
    )
    cache_bytes = plain(sum(tensor.numel() * tensor.element_size() for tensor in held))
    return Generation(prompts, new_tokens, EAGER.name, cache_bytes, settings.tensor_parallel or 1, caches=caches)


def has_chunked_windows(model: Any) -> bool:
    """Whether its windows are fixed chunks. They differ from sliding ones only in the values of a long mask."""
    config = model.config.get_text_config()
    return bool(getattr(config, "attention_chunk_size", None)) and not getattr(config, "sliding_window", None)


def _window(layer: Any) -> int:
    return int(getattr(layer, "sliding_window", 0) or 0)


def _layers(model: nn.Module, cache: Any) -> list[Any]:
    """Return the cache's layers that have keys and values."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    odd = next((type(each).__name__ for each in layers or () if not _has_known_growth(each)), "")
    if layers is None or odd:
        what = f"its cache has a {odd}, whose growth is not known" if odd else "it keeps none of transformers' caches"
        raise ForerunError(
            f"Cannot generate with {type(model).__name__}: {what}. Leave out --mode to predict one forward pass."
        )
    return [layer for layer in layers if isinstance(getattr(layer, "keys", None), torch.Tensor) and layer.keys.numel()]


def _has_known_growth(layer: Any) -> bool:
    name = type(layer).__name__
    return name.startswith(_PLAIN_LAYERS) or (name == _INDEXED_LAYER and not layer.compression_tails)


def _skip(
    steps: int, input_ids: torch.Tensor, kwargs: dict[str, Any], layers: list[Any]
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Leaves the cache, and returns the arguments, as they would be so many steps later."""
    # The last token goes in alone, since a window is a view of its last update.
    counts = [count for count in (steps - 1, min(steps, 1)) if count > 0]
    for layer in layers:
        for count in counts:
            layer.update(*(t.new_empty((*t.shape[:-2], count, t.shape[-1])) for t in (layer.keys, layer.values)))
        index_keys = getattr(layer, "compressed_states", {})
        for name, keys in index_keys.items():
            index_keys[name] = nn.functional.pad(keys, (0, 0, 0, steps))
    later = dict(kwargs)
    for name in ("position_ids", "cache_position"):
        if kwargs.get(name) is not None:
            later[name] = kwargs[name] + steps
    if kwargs.get("attention_mask") is not None:
        later["attention_mask"] = nn.functional.pad(kwargs["attention_mask"], (0, steps), value=1)
    return nn.functional.pad(input_ids, (0, steps), value=1), later
