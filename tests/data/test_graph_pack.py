"""The graphs of rows that are rebuilt by name, kept in one file."""

import random

import pytest

from forerun.data import graph_pack
from forerun.data.dataset import Dataset
from forerun.errors import ForerunError
from forerun.train.data.rows import capture_by_name, pack_graphs, rebuild_graph


@pytest.mark.parametrize(
    ("name", "sampled"),
    [("epyc-cpu", 100), ("zen5-cpu", 30), ("fpga-synthetic", 20), ("fpga-exemplar", 3), ("mlir", 30)],
)
def test_the_shipped_graphs_are_those_that_capture_gives(name, sampled):
    if name == "mlir":
        pytest.importorskip("iree.compiler")
    dataset = Dataset.find(name)
    rows = [row for row in dataset.rows() if row.is_usable and not row.graph_hash]
    for row in random.Random(0).sample(rows, sampled):
        packed = graph_pack.packed_graph(dataset.folder, row.sample_id)
        fresh = capture_by_name(dataset, row)
        assert packed and packed.content_hash == fresh.content_hash, "run pack_graphs: see docs/contributing.md"


def test_a_row_that_came_later_is_captured_and_a_damaged_pack_is_named(tmp_path, monkeypatch):
    first, later = [row for row in Dataset.find("epyc-cpu").rows() if not row.graph_hash][:2]
    dataset = Dataset(tmp_path / "mine")
    dataset.add_machine(Dataset.find("epyc-cpu").machine(first.machine))
    dataset.add([first])
    expected = rebuild_graph(dataset, first)
    pack_graphs(str(dataset.folder))
    dataset.add([later])
    assert rebuild_graph(dataset, later).ops

    monkeypatch.delattr("forerun.train.data.rows.capture_by_name")
    assert rebuild_graph(dataset, first).content_hash == expected.content_hash
    (dataset.folder / graph_pack.FILE).write_bytes(b"PAR1")
    with pytest.raises(ForerunError, match="is damaged"):
        rebuild_graph(dataset, first)


def test_stored_graphs_move_into_one_file_and_are_copied_out_of_it(tmp_path):
    shipped = Dataset.find("epyc-cpu")
    row = next(row for row in shipped.rows() if row.graph_hash)
    dataset = Dataset(tmp_path / "mine")
    dataset.copy_graph(row.graph_hash, shipped)
    dataset.add([row])
    assert dataset.graph_path(row.graph_hash).is_file() and not shipped.graph_path(row.graph_hash).exists()

    pack_graphs(str(dataset.folder))
    packed = Dataset(dataset.folder)
    assert not packed.graph_path(row.graph_hash).exists() and packed.has_graph(row.graph_hash)
    assert packed.graph(row.graph_hash).content_hash == row.graph_hash
    with pytest.raises(ForerunError, match="missing or damaged"):
        packed.graph("0" * 32)
