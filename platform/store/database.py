"""Opens, migrates and commits to the SQLite file."""

import json
import os
import sqlite3
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from duetto.platform.api.errors import ExhaustedError, UnavailableError
from duetto.platform.errors import DuettoError
from duetto.platform.home import private_opener

APPLICATION_ID = 0x44756574  # "Duet"
MIGRATIONS = sorted((Path(__file__).parent / "migrations").glob("*.sql"))
"""Script N takes a store from version N - 1 to N. A released script never changes."""

Statement = tuple[str, Sequence[Any]]
DECODE_TEXT = partial(str, encoding="utf-8", errors="replace")
"""One damaged character must not make a whole query fail."""


class DamagedStoreError(DuettoError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"the store {path} is damaged ({cause}), and has been left as it is; `duetto restore` puts a backup there"
        )


class Database:
    """Writes wait in a journal until `commit` makes all of them durable at once. Reads see only what is durable."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._journal: list[Statement] = []
        self._closed = False
        if not path.exists():
            self._create()
        with self._reporting():
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._connection.text_factory = DECODE_TEXT
            try:
                version = check(self._connection, path)
                self._connection.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16777216"
                )
                migrate(self._connection, version)
            except BaseException:
                self._connection.close()
                raise

    def _create(self) -> None:
        """A store appears whole or not at all, so that an empty file is always a damaged one."""
        draft = self.path.with_name(f".{self.path.name}.new")
        draft.unlink(missing_ok=True)
        with self._reporting():
            os.close(private_opener(str(draft), os.O_CREAT))
            with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                migrate(connection, 0)
        draft.replace(self.path)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._reporting():
            return self._connection.execute(sql, parameters).fetchall()

    def scan(self, sql: str, parameters: Sequence[Any] = ()) -> Generator[Any, None, None]:
        """Like `read`, one row at a time."""
        with self._reporting():
            yield from self._connection.execute(sql, parameters)

    def write(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        """Record something that has already happened. If the disk is full, it waits in memory for a later commit."""
        self._journal.append((sql, parameters))

    def commit(self, requested: Sequence[Statement] = ()) -> None:
        """Make the journal durable, along with changes that are only `requested`: on failure, those are dropped."""
        if not self._journal and not requested:
            return
        with self._reporting(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            for sql, alike in groupby([*self._journal, *requested], itemgetter(0)):
                self._connection.executemany(sql, map(itemgetter(1), alike))
        self._journal.clear()

    def close(self) -> None:
        self._closed = True
        self._connection.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if self._closed:
                raise UnavailableError("the scheduler is restarting") from error
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise DamagedStoreError(self.path, error) from error
            if code == sqlite3.SQLITE_FULL:
                raise ExhaustedError(f"the disk that holds {self.path} is full") from error
            if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_BUSY):
                raise ExhaustedError(f"cannot write to {self.path} ({error}); is its disk full?") from error
            raise


def saving(name: str, value: object) -> Statement:
    """The statement that saves one of the store's settings."""
    return "INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value))


def check(connection: sqlite3.Connection, path: Path) -> int:
    """The version of a store that is Duetto's, sound, and not from a later release."""
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise DamagedStoreError(path, "it is empty, or not Duetto's")
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise DuettoError(
            f"{path} has store format {version}, and this release reads up to format {len(MIGRATIONS)}; upgrade Duetto"
        )
    verdict = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
    if verdict != "ok":
        raise DamagedStoreError(path, verdict.splitlines()[-1])
    return version


def migrate(connection: sqlite3.Connection, version: int) -> None:
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN; {script.read_text()}; PRAGMA user_version = {number}; COMMIT")
