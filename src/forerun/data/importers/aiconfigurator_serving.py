"""Time per output token of servers under load, from aiconfigurator. Only under a light load is it a decode step's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from forerun.data.importers import aiconfigurator_sample as sample
from forerun.data.importers.rebuild import Line, unreadable
from forerun.data.importers.served_runs import served_settings
from forerun.data.measurement import Measurement, Rebuild
from forerun.devices import find_device
from forerun.errors import ForerunError
from forerun.workloads.core.settings import Settings

_METHOD = "a client's time per output token, with a fixed number of requests in flight"
_PRECISIONS = {"fp8": "fp8", "bf16": "bf16", "": "bf16"}
_MOST_REQUESTS = 8


def serving_lines(root: Path) -> Iterator[Line]:
    """Yield the rows of servers that prefill and decode on the same GPUs, for models whose configs are there."""
    if not (root / sample.SAMPLE).is_file():
        return
    configs = {_design(repository): config for repository, config in sample.model_configs(root).items()}
    for number, line in sample.aggregated_lines(root):
        model = line.get("model_path", "")
        if config := configs.get(_design(model)):
            row = Measurement("aiconfigurator", "serving", f"hf:{model}", line.get("system", ""), Settings(), _METHOD)
            try:
                yield Line(_filled(row, line, config), config=config)
            except (ForerunError, KeyError, ValueError) as error:
                yield unreadable(row, number, error)._replace(config=config)


def _design(repository: str) -> str:
    return re.sub(r"(?<=/)Meta-|-Instruct$", "", repository)


def _filled(row: Measurement, line: Mapping[str, str], config: Mapping[str, Any]) -> Measurement:
    step_ms = sample.time_ms_in(line, "silicon_tpot_ms", "the time per token")
    count = partial(sample.count_in, line)
    stack, has_version = sample.stack_in(line)
    settings = served_settings(
        stack=stack,
        precision=_PRECISIONS.get(line["precision"]),
        batch=count("batch_size"),
        seq=count("isl"),
        new_tokens=count("osl"),
        tensor_parallel=max(1, count("tp_size")),
    )
    note = "" if has_version else sample.VERSION_ASSUMED
    row = replace(row, settings=settings, costs={"decode_step_ms": step_ms}, note=note)
    try:
        row = replace(row, device=find_device(row.device).name)
    except ForerunError:
        return replace(row, run="serving-other", rebuild=Rebuild.UNKNOWN_DEVICE, note=row.device)
    if why := _why_not_described(line, config):
        return replace(row, run="serving-other", rebuild=Rebuild.NOT_DESCRIBED, note=why)
    return row


def _why_not_described(line: Mapping[str, str], config: Mapping[str, Any]) -> str:
    count = partial(sample.count_in, line)
    if line["precision"] not in _PRECISIONS:
        return f"it ran in {line['precision']}"
    is_split_otherwise = any(count(name) != 1 for name in ("pp_size", "attention_dp_size", "moe_ep_size"))
    if is_split_otherwise or not 1 <= count("tp_size") <= sample.GPUS_IN_A_MACHINE:
        return "it is not split by tensors alone, within one machine"
    if count("batch_size") > _MOST_REQUESTS or count("osl") < count("isl"):
        return "other requests' prefills are much of its time per token"
    return sample.MAY_DRAFT if sample.can_draft(config) else ""
