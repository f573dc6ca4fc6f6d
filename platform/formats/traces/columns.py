"""Reads Duetto's own CSV, and any other through a column mapping."""

import math
import re
from collections.abc import Iterator

import polars as pl
from msgspec import structs

from duetto.platform.errors import InputError
from duetto.platform.formats.tables.cells import BLANKS, Cells, Spelling
from duetto.platform.formats.tables.layout import Layout, key
from duetto.platform.formats.tables.rows import LINE, refuse_overfull
from duetto.platform.formats.traces.formula_escape import ESCAPED
from duetto.platform.formats.traces.log import SKIP, SPEED, TRUE_SPEED, JobLog, divide_among_nodes
from duetto.platform.formats.traces.mapping import DERIVED_FIELDS, OWN_FIELDS, Column, ColumnMapping, Kind, kind_of
from duetto.platform.formats.traces.recorded_runs import summarise_runs
from duetto.platform.formats.traces.source import Source, number_repeats, start_from_zero

REQUIRED = ("id", "submit", "runtime")
_NO_LIMIT = ("unlimited", "infinite", "inf", "infinity")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MOST = {"amount": 1e9, "count": 1e9, "whole": 2.0**31, "size": 2.0**62, "duration": 1e12, "instant": 1e12}


def read_own_csv(source: Source) -> JobLog:
    """Duetto's CSV is written on purpose, so a row that makes no sense is an error rather than skipped."""
    source.require(REQUIRED, f"it has {', '.join(source.layout.names[:30])}. Another CSV needs --format MAPPING.yaml")
    mapping, unknown = _own_mapping(source.layout)
    log = _read(source, "csv", mapping, strict=True)
    for line, job in log.table.filter(~pl.col("id").is_first_distinct()).select(LINE, "id").head(1).iter_rows():
        raise InputError(f"{log.path}, line {line}, id: {job!r} is a duplicate; an earlier job has that id")
    if unknown := [name for name in unknown if name not in source.settings.where]:
        log.ignored_columns = unknown
    return log


def read_mapped(source: Source, name: str, mapping: ColumnMapping) -> JobLog:
    source.require(mapping.needs())
    log = _read(source, name, mapping, strict=False)
    number_repeats(log)
    log.machine = mapping.topology
    log.notes += mapping.notes
    return log


def _own_mapping(layout: Layout) -> tuple[ColumnMapping, list[str]]:
    """The mapping for a file in Duetto's own CSV, and the columns that Duetto does not know."""
    fields = {key(field): field for field in OWN_FIELDS}
    prefixes = {key(prefix): prefix for prefix in (SPEED, TRUE_SPEED)}
    columns: dict[str, str | Column] = {}
    unknown = []
    for name in filter(None, layout.names):
        before, dot, model = name.partition(".")
        if key(name) in fields:
            columns[fields[key(name)]] = name
        elif model.strip() and key(before + dot) in prefixes:
            columns[prefixes[key(before + dot)] + model.strip()] = name
        else:
            unknown.append(name)
    return ColumnMapping(columns), unknown


def _read(source: Source, name: str, mapping: ColumnMapping, *, strict: bool) -> JobLog:
    spelling = source.settings.spelling(source.layout)
    sources = mapping.sources()
    dated: set[bool] = set()

    def frames() -> Iterator[pl.DataFrame]:
        rows = 0
        for frame in source.rows(mapping.needs()):
            refuse_overfull(source.file, source.layout, frame)
            reader = _FieldReader(source, frame, sources, spelling, strict)
            table = pl.DataFrame({field: reader.read(field) for field in sources})
            dated.update(reader.submit_is_dated())
            if len(dated) > 1:
                raise InputError(f"{source.file.path}: some submission times are dates and others are numbers")
            table = _derive(table, mapping, first_number=rows + 1)
            if "runs" in sources:
                if True in dated:
                    raise InputError(f"{source.file.path}: `runs` counts seconds, so `submit` cannot hold dates")
                table = table.drop("runs", "wait", strict=False).hstack(
                    summarise_runs(*reader.cells("runs"), table["submit"])
                )
            rows += frame.height
            yield table.with_columns(frame[LINE], source.first_reason(frame, _skip_reasons(table)).alias(SKIP))

    log = source.gather(name, frames())
    log.table = log.table.drop(*DERIVED_FIELDS, strict=False)
    _refuse_total_row(log)
    if True in dated:
        start_from_zero(log)
    elif (
        sources["submit"].unit is None and source.settings.time_unit is None and _like_day_numbers(log.table["submit"])
    ):
        raise InputError(
            f"{log.path}: submission times such as {log.table['submit'][0]} may be a spreadsheet's dates, which count "
            "days; say trace.time_unit=d if they are, or trace.time_unit=s if they are seconds"
        )
    return log


def _refuse_total_row(log: JobLog) -> None:
    line, name, runtime = log.table[LINE, "id", "runtime"].row(-1)
    if re.fullmatch(r"(?i)(grand )?(totals?|sum):?", name) and math.isclose(2 * runtime, log.table["runtime"].sum()):
        raise InputError(f"{log.path}, line {line}: {name!r} is a sum, not a job; delete it")


