"""Gavel's traces, whose jobs are numbers of training steps, timed by its table of measured throughputs."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
import polars as pl

from duetto.platform.errors import InputError
from duetto.platform.formats.documents import read_bytes
from duetto.platform.formats.tables.cells import Cells
from duetto.platform.formats.tables.layout import Layout
from duetto.platform.formats.tables.rows import LINE, refuse_overfull
from duetto.platform.formats.traces.log import SKIP, SPEED, JobLog
from duetto.platform.formats.traces.source import Source

FIELDS = ("type", "command", "steps_flag", "needs_data", "steps", "arrival", "gpus")
_REFERENCE = "v100"  # has speed 1
_ENTRY = re.compile(r"\('(.+)', (\d+)\)")


class _Rates(msgspec.Struct):
    null: float  # steps per second when it runs alone


def find_gavel(layouts: Sequence[Layout]) -> Layout | None:
    rows = (row for row in layouts if len(row.names) == len(FIELDS) and re.fullmatch(r"--?[a-z_]+", row.names[2]))
    return next((row.with_header(FIELDS) for row in rows if row.names[4].isdigit()), None)


def read_gavel(source: Source) -> JobLog:
    if source.settings.throughputs is None:
        raise InputError(
            f"{source.file.path}: a Gavel trace counts steps, not seconds; "
            "add trace.throughputs=PATH, the path of Gavel's simulation_throughputs.json"
        )
    rates = _read_rates(Path(source.settings.throughputs))
    models = [model for model in rates.columns if model not in ("type", "gpus")]
    spelling = source.settings.spelling(source.layout)

    def convert(frame: pl.DataFrame) -> pl.DataFrame:
        refuse_overfull(source.file, source.layout, frame)
        cells = Cells(source.file.path, frame, spelling, FIELDS[4:])
        numbers = {column: cells.number(column) for column in FIELDS[4:]}
        for column, values in numbers.items():
            cells.refuse(column, (values < 0).fill_null(True), "is missing or negative")
        table = frame.select(LINE, "type", **numbers).join(rates, ["type", "gpus"], "left", maintain_order="left")
        unmeasured = (table[_REFERENCE] <= 0).fill_null(True)
        runtime = (pl.col("steps") / pl.col(_REFERENCE)).round(3)
        return table.select(
            LINE,
            "gpus",
            source.first_reason(frame, {"no throughput for its type and number of GPUs": unmeasured}).alias(SKIP),
            *((pl.col(model).fill_null(0) / pl.col(_REFERENCE)).round(6).alias(SPEED + model) for model in models),
            id=pl.col(LINE).cast(pl.String),
            submit="arrival",
            name="type",
            runtime=runtime,
            estimate=runtime,
        )

    log = source.gather("gavel", map(convert, source.rows(["type", *FIELDS[4:]])))
    log.notes.append("As in Gavel, every job's run time and speed on each GPU model are known in advance.")
    return log


def _read_rates(path: Path) -> pl.DataFrame:
    """Steps per second, by job type and GPUs, with a column for each model."""
    try:
        tables = msgspec.json.decode(read_bytes(path), type=dict[str, dict[str, _Rates]])
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: not Gavel's table of throughputs: {error}") from error
    rows = [
        (entry[1], float(entry[2]), model, rates.null)
        for model, table in tables.items()
        for name, rates in table.items()
        if not model.endswith("_unconsolidated") and (entry := _ENTRY.fullmatch(name))
    ]
    if not any(model == _REFERENCE for _, _, model, _ in rows):
        raise InputError(f"{path}: not Gavel's table of throughputs: it has none for {_REFERENCE}")
    return pl.DataFrame(rows, ["type", "gpus", "model", "rate"], orient="row").pivot("model", values="rate")
