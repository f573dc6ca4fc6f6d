"""`duetto token`"""

import sys
from typing import Annotated

import typer

from duetto.cli.output import JsonFlag, print_json, print_table
from duetto.cli.queueing import time_text
from duetto.client import Client

PANEL = "Service"
app = typer.Typer(help="Make, list and revoke users' tokens.")


@app.command()
def create(
    user: Annotated[str, typer.Argument(help="Whose jobs it submits.", show_default=False)],
    admin: Annotated[bool, typer.Option("--admin", help="Give it the administrator's role.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a new token. Only its hash is kept, so it can never be shown again."""
    with Client() as client:
        token = client.create_token(user, admin=admin)
    if as_json:
        print_json(token)
    else:
        print(token["secret"])
        print(f"This is token {token['id']}; {user} gives it to `duetto login`.", file=sys.stderr)


@app.command("list")
def list_tokens(as_json: JsonFlag = False) -> None:
    """List the tokens in force, without their secrets."""
    with Client() as client:
        tokens = client.tokens()
    if as_json:
        print_json(tokens)
        return
    rows = [[t["id"], t["user"], "administrator" if t["admin"] else "user", time_text(t["created"])] for t in tokens]
    print_table(["ID", "USER", "ROLE", "CREATED"], rows, right=["ID"])


@app.command()
def revoke(token_id: Annotated[int, typer.Argument(metavar="ID", min=0, max=2**62, help="From `token list`.")]) -> None:
    """Refuse a token from now on. Its user's jobs are left alone."""
    with Client() as client:
        client.revoke_token(token_id)
