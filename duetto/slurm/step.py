"""Plans one step of a running job: its tasks, and the variables of each."""

import os
import socket
from pathlib import Path
from typing import NamedTuple

from duetto.client import JobStatus
from duetto.slurm import launch
from duetto.slurm.allocation import patience
from duetto.slurm.environment import exported, propagated
from duetto.slurm.file_names import NO_INDEX
from duetto.slurm.layout import JobResources, pins_tasks, step_layout, task_gpus, task_ranks
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options
from duetto.slurm.ranges import counts_text, hosts_text
from duetto.slurm.slots import Part, Slots
from duetto.slurm.streams import Streams
from duetto.slurm.submission import is_cyclic

_COPIED_TO_VARIABLES = ("cpus-per-task", "ntasks-per-node", "gpus-per-task")


class StepTask(NamedTuple):
    node: str
    variables: dict[str, str]  # for `launch`
    cpus: list[int] | None  # to pin it to
    file_values: dict[str, str | int]  # by the letters of a file name's pattern


class StepPlan(NamedTuple):
    tasks: list[StepTask]  # by rank
    streams: Streams
    directory: str


def check_mpi(options: Options, tasks: int) -> None:
    if options.get("mpi", "none") != "none" and tasks > 1:
        raise CommandError(
            f"--mpi={options['mpi']:.100} is not supported: Duetto has no PMI server, so each task of an MPI program "
            "would run alone. Start it with mpirun; for any other program, leave the option out"
        )


def plan_step(job: JobStatus, options: Options) -> StepPlan:
    """It waits until other steps of the job leave room for it."""
    nodes = [share.node for share in job.allocation]
    resources = JobResources(nodes, max(1, int(job.resources["cpus"])), len(job.allocation[0].gpus))
    is_own_job = os.environ.get("SLURM_JOB_ID") == str(job.id)
    layout = step_layout(options, resources, os.environ if is_own_job else {})
    total = sum(need.tasks for need in layout.needs)
    check_mpi(options, total)
    pins, cyclic, limits = pins_tasks(options), is_cyclic(options), propagated(options)
    directory = str(Path(options.get("chdir", "")).absolute())
    streams = Streams(options, total, directory)
    # A task that calls srun would otherwise wait for the step that it is a part of.
    overlaps = bool(options.keys() & {"overlap", "overcommit", "external-launcher"}) or "SLURM_STEP_ID" in os.environ
    slots = Slots(resources, os.environ.get(launch.STEPS_FOLDER) if is_own_job else None)
    number, parts = slots.take(layout, overlap=overlaps, patience=patience(options), quiet="quiet" in options)
    shared = {**_inherited(options), **launch.allocation_variables(job.id, nodes), **_of_step(options, number, parts)}
    of_job: dict[str, str | int] = {"j": job.id, "J": f"{job.id}.{number}", "s": number, "u": job.user, "x": job.name}
    of_job |= {"A": job.array_id or job.id, "a": NO_INDEX if job.array_index is None else job.array_index}
    tasks = {}
    for place, (part, ranks) in enumerate(zip(parts, task_ranks([p.tasks for p in parts], cyclic=cyclic), strict=True)):
        numbers = job.allocation[nodes.index(part.node)].gpus
        each = max(1, len(part.cpus) // part.tasks)
        for local, rank in enumerate(ranks):
            gpus = task_gpus(options.get("gpu-bind", ""), layout, part.gpus, local)
            own = {
                **{"SLURM_PROCID": rank, "SLURM_LOCALID": local, "SLURM_NODEID": place},
                "SLURM_GTIDS": ",".join(map(str, ranks)),
                "SLURM_CPUS_ON_NODE": len(part.cpus) if "exact" in options or pins else resources.cpus,
                **({"SLURM_GPUS_ON_NODE": len(part.gpus)} if resources.gpus else {}),
                **({"SLURM_STEP_GPUS": ",".join(str(numbers[gpu]) for gpu in gpus)} if gpus else {}),
            }
            values = {**of_job, "t": rank, "n": place, "N": part.node}
            variables = {
                **{launch.TASK_PREFIX + name: str(value) for name, value in (shared | own).items()},
                **streams.task_variables(values),
                **limits,
                "DUETTO_SLURM_GPUS": " ".join(map(str, gpus)),
                "DUETTO_SLURM_PATH": os.environ.get("PATH", ""),
            }
            cpus = [part.cpus[(local * each + offset) % len(part.cpus)] for offset in range(each)]
            tasks[rank] = StepTask(part.node, variables, cpus if pins else None, values)
    return StepPlan([tasks[rank] for rank in range(total)], streams, directory)


def _inherited(options: Options) -> dict[str, str]:
    variables = exported(options.get("export", ""))
    for name in ("DUETTO_TOKEN", "DUETTO_SLURM_LIMIT", "SLURM_STEP_GPUS", launch.SUPERVISOR):
        variables.pop(name, None)
    if "unbuffered" in options:  # Slurm gives the task a terminal for this, which makes programs flush each line.
        variables.setdefault("PYTHONUNBUFFERED", "1")
    if "chdir" in options:
        variables["PWD"] = str(Path(options["chdir"]).absolute())
    return variables


def _of_step(options: Options, number: int, parts: list[Part]) -> dict[str, object]:
    total, counts = sum(part.tasks for part in parts), counts_text(part.tasks for part in parts)
    address = os.environ.get("DUETTO_NODE_ADDRESS") or socket.gethostname()
    variables: dict[str, object] = {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), number),
        **dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), address),
        **dict.fromkeys(("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"), counts),
        "SLURM_STEP_NODELIST": hosts_text(part.node for part in parts),
        "SLURM_STEP_NUM_NODES": len(parts),
        "SLURM_STEP_NUM_TASKS": total,
    }
    if "preserve-env" not in options:
        variables |= {"SLURM_NTASKS": total, "SLURM_NPROCS": total, "SLURM_NNODES": len(parts)}
    given = {name: options[name] for name in _COPIED_TO_VARIABLES if name in options}
    return variables | {"SLURM_" + name.upper().replace("-", "_"): value for name, value in given.items()}
