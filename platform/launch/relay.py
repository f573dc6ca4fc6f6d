"""A small process inside a job that runs one further command, and relays its input and output to a caller.

It keeps output until the caller has confirmed it, and waits when its worker goes away. So a restart of the service
loses nothing. Its standard input is the socket that it listens on. Only the standard library is loaded.
"""

import marshal
import math
import os
import select
import signal
import socket
import time
from collections import deque
from contextlib import suppress

from duetto.platform.launch import processes
from duetto.platform.launch import relay_frames as frames
from duetto.platform.launch.relay_frames import RelayStart, frame, numbers_frame
from duetto.platform.launch.relay_targets import Target, open_target

_READ_BYTES = 1 << 16
_STRAGGLER_SECONDS = 0.25  # When the command has ended, helpers such as `tee` get this long to finish.
_GRACE_SECONDS = 5.0
_CLEANING_SECONDS = 60.0  # for the removal of a snapshot or a container
_KILL_PERIOD = 0.05


class UnconfirmedOutput:
    """The output that would have to be sent again after a reconnection."""

    def __init__(self) -> None:
        self.pieces: deque[tuple[int, bytearray]] = deque()
        self._start = self._end = 0

    @property
    def is_full(self) -> bool:
        return self._end - self._start >= frames.WINDOW_BYTES or len(self.pieces) >= frames.WINDOW_PIECES

    def add(self, kind: int, data: bytes) -> None:
        if not self.pieces or self.pieces[-1][0] != kind:
            self.pieces.append((kind, bytearray()))
        self.pieces[-1][1].extend(data)
        self._end += len(data)

    def confirm(self, offset: int) -> None:
        while self.pieces and self._start < offset:
            piece = self.pieces[0][1]
            size = min(len(piece), offset - self._start)
            del piece[:size]
            self._start += size
            if not piece:
                self.pieces.popleft()


