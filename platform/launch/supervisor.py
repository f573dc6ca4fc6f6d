"""A small process that runs one job at a time, outside Ray, and goes on when its worker dies.

Its parent is a guard, which kills whatever the supervisor leaves behind if the supervisor is killed. Both hold the
listening socket, so a refused connection proves that both are gone. Only the standard library is loaded.
"""

import math
import os
import resource  # noqa: F401  # `os.wait4` loads it, and by then Python's own files may be closed to the job's user.
import signal
import socket

from duetto.platform.launch import processes
from duetto.platform.launch.channel import Channel
from duetto.platform.launch.job_folder import JobFolder
from duetto.platform.launch.spawning import Spawner
from duetto.platform.launch.supervised_attempt import SupervisedAttempt


def main(listener_descriptor: int, worker_descriptor: int, folder_path: str) -> None:
    """Takes its listening socket, its first worker's connection, and the path for its jobs' private folder."""
    listener, worker = socket.socket(fileno=listener_descriptor), socket.socket(fileno=worker_descriptor)
    listener.set_inheritable(False)
    worker.set_inheritable(False)
    os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(nothing)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    folder = JobFolder(folder_path)
    if os.fork():  # Ray kills the descendants of a worker that dies.
        return
    os.setsid()
    processes.become_subreaper()
    if child := os.fork():
        worker.close()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        processes.never_stay_suspended()
        os.waitpid(child, 0)
        processes.kill_descendants()
        folder.remove()
        return
    processes.become_subreaper()
    channel, spawner = Channel(listener, worker), Spawner()
    processes.never_stay_suspended()
    while channel.worker and not channel.terminated:
        message, _ = channel.wait(math.inf)
        if message and "claim" in message:
            channel.running, channel.status = message["claim"]["key"], None
            SupervisedAttempt(message, channel, spawner, folder).run()
        elif message and "stdin" in message:  # Its job has just ended.
            os.close(message["stdin"])
