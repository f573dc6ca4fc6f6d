"""`duetto join`"""

import re
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from duetto.cli.commands.serve import UserOption
from duetto.cli.output import warn
from duetto.platform.errors import InputError
from duetto.platform.home import Home

PANEL = "Service"

_WORD = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)  # what Ray allows in a label


def command(
    address: Annotated[str, typer.Argument(help="HOST:PORT, from the `ray` line of `duetto info` on the head.")],
    token_file: Annotated[Path, typer.Option(help="A copy of `ray-token` from the head's DUETTO_HOME.")],
    name: Annotated[str | None, typer.Option(help="This node's name in the topology. Default: its host name.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="For jobs to ask for.")] = None,
    node_address: Annotated[str | None, typer.Option(help="Default: the address that reaches the head.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="If the head is not up yet, wait for it.")] = False,
    user: UserOption = None,
) -> None:
    """Make this machine a node of a cluster, until SIGTERM. It rejoins by itself, and running jobs outlive it."""
    from duetto.actors.worker.membership import Membership, stay_joined
    from duetto.platform.formats.documents import read_bytes
    from duetto.platform.launch.launcher_client import as_service_account

    name = name or socket.gethostname()
    labels = dict(pair.partition("=")[::2] for pair in label or [])
    for what, words in [(name, [name]), *((f"{key}={value}", [key, value]) for key, value in labels.items())]:
        if not all(map(_WORD.fullmatch, words)):
            raise InputError(f"{what!r}: a name, and a label's KEY and VALUE, are up to 63 letters, digits and . _ -")
    home = Home()
    if warning := home.network_warning():
        warn(warning)
    if (holder := home.holder(f"node-{name}")) is not None:
        raise InputError(f"this machine has already joined as {name}, in process {holder}")
    with as_service_account(user, home.root), home.lock(f"node-{name}"):
        if not read_bytes(token_file, limit=4096).strip():
            raise InputError(f"{token_file}: the file is empty")
        membership = Membership(address, token_file, node_address, name, labels, home.root)
        stay_joined(membership, lambda news: print(news, file=sys.stderr), patient=wait)
