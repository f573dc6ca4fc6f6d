"""Runs attempts on one machine, each at most once, and keeps each result until it is acknowledged."""

import asyncio
import errno
import logging
import signal
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from duetto.platform.core.jobs import Outcome
from duetto.platform.devices.discovery import Inventory
from duetto.platform.launch.messages import AttemptResult, Member, NodeSettings, ProgressReport, StopRequest
from duetto.platform.launch.pool import IDLE_SECONDS, SupervisorConnection, SupervisorGone, SupervisorPool
from duetto.platform.launch.process_specs import MARKER, ProcessSpecBuilder, marker
from duetto.platform.launch.progress import ProgressFile
from duetto.platform.launch.protocol import ExitRecord, MemberKey, StopMessage
from duetto.platform.launch.spool import Spool
from duetto.platform.topology import Node

log = logging.getLogger(__name__)

_SUPERVISOR_TRIES = 20
_STALE_GRACE = 1.0  # for an attempt that the scheduler no longer expects
_PROGRESS_SECONDS = 0.5


@dataclass(slots=True)
class _Entry:
    """One member, from its launch until its result is acknowledged."""

    progress: ProgressFile
    task: asyncio.Task[None] | None = None
    supervisor: SupervisorConnection | None = None  # It is set once the command may have started.
    stop: StopRequest | None = None
    result: AttemptResult | None = None


