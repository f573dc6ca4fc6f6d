"""Archives of code, kept separately for each user: snapshots, and what Ray's client has uploaded."""

import asyncio
import errno
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterable, Iterable
from pathlib import Path

from duetto.platform.api.errors import ExhaustedError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError
from duetto.platform.launch.archives import SNAPSHOT_PREFIX, check_archive
from duetto.platform.units import format_size

MAX_UPLOAD_BYTES = 512 * 1024**2
MAX_BYTES_PER_USER = 20 * 1024**3
KEPT_SECONDS = 7 * 86400  # since the last use, and for as long as an unfinished job needs it
SNAPSHOT_KEPT_SECONDS = 600  # since the last use, and for as long as a job that has it is stored
RAY_TAG = "ray:"  # followed by the submission id
RUNTIME_ENV_KEY = "duetto.runtime_env"  # in a job's metadata: its runtime_env, without the variables' values
_FREE_BYTES_LEFT = 256 * 1024**2  # so that uploads are refused well before the store runs short
_NAME = re.compile(r"\w[\w.-]{0,200}\.zip", re.ASCII)
_RAY_PACKAGE = re.compile(f'"gcs://({_NAME.pattern})"', re.ASCII)


def uploads_of(spec: pb.JobSpec) -> tuple[str, ...]:
    """The names of the uploads that a job needs on its nodes."""
    names = [spec.snapshot, *spec.uploads]
    if spec.tag.startswith(RAY_TAG):
        names += _RAY_PACKAGE.findall(spec.metadata.get(RUNTIME_ENV_KEY, ""))
    return tuple(dict.fromkeys(filter(None, names)))


class Uploads:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._arriving: Counter[str] = Counter()  # by user: the bytes of uploads in progress

    def path(self, user: str, name: str) -> Path:
        """The client chooses the name, so each user has a folder, and cannot replace another's upload."""
        if not _NAME.fullmatch(name):
            raise InputError(f"the package {name[:200]!r} is not supported; give a folder or a .zip file")
        return self.folder(user) / name

    def folder(self, user: str) -> Path:
        return self._root / hashlib.sha256(user.encode()).hexdigest()[:32]

    def use(self, user: str, name: str) -> bool:
        """Whether the upload is here. If it is, this counts as a use of it."""
        try:
            os.utime(self.path(user, name))
        except FileNotFoundError:
            return False
        return True

    async def add(self, user: str, name: str, size: int, chunks: AsyncIterable[bytes]) -> None:
        """Returns once the archive is checked and durable. One that is already here stays as it is."""
        path = self.path(user, name)
        self._arriving[user] += size
        try:
            self._root.mkdir(0o700, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            self._check_room(user, path.parent, size)
            with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part") as draft:
                async for chunk in chunks:
                    await asyncio.to_thread(draft.write, chunk)
                draft.flush()
                await asyncio.to_thread(_check_and_save, Path(draft.name), path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise ExhaustedError("the service's disk is full; the upload was not kept") from error
        finally:
            self._arriving[user] -= size

    def stale(self) -> set[Path]:
        return set(filter(_is_stale, self._root.glob("*/*")))

    def remove(self, paths: Iterable[Path]) -> None:
        for path in filter(_is_stale, paths):  # it may have been used meanwhile
            path.unlink()

    def _check_room(self, user: str, folder: Path, size: int) -> None:
        if size > MAX_UPLOAD_BYTES:
            raise ExhaustedError(
                f"the upload is {format_size(size)}, and the limit is {format_size(MAX_UPLOAD_BYTES)}; "
                "leave data out with `excludes` or a .gitignore"
            )
        if sum(path.stat().st_size for path in folder.glob("*.zip")) + self._arriving[user] > MAX_BYTES_PER_USER:
            raise ExhaustedError(
                f"{user}'s uploads would pass the limit of {format_size(MAX_BYTES_PER_USER)}; "
                "a snapshot is removed some minutes after `duetto delete` of the jobs that have it"
            )
        disk = shutil.disk_usage(folder)
        if disk.free - self._arriving.total() < min(_FREE_BYTES_LEFT, disk.total // 10):
            raise ExhaustedError("the service's disk is too full for this upload")


def _check_and_save(draft: Path, path: Path) -> None:
    check_archive(draft, links=path.name.startswith(SNAPSHOT_PREFIX))
    _sync(draft)
    try:
        path.hardlink_to(draft)
    except FileExistsError:
        os.utime(path)
    for folder in path.parents[:3]:
        _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_stale(path: Path) -> bool:
    kept_seconds = SNAPSHOT_KEPT_SECONDS if path.name.startswith(SNAPSHOT_PREFIX) else KEPT_SECONDS
    try:
        return path.stat().st_mtime < time.time() - kept_seconds
    except FileNotFoundError:
        return False
