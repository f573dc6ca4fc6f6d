"""What `duetto status` prints. Scripts call it in loops, so its plain form runs without loading Typer."""

import shlex
import time
from collections.abc import Sequence
from typing import Any

from duetto.cli.output import print_json, print_table
from duetto.cli.queueing import forecast_text, outcome_text, place_text, print_fields, progress_text, time_text
from duetto.client import Client
from duetto.client.results import AttemptStatus, JobStatus
from duetto.platform.units import format_duration, format_size

_IDLE_SHOWN_AFTER = 60.0
_ATTEMPT_COLUMNS = ["ATTEMPT", "STARTED", "TIME", "OUTCOME", "EXIT", "PROGRESS", "WHERE", "REASON"]


def quick(words: Sequence[str]) -> bool:
    """Report if the words after `status` are just an id, with or without `--json`. Says whether they were."""
    ids = [word for word in words if word != "--json"]
    if len(ids) != 1 or not ids[0].replace("_", "", 1).isdecimal():
        return False
    report(ids[0], "--json" in words)
    return True


def report(job_id: str, as_json: bool) -> None:
    with Client() as client:
        job = client.status(job_id)
    if as_json:
        print_json(job.as_dict())
        return
    print_fields(
        [
            ("id", job.id),
            ("name", job.name),
            ("state", outcome_text(job)),
            ("progress", progress_text(job.progress)),
            ("expected end", job.expected_end and forecast_text(job.expected_end)),
            ("tasks", ", ".join(f"{count:,} {state}" for state, count in job.tasks.items())),
            ("array", job.array_id and f"index {job.array_index} of array {job.array_id}"),
            ("user", job.user),
            ("command", shlex.join(job.command)),
            ("directory", job.directory),
            ("image", job.image),
            ("output", job.output),
            ("errors", job.error),
            ("needs", _needs(job.resources)),
            ("time limit", job.time_limit and format_duration(job.time_limit)),
            ("resumable", _resumable(job)),
            ("priority", job.priority or None),
            ("tag", job.tag),
            ("after", ", ".join(f"{one['job']} ({one['on']})" for one in job.after)),
            ("placed on", place_text(job.allocation)),
            ("used", _used(job)),
            ("submitted", time_text(job.submitted) + (f" by job {job.submitted_by}" if job.submitted_by else "")),
            ("not before", job.not_before and time_text(job.not_before)),
            ("started", job.started and time_text(job.started)),
            ("ended", job.ended and time_text(job.ended)),
        ]
    )
    if job.history[1:] or (job.history and not job.done and (job.history[0].outcome or job.history[0].reason)):
        print()
        print_table(_ATTEMPT_COLUMNS, map(_attempt_row, job.history), right=["TIME", "PROGRESS"])


def _attempt_row(attempt: AttemptStatus) -> list[object]:
    return [
        attempt.number,
        time_text(attempt.started),
        format_duration(max((attempt.ended or time.time()) - attempt.started, 0)),
        attempt.outcome or ("stopping" if attempt.reason else "running"),
        attempt.exit_code or "",
        progress_text(attempt.progress),
        place_text(attempt.allocation),
        attempt.reason,
    ]


def _used(job: JobStatus) -> str:
    """What has been measured, such as `3.2 h of CPU time, 1.5 GiB of memory at most, GPUs 87% busy`."""
    parts = [
        job.cpu_seconds is not None and f"{format_duration(job.cpu_seconds)} of CPU time",
        job.peak_memory and f"{format_size(job.peak_memory)} of memory at most",
        job.gpu_utilization is not None and f"GPUs {job.gpu_utilization:.0%} busy",
    ]
    if job.gpu_idle_since is not None and (idle := time.time() - job.gpu_idle_since) >= _IDLE_SHOWN_AFTER:
        parts.append(f"and idle for the last {format_duration(round(idle))}")
    return ", ".join(part for part in parts if isinstance(part, str))


def _resumable(job: JobStatus) -> str:
    stops = f"stopped {job.stops:,} time{'s' * (job.stops != 1)}" if job.stops else ""
    return (
        "; ".join(filter(None, ["yes", "queued again at its limit" * job.requeue_at_limit, stops, job.not_stoppable]))
        if job.resumable
        else ""
    )


def _needs(resources: dict[str, Any]) -> str:
    parts = []
    for key, value in resources.items():
        if not value or (key, value) == ("nodes", 1):
            continue
        if isinstance(value, dict):
            value = [f"{label}={text}" for label, text in value.items()]
        if value is True:
            parts.append(key)
        elif isinstance(value, list | str):
            parts.append(f"{key.replace('_hosts', '')} {value if isinstance(value, str) else ' '.join(value)}")
        else:
            parts.append(f"{key} {format_size(value) if key.endswith('memory') else format(value, 'g')}")
    return ", ".join(parts)
