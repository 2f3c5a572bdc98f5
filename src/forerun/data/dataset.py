"""The measurement store: a folder of Parquet parts, with each graph and machine kept once beside them."""

import gzip
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from forerun._util.outputs import OutputKind, is_free
from forerun._util.paths import DRAFT_PATTERN, content_folder, home, write_atomically
from forerun.data import graph_pack
from forerun.data.ids import IdSet, short_digest
from forerun.data.measurement import Measurement, job_key
from forerun.data.parts import parse_settings, part_bytes, read_part, record_to_row, records_to_table, row_to_record
from forerun.data.selection import STRATUM_COLUMNS, KernelSample, matching, rows_where, with_ids
from forerun.devices import Device, catalogue, find_device
from forerun.errors import ForerunError, did_you_mean
from forerun.workloads.core.graph import SUFFIX, Graph

# The header tells `datasets.load_dataset` which files are the rows.
CARD_HEADER = "---\nconfigs:\n- config_name: default\n  data_files: rows/*.parquet\n---\n"
_ROWS_LINE = re.compile(rb"^\s*data_files: rows/\*\.parquet\s*$", re.MULTILINE)
_CARD = OutputKind("a dataset's card", lambda path: _ROWS_LINE.search(path.read_bytes()) is not None)
_MEND = "Import its rows again, or merge a whole copy of the dataset into this one."
_LOOSE = "loose-"
_LOOSE_PER_PART = 250


