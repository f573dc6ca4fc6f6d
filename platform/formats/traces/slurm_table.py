"""The job table of Slurm's accounting database, as a query or a dump gives it."""

from collections.abc import Sequence

import polars as pl

from duetto.platform.errors import InputError
from duetto.platform.formats.tables.cells import Cells
from duetto.platform.formats.tables.layout import Layout
from duetto.platform.formats.tables.rows import refuse_overfull
from duetto.platform.formats.traces.log import JobLog
from duetto.platform.formats.traces.slurm_jobs import MALFORMED, read_slurm_jobs
from duetto.platform.formats.traces.source import Source

REQUIRED = ("id_job", "time_submit", "time_start", "time_end")
_TIMES = {"time_submit": "Submit", "time_eligible": "Eligible", "time_start": "Start", "time_end": "End"}
_AS_THEY_ARE = {
    **{"id_user": "UID", "user": "User", "job_name": "JobName", "partition": "Partition"},
    **{"nodes_alloc": "NNodes", "cpus_alloc": "NCPUS", "cpus_req": "ReqCPUS"},
    **{"gres_alloc": "AllocGRES", "gres_req": "ReqGRES"},
}
_TRES = {"tres_alloc": "AllocTRES", "tres_req": "ReqTRES"}
_CODED = ("time_suspended", "timelimit", "state", "mem_req", "nodelist", "het_job_id", "het_job_offset")
_FIXED_TRES = {1: "cpu", 2: "mem", 4: "node"}  # Slurm numbers these alike everywhere; from 1001 on, each site differs
_STATES = {0: "PENDING", 1: "RUNNING", 2: "SUSPENDED", 4: "CANCELLED"}  # in the lowest byte; the others have ended
_STATE_FLAGS = {0x400: "REQUEUED", 0x2000: "RESIZING", 0x80000: "REVOKED"}
_NO_VALUE = 0xFFFFFFFE  # and the next number means infinite
_PER_CPU = (2**63, 2**31)  # the bit of `mem_req` that makes it an amount per CPU, now and before Slurm 17.02


def find_slurm_table(layouts: Sequence[Layout]) -> Layout | None:
    return next((layout for layout in layouts if layout.has(*REQUIRED)), None)


def read_slurm_table(source: Source) -> JobLog:
    spelling = source.settings.spelling(source.layout)

    def as_sacct_fields(frame: pl.DataFrame) -> pl.DataFrame:
        refuse_overfull(source.file, source.layout, frame)
        cells = Cells(source.file.path, frame, spelling, [*_TIMES, "timelimit", "state"])
        cells.refuse("id_job", frame["id_job"].is_null(), "is missing")
        limit, leader = cells.number("timelimit"), cells.number("het_job_id")
        component = cells.text("het_job_id") + "+" + cells.text("het_job_offset")
        return frame.with_columns(
            pl.lit(False).alias(MALFORMED),
            *(cells.text(column).replace("NULL", None).alias(field) for column, field in _AS_THEY_ARE.items()),
            *(_time(cells, column).alias(field) for column, field in _TIMES.items()),
            *(_named_tres(cells, column, source.settings.gpu_tres).alias(field) for column, field in _TRES.items()),
            id=pl.when(leader.is_between(1, _NO_VALUE - 1))
            .then(component)
            .otherwise("id_job")
            .fill_null(frame["id_job"]),
            # While a job is suspended, this column has the time at which that began, not a duration.
            Suspended=pl.when(_time(cells, "time_end").is_not_null()).then(cells.text("time_suspended")),
            TimelimitRaw=pl.when(limit < _NO_VALUE).then(cells.text("timelimit")),
            State=_state(cells),
            ReqMem=_memory(cells),
            NodeList=cells.text("nodelist")
            .str.replace_all(r"""^\[['"]|['"]\]$|^\[\]$|['"]|^NULL$""", "")
            .replace("", None),
        )

    frames = source.rows([*REQUIRED, *_TIMES, *_AS_THEY_ARE, *_TRES, *_CODED])
    return read_slurm_jobs(source, "slurm-db", spelling, map(as_sacct_fields, frames))


def _time(cells: Cells, column: str) -> pl.Series:
    """The table has 0 for what has not happened."""
    unset = cells.text(column).str.contains(r"^(?:-1|0|429496729[45])(?:\.0*)?$").fill_null(False)
    text = cells.text(column).set(unset, None)
    cells.rewritten(text).instant(column)  # so that a wrong value is refused under the file's name for its column
    return text


def _state(cells: Cells) -> pl.Series:
    """A query may have turned the numbers into names already."""
    named = cells.text("state").str.contains("^[A-Za-z]").fill_null(False)
    code = cells.rewritten(cells.text("state").set(named, None)).number("state").cast(pl.Int64)
    flagged = (pl.when((code & flag) > 0).then(pl.lit(name)) for flag, name in _STATE_FLAGS.items())
    base = (code & 0xFF).replace_strict(_STATES, default=None, return_dtype=pl.String)
    return pl.select(pl.coalesce(*flagged, base, cells.text("state"))).to_series()


def _memory(cells: Cells) -> pl.Series:
    """As `sacct` used to print it: `4000Mn` for each node, or `500Mc` for each CPU."""
    # A float would round away the amount beside the highest bit.
    text = cells.text("mem_req").replace("NULL", None)
    amount = text.str.replace(r"\.0$", "").cast(pl.UInt64, strict=False)
    cells.refuse(
        "mem_req", amount.is_null() & text.is_not_null(), "is not plain digits; was it saved by a spreadsheet?"
    )
    per_cpu = (
        pl.when(amount >= pl.lit(bit, pl.UInt64)).then(pl.format("{}Mc", pl.lit(amount) - pl.lit(bit, pl.UInt64)))
        for bit in _PER_CPU
    )
    return pl.select(pl.coalesce(*per_cpu, amount.cast(pl.String) + "Mn")).to_series()


def _named_tres(cells: Cells, column: str, gpu_tres: Sequence[int] | None) -> pl.Series:
    """`1=8,2=64000,1001=2` becomes `cpu=8,mem=64000,gres/gpu=2`."""
    text = cells.text(column)
    if gpu_tres is None:
        entries = text.unique().str.extract_all(r"\b[1-9]\d{3}=[1-9]").explode().drop_nulls()
        if numbers := sorted(entries.str.head(4).unique()):
            raise InputError(
                f"{cells.path}: {column} counts resources by the site's own numbers ({', '.join(numbers)}), which "
                f"`sacctmgr show tres` lists; name those that are GPUs, as in 'trace.gpu_tres=[{','.join(numbers)}]', "
                "or say 'trace.gpu_tres=[]'"
            )
    for number, name in (_FIXED_TRES | dict.fromkeys(gpu_tres or (), "gres/gpu")).items():
        text = text.str.replace(rf"(^|,)\s*{number}=([1-9])", f"${{1}}{name}=${{2}}")
    return text
