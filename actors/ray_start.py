"""The one way to start or join Ray: it contacts no address but those given, and keeps few processes.

A stock head asks cloud metadata addresses which cloud it is on, from its dashboard process, even with the dashboard
and usage statistics off. Avoiding that takes private parts of Ray, here and in `ray_node`, so its version is bounded.
Ray's processes die with the thread that started them: call these functions from the main thread.
"""

import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.gcs_utils import create_gcs_channel
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from duetto.actors.job_site._duetto_ray_init import ON_DEMAND
from duetto.actors.ray_node import STORAGE_VARIABLE, NodeCapacity, RayNode, first_line, start_node
from duetto.platform.errors import DuettoError, InputError

LOOPBACK = "127.0.0.1"
NAMESPACE = "duetto"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray looks for a route out, and prefers that address to ours
}
SETTINGS_FOR_JOBS = {
    "RAY_worker_niceness": "0",  # jobs would inherit 15
    "RAY_worker_oom_score_adjustment": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # one large job would get unrelated actors killed
}


@contextmanager
def head(
    token_file: Path | None = None,
    *,
    node_address: str = LOOPBACK,
    port: int = 0,
    cpus: int | None = None,
    name: str | None = None,
    task_events: bool = False,
) -> Iterator[RayNode]:
    """Start a head and connect this process to it. Ray's token is made if `token_file` does not hold one yet."""
    with ExitStack() as stack:
        token_file = token_file or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ray-token"
        if not token_file.exists() or not token_file.stat().st_size:
            token_file.touch(0o600)
            token_file.write_text(secrets.token_hex(32))
        stack.enter_context(_quiet(token_file))
        _check_bindable(node_address, port)
        node = start_node(
            None, node_address, port=port, name=name, capacity=NodeCapacity(cpus), task_events=task_events
        )
        stack.callback(node.stop)
        _connect(node.address, node_address, _temp_dir=str(node.folder.for_ray))
        yield node


@contextmanager
def embedded(cpus: int | None = None) -> Iterator[None]:
    """Ray for the length of the block: the one that this process is connected to, or else a head on loopback."""
    if ray.is_initialized():
        yield
    else:
        with head(cpus=cpus):
            yield


@contextmanager
def joined(
    address: str,
    token_file: Path,
    *,
    name: str,
    node_address: str | None = None,
    labels: dict[str, str] | None = None,
    home: Path | None = None,
) -> Iterator[RayNode]:
    """Make this machine a node of the cluster whose head is at `address`. This process does not connect to Ray."""
    with _quiet(token_file):
        if node_address:
            _check_bindable(node_address, 0)
        towards_head = _check_head(address)
        node = start_node(address, node_address or towards_head, name=name, labels=labels, home=home)
        try:
            yield node
        finally:
            node.stop()


@contextmanager
def attached(address: str, *, token_file: Path | None = None, node_address: str | None = None) -> Iterator[None]:
    """Connect to a cluster that has a node on this machine. By default, Ray's own settings give the token."""
    if "://" in address:
        raise DuettoError(f"{address}: give the HOST:PORT of Ray's head, and run Duetto on one of the cluster's nodes")
    with _quiet(token_file):
        try:
            if address != "auto":
                _check_head(address)
            _connect(address, node_address)
        except AuthenticationError as error:
            advice = "set RAY_AUTH_TOKEN_PATH to its token, or RAY_AUTH_MODE=disabled if it has none"
            raise InputError(f"cannot attach to Ray at {address}: {advice}") from error
        except ConnectionError as error:
            raise DuettoError(f"cannot attach to Ray at {address} from this machine: {first_line(error)}") from error
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def job_node(
    head_address: str | None,
    token_file: Path,
    *,
    node_address: str,
    capacity: NodeCapacity,
    labels: dict[str, str],
    storage: Path,
) -> Iterator[RayNode]:
    """A node of a job's own cluster, or its head if there is no `head_address`. This process does not connect to it."""
    with _quiet(token_file):
        if head_address:
            _check_head(head_address)
        node = start_node(
            head_address, node_address, capacity=capacity, labels=labels, storage=storage, task_events=True
        )
        try:
            yield node
        finally:
            node.stop()


def job_environment(run_as: str = "service") -> dict[str, str]:
    """What a job needs for its `ray.init()` to find a cluster, and never to start a stock head.

    Whoever has this cluster's token can run code as the service, so a job that runs as its submitter starts its own.
    """
    variables = {
        **QUIET,
        STORAGE_VARIABLE: "a Duetto job cannot start a stock Ray head; submit it with --ray",
        "PYTHONPATH": str(Path(__file__).with_name("job_site")),
        "DUETTO_NODE_ADDRESS": ray.util.get_node_ip_address(),
    }
    if run_as == "submitter":
        return {**variables, "RAY_AUTH_MODE": "token", "RAY_ADDRESS": ON_DEMAND}
    token = {key: value for key, value in os.environ.items() if key.startswith("RAY_AUTH_")}
    return {**variables, **token, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}


def cluster_warnings() -> list[str]:
    """Warnings about a cluster that somebody else started. Call it from an actor, which has its raylet's settings."""
    missing = " ".join(f"{name}={value}" for name, value in SETTINGS_FOR_JOBS.items() if os.environ.get(name) != value)
    if not missing:
        return []
    return [f"Ray may lower jobs' priority, or kill actors when memory is short; start it with {missing}"]


@contextmanager
def _quiet(token_file: Path | None) -> Iterator[None]:
    """Settings for this process and all that it starts; they are put back afterwards."""
    with (
        mock.patch.dict(os.environ, QUIET | SETTINGS_FOR_JOBS),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        if token_file:
            os.environ.pop("RAY_AUTH_TOKEN", None)
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token_file.resolve()))
        ray._config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()
        yield


def _connect(address: str, node_address: str | None, **options: Any) -> None:
    ray.init(
        address,
        namespace=NAMESPACE,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _node_ip_address=node_address,
        **options,
    )


def _check_bindable(address: str, port: int) -> None:
    try:
        socket.create_server((address, port)).close()
    except OSError as error:
        place = f"{address}:{port}" if port else address
        raise DuettoError(f"Ray cannot listen on {place}: {os.strerror(error.errno or 0)}") from error


def _check_head(address: str) -> str:
    """Fail at once where Ray would retry for minutes. Returns this machine's address as the head sees it."""
    import grpc
    from ray.core.generated.gcs_service_pb2 import GetClusterIdRequest  # type: ignore[attr-defined]
    from ray.core.generated.gcs_service_pb2_grpc import NodeInfoGcsServiceStub

    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"{address!r} is not the address of a Ray head; write it as HOST:PORT")
    try:
        with (
            socket.create_connection((host, int(port)), timeout=5) as connection,
            create_gcs_channel(address) as channel,
        ):
            NodeInfoGcsServiceStub(channel).GetClusterId(GetClusterIdRequest(), timeout=30)
            return str(connection.getsockname()[0])
    except AuthenticationError:
        raise
    except (OSError, UnicodeError) as error:
        raise DuettoError(f"no Ray head answers at {address}: {getattr(error, 'strerror', None) or error}") from error
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.UNAUTHENTICATED and "InvalidAuthToken" in str(error.details()):
            raise InputError(f"the Ray head at {address} refused the token") from error
        raise DuettoError(f"what listens at {address} does not answer as a Ray head; see `duetto info`") from error
