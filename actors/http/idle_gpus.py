"""Which running jobs hold GPUs that they do not use, for the page and the metrics."""

from typing import NamedTuple

from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.units import MILLI


class IdleGpus(NamedTuple):
    job: int
    user: str
    gpus: float
    seconds: float


def idle_gpus(scheduler: Scheduler) -> list[IdleGpus]:
    """The job that has wasted the most GPU time comes first."""
    now, running = scheduler.clock(), scheduler.core.running
    idle = []
    for job, idleness in scheduler.gpu_idleness.items():
        if idleness.idle_since is not None and (run := running.get(job)):
            gpus = run.job.request.milligpus * len(run.shares) / MILLI
            idle.append(IdleGpus(job, run.job.user, gpus, now - idleness.idle_since))
    return sorted(idle, key=lambda one: -one.gpus * one.seconds)
