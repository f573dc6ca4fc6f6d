"""Finds the damage that SQLite does not notice, and makes a damaged store safe to go on with.

SQLite silently drops the end of a write-ahead log that is cut short or corrupt, and it has no checksums for rows.
"""

import hashlib
import json
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.formats.documents import validate
from duetto.platform.home import private_opener
from duetto.platform.store.database import DamagedStoreError, Database, Statement, saving
from duetto.platform.topology import Node

log = logging.getLogger(__name__)

Scan = Callable[[str], Iterable[Any]]
"""Gives the rows of a query."""

_MOST_NAMED = 20
_ESSENTIAL_SETTINGS = ("cluster", "next_id", "commits")


class Position(NamedTuple):
    """How far a store has come."""

    commits: int
    next_id: int


class PositionFile:
    """A copy of the store's position, written after each commit. A store that is behind it has lost commits.

    It is not synced, so after a power cut it may be behind the store, but it is never ahead.
    """

    def __init__(self, store: Path) -> None:
        self.path = store.with_suffix(".position")

    def read(self) -> Position:
        try:
            return Position(*map(int, self.path.read_bytes().split()))
        except (OSError, ValueError, TypeError):
            return Position(0, 1)

    def write(self, position: Position) -> None:
        # The length never changes, so a full disk can stop only the first write.
        with suppress(OSError):
            file = private_opener(str(self.path), os.O_WRONLY | os.O_CREAT)
            try:
                os.write(file, b"%20d %20d\n" % position)
            finally:
                os.close(file)


def position_of(scan: Scan) -> Position:
    values = dict(scan("SELECT name, value FROM settings WHERE name IN ('commits', 'next_id')"))
    return Position(int(values.get("commits", 0)), int(values.get("next_id", 1)))


def digest_of(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join([b"%d:%b" % (len(part), part) for part in parts])).digest()[:16]


class DamagedRows(NamedTuple):
    specs: list[int]  # the ids of their jobs
    attempts: list[tuple[int, int]]
    environments: list[bytes]
    jobs: list[int]  # every job that one of the above belongs to
    settings: list[str]
    nodes: list[str]

    def describe(self) -> str:
        """Such as `the records of jobs 3, 7`. It is empty if nothing is damaged."""
        kinds: dict[str, Sequence[object]] = {"job": self.jobs, "saved value": self.settings, "node": self.nodes}
        named = [f"{kind}{'s' * (len(names) > 1)} {_listed(names)}" for kind, names in kinds.items() if names]
        return f"the record of {' and of '.join(named)} cannot be read" if named else ""


def find_damaged_rows(scan: Scan) -> DamagedRows:
    """It reads stores of every format, since a backup may be made before the store is migrated."""
    has_checksums = any(scan("SELECT 1 FROM pragma_table_info('jobs') WHERE name = 'checksum'"))
    stored = f"SELECT id, spec, {'checksum' if has_checksums else 'NULL'} FROM jobs WHERE parent IS NULL"
    specs = [job for job, spec, checksum in scan(stored) if not _is_sound(_check_spec, spec, checksum)]
    if any(scan("SELECT 1 FROM sqlite_schema WHERE name = 'task_specs'")):
        sound = {
            (array, digest)
            for array, digest, spec in scan("SELECT * FROM task_specs")
            if _is_sound(_check_digest, digest, spec)
        }
        tasks = scan("SELECT id, parent, task_spec FROM jobs WHERE task_spec IS NOT NULL")
        specs += [task for task, array, digest in tasks if (array, digest) not in sound]
    allocations = {text for (text,) in scan("SELECT DISTINCT allocation FROM attempts")}
    allocations = {text for text in allocations if not _is_sound(_check_allocation, text)}
    every_attempt = scan("SELECT job, number, allocation FROM attempts") if allocations else ()
    attempts = [(job, number) for job, number, text in every_attempt if text in allocations]
    environments = [
        row[0]
        for row in scan("SELECT digest, user, content FROM environments")
        if not _is_sound(_check_variables, *row)
    ]
    users = scan("SELECT id, environment FROM jobs WHERE ended IS NULL") if environments else ()
    jobs = {*specs, *(job for job, _ in attempts), *(job for job, digest in users if digest in environments)}
    settings = [name for name, text in scan("SELECT name, value FROM settings") if not _is_sound(json.loads, text)]
    nodes = [name for name, text in scan("SELECT name, description FROM nodes") if not _is_sound(_check_node, text)]
    return DamagedRows(specs, attempts, environments, sorted(jobs), settings, nodes)


def describe_loss(found: Position, expected: Position) -> str:
    """What a store at `found` has lost. It is empty if nothing is lost."""
    if found.commits >= expected.commits:
        return ""
    first, last = found.next_id, expected.next_id - 1
    jobs = "no job" if last < first else f"job {first}" if last == first else f"jobs {first} to {last}"
    return f"its last {expected.commits - found.commits:,} change(s) are lost, and with them {jobs}"


