"""The answer for a training step: the job's totals, and what is taken for granted about how it is run."""

from collections.abc import Iterator, Mapping

from forerun._util.text import significant
from forerun.data.costs import HOURS, JOB_ENERGY, MFU
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.costs import LATENCY
from forerun.models.core.interface import Cost
from forerun.models.predictors.power import ENERGY
from forerun.models.priors.training.links import Links, is_fabric
from forerun.workloads.core.layout import DDP, FSDP, OFFLOADED_WEIGHTS, ZERO1, ZERO2
from forerun.workloads.core.precision import STATE_NOTE
from forerun.workloads.core.settings import ADAMW_8BIT, Settings

_SHARDING_NOTES = {
    DDP: "reduce their gradients in buckets, during the last pass's backward, as DDP does",
    ZERO1: "shard the optimiser (ZeRO 1), and gather the new weights after its step",
    ZERO2: "shard the optimiser and the gradients (ZeRO 2), as `fully_shard` does without resharding after forward",
    FSDP: "shard all state, as `fully_shard` on each layer does, and reduce the gradients in every pass",
}
_MEGATRON_NOTES = {
    DDP: "reduce their gradients after backward, with no overlap",
    ZERO1: "shard the optimiser (ZeRO 1). They reduce before its step and gather after it, with no overlap",
}


def job_steps(captured: CapturedStep) -> int | None:
    """Return how many optimiser steps the whole job takes, or None if its size was not given."""
    settings, step = captured.settings, captured.graph.step
    if settings.tokens and not step.tokens:
        raise ForerunError("--tokens needs a model of text, and this one has none. Give the job's size with --samples.")
    total, in_pass = (settings.tokens, step.tokens or 1) if settings.tokens else (settings.samples, step.batch)
    return -(-total // (in_pass * settings.layout.all_passes)) if total else None


def job_costs(captured: CapturedStep, costs: Mapping[str, Cost]) -> dict[str, Cost]:
    """Return the costs that follow from a step's latency and energy."""
    latency = costs[LATENCY]
    found = {}
    if peak_ms := _peak_ms(captured):
        found[MFU] = latency.inverse(peak_ms).at_most(1.0)
    if steps := job_steps(captured):
        found[HOURS] = latency.scaled(steps / 3.6e6)
        if ENERGY in costs:
            found[JOB_ENERGY] = costs[ENERGY].scaled(steps / 3.6e6)
    return found


def _peak_ms(captured: CapturedStep) -> float:
    """The time of the model's own FLOPs at the GPUs' peak: forward, and twice as much for backward."""
    device, step, layout = captured.device, captured.graph.step, captured.settings.layout
    if not device.has_data_sheet:
        return 0.0
    for_frozen = 2 + step.trainable_parameters / max(1, step.parameters)  # a frozen weight needs no gradient
    flops = run_flops = 0.0
    for each, count in zip(captured.operators.distinct, captured.operators.counts, strict=True):
        if not each.work.matrices or each.phase == "optimizer":
            continue
        copies = layout.tensor_parallel if each.work.op_class == "conv" else 1  # every share runs it whole
        own_flops = count * each.work.flops / copies
        run_flops += own_flops
        if each.phase == "forward":
            flops += own_flops * (3 if each.work.op_class == "attention" else for_frozen)
    flops = min(flops, run_flops)  # backward stops at the earliest weight that is trained
    arithmetic = "fp8" if captured.settings.precision == "fp8" else captured.arithmetic.removeprefix("amp-")
    peak_tflops = device.peak_tflops.get(arithmetic.rpartition("+")[2], device.peak_tflops["fp32"])
    return flops * layout.passes / layout.stages / (peak_tflops * 1e9)


def still_holding(assumptions: tuple[str, ...], settings: Settings) -> tuple[str, ...]:
    """Return the assumptions without the graph's own on the optimiser's state, if the job changes that."""
    changes_state = settings.has_master_weights or settings.optimizer == ADAMW_8BIT
    return tuple(each for each in assumptions if not (changes_state and each.startswith(STATE_NOTE)))


def list_assumptions(captured: CapturedStep) -> Iterator[str]:
    """Yield a sentence for each thing that a job's prediction takes for granted."""
    settings, layout = captured.settings, captured.settings.layout
    if layout.replicas > 1:
        is_megatrons = settings.runs_under.keeps_master_weights and layout.sharding in _MEGATRON_NOTES
        how = (_MEGATRON_NOTES if is_megatrons else _SHARDING_NOTES)[layout.sharding]
        yield f"The {layout.replicas:,} replicas {how}."
    if layout.tensor_parallel > 1:
        yield (
            f"{layout.tensor_parallel} GPUs cut each pair of linear layers by columns and then by rows, and the "
            "vocabulary. There is no sequence parallelism."
        )
    if layout.stages > 1:
        layers = captured.stages[0].blocks.count // layout.stages
        yield f"Each of {layout.stages} stages runs {layers} of the layers, under 1F1B with no interleaving."
    if layout.devices > 1:
        yield _topology(captured)
    yield from _recipe_notes(captured)
    if job_steps(captured):
        yield "The job's totals are its steps alone: no start-up, data loading, evaluation, checkpoints or restarts."


def _topology(captured: CapturedStep) -> str:
    layout = captured.settings.layout
    links = Links.for_job(captured.device, captured.settings)
    fabric = "NVLink" if captured.device.capability else "their own fabric"
    within = f"{fabric if is_fabric(links.link_gb_s) else 'PCIe'} at {links.link_gb_s:g} GB/s"
    if layout.nodes == 1:
        return f"The GPUs are in one node, linked by {within} each way. Memory is the fullest one's."
    source = "" if captured.settings.network_gb_s else ", as is usual for this card (set it with --network-gb-s)"
    nodes = f"There are {layout.nodes:,} nodes of {layout.devices_per_node} GPUs, linked by {within} within a node"
    if layout.devices_per_node == 1:
        nodes = f"There are {layout.nodes:,} nodes of one GPU"
    return (
        f"{nodes}. Each node has {significant(links.network_gb_s)} GB/s each way to the others{source}. "
        "Memory is the fullest GPU's."
    )


def _recipe_notes(captured: CapturedStep) -> Iterator[str]:
    settings = captured.settings
    if settings.has_master_weights and settings.optimizer != "none":
        also = "the gradients, " if settings.runs_under.keeps_master_weights else ""
        state = "" if settings.optimizer == ADAMW_8BIT else " and its own state"
        yield f"The model runs in 16 bits. The optimiser keeps {also}master weights{state} in float32."
    if "_dequantise" in captured.operators.kinds:
        note = "As in bitsandbytes, each product first widens its frozen weight."
        if not captured.graph.step.precision.startswith("amp-"):
            note += " After PEFT's prepare_model_for_kbit_training, a step takes more: ask with --precision amp-bf16."
        yield note
    if settings.precision == "fp8":
        yield "The linear layers of the numbered blocks multiply in fp8, and cast their factors in every pass."
        if "_grouped_mm" in captured.operators.kinds:
            yield "The experts stay in 16 bits."
    if settings.optimizer == ADAMW_8BIT:
        yield "AdamW is that of bitsandbytes, whose two moments take 8 bits each."
    if settings.loss:
        yield "The output layer and the loss run in chunks, as Liger's fused kernel does."
    if settings.offload:
        what = "the weights, the gradients" if settings.offload == OFFLOADED_WEIGHTS else "the gradients"
        yield f"The host keeps {what} and the optimiser, and takes its step. Host memory is that of one node."
