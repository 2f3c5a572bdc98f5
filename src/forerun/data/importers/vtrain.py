"""vTrain's validation runs: GPT models under Megatron-DeepSpeed, on A100s."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from forerun._util.progress import Progress
from forerun.data.dataset import Dataset
from forerun.data.importers.rebuild import Line, add_rebuilt, read_lines
from forerun.data.importers.training_jobs import count_in, quantity_in, with_settings
from forerun.data.measurement import Measurement
from forerun.data.tables import Row, Table, read_table
from forerun.errors import ForerunError
from forerun.workloads.core.layout import DDP, USUAL_DEVICES_PER_NODE
from forerun.workloads.core.settings import FUSED_ADAMW, Settings
from forerun.workloads.frontends.synthetic.registry import canonical_name

_FILE_PREFIX = "ground_truth_"
_SIZES = ("hidden_size", "attention_heads", "#_layers", "sequence_length")
_PARALLEL_SIZES = ("tensor_parallelism", "pipeline_parallelism", "data_parallelism")
_REQUIRED = ("global_batch", "micro_batch", *_SIZES, *_PARALLEL_SIZES, "iteration_time_ms")
_METHOD = "the iteration time that vTrain's authors measured"
# The source has no logs. These follow its simulator's settings, but for the attention and the stack, which are judged.
_SETTINGS = Settings(
    mode="train",
    runtime="megatron",
    precision="fp16",
    optimizer=FUSED_ADAMW,
    checkpointing=True,
    attention="eager",
    stack="torch-2.0",
)
_VOCABULARY = 50_257
_NETWORK_GB_S = 100


def import_vtrain(folder: Path, dataset: Dataset, progress: Progress) -> int:
    """Add the rows of every table of measured steps, and return how many were new."""
    files = [file for place in (folder / "data", folder) for file in sorted(place.glob(f"{_FILE_PREFIX}*.csv"))]
    if not files:
        raise ForerunError(f"{folder} has no data/{_FILE_PREFIX}single.csv. Give a clone of vTrain.")
    return add_rebuilt([line for file in files for line in _read_file(file)], dataset, progress)


def _read_file(file: Path) -> Iterator[Line]:
    table = read_table(file, required=_REQUIRED)
    template = Measurement("vtrain", file.stem.removeprefix(_FILE_PREFIX), "", "a100-sxm-80gb", _SETTINGS, _METHOD)
    return read_lines(table, lambda _: template, partial(_read_line, table))


def _read_line(table: Table, line: Row, row: Measurement) -> Line:
    count = partial(count_in, table, line)
    width, heads, depth, seq = map(count, _SIZES)
    tensor_parallel, stages, replicas = map(count, _PARALLEL_SIZES)
    devices = tensor_parallel * stages * replicas
    if "#_gpus" in line.cells and count("#_gpus") != devices:
        raise ForerunError(f"its parallel sizes take {devices} GPUs, and it has {count('#_gpus')}")
    passes, rest = divmod(count("global_batch"), count("micro_batch") * replicas)
    if rest:
        raise ForerunError("its global batch is no multiple of its replicas' micro-batches")
    row = with_settings(
        row,
        batch=count("micro_batch"),
        seq=seq,
        accumulate=passes,
        devices=devices,
        sharding=DDP,
        tensor_parallel=tensor_parallel,
        pipeline_parallel=stages,
        network_gb_s=_NETWORK_GB_S if devices > USUAL_DEVICES_PER_NODE else None,
    )
    sizes = {"depth": depth, "width": width, "heads": heads, "inner": 4 * width}
    model = canonical_name("chain:gpt", sizes | {"positions": seq, "vocabulary": _VOCABULARY})
    costs = {"latency_ms": quantity_in(table, line, "iteration_time_ms")}
    return Line(replace(row, model=model, group=f"gpt-{width}x{depth}", costs=costs))
