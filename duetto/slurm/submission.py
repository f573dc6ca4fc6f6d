"""Translates the options of sbatch, srun and salloc into those of `Client.submit`."""

import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from duetto.client import Client
from duetto.client.job_options import signal_number
from duetto.platform.errors import InputError
from duetto.slurm import CLUSTER
from duetto.slurm.cluster import WHOLE_CLUSTER, SlurmNode, check_cluster_name, cluster_nodes, partitions, satisfying
from duetto.slurm.messages import CommandError, tell, warn
from duetto.slurm.parsing import Options, listed
from duetto.slurm.ranges import counts_text, expanded, spread
from duetto.slurm.shape import JobShape, job_shape
from duetto.slurm.values import (
    MEGABYTE,
    invalid,
    number,
    parse_megabytes,
    parse_moment,
    parse_time_limit,
    whole_number,
)

KILL_WAIT = 30
"""Slurm's default for the seconds between SIGTERM and SIGKILL, which scripts count on."""

CONDITIONS = {
    "afterok": "after",
    "afternotok": "after_failure",
    "afterany": "after_any",
    "after": "after_start",
    "aftercorr": "after_corresponding",
}
_MAIL_EVENTS = {
    "BEGIN": ["start"],
    "END": ["end"],
    "FAIL": ["failure"],
    "TIME_LIMIT": ["failure"],
    "INVALID_DEPEND": ["end"],
    "REQUEUE": ["requeue"],
    "ALL": ["start", "end", "failure", "requeue"],
    "ARRAY_TASKS": ["tasks"],
    "NONE": [],
}
_MAIL_NEVER_SENT = ("TIME_LIMIT_50", "TIME_LIMIT_80", "TIME_LIMIT_90", "STAGE_OUT")
_SIGNAL = re.compile(r"(?:([BR]{1,2}):)?(\w+)(?:@(\d{1,5}))?", re.ASCII | re.IGNORECASE)
_RECORDED = ("account", "comment", "constraint", "cpus-per-task", "exclude", "input", "nodelist", "qos", "wckey")
_COPIED_TO_VARIABLES = {
    "account": "SLURM_JOB_ACCOUNT",
    "qos": "SLURM_JOB_QOS",
    "dependency": "SLURM_JOB_DEPENDENCY",
    "constraint": "SLURM_JOB_CONSTRAINTS",
    **{
        name: "SLURM_" + name.upper().replace("-", "_")
        for name in (
            *("cpus-per-task", "cpus-per-gpu", "gpus", "gpus-per-node", "gpus-per-task", "gpu-bind", "distribution"),
            *("ntasks-per-node", "ntasks-per-gpu", "ntasks-per-core", "ntasks-per-socket", "open-mode"),
        )
    },
}
_MEMORY_VARIABLES = {
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem-per-gpu": "SLURM_MEM_PER_GPU",
}


