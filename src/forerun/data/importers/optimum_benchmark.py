"""optimum-benchmark's reports of training Llama 2 with the Trainer, on one A100."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from forerun.data.importers.rebuild import Line, read_lines
from forerun.data.importers.training_jobs import count_in, meaning_in, quantity_in, with_settings
from forerun.data.measurement import Measurement
from forerun.data.tables import Row, Table, read_table
from forerun.devices import find_device
from forerun.workloads.core.settings import FLASH_ATTENTION, Settings

_BATCH = "benchmark.training_arguments.per_device_train_batch_size"
_SEQ = "benchmark.dataset_shapes.sequence_length"
_SAMPLES_PER_S = "training.throughput_samples/s"
_REQUIRED = ("model", "experiment_name", "environment.gpus", "backend.version", _BATCH, _SEQ, _SAMPLES_PER_S)
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_METHOD = "the batch over the Trainer's samples a second, after its warm-up steps"


def read_report(file: Path) -> Iterator[Line]:
    """Yield the lines of a full_report.csv."""
    table = read_table(file, required=_REQUIRED)

    def template(line: Row) -> Measurement:
        run = f"optimum-benchmark/{line.cells.get('experiment_name', '')}"
        model = f"hf:{line.cells.get('model', '')}"
        settings = Settings(mode="train", stack="torch-2.1.1")
        return Measurement("finetune-tables", run, model, "a100-sxm-80gb", settings, _METHOD)

    return read_lines(table, template, partial(_read_line, table))


def _read_line(table: Table, line: Row, row: Measurement) -> Line:
    cells = line.cells
    batch = count_in(table, line, _BATCH)
    row = with_settings(
        row,
        batch=batch,
        seq=count_in(table, line, _SEQ),
        stack=cells["backend.version"],
        precision=meaning_in(line, "backend.torch_dtype", _PRECISIONS),
        # Llama had no sdpa in transformers 4.35.
        attention=FLASH_ATTENTION if table.flag(cells["backend.use_flash_attention_2"]) else "eager",
        lora_rank=count_in(table, line, "backend.peft_config.r") if "backend.peft_strategy" in cells else None,
        weight_bits=_weight_bits(table, line),
    )
    device = find_device(str(cells["environment.gpus"]).strip("[]'")).name
    latency_ms = 1000 * batch / quantity_in(table, line, _SAMPLES_PER_S)
    return Line(replace(row, device=device, costs={"latency_ms": latency_ms}))


def _weight_bits(table: Table, line: Row) -> int | None:
    if "backend.quantization_scheme" not in line.cells:
        return None
    if table.flag(line.cells.get("backend.quantization_config.load_in_4bit", False)):
        return 4
    return count_in(table, line, "backend.quantization_config.bits")
