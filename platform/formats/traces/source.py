"""What every format's reader has in common: the rows that the user selected, gathered into a `JobLog`."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import polars as pl

from duetto.platform.errors import InputError
from duetto.platform.formats.tables.layout import Layout
from duetto.platform.formats.tables.rows import LINE, read_rows
from duetto.platform.formats.tables.text import Block, TextFile
from duetto.platform.formats.traces.log import SKIP, JobLog, Skipped
from duetto.platform.formats.traces.settings import TraceSettings

MAX_JOBS = 20_000_000


@dataclass
class Source:
    """An open log whose table has been found."""

    file: TextFile
    layout: Layout
    settings: TraceSettings

    def require(self, columns: Iterable[str], advice: str = "") -> None:
        if missing := [repr(column) for column in columns if not self.layout.has(column)]:
            present = ", ".join(self.layout.names[:30])
            raise InputError(f"{self.file.path}: no column {' or '.join(missing)}; {advice or f'it has {present}'}")

    def blocks(self) -> Iterator[Block]:
        return self.file.blocks(self.layout.skip, quoted=self.layout.quoted)

    def rows(
        self, columns: Iterable[str], *, comment: str | None = None, blocks: Iterator[Block] | None = None
    ) -> Iterator[pl.DataFrame]:
        """Blocks of rows, with those of `columns` that the file has and those that rows are selected by."""
        self.require(self.settings.where)
        present = [column for column in dict.fromkeys([*columns, *self.settings.where]) if self.layout.has(column)]
        frames = read_rows(self.file, self.layout, present, comment=comment, blocks=blocks)
        return (frame for frame in _prefetched(frames) if len(frame))

    def first_reason(self, frame: pl.DataFrame, reasons: Mapping[str, pl.Series]) -> pl.Series:
        """For each row, the first of the reasons to skip it that holds; not being selected comes before all."""
        unselected = {
            f"{column} is not {' or '.join(values)}": ~frame[column].is_in(list(values)).fill_null(False)
            for column, values in self.settings.where.items()
        }
        cases = [pl.when(holds).then(pl.lit(reason)) for reason, holds in {**unselected, **reasons}.items()]
        return frame.select(pl.coalesce(*cases, pl.repeat(None, pl.len(), dtype=pl.String)).alias(SKIP))[SKIP]

    def gather(self, format_name: str, frames: Iterable[pl.DataFrame]) -> JobLog:
        """Keeps the usable rows of a reader's frames, which have `LINE` and `SKIP`, and counts the rest."""
        kept: list[pl.DataFrame] = []
        log = JobLog(self.file.path, format_name, pl.DataFrame())
        for frame in frames:
            kept.append(drop_skipped(log, frame))
            if sum(map(len, kept)) > MAX_JOBS:
                raise InputError(f"{log.path}: more than the limit of {MAX_JOBS:,} jobs")
        if not any(map(len, kept)):
            reasons = "; ".join(f"{count:,} {reason}" for reason, (count, _) in log.skipped.items())
            raise InputError(f"{log.path}: no jobs to replay" + (f" (skipped: {reasons})" if reasons else ""))
        log.table = pl.concat(kept, rechunk=False)
        return log


def _prefetched(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Splits the next block on another core while the caller converts this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, frames, None)
        while (frame := coming.result()) is not None:
            coming = pool.submit(next, frames, None)
            yield frame


def drop_skipped(log: JobLog, frame: pl.DataFrame) -> pl.DataFrame:
    """The frame's usable rows; the others are counted in the log."""
    counts = frame.drop_nulls(SKIP).group_by(SKIP, maintain_order=True).agg(pl.len(), pl.col(LINE).min())
    for reason, count, line in counts.iter_rows():
        before = log.skipped.get(reason, Skipped(0, f"line {line}"))
        log.skipped[reason] = before._replace(jobs=before.jobs + count)
    return frame.filter(pl.col(SKIP).is_null()).drop(SKIP)


def start_from_zero(log: JobLog) -> None:
    """Turns dates into seconds from the first submission."""
    log.origin = log.table.select(pl.col("submit").min()).item()
    log.table = log.table.with_columns((pl.col("submit") - log.origin).round(6))


def number_repeats(log: JobLog) -> None:
    """Real logs reuse ids, for requeued jobs and when the counter wraps. The second `17` becomes `17#2`."""
    if repeats := log.table.height - log.table["id"].n_unique():
        occurrence = pl.int_range(1, pl.len() + 1).over("id")
        numbered = pl.when(occurrence > 1).then(pl.format("{}#{}", "id", occurrence)).otherwise("id")
        log.table = log.table.with_columns(id=numbered)
        log.notes.append(f"{repeats:,} jobs repeat an earlier id; each is replayed on its own, as ID#2 and so on.")
