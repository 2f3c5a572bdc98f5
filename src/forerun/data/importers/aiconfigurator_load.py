"""Time to first token and per token of servers with a fixed number of clients, from aiconfigurator."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from forerun._util.progress import Progress
from forerun.data.costs import TPOT, TTFT
from forerun.data.dataset import Dataset
from forerun.data.importers import aiconfigurator_sample as sample
from forerun.data.importers.rebuild import Line, add_rebuilt, unreadable
from forerun.data.importers.served_runs import served_settings
from forerun.data.measurement import Measurement, Rebuild
from forerun.devices import find_device
from forerun.errors import ForerunError
from forerun.workloads.core.settings import Settings

_SOURCE = "aiconfigurator-serving"
_METHOD = "clients that each send again when they are answered; upstream does not say which average it gives"
# As NVIDIA's NVFP4 checkpoints are. The package has only the configs of the models that they were made from.
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
_PRECISIONS: dict[str, dict[str, Any]] = {
    "": {"precision": "bf16"},
    "bf16": {"precision": "bf16"},
    "fp8": {"precision": "fp8"},
    "fp4": {"precision": "bf16", "weight_bits": 4},
    "int4": {"precision": "bf16", "weight_bits": 4},
}
# One network under several names. Upstream even lists some runs under both of the first two.
_SAME_DESIGN = {"deepseek-r1": "deepseek-v3", "deepseek-v3.1": "deepseek-v3"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")

_Cells = Mapping[str, str]


class _Layout(NamedTuple):
    tensor_parallel: int  # of attention
    expert_parallel: int = 1
    replicas: int = 1
    note: str = ""
    is_described: bool = True


def import_aiconfigurator_serving(folder: Path, dataset: Dataset, progress: Progress) -> int:
    """Add a row for every aggregated line, and return how many were new. A row's `run` is upstream's id."""
    return add_rebuilt(_lines(sample.package_root(folder, sample.SAMPLE)), dataset, progress)


def _lines(root: Path) -> Iterator[Line]:
    own = sample.model_configs(root)
    # The shortest name of a design is that of its plain checkpoint, so it comes last.
    by_design = {_design(name): own[name] for name in sorted(own, key=len, reverse=True)}
    for number, cells in sample.aggregated_lines(root):
        model = cells.get("model_path", "")
        row = Measurement(_SOURCE, cells.get("id", ""), f"hf:{model}", cells.get("system", ""), Settings(), _METHOD)
        row = replace(row, group=_design(model))
        try:
            yield _line(row, cells, own.get(model) or by_design.get(row.group))
        except KeyError as error:
            yield unreadable(row, number, ForerunError(f"{error} is missing or unknown"))
        except (ForerunError, ValueError) as error:
            yield unreadable(row, number, error)


def _design(repository: str) -> str:
    name = re.sub(r"^meta-|(-instruct|-fp8|-nvfp4)+$", "", repository.rpartition("/")[2].lower())
    return _SAME_DESIGN.get(name, name)


def _line(row: Measurement, cells: _Cells, config: Mapping[str, Any] | None) -> Line:
    count = partial(sample.count_in, cells)
    stack, has_version = sample.stack_in(cells)
    stated = re.search(r"silicon_concurrency=(\d+)", cells["silicon_data_source"])
    clients = int(stated[1]) if stated else count("batch_size") * max(1, count("attention_dp_size"))
    text_config = config.get("text_config", config) if config else {}
    has_experts = not config or any(text_config.get(key) for key in _EXPERT_COUNTS)
    layout = _layout_with_experts(cells, clients) if has_experts else _dense_layout(cells, clients)
    config, types, types_note = _as_it_ran(config, cells["precision"])
    settings = served_settings(
        stack=stack,
        concurrency=clients,
        seq=count("isl"),
        new_tokens=count("osl"),
        tensor_parallel=layout.tensor_parallel,
        expert_parallel=layout.expert_parallel,
        pipeline_parallel=max(1, count("pp_size")),
        replicas=layout.replicas,
        **types,
    )
    costs = {
        TTFT: sample.time_ms_in(cells, "silicon_ttft_ms", "the time to first token"),
        TPOT: sample.time_ms_in(cells, "silicon_tpot_ms", "the time per token"),
    }
    notes = (
        layout.note,
        types_note,
        "" if has_version else sample.VERSION_ASSUMED,
        "" if stated else "the clients are taken to be as many as the batch",
        sample.MAY_DRAFT if config and sample.can_draft(config) else "",
    )
    row = replace(row, settings=settings, costs=costs, note="; ".join(filter(None, notes)))
    try:
        row = replace(row, device=find_device(row.device).name)
    except ForerunError:
        return Line(replace(row, rebuild=Rebuild.UNKNOWN_DEVICE, note=row.device))
    if not layout.is_described:
        return Line(replace(row, rebuild=Rebuild.NOT_DESCRIBED, note=layout.note))
    if config is None:
        return Line(replace(row, rebuild=Rebuild.UNKNOWN_MODEL, note="model_configs has no config of it"))
    return Line(row, config=config)


def _as_it_ran(
    config: Mapping[str, Any] | None, precision: str
) -> tuple[Mapping[str, Any] | None, dict[str, Any], str]:
    """Return the checkpoint's config, the settings that give its types, and what had to be assumed."""
    types = _PRECISIONS[precision]
    if config and config.get("quantization_config", {}).get("quant_method") == "mxfp4":
        note = "" if precision == "fp4" else "its weights are taken to be MXFP4, as they were published"
        return config, _PRECISIONS["fp4"], note
    if config and precision == "fp4":
        return {**config, "quantization_config": _NVFP4}, types | {"kv_bits": 8}, "an fp8 cache is assumed"
    if precision == "fp8":  # many of these runs kept more requests in flight than a 16-bit cache could hold
        return config, types | {"kv_bits": 8}, "an fp8 cache is assumed"
    return config, types, ""


