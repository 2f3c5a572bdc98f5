"""The results that `vllm bench serve --save-result` writes, as a trace or as a table of measurements.

The keys are those of vllm/benchmarks/serve.py. `--save-detailed` adds a list for each fact of a request, with
`start_times` only in newer releases, and `--metadata KEY=VALUE` adds any key.
"""

import math
import os
import random
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from forerun.data.costs import TPOT, TTFT
from forerun.data.measurement import LEADING_COLUMNS, Rebuild, Status
from forerun.data.tables import Row, Table, read_table
from forerun.errors import ForerunError
from forerun.workloads.core.request_trace import MAX_REQUESTS, RequestTrace
from forerun.workloads.core.settings import CONSTANT, NAMES
from forerun.workloads.core.trace_rows import TOO_MANY, trace_from_rows
from forerun.workloads.core.value_types import MAX_LISTED_REQUESTS

KEYS = ("model_id", "num_prompts", "request_rate")  # by which a result is known
_COSTS = {"mean_e2el_ms": "latency_ms", "mean_ttft_ms": TTFT, "mean_tpot_ms": TPOT}
_MOST_FAILED_SHARE = 0.05  # with more, the requests that were answered had the server more to themselves
_HEAD_BYTES = 4096

_Result = Mapping[str, Any]


def result_files(folder: str | os.PathLike[str]) -> list[Path]:
    """Return the results in a folder, by name. There are none in anything else."""
    if not os.path.isdir(folder):  # noqa: PTH112 (a name may be too long for Path)
        return []
    # `.pytorch.json` is a second copy, which vLLM writes for PyTorch's dashboard.
    files = (file for file in sorted(Path(folder).glob("[!.]*.json")) if not file.name.endswith(".pytorch.json"))
    return list(filter(_is_result, files))


