"""Runs attempts on one machine, each at most once, and keeps each result until it is acknowledged."""

import asyncio
import errno
import logging
import signal
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from duetto.platform.core.jobs import Outcome
from duetto.platform.devices.discovery import Inventory
from duetto.platform.launch.messages import AttemptResult, Member, NodeSettings, StopRequest
from duetto.platform.launch.pool import IDLE_SECONDS, SupervisorConnection, SupervisorGone, SupervisorPool
from duetto.platform.launch.process_specs import MARKER, ProcessSpecBuilder, marker
from duetto.platform.launch.protocol import ExitRecord, MemberKey, StopMessage
from duetto.platform.launch.spool import Spool
from duetto.platform.topology import Node

log = logging.getLogger(__name__)

_SUPERVISOR_TRIES = 20
_FENCING_GRACE = 1.0


@dataclass(slots=True)
class _Entry:
    """One member, from its launch until its result is acknowledged."""

    task: asyncio.Task[None] | None = None
    supervisor: SupervisorConnection | None = None  # once the order is out of our hands
    stop: StopRequest | None = None
    result: AttemptResult | None = None


class Executor:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._pool = SupervisorPool(spool)
        self._entries: dict[MemberKey, _Entry] = {}
        self._lanes: dict[tuple[int, int], asyncio.Lock] = {}
        self._lane_users: Counter[tuple[int, int]] = Counter()
        self._cpu_load: Counter[int] = Counter()
        self._unreported: dict[MemberKey, AttemptResult] = {}
        self._has_results = asyncio.Event()
        self._upkeep: asyncio.Task[None] | None = None

    def configure(
        self, found: Inventory, nodes: Iterable[Node], settings: NodeSettings, environment: Mapping[str, str]
    ) -> None:
        self._specs = ProcessSpecBuilder(self._spool, found, nodes, settings, environment, self._cpu_load)

    async def adopt(self, expected: Collection[MemberKey]) -> list[MemberKey]:
        """Stop and forget all that is not expected. Gives those expected that never started, and may be launched."""
        if not self._upkeep:
            await self._recover()
            self._upkeep = asyncio.create_task(self._keep_warm())
        if not self._spool.is_complete:
            for key in set(expected) - set(self._entries):
                ending = ExitRecord(outcome="lost", reason="its node restarted, or lost its records")
                self._spool.write_record(key, ending)
                self._finish(key, self._entries.setdefault(key, _Entry()), ending)
            self._spool.mark_complete()
        stale = {key: self._entries[key] for key in set(self._entries) - set(expected)}
        for key in stale:
            self.stop(key, StopRequest(key[0], key[1], Outcome.LOST, _FENCING_GRACE))
        if tasks := [entry.task for entry in stale.values() if entry.task]:
            await asyncio.wait(tasks)
        for key in stale:
            self.acknowledge(key)
        self._unreported = {key: entry.result for key, entry in self._entries.items() if entry.result}
        return [key for key in expected if key not in self._entries]

    def launch(self, member: Member) -> None:
        """It starts on a later turn of the event loop, so a stop from the same batch is in time."""
        if member.key not in self._entries:
            entry = self._entries[member.key] = _Entry()
            entry.task = asyncio.create_task(self._in_lane(member.lane, lambda: self._run(member, entry)))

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
            self._spool.forget(key)

    async def wait_for_results(self, seconds: float) -> None:
        if not self._unreported:
            self._has_results.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._has_results.wait()

    def take_results(self) -> dict[MemberKey, AttemptResult]:
        """Each result is given once, and again after each adoption until it is acknowledged."""
        results, self._unreported = self._unreported, {}
        return results

    def close(self) -> None:
        """Leaves the jobs running, for the next executor to adopt."""
        for entry in self._entries.values():
            if entry.task:
                entry.task.cancel()
            if entry.supervisor and not entry.result:
                entry.supervisor.disconnect()
        if self._upkeep:
            self._upkeep.cancel()
        self._pool.close()
        self._spool.close()

    async def _recover(self) -> None:
        for key, supervisor in (await self._pool.find_busy()).items():
            entry = self._entries[key] = _Entry(supervisor=supervisor)
            entry.task = asyncio.create_task(self._resume(key, entry, supervisor))
        for key in set(self._spool.recorded()) - set(self._entries):
            if ending := await self._recorded_end(key):
                self._finish(key, self._entries.setdefault(key, _Entry()), ending)
            else:
                self._spool.forget(key)
        await asyncio.sleep(0)  # the adopted take their lanes before any new launch

    async def _in_lane(self, lane: tuple[int, int], work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._lane_users[lane] += 1
        try:
            async with self._lanes.setdefault(lane, asyncio.Lock()):
                await work()
        finally:
            self._lane_users[lane] -= 1
            if not self._lane_users[lane]:
                del self._lane_users[lane], self._lanes[lane]

    async def _run(self, member: Member, entry: _Entry) -> None:
        key, cause, deaths = member.key, "its supervisors keep dying", 0
        while deaths < _SUPERVISOR_TRIES:
            try:
                entry.supervisor = supervisor = await self._pool.take()
                spec = self._specs.write(member, supervisor.name)
                supervisor.send(spec)
            except Exception as error:  # the scheduler must hear of this attempt, whatever went wrong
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

    async def _resume(self, key: MemberKey, entry: _Entry, supervisor: SupervisorConnection) -> None:
        claim, _ = self._spool.read_record(key)

        async def follow() -> None:
            ending = await self._outcome(key, supervisor, claim["cpus"] if claim else {})
            self._finish(key, entry, ending or ExitRecord(outcome="lost", reason="its supervisor was killed"))

        await self._in_lane(claim["lane"] if claim else key[:2], follow)

    async def _outcome(
        self, key: MemberKey, supervisor: SupervisorConnection, cpus: dict[int, int]
    ) -> ExitRecord | None:
        """None if the supervisor died before it started anything."""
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
        """Of an attempt that has no supervisor any more."""
        claim, ending = self._spool.read_record(key)
        if claim and not ending:
            while await asyncio.to_thread(_kill_marked, marker(self._spool, key)):
                await asyncio.sleep(0.02)
            cause = "its supervisor was killed" if self._spool.is_complete else "its node restarted"
            return ExitRecord(outcome="lost", reason=cause)
        return ending

    def _finish(self, key: MemberKey, entry: _Entry, ending: ExitRecord) -> None:
        fields: dict[str, Any] = {**ending, "outcome": Outcome(ending["outcome"])}
        entry.result = self._unreported[key] = AttemptResult(key[0], key[1], **fields)
        self._has_results.set()

    async def _keep_warm(self) -> None:
        while True:
            try:
                await self._pool.keep_one_warm()
            except OSError as error:
                log.warning("cannot start a supervisor: %s", error)
            await asyncio.sleep(IDLE_SECONDS / 2)


def _kill_marked(value: str) -> bool:
    """Whether any process carried the marker."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARKER) == value:
                found = True
                for relative in [*process.children(recursive=True), process]:
                    relative.send_signal(signal.SIGKILL)
    return found
