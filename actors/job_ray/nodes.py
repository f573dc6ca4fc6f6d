"""The processes that keep the head, and the other nodes, of a job's cluster running."""

import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ray.autoscaler.v2.sdk import get_cluster_resource_state

from duetto.actors import ray_start
from duetto.actors.job_ray.commands import JOB_LABEL, TAG, cluster_file, job_folder, token_file
from duetto.actors.job_ray.rendezvous import Rendezvous, find_head
from duetto.actors.job_ray.scaling import Autoscaler
from duetto.actors.job_ray.state_api import serve_state_api
from duetto.actors.ray_node import NodeCapacity, RayNode
from duetto.platform.errors import DuettoError
from duetto.platform.home import write_private

_POLL_SECONDS = 0.2
_GANG_SECONDS = 600  # for all the job's nodes to join


def run_head(
    place: tuple[str, int], token: str, size: int, on_ready: Callable[[], None] = lambda: None, until: int | None = None
) -> None:
    """Returns after SIGTERM, or once the descriptor `until` is readable. It is ready when `size` nodes have joined."""
    with ExitStack() as stack:
        rendezvous = stack.enter_context(closing(Rendezvous(*place, token)))
        node = stack.enter_context(_node(None, token, {}))
        stack.callback(rendezvous.close)  # The other nodes hear of the end before Ray's head goes.
        rendezvous.announce(node.address)
        state_api = serve_state_api(node)
        deadline = time.monotonic() + _GANG_SECONDS
        while (joined := len(get_cluster_resource_state(node.gcs).node_states)) < size:
            if time.monotonic() > deadline:
                raise DuettoError(f"only {joined} of the job's {size} nodes joined its Ray cluster")
            time.sleep(_POLL_SECONDS)
        tag = f"{TAG}{os.environ['DUETTO_JOB_ID']}.{os.environ['DUETTO_ATTEMPT']}"
        _describe(stack, node, {"RAY_API_SERVER_ADDRESS": state_api}, rendezvous=rendezvous.address, tag=tag)
        on_ready()
        # A service that is restarting would block the autoscaler's calls, and must not delay the job's end.
        threading.Thread(target=Autoscaler(node, _capacity({})).run, daemon=True).start()
        _wait(node, until)


def run_member(place: tuple[str, int], token: str, resources: Mapping[str, float], patience: float) -> None:
    """Returns when the cluster ends, or when this node has been drained."""
    address, head = find_head(*place, token, patience)
    # Ray gives tasks the driver's import path, but this node's copy of a snapshot is somewhere else.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())]))
    with ExitStack() as stack, head:
        try:
            node = stack.enter_context(_node(address, token, resources))
        except DuettoError:
            if head.poll():
                return
            raise
        _describe(stack, node, {})
        print(f"duetto: this node has joined the Ray cluster at {address}", flush=True)
        _wait(node, head.fileno())


@contextmanager
def _node(head_address: str | None, token: str, resources: Mapping[str, float]) -> Iterator[RayNode]:
    signal.signal(signal.SIGTERM, _exit_once)
    write_private(token_file(), token.encode())
    with ray_start.job_node(
        head_address,
        token_file(),
        node_address=os.environ["DUETTO_NODE_ADDRESS"],
        capacity=_capacity(resources),
        labels={JOB_LABEL: os.environ["DUETTO_JOB_ID"]},
        storage=job_folder(),
    ) as node:
        try:
            yield node
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _exit_once(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(128 + signal.SIGTERM)


def _capacity(resources: Mapping[str, float]) -> NodeCapacity:
    """What the job holds on this node. Ray counts whole devices, so CPUs are rounded, and a part of a GPU is one."""
    gpus = list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
    cpus, memory = int(float(os.environ["DUETTO_CPU_SHARE"]) + 0.5), int(os.environ["DUETTO_MEMORY"])
    return NodeCapacity(cpus, len(gpus), memory or None, dict(resources))


def _describe(stack: ExitStack, node: RayNode, variables: dict[str, str], **facts: object) -> None:
    """Tells the job's other processes on this node how to reach the cluster, for as long as it lasts."""
    variables = {
        "RAY_ADDRESS": node.address,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token_file()),
        **variables,
    }
    write_private(cluster_file(), json.dumps({"variables": variables, "python_prefix": sys.prefix, **facts}).encode())
    stack.callback(cluster_file().unlink, missing_ok=True)


def _wait(node: RayNode, until: int | None) -> None:
    ends = [] if until is None else [until]
    while node.is_alive():
        if select.select(ends, [], [], _POLL_SECONDS)[0]:
            return
    if not node.has_left() and not select.select(ends, [], [], 1)[0]:
        raise DuettoError(f"the job's Ray node on {os.environ['DUETTO_NODE']} has died")
