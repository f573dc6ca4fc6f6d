"""Leasing devices from the queue, and joining the Ray cluster that they are in."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Protocol

import ray

from duetto.actors import ray_start
from duetto.actors.stages import lease_job
from duetto.actors.stages.lease_job import LeaseDetails
from duetto.platform.chains.devices import CPU_CORE
from duetto.platform.errors import DuettoError
from duetto.platform.formats.documents import validate
from duetto.platform.topology import DeviceGroup, Topology
from duetto.platform.units import format_duration
from duetto.policies.inference.local_devices import LocalDevice

_POLL_SECONDS = 0.05
_HOST_CPUS = 0.001  # A device's lease asks for as few CPUs as a job can.


class QueueClient(Protocol):
    """Leases use this part of `duetto.Client`."""

    @property
    def submit(self) -> Callable[..., int]: ...
    def status(self, job: int) -> Any: ...
    def logs(self, job: int) -> bytes: ...
    def why(self, job: int) -> dict[str, Any]: ...
    def cancel(self, jobs: list[int]) -> None: ...
    def info(self) -> dict[str, Any]: ...


class LeaseError(DuettoError):
    """The queue did not grant a device in time."""


def live_topology(queue: QueueClient) -> Topology:
    """Describe the nodes that are up. Devices that the service could not find are marked as emulated."""
    info = queue.info()
    nodes = [json.loads(node["description"]) for node in info["nodes"] if node["state"] == "up"]
    if not nodes:
        raise DuettoError("none of the service's nodes is up")
    return validate({"nodes": nodes, "links": json.loads(info["links"] or "[]")}, Topology, "the service's topology")


def request(queue: QueueClient, group: DeviceGroup, name: str, hosts: Sequence[str]) -> int:
    """Submit a job that will hold one device of the group."""
    amount = {"gpu": "gpus", "fpga": "fpgas", "cpu": "cpu_units"}[group.kind]
    needs = {"cpus": 1} if group.model == CPU_CORE else {"cpus": _HOST_CPUS, amount: 1, "models": [group.model]}
    command = [sys.executable, "-m", lease_job.__name__]
    return queue.submit(command, name=name, tag="lease", hosts=hosts, cwd="/", **needs)


def wait_for(queue: QueueClient, job: int, group: DeviceGroup, timeout: float) -> tuple[LocalDevice, LeaseDetails, str]:
    """Return the device, the lease and the Ray node once the job starts. `timeout` limits only the time queued."""
    deadline = time.monotonic() + timeout
    while True:
        status = queue.status(job)
        if status.done:
            output = queue.logs(job).decode(errors="replace").strip().rpartition("\n")[2]
            raise LeaseError(
                f"job {job}, which was to hold a {group.model}, is {status.state}: {status.reason or output}"
            )
        if status.state == "pending" and time.monotonic() > deadline:
            reason = queue.why(job)["message"]
            raise LeaseError(f"no {group.model} came free within {format_duration(timeout)}: {reason}")
        output_lines = queue.logs(job).splitlines(keepends=True) if status.state == "running" else []
        if line := next((line for line in output_lines if line.startswith(b"{") and line.endswith(b"\n")), None):
            break
        time.sleep(_POLL_SECONDS)
    details: LeaseDetails = json.loads(line)
    share = status.allocation[0]
    emulated = share.emulated and group.model != CPU_CORE  # A core is real even on an emulated node.
    threads = min(group.cores, len(details["cpus"]))
    number = share.fpgas[0] if share.fpgas else 0  # CUDA shows a job only its own GPU, so that is always number 0.
    device = LocalDevice(group.model, group.kind, tuple(details["cpus"]), threads, number, emulated)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeManagerHostname"] == details["host"]]
    if not nodes:
        raise LeaseError(f"{details['host']} is not in the Ray cluster that this process is connected to")
    return device, details, nodes[0]


class SharedRayConnection:
    """A process has one connection to the service's Ray, which stays open until its last user leaves."""

    _lock = threading.Lock()
    _connection = ExitStack()
    _users: ClassVar[int] = 0

    @classmethod
    @contextmanager
    def joined(cls, queue: QueueClient) -> Iterator[None]:
        with cls._lock:
            if not ray.is_initialized():
                info = queue.info()
                token = Path(info["ray_token_file"])
                attached = ray_start.attached(info["ray_address"], token_file=token if token.is_file() else None)
                cls._connection.enter_context(attached)
            cls._users += 1
        try:
            yield
        finally:
            with cls._lock:
                cls._users -= 1
                if not cls._users:
                    cls._connection.close()
