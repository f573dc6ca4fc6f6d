"""Small clusters and traces, for tests of policies."""

from duetto.platform.core.jobs import Job, Request
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceGroup, Node

GPU = Request(milligpus=1000)


def gpu_node(name, speed=1.0, gpus=1, price=0.0, **node):
    return Node(name, cpus=16, devices=(DeviceGroup("gpu", name, gpus, speed, price=price),), **node)


def known(*jobs):
    """From (submit, runtime, request), with exact estimates."""
    return [
        TraceJob(Job(number, request, submit, estimate=runtime), runtime, str(number))
        for number, (submit, runtime, request) in enumerate(jobs, 1)
    ]


def starts(trace, topology, policy):
    return {row.id: (row.node, row.start) for row in simulate(trace, topology, policy).schedule()}
