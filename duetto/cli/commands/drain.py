"""`duetto drain`"""

from typing import Annotated

import typer

from duetto.client import Client

PANEL = "Service"


def command(
    nodes: Annotated[
        list[str], typer.Argument(metavar="NODE...", help="Names, or ranges such as gpu-[01-08].", show_default=False)
    ],
    reason: Annotated[str, typer.Option(help="Shown in `duetto nodes`.", show_default=False)] = "",
) -> None:
    """Start nothing more on nodes. Their running jobs go on."""
    with Client() as client:
        client.drain(nodes, reason)