def repairs(database: Database, expected: Position, id_ceiling: int) -> list[Statement]:
    """The statements that make the store safe to use. They describe each repair in its setting `repairs`."""
    rows = find_damaged_rows(database.scan)
    if essential := [name for name in rows.settings if name in _ESSENTIAL_SETTINGS]:
        raise DamagedStoreError(database.path, f"its value `{essential[0]}` cannot be read")
    found, now = position_of(database.scan), time.time()
    statements: list[Statement] = []
    notes = []
    if damage := rows.describe():
        statements += _without_damaged_rows(rows, now)
        notes.append(f"the store was damaged: {damage}, so it was dropped; such a job has failed unless it had ended")
    if loss := describe_loss(found, expected):
        statements += [*_without_second_runs(), saving("next_id", max(expected.next_id, id_ceiling))]
        statements += [*_skipping_ids(expected.commits - found.commits), saving("commits", expected.commits)]
        notes.append(
            f"the store's write-ahead log was damaged: {loss}. Jobs that had not ended may have run or been cancelled"
            " since, so they are held until `duetto release`. Tokens revoked in that time are valid again"
        )
    for note in notes:
        log.error("the store was repaired", extra={"reason": note})
    if notes:
        earlier = database.read("SELECT value FROM settings WHERE name = 'repairs'")
        kept = json.loads(earlier[0][0]) if earlier and "repairs" not in rows.settings else []
        statements.append(saving("repairs", [*kept, *([now, note] for note in notes)][-_MOST_NAMED:]))
    return statements


def _without_damaged_rows(rows: DamagedRows, now: float) -> list[Statement]:
    scope = "BETWEEN ?1 AND ?1 + (SELECT tasks FROM jobs WHERE id = ?1)"
    fail = (
        f"UPDATE jobs SET state = {pb.FAILED}, ended = ?2, held = 0, reason = 'its record in the store was damaged'"
        f" WHERE id {scope} AND ended IS NULL"
    )
    close = f"UPDATE attempts SET ended = ?2, outcome = 'lost' WHERE job {scope} AND ended IS NULL"
    return [
        *((sql, (job, now)) for sql in (fail, close) for job in rows.jobs),
        *(("UPDATE jobs SET spec = x'', checksum = 0, task_spec = NULL WHERE id = ?", (job,)) for job in rows.specs),
        *(("DELETE FROM attempts WHERE job = ? AND number = ?", key) for key in rows.attempts),
        *(("DELETE FROM environments WHERE digest = ?", (digest,)) for digest in rows.environments),
        *(("DELETE FROM settings WHERE name = ?", (name,)) for name in rows.settings),
        *(("DELETE FROM nodes WHERE name = ?", (name,)) for name in rows.nodes),
    ]


def _without_second_runs() -> list[Statement]:
    """Running attempts go on. One that its node does not know may have ended already, so it must not start."""
    return [
        ("UPDATE attempts SET stopping = 'returned' WHERE ended IS NULL AND stopping IS NULL", ()),
        (
            "UPDATE jobs SET held = 1 WHERE ended IS NULL"
            " AND (parent IS NULL OR attempts > 0 OR id IN (SELECT job FROM attempts WHERE ended IS NULL))",
            (),
        ),
    ]


def _skipping_ids(lost_commits: int) -> list[Statement]:
    """Each lost commit may have given out the id of one workflow or token."""
    add = "INSERT INTO sqlite_sequence SELECT ?1, 0 WHERE ?1 NOT IN (SELECT name FROM sqlite_sequence)"
    return [(add, ("workflows",)), (add, ("tokens",)), ("UPDATE sqlite_sequence SET seq = seq + ?", (lost_commits,))]


def _is_sound(check: Callable[..., object], *stored: object) -> bool:
    try:
        check(*stored)
    except (DecodeError, ValueError, TypeError, AttributeError):
        return False
    return True


def _check_spec(spec: bytes, checksum: int | None) -> None:
    if checksum is None:
        pb.JobSpec.FromString(spec)
    elif zlib.crc32(spec) != checksum:
        raise ValueError("the checksum differs")


def _check_digest(digest: bytes, spec: bytes) -> None:
    if digest_of([spec]) != digest:
        raise ValueError("the digest differs")


def _check_allocation(text: str) -> None:
    shares = [pb.Share(**share) for share in json.loads(text)]
    if not shares or not all(share.node and share.model for share in shares):
        raise ValueError("a share is incomplete")


def _check_variables(digest: bytes, user: str, content: bytes) -> None:
    if digest_of([user.encode(), *filter(None, content.split(b"\0"))]) != digest:
        raise ValueError("the digest differs")


def _check_node(text: str) -> None:
    validate(json.loads(text), Node, "a stored node")


def _listed(names: Sequence[object]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(map(str, names[:_MOST_NAMED])) + (f" and {more:,} more" if more > 0 else "")
