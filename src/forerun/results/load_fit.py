"""The answer of `fit` for a server: the highest load that keeps its budgets."""

from dataclasses import dataclass
from typing import Any

from forerun._util.text import format_notes, printable
from forerun.results.fit import Fit


@dataclass(frozen=True, kw_only=True, repr=False)
class LoadFit(Fit):
    """`setting` is "rate" or "concurrency", and `limited_by` is "budget", "capacity" or "memory".

    `largest_safe` keeps the budgets at the slow end of the interval too.
    """

    largest: Any = None
    largest_safe: Any = None
    checks: tuple[Any, ...] = ()  # of the budgets, at the load of `prediction`

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"budgets": [check.to_dict() for check in self.checks]}

    def _summary(self) -> list[str]:
        budgets = ["", *format_notes("Budgets", list(map(str, self.checks)))] if self.checks else []
        return [*super()._summary(), *budgets]

    def _findings(self) -> list[str]:
        place = printable(self.prediction.place)
        if self.limited_by == "memory":
            return [f"Not even one request fits {place}."]
        if self.largest is None:
            return [f"No load on {place} keeps the budgets. The nearest is below."]
        what = "keeps the budgets" if self.checks else "is held"
        if self.setting == "rate":
            lines = [f"The highest rate that {what} on {place} is {self.largest:g} requests a second."]
        else:
            lines = [f"The highest count of clients that {what} on {place} is {self.largest:,}."]
        if self.limited_by == "capacity":
            lines.append("That is all that the server runs, so more would only wait.")
        if self.largest_safe is None:
            lines.append("At the slow end of the interval, no load does.")
        elif self.largest_safe < self.largest:
            lines.append(f"At the slow end of the interval, it is {self.largest_safe:,g}. Plan on that.")
        return lines