class SlurmSubmission:
    """A job as the options describe it. `request` holds the options for `Client.submit`, and `variables` its `env`."""

    def __init__(self, client: Client, options: Options, name: str) -> None:
        check_cluster_name(options)
        is_cyclic(options)
        self._client, self._options = client, options
        name = options.get("job-name") or name
        limit = parse_time_limit(options["time"]) if "time" in options else None
        self._nodes, partition, where = placement(options, cluster_nodes(client))
        self.shape = shape = job_shape(options, self._nodes, len(named_hosts(options)))
        self.variables = _variables(options, shape, name, partition, limit)
        recorded = {option: options[option] for option in _RECORDED if option in options}
        self.metadata = {**recorded, "partition": partition, "ntasks": str(shape.tasks or shape.nodes)}
        self.request: dict[str, Any] = {
            "name": name,
            "cwd": options.get("chdir") or None,
            "nodes": shape.nodes,
            "cpus": shape.cpus,
            "memory": shape.megabytes * MEGABYTE,
            "gpus": shape.gpus,
            "fpgas": shape.fpgas,
            "models": [shape.model] if shape.model and (shape.gpus or shape.fpgas) else None,
            "exclusive": "exclusive" in options,
            "first_node_only": True,
            "time_limit": limit,
            "grace": KILL_WAIT,
            "held": "hold" in options,
            "priority": priority(options),
            "not_before": parse_moment(options["begin"], "begin") if "begin" in options else None,
            **where,
            **dependencies(options.get("dependency", "")),
            **_warning(options),
        }

    def submit(self, command: Sequence[str]) -> int:
        request = {**self.request, "env": self.variables, "metadata": stored(self.metadata)}
        try:
            return self._client.submit(command, **request, **_mail(self._options))
        except InputError as error:
            if "cannot notify" not in str(error):
                raise
            job = self._client.submit(command, **request)
            warn(f"no mail will be sent: {error}")
            return job

    def report_test(self) -> None:
        """For --test-only."""
        shape = self.shape
        needs = f"{shape.nodes} nodes with {shape.cpus} CPUs, {shape.gpus} GPUs and {shape.megabytes} MB each"
        if sum(map(shape.fits, self._nodes)) < shape.nodes:
            raise CommandError(f"Requested node configuration is not available: {needs}")
        tell(f"Job would use {needs}, in partition {self.metadata['partition']}")


def stored(metadata: Options) -> dict[str, str]:
    """What only Slurm's commands care about is kept in the job's metadata, which must be valid text."""
    return {f"slurm.{key}": os.fsencode(value).decode(errors="replace") for key, value in metadata.items()}


def host_option(options: Options, name: str) -> list[str]:
    """As in Slurm, a value with a slash in it names a file of hosts."""
    text = options.get(name, "")
    if text and ("/" in text or name == "nodefile"):
        try:
            text = " ".join(line.partition("#")[0] for line in os.fsdecode(Path(text).read_bytes()).splitlines())
        except OSError as error:
            raise CommandError(f"Invalid --{name} file {text}: {error.strerror}") from error
    return expanded(text) if text else []


def named_hosts(options: Options) -> list[str]:
    return host_option(options, "nodelist") or host_option(options, "nodefile")


def placement(options: Options, nodes: list[SlurmNode]) -> tuple[list[SlurmNode], str, dict[str, Any]]:
    """The nodes that the job may use, the partition to show for it, and the options that keep it to those nodes."""
    every, named, excluded = {node.name for node in nodes}, named_hosts(options), host_option(options, "exclude")
    if unknown := set(named) - every:
        raise CommandError(f"Invalid node name specified: {min(unknown)}")
    if unknown := set(excluded) - every:
        warn(f"--exclude names {min(unknown)}, which is not one of the cluster's nodes")
    members, wanted = partitions(nodes), listed(options, "partition") or [WHOLE_CLUSTER]
    if missing := [name for name in wanted if name not in members]:
        if len(members) > 1:
            raise CommandError(f"invalid partition specified: {missing[0]}; choose from {', '.join(members)}")
        warn(f"--partition={options['partition']} stands for the whole cluster, as no node has a `partition` label")
    limits = [set(named)] if named else []
    if options.get("constraint"):
        limits.append(satisfying(nodes, options["constraint"]))
    labels = {}
    in_partition = every if missing else {node.name for name in wanted for node in members[name]}
    if not missing and WHOLE_CLUSTER not in wanted:
        if in_partition == {node.name for node in nodes if node.labels.get("partition") == wanted[0]}:
            labels = {"partition": wanted[0]}  # Unlike a list of hosts, this covers nodes that join later.
        else:
            limits.append(in_partition)
    allowed = in_partition.intersection(*limits) - set(excluded)
    if nodes and not allowed:
        raise CommandError(
            "Requested node configuration is not available: no node meets --partition, --constraint, --nodelist and "
            "--exclude together"
        )
    where = {
        "labels": labels,
        "hosts": sorted(allowed) if limits else [],
        "excluded_hosts": sorted(every & {*excluded}),
    }
    return [node for node in nodes if node.name in allowed], ",".join(wanted), where


