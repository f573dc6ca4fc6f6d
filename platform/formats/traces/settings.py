"""What a user can say about how to read a log: the `trace` section of the config."""

from typing import Annotated, Literal

from msgspec import Meta, field

from duetto.platform.formats.tables.cells import Spelling
from duetto.platform.formats.tables.layout import Layout
from duetto.platform.topology import Document


class TraceSettings(Document, frozen=True):
    format: str | None = None  # A format's name, or a file with a column mapping. By default it is detected.
    where: dict[str, tuple[str, ...]] = field(default_factory=dict)  # For each column, the values of the rows to keep.
    fields: tuple[str, ...] = ()  # The columns of a file that has no header.
    decimal: Literal["point", "comma"] | None = None  # `point` or `comma`, to settle what `1,234` means.
    day_first: bool | None = None  # Settles `01/02/2025`, if no date in the file's first 8 MiB does.
    date_format: str | None = None  # For dates in an unusual spelling, as in `%Y%m%d %H%M`.
    # The unit of times that are bare numbers: `us`, `ms`, `s`, or `d` for a spreadsheet's dates.
    time_unit: Literal["us", "ms", "s", "d"] | None = None
    arrival: Literal["eligible", "submit"] = "eligible"  # With `submit`, a held Slurm job arrives when submitted.
    # For Slurm jobs that asked for `gres/shard`. By default it comes from `sinfo`, or is the largest request.
    shards_per_gpu: Annotated[int, Meta(ge=1)] | None = None
    # The numbers under which Slurm's job table counts GPUs. `sacctmgr show tres` lists them.
    gpu_tres: tuple[int, ...] | None = None
    throughputs: str | None = None  # The path of Gavel's table of throughputs, for one of its traces.

    def spelling(self, layout: Layout) -> Spelling:
        return Spelling(self.decimal, self.date_format, self.day_first, semicolons=layout.separator == ";")
