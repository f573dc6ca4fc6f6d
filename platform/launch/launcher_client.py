"""Starts the launcher, and sends it requests."""

import asyncio
import ctypes
import os
import pwd
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from duetto.platform.devices.sysfs import delegated_cgroup, make_room_for_job_cgroups
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.launch.launcher import MESSAGE_BYTES, become

SOCKET_VARIABLE = "DUETTO_LAUNCHER"
"""Tells a worker about a launcher that kept root when the service gave it up."""

_PR_SET_DUMPABLE = 4
# This stands in for the package, so that the launcher starts without `site` and imports none of the rest of Duetto.
_BOOTSTRAP = (
    "import sys; package = type(sys)('duetto.platform.launch');"
    "sys.modules['duetto'] = sys.modules['duetto.platform.launch'] = package;"
    "package.__path__ = sys.argv[1:2]; from duetto.platform.launch.launcher import main; main()"
)


class AccountRefused(DuettoError):
    """No job may run as this user on this machine."""


class Launcher:
    """A worker's way to its launcher. If the service has left none, the worker starts one with its own rights."""

    def __init__(self, folder: Path) -> None:
        self._inherited = os.environ.get(SOCKET_VARIABLE)
        self._path = Path(self._inherited or folder / "launcher")
        self._process: subprocess.Popen[bytes] | None = None
        self.is_privileged = has_privileged_launcher()

    def start(self) -> None:
        if not self._inherited and (self._process is None or self._process.poll() is not None):
            self.close()
            with _listen(self._path) as listener:
                self._process = _start(listener, os.geteuid())

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None
            self._path.unlink(missing_ok=True)

    async def start_supervisor(self, user: str, folder: str, listener: socket.socket, worker: socket.socket) -> str:
        """Returns the user's home directory. With no `user`, jobs run as the service."""
        if user and not self.is_privileged:
            raise OSError("run_as=submitter needs Duetto to be started as root on every node")
        return await self._request(["supervisor", user, folder], [listener.fileno(), worker.fileno()])

    async def deny_devices(self, cgroup: str, devices: Sequence[tuple[int, int]]) -> None:
        folder = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
        try:
            await self._request(["deny", *(f"{major}:{minor}" for major, minor in devices)], [folder])
        finally:
            os.close(folder)

    async def _request(self, words: list[str], descriptors: list[int]) -> str:
        self.start()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            try:
                with _short_address(self._path) as address:
                    connection.connect(address)
            except (ConnectionError, FileNotFoundError) as error:
                raise OSError("Duetto's launcher has ended; restart Duetto on this node") from error
            socket.send_fds(connection, [os.fsencode("\0".join(words))], descriptors)
            connection.setblocking(False)
            reply = os.fsdecode(await asyncio.get_running_loop().sock_recv(connection, MESSAGE_BYTES))
        if reply.startswith("-"):
            raise AccountRefused(reply[1:])
        if not reply.startswith("+"):
            raise OSError(reply[1:] or "Duetto's launcher did not answer")
        return reply[1:]


def has_privileged_launcher() -> bool:
    return os.geteuid() == 0 or SOCKET_VARIABLE in os.environ


@contextmanager
def as_service_account(user: str | None, home: Path) -> Iterator[None]:
    """Prepare to run a node. With a `user`, become that account for good, and leave a launcher that keeps root."""
    make_room_for_job_cgroups()
    if user is None:
        yield
        return
    account = service_account(user, home)
    if cgroup := delegated_cgroup():
        # Root has just turned the controllers on, so their files in the cgroups of running jobs belong to root.
        for entry in (cgroup, cgroup / "cgroup.procs", cgroup / "cgroup.subtree_control", *cgroup.glob("job-*/cpu*")):
            os.chown(entry, account.pw_uid, account.pw_gid)
    path = home / f"launcher-{os.getpid()}"
    with acting_as(account, home):
        listener = _listen(path)
    with listener:
        launcher = _start(listener, account.pw_uid)
    become(account)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1)  # The scheduler opens shared memory through our /proc entry.
    os.environ.update({SOCKET_VARIABLE: str(path), "HOME": account.pw_dir, "USER": user, "LOGNAME": user})
    os.environ["DUETTO_HOME"] = str(home)
    try:
        yield
    finally:
        launcher.communicate()
        path.unlink(missing_ok=True)


@contextmanager
def acting_as(account: pwd.struct_passwd, home: Path) -> Iterator[None]:
    """Root must not write in the home with its own rights, because the account could put links there."""
    os.seteuid(account.pw_uid)
    try:
        yield
    except OSError as error:
        raise InputError(f"{account.pw_name} cannot use {home} as DUETTO_HOME: {error.strerror}") from error
    finally:
        os.seteuid(0)


def service_account(user: str, home: Path) -> pwd.struct_passwd:
    """The account for `--user`. It is given the home if that is new or empty."""
    if os.geteuid():
        raise InputError("--user is for a service that is started as root")
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        raise InputError(f"{user} has no account on this machine; make one with `useradd --system {user}`") from None
    home.mkdir(0o700, parents=True, exist_ok=True)
    if home.stat().st_uid != account.pw_uid:
        if any(home.iterdir()):
            raise InputError(f"{home} does not belong to {user}; hand it over with `chown -R {user}: {home}`")
        os.chown(home, account.pw_uid, account.pw_gid, follow_symlinks=False)
    return account


def _listen(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with _short_address(path) as address:
        listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener


def _start(listener: socket.socket, service: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, Path(__file__).parent, str(listener.fileno()), str(service)],
        pass_fds=[listener.fileno()],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )


@contextmanager
def _short_address(path: Path) -> Iterator[str]:
    """A socket's address is limited to 107 bytes, so it goes through a descriptor of its folder."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
