"""What a service is told when it starts."""

import ipaddress
import os
import re
import socket
import ssl
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from duetto.actors.notifications.settings import NotificationSettings
from duetto.platform.core.rules import LIVE_RULES, Rules
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data, parse_yaml, validate
from duetto.platform.formats.topologies import topology_from_config
from duetto.platform.home import Endpoint, Home
from duetto.platform.launch.launcher_client import has_privileged_launcher
from duetto.platform.launch.messages import CERTIFICATES_VARIABLE, NodeSettings, RunAs
from duetto.platform.topology import Document, Positive, Topology
from duetto.platform.units import Seconds

Port = Annotated[int, Meta(ge=0, le=65535)]
_FILES = ("tls_cert", "tls_key", "tls_ca", "ray_token_file")


class ServiceSettings(Document, frozen=True):
    listen: str  # The IPv4 address or host name to listen on.
    advertise: str | None  # The name by which clients reach the service, if it differs from `listen`.
    port: Port | None  # For gRPC. By default it is the last one used, or else 7470, or else any free one.
    http_port: Port | None  # For HTTP, likewise, with 7471.
    tls_cert: str | None  # A certificate chain in PEM, for both ports.
    tls_key: str | None  # Its private key, without a password.
    tls_ca: str | None  # The certificate that jobs and local clients trust. By default it is `tls_cert`.
    insecure: bool  # Whether to listen beyond loopback without TLS.
    run_as: RunAs  # Whose Unix account runs a job: that of the `service`, or that of its `submitter`.
    ray_address: str | None  # An existing Ray cluster to use, as HOST:PORT or `auto`.
    ray_port: Port | None  # For `duetto join`. By default it is 6379, or any free one on loopback.
    ray_token_file: str | None  # The file that holds Ray's token.
    decision_deadline: Seconds  # When the policy takes longer than this, `planner` takes the decision.
    calls_per_second: Positive  # How many calls each user may make.
    keep_for: Seconds  # How long ended jobs are kept, with their logs.
    keep_jobs: Annotated[int, Meta(ge=0)]  # How many ended jobs are kept.
    rules: Rules  # Ageing, fair share, quotas, limits, preemption, stops and prefetching.
    node: NodeSettings  # How every node runs jobs.
    notifications: NotificationSettings  # Where messages about jobs may be sent.
    # Settings that the service only passes on to client programs.
    clients: dict[str, dict[str, bool | int | float | str]]

    @property
    def is_local(self) -> bool:
        return ipaddress.ip_address(_resolve(self.listen)).is_loopback

    @property
    def host(self) -> str:
        """The name by which clients reach the service."""
        everywhere = ipaddress.ip_address(_resolve(self.listen)).is_unspecified
        return self.advertise or (socket.gethostname() if everywhere else self.listen)

    @property
    def node_address(self) -> str:
        """The address of this machine's Ray node."""
        address = _resolve(self.listen)
        return _resolve(self.host) if ipaddress.ip_address(address).is_unspecified else address

    def tls_context(self) -> ssl.SSLContext | None:
        if not self.tls_cert:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            cause = "they are not a matching pair in PEM, or the key has a password"
            cause = cause if isinstance(error, ssl.SSLError) else str(error.strerror)
            raise InputError(f"cannot use {self.tls_cert} and {self.tls_key} for TLS: {cause}") from error
        return context


class ServiceConfig(Struct, frozen=True):
    """All that the scheduler actor needs in order to start."""

    home: Path
    settings: ServiceSettings
    topology: Topology | None  # With None, each Ray node is used with the devices that it has.
    policy_name: str
    policy: dict[str, Any]
    overrule_switches: bool  # The policy was named on the command line, so earlier switches are dropped.
    config_dir: Path | None
    import_path: list[str]  # for a user's own policy
    policy_call_file: str = ""  # shared memory in which the service sees a policy that hangs