class Executor:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._pool = SupervisorPool(spool)
        self._entries: dict[MemberKey, _Entry] = {}
        self._prefetch_queues: dict[MemberKey, asyncio.Lock] = {}
        self._queue_lengths: Counter[MemberKey] = Counter()
        self._cpu_load: Counter[int] = Counter()
        self._unreported: dict[MemberKey, AttemptResult] = {}
        self._progressed: set[MemberKey] = set()  # those whose latest progress has not been reported
        self._changed = asyncio.Event()
        self._background: list[asyncio.Task[None]] = []

    def configure(
        self, found: Inventory, nodes: Iterable[Node], settings: NodeSettings, environment: Mapping[str, str]
    ) -> None:
        self._specs = ProcessSpecBuilder(self._spool, found, nodes, settings, environment, self._cpu_load)

    async def adopt(self, expected: Collection[MemberKey]) -> list[MemberKey]:
        """Stop and forget the members that are not expected. Returns those that are expected and never started."""
        if not self._background:
            await self._recover()
            self._background = [asyncio.create_task(self._keep_warm()), asyncio.create_task(self._watch_progress())]
        if not self._spool.is_complete:
            for key in set(expected) - set(self._entries):
                ending = ExitRecord(outcome="lost", reason="its node restarted, or lost its records")
                self._spool.write_record(key, ending)
                self._finish(key, self._add(key), ending)
            self._spool.mark_complete()
        stale = {key: self._entries[key] for key in set(self._entries) - set(expected)}
        for key in stale:
            self.stop(key, StopRequest(key[0], key[1], Outcome.LOST, _STALE_GRACE))
        if tasks := [entry.task for entry in stale.values() if entry.task]:
            await asyncio.wait(tasks)
        for key in stale:
            self.acknowledge(key)
        self._unreported = {key: entry.result for key, entry in self._entries.items() if entry.result}
        self._progressed = {key for key, entry in self._entries.items() if entry.progress.latest}
        return [key for key in expected if key not in self._entries]

    def launch(self, member: Member) -> None:
        """It starts on a later turn of the event loop, so a stop from the same batch is in time."""
        if member.key not in self._entries:
            entry = self._add(member.key)
            turn = self._in_turn(member.prefetch_queue, member.rank, lambda: self._run(member, entry))
            entry.task = asyncio.create_task(turn)

    def stop(self, key: MemberKey, stop: StopRequest) -> None:
        entry = self._entries.get(key)
        if not entry or entry.result:
            return
        if not entry.supervisor:
            self._finish(key, entry, ExitRecord(outcome=stop.outcome, ran=False))
            if entry.task:
                entry.task.cancel()
        elif not stop.only_if_waiting:
            entry.stop = stop
            entry.supervisor.send(
                StopMessage(halt=key, outcome=stop.outcome.value, signal=int(stop.signal), grace=stop.grace)
            )

    def acknowledge(self, key: MemberKey) -> None:
        if (entry := self._entries.get(key)) and entry.result:
            del self._entries[key]
            self._unreported.pop(key, None)
            self._progressed.discard(key)
            self._spool.forget(key)

    async def wait_for_change(self, seconds: float) -> None:
        """Return as soon as there is a result or a progress report to take."""
        if not self._unreported and not self._progressed:
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()

    def take_results(self) -> dict[MemberKey, AttemptResult]:
        """Each result is given once, and again after each adoption until it is acknowledged."""
        results, self._unreported = self._unreported, {}
        return results

    def take_progress(self) -> dict[MemberKey, ProgressReport]:
        """Each report is given once, and again after each adoption. A member's last is ready with its result."""
        keys, self._progressed, now = self._progressed, set(), time.time()
        return {
            key: ProgressReport(key[0], key[1], latest.done, max(0.0, now - latest.written))
            for key in keys
            if (latest := self._entries[key].progress.latest)
        }

    def close(self) -> None:
        """Leaves the jobs running, for the next executor to adopt."""
        for entry in self._entries.values():
            if entry.task:
                entry.task.cancel()
            if entry.supervisor and not entry.result:
                entry.supervisor.disconnect()
        for task in self._background:
            task.cancel()
        self._pool.close()
        self._spool.close()

    def _add(self, key: MemberKey) -> _Entry:
        entry = self._entries[key] = _Entry(ProgressFile(self._spool.progress_path(key)))
        return entry

    async def _recover(self) -> None:
        for key, supervisor in (await self._pool.find_busy()).items():
            entry = self._add(key)
            entry.supervisor = supervisor
            self._read_progress(key, entry)
            entry.task = asyncio.create_task(self._follow_adopted(key, entry, supervisor))
        for key in set(self._spool.recorded()) - set(self._entries):
            if ending := await self._recorded_end(key):
                self._finish(key, self._add(key), ending)
            else:
                self._spool.forget(key)
        await asyncio.sleep(0)  # Adopted members take their places in the prefetch queues before any new launch.

    async def _in_turn(self, queue: tuple[int, int], rank: int, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Do the work after all that is ahead of it in its prefetch queue.

        The rank is part of the queue's name, because a gang's members run together even when their nodes are emulated
        on one machine.
        """
        name = (*queue, rank)
        self._queue_lengths[name] += 1
        try:
            async with self._prefetch_queues.setdefault(name, asyncio.Lock()):
                await work()
        finally:
            self._queue_lengths[name] -= 1
            if not self._queue_lengths[name]:
                del self._queue_lengths[name], self._prefetch_queues[name]

    async def _run(self, member: Member, entry: _Entry) -> None:
        key, cause, deaths = member.key, "its supervisors keep dying", 0
        while deaths < _SUPERVISOR_TRIES:
            try:
                entry.supervisor = supervisor = await self._pool.take()
                spec = self._specs.build(member, supervisor.name)
                supervisor.send(spec)
            except Exception as error:  # The scheduler must hear of this attempt, whatever went wrong.
                if entry.supervisor:
                    self._pool.give_back(entry.supervisor)
                entry.supervisor, cause = None, f"{type(error).__name__}: {error}"
                if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                    break
                await asyncio.sleep(1)
                continue
            if ending := await self._outcome(key, supervisor, spec["claim"]["cpus"]):
                return self._finish(key, entry, ending)
            entry.supervisor, deaths = None, deaths + 1
            if entry.stop:
                return self._finish(key, entry, ExitRecord(outcome=entry.stop.outcome, ran=False))
        return self._finish(key, entry, ExitRecord(outcome="lost", reason=f"could not start: {cause}", node_fault=True))

    async def _follow_adopted(self, key: MemberKey, entry: _Entry, supervisor: SupervisorConnection) -> None:
        start, _ = self._spool.read_record(key)

        async def follow() -> None:
            ending = await self._outcome(key, supervisor, start["cpus"] if start else {})
            self._finish(key, entry, ending or ExitRecord(outcome="lost", reason="its supervisor was killed"))

        await self._in_turn(start["lane"] if start else key[:2], key[2], follow)

    async def _outcome(
        self, key: MemberKey, supervisor: SupervisorConnection, cpus: dict[int, int]
    ) -> ExitRecord | None:
        """Wait for the end. Returns None if the supervisor died before it started anything."""
        self._cpu_load.update(cpus)
        try:
            ending: ExitRecord = await supervisor.receive()
        except SupervisorGone:
            return await self._recorded_end(key)
        finally:
            self._cpu_load.subtract(cpus)
        self._pool.give_back(supervisor)
        return ending

    async def _recorded_end(self, key: MemberKey) -> ExitRecord | None:
        """How a member ended that has no supervisor any more. Whatever processes it left are killed first."""
        start, ending = self._spool.read_record(key)
        if start and not ending:
            while await asyncio.to_thread(_kill_marked, marker(self._spool, key)):
                await asyncio.sleep(0.02)
            cause = "its supervisor was killed" if self._spool.is_complete else "its node restarted"
            return ExitRecord(outcome="lost", reason=cause)
        return ending

    def _finish(self, key: MemberKey, entry: _Entry, ending: ExitRecord) -> None:
        fields: dict[str, Any] = {**ending, "outcome": Outcome(ending["outcome"])}
        entry.result = self._unreported[key] = AttemptResult(key[0], key[1], **fields)
        # The processes are gone, so a second reading confirms a last line that has no line ending.
        self._read_progress(key, entry)
        self._read_progress(key, entry)
        self._changed.set()

    def _read_progress(self, key: MemberKey, entry: _Entry) -> None:
        if entry.progress.refresh():
            self._progressed.add(key)
            self._changed.set()

    async def _watch_progress(self) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            for key, entry in self._entries.items():
                if entry.supervisor and not entry.result:
                    self._read_progress(key, entry)

    async def _keep_warm(self) -> None:
        while True:
            try:
                await self._pool.keep_one_warm()
            except OSError as error:
                log.warning("cannot start a supervisor: %s", error)
            await asyncio.sleep(IDLE_SECONDS / 2)


def _kill_marked(value: str) -> bool:
    """Kill the processes that carry the marker, and say whether there were any."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARKER) == value:
                found = True
                for relative in [*process.children(recursive=True), process]:
                    relative.send_signal(signal.SIGKILL)
    return found
