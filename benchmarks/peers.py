"""Scores the predictions that NeuSight's authors stored, on `unseen-gpu`. They are the task's references.

forerun data import neusight --from DIR
python benchmarks/peers.py DIR
"""

import json
import sys
from pathlib import Path

import numpy as np

from forerun.data.importers.archives import unpacked
from forerun.data.importers.neusight import ROOT, read_label
from forerun.eval.labels import labels_of
from forerun.eval.predictions import Predictions
from forerun.eval.scoring import score
from forerun.eval.task import find_task

FOLDERS = {"NeuSight": "neusight", "Roofline": "roofline", "Li et al.": "micro", "Habitat": "habitat"}


def peer_scores(folder):
    task, scores = find_task("unseen-gpu"), {}
    labels = labels_of(task)
    with unpacked(folder) as clone:
        root = clone / ROOT
        files = {read_label(file, root).row.sample_id: file for file in root.glob("label/*/*.json")}
        tested = [files[sample_id] for sample_id in task.test.sample_id]
        for name, peer in FOLDERS.items():
            stored = (root / "results" / "prediction" / file.parent.name / peer / file.name for file in tested)
            latencies_ms = np.array([json.loads(file.read_bytes())["e2e_latency"] for file in stored])
            scores[name] = score(task, labels, Predictions({"latency_ms": latencies_ms}))
    return scores


if __name__ == "__main__":
    for name, scores in peer_scores(Path(sys.argv[1])).items():
        by_device = ", ".join(f"{device} {each.headline:.1f}" for device, each in scores.by_device.items())
        print(
            f"{name}: MAPE {scores.headline:.2f}% ({scores.interval[0]:.1f} to {scores.interval[1]:.1f}); {by_device}"
        )
