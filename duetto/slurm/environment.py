"""The variables that a job and its tasks inherit."""

import os
import re

from duetto.slurm.messages import CommandError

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


def prepare_for_new_job(choice: str = "") -> None:
    """Make this process's environment the one that a job is to inherit, since the client submits that."""
    chosen = {name: value for name, value in exported(choice).items() if not _OF_ONE_JOB.fullmatch(name)}
    os.environ.clear()
    os.environ.update(chosen)
    if "ALL" not in (choice or "ALL").upper().split(","):
        os.environ["SLURM_EXPORT_ENV"] = choice
