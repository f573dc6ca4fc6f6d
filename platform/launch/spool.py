"""A machine's own state on disk: jobs' logs, and a record of each unacknowledged attempt.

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
from duetto.platform.home import write_private
from duetto.platform.launch.protocol import FORMAT, ExitRecord, MemberKey, StartRecord, encode

_JOBS_PER_FOLDER = 1000


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sockets, self.marks, self._records = folder / "supervisors", folder / "loaded", folder / "attempts"
        self._logs, self.job_folders = folder / "logs", folder / "jobs"
        for path in (folder.parent, folder, self.sockets, self.marks, self._records, self._logs, self.job_folders):
            path.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            os.close(self._lock)
            raise DuettoError(f"{folder} is in use by another worker") from error
        self._stamp = folder / "boot"
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        version, _, boot_id = (self._stamp.read_text() if self._stamp.exists() else "").partition(" ")
        if version and int(version) > FORMAT:
            self.close()
            raise DuettoError(f"{folder} has format {version}, which is newer than this Duetto's {FORMAT}")
        self.is_complete = boot_id == self._boot_id
        """Whether an attempt without a record is sure never to have started."""
        if self.is_complete and int(version) < FORMAT:
            self._write_stamp()

    def close(self) -> None:
        os.close(self._lock)

    def mark_complete(self) -> None:
        """Call once every attempt from before this boot has a record."""
        for folder in (self.marks, self.job_folders):  # FPGAs lose their bitstreams at a reboot too.
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(0o700, exist_ok=True)
        self._write_stamp()
        self.is_complete = True

    def _write_stamp(self) -> None:
        write_private(self._stamp, f"{FORMAT} {self._boot_id}".encode())

    def in_earlier_order(self, gpus: list[str]) -> list[str]:
        """These UUIDs, ordered so that each keeps the position that it had in the last call, if it had one."""
        path = self.folder / "gpus"
        earlier = path.read_text().split()[: len(gpus)] if path.exists() else []
        new = (gpu for gpu in gpus if gpu not in earlier)
        ordered = [*(gpu if gpu in gpus else next(new) for gpu in earlier), *new]
        if ordered != earlier:
            write_private(path, " ".join(ordered).encode())
        return ordered

    def socket_address(self, name: str) -> str:
        """A socket's address is limited to 107 bytes, so it goes through the folder's descriptor."""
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
        start, ending, *_ = *entries, None, None
        return start, ending

    def write_record(self, key: MemberKey, ending: ExitRecord) -> None:
        """Record the end of an attempt that has no supervisor to do it."""
        start = StartRecord(key=key, supervisor="", lane=key[:2], cpus={})
        path = Path(self.record_path(key))
        path.touch(0o600)
        path.write_bytes(encode(start) + encode(ending))

    def forget(self, key: MemberKey) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.record_path(key))  # noqa: PTH108

    def log_path(self, key: MemberKey) -> str:
        return f"{self._logs}/{key[0] // _JOBS_PER_FOLDER}/{key[0]}.{key[1]}.{key[2]}"

    def read_log(self, key: MemberKey, offset: int, limit: int) -> bytes:
        """A negative offset counts from the end."""
        try:
            with Path(self.log_path(key)).open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(min(offset, size) if offset >= 0 else max(0, size + offset))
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
