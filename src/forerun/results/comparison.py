"""One model's answers on several devices, ranked, and their forms as JSON, text and HTML."""

import html
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from forerun._util.text import align_columns, format_notes, in_binary_units, printable, significant
from forerun.data.costs import CAPACITY, COST_SPECS, HOURS, JOB_PRICE, TPOT, TTFT
from forerun.errors import ForerunError
from forerun.results.comparison_plot import save_plot
from forerun.results.load import LoadPrediction
from forerun.results.prediction import Prediction
from forerun.results.ranking import Entry, merit, point_name, throughput_unit
from forerun.workloads.core.settings import SETTING_SPECS

_MARKS = {"extrapolated": "*", "analytical": "^"}
_LEGEND = {
    "~": "~ The interval overlaps that of the row above, so their order is not sure.",
    "*": "* Extrapolated: outside what was measured. `forerun predict` says why.",
    "^": "^ Analytical: no measurement backs it.",
}
_SUPERLATIVES = {"throughput": "Highest throughput", "energy": "Least energy", "cost": "Lowest cost"}
_MOST_NAMED = 4
_FURTHER_COSTS = (HOURS, JOB_PRICE, TTFT, TPOT, CAPACITY)  # each has a column if any answer has it
_MODES = {"infer": "inference", "train": "training step", "generate": "generation"}


@dataclass(frozen=True)
class SharedPrice:
    """One hourly price that was given for several devices."""

    per_hour: float
    devices: tuple[str, ...]

    def __str__(self) -> str:
        *first, last = self.devices
        names = f"{', '.join(first)} and {last}" if len(self.devices) <= _MOST_NAMED else f"{len(self.devices)} devices"
        return f"One price, {self.per_hour:g} an hour, is used for {names}, so their costs differ only by speed."


