"""Slurm's accounting log, as `sacct` prints it."""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from duetto.platform.errors import InputError
from duetto.platform.formats.tables.cells import Cells
from duetto.platform.formats.tables.layout import Layout, key
from duetto.platform.formats.tables.rows import LINE, RAW, WIDTH
from duetto.platform.formats.tables.text import MAX_LINE, Block
from duetto.platform.formats.traces.log import JobLog
from duetto.platform.formats.traces.slurm_jobs import MALFORMED, TIME_FIELDS, read_slurm_jobs
from duetto.platform.formats.traces.source import Source
from duetto.platform.formats.traces.tres import RESOURCE_FIELDS

COMMAND = (
    "sacct -aDXP -S START -o JobID,User,Partition,Submit,Eligible,Start,End,Elapsed,Timelimit,State,"
    "ReqTRES,AllocTRES,NodeList,JobName"
)
XDMOD_FIELDS = (
    *("JobID", "JobIDRaw", "Cluster", "Partition", "QOS", "Account", "Group", "GID", "User", "UID", "Submit"),
    *("Eligible", "Start", "End", "Elapsed", "ExitCode", "State", "NNodes", "NCPUS", "ReqCPUS", "ReqMem", "ReqTRES"),
    *("AllocTRES", "Timelimit", "NodeList", "JobName"),
)
FIELDS = (
    *("JobID", "JobIDRaw", "User", "UID", "JobName", "Partition", "State", "NodeList"),
    *TIME_FIELDS,
    *RESOURCE_FIELDS,
)
_JOB_ID = r"\d+(?:[_+.]\S*)?"
_FREE_TEXT = {"jobname", "comment", "admincomment", "systemcomment", "constraints", "submitline", "workdir", "extra"}
_PATTERNS = {
    **dict.fromkeys(("jobid", "jobidraw"), r"\d+(?:[_+.][^|]*)?"),
    **dict.fromkeys(("submit", "eligible", "start", "end"), r"\d[\d\-/.:T ]{8,}|Unknown|None"),
    **dict.fromkeys(("ncpus", "nnodes", "alloccpus", "elapsedraw"), r"\d[\d.KM]*"),
    **dict.fromkeys(("elapsed", "suspended"), r"[\d-]+:[\d:]+|INVALID"),
    **dict.fromkeys(("uid", "gid", "priority"), r"\d*"),
    "timelimit": r"[\d-]+:[\d:]+|[A-Za-z_]*",
    "timelimitraw": r"\w*",
    "exitcode": r"\d+:\d+",
    "state": r"[A-Z][^|]*",
}
"""The fields that have a fixed form. They show where the cells are in a row with bars or line breaks in its text."""


def find_sacct(layouts: Sequence[Layout], fields: Sequence[str] = ()) -> Layout | None:
    """A table headed by sacct's field names, or one without a header: in the order of `fields`, or Open XDMoD's."""
    for layout in layouts:
        if (layout.has("JobID") or layout.has("JobIDRaw")) and sum(map(layout.has, FIELDS)) > 2:
            return layout
    names = [field.partition("%")[0] for field in fields] or XDMOD_FIELDS
    keys = list(map(key, names))
    rows = [layout for layout in layouts if len(layout.names) >= len(names)]
    if not fields:
        rows = [row for row in rows if re.fullmatch(r"\d+:\d+", row.names[keys.index("exitcode")])]
    if (at := next((keys.index(name) for name in ("jobid", "jobidraw") if name in keys), None)) is None:
        return None
    return next((row.with_header(names) for row in rows if re.fullmatch(_JOB_ID, row.names[at])), None)


def missing_fields(layout: Layout) -> list[str]:
    """The fields that a replay needs and the table lacks."""
    has_runtime = layout.has("ElapsedRaw") or layout.has("Start", "End")
    return [field for field in ("Submit", *([] if has_runtime else ["Elapsed"])) if not layout.has(field)]


def read_sacct(source: Source) -> JobLog:
    layout = source.layout
    source.require(missing_fields(layout), f"export the log with: {COMMAND}")
    spelling, steps = source.settings.spelling(layout), 0

    def without_steps(frame: pl.DataFrame) -> pl.DataFrame:
        nonlocal steps
        frame = _realigned(source, frame)
        id_field = "JobID" if layout.has("JobID") else "JobIDRaw"
        cells = Cells(source.file.path, frame, spelling, ())
        if layout.spans:
            for column in ("JobID", "JobIDRaw", "User", *TIME_FIELDS, *RESOURCE_FIELDS):
                cells.refuse(column, cells.text(column).str.ends_with("+"), "was cut to fit its column; use sacct -P")
        is_step = frame[id_field].str.contains(r"^\d[^.]*\.").fill_null(False)
        is_job = frame[id_field].str.contains(f"^{_JOB_ID}$").fill_null(False)
        cause = "is not a Slurm job id; a log of another kind needs --format MAPPING.yaml"
        cells.refuse(id_field, ~(is_step | is_job | frame[MALFORMED]), cause)
        steps += int(is_step.sum())
        return frame.with_columns(id=id_field).filter(~is_step)

    blocks = source.blocks()
    if not (layout.quoted or layout.spans) and layout.separator == "|" and _FREE_TEXT & set(layout.keys):
        blocks = _with_whole_rows(blocks, layout)
    log = read_slurm_jobs(source, "sacct", spelling, map(without_steps, source.rows(FIELDS, blocks=blocks)))
    log.steps += steps
    return log


