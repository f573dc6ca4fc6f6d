"""What a job runs in order to have a Ray cluster of its own.

run COMMAND...  On the first node, start the head, and then become the command. On the others, be a node.
head            Be the head of a cluster on this node alone, for a job that has called `ray.init()`.
join            Be a node that was added to another job's cluster.
"""

import hashlib
import json
import os
import re
import secrets
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from duetto.actors.job_ray.commands import JOIN_VARIABLE, cluster_file
from duetto.platform.errors import DuettoError

# The command of a Ray job runs once, so PyTorch must not take it, or a task, for one member of a gang.
_TORCH_VARIABLES = re.compile(r"(NODE_|LOCAL_)?RANK|WORLD_SIZE|NNODES|MASTER_(ADDR|PORT)|PET_\w+")
_GANG_PATIENCE_SECONDS = 600


def run(*command: str) -> None:
    size, host, port, token = 1, os.environ["DUETTO_NODE_ADDRESS"], 0, secrets.token_hex(32)
    if "DUETTO_RANK" in os.environ:
        size, host, port = int(os.environ["WORLD_SIZE"]), os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # The attempt's own token is the one secret that all its nodes have.
        token = hashlib.sha256(b"ray " + os.environb[b"DUETTO_TOKEN"]).hexdigest()
        for name in list(filter(_TORCH_VARIABLES.fullmatch, os.environ)):
            del os.environ[name]
    if int(os.environ.get("DUETTO_RANK", 0)):
        _outlast_the_command()
        from duetto.actors.job_ray.nodes import run_member

        run_member((host, port), token, {}, _GANG_PATIENCE_SECONDS)
        return

    # The command keeps this process, so that signals, its terminal and its exit status need no forwarding.
    command_process = os.pidfd_open(os.getpid())
    waiting, ready = os.pipe()
    if not os.fork():
        os.setsid()
        _outlast_the_command()
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        from duetto.actors.job_ray.nodes import run_head

        run_head((host, port), token, size, on_ready=lambda: os.close(ready), until=command_process)
        return
    os.close(ready)
    os.read(waiting, 1)
    if not cluster_file().exists():
        sys.exit(1)  # The head has said why.
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(json.loads(cluster_file().read_text())["variables"])
    _become(command)


def head() -> None:
    from duetto.actors.job_ray.nodes import run_head

    run_head((os.environ["DUETTO_NODE_ADDRESS"], 0), secrets.token_hex(32), 1)


def join() -> None:
    from duetto.actors.job_ray.nodes import run_member

    cluster = json.loads(os.environ.pop(JOIN_VARIABLE))
    with suppress(OSError):  # This node may not share the head's file system.
        os.chdir(cluster["directory"])
    run_member(tuple(cluster["rendezvous"]), cluster["token"], cluster["resources"], patience=0)


def _outlast_the_command() -> None:
    """A stop signal reaches every process of a job. Ray ignores it, so that the command can still save its work."""
    for number in {signal.SIGUSR1, signal.SIGUSR2, int(os.environ["DUETTO_STOP_SIGNAL"])}:
        if number not in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
            signal.signal(number, signal.SIG_IGN)


def _become(command: tuple[str, ...]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        print(f"duetto: {command[0]}: {'command not found' if missing else error.strerror}", file=sys.stderr)
        sys.exit(127 if missing else 126)


if __name__ == "__main__":
    roles: dict[str, Callable[..., None]] = {"run": run, "head": head, "join": join}
    try:
        roles[sys.argv[1]](*sys.argv[2:])
    except DuettoError as failure:
        sys.exit(f"duetto: {failure}")