class Dataset:
    """A folder of measurements. Parts are written whole and named by their content, so readers need no lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ids = IdSet()
        self._devices: dict[tuple[str, str], Device] = {}
        self._parts_read: set[str] = set()
        self._whole_graphs: set[str] = set()
        self._lock = FileLock(folder / ".lock")

    @classmethod
    def named(cls, name: str) -> "Dataset":
        """Return the dataset of this name under FORERUN_HOME. It may not exist yet."""
        return cls(home() / "datasets" / name)

    @classmethod
    def find(cls, name_or_folder: str | os.PathLike[str]) -> "Dataset":
        """Find an existing dataset: a folder, or the name of one under FORERUN_HOME or of a shipped one."""
        name = os.fspath(name_or_folder)
        for dataset in (cls(Path(name)), cls.named(name), cls(content_folder("data") / "measured" / name)):
            if dataset._parts():
                return dataset
        hint = did_you_mean(name, (dataset.name for dataset in cls.installed()))
        raise ForerunError(f"There is no dataset {name!r}.{hint} See `forerun data list` for what can be imported.")

    @classmethod
    def installed(cls) -> list["Dataset"]:
        """Return the shipped datasets, and those under FORERUN_HOME."""
        folders = (*sorted(content_folder("data").glob("measured/*")), *sorted(home().glob("datasets/*")))
        return [dataset for dataset in map(cls, folders) if dataset._parts()]

    @property
    def name(self) -> str:
        return self.folder.absolute().name

    def add(self, rows: Iterable[Measurement], loose: bool = False) -> int:
        """Store the rows that are not here yet, and return how many those were.

        For rows that come one at a time, `loose` parts are merged every so often.
        """
        records = {record["sample_id"]: record for record in map(row_to_record, rows)}
        return self.add_table(records_to_table(list(records.values())), loose)

    def add_table(self, table: Any, loose: bool = False) -> int:
        """Do as `add` does, for an Arrow table in the parts' schema that holds no row twice."""
        if not table:
            return 0
        with self._writing(), self._lock:
            known = self.sample_ids()
            if new := rows_where(table, [sample_id not in known for sample_id in table["sample_id"].to_pylist()]):
                self._write_part(new, _LOOSE if loose else "")
                if is_free(self.card_path):
                    self.write_card(self.card() or "")
            if sum(name.startswith(_LOOSE) for name in self._parts_read) >= _LOOSE_PER_PART:
                self.compact()
        return len(new)

    def replace(self, rows: Mapping[str, Measurement]) -> None:
        """Put each row in the place of the one with that id. Cut short, it leaves each place with one of the two."""
        if not rows:
            return
        with self._writing(), self._lock:
            self.compact()
            for part in (self.folder / "rows" / name for name in self._parts()):
                if with_ids(read_part(part, ["sample_id"]), rows):
                    records = read_part(part).to_pylist()
                    records = [row_to_record(rows[r["sample_id"]]) if r["sample_id"] in rows else r for r in records]
                    payload = part_bytes(records_to_table(records))
                    write_atomically(part, payload)
                    part.replace(part.with_name(_part_name(payload)))
            self._ids = IdSet()
            self._parts_read = set()

    def compact(self) -> None:
        """Merge the loose parts. Cut short at any point, it loses nothing, and the next call finishes it."""
        with self._writing(), self._lock:
            rows = self.folder / "rows"
            for draft in rows.glob(DRAFT_PATTERN):  # a killed writer's, since this one holds the lock
                draft.unlink()
            # A marker names a merged part whose loose ones may not all have been removed yet.
            for marker in rows.glob(".merging-*"):
                if (rows / marker.name.removeprefix(".merging-")).exists():
                    for name in marker.read_text().split():
                        (rows / Path(name).name).unlink(missing_ok=True)
                marker.unlink()
            if loose := [name for name in self._parts() if name.startswith(_LOOSE)]:
                payload = part_bytes(
                    records_to_table([r for name in loose for r in read_part(rows / name).to_pylist()])
                )
                write_atomically(rows / f".merging-{_part_name(payload)}", "\n".join(loose).encode())
                write_atomically(rows / _part_name(payload), payload)
                self.compact()

    @property
    def card_path(self) -> Path:
        return self.folder / "README.md"

    def card(self) -> str | None:
        """The card's text, or a blank one's. None if the folder's README.md is about something else."""
        with suppress(OSError):
            if is_free(self.card_path):
                return f"{CARD_HEADER}# {self.name}\n"
            if is_free(self.card_path, _CARD):
                return self.card_path.read_bytes().decode(errors="surrogateescape")
        return None

    def write_card(self, text: str) -> None:
        """Write what was made of `card()`, which people may have edited."""
        with self._writing():
            write_atomically(self.card_path, text.encode(errors="surrogateescape"))

    def sample_ids(self) -> IdSet:
        """Return the ids of all stored rows."""
        for table in self._unread(self._parts_read, ["sample_id"]):
            self._ids.update(table["sample_id"].to_pylist())
        return self._ids

    def job_keys(self, devices: Collection[str], failed_too: bool, parts_read: set[str] | None = None) -> Iterator[str]:
        """The `job_key` of each campaign's row on these devices. With `parts_read`, only in parts that are new."""
        columns = ["job", "device", "status", "settings"]
        for table in self._unread(set() if parts_read is None else parts_read, columns):
            for record in table.to_pylist():
                if record.get("job") and record["device"] in devices and (failed_too or record["status"] == "ok"):
                    yield job_key(record["job"], parse_settings(record["settings"], None).precision)

    def stream(
        self, most_kernels: int | None = None, seed: int = 0, where: Mapping[str, Callable[[str], bool]] | None = None
    ) -> Iterator[Measurement]:
        """Every row once, holding one part in memory at a time. Rows that are passed over cost little.

        `where` has a test for each of some text columns, like `run`, and rows have to pass them all. Of those, about
        `most_kernels` are kept for each device, kind of kernel and precision, and all that are not kernels.
        """
        choose = partial(matching, tests=where or {})
        tables: Iterable[Any] = map(choose, self._unread(set(), None))
        if most_kernels is not None:
            counted = map(choose, self._unread(set(), sorted({*STRATUM_COLUMNS, *(where or ())})))
            tables = map(KernelSample(counted, most_kernels, seed).select, tables)
        for table in _each_once(tables):
            yield from map(record_to_row, table.to_pylist())

    def tables(self, columns: list[str]) -> Iterator[Any]:
        """These columns of every row once, with `sample_id`, as an Arrow table for each part."""
        return _each_once(self._unread(set(), ["sample_id", *columns]))

    def rows(self) -> list[Measurement]:
        """Every row once, in order of sample id."""
        return sorted(self.stream(), key=lambda row: row.sample_id)

    def rows_with(self, sample_ids: Iterable[str]) -> dict[str, Measurement]:
        """Return by id those of these rows that are here. The other rows cost little to pass over."""
        ids = set(sample_ids)
        parts = (with_ids(table, ids).to_pylist() for table in self._unread(set(), None))
        return {record["sample_id"]: record_to_row(record) for records in parts for record in records}

    def add_graph(self, graph: Graph) -> str:
        """Store a graph unless it is here, and return its hash."""
        if not self._has_graph_file(graph.content_hash):
            with self._writing():
                graph.save(self.graph_path(graph.content_hash))
        return graph.content_hash

    def has_graph(self, graph_hash: str) -> bool:
        """Whether it is here and whole."""
        return self._has_graph_file(graph_hash) or graph_hash in graph_pack.payloads(self.folder, graph_pack.BY_HASH)

    def _has_graph_file(self, graph_hash: str) -> bool:
        """It is whole by gzip's own checksum."""
        if graph_hash not in self._whole_graphs:
            try:
                with gzip.open(self.graph_path(graph_hash)) as file:
                    if file.seek(0, os.SEEK_END):
                        self._whole_graphs.add(graph_hash)
            except (OSError, EOFError, zlib.error):
                return False
        return graph_hash in self._whole_graphs

    def copy_graph(self, graph_hash: str, origin: "Dataset") -> None:
        """Copy it as it is, unless it is here and whole."""
        if self.has_graph(graph_hash):
            return
        if origin._has_graph_file(graph_hash):
            with self._writing():
                write_atomically(self.graph_path(graph_hash), origin.graph_path(graph_hash).read_bytes())
        else:
            self.add_graph(origin.graph(graph_hash))

    def graph(self, graph_hash: str) -> Graph:
        """Load the stored graph with this hash."""
        try:
            return Graph.load(self.graph_path(graph_hash))
        except ForerunError as error:
            if self._has_graph_file(graph_hash):
                raise
            if packed := graph_pack.packed_graph(self.folder, graph_hash, graph_pack.BY_HASH):
                return packed
            raise ForerunError(f"{self.graph_path(graph_hash)} is missing or damaged. {_MEND}") from error

    def graph_path(self, graph_hash: str) -> Path:
        return self.folder / "graphs" / f"{self._checked(graph_hash, 'graph hash')}{SUFFIX}"

    def add_machine(self, machine: dict[str, Any]) -> None:
        """Store a machine's record unless it is here."""
        if not self.has_machine(machine["id"]):
            with self._writing():
                write_atomically(self._machine_path(machine["id"]), json.dumps(machine, indent=1).encode() + b"\n")

    def has_machine(self, machine_id: str) -> bool:
        """Whether its record is here and whole."""
        try:
            return "device" in self.machine(machine_id)
        except ForerunError:
            return False

    def machine(self, machine_id: str) -> dict[str, Any]:
        """Load the record of the machine with this id."""
        path = self._machine_path(machine_id)
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise ForerunError(f"{path} is missing or damaged. {_MEND}") from error

    def device_of(self, row: Measurement) -> Device:
        """Return the device that a row was measured on: its machine's, or else the catalogue's."""
        key = (row.machine, row.device)
        if key not in self._devices:
            if row.machine:
                self._devices[key] = Device(**self.machine(row.machine)["device"])
            else:
                self._devices[key] = find_device(row.device)
        return self._devices[key]

    def add_device(self, device: Device) -> str:
        """Keep a device that the catalogue lacks, and return what its rows give as `machine`."""
        if machine_id := hash_machine(device):
            self.add_machine({"id": machine_id, "device": device.to_dict()})
        return machine_id

    def task_keys(self) -> dict[str, bytes]:
        """Return by file name the secret keys of the private tasks that were pinned on it."""
        try:
            return {path.name: path.read_bytes() for path in self.folder.glob("keys/" + "[0-9a-f]" * 20)}
        except OSError as error:
            raise ForerunError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error

    def add_task_key(self, name: str, key: bytes) -> None:
        with self._writing():
            write_atomically(self.folder / "keys" / name, key)

    def _machine_path(self, machine_id: str) -> Path:
        return self.folder / "machines" / f"{self._checked(machine_id, 'machine id')}.json"

    def _checked(self, digest: str, what: str) -> str:
        if not re.fullmatch("[0-9a-f]{12,32}", digest):
            raise ForerunError(f"{self.folder} has a row with the malformed {what} {digest!r}. Import it again.")
        return digest

    def _parts(self) -> list[str]:
        with suppress(OSError):
            names = os.listdir(self.folder / "rows")  # noqa: PTH208 (it runs for every row, and paths are slow)
            return sorted(name for name in names if name.endswith(".parquet") and not name.startswith("."))
        return []

    def _unread(self, read: set[str], columns: list[str] | None) -> Iterator[Any]:
        """Each part's table, except those in `read`, which is kept up to date. Follows parts that are merged."""
        while True:
            parts = set(self._parts())
            unread = parts - read
            if not unread:
                return
            read.intersection_update(parts)
            for name in sorted(unread):
                with suppress(FileNotFoundError):
                    yield read_part(self.folder / "rows" / name, columns)
                read.add(name)

    def _write_part(self, table: Any, prefix: str) -> None:
        payload = part_bytes(table)
        name = prefix + _part_name(payload)
        write_atomically(self.folder / "rows" / name, payload)
        self._parts_read.add(name)
        self._ids.update(table["sample_id"].to_pylist())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise ForerunError(
                f"Cannot write to {self.folder}: {error.strerror}. Stored rows are safe; free space or choose "
                "another folder, and run it again."
            ) from error


def hash_machine(device: Device) -> str:
    """Return the id that a device's rows give as `machine`. It is empty for a device of the catalogue."""
    return "" if device in catalogue() else short_digest(device.to_dict())


def _each_once(tables: Iterable[Any]) -> Iterator[Any]:
    seen = IdSet()
    for table in tables:
        is_new = seen.add_new(table["sample_id"].to_pylist())
        yield table if is_new.all() else rows_where(table, is_new)


def _part_name(payload: bytes) -> str:
    return f"{hashlib.sha256(payload).hexdigest()[:20]}.parquet"
