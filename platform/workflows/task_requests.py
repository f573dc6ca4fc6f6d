"""What a task asks of the core for each of its variants, and how long it is expected to take on each site."""

import math
from functools import lru_cache

import numpy as np

from duetto.platform.core.jobs import Request
from duetto.platform.hardware import CPU_MODEL
from duetto.platform.units import MILLI, format_size
from duetto.platform.workflows.device_table import DeviceTable, SiteClass
from duetto.platform.workflows.spec import Task

DEFAULT_ESTIMATE = 60.0
"""Seconds on a CPU, for a task with no estimate at all."""

DEFAULT_SPEED_UP = {"cpu": 1.0, "gpu": 4.0, "fpga": 4.0}
"""Fills in a variant's missing estimate from another's."""

_request = lru_cache(maxsize=1024)(Request)  # Tasks with equal needs share one object.


def requests_of(task: Task) -> list[Request]:
    """One for each variant. A CPU variant with times for clusters of cores has a second one, for a whole cluster."""
    requests = []
    for kind, variant in task.variants.items():
        cpus = variant.cpus or (task.cpus if kind == "cpu" else 1)
        common = variant.nodes, cpus * MILLI, int(task.memory)
        if kind == "gpu":
            requests.append(_request(*common, milligpus=variant.count * MILLI))
        elif kind == "fpga":
            requests.append(_request(*common, fpgas=variant.count, bitstream=variant.bitstream or None))
        else:
            requests.append(_request(*common))
            if variant.estimates.keys() - {CPU_MODEL}:
                requests.append(_request(*common, cpu_units=1))
    return requests


def seconds_by_class(task: Task, request: Request, devices: DeviceTable) -> list[float]:
    """The expected run time on each class of site, which is infinite where the request cannot run."""
    seconds = [
        expected_seconds(task, site) if size and _could_hold(site, request) else math.inf
        for site, size in zip(devices.classes, devices.class_size, strict=True)
    ]
    if request.nodes == 1:
        return seconds
    # A gang goes at the speed of its slowest member.
    best_of_node = np.full(max(len(devices.nodes), request.nodes), np.inf)
    np.minimum.at(best_of_node, devices.node_of, np.array(seconds)[devices.class_of])
    least = float(np.sort(best_of_node)[request.nodes - 1])
    return [max(each, least) for each in seconds]


def _could_hold(site: SiteClass, request: Request) -> bool:
    return (
        (site.kind, site.field == "cpu_units") == (request.kind, bool(request.cpu_units))
        and request.amount <= site.size
        and request.millicpus <= site.node_millicpus
        and (site.node_memory is None or request.memory <= site.node_memory)
        and (not request.models or site.model in request.models)
    )


def expected_seconds(task: Task, site: SiteClass) -> float:
    variant = getattr(task, site.kind)
    if site.model in variant.estimates:
        return float(variant.estimates[site.model])
    # A task that has times for a node's clusters of cores runs there only on those clusters.
    if site.kind == "cpu" and (site.field == "cpu_units" or variant.estimates.keys() & site.node_cpu_models):
        return math.inf
    if variant.estimate is not None:
        return float(variant.estimate) / site.speed
    if variant.estimates:
        return math.inf
    on_a_cpu = (v.estimate * DEFAULT_SPEED_UP[kind] for kind, v in task.variants.items() if v.estimate is not None)
    return next(on_a_cpu, DEFAULT_ESTIMATE) / DEFAULT_SPEED_UP[site.kind] / site.speed


def describe_needs(task: Task) -> str:
    options = []
    for kind, variant in task.variants.items():
        count = (variant.cpus or task.cpus) if kind == "cpu" else variant.count
        words = f"{count} {kind.upper()}{'s' * (count > 1)}"
        if variant.estimates and variant.estimate is None:
            words += f" of model {' or '.join(variant.estimates)}"
        if kind != "cpu" and variant.cpus:
            words += f" with {variant.cpus} CPUs"
        options.append(words + (f" on each of {variant.nodes} nodes" if variant.nodes > 1 else ""))
    return ", or ".join(options) + (f", on a node with {format_size(task.memory)} of memory" if task.memory else "")