def _cell_patterns(layout: Layout) -> list[str]:
    """`sacct -p` ends each line with a bar, which gives a last column with no name and no values."""
    patterns = {**dict.fromkeys(_FREE_TEXT, ".*?"), **_PATTERNS, "": ""}
    return [f"(?:{patterns.get(name, '[^|]*')})" for name in layout.keys]


def _with_whole_rows(blocks: Iterator[Block], layout: Layout) -> Iterator[Block]:
    """sacct prints the line breaks in a job's name, comment or command as they are. This turns them into spaces."""
    last_row = Block(0, "")  # of the block before, since it may go on in the next
    for line, text in blocks:
        first = line - last_row.text.count("\n")
        lines = pl.Series([last_row.text + text]).str.split("\n").explode()
        starts = _row_starts(lines, layout)
        cut = starts.arg_true()[-1] if starts.any() else 0
        last_row = Block(first + cut, "\n".join(lines[cut:]))
        if len(last_row.text) > MAX_LINE:
            cut, last_row = len(lines), Block(0, "")
        yield Block(first, _joined(lines[:cut], starts[:cut], layout))
    lines = pl.Series(last_row.text.split("\n"))
    yield Block(last_row.line, _joined(lines, _row_starts(lines, layout), layout))


def _row_starts(lines: pl.Series, layout: Layout) -> pl.Series:
    """Which lines begin a row: told by the first fields if they have a fixed form, and otherwise by the last."""
    names, patterns = layout.keys, _cell_patterns(layout)
    free = [at for at, name in enumerate(names) if name in _FREE_TEXT]
    fixed = [at for at, name in enumerate(names) if name in _PATTERNS]
    full = lines.str.count_matches("|", literal=True) >= len(names) - 1
    if fixed[0] < free[0]:
        return full | lines.str.contains("^" + r"\|".join([*patterns[: fixed[0] + 1], ""]))
    if fixed[-1] > free[-1]:
        ends = lines.str.contains(r"\|".join(["", *patterns[free[-1] + 1 :]]) + "$") | (lines == "|".join(layout.names))
        return ends.shift(fill_value=True)
    return full


def _joined(lines: pl.Series, starts: pl.Series, layout: Layout) -> str:
    """A row that is joined leaves blank lines behind it, so that line numbers stay true."""
    if not starts.all():
        whole = "^" + r"\|".join(_cell_patterns(layout)) + "$"
        text = pl.col("text")
        one_line = text.str.join(" ").str.strip_chars_end()
        may_go_on = ~text.first().str.contains(whole) | (layout.keys[-1] in _FREE_TEXT)
        rows = pl.DataFrame({"text": lines, "row": starts.cum_sum()}).with_row_index("at")
        broken = rows.filter(~pl.col("row").is_unique()).group_by("row")
        mended = (
            broken.agg("at", text=one_line, fits=may_go_on & one_line.str.contains(whole)).filter("fits").sort("row")
        )
        if mended.height:
            lines = lines.scatter(mended["at"].explode().sort(), "").scatter(mended["at"].list.first(), mended["text"])
    return str(lines.str.join("\n").item())


def _realigned(source: Source, frame: pl.DataFrame) -> pl.DataFrame:
    """sacct does not escape its separator. Rows whose cells cannot be told apart are marked, and then skipped."""
    layout = source.layout
    columns = [column for column in frame.columns if column not in (LINE, WIDTH, RAW)]
    width = len(layout.names) - (not layout.names[-1])
    odd = (frame[WIDTH] < width) | frame[RAW].is_not_null()
    if not odd.any():
        return frame.with_columns(pl.lit(False).alias(MALFORMED))
    if layout.separator != "|" and (frame[RAW].count() > frame.height / 2):
        raise InputError(f"{source.file.path}: values contain the separator {layout.separator!r}; use sacct -P")
    wanted = {key(column) for column in columns}
    cells = (
        f"({f'?P<c{at}>' if name in wanted else '?:'}{pattern})"
        for at, (name, pattern) in enumerate(zip(layout.keys, _cell_patterns(layout), strict=True))
    )
    pattern = "^" + r"\|".join(cells) + r"\|?$"
    mended = frame[RAW].str.replace_all(layout.separator, "|", literal=True).str.extract_groups(pattern).struct.unnest()
    return frame.with_columns(
        *(
            mended[f"c{layout.keys.index(key(column))}"].replace("", None).zip_with(odd, frame[column]).alias(column)
            for column in columns
        ),
        (odd & mended.to_series().is_null()).alias(MALFORMED),
    )