@dataclass(frozen=True, repr=False)
class Comparison:
    """One model on several devices. `rows` go through the points of the sweep, each with its best device first."""

    rows: tuple[Entry, ...]
    rank_by: str
    shared_price: SharedPrice | None = None

    @property
    def best(self) -> Entry | None:
        """The best row of the whole sweep; None if no row has a rank."""
        return min((row for row in self.rows if row.rank), key=lambda row: merit(row, self.rank_by), default=None)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warnings that hold for every device at some point. Each row's prediction has its own too."""
        shared = (warning for rows in self.points() for warning in _shared(rows, "warnings"))
        return tuple(dict.fromkeys((*self._ranking_warnings(), *shared)))

    @property
    def title(self) -> str:
        """The question, in one line."""
        first = self._answers()[0]
        settings = first.settings
        precisions = " or ".join(self._devices_by_precision())
        how = f"{_MODES[settings['mode']]}, {precisions}"
        if settings["runtime"] != SETTING_SPECS["runtime"].default:
            how = f"{settings['runtime']} {how}"
        if first.device_count > 1:
            how += f", on {first.device_count} GPUs"
        if isinstance(first, LoadPrediction):
            how += f", {first.load_name}"
        if settings["clock_mhz"]:
            how += f", at {settings['clock_mhz']:,} MHz"
        proviso = " at a shared price" if self.rank_by == "cost" and self.shared_price else ""
        return f"{first.workload.name}: {how}, ranked by {self.rank_by}{proviso}"

    @property
    def unit(self) -> str:
        """What throughput, energy and cost count: "token" or "sample"."""
        return throughput_unit(self._answers()[0])

    def points(self) -> list[list[Entry]]:
        """Return the rows of each point of the sweep."""
        return [list(rows) for _, rows in groupby(self.rows, lambda row: row.asked)]

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        rows = [row.to_dict() for row in self.rows]
        shared = self.shared_price
        price = shared and asdict(shared) | {"devices": list(shared.devices)}
        return {"rank_by": self.rank_by, "shared_price": price, "rows": rows, "warnings": list(self.warnings)}

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draw the devices side by side, or along the sweep, in a .png, .svg or .pdf file."""
        if not any(row.may_fit and row.measures for row in self.rows):
            raise ForerunError(
                "There is nothing to draw, since the model fits on none of the devices. Leave out --plot."
            )
        save_plot(file, self.title, self.points(), self.headings(), note=str(self.shared_price or ""))

    def __repr__(self) -> str:
        lines = [printable(self.title)]
        for heading, rows, reasons in self._tables():
            table = align_columns(rows, (0, *range(3, len(rows[0]))), "  ") if len(rows) > 1 else []
            lines += ["", heading, *table, *(f"  {printable(reason)}" for reason in reasons)]
        lines += ["", *map(printable, self._footer())]
        for heading, notes in self._notes():
            lines += ["", *format_notes(heading, notes)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def each_in(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        parts = [f"<p>{each_in('b', [self.title])}</p>"]
        for heading, (header, *rows), reasons in self._tables():
            body = "".join(f"<tr>{each_in('td', row)}</tr>" for row in rows)
            table = f"<table><tr>{each_in('th', header)}</tr>{body}</table>" if rows else ""
            parts += [each_in("p", [heading]), table, each_in("div", reasons)]
        parts.append(each_in("div", self._footer()))
        parts += [f"<p><b>{heading}</b></p><ul>{each_in('li', notes)}</ul>" for heading, notes in self._notes()]
        return "".join(parts)

    def headings(self) -> dict[str, tuple[str, float]]:
        """Return, for each measure that any row has, its heading and the factor that gives the heading's unit."""
        unit = self.unit
        measures = [row.measures for row in self.rows]
        is_small = any(each["energy"].value < 0.1 for each in measures if "energy" in each)
        headings = {
            "latency": ("Latency, ms", 1.0),
            "throughput": (f"{unit.capitalize()}s/s", 1.0),
            "energy": (f"Energy, mJ/{unit}", 1e3) if is_small else (f"Energy, J/{unit}", 1.0),
            "cost": (f"Cost/M {unit}s", 1.0),
        }
        return {name: heading for name, heading in headings.items() if any(name in each for each in measures)}

    def _ranking_warnings(self) -> Iterator[str]:
        if self.shared_price:
            example = f"--price-per-hour {shlex.quote(f'{self.shared_price.devices[0]}=PRICE')}"
            yield f"{self.shared_price} To see which is cheapest, give each its own, like {example}."
        unsure = (row.device for row in self.rows if row.rank and row.prediction and row.prediction.fits is None)
        if names := ", ".join(dict.fromkeys(unsure)):
            yield f"Whether the model fits {names} cannot be told. The ranking assumes that it does."

    def _devices_by_precision(self) -> dict[str, list[str]]:
        devices: dict[str, list[str]] = {}
        for answer in self._answers():
            devices.setdefault(answer.precision_label, []).append(answer.device)
        return {label: list(dict.fromkeys(names)) for label, names in devices.items()}

    def _answers(self) -> list[Prediction]:
        return [row.prediction for row in self.rows if row.prediction]

    def _tables(self) -> Iterator[tuple[str, list[list[str]], list[str]]]:
        """For each point: its heading, its cells, and why some devices have none."""
        headings = self.headings()
        totals = [name for name in _FURTHER_COSTS if any(name in answer.costs for answer in self._answers())]
        header = ["", "Device", "Fit", "Memory", *(heading for heading, _ in headings.values())]
        header += [", ".join(filter(None, (COST_SPECS[name].heading, COST_SPECS[name].unit))) for name in totals]
        for rows in self.points():
            cells = [header]
            for row in rows:
                if answer := row.prediction:
                    shown = answer.costs if row.may_fit else {}
                    if answer.standing == "overloaded":
                        shown = {CAPACITY: answer.costs[CAPACITY]}
                    of_job = [significant(shown[name].value) if name in shown else "" for name in totals]
                    cells.append(_cells(row, answer, headings, self.rank_by) + of_job)
            yield point_name(rows).capitalize(), cells, list(_reasons(rows))

    def _footer(self) -> list[str]:
        lines = []
        shown = [row for row in self.rows if row.may_fit]
        precisions = self._devices_by_precision()
        if len(precisions) > 1:
            lines += [f"In {label}: {', '.join(names)}." for label, names in precisions.items()]
        if len(self.points()) > 1 and self.rank_by in _SUPERLATIVES and (best := self.best):
            lines.append(f"{_SUPERLATIVES[self.rank_by]} of all: {best.device}, {point_name([best])}.")
        if not shown and any(answer.is_overloaded for answer in self._answers()):
            return [*lines, "None of them holds that rate. Add --replicas, or find it with `forerun fit --find rate`."]
        if not shown:
            return [*lines, "It fits on none of them. `forerun fit` says what would help."]
        marks = {_MARKS.get(cost.basis) for row in shown for cost in row.measures.values()}
        marks |= {"~" for row in shown if row.overlaps_previous}
        return [*lines, "In brackets: 90% intervals.", *(text for mark, text in _LEGEND.items() if mark in marks)]

    def _notes(self) -> list[tuple[str, Sequence[str]]]:
        sections = (("Assumptions", _shared(self.rows, "assumptions")), ("Warnings", self.warnings))
        return [(heading, notes) for heading, notes in sections if notes]


def _reasons(rows: Sequence[Entry]) -> Iterator[str]:
    """One line for all the devices whose errors differ only in starting with their own names."""
    alike: dict[str, list[Entry]] = {}
    for row in rows:
        if row.error:
            alike.setdefault(row.error.removeprefix(f"{row.device} "), []).append(row)
    for reason, (first, *others) in alike.items():
        names = ", ".join(row.device for row in (first, *others))
        if reason == first.error:
            yield f"{names}: {reason}"
        else:
            yield f"{names}: each {reason}" if others else first.error


def _shared(rows: Sequence[Entry], kind: str) -> list[str]:
    notes = [getattr(row.prediction, kind) for row in rows if row.prediction]
    return [note for first in notes[:1] for note in first if all(note in each for each in notes)]


def _cells(row: Entry, answer: Prediction, headings: Mapping[str, tuple[str, float]], rank_by: str) -> list[str]:
    """A step that does not fit has no time, so none is shown."""
    memory = answer.costs.get("memory_bytes")
    measures = row.measures if row.may_fit else {}
    mark = "~" if row.overlaps_previous else ""
    cells = [f"{mark}{row.rank or ''}", row.device, answer.standing or "not known"]
    cells.append(in_binary_units(memory.value) if memory else "")
    for name, (_, factor) in headings.items():
        if cost := measures.get(name):
            value, low, high = (significant(end * factor) for end in (cost.value, cost.low, cost.high))
            if name != "throughput" or name == rank_by:  # a throughput's interval is the latency's, turned over
                value += f" ({low}-{high})"
            cells.append(value + _MARKS.get(cost.basis, " "))
        else:
            cells.append("")
    return cells
