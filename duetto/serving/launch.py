"""Submitting an endpoint as a job, and waiting until it answers requests."""

import json
import random
import socket
import sys
import time
from typing import Any

import msgspec
from msgspec import Struct, structs

from duetto.client import Client
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.units import format_duration

TAG = "endpoint"
REPORT_PREFIX = "endpoint: "  # The job's line that begins so holds a JSON document for whoever submitted it.
DRAIN_SECONDS = 25.0  # A cancelled endpoint has this long to answer the requests that it has accepted.

_PORTS = range(29600, 32000)  # These are below Linux's ephemeral ports, so nothing takes one during a restart.
_RETRIES = 1000
_POLL_SECONDS = 0.2


class EndpointSettings(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: int = 0
    tls_cert: str | None = None
    tls_key: str | None = None
    max_request: int = 16 * 2**20
    max_waiting: int = 64


class EndpointJob(Struct, frozen=True):
    """`factory` is `module:name` of a context manager. From a client and `arguments`, it gives the back end."""

    factory: str
    arguments: dict[str, Any]
    settings: EndpointSettings


def start_endpoint(client: Client, job: EndpointJob, name: str, node: str | None, patience: float) -> dict[str, Any]:
    """Return the job's `id`, its `url`, and what each of its `models` answered to an example.

    The job's command has the port and names one node, so that it comes back at the same URL.
    """
    from duetto.actors.stages.leases import FEWEST_CPUS

    settings = structs.replace(job.settings, port=job.settings.port or _free_port())
    description = msgspec.json.encode(structs.replace(job, settings=settings))
    number = client.submit(
        [sys.executable, "-P", "-m", "duetto.serving.job", description],
        name=name,
        tag=TAG,
        cpus=FEWEST_CPUS,
        hosts=[node or _nearest_node(client)],
        retries=_RETRIES,
        retry_delay=1,
        grace=DRAIN_SECONDS + 5,
    )
    try:
        return {"id": number, **_wait_for_report(client, number, patience)}
    except BaseException:
        client.cancel(number)
        raise


def _wait_for_report(client: Client, job: int, patience: float) -> dict[str, Any]:
    deadline = time.monotonic() + patience
    while True:
        status = client.status(job)
        lines = client.logs(job, attempt=1).decode(errors="replace").splitlines(True) if status.attempts else []
        for line in lines:
            if line.startswith(REPORT_PREFIX + "{") and line.endswith("\n"):
                report: dict[str, Any] = json.loads(line.removeprefix(REPORT_PREFIX))
                if "error" in report:
                    raise (InputError if report["is_input"] else DuettoError)(report["error"])
                return report
        if status.done or status.attempts > (status.state == "running"):
            cause = lines[-1].strip() if lines else status.reason or status.state
            raise DuettoError(f"the endpoint, job {job}, ended before it was ready: {cause}")
        if status.state == "pending" and time.monotonic() > deadline:
            reason = client.why(job)["message"]
            raise DuettoError(f"the endpoint did not start within {format_duration(patience)}: {reason}")
        time.sleep(_POLL_SECONDS)


def _nearest_node(client: Client) -> str:
    names = [str(node["name"]) for node in client.nodes() if node["state"] == "up"]
    if not names:
        raise DuettoError("none of the service's nodes is up")
    return socket.gethostname() if socket.gethostname() in names else names[0]


def _free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise DuettoError("no port is free; choose one with --port")
