"""Slurm's accounting log, as `sacct` prints it."""

import re
from collections.abc import Sequence

import polars as pl

from duetto.platform.errors import InputError
from duetto.platform.formats.tables.cells import BLANKS, Cells, Spelling
from duetto.platform.formats.tables.layout import Layout, key
from duetto.platform.formats.tables.rows import LINE, RAW, WIDTH
from duetto.platform.formats.traces.log import SKIP, JobLog
from duetto.platform.formats.traces.source import Source, number_repeats, set_aside, start_from_zero
from duetto.platform.formats.traces.tres import RESOURCE_FIELDS, Resources

COMMAND = (
    "sacct -aXP -S START -o JobID,User,Partition,Submit,Eligible,Start,End,Elapsed,Timelimit,State,"
    "ReqTRES,AllocTRES,NodeList,JobName"
)
XDMOD_FIELDS = (
    *("JobID", "JobIDRaw", "Cluster", "Partition", "QOS", "Account", "Group", "GID", "User", "UID", "Submit"),
    *("Eligible", "Start", "End", "Elapsed", "ExitCode", "State", "NNodes", "NCPUS", "ReqCPUS", "ReqMem", "ReqTRES"),
    *("AllocTRES", "Timelimit", "NodeList", "JobName"),
)
_TIMES = ("Submit", "Eligible", "Start", "End", "Elapsed", "ElapsedRaw", "Timelimit", "TimelimitRaw")
_FIELDS = ("JobID", "JobIDRaw", "User", "UID", "JobName", "Partition", "State", "NodeList", *_TIMES, *RESOURCE_FIELDS)
_BLANKS = (*BLANKS, "unlimited", "partition_limit", "invalid", "infinite")
_JOB_ID = r"\d+(?:[_+.]\S*)?"
_UNFINISHED = "^(?:RUNNING|SUSPENDED|COMPLETING|CONFIGURING|R$|S$)"
_FREE_TEXT = {"jobname", "comment", "admincomment", "systemcomment", "constraints", "submitline", "workdir", "extra"}
_SHAPES = {
    **dict.fromkeys(("jobid", "jobidraw"), r"\d[^|]*"),
    **dict.fromkeys(("submit", "eligible", "start", "end"), r"\d[\d\-/.:T ]{8,}|Unknown|None"),
    **dict.fromkeys(("ncpus", "nnodes", "alloccpus", "elapsedraw"), r"\d[\d.KM]*"),
    **dict.fromkeys(("elapsed", "suspended"), r"[\d-]+:[\d:]+|INVALID"),
    **dict.fromkeys(("uid", "gid", "priority"), r"\d*"),
    "timelimit": r"[\d-]+:[\d:]+|[A-Za-z_]*",
    "timelimitraw": r"\w*",
    "exitcode": r"\d+:\d+",
    "state": r"[A-Z][^|]*",
}
"""Fields whose look is certain, by which a row with bars in its free text can be lined up again."""


def find_sacct(layouts: Sequence[Layout], fields: Sequence[str] = ()) -> Layout | None:
    """A table headed by sacct's field names, or one without a header: in the order of `fields`, or Open XDMoD's."""
    for layout in layouts:
        if (layout.has("JobID") or layout.has("JobIDRaw")) and sum(map(layout.has, _FIELDS)) > 2:
            return layout
    names = [field.partition("%")[0] for field in fields] or XDMOD_FIELDS
    keys = list(map(key, names))
    rows = [layout for layout in layouts if len(layout.names) >= len(names)]
    if not fields:
        rows = [row for row in rows if re.fullmatch(r"\d+:\d+", row.names[keys.index("exitcode")])]
    if (at := next((keys.index(name) for name in ("jobid", "jobidraw") if name in keys), None)) is None:
        return None
    return next((row.headed(names) for row in rows if re.fullmatch(_JOB_ID, row.names[at])), None)


def read_sacct(source: Source) -> JobLog:
    layout = source.layout
    advice = f"export the log with: {COMMAND}"
    source.require(["Submit", "JobIDRaw" if layout.has("JobIDRaw") else "JobID"], advice)
    if not layout.has("ElapsedRaw") and not layout.has("Start", "End"):
        source.require(["Elapsed"], advice)
    spelling = source.settings.spelling(layout)
    resources, steps = Resources(), 0

    def convert(frame: pl.DataFrame) -> pl.DataFrame:
        nonlocal steps
        frame = _lined_up(source, frame)
        job_id = frame["JobID" if layout.has("JobID") else "JobIDRaw"]
        if layout.spans:
            _refuse_truncated(Cells(source.file.path, frame, spelling, ()))
        is_step = job_id.str.contains(r"^\d[^.]*\.").fill_null(False)
        steps += int(is_step.sum())
        return _jobs(source, frame.with_columns(id=job_id).filter(~is_step), spelling, resources)

    log = source.gather("sacct", map(convert, source.rows(_FIELDS)))
    log.steps = steps
    if log.table["id"].n_unique() < log.table.height:  # exports of overlapping periods were joined
        seen = ~pl.struct("id", "submit", "wait", "runtime").is_first_distinct()
        log.table = set_aside(log, log.table.with_columns(pl.when(seen).then(pl.lit("listed twice")).alias(SKIP)))
        number_repeats(log)
    if delayed := log.table["delayed"].sum():
        log.notes.append(f"{delayed:,} jobs arrive when Slurm found them eligible, after their holds and dependencies.")
    log.table = log.table.drop("delayed")
    start_from_zero(log)
    return log


