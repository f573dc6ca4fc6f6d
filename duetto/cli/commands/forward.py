"""`duetto forward`"""

import sys
from typing import Annotated

import typer

from duetto.cli import terminal
from duetto.cli.job_arguments import JobArgument
from duetto.cli.output import printable
from duetto.cli.port_forwarding import PORTS_HELP, PortForwarder
from duetto.cli.queueing import outcome_text
from duetto.client import Client

PANEL = "Queue"


def command(
    job: JobArgument,
    ports: Annotated[list[str], typer.Argument(metavar="[LOCAL:]PORT...", help=PORTS_HELP, show_default=False)],
    node: Annotated[str, typer.Option(metavar="NODE", help="Default: the job's first node.", show_default=False)] = "",
) -> None:
    """Reach a server in a job, such as Jupyter or TensorBoard, from this machine until the job ends."""
    with Client() as client, PortForwarder(client, ports) as forwarder:
        job_id = terminal.wait_until_running(client, client.status(job).id).id
        with client.exec(job_id, ["true"], node=node) as check:  # A wrong node or owner is reported at once.
            check.wait_started()
        forwarder.start(job_id, node)
        (ended,) = client.wait(job_id)
    print(f"Job {job_id} {printable(outcome_text(ended))}", file=sys.stderr)
