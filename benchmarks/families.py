"""Every family and baseline on the same rows and the same split.

python benchmarks/families.py [--test]    (after `forerun data import timm`)

Each is trained once, by its recipe or else with the data of `trees` and its own defaults, and kept under FORERUN_HOME.
"""

import sys
import time
from dataclasses import replace

import numpy as np
from accuracy import headline, score

from forerun._paths import home
from forerun._text import aligned
from forerun.data.dataset import Dataset
from forerun.models.storage import load_predictor
from forerun.train.fitters import BASELINES
from forerun.train.pipeline import Run, train_predictor
from forerun.train.recipe import read_recipe

WITH_A_RECIPE = ("trees", "forest", "gnn", "transformer")


def trained(family):
    if not (out := home() / "cache" / "benchmarks" / f"family-{family}").is_dir():
        recipe = read_recipe(family if family in WITH_A_RECIPE else "trees")
        if recipe.family != family:
            recipe = replace(recipe, name=family, family=family, options=None)
        start_s = time.perf_counter()
        train_predictor(recipe, out, run=Run(scores_test=False))
        print(f"{family} trained in {(time.perf_counter() - start_s) / 60:.1f} minutes.", flush=True)
    return load_predictor(out)


def main():
    predictors = {family: trained(family) for family in ("mlp", *WITH_A_RECIPE, *BASELINES)}
    lines = [
        ["", "Validation", "A GPU left out", *["Test", "Median", "Covered", "Scaled roofline"] * ("--test" in sys.argv)]
    ]
    for family, predictor in predictors.items():
        card = predictor.card
        assert card.provenance["test_groups"] == load_predictor("mlp").card.provenance["test_groups"]
        figures = [np.mean([each.errors.mape_percent for each in card.regimes]), card.unseen_device["gpu"].mape_percent]
        figures += headline(score(predictor, Dataset.find("timm"))) if "--test" in sys.argv else []
        lines.append([family, *(f"{figure:.1f}" for figure in figures)])
    print("\n".join(aligned(lines, right=range(1, 7))))
    print("\nMAPE. Targets on the test families: trees, gnn and transformer under the scaled roofline; the best at 6.")


if __name__ == "__main__":
    main()
