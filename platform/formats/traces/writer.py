"""Writes Duetto's CSV trace, and schedules. Needs neither polars nor numpy, so client commands can use it."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TextIO

from duetto.platform.formats.traces.formula_escape import as_cell
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.units import MILLI

Cell = str | float | None

_ALWAYS = (
    *("id", "submit", "runtime", "nodes", "cpus", "memory", "gpus", "fpgas"),
    *("user", "name", "priority", "limit", "estimate"),
)


class RecordedRun(NamedTuple):
    """One run of a job as it really happened, in the same seconds as its submission."""

    start: float
    end: float
    model: str  # of its main device
    outcome: str = ""
    progress: float | None = None  # the part of its work that the job had reported as done

    def as_text(self) -> str:
        remark = " ".join(filter(None, (self.outcome, "" if self.progress is None else f"{self.progress:.4g}")))
        return f"{self.start:.3f}-{self.end:.3f}@{self.model}" + (f" [{remark}]" if remark else "")


def write_trace(
    jobs: Sequence[TraceJob],
    file: TextIO,
    waits: Mapping[str, float] | None = None,
    runs: Mapping[str, Sequence[RecordedRun]] | None = None,
) -> None:
    """`waits` and `runs` say what really happened to each job, by its id. Rare columns appear only if used."""

    def cells(entry: TraceJob) -> dict[str, Cell]:
        recorded = (run.as_text() for run in (runs or {}).get(entry.id, ()))
        return _cells(entry) | {"wait": (waits or {}).get(entry.id), "runs": "|".join(recorded) or None}

    used = (column for job in jobs for column, value in cells(job).items() if value is not None)
    columns = list(dict.fromkeys([*_ALWAYS, *used]))
    write_csv(file, columns, ([*map(cells(job).get, columns)] for job in jobs))


def write_schedule(runs: Iterable[Sequence[Cell]], file: TextIO) -> None:
    """One row for each job, node and run."""
    write_csv(file, ("id", "node", "start", "end"), runs)


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Text that a spreadsheet would run as a formula is escaped."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_formatted, row) for row in rows)


def _formatted(cell: Cell) -> Cell:
    if isinstance(cell, str):
        return as_cell(cell.replace("\r", "\n"))  # readers end a line at either, and `csv` quotes only one
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _cells(entry: TraceJob) -> dict[str, Cell]:
    job, request = entry.job, entry.job.request
    return {
        "id": entry.id,
        "submit": job.submitted,
        "runtime": entry.runtime,
        "nodes": request.nodes,
        "cpus": request.millicpus / MILLI,
        "memory": request.memory,
        "gpus": request.milligpus / MILLI,
        "fpgas": request.fpgas,
        "user": job.user,
        "name": job.name,
        "priority": job.priority,
        "limit": job.limit,
        "estimate": job.estimate,
        "gpu_memory": request.gpu_memory or None,
        "cpu_units": request.cpu_units or None,
        "models": "|".join(request.models) or None,
        "labels": "|".join(map("=".join, request.labels)) or None,
        "allowed_nodes": "|".join(request.hosts) or None,
        "bitstream": request.bitstream,
        "program": job.program or None,
        "preemptible": "true" if job.preemptible else None,
        "startup": entry.startup or None,
        "restart": job.restart if job.resumable else None,
        "reports": entry.reports,
        **{f"speed.{model}": speed for model, speed in job.speeds},
        **{f"true_speed.{model}": speed for model, speed in entry.speeds},
    }
