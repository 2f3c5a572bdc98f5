"""Many graphs in one file, which takes far less room than a file for each. The shipped datasets are kept so."""

import gzip
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from forerun._util.paths import write_atomically
from forerun.data.parts import part_bytes
from forerun.errors import ForerunError
from forerun.workloads.core.graph import Graph

FILE = "packed-graphs.parquet"  # by sample id, for rows with no graph of their own, like kernels
BY_HASH = "graphs.parquet"  # in place of the files in graphs/
_ZSTD_LEVEL = 15  # a pack is written once, and shipped
_KEYS = {FILE: "sample_id", BY_HASH: "graph_hash"}
_REMEDIES = {FILE: "Delete it, and its graphs will be captured by name", BY_HASH: "Copy or install the dataset again"}


def write_pack(folder: Path, graphs: Mapping[str, Graph], file: str = FILE) -> None:
    """Store graphs in a dataset's folder, under their keys."""
    # Gzip at level 0 leaves the compressing to Parquet, which sees how alike they are and takes a tenth of the room.
    unsqueezed = [gzip.compress(gzip.decompress(graph.to_bytes()), 0, mtime=0) for graph in graphs.values()]
    write_atomically(folder / file, part_bytes(pa.table({_KEYS[file]: list(graphs), "graph": unsqueezed}), _ZSTD_LEVEL))


def packed_graph(folder: Path, key: str, file: str = FILE) -> Graph | None:
    """Return a graph from a pack in a dataset's folder. None if it is not there."""
    payload = payloads(folder, file).get(key)
    return None if payload is None else Graph.from_bytes(payload, str(folder / file))


def payloads(folder: Path, file: str) -> Mapping[str, bytes]:
    """Return a pack's graphs as they are stored, by key. Empty if the dataset has no such pack."""
    path = folder / file
    return _read_pack(path, path.stat().st_mtime_ns) if path.is_file() else {}


@lru_cache(maxsize=4)
def _read_pack(path: Path, modified_ns: int) -> dict[str, bytes]:
    try:
        table = pq.ParquetFile(pa.BufferReader(path.read_bytes())).read(use_threads=False)
        return dict(zip(table[_KEYS[path.name]].to_pylist(), table["graph"].to_pylist(), strict=True))
    except (pa.ArrowException, OSError, KeyError) as error:
        raise ForerunError(f"{path} is damaged. {_REMEDIES[path.name]}.") from error