def _dense_layout(cells: _Cells, clients: int) -> _Layout:
    """`batch_size` is one worker's, so more clients than that mean several workers."""
    workers, rest = divmod(clients, max(1, sample.count_in(cells, "batch_size")))
    devices = max(1, sample.count_in(cells, "tp_size"))
    if workers > 1 and not rest:
        return _Layout(devices, replicas=workers, note="its replicas are its clients over its batch")
    return _Layout(devices)


def _layout_with_experts(cells: _Cells, clients: int) -> _Layout:
    columns = ("tp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size", "batch_size")
    devices, ranks, expert_slices, expert_devices, batch = (max(1, sample.count_in(cells, name)) for name in columns)
    if not cells["attention_dp_size"]:
        if devices > 1 and clients == batch * devices:  # each GPU has a batch of its own
            devices, ranks = 1, devices
        else:
            ranks = max(1, expert_slices * expert_devices // devices)
    else:
        # Upstream multiplied the sizes of runs with `tpN_epN` in their ids. It lists some of them again, on N GPUs.
        corrected = "upstream's count of GPUs is the square of the one in its ids, which is taken"
        if expert_slices == expert_devices > 1 and devices * ranks == expert_devices**2:
            return _Layout(1 if ranks > 1 else expert_devices, expert_devices, note=corrected)
        if devices == ranks > 1 and expert_devices == devices**2:
            return _Layout(devices, devices, note=corrected)
    if devices > sample.GPUS_IN_A_MACHINE:
        why = f"its tp_size of {devices} seems to count all the GPUs of several workers"
    elif expert_slices > 1 and (expert_devices > 1 or ranks > 1):
        why = "its experts are split by tensors, and not as its attention is"
    else:
        return _Layout(devices, expert_devices)
    return _Layout(devices, note=why, is_described=False)
