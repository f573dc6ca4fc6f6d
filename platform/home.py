"""`DUETTO_HOME`: where a service keeps its state, and where clients on its machine find it."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from duetto.platform.errors import DuettoError

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "9p", "fuse.sshfs", "fuse.glusterfs")


class Endpoint(NamedTuple):
    """How to reach the service that last ran in a home."""

    address: str
    http_address: str = ""
    tls_ca: str = ""  # the certificate to trust; empty without TLS
    pid: int = 0  # of the process that holds the home


class Home:
    """The state directory. Everything in it is private to its owner."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        self.root = Path(root or os.environ.get("DUETTO_HOME") or state / "duetto").expanduser().absolute()
        self.store = self.root / "queue.db"
        self.token = self.root / "token"
        self.log = self.root / "service.log"
        self.policies = self.root / "policies"
        self._endpoint = self.root / "endpoint.json"

    def create(self) -> None:
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.root.chmod(0o700)
        except OSError as error:
            raise DuettoError(f"cannot use {self.root} as DUETTO_HOME: {error.strerror}") from error

    def file_system(self) -> str:
        """The type of the file system that holds the home, or would hold it."""
        import psutil

        path = self.root.resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
        return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""

    def network_warning(self) -> str | None:
        if not (kind := self.file_system()).startswith(_NETWORK_FILE_SYSTEMS):
            return None
        return (
            f"{self.root} is on {kind}, where SQLite's log and file locks are unsafe; set DUETTO_HOME to a local disk"
        )

    def endpoint(self) -> Endpoint | None:
        try:
            return Endpoint(**json.loads(self._endpoint.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError) as error:
            raise DuettoError(f"cannot read {self._endpoint}: {error}") from error

    def publish(self, endpoint: Endpoint) -> None:
        if endpoint != self.endpoint():  # so that a restart of the actor needs no room on the disk
            try:
                write_private(self._endpoint, json.dumps(endpoint._asdict()).encode())
            except OSError as error:
                raise DuettoError(f"cannot write {self._endpoint}: {error.strerror}") from error

    @contextmanager
    def lock(self, name: str = "service") -> Iterator[None]:
        """Exclusive use of the home. The kernel releases the lock when its holder dies, however it dies."""
        self.create()
        with open(self.root / f"{name}.lock", "ab", opener=private_opener) as file:
            try:
                # Unlike flock, this kind of lock is not handed down to forked children.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                raise HomeInUseError(f"a service is already running in {self.root}") from error
            yield

    def holder(self, name: str = "service") -> int | None:
        """The id of the other process that holds the lock, if any. Never call it in the holder: that would unlock."""
        import struct

        layout = "hhqqi"  # struct flock: type, whence, start, length, pid
        try:
            with (self.root / f"{name}.lock").open("rb") as file:
                reply = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, 0, 0, 0, 0))
        except (FileNotFoundError, NotADirectoryError):
            return None
        kind, *_, pid = struct.unpack(layout, reply)
        return None if kind == fcntl.F_UNLCK else int(pid)


class HomeInUseError(DuettoError):
    """Another process holds the home's lock."""


def private_opener(path: str, flags: int) -> int:
    """For `open`: a new file is readable by its owner alone."""
    return os.open(path, flags, 0o600)


def write_private(path: Path, content: bytes) -> None:
    """Replace the file, all at once and durably, with one that only its owner can read."""
    draft = path.with_name(f".{path.name}.new")
    with open(draft, "wb", opener=private_opener) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
