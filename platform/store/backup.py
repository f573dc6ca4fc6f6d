"""Copying a store while it is in use, and putting a copy back."""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from duetto.platform.errors import DuettoError, InputError
from duetto.platform.home import Home, private_opener
from duetto.platform.store.damage import PositionFile, describe_loss, find_damaged_rows, position_of
from duetto.platform.store.database import DECODE_TEXT, Database, check, saving
from duetto.platform.store.store import id_ceiling


class Restoration(NamedTuple):
    jobs: int
    held: int
    replaced: Path | None  # where the earlier store now is


def back_up(store: Path, target: Path) -> None:
    """Write one consistent snapshot, readable by its owner alone. The service goes on meanwhile."""
    expected = PositionFile(store).read()
    _copy(store, target)
    with closing(sqlite3.connect(target)) as copy:
        copy.text_factory = DECODE_TEXT
        damage = find_damaged_rows(copy.execute).describe() or describe_loss(position_of(copy.execute), expected)
    if damage:
        target.unlink()
        raise DuettoError(
            f"no backup was made, because the store {store} is damaged: {damage}. "
            "The service repairs what it can when it next starts; `duetto restore` puts an earlier backup in place"
        )


def _copy(store: Path, target: Path) -> None:
    if not store.exists():
        raise InputError(f"there is no store at {store}")
    if target.exists():
        raise InputError(f"{target} exists already")
    draft = target.with_name(f".{target.name}.new")
    try:
        os.close(private_opener(str(draft), os.O_CREAT | os.O_TRUNC | os.O_WRONLY))
        with closing(sqlite3.connect(store)) as source, closing(sqlite3.connect(draft)) as copy:
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # The copy is one file, and opens on a read-only disk.
            check(copy, store)
        draft.replace(target)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"cannot copy {store} to {target}: {getattr(error, 'strerror', error)}") from error
    finally:
        if draft.exists():
            draft.unlink()


def restore(backup: Path, home: Home) -> Restoration:
    """Make the backup the home's store. The earlier one is moved aside, never deleted.

    Jobs that were unfinished in the backup may have run since, so they come back held, and open attempts as lost.
    """
    draft = home.root / ".restoring.db"
    with home.lock(), home.lock("store"):
        for leftover in home.root.glob(f"{draft.name}*"):
            leftover.unlink()
        _copy(backup, draft)
        with closing(Database(draft)) as database:
            next_id = database.read("SELECT coalesce(max(value), 1) FROM settings WHERE name = 'next_id'")[0][0]
            database.commit(
                [
                    saving("next_id", max(int(next_id), id_ceiling(home.store))),
                    ("DELETE FROM attempts WHERE started IS NULL", ()),
                    (
                        "UPDATE attempts SET ended = ?, outcome = 'lost', reason = 'it was running when the backup"
                        " was made' WHERE ended IS NULL",
                        (time.time(),),
                    ),
                    ("UPDATE jobs SET state = 1, held = parent IS NULL WHERE ended IS NULL", ()),
                ]
            )
            jobs, held = database.read("SELECT sum(jobs), sum(jobs * (state = 1)) FROM state_counts")[0]
        aside = home.root / f"replaced-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.db"
        for suffix in ("", "-wal", "-shm"):
            if (old := Path(f"{home.store}{suffix}")).exists():
                old.rename(f"{aside}{suffix}")
        PositionFile(home.store).path.unlink(missing_ok=True)
        draft.replace(home.store)
    return Restoration(jobs, held, aside if aside.exists() else None)
