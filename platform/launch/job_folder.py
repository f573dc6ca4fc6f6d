"""The private folder of a supervisor's current job. It belongs to the job's user, and is emptied after each job."""
# Importing pathlib would make every supervisor larger, and so slower to fork.
# ruff: noqa: PTH101, PTH102, PTH106, PTH108, PTH123

import fcntl
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from duetto.platform.launch.identity import as_service

_MODE = stat.S_IFDIR | 0o700


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self._lock: int | None = None

    def fill(self, files: Iterable[tuple[bytes, bytes]], copies: Iterable[tuple[bytes, str]]) -> None:
        """Each file is a name and its content. Each copy is a name, and the path of one of the service's files."""
        folder = self._open()
        for name, content in files:
            with open(_create(name, folder), "wb") as file:
                file.write(content)
        for name, path in copies:
            with as_service:
                descriptor = os.open(path, os.O_RDONLY)
            with open(descriptor, "rb") as source, open(_create(name, folder), "wb") as copy:
                while os.sendfile(copy.fileno(), source.fileno(), None, 1 << 30):
                    pass

    def empty(self) -> bool:
        """Says whether the folder is fit for another job."""
        try:
            if self._is_intact():
                _empty(self.path)
                return True
        except (OSError, RecursionError):
            pass
        return False

    def remove(self) -> None:
        with suppress(OSError, RecursionError):
            status = os.lstat(self.path)
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                _remove(self.path)

    def _open(self) -> int:
        if self._lock is None:
            os.mkdir(self.path, 0o700)
            self._lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            os.chmod(self._lock, 0o700)
            fcntl.flock(self._lock, fcntl.LOCK_SH)  # systemd leaves a locked folder alone when it cleans /tmp.
        return self._lock

    def _is_intact(self) -> bool:
        status = os.lstat(self.path)
        return self._lock is not None and status.st_mode == _MODE and os.path.samestat(status, os.fstat(self._lock))


def _create(name: bytes, folder: int) -> int:
    if b"/" in name:
        raise ValueError(f"{os.fsdecode(name)} is not the plain name of a file")
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700, dir_fd=folder)


def _empty(folder: str) -> None:
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            _remove(entry.path)
        else:
            os.unlink(entry.path)


def _remove(folder: str) -> None:
    os.chmod(folder, 0o700)
    _empty(folder)
    os.rmdir(folder)
