"""LLM Foundry's throughput tables: MPT models under FSDP, on A100s and H100s."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from forerun._util.progress import Progress
from forerun.data.dataset import Dataset
from forerun.data.importers.markdown_tables import read_markdown_tables
from forerun.data.importers.rebuild import Line, add_rebuilt, read_lines
from forerun.data.importers.training_jobs import count_in, meaning_in, quantity_in, with_settings
from forerun.data.measurement import Measurement, Rebuild
from forerun.data.sources import find_source
from forerun.data.tables import Row, Table, read_table
from forerun.errors import ForerunError
from forerun.workloads.core.layout import FSDP, USUAL_DEVICES_PER_NODE, ZERO2
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends.huggingface import gpt_config

_README = "scripts/train/benchmarking/README.md"
# Upstream's headings, and the columns that they are in a train.csv.
_COLUMNS = {
    "Model": "model",
    "SeqLen (T)": "seq_len_tokens",
    "# GPUs": "gpus",
    "GPU": "gpu",
    "MicroBatchSize": "micro_batch",
    "GradAccum": "grad_accum",
    "GlobalBatchSize": "global_batch",
    "Throughput (T/s)": "tokens_per_s",
    "Precision": "precision",
    "Sharding Strategy": "sharding_strategy",
    "Activation Checkpointing": "activation_checkpointing",
    "Activation CPUOffload": "activation_cpu_offload",
    "NumParams": "num_params",
}
_SIZES = ("d_model", "n_heads", "n_layers", "expansion_ratio", "vocab_size")
_DEVICES = {"a100_40gb": "a100-sxm-40gb", "a100_80gb": "a100-sxm-80gb", "h100_80gb": "h100-sxm"}
_NETWORKS_GB_S = {"a100-sxm-40gb": 200, "a100-sxm-80gb": 200}  # the H100s' is not stated
_PRECISIONS = {"amp_bf16": "amp-bf16", "bf16": "bf16", "amp_fp8": "fp8"}
_SHARDINGS = {"full_shard": FSDP, "shard_grad_op": ZERO2}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
# No versions are recorded. Upstream's attention was Triton's, of the generation before FlashAttention 2.
_SETTINGS = Settings(mode="train", stack="torch-2.0")
_METHOD = "a step's tokens over the tokens a second that the trainer logged"

_Models = Mapping[str, Mapping[str, Any]]


def import_llm_foundry(folder: Path, dataset: Dataset, progress: Progress) -> int:
    """Add the rows of upstream's README, or of a CSV of its tables, and return how many were new."""
    return add_rebuilt(list(_read_folder(folder)), dataset, progress)


def _read_folder(folder: Path) -> Iterator[Line]:
    if (folder / "train.csv").is_file():
        table = read_table(folder / "train.csv", required=tuple(_COLUMNS.values()))
    elif (folder / _README).is_file():
        table = read_markdown_tables(folder / _README, _COLUMNS)
    else:
        raise ForerunError(f"{folder} has no {_README}. Give a clone of llm-foundry.")
    template = Measurement("llm-foundry", "unreadable", "", "h100-sxm", _SETTINGS, _METHOD)
    return read_lines(table, lambda _: template, partial(_read_line, table, _models(folder / "models.csv")))


def _models(file: Path) -> _Models:
    """Return the sizes of upstream's models, and of any others in the file."""
    models = dict(find_source("llm-foundry").configs)
    if not file.is_file():
        return models
    table = read_table(file, required=("model", *_SIZES))
    for line in table.rows:
        try:
            if line.problem:
                raise ForerunError(line.problem)
            models[str(line.cells["model"]).lower()] = {name: count_in(table, line, name) for name in _SIZES}
        except (KeyError, ForerunError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ForerunError(f"Cannot read {file}, line {line.number}: {cause}. Mend or remove it.") from error
    return models


def _read_line(table: Table, models: _Models, line: Row, row: Measurement) -> Line:
    count = partial(count_in, table, line)
    size = str(line.cells["model"]).lower()
    device = meaning_in(line, "gpu", _DEVICES)
    seq = count("seq_len_tokens")
    row = with_settings(
        row,
        batch=count("micro_batch"),
        seq=seq,
        accumulate=count("grad_accum"),
        devices=count("gpus"),
        sharding=meaning_in(line, "sharding_strategy", _SHARDINGS),
        precision=meaning_in(line, "precision", _PRECISIONS),
        checkpointing=table.flag(line.cells["activation_checkpointing"]),
        network_gb_s=_NETWORKS_GB_S.get(device) if count("gpus") > USUAL_DEVICES_PER_NODE else None,
    )
    row = replace(
        row,
        run=f"{device}/{row.settings.precision}",
        model=f"hf:llm-foundry/mpt-{size}-{seq}",  # each length has its own table of positions
        group=f"mpt-{size}",
        device=device,
        costs={"latency_ms": 1000 * count("global_batch") * seq / quantity_in(table, line, "tokens_per_s")},
    )
    if size not in models:
        return Line(replace(row, rebuild=Rebuild.UNKNOWN_MODEL, note=f"the sizes of {size} are not known"))
    if table.flag(line.cells["activation_cpu_offload"]):
        row = replace(row, rebuild=Rebuild.NOT_DESCRIBED, note="its activations are offloaded")
    elif count("global_batch") != count("micro_batch") * count("grad_accum") * count("gpus"):
        row = replace(row, rebuild=Rebuild.NOT_DESCRIBED, note="its passes do not add up to its global batch")
    return Line(row, parameters=count("num_params"), config=_config(models[size], seq))


def _config(sizes: Mapping[str, Any], positions: int) -> dict[str, Any]:
    """With learned positions and biases, MPT is GPT-2's design."""
    width, heads, depth, expansion, vocabulary = (sizes[name] for name in _SIZES)
    return gpt_config(depth, width, heads, expansion * width, positions, vocabulary) | _NO_DROPOUT
