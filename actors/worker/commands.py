"""The commands that really start on a node, in place of the one that a user gave."""

import os
from collections.abc import Iterable, Sequence

from msgspec import structs

from duetto.platform.launch.helpers import helper_command
from duetto.platform.launch.messages import Launch, Member
from duetto.platform.launch.startup import Startup

ATTACH_SECONDS = 120
"""How long an interactive job waits for its command."""

_WAIT_FOR_COMMAND = (
    b"/bin/sh",
    b"-c",
    b"command -p sleep %d; echo 'duetto: nobody attached to this interactive job in time'; exit 1" % ATTACH_SECONDS,
)
_SHELLS = {b"sh", b"bash", b"dash", b"ash", b"zsh", b"ksh", b"csh", b"tcsh", b"fish"}


def needs_preparation(launch: Launch) -> bool:
    return bool(launch.interactive or launch.image or launch.snapshot or launch.uploads)


def as_started(member: Member, cluster: str) -> Member:
    """The member with the command that its supervisor runs. Call it on the member's node."""
    launch = member.launch
    command, directory = launch.command, launch.directory
    if launch.interactive:
        command = _WAIT_FOR_COMMAND
    elif startup := startup_word(launch, member.rank, cluster):
        command = (*helper_command("startup"), startup, *command)
    if launch.snapshot and _is_missing(directory):
        directory = b""
    return structs.replace(member, launch=structs.replace(launch, command=command, directory=directory))


def startup_word(
    launch: Launch, rank: int, cluster: str, directory: bytes = b"", variables: Iterable[bytes] = ()
) -> bytes:
    """What `startup` needs to know about one command. It is empty if the job has neither a snapshot nor an image."""
    if not (launch.snapshot or launch.image):
        return b""
    names = [*(name for name, _ in launch.variables), *variables] if launch.image else []
    return Startup(
        snapshot=launch.snapshot,
        work_name=f"{launch.job}-{cluster[:8]}" + (f"-rank{rank}" if rank else ""),
        image=os.fsdecode(launch.image),
        submitted_from=os.fsdecode(launch.directory),
        directory=os.fsdecode(directory),
        variables=list(map(os.fsdecode, names)),
    ).as_word()


def is_shell(command: Sequence[bytes]) -> bool:
    """Whether it is a shell with nothing but options, which on a terminal is interactive."""
    if not command:
        return True
    return command[0].rpartition(b"/")[2] in _SHELLS and all(word.startswith(b"-") for word in command[1:])


def _is_missing(directory: bytes) -> bool:
    """The worker may be kept out of a folder that the job's user can enter."""
    try:
        os.stat(directory)  # noqa: PTH116
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False
