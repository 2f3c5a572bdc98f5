"""The commands under `forerun data`."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from forerun._util.text import align_columns, format_notes, printable
from forerun.cli.console import JsonFlag, print_json, print_lines, progress_shown
from forerun.cli.options import KIND_HELP, TABLE_DEVICE_HELP, GroupByOption, IgnoreOption, TargetOption, option
from forerun.cli.signatures import Argument, Group, Option
from forerun.errors import ForerunError

if TYPE_CHECKING:
    from forerun.data.summary import Summary

app = Group(help="Import, inspect, merge and export datasets of measurements.")

_EXAMPLES_SHOWN = 3


@app.command("import")
def import_(
    source: Annotated[
        str,
        Argument(help="A public source from `forerun data list`, your own table, or a folder of hls4ml projects."),
    ],
    origin: Annotated[
        str | None, Option("--from", metavar="DIR|URL", help="A clone or a mirror. Default: download it.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: under FORERUN_HOME.")] = None,
    device: Annotated[str | None, option("NAME|FILE", TABLE_DEVICE_HELP)] = None,
    kind: Annotated[str | None, option("cpu|gpu", KIND_HELP)] = None,
    assignments: Annotated[
        list[str] | None, option("NAME=VALUE", "The model or a setting of a table's rows that lack it.", "--set")
    ] = None,
    target: TargetOption = None,
    group_by: GroupByOption = None,
    ignore: IgnoreOption = None,
    replaces: Annotated[
        bool, Option("--replace", help="A table's readings that differ from stored ones are corrections.")
    ] = False,
    repeats: Annotated[bool, Option("--repeats", help="They are further measurements: keep both.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Import a public source, a table or hls4ml projects. Running it again adds new rows, and applies corrections."""
    from forerun._util.outputs import require_writable
    from forerun.data.dataset import Dataset
    from forerun.data.importers import import_source
    from forerun.data.importers.corrections import Differing
    from forerun.data.part_paths import dataset_folder, table_name
    from forerun.data.sources import own_name, public_sources
    from forerun.data.summary import summarise
    from forerun.data.vllm_results import result_files

    source = own_name(source)
    name = table_name(source)
    corrected = 0
    notes: list[str] = []
    # A folder of projects may hold the dataset that they were imported into.
    is_dataset = dataset_folder(source) not in (None, out and out.resolve())
    is_folder = source not in public_sources() and Path(source).is_dir() and not is_dataset
    is_folder = is_folder and not result_files(source)  # a folder of serving results is one table
    is_table = source not in public_sources() and not is_folder and (name != source or Path(source).exists())
    name = Path(source).resolve().name if is_folder else name
    if (origin and (is_table or is_folder)) or ((device or kind) and not is_table):
        raise ForerunError(
            "--from goes with a public source, and --device or --kind with a table. Leave out the other."
        )
    if (target is not None or group_by or ignore) and not (target and is_table and not (device or kind)):
        raise ForerunError(
            "--target, --group-by and --ignore go with a table, and no --device. Give it --target COLUMN."
        )
    if assignments and (target or not is_table):
        raise ForerunError("--set goes with a table of models, and no --target. Leave it out.")
    if (replaces and repeats) or ((replaces or repeats) and not is_table):
        raise ForerunError("--replace and --repeats go with a table, and not with each other. Leave one out.")
    differing = Differing.UNSAID
    if replaces:
        differing = Differing.CORRECTIONS
    elif repeats:
        differing = Differing.REPEATS
    if (is_table or is_folder) and not out and (name in public_sources() or not name.strip(".")):
        raise ForerunError(f"The name {name!r} is taken. Choose a folder with --out.")
    dataset = Dataset(out) if out else Dataset.named(name)
    require_writable(dataset.folder)
    with progress_shown(f"Reading {source}") as progress, redirect_stdout(sys.stderr):
        if target:
            from forerun.api.table_import import import_features

            added, corrected, notes = import_features(source, target, group_by, ignore or (), dataset, differing)
        elif is_table:
            from forerun.api.table_import import import_file

            added, corrected, notes = import_file(source, device, kind, dataset, progress, differing, assignments or ())
        elif is_folder:
            from forerun.data.importers.projects import import_projects

            added = import_projects(Path(source).resolve(), dataset, progress)
        else:
            added = import_source(source, origin, dataset, progress)
    if dataset.card() is None:
        terms = f" The rows' licence: {public_sources()[source].terms}" if source in public_sources() else ""
        notes.append(f"{dataset.card_path} is no dataset's card, so it stays as it is.{terms}")
    summary = summarise(dataset)
    if as_json:
        print_json({"added": added, "corrected": corrected, "warnings": notes} | summary.to_dict())
    else:
        done = f"Added {added:,} rows, and corrected {corrected:,}." if corrected else f"Added {added:,} rows."
        print_lines([done, "", *_describe(summary), *(["", *format_notes("Notes", notes)] if notes else [])])


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the datasets on this machine, and the public sources that can be imported."""
    from forerun.data.dataset import Dataset
    from forerun.data.sources import public_sources

    sources = public_sources()
    counts, faults = {}, {}
    for dataset in Dataset.installed():
        try:
            counts[dataset.name] = len(dataset.sample_ids())
        except ForerunError as error:
            faults[dataset.name] = str(error)
    names = sorted(sources.keys() | counts.keys() | faults.keys())
    about = {name: (source.licence, source.summary) for name, source in sources.items()}
    if as_json:
        records = []
        for name in names:
            licence, summary = about.get(name, (None, None))
            record = {"name": name, "rows": counts.get(name), "licence": licence, "summary": summary}
            records.append(record | ({"error": faults[name]} if name in faults else {}))
        print_json(records)
        return
    sizes = {name: f"{count:,}" for name, count in counts.items()} | dict.fromkeys(faults, "unreadable")
    rows = [[name, sizes.get(name, "not imported"), *about.get(name, ("", ""))] for name in names]
    lines = align_columns([["Name", "Rows", "Licence", "Holds"], *rows], right=(1,))
    print_lines([*lines, "", *format_notes("Notes", list(faults.values()))] if faults else lines)


@app.command()
def show(dataset: Annotated[str, Argument(help="A name or a folder.")], as_json: JsonFlag = False) -> None:
    """Show what a dataset holds, and which rows could not be rebuilt and why."""
    from forerun.data.dataset import Dataset
    from forerun.data.summary import summarise

    summary = summarise(Dataset.find(dataset))
    if as_json:
        print_json(summary.to_dict())
    else:
        print_lines(_describe(summary))


@app.command()
def merge(
    datasets: Annotated[list[str], Argument(help="Names or folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new dataset, or one to add to.")],
) -> None:
    """Copy datasets' rows into one. A row that is there already is not added again."""
    from forerun.data import transfer
    from forerun.data.card import write_collected_card
    from forerun.data.dataset import Dataset

    sources = [Dataset.find(name) for name in datasets]
    merged = Dataset(out)
    results = [transfer.merge(source, merged) for source in sources]
    write_collected_card(merged)
    added = sum(each.added for each in results)
    corrected = sum(each.corrected for each in results)
    lines = [printable(f"Added {added:,} rows to {out}, which now has {len(merged.sample_ids()):,}.")]
    if corrected:
        lines.append(f"Corrected {corrected:,} of its rows.")
    for source, (_, _, conflicts, copies) in zip(sources, results, strict=True):
        if copies:
            command = shlex.join(["forerun", "data", "import", str(source.folder), "--out", str(out), "--repeats"])
            said = f"Left out {copies:,} rows of {source.name}, which are there from another copy of their table."
            lines += map(printable, [said, f"If they were measured anew, run: {command}"])
        if conflicts:
            heading = (
                f"{len(conflicts):,} rows of {source.name} differ from those with their ids, which stay. To take "
                "them, import its export with --replace or --repeats."
            )
            lines += ["", *format_notes(printable(heading), sorted(conflicts)[:_EXAMPLES_SHOWN])]
    print_lines(lines)


