"""The first step of a job from Ray's client, on its node: set up its `runtime_env`, then become its shell command."""

import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from duetto.platform.errors import DuettoError
from duetto.platform.launch.archives import unpack

SETUP_VARIABLE = "DUETTO_RAY_JOB"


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
    own = Path(os.environ["DUETTO_JOB_DIR"])
    roots = [_unpack(upload, own / f"module-{number}") for number, upload in enumerate(setup["py_modules"])]
    folders: dict[str, Any] = {
        "import_path": [str(root) for root in roots],
        "py_modules": [str(module) for root in roots for module in root.iterdir()],
    }
    if setup["working_dir"]:
        folders["working_dir"] = str(_unpack(setup["working_dir"], own / "working_dir"))
    return folders


def _unpack(upload: str, folder: Path) -> Path:
    """The worker has put the archive in the job's folder. A job from release 0.1 names it by a path."""
    unpack(folder.parent / Path(upload).name, folder)
    return folder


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
