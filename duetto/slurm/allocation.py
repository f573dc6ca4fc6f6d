"""An interactive job that holds its nodes for as long as `salloc` or `srun` needs them."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from duetto.client import Client, JobStatus
from duetto.client.job_process import JobProcess
from duetto.platform.errors import DuettoError
from duetto.slurm import launch
from duetto.slurm.messages import CommandError, tell
from duetto.slurm.parsing import Options
from duetto.slurm.submission import SlurmSubmission
from duetto.slurm.values import whole_number

# The job ends when this does: with the status that it is sent, or at once if its caller dies.
_HOLDER = ["/bin/sh", "-c", 'trap "" INT QUIT USR1 USR2; read status; exit "${status:-1}"']
_QUIET_SECONDS = 1.0  # A job that starts this soon is not said to have waited.
_LONGEST_PAUSE = 0.5


@dataclass
class Allocation:
    """Set `status` to the exit status that the job is to end with."""

    job: JobStatus
    holder: JobProcess
    status: int = 1


@contextmanager
def allocated(
    client: Client, submission: SlurmSubmission, options: Options, command: list[str]
) -> Iterator[Allocation]:
    """Inside, this process has the job's variables, so that `srun` starts steps in it."""
    submission.request["interactive"] = True
    job_id = submission.submit(command)
    with cancelled_on_failure(job_id), tempfile.TemporaryDirectory(prefix="duetto-steps-") as steps:
        job = wait_for_start(client, job_id, options)
        os.environ.update(submission.variables, **{launch.STEPS_FOLDER: steps})
        os.environ.update(launch.allocation_variables(job_id, [share.node for share in job.allocation]))
        with client.exec(job_id, _HOLDER, main=True) as holder:
            holder.wait_started()
            yield (allocation := Allocation(job, holder))
            with suppress(DuettoError):  # The job may have been cancelled, or have reached its limit.
                holder.write(b"%d\n" % allocation.status)
                holder.wait()


@contextmanager
def cancelled_on_failure(job_id: int) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(DuettoError), Client(patience=0) as client:
            client.cancel(job_id)
        raise


def patience(options: Options) -> float:
    """How long --immediate lets a job or a step wait. Even one that need not wait takes a moment to start."""
    if "immediate" not in options:
        return float("inf")
    return max(whole_number(options["immediate"] or "0", "immediate", 0), _QUIET_SECONDS)


def wait_for_start(client: Client, job_id: int, options: Options) -> JobStatus:
    began, pause, has_waited = time.monotonic(), 0.01, False
    while (job := client.status(job_id)).state == "pending":
        waited = time.monotonic() - began
        if waited > patience(options):
            raise CommandError(f"Unable to allocate resources: {client.why(job_id)['message']}")
        if waited > _QUIET_SECONDS and not has_waited and "quiet" not in options:
            has_waited = True
            tell(f"job {job_id} queued and waiting for resources")
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    if job.state != "running":
        raise CommandError(f"Job allocation {job_id} has been revoked: {job.reason or job.state}")
    if has_waited:
        tell(f"job {job_id} has been allocated resources")
    return job
