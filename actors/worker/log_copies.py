"""The service's copies of the output of attempts that ended on other machines, for when such a machine is down.

They are only copies, so they have a database of their own. It is written in the background, and nothing waits for it.
"""

import asyncio
import logging
import shutil
import sqlite3
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from duetto.platform.launch.protocol import MemberKey

log = logging.getLogger(__name__)

Result = TypeVar("Result")

COPIED_BYTES = 1024**2  # from the end of each member's output
MOST_BYTES = 2 * 1024**3  # in all; the oldest copies make room
_MOST_UNWRITTEN_BYTES = 64 * 1024**2
_FREE_BYTES_LEFT = 256 * 1024**2  # Copies stop well before the job store runs short of room.
_WRITE_SECONDS = 0.2
_REMOVED_AT_ONCE = 100
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS copies (
    job INTEGER, attempt INTEGER, rank INTEGER, node TEXT, start INTEGER, content BLOB, UNIQUE (job, attempt, rank)
);
"""


class LogCopy(NamedTuple):
    start: int  # the offset of `content` in the whole output
    content: bytes


class LogCopies:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1)  # It is the database's only user, so a reading follows earlier writes.
        self._database: sqlite3.Connection | None = None
        self._unwritten: list[tuple[int, int, int, str, int, bytes]] = []
        self._unwritten_bytes = 0
        self._is_used = False
        self._last_problem = ""

    def add(self, key: MemberKey, node: str, copy: LogCopy) -> None:
        if self._unwritten_bytes < _MOST_UNWRITTEN_BYTES:
            if not self._unwritten:
                asyncio.get_running_loop().call_later(_WRITE_SECONDS, self._flush)
            self._unwritten.append((*key, node, *copy))
            self._unwritten_bytes += len(copy.content)
            self._is_used = True

    async def find(self, key: MemberKey, node: str) -> LogCopy | None:
        query = "SELECT start, content FROM copies WHERE job = ? AND attempt = ? AND rank = ? AND node = ?"
        row = await self._after_writes(lambda database: database.execute(query, (*key, node)).fetchone())
        return LogCopy(*row) if row else None

    async def delete(self, jobs: Iterable[int]) -> None:
        rows = [(job,) for job in jobs]
        await self._after_writes(lambda database: database.executemany("DELETE FROM copies WHERE job = ?", rows))

    async def close(self) -> None:
        self._flush()
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    async def _after_writes(self, work: Callable[[sqlite3.Connection], Result]) -> Result | None:
        if not (self._is_used or self._path.exists()):
            return None
        self._flush()
        return await asyncio.wrap_future(self._thread.submit(self._run, work))

    def _flush(self) -> None:
        rows, self._unwritten = self._unwritten, []
        if rows:
            written = asyncio.wrap_future(self._thread.submit(self._run, lambda database: self._write(database, rows)))
            written.add_done_callback(lambda _: self._count_as_written(sum(len(row[-1]) for row in rows)))

    def _count_as_written(self, size: int) -> None:
        self._unwritten_bytes -= size

    def _write(self, database: sqlite3.Connection, rows: list[tuple[int, int, int, str, int, bytes]]) -> None:
        if shutil.disk_usage(self._path.parent).free < _FREE_BYTES_LEFT:
            return
        database.executemany("INSERT OR REPLACE INTO copies VALUES (?, ?, ?, ?, ?, ?)", rows)
        used = "SELECT (page_count - freelist_count) * page_size "
        used += "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        oldest = "DELETE FROM copies WHERE rowid IN (SELECT rowid FROM copies ORDER BY rowid LIMIT ?)"
        while database.execute(used).fetchone()[0] > MOST_BYTES:
            if not database.execute(oldest, (_REMOVED_AT_ONCE,)).rowcount:
                break

    def _run(self, work: Callable[[sqlite3.Connection], Result]) -> Result | None:
        try:
            if not self._database:
                self._path.touch(0o600)
                self._database = sqlite3.connect(self._path)
                self._database.executescript(_SCHEMA)
            with self._database:
                return work(self._database)
        except (sqlite3.Error, OSError) as error:
            if str(error) != self._last_problem:
                log.warning("the copies of jobs' output cannot be used", extra={"reason": str(error)})
            self._last_problem = str(error)
            self._disconnect()
            if type(error) is sqlite3.DatabaseError:  # The file is damaged, so the copies begin again.
                for suffix in ("", "-wal", "-shm"):
                    with suppress(OSError):
                        Path(f"{self._path}{suffix}").unlink()
            return None

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
        self._database = None
