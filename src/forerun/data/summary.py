"""What a dataset holds, with every row accounted for."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from forerun.data.dataset import Dataset
from forerun.data.measurement import REBUILD_MEANINGS, Measurement, Rebuild

_RUN_FIELDS = ("device", "stack", "mode", "runtime", "precision")


@dataclass(frozen=True)
class SetAside:
    name: str
    meaning: str
    rows: int
    models: dict[str, str]  # with one row's note for each


@dataclass(frozen=True)
class Summary:
    name: str
    folder: str
    rows: int
    usable: int
    models: int
    groups: int
    runs: list[dict[str, Any]]
    set_aside: list[SetAside]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def summarise(dataset: Dataset) -> Summary:
    runs, usable = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    models, groups, set_aside = set(), set(), []
    for row in dataset.stream():
        runs[run := _run(row)] += 1
        usable[run] += row.is_usable
        models.add(row.model)
        groups.add(row.group)
        set_aside += [row] * (not row.is_usable)
    unusable: dict[tuple[str, str], list[Measurement]] = {}
    for row in sorted(set_aside, key=lambda row: (row.model, row.sample_id)):
        if row.rebuild is not Rebuild.EXACT:
            unusable.setdefault((row.rebuild.value, REBUILD_MEANINGS[row.rebuild]), []).append(row)
        else:
            unusable.setdefault((row.status.value, "the run gave no costs"), []).append(row)
    return Summary(
        name=dataset.name,
        folder=str(dataset.folder),
        rows=runs.total(),
        usable=usable.total(),
        models=len(models),
        groups=len(groups - {""}),
        runs=[dict(zip(_RUN_FIELDS, run, strict=True), rows=runs[run], usable=usable[run]) for run in sorted(runs)],
        set_aside=[
            SetAside(*reason, len(members), {row.model: row.note for row in members})
            for reason, members in sorted(unusable.items(), key=lambda item: -len(item[1]))
        ],
    )


def _run(row: Measurement) -> tuple[str, ...]:
    return row.device, *(getattr(row.settings, name) or "" for name in _RUN_FIELDS[1:])
