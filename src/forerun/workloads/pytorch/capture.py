"""Runs one step of a module's `meta` copy and returns its graph."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from forerun.errors import ForerunError
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.graph import Graph, Step
from forerun.workloads.core.settings import FLASH_ATTENTION, Settings
from forerun.workloads.pytorch import (
    generating,
    lifetimes,
    optimizers,
    outcomes,
    training,
)
from forerun.workloads.pytorch.autocast import Casts
from forerun.workloads.pytorch.cuda_choices import cuda_dispatch
from forerun.workloads.pytorch.model_spec import Inputs, ModelSpec, Precision
from forerun.workloads.pytorch.narrow_weights import narrow_storages
from forerun.workloads.pytorch.placement import OnMeta
from forerun.workloads.pytorch.prepared import PreparedModel, prepared
from forerun.workloads.pytorch.recorder import Recorder
from forerun.workloads.pytorch.repeats.blocks import Repeater
from forerun.workloads.pytorch.repeats.script import RepeatError
from forerun.workloads.pytorch.session import isolated, repeatable
from forerun.workloads.pytorch.values import Assumption
from forerun.workloads.pytorch.weight_planning import plan_for
from forerun.workloads.quantisation.plan import Plan
from forerun.workloads.resizing.size_log import ACTIVE_LOG
from forerun.workloads.resizing.template import INPUT_NOTE

_GUESSES = {Assumption.COMPARISON, Assumption.UNKNOWN, Assumption.HOST}


def capture(spec: ModelSpec, settings: Settings, dispatch_config: DispatchConfig) -> Graph:
    """Capture one step. Where it branches on values that cannot be known, keep the costliest outcome."""
    if settings.attention == "eager":
        dispatch_config = replace(dispatch_config, attention_kernels=())
    if settings.attention == FLASH_ATTENTION:
        dispatch_config = replace(dispatch_config, attention_kernels=(FLASH_ATTENTION, "efficient"))
    plan = plan_for(spec, settings, dispatch_config)
    if plan.narrow or plan.weight_bits or plan.precision == "fp8":
        settings = replace(settings, precision=plan.wide_precision)
    if settings.mode == "train":  # so that adapters over a checkpoint's narrow weights are QLoRA's too
        settings = replace(settings, weight_bits=plan.weight_bits)
    with isolated(), lifetimes.cycles_kept():
        inputs = spec.inputs(settings)
        capture_once = partial(_capture_once, spec, inputs, settings, dispatch_config, plan)
        return _until_exact(partial(outcomes.costliest, capture_once, partial(_remedy, spec, inputs, settings)), spec)


def _until_exact(attempt: Callable[[], Graph], spec: ModelSpec) -> Graph:
    """Start again whenever a class of blocks turns out not to be repeatable, and trace those from then on."""
    log = ACTIVE_LOG.get()
    logged = len(log.entries) if log else 0
    while True:
        try:
            with repeatable():
                return attempt()
        except RepeatError as error:
            spec.unrepeatable.update(error.block_classes)
            if log:
                del log.entries[logged:]


def _capture_once(
    spec: ModelSpec, inputs: Inputs, settings: Settings, dispatch_config: DispatchConfig, plan: Plan, recorder: Recorder
) -> Graph:
    narrow = [each.weight for each in plan.narrow]
    with prepared(spec, settings, _device_type(dispatch_config), recorder, narrow) as model:
        return _record_step(spec, model, inputs, settings, dispatch_config, plan, recorder)


def _device_type(dispatch_config: DispatchConfig) -> str:
    return "cuda" if dispatch_config.has_gpu_kernels else "cpu"


def _record_step(
    spec: ModelSpec,
    model: PreparedModel,
    inputs: Inputs,
    settings: Settings,
    dispatch_config: DispatchConfig,
    plan: Plan,
    recorder: Recorder,
) -> Graph:
    precision = Precision.from_model(spec, settings)
    module = model.module
    given = inputs.on_meta(settings, precision.dtype).fitted(module)
    assumptions = [*spec.assumptions, f"{INPUT_NOTE}{given.describe()}.", *inputs.assumptions, *model.assumptions]
    casts = Casts()
    repeater = Repeater(recorder, casts, model.trusted)
    tracker = recorder.tracker
    train = settings.mode == "train"
    output = None
    generation = None

    tracker.enter_storages(model.storages)
    tracker.enter(given.tensors(), "input")
    with recorder, repeater.blamed_for_errors():
        with OnMeta(recorder, model.meta_copies.branch(), _device_type(dispatch_config)):
            repeater.serve(model.lookalikes, spec.unrepeatable)
            with (
                cuda_dispatch(dispatch_config, casts),
                casts.enabled(precision.autocast_dtype is not None, precision.autocast_dtype),
                torch.set_grad_enabled(train or settings.autograd),
                recorder.watching_sizes(),
            ):
                with recorder.recording("forward"):
                    if settings.mode == "generate":
                        generation = generating.record(module, given.kwargs, settings, recorder)
                    else:
                        output = module(*given.args, **given.kwargs)
                    if train:
                        loss, loss_name = training.compute_loss(output)
                if train:
                    casts.start_backward()
                    with recorder.recording("backward"):
                        training.backward(loss)
                    repeater.check()
        parameters = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
        tracker.enter(parameters, "parameter")  # lazy ones exist only now
        tracker.enter(lifetimes.cached_tensors(output), "kv_cache")
        if train:
            tracker.enter((p.grad for p in parameters if p.grad is not None), "gradient")
            stepped = optimizers.record_step(spec.optimizer_for(settings), module, recorder)
            optimizer = optimizers.describe(stepped)
            assumptions.append(f"A step is forward, {loss_name}, backward and {optimizer}, with no gradient scaler.")
            assumptions += optimizers.state_assumptions(stepped)

    if any(op.kind == "_grouped_mm" for op in recorder.ops):
        assumptions.append("Tokens are spread evenly over the experts.")
    step = Step(
        mode=settings.mode,
        precision=precision.name,
        batch=given.batch,
        parameters=sum(p.numel() for p in parameters),
        trainable_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        parameter_bytes=sum(p.numel() * p.element_size() for p in parameters),
        tokens=inputs.tokens_per_sample and inputs.tokens_per_sample * given.batch,
        is_guessed=bool(recorder.assumed.keys() & _GUESSES),
    )
    warnings = (*spec.warnings, *inputs.warnings, *model.warnings)
    if train and any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in module.modules()):
        warnings += ("Sparse gradients are counted as dense, so a real step needs less time and memory.",)
    tensors = tuple(recorder.tensors)
    ops = tuple(recorder.ops)
    graph = Graph(tensors, ops, step, tuple(assumptions), warnings, tracker.storages(), generation)
    narrow = ((model.layers_by_name[each.weight.module], each) for each in plan.narrow)
    narrowings = {
        tracker.number(layer.get_parameter(each.weight.parameter).untyped_storage()): each.narrowing
        for layer, each in narrow
    }
    return plan.described(narrow_storages(graph, narrowings))


def _remedy(spec: ModelSpec, inputs: Inputs, settings: Settings) -> str:
    """What to look at first, when a layer refuses what it was given."""
    if inputs.likely_fault:
        return inputs.likely_fault
    if settings.input:
        with suppress(ForerunError):
            own = spec.inputs_for(replace(settings, input=()))
            return f"Check the inputs: the model's own is {own.on_meta(settings, torch.float32).describe()}."
    if inputs.is_users and settings.batch not in (None, inputs.batch):
        return (
            f"The batch setting changed each first dimension of {inputs.batch} to {settings.batch}. "
            "If that is wrong, leave it out and pass inputs of the size that you want."
        )
    return "Check the inputs and their shapes."
