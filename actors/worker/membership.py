"""Keeps this machine in a cluster: joins again whenever the head restarts, or has declared this node dead."""

import multiprocessing
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from duetto.platform.errors import DuettoError, InputError

_CHECK_SECONDS = 1.0
_MISSES = 3


class Membership(NamedTuple):
    address: str
    token_file: Path
    node_address: str | None
    name: str
    labels: dict[str, str]
    home: Path


class _Update(NamedTuple):
    text: str
    joined: bool = False
    fatal: bool = False


def stay_joined(membership: Membership, tell: Callable[[str], None], *, patient: bool) -> None:
    """Runs until a signal. Unless `patient`, a head that does not answer the first time is an error."""
    # Ray may end a process whose head is away, so each try at joining has a process of its own.
    forking = multiprocessing.get_context("fork")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    last = ""
    while True:
        ours, theirs = forking.Pipe()
        child = forking.Process(target=_join_once, args=(membership, theirs, ours))
        child.start()
        theirs.close()
        try:
            while True:
                update: _Update = ours.recv()
                patient |= update.joined
                if update.fatal or not patient:
                    raise DuettoError(update.text)
                if update.text != last:
                    tell(last := update.text)
        except EOFError:
            pass
        finally:
            ours.close()
            child.terminate()
            child.join()
        time.sleep(_CHECK_SECONDS)


def _join_once(membership: Membership, parent: Connection, parents_end: Connection) -> None:
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    from duetto.actors import ray_start

    address, token_file, node_address, name, labels, home = membership
    try:
        with ray_start.joined(
            address, token_file, node_address=node_address, name=name, labels=labels, home=home
        ) as node:
            parent.send(_Update(f"Joined {address} as {name}.", joined=True))
            misses = 0
            while node.is_alive() and misses < _MISSES:
                if parent.poll(_CHECK_SECONDS):  # The parent has died.
                    return
                misses = 0 if node.is_in_cluster() else misses + 1
            parent.send(_Update("Out of the cluster; running jobs go on. Trying to join again."))
    except DuettoError as error:
        parent.send(_Update(str(error), fatal=isinstance(error, InputError)))
