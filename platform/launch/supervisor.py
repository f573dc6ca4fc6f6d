"""A small process that runs one job at a time, outside Ray, and goes on when its worker dies.

Its parent is a guard, which kills whatever the supervisor leaves behind if the supervisor is killed. Both hold the
listening socket, so a refused connection proves that both are gone. Only the standard library is loaded.
"""
# Importing pathlib would slow the start of every supervisor.
# ruff: noqa: PTH123

import errno
import math
import os
import signal
import socket
import sys
import time
from contextlib import nullcontext, suppress
from typing import Any

from duetto.platform.launch import processes
from duetto.platform.launch.channel import Channel
from duetto.platform.launch.limits import CappedLog, MemoryLimit
from duetto.platform.launch.protocol import ExitRecord, ProcessSpec, encode
from duetto.platform.launch.spawning import spawn

_MEMORY_PERIOD = 0.2
_DISK_PERIOD = 0.5
_KILL_PERIOD = 0.02
_STRAGGLER_SECONDS = 0.25  # When the command has ended, helpers such as `tee` get this long to finish.


class SupervisedAttempt:
    """One member of an attempt, from the record of its start to the end of its last process."""

    def __init__(self, spec: ProcessSpec, channel: Channel) -> None:
        self._spec = spec
        self._channel = channel
        self._exit: ExitRecord = {"cpu_seconds": 0.0, "peak_memory": 0}
        self._log = CappedLog(spec["log"], spec["max_log_bytes"])
        self._memory: MemoryLimit | None = None
        self._deadline = self._kill_at = math.inf
        self._command: int | None = None  # the process id of the job's command, once it has started

    def run(self) -> None:
        record = self._record_start()
        if record is None:
            self._exit["ran"] = False
        else:
            self._run_commands()
            self._log.close()
        ending = encode(self._exit)
        while not (_try_write(record, ending) | self._channel.send(self._exit)):
            self._channel.wait(_DISK_PERIOD)
        if record is not None:
            os.close(record)

    def _record_start(self) -> int | None:
        """Waits while the disk is full: without a record, a job could be started twice."""
        while "outcome" not in self._exit:
            with suppress(OSError):
                record = os.open(self._spec["record"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                if _try_write(record, encode(self._spec["claim"])):
                    return record
                os.close(record)
            self._wait(_DISK_PERIOD)
        return None

    def _run_commands(self) -> None:
        spec = self._spec
        self._exit["started"], began = time.time(), time.monotonic()
        for step in spec["setup"]:
            status = self._supervise(step["command"])
            if status or "outcome" in self._exit:
                cause = self._exit.pop("reason", f"exit status {status}")
                self._set_outcome("failed", f"{step['what']} failed: {cause}")
                return
            with suppress(OSError), open(step["mark"], "wb") as mark:
                mark.write(step["content"])
        if spec["limit"] is not None:
            self._deadline = time.monotonic() + spec["limit"]
        self._memory = MemoryLimit(spec["memory"], spec["cgroup"]) if spec["memory"] else None
        status = self._supervise(spec["command"])
        self._exit["seconds"] = time.monotonic() - began
        self._exit["exit_code"] = 128 - status if status < 0 else status
        if self._memory:
            self._memory.close()
        self._set_outcome(
            "failed" if status else "succeeded", f"killed by {_signal_name(-status)}" if status < 0 else ""
        )

    def _supervise(self, command: Any) -> int:
        """Run a command until all its processes are gone. Returns its exit status, or minus the fatal signal."""
        output, job_output = os.pipe()
        try:
            with self._memory.inherited() if self._memory else nullcontext():
                pid = spawn(command, self._spec, job_output)
        except (OSError, ValueError) as error:
            return self._report_failed_start(error)
        else:
            self._command = pid if command is self._spec["command"] else None
            status = self._watch(pid, output)
            os.set_blocking(output, False)
            with suppress(BlockingIOError):
                while True:
                    self._log.write(os.read(output, 1 << 16))
        finally:
            os.close(output)
            os.close(job_output)  # It stayed open so that the end of the pipe would not wake us.
        return status

    def _watch(self, pid: int, output: int) -> int:
        status: int | None = None
        memory_check_at = time.monotonic() + _MEMORY_PERIOD if self._memory else math.inf
        stragglers_at = self._kill_at = math.inf
        while True:
            self._wait(min(self._deadline, self._kill_at, memory_check_at, stragglers_at) - time.monotonic(), output)
            statuses, more = self._reap()
            now = time.monotonic()
            if pid in statuses and status is None:
                status, self._deadline, stragglers_at = statuses[pid], math.inf, now + _STRAGGLER_SECONDS
                memory_check_at = now if status else memory_check_at
            if self._memory and now >= memory_check_at:
                memory_check_at = now + _MEMORY_PERIOD
                if self._memory.exceeded():
                    self._set_outcome(
                        "out_of_memory", f"used more than its {self._memory.limit / 2**20:,.0f} MiB of memory"
                    )
                    self._kill_at = now
            if not more:
                assert status is not None
                return status
            if now >= self._deadline:
                self._deadline = math.inf
                self._set_outcome("timed_out", f"reached its time limit of {self._spec['limit']:,.10g} s")
                self._terminate(signal.SIGTERM, self._spec["grace"])
            if now >= stragglers_at:
                stragglers_at = math.inf
                if self._kill_at == math.inf:
                    self._terminate(signal.SIGTERM, self._spec["grace"])
            if now >= self._kill_at:
                self._exit["killed"] = True
                processes.signal_descendants(signal.SIGKILL)
                self._kill_at = now + _KILL_PERIOD

    def _wait(self, seconds: float, output: int | None = None) -> None:
        message, readable = self._channel.wait(seconds, output)
        if readable and output is not None:
            self._log.write(os.read(output, 1 << 16))
        if message and message.get("halt") == self._channel.running:
            if not self._command_has_ended():
                self._set_outcome(message["outcome"])
            self._terminate(message["signal"], message["grace"])
        elif self._channel.terminated and "outcome" not in self._exit:
            self._set_outcome("lost", "its supervisor was told to stop")
            self._terminate(signal.SIGTERM, self._spec["grace"])

    def _command_has_ended(self) -> bool:
        """A command that ended by itself keeps its own outcome, even if some of its processes are still there."""
        if self._command is None:
            return False
        try:
            return os.waitid(os.P_PID, self._command, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return True

    def _reap(self) -> tuple[dict[int, int], bool]:
        """The statuses of the children that have ended, and whether any is left."""
        statuses: dict[int, int] = {}
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return statuses, False
            if not pid:
                return statuses, True
            statuses[pid] = os.waitstatus_to_exitcode(status)
            self._exit["cpu_seconds"] += usage.ru_utime + usage.ru_stime
            self._exit["peak_memory"] = max(self._exit["peak_memory"], usage.ru_maxrss * 1024)

    def _terminate(self, number: int, grace: float) -> None:
        if self._kill_at == math.inf:  # A second signal could cut a checkpoint short.
            processes.signal_descendants(number, signal.SIGCONT)
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _set_outcome(self, outcome: str, reason: str = "") -> None:
        """The first cause is the one that counts."""
        if "outcome" not in self._exit:
            self._exit["outcome"], self._exit["reason"] = outcome, reason

    def _report_failed_start(self, error: OSError | ValueError) -> int:
        """Say why the command did not start, and give the status that a shell would."""
        code = getattr(error, "errno", None)
        reason = (
            str(error) if code is None else f"{getattr(error, 'filename', None) or 'cannot start'}: {error.args[1]}"
        )
        self._log.write(os.fsencode(f"duetto: {reason}\n"))
        self._exit["node_fault"] = code in (errno.ENOMEM, errno.EAGAIN, errno.EIO, errno.EMFILE, errno.ENFILE)
        if self._exit["node_fault"]:  # Every user sees why a node was set aside, so the reason names no path.
            reason = f"cannot start a process: {error.args[1]}"
        self._set_outcome("failed", os.fsencode(reason).decode(errors="backslashreplace"))
        return 127 if code == errno.ENOENT else 126


def _try_write(file: int | None, content: bytes) -> bool:
    try:
        return file is None or os.write(file, content) == len(content)
    except OSError:
        return False


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def main() -> None:
    """Takes the descriptors of its listening socket and of its first worker as arguments."""
    listener, worker = (socket.socket(fileno=int(word)) for word in sys.argv[-2:])
    listener.set_inheritable(False)
    worker.set_inheritable(False)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if os.fork():  # Ray kills the children of a worker that dies.
        os._exit(0)
    os.setsid()
    processes.become_subreaper()
    if child := os.fork():
        worker.close()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        processes.never_stay_suspended()
        os.waitpid(child, 0)
        processes.kill_descendants()
        os._exit(0)
    processes.become_subreaper()
    channel = Channel(listener, worker)
    processes.never_stay_suspended()
    while channel.worker and not channel.terminated:
        message, _ = channel.wait(math.inf)
        if message and "claim" in message:
            channel.running = message["claim"]["key"]
            SupervisedAttempt(message, channel).run()
    os._exit(0)
