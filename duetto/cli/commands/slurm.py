"""`duetto slurm`"""

import hashlib
import os
import sys
from pathlib import Path

import typer

from duetto.platform.errors import DuettoError
from duetto.slurm.folder import write_commands

PANEL = "Queue"
app = typer.Typer(help="Use the queue through Slurm's commands, such as sbatch and srun.")


@app.command()
def path() -> None:
    """Print a folder that holds sbatch, srun, salloc, squeue, sacct, scancel, scontrol and sinfo.

    Put it first on your PATH: `PATH=$(duetto slurm path):$PATH`. The folder is in your cache, and its commands use this
    installation of Duetto.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    folder = cache / "duetto" / f"slurm-{hashlib.sha256(os.fsencode(sys.executable)).hexdigest()[:8]}"
    try:
        write_commands(str(folder))
    except OSError as error:
        raise DuettoError(f"{folder}: {error.strerror}; set XDG_CACHE_HOME to a folder that you can write") from error
    print(folder)
