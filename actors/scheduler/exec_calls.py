"""The RPC of processes.proto. It translates between a caller's messages and the frames of a relay on a node.

Nothing is queued here. The next frames are fetched only when the caller has taken the last, and the other way round.
"""

import asyncio
import logging
import re
import signal
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from itertools import groupby
from operator import itemgetter

from duetto.actors.scheduler.scheduler import Scheduler
from duetto.actors.worker.commands import is_shell, startup_word
from duetto.actors.worker.manager import WorkerManager
from duetto.actors.worker.relays import RelayRequest
from duetto.actors.worker.remote_relay import RemoteRelay
from duetto.platform.api import limits, specs
from duetto.platform.api.access import Caller
from duetto.platform.api.errors import NotFoundError, UnavailableError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.generated import processes_pb2 as ppb
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.launch import relay_frames as frames
from duetto.platform.launch.messages import Launch
from duetto.platform.launch.protocol import encode
from duetto.platform.launch.relay_frames import RelayStart, frame, numbers_frame, numbers_in

log = logging.getLogger(__name__)

PROCESSES = ppb.DESCRIPTOR.services_by_name["Processes"]
_NAME = re.compile("[A-Za-z0-9]{8,32}")
_CALL_SPACING = 0.002  # between one user's calls to workers, so that talkative commands cannot slow the scheduler
_LARGEST_16_BITS = 2**16 - 1
_LARGEST_OFFSET = 2**63 - 1


class ExecCalls:
    def __init__(self, scheduler: Scheduler, workers: WorkerManager) -> None:
        self._queries = scheduler.queries
        self._workers = workers
        self._next_call_at: dict[str, float] = {}  # by user
        self._is_stopping = False

    def stop(self) -> None:
        """The calls that end from now on leave their commands running, for the next service."""
        self._is_stopping = True

    async def exec(self, caller: Caller, requests: AsyncIterator[ppb.ExecRequest]) -> AsyncIterator[ppb.ExecReply]:
        first = await anext(requests, ppb.ExecRequest())
        if not first.HasField("start"):
            raise InputError("the first request must be `start`")
        start = first.start
        _check(start)
        launch = self._running(caller, start)
        rank = _rank(launch, start)
        node = launch.shares[rank].node
        if start.main and not (launch.interactive and rank == 0):
            raise InputError("only an interactive job takes a main command, and only on its first node")
        relay = self._workers.relay_on(node)
        if not start.attempt and not start.port:
            log.info("exec", extra={"user": caller.user, "job": launch.job, "node": node})
        started = ppb.ExecStarted(node=node, rank=rank, attempt=launch.attempt)
        request = RelayRequest((launch.job, launch.attempt, rank), start.name, not start.attempt, start.main)
        names = [entry.partition(b"=")[0] for entry in start.environment]
        startup = startup_word(launch, rank, self._workers.cluster_id, start.directory, names)
        may_come_back = False
        try:
            await relay.connect(request)
            await relay.write(frame(frames.START, encode(_relay_start(start, startup))))
            async with aclosing(self._exchange(caller.user, requests, relay, started)) as replies:
                async for reply in replies:
                    yield reply
        except UnavailableError:
            may_come_back = True
            raise
        finally:
            relay.disconnect(hang_up=not (may_come_back or self._is_stopping))

    def _running(self, caller: Caller, start: ppb.ExecStart) -> Launch:
        row = self._queries.job(start.job)
        caller.require_owner(row.id, row.user)
        if row.tasks:
            raise InputError(f"job {row.id} is an array; name one of its tasks, {row.id + 1} to {row.id + row.tasks}")
        number = start.attempt or row.attempts
        if row.state == pb.RUNNING and (launch := self._workers.running(row.id, number)):
            return launch
        if start.attempt:
            raise DuettoError(f"attempt {number} of job {row.id} ended while the command's caller was out of reach")
        state = "has not started" if row.state == pb.PENDING else "has ended"
        raise DuettoError(f"job {row.id} {state}; commands can run only in a running job")

    async def _exchange(
        self, user: str, requests: AsyncIterator[ppb.ExecRequest], relay: RemoteRelay, started: ppb.ExecStarted
    ) -> AsyncGenerator[ppb.ExecReply]:
        sending = asyncio.create_task(self._send(user, requests, relay))
        reading: asyncio.Future[bytes | None] = asyncio.Future()
        received, seen = bytearray(), set()
        try:
            while True:
                await self._pace(user)
                reading = asyncio.create_task(relay.read())
                await asyncio.wait([reading, sending], return_when=asyncio.FIRST_COMPLETED)
                if (data := (reading if reading.done() else sending).result()) is None:
                    break
                received += data
                for reply in _replies(received, started):
                    seen.add(reply.WhichOneof("kind"))
                    yield reply
        finally:
            for task in (sending, reading):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Both may have failed, for the same reason.
        if "started" not in seen:
            raise DuettoError(f"the command did not start on {started.node}; the job has ended, or its output says why")
        if "ended" not in seen:  # Only SIGKILL ends a relay early.
            yield _ended(-signal.SIGKILL)

    async def _send(self, user: str, requests: AsyncIterator[ppb.ExecRequest], relay: RemoteRelay) -> None:
        async for request in requests:
            await self._pace(user)
            await relay.write(_frame(request))
        await asyncio.Event().wait()  # The replies go on after the last request.

    async def _pace(self, user: str) -> None:
        now = asyncio.get_running_loop().time()
        turn = max(now, self._next_call_at.get(user, now))
        self._next_call_at[user] = turn + _CALL_SPACING
        await asyncio.sleep(turn - now)


