"""The two tables of torchtune's README. What it does not state follows the recipes' configs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from forerun.data.importers.rebuild import Line, read_lines
from forerun.data.importers.training_jobs import quantity_in, with_settings
from forerun.data.measurement import Measurement, Rebuild
from forerun.data.tables import Row, Table, read_table
from forerun.errors import ForerunError
from forerun.workloads.core.layout import FSDP, OFFLOADED_WEIGHTS
from forerun.workloads.core.settings import ADAMW_8BIT, FUSED_ADAMW, FUSED_LOSS, Settings

_SETTINGS = Settings(mode="train", batch=2, precision="bf16", optimizer=FUSED_ADAMW, stack="torch-2.5")
_METHOD = "the peak memory and the tokens a second in torchtune's README"
_TEMPLATE = Measurement("finetune-tables", "torchtune", "", "a100-sxm-80gb", _SETTINGS, _METHOD)
_DEVICES = {"4090": "rtx4090", "a6000": "rtx-a6000", "a100": "a100-sxm-80gb"}
_UNIT_BYTES = {"gib": 2**30, "gb": 10**9}
_LORA_TARGETS = "q_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
_LORA_RANKS = {"Llama 3.1 8B": 8, "Llama 3.1 70B": 16, "Llama 3.1 405B": 16, "Llama 3.2 3B": 64}
_RECIPE_TOKENS = 2048
_TECHNIQUE_TOKENS = 4096
_TECHNIQUE_MODEL = "Llama 3.2 3B"
_STEP_IN_BACKWARD = "its optimiser steps during backward"
_OFFLOADED = "its activations are offloaded"


class _Technique(NamedTuple):
    settings: dict[str, Any]
    memory_note: str = ""  # why no setting describes its memory; its time moves by under 2%


_COMPILED = {"runtime": "compiled"}
_CHUNKED = _COMPILED | {"loss": FUSED_LOSS}
_CHECKPOINTED: dict[str, Any] = _CHUNKED | {"checkpointing": True}
_LORA = _CHECKPOINTED | {"lora_rank": _LORA_RANKS[_TECHNIQUE_MODEL], "lora_targets": _LORA_TARGETS}
_UNPACKED = "baseline"
_TECHNIQUES = {
    _UNPACKED: _Technique({}),
    "packed dataset": _Technique({}),
    "compile": _Technique(_COMPILED),
    "chunked cross entropy": _Technique(_CHUNKED),
    "activation checkpointing": _Technique(_CHECKPOINTED),
    "fuse optimizer step into backward": _Technique(_CHECKPOINTED, _STEP_IN_BACKWARD),
    "activation offloading": _Technique(_CHECKPOINTED, f"{_STEP_IN_BACKWARD}, and {_OFFLOADED}"),
    "8-bit adamw": _Technique(_CHECKPOINTED | {"optimizer": ADAMW_8BIT}, f"{_STEP_IN_BACKWARD}, and {_OFFLOADED}"),
    "lora": _Technique(_LORA, _OFFLOADED),
    "qlora": _Technique(_LORA | {"weight_bits": 4}, _OFFLOADED),
}


def read_recipes(file: Path) -> Iterator[Line]:
    """Yield the lines of the table of recipes."""
    required = ("model", "method", "gpus", "peak_memory_per_gpu", "memory_unit", "cpu_offload", "tokens_per_s")
    table = read_table(file, required=required)
    return read_lines(table, lambda _: replace(_TEMPLATE, run="torchtune/recipes"), partial(_read_recipe, table))


def read_techniques(file: Path) -> Iterator[Line]:
    """Yield the lines of the table of techniques. Where only a run's time is described, its memory is a row apart."""
    table = read_table(file, required=("technique", "peak_memory_active_gib", "tokens_per_s"))
    template = replace(_TEMPLATE, run="torchtune/techniques", model=_model(_TECHNIQUE_MODEL))
    for line in read_lines(table, lambda _: template, partial(_read_technique, table)):
        row = line.row
        if not (row.is_usable and row.note):
            yield line
            continue
        memory = {"allocated_bytes": row.costs["allocated_bytes"]}
        yield Line(replace(row, costs={"latency_ms": row.costs["latency_ms"]}, note=""))
        yield Line(replace(row, run=f"{row.run}/memory", costs=memory, rebuild=Rebuild.NOT_DESCRIBED))


def _read_recipe(table: Table, line: Row, row: Measurement) -> Line:
    model = str(line.cells["model"])
    method, unit = (str(line.cells[column]).lower() for column in ("method", "memory_unit"))
    count, _, card = str(line.cells["gpus"]).lower().partition("x ")
    if card not in _DEVICES or unit not in _UNIT_BYTES or method not in ("full finetune", "lora", "qlora"):
        raise ForerunError(f"{method} on {line.cells['gpus']}, in {unit}, is not known")
    devices = table.whole_number(count)
    has_adapters = method != "full finetune"
    if has_adapters and model not in _LORA_RANKS:
        raise ForerunError(f"the rank of {model}'s adapters is not known")
    row = with_settings(
        replace(row, model=_model(model), device=_DEVICES[card]),
        **_CHECKPOINTED,
        seq=_RECIPE_TOKENS,
        devices=devices,
        sharding=FSDP,
        offload=OFFLOADED_WEIGHTS if table.flag(line.cells["cpu_offload"]) else None,
        lora_rank=_LORA_RANKS[model] if has_adapters else None,
        lora_targets=_LORA_TARGETS if has_adapters else None,
        weight_bits=4 if method == "qlora" else None,
    )
    row = _with_costs(table, line, row, quantity_in(table, line, "peak_memory_per_gpu") * _UNIT_BYTES[unit])
    if devices == 1 and not has_adapters:
        return _not_described(row, f"{_STEP_IN_BACKWARD}, and is paged to the host")
    if card == "a6000":
        return _not_described(row, "it is faster than the card's peak allows with the recipe's checkpointing")
    return Line(row)


def _read_technique(table: Table, line: Row, row: Measurement) -> Line:
    name = str(line.cells["technique"]).lower().lstrip("+ ")
    if name not in _TECHNIQUES:
        raise ForerunError(f"the technique {name!r} is not known")
    settings, memory_note = _TECHNIQUES[name]
    row = replace(row, run=f"{row.run}/{name.replace(' ', '-')}", note=memory_note)
    row = with_settings(row, seq=_TECHNIQUE_TOKENS, **settings)
    row = _with_costs(table, line, row, quantity_in(table, line, "peak_memory_active_gib") * _UNIT_BYTES["gib"])
    if name == _UNPACKED:
        memory = {"allocated_bytes": row.costs["allocated_bytes"]}  # a step's tokens, and so its time, are not known
        return _not_described(replace(row, costs=memory), "its sequences are not packed, and vary in length")
    return Line(row)


def _model(label: str) -> str:
    return f"hf:meta-llama/{label.replace(' ', '-')}"


def _with_costs(table: Table, line: Row, row: Measurement, allocated_bytes: float) -> Measurement:
    """The tokens a second are of all the GPUs: as one's, they would be over its peak."""
    batch, seq = row.settings.batch, row.settings.seq
    assert batch and isinstance(seq, int)
    latency_ms = 1000 * batch * seq * row.settings.layout.replicas / quantity_in(table, line, "tokens_per_s")
    return replace(row, costs={"latency_ms": latency_ms, "allocated_bytes": round(allocated_bytes)})


def _not_described(row: Measurement, note: str) -> Line:
    return Line(replace(row, rebuild=Rebuild.NOT_DESCRIBED, note=note))
