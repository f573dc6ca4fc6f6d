"""The entry point of every command: it runs the command's module, and reports a mistake as Slurm does."""

import gc
import importlib
import os
import sys
from types import ModuleType
from typing import NoReturn

from duetto.platform.errors import DuettoError
from duetto.slurm.messages import CommandError, error

_MODULES = {"sacctmgr": "accounts", "sshare": "accounts"}
_UNUSED_BY_GRPC = ("asyncio", "grpc.aio")  # It imports them for its other interface, which takes a quarter of a query.


def _import_when_used(name: str) -> None:
    """Unlike `importlib.util.LazyLoader`, this also lasts through an `import` statement."""

    def attribute(wanted: str) -> object:
        if wanted.startswith("__"):
            raise AttributeError(wanted)
        if sys.modules[name] is stand_in:
            del sys.modules[name]
        return getattr(importlib.import_module(name), wanted)

    stand_in = ModuleType(name)
    vars(stand_in)["__getattr__"] = attribute
    sys.modules.setdefault(name, stand_in)


def main(command: str) -> NoReturn:
    sys.argv[0] = command
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    gc.disable()  # Collecting garbage among the imported modules would add a sixth to the time of a query.
    for name in _UNUSED_BY_GRPC:
        _import_when_used(name)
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
