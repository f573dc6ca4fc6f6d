"""What `duetto login` keeps for a user of a shared cluster: its address, its certificate and the user's token."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from duetto.platform.errors import DuettoError
from duetto.platform.home import Home, write_private


class Login(NamedTuple):
    """Any part may be missing."""

    address: str | None = None
    token: str | None = None
    tls_ca: str | None = None  # the path of the certificate to trust


def login_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "duetto", "login.json")


def with_saved_login(given: Login) -> Login:
    """Fill in what is missing. The saved token goes only to the saved address.

    With no address given, the user's own service comes first: one that is running, or that `DUETTO_HOME` names.
    """
    if given.address and given.token and given.tls_ca:
        return given
    if not given.address and (os.environ.get("DUETTO_HOME") or Home().holder() is not None):
        return given
    path = login_path()
    try:
        saved = Login(**json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return given
    except (OSError, ValueError, TypeError) as error:
        raise DuettoError(f"cannot read {path}: {error}; run `duetto login` again") from error
    if given.address not in (None, saved.address):
        return given
    return Login(saved.address, given.token or saved.token, given.tls_ca or saved.tls_ca)


def save_login(login: Login) -> None:
    """The certificate is copied, so that its file need not stay."""
    path = login_path()
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if login.tls_ca:
            write_private(path.with_name("ca.pem"), Path(login.tls_ca).read_bytes())
            login = login._replace(tls_ca=str(path.with_name("ca.pem")))
        write_private(path, json.dumps(login._asdict()).encode())
    except OSError as error:
        raise DuettoError(f"cannot write {path}: {error.strerror}") from error


def forget_login() -> bool:
    """Says whether there was one."""
    path = login_path()
    existed = path.exists()
    for file in (path, path.with_name("ca.pem")):
        file.unlink(missing_ok=True)
    return existed
