"""vLLM at fixed request rates, from the runs that the BLIS simulator was built and checked on."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from forerun._util.progress import Progress
from forerun.data.costs import TPOT, TTFT
from forerun.data.dataset import Dataset
from forerun.data.importers.rebuild import Line, add_rebuilt, read_lines, unreadable
from forerun.data.importers.served_runs import PRECISIONS_BY_DTYPE, served_settings
from forerun.data.importers.training_jobs import count_in, quantity_in
from forerun.data.measurement import Measurement, Rebuild
from forerun.data.tables import Row, Table, read_table
from forerun.devices import find_device
from forerun.errors import ForerunError
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends.huggingface.config import read_config

_STAGES, _COMPARISON = "stages.csv", "comparison.csv"
_STACK = "vllm-0.15"
_METHOD = "inference-perf's means over a stage's requests; the time per token follows from the other two"
_LEAST_SHARE_SERVED = 0.9  # of the rate, in a stage that is not overloaded
_WHOLE_RUN = -1
_LITE, _LITE_PEAK_PER_S = "general-lite", 6
_ASSUMED = "its rate, lengths and limit on requests are taken from other runs of its workload"

_Configs = Mapping[str, Mapping[str, Any]]


class _Run(NamedTuple):
    """One run of `comparison.csv`."""

    first: Row
    means_ms: dict[int, dict[str, float]]  # by stage and metric


def import_blis(folder: Path, dataset: Dataset, progress: Progress) -> int:
    """Add a row for each stage of each run, and return how many were new."""
    if not (folder / _STAGES).is_file():
        raise ForerunError(f"{folder} has no {_STAGES}. docs/datasets.md says what the folder has to hold.")
    configs = {_design(path.parent.name): read_config(path) for path in folder.glob("model_configs/*/config.json")}
    table = read_table(folder / _STAGES, required=("experiment", "stage", "model"))
    lines = list(read_lines(table, partial(_template, "stages"), partial(_stage, table, configs)))
    if (folder / _COMPARISON).is_file():
        stages = [line.row for line in lines if line.row.costs]
        lines += _further_stages(folder / _COMPARISON, stages, configs)
    return add_rebuilt(lines, dataset, progress)


def _design(repository: str) -> str:
    return repository.rpartition("/")[2].lower().replace("-instruct", "")


def _template(run: str, line: Row) -> Measurement:
    model = str(line.cells.get("model", ""))
    details = {"experiment": line.cells.get("experiment")}
    return Measurement(
        "blis", run, f"hf:{model}", "h100-sxm", Settings(), _METHOD, group=_design(model), details=details
    )


def _costs(latency_ms: float, ttft_ms: float, new_tokens: int) -> dict[str, float]:
    """Upstream's own time per token divides by a count of tokens that falls short."""
    return {"latency_ms": latency_ms, TTFT: ttft_ms, TPOT: (latency_ms - ttft_ms) / max(1, new_tokens - 1)}


def _line(row: Measurement, configs: _Configs, **given: Any) -> Line:
    config = configs.get(row.group)
    precision = PRECISIONS_BY_DTYPE.get(str(config.get("torch_dtype") or config.get("dtype"))) if config else None
    row = replace(row, settings=served_settings(stack=_STACK, precision=precision, **given))
    if config is None:
        return Line(replace(row, rebuild=Rebuild.UNKNOWN_MODEL, note="model_configs has no config of it"))
    return Line(row, config=config)


def _stage(table: Table, configs: _Configs, line: Row, row: Measurement) -> Line:
    count, quantity = partial(count_in, table, line), partial(quantity_in, table, line)
    details = {
        "stage": table.whole_number(line.cells["stage"]),
        "workload": str(line.cells["experiment"]).rpartition("-")[2],
        "system_prompt_tokens": count("system_prompt_tokens"),
        "distinct_prompts": count("system_prompts") * count("users_per_system_prompt"),
    }
    costs = _costs(1e3 * quantity("e2e_mean_s"), 1e3 * quantity("ttft_mean_s"), count("output_tokens"))
    row = replace(row, costs=costs, details={**row.details, **details})
    if quantity("requests_per_s") < _LEAST_SHARE_SERVED * quantity("rate_per_s"):
        note = f"it served {quantity('requests_per_s'):.2f} requests a second, so its times grow with its duration"
        row = replace(row, run="overloaded", note=note)
    return _line(
        row,
        configs,
        rate=quantity("rate_per_s"),
        arrivals=line.cells["arrivals"],
        seq=round(quantity("mean_prompt_tokens")),
        new_tokens=count("output_tokens"),
        tensor_parallel=count("tensor_parallelism"),
        max_requests=count("max_num_seqs"),
        max_batch_tokens=count("max_num_batched_tokens"),
    )


