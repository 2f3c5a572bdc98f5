"""What the two readers of aiconfigurator's `silicon_sample.csv` share."""

import csv
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.workloads.frontends.huggingface.config import read_config

SAMPLE = "systems/silicon_sample.csv"
GPUS_IN_A_MACHINE = 8
VERSION_ASSUMED = "the engine's version is assumed"
MAY_DRAFT = "the model can draft tokens, and the source does not say whether it did"

_ROOTS = (".", "aiconfigurator_core", "aic-core/src/aiconfigurator_core")
# Labels for lines that give no release: what was current in October 2025, when most of them were measured.
_UNSTATED_VERSIONS = {"vllm": "0.10", "sglang": "0.5", "trtllm": "1.1"}
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def package_root(folder: Path, holding: str) -> Path:
    """Return the package's folder, from that folder, its parent or a clone."""
    root = next((folder / place for place in _ROOTS if (folder / place / holding).exists()), None)
    if root is None:
        raise ForerunError(f"{folder} has no aiconfigurator_core/{holding}. Give the package's folder, or a clone.")
    return root


def model_configs(root: Path) -> dict[str, dict[str, Any]]:
    """Return the package's Hugging Face configs by repository."""
    paths = sorted(root.glob("model_configs/*_config.json"))
    return {path.name.removesuffix("_config.json").replace("--", "/"): read_config(path) for path in paths}


def aggregated_lines(root: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield, with their numbers, the lines of servers that prefill and decode on the same GPUs."""
    with (root / SAMPLE).open(newline="", encoding="utf-8", errors="replace") as stream:
        for number, line in enumerate(csv.DictReader(stream, restval=""), 2):
            if line.get("mode") == "agg":
                yield number, line


def stack_in(line: Mapping[str, str]) -> tuple[str, bool]:
    """Return a line's stack, and whether the line states its version."""
    release = re.match(r"\d+\.\d+\.\d+", line["backend_version"])
    return f"{line['backend']}-{release[0] if release else _UNSTATED_VERSIONS[line['backend']]}", bool(release)


def count_in(line: Mapping[str, str], column: str) -> int:
    """Return a whole number, which is 1 for an empty cell."""
    if not math.isfinite(count := float(line[column] or 1)):
        raise ValueError(f"{column} is {count}")
    return int(count)


def time_ms_in(line: Mapping[str, str], column: str, what: str) -> float:
    """Return a measured time. `what` names it in an error."""
    if not 0 < (time_ms := float(line[column])) < math.inf:
        raise ValueError(f"{what} is {time_ms}")
    return time_ms


def can_draft(config: Mapping[str, Any]) -> bool:
    """Whether the model has layers for speculative decoding."""
    return any(config.get("text_config", config).get(key) for key in _DRAFT_LAYERS)
