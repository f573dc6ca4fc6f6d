"""Turns Slurm's counts of tasks, CPUs and GPUs into Duetto's equal amounts on each node."""

import math
import re
from typing import NamedTuple

from duetto.slurm.cluster import SlurmNode
from duetto.slurm.messages import CommandError, warn
from duetto.slurm.parsing import Options, listed
from duetto.slurm.values import number, parse_megabytes, whole_number

_DEVICES = re.compile(r"(?:([^:]+?):)?(\d{1,6})|([^:]+)", re.ASCII)


class JobShape(NamedTuple):
    """`tasks` is the whole job's, or None if no option says how many. The other amounts are for each node."""

    nodes: int
    tasks: int | None
    cpus: int
    megabytes: int
    gpus: int
    fpgas: int
    model: str | None

    def fits(self, node: SlurmNode) -> bool:
        return (
            node.cpus >= self.cpus
            and (node.megabytes is None or node.megabytes >= self.megabytes)
            and node.count("gpu", self.model) >= self.gpus
            and node.count("fpga", self.model) >= self.fpgas
        )


class Devices(NamedTuple):
    """The devices that the options ask for. None stands for an option that is not given."""

    per_node: int | None
    per_task: int | None
    total: int | None
    fpgas: int
    model: str | None


def devices(options: Options) -> Devices:
    given = {name: options[name] for name in ("gpus-per-node", "gpus-per-task", "gpus") if options.get(name)}
    for item in listed(options, "gres"):
        kind, _, amount = re.sub("^gres[:/]", "", item).replace("=", ":").partition(":")
        if kind.lower() == "none":
            kind, amount = "gpu", "0"
        if kind not in ("gpu", "fpga") or f"gres={kind}" in given:
            raise CommandError(
                f"Invalid generic resource (gres) specification {item!r:.100}: give gpu or fpga, once each"
            )
        given[f"gres={kind}"] = amount or "1"
    counts, models = {}, set()
    for name, text in given.items():
        if "," in text or not (match := _DEVICES.fullmatch(text.strip())):
            raise CommandError(f"Invalid --{name} specification {text!r:.100}: write a count, or MODEL:COUNT")
        counts[name] = int(match[2] or 1)
        models |= {match[1] or match[3]} - {None}
    if len(models) > 1:
        raise CommandError(f"a job's devices must be of one model, but the options name {' and '.join(sorted(models))}")
    per_node = max((counts[name] for name in ("gpus-per-node", "gres=gpu") if name in counts), default=None)
    model = next(iter(models), None)
    return Devices(per_node, counts.get("gpus-per-task"), counts.get("gpus"), counts.get("gres=fpga", 0), model)


def node_range(options: Options) -> range | None:
    if "nodes" not in options:
        return None
    least, _, most = options["nodes"].partition("-")
    counts = range(whole_number(least, "nodes"), whole_number(most or least, "nodes") + 1)
    if not counts:
        raise CommandError(f"Invalid node count specification {options['nodes']!r}")
    return counts


def job_shape(options: Options, nodes: list[SlurmNode], named: int) -> JobShape:
    """The shape with the fewest nodes that fits `nodes`. `named` is the number of them in --nodelist.

    If none fits, it is the first that was tried, so that the service can say what is lacking.
    """
    wanted = devices(options)
    shapes = (_on_nodes(options, wanted, count) for count in _node_counts(options, wanted, len(nodes), named))
    first = None
    for shape in shapes:
        first = first or shape
        if len(fitting := list(filter(shape.fits, nodes))) >= shape.nodes:
            return _with_whole_nodes(shape, options, wanted, fitting)
    assert first
    return first


def _node_counts(options: Options, wanted: Devices, available: int, named: int) -> range:
    tasks, per_node, counts = number(options, "ntasks"), number(options, "ntasks-per-node"), node_range(options)
    least = math.ceil(tasks / per_node) if tasks and per_node else 1
    if counts is None:
        if wanted.total and wanted.per_node:
            least = max(least, math.ceil(wanted.total / wanted.per_node))
        least = max(least, named)
        counts = range(least, max(least, tasks or wanted.total or 1) + 1)
    elif tasks and tasks < counts.start:
        warn(f"can't run {tasks} processes on {counts.start} nodes, setting nnodes to {tasks}")
        counts = range(tasks, tasks + 1)
    elif least >= counts.stop:
        raise CommandError(f"{tasks} tasks do not fit on {counts[-1]} nodes with --ntasks-per-node={per_node}")
    least = max(least, counts.start)
    if named and least > named:
        raise CommandError(f"--nodelist must name all of the job's {least} nodes, or more to choose from")
    return range(least, max(least, min(counts[-1], available)) + 1)


def _on_nodes(options: Options, wanted: Devices, nodes: int) -> JobShape:
    per_node, per_gpu = number(options, "ntasks-per-node"), number(options, "ntasks-per-gpu")
    gpus = max(wanted.per_node or 0, math.ceil((wanted.total or 0) / nodes))
    tasks = number(options, "ntasks") or (per_node and per_node * nodes) or (per_gpu and per_gpu * gpus * nodes)
    if not tasks and wanted.per_task and wanted.total:
        tasks = math.ceil(wanted.total / wanted.per_task)
    tasks_here = math.ceil((tasks or 1) / nodes)
    gpus = max(gpus, (wanted.per_task or 0) * tasks_here, math.ceil(tasks_here / per_gpu) if per_gpu else 0)
    cpus = max(
        (number(options, "cpus-per-task") or 1) * (1 if "overcommit" in options else tasks_here),
        (number(options, "cpus-per-gpu") or 0) * gpus,
        number(options, "mincpus") or 0,
    )
    return JobShape(nodes, tasks or None, cpus, _megabytes(options, cpus, gpus), gpus, wanted.fpgas, wanted.model)


def _megabytes(options: Options, cpus: int, gpus: int) -> int:
    times = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}
    return sum(parse_megabytes(options[name], name) * times[name] for name in times if name in options)


def _with_whole_nodes(shape: JobShape, options: Options, wanted: Devices, fitting: list[SlurmNode]) -> JobShape:
    """--exclusive and --mem=0 ask for all that a node has. Where nodes differ, that is what the smallest has."""
    if "exclusive" in options:
        gpus = shape.gpus
        if (wanted.per_node, wanted.per_task, wanted.total) == (None, None, None) and not shape.fpgas:
            gpus = min(node.count("gpu") for node in fitting)
        return shape._replace(cpus=min(node.cpus for node in fitting), gpus=gpus)
    if "mem" in options and not shape.megabytes:
        return shape._replace(megabytes=min((node.megabytes for node in fitting if node.megabytes), default=0))
    return shape
