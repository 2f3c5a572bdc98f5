"""One graph for a whole generation, from at most three forward passes."""

from dataclasses import replace

from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.generation import EXPERT_STAGES, Generation, pair_lengths
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.runtimes import SERVING
from forerun.workloads.core.settings import Settings
from forerun.workloads.generation import serving
from forerun.workloads.pytorch import generating
from forerun.workloads.pytorch.capture import capture
from forerun.workloads.pytorch.model_spec import ModelSpec
from forerun.workloads.pytorch.positions import max_positions, short_positions, yarn_positions
from forerun.workloads.pytorch.weight_planning import plan_for

_SHORT_PROMPT = 7  # a prime, so that no other size passes for the count of tokens


def capture_generation(
    spec: ModelSpec, settings: Settings, dispatch_config: DispatchConfig, short_prefills: dict[str, Graph]
) -> Graph:
    """Return a generation's graph.

    `short_prefills` keeps what serving needs of this model, by precision, from one question to the next.
    """
    spec, settings = generating.prepare_generation(spec, settings)
    if settings.runs_under.is_engine:
        graph = _served(spec, settings, dispatch_config, short_prefills)
    else:
        graph = capture(spec, settings, dispatch_config)
    parameters = sum(each.numel() for each in spec.module.parameters())  # not one GPU's share
    assert graph.generation
    tokens = graph.generation.total_new_tokens(settings.batch or 1)
    return replace(
        graph, step=replace(graph.step, parameters=parameters, trainable_parameters=parameters, tokens=tokens)
    )


def _served(
    spec: ModelSpec, settings: Settings, dispatch_config: DispatchConfig, short_prefills: dict[str, Graph]
) -> Graph:
    plan = plan_for(spec, settings, dispatch_config)
    inputs = spec.inputs(settings)
    model = spec.module
    if plan.wide_precision not in short_prefills:
        short = Settings(mode="generate", batch=1, seq=_SHORT_PROMPT, new_tokens=1, precision=plan.wide_precision)
        bare = replace(spec, assumptions=(), warnings=(), quantisation=None)
        short_prefills[plan.wide_precision] = capture(generating.with_prompts(bare, short), short, DispatchConfig())
    own = short_prefills[plan.wide_precision]
    asked = Generation(
        *pair_lengths(settings.seq or 1, settings.new_tokens or 1),
        runtime=SERVING.name,
        kv_cache_bytes=0,
        devices=settings.tensor_parallel or 1,
        weight_bits=plan.weight_bits,
        kv_bits=plan.kv_bits,
        max_positions=max_positions(model),
        short_positions=short_positions(model),
        yarn_positions=yarn_positions(model),
        expert_devices=settings.expert_parallel or 1,
        pipeline_stages=settings.pipeline_parallel or 1,
    )
    step = replace(own.step, precision=plan.precision, batch=settings.batch or 1)
    graph = serving.serving_graph(own, asked, step, plan, generating.has_chunked_windows(model))
    assumptions = [*spec.assumptions, *inputs.assumptions]
    if any(stage.kind in EXPERT_STAGES for stage in (graph.generation or asked).stages):
        assumptions.append("Each token picks its experts at random, and a step reads only those picked.")
    warnings = (*graph.warnings, *spec.warnings, *inputs.warnings, *own.warnings)
    return plan.described(replace(graph, assumptions=tuple(assumptions), warnings=warnings))
