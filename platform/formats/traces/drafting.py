"""Drafts, from a log, a topology of the cluster that it came from."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import polars as pl

from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.platform.formats.hostlists import expand_hosts
from duetto.platform.formats.traces.log import PARTITION_LABEL, SPEED, JobLog, partitions_of
from duetto.platform.topology import Topology

ASSUMED_LOAD = 0.8
_DEVICES = {"gpus": "gpu", "fpgas": "fpga", "cpu_units": "cpu"}  # each amount's kind; the first that a job has is main
_UNNAMED = {"gpus": "gpu", "fpgas": "fpga", "cpu_units": "cores"}  # the model of devices that the log does not name
_AMOUNTS = ("cpus", "memory", *_DEVICES)

Amounts = dict[str, float]
NodeEntry = dict[str, Any]  # as a topology file has it


class Draft(NamedTuple):
    topology: Topology
    basis: str  # how it was arrived at, to follow "The topology is"


def draft_topology(log: JobLog) -> Draft:
    """A cluster on which every job of the log can run."""
    has = set(log.table.columns)
    jobs = log.table.select(
        "submit",
        pl.coalesce(*has & {"held"}, "runtime").alias("runtime"),
        *map(log.column, (*_AMOUNTS, "nodes", "partition", "models", "gpu_memory")),
        *(pl.col(name) if name in has else pl.lit(None, pl.String).alias(name) for name in ("hosts", "ran_on")),
        *has & {"wait"},
        *(SPEED + model for model in log.speed_models()),
    )
    if log.machine and (not (pools := partitions_of(log.machine)) or pools >= set(jobs["partition"].unique())):
        return Draft(log.machine, "the one that the log or its format describes")
    if {"wait", "hosts"} <= has:
        nodes = _by_host(jobs.drop_nulls(["wait", "hosts"]))
        basis = "drafted from the log: each node that it names, as large as its peak use"
    else:
        groups = jobs.sort("partition").partition_by("partition", as_dict=True)
        nodes = [node for (partition,), part in groups.items() for node in _by_load(part, str(partition))]
        basis = "drafted from the log: enough nodes of each kind for " + (
            "the recorded peak" if "wait" in has else f"a mean load of {ASSUMED_LOAD:.0%}, which is a guess"
        )
    return Draft(validate({"nodes": nodes}, Topology, f"the topology drafted from {log.path}"), basis)


def _peaks(runs: pl.DataFrame, *by: str) -> pl.DataFrame:
    """The most of each amount that was in use at once, as recorded."""
    start = pl.col("submit") + pl.col("wait")
    changes = pl.concat(
        [
            runs.lazy().select(*by, *_AMOUNTS, time=start, starts=True),
            runs.lazy().select(*by, -pl.col(*_AMOUNTS), time=start + pl.col("runtime"), starts=False),
        ]
    )
    in_use = changes.sort("time", "starts").group_by(by).agg(pl.col(*_AMOUNTS).cum_sum().max())
    # A job of no length ends before it starts in that order, but it did fit.
    return pl.concat([in_use, runs.lazy().select(*by, *_AMOUNTS)]).group_by(by).max().collect()


def _by_host(jobs: pl.DataFrame) -> list[NodeEntry]:
    lists = jobs["hosts"].unique()
    if lists.str.ends_with("+").any():
        raise InputError("the log's NodeList was cut to fit its column; give --topology, or export it with sacct -P")
    hosts = pl.DataFrame({"hosts": lists, "host": [expand_hosts(text) for text in lists]})
    runs = jobs.join(hosts, on="hosts").explode("host")

    # A run that names no model, or several over several nodes, counts towards one that its node is known to have.
    listed = pl.coalesce("ran_on", "models").replace("", None).str.split("|")
    on_gpus = runs.filter(pl.col("gpus") > 0).with_columns(listed=listed)
    certain = (pl.col("listed").list.len() == 1) | ((pl.col("nodes") == 1) & pl.col("ran_on").is_not_null())
    on_gpus = on_gpus.with_columns(model=pl.when(certain).then(pl.col("listed").list.first()))
    known = on_gpus.group_by("host").agg(
        known=pl.col("model").drop_nulls().unique(),
        usual=pl.coalesce(pl.col("model").drop_nulls().mode().min(), pl.col("listed").list.first().min()),
    )
    possible = pl.col("listed").list.set_intersection("known").list.sort().list.first()
    on_gpus = on_gpus.join(known, on="host").with_columns(model=pl.coalesce("model", possible, "usual", pl.lit("gpu")))
    gpus: dict[str, Amounts] = defaultdict(dict)
    for host, model, peak in _peaks(on_gpus, "host", "model").sort("model")["host", "model", "gpus"].iter_rows():
        gpus[host][model] = peak
    for host, model in (
        on_gpus.filter(certain).select("host", "listed").explode("listed").unique().sort("listed").rows()
    ):
        gpus[host].setdefault(model, 1)

    facts = runs.group_by("host").agg(partitions=pl.col("partition").unique().sort())
    return [
        _node(row["host"], row, row["partitions"], {"gpus": gpus[row["host"]]})
        for row in _peaks(runs, "host").join(facts, on="host").sort("host").iter_rows(named=True)
    ]


def _demand(jobs: pl.DataFrame, span: float) -> Amounts:
    """How much of each amount these jobs need the cluster to have."""
    totals = jobs.with_columns(pl.col(*_AMOUNTS) * pl.col("nodes"))
    if "wait" in jobs.columns and jobs["wait"].count():
        return _peaks(totals.drop_nulls("wait"), "partition").row(0, named=True)
    return totals.select((pl.col(*_AMOUNTS) * pl.col("runtime")).sum() / span / ASSUMED_LOAD).row(0, named=True)


def _nodes_for(demand: Amounts, size: Amounts) -> int:
    return math.ceil(max((demand[amount] / size[amount] for amount in _AMOUNTS if size[amount]), default=0) - 1e-9)


def _largest(jobs: pl.DataFrame) -> Amounts:
    return jobs.select(pl.col(*_AMOUNTS, "nodes", "gpu_memory").max()).row(0, named=True)


def _by_load(jobs: pl.DataFrame, partition: str) -> list[NodeEntry]:
    """Nodes with devices for the jobs that use them, and then plain nodes for what those leave over."""
    length = pl.max_horizontal(pl.col("submit").max() - pl.col("submit").min(), pl.col("runtime").max(), 1)
    span = jobs.select(length).item()
    kinds = pl.concat_str(
        (pl.when(pl.col(amount) > 0).then(pl.lit(amount)) for amount in _DEVICES), separator=" ", ignore_nulls=True
    )
    groups = jobs.with_columns(kinds=kinds).sort("kinds").partition_by("kinds", as_dict=True)
    plain = groups.pop(("",), None)
    nodes, sizes = [], []
    for (names,), group in groups.items():
        main, *others = str(names).split()
        size = _device_node_size(group, main)
        for model, count in _counts_by_model(group, main, size, span).items():
            name = "-".join(filter(None, (partition, model, *(_UNNAMED[other] for other in others))))
            nodes.append({**_node(name, size, [partition], {main: {model: size[main]}}), "count": count})
            sizes.append((size, count))
    if plain is None:
        return nodes

    size, demand = _largest(plain), _demand(jobs, span)
    if not nodes and size["nodes"] == 1:
        pool = {amount: max(size[amount], demand[amount]) for amount in _AMOUNTS}
        return [_node(partition or "pool", pool, [partition], {})]
    left = {amount: demand[amount] - sum(each[amount] * count for each, count in sizes) for amount in _AMOUNTS}
    large_enough = sum(
        count for each, count in sizes if each["cpus"] >= size["cpus"] and not 0 < each["memory"] < size["memory"]
    )
    count = max(int(size["nodes"]) - large_enough, min(_nodes_for(left, size), _nodes_for(_demand(plain, span), size)))
    name = f"{partition}-cpu" if partition and nodes else partition or "node"
    return [*nodes, {**_node(name, size, [partition], {}), "count": count}] if count > 0 else nodes


def _device_node_size(jobs: pl.DataFrame, main: str) -> Amounts:
    """Enough for the largest job, and for typical jobs to fill all its devices."""
    size = _largest(jobs)
    size[main] = math.ceil(size[main])
    size["cpus"] = max(size["cpus"], size[main])
    for amount in ("cpus", "memory"):
        size[amount] = max(size[amount], jobs.select((pl.col(amount) / pl.col(main)).median()).item() * size[main])
    return size


def _counts_by_model(jobs: pl.DataFrame, main: str, size: Amounts, span: float) -> dict[str, int]:
    """Each model gets enough nodes for the jobs that ask for it first. Jobs that ask for none share the rest."""
    asked = jobs.with_columns(model=pl.col("models").str.split("|").list.first().str.strip_chars())
    groups = {str(model): part for (model,), part in asked.sort("model").partition_by("model", as_dict=True).items()}
    flexible = groups.pop("", None)
    counts = {
        model: max(int(_largest(part)["nodes"]), _nodes_for(_demand(part, span), size))
        for model, part in groups.items()
    }
    if flexible is None:
        return counts
    speeds = (column for column in flexible if column.name.startswith(SPEED) and column.count())
    models = sorted({column.name.removeprefix(SPEED) for column in speeds} - {"cpu"})
    models = models or [max(counts, key=counts.__getitem__, default=_UNNAMED[main])]
    missing = max(_nodes_for(_demand(jobs, span), size) - sum(counts.values()), 0)
    for model in models:
        counts[model] = max(counts.get(model, 0) + math.ceil(missing / len(models)), int(_largest(flexible)["nodes"]))
    return counts


def _node(name: str, size: Amounts, partitions: list[str], by_model: dict[str, Amounts]) -> NodeEntry:
    """`by_model` divides some amounts of `size` among named models."""
    devices = [
        {"kind": kind, "model": model, "count": math.ceil(count - 1e-6)}
        | {"memory": (kind == "gpu" and size.get("gpu_memory")) or None}
        for amount, kind in _DEVICES.items()
        for model, count in by_model.get(amount, {_UNNAMED[amount]: size[amount]}).items()
        if count > 1e-6
    ]
    return {
        "name": name,
        "cpus": max(math.ceil(size["cpus"] - 1e-6), 1),
        "memory": math.ceil(size["memory"] / 1024**3) * 1024**3 or None,
        "labels": {PARTITION_LABEL + partition: "yes" for partition in partitions if partition},
        "devices": devices,
    }
