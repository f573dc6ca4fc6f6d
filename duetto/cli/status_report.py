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

_ATTEMPT_COLUMNS = ["ATTEMPT", "STARTED", "TIME", "OUTCOME", "EXIT", "PROGRESS", "WHERE", "REASON"]


def quick(words: Sequence[str]) -> bool:
    """Report if the words after `status` are just an id, with or without `--json`. Says whether they were."""
    ids = [word for word in words if word != "--json"]
    if len(ids) != 1 or not ids[0].isdecimal():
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
            ("needs", _needs(job.resources)),
            ("time limit", job.time_limit and format_duration(job.time_limit)),
            ("resumable", _resumable(job)),
            ("priority", job.priority or None),
            ("tag", job.tag),
            ("placed on", place_text(job.allocation)),
            ("submitted", time_text(job.submitted)),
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


def _resumable(job: JobStatus) -> str:
    stops = f"stopped {job.stops:,} time{'s' * (job.stops != 1)}" if job.stops else ""
    return "; ".join(filter(None, ["yes", stops, job.not_stoppable])) if job.resumable else ""


def _needs(resources: dict[str, Any]) -> str:
    parts = []
    for key, value in resources.items():
        if not value or (key, value) == ("nodes", 1):
            continue
        if isinstance(value, dict):
            value = [f"{label}={text}" for label, text in value.items()]
        if isinstance(value, list | str):
            parts.append(f"{key} {value if isinstance(value, str) else ' '.join(value)}")
        else:
            parts.append(f"{key} {format_size(value) if key.endswith('memory') else format(value, 'g')}")
    return ", ".join(parts)
