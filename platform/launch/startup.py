"""The first step of a command in a job that has a snapshot or an image. It runs as the job's user.

It sets those up and then becomes the command, so the command's signals, terminal and exit status are its own.
Only the standard library is loaded.
"""

import json
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from duetto.platform.errors import DuettoError
from duetto.platform.launch import containers
from duetto.platform.launch.cleaner import set_up_with_cleaner
from duetto.platform.launch.helpers import become, enter_directory, exit_with, original_environment
from duetto.platform.launch.work_folder import WorkFolder


class Startup(NamedTuple):
    snapshot: str  # the name of an archive in the job's private folder
    work_name: str  # of the folder to unpack it in
    image: str
    submitted_from: str
    directory: str  # where to run, relative to the job's directory
    variables: list[str]  # the names of the variables that were set for this job, which the image does not override

    def as_word(self) -> bytes:
        return json.dumps(self).encode()


def main() -> None:
    """Its arguments are a `Startup`, and then the command."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    startup, command = Startup(*json.loads(sys.argv[1])), list(map(os.fsencode, sys.argv[2:]))
    environment = original_environment()
    try:
        if startup.snapshot:
            folder = WorkFolder(Path(os.environ["DUETTO_JOB_DIR"], startup.snapshot), startup.work_name)
            set_up_with_cleaner(folder.unpack, folder.leave)
            enter_directory(bytes(folder.path), environment)
            environment[b"DUETTO_SUBMIT_DIR"] = os.fsencode(startup.submitted_from)
        job_directory = Path.cwd()
        if startup.directory:
            enter_directory(os.fsencode(startup.directory), environment)
        if startup.image:
            folders = [job_directory, Path(startup.submitted_from or job_directory)]
            command = containers.choose(startup.image, folders, environment, startup.variables).enter(command)
    except DuettoError as error:
        exit_with(126, str(error))
    except OSError as error:
        exit_with(126, f"cannot set the job up: {error}")
    become(command, environment)
