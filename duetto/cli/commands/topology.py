"""`duetto topology`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from duetto.cli import replay_common
from duetto.cli.options import Overrides
from duetto.cli.output import JsonFlag, print_json, printable

if TYPE_CHECKING:
    from duetto.platform.topology import Topology

PANEL = "Simulation and training"

app = typer.Typer(help="Draft or check the description of a cluster.")


@app.command()
def draft(
    file: Annotated[Path, typer.Argument(help="Output of sinfo, another list of nodes, or a job log.")],
    overrides: Overrides = None,
    format_name: replay_common.FormatOption = None,
    where: replay_common.WhereOption = None,
    fields: replay_common.FieldsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a topology, to be saved and edited, from sinfo's output or from a job log."""
    from duetto.platform.formats.nodelists import read_node_list
    from duetto.platform.formats.tables.text import open_text
    from duetto.platform.formats.traces.drafting import draft_topology
    from duetto.platform.formats.traces.reader import read_open_trace

    with open_text(file) as text:
        topology, basis = read_node_list(text), "that of the list of nodes"
        if topology is None:
            inputs = replay_common.gather_inputs([str(file), *(overrides or ())], format_name, where, fields)
            settings = inputs.trace_settings(inputs.config(None, "fifo"))
            topology, basis = draft_topology(read_open_trace(text, settings))
    _print(topology, as_json, f"From {file.name}. The topology is {basis}.", "Add speeds, prices and racks by hand.")


@app.command()
def show(
    topology: Annotated[str, typer.Argument(help="A packaged topology or a file.")] = "local",
    as_json: JsonFlag = False,
) -> None:
    """Check a topology, and print it as Duetto understands it."""
    from duetto.platform.formats.topologies import load_topology

    _print(load_topology(topology), as_json)


def _print(topology: "Topology", as_json: bool, *comments: str) -> None:
    from duetto.platform.formats.documents import as_plain_data
    from duetto.platform.formats.topologies import topology_as_yaml
    from duetto.replay.descriptions import describe_topology

    if as_json:
        print_json(as_plain_data(topology))
        return
    for comment in (f"{describe_topology(topology)}.", *comments):
        print(f"# {printable(comment)}")
    print(topology_as_yaml(topology))
