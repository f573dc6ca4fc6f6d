"""`duetto serve`"""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from duetto.cli.options import ConfigDirOption, Overrides, PolicyOption, TopologyOption
from duetto.platform.home import Home

PANEL = "Service"

UserOption = Annotated[
    str | None,
    typer.Option(metavar="ACCOUNT", help="Started as root, run as this account. Only the small launcher keeps root."),
]


def command(
    overrides: Overrides = None,
    topology: TopologyOption = None,
    policy: PolicyOption = None,
    port: Annotated[int | None, typer.Option(help="For gRPC; 0 picks a free one. Default: 7470, if free.")] = None,
    http_port: Annotated[int | None, typer.Option(help="For HTTP; likewise. Default: 7471, if free.")] = None,
    listen: Annotated[str | None, typer.Option(help="The address to listen on. Default: loopback.")] = None,
    advertise: Annotated[str | None, typer.Option(help="The name by which others reach this machine.")] = None,
    tls_cert: Annotated[str | None, typer.Option(metavar="FILE", help="A certificate chain, in PEM.")] = None,
    tls_key: Annotated[str | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback without TLS.")] = False,
    ray_address: Annotated[str | None, typer.Option(help="Use this Ray cluster, HOST:PORT or auto.")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings in YAML. Default: config.yaml in DUETTO_HOME.")] = None,
    config_dir: ConfigDirOption = None,
    user: UserOption = None,
    detached: Annotated[bool, typer.Option("--detached", hidden=True)] = False,
) -> None:
    """Run the service in the foreground, until SIGTERM. Running jobs outlive it."""
    from duetto.platform.launch.launcher_client import as_service_account

    home = Home()
    with as_service_account(user, home.root), home.lock():
        from duetto.actors.scheduler.logs import PrivateFile, log_to
        from duetto.actors.scheduler.settings import load_config

        options = {
            "port": port,
            "http_port": http_port,
            "listen": listen,
            "advertise": advertise,
            "tls_cert": tls_cert,
            "tls_key": tls_key,
            "insecure": insecure or None,
            "ray_address": ray_address,
        }
        plan = load_config(
            home, options, overrides or [], topology=topology, policy=policy, config=config, config_dir=config_dir
        )
        log_to(PrivateFile(home.log), *([] if detached else [logging.StreamHandler(sys.stderr)]))
        if warning := home.network_warning():
            logging.getLogger("duetto").warning(warning)

        from duetto.actors.scheduler.service import Service

        Service(plan).run()
