"""Kernel tables of three serving engines, from aiconfigurator. Lines that no kernel here describes are left out."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from forerun._util.progress import Progress
from forerun.data.dataset import Dataset
from forerun.data.importers.aiconfigurator_sample import package_root
from forerun.data.importers.aiconfigurator_serving import serving_lines
from forerun.data.importers.rebuild import add_rebuilt
from forerun.data.importers.timings import Series, Timing, add_timings, kernel
from forerun.devices import find_device
from forerun.errors import ForerunError

_PRECISIONS = {"bfloat16": "bf16", "half": "fp16", "fp8": "fp8", "fp8_block": "fp8"}
_REPLAY = "CUDA events round replays of a CUDA graph, with no launch in them; mean of the replays"
_QUANTISING = f"{_REPLAY}; quantising the input is included"
_NCCL_TESTS = "nccl-tests: mean of 60 or 100 calls queued back to back"
_NCCL_STACK = "trtllm-1.0.0"  # only a label: no engine takes part
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
_MESSAGE_WIDTH = 4096
# The width and inner size of Nemotron 3's experts, which have no gate. The tables do not say so.
_UNGATED = {(2688, 1856), (1024, 2688), (4096, 2688), (2048, 5120), (8192, 5120)}
_UNEVEN_HEADS = (192,)  # MiMo's, whose values are 128 wide; the tables give one size

_Line = dict[str, Any]


class _Kernel(NamedTuple):
    run: str
    model: str
    dtype: str
    batch: int = 1
    method: str = _REPLAY


def import_aiconfigurator(folder: Path, dataset: Dataset, progress: Progress) -> int:
    """Add the timings of kernels and of servers, and return how many rows were new."""
    root = package_root(folder, "systems/data")
    files = [file for file in sorted(root.glob("systems/data/*/*/*/*/*.parquet")) if file.stem in _READERS]
    added = 0
    for done, file in enumerate(files):
        progress("Importing kernel tables", done, len(files))
        added += add_timings(file, _timings(file), dataset)
    return added + add_rebuilt(serving_lines(root), dataset, progress)


def _timings(file: Path) -> Iterator[Timing]:
    system, _, engine, version = file.parts[-5:-1]
    try:
        device = find_device(system).name
    except ForerunError:
        return
    stack = _NCCL_STACK if engine == "nccl" else f"{engine}-{re.sub(r'[.]?[a-z].*', '', version)}"

    @cache
    def series(run: str, dtype: str, batch: int, method: str) -> Series:
        return Series("aiconfigurator", run, device, stack, "serving", _PRECISIONS[dtype], method, batch)

    with pq.ParquetFile(file) as table:
        for lines in table.iter_batches(8192, use_threads=False):
            for line in lines.to_pylist():
                if (found := _READERS[file.stem](line, engine, version)) and found.dtype in _PRECISIONS:
                    yield Timing(
                        series(found.run, found.dtype, found.batch, found.method), found.model, line["latency"]
                    )


def _gemm(line: _Line, engine: str, version: str) -> _Kernel:
    dtype = line["gemm_dtype"]
    model = kernel("linear", tokens=line["m"], outputs=line["n"], inputs=line["k"])
    return _Kernel(f"gemm-{dtype}", model, dtype, method=_QUANTISING if dtype.startswith("fp8") else _REPLAY)


def _attention(line: _Line, engine: str, version: str) -> _Kernel | None:
    if not line["attn_dtype"] == line["kv_cache_dtype"] == "bfloat16" or line["head_dim"] in _UNEVEN_HEADS:
        return None
    model = kernel(
        "paged_attention",
        heads=line["num_heads"],
        tokens=line["isl"],
        cached=line["step"],
        head_size=line["head_dim"],
        kv_heads=line["num_key_value_heads"],
        span=line.get("window_size") or 0,
    )
    phase = "prefill" if line["op_name"] == "context_attention" else "decode"
    run = f"attention-{phase}-{line['kernel_source'].removeprefix(f'{engine}_')}"
    return _Kernel(run, model, line["attn_dtype"], line["batch_size"])


def _experts(line: _Line, engine: str, version: str) -> _Kernel | None:
    """With experts spread over GPUs, the table does not say how many tokens the timed one got."""
    width = line["hidden_size"]
    (inner, rest) = divmod(line["inter_size"], line["moe_tp_size"])
    if line["moe_ep_size"] != 1 or rest or (width, line["inter_size"]) in _UNGATED:
        return None
    sizes = {"width": width, "inner": inner, "experts": line["num_experts"], "active": line["topk"]}
    model = kernel("experts", tokens=line["num_tokens"], **sizes)
    return _Kernel(f"moe-{line['moe_dtype']}-{line['distribution']}", model, line["moe_dtype"])


def _custom_all_reduce(line: _Line, engine: str, version: str) -> _Kernel | None:
    is_copy = line["version"].split(".")[:2] != version.split(".")[:2]  # of another version's table
    if is_copy or line["kernel_source"].endswith("eager"):
        return None
    return _Kernel(f"allreduce-custom-graph/{version}", _message("all_reduce", line), line["allreduce_dtype"])


def _nccl(line: _Line, engine: str, version: str) -> _Kernel | None:
    if line["op_name"] not in _COLLECTIVES:
        return None
    run = f"nccl/{line.get('version', version)}"  # the oldest tables have no such column
    return _Kernel(run, _message(line["op_name"], line), line["nccl_dtype"], method=_NCCL_TESTS)


def _message(collective: str, line: _Line) -> str:
    """Its size counts elements, not bytes, and is that of the whole buffer, not of one GPU's share."""
    width = math.gcd(line["message_size"], _MESSAGE_WIDTH)
    return kernel(collective, tokens=line["message_size"] // width, width=width, devices=line["num_gpus"])


_READERS: dict[str, Callable[[_Line, str, str], _Kernel | None]] = {
    "gemm_perf": _gemm,
    "context_attention_perf": _attention,
    "generation_attention_perf": _attention,
    "moe_perf": _experts,
    "custom_allreduce_perf": _custom_all_reduce,
    "nccl_perf": _nccl,
}
