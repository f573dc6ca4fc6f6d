"""The processes of one Ray node, started through private parts of Ray so that the unwanted ones are left out.

Start nodes through `ray_start`, which also sets their environment.
"""

import logging
import shlex
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from unittest import mock

import psutil
import ray
from ray._private import ray_constants, services
from ray._private.log_monitor import LogMonitor
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    RUNTIME_ENV_AGENT_PORT_NAME,
    get_port_filename,
    persist_port,
)
from ray.core.generated import common_pb2
from ray.exceptions import RayError

from duetto.actors.ray_folder import RayFolder
from duetto.platform.errors import DuettoError

NAME_LABEL = "duetto-node"
"""The Ray label that gives a node its name in a topology, in place of its host name."""
HOME_VARIABLE = "DUETTO_NODE_HOME"
"""Tells the worker on a joined node where to keep its records and logs."""
OBJECT_STORE_SHARE = 0.3
"""The part of a node's memory that holds Ray's objects. It is Ray's own default."""
STORAGE_VARIABLE = "RAY_gcs_storage"
"""Only a head reads it, and none starts if it names no kind of storage."""

_SYSTEM_CONFIG: dict[str, Any] = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "agent_register_timeout_ms": 300_000,  # for the agent that starts on demand, when jobs keep the node busy
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 1000,
}
_NO_TASK_EVENTS: dict[str, Any] = {"task_events_report_interval_ms": 0}
_OUTPUT_POLL_SECONDS = 0.1  # a driver waits 0.5 s at its exit for the last output
_DEATH: Any = common_pb2.NodeDeathInfo  # type: ignore[attr-defined]
_ORDERLY_ENDS = (_DEATH.EXPECTED_TERMINATION, _DEATH.AUTOSCALER_DRAIN_PREEMPTED, _DEATH.AUTOSCALER_DRAIN_IDLE)
_stock_start_process = services.start_ray_process
_stock_find_accelerator = ResourceAndLabelSpec._get_current_node_accelerator


class NodeCapacity(NamedTuple):
    """What a node offers. Ray takes from the machine whatever is None."""

    cpus: int | None = None
    gpus: int | None = None
    memory: int | None = None
    resources: dict[str, float] | None = None


class RayNode:
    """The Ray processes of one node, which this process started."""

    def __init__(self, node: Node, folder: RayFolder, lock: IO[bytes]) -> None:
        self._lock = lock
        self._node = node
        self.folder = folder
        self._others: list[RayNode] = []
        self.address: str = node.gcs_address
        self.node_id: str = node.node_id
        self._stopping = threading.Event()
        threading.Thread(target=self._forward_output, name="ray-task-output", daemon=True).start()

    def pids(self) -> dict[str, int]:
        """The ids of its live processes: `raylet` and, on a head, `gcs_server`."""
        return {name: process.pid for name, process in self._node.live_processes()}

    def is_alive(self) -> bool:
        return not self._node.dead_processes() and bool(self.pids())

    def has_left(self) -> bool:
        """Whether it has ended in good order, as it does after being drained."""
        if not any(process.returncode for _, process in self._node.dead_processes()):
            return True
        # A drained raylet can fail on its way out, before or after it has told the head that it is leaving.
        try:
            if self.node_id in self.gcs.get_draining_nodes(timeout=5):
                return True
            nodes = self.gcs.get_all_node_info(timeout=5)
        except RayError:
            return False
        own = nodes.get(ray.NodeID.from_hex(self.node_id))
        return own is not None and own.death_info.reason in _ORDERLY_ENDS

    @property
    def gcs(self) -> Any:
        """A client of the head."""
        return self._node.get_gcs_client()

    def is_in_cluster(self, timeout: float = 5) -> bool:
        """Whether the head answers and counts this node as alive."""
        try:
            return self.is_alive() and all(self.gcs.check_alive([ray.NodeID.from_hex(self.node_id)], timeout))
        except RayError:
            return False

    def add_node(self, name: str, *, cpus: int = 1, home: Path | None = None) -> "RayNode":
        """Another node on this machine, which stops with this one."""
        capacity, home = NodeCapacity(cpus), home or self.folder.path
        node = start_node(self.address, self._node.node_ip_address, name=name, capacity=capacity, home=home)
        self._others.append(node)
        return node

    def stop(self) -> None:
        self._stopping.set()
        if self._node.head:
            ray.shutdown()
        for other in self._others:
            other.stop()
        if raylet := self.pids().get(ray_constants.PROCESS_TYPE_RAYLET):
            _kill_children(psutil.Process(raylet))
        self._node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        self.folder.remove()
        self._lock.close()

    def _forward_output(self) -> None:
        """Sends what tasks and actors print to their drivers. A thread saves the memory of another process."""
        node = self._node
        logging.getLogger(LogMonitor.__module__).setLevel(logging.ERROR)
        monitor = LogMonitor(node.node_ip_address, node.get_logs_dir_path(), node.get_gcs_client(), psutil.pid_exists)
        listed_at, published = None, False
        while not self._stopping.wait(0 if published else _OUTPUT_POLL_SECONDS):
            with suppress(OSError):  # the folder is removed when the node stops
                # A file that appears within the same tick of the file system's clock does not change its time again.
                changed_at = Path(monitor.logs_dir).stat().st_mtime
                if listed_at is None or changed_at > listed_at - 1:
                    listed_at = time.time()
                    monitor.update_log_filenames()
                monitor.open_closed_files()
                published = monitor.check_log_files_and_publish_updates()


