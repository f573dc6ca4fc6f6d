"""`duetto up`"""

import inspect
import subprocess
import sys
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

from duetto.cli.commands import info, serve
from duetto.cli.output import JsonFlag, warn
from duetto.client import Client
from duetto.platform.errors import DuettoError
from duetto.platform.home import Home, HomeInUseError, private_opener

PANEL = "Service"


def command(as_json: JsonFlag = False, **serve_options: Any) -> None:
    """Start the service in the background. Returns when jobs can run."""
    from duetto.platform.launch.launcher_client import acting_as, service_account

    home, user = Home(), serve_options["user"]
    output = home.root / "service.out"
    with ExitStack() as stack:
        with acting_as(service_account(user, home.root), home.root) if user else nullcontext():
            home.create()
            if (holder := home.holder()) is not None:
                raise HomeInUseError(f"a service is already running in {home.root}, as process {holder}")
            file = stack.enter_context(open(output, "wb", opener=private_opener))
        if warning := home.network_warning():
            warn(warning)
        words = [word for word in sys.argv[2:] if word != "--json"]
        service = subprocess.Popen(
            [sys.executable, "-P", "-m", "duetto", "serve", "--detached", *words],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        while not _is_ready(home, service.pid):
            with suppress(subprocess.TimeoutExpired):
                status = service.wait(0.1)
                last = output.read_text(errors="replace").strip().rpartition("duetto: ")[2]
                raise DuettoError(last[-1000:] or f"the service ended with status {status}; see {home.log}")
        with Client(home=home.root) as client:
            info.report(client.info(), as_json)
    except (KeyboardInterrupt, DuettoError):
        service.terminate()
        raise


def _is_ready(home: Home, pid: int) -> bool:
    endpoint = home.endpoint()
    return endpoint is not None and endpoint.pid == pid


# `up` takes exactly the options of `serve`, which it hands on.
_own, _served = inspect.signature(command).parameters, inspect.signature(serve.command).parameters
command.__signature__ = inspect.Signature([*_served.values(), _own["as_json"]])  # type: ignore[attr-defined]
command.__annotations__ = {**serve.command.__annotations__, "as_json": JsonFlag}