@app.command()
def export(
    dataset: Annotated[str, Argument(help="A name or a folder.")],
    out: Annotated[Path, Option(metavar="DIR|FILE.csv", help="A folder for `datasets`, or a CSV file.")],
) -> None:
    """Write a dataset as a folder that datasets.load_dataset reads, or as CSV."""
    from forerun.data import transfer
    from forerun.data.dataset import Dataset

    write = transfer.export_csv if out.suffix.lower() == ".csv" else transfer.export_folder
    print_lines([printable(f"Wrote {write(Dataset.find(dataset), out):,} rows to {out}.")])


def _describe(summary: "Summary") -> list[str]:
    held = f"{summary.models:,} models in {summary.groups:,} families"
    if summary.targets:
        held = f"features and {', '.join(summary.targets)}, in {summary.groups:,} groups"
    lines = [
        printable(f"{summary.name} in {summary.folder}"),
        printable(f"{summary.rows:,} rows, {summary.usable:,} usable; {held}"),
        "",
    ]
    runs = [[*map(str, list(run.values())[:-2]), f"{run['rows']:,}", f"{run['usable']:,}"] for run in summary.runs]
    rows = [["Device", "Stack", "Mode", "Runtime", "Precision", "Rows", "Usable"], *runs]
    kept = [at for at in range(len(rows[0])) if not summary.targets or any(run[at] for run in runs)]
    lines += align_columns([[row[at] for at in kept] for row in rows], range(len(kept))[-2:], "  ")
    if summary.set_aside:
        lines += ["", "Kept, but not used for training or scoring"]
    for reason in summary.set_aside:
        lines.append(f"  {reason.rows:,} {reason.name}: {reason.meaning}")
        shown = [f"      {model[:80]}{f': {note}' if note else ''}" for model, note in reason.models.items()]
        lines += [printable(line[:160]) for line in shown[:_EXAMPLES_SHOWN]]
        if len(shown) > _EXAMPLES_SHOWN:
            lines.append(f"      and {len(shown) - _EXAMPLES_SHOWN:,} more models (--json lists them)")
    return lines
