"""A learnt scheduler for clusters and boards that mix CPUs, GPUs and FPGAs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from duetto import old_names

if TYPE_CHECKING:
    from duetto.client import Client, JobStatus
    from duetto.platform.api.errors import (
        ExhaustedError,
        NotFoundError,
        PermissionDeniedError,
        UnauthenticatedError,
        UnavailableError,
        WaitTimeoutError,
    )
    from duetto.platform.errors import DuettoError, InputError

__all__ = [
    "Client",
    "DuettoError",
    "ExhaustedError",
    "InputError",
    "JobStatus",
    "NotFoundError",
    "PermissionDeniedError",
    "UnauthenticatedError",
    "UnavailableError",
    "WaitTimeoutError",
]

old_names.install()


def __getattr__(name: str) -> Any:
    """Imports on first use, so that processes which need no client do not load gRPC."""
    if name not in __all__:
        raise AttributeError(f"module 'duetto' has no attribute {name!r}")
    module = "client" if name in ("Client", "JobStatus") else "platform.api.errors"
    return getattr(import_module(f"duetto.{module}"), name)
