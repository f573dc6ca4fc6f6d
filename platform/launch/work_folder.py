"""The folder that a job with a snapshot runs in. Afterwards it holds only what the job made or changed."""

import fcntl
import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree

from duetto.platform.errors import DuettoError
from duetto.platform.launch import archives

ROOT_VARIABLE = "DUETTO_WORK_ROOT"


class WorkFolder:
    """All the commands of a job on one node share it. The first unpacks the snapshot, and the last removes it.

    The locks are beside the archive, in the job's private folder, because the work folder may be on NFS.
    """

    def __init__(self, archive: Path, name: str) -> None:
        self.path = _root() / name
        self._archive = archive
        self._in_use = os.open(archive, os.O_RDONLY)  # Each command holds a shared lock on it.

    def unpack(self) -> None:
        """What an earlier attempt has left here stays, so that the job finds its checkpoints."""
        with self._in_turn():
            if self._is_only_user():
                try:
                    self._make_root()
                    archives.unpack(self._archive, self.path, links=True)
                except OSError as error:
                    raise DuettoError(
                        f"cannot unpack the snapshot in {self.path}: {error.strerror}; "
                        f"set {ROOT_VARIABLE} to use another folder"
                    ) from error
            fcntl.flock(self._in_use, fcntl.LOCK_SH)

    def leave(self) -> None:
        with self._in_turn():
            if self._is_only_user():
                archives.remove_unchanged(self._archive, self.path)
                for folder, _, _ in os.walk(self.path, topdown=False):
                    if Path(folder).name == "__pycache__":
                        rmtree(folder, ignore_errors=True)
                    with suppress(OSError):
                        Path(folder).rmdir()
            fcntl.flock(self._in_use, fcntl.LOCK_UN)

    def _make_root(self) -> None:
        with suppress(FileExistsError):
            self.path.parent.mkdir(0o700, parents=True)
            (self.path.parent / ".gitignore").write_text("*\n")  # A later snapshot must not take in jobs' results.

    def _is_only_user(self) -> bool:
        try:
            fcntl.flock(self._in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        with self._archive.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _root() -> Path:
    if chosen := os.environ.get(ROOT_VARIABLE):
        return Path(chosen).expanduser().absolute()
    home = os.environ.get("HOME", "")  # It is the submitter's, and may not exist on this node.
    if not os.access(home, os.W_OK):
        with suppress(KeyError):
            home = pwd.getpwuid(os.getuid()).pw_dir
    return Path(home, "duetto-work").absolute()
