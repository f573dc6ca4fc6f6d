"""The first step of a job from Ray's client, on its node: set up its `runtime_env`, then become its shell command."""

import fcntl
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from duetto.actors.http.archives import unpack
from duetto.platform.errors import DuettoError

SETUP_VARIABLE = "DUETTO_RAY_JOB"
SERVICE_NODE_VARIABLE = "DUETTO_SERVICE_NODE"
ENDED_FOLDERS_KEPT = 10  # on each node, to look into after a failure
_CHUNK_BYTES = 16 * 1024**2


def main(entrypoint: str) -> None:
    setup = json.loads(os.environ.pop(SETUP_VARIABLE))
    _prepend("PATH", [str(Path(sys.executable).parent)])  # `python` is the cluster's, as under Ray
    variables = {name: _expand(value) for name, value in setup["env_vars"].items()}
    folders = _unpack_uploads(setup)
    os.environ.update({"PYTHONUNBUFFERED": "1", **variables})
    if "working_dir" in folders:
        os.chdir(folders["working_dir"])
        os.environ["PWD"] = folders["working_dir"]
    _prepend("PYTHONPATH", [*folders.get("import_path", []), *filter(None, [folders.get("working_dir")])])

    # If the command calls `ray.init()`, Ray reads this, and gives its tasks and actors the same folders and variables.
    runtime_env = {"env_vars": variables, **{key: folders.get(key) for key in ("working_dir", "py_modules")}}
    metadata = dict.fromkeys(["job_submission_id", "job_name"], setup["submission_id"])
    config = {"runtime_env": {key: value for key, value in runtime_env.items() if value}, "metadata": metadata}
    os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(config)

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv("/bin/sh", ["sh", "-c", entrypoint])


def _unpack_uploads(setup: dict[str, Any]) -> dict[str, Any]:
    """Each attempt gets copies of its own, so that no job sees what another wrote."""
    if not setup["working_dir"] and not setup["py_modules"]:
        return {}
    own = _own_folder(Path(os.environ["DUETTO_NODE_HOME"], "workdirs"))
    roots = [_unpack(Path(upload), own / f"module-{number}") for number, upload in enumerate(setup["py_modules"])]
    folders: dict[str, Any] = {
        "import_path": [str(root) for root in roots],
        "py_modules": [str(module) for root in roots for module in root.iterdir()],
    }
    if setup["working_dir"]:
        folders["working_dir"] = str(_unpack(Path(setup["working_dir"]), own / "working_dir"))
    return folders


def _own_folder(parent: Path) -> Path:
    """A new folder, locked for as long as any of the job's processes lives. Old unlocked ones are removed."""
    parent.mkdir(0o700, exist_ok=True)
    parent_lock = os.open(parent, os.O_RDONLY)
    fcntl.flock(parent_lock, fcntl.LOCK_EX)
    ended = sorted(filter(_is_unlocked, parent.iterdir()), key=lambda folder: folder.stat().st_mtime)
    for folder in ended[:-ENDED_FOLDERS_KEPT]:
        shutil.rmtree(folder, ignore_errors=True)
    own = Path(tempfile.mkdtemp(prefix=f"{os.environ['DUETTO_JOB_ID']}-", dir=parent))
    lock = os.open(own, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    fcntl.fcntl(lock, fcntl.F_DUPFD, 100)  # inherited, and clear of the numbers that shell scripts redirect
    os.close(parent_lock)
    return own


def _is_unlocked(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False
    finally:
        os.close(descriptor)


def _unpack(upload: Path, folder: Path) -> Path:
    if os.access(upload, os.R_OK):
        unpack(upload, folder)
    else:
        with tempfile.NamedTemporaryFile(dir=folder.parent) as copy:
            _fetch(upload, Path(copy.name))
            unpack(Path(copy.name), folder)
    return folder


def _fetch(upload: Path, copy: Path) -> None:
    """Copies an upload from the service through Ray, because not every node can reach the HTTP address."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from duetto.actors import ray_start

    def read(offset: int) -> bytes:
        with upload.open("rb") as file:
            return os.pread(file.fileno(), _CHUNK_BYTES, offset)

    there = NodeAffinitySchedulingStrategy(os.environ[SERVICE_NODE_VARIABLE], soft=False)
    with ray_start.attached(os.environ["RAY_ADDRESS"]), copy.open("wb") as file:
        read_there = ray.remote(read).options(num_cpus=0, scheduling_strategy=there)
        try:
            while chunk := ray.get(read_there.remote(file.tell())):
                file.write(chunk)
        except ray.exceptions.RayError as error:
            raise DuettoError(f"{upload.name} did not come from the service: {str(error).splitlines()[-1]}") from error


def _expand(value: str) -> str:
    """Ray's rule: `${NAME}` is the node's value, or nothing."""
    return re.sub(r"\$\{[A-Z0-9_]+\}", "", os.path.expandvars(value))


def _prepend(variable: str, folders: list[str]) -> None:
    if folders:
        rest = os.environ.get(variable, os.defpath if variable == "PATH" else "")
        os.environ[variable] = os.pathsep.join(filter(None, [*folders, rest]))


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except (DuettoError, OSError) as failure:
        print(f"duetto: cannot set up the job's runtime_env: {failure}", file=sys.stderr)
        sys.exit(126)
