"""A supervisor's view of its descendants. As their subreaper it is an ancestor of all, however they detach."""
# Importing pathlib would make every supervisor larger, and so slower to fork.
# ruff: noqa: PTH110, PTH123, PTH208

import ctypes
import os
import signal
import struct
import time
from contextlib import suppress

CLEANER_NAME = b"duetto-cleaner"
"""The name of the process that removes a job's snapshot or container after its command."""

_IMAGE_MOUNTERS = (b"squashfuse", b"squashfuse_ll", b"fuse-overlayfs", b"fuse2fs")
_CONTAINER_PARENTS = (b"Apptainer runtime parent", b"Singularity runtime parent")
_PR_SET_CHILD_SUBREAPER = 36
_SIGEV_SIGNAL, _SIGEVENT_BYTES = 0, 64
_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")
_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def become_subreaper() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def never_stay_suspended() -> None:
    """Have the kernel send this process SIGCONT every second, so that SIGSTOP cannot keep it from enforcing limits.

    No other process is needed for this, so it also works while the worker is dead. Children do not inherit the timer.
    """
    signal.signal(signal.SIGCONT, lambda *_: None)  # The kernel stops a timer whose signal is ignored.
    library, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = ctypes.create_string_buffer(struct.pack("Pii", 0, signal.SIGCONT, _SIGEV_SIGNAL), _SIGEVENT_BYTES)
    every_second = struct.pack("4l", 1, 0, 1, 0)
    if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0:
        library.timer_settime(timer, 0, every_second, None)


def descendants(ancestor: int | None = None) -> list[int]:
    children_of = _children if _KERNEL_LISTS_CHILDREN else _children_by_scanning().__getitem__
    family = [ancestor or os.getpid()]
    for pid in family:
        with suppress(OSError, KeyError):
            family += children_of(pid)
    return family[1:]


def children(parent: int) -> list[int]:
    with suppress(OSError, KeyError):
        return _children(parent) if _KERNEL_LISTS_CHILDREN else _children_by_scanning()[parent]
    return []


def signal_descendants(number: int) -> None:
    signal_each(descendants(), number)


def signal_each(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def without_container_helpers(pids: list[int], *, keep_parents: bool = False) -> list[int]:
    """A signal for a job must spare these. A parent would pass it on, and the rest would take the job's files away."""
    helpers = set()
    for pid in pids:
        name = read(f"/proc/{pid}/comm").strip()
        if name == CLEANER_NAME:
            helpers.update([pid, *descendants(pid)])
        elif name in _IMAGE_MOUNTERS or (
            not keep_parents and read(f"/proc/{pid}/cmdline").startswith(_CONTAINER_PARENTS)
        ):
            helpers.add(pid)
    return [pid for pid in pids if pid not in helpers]


def kill_descendants() -> None:
    """Kill them all, and return when none is left."""
    with suppress(ChildProcessError):
        while True:
            signal_descendants(signal.SIGKILL)
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.01)


def memory_in_use(at_least: int) -> int:
    """Bytes that the descendants hold. Above `at_least`, shared pages count once and cached files not at all."""
    family = descendants()
    resident = sum(int(fields[1]) for pid in family if (fields := read(f"/proc/{pid}/statm").split())) * _PAGE
    return resident if resident <= at_least else sum(map(_own_memory, family))


def cpu_seconds() -> float:
    """What the descendants have used, with the children that they have waited for."""
    times = (read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15] for pid in descendants())
    return sum(int(ticks) for fields in times for ticks in fields) / _TICKS


def read(path: str) -> bytes:
    """The content of a file, or nothing if its process or cgroup has gone meanwhile."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _own_memory(pid: int) -> int:
    lines = read(f"/proc/{pid}/smaps_rollup").splitlines()
    sizes = [line for line in lines if line.startswith((b"Pss_Anon:", b"Pss_Shmem:"))]
    if not sizes:  # before Linux 5.3
        lines = read(f"/proc/{pid}/status").splitlines()
        sizes = [line for line in lines if line.startswith((b"RssAnon:", b"RssShmem:"))]
    return sum(int(line.split()[1]) for line in sizes) * 1024


def _children(pid: int) -> list[int]:
    threads = os.listdir(f"/proc/{pid}/task")
    return [int(child) for thread in threads for child in read(f"/proc/{pid}/task/{thread}/children").split()]


def _children_by_scanning() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if fields := read(f"/proc/{pid}/stat").rpartition(b")")[2].split():
            children.setdefault(int(fields[1]), []).append(int(pid))
    return children
