"""Column mappings: which column of some CSV holds what. Duetto's own CSV is the mapping of each name to itself."""

from pathlib import Path
from typing import Literal

from duetto.platform.formats.documents import read_document
from duetto.platform.formats.packaged import packaged_files
from duetto.platform.formats.traces.log import SPEED, TRUE_SPEED
from duetto.platform.topology import Document, Name, Positive, Topology
from duetto.platform.units import parse_duration, parse_size

Kind = Literal["text", "flag", "amount", "count", "whole", "size", "duration", "instant"]

OWN_FIELDS: dict[str, Kind] = {
    "id": "text",
    "submit": "instant",
    "runtime": "duration",
    "nodes": "count",
    "cpus": "amount",
    "memory": "size",
    "gpus": "amount",
    "fpgas": "count",
    "user": "text",
    "name": "text",
    "priority": "whole",
    "limit": "duration",
    "estimate": "duration",
    "gpu_memory": "size",
    "cpu_units": "count",
    "models": "text",
    "bitstream": "text",
    "partition": "text",
    "labels": "text",
    "allowed_nodes": "text",
    "program": "text",
    "preemptible": "flag",
    "startup": "duration",
    "restart": "duration",
    "reports": "duration",
    "wait": "duration",
    "runs": "text",
}
DERIVED_FIELDS: dict[str, Kind] = {
    "start": "instant",
    "end": "instant",
    "total_gpus": "amount",
    "total_cpus": "amount",
    "total_memory": "size",
}


def kind_of(field: str) -> Kind | None:
    return "amount" if field.startswith((SPEED, TRUE_SPEED)) else OWN_FIELDS.get(field) or DERIVED_FIELDS.get(field)


class Column(Document, frozen=True):
    """Where a field's values come from."""

    column: Name | None = None  # The name of the file's column.
    value: str | None = None  # One value for every job, instead of a column.
    unit: Name | None = None  # The unit of bare numbers, such as `ms` or `MiB`.
    scale: Positive = 1.0  # A factor on the values.
    times: Name | None = None  # Another column to multiply by.
    missing: tuple[str, ...] = ()  # Values that stand for none. A row without a submission or a run time is skipped.

    def __post_init__(self) -> None:
        if (self.column is None) == (self.value is None):
            raise ValueError("give either `column` or `value`")

    def factor(self, kind: Kind) -> float:
        """What a bare number is worth, in seconds or bytes."""
        if self.unit is None:
            return 1.0
        if kind not in ("size", "duration", "instant"):
            raise ValueError("only times and sizes have a `unit`; use `scale`")
        return (parse_size if kind == "size" else parse_duration)(f"1{self.unit}")


class ColumnMapping(Document, frozen=True):
    # Where each column of Duetto's CSV comes from. `start` and `end` can stand in for `runtime` and `wait`.
    # `total_gpus`, `total_cpus` and `total_memory` are amounts over all of a job's nodes.
    columns: dict[str, Name | Column]
    header: tuple[Name, ...] = ()  # The columns of a file that has no header.
    marks: tuple[Name, ...] = ()  # Further columns by which a packaged mapping knows its files.
    gpus_per_node: Positive = 8  # Divides `total_gpus` among nodes, where the log does not give their number.
    cpus_per_node: Positive | None = None  # The same for `total_cpus`. Without it, such a job has one node.
    topology: Topology | None = None  # The cluster that the log came from.
    notes: tuple[str, ...] = ()  # Sentences to show with the results.

    def __post_init__(self) -> None:
        for field, source in self.sources().items():
            if (kind := kind_of(field)) is None:
                raise ValueError(f"{field!r} is not a field; choose from {', '.join(OWN_FIELDS | DERIVED_FIELDS)}")
            source.factor(kind)
        if "submit" not in self.columns:
            raise ValueError("`columns` needs `submit`")
        if not ("runtime" in self.columns or {"start", "end"} <= set(self.columns)):
            raise ValueError("`columns` needs `runtime`, or `start` and `end`")
        for amount in ("gpus", "cpus", "memory"):
            if {amount, f"total_{amount}"} <= set(self.columns):
                raise ValueError(f"`columns` has both `{amount}` and `total_{amount}`")

    def sources(self) -> dict[str, Column]:
        return {field: Column(source) if isinstance(source, str) else source for field, source in self.columns.items()}

    def needs(self) -> list[str]:
        """The columns that a file must have."""
        named = (name for source in self.sources().values() for name in (source.column, source.times))
        return list(dict.fromkeys(name for name in named if name))


def read_mapping(path: Path) -> ColumnMapping:
    return read_document(path, ColumnMapping)


def packaged_mappings() -> dict[str, ColumnMapping]:
    return {name: read_mapping(path) for name, path in packaged_files("format").items()}
