"""Topologies from lists of nodes: Slurm's `sinfo`, and the lists published with the Alibaba and Philly traces."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.platform.formats.hostlists import expand_hosts
from duetto.platform.formats.tables.cells import Cells, Spelling
from duetto.platform.formats.tables.layout import SPACES, Layout, possible_layouts
from duetto.platform.formats.tables.rows import LINE, read_rows, refuse_overfull
from duetto.platform.formats.tables.text import TextFile
from duetto.platform.formats.traces.log import PARTITION_LABEL, SHARDS_LABEL
from duetto.platform.topology import MAX_NODES, Node, Topology

SINFO_COMMAND = "sinfo -aN -o '%N|%P|%c|%m|%G'"
_PAI_FIELDS = ("machine", "gpu_type", "cpus", "memory_gb", "gpus")
_GRES = re.compile(
    r"(?:^|,)(?:gres[/:])?(gpu|fpga|shard)(?::(?!\d+(?:[,(]|$))([^:,(]+))?(?::no_consume)?(?::(\d{1,9}))?(?=[,(]|$)"
)
_MIB, _GIB = 1024**2, 1024**3

Description = dict[str, Any]  # of a node, as it would be written in YAML


def read_node_list(file: TextFile) -> Topology | None:
    """None if the file is not a node list of a known kind."""
    for layout in possible_layouts(file.head):
        if layout.has("CPUS", "MEMORY") and (layout.has("NODELIST") or layout.has("HOSTNAMES")):
            host = "NODELIST" if layout.has("NODELIST") else "HOSTNAMES"
            return _read(file, layout, _sinfo, [host, "PARTITION", "GRES"], ["CPUS", "MEMORY"])
        if layout.has("NODELIST") and not (layout.has("JobID") or layout.has("JobIDRaw")):
            raise InputError(f"{file.path}: this sinfo output lacks CPUS or MEMORY; make it with: {SINFO_COMMAND}")
        if layout.has("sn", "cpu_milli", "memory_mib", "gpu", "model"):
            return _read(file, layout, _alibaba_2023, ["sn", "model"], ["cpu_milli", "memory_mib", "gpu"])
        if layout.has("vc", "node num"):
            return _read(file, layout, _philly, ["vc"], ["node num"])
        if re.fullmatch(r"[0-9a-f]{24} [A-Z]\w* \d+ \d+ \d+", " ".join(layout.names)):
            return _read(file, layout.with_header(_PAI_FIELDS), _alibaba_2020, _PAI_FIELDS[:2], _PAI_FIELDS[2:])
    return None


def _read(
    file: TextFile,
    layout: Layout,
    describe: Callable[..., Iterator[Description]],
    texts: list[str] | tuple[str, ...],
    numbers: list[str] | tuple[str, ...],
) -> Topology:
    """`describe` gets each row's `texts`, then its `numbers`. A node that is listed again gains the new labels."""
    nodes: dict[str, Node] = {}
    spelling = Spelling(semicolons=layout.separator == ";")
    for frame in read_rows(file, layout, [column for column in (*texts, *numbers) if layout.has(column)]):
        if layout.separator != SPACES:  # sinfo ends a line with the reason for a drain, in words
            refuse_overfull(file, layout, frame)
        cells = Cells(file.path, frame, spelling, numbers)
        cells.refuse(texts[0], cells.text(texts[0]).str.contains("(?i)^totals?$"), "is a sum, not a node; delete it")
        columns = [cells.text(column).fill_null("") for column in texts] + [_amounts(cells, name) for name in numbers]
        for line, *row in zip(frame[LINE], *columns, strict=True):
            place = f"{file.path}, line {line}"
            try:
                descriptions = list(describe(*row))
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
            for description in descriptions:
                node = validate(description, Node, place)
                nodes.setdefault(node.name, node).labels.update(node.labels)
            if len(nodes) > MAX_NODES:
                raise InputError(f"{place}: more than the limit of {MAX_NODES:,} nodes")
    if not nodes:
        raise InputError(f"{file.path}: lists no nodes")
    try:
        return Topology(nodes=tuple(nodes.values()))
    except ValueError as error:
        raise InputError(f"{file.path}: {error}") from error


def _amounts(cells: Cells, column: str) -> pl.Series:
    cells.refuse(
        column,
        cells.text(column).str.ends_with("+"),
        f"stands for several nodes of different sizes; use: {SINFO_COMMAND}",
    )
    grouped = cells.text(column).str.contains(r"^\d{1,3}[.,]\d{3}$")
    cells.refuse(column, grouped, "may have a mark between its thousands; write it without one")
    amounts = cells.number(column)
    cells.refuse(column, amounts.is_null(), "is missing")
    return amounts


def _gpus(model: str, count: float) -> list[Description]:
    return [{"kind": "gpu", "model": model or "gpu", "count": count}] if count else []


def _sinfo(hosts: str, partition: str, gres: str, cpus: float, memory: float) -> Iterator[Description]:
    listed = [(kind, model or kind, int(count or 1)) for kind, model, count in _GRES.findall(gres) if count != "0"]
    devices = [{"kind": kind, "model": model, "count": count} for kind, model, count in listed if kind != "shard"]
    labels = {PARTITION_LABEL + name.rstrip("*"): "yes" for name in partition.split(",") if name}
    gpus, shards = (sum(count for kind, _, count in listed if kind == wanted) for wanted in ("gpu", "shard"))
    if shards >= gpus > 0:
        labels[SHARDS_LABEL] = str(shards // gpus)
    size = {"memory": memory * _MIB} if memory > 1 else {}  # 1 is Slurm's default, for a node whose memory is not set
    for host in expand_hosts(hosts):
        yield {"name": host, "cpus": cpus, **size, "labels": labels, "devices": devices}


def _alibaba_2023(name: str, model: str, millicpus: float, memory: float, gpus: float) -> Iterator[Description]:
    yield {"name": name, "cpus": millicpus / 1000, "memory": memory * _MIB, "devices": _gpus(model, gpus)}


def _alibaba_2020(name: str, model: str, cpus: float, memory: float, gpus: float) -> Iterator[Description]:
    yield {"name": name, "cpus": cpus, "memory": memory * _GIB, "devices": _gpus(model, gpus)}


def _philly(name: str, nodes: float) -> Iterator[Description]:
    """The list gives only counts of 8-GPU nodes; they get enough CPUs never to run out."""
    labels = {PARTITION_LABEL + name: "yes"}
    yield {"name": name, "count": nodes, "cpus": 64, "labels": labels, "devices": _gpus("gpu", 8)}
