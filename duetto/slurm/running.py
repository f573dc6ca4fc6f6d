"""Runs a step's tasks to their end, passes on srun's signals, and works out its exit status."""

import _thread
import math
import os
import queue
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from duetto.client.job_process import JobProcess
from duetto.platform.errors import DuettoError
from duetto.slurm import launch
from duetto.slurm.messages import error
from duetto.slurm.parsing import Options
from duetto.slurm.ranges import ranges_text
from duetto.slurm.streams import Output
from duetto.slurm.submission import KILL_WAIT
from duetto.slurm.values import number, parse_time_limit

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_PASSED_ON = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2}


class Signals:
    """Takes over srun's signals. Create it before any other thread, since they must all block them.

    Until `receiver` is set, a signal to end raises KeyboardInterrupt in the main thread.
    """

    def __init__(self) -> None:
        self.receiver: Callable[[int], object] | None = None
        ignored = {number for number in _PASSED_ON if signal.getsignal(number) == signal.SIG_IGN}  # as under nohup
        self._watched = _PASSED_ON - ignored
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGTTIN})  # Reading must not suspend `srun &`.
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            received = signal.sigwaitinfo(self._watched)
            if not self.receiver:
                if received.si_signo in _ENDING:
                    _thread.interrupt_main()
            # The job's supervisor signals the tasks itself, and a second signal could cut a checkpoint short.
            elif str(received.si_pid) != os.environ.get(launch.SUPERVISOR):
                self.receiver(received.si_signo)


class StepLimits:
    """The options that end a step early."""

    def __init__(self, options: Options, *, in_job: bool) -> None:
        self.kills_on_bad_exit = options.get("kill-on-bad-exit", "0") != "0"
        self.wait = number(options, "wait", 0) or math.inf
        self.time = (in_job and "time" in options and parse_time_limit(options["time"])) or math.inf


class RunningStep:
    def __init__(self, processes: Sequence[JobProcess], nodes: Sequence[str], limits: StepLimits) -> None:
        self._processes, self._nodes, self._limits = processes, nodes, limits
        self._events: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()
        self._statuses: dict[int, int] = {}
        self._failures: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        self._terminate_at, self._kill_at = time.monotonic() + limits.time, math.inf
        self._is_ending = self._was_interrupted = False

    def wait(self, outputs: Sequence[Mapping[str, Output]], signals: Signals) -> int:
        """The highest exit status of any task."""
        signals.receiver = lambda received: self._events.put(("signal", received))
        for rank, output in enumerate(outputs):
            threading.Thread(target=self._copy, args=(rank, output), daemon=True).start()
        while len(self._statuses) < len(self._processes):
            left = min(self._terminate_at, self._kill_at) - time.monotonic()
            try:
                kind, value = self._events.get(timeout=min(max(left, 0), threading.TIMEOUT_MAX))
            except queue.Empty:
                self._on_time()
            else:
                self._on_signal(value) if kind == "signal" else self._on_end(value)
            if self._events.empty():
                self._report()
        self._report()
        return max(self._statuses.values())

    def _copy(self, rank: int, outputs: Mapping[str, Output]) -> None:
        process = self._processes[rank]
        try:
            for stream, data in process:
                outputs[stream].write(data)
            for output in outputs.values():
                output.close()
        except BrokenPipeError:
            process.close()
        except (OSError, DuettoError) as failure:
            process.close()
            error(f"{self._nodes[rank]}: task {rank}: {failure}")
        finally:
            self._events.put(("end", rank))

    def _on_end(self, rank: int) -> None:
        process = self._processes[rank]
        self._statuses[rank] = 1 if process.exit_code is None else process.exit_code
        if process.exit_code:
            how = (process.signal and signal.strsignal(process.signal)) or f"Exited with exit code {process.exit_code}"
            self._failures[self._nodes[rank], how].append(rank)
        self._kill_at = min(self._kill_at, time.monotonic() + self._limits.wait)
        if process.exit_code is None or (process.exit_code and self._limits.kills_on_bad_exit):
            self._end(signal.SIGTERM)

    def _on_signal(self, received: int) -> None:
        if received == signal.SIGINT and self._was_interrupted:
            self._send(signal.SIGKILL)
        elif received in (signal.SIGTERM, signal.SIGHUP):
            self._end(received)
        else:
            self._send(received)
        self._was_interrupted |= received == signal.SIGINT

    def _on_time(self) -> None:
        if self._kill_at <= self._terminate_at:
            self._kill_at = math.inf
            self._send(signal.SIGKILL)
        else:
            self._terminate_at = math.inf
            error("the step reached its time limit")
            self._end(signal.SIGTERM)

    def _end(self, by: int) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._send(by)
            self._kill_at = min(self._kill_at, time.monotonic() + KILL_WAIT)

    def _send(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)
            if number == signal.SIGKILL and not process.is_connected:
                process.close()

    def _report(self) -> None:
        for (node, how), ranks in self._failures.items():
            error(f"{node}: task{'s' * (len(ranks) > 1)} {ranges_text([str(rank) for rank in sorted(ranks)])}: {how}")
        self._failures.clear()
