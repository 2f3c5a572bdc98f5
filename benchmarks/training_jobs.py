"""Training jobs: step time and memory against public runs, and how long an answer for 512 GPUs takes.

    python benchmarks/training_jobs.py [time] [memory] [speed]

`time` and `memory` need `forerun data import` of vtrain, llm-foundry, fms-acceleration and finetune-tables. `time`
scores the model sizes that the `training` predictor never saw. Nothing of a job's memory is fitted to these runs but
NCCL's share of the card, so `memory` scores every row.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import forerun
from forerun._util.progress import silent
from forerun.data.dataset import Dataset
from forerun.models.storage import load_predictor
from forerun.train.data.rows import map_captured
from forerun.workloads.core.stacks import CURRENT_TORCH

SOURCES = ("vtrain", "llm-foundry", "fms-acceleration", "finetune-tables")
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "dtype": "bfloat16",
}
LAYOUTS = {
    "one GPU": {},
    "512, FSDP": {"devices": 512, "sharding": "fsdp", "accumulate": 4},
    "512, 8 x 8 x 8": {"devices": 512, "tensor_parallel": 8, "pipeline_parallel": 8, "accumulate": 64},
}
REPEATS = 5


def rows_where(keeps):
    return {dataset: list(filter(keeps, dataset.rows())) for dataset in map(Dataset.find, SOURCES)}


def kind_of(row):
    """The source and, where its runs differ, how this one was made."""
    if row.source == "finetune-tables":
        return row.run.partition("/")[0]
    if row.source != "fms-acceleration":
        return row.source
    is_job = row.settings.devices or row.settings.weight_bits
    return f"{row.source}, {'FSDP or QLoRA' if is_job else 'plain on one GPU'}"


def ratios(cost, measured):
    return np.array([cost.value, cost.low, cost.high]) / measured


def report(title, found):
    print(f"\n{title}")
    by_kind = defaultdict(list)
    for kind, each in found:
        by_kind[kind].append(each)
    for kind, rows in sorted(by_kind.items()):
        value, low, high = np.transpose(rows)
        errors = np.abs(value - 1)
        print(
            f"  {kind:58}{len(rows):5} rows  MAPE {errors.mean():5.1%}  median {np.median(errors):5.1%}  "
            f"covered {np.mean((low <= 1) & (high >= 1)):4.0%}  high over low {np.median(high / low):.2f}"
        )


def timed(row, captured):
    def answer(step):
        return ratios(load_predictor("training").estimate(step).costs["latency_ms"], row.costs["latency_ms"])

    found = [(kind_of(row), answer(captured))]
    if row.source == "llm-foundry":
        today = captured.moved(captured.device, replace(captured.settings, stack=CURRENT_TORCH))
        found.append(("llm-foundry, asked about today's torch", answer(today)))
        if captured.settings.layout.nodes > 1:
            found.append(("llm-foundry, several nodes", found[0][1]))
    return found


def score_time():
    tested = load_predictor("training").card.provenance["test_groups"]
    rows = rows_where(lambda row: row.is_usable and row.group in tested and "latency_ms" in row.costs)
    report("Step time of model sizes that were left out", [x for xs in map_captured(timed, rows, silent) for x in xs])
    print("  Targets: vTrain 5%, LLM Foundry 7%, fms-acceleration 10%; 85 to 95% covered, high over low at most 1.5.")


def sized(row, captured):
    estimate = load_predictor("memory").estimate(captured)
    costs = {name: (row.costs[name], cost) for name, cost in estimate.costs.items() if name in row.costs}
    return row, costs, estimate.verdict


def score_memory():
    def has_memory(row):
        is_sized = row.status != "ok" or any(name.endswith("_bytes") for name in row.costs)
        return row.graph_hash and row.rebuild == "exact" and is_sized

    found = list(map_captured(sized, rows_where(has_memory), silent))
    scored = [
        (f"{kind_of(row)}: {name}", ratios(cost, size))
        for row, costs, _ in found
        for name, (size, cost) in costs.items()
    ]
    report("Memory", scored)
    for has_run in (True, False):
        verdicts = [verdict for row, _, verdict in found if (row.status == "ok") == has_run]
        counts = ", ".join(f"{verdicts.count(each)} {each}" for each in ("fits", "tight", "does not fit"))
        print(f"  Runs that {'finished' if has_run else 'ran out of memory'}: {counts}")
    for row, costs, _ in found:
        if kind_of(row) == "torchtune":
            measured_bytes, cost = costs["allocated_bytes"]
            what = f"{row.group} {row.run} on {row.settings.devices or 1} x {row.device}"
            print(f"  {what:88}{measured_bytes / 2**30:5.1f} GiB, predicted {cost.value / 2**30:5.1f}")


def score_speed():
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "config.json")
        model.write_text(json.dumps(LLAMA_70B))
        question = {"device": "h100", "mode": "train", "checkpointing": True}

        def in_python(seq, layout):
            forerun.predict(model, seq=seq, **question, **layout)

        def by_command(seq, layout):
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in layout.items()]
            command = ["predict", model, "--device=h100", "--mode=train", "--checkpointing", f"--seq={seq}", *flags]
            subprocess.run([sys.executable, "-m", "forerun", *command], check=True, capture_output=True)

        print("\nA 70B model at a new length. Target: at most 1.2 times one GPU's.")
        for ask in (in_python, by_command):
            times_s = defaultdict(list)
            for repeat in range(REPEATS + 1):  # the first captures, and is not counted
                for place, (name, layout) in enumerate(LAYOUTS.items()):
                    start_s = time.perf_counter()
                    ask(4097 + 16 * repeat + 2 * place, layout)
                    times_s[name].append(time.perf_counter() - start_s)
            medians_s = {name: statistics.median(found[1:]) for name, found in times_s.items()}
            cells = (
                f"{name} {time_s:.2f} s ({time_s / medians_s['one GPU']:.2f})" for name, time_s in medians_s.items()
            )
            print(f"  {ask.__name__.replace('_', ' '):12}{'   '.join(cells)}")


if __name__ == "__main__":
    parts = {"time": score_time, "memory": score_memory, "speed": score_speed}
    for name in sys.argv[1:] or parts:
        parts[name]()
