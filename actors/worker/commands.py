"""The commands that really start on a node, in place of the one that a user gave."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from duetto.platform import launch as launch_package
from duetto.platform.launch.messages import Member

ATTACH_SECONDS = 120
"""How long an interactive job waits for its command."""

# This stands in for the packages, so that a helper starts without `site` and imports none of the rest of Duetto.
_BOOTSTRAP = (
    "import sys; package = type(sys)('duetto'); package.__path__ = [sys.argv.pop(1)];"
    "sys.modules['duetto'] = sys.modules['duetto.platform.launch'] = package;"
    "from duetto.platform.launch.relay import main; main()"
)
RELAY = tuple(map(os.fsencode, (sys.executable, "-I", "-S", "-c", _BOOTSTRAP, Path(launch_package.__file__).parent)))

_WAIT_FOR_COMMAND = (
    b"/bin/sh",
    b"-c",
    b"command -p sleep %d; echo 'duetto: nobody attached to this interactive job in time'; exit 1" % ATTACH_SECONDS,
)
_SHELLS = {b"sh", b"bash", b"dash", b"ash", b"zsh", b"ksh", b"csh", b"tcsh", b"fish"}


def as_started(member: Member) -> Member:
    """The member with the command that its supervisor runs."""
    launch = member.launch
    if launch.interactive:
        launch = structs.replace(launch, command=_WAIT_FOR_COMMAND)
    return member if launch is member.launch else structs.replace(member, launch=launch)


def is_shell(command: Sequence[bytes]) -> bool:
    """Whether it is a shell with nothing but options, which on a terminal is interactive."""
    if not command:
        return True
    return command[0].rpartition(b"/")[2] in _SHELLS and all(word.startswith(b"-") for word in command[1:])
