"""`duetto idle`"""

import sys
import time
from typing import Annotated

import typer

from duetto.cli.output import JsonFlag, print_json, print_table
from duetto.cli.queueing import place_text
from duetto.client import Client, JobStatus
from duetto.platform.units import format_duration, parse_duration

PANEL = "Service"


def command(
    least: Annotated[str, typer.Option("--for", metavar="DURATION", help="Idle for at least this long.")] = "10m",
    user: Annotated[str, typer.Option(help="Only this user's.", show_default=False)] = "",
    as_json: JsonFlag = False,
) -> None:
    """List running jobs that hold idle GPUs, the most wasteful first. Idle means under 5% utilisation."""
    seconds = parse_duration(least)
    with Client() as client:
        holding = [job for job in client.jobs(states="running", user=user) if job.resources["gpus"]]
    now = time.time()

    def idle_for(job: JobStatus) -> float:
        return max(now - (job.gpu_idle_since or now), 0)

    idle = [job for job in holding if job.gpu_idle_since is not None and idle_for(job) >= seconds]
    idle.sort(key=lambda job: -idle_for(job) * _gpus(job))
    if as_json:
        print_json([job.as_dict() for job in idle])
    else:
        print_table(
            ["ID", "NAME", "USER", "GPUS", "IDLE FOR", "MEAN USE", "WHERE"],
            (
                [
                    *(job.id, job.name, job.user, f"{_gpus(job):g}", format_duration(round(idle_for(job)))),
                    *(f"{job.gpu_utilization or 0:.0%}", place_text(job.allocation)),
                ]
                for job in idle
            ),
            right=["ID", "GPUS", "IDLE FOR", "MEAN USE"],
        )
    if unknown := sum(job.gpu_utilization is None for job in holding):
        print(f"The GPUs of {unknown:,} running job{'s' * (unknown != 1)} report no utilisation.", file=sys.stderr)


def _gpus(job: JobStatus) -> float:
    return float(job.resources["gpus"] * job.resources["nodes"])
