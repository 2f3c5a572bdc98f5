"""Servers under load: waits against public runs, and how long a simulation takes.

    python benchmarks/serving_load.py aiconfigurator [SCORED.csv]
    python benchmarks/serving_load.py rates
    python benchmarks/serving_load.py speed [AICONFIGURATOR]

`aiconfigurator` needs `forerun data import aiconfigurator-serving`, and leaves each model out in turn. SCORED.csv has
the `id` of rows to report apart. `rates` needs `blis` and `llmservingsim`, to which nothing is fitted. AICONFIGURATOR
is the command of aiconfigurator 0.12.0, which needs an environment of its own.
"""

import csv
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

from forerun._util.progress import silent
from forerun.api.query import build_query
from forerun.data.costs import TPOT, TTFT, WAITS
from forerun.data.dataset import Dataset
from forerun.models.predictors.serving.intervals import iteration_width, nearest_errors
from forerun.models.predictors.serving.server import Server
from forerun.models.priors.serving import load
from forerun.models.priors.serving.parts import Part
from forerun.models.priors.serving.scheduler import simulate
from forerun.models.storage import load_predictor
from forerun.train.data.rows import load_recipe_rows, map_captured
from forerun.train.recipe import read_recipe
from forerun.train.trainers.serving.trainer import fit_predictor, load_served, observe_all

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "dtype": "bfloat16",
}
REPEATS = 5


def report(found):
    """Each entry is a kind of row, a cost, and its value and interval over the measured figure."""
    by_kind = defaultdict(list)
    for kind, cost, ratios in found:
        by_kind[kind, cost].append(ratios)
    for (kind, cost), rows in sorted(by_kind.items()):
        value, low, high = np.transpose(rows)
        errors = np.abs(value - 1)
        print(
            f"  {kind:44}{cost:11}{len(rows):5} rows  MAPE {errors.mean():6.1%}  median {np.median(errors):5.1%}  "
            f"bias {np.median(value) - 1:+4.0%}  covered {np.mean((low <= 1) & (high >= 1)):4.0%}  "
            f"high over low {np.median(high / low):.2f}"
        )


def score_aiconfigurator(scored_file=None):
    """A closed loop's waits are sums over their parts, so each row's queue is run only once."""
    scored = {row["id"] for row in csv.DictReader(Path(scored_file).read_text().splitlines())} if scored_file else ()
    recipe = read_recipe("serving")
    observed = observe_all(load_served(load_recipe_rows(recipe), silent), {}, silent)
    found = []
    for group in sorted({each.row.group for each, _ in observed}):
        predictor = fit_predictor(recipe, [pair for pair in observed if pair[0].row.group != group], [group])
        for each, seen in (pair for pair in observed if pair[0].row.group == group):
            engine = each.server.engine
            width = iteration_width(predictor.card, engine, each.terms)
            low, high = width.low_factor, width.high_factor
            if seen.cost == TTFT:
                errors = nearest_errors(predictor.card, TTFT, engine)
                low, high = min(low, errors.low), max(high, errors.high)
            ratios = seen.predicted_ms(predictor.weights) / seen.measured_ms * np.array([1, low, high])
            kinds = [f"all {each.regime[2]}", group]
            if each.row.run in scored:
                kinds += ["scored", f"scored, on {each.row.device}"]
            found += [(kind, seen.cost, ratios) for kind in kinds]
    report(found)
    print(f"  Targets on the scored rows: {TPOT} 9%, {TTFT} 25%; 85 to 95% covered.")


def answered(row, captured):
    def ratios(kind, settings):
        costs = load_predictor("serving").estimate(captured.moved(captured.device, settings)).costs
        ends = {name: np.array([costs[name].value, costs[name].low, costs[name].high]) for name in WAITS}
        return [(kind, name, each / row.costs[name]) for name, each in ends.items() if name in row.costs]

    if row.source != "blis":
        return ratios(row.model, row.settings)
    # Its requests repeat a few dozen prompts, so a prefix cache holds all of each. vLLM has one on by default.
    kind = f"BLIS, {row.run.partition('#')[0].partition('/')[0]}"
    cached = replace(row.settings, shared_prefix=row.settings.seq)
    return ratios(f"{kind}, prompts cached", cached) + ratios(f"{kind}, no prefix stated", row.settings)


def score_rates():
    datasets = map(Dataset.find, ("blis", "llmservingsim"))
    rows = {dataset: [row for row in dataset.rows() if row.is_usable] for dataset in datasets}
    report(each for found in map_captured(answered, rows, silent) for each in found)
    print("  Targets: BLIS's latency under 9.1%; each trace's latency and TPOT within 10%, and its TTFT within 20%.")


def command_s(*command):
    start_s = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start_s


def score_speed(peer=None):
    torch_s = statistics.median(command_s(sys.executable, "-c", "import torch") for _ in range(REPEATS))
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "config.json")
        model.write_text(json.dumps(LLAMA_8B))
        question = {"mode": "generate", "rate": 1, "seq": [200, 1500, 3000], "new_tokens": [400, 300, 100]}
        query, settings = build_query(model, None, "h100", None, question)
        server = Server.from_question(query.capture(settings), query.predictors.latency)
        times = server.times(np.ones(len(Part)))
        rate = 0.7 * server.capacity_per_s(times)
        for count in (10_000, 100_000):
            start_s = time.perf_counter()
            simulate(load.at_rate(server.mix, count, rate, is_poisson=True), server.policy, times)
            share = (time.perf_counter() - start_s) / torch_s
            print(f"  {count:,} requests: {share:.2f} of `import torch`, which takes {torch_s:.2f} s")

        own = [sys.executable, "-m", "forerun", "predict", model, "--device=h100", "--mode=generate", "--seq=1500"]
        theirs = [
            peer,
            "cli",
            "estimate",
            "--model-path=meta-llama/Meta-Llama-3.1-8B",
            "--system=h100_sxm",
            "--backend=vllm",
            "--isl=1500",
        ]
        loads = {
            "a new rate": lambda n: [*own, "--new-tokens=300", f"--rate={2 * n + 1}"],
            "new clients": lambda n: [*own, "--new-tokens=300", f"--concurrency={16 * n + 8}"],
        }
        if peer:
            loads["aiconfigurator"] = lambda n: [*theirs, "--osl=300", f"--batch-size={16 * n + 8}"]
        for name, command in loads.items():
            times_s = [command_s(*command(repeat)) for repeat in range(REPEATS + 1)]  # the first is not counted
            print(f"  {name}: {statistics.median(times_s[1:]):.2f} s")
    print("  Targets: under 1 for 10,000 requests, and ten times that for 100,000; a third of aiconfigurator's time.")


if __name__ == "__main__":
    {"aiconfigurator": score_aiconfigurator, "rates": score_rates, "speed": score_speed}[sys.argv[1]](*sys.argv[2:])
