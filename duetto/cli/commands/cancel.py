"""`duetto cancel`"""

import sys
from typing import Annotated

import typer

from duetto.cli.job_options import split_items
from duetto.cli.output import JsonFlag, print_json
from duetto.client import Client
from duetto.client.own_signals import ignore_inside_job
from duetto.platform.errors import InputError

PANEL = "Queue"


def command(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Ids of jobs, or of whole arrays.", show_default=False)
    ] = None,
    user: Annotated[str | None, typer.Option(help="This user's jobs, or everybody's with '*'. Default: yours.")] = None,
    name: Annotated[str | None, typer.Option(help="Those with this name.")] = None,
    state: Annotated[list[str] | None, typer.Option(metavar="STATE", help="Those pending, or those running.")] = None,
    tag: Annotated[str | None, typer.Option(help="Those with this tag.")] = None,
    node: Annotated[str | None, typer.Option(metavar="NODE,...", help="Those running there.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Cancel jobs, by id or by filters. A running one gets SIGTERM and, after its grace period, SIGKILL."""
    filters = {"user": user, "name": name, "state": state, "tag": tag, "node": node}
    given = {option: value for option, value in filters.items() if value is not None}
    if bool(ids) == bool(given):
        raise InputError("give either the ids of jobs, or filters such as --name, --state or --user")
    for option in (option for option, value in given.items() if not value):
        raise InputError(f"--{option} is empty")  # An unset shell variable must not cancel everything.
    ignore_inside_job()
    with Client() as client:
        if ids:
            cancelled = client.resolve(ids)
            client.cancel(cancelled)
        else:
            states = [one.lower() for one in split_items(state)]
            cancelled = client.cancel_matching(
                user=user or "", name=name or "", states=states, tag=tag or "", node=node or ""
            )
    if as_json:
        print_json({"ids": cancelled})
    elif cancelled and given:
        print(f"Cancelled {len(cancelled):,} job{'s' * (len(cancelled) != 1)}.", file=sys.stderr)
    elif given:
        print(f"No waiting or running job{'' if user else ' of yours'} matches.", file=sys.stderr)
