"""The Standard Workload Format of the Parallel Workloads Archive: one flat pool of processors."""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from duetto.platform.formats.tables.cells import Cells
from duetto.platform.formats.tables.layout import Layout
from duetto.platform.formats.tables.rows import LINE, WIDTH
from duetto.platform.formats.traces.log import SKIP, JobLog
from duetto.platform.formats.traces.source import Source, number_repeats
from duetto.platform.topology import Node, Topology

FIELDS = (
    *("job", "submit", "wait", "runtime", "processors", "cpu_time", "used_memory", "requested_processors"),
    *("requested_time", "requested_memory", "status", "user", "group", "executable", "queue", "partition"),
    *("preceding_job", "think_time"),
)
_NUMBERS = (*FIELDS[1:5], *FIELDS[7:11])
_CONTINUED, _LAST_PARTS = 2.0, [3.0, 4.0]  # statuses of the parts of a job that was checkpointed or swapped out
_STATUSES = range(-1, 6)
_HEADER_WORDS = {1: "sub", 2: "wait", 3: "(?:run|exec)"}  # by which a row of names above the numbers is SWF's


def find_swf(layouts: Sequence[Layout]) -> Layout | None:
    """The table that starts at the first line of numbers, if some line has at least 18."""
    rows = [layout for layout in layouts if len(layout.names) > 2 and all(map(_is_number, layout.names[:3]))]
    whole = next((row for row in rows if sum(map(_is_number, row.names)) >= len(FIELDS)), None)
    return next(row.with_header(FIELDS) for row in rows if row.separator == whole.separator) if whole else None


def looks_like_swf(layouts: Sequence[Layout], head: Sequence[str]) -> bool:
    """Many tables have 18 numbers in a row. SWF's are known by its comments, their names, or their count and status."""
    if (table := find_swf(layouts)) is None:
        return False
    rows = [[cell for cell in row.names if cell] for row in layouts if row.separator == table.separator]
    numbers = [row for row in rows if len(row) >= len(FIELDS) and all(map(_is_number, row[: len(FIELDS)]))]
    for names in rows[: rows.index(numbers[0]) if numbers else 0]:
        if len(names) == len(numbers[0]) and not _is_number(names[0]):
            return all(re.search(word, names[at], re.IGNORECASE) for at, word in _HEADER_WORDS.items())
    if any(re.match(r"\s*;\s*\w+:", line) for line in head[: table.skip]):
        return True
    status = FIELDS.index("status")
    return bool(numbers) and all(len(row) == len(FIELDS) and float(row[status]) in _STATUSES for row in numbers)


def read_swf(source: Source) -> JobLog:
    spelling = source.settings.spelling(source.layout)
    parts: list[pl.DataFrame] = []
    summarised: list[pl.Series] = []  # the jobs that have a row for the whole
    steps = 0
    previous = pl.DataFrame(schema={"job": pl.String, "status": pl.Float64})  # the last row of the block before

    def whole_jobs(frame: pl.DataFrame) -> pl.DataFrame:
        """The rows that are whole jobs. The others are kept in `parts`."""
        nonlocal previous
        cells = Cells(source.file.path, frame, spelling, _NUMBERS)
        cells.refuse("job", frame[WIDTH] < len(FIELDS), f"starts a row of fewer than SWF's {len(FIELDS)} fields")
        unselected = source.first_reason(frame, {})
        rows = frame.select(
            LINE, "job", "user", "executable", unselected, *(cells.number(n).alias(n) for n in _NUMBERS)
        )
        before = pl.concat([previous, rows["job", "status"]]).shift()[previous.height :]
        previous = rows["job", "status"][-1:]
        follows = (before["job"] == rows["job"]) & (before["status"] == _CONTINUED)
        is_part = (rows["status"].is_in([_CONTINUED, *_LAST_PARTS]) | follows).fill_null(False)
        parts.append(rows.filter(is_part))
        summarised.append(rows["job"].filter(~is_part))
        return rows.filter(~is_part)

    def frames() -> Iterator[pl.DataFrame]:
        nonlocal steps
        rows = source.rows(("job", "user", "executable", *_NUMBERS), comment=";")
        yield from (_jobs(whole_jobs(frame)) for frame in rows)
        if steps := sum(map(len, parts)):
            joined = _join_parts(pl.concat(parts).filter(~pl.col("job").is_in(pl.concat(summarised).implode())))
            steps -= joined.height
            yield _jobs(joined)

    log = source.gather("swf", frames())
    log.steps = steps
    if steps:
        log.table = log.table.sort(LINE)
    number_repeats(log)
    header = dict(re.findall(r"^\s*;\s*(\w+):\s*(\d{1,10})\s*$", "\n".join(source.file.head).lower(), re.MULTILINE))
    if 0 < (size := int(header.get("maxprocs") or header.get("maxnodes") or 0)) <= 10**9:
        log.machine = Topology(nodes=(Node(name="pool", cpus=size),))
    if "unixstarttime" in header:
        log.origin = float(header["unixstarttime"])
    return log


def _join_parts(parts: pl.DataFrame) -> pl.DataFrame:
    """A row for each job that is listed only in parts, as under `Preemption: Yes`.

    Only the first part has the submission time. Each later one has the wait since the part before it.
    """
    known = (pl.col(name).filter(pl.col(name) >= 0) for name in ("wait", "runtime"))
    return parts.group_by("job", maintain_order=True).agg(
        pl.col(LINE, SKIP, "submit", "user", "executable").first(),
        *(pl.when(values.len() > 0).then(values.sum()) for values in known),
        pl.col("processors", "requested_processors", "requested_time", "requested_memory").max(),
    )


def _jobs(rows: pl.DataFrame) -> pl.DataFrame:
    def above_0(name: str) -> pl.Expr:
        return pl.when(pl.col(name) > 0).then(name)

    cpus = above_0("requested_processors").fill_null(above_0("processors"))
    reasons = {
        "no submission time": (pl.col("submit") < 0).fill_null(True),
        "no run time": above_0("runtime").is_null(),
        "no processors": cpus.is_null(),
    }
    return rows.select(
        LINE,
        pl.coalesce(SKIP, *(pl.when(holds).then(pl.lit(reason)) for reason, holds in reasons.items())),
        "submit",
        "runtime",
        id="job",
        cpus=cpus,
        memory=above_0("requested_memory") * 1024 * cpus,
        limit=above_0("requested_time"),
        wait=pl.when(pl.col("wait") >= 0).then("wait"),
        user=pl.col("user").replace("-1", None),
        name=pl.col("executable").replace("-1", None),
    )


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[+-]?\d+(?:\.\d*)?", cell) is not None
