"""A node's copies of the uploads that its jobs need. The worker asks for them, and the scheduler sends them."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from duetto.platform.errors import DuettoError

_KEPT_SECONDS = 3600  # after the last job that needed it has started


class UploadCache:
    """An upload is named by its path below the service's folder of uploads."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = folder
        self._wanted: dict[str, asyncio.Future[str]] = {}  # Each result is a problem, or is empty.
        self._is_wanted = asyncio.Event()

    async def fetch(self, upload: str) -> Path:
        """Jobs that need the same upload share one transfer."""
        path = self._path(upload)
        if not path.exists():
            arrived = self._wanted.setdefault(upload, asyncio.get_running_loop().create_future())
            self._is_wanted.set()
            if problem := await asyncio.shield(arrived):
                raise DuettoError(f"the job's upload did not reach its node: {problem}")
        os.utime(path)
        return path

    async def wanted(self, seconds: float) -> list[str]:
        """Returns as soon as any upload is wanted, or else after this long."""
        if not self._wanted:
            self._remove_unused()
            self._is_wanted.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_wanted.wait(), seconds)
        return list(self._wanted)

    async def receive(self, upload: str, offset: int, data: bytes) -> bool:
        """Empty data ends the upload. Says whether more is wanted."""
        path = self._path(upload)
        draft = path.with_suffix(".part")
        try:
            await asyncio.to_thread(_write, draft, offset, data)
            if not data:
                draft.replace(path)
                self.finish(upload, "")
        except OSError as error:
            draft.unlink(missing_ok=True)
            self.finish(upload, str(error.strerror))
        return upload in self._wanted

    def finish(self, upload: str, problem: str) -> None:
        if arrived := self._wanted.pop(upload, None):
            arrived.set_result(problem)

    def _path(self, upload: str) -> Path:
        return self._folder / upload.replace("/", "-")

    def _remove_unused(self) -> None:
        for path in self._folder.iterdir():
            if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                path.unlink()


def _write(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(data)
        if not data:  # After a crash, a file with its final name must be whole.
            os.fsync(file.fileno())
