"""`duetto login`"""

import getpass
import sys
from typing import Annotated

import typer

from duetto.client import Client
from duetto.platform.errors import InputError
from duetto.platform.logins import Login, login_path, save_login

PANEL = "Service"

_LONGEST_TOKEN = 4096


def command(
    address: Annotated[
        str, typer.Argument(help="HOST:PORT, or grpcs://HOST:PORT if a public authority signed for it.")
    ],
    tls_ca: Annotated[str | None, typer.Option(metavar="FILE", help="The certificate to trust, in PEM.")] = None,
) -> None:
    """Keep a cluster's address and your token for later commands. The token is asked for, or read from the input."""
    if sys.stdin.isatty():
        token = getpass.getpass("Token: ").strip()
    else:
        token = sys.stdin.buffer.readline(_LONGEST_TOKEN).decode("utf-8-sig", errors="replace").strip()
    if not token:
        raise InputError("no token was given; an administrator makes one with `duetto token create`")
    # With a home, the client takes nothing from the environment, so exactly what will be saved is tried.
    with Client(address, token, home=login_path().parent, tls_ca=tls_ca, patience=0) as client:
        user = client.info()["user"]
    save_login(Login(address, token, tls_ca))
    print(f"Logged in to {address} as {user}. The token is kept in {login_path()}.", file=sys.stderr)
