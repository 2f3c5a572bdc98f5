"""Memory while a wa-hls4ml file of 2 GB is imported.

python benchmarks/wa_import.py RECORDS.json    (any file of that dataset; needs 2 GB of disk)

The file repeats those records under new ids. It is only a load, and is deleted afterwards.
"""

import json
import sys
import tempfile
from itertools import count, cycle
from pathlib import Path

import psutil

from forerun.data.dataset import Dataset
from forerun.data.importers.wa_hls4ml import import_wa_hls4ml

SIZE_BYTES = 2 * 10**9


def write(path, records):
    texts = cycle(json.dumps(each | {"meta_data": {"uuid": "@ID"}}, indent=4).encode() for each in records)
    with path.open("wb") as file:
        for number, text in zip(count(), texts):
            file.write((b"," if number else b"[") + text.replace(b"@ID", b"%d" % number))
            if file.tell() > SIZE_BYTES:
                return file.write(b"]")
    return None


if __name__ == "__main__":
    resident_mib = {}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name) / "train").mkdir()
        write(folder / "train_load_merged.json", json.loads(Path(sys.argv[1]).read_bytes())[:1000])

        def watch(_, done, total):
            resident_mib[100 * done // total] = psutil.Process().memory_info().rss >> 20

        added = import_wa_hls4ml(folder.parent, Dataset(folder.parent / "rows"), watch)
    for start in range(0, 100, 25):
        print(f"From {start}%: at most {max(mib for at, mib in resident_mib.items() if start <= at <= start + 25)} MiB")
    print(f"{added:,} rows. Each keeps ten bytes, for its id.")
