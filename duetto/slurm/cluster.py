"""Duetto's nodes, with the partitions and features that their labels give them."""

import re
from collections import deque
from functools import cached_property
from typing import Any

from duetto.client import Client
from duetto.slurm import CLUSTER
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options, listed
from duetto.slurm.ranges import host_order
from duetto.slurm.values import MEGABYTE

WHOLE_CLUSTER = "all"
"""The default partition, which holds every node."""

_DEEPEST_NESTING = 20


class SlurmNode:
    def __init__(self, node: dict[str, Any]) -> None:
        self.name: str = node["name"]
        self.cpus, self.free_cpus = int(node["cpus"]), int(node["free_cpus"])
        self.megabytes: int | None = node["memory"] and node["memory"] // MEGABYTE
        self.free_megabytes: int = (node["free_memory"] or 0) // MEGABYTE
        self.used_megabytes = self.megabytes - self.free_megabytes if self.megabytes else 0
        self.address: str = node.get("address") or self.name
        self.is_busy: bool = node["running"] > 0
        self.labels: dict[str, str] = node["labels"]
        self.devices: list[dict[str, Any]] = [group for group in node["devices"] if group["kind"] != "cpu"]
        self.reason: str = node["reason"]
        self.partitions = list(dict.fromkeys([WHOLE_CLUSTER, *self._named_by("partition")]))
        self.features = self._named_by("features")
        self._node = node

    @cached_property
    def state(self) -> str:
        if self._node["state"] == "up":
            return "idle" if not self.is_busy else "mixed" if self.free_cpus else "allocated"
        other = "draining" if self.is_busy else "drained"
        return {"down": "down", "maintenance": "maint"}.get(self._node["state"], other)

    def has_feature(self, feature: str) -> bool:
        """Its devices' kinds and models count too, and so does each label, written as KEY=VALUE."""
        devices = [group[key] for group in self.devices for key in ("kind", "model")]
        labels = [f"{key}={value}" for key, value in self.labels.items()]
        return feature.lower() in map(str.lower, [*self.features, *devices, *labels])

    def count(self, kind: str, model: str | None = None) -> int:
        """The most devices of that kind that one job can have here. They are all of one model."""
        groups = [group for group in self.devices if group["kind"] == kind]
        return max((g["count"] for g in groups if not model or g["model"].lower() == model.lower()), default=0)

    def gres(self, *, used: bool = False) -> str:
        counts = [(group, group["count"] - int(group["free"]) * used) for group in self.devices]
        return ",".join(f"{group['kind']}:{group['model']}:{count}" for group, count in counts) or "(null)"

    def _named_by(self, key: str) -> list[str]:
        """A label that is given to `duetto join` cannot hold commas, so `KEY.2` and the like add further names."""
        values = [value for label, value in self.labels.items() if label.partition(".")[0] == key]
        return [name.strip() for value in values for name in value.split(",") if name.strip()]


def cluster_nodes(client: Client) -> list[SlurmNode]:
    return sorted(map(SlurmNode, client.nodes()), key=lambda node: host_order(node.name))


def partitions(nodes: list[SlurmNode]) -> dict[str, list[SlurmNode]]:
    members: dict[str, list[SlurmNode]] = {WHOLE_CLUSTER: []}
    for node in nodes:
        for name in node.partitions:
            members.setdefault(name, []).append(node)
    return members


def time_limits(client: Client) -> tuple[float | None, float | None]:
    """The limit of a job that gives none, and the longest that a job may ask for."""
    limits = client.info()["rules"].get("limits", {})
    return limits.get("default_time"), limits.get("max_time")


def check_cluster_name(options: Options) -> None:
    if (names := listed(options, "clusters")) and not {CLUSTER, "all"} & set(names):
        raise CommandError(f"--clusters={options['clusters']:.100} is not supported: the only cluster is {CLUSTER!r}")


def satisfying(nodes: list[SlurmNode], constraint: str) -> set[str]:
    """The names of the nodes that meet an expression such as `a100|(v100&ib)`. It is read from left to right."""
    if re.search(r"[\[\]*]", constraint):
        raise CommandError(f"--constraint={constraint:.100} is not supported: it can hold only features, &, | and ( )")
    tokens = deque(token.strip() for token in re.findall(r"[&,|()]|[^&,|()]+", constraint) if token.strip())
    malformed = CommandError(f"Invalid feature specification: {constraint!r:.100} is not an expression")

    def operand(depth: int) -> set[str]:
        if not tokens or (token := tokens.popleft()) in "&,|)" or depth > _DEEPEST_NESTING:
            raise malformed
        if token != "(":
            return {node.name for node in nodes if node.has_feature(token)}
        inner = expression(depth + 1)
        if not tokens or tokens.popleft() != ")":
            raise malformed
        return inner

    def expression(depth: int) -> set[str]:
        names = operand(depth)
        while tokens and tokens[0] in "&,|":
            names = names | operand(depth) if tokens.popleft() == "|" else names & operand(depth)
        return names

    names = expression(0)
    if tokens:
        raise malformed
    if not names:
        raise CommandError(
            f"Invalid feature specification: no node has {constraint!r:.100}; a feature is a device's model, or is "
            "named in a node's `features` label"
        )
    return names
