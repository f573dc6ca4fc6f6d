"""Puts a log's jobs on a topology: settles what the log alone leaves open, and says what was assumed."""

from dataclasses import replace
from typing import NamedTuple

import polars as pl
from msgspec import structs

from duetto.platform.formats.hostlists import expand_hosts
from duetto.platform.formats.traces.log import PARTITION_LABEL, SHARDS_LABEL, JobLog, partitions_of
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Node, Topology


class JobsOnTopology(NamedTuple):
    jobs: list[TraceJob]
    topology: Topology  # with the nodes that the jobs may use
    notes: list[str]


def put_on_topology(log: JobLog, topology: Topology) -> JobsOnTopology:
    notes: list[str] = []
    log = _within_recorded_nodes(_with_shard_sizes(log, topology, notes), topology, notes)
    topology = _with_partitions(log, topology, notes)
    models = {"cpu", *(group.model.casefold() for node in topology.nodes for group in node.devices)}
    if (known := log.speed_models()) and not models & {model.casefold() for model in known}:
        notes.append(f"The log gives speeds on {', '.join(known)}, but the topology has none of these models.")
    return JobsOnTopology(log.jobs(topology), topology, notes)


def _with_shard_sizes(log: JobLog, topology: Topology, notes: list[str]) -> JobLog:
    """A Slurm log does not say how many shards make a GPU, but a topology that was read from `sinfo` does."""
    if "shards" not in log.table.columns:
        return log
    labels = {node.name: node.labels.get(SHARDS_LABEL, "") for node in topology.machines}
    known = {name: int(label) for name, label in labels.items() if label.isdecimal() and int(label)}
    if known:
        per_gpu = pl.lit(min(known.values()))
        if "hosts" in log.table.columns:
            per_gpu = pl.col("hosts").replace_strict(known, default=per_gpu, return_dtype=pl.Int64)
        return log.with_shards_as_gpus(per_gpu)
    most = log.table.select(pl.col("shards").max()).item()
    notes.append(
        f"{log.table['shards'].count():,} jobs used shards of a GPU. The largest request, {most:g}, is taken to be a "
        "whole GPU; give the true number with trace.shards_per_gpu=N, or use sinfo's output as the topology."
    )
    return log


def _within_recorded_nodes(log: JobLog, topology: Topology, notes: list[str]) -> JobLog:
    """A job on nodes of different sizes had more of the larger ones, so equal parts of it might fit nowhere."""
    if not {"hosts", "nodes"} <= set(log.table.columns):
        return log
    lists = log.table.filter(pl.col("nodes") > 1, ~pl.col("hosts").str.ends_with("+"))["hosts"].unique()
    sizes = {node.name: _size(node) for node in topology.machines}
    smallest: dict[str, dict[str, float]] = {amount: {} for amount in ("cpus", "memory", "gpus")}
    for text in lists:
        nodes = [sizes[host] for host in expand_hosts(text) if host in sizes]
        for amount, each in zip(smallest, zip(*nodes, strict=True), strict=False):
            if 0 < min(each) < max(each):
                smallest[amount][text] = min(each)
    caps = {
        amount: pl.col("hosts").replace_strict(by_hosts, default=None, return_dtype=pl.Float64)
        for amount, by_hosts in smallest.items()
        if by_hosts and amount in log.table.columns
    }
    too_large = {amount: pl.col(amount) > cap for amount, cap in caps.items()}
    if not caps or not (jobs := log.table.filter(pl.any_horizontal(too_large.values())).height):
        return log
    notes.append(
        f"{jobs:,} jobs were spread unevenly over nodes of different sizes. A replayed job asks the same of each node, "
        "so these ask for no more than the smallest of their nodes has, and hold less in all than they did."
    )
    cut = {amount: pl.when(too_large[amount]).then(cap).otherwise(amount) for amount, cap in caps.items()}
    return replace(log, table=log.table.with_columns(**cut))


def _size(node: Node) -> tuple[float, float, float]:
    gpus = sum(group.count for group in node.devices if group.kind == "gpu")
    return node.cpus, node.memory or float("inf"), gpus


def _with_partitions(log: JobLog, topology: Topology, notes: list[str]) -> Topology:
    """Nodes that are in no partition join all, and nodes that no job may use are left out."""
    asked = set(log.table.select(log.column("partition").unique()).to_series())
    if not partitions_of(topology) or asked == {""}:
        return topology
    notes.append("Each job is confined to the nodes of its partition.")
    wanted = {PARTITION_LABEL + partition: "yes" for partition in sorted(asked) if partition}
    nodes, unlabelled, unused = [], 0, 0
    for node in topology.nodes:
        if not any(label.startswith(PARTITION_LABEL) for label in node.labels):
            nodes.append(structs.replace(node, labels=node.labels | wanted))
            unlabelled += node.count or 1
        elif "" in asked or wanted.keys() & node.labels.keys():
            nodes.append(node)
        else:
            unused += node.count or 1
    if not nodes:
        return topology
    if unlabelled:
        notes.append(f"Nodes without a partition label ({unlabelled:,}) take jobs of every partition.")
    if unused:
        notes.append(f"Nodes that are only in partitions that no job asks for ({unused:,}) are left out.")
    return structs.replace(topology, nodes=tuple(nodes))
