"""The live page's queries. They may scan every job, so they run on a connection and a thread of their own."""

import asyncio
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from duetto.platform.api.errors import UnavailableError
from duetto.platform.api.specs import node_names
from duetto.platform.errors import InputError
from duetto.platform.store.database import DECODE_TEXT

_LONGEST_SEARCH = 1024
_ON_NODE = (
    "EXISTS (SELECT 1 FROM json_each(attempts.allocation) AS share"
    " WHERE json_extract(share.value, '$.node') IN (SELECT value FROM json_each(:node)))"
)


class JobFilter(NamedTuple):
    """Empty fields match every job. `name` and `tag` match any part, in either case."""

    name: str = ""
    tag: str = ""
    user: str = ""
    node: str = ""  # of the job's latest attempt; it may be a range
    array: int = 0

    def as_sql(self) -> tuple[str, dict[str, object]]:
        conditions = {
            "name": "CAST(name AS TEXT) GLOB :name",
            "tag": "tag GLOB :tag",
            "user": "user = :user",
            "node": f"EXISTS (SELECT 1 FROM attempts WHERE job = jobs.id AND number = jobs.attempts AND {_ON_NODE})",
            "array": "id > :array AND id <= (SELECT id + tasks FROM jobs WHERE id = :array)",
        }
        given = [condition for field, condition in conditions.items() if getattr(self, field)]
        values = self._asdict() | {
            "name": _containing(self.name),
            "tag": _containing(self.tag),
            "node": _nodes(self.node),
        }
        return " AND ".join(["tasks = 0", *given]), values


class TimelineRow(NamedTuple):
    job: int
    number: int
    started: float
    ended: float | None
    outcome: str
    allocation: str
    name: bytes
    user: str
    array_index: int | None


class JobSearch:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "job-search")  # however many pages are open, they take one core at most

    async def newest(self, wanted: JobFilter, state: int | None, below: int, most: int) -> list[int]:
        """The ids of the newest matching jobs, less than `below` unless that is 0."""
        where, values = wanted.as_sql()
        where += " AND state = :state" * bool(state) + " AND id < :below" * bool(below)
        values |= {"state": state, "below": below, "most": most}
        return [
            job
            for (job,) in await self._read(f"SELECT id FROM jobs WHERE {where} ORDER BY id DESC LIMIT :most", values)
        ]

    async def counts(self, wanted: JobFilter) -> dict[int, int]:
        """The number of matching jobs in each state."""
        if not any(wanted):
            return dict(await self._read("SELECT state, jobs FROM state_counts", {}))
        where, values = wanted.as_sql()
        return dict(await self._read(f"SELECT state, count(*) FROM jobs WHERE {where} GROUP BY +state", values))

    async def attempts(self, since: float, node: str, most: int) -> list[TimelineRow]:
        """Attempts that have run since that time: those still running first, and then the latest to end."""
        latest = (
            "SELECT job, number, started, ended, outcome, allocation FROM attempts"
            f" WHERE started IS NOT NULL AND (ended IS NULL OR ended >= :since) AND (:node = '[]' OR {_ON_NODE})"
            " ORDER BY ended DESC NULLS FIRST LIMIT :most"
        )
        rows = await self._read(
            f"SELECT latest.*, name, user, array_index FROM ({latest}) AS latest CROSS JOIN jobs ON id = job"
            " ORDER BY latest.ended DESC NULLS FIRST",
            {"since": since, "node": _nodes(node), "most": most},
        )
        return [TimelineRow(*row) for row in rows]

    async def _read(self, sql: str, values: dict[str, object]) -> list[Any]:
        def read() -> list[Any]:
            with closing(sqlite3.connect(f"{self._store.as_uri()}?mode=ro", uri=True)) as connection:
                connection.text_factory = DECODE_TEXT
                return connection.execute(sql, values).fetchall()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, read)
        except sqlite3.DatabaseError as error:
            raise UnavailableError(f"cannot search the store: {error}") from error


def _nodes(text: str) -> str:
    """A JSON list of names. A range that is still being typed is taken for a name, and so matches nothing."""
    with suppress(InputError):
        return json.dumps([text, *node_names([text])] if text else [])
    return json.dumps([text])


def _containing(text: str) -> str:
    """A GLOB pattern. LIKE would ignore case only in ASCII."""
    if len(text) > _LONGEST_SEARCH or "\0" in text:
        raise InputError(f"a search has at most {_LONGEST_SEARCH:,} characters, and no NUL")
    parts = []
    for char in text:
        cases = "".join(sorted({case for case in (char, char.lower(), char.upper()) if len(case) == 1}))
        parts.append(f"[{cases}]" if len(cases) > 1 or char in "*?[" else char)
    return f"*{''.join(parts)}*"