def _lined_up(source: Source, frame: pl.DataFrame) -> pl.DataFrame:
    """sacct does not escape its separator. Rows that cannot be mended lose their cells, and so are skipped."""
    layout = source.layout
    columns = [column for column in frame.columns if column not in (LINE, WIDTH, RAW)]
    width = len(layout.names) - (not layout.names[-1])
    odd = (frame[WIDTH] < width) | frame[RAW].is_not_null()
    if not odd.any():
        return frame.with_columns(broken=False)
    if layout.separator != "|" and (frame[RAW].count() > frame.height / 2):
        raise InputError(f"{source.file.path}: values contain the separator {layout.separator!r}; use sacct -P")
    wanted = {key(column) for column in columns}
    cells = (
        f"({f'?P<c{at}>' if name in wanted else '?:'}{'.*?' if name in _FREE_TEXT else _SHAPES.get(name, '[^|]*')})"
        for at, name in enumerate(layout.keys)
    )
    pattern = "^" + r"\|".join(cells) + r"\|?$"
    mended = frame[RAW].str.replace_all(layout.separator, "|", literal=True).str.extract_groups(pattern).struct.unnest()
    return frame.with_columns(
        *(
            mended[f"c{layout.keys.index(key(column))}"].replace("", None).zip_with(odd, frame[column]).alias(column)
            for column in columns
        ),
        broken=odd & mended.to_series().is_null(),
    )


def _refuse_truncated(cells: Cells) -> None:
    for column in ("JobID", "JobIDRaw", "User", *_TIMES, *RESOURCE_FIELDS):
        cells.refuse(column, cells.text(column).str.ends_with("+"), "was cut to fit its column; use sacct -P")


def _jobs(source: Source, frame: pl.DataFrame, spelling: Spelling, resources: Resources) -> pl.DataFrame:
    cells = Cells(source.file.path, frame, spelling, _TIMES, _BLANKS)
    cells.refuse("id", ~frame["id"].str.contains(f"^{_JOB_ID}$").fill_null(False) & ~frame["broken"], "is not a job id")
    submit, eligible, start, end = (_date(cells, column) for column in _TIMES[:4])
    runtime = cells.duration("ElapsedRaw").fill_null(_clock(cells, "Elapsed")).fill_null(end - start)
    limit = _clock(cells, "Timelimit").fill_null(cells.duration("TimelimitRaw", unit=60))
    state, hosts = cells.text("State").str.to_uppercase(), cells.text("NodeList")
    has = source.layout.has
    # Slurm gives a job that was cancelled while waiting its time of cancellation as both start and end.
    unplaced = hosts.str.to_lowercase().eq("none assigned") | (state.str.starts_with("CA") & (runtime == 0))
    reasons = {
        "row does not line up with the columns": frame["broken"],
        "still waiting": state.is_in(["PENDING", "PD"]),
        "never started": (start.is_null() & has("Start")) | unplaced,
        "still running": state.str.contains(_UNFINISHED) | (end.is_null() & has("End")),
        "no submission time": submit.is_null(),
        "no run time": runtime.is_null() | (runtime < 0),
    }
    held = ((eligible > submit) & (eligible <= start)).fill_null(False) & (source.settings.arrival == "eligible")
    arrival = eligible.zip_with(held, submit)
    return frame.select(
        LINE,
        "id",
        source.first_reason(frame, reasons).alias(SKIP),
        submit=arrival,
        runtime=runtime,
        limit=pl.when(limit > 0).then(limit),
        wait=(start - arrival).clip(0),
        delayed=held,
        user=cells.text("User").fill_null(cells.text("UID")),
        name=cells.text("JobName"),
        partition=cells.text("Partition"),
        hosts=hosts,
    ).hstack(resources.of(cells))


def _date(cells: Cells, column: str) -> pl.Series:
    seconds = cells.instant(column)
    cells.refuse(column, (seconds > 0) & (seconds < 1e8), "is not a date; set SLURM_TIME_FORMAT=standard for sacct")
    return seconds


def _clock(cells: Cells, column: str) -> pl.Series:
    """Slurm leaves out the hours of some short times."""
    text = cells.text(column)
    short = text.str.contains(r"^[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?$").fill_null(False)
    return (cells.rewritten(("00:" + text).zip_with(short, text).alias(column)) if short.any() else cells).duration(
        column
    )
