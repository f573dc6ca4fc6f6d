"""The options and output that `simulate`, `compare` and `topology draft` have in common."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from duetto.cli.output import print_table, printable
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


def check_output(path: Path | None, inputs: "Inputs") -> None:
    """Refuses, before a long replay, a file that could not be written or that is the log itself."""
    if path is None:
        return
    if path.is_dir() or not os.access(path if os.path.lexists(path) else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    if inputs.trace and Path(inputs.trace).resolve() == path.resolve():
        raise InputError(f"{path} is the log that is being read; write to another file")


def print_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        print(f"duetto: note: {printable(note)}", file=sys.stderr)


def print_figures(
    rows: Mapping[str, Mapping[str, float]], extra: Mapping[str, Mapping[str, str]] | None = None
) -> None:
    """A row of metrics for each policy. `extra` has further columns, by title and then by policy."""
    from duetto.replay.describing import FIGURES

    extra = dict(extra or {})
    if any(figures.get("fallbacks") for figures in rows.values()):
        extra["fallbacks"] = {name: f"{figures.get('fallbacks', 0):,}" for name, figures in rows.items()}
    titles = [*(title for title, _ in FIGURES.values()), *extra]
    lines = (
        [
            name,
            *(spell(figures[key]) if key in figures else "-" for key, (_, spell) in FIGURES.items()),
            *(column.get(name, "") for column in extra.values()),
        ]
        for name, figures in rows.items()
    )
    print_table(["policy", *titles], lines, right=titles)
