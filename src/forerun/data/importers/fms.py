"""Fine-tuning from fms-acceleration's benchmarks: in full, with LoRA and with QLoRA, on one GPU or under FSDP."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from forerun._util.progress import Progress
from forerun.data.dataset import Dataset
from forerun.data.importers.rebuild import Line, add_rebuilt, read_lines
from forerun.data.importers.training_jobs import count_in, quantity_in, with_settings
from forerun.data.measurement import Measurement, Rebuild, Status
from forerun.data.sources import find_source
from forerun.data.tables import Row, Table, read_table
from forerun.errors import ForerunError
from forerun.workloads.core.layout import FSDP
from forerun.workloads.core.settings import FLASH_ATTENTION, Settings

_STACKS = {"a100_80gb": "torch-2.4.1", "a100_80gb_granite": "torch-2.4.1", "a100_80gb_moe": "torch-2.6"}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_REQUIRED = ("framework_config", "num_gpus", "model_name_or_path", "per_device_train_batch_size", "torch_dtype")
# By plug-in. The others bring kernels of their own, and are left out.
_WEIGHT_BITS = {"none": None, "baseline-peft-bnb": 4, "accelerated-peft-bnb": 4, "accelerated-peft-autogptq": 4}
_BASE_MODELS = {
    "TheBloke/Mistral-7B-v0.1-GPTQ": "mistralai/Mistral-7B-v0.1",
    "TheBloke/Mixtral-8x7B-Instruct-v0.1-GPTQ": "mistralai/Mixtral-8x7B-Instruct-v0.1",
    "TheBloke/Llama-2-70B-GPTQ": "NousResearch/Llama-2-70b-hf",
}
_GROUPS = {
    "mistralai/Mistral-7B-v0.1": "mistral-7b",
    "mistralai/Mixtral-8x7B-Instruct-v0.1": "mixtral-8x7b",
    "NousResearch/Llama-2-70b-hf": "llama-2-70b",
    "bigcode/gpt_bigcode-santacoder": "santacoder-1b",
    "ibm/PowerLM-3b": "powerlm-3b",
}
_METHOD = "torch.cuda.max_memory_allocated and the largest nvidia-smi reading, over 100 steps"
_TIMING_METHOD = "a step's tokens over the Trainer's tokens a second, over 100 steps"
_PREPARED_BY_PEFT = "baseline-peft-bnb"
_WIDE_EXPERTS = "its experts were linear layers in 4 bits, and today's are stacked and stay in 16"
_PACKED_TOKENS = 4096
_MIB = 2**20


def import_fms(folder: Path, dataset: Dataset, progress: Progress) -> int:
    """Add the rows of the reference benchmarks, and return how many were new."""
    places = (folder / "scripts" / "benchmarks" / "refs", folder)
    files = [file for place in places for name in _STACKS if (file := place / f"{name}.csv").is_file()]
    if not files:
        raise ForerunError(f"{folder} has no scripts/benchmarks/refs/a100_80gb.csv. Give a clone of fms-acceleration.")
    return add_rebuilt([line for file in files for line in _read_file(file)], dataset, progress)


def _read_file(file: Path) -> Iterator[Line]:
    table = read_table(file, required=_REQUIRED)
    settings = Settings(mode="train", checkpointing=True, stack=_STACKS[file.stem])

    def template(line: Row) -> Measurement:
        name = str(line.cells.get("model_name_or_path", ""))
        name = _BASE_MODELS.get(name, name)
        group = _GROUPS.get(name, name.rpartition("/")[2].lower())
        return Measurement("fms-acceleration", file.stem, f"hf:{name}", "a100-sxm-80gb", settings, _METHOD, group=group)

    for line in read_lines(table, template, partial(_read_line, table, find_source("fms-acceleration").configs)):
        yield from _with_memory_apart(line, file.stem)


def _read_line(table: Table, configs: Mapping[str, Mapping[str, Any]], line: Row, row: Measurement) -> Line | None:
    cells = line.cells
    plugin = str(cells["framework_config"]).lower()
    if plugin not in _WEIGHT_BITS:
        return None
    config = configs.get(row.model.removeprefix("hf:"))
    row = with_settings(
        replace(row, run=f"{row.run}/{plugin}"),
        batch=count_in(table, line, "per_device_train_batch_size"),
        # Sequences are packed to one length, which is no column.
        seq=config and min(_PACKED_TOKENS, config.get("n_positions", _PACKED_TOKENS)),
        precision=_PRECISIONS.get(str(cells["torch_dtype"]).lower(), cells["torch_dtype"]),
        attention=FLASH_ATTENTION,
        devices=count_in(table, line, "num_gpus"),
        sharding=FSDP,
        weight_bits=_WEIGHT_BITS[plugin],
        **_adapters(table, line, config),
    )
    if plugin == _PREPARED_BY_PEFT:  # which keeps all that is not quantised in fp32, under autocast
        row = with_settings(row, precision=f"amp-{row.settings.precision}")
    row = _with_memory(table, line, row)
    if "gradient_accumulation_steps" in cells:
        return Line(replace(row, rebuild=Rebuild.NOT_DESCRIBED, note="its sequences vary in length"), config=config)
    if not config:
        return Line(replace(row, rebuild=Rebuild.UNKNOWN_MODEL))
    if row.status is Status.OK and "train_tokens_per_second" in cells:
        row = _with_latency(row, quantity_in(table, line, "train_tokens_per_second"))
    if row.settings.weight_bits and config["model_type"] == "mixtral":
        row = replace(row, rebuild=Rebuild.MODEL_CHANGED, note=_WIDE_EXPERTS)
    return Line(row, config=config)


def _adapters(table: Table, line: Row, config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the settings of a line's LoRA, if it has any."""
    method = str(line.cells.get("peft_method", "")).lower()
    if not method:
        return {}
    if method != "lora":
        raise ForerunError(f"peft_method is {method!r}, and only lora is known")
    targets = str(line.cells["target_modules"]).split()
    if config:
        # One list serves all models, and PEFT passes over the names that a model lacks. GPT's start with "c_".
        is_gpt = config["model_type"] == "gpt_bigcode"
        targets = [name for name in targets if name.startswith("c_") == is_gpt] or targets
    return {"lora_rank": count_in(table, line, "r"), "lora_targets": " ".join(targets)}


