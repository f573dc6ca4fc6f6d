"""A command that runs inside a job, as its caller sees it."""

import signal as signals
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from duetto.platform.api.connection import Connection, Outage
from duetto.platform.api.errors import UnavailableError, WaitTimeoutError
from duetto.platform.api.generated import processes_pb2 as ppb
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.launch.relay_frames import WINDOW_BYTES, WINDOW_PIECES

Stream = Literal["stdout", "stderr"]

_EXEC = "/duetto.v1.Processes/Exec"


@dataclass
class _ExecCall:
    """What has been sent in one try of the RPC."""

    output_read: int
    replies_read: int
    size: tuple[int, int] | None
    input_sent: int = 0
    input_closed: bool = False
    is_started: bool = False
    is_over: bool = False
    cancel: Callable[[], object] = lambda: None


class JobProcess:
    """Iterate over it for its output, as pairs of a stream's name and bytes. Any thread may call any method.

    It reconnects after a restart of the service, and loses no input or output. `on_connection`, if it is set, is told
    from another thread whenever the connection is lost (False) or back (True).
    """

    def __init__(self, connection: Connection, start: ppb.ExecStart) -> None:
        self.node, self.rank, self.attempt, self.pid = "", 0, 0, 0  # These are set once it has started.
        self.exit_code: int | None = None
        self.signal: int | None = None  # the signal that ended it
        self.is_connected = True
        self.on_connection: Callable[[bool], None] | None = None
        self._connection = connection
        self._start = start
        self._changed = threading.Condition()
        self._size = (start.terminal.rows, start.terminal.columns) if start.HasField("terminal") else None
        self._call = _ExecCall(0, 0, self._size)
        self._error: DuettoError | None = None
        self._output: deque[tuple[Stream, bytes]] = deque()
        self._output_read = self._replies_read = 0
        self._input = bytearray()  # what has yet to be confirmed
        self._input_written = 0
        self._input_closed = False
        self._signals: deque[int] = deque()
        threading.Thread(target=self._stay_connected, name="duetto-exec", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[tuple[Stream, bytes]]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._output or self._is_over())
                if not self._output:
                    return self._raise_error()
                piece = self._take_output()
            yield piece

    @property
    def has_terminal(self) -> bool:
        return self._size is not None

    def wait_started(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.attempt or self._is_over())
            self._raise_error()

    def wait(self, timeout: float | None = None) -> int:
        """Its exit status, which is 128 + N after signal N. Output that has not been read is discarded."""

        def has_ended() -> bool:
            while self._output:
                self._take_output()
            return self._is_over()

        with self._changed:
            if not self._changed.wait_for(has_ended, timeout):
                raise WaitTimeoutError(f"the command is still running after {timeout:g} s")
            self._raise_error()
            return self.exit_code or 0

    def write(self, data: bytes) -> None:
        """Blocks while the command is far behind in reading. Input for a command that has ended is dropped."""
        rest = memoryview(data)
        with self._changed:
            if self._input_closed:
                raise InputError("the command's input has been closed")
            while rest and not self._is_over():
                room = WINDOW_BYTES - len(self._input)
                self._input += rest[:room]
                rest = rest[room:]
                self._changed.notify_all()
                if rest:
                    self._changed.wait_for(lambda: len(self._input) < WINDOW_BYTES or self._is_over())
            self._raise_error()

    def close_input(self) -> None:
        with self._changed:
            self._input_closed = True
            self._changed.notify_all()

    def resize(self, rows: int, columns: int) -> None:
        """It does nothing to a command without a terminal."""
        size = terminal_size((rows, columns))
        with self._changed:
            self._size = self._size and (size.rows, size.columns)
            self._changed.notify_all()

    def send_signal(self, number: int) -> None:
        """Signal the command and every process that it has started."""
        if not 0 < number < signals.NSIG:
            raise InputError(f"{number} is not a signal")
        with self._changed:
            self._signals.append(number)
            self._changed.notify_all()

    def close(self) -> None:
        """If the command still runs, it gets SIGTERM, or SIGHUP on a terminal, and SIGKILL five seconds later."""
        self._fail(DuettoError("the command was closed before it had ended"))

    def _is_over(self) -> bool:
        return self.exit_code is not None or self._error is not None

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def _fail(self, error: DuettoError) -> None:
        with self._changed:
            if not self._is_over():
                self._error = error
            self._changed.notify_all()
        self._call.cancel()

    def _take_output(self) -> tuple[Stream, bytes]:
        piece = self._output.popleft()
        self._output_read += len(piece[1])
        self._replies_read += 1
        if self._must_confirm(self._call):
            self._changed.notify_all()
        return piece

    def _must_confirm(self, call: _ExecCall) -> bool:
        return (
            self._output_read - call.output_read >= WINDOW_BYTES // 4
            or self._replies_read - call.replies_read >= WINDOW_PIECES // 4
        )

    def _stay_connected(self) -> None:
        outage = Outage(self._connection)
        try:
            while not self._is_over():
                try:
                    self._try_call()
                except DuettoError as error:
                    if self._is_over():
                        return
                    if self._call.is_started:  # However soon after the last, this is a new outage.
                        outage = Outage(self._connection)
                    outage.wait_or_raise(error)
                    self._set_connected(False)
        except DuettoError as error:
            self._fail(error)
        except Exception as error:  # The threads that wait must hear of it, whatever it is.
            self._fail(DuettoError(f"the connection to the command failed: {error}"))

    def _try_call(self) -> None:
        with self._changed:
            self._output.clear()  # It is sent again, from where it has been read.
            call = self._call = _ExecCall(self._output_read, self._replies_read, self._size)
            first = ppb.ExecRequest(start=self._start)
            first.start.attempt, first.start.output_read = self.attempt, self._output_read
            if self._size:
                first.start.terminal.CopyFrom(terminal_size(self._size))
        try:
            replies, call.cancel = self._connection.exchange(_EXEC, self._requests(first, call), ppb.ExecReply)
            while not self._is_over():
                if (reply := next(replies, None)) is None:
                    raise UnavailableError("the service ended the call early")
                with self._changed:
                    self._apply(reply, call)
                    self._changed.notify_all()
                self._set_connected(True)
        finally:
            call.cancel()
            with self._changed:
                call.is_over = True
                self._changed.notify_all()

    def _apply(self, reply: ppb.ExecReply, call: _ExecCall) -> None:
        match reply.WhichOneof("kind"):
            case "started":
                started = reply.started
                self.node, self.rank, self.attempt, self.pid = started.node, started.rank, started.attempt, started.pid
                self._confirm_input(started.input_written)
                call.is_started, call.input_sent = True, started.input_written
            case "stdout":
                self._output.append(("stdout", reply.stdout))
            case "stderr":
                self._output.append(("stderr", reply.stderr))
            case "input_written":
                self._confirm_input(reply.input_written)
            case "ended" if not self._error:
                self.exit_code, self.signal = reply.ended.exit_code, reply.ended.signal or None

    def _confirm_input(self, written: int) -> None:
        del self._input[: written - self._input_written]
        self._input_written = written

    def _requests(self, first: ppb.ExecRequest, call: _ExecCall) -> Iterator[ppb.ExecRequest]:
        request: ppb.ExecRequest | None = first
        while request:
            yield request
            with self._changed:
                request = None
                while not call.is_over and not (call.is_started and (request := self._next_request(call))):
                    self._changed.wait()

    def _next_request(self, call: _ExecCall) -> ppb.ExecRequest | None:
        if self._signals:
            return ppb.ExecRequest(signal=self._signals.popleft())
        if self._size and self._size != call.size:
            call.size = self._size
            return ppb.ExecRequest(resize=terminal_size(self._size))
        if self._must_confirm(call):
            call.output_read, call.replies_read = self._output_read, self._replies_read
            return ppb.ExecRequest(output_read=self._output_read)
        if unsent := self._input[call.input_sent - self._input_written :]:
            call.input_sent += len(unsent)
            return ppb.ExecRequest(input=bytes(unsent))
        if self._input_closed and not call.input_closed:
            call.input_closed = True
            return ppb.ExecRequest(close_input=True)
        return None

    def _set_connected(self, is_connected: bool) -> None:
        if is_connected != self.is_connected:
            self.is_connected = is_connected
            if self.on_connection:
                self.on_connection(is_connected)


def terminal_size(size: tuple[int, int]) -> ppb.TerminalSize:
    try:
        rows, columns = size
        return ppb.TerminalSize(rows=rows, columns=columns)
    except (TypeError, ValueError) as error:
        raise InputError(f"a terminal's size is its rows and columns, not {size!r:.100}") from error
