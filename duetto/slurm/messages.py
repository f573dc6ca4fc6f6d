"""Errors and warnings, in the form that Slurm gives them."""

import sys

from duetto.cli.output import printable
from duetto.platform.errors import InputError

BAD_OPTION = 255
"""The exit status of sbatch, srun and salloc for an option that they cannot read."""


class CommandError(InputError):
    """A mistake for which Slurm has its own exit status, or wording that tools look for."""

    def __init__(self, message: str, status: int = 1, prefix: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.prefix = prefix


def tell(message: str) -> None:
    print(f"{sys.argv[0]}: {printable(message)}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    tell(f"warning: {message}")


def error(message: str, prefix: str | None = None) -> None:
    prefix = f"{sys.argv[0]}: error: " if prefix is None else prefix
    print(prefix + printable(message), file=sys.stderr, flush=True)