def _like_day_numbers(times: pl.Series) -> bool:
    """Whether the times look like a spreadsheet's dates: day counts for 2000 to 2049, some with a time of day."""
    return len(times) > 1 and times.is_between(36526, 54789).all() and (times != times.floor()).any()


class _FieldReader:
    """Reads and checks one block's fields."""

    def __init__(
        self, source: Source, frame: pl.DataFrame, sources: dict[str, Column], spelling: Spelling, strict: bool
    ) -> None:
        self._sources, self._strict, self._path, self._spelling = sources, strict, source.file.path, spelling
        self._time_unit = source.settings.time_unit
        self._values = [given.column or field for field, given in sources.items() if kind_of(field) != "text"]
        constants = {field: pl.lit(given.value) for field, given in sources.items() if given.column is None}
        self._frame = frame.with_columns(**{f"value of {field}": value for field, value in constants.items()})

    def submit_is_dated(self) -> set[bool]:
        cells, column = self.cells("submit")
        return {cells.holds_dates(column)} if cells.text(column).count() else set()

    def read(self, field: str) -> pl.Series:
        given, kind = self._sources[field], kind_of(field) or "text"
        cells, column = self.cells(field)
        if kind == "text":
            values = cells.text(column).str.replace(ESCAPED, "$1") if self._strict else cells.text(column)
        elif kind == "flag":
            values = cells.text(column).str.to_lowercase().replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
            cells.refuse(column, values.is_null() & cells.text(column).is_not_null(), "is neither true nor false")
        else:
            readers = {"size": cells.size, "duration": cells.duration, "instant": cells.instant}
            if kind == "instant" and given.unit is None:
                given = structs.replace(given, unit=self._time_unit)
            values = readers[kind](column, given.factor(kind)) if kind in readers else cells.number(column)
            if given.times:
                values *= cells.number(given.times)
            values = self._checked(field, kind, (values * given.scale).round(9) if given.scale != 1 else values)
        if field == "id" or (self._strict and field in REQUIRED):
            cells.refuse(column, values.is_null(), "is missing")
        return values

    def cells(self, field: str) -> tuple[Cells, str]:
        given, frame = self._sources[field], self._frame
        column = given.column or f"value of {field}"
        if given.missing:
            frame = frame.with_columns(frame[column].replace(list(given.missing), None))
        blanks = (*BLANKS, *_NO_LIMIT) if field == "limit" else BLANKS
        return Cells(self._path, frame, self._spelling, self._values, blanks), column

    def _checked(self, field: str, kind: Kind, values: pl.Series) -> pl.Series:
        cells, column = self.cells(field)
        cells.refuse(
            column, values.abs() > _MOST[kind], "is too large" + "; set trace.time_unit=ms or =us" * (kind == "instant")
        )
        if kind in ("count", "whole"):
            cells.refuse(column, values != values.floor(), "is not a whole number")
        if field in ("gpus", "total_gpus"):
            cells.refuse(column, (values > 1) & (values != values.floor()), "is neither whole nor part of one GPU")
        if kind == "whole":
            return values
        needs_more = field in ("nodes", "limit", "reports")
        wrong = values <= 0 if needs_more else values < 0
        if self._strict:
            cells.refuse(column, wrong, "must be above 0" if needs_more else "is negative")
        elif field in ("limit", "estimate", "wait", "nodes", "runtime", "restart", "reports") or kind == "instant":
            return values.set(wrong.fill_null(False), None)  # logs write -1 or 0 for what they do not know
        else:
            cells.refuse(column, wrong, "is negative; if it stands for none, list it under `missing` in the mapping")
        return values


def _derive(table: pl.DataFrame, mapping: ColumnMapping, first_number: int) -> pl.DataFrame:
    """Adds what the log gives only indirectly."""
    has = set(table.columns)
    derived = {}
    if "id" not in has:
        derived["id"] = pl.int_range(first_number, first_number + pl.len()).cast(pl.String)
    if "runtime" not in has:
        derived["runtime"] = (pl.col("end") - pl.col("start")).round(6)
    if "start" in has and "wait" not in has:
        derived["wait"] = (pl.col("start") - pl.col("submit")).round(6).clip(0)
    if has & {"total_gpus", "total_cpus", "total_memory"}:
        sizes = {"total_gpus": mapping.gpus_per_node, "total_cpus": mapping.cpus_per_node}
        least = ((pl.col(total) / size).ceil() for total, size in sizes.items() if total in has and size)
        nodes = pl.max_horizontal(1.0, *least)
        derived["nodes"] = pl.col("nodes").fill_null(nodes) if "nodes" in has else nodes
    return divide_among_nodes(table.with_columns(**derived))


def _skip_reasons(table: pl.DataFrame) -> dict[str, pl.Series]:
    unknown = table["runtime"].is_null()
    reasons = {"no submission time": table["submit"].is_null()}
    for field, reason in (("start", "never started"), ("end", "not finished")):
        if field in table.columns:
            reasons[reason] = unknown & table[field].is_null()
    return {**reasons, "no run time": unknown, "ends before it starts": table["runtime"] < 0}
