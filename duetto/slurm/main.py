"""The entry point of every command: it runs the command's module, and reports a mistake as Slurm does."""

import gc
import importlib
import os
import sys
from typing import NoReturn

from duetto.platform.errors import DuettoError
from duetto.slurm.messages import CommandError, error

_MODULES = {"sacctmgr": "accounts", "sshare": "accounts"}


def main(command: str) -> NoReturn:
    sys.argv[0] = command
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    gc.disable()  # Collecting garbage among the imported modules would add a sixth to the time of a query.
    module = importlib.import_module(f"duetto.slurm.{_MODULES.get(command, command)}")
    gc.freeze()
    gc.enable()
    try:
        try:
            status = module.run(sys.argv[1:]) or 0
        finally:
            sys.stdout.flush()
    except CommandError as failure:
        error(str(failure), prefix=failure.prefix)
        status = failure.status
    except DuettoError as failure:
        error(str(failure))
        status = 1
    except BrokenPipeError:
        status = 141
    except KeyboardInterrupt:
        status = 130
    os._exit(status)  # A thread may still be reading standard input, and unloading gRPC is slow.
