"""The two accounts of a supervisor. It acts as the job's user, except where it asks to act as the service."""

import ctypes
import os

_set_file_user = ctypes.CDLL(None).setfsuid


def has_two_accounts() -> bool:
    return os.getuid() != os.geteuid()


class _AsService:
    """Files are opened as the service inside this block. No path that a user has chosen may be used in it."""

    def __enter__(self) -> None:
        _set_file_user(os.getuid())

    def __exit__(self, *_: object) -> None:
        _set_file_user(os.geteuid())


as_service = _AsService()


def private_pipe() -> tuple[int, int]:
    """It belongs to the service, or a job could open it by giving /proc/self/fd/N as the path of its output."""
    with as_service:
        return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


def keep_only_user() -> None:
    """Give up the service's account for good."""
    user = os.geteuid()
    os.setresuid(user, user, user)
