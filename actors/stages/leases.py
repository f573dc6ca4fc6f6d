"""Leasing a device from the queue, as a job that runs a stage, and connecting to that stage."""

import json
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from duetto.actors.stages import sockets, stage
from duetto.actors.stages.errors import LeaseError
from duetto.actors.stages.sockets import StageAddress, StageChannel
from duetto.platform.chains.devices import CPU_CORE
from duetto.platform.errors import DuettoError
from duetto.platform.formats.documents import validate
from duetto.platform.topology import DeviceGroup, Topology
from duetto.platform.units import format_duration
from duetto.policies.inference.backends import Backend
from duetto.policies.inference.local_devices import LocalDevice

FEWEST_CPUS = 0.001  # A job that only drives a device, or an endpoint, asks for as few CPUs as a job can.
_CORE_CPUS = 0.99  # A core's lease leaves room for such jobs on a node whose cores are all leased.
_AMOUNTS = {"gpu": "gpus", "fpga": "fpgas", "npu": "npus", "cpu": "cpu_units"}


class QueueClient(Protocol):
    """Leases use this part of `duetto.Client`."""

    @property
    def submit(self) -> Callable[..., int]: ...
    def status(self, job: int) -> Any: ...
    def logs(self, job: int) -> bytes: ...
    def why(self, job: int) -> dict[str, Any]: ...
    def cancel(self, jobs: list[int]) -> None: ...
    def info(self) -> dict[str, Any]: ...


class StageConnection(NamedTuple):
    device: LocalDevice
    tasks: StageChannel
    code: StageChannel

    def disconnect(self) -> None:
        """The stage then exits, which ends its lease."""
        self.tasks.disconnect()
        self.code.disconnect()


def live_topology(queue: QueueClient) -> Topology:
    """Describe the nodes that are up. Devices that the service could not find are marked as emulated."""
    info = queue.info()
    nodes = [json.loads(node["description"]) for node in info["nodes"] if node["state"] == "up"]
    if not nodes:
        raise DuettoError("none of the service's nodes is up")
    return validate({"nodes": nodes, "links": json.loads(info["links"] or "[]")}, Topology, "the service's topology")


class Lease:
    """Making a lease submits its job, which will hold one device of the group."""

    def __init__(self, queue: QueueClient, group: DeviceGroup, name: str, hosts: Sequence[str]) -> None:
        self._queue, self.group, self._secret = queue, group, secrets.token_hex(32)
        needs: dict[str, Any] = {"cpus": _CORE_CPUS}
        if group.model != CPU_CORE:
            needs = {"cpus": FEWEST_CPUS, _AMOUNTS[group.kind]: 1, "models": [group.model]}
        variables = {stage.SECRET_VARIABLE: self._secret, "OMP_NUM_THREADS": str(group.cores), "PYTHONUNBUFFERED": "1"}
        command = [sys.executable, "-m", stage.__name__]
        self.job = queue.submit(command, name=name, tag="lease", hosts=hosts, cwd="/", env=variables, **needs)

    def connect(self, timeout: float, poll_seconds: float = 0.05) -> StageConnection:
        """Wait for the job to start. `timeout` limits only the time queued, and raises `StillQueuedError`."""
        deadline, model = time.monotonic() + timeout, self.group.model
        while True:
            status = self._queue.status(self.job)
            output = b"" if status.state == "pending" else self._queue.logs(self.job)
            if status.done:
                last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
                cause = last_line or status.reason
                raise LeaseError(f"job {self.job}, which was to hold a {model}, is {status.state}: {cause}")
            if status.state == "pending" and time.monotonic() > deadline:
                reason = self._queue.why(self.job)["message"]
                raise StillQueuedError(f"no {model} came free within {format_duration(timeout)}: {reason}")
            for line in output.splitlines(keepends=True):
                if line.startswith(b'{"address"') and line.endswith(b"\n"):
                    return self._claim(json.loads(line), status.allocation[0])
            time.sleep(poll_seconds)

    def _claim(self, details: dict[str, Any], share: Any) -> StageConnection:
        group, cpus = self.group, tuple(details["cpus"])
        emulated = share.emulated and group.model != CPU_CORE  # A core is real even on an emulated node.
        # CUDA shows a job only its own GPU, so that is always number 0.
        number = getattr(share, _AMOUNTS[group.kind])[0] if group.kind in ("fpga", "npu") else 0
        threads = min(group.cores, len(cpus))
        device = LocalDevice(group.model, group.kind, cpus, threads, number, emulated, Backend.of(group))
        try:
            tasks, code = (sockets.connect(StageAddress(*details["address"]), self._secret.encode()) for _ in range(2))
            code.send((device, sys.path))
        except sockets.DISCONNECTED as error:
            raise LeaseError(f"the stage of job {self.job} on {share.node} cannot be reached: {error}") from error
        return StageConnection(device, tasks, code)


class StillQueuedError(LeaseError):
    """The lease's job is still waiting, and may yet start."""
