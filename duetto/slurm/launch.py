"""Runs on a job's node. It sets the variables that are known only there, and then becomes the script or the task.

python -m duetto.slurm.launch batch|task PROGRAM [ARGUMENT...]
"""
# Every job and task runs this, and pathlib is slow to import.
# ruff: noqa: PTH103, PTH123

import errno
import os
import pwd
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from duetto.slurm import process_limits
from duetto.slurm.folder import write_commands
from duetto.slurm.ranges import hosts_text

TASK_PREFIX = "DUETTO_SLURM_TASK_"
"""srun sends each variable of a task under this prefix, so that it can be told from those of the job on that node."""

SCRIPT = "slurm_script"
STEPS_FOLDER = "DUETTO_SLURM_STEPS"
SUPERVISOR = "DUETTO_SLURM_SUPERVISOR"

_OF_THE_NODE = ("DUETTO_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "XILINX_VISIBLE_DEVICES")
_TORCHRUN_DEFAULTS = ("PET_NPROC_PER_NODE", "PET_MASTER_PORT")  # Duetto sets these, but Slurm's scripts expect none.


def command(role: str, words: Sequence[str]) -> list[str]:
    """-E and -P keep the user's PYTHONPATH and directory from changing what this module imports."""
    return [sys.executable, "-E", "-P", "-m", "duetto.slurm.launch", role, *words]


def allocation_variables(job: int | str, nodes: Sequence[str]) -> dict[str, str]:
    return {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), str(job)),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), hosts_text(nodes)),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(len(nodes))),
    }


def _batch_environment(given: dict[str, str]) -> dict[str, str]:
    now = int(time.time())
    variables = {
        **{name: value for name, value in given.items() if name not in _TORCHRUN_DEFAULTS},
        **allocation_variables(given["DUETTO_JOB_ID"], given.get("DUETTO_NODES", given["DUETTO_NODE"]).split(",")),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"), "0"),
        "SLURM_CPUS_ON_NODE": given["SLURM_JOB_CPUS_PER_NODE"].partition("(")[0],
        "SLURM_JOB_START_TIME": str(now),
        "ENVIRONMENT": "BATCH",
        STEPS_FOLDER: given["DUETTO_JOB_DIR"],
        SUPERVISOR: str(os.getppid()),
    }
    if limit := variables.pop("DUETTO_SLURM_LIMIT"):
        variables["SLURM_JOB_END_TIME"] = str(now + int(limit))
    if gpus := given["DUETTO_GPUS"]:
        variables |= {"SLURM_JOB_GPUS": gpus, "SLURM_GPUS_ON_NODE": str(gpus.count(",") + 1)}
    if restarts := int(given["DUETTO_ATTEMPT"]) - 1:
        variables["SLURM_RESTART_COUNT"] = str(restarts)
    if "DUETTO_ARRAY_ID" in given:
        variables["SLURM_ARRAY_JOB_ID"] = given["DUETTO_ARRAY_ID"]
        variables["SLURM_ARRAY_TASK_ID"] = given["DUETTO_ARRAY_INDEX"]
    return variables


def _task_environment(given: dict[str, str]) -> dict[str, str]:
    sent = {name.removeprefix(TASK_PREFIX): value for name, value in given.items() if name.startswith(TASK_PREFIX)}
    variables = {
        **{name: value for name, value in given.items() if name.startswith("RAY_")},
        **sent,
        **{n: value for n, value in given.items() if n.startswith(_OF_THE_NODE) and not n.startswith("DUETTO_SLURM_")},
    }
    # The node's first entry keeps a job from starting a stock Ray head.
    entries = [given.get("PYTHONPATH", "").split(":")[0], *sent.get("PYTHONPATH", "").split(":")]
    variables["PYTHONPATH"] = ":".join(dict.fromkeys(filter(None, entries)))
    on_node = given["CUDA_VISIBLE_DEVICES"].split(",")
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(on_node[int(place)] for place in given["DUETTO_SLURM_GPUS"].split())
    return variables


def _redirect(given: dict[str, str]) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if given["DUETTO_SLURM_APPEND"] else os.O_TRUNC)
    for descriptor in (0, 1, 2):
        if path := given.get(f"DUETTO_SLURM_FILE_{descriptor}"):
            os.dup2(os.open(path, flags if descriptor else os.O_RDONLY, 0o666), descriptor)


def _user_name(given: dict[str, str]) -> str:
    try:
        return given.get("DUETTO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _temporary_folder(wanted: str) -> str:
    """As in Slurm, TMPDIR is always set, and names a folder that exists on this node."""
    try:
        os.makedirs(wanted, 0o700, exist_ok=True)
    except OSError:
        return "/tmp"
    return wanted if os.access(wanted, os.W_OK) else "/tmp"


def _fail(what: str, error: OSError, status: int) -> NoReturn:
    os.write(2, os.fsencode(f"slurmstepd: error: {what}: {error.strerror}\n"))
    os._exit(status)


def main() -> None:
    role, *words = sys.argv[1:]
    with open("/proc/self/environ", "rb") as file:  # Python has added a variable of its own to os.environ.
        given = dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0") if entry)
    variables = _batch_environment(given) if role == "batch" else _task_environment(given)
    commands = given["DUETTO_JOB_DIR"] + "/slurm"
    if not os.access(f"{commands}/sshare", os.X_OK):  # It is written last.
        write_commands(commands)
    variables |= {
        "PATH": f"{commands}:{variables.get('PATH', os.defpath)}",
        "SLURMD_NODENAME": given["DUETTO_NODE"],
        "SLURM_TASK_PID": str(os.getpid()),
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
        "SLURM_JOB_USER": _user_name(given),
        "TMPDIR": _temporary_folder(variables.get("TMPDIR", "")),
    }
    if role == "batch" or "HOSTNAME" in variables:
        variables["HOSTNAME"] = os.uname().nodename
    variables.pop(process_limits.VARIABLE, None)
    process_limits.adopt(given[process_limits.VARIABLE])
    try:
        if role == "task":
            _redirect(given)
    except OSError as error:
        _fail(f"Could not open {error.filename}", error, 1)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    _become(words, variables, given.get("DUETTO_SLURM_PATH", ""))


def _become(words: list[str], variables: dict[str, str], path: str) -> NoReturn:
    """As in Slurm, the program is looked for on srun's own PATH, and then in the working directory."""
    failure = OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    folders = [*path.split(":"), *variables["PATH"].split(":"), "."]
    for program in [words[0]] if "/" in words[0] else [f"{folder}/{words[0]}" for folder in folders if folder]:
        try:
            os.execve(program, words, variables)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            failure = error
    _fail(f"execve(): {words[0]}", failure, failure.errno or 1)


if __name__ == "__main__":
    main()
