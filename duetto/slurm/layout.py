"""Decides how many tasks a step has, and what it needs on each of its nodes."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from duetto.slurm.messages import CommandError, warn
from duetto.slurm.parsing import Options
from duetto.slurm.ranges import spread
from duetto.slurm.shape import devices, node_range
from duetto.slurm.submission import host_option, named_hosts
from duetto.slurm.values import invalid, number, whole_number

_INHERITED = ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "gpus-per-task")
_PINNING = ("cores", "threads", "rank", "rank_ldom", "map_cpu", "mask_cpu")
_NOT_PINNING = ("", "none", "no", "quiet", "q", "verbose", "v", "sockets", "ldoms", "boards", "map_ldom", "mask_ldom")


class JobResources(NamedTuple):
    """What a running job has. The amounts are for each node."""

    nodes: Sequence[str]
    cpus: int
    gpus: int


class Need(NamedTuple):
    """What a step needs on one node. If `gpus` is None, it sees all the job's GPUs and holds none of them."""

    tasks: int
    cpus: int
    gpus: int | None


class StepLayout(NamedTuple):
    """The step takes one node for each of its `needs`: those that are `required`, and then any of the `others`."""

    needs: list[Need]
    required: list[str]
    others: list[str]
    gpus_per_task: int | None
    tasks_per_gpu: int | None


def step_layout(options: Options, job: JobResources, variables: Mapping[str, str]) -> StepLayout:
    """What the options leave open is taken from the job's `variables`."""
    inherited = {name: text for name in _INHERITED if (text := variables.get(f"SLURM_{_variable(name)}"))}
    required, others = _usable_nodes(options, job)
    nodes, tasks = _counts(options, inherited, len(required), len(required) + len(others))
    if nodes < len(required):  # There are more names than nodes, so they are the ones to choose from.
        required, others = [], required
    counts = spread(tasks, nodes)
    wanted = devices(options)
    asks_for_gpus = (wanted.per_node, wanted.per_task, wanted.total) != (None, None, None)
    per_task = wanted.per_task if asks_for_gpus else devices(inherited).per_task
    cpus = number(options, "cpus-per-task") or number(inherited, "cpus-per-task") or 1
    if "cpus-per-task" not in options and cpus * counts[0] > job.cpus:
        cpus = 1  # The job's own value was meant for fewer tasks.
    overcommits = "overcommit" in options or "external-launcher" in options
    needs = []
    for count, part in zip(counts, spread(wanted.total or 0, nodes), strict=True):
        gpus = max(wanted.per_node or 0, part, count * (per_task or 0)) if asks_for_gpus or per_task else None
        for_gpus = (number(options, "cpus-per-gpu") or 0) * (gpus or 0)
        needs.append(Need(count, min(max(count * cpus, for_gpus), job.cpus if overcommits else 2**60), gpus))
    if needs[0].cpus > job.cpus:
        raise _impossible(f"More processors requested than permitted ({needs[0].cpus} on a node with {job.cpus})")
    if (needs[0].gpus or 0) > job.gpus:
        raise _impossible(f"Invalid generic resource (gres) specification ({needs[0].gpus} GPUs of {job.gpus})")
    return StepLayout(needs, required, others, per_task, number(inherited | options, "ntasks-per-gpu"))


def task_ranks(counts: Sequence[int], *, cyclic: bool) -> list[list[int]]:
    """The ranks of each node's tasks."""
    places = [(node, local) for node, count in enumerate(counts) for local in range(count)]
    if cyclic:
        places.sort(key=lambda place: place[1])
    ranks: list[list[int]] = [[] for _ in counts]
    for rank, (node, _) in enumerate(places):
        ranks[node].append(rank)
    return ranks


