"""What a user can say about how to read a log: the `trace` section of the config."""

from typing import Annotated, Literal

from msgspec import Meta, field

from duetto.platform.formats.tables.cells import Spelling
from duetto.platform.formats.tables.layout import Layout
from duetto.platform.topology import Document


class TraceSettings(Document, frozen=True):
    format: str | None = None  # a name, or a file with a column mapping; detected by default
    where: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by column, the values of the rows to keep
    fields: tuple[str, ...] = ()  # the columns of a file without a header
    decimal: Literal["point", "comma"] | None = None
    day_first: bool | None = None
    date_format: str | None = None
    time_unit: Literal["us", "ms", "s", "d"] | None = None  # of points in time that are given as bare numbers
    arrival: Literal["eligible", "submit"] = "eligible"  # of a Slurm job that was held or had dependencies
    shards_per_gpu: Annotated[int, Meta(ge=1)] | None = None  # for Slurm jobs that asked for `gres/shard`
    gpu_tres: tuple[int, ...] | None = None  # the numbers under which Slurm's job table counts GPUs
    throughputs: str | None = None  # Gavel's table

    def spelling(self, layout: Layout) -> Spelling:
        return Spelling(self.decimal, self.date_format, self.day_first, semicolons=layout.separator == ";")
