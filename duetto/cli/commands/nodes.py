"""`duetto nodes`"""

from typing import Annotated, Any

import typer

from duetto.cli.output import JsonFlag, print_json, print_table
from duetto.platform.errors import InputError
from duetto.platform.units import format_size
from duetto.workflows import WorkflowClient

PANEL = "Service"


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NODE]...", help="Only these, such as gpu-[01-08].", show_default=False),
    ] = None,
    shared: Annotated[bool, typer.Option("--shared", help="Also estimate the use of cores, buses and links.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show each node's state and what is free on it, one line for each."""
    with WorkflowClient() as client:
        nodes, resources = client.nodes(), client.utilization() if shared or as_json else []
    if names:
        wanted = _named(names, {node["name"] for node in nodes})
        nodes = [node for node in nodes if node["name"] in wanted]
        resources = [resource for resource in resources if resource["node"] in wanted]
    if as_json:
        by_node: dict[str, list[dict[str, Any]]] = {}
        for resource in resources:
            by_node.setdefault(resource.pop("node"), []).append(resource)
        print_json([{**node, "shared": by_node.get(node["name"], [])} for node in nodes])
        return
    header = ["NODE", "STATE", "JOBS", "FREE CPUS", "FREE MEMORY", "FREE DEVICES", "NOTE"]
    print_table(header, map(_row, nodes), right=["JOBS"])
    if resources:
        print()
        header = ["NODE", "SHARED", "INFERRED USE", "FROM", "MISSING COUNTERS"]
        print_table(header, map(_resource_row, resources), right=["INFERRED USE"])


def _named(names: list[str], known: set[str]) -> set[str]:
    from duetto.platform.api.specs import node_names

    wanted = {name for name in names if name in known}.union(node_names([name for name in names if name not in known]))
    if unknown := wanted - known:
        raise InputError(f"there is no node {min(unknown)!r}")
    return wanted


def _resource_row(resource: dict[str, Any]) -> list[object]:
    use = f"{resource['mean']:.0%} ± {resource['deviation']:.0%}"
    return [resource["node"], resource["name"], use, ", ".join(resource["counters"]), ", ".join(resource["missing"])]


def _row(node: dict[str, Any]) -> list[object]:
    memory = f"{format_size(node['free_memory'])} of {format_size(node['memory'])}" if node["memory"] else ""
    devices = ", ".join(
        f"{group['free']:g} of {group['count']} {group['model']}" + " (emulated)" * group["emulated"]
        for group in node["devices"]
    )
    labels = " ".join(f"{key}={value}" for key, value in node["labels"].items())
    note = "; ".join(filter(None, ["emulated" * node["emulated"], node["reason"], labels]))
    cpus = f"{node['free_cpus']:g} of {node['cpus']:g}"
    return [node["name"], node["state"], node["running"], cpus, memory, devices, note]
