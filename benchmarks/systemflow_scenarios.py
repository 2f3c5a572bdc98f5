"""SystemFlow's nine CMS scenarios beside its own results, and what two of its conventions are worth.

python benchmarks/systemflow_scenarios.py FOLDER    (a clone of github.com/wilkieolin/system_flow)
"""

import sys
import tempfile
from pathlib import Path

import tomlkit

import forerun
from forerun.data.tables import read_table
from forerun.pipelines.systemflow import read_layout

UPGRADES = {"GPU": "gpu_hlt", "tracking": "l1t_tracking", "smart pixels": "smart_sensors"}
COLUMNS = {
    "power_w": "power_w",
    "precision": "accuracy_%",  # it holds the precision, as a fraction
    "recall": "recall_%",
    "useful_samples_per_j": "productivity_relevant_samples/j",
}


def upstream_results(folder):
    table = read_table(Path(folder) / "HEP/experimental_table.xlsx", required=["pileup"])
    results = {}
    for row in table.rows:
        name = " + ".join(name for name, column in UPGRADES.items() if table.flag(row.cells[column]))
        results[name or f"pile-up {row.cells['pileup']}"] = {key: row.cells[column] for key, column in COLUMNS.items()}
    return results


def read_plainly(folder):
    """Each Level-1 spectrum is fitted to its own rate, and relevant events lie above the high-level thresholds."""
    tables = read_layout(Path(folder))
    rates = read_table(Path(folder) / "HEP/l1t_data/trigger_rates.xlsx", required=["proportion"]).rows[0].cells
    for name, feature in tables["stage"]["Intermediate"]["filter"]["feature"].items():
        del feature["mean"]
        feature["pass_share"] = rates[f"{name}_rate"]
    for feature in tables["stage"]["Global"]["filter"]["feature"].values():
        del feature["relevant_above"]
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch) / "plain.toml").write_text(tomlkit.dumps(tables))
        return forerun.pipeline(file)


def main(folder):
    report, plain = forerun.pipeline(folder), read_plainly(folder)
    print("| Scenario | Power, MW | Precision | Recall | Useful samples/kJ | Read plainly |\n|---|---|---|---|---|---|")
    for name, theirs in upstream_results(folder).items():
        ours = report[name]
        useful, other = (1e3 * each[name].costs["useful_samples_per_j"].value for each in (report, plain))
        print(
            f"| {name} | {ours.costs['power_w'].value / 1e6:#.4g} ({theirs['power_w'] / 1e6:#.4g}) "
            f"| {ours.precision:.3f} ({theirs['precision']:.3f}) | {ours.recall:.3f} ({theirs['recall']:.3f}) "
            f"| {useful:#.3g} ({1e3 * theirs['useful_samples_per_j']:#.3g}) | {other:#.3g} |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
