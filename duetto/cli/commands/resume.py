"""`duetto resume`"""

from typing import Annotated

import typer

from duetto.client import Client

PANEL = "Service"


def command(
    nodes: Annotated[
        list[str], typer.Argument(metavar="NODE...", help="Names, or ranges such as gpu-[01-08].", show_default=False)
    ],
) -> None:
    """Let nodes that were drained or set aside take jobs again."""
    with Client() as client:
        client.resume(nodes)
