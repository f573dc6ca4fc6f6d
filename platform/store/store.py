"""The store's small tables: settings, nodes, tokens and usage. `writer.py` and `queries.py` deal with jobs."""

import json
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from duetto.platform.api.errors import ExhaustedError
from duetto.platform.errors import DuettoError
from duetto.platform.formats.documents import as_plain_data, validate
from duetto.platform.home import write_private
from duetto.platform.store.damage import PositionFile, position_of, repairs
from duetto.platform.store.database import Database, Statement
from duetto.platform.store.database import saving as saving
from duetto.platform.topology import Node

DAY = 86400
_ID_STRIDE = 10_000


class StoredNode(NamedTuple):
    node: Node
    closed: str  # "", "drained" or "set_aside"
    reason: str


class StoredToken(NamedTuple):
    id: int
    hash: bytes
    user: str
    admin: bool
    created: float


class Charge(NamedTuple):
    """What a user's jobs held and used of one device model on one day."""

    day: int  # since the Unix epoch
    user: str
    model: str
    attempts: int
    device_seconds: float
    fee: float
    cpu_seconds: float
    measured_gpu_seconds: float
    busy_gpu_seconds: float


_ADD_USAGE = (
    f"INSERT INTO usage VALUES ({', '.join('?' * len(Charge._fields))}) ON CONFLICT (day, user, model) DO UPDATE SET "
    + ", ".join(f"{amount} = {amount} + excluded.{amount}" for amount in Charge._fields[3:])
)


class Store(Database):
    def __init__(self, path: Path) -> None:
        self._id_ceiling = id_ceiling(path)
        if self._id_ceiling and not path.exists():
            raise DuettoError(
                f"the store {path} is missing; use `duetto restore`, or remove the whole of {path.parent} to start anew"
            )
        self._position_file = PositionFile(path)
        self._charges: dict[tuple[int, str, str], Sequence[float]] = {}  # They are summed until the next commit.
        super().__init__(path)
        try:
            if statements := repairs(self, self._position_file.read(), self._id_ceiling):
                super().commit(statements)
        except BaseException:
            self.close()
            raise
        self._commits = position_of(self.read).commits

    def commit(self, requested: Sequence[Statement] = ()) -> None:
        for key, amounts in self._charges.items():
            self.write(_ADD_USAGE, (*key, *amounts))
        self._charges.clear()
        if self._journal or requested:
            super().commit([*requested, saving("commits", self._commits + 1)])
            self._commits += 1
            self._position_file.write(position_of(self.read))

    def setting(self, name: str, default: Any = None) -> Any:
        rows = self.read("SELECT value FROM settings WHERE name = ?", (name,))
        return json.loads(rows[0][0]) if rows else default

    def save(self, name: str, value: object) -> None:
        self.write(*saving(name, value))

    def reserve_ids(self, below: int) -> None:
        """Note, outside the store, a bound on the ids given so far, so that not even a restore can reuse one."""
        if below > self._id_ceiling:
            try:
                write_private(self.path.with_suffix(".ids"), b"%d" % (below + _ID_STRIDE))
            except OSError as error:
                raise ExhaustedError(f"cannot write beside {self.path}: {error.strerror}") from error
            self._id_ceiling = below + _ID_STRIDE

    def nodes(self) -> list[StoredNode]:
        rows = self.read("SELECT description, closed, reason FROM nodes ORDER BY rowid")
        return [StoredNode(validate(json.loads(text), Node, self.path), *rest) for text, *rest in rows]

    def save_node(self, node: Node) -> None:
        self.write(
            "INSERT INTO nodes (name, description) VALUES (?1, ?2)"
            " ON CONFLICT (name) DO UPDATE SET description = ?2, away = NULL",
            (node.name, json.dumps(as_plain_data(node))),
        )

    def close_node(self, name: str, closed: str, reason: str) -> None:
        self.write("UPDATE nodes SET closed = ?, reason = ? WHERE name = ?", (closed, reason, name))

    def mark_away(self, name: str, now: float) -> None:
        self.write("UPDATE nodes SET away = ? WHERE name = ? AND away IS NULL", (now, name))

    def forget_nodes(self, away_before: float) -> None:
        """Forget the nodes that hold no attempt, are not drained, and have been away since before that time."""
        self.write(
            "DELETE FROM nodes WHERE away < ? AND closed = '' AND name NOT IN (SELECT json_extract(share.value,"
            " '$.node') FROM attempts, json_each(allocation) AS share WHERE ended IS NULL)",
            (away_before,),
        )

    def tokens(self) -> list[StoredToken]:
        return [StoredToken(*row) for row in self.read("SELECT id, hash, user, admin, created FROM tokens")]

    def add_token(self, digest: bytes, user: str, admin: bool, now: float) -> int:
        self.commit([("INSERT INTO tokens VALUES (NULL, ?, ?, ?, ?)", (digest, user, admin, now))])
        return int(self.read("SELECT id FROM tokens WHERE hash = ?", (digest,))[0][0])

    def remove_token(self, token_id: int) -> None:
        self.commit([("DELETE FROM tokens WHERE id = ?", (token_id,))])

    def add_usage(self, charge: Charge) -> None:
        key, amounts = charge[:3], charge[3:]
        earlier = self._charges.get(key)
        self._charges[key] = [*map(operator.add, earlier, amounts)] if earlier else amounts

    def usage(self, first_day: float, last_day: float) -> list[Charge]:
        rows = self.read(
            f"SELECT {', '.join(Charge._fields)} FROM usage WHERE day BETWEEN ? AND ?", (first_day, last_day)
        )
        return [Charge(*row) for row in rows]


def id_ceiling(store: Path) -> int:
    """A number above every id that the store at this path has ever given."""
    note = store.with_suffix(".ids")
    try:
        return int(note.read_bytes())
    except FileNotFoundError:
        return 0
    except ValueError as error:
        raise DuettoError(f"{note} is damaged; write into it any number above the highest job id") from error
