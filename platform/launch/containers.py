"""Runs a job's command in an image, through Apptainer or podman.

Either way the command is the job's own process: it keeps the job's account, cgroup, CPUs and network, and sees the
job's folders at their usual paths. An image gives a job its software, and is not a further barrier around it.
"""

import ctypes
import json
import os
import resource
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from duetto.platform.errors import DuettoError
from duetto.platform.launch.cleaner import set_up_with_cleaner
from duetto.platform.launch.helpers import Environment

BIND_VARIABLE = "DUETTO_BIND"

_LABEL = "duetto.node"
_MARK_LABEL = "duetto.mark"
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
# These say what the job was given, or keep its Ray quiet, so no image may override them.
_DUETTOS_OWN = (b"DUETTO_", b"RAY_", b"CUDA_VISIBLE_DEVICES", b"CUDA_DEVICE_ORDER", b"XILINX_VISIBLE_DEVICES")
_PODMAN_DEFAULTS = (b"TERM", b"HOME", b"HOSTNAME")  # podman gives every container these.
# It runs inside the image, once Apptainer has applied the image's environment. $1 is Duetto's entry of PYTHONPATH.
_IN_APPTAINER = b"""case "$PYTHONPATH:" in "$1":*) ;; *) export PYTHONPATH="$1${PYTHONPATH:+:$PYTHONPATH}";; esac; shift
[ $# = 0 ] && for shell in "$SHELL" /bin/bash /bin/sh; do [ -x "$shell" ] && exec "$shell"; done
exec "$@"
"""


class Container:
    """`folders` are the job's directory and the one that it was submitted from."""

    def __init__(self, image: str, folders: Sequence[Path], environment: Environment, own: Collection[str]) -> None:
        self._image = image
        self._folders = folders
        self._environment = environment
        self._own = {name for name in environment if name.startswith(_DUETTOS_OWN) or os.fsdecode(name) in own}
        self._site = environment.get(b"PYTHONPATH", b"").partition(b":")[0]  # Duetto's entry is always first.
        self._has_gpus = environment.get(b"CUDA_VISIBLE_DEVICES", b"").startswith((b"GPU-", b"MIG-"))

    def enter(self, command: list[bytes]) -> list[bytes]:
        """Changes the environment, and returns the command that this process must become."""
        raise NotImplementedError

    def _mounts(self) -> list[str]:
        """Each is `type=bind,...`, which both runtimes read as a line of CSV."""
        usual = [Path("/tmp"), Path(os.environ.get("HOME", "/")), *self._folders, Path.cwd()]
        usual += [Path(os.environ[name]) for name in ("TMPDIR", "DUETTO_JOB_DIR") if name in os.environ]
        binds = {path: (path, "") for path in usual if path.is_absolute() and path.name and os.access(path, os.X_OK)}
        if self._site:
            binds[Path(os.fsdecode(self._site))] = (Path(os.fsdecode(self._site)), ",ro")
        for entry in filter(None, map(str.strip, os.environ.get(BIND_VARIABLE, "").split(","))):
            source, target, option = [*entry.split(":", 2), "", ""][:3]
            if not Path(target or source).is_absolute() or option not in ("", "ro", "rw"):
                raise DuettoError(f"{BIND_VARIABLE} has {entry!r}; write /path, /path:/inside or /path:/inside:ro")
            if not Path(source).exists():
                raise DuettoError(f"{BIND_VARIABLE} names {source}, which is not on {_node()}")
            binds[Path(target or source)] = (Path(source).absolute(), ",ro" * (option == "ro"))
        return [
            f"--mount=type=bind,{_field('source', source)},{_field('destination', target)}{option}"
            for target, (source, option) in sorted(binds.items())
        ]

    def _program(self, *names: str) -> str:
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/bin", "/usr/bin"])
        for name in names:
            if found := shutil.which(name, path=path):
                return found
        raise DuettoError(f"the image {self._image} needs {names[0]}, which is not installed on {_node()}")


class Apptainer(Container):
    def enter(self, command: list[bytes]) -> list[bytes]:
        program = self._program("apptainer", "singularity")
        prefix = b"APPTAINERENV_" if Path(program).name == "apptainer" else b"SINGULARITYENV_"
        for name in self._own - {b"HOME"}:
            if os.fsdecode(name).isidentifier():
                self._environment[prefix + name] = self._environment[name]
        options = ["--no-eval", "--no-privs", f"--pwd={Path.cwd()}", *self._mounts(), *["--nv"] * self._has_gpus]
        words = [program, "--silent", "exec", *options, self._image]
        return [*map(os.fsencode, words), b"/bin/sh", b"-c", _IN_APPTAINER, b"duetto", self._site, *command]


