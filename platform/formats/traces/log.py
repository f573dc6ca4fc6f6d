"""A log once read: its usable jobs as one table, and a count of the other rows by reason."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import repeat
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple, TypeVar

import polars as pl

from duetto.platform.core.jobs import Job, Request
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.platform.units import MILLI

SKIP = "skip"
"""In a reader's frames: why the row is not a usable job, or null."""

SPEED, TRUE_SPEED = "speed.", "true_speed."
PARTITION_LABEL = "partition."
SHARDS_LABEL = "shards_per_gpu"

DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("nodes", "cpus"), 1.0),
    **dict.fromkeys(("memory", "gpus", "gpu_memory", "fpgas", "cpu_units", "priority", "startup"), 0.0),
    **dict.fromkeys(("user", "name", "program", "models", "bitstream", "partition", "labels", "allowed_nodes"), ""),
    **dict.fromkeys(("limit", "estimate", "restart", "reports"), None),
    "preemptible": False,
}
"""The optional columns of `JobLog.table`. It may also have speeds, and what really happened: `wait`, `held` (how long
it held its devices, if that is not `runtime`), `stops`, `hosts` (a Slurm host list) and `ran_on` (device models).
A Slurm log has `shards` if its reader had to assume how many of them make a GPU."""

_AMOUNTS = ("nodes", "cpus", "memory", "gpus", "gpu_memory", "fpgas", "cpu_units")
_REQUEST = (*_AMOUNTS, "bitstream", "models", "partition", "labels", "allowed_nodes")
_SHARED_SETTINGS = ("priority", "limit", "preemptible", "startup", "restart", "reports")
_SLICE = 100_000
_INDEX = "#index"

T = TypeVar("T")


class Skipped(NamedTuple):
    jobs: int
    example: str  # where the first of them is


@dataclass
class JobLog:
    """`table` has a row for each job, in order of submission: `id`, `submit`, `runtime` and any of `DEFAULTS`."""

    path: Path
    format: str
    table: pl.DataFrame
    skipped: dict[str, Skipped] = field(default_factory=dict)
    steps: int = 0  # rows that are parts of a job, not jobs
    origin: float | None = None  # the Unix time of second 0, if the log has dates
    machine: Topology | None = None  # the cluster, if the log or its format describes it
    notes: list[str] = field(default_factory=list)  # what reading it assumed
    ignored_columns: list[str] = field(default_factory=list)  # of our own CSV, where one may be a misspelling

    def column(self, name: str) -> pl.Expr:
        """An optional column, with its default where a value is missing."""
        default = DEFAULTS[name]
        if name not in self.table.columns:
            return pl.repeat(default, pl.len()).alias(name)
        return pl.col(name) if default is None else pl.col(name).fill_null(default)

    def with_shards_as_gpus(self, per_gpu: pl.Expr) -> "JobLog":
        """Sets `gpus` from Slurm's `shards`: a part of a GPU, or whole GPUs where they come to more than one."""
        part = pl.col("shards") / per_gpu
        gpus = pl.when(part > 1).then(part.ceil()).otherwise((part * MILLI).floor().clip(1) / MILLI)
        return replace(self, table=self.table.with_columns(gpus=gpus.fill_null(self.column("gpus"))))

    def speed_models(self, prefix: str = SPEED) -> list[str]:
        return [name.removeprefix(prefix) for name in self.table.columns if name.startswith(prefix)]

    def jobs(self, topology: Topology | None = None) -> list[TraceJob]:
        """The jobs, numbered from 1. Given a topology, models get its letter case, and if its nodes are
        labelled with partitions, each job is confined to its own."""
        nodes = topology.nodes if topology else ()
        model_names = {group.model.casefold(): group.model for node in nodes for group in node.devices}
        confined = bool(topology and partitions_of(topology))
        jobs: list[TraceJob] = []
        requests = cache(lambda *cells: _request(cells, model_names, confined))
        for part in self.table.iter_slices(_SLICE):
            own = part.select("id", "submit", "runtime", *map(self.column, ("estimate", "user", "name", "program")))
            rows = zip(
                range(len(jobs) + 1, len(jobs) + 1 + part.height),
                *(column.to_list() for column in own),
                _by_distinct_row(part, _REQUEST, requests),
                _by_distinct_row(part, _SHARED_SETTINGS, lambda priority, *rest: (int(priority), *rest)),
                *(self._speeds(part, prefix, model_names) for prefix in (SPEED, TRUE_SPEED)),
                strict=True,
            )
            for (
                number,
                trace_id,
                submit,
                runtime,
                estimate,
                user,
                name,
                program,
                request,
                settings,
                known,
                true,
            ) in rows:
                priority, limit, preemptible, startup, restart, reports = settings
                job = Job(
                    id=number,
                    request=request,
                    submitted=submit,
                    user=intern(user),
                    name=intern(name),
                    program=intern(program),
                    priority=priority,
                    limit=limit,
                    estimate=estimate,
                    speeds=known,
                    preemptible=preemptible,
                    resumable=restart is not None,
                    restart=restart or 0.0,
                )
                jobs.append(TraceJob(job, runtime, trace_id, true, startup, reports))
        return jobs

    def _speeds(
        self, part: pl.DataFrame, prefix: str, model_names: dict[str, str]
    ) -> Iterable[tuple[tuple[str, float], ...]]:
        if not (written := self.speed_models(prefix)):
            return repeat((), part.height)
        models = [model_names.get(model.casefold(), model) for model in written]
        return _by_distinct_row(
            part,
            [prefix + model for model in written],
            lambda *row: tuple(pair for pair in zip(models, row, strict=True) if pair[1] is not None),
        )


