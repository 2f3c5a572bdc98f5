"""Short ids, and a set of them in ten bytes each, where Python's own takes over a hundred."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

_ID_BYTES = 10
_MAX_RECENT = 4096


class IdSet:
    """Holds ids of 20 hexadecimal digits."""

    def __init__(self) -> None:
        self._sorted = np.empty(0, f"S{_ID_BYTES}")
        self._recent: set[str] = set()

    def update(self, ids: Iterable[str]) -> None:
        self._recent.update(ids)
        if len(self._recent) > _MAX_RECENT:
            self._settle()

    def _settle(self) -> None:
        recent = np.frombuffer(bytes.fromhex("".join(self._recent)), self._sorted.dtype)
        self._sorted, self._recent = np.union1d(self._sorted, recent), set()

    def __contains__(self, id_: str) -> bool:
        if id_ in self._recent:
            return True
        key = bytes.fromhex(id_)
        place = int(self._sorted.searchsorted(key))
        return self._sorted[place : place + 1].tobytes() == key

    def __len__(self) -> int:
        self._settle()
        return len(self._sorted)


def short_digest(record: Any) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:12]