class Relay:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._worker: socket.socket | None = None
        self._received, self._unsent = bytearray(), bytearray()
        self._attached = False  # The present connection has sent START.
        self._target: Target | None = None
        self._is_shell = False
        self._output = UnconfirmedOutput()
        self._input = bytearray()
        self._input_written = self._input_reported = 0
        self._input_ends = False
        self._status: int | None = None  # the command's exit status, or minus the signal that ended it
        self._has_children = self._ended = self._hung_up = False
        self._heard_at = time.monotonic()
        self._terminate_at = self._kill_at = self._kill_helpers_at = math.inf
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        # Signals for the job reach the command directly, and this process must stay to report its end.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD, signal.SIGTERM})

    def run(self) -> int:
        """Returns the command's exit status, once the caller has gone and no process is left."""
        while self._has_children or not self._hung_up:
            ready = self._wait()
            if self._signals in ready and signal.SIGTERM in os.read(self._signals, 4096) and self._is_shell:
                _signal_command(signal.SIGHUP)  # An interactive shell ignores SIGTERM.
            if self._listener.fileno() in ready:
                self._disconnect()
                self._worker = self._listener.accept()[0]
                self._worker.setblocking(False)
            self._receive()
            if self._target:
                self._reap()
                self._write_input(self._target)
                self._read_output(self._target)
            self._keep_deadlines()
            self._send()
        status = 1 if self._status is None else self._status
        return 128 - status if status < 0 else status

    def _wait(self) -> dict[int, int]:
        events = {self._signals: select.POLLIN, self._listener.fileno(): select.POLLIN}
        if self._worker:
            events[self._worker.fileno()] = select.POLLIN | (select.POLLOUT if self._unsent else 0)
        if target := self._target:
            if self._has_room():
                events.update(dict.fromkeys(target.outputs, select.POLLIN))
            if self._input and target.input is not None:
                events[target.input] = events.get(target.input, 0) | select.POLLOUT
        poll = select.poll()
        for descriptor, wanted in events.items():
            poll.register(descriptor, wanted)
        until = min(self._terminate_at, self._kill_at, self._heard_at + frames.RECONNECT_SECONDS)
        if self._only_output_is_left() and self._has_room():  # A terminal gives no sign when it has been emptied.
            until = 0
        return dict(poll.poll(max(until - time.monotonic(), 0) * 1000))

    def _receive(self) -> None:
        while self._worker:
            try:
                data = self._worker.recv(_READ_BYTES)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self._disconnect()
                return
            self._heard_at = time.monotonic()
            self._received += data
            for kind, content in frames.take_frames(self._received):
                self._handle(kind, content)

    def _handle(self, kind: int, content: bytes) -> None:
        if kind == frames.HANG_UP:
            self._hang_up()
        elif kind == frames.START and not self._hung_up:
            self._attach(marshal.loads(content))
        elif not self._target:
            return
        elif kind == frames.INPUT:
            self._input += content
            if len(self._input) > frames.WINDOW_BYTES:
                self._fail("the caller sent more input than may be on its way at once")
        elif kind == frames.CLOSE_INPUT:
            self._input_ends = True
        elif kind == frames.RESIZE:
            self._target.resize(*frames.numbers_in(content))
        elif kind == frames.SIGNAL:
            _signal_command(*frames.numbers_in(content))
        elif kind == frames.OUTPUT_READ:
            self._output.confirm(*frames.numbers_in(content))

    def _attach(self, start: RelayStart) -> None:
        if not self._target:
            try:
                self._target = open_target(start)
            except OSError as error:
                what = f"connect to port {start['port']}" if start["port"] else "start a process"
                self._fail(f"cannot {what}: {error.strerror}")
                return
            self._has_children = bool(self._target.pid)
            self._is_shell = start["is_shell"]
        elif start["terminal"]:
            self._target.resize(*start["terminal"])
        self._attached, self._input_reported = True, self._input_written
        self._output.confirm(start["output_read"])
        self._queue(numbers_frame(frames.STARTED, self._target.pid, self._input_written))
        for kind, piece in self._output.pieces:
            self._queue(frame(kind, piece))
        if self._ended:
            self._queue(numbers_frame(frames.ENDED, self._status or 0))

    def _write_input(self, target: Target) -> None:
        if self._input:
            size = len(self._input)  # Input that nothing can read any more is dropped.
            try:
                size = size if target.input is None else os.write(target.input, self._input)
            except BlockingIOError:
                size = 0
            except OSError:
                target.close_input()
            del self._input[:size]
            self._input_written += size
        if self._input_ends and not self._input:
            target.close_input()

    def _read_output(self, target: Target) -> None:
        for descriptor, kind in list(target.outputs.items()):
            if not self._has_room():
                return
            try:
                data = os.read(descriptor, _READ_BYTES)
            except BlockingIOError:
                if not self._only_output_is_left():
                    continue
                data = b""
            except OSError:
                data = b""
            del target.outputs[descriptor]
            if data:
                target.outputs[descriptor] = kind  # It goes last, so that neither output can crowd out the other.
                if not self._hung_up:
                    self._output.add(kind, data)
                    self._queue(frame(kind, data))
        if not (target.outputs or self._has_children or self._ended):
            self._ended = True
            self._queue(numbers_frame(frames.ENDED, self._status or 0))

    def _only_output_is_left(self) -> bool:
        return self._status is not None and not self._has_children and not self._ended

    def _has_room(self) -> bool:
        return self._hung_up or not (self._output.is_full or len(self._unsent) >= frames.WINDOW_BYTES)

    def _reap(self) -> None:
        while self._has_children:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self._has_children = False
                self._terminate_at = self._kill_at = math.inf
                return
            if not pid:
                return
            if self._target and pid == self._target.pid and self._status is None:
                self._status = os.waitstatus_to_exitcode(status)
                self._terminate_at = min(self._terminate_at, time.monotonic() + _STRAGGLER_SECONDS)

    def _keep_deadlines(self) -> None:
        now = time.monotonic()
        if now >= self._heard_at + frames.RECONNECT_SECONDS:
            self._heard_at = now
            self._hang_up()
        if now >= self._terminate_at:
            self._terminate_at = math.inf
            if self._target and self._kill_at == math.inf:
                _signal_command(self._target.hang_up_signal)
                processes.signal_descendants(signal.SIGCONT)
                self._kill_at, self._kill_helpers_at = now + _GRACE_SECONDS, now + _CLEANING_SECONDS
        if now >= self._kill_at:
            _signal_command(signal.SIGKILL)
            if now >= self._kill_helpers_at:
                processes.signal_descendants(signal.SIGKILL)
            self._kill_at = now + _KILL_PERIOD

    def _queue(self, content: bytes) -> None:
        if self._attached:
            self._unsent += content

    def _send(self) -> None:
        self._flush()
        if not self._unsent and self._input_written != self._input_reported:
            self._input_reported = self._input_written
            self._queue(numbers_frame(frames.INPUT_WRITTEN, self._input_written))
            self._flush()

    def _flush(self) -> None:
        if self._worker and self._unsent:
            with suppress(OSError):  # A broken connection is noticed when it is read.
                del self._unsent[: self._worker.send(self._unsent)]

    def _fail(self, problem: str) -> None:
        self._unsent += frame(frames.FAILED, problem.encode())
        self._flush()
        self._hang_up()

    def _hang_up(self) -> None:
        self._hung_up, self._terminate_at = True, 0
        self._disconnect()

    def _disconnect(self) -> None:
        """The next connection sends the input again, from where it was written."""
        if self._worker:
            self._worker.close()
        self._worker, self._attached, self._input_ends = None, False, False
        for buffer in (self._received, self._unsent, self._input):
            buffer.clear()


def _signal_command(number: int) -> None:
    processes.signal_each(processes.without_container_helpers(processes.descendants()), number)


def main() -> None:
    processes.become_subreaper()
    os._exit(Relay(socket.socket(fileno=0)).run())
