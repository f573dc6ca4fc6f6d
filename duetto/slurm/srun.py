"""`srun`: starts tasks across the nodes of the job that it is in, or of a new one."""

import os
import signal
from pathlib import Path

from duetto.client import Client, JobStatus
from duetto.platform.api.errors import NotFoundError
from duetto.slurm import launch
from duetto.slurm.allocation import allocated
from duetto.slurm.environment import prepare_for_new_job
from duetto.slurm.job_options import SRUN, merged, refuse_heterogeneous, srun_variables
from duetto.slurm.messages import CommandError, error, warn
from duetto.slurm.parsing import Options
from duetto.slurm.running import RunningStep, Signals, StepLimits
from duetto.slurm.step import StepPlan, check_mpi, plan_step
from duetto.slurm.submission import SlurmSubmission

# The new job has exactly what these ask for, so its step takes them from the job.
_SPENT_ON_THE_JOB = (
    *("nodes", "nodelist", "nodefile", "exclude", "exclusive", "gpus", "gpus-per-node", "gres", "gpus-per-task"),
    *("cpus-per-gpu", "cpus-per-task", "ntasks-per-node"),
)
_NOT_FOR_A_STEP = ("begin", "dependency", "hold", "signal", "test-only")


def run(words: list[str]) -> int:
    given, command = SRUN.parse(words)
    refuse_heterogeneous(command)
    if given.get("mpi") == "list":
        print("MPI plugin types are...\n\tnone")
        return 0
    if not command:
        raise CommandError("No command given to execute.")
    job_id = given.get("jobid") or os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    options = SRUN.checked(merged(srun_variables(in_job=bool(job_id)), given))
    limits = StepLimits(options, in_job=bool(job_id))
    if "pty" in options and not all(map(os.isatty, (0, 1, 2))):
        warn("--pty is ignored, since srun's own input and output are not a terminal")
        del options["pty"]
    if "pty" in options:
        signals = None
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
    else:
        signals = Signals()
    with Client() as client:
        if job_id:
            if unusable := options.keys() & _NOT_FOR_A_STEP:
                raise CommandError(f"--{min(unusable)} is not supported for a step; give it when the job is submitted")
            return _run_step(client, _running_job(client, job_id), options, command, limits, signals)
        submission = SlurmSubmission(client, options, Path(command[0]).name)
        check_mpi(options, submission.shape.tasks or submission.shape.nodes)
        if "test-only" in options:
            submission.report_test()
            return 0
        prepare_for_new_job()
        with allocated(client, submission, options, command) as allocation:
            of_step = {name: value for name, value in options.items() if name not in _SPENT_ON_THE_JOB}
            of_step["ntasks"] = submission.metadata["ntasks"]
            allocation.status = _run_step(client, allocation.job, of_step, command, limits, signals)
        (ended,) = client.wait(allocation.job.id)
        if ended.state in ("cancelled", "timed_out") or "memory" in ended.reason:
            error(f"job {ended.id} was ended: {ended.reason or ended.state}")
            return allocation.status or 1
        return allocation.status


def _running_job(client: Client, job_id: str) -> JobStatus:
    try:
        job = client.status(job_id)
    except NotFoundError as failure:
        raise CommandError(f"Unable to confirm allocation for job {job_id}: Invalid job id specified") from failure
    if job.state != "running" or not job.allocation:
        raise CommandError(f"Unable to confirm allocation for job {job_id}: it is {job.state}; check SLURM_JOB_ID")
    return job


def _run_step(
    client: Client, job: JobStatus, options: Options, command: list[str], limits: StepLimits, signals: Signals | None
) -> int:
    step = plan_step(job, options)
    words = launch.command("task", command)
    if signals is None:
        return _run_on_terminal(client, job.id, step, words)
    outputs = [step.streams.outputs(task.file_values) for task in step.tasks]
    source = step.streams.open_input(step.tasks[0].file_values)
    processes = [
        client.exec(job.id, words, node=task.node, env=task.variables, cwd=step.directory, cpus=task.cpus)
        for task in step.tasks
    ]
    step.streams.pass_input(source, processes)
    return RunningStep(processes, [task.node for task in step.tasks], limits).wait(outputs, signals)


def _run_on_terminal(client: Client, job: int, step: StepPlan, words: list[str]) -> int:
    """As in Slurm, the first task gets the terminal. The others have no input, and their output is thrown away."""
    from duetto.cli import terminal

    silent = {f"DUETTO_SLURM_FILE_{descriptor}": os.devnull for descriptor in (0, 1, 2)}
    first, *others = [
        client.exec(
            job,
            words,
            node=task.node,
            env=task.variables | silent if rank else task.variables,
            cwd=step.directory,
            cpus=task.cpus,
            terminal=None if rank else terminal.size(),
        )
        for rank, task in enumerate(step.tasks)
    ]
    return max([terminal.attach(first), *(process.wait() for process in others)])
