"""The options and output that `simulate`, `compare` and `topology draft` have in common."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from duetto.cli.output import print_table, printable, warn
from duetto.platform.errors import InputError
from duetto.platform.formats.packaged import packaged_files

if TYPE_CHECKING:
    from duetto.replay import Inputs

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TRACE] [KEY=VALUE]...",
        help="A job log, then Hydra overrides. Without a log, a workload is generated.",
        show_default=False,
    ),
]
WorkloadOption = Annotated[
    str | None,
    typer.Option(
        "--workload",
        help="The workload to generate, by name or as a file; seed=N draws another.",
        autocompletion=lambda: list(packaged_files("workload")),
    ),
]
FormatOption = Annotated[
    str | None,
    typer.Option(
        "--format",
        help="csv, swf, sacct, slurm-db, gavel, or a column mapping by name or as a file. Detected by default.",
        autocompletion=lambda: ["csv", "swf", "sacct", "slurm-db", "gavel", *packaged_files("format")],
    ),
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="COLUMN=VALUE", help="Keep only these rows of the log. May be repeated."),
]
FieldsOption = Annotated[
    str | None, typer.Option("--fields", metavar="A,B,...", help="The columns of a log that has no header.")
]
PoliciesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--policy",
        "-p",
        help="As for simulate; repeat it. By default: fifo, sjf, easy, saf, planner and dual, and also srpt, las and "
        "market where jobs can be stopped.",
        autocompletion=lambda: list(packaged_files("policy")),
    ),
]
ReplaysOption = Annotated[
    int | None,
    typer.Option(
        min=1, max=1000, help="Runs of each policy; all but one are perturbed. By default 1, or 5 for a report."
    ),
]
RestartCostsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--resumable",
        metavar="DURATION",
        help="Also ask what if every job could be stopped, and took this long to restart. May be repeated.",
    ),
]
ReportOption = Annotated[Path | None, typer.Option(help="Write a self-contained HTML page.")]
REPLAYS_FOR_REPORT = 5


def gather_inputs(
    words: Sequence[str] | None,
    format_name: str | None,
    where: Sequence[str] | None,
    fields: str | None,
    workload: str | None = None,
    config_dir: Path | None = None,
) -> "Inputs":
    from duetto.replay import Inputs

    overrides = list(words or ())
    is_log = bool(overrides) and ("=" not in overrides[0] or os.path.lexists(overrides[0]))
    trace = overrides.pop(0) if is_log else None
    if trace is None and (format_name or where or fields):
        raise InputError("--format, --where and --fields say how to read a log, but none is given")
    selected: dict[str, list[str]] = {}
    for condition in where or ():
        column, equals, value = condition.partition("=")
        if not (column and equals):
            raise InputError(f"--where {condition!r}: write it as COLUMN=VALUE")
        selected.setdefault(column, []).append(value)
    columns = [name.strip() for name in fields.split(",")] if fields else []
    return Inputs(trace, workload, format_name, selected, columns, overrides, config_dir)


def check_output(path: Path | None, inputs: "Inputs", topologies: Sequence[str], policies: Sequence[str]) -> None:
    """Refuses, before a long replay, a file that could not be written or that the replay reads."""
    from duetto.platform.formats.outputs import check_outputs
    from duetto.platform.formats.traces.reader import read_trace

    check_outputs([path], inputs.files(topologies, policies))
    if path is not None and path.is_file() and inputs.trace is None:
        # In `compare --report jobs.csv` the option takes the log's name, and a workload is generated instead.
        try:
            read_trace(path)
        except InputError:
            return
        raise InputError(f"{path} is a job log, and would be replaced; name the log first, and then the file to write")


def print_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        print(f"duetto: note: {printable(note)}", file=sys.stderr)


def print_failure(policy: str, failure: str) -> None:
    warn(f"{policy} failed, and planner stood in for it, so the figures are not its own. Its first failure:")
    for line in failure.rstrip().splitlines():
        print(f"  {printable(line)}", file=sys.stderr)


def figure_cells(rows: Sequence[Mapping[str, float]]) -> tuple[list[str], list[list[str]]]:
    """The titles of the figures worth showing, and each row's cells under them."""
    from duetto.replay.descriptions import FIGURES, shown_figures

    keys = shown_figures(rows)
    cells = [[FIGURES[key].format(row[key]) if key in row else "-" for key in keys] for row in rows]
    return [FIGURES[key].title for key in keys], cells


def print_figures(
    rows: Mapping[str, Mapping[str, float]], extra: Mapping[str, Mapping[str, str]] | None = None
) -> None:
    """A row of metrics for each policy. `extra` has further columns, by title and then by policy."""
    extra = extra or {}
    titles, cells = figure_cells(list(rows.values()))
    lines = (
        [name, *own, *(column.get(name, "") for column in extra.values())]
        for name, own in zip(rows, cells, strict=True)
    )
    print_table(["policy", *titles, *extra], lines, right=[*titles, *extra])
