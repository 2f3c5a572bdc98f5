"""The tables that `forerun predict --table` prints: one for each kind of answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from forerun._util.text import align_columns, in_binary_units, significant
from forerun.data.costs import CAPACITY, COST_SPECS, HOURS, JOB_PRICE, TPOT, TTFT
from forerun.results.fpga import DesignPrediction
from forerun.results.generation import GenerationPrediction
from forerun.results.load import LoadPrediction
from forerun.results.mlir import ProgramPrediction
from forerun.results.prediction import Prediction

_LATENCY_HEADER = ("Latency ms", "90% interval", "Basis")
_FIT_HEADER = ("Memory", "Fit", "Cost")
_DESIGN_COSTS = ("lut", "ff", "dsp", "bram", "cycles", "interval_cycles")
_LOAD_COSTS = (TTFT, TPOT, CAPACITY)
_PROGRAM_COSTS = ("instructions", "spills")


@dataclass(frozen=True)
class _Layout:
    header: tuple[str, ...]  # without the last column, which is for notes
    right: Sequence[int]  # the columns that are aligned to the right
    cells: Callable[[Any], list[str]]


class AnswerTables:
    """Collects answers as rows, each in the table for its kind."""

    def __init__(self) -> None:
        self._rows: dict[type, list[list[str]]] = {kind: [] for kind in _LAYOUTS}
        self._latest: type = Prediction

    def add(self, answer: Prediction, marks: str) -> None:
        """Add an answer's row. `marks` point to its footnotes."""
        kind = next(kind for kind in type(answer).__mro__ if kind in _LAYOUTS)
        self._rows[kind].append([*_LAYOUTS[kind].cells(answer), marks])
        if kind is not DesignPrediction:
            self._latest = kind

    def add_failure(self, marks: str) -> None:
        """Add a row that has no answer, after the latest one that is no FPGA design."""
        blanks = [""] * (len(_LAYOUTS[self._latest].header) - 1)
        self._rows[self._latest].append(["failed", *blanks, marks])

    def sections(self) -> list[list[str]]:
        """Return the lines of each table that has a row."""
        return [_lines(_LAYOUTS[kind], rows) for kind, rows in self._rows.items() if rows]


def _lines(layout: _Layout, rows: list[list[str]]) -> list[str]:
    table = [[*layout.header, "Notes"], *rows]
    if layout.header[-1] == "Cost" and not any(row[-2] for row in rows):  # no row has a price
        table = [[*row[:-2], row[-1]] for row in table]
    return align_columns(table, layout.right)


def _latency_cells(answer: Prediction) -> list[str]:
    latency = answer.costs.get("latency_ms")
    if latency is None:
        return ["", "", ""]
    return [significant(latency.value), f"{significant(latency.low)} to {significant(latency.high)}", latency.basis]


def _fit_cells(answer: Prediction) -> list[str]:
    memory = answer.costs.get("memory_bytes")
    price = ""
    if answer.price:
        name, cost = list(answer.price.items())[-1]  # tokens, if there are any
        price = f"{significant(cost.value)} a million {name.rpartition('_')[2]}"
    if hours := answer.costs.get(HOURS):
        total = answer.costs.get(JOB_PRICE)
        price = (f"{significant(total.value)} for " if total else "") + f"{significant(hours.value)} hours"
    return [in_binary_units(memory.value) if memory else "", answer.standing, price]


def _count_cells(answer: Prediction, names: tuple[str, ...]) -> list[str]:
    return [f"{answer.costs[name].value:,}" if name in answer.costs else "" for name in names]


def _step_cells(answer: Prediction) -> list[str]:
    settings = answer.settings
    question = [answer.workload.name, answer.place, settings["mode"], str(settings["batch"]), settings["precision"]]
    return [*question, *_latency_cells(answer), *_fit_cells(answer)]


def _generation_cells(answer: GenerationPrediction) -> list[str]:
    settings = answer.settings
    question = [answer.workload.name, answer.place, settings["runtime"], str(settings["batch"]), *answer.spans]
    precision = settings["precision"]
    if answer.weight_bits:
        precision += f", {answer.weight_bits}-bit"
    costs = answer.costs
    steps = [significant(costs[name].value) if name in costs else "" for name in ("prefill_ms", "decode_step_ms")]
    rate = answer.throughput.get("tokens_per_s")
    speeds = [*steps, significant(rate) if rate else ""]
    return [*question, precision, *speeds, *_latency_cells(answer), *_fit_cells(answer)]


def _load_cells(answer: LoadPrediction) -> list[str]:
    question = [answer.workload.name, answer.place, answer.load_name, *answer.spans, answer.precision_label]
    figures = [significant(answer.costs[name].value) if name in answer.costs else "" for name in _LOAD_COSTS]
    return [
        *question,
        *figures,
        significant(answer.throughput["tokens_per_s"]),
        *_latency_cells(answer),
        *_fit_cells(answer),
    ]


def _design_cells(answer: DesignPrediction) -> list[str]:
    settings = [str(answer.settings[name] or "") for name in ("runtime", "precision", "reuse")]
    return [answer.workload.name, answer.device, *settings, *_count_cells(answer, _DESIGN_COSTS), answer.verdict or ""]


def _program_cells(answer: ProgramPrediction) -> list[str]:
    question = [answer.workload.name, answer.device, answer.settings["target"]]
    return [*question, *_latency_cells(answer), *_count_cells(answer, _PROGRAM_COSTS)]


def _headings(costs: tuple[str, ...]) -> list[str]:
    return [COST_SPECS[name].heading for name in costs]


# In the order that the tables are printed. An answer of another class takes that of its nearest base.
_LAYOUTS: dict[type, _Layout] = {
    Prediction: _Layout(
        header=("Model", "Device", "Mode", "Batch", "Precision", *_LATENCY_HEADER, *_FIT_HEADER),
        right=(3, 5, 6, 8),
        cells=_step_cells,
    ),
    GenerationPrediction: _Layout(
        header=(
            *("Model", "Device", "Runtime", "Batch", "Prompt", "New", "Precision"),
            *("Prefill ms", "Decode ms", "Tokens/s", *_LATENCY_HEADER, *_FIT_HEADER),
        ),
        right=(3, 4, 5, 7, 8, 9, 10, 11, 13),
        cells=_generation_cells,
    ),
    LoadPrediction: _Layout(
        header=(
            *("Model", "Device", "Load", "Prompt", "New", "Precision"),
            *("TTFT ms", "TPOT ms", "Highest rate", "Tokens/s", *_LATENCY_HEADER, *_FIT_HEADER),
        ),
        right=(3, 4, 6, 7, 8, 9, 10, 11, 13),
        cells=_load_cells,
    ),
    DesignPrediction: _Layout(
        header=("Model", "Device", "Runtime", "Precision", "Reuse", *_headings(_DESIGN_COSTS), "Fit"),
        right=range(4, 11),
        cells=_design_cells,
    ),
    ProgramPrediction: _Layout(
        header=("Model", "Device", "Target", *_LATENCY_HEADER, *_headings(_PROGRAM_COSTS)),
        right=(3, 6, 7),
        cells=_program_cells,
    ),
}
