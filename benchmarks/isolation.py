"""Runs a benchmark where it can reach nothing but loopback, and sees no process but its own."""

import os
import subprocess
import sys

import psutil

_INSIDE = "BENCHMARK_ISOLATED"


def isolate(module: str) -> None:
    """Run `module` again in new network and process namespaces. Returns only inside them; they end with it."""
    if os.environ.get(_INSIDE):
        if any(link.isup for link in psutil.net_if_stats().values()) or other_processes():
            sys.exit(f"refusing to run: {_INSIDE} is set, but these namespaces are not new")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    # The shell stays as process 1, which reaps orphans.
    command = [*unshare, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", module, *sys.argv[1:]]
    os.execvpe("unshare", command, {**os.environ, _INSIDE: "1"})


def other_processes() -> list[psutil.Process]:
    """Every process that this benchmark has started, including those that have detached."""
    assert os.environ.get(_INSIDE)
    return [process for process in psutil.process_iter() if process.pid not in (1, os.getpid())]


def memory_in_use() -> int:
    """The sum of the proportional set sizes of the benchmark's other processes."""
    total = 0
    for process in other_processes():
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
    return total
