"""`duetto resume`"""

from typing import Annotated

import typer

from duetto.client import Client

PANEL = "Service"


def command(nodes: Annotated[list[str], typer.Argument(metavar="NODE...", show_default=False)]) -> None:
    """Let nodes that were drained or set aside take jobs again."""
    with Client() as client:
        for node in nodes:
            client.resume(node)