def task_gpus(binding: str, layout: StepLayout, gpus: Sequence[int], local_rank: int) -> Sequence[int]:
    """Those of the step's `gpus` on a node that one task there sees, by the value of --gpu-bind."""
    kind, _, value = re.sub("^verbose,?", "", binding.lower()).partition(":")
    if not kind and (layout.gpus_per_task or layout.tasks_per_gpu):
        kind, value = ("per_task", str(layout.gpus_per_task)) if layout.gpus_per_task else ("single", "")
    if kind in ("", "none", "closest"):
        return gpus
    if kind == "per_task":
        each = whole_number(value, "gpu-bind")
        places = [local_rank * each + offset for offset in range(each)]
    elif kind == "single":
        places = [local_rank // whole_number(value or str(layout.tasks_per_gpu or 1), "gpu-bind")]
    elif kind in ("map_gpu", "mask_gpu") and re.fullmatch(r"(,(0x)?[0-9a-f]{1,8}(\*[1-9]\d{0,2})?)+", f",{value}"):
        repeated = (item.partition("*") for item in value.split(","))
        entries = [entry for entry, _, times in repeated for _ in range(int(times or 1))]
        entry = entries[local_rank % len(entries)]
        bits = int(entry, 16) if kind == "mask_gpu" else 1 << min(int(entry, 10 if entry.isdigit() else 16), 64)
        places = [place for place in range(bits.bit_length()) if bits >> place & 1]
    else:
        raise invalid("gpu-bind", binding, "choose none, closest, single:N, per_task:N, map_gpu:LIST or mask_gpu:LIST")
    return list(dict.fromkeys(gpus[place % len(gpus)] for place in places)) if gpus else []


def pins_tasks(options: Options) -> bool:
    """Whether each task is kept to its own share of the job's CPUs. Otherwise they all share them."""
    words = re.sub(":.*", "", options.get("cpu-bind", "")).lower().split(",")
    kinds = {word if word in _PINNING + _NOT_PINNING else f"{word}s" for word in words}
    if kinds - {*_PINNING, *_NOT_PINNING}:
        raise invalid("cpu-bind", options["cpu-bind"], "choose none, cores, threads, sockets or ldoms")
    if ":" in options.get("cpu-bind", ""):
        warn("--cpu-bind cannot name CPUs, since Duetto chooses the job's; tasks get equal shares of those")
    if kinds & {*_PINNING}:
        return True
    return not kinds & {"none", "no"} and bool(options.keys() & {"exact", "exclusive", "cpus-per-task"})


def _usable_nodes(options: Options, job: JobResources) -> tuple[list[str], list[str]]:
    named, excluded = set(named_hosts(options)), set(host_option(options, "exclude"))
    if outside := named - set(job.nodes):
        raise _impossible(f"Requested node configuration is not available ({min(outside)} is not in the job)")
    usable = [node for node in job.nodes[number(options, "relative", 0) or 0 :] if node not in excluded]
    return [node for node in usable if node in named], [node for node in usable if node not in named]


def _counts(options: Options, inherited: Options, named: int, usable: int) -> tuple[int, int]:
    """The step's numbers of nodes and of tasks."""
    tasks, per_node, asked = number(options, "ntasks"), number(options, "ntasks-per-node"), node_range(options)
    if not usable or (asked and asked.start > usable):
        raise _impossible(f"Only {usable} nodes of the job can be used, and it asks for {asked.start if asked else 1}")
    nodes = min(asked[-1], usable) if asked else usable if tasks else named or usable
    if tasks and per_node:
        least = math.ceil(tasks / per_node)
        if least > (nodes if asked else usable):
            raise _impossible(f"{tasks} tasks do not fit on {nodes} nodes with --ntasks-per-node={per_node}")
        nodes = nodes if asked else max(least, named)
    if not tasks:
        if not per_node and (asked or nodes < usable or "ntasks" not in inherited):
            per_node = number(inherited, "ntasks-per-node")
        tasks = per_node * nodes if per_node else number(inherited, "ntasks") or nodes
    if asked and tasks < asked.start:
        warn(f"can't run {tasks} processes on {asked.start} nodes, setting nnodes to {tasks}")
    return min(nodes, tasks), tasks


def _variable(option: str) -> str:
    return option.upper().replace("-", "_")


def _impossible(reason: str) -> CommandError:
    return CommandError(f"Unable to create step: {reason}")
