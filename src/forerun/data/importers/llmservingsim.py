"""Traces replayed on vLLM, with each request's times, from LLMServingSim's validation."""

import json
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

from forerun._util.progress import Progress
from forerun.data.costs import TPOT, TTFT
from forerun.data.dataset import Dataset
from forerun.data.importers.rebuild import Line, add_rebuilt
from forerun.data.importers.served_runs import PRECISIONS_BY_DTYPE, served_settings
from forerun.data.importers.training_jobs import count_in, quantity_in
from forerun.data.measurement import Measurement, Rebuild
from forerun.data.tables import read_table
from forerun.devices import find_device
from forerun.errors import ForerunError
from forerun.workloads.frontends.huggingface.config import read_config

_RUNS = "bench/examples/*/*/vllm/meta.json"
_METHOD = "means over the requests of the engine's own times, from when each was queued; there is no front end"
# The runs do not name the edition. The simulator's own description of the card has this one's bandwidth.
_DEVICES = {"RTXPRO6000": "rtx-pro-6000-server"}
_TIMES = ("arrival_time", "queued_ts", "first_token_ts", "last_token_ts")
_LENGTHS = ("input_toks", "output_toks")


def import_llmservingsim(folder: Path, dataset: Dataset, progress: Progress) -> int:
    """Add a row for each run, and return how many were new."""
    if not (files := sorted(folder.glob(_RUNS))):
        raise ForerunError(f"{folder} has no {_RUNS}. Give a clone of LLMServingSim.")
    lines = []
    for file in files:
        try:
            lines.append(_line(folder, file))
        except (OSError, LookupError, ValueError, TypeError) as error:
            raise ForerunError(f"Cannot read {file.parent}: {error!r}. Give a whole, unchanged copy.") from error
    return add_rebuilt(lines, dataset, progress)


def _line(root: Path, file: Path) -> Line:
    meta = json.loads(file.read_bytes())
    engine = meta["engine_kwargs"]
    table = read_table(file.with_name("requests.jsonl"), required=(*_TIMES, *_LENGTHS))
    arrival_s, queued_s, first_s, last_s = (
        list(map(partial(quantity_in, table, column=name), table.rows)) for name in _TIMES
    )
    seq, new_tokens = (list(map(partial(count_in, table, column=name), table.rows)) for name in _LENGTHS)
    decodes = zip(first_s, last_s, new_tokens, strict=True)
    costs = {
        "latency_ms": 1e3 * (statistics.fmean(last_s) - statistics.fmean(queued_s)),
        TTFT: 1e3 * (statistics.fmean(first_s) - statistics.fmean(queued_s)),
        TPOT: 1e3 * statistics.fmean((last - first) / (count - 1) for first, last, count in decodes if count > 1),
    }
    devices, ranks = engine["tensor_parallel_size"], engine["data_parallel_size"]
    spreads_experts = engine["enable_expert_parallel"]
    settings = served_settings(
        stack=f"vllm-{meta['vllm_version']}",
        precision=PRECISIONS_BY_DTYPE[engine["dtype"]],
        trace={"arrival_s": arrival_s, "seq": seq, "new_tokens": new_tokens},
        tensor_parallel=devices,
        expert_parallel=devices * ranks if spreads_experts else 1,
        replicas=1 if spreads_experts else ranks,
        max_requests=engine["max_num_seqs"],
        max_batch_tokens=engine["max_num_batched_tokens"],
        kv_bits=8 if engine["kv_cache_dtype"].startswith("fp8") else None,
    )
    gpu, name = file.parts[-4:-2]
    row = Measurement("llmservingsim", f"{gpu}/{name}", f"hf:{meta['model']}", gpu, settings, _METHOD, costs=costs)
    try:
        device = find_device(_DEVICES.get(gpu, gpu))
    except ForerunError:
        return Line(replace(row, rebuild=Rebuild.UNKNOWN_DEVICE, note=gpu))
    row = replace(row, device=device.name, note="the card's edition is assumed" if gpu in _DEVICES else "")
    return Line(row, config=read_config(root / "configs" / "model" / f"{meta['model']}.json"))