def _further_stages(file: Path, stages: list[Measurement], configs: _Configs) -> Iterator[Line]:
    """Yield the stages that `stages.csv` lacks. A whole run's means are no further measurement."""
    table = read_table(file, required=("subset", "experiment", "stage_index", "metric_name", "actual_ms"))
    known = {(row.model, round(row.costs["latency_ms"], 3)) for row in stages}
    for run in _runs(table, file).values():
        template = _template("comparison", run.first)
        for stage in sorted(run.means_ms.keys() - {_WHOLE_RUN}):
            try:
                if (template.model, round(run.means_ms[stage]["e2e_mean"], 3)) not in known:
                    yield _further_stage(table, run, stage, template, stages, configs)
            except KeyError as error:
                yield unreadable(template, run.first.number, ForerunError(f"it has no {error}"))
            except ForerunError as error:
                yield unreadable(template, run.first.number, error)


def _runs(table: Table, file: Path) -> dict[object, _Run]:
    """Each simulator's lines repeat the measured values."""
    runs: dict[object, _Run] = {}
    for line in (line for line in table.rows if line.cells.get("subset") == "full"):
        try:
            run = runs.setdefault(line.cells["experiment"], _Run(line, defaultdict(dict)))
            stage = table.whole_number(line.cells["stage_index"])
            run.means_ms[stage][str(line.cells["metric_name"])] = table.number(line.cells["actual_ms"])
        except (KeyError, ForerunError) as error:
            raise ForerunError(f"Cannot read row {line.number} of {file}. Give a whole, unchanged copy.") from error
    return runs


def _further_stage(
    table: Table, run: _Run, stage: int, row: Measurement, stages: list[Measurement], configs: _Configs
) -> Line:
    cells, means_ms = run.first.cells, run.means_ms[stage]
    workload = str(cells["workload"])
    wanted = "general" if workload == _LITE else workload, stage
    alike = [each for each in stages if (each.details["workload"], each.details["stage"]) == wanted]
    details = {**row.details, "stage": stage, "workload": workload, "cpu_offload": table.flag(cells["cpu_offload"])}
    row = replace(row, device=find_device(str(cells["hardware"])).name, details=details, note=_ASSUMED)
    if not alike:
        costs = {"latency_ms": means_ms["e2e_mean"], TTFT: means_ms["ttft_mean"]}
        note = f"the rate and lengths of the workload {workload} are not given"
        return Line(replace(row, costs=costs, rebuild=Rebuild.NOT_DESCRIBED, note=note))
    usual = alike[0].settings
    assert isinstance(usual.new_tokens, int)
    prompts = {name: alike[0].details[name] for name in ("system_prompt_tokens", "distinct_prompts")}
    costs = _costs(means_ms["e2e_mean"], means_ms["ttft_mean"], usual.new_tokens)
    return _line(
        replace(row, costs=costs, details=details | prompts),
        configs,
        rate=_lite_rate(run, stage) if workload == _LITE else usual.rate,
        arrivals=usual.arrivals,
        seq=round(statistics.mean(each.settings.seq for each in alike if isinstance(each.settings.seq, int))),
        new_tokens=usual.new_tokens,
        tensor_parallel=count_in(table, run.first, "tp"),
        max_requests=usual.max_requests,
        max_batch_tokens=count_in(table, run.first, "max_num_batched_tokens"),
        memory_share=quantity_in(table, run.first, "gpu_mem_util"),
    )


def _lite_rate(run: _Run, stage: int) -> float:
    """Only its peak is stated. The run's mean gives the other, since it weighs two equally long stages by rate."""
    if stage:
        return _LITE_PEAK_PER_S
    first_ms, peak_ms, whole_ms = (run.means_ms[each]["e2e_mean"] for each in (0, 1, _WHOLE_RUN))
    if whole_ms == first_ms:
        raise ForerunError("its stages' means do not give its first rate")
    return round(_LITE_PEAK_PER_S * (peak_ms - whole_ms) / (whole_ms - first_ms), 1)
