"""The variables that a job and its tasks inherit."""

import os
import re

from duetto.slurm import process_limits
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options, listed

# These describe one job or task. A job that is submitted from inside another must not take them over.
_OF_ONE_JOB = re.compile(
    r"SLURMD_.*|DUETTO_SLURM_.*|SLURM_(JOB.*|ARRAY_.*|STEP.*|TASKS?_(PER_NODE|PID)|NTASKS.*|NPROCS|NNODES|NODE.*|CPUS_.*"
    r"|GPUS.*|GPU_BIND|MEM_PER_.*|GTIDS|LOCALID|PROCID|RESTART_COUNT|EXPORT_ENV|DISTRIBUTION|OVERCOMMIT|SRUN_.*|LAUNCH_.*)"
)
_OF_A_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL", "LANG")
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_ITEM = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,])+""")


def exported(choice: str) -> dict[str, str]:
    """The part of this process's environment that --export passes on. Slurm's own variables always go."""
    items = _ITEM.findall(choice or "ALL")
    words = {item.upper() for item in items} & {"ALL", "NONE", "NIL"}
    if "ALL" in words:
        chosen = dict(os.environ)
    else:
        login = () if "NIL" in words else _OF_A_LOGIN
        kept = {name: value for name, value in os.environ.items() if name.startswith("SLURM") or name in login}
        chosen = {"PATH": _SYSTEM_PATH, **kept}
    for item in items:
        name, has_value, value = item.partition("=")
        if not name:
            raise CommandError(f"Invalid --export specification {item!r:.100}")
        if has_value or (name in os.environ and item.upper() not in words):
            chosen[name] = value if has_value else os.environ[name]
    return chosen


def propagated(options: Options) -> dict[str, str]:
    """The variable that passes on the limits that --propagate names.

    MEMLOCK goes only if it is asked for, since a login node's small one would break InfiniBand.
    """
    names = {name.upper() for name in listed(options, "propagate")}
    if unknown := names - {*process_limits.NAMES, "ALL", "NONE"}:
        raise CommandError(f"Invalid --propagate specification {min(unknown)!r:.100}: it is not the name of a limit")
    if "propagate" not in options:
        names = set(process_limits.NAMES) - {"MEMLOCK"}
    chosen = [name for name in process_limits.NAMES if not names or names & {name, "ALL"}]
    return {process_limits.VARIABLE: process_limits.described(chosen)}


def prepare_for_new_job(choice: str = "") -> None:
    """Make this process's environment the one that a job is to inherit, since the client submits that."""
    chosen = {name: value for name, value in exported(choice).items() if not _OF_ONE_JOB.fullmatch(name)}
    os.environ.clear()
    os.environ.update(chosen)
    if "ALL" not in (choice or "ALL").upper().split(","):
        os.environ["SLURM_EXPORT_ENV"] = choice
