"""What Slurm's two accounting formats have in common: from rows with `sacct`'s field names to jobs."""

from collections.abc import Iterable

import polars as pl

from duetto.platform.formats.hostlists import expand_hosts
from duetto.platform.formats.tables.cells import BLANKS, Cells, Spelling
from duetto.platform.formats.tables.rows import LINE
from duetto.platform.formats.traces.log import SKIP, JobLog, divide_among_nodes
from duetto.platform.formats.traces.source import Source, drop_skipped, number_repeats, start_from_zero
from duetto.platform.formats.traces.tres import TOTALS, ResourceParser
from duetto.platform.units import parse_duration

TIME_FIELDS = (
    *("Submit", "Eligible", "Start", "End"),
    *("Elapsed", "ElapsedRaw", "Suspended", "Timelimit", "TimelimitRaw"),
)
MALFORMED = "malformed"
"""In the frames given to `read_slurm_jobs`: whether the row's cells could not be told apart."""

_BLANKS = (*BLANKS, "unlimited", "partition_limit", "invalid", "infinite")
_UNFINISHED = "^(?:RUNNING|SUSPENDED|COMPLETING|CONFIGURING|R$|S$)"


def read_slurm_jobs(source: Source, format_name: str, spelling: Spelling, frames: Iterable[pl.DataFrame]) -> JobLog:
    """The frames have no steps. Their columns are `id`, `MALFORMED`, and any of `sacct`'s fields, as text."""
    resources = ResourceParser()
    log = source.gather(format_name, (_jobs(source, frame, spelling, resources) for frame in frames))
    if log.table["id"].n_unique() < log.table.height:  # exports of overlapping periods were joined
        seen = ~pl.struct("id", "submit", "wait", "runtime").is_first_distinct()
        log.table = drop_skipped(log, log.table.with_columns(pl.when(seen).then(pl.lit("listed twice")).alias(SKIP)))
    _join_components(log)
    number_repeats(log)
    if delayed := log.table["delayed"].sum():
        log.notes.append(f"{delayed:,} jobs arrive when Slurm found them eligible, after their holds and dependencies.")
    _divide(log, source.settings.shards_per_gpu)
    log.table = log.table.drop("delayed", *TOTALS)
    start_from_zero(log)
    return log


def _jobs(source: Source, frame: pl.DataFrame, spelling: Spelling, resources: ResourceParser) -> pl.DataFrame:
    cells = Cells(source.file.path, frame, spelling, TIME_FIELDS, _BLANKS)
    submit, eligible, start, end = (_date(cells, column, source.settings.time_unit) for column in TIME_FIELDS[:4])
    between = end - start - _duration(cells, "Suspended").fill_null(0)  # Elapsed leaves out suspended time too
    runtime = cells.duration("ElapsedRaw").fill_null(_duration(cells, "Elapsed")).fill_null(between)
    limit = _duration(cells, "Timelimit").fill_null(cells.duration("TimelimitRaw", unit=60))
    state, hosts = cells.text("State").str.to_uppercase(), cells.text("NodeList")
    # Slurm gives a job that was cancelled while waiting its time of cancellation as both start and end.
    unplaced = hosts.str.to_lowercase().eq("none assigned") | (state.str.starts_with("CA") & (runtime == 0))
    reasons = {
        "row does not line up with the columns": frame[MALFORMED],
        "still waiting": state.is_in(["PENDING", "PD"]),
        "ran on another cluster of the federation": state.is_in(["REVOKED", "RV"]),
        "never started": (start.is_null() & ("Start" in frame.columns)) | unplaced,
        "still running": state.str.contains(_UNFINISHED) | (end.is_null() & ("End" in frame.columns)),
        "no submission time": submit.is_null(),
        "no run time": runtime.is_null() | (runtime < 0),
    }
    delayed = ((eligible > submit) & (eligible <= start)).fill_null(False) & (source.settings.arrival == "eligible")
    arrival = eligible.zip_with(delayed, submit)
    return frame.select(
        LINE,
        "id",
        source.first_reason(frame, reasons).alias(SKIP),
        submit=arrival,
        runtime=runtime,
        limit=pl.when(limit > 0).then(limit),
        wait=(start - arrival).clip(0),
        delayed=delayed,
        user=cells.text("User").fill_null(cells.text("UID")),
        name=cells.text("JobName"),
        partition=cells.text("Partition"),
        hosts=hosts,
    ).hstack(resources.parse(cells))


