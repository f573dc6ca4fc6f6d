"""Two imitated machines, `head` and `far`. Each has its own network, host name, mounts and accounts.

A veth pair joins them, and neither has a route out. Nothing outside the namespaces changes: each machine has a private
copy of /etc, and a folder that other accounts cannot enter, such as /root, is replaced by one that holds only what the
tests need from it.
"""

import os
import random
import shlex
import shutil
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import duetto
from tests.support.service import eventually

ADDRESSES = {"head": "10.0.0.1", "far": "10.0.0.2"}
PROJECT = Path(__file__).resolve().parents[2]
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc"]
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def require_namespaces():
    if os.geteuid():
        pytest.skip("needs root, to make accounts and namespaces")
    if missing := [name for name in ("unshare", "nsenter", "setpriv", "ip", "useradd") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("needs the right to make network and mount namespaces, and veth devices")


class Host:
    """One machine. `emptied` are folders that start empty on it, such as /var/lib."""

    def __init__(self, name, folder, emptied=()):
        self.name, self.address, self.folder = name, ADDRESSES[name], folder
        self.homes = {"root": folder}
        self._holder = subprocess.Popen(
            [*_UNSHARE, "bash", "-ec", self._set_up(emptied)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/"
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = self._holder.pid

    def command(self, user, words, cwd=None):
        """The command line that runs `words` on this machine as `user`. No process stays in between."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--ipc"]
        become = [] if user == "root" else ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        return [*enter, *become, "env", "-C", str(cwd or self.homes[user]), *map(os.fspath, map(_word, words))]

    def environment(self, user):
        path = f"{Path(sys.executable).parent}:{_SYSTEM_PATH}"
        own = {"PATH": path, "HOME": str(self.homes[user]), "USER": user, "LOGNAME": user, "LANG": "C.UTF-8"}
        return {**own, "OMP_NUM_THREADS": "1"}

    def popen(self, user, words, *, cwd=None, env=None, **options):
        environment = {**self.environment(user), **(env or {})}
        return subprocess.Popen(self.command(user, words, cwd), env=environment, **options)

    def run(self, user, words, *, status=0, cwd=None, env=None, **options):
        """It must exit with `status`, unless that is None."""
        options = {
            "text": True,
            "timeout": 240,
            **({} if "input" in options else {"stdin": subprocess.DEVNULL}),
            **options,
        }
        environment = {**self.environment(user), **(env or {})}
        result = subprocess.run(self.command(user, words, cwd), capture_output=True, env=environment, **options)
        assert status in (None, result.returncode), (words, result.returncode, result.stdout, result.stderr)
        return result

    def shell(self, user, script, **options):
        return self.run(user, ["bash", "-e", "-o", "pipefail", "-c", script], **options)

    def add_account(self, user, uid):
        """Its home directory is private, and is the same on both machines."""
        home = self.homes[user] = self.folder / "home" / user
        home.mkdir(0o700, parents=True, exist_ok=True)
        home.parent.chmod(0o755)
        os.chown(home, uid, uid)
        name, home = shlex.quote(user), shlex.quote(str(home))
        self.shell("root", f"groupadd -g {uid} {name}; useradd -l -M -s /bin/bash -u {uid} -g {uid} -d {home} {name}")

    def processes(self):
        """Every process on this machine."""
        own, found = Path(f"/proc/{self.pid}/ns/uts").readlink(), []
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != self.pid and Path(f"/proc/{process.pid}/ns/uts").readlink() == own:
                    found.append(process)
        return found

    def close(self):
        def none_is_left():
            for process in (left := self.processes()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return not left

        eventually(none_is_left)
        self._holder.communicate()

    def _set_up(self, emptied):
        needed = [self.folder, PROJECT, Path(duetto.__file__).parent, Path(sys.prefix), Path(sys.base_prefix)]
        needed += [
            Path(sys.executable).resolve().parent,
            Path(os.environ.get("DUETTO_SHARED", PROJECT.parent / "shared")),
        ]
        needed = sorted({path.resolve() for path in needed if path.exists()})
        closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH}
        covered = sorted({Path("/tmp"), Path("/var/tmp"), Path("/dev/shm"), *closed, *map(Path, emptied)})
        covered = [path for path in covered if not any(other in path.parents for other in covered)]
        hidden = [path for path in needed if any(other in path.parents for other in covered)]
        etc = shlex.quote(str(self.folder / f"etc-{self.name}"))
        lines = ["umask 022", f"cp -a /etc {etc}", f"mount --bind {etc} /etc"]
        lines += [f"exec {10 + number}<{shlex.quote(str(path))}" for number, path in enumerate(hidden)]
        for path in covered:
            mode = 1777 if path.stat().st_mode & stat.S_ISVTX else 755
            lines.append(f"mount -t tmpfs -o mode={mode} none {shlex.quote(str(path))}")
        for number, path in enumerate(map(shlex.quote, map(str, hidden))):
            lines += [f"mkdir -p {path}", f"mount --no-canonicalize --rbind /proc/self/fd/{10 + number} {path}"]
        hosts = "".join(f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **ADDRESSES}.items())
        lines += [f"rm -f /etc/hosts; printf '{hosts}' >/etc/hosts", f"echo {self.name} >/proc/sys/kernel/hostname"]
        return "\n".join([*lines, "ip link set lo up", "echo ready", "exec cat"])


class Hosts:
    """Both machines. `folder` has the same path and content on both, and outside them. Their /tmp is not shared."""

    def __init__(self, folder, emptied=()):
        require_namespaces()
        folder.chmod(0o755)
        self.head, self.far = (Host(name, folder, emptied) for name in ADDRESSES)
        self._next_uid = random.SystemRandom().randrange(30_000, 59_000)  # Parallel tests get different ones.
        self.head.shell("root", f"ip link add wire type veth peer name wire netns {self.far.pid}")
        for host in self:
            host.shell("root", f"ip address add {host.address}/24 dev wire; ip link set wire up")

    def __iter__(self):
        return iter((self.head, self.far))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self:
            host.close()

    def add_account(self, user, hosts=None):
        """Returns its user id."""
        while self.head.shell("root", f"getent passwd {self._next_uid} || getent group {self._next_uid} || :").stdout:
            self._next_uid += 1
        for host in hosts or self:
            host.add_account(user, self._next_uid)
        self._next_uid += 1
        return self._next_uid - 1


def _word(word):
    return word if isinstance(word, bytes) else str(word)
