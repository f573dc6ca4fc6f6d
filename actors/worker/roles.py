"""Matches Ray's nodes to the nodes of the topology."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from msgspec import Struct, structs

from duetto.actors.ray_node import NAME_LABEL
from duetto.actors.worker.worker import Role
from duetto.platform.topology import Topology


class Host(Struct, frozen=True):
    """A live Ray node."""

    node_id: str
    name: str
    address: str
    is_own: bool  # The scheduler runs on it.
    named: bool = False  # A label gives its name, as after `duetto join`.
    labels: dict[str, str] = {}
    cpus: float = 0
    gpus: float = 0


def live_hosts(ray_nodes: Iterable[dict[str, Any]], own_id: str, earlier: Iterable[Host] = ()) -> list[Host]:
    """The live ones among `ray.nodes()`. A node keeps the name that it had `earlier`, and no two get the same one."""
    names = {host.node_id: host.name for host in earlier}
    alive = [node for node in ray_nodes if node["Alive"]]
    alive.sort(key=lambda node: (node["NodeID"] != own_id, node["NodeID"] not in names, node["NodeID"]))
    sharing = Counter(node["NodeManagerHostname"] for node in alive if NAME_LABEL not in node["Labels"])
    hosts: dict[str, Host] = {}
    for node in alive:
        node_id, labels, name = node["NodeID"], node["Labels"], node["NodeManagerHostname"]
        if sharing[name] > 1 and node_id != own_id:
            name = f"{name}-{node_id[:6]}"
        name = names.get(node_id) or labels.get(NAME_LABEL) or name
        own_labels = {key: value for key, value in labels.items() if key != NAME_LABEL and "ray.io/" not in key}
        cpus, gpus = (node["Resources"].get(kind, 0) for kind in ("CPU", "GPU"))
        address, named = node["NodeManagerAddress"], NAME_LABEL in labels
        hosts.setdefault(name, Host(node_id, name, address, node_id == own_id, named, own_labels, cpus, gpus))
    return list(hosts.values())


def assign_roles(hosts: Collection[Host], topology: Topology | None, elsewhere: Collection[str]) -> dict[str, Role]:
    """Roles by Ray node id. A declared node with no machine is emulated here, unless it is known to be `elsewhere`."""
    unmatched = {node.name: node for node in topology.machines} if topology else {}
    roles: dict[str, Role] = {}
    for host in hosts:
        if node := unmatched.pop(host.name, None) or unmatched.pop(host.name.partition(".")[0], None):
            roles[host.node_id] = Role(host.name, (structs.replace(node, labels=host.labels | node.labels),))
        elif (host.named and not host.is_own) or (not topology and host.cpus):  # A head without CPUs takes no jobs.
            roles[host.node_id] = Role(host.name, discover=True, labels=host.labels)
    emulated = [structs.replace(node, emulated=True) for name, node in unmatched.items() if name not in elsewhere]
    for host in hosts:
        if host.is_own:  # Even with no nodes, it may have stale attempts to stop.
            role = roles.get(host.node_id, Role(host.name))
            roles[host.node_id] = structs.replace(role, declared=(*role.declared, *emulated))
    return roles
