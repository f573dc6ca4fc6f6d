"""The temporary folder that holds one Ray node's sockets and logs. This module does not load Ray."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

_PREFIX = "duetto-ray-"
_LONGEST_PATH = 43  # Ray puts sockets below it, and the length of their paths is limited
_FOR_RAY = "r"
_LOG_TAIL_BYTES = 1024**2


@dataclass(frozen=True)
class RayFolder:
    """Ray gives its own folder mode 0777, so that folder is inside this private one."""

    path: Path

    @property
    def for_ray(self) -> Path:
        return self.path / _FOR_RAY

    @classmethod
    def create(cls, storage: Path | None = None) -> tuple["RayFolder", IO[bytes]]:
        """A new folder, and the lock that marks it as in use. The folders of nodes that were killed are removed.

        With `storage`, Ray's files are kept there, and the folder only gives them a short path.
        """
        parent = Path(tempfile.gettempdir())
        if len(bytes(parent / f"{_PREFIX}12345678" / _FOR_RAY)) > _LONGEST_PATH:
            parent = Path("/tmp")
        for old in parent.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if old.lstat().st_uid == os.getuid() and os.path.lexists(old / _FOR_RAY):
                    with (old / "lock").open("rb") as abandoned:
                        fcntl.flock(abandoned, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(old)
        path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        lock = (path / "lock").open("wb")
        fcntl.flock(lock, fcntl.LOCK_EX)
        if storage:
            (path / _FOR_RAY).symlink_to(tempfile.mkdtemp(prefix="ray-", dir=storage))
        return cls(path), lock

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def watch_for_sigterm(self) -> Iterator[Callable[[], bool]]:
        """Gives a function that says whether the raylet was sent SIGTERM, which is how `ray stop` ends it.

        The raylet's log is read, because its exit status goes to a driver that Ray may already have ended. The function
        still works once the folder has been removed.
        """
        try:
            log = (self.for_ray / "session_latest/logs/raylet.out").open("rb")
        except FileNotFoundError:  # Ray has already died, or logs to standard error
            yield lambda: False
            return

        def received_sigterm() -> bool:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return b"received SIGTERM" in log.read()

        with log:
            yield received_sigterm
