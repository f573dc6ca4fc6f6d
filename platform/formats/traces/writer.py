"""Writes Duetto's CSV trace, and schedules. Needs neither polars nor numpy, so client commands can use it."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from duetto.platform.errors import InputError
from duetto.platform.formats.traces.escaping import as_cell
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.units import MILLI

Cell = str | float | None

_ALWAYS = (
    *("id", "submit", "runtime", "nodes", "cpus", "memory", "gpus", "fpgas"),
    *("user", "name", "priority", "limit", "estimate"),
)


@contextmanager
def output_file(path: Path) -> Iterator[TextIO]:
    """A text file to write to; a failure names the file and the cause."""
    try:
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_trace(jobs: Sequence[TraceJob], file: TextIO, waits: Mapping[str, float] | None = None) -> None:
    """`waits` has how long each job really waited, by its id in the trace. Rare columns appear only if used."""
    used = (column for job in jobs for column, value in _cells(job).items() if value is not None)
    columns = list(dict.fromkeys([*_ALWAYS, *used]))
    rows = ([*map(_cells(job).get, columns), *([waits.get(job.id)] if waits else [])] for job in jobs)
    _write(file, [*columns, *(["wait"] if waits else [])], rows)


def write_schedule(runs: Iterable[Sequence[Cell]], file: TextIO) -> None:
    """One row for each job, node and run."""
    _write(file, ("id", "node", "start", "end"), runs)


def _write(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_spelt, row) for row in rows)


def _spelt(cell: Cell) -> Cell:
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
        "bitstream": request.bitstream,
        "program": job.program or None,
        "preemptible": "true" if job.preemptible else None,
        "startup": entry.startup or None,
        "restart": job.restart if job.resumable else None,
        "reports": entry.reports,
        **{f"speed.{model}": speed for model, speed in job.speeds},
        **{f"true_speed.{model}": speed for model, speed in entry.speeds},
    }