def priority(options: Options) -> int:
    if "priority" in options:
        return whole_number(options["priority"], "priority", 0)
    return -whole_number(options["nice"] or "100", "nice", -(10**9)) if "nice" in options else 0


def dependencies(text: str) -> dict[str, Any]:
    request: dict[str, Any] = {}
    if "?" in text or "+" in text:
        raise CommandError(f"--dependency={text:.100} is not supported: it can have neither alternatives nor delays")
    for item in filter(None, text.split(",")):
        kind, *ids = ["afterany", item] if item[0].isdigit() else item.lower().split(":")
        if kind == "singleton" and not ids:
            request["singleton"] = True
        elif kind in CONDITIONS and ids and all(ids):
            request.setdefault(CONDITIONS[kind], []).extend(one.removesuffix("_*") for one in ids)
        else:
            kinds = ", ".join(CONDITIONS)
            raise CommandError(f"Job dependency problem: {item!r:.100} is neither singleton nor KIND:ID, of {kinds}")
    return request


def is_cyclic(options: Options) -> bool:
    """Whether --distribution deals tasks to the nodes in turn. Its further parts, for sockets and cores, only tune."""
    across_nodes = re.split("[:,]", options.get("distribution", ""))[0].lower()
    if across_nodes not in ("", "*", "block", "cyclic", "pack", "nopack"):
        raise CommandError(f"--distribution={across_nodes:.100} is not supported: tasks go in a block, or are cyclic")
    return across_nodes == "cyclic"


def _warning(options: Options) -> dict[str, Any]:
    if "signal" not in options:
        return {}
    if not (match := _SIGNAL.fullmatch(options["signal"])):
        raise invalid("signal", options["signal"], "write it as in USR1@90 or B:TERM@60")
    target = "main" if "B" in (match[1] or "").upper() else "commands"
    return {"warn_signal": signal_number(match[2]), "warn_before": int(match[3] or 60), "warn_to": target}


def _mail(options: Options) -> dict[str, Any]:
    events = []
    for kind in map(str.upper, listed(options, "mail-type")):
        if kind in _MAIL_NEVER_SENT:
            warn(f"no mail is sent for --mail-type={kind}")
        elif kind not in _MAIL_EVENTS:
            raise invalid("mail-type", kind, f"choose from {', '.join(_MAIL_EVENTS)}")
        events += _MAIL_EVENTS.get(kind, [])
    if not set(events) - {"tasks"}:
        return {}
    users = ["mail" if user == os.environ.get("USER") else user for user in listed(options, "mail-user")]
    return {"notify": users or ["mail"], "notify_on": sorted(set(events))}


def _variables(options: Options, shape: JobShape, name: str, partition: str, limit: int | None) -> dict[str, str]:
    """Those that are known at submission. The rest are set by `launch` when the job starts."""
    slots = max(1, shape.cpus // (number(options, "cpus-per-task") or 1))
    variables = {
        "SLURM_CLUSTER_NAME": CLUSTER,
        "SLURM_JOB_NAME": name,
        "SLURM_JOB_PARTITION": partition,
        "SLURM_JOB_CPUS_PER_NODE": counts_text([shape.cpus] * shape.nodes),
        "SLURM_TASKS_PER_NODE": counts_text(spread(shape.tasks or slots * shape.nodes, shape.nodes)),
        "SLURM_SUBMIT_DIR": str(Path.cwd()),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        "DUETTO_SLURM_LIMIT": str(limit or ""),
        **{variable: options[option] for option, variable in _COPIED_TO_VARIABLES.items() if options.get(option)},
    }
    for option, variable in _MEMORY_VARIABLES.items():
        if option in options:
            variables[variable] = str(parse_megabytes(options[option], option) or shape.megabytes)
    if shape.tasks:
        variables["SLURM_NTASKS"] = variables["SLURM_NPROCS"] = str(shape.tasks)
    if "overcommit" in options:
        variables["SLURM_OVERCOMMIT"] = "1"
    return variables
