"""The command `forerun train`."""

import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from forerun._util.text import align_columns, format_notes, printable
from forerun.cli.console import JsonFlag, print_json, print_sections, progress_shown
from forerun.cli.options import KIND_HELP, TABLE_DEVICE_HELP, GroupByOption, IgnoreOption, TargetOption, option
from forerun.cli.signatures import Argument, Option
from forerun.errors import ForerunError

if TYPE_CHECKING:
    from forerun.models.core.card import Card
    from forerun.train.tuning import Tuning

_MOST_TRIALS = 10_000
_INTERRUPTED = 130
_TITLES = {"mfu": "MFU", "flops": "FLOPs", "lut": "Look-up table"}


def train(
    out: Annotated[Path, Option(metavar="DIR", help="Where the predictor goes.")],
    recipe: Annotated[str | None, Argument(help="A TOML recipe, or the name of a shipped one, like mlp.")] = None,
    table: Annotated[str | None, option("FILE", "Your measurements, in place of a recipe.")] = None,
    family: Annotated[
        str | None,
        option(
            "NAME",
            "With --table: mlp (default), trees, forest, gnn, transformer, training (for jobs), or a baseline. "
            "With --target: attention (default), trees, forest, or transformer for traces.",
        ),
    ] = None,
    cost: Annotated[list[str] | None, option("NAME", "With --table; repeatable. Default: all that it has.")] = None,
    device: Annotated[str | None, option("NAME|FILE", TABLE_DEVICE_HELP)] = None,
    kind: Annotated[str | None, option("cpu|gpu", KIND_HELP)] = None,
    target: TargetOption = None,
    group_by: GroupByOption = None,
    ignore: IgnoreOption = None,
    feature_group: Annotated[
        list[str] | None, option("NAME=COLUMNS", "With --target, like cpu=cores,clock*. Default: by prefix.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, max=2**31, help="Default: the recipe's, or 0.")] = None,
    split: Annotated[str | None, option("grouped|random", "Default: grouped, by model family.")] = None,
    tune: Annotated[
        int, Option(metavar="N", min=0, max=_MOST_TRIALS, help="First search the options, in N trials.")
    ] = 0,
    executor: Annotated[str, option("local|ray", "Where trials run. Default: local.")] = "local",
    no_test: Annotated[bool, Option("--no-test", help="Leave the test split unscored, to iterate.")] = False,
    no_track: Annotated[bool, Option("--no-track", help="Do not record the run in MLflow.")] = False,
    replaces: Annotated[bool, Option("--replace", help="Overwrite another predictor in --out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a predictor from a recipe, or from a table of measurements. Running it again goes on where it stopped."""
    if (recipe is None) == (table is None):
        raise ForerunError("Give either a RECIPE or --table FILE, like: forerun train --table rows.csv --out mine")
    if recipe is not None and (family or cost or device or kind):
        raise ForerunError("A recipe names its own family and data. Leave out --family, --cost, --device and --kind.")
    if target is None and (group_by or ignore or feature_group):
        raise ForerunError("--group-by, --ignore and --feature-group are for a table of features. Add --target COLUMN.")
    if target is not None and (recipe or cost or device or kind or not target):
        raise ForerunError("--target names a column of --table. Give it no RECIPE, --cost, --device or --kind.")
    if executor != "local" and not tune:
        raise ForerunError("--executor runs the trials of --tune. Add --tune N, or leave it out.")
    from forerun.api.table_import import feature_recipe, features_recipe, table_recipe
    from forerun.data.part_paths import table_name
    from forerun.models.storage import flag_for
    from forerun.train import pipeline, tracking
    from forerun.train.recipe import Recipe, read_recipe

    notes: list[str] = []
    if target:
        chosen = feature_recipe(family, target, feature_group or ())
    elif recipe is not None:
        chosen = read_recipe(recipe)
    else:
        chosen = Recipe(family=family or "mlp", costs=tuple(cost or ()))
    chosen = replace(chosen, seed=chosen.seed if seed is None else seed, split=split or chosen.split)
    if table is not None:
        chosen = replace(chosen, name=table_name(table))
    run = pipeline.Run(not no_test, tune, executor, keeps_others=not replaces)
    pipeline.require_possible(chosen, out, run)
    try:
        with (
            nullcontext() if no_track else tracking.Tracker() as tracker,
            progress_shown("Reading the data") as progress,
            redirect_stdout(sys.stderr),
        ):
            if table is None:
                result = pipeline.train_predictor(chosen, out, progress, run)
            else:
                with (
                    features_recipe(table, chosen, group_by, ignore or ())
                    if target
                    else table_recipe(table, chosen, bool(cost), device, kind, progress)
                ) as (chosen, notes):
                    result = pipeline.train_predictor(chosen, out, progress, run)
            notes += result.notes
            if tracker:
                notes.append(tracker.track(result, out))
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
        raise SystemExit(_INTERRUPTED) from None
    if as_json:
        card = result.card.to_dict()
        card["provenance"] = {key: value for key, value in card["provenance"].items() if key != "seen"}
        record = {key: card[key] for key in ("name", "family", "metrics", "regimes", "provenance")}
        if chosen.target:
            record |= {"validation": card["fitted"]["validation"], "features": _by_group(result.card)}
        print_json(record | {"warnings": notes})
        return
    checked = _tabular_card_lines(result.card) if chosen.target else _validation(result.card, chosen.costs)
    sections = [_tuned(result.tuning), checked, _test(result.card, out)]
    sections += [format_notes("Notes", notes) if notes else []]
    closing = printable(f"Saved to {out}. Use it with --predictor {flag_for(out)}")
    print_sections([*sections, [closing]])


def _tuned(tuning: "Tuning | None") -> list[str]:
    if tuning is None:
        return []
    errors = tuning.errors_percent
    first = tuning.first_percent
    counts = f"{len(errors)} trials: {errors.count(None)} pruned"
    if tuning.resumed:
        counts += f", {tuning.resumed} from before"
    gain = f"The best has a validation MAPE of {tuning.best_percent:.1f}%"
    gain += f", against {first:.1f}% untuned." if first is not None else "."
    return format_notes(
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
    return ["Errors on the validation folds, which set the intervals", *align_columns(rows, (6, 7), "  ")]


def _by_group(card: "Card") -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for column in card.fitted["columns"]:
        if column["name"] in card.features:
            groups.setdefault(column["group"], []).append(column["name"])
    return groups


def _tabular_card_lines(card: "Card") -> list[str]:
    found = card.fitted["validation"]
    groups = _by_group(card).items()
    errors = f"MAE {found['mae']:,.4g}"
    if card.fitted["target"]["low"] > 0:
        errors += f", MAPE {found['mape_percent']:.1f}%"
    listed = [f"{group}: {', '.join(name.removeprefix(f'{group}.') for name in names)}" for group, names in groups]
    closing = f"On the validation folds, which set the interval: {errors}, over {found['rows']:,} rows"
    return [*format_notes("Features, by group", listed), "", closing]


def _new_device(kind: str, *run: str) -> list[str]:
    """A mode, where there is one, comes before a runtime and a precision."""
    mode, rest = (run[0], run[1:]) if len(run) % 2 else ("", run)
    return [f"a new {kind.upper()}", "", mode, *(rest or ("", ""))]


def _test(card: "Card", out: Path) -> list[str]:
    from forerun.data.costs import RELATIVE_PERFORMANCE
    from forerun.train import parity
    from forerun.train.scoring import OWN

    if not card.metrics:
        return []
    first = next(iter(card.metrics.values()))
    baselines = [name for name in first if name not in ("rows", OWN)]
    is_mape = "mape_percent" in first[OWN] and RELATIVE_PERFORMANCE not in card.metrics
    rows = [["Cost", "Rows", "This predictor", "In its interval", *(_TITLES.get(n, n.title()) for n in baselines)]]
    for cost, found in card.metrics.items():
        errors = (found[who] for who in (OWN, *baselines))
        own, *others = (f"{each['mape_percent']:,.1f}%" if is_mape else f"{each['mae']:,.4g}" for each in errors)
        rows.append([cost, f"{found['rows']:,}", own, f"{found[OWN]['coverage_percent']:.0f}%", *others])
    count = len(card.provenance["test_groups"])
    singular, plural = ("group", "groups") if card.reads_features else ("family", "families")
    groups = plural if count > 1 else singular
    what = "a random test split" if "split" in card.provenance["recipe"] else f"{count:,} test {groups}"
    heading = f"{'MAPE' if is_mape else 'MAE'} on {what}, beside the baselines'"
    if card.fitted.get("prior"):
        heading += ", which correct the same prior"
    return [heading, *align_columns(rows, range(1, 7), "  "), printable(f"  The parity plot is {out / parity.FILE}")]