def _by_distinct_row(table: pl.DataFrame, columns: Sequence[str], build: Callable[..., T]) -> Iterator[T]:
    """`build` of each row's values in these columns. Equal rows share one result, which saves time and memory."""
    defaults = {name: DEFAULTS.get(name) for name in columns}
    if not (present := [name for name in columns if name in table.columns]):
        return repeat(build(*defaults.values()), table.height)
    distinct = table[present].unique(maintain_order=True)
    given = (
        {name: value for name, value in row.items() if value is not None} for row in distinct.iter_rows(named=True)
    )
    built = [build(*(defaults | row).values()) for row in given]
    indexed = table[present].join(
        distinct.with_row_index(_INDEX), present, "left", nulls_equal=True, maintain_order="left"
    )
    return map(built.__getitem__, indexed[_INDEX].to_list())


def partitions_of(topology: Topology) -> set[str]:
    labels = {label for node in topology.nodes for label in node.labels}
    return {label.removeprefix(PARTITION_LABEL) for label in labels if label.startswith(PARTITION_LABEL)}


def _request(cells: tuple[Any, ...], model_names: dict[str, str], confined: bool) -> Request:
    nodes, cpus, memory, gpus, gpu_memory, fpgas, cpu_units, bitstream, models, partition, labels, hosts = cells
    named = _items(models)
    # A job that accepts several models can run as long as the topology has one of them.
    named = [model for model in named if model.casefold() in model_names] or named
    required = [(name, value) for name, _, value in (label.partition("=") for label in _items(labels))]
    if confined and partition:
        required.append((PARTITION_LABEL + partition, "yes"))
    return Request(
        nodes=int(nodes),
        millicpus=_thousandths(cpus) or (0 if gpus or fpgas or cpu_units else 1),
        memory=int(memory),
        milligpus=_thousandths(gpus),
        gpu_memory=int(gpu_memory),
        fpgas=int(fpgas),
        cpu_units=int(cpu_units),
        bitstream=bitstream or None,
        models=tuple(dict.fromkeys(model_names.get(model.casefold(), model) for model in named)),
        labels=tuple(required),
        hosts=tuple(_items(hosts)),
    )


def _items(cell: str) -> list[str]:
    return [item.strip() for item in cell.split("|") if item.strip()]


def divide_among_nodes(table: pl.DataFrame) -> pl.DataFrame:
    """Adds an amount per node for each column such as `total_cpus`. Whole devices are rounded up."""
    per_node = {}
    for amount in ("cpus", "memory", "gpus", "fpgas"):
        if f"total_{amount}" in table.columns:
            total = pl.col(f"total_{amount}")
            even = total / pl.col("nodes")
            if amount == "cpus":
                even = (even * MILLI).round(6).floor() / MILLI
            elif amount != "memory":
                even = pl.when(total < 1).then(total).otherwise(even.ceil())
            per_node[amount] = even
    return table.with_columns(**per_node)


def _thousandths(amount: float) -> int:
    return max(round(amount * MILLI), 1) if amount else 0
