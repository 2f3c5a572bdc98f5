"""The command `forerun calibrate`."""

import shlex
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from forerun._util.text import align_columns, format_notes, printable, significant
from forerun.cli.console import JsonFlag, print_json, print_lines, progress_shown
from forerun.cli.options import option, with_settings
from forerun.errors import ForerunError

if TYPE_CHECKING:
    from forerun.api.calibration import CalibrationResult

_ROWS_SHOWN = 20
_LEAST_ROWS, _USUAL_ROWS, _MOST_ROWS = 3, 10, 50
_USUAL_MIN_TIME_S = 0.2  # a step's noise is then still well under what a calibration misses it by


@with_settings
def calibrate(
    device: Annotated[str, option("NAME|FILE", "As for predict, or any new name for a device with no data sheet.")],
    out: Annotated[Path | None, option("DIR", "Where the predictor goes.")] = None,
    table: Annotated[str | None, option("FILE", "Your measurements. Default: time steps on this machine.")] = None,
    suggest: Annotated[Path | None, option("FILE.csv", "Only write the steps worth timing, to fill in.")] = None,
    rows: Annotated[int | None, option("N", "How many steps to time or suggest. Default: 10.")] = None,
    min_time: Annotated[float | None, option("SECONDS", "The least time to sample a step for. Default: 0.2.")] = None,
    kind: Annotated[str | None, option("cpu|gpu", "Of a device with no data sheet. Default: cpu.")] = None,
    predictor: Annotated[str | None, option("NAME|DIR", "The one to adapt. Default: mlp.")] = None,
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Adapt the latency predictor to a device or stack, from a few measurements; memory and energy too."""
    if (out is None) == (suggest is None) or (suggest and table):
        raise ForerunError("Give --out DIR, with or without --table FILE; or give --suggest FILE.csv alone.")
    if table and rows is not None:
        raise ForerunError("Every row of a table is used. Leave out --rows.")
    if (table or suggest) and min_time is not None:
        raise ForerunError("Nothing is timed with --table or --suggest. Leave out --min-time.")
    min_time = _USUAL_MIN_TIME_S if min_time is None else min_time
    rows = _USUAL_ROWS if rows is None else rows
    if not _LEAST_ROWS <= rows <= _MOST_ROWS:
        raise ForerunError(f"--rows is {rows}. Give a number from {_LEAST_ROWS} to {_MOST_ROWS}.")
    from forerun.api.calibration import Calibrator
    from forerun.models.storage import flag_for

    result = None
    with progress_shown("Calibrating") as progress, redirect_stdout(sys.stderr):
        calibrator = Calibrator(device, kind, predictor, settings, progress)
        try:
            if suggest:
                count = calibrator.suggest(rows, suggest)
            elif out:
                result = calibrator.from_table(table, out) if table else calibrator.on_the_spot(rows, out, min_time)
        except ForerunError as error:  # the rows that were left out may be its cause
            raise ForerunError(" ".join([str(error), *calibrator.notes[:3]])) from error
    notes = calibrator.notes
    if as_json:
        print_json((_record(result) if result else {"suggested": count}) | {"warnings": notes})
        return
    if result and out:
        closing = f"Saved to {out}. Use it with --device {shlex.quote(device)} --predictor {flag_for(out)}"
    else:
        closing = f"Wrote {count} steps to {suggest}. Time them, fill in latency_ms, and give the file as --table."
    print_lines(
        [
            *(_describe(result) if result else []),
            *([*format_notes("Notes", notes), ""] if notes else []),
            printable(closing),
        ]
    )


def _record(result: "CalibrationResult") -> dict[str, Any]:
    rows: list[dict[str, Any]] = [
        row._asdict() | ({} if result.had_prediction else {"before_ms": None}) for row in result.rows
    ]
    errors = {
        when: rows[0][key] and 100 * statistics.mean(abs(row[key] / row["measured_ms"] - 1) for row in rows)
        for when, key in (("before", "before_ms"), ("after", "after_ms"))
    }
    others = {cost: checked._asdict() for cost, checked in result.other_costs.items()}
    return {"device": result.device, "mape_percent": errors, "rows": rows, "other_costs": others}


def _describe(result: "CalibrationResult") -> list[str]:
    record = _record(result)
    lines = [["Model", "Batch" if result.rows[0].batch else "", "Measured ms", "Before", "After"]]
    for row in record["rows"][:_ROWS_SHOWN]:
        errors = (f"{row[key] / row['measured_ms'] - 1:+.0%}" if row[key] else "" for key in ("before_ms", "after_ms"))
        lines.append([row["model"], str(row["batch"] or ""), significant(row["measured_ms"]), *errors])
    means = ("" if error is None else f"{error:.1f}%" for error in record["mape_percent"].values())
    lines.append([f"Mean error of {len(result.rows):,} rows", "", "", *means])
    for cost, (count, *percents) in result.other_costs.items():
        lines.append(
            [f"{cost}, {count:,} rows", "", "", *("" if each is None else f"{each:.1f}%" for each in percents)]
        )
    heading = printable(f"{result.device}: errors before calibration, and after it with each row left out in turn")
    return [heading, "", *align_columns(lines, right=(1, 2, 3, 4), indent="  "), ""]