def _with_memory(table: Table, line: Row, row: Measurement) -> Measurement:
    reading_bytes = round(table.number(line.cells["mem_nvidia_mem_reserved"]) * _MIB)
    if "train_runtime" not in line.cells:
        return replace(row, status=Status.OUT_OF_MEMORY, details={"reached_bytes": reading_bytes})
    if allocated := line.cells.get("mem_peak_torch_mem_alloc_in_bytes"):
        return replace(row, costs={"allocated_bytes": table.whole_number(allocated), "memory_bytes": reading_bytes})
    return replace(row, costs={"memory_bytes": reading_bytes})


def _with_latency(row: Measurement, tokens_per_s_per_gpu: float) -> Measurement:
    batch, seq = row.settings.batch, row.settings.seq
    assert batch and isinstance(seq, int)
    latency_ms = 1000 * batch * seq / tokens_per_s_per_gpu
    return replace(row, costs={**row.costs, "latency_ms": latency_ms}, method=f"{_METHOD}; {_TIMING_METHOD}")


def _with_memory_apart(line: Line, file_name: str) -> Iterator[Line]:
    """Yield a plain run on one GPU as two rows: its memory, under the id that datasets already hold, and its time."""
    row = line.row
    if row.rebuild is Rebuild.UNREADABLE or row.settings.beyond_plain_step():
        yield line
        return
    memory = {name: value for name, value in row.costs.items() if name != "latency_ms"}
    settings = replace(row.settings, attention="sdpa")
    yield line._replace(row=replace(row, run=file_name, settings=settings, costs=memory, method=_METHOD))
    if "latency_ms" in row.costs:
        yield line._replace(row=replace(row, costs={"latency_ms": row.costs["latency_ms"]}, method=_TIMING_METHOD))
