"""The options and the report that `duetto colocate serve` and `duetto pipeline serve` share."""

import ipaddress
import socket
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from duetto.cli.output import print_json, print_table, printable, progress_bar, warn
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.units import format_duration, parse_size

if TYPE_CHECKING:
    from duetto.serving.launch import EndpointSettings

DEFAULT_HOST = "127.0.0.1"
DEFAULT_MAX_REQUEST = "16MiB"
DEFAULT_MAX_WAITING = 64

HostOption = Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs TLS or --insecure.")]
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")]
TlsCertOption = Annotated[Path | None, typer.Option(help="A certificate chain in PEM, to serve HTTPS.")]
TlsKeyOption = Annotated[Path | None, typer.Option(help="The certificate's private key.")]
InsecureOption = Annotated[bool, typer.Option("--insecure", help="Accept tokens unencrypted from the network.")]
MaxRequestOption = Annotated[str, typer.Option(help="The largest request to accept.")]
MaxWaitingOption = Annotated[
    int, typer.Option(min=1, max=4096, help="Refuse a model's further requests while this many are unanswered.")
]


def endpoint_settings(
    host: str,
    port: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    insecure: bool,
    max_request: str,
    max_waiting: int,
) -> "EndpointSettings":
    from duetto.serving.launch import EndpointSettings

    host = host.strip("[]")
    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    if not (_is_loopback(host) or tls_cert or insecure):
        raise InputError(f"on {host}, tokens would cross the network unencrypted; give --tls-cert, or --insecure")
    if not 0 < (size := int(parse_size(max_request))) <= 2**31:
        raise InputError(f"--max-request is {max_request}; it must be above 0 and at most 2GiB")
    cert, key = (str(path.absolute()) if path else None for path in (tls_cert, tls_key))
    return EndpointSettings(host, port, cert, key, size, max_waiting)


def start_service_if_absent() -> None:
    """Run `duetto up`, unless a service runs in this home or another service has been named."""
    from duetto.client import Client
    from duetto.platform.api.errors import UnavailableError
    from duetto.platform.home import Home

    try:
        with Client(patience=0) as client:
            client.info()
    except UnavailableError as error:
        if Home().holder() is None and "no service is ready" in str(error):
            warn("no service is running, so one is being started; `duetto down` stops it")
            command = [sys.executable, "-P", "-m", "duetto", "up", "--port", "0", "--http-port", "0"]
            if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise DuettoError(
                    f"the service did not start: {result.stderr.strip().rpartition('duetto: ')[2]}"
                ) from None


def serve_and_report(
    factory: str,
    arguments: dict[str, Any],
    settings: "EndpointSettings",
    *,
    name: str,
    node: str | None,
    as_json: bool,
    patience: float = 60.0,
) -> None:
    from duetto.client import Client
    from duetto.serving.launch import EndpointJob, start_endpoint

    with Client() as client, progress_bar("Starting the endpoint", None):
        report = start_endpoint(client, EndpointJob(factory, arguments, settings), name, node, patience)
    if _is_loopback(settings.host) and report["machine"] != socket.gethostname():
        warn(f"the URL works only on {report['machine']}; to reach it from here, serve with --host")
    if as_json:
        print_json(report)
        return
    rows = [
        [model["name"], _shapes(model["inputs"]), _shapes(model["outputs"]), format_duration(model["seconds"])]
        for model in report["models"]
    ]
    print_table(["model", "example request", "answer", "time"], rows, right=["time"])
    print("\n" + printable(f"Job {report['id']} is serving at {report['url']}/v2/models/NAME/infer"))
    print(f"Stop it with `duetto cancel {report['id']}`.")


def _shapes(tensors: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in tensors.items())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
