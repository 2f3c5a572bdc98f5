"""The memory and utilisation predictors' errors on rows that their training never saw, beside the baselines'.

python benchmarks/memory_accuracy.py [MEMORY_PREDICTOR]    (after importing gpumemnet and fms-acceleration)
"""

import random
import sys
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from forerun._util.progress import silent
from forerun._util.text import align_columns
from forerun.data.dataset import Dataset
from forerun.data.measurement import Measurement, Status
from forerun.models.predictor_set import PredictorSet
from forerun.models.predictors.memory.baselines import BASELINES
from forerun.models.predictors.utilisation import COSTS
from forerun.train.data.rows import map_captured

MIB = 2**20
BASELINE_ROWS = 300  # training rows of each set, from which the baselines' constants are taken
predictor_set = cache(PredictorSet.load)


class Scored(NamedTuple):
    row: Measurement
    costs: dict
    fits: bool
    context_bytes: int
    baselines: dict


def score(predictor, row, captured):
    predictors = predictor_set(predictor)
    memory = predictors.memory.estimate(captured)
    costs = {**memory.costs, **(predictors.utilisation.estimate(captured).costs if COSTS[0] in row.costs else {})}
    baselines = {name: estimate(captured.graph) for name, estimate in BASELINES.items()}
    return Scored(row, costs, memory.verdict != "does not fit", memory.memory.context_bytes, baselines)


def set_of(row):
    kind = row.group.partition("-")[0]
    return kind if kind in ("mlp", "cnn", "real") else "timm"


def by(key, scored):
    groups = defaultdict(list)
    for item in scored:
        groups[key(item.row)].append(item)
    return dict(sorted(groups.items()))


def columns(scored, cost):
    """Measured, predicted, and whether the interval holds."""
    pairs = [(item.row.costs[cost], item.costs[cost]) for item in scored]
    return np.array([(real, said.value, said.low <= real <= said.high) for real, said in pairs]).T


def mape(real, predicted):
    return 100 * np.abs(predicted / real - 1).mean()


def baseline(scored, name):
    return np.array([item.baselines[name] for item in scored])


def best_constant(scored, name):
    real, estimates = columns(scored, "memory_bytes")[0], baseline(scored, name)
    return min(real - estimates, key=lambda constant: mape(real, estimates + constant))


def memory_line(label, scored, constant):
    real, predicted, covered = columns(scored, "memory_bytes")
    errors, contexts = np.abs(predicted - real), np.array([item.context_bytes for item in scored])
    figures = [mape(real, predicted), errors.mean() / MIB, 100 * errors.sum() / (real - contexts).sum()]
    figures += [100 * covered.mean(), *(mape(real, baseline(scored, name)) for name in BASELINES)]
    figures.append(mape(real, baseline(scored, "FakeTensor") + constant))
    return [label, str(len(scored)), *(f"{figure:.2f}" for figure in figures)]


def count_crashed(rows):
    """Runs that pass the source's filter, but read less than its own count of their live tensors."""
    timm = [row for row in rows if set_of(row) == "timm"]
    return f"{sum(row.costs['memory_bytes'] < row.details['faketensor_mib'] * MIB for row in timm)} of {len(timm):,}"


def show(title, header, lines):
    print(title, *align_columns([header, *lines], right=range(1, len(header)), indent="  "), "", sep="\n")


def gpumemnet(predictor):
    dataset, predictors = Dataset.find("gpumemnet"), predictor_set(predictor)
    rows = [row for row in dataset.rows() if row.has_outcome]
    tested, patterns = (
        predictors.memory.card.provenance["test_groups"],
        predictors.memory.card.provenance["recipe"]["leave_out"],
    )
    left_out = sorted({row.group for row in rows if any(fnmatchcase(row.group, each) for each in patterns)})

    def scored(chosen):
        return list(map_captured(partial(score, predictor), {dataset: chosen}, silent))

    seen = defaultdict(list)
    for row in rows:
        if row.is_usable and row.group not in tested + left_out:
            seen[set_of(row)].append(row)
    sampled = {name: scored(random.Random(0).sample(of_set, BASELINE_ROWS)) for name, of_set in seen.items()}
    constants = {name: best_constant(items, "FakeTensor") for name, items in sampled.items()}
    constants["real"] = constants["timm"]

    test, apart = (scored([row for row in rows if row.group in groups]) for groups in (tested, left_out))
    ran, apart = ([item for item in items if item.row.is_usable] for items in (test, apart))
    lines = [memory_line(name, items, constants[name]) for name, items in by(set_of, ran).items()]
    lines += [memory_line(f"{name}, left out", items, constants[name]) for name, items in by(set_of, apart).items()]
    families = by(lambda row: row.group, [item for item in ran + apart if set_of(item.row) in ("timm", "real")])
    lines += [memory_line(f"  {name}", items, constants["timm"]) for name, items in families.items()]
    header = ["", "Rows", "MAPE", "MiB", "Of the part above the context", "Covered", *BASELINES, "with a constant"]
    show("Memory (targets: mlp 10 MiB; MAPE of timm 6, cnn 10, real 15)", header, lines)

    scored_rows = [item.row for item in ran + apart]
    print(f"Crashed timm runs: {count_crashed(seen['timm'])} in training, {count_crashed(scored_rows)} above.")

    cnns = by(set_of, test)["cnn"]
    outcomes = [(item.row.status is Status.OK, item.fits) for item in cnns]
    right = np.mean([ran == fits for ran, fits in outcomes])
    print(f"The verdict is right for {right:.1%} of {len(cnns)} CNNs (target: 95%).")
    crashed = [fits for ran, fits in outcomes if not ran]
    print(f"Of {len(crashed)} that ran out of memory, {sum(crashed)} were said to fit.\n")

    lines = []
    for name, items in by(set_of, [item for item in ran if COSTS[0] in item.costs]).items():
        assert all(item.row.group in predictors.utilisation.card.provenance["test_groups"] for item in items)
        for cost in COSTS:
            real, predicted, covered = columns([item for item in items if cost in item.row.costs], cost)
            usual = np.median([row.costs[cost] for row in seen[name] if cost in row.costs])
            figures = (real.mean(), np.abs(predicted - real).mean(), covered.mean(), np.abs(usual - real).mean())
            lines.append([f"{name} {cost}", str(len(real)), *(f"{100 * figure:.1f}" for figure in figures)])
    show("Utilisation, in points", ["", "Rows", "Mean", "Mean error", "Covered", "Of the set's median"], lines)


def fine_tuning(predictor):
    dataset = Dataset.find("fms-acceleration")
    rows = [row for row in dataset.rows() if row.has_outcome and "/" not in row.run]  # plain runs' memory
    scored, lines = list(map_captured(partial(score, predictor), {dataset: rows}, silent)), []
    for name, items in by(lambda row: row.model, scored).items():
        ran = [item for item in items if item.row.is_usable]
        errors = (f"{mape(*columns(ran, cost)[:2]):.2f}" if ran else "" for cost in ("allocated_bytes", "memory_bytes"))
        right = sum(item.fits == item.row.is_usable for item in items)
        lines.append([name, str(len(ran)), *errors, f"{right} of {len(items)}"])
    header = ["", "Runs that fitted", "MAPE allocated", "MAPE nvidia-smi", "Verdict right"]
    show("fms-acceleration (target: Mistral-7B's allocated within 5)", header, lines)


if __name__ == "__main__":
    chosen = sys.argv[1] if sys.argv[1:] else None
    gpumemnet(chosen)
    fine_tuning(chosen)
