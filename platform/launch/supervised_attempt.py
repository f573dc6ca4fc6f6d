"""One member of an attempt inside its supervisor, from the record of its start to the end of its last process."""
# Importing pathlib would make every supervisor larger, and so slower to fork.
# ruff: noqa: PTH123

import math
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from duetto.platform.launch import processes
from duetto.platform.launch.channel import Channel
from duetto.platform.launch.identity import as_service
from duetto.platform.launch.job_folder import JobFolder
from duetto.platform.launch.limits import CappedLog, MemoryLimit, kill_cgroup
from duetto.platform.launch.progress import ProgressFile
from duetto.platform.launch.protocol import (
    PROGRESS_FILE,
    ExitRecord,
    ProcessSpec,
    Redirection,
    SignalTarget,
    StartMessage,
    Status,
    encode,
)
from duetto.platform.launch.spawning import Spawner, StartFailure

_MEMORY_PERIOD = 0.2
_PROGRESS_PERIOD = 0.5
_FIRST_USAGE_SECONDS, _USAGE_PERIOD = 1.0, 5.0
_DISK_PERIOD = 0.5
_KILL_PERIOD = 0.02
_STRAGGLER_SECONDS = 0.25  # When the command has ended, helpers such as `tee` get this long to finish.


class SupervisedAttempt:
    def __init__(self, spec: ProcessSpec, channel: Channel, spawner: Spawner, folder: JobFolder) -> None:
        self._spec = spec
        self._channel = channel
        self._spawner = spawner
        self._folder = folder
        self._exit: ExitRecord = {"cpu_seconds": 0.0, "peak_memory": 0}
        self._log = CappedLog(spec["log"], spec["max_log_bytes"])
        self._progress = ProgressFile(f"{folder.path}/{PROGRESS_FILE}")
        self._memory = MemoryLimit(spec["memory"], spec["cgroup"]) if spec["memory"] else None
        self._limit = spec["limit"]
        self._began = math.inf  # when the job's own command started, after any set-up
        self._warned = False
        self._kill_at = self._memory_at = self._progress_at = self._usage_at = self._stragglers_at = math.inf
        self._usage: tuple[float, int] | None = None
        self._command: int | None = None  # the process id of the command that is being watched
        self._status: int | None = None  # its exit status, or minus the fatal signal
        self._was_replaced = False
        self._further: set[int] = set()  # the other commands that were started in the job, while they run
        self._to_start: list[StartMessage] = []

    def run(self) -> None:
        record = self._record_start()
        if record is None:
            self._exit["ran"] = False
        else:
            self._run_commands()
            self._log.close()
            # The processes are gone, so a second reading confirms a last line that has no line ending.
            if self._progress.refresh() | self._progress.refresh() or self._progress.latest:
                self._exit["progress"] = self._latest_progress()
            self._channel.terminated |= not self._folder.empty()
        for message in self._to_start:
            os.close(message["stdin"])
        ending = encode(self._exit)
        while not (_try_write(record, ending) | self._channel.send(self._exit)):
            self._channel.wait(_DISK_PERIOD)
        if record is not None:
            os.close(record)

    def _record_start(self) -> int | None:
        """Waits while the disk is full: without a record, a job could be started twice."""
        while "outcome" not in self._exit:
            with suppress(OSError), as_service:
                record = os.open(self._spec["record"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                if _try_write(record, encode(self._spec["claim"])):
                    return record
                os.close(record)
            self._wait(_DISK_PERIOD)
        return None

    def _run_commands(self) -> None:
        spec = self._spec
        self._exit["started"], began = time.time(), time.monotonic()
        try:
            self._folder.fill(spec["files"], spec["copies"])
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            self._report_failure(StartFailure(f"cannot write the job's folder: {cause}", 126))
            return
        for step in spec["setup"]:
            status = self._supervise(step["command"])
            if status or "outcome" in self._exit:
                cause = self._exit.pop("reason", f"exit status {status}")
                self._set_outcome("failed", f"{step['what']} failed: {cause}")
                return
            with suppress(OSError), as_service, open(step["mark"], "wb") as mark:
                mark.write(step["content"])
        self._began = now = time.monotonic()
        self._progress_at, self._usage_at = now + _PROGRESS_PERIOD, now + _FIRST_USAGE_SECONDS
        if self._memory:
            self._memory_at = now + _MEMORY_PERIOD
        for redirection in spec["redirections"]:
            if redirection["descriptors"][0]:
                stream = b"output" if redirection["descriptors"][0] == 1 else b"error output"
                self._log.write(b"duetto: the job's %s goes to %s\n" % (stream, redirection["path"]))
        status = self._supervise(spec["command"], spec["redirections"])
        self._exit["seconds"] = time.monotonic() - began
        if status is not None:
            self._exit["exit_code"] = 128 - status if status < 0 else status
            self._set_outcome(
                "failed" if status else "succeeded", f"killed by {_signal_name(-status)}" if status < 0 else ""
            )

    def _supervise(self, command: Sequence[bytes], redirections: Sequence[Redirection] = ()) -> int | None:
        """Run a command until all the job's processes are gone. With no command, wait until the job is stopped."""
        output, job_output = os.pipe()
        self._command = self._status = None
        self._stragglers_at = self._kill_at = math.inf
        try:
            if command:
                self._command = self._spawner.start(command, self._spec, job_output, 0, redirections)
        except (OSError, ValueError) as error:
            return self._report_failure(StartFailure.of(error))
        else:
            self._watch(output, job_output)
            os.set_blocking(output, False)
            with suppress(BlockingIOError):
                while True:
                    self._log.write(os.read(output, 1 << 16))
        finally:
            os.close(output)
            os.close(job_output)  # It stayed open for further commands, and so that its end would not wake us.
        if self._status in (126, 127) and (failure := self._spawner.failures().get(self._command or 0)):
            self._set_failure(failure)
        return self._status

    def _watch(self, output: int, job_output: int) -> None:
        while True:
            while self._to_start and self._began < math.inf:
                self._start_further(self._to_start.pop(0), job_output)
            times = self._kill_at, self._memory_at, self._progress_at, self._stragglers_at
            self._wait(min(self._deadline(), self._warning_at(), *times) - time.monotonic(), output)
            more = self._reap()
            now = time.monotonic()
            if self._memory and now >= self._memory_at:
                self._memory_at = now + _MEMORY_PERIOD
                if self._memory.exceeded():
                    size = f"{self._memory.limit / 2**20:,.0f} MiB"
                    self._set_outcome("out_of_memory", f"used more than its {size} of memory")
                    self._kill_at = now
            if more or (self._command is None and "outcome" not in self._exit):
                self._act_on_timers(now)
            if not more and (self._command is not None or "outcome" in self._exit):
                return

    def _act_on_timers(self, now: float) -> None:
        spec = self._spec
        if spec["warning"] and now >= self._warning_at():
            self._warned = True
            self._signal(spec["warning"]["signal"], spec["warning"]["target"])
        if now >= self._deadline():
            reason, self._limit = f"reached its time limit of {self._limit:,.10g} s", None
            self._set_outcome("timed_out", reason)
            self._terminate(spec["limit_signal"], spec["grace"])
        if now >= self._stragglers_at:
            self._stragglers_at = math.inf
            if self._kill_at == math.inf:
                self._terminate(signal.SIGTERM, spec["grace"])
        if now >= self._kill_at:
            self._exit["killed"] = True
            processes.signal_descendants(signal.SIGKILL)
            if spec["cgroup"]:  # This also reaches a process that has changed its account, as under sudo.
                kill_cgroup(spec["cgroup"])
            self._kill_at = now + _KILL_PERIOD
        if now >= self._progress_at:
            self._progress_at = now + _PROGRESS_PERIOD
            self._report_status(now)

    def _deadline(self) -> float:
        return math.inf if self._limit is None or self._status is not None else self._began + self._limit

    def _warning_at(self) -> float:
        warning = self._spec["warning"]
        if not warning or self._warned or "outcome" in self._exit:
            return math.inf
        return self._deadline() - warning["seconds"]

    def _report_status(self, now: float) -> None:
        changed = self._progress.refresh()
        if now >= self._usage_at:
            changed, self._usage_at = True, now + _USAGE_PERIOD
            peak = self._exit["peak_memory"]
            peak = self._exit["peak_memory"] = max(peak, processes.memory_in_use(peak))
            self._usage = self._exit["cpu_seconds"] + processes.cpu_seconds(), peak
        if changed:
            self._channel.report(Status(progress=self._latest_progress(), usage=self._usage))

    def _latest_progress(self) -> tuple[float, float] | None:
        latest = self._progress.latest
        return (latest.done, latest.written) if latest else None

    def _wait(self, seconds: float, output: int | None = None) -> None:
        message, readable = self._channel.wait(seconds, output)
        if readable and output is not None:
            self._log.write(os.read(output, 1 << 16))
        if message:
            self._obey(message)
        if self._channel.terminated and "outcome" not in self._exit:
            self._set_outcome("lost", "its supervisor was told to stop")
            self._terminate(signal.SIGTERM, self._spec["grace"])

    def _obey(self, message: Any) -> None:
        key = self._channel.running
        if message.get("halt") == key:
            if not self._command_has_ended():
                self._set_outcome(message["outcome"])
            self._terminate(message["signal"], message["grace"], message["target"])
        elif message.get("signal_for") == key:
            self._signal(message["signal"], message["target"])
        elif message.get("limit_for") == key:
            if message["limit"] != self._limit and "outcome" not in self._exit:
                self._limit, warned, self._warned = message["limit"], self._warned, False
                self._warned = warned and self._warning_at() <= time.monotonic()
        elif message.get("start_in") == key:
            self._to_start.append(message)
        elif "stdin" in message:
            os.close(message["stdin"])

    def _start_further(self, message: StartMessage, job_output: int) -> None:
        """A job that is being stopped still gets one, because it may need it to save its work."""
        try:
            if self._status is None:
                pid = self._spawner.start(message["command"], self._spec, job_output, message["stdin"])
                if not message["replaces_command"]:
                    self._further.add(pid)
                    return
                if self._command:
                    with suppress(OSError):
                        os.kill(self._command, signal.SIGKILL)  # It may not have made its process group yet.
                        os.killpg(self._command, signal.SIGKILL)
                self._command, self._was_replaced = pid, True
        except (OSError, ValueError) as error:
            self._log.write(f"duetto: {StartFailure.of(error).reason}\n".encode())
        finally:
            os.close(message["stdin"])

    def _command_has_ended(self) -> bool:
        """A command that ended by itself keeps its own outcome, even if some of its processes are still there."""
        if self._command is None or self._began == math.inf:
            return False
        options = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self._status is not None or os.waitid(os.P_PID, self._command, options) is not None

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self._further.discard(pid)
            self._exit["cpu_seconds"] += usage.ru_utime + usage.ru_stime
            self._exit["peak_memory"] = max(self._exit["peak_memory"], usage.ru_maxrss * 1024)
            if pid == self._command and self._status is None:
                self._status, now = os.waitstatus_to_exitcode(status), time.monotonic()
                self._stragglers_at = now + _STRAGGLER_SECONDS
                if self._status and self._memory_at < math.inf:
                    self._memory_at = now

    def _signal(self, number: int, target: SignalTarget) -> None:
        """A further command is a relay: the user's own command is its child."""
        command = self._command if self._status is None else None
        if target == "all":
            pids = processes.descendants()
        elif target == "commands":
            relays = [*self._further, *([command] if command and self._was_replaced else [])]
            pids = [pid for relay in relays for pid in processes.descendants(relay)]
        elif command and self._was_replaced:
            pids = processes.children(command)
        else:
            pids = [command] if command else []
        processes.signal_each(processes.without_container_helpers(pids, keep_parents=target == "main"), number)

    def _terminate(self, number: int, grace: float, target: SignalTarget = "all") -> None:
        if self._kill_at == math.inf:  # A second signal could cut a checkpoint short.
            self._signal(number, target)
            processes.signal_descendants(signal.SIGCONT)
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _set_outcome(self, outcome: str, reason: str = "") -> None:
        """The first cause is the one that counts."""
        if "outcome" not in self._exit:
            self._exit["outcome"], self._exit["reason"] = outcome, reason

    def _set_failure(self, failure: StartFailure) -> None:
        self._exit["node_fault"] = failure.node_fault
        self._set_outcome("failed", failure.reason)

    def _report_failure(self, failure: StartFailure) -> int:
        self._log.write(f"duetto: {failure.reason}\n".encode(errors="backslashreplace"))
        self._set_failure(failure)
        return failure.status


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