def _join_components(log: JobLog) -> None:
    """Makes one job of the components of a heterogeneous job, `41+0` and `41+1`, where one request can describe them.

    That needs them to be in one partition, and to agree on whether they use GPUs and on their model.
    """
    is_component = pl.col("id").str.contains("+", literal=True)
    components = log.table.filter(is_component)
    if components.is_empty():
        return
    # A requeued job has a set of components for each run.
    job = [pl.col("id").str.split("+").list.first(), pl.col("submit") + pl.col("wait").fill_null(0)]
    kind = pl.struct("partition", "models", *(pl.col(total).fill_null(0) > 0 for total in TOTALS[2:]))
    components = components.with_columns(leader=job[0], began=job[1]).with_columns(
        alike=kind.n_unique().over("leader", "began") == 1
    )
    joined = (
        components.filter("alike")
        .group_by("leader", "began", maintain_order=True)
        .agg(
            pl.col(LINE, "submit", "user", "name", "partition", "models", "ran_on", "wait", "delayed").first(),
            pl.col("runtime", "limit").max(),
            pl.col("nodes", *TOTALS).sum(),
            hosts=pl.col("hosts").drop_nulls().unique(maintain_order=True).str.join(",").replace("", None),
        )
        .rename({"leader": "id"})
    )
    # Components may share a node.
    distinct = [hosts and float(len(expand_hosts(hosts))) for hosts in joined["hosts"]]
    joined = joined.with_columns(nodes=pl.Series(distinct, dtype=pl.Float64).fill_null(joined["nodes"]))
    apart = components.filter(~pl.col("alike"))
    log.steps += components.height - apart.height - joined.height
    parts = [log.table.filter(~is_component), joined, apart]
    log.table = pl.concat([part.select(log.table.columns) for part in parts]).sort(LINE)
    if joined.height:
        log.notes.append(
            f"{joined.height:,} heterogeneous jobs are each replayed as one job, on equal parts of its nodes."
        )
    if apart.height:
        log.notes.append(
            f"{apart['leader'].n_unique():,} heterogeneous jobs mix partitions or kinds of device. Each of their "
            f"{apart.height:,} components is replayed as a job of its own, so they need not start together."
        )


def _divide(log: JobLog, shards_per_gpu: int | None) -> None:
    """Slurm records totals, and not how they were divided among a job's nodes."""
    table = divide_among_nodes(log.table)
    extra = (table["gpus"] * table["nodes"] - table["total_gpus"]).round(6).fill_null(0)
    if jobs := (extra >= 1).sum():
        log.notes.append(
            f"{jobs:,} jobs had GPUs that do not divide evenly among their nodes. Each node's part is rounded up, "
            f"which adds {extra.filter(extra >= 1).sum():,.0f} GPUs to those jobs in all."
        )
    log.table = table.with_columns(
        shards=pl.when(pl.col("total_shards") > 0).then(pl.col("total_shards") / pl.col("nodes"))
    )
    if shards_per_gpu:
        log.table = log.with_shards_as_gpus(pl.lit(shards_per_gpu)).table.drop("shards")
    else:
        log.table = log.with_shards_as_gpus(pl.col("shards").max()).table


def _date(cells: Cells, column: str, unit: str | None) -> pl.Series:
    if unit:
        return cells.instant(column, parse_duration(f"1{unit}"))
    seconds = cells.instant(column)
    cause = "is not a date; set SLURM_TIME_FORMAT=standard for sacct, or give its unit, as in trace.time_unit=ms"
    cells.refuse(column, (seconds > 0) & ~seconds.is_between(1e8, 1e11), cause)
    return seconds


def _duration(cells: Cells, column: str) -> pl.Series:
    """Slurm leaves out the hours of some short times."""
    text = cells.text(column)
    short = text.str.contains(r"^[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?$").fill_null(False)
    if short.any():
        cells = cells.rewritten(("00:" + text).zip_with(short, text).alias(column))
    return cells.duration(column)
