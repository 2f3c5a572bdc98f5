"""Answers a job from memory if it can, and has it worked on only once however many ask."""

import asyncio
import hashlib
import json
from typing import Any

from cachetools import TTLCache

from forerun.server.limits import KEPT_ANSWER_BYTES, KEPT_ANSWER_S
from forerun.server.pool import Pool, Reply

_ENTRY_BYTES = 500  # beside the answer's own


class Desk:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._kept: TTLCache[bytes, Reply] = TTLCache(KEPT_ANSWER_BYTES, KEPT_ANSWER_S, getsizeof=_size)
        self._under_way: dict[bytes, asyncio.Task[Reply]] = {}

    async def ask(self, job: str, given: dict[str, Any], stamp: Any = None) -> Reply:
        """`stamp` stands for whatever else the answer depends on."""
        line = json.dumps([job, given], sort_keys=True).encode()
        key = hashlib.sha256(line + repr(stamp).encode()).digest()
        if kept := self._kept.get(key):
            return kept
        if key not in self._under_way:
            self._under_way[key] = asyncio.create_task(self._work(key, line))
        return await asyncio.shield(self._under_way[key])  # one asker may leave, and the others stay

    async def _work(self, key: bytes, line: bytes) -> Reply:
        try:
            reply = await self._pool.run(line)
        finally:
            del self._under_way[key]
        # Not a refusal, whose cause may pass, as when the hub is out of reach. Nor what would crowd out the rest.
        if reply.status == 200 and _size(reply) < KEPT_ANSWER_BYTES / 4:
            self._kept[key] = reply
        return reply


def _size(reply: Reply) -> int:
    return len(reply.body) + _ENTRY_BYTES
