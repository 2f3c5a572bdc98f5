"""`forerun train`."""

import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forerun._text import aligned, noted, printable
from forerun.cli.console import JsonFlag, print_json, print_lines, progress_shown
from forerun.cli.options import KIND_HELP, TABLE_DEVICE_HELP, option
from forerun.errors import ForerunError

if TYPE_CHECKING:
    from forerun.models.card import Card
    from forerun.train.tuning import Tuning

_MOST_TRIALS = 10_000
_INTERRUPTED = 130


def train(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the predictor goes.")],
    recipe: Annotated[str | None, typer.Argument(help="A TOML recipe, or the name of a shipped one, like mlp.")] = None,
    table: Annotated[str | None, option("FILE", "Your measurements, in place of a recipe.")] = None,
    family: Annotated[
        str | None, option("NAME", "With --table: mlp (default), trees, forest, gnn, transformer, or a baseline.")
    ] = None,
    cost: Annotated[list[str] | None, option("NAME", "With --table; repeatable. Default: all that it has.")] = None,
    device: Annotated[str | None, option("NAME|FILE", TABLE_DEVICE_HELP)] = None,
    kind: Annotated[str | None, option("cpu|gpu", KIND_HELP)] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=2**31, help="Default: the recipe's, or 0.")
    ] = None,
    split: Annotated[str | None, option("grouped|random", "Default: grouped, by model family.")] = None,
    tune: Annotated[
        int, typer.Option(metavar="N", min=0, max=_MOST_TRIALS, help="First search the options, in N trials.")
    ] = 0,
    executor: Annotated[str, option("local|ray", "Where trials run. Default: local.")] = "local",
    no_test: Annotated[bool, typer.Option("--no-test", help="Leave the test split unscored, to iterate.")] = False,
    no_track: Annotated[bool, typer.Option("--no-track", help="Do not record the run in MLflow.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a predictor from a recipe, or from a table of measurements. Running it again goes on where it stopped."""
    if (recipe is None) == (table is None):
        raise ForerunError("Give either a RECIPE or --table FILE, like: forerun train --table rows.csv --out mine")
    if recipe is not None and (family or cost or device or kind):
        raise ForerunError("A recipe names its own family and data. Leave out --family, --cost, --device and --kind.")
    if executor != "local" and not tune:
        raise ForerunError("--executor runs the trials of --tune. Add --tune N, or leave it out.")
    from forerun._tables import recipe_of_table
    from forerun.models.storage import flag_for
    from forerun.train import pipeline, tracking
    from forerun.train.recipe import Recipe, read_recipe

    started_s, notes = time.time(), list[str]()
    chosen = read_recipe(recipe) if recipe is not None else Recipe(family=family or "mlp", costs=tuple(cost or ()))
    chosen = replace(chosen, seed=chosen.seed if seed is None else seed, split=split or chosen.split)
    run = pipeline.Run(not no_test, tune, executor)
    pipeline.require_possible(chosen, out, run)
    try:
        with progress_shown("Reading the data") as progress, redirect_stdout(sys.stderr):
            if table is None:
                outcome = pipeline.train_predictor(chosen, out, progress, run)
            else:
                with recipe_of_table(table, chosen, bool(cost), device, kind, progress) as (chosen, notes):
                    outcome = pipeline.train_predictor(chosen, out, progress, run)
            notes += outcome.notes + ([] if no_track else [tracking.track(outcome, out, started_s)])
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    if as_json:
        card = outcome.card.to_dict()
        card["provenance"] = {key: value for key, value in card["provenance"].items() if key != "seen"}
        print_json(
            {key: card[key] for key in ("name", "family", "metrics", "regimes", "provenance")} | {"warnings": notes}
        )
        return
    sections = [_tuned(outcome.tuning), _validation(outcome.card, chosen.costs), _test(outcome.card, out)]
    sections += [noted("Notes", notes) if notes else []]
    closing = printable(f"Saved to {out}. Use it with --predictor {flag_for(out)}")
    print_lines([*(line for section in sections if section for line in (*section, "")), closing])


def _tuned(tuning: "Tuning | None") -> list[str]:
    if tuning is None:
        return []
    errors, first = tuning.errors_percent, tuning.first_percent
    counts = f"{len(errors)} trials: {errors.count(None)} pruned" + f", {tuning.resumed} from before" * bool(
        tuning.resumed
    )
    gain = f"The best has a validation MAPE of {tuning.best_percent:.1f}%"
    gain += f", against {first:.1f}% untuned." if first is not None else "."
    return noted(
        f"Tuned in {counts}", [gain, ", ".join(f"{key} = {value}" for key, value in vars(tuning.options).items())]
    )


def _validation(card: "Card", costs: tuple[str, ...]) -> list[str]:
    rows = [["Cost", "Device", "Stack", "Mode", "Runtime", "Precision", "Rows", "MAPE", "90% interval"]]
    for cost in (costs[0], *card.other_costs):
        about = card.about(cost)
        named = [([r.device, r.stack, r.mode, r.runtime, r.precision], r.errors, r.own_rows) for r in about.regimes]
        named += [(_new_device(*key.split()), found, None) for key, found in about.unseen_device.items()]
        for names, errors, own_rows in named:
            count = errors.rows if own_rows is None else own_rows
            mape = f"{errors.mape_percent:.1f}%" if count else ""
            rows.append([cost, *names, f"{count:,}", mape, f"x{errors.low:.2f} to x{errors.high:.2f}"])
    return ["Errors on the validation folds, which set the intervals", *aligned(rows, (6, 7), "  ")]


def _new_device(kind: str, *run: str) -> list[str]:
    """A mode, where there is one, comes before a runtime and a precision."""
    mode, rest = (run[0], run[1:]) if len(run) % 2 else ("", run)
    return [f"a new {kind.upper()}", "", mode, *(rest or ("", ""))]


def _test(card: "Card", out: Path) -> list[str]:
    from forerun.train import parity
    from forerun.train.fitters import BASELINES
    from forerun.train.scoring import OWN

    if not card.metrics:
        return []
    rows = [["Cost", "Rows", "This predictor", "In its interval", "FLOPs", "Roofline", "Look-up table"]]
    for cost, found in card.metrics.items():
        own, *others = (f"{found[who]['mape_percent']:,.1f}%" for who in (OWN, *BASELINES))
        rows.append([cost, f"{found['rows']:,}", own, f"{found[OWN]['coverage_percent']:.0f}%", *others])
    count = len(card.provenance["test_groups"])
    what = (
        "a random test split"
        if "split" in card.provenance["recipe"]
        else f"{count:,} test famil{'ies' if count > 1 else 'y'}"
    )
    heading = f"MAPE on {what}, beside the baselines'"
    return [heading, *aligned(rows, range(1, 7), "  "), printable(f"  The parity plot is {out / parity.FILE}")]
