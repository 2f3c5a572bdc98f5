"""The default predictor on kinds of aiconfigurator's kernels that the importer leaves out, beside those that it takes.

    python benchmarks/unimported_kernels.py PATH/aiconfigurator_core [ROWS]

It draws ROWS (default 40) of each kind from each table, with a fixed seed. Steps of up to 256 tokens are "small".
"""

import random
import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from forerun.devices import find_device
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.storage import load_predictor
from forerun.workloads.core.graph import Step
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.weight_formats import FP8_DTYPE, Narrowing
from forerun.workloads.generation.engine import EngineKernels, Spread

NARROWINGS = {
    "bfloat16": None,
    "fp8": Narrowing(8, FP8_DTYPE),
    "fp8_block": Narrowing(8, FP8_DTYPE),
    "int8_wo": Narrowing(8),
    "sq": Narrowing(8, "int8"),
    "int4_wo": Narrowing(4 + 16 / 128),
    "w4a16_mxfp4": Narrowing(4.25),
    "nvfp4": Narrowing(4.5, FP8_DTYPE),
}
UNGATED = {(2688, 1856), (1024, 2688), (4096, 2688), (2048, 5120), (8192, 5120)}
MOST_SMALL_TOKENS = 256


def kind(table, line):
    """Return the line's kind, or None if no kernel describes it."""
    if table == "gemm_perf":
        return f"product, {line['gemm_dtype']}"
    if table != "moe_perf":
        is_even = line["head_dim"] != 192
        return f"{table.partition('_')[0]} attention, {line['kv_cache_dtype']} cache" if is_even else None
    if line["moe_dtype"] not in NARROWINGS or line["inter_size"] % line["moe_tp_size"]:
        return None
    if line["distribution"] != "power_law_1.01" or line["num_experts"] % line["moe_ep_size"]:
        return None
    return f"experts, {line['moe_dtype'].removesuffix('_block')}{', spread' if line['moe_ep_size'] > 1 else ''}"


def add_kernels(kernels, table, line):
    """Return the step's count of tokens."""
    if table == "gemm_perf":
        kernels.linear(line["m"], line["n"], line["k"], NARROWINGS[line["gemm_dtype"]])
        return line["m"]
    if table == "moe_perf":
        width, inner, devices = line["hidden_size"], line["inter_size"], line["moe_ep_size"]
        sizes = (width, inner // line["moe_tp_size"], line["num_experts"] // devices, line["topk"])
        design = {"is_gated": (width, inner) not in UNGATED, "spread": Spread(devices)}
        kernels.experts(line["num_tokens"], *sizes, NARROWINGS[line["moe_dtype"]], **design)
        return line["num_tokens"]
    requests = {(line["isl"], line["isl"] + line["step"]): line["batch_size"]}
    sizes = (line["num_heads"], line["num_key_value_heads"], line["head_dim"], line.get("window_size") or 0)
    kernels.attention(requests, *sizes, 8 if line["kv_cache_dtype"] == "fp8" else None)
    return line["isl"] * line["batch_size"]


def ratios(file, predictor, rows):
    """Yield each drawn line's kind, its count of tokens, and the prediction over the measurement."""
    system, _, engine, version = file.parts[-5:-1]
    try:
        device = find_device(system)
    except ForerunError:
        return
    table = pq.read_table(file)
    draws = random.Random(0).sample(range(len(table)), min(len(table), 100 * rows))
    by_kind = defaultdict(list)
    for line in table.take(draws).to_pylist():
        by_kind[kind(file.stem, line)].append(line)
    by_kind.pop(None, None)
    for name, lines in by_kind.items():
        precision = "fp8" if re.search(r", fp8(_block|, spread)?$", name) else "bf16"
        stack = f"{engine}-{re.sub(r'[.]?[a-z].*', '', version)}"
        settings = Settings(batch=1, runtime="serving", precision=precision, stack=stack)
        steps, tokens = [], []
        for line in lines[:rows]:
            kernels = EngineKernels(precision)
            tokens.append(add_kernels(kernels, file.stem, line))
            steps.append(CapturedStep(kernels.graph(Step("infer", precision, 1, 0, 0, 0)), device, settings))
        for line, count, cost in zip(lines, tokens, predictor.latencies(steps), strict=False):
            yield name, count, cost.value / line["latency"]


def main():
    predictor, rows = load_predictor("mlp"), int(sys.argv[2]) if sys.argv[2:] else 40
    found = defaultdict(list)
    for table in ("gemm", "context_attention", "generation_attention", "moe"):
        for file in sorted(Path(sys.argv[1]).glob(f"systems/data/*/*/*/*/{table}_perf.parquet")):
            for name, tokens, ratio in ratios(file, predictor, rows):
                found[name].append((tokens <= MOST_SMALL_TOKENS, ratio))
    print(f"{'':40}{'rows':>6}{'MAPE':>8}   median of predicted / measured: small, large")
    for name, pairs in sorted(found.items()):
        is_small, ratio = (np.array(each) for each in zip(*pairs, strict=True))
        medians = "".join(f"{np.median(ratio[chosen]):8.2f}" for chosen in (is_small, ~is_small))
        print(f"{name:40}{len(ratio):6}{np.abs(ratio - 1).mean():8.1%}{medians}")


if __name__ == "__main__":
    main()