def start_node(
    head_address: str | None,
    node_address: str,
    *,
    port: int = 0,
    name: str | None = None,
    labels: dict[str, str] | None = None,
    capacity: NodeCapacity | None = None,
    home: Path | None = None,
    storage: Path | None = None,
    task_events: bool = False,
) -> RayNode:
    """Starts a head if there is no `head_address`. With `task_events`, it records tasks for Ray's state API."""
    folder, lock = RayFolder.create(storage)
    cpus, gpus, memory, resources = capacity or NodeCapacity()
    object_store = memory and _object_store_bytes(memory)
    parameters = RayParams(
        gcs_address=head_address,
        gcs_server_port=None if head_address else port,
        node_ip_address=node_address,
        num_cpus=cpus,
        num_gpus=gpus,
        memory=memory and int(memory * (1 - OBJECT_STORE_SHARE)),
        object_store_memory=object_store,
        resources=resources,
        labels=(labels or {}) | ({NAME_LABEL: name} if name else {}),
        env_vars={HOME_VARIABLE: str(home.resolve())} if home else {},
        temp_dir=str(folder.for_ray),
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        _system_config={}
        if head_address
        else (dict(_SYSTEM_CONFIG) if task_events else _SYSTEM_CONFIG | _NO_TASK_EVENTS),
    )
    try:
        with (
            mock.patch.object(Node, "start_api_server"),
            mock.patch.object(services, "start_ray_process", _start_process),
            mock.patch.object(ResourceAndLabelSpec, "_get_current_node_accelerator", staticmethod(_find_gpus_only)),
        ):
            return RayNode(Node(parameters, head=head_address is None, shutdown_at_exit=False), folder, lock)
    except Exception as error:  # Ray raises plain Exception too
        raise DuettoError(f"Ray did not start: {first_line(error)} (its logs are in {folder.path})") from error


def _object_store_bytes(memory: int) -> int:
    """Ray refuses a store that is tiny, or that is larger than the shared memory that is free."""
    most = ray._private.utils.get_shared_memory_bytes() * 0.9
    return int(max(ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES, min(memory * OBJECT_STORE_SHARE, most)))


def _start_process(command: list[str], kind: str, **options: Any) -> Any:
    """Start one of Ray's processes; a raylet gets no dashboard agent, and its other agent only on demand."""
    if kind == ray_constants.PROCESS_TYPE_GCS_SERVER:  # In a job, the variable keeps any other head from starting.
        options["env_updates"] = (options.get("env_updates") or {}) | {STORAGE_VARIABLE: "memory"}
    if kind == ray_constants.PROCESS_TYPE_RAYLET:
        flags = dict(word.split("=", 1) for word in command if "=" in word)
        for port in (METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME, DASHBOARD_AGENT_LISTEN_PORT_NAME):
            persist_port(flags["--session_dir"], flags["--node_id"], port, -1)
        # A raylet needs an agent, and ends when the agent does. This stand-in waits until its input is closed.
        command = [*command, '--dashboard_agent_command=/bin/sh -c "read _"']
        port_file = Path(flags["--session_dir"], get_port_filename(flags["--node_id"], RUNTIME_ENV_AGENT_PORT_NAME))
        lazy = [
            sys.executable,
            "-I",
            "-S",
            Path(__file__).with_name("ray_lazy_agent.py"),
            port_file,
            flags["--node_ip_address"],
        ]
        command.append(
            f"--runtime_env_agent_command={shlex.join(map(str, lazy))} {flags['--runtime_env_agent_command']}"
        )
    return _stock_start_process(command, kind, **options)


def _find_gpus_only(num_gpus: int | None, resources: dict[str, float]) -> Any:
    """If Ray looked for TPUs and found one, it would ask a metadata address about it."""
    with mock.patch("ray._private.accelerators.get_all_accelerator_resource_names", return_value=["GPU"]):
        return _stock_find_accelerator(num_gpus, resources)


def _kill_children(raylet: psutil.Process) -> None:
    """A worker that is still starting would outlive its raylet by minutes."""
    raylet.suspend()
    for child in raylet.children():
        with suppress(psutil.NoSuchProcess):
            child.kill()


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
