"""Notices a policy that hangs, or that ends the scheduler's process.

Nothing inside a process can stop every kind of hang: the policy may be blocked in a system call, or hold the
interpreter's lock. So the scheduler writes each call of the policy to shared memory, which costs almost nothing, and
the service reads that from outside. It restarts the scheduler with the policy disabled.
"""

import ctypes
import mmap
import os
from pathlib import Path

from duetto.platform.shared_memory import create_memory_file

BUILDING = "__init__"
BUILD_SECONDS = 120.0  # a constructor may import large libraries

_LEAST_HANG_SECONDS = 5.0
_DEADLINES_IN_A_HANG = 10
_CRASHES_TO_DISABLE = 2  # in a row; after one, the scheduler may only have been killed at an unlucky moment


class _Shared(ctypes.Structure):
    _fields_ = (("calls", ctypes.c_uint64), ("method", ctypes.c_char * 32), ("fault", ctypes.c_char * 128))


class PolicyCalls:
    """The call that the policy is in, and why it has been disabled. Without a path, no other process sees them."""

    def __init__(self, path: str = "") -> None:
        self._shared = _Shared()
        if path:
            with Path(path).open("r+b") as file:
                self._shared = _Shared.from_buffer(mmap.mmap(file.fileno(), 0))

    def enter(self, method: str) -> None:
        self._shared.calls += 1
        self._shared.method = method.encode()

    def leave(self) -> None:
        self._shared.method = b""

    def current(self) -> tuple[int, str]:
        """The number of the latest call, and its method if it has not returned."""
        return self._shared.calls, self._shared.method.decode()

    @property
    def fault(self) -> str:
        return str(self._shared.fault.decode())

    @fault.setter
    def fault(self, fault: str) -> None:
        self._shared.fault = fault.encode()


class PolicyWatchdog:
    """Lives in the service's own process, so a policy stays disabled however often the scheduler or Ray restarts."""

    def __init__(self, decision_deadline: float) -> None:
        descriptor = create_memory_file("duetto-policy-calls")
        os.ftruncate(descriptor, ctypes.sizeof(_Shared))
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self._calls = PolicyCalls(self.path)
        self._hang_seconds = max(_LEAST_HANG_SECONDS, _DEADLINES_IN_A_HANG * decision_deadline)
        self._last_seen = self._calls.current()
        self._seconds_in_call = 0.0
        self._crashes = 0

    def check(self, elapsed: float) -> str | None:
        """Call it at intervals of `elapsed`. If the policy hangs, this disables it and returns why."""
        _, method = seen = self._calls.current()
        self._seconds_in_call = self._seconds_in_call + elapsed if method and seen == self._last_seen else 0.0
        self._last_seen = seen
        limit = BUILD_SECONDS if method == BUILDING else self._hang_seconds
        if self._seconds_in_call < limit:
            return None
        self._calls.fault = f"{method}() did not return within {limit:g} s"
        return self._calls.fault

    def scheduler_ended(self) -> None:
        _, method = self._calls.current()
        self._crashes = self._crashes + 1 if method else 0
        if self._crashes >= _CRASHES_TO_DISABLE and not self._calls.fault:
            self._calls.fault = f"the scheduler died in {method}(), {self._crashes} times in a row"
        self._calls.leave()