def _is_result(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return b'"num_prompts"' in stream.read(_HEAD_BYTES)
    except OSError as error:
        raise ForerunError(f"Cannot read {file}: {error.strerror}. Check its permissions, or move it.") from error


def read_results(files: list[Path]) -> Table:
    """Read several files as one table, whose rows are numbered in their order."""
    tables = [read_table(file, required=KEYS) for file in files]
    rows = (row for table in tables for row in table.rows)
    columns = dict.fromkeys(name for table in tables for name in table.columns)
    return Table(tuple(columns), tuple(replace(row, number=number) for number, row in enumerate(rows, 1)))


def replayed_trace(table: Table, result: _Result) -> RequestTrace:
    """Return the requests that one run sent and got answers to."""
    if "input_lens" not in result or "output_lens" not in result:
        raise ForerunError("it does not list its requests. Run vllm bench serve again with --save-detailed.")
    seq, new_tokens = _listed(result, "input_lens"), _listed(result, "output_lens")
    notes = []
    if "start_times" in result:
        arrival_s = _listed(result, "start_times")
        if "max_concurrency" in result:
            notes.append("The trace's clients waited for answers. To ask about another server, use --concurrency.")
    elif "max_concurrency" in result:
        raise ForerunError(
            f"its clients waited for answers, and it has no start_times. Use --concurrency {result['max_concurrency']}"
            " with --seq and --new-tokens."
        )
    else:
        arrival_s = _drawn_arrivals_s(table, result, len(seq))
        if arrival_s and arrival_s[-1]:
            notes.append("The trace has no start_times, so its arrivals were drawn at its request_rate.")
    errors = _listed(result, "errors") if "errors" in result else [""] * len(seq)
    names = ("arrival_s", "seq", "new_tokens")
    requests = enumerate(zip(arrival_s, seq, new_tokens, errors, strict=True), 1)
    answered = [
        (at, dict(zip(names, cells, strict=True))) for at, (*cells, error) in requests if cells[2] and not error
    ]
    if not answered:
        raise ForerunError("none of its requests was answered. Give the result of a run that worked.")
    if failed := len(seq) - len(answered):
        notes.append(f"{failed:,} of the trace's {len(seq):,} requests failed when it was recorded, and are left out.")
    return replace(trace_from_rows(names, answered), notes=tuple(notes))


def _listed(result: _Result, key: str) -> list[Any]:
    values, first = result[key], result["input_lens"]
    if not isinstance(values, list) or not isinstance(first, list) or len(values) != len(first):
        raise ForerunError(f"{key} is not a list with a value for each request. Give the file as vLLM wrote it.")
    if len(values) > MAX_REQUESTS:
        raise ForerunError(TOO_MANY)
    return values


def _drawn_arrivals_s(table: Table, result: _Result, count: int) -> list[float]:
    """As vLLM draws them: gaps from a gamma distribution, whose shape is the burstiness."""
    if "ramp_up_strategy" in result:
        raise ForerunError("its rate was ramped up, and it has no start_times. Record it with a newer vLLM.")
    rate, shape = _positive(table, result, "request_rate"), _positive(table, result, "burstiness", default=1)
    if math.inf in (rate, shape):
        return [at / rate for at in range(count)]
    draw = random.Random(0)
    return list(accumulate(draw.gammavariate(shape, 1 / (rate * shape)) for _ in range(count)))


def _positive(table: Table, result: _Result, key: str, default: float | None = None) -> float:
    """vLLM writes an endless rate as "inf"."""
    if (cell := result.get(key, default)) is None:
        raise ForerunError(f"it has no {key}. Give the file as vllm bench serve wrote it.")
    try:
        value = math.inf if str(cell).lower() in ("inf", "infinity") else table.number(cell)
    except ForerunError as error:
        raise ForerunError(f"{key}: {error}") from error
    if value <= 0:
        raise ForerunError(f"{key} is {value:g}, and has to be above zero. Give the file as vllm bench serve wrote it.")
    return value


def _count(table: Table, result: _Result, key: str) -> int:
    if not (count := _positive(table, result, key)).is_integer():
        raise ForerunError(f"{key} is {count:g}, which is no count. Give the file as vllm bench serve wrote it.")
    return int(count)


def as_measurements(table: Table, defaults: Mapping[str, Any]) -> tuple[Table, list[str]]:
    """Return the results under Forerun's own columns, and notes on what was assumed. `defaults` are the flags."""
    if "device" not in defaults and "device" not in table.columns:
        raise ForerunError("The results of vllm bench serve do not name the GPU. Add --device, like --device h100.")
    rows = []
    notes: list[str] = []
    for row in table.rows:
        try:
            cells, said = ({}, []) if row.problem else _measurement(table, row.cells, defaults)
        except ForerunError as error:
            rows.append(Row(row.number, {}, str(error)))
        else:
            rows.append(replace(row, cells=cells))
            notes += (f"Row {row.number}: {note}" for note in said)
    if "stack" not in defaults and any("stack" not in row.cells for row in table.rows):
        notes.append("The results do not name the server's release, so it is taken as the newest vLLM (see stack).")
    if "tensor_parallel" not in {*defaults, *table.columns}:
        notes.append("The results do not count the server's GPUs, so it is taken to have one (see tensor_parallel).")
    columns = dict.fromkeys((*(name for row in rows for name in row.cells), *_COSTS.values()))
    return replace(table, columns=tuple(columns), rows=tuple(rows)), notes


def _measurement(table: Table, result: _Result, defaults: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    model = str(result.get("model_id", ""))
    is_repository = not os.path.exists(model) and not model.startswith((".", "/", "~"))  # noqa: PTH110 (any text)
    assumed = {"model": f"hf:{model}" if is_repository else model, "stack": "vllm"}
    cells: dict[str, Any] = {name: value for name, value in assumed.items() if name not in defaults}
    cells |= {"mode": "generate", "runtime": "serving", "method": "means over the requests of vllm bench serve"}
    cells |= {name: result[name] for name in (*LEADING_COLUMNS, *NAMES) if name in result}  # from --metadata
    if str(result.get("completed")) == "0":
        return cells | {"status": Status.FAILED.value}, []
    sent, answered = _count(table, result, "num_prompts"), _count(table, result, "completed")
    # With one new token a request, vLLM gives 0 for the time per token.
    costs = {cost: _positive(table, result, key) for key, cost in _COSTS.items() if result.get(key) not in (None, 0)}
    seq, new_tokens = (_count(table, result, f"total_{side}_tokens") / answered for side in ("input", "output"))
    latency_ms = costs.get("latency_ms") or costs.get(TTFT, 0) + costs.get(TPOT, 0) * (new_tokens - 1)
    load, notes = _load(table, result, latency_ms, max(1, round(seq)), max(1, round(new_tokens)))
    if sent - answered > _MOST_FAILED_SHARE * sent:
        cells["rebuild"] = Rebuild.NOT_DESCRIBED.value
        notes.append(f"{sent - answered:,} of its {sent:,} requests failed, so its means are not the load's.")
    return load | cells | costs, notes


def _load(
    table: Table, result: _Result, latency_ms: float, seq: int, new_tokens: int
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that describe a run's requests, and notes. `seq` and `new_tokens` are their means."""
    sent = _count(table, result, "num_prompts")
    rate, shape = _positive(table, result, "request_rate"), _positive(table, result, "burstiness", default=1)
    clients = min(sent, _count(table, result, "max_concurrency")) if "max_concurrency" in result else None
    lengths = _lengths(result) or {"seq": seq, "new_tokens": new_tokens}
    notes = []
    if clients and rate * latency_ms / 1e3 >= clients:  # by Little's law, the rate would need more than are allowed
        if rate < math.inf:
            notes.append(f"its max_concurrency held its rate back, so it is taken as {clients:,} clients.")
        return lengths | {"concurrency": clients}, notes
    if rate < math.inf and shape in (1, math.inf) and "ramp_up_strategy" not in result:
        return lengths | {"rate": rate} | ({} if shape == 1 else {"arrivals": CONSTANT}), notes
    if sent > MAX_REQUESTS:
        raise ForerunError(TOO_MANY)
    requests = {"input_lens": [seq] * sent, "output_lens": [new_tokens] * sent}
    unlimited = {key: value for key, value in result.items() if key != "max_concurrency"}
    trace = replayed_trace(table, requests | unlimited)
    return {"trace": trace}, list(trace.notes)


def _lengths(result: _Result) -> dict[str, Any]:
    """Return the answered requests' lengths as a mix, if they are listed and differ."""
    if not isinstance(result.get("input_lens"), list) or "output_lens" not in result:
        return {}
    pairs = [pair for pair in zip(result["input_lens"], _listed(result, "output_lens"), strict=True) if pair[1]]
    if all(pair == pairs[0] for pair in pairs):
        return {}
    seq, new_tokens = zip(*pairs[:MAX_LISTED_REQUESTS], strict=True)
    return {"seq": list(seq), "new_tokens": list(new_tokens)}
