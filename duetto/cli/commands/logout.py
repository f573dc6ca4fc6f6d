"""`duetto logout`"""

import sys

from duetto.platform.logins import forget_login

PANEL = "Service"


def command() -> None:
    """Forget what `duetto login` kept. The token stays valid until an administrator revokes it."""
    print("Logged out." if forget_login() else "You were not logged in.", file=sys.stderr)