def load_config(
    home: Home,
    options: dict[str, Any],
    overrides: Sequence[str],
    *,
    topology: str | None,
    policy: str | None,
    config: Path | None,
    config_dir: Path | None,
) -> ServiceConfig:
    """Merge conf/serve.yaml, the operator's file, the overrides and the `options` given. The later ones win."""
    from omegaconf import OmegaConf

    from duetto.config import compose, hydra_errors

    config = config or next(home.root.glob("config.yaml"), None)
    own = validate(parse_yaml(config) or {}, dict[str, Any], config) if config else {}
    keys = [word.lstrip("+").partition("=")[0] for word in overrides]
    choices = {"topology": topology, "policy": policy}
    for group in choices:
        written = own.pop(group, None)
        if written and not choices[group] and group not in keys:
            beside = config and config.parent / str(written)
            choices[group] = str(beside if beside and beside.is_file() else written)
    for key in _FILES:
        if config and isinstance(own.get(key), str):
            own[key] = str(config.parent / Path(own[key]).expanduser())

    # Settings are merged here, not by Hydra, so that a new key such as a user's quota needs no `+`.
    ours = [word for word in overrides if "=" in word and _section(word) in ServiceSettings.__struct_fields__]
    composed = compose("serve", [word for word in overrides if word not in ours], config_dir=config_dir, **choices)
    with hydra_errors():
        merged = OmegaConf.merge(
            {"rules": as_plain_data(LIVE_RULES)},
            {key: composed[key] for key in ServiceSettings.__struct_fields__},
            own,
            OmegaConf.from_dotlist([word.lstrip("+") for word in ours]),
            {key: value for key, value in options.items() if value is not None},
        )
    settings = validate(OmegaConf.to_container(merged), ServiceSettings, config or "the settings")
    paths = {key: str(Path(path).absolute()) for key in _FILES if (path := getattr(settings, key))}
    if settings.node.run_as not in ("service", settings.run_as):
        raise InputError("run_as is not a setting under node; write run_as=submitter")
    settings = structs.replace(settings, **paths, node=structs.replace(settings.node, run_as=settings.run_as))
    _check_exposure(settings)
    _check_accounts(settings)
    return ServiceConfig(
        home=home.root,
        settings=settings,
        topology=None if composed["topology"] == {"discover": True} else topology_from_config(composed["topology"]),
        policy_name=composed["choices"]["policy"],
        policy=composed["policy"],
        overrule_switches=bool(policy) or "policy" in map(_section, overrides),
        config_dir=config_dir and config_dir.absolute(),
        import_path=list(sys.path),
    )


def variables_for_jobs(endpoint: Endpoint) -> dict[str, str]:
    """What a job on any node needs to reach the service. The certificate's file may hold its key, which stays."""
    pem = Path(endpoint.tls_ca).read_text(errors="replace") if endpoint.tls_ca else ""
    certificates = re.findall(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----", pem)
    return {"DUETTO_ADDRESS": endpoint.address, CERTIFICATES_VARIABLE: "".join(f"{one}\n" for one in certificates)}


def _check_accounts(settings: ServiceSettings) -> None:
    if settings.run_as != "submitter":
        return
    if not has_privileged_launcher():
        raise InputError("run_as=submitter needs root; start the service as root, with --user and an account for it")
    if settings.ray_address and not (settings.ray_token_file or os.environ.get("RAY_AUTH_MODE") in ("token", "k8s")):
        raise InputError("run_as=submitter needs a Ray cluster that has a token, or any job could run code through it")


def _section(override: str) -> str:
    return override.lstrip("+").partition("=")[0].partition(".")[0]


def _check_exposure(settings: ServiceSettings) -> None:
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise InputError("TLS needs both --tls-cert and --tls-key")
    if not (settings.tls_context() or settings.insecure or settings.is_local):
        raise InputError(
            f"listening on {settings.listen} would send tokens over the network in clear; "
            "give --tls-cert and --tls-key, or accept that with --insecure"
        )
    for port in (settings.port, settings.http_port):
        try:
            socket.create_server((settings.listen, port or 0)).close()
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
            raise InputError(f"cannot listen on {settings.listen}{f':{port}' if port else ''}: {cause}") from error


def _resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{host!r} is not an IPv4 address or a host's name; give ports with --port") from error