def _check(start: ppb.ExecStart) -> None:
    if not _NAME.fullmatch(start.name):
        raise InputError("the command's name must be from 8 to 32 letters and digits")
    if start.command and not start.command[0]:
        raise InputError("the command's first word is empty")
    specs.check_words("the command", start.command, limits.COMMAND_BYTES)
    specs.check_words("the environment", start.environment, limits.ENVIRONMENT_BYTES)
    specs.check_words("the directory", [start.directory], limits.WORD_BYTES)
    if any(entry[:1] in (b"", b"=") for entry in start.environment):
        raise InputError("each entry of an environment is written NAME=value, or NAME to remove it")
    if len(start.cpus) > limits.CHOICES:
        raise InputError(f"a command can be pinned to at most {limits.CHOICES:,} CPUs")
    if start.port > _LARGEST_16_BITS or (start.port and (start.command or start.main)):
        raise InputError(f"a port is a number up to {_LARGEST_16_BITS}, and is given in place of a command")


def _rank(launch: Launch, start: ppb.ExecStart) -> int:
    nodes = [share.node for share in launch.shares]
    if start.node and start.node not in nodes:
        raise NotFoundError(f"job {launch.job} does not run on {start.node!r:.100}; it runs on {', '.join(nodes)}")
    if not 0 <= start.rank < len(nodes):
        raise NotFoundError(f"job {launch.job} has no rank {start.rank}")
    return nodes.index(start.node) if start.node else start.rank


def _relay_start(start: ppb.ExecStart, startup: bytes) -> RelayStart:
    has_terminal = start.HasField("terminal")
    return RelayStart(
        command=list(start.command),
        environment=list(start.environment),
        directory=start.directory,
        terminal=_size(start.terminal) if has_terminal else None,
        cpus=list(start.cpus),
        port=start.port,
        output_read=start.output_read,
        startup=startup,
        is_shell=has_terminal and is_shell(start.command),
    )


def _size(size: ppb.TerminalSize) -> tuple[int, int]:
    return min(size.rows, _LARGEST_16_BITS), min(size.columns, _LARGEST_16_BITS)


def _frame(request: ppb.ExecRequest) -> bytes:
    match request.WhichOneof("kind"):
        case "input":
            return frame(frames.INPUT, request.input)
        case "close_input":
            return frame(frames.CLOSE_INPUT)
        case "resize":
            return numbers_frame(frames.RESIZE, *_size(request.resize))
        case "output_read":
            return numbers_frame(frames.OUTPUT_READ, min(request.output_read, _LARGEST_OFFSET))
        case "signal" if 0 < request.signal < signal.NSIG:
            return numbers_frame(frames.SIGNAL, request.signal)
    raise InputError("after `start`, each request must be input, its end, a size, a valid signal or `output_read`")


def _replies(received: bytearray, started: ppb.ExecStarted) -> Iterator[ppb.ExecReply]:
    """One reply for each run of frames of the same kind. The job's user could have written any of them."""
    try:
        for kind, run in groupby(frames.take_frames(received), itemgetter(0)):
            contents = [content for _, content in run]
            if kind == frames.STDOUT:
                yield ppb.ExecReply(stdout=b"".join(contents))
            elif kind == frames.STDERR:
                yield ppb.ExecReply(stderr=b"".join(contents))
            elif kind == frames.INPUT_WRITTEN:
                yield ppb.ExecReply(input_written=numbers_in(contents[-1])[0])
            elif kind == frames.STARTED:
                started.pid, started.input_written = numbers_in(contents[0])
                yield ppb.ExecReply(started=started)
            elif kind == frames.ENDED:
                yield _ended(numbers_in(contents[0])[0])
            else:
                raise DuettoError(f"on {started.node}: {contents[0][:200].decode(errors='replace')}")
        if len(received) > 2 * frames.WINDOW_BYTES:
            raise ValueError("a frame is too long")
    except (ValueError, IndexError) as error:
        raise DuettoError(f"the command's relay on {started.node} sent something invalid: {error}") from error


def _ended(status: int) -> ppb.ExecReply:
    return ppb.ExecReply(ended=ppb.ExecEnded(exit_code=128 - status if status < 0 else status, signal=max(-status, 0)))