class Podman(Container):
    """podman prepares a container without starting it, and this process joins that container's file system.

    `podman run` would move the command to a cgroup of its own, out of the job's limits, and send it each signal twice.
    """

    def __init__(self, image: str, folders: Sequence[Path], environment: Environment, own: Collection[str]) -> None:
        super().__init__(image, folders, environment, own)
        self._podman = self._program("podman")
        self._name = f"duetto-{os.environ['DUETTO_JOB_ID']}-{os.urandom(6).hex()}"
        self._mark = Path(os.environ["DUETTO_JOB_DIR"], self._name)  # It is there while the container is needed.

    def enter(self, command: list[bytes]) -> list[bytes]:
        directory, mounts = Path.cwd(), self._mounts()
        (described,) = set_up_with_cleaner(lambda: self._create(mounts), self._remove_unneeded)
        for name, _, value in (os.fsencode(entry).partition(b"=") for entry in described["Config"]["Env"]):
            if name == b"PYTHONPATH" and name not in self._own:
                self._environment[name] = b":".join(filter(None, [self._site, value]))
            elif name not in self._own and name not in _PODMAN_DEFAULTS:
                self._environment[name] = value
        _join_namespaces(described["State"]["Pid"])
        os.chdir(directory)
        return command

    def _create(self, mounts: Sequence[str]) -> object:
        self._mark.touch()
        self._run("create", *self._options(), *mounts, "--", self._image)
        self._run("init", self._name)
        return json.loads(self._run("container", "inspect", self._name))

    def _options(self) -> list[str]:
        options = [f"--name={self._name}", f"--label={_LABEL}={os.uname().nodename}"]
        options += [f"--label={_MARK_LABEL}={self._mark}", "--quiet", "--log-driver=none", "--systemd=false"]
        options += ["--network=host", "--ipc=none", "--uts=host", "--pid=host", "--security-opt=label=disable"]
        options += ["--volume=/dev/shm:/dev/shm"]
        options += ["--entrypoint=/proc/self/exe"]  # It never runs, but it must exist in any image.
        # podman's own limits may be above those that this process may set. The command keeps the job's.
        least = min(1024, *resource.getrlimit(resource.RLIMIT_NOFILE))
        options += [f"--ulimit=nofile={least}", f"--ulimit=nproc={least}"]
        if self._image.startswith("localhost/"):  # That is podman's name for an image that was built here.
            options.append("--pull=never")
        if self._has_gpus:  # CUDA_VISIBLE_DEVICES and the job's cgroup narrow this, as they do outside a container.
            options.append("--device=nvidia.com/gpu=all")
        if os.environ.get("DUETTO_FPGA_ADDRESSES"):
            options.append("--device=/dev/dri")
        return options

    def _remove_unneeded(self) -> None:
        """That includes the containers of earlier jobs that were killed before they could remove their own."""
        self._mark.unlink(missing_ok=True)
        ours = json.loads(self._run("ps", "--all", f"--filter=label={_LABEL}={os.uname().nodename}", "--format=json"))
        if unneeded := [one["Id"] for one in ours if not Path(one["Labels"][_MARK_LABEL]).exists()]:
            self._run("rm", "--force", "--time=0", "--volumes", "--ignore", *unneeded)

    def _run(self, *words: str) -> bytes:
        result = subprocess.run([self._podman, *words], stdin=subprocess.DEVNULL, capture_output=True)
        if result.returncode:
            lines = result.stderr.decode(errors="replace").strip().splitlines() or [f"status {result.returncode}"]
            raise DuettoError(f"podman cannot use the image {self._image} on {_node()}: {lines[-1]}")
        return result.stdout


def choose(image: str, folders: Sequence[Path], environment: Environment, own: Collection[str]) -> Container:
    """A path or an address such as docker://ubuntu is for Apptainer. A name such as ubuntu:24.04 is for podman."""
    if "://" in image:
        return Apptainer(image, folders, environment, own)
    paths = [folder / Path(image).expanduser() for folder in folders]
    is_path = image.startswith(("/", "./", "../", "~")) or image.endswith((".sif", ".simg", "/"))
    for path in paths:
        if os.access(path if is_path else path / ".singularity.d", os.R_OK):
            return Apptainer(str(path), folders, environment, own)
    if is_path:
        raise DuettoError(f"the image {paths[-1]} is not on {_node()}, or cannot be read")
    return Podman(image, folders, environment, own)


def _join_namespaces(pid: int) -> None:
    set_namespace = ctypes.CDLL(None, use_errno=True).setns
    for name, kind in (("user", _CLONE_NEWUSER), ("mnt", _CLONE_NEWNS)):
        theirs = Path(f"/proc/{pid}/ns/{name}")
        if not theirs.samefile(f"/proc/self/ns/{name}"):
            with theirs.open("rb") as namespace:
                if set_namespace(namespace.fileno(), kind):
                    raise DuettoError(f"cannot enter podman's container: {os.strerror(ctypes.get_errno())}")


def _field(name: str, path: Path) -> str:
    return '"{}"'.format(f"{name}={path}".replace('"', '""'))


def _node() -> str:
    return f"node {os.environ['DUETTO_NODE']}"
