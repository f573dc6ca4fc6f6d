"""A detached process that sets something up for a command, and removes it when the command has ended.

The job's signals spare it and all that it starts, so a command that is told to stop keeps its files while it saves
its work. Only SIGKILL, at the end of the grace period, cuts it short.
"""

import json
import os
import select
from collections.abc import Callable
from contextlib import suppress
from fcntl import F_DUPFD, fcntl
from pathlib import Path
from typing import Any, NoReturn

from duetto.platform.errors import DuettoError
from duetto.platform.launch import processes

_FIRST_UNUSED_DESCRIPTOR = 100  # clear of the numbers that shell scripts redirect


def set_up_with_cleaner(set_up: Callable[[], object], clean_up: Callable[[], None]) -> Any:
    """Returns the result of `set_up`, which must fit in JSON.

    `clean_up` runs, even after a failure, when this process and all that have inherited its files are gone.
    """
    command = os.pidfd_open(os.getpid())
    (all_closed, inherited), (answer, answering) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            os.close(inherited)
            os.close(answer)
            _detach()
            _answer(answering, set_up)
            select.select([command], [], [])
            os.read(all_closed, 1)
            clean_up()
        finally:
            _exit()
    os.waitpid(child, 0)
    fcntl(inherited, F_DUPFD, _FIRST_UNUSED_DESCRIPTOR)
    for descriptor in (command, all_closed, inherited, answering):
        os.close(descriptor)
    with os.fdopen(answer) as file:
        problem, result = json.loads(file.read() or '["the process that sets the job up ended early", null]')
    if problem:
        raise DuettoError(problem)
    return result


def _detach() -> None:
    """It must be no child of the command, which might wait for all its children."""
    Path("/proc/self/comm").write_bytes(processes.CLEANER_NAME)
    os.setsid()
    if os.fork():
        os._exit(0)
    processes.become_subreaper()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    os.chdir("/")


def _answer(descriptor: int, set_up: Callable[[], object]) -> None:
    try:
        answer = "", set_up()
    except (DuettoError, OSError) as error:
        answer = str(error), None
    with suppress(BrokenPipeError), os.fdopen(descriptor, "w") as file:
        json.dump(answer, file)


def _exit() -> NoReturn:
    try:
        processes.kill_descendants()  # podman leaves a process behind, which would keep the job from ending.
    finally:
        os._exit(0)
