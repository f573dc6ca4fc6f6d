"""A machine's own state on disk: a record for each attempt that is not yet acknowledged, and jobs' logs.

Records are not flushed to the disk. They need only outlive processes: after a reboot, nothing is running, and every
attempt without a recorded end counts as lost.
"""

import fcntl
import marshal
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from duetto.platform.errors import DuettoError
from duetto.platform.launch.protocol import FORMAT, ExitRecord, MemberKey, StartRecord, encode

_JOBS_PER_FOLDER = 1000


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sockets, self.marks, self._records = folder / "supervisors", folder / "loaded", folder / "attempts"
        self._logs = folder / "logs"
        for path in (folder.parent, folder, self.sockets, self.marks, self._records, self._logs):
            path.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            os.close(self._lock)
            raise DuettoError(f"{folder} is in use by another worker") from error
        self._stamp = folder / "boot"
        self._this_boot = f"{FORMAT} {Path('/proc/sys/kernel/random/boot_id').read_text()}"
        stamp = self._stamp.read_text() if self._stamp.exists() else ""
        if stamp and int(stamp.split()[0]) > FORMAT:
            self.close()
            raise DuettoError(f"{folder} has format {stamp.split()[0]}, which is newer than this Duetto's {FORMAT}")
        self.is_complete = stamp == self._this_boot
        """Whether an attempt without a record is sure never to have started."""

    def close(self) -> None:
        os.close(self._lock)

    def mark_complete(self) -> None:
        """Call once every attempt from before this boot has a record."""
        shutil.rmtree(self.marks)  # FPGAs do not keep their bitstreams either
        self.marks.mkdir(0o700)
        self._stamp.touch(0o600)
        self._stamp.write_text(self._this_boot)
        self.is_complete = True

    def socket_address(self, name: str) -> str:
        """Short, however deep the folder is: a socket's address is limited to 107 bytes."""
        return f"/proc/self/fd/{self._lock}/{self.sockets.name}/{name}"

    def recorded(self) -> list[MemberKey]:
        names = (path.name.split(".") for path in self._records.iterdir())
        return [(int(job), int(attempt), int(rank)) for job, attempt, rank in names]

    def record_path(self, key: MemberKey) -> str:
        return f"{self._records}/{key[0]}.{key[1]}.{key[2]}"

    def read_record(self, key: MemberKey) -> tuple[StartRecord | None, ExitRecord | None]:
        entries = []
        with suppress(FileNotFoundError, EOFError, ValueError), Path(self.record_path(key)).open("rb") as file:
            entries.append(marshal.load(file))
            entries.append(marshal.load(file))
        claim, ending, *_ = *entries, None, None
        return claim, ending

    def write_record(self, key: MemberKey, ending: ExitRecord) -> None:
        """For an attempt that no supervisor can speak for."""
        claim = StartRecord(key=key, supervisor="", lane=key[:2], cpus={})
        path = Path(self.record_path(key))
        path.touch(0o600)
        path.write_bytes(encode(claim) + encode(ending))

    def forget(self, key: MemberKey) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.record_path(key))  # noqa: PTH108

    def log_path(self, key: MemberKey) -> str:
        return f"{self._logs}/{key[0] // _JOBS_PER_FOLDER}/{key[0]}.{key[1]}.{key[2]}"

    def read_log(self, key: MemberKey, offset: int, limit: int) -> bytes:
        """A negative offset counts from the end."""
        try:
            with Path(self.log_path(key)).open("rb") as file:
                file.seek(offset if offset >= 0 else max(0, file.seek(0, os.SEEK_END) + offset))
                return file.read(limit)
        except FileNotFoundError:
            return b""

    def delete_logs(self, jobs: Iterable[int]) -> None:
        by_folder = defaultdict(set)
        for job in jobs:
            by_folder[self._logs / str(job // _JOBS_PER_FOLDER)].add(str(job))
        for folder, names in by_folder.items():
            for log in folder.glob("*"):
                if log.name.partition(".")[0] in names:
                    log.unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()
