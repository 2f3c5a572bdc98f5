"""Two small tables of fine-tuning Llama models: optimum-benchmark's and torchtune's."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from forerun._util.progress import Progress
from forerun.data.dataset import Dataset
from forerun.data.importers import optimum_benchmark, torchtune
from forerun.data.importers.rebuild import Line, add_rebuilt
from forerun.data.measurement import Rebuild
from forerun.data.sources import find_source
from forerun.errors import ForerunError

_REPORT_FOLDERS = ("examples/training-llamas/artifacts", "optimum-benchmark")


def import_finetune_tables(folder: Path, dataset: Dataset, progress: Progress) -> int:
    """Add the rows of whichever tables the folder has, and return how many were new."""
    lines = list(_read_folder(folder))
    if not lines:
        raise ForerunError(
            f"{folder} has no {_REPORT_FOLDERS[0]} and no torchtune/recipes.csv. Give a clone of optimum-benchmark."
        )
    return add_rebuilt(lines, dataset, progress)


def _read_folder(folder: Path) -> Iterator[Line]:
    configs = find_source("finetune-tables").configs
    for line in _read_tables(folder):
        name = line.row.model.removeprefix("hf:")
        row = replace(line.row, group=name.rpartition("/")[2].lower().removesuffix("-hf"))
        if name not in configs and row.has_outcome:
            row = replace(row, rebuild=Rebuild.UNKNOWN_MODEL, note=f"the sizes of {name} are not known")
        yield Line(row, config=configs.get(name))


def _read_tables(folder: Path) -> Iterator[Line]:
    for place in _REPORT_FOLDERS:
        for file in sorted((folder / place).glob("*/full_report.csv")):
            yield from optimum_benchmark.read_report(file)
    if (file := folder / "torchtune" / "recipes.csv").is_file():
        yield from torchtune.read_recipes(file)
    if (file := folder / "torchtune" / "techniques.csv").is_file():
        yield from torchtune.read_techniques(file)
