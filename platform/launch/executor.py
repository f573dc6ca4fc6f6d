"""Runs attempts on one machine, each at most once, and keeps each result until it is acknowledged."""

import asyncio
import errno
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from duetto.platform.core.jobs import Outcome
from duetto.platform.devices import gpus
from duetto.platform.devices.discovery import Inventory
from duetto.platform.errors import DuettoError
from duetto.platform.launch import cgroups
from duetto.platform.launch.checks import run_check
from duetto.platform.launch.launcher_client import AccountRefused, Launcher
from duetto.platform.launch.messages import (
    AttemptResult,
    LimitChange,
    Member,
    NodeSettings,
    ProgressReport,
    SignalRequest,
    StopRequest,
    UsageReport,
)
from duetto.platform.launch.pool import SupervisorConnection, SupervisorGone, SupervisorPool
from duetto.platform.launch.process_specs import MARKER, ProcessSpecBuilder, marker
from duetto.platform.launch.protocol import (
    ExitRecord,
    LimitMessage,
    MemberKey,
    ProcessSpec,
    SignalMessage,
    StartMessage,
    StartRecord,
    StopMessage,
)
from duetto.platform.launch.spool import Spool
from duetto.platform.topology import Node

_SUPERVISOR_TRIES = 20
_STALE_GRACE = 1.0  # for an attempt that the scheduler no longer expects
_SAMPLE_SECONDS = 2.0
_GATHER_SECONDS, _ENOUGH_WAITING = 0.025, 10

Preparation = Callable[[Member], Awaitable[Member]]


@dataclass(slots=True)
class _Entry:
    """One member, from its launch until its result is acknowledged."""

    queue: MemberKey | None = None  # the name of its prefetch queue
    task: asyncio.Task[None] | None = None
    supervisor: SupervisorConnection | None = None  # It is set while the command may be running.
    start: StartRecord | None = None  # It is set once the command may have started.
    stop: StopRequest | None = None
    limit: LimitChange | None = None
    result: AttemptResult | None = None
    progress: tuple[float, float] | None = None  # the part that is done, and when the job wrote that
    usage: tuple[float, int] | None = None
    gpu_total: float = 0.0  # of all the readings of its GPUs
    gpu_readings: int = 0
    failed_checks: list[tuple[str, str]] = field(default_factory=list)

    @property
    def gpu_utilization(self) -> float | None:
        return self.gpu_total / self.gpu_readings if self.gpu_readings else None


class Executor:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._launcher = Launcher(spool.folder)
        self._pool = SupervisorPool(spool, self._launcher)
        self._entries: dict[MemberKey, _Entry] = {}
        self._prefetch_queues: dict[MemberKey, asyncio.Lock] = {}
        self._queue_lengths: Counter[MemberKey] = Counter()
        self._cpu_load: Counter[int] = Counter()
        self._unreported: dict[MemberKey, AttemptResult] = {}
        self._progressed: set[MemberKey] = set()  # those whose latest progress has not been reported
        self._measured: set[MemberKey] = set()  # likewise, for their use
        self._failed_checks: dict[MemberKey, tuple[str, str]] = {}  # until the scheduler has drained the node
        self._changed = asyncio.Event()
        self._background: asyncio.Task[None] | None = None

    def configure(
        self, found: Inventory, nodes: Iterable[Node], settings: NodeSettings, environment: Mapping[str, str]
    ) -> None:
        self._settings = settings
        self._specs = ProcessSpecBuilder(self._spool, found, nodes, settings, environment, self._cpu_load)

    async def adopt(self, expected: Collection[MemberKey]) -> list[MemberKey]:
        """Stop and forget the members that are not expected. Returns those that are expected and never started."""
        if not self._background:
            await self._recover()
            self._background = asyncio.create_task(self._maintain())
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
        self._progressed = {key for key, entry in self._entries.items() if entry.progress}
        return [key for key in expected if key not in self._entries]

    def launch(self, member: Member, prepare: Preparation | None = None) -> None:
        """It starts on a later turn of the event loop, so a stop from the same batch is in time.

        `prepare` is awaited when its turn comes. A `DuettoError` from it fails the attempt.
        """
        if member.key not in self._entries:
            entry = self._add(member.key)
            entry.queue = (*member.prefetch_queue, member.rank)
            turn = self._in_turn(member.prefetch_queue, member.rank, lambda: self._run(member, entry, prepare))
            entry.task = asyncio.create_task(turn)

    def stop(self, key: MemberKey, stop: StopRequest) -> None:
        entry = self._entries.get(key)
        if not entry or entry.result:
            return
        if not entry.start:
            self._finish(key, entry, ExitRecord(outcome=stop.outcome, ran=False))
            if entry.task:
                entry.task.cancel()
        elif entry.supervisor and not stop.only_if_waiting:
            entry.stop = stop
            entry.supervisor.send(
                StopMessage(
                    halt=key, outcome=stop.outcome.value, signal=int(stop.signal), grace=stop.grace, target=stop.target
                )
            )

    def change_limit(self, key: MemberKey, change: LimitChange) -> None:
        if entry := self._entries.get(key):
            entry.limit = change
            if entry.supervisor:
                entry.supervisor.send(LimitMessage(limit_for=key, limit=_seconds(change)))

    def send_signal(self, key: MemberKey, request: SignalRequest) -> None:
        if (entry := self._entries.get(key)) and entry.supervisor:
            entry.supervisor.send(SignalMessage(signal_for=key, signal=int(request.signal), target=request.target))

    async def start_process(
        self, key: MemberKey, command: tuple[bytes, ...], stdin: int, *, replaces_command: bool = False
    ) -> None:
        """Start a further command in a member, as its own was started. It waits for a member that is about to start.

        With `replaces_command`, the member's own command is killed, and the member ends when the new one does.
        """
        message = StartMessage(start_in=key, command=tuple(command), replaces_command=replaces_command, stdin=-1)
        while (entry := self._entries.get(key)) and not entry.start and not entry.result:
            await asyncio.sleep(0.01)
        if entry and entry.supervisor:
            with suppress(ConnectionError):
                return await entry.supervisor.send_with_descriptor(message, stdin)
        raise DuettoError(f"job {key[0]} is not running on this node")

    def acknowledge(self, key: MemberKey) -> None:
        if (entry := self._entries.get(key)) and entry.result:
            del self._entries[key]
            self._unreported.pop(key, None)
            self._failed_checks.pop(key, None)
            self._progressed.discard(key)
            self._spool.forget(key)

    async def wait_for_change(self, seconds: float) -> None:
        """Return when there is a result or a progress report to take.

        A report costs the service more than a short job does, so results gather while many jobs wait behind them.
        """
        if not self._unreported and not self._progressed:
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        queues = (self._entries[key].queue for key in self._unreported)
        if self._unreported and all(queue and self._queue_lengths[queue] >= _ENOUGH_WAITING for queue in queues):
            await asyncio.sleep(_GATHER_SECONDS)

    def take_results(self) -> dict[MemberKey, AttemptResult]:
        """Each result is given once, and again after each adoption until it is acknowledged."""
        results, self._unreported = self._unreported, {}
        return results

    def take_progress(self) -> dict[MemberKey, ProgressReport]:
        """Each report is given once, and again after each adoption. A member's last is ready with its result."""
        keys, self._progressed, now = self._progressed, set(), time.time()
        return {
            key: ProgressReport(key[0], key[1], latest[0], max(0.0, now - latest[1]))
            for key in keys
            if (latest := self._entries[key].progress)
        }

    def take_usage(self) -> dict[MemberKey, UsageReport]:
        """The running members that have been measured since the last call."""
        keys, self._measured = self._measured, set()
        return {
            key: UsageReport(key[0], key[1], *entry.usage, entry.gpu_utilization)
            for key in keys
            if (entry := self._entries[key]).usage
        }

    def close(self) -> None:
        """Leaves the jobs running, for the next executor to adopt."""
        for entry in self._entries.values():
            if entry.supervisor:
                entry.supervisor.disconnect()
            if entry.task:
                entry.task.cancel()
        if self._background:
            self._background.cancel()
        self._pool.dismiss_idle(0)
        self._launcher.close()
        self._spool.close()

    def _add(self, key: MemberKey) -> _Entry:
        entry = self._entries[key] = _Entry()
        return entry

    async def _recover(self) -> None:
        for key, supervisor in (await self._pool.find_busy()).items():
            entry = self._add(key)
            start = self._spool.read_record(key)[0] or StartRecord(key=key, supervisor="", lane=key[:2], cpus={})
            entry.supervisor, entry.start = supervisor, start
            entry.task = asyncio.create_task(self._follow_adopted(entry, start, supervisor))
        for key in set(self._spool.recorded()) - set(self._entries):
            if ending := await self._recorded_end(key):
                entry = self._add(key)
                entry.start = self._spool.read_record(key)[0]
                if self._settings.check_after:
                    entry.task = asyncio.create_task(self._check_and_finish(key, entry, ending))
                else:
                    await self._check_and_finish(key, entry, ending)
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

    async def _run(self, member: Member, entry: _Entry, prepare: Preparation | None) -> None:
        key, node = member.key, member.launch.shares[member.rank].node
        try:
            if not await self._passes_check(member, entry):
                ending = ExitRecord(outcome="lost", reason=f"node {node} failed its check", ran=False)
            else:
                ending = await self._start_and_wait(await prepare(member) if prepare else member, entry)
        except AccountRefused as error:
            ending = ExitRecord(outcome="failed", reason=f"no job may run as this user on node {node}: {error}")
        except DuettoError as error:
            ending = ExitRecord(outcome="failed", reason=str(error))
        except Exception as error:  # The scheduler must hear of this attempt, whatever went wrong.
            cause = error if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            ending = ExitRecord(outcome="lost", reason=f"could not start: {cause}", node_fault=True)
        await self._check_and_finish(key, entry, ending)

    async def _passes_check(self, member: Member, entry: _Entry) -> bool:
        """A job that was sent ahead does not start on a node that is about to be drained."""
        node = member.launch.shares[member.rank].node
        entry.failed_checks += [failure for failure in self._failed_checks.values() if failure[0] == node][:1]
        if self._settings.check_before and not entry.failed_checks:
            await self._check(member.key, entry, self._settings.check_before, "before", self._specs.describe(member))
        return not entry.failed_checks

    async def _check(
        self, key: MemberKey, entry: _Entry, command: tuple[str, ...], when: str, variables: dict[str, str]
    ) -> None:
        if problem := await run_check(command, when, variables, self._settings.check_limit):
            self._failed_checks[key] = variables["DUETTO_NODE"], problem
            entry.failed_checks.append(self._failed_checks[key])

    async def _start_and_wait(self, member: Member, entry: _Entry) -> ExitRecord:
        for _ in range(_SUPERVISOR_TRIES):
            supervisor = await self._take_supervisor(member.launch.user)
            cpus: dict[int, int] = {}
            try:
                spec = self._specs.build(member, supervisor)
                self._cpu_load.update(cpus := spec["claim"]["cpus"])
                await self._send(spec, member, entry, supervisor)
            except BaseException:
                self._cpu_load.subtract(cpus)
                self._pool.give_back(supervisor)
                self._remove_cgroup(member.key)
                raise
            if ending := await self._outcome(entry, spec["claim"], supervisor):
                return ending
            entry.start = None
            if entry.stop:
                return ExitRecord(outcome=entry.stop.outcome, ran=False)
        raise OSError("its supervisors keep dying")

    async def _take_supervisor(self, owner: str) -> SupervisorConnection:
        """Waits while the disk is full."""
        user = owner if self._settings.run_as == "submitter" else ""
        if self._settings.run_as == "submitter" and not owner:
            raise AccountRefused("the job has no owner")
        while True:
            try:
                return await self._pool.take(user, self._job_folders(user))
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
            await asyncio.sleep(1)

    def _job_folders(self, user: str) -> Path:
        return Path(self._settings.job_folders) if user else self._spool.job_folders

    async def _send(self, spec: ProcessSpec, member: Member, entry: _Entry, supervisor: SupervisorConnection) -> None:
        if spec["cgroup"]:
            await cgroups.confine(spec["cgroup"], self._specs.confinement(member, spec), self._launcher)
        if entry.limit:
            spec["limit"] = _seconds(entry.limit)
        supervisor.send(spec)
        entry.supervisor, entry.start = supervisor, spec["claim"]

    async def _follow_adopted(self, entry: _Entry, start: StartRecord, supervisor: SupervisorConnection) -> None:
        async def follow() -> None:
            self._cpu_load.update(start["cpus"])
            if cgroup := self._specs.cgroup(start["key"]):
                cgroups.restore_cpu_limits(cgroup, start.get("millicpus", 0), start["cpus"])
            ending = await self._outcome(entry, start, supervisor)
            await self._check_and_finish(
                start["key"], entry, ending or ExitRecord(outcome="lost", reason="its supervisor was killed")
            )

        await self._in_turn(start["lane"], start["key"][2], follow)

    async def _outcome(self, entry: _Entry, start: StartRecord, supervisor: SupervisorConnection) -> ExitRecord | None:
        """Wait for the end, and free its CPUs. Returns None if the supervisor died before it started anything."""
        key = start["key"]
        try:
            while "outcome" not in (message := await supervisor.receive()):
                self._note_progress(key, entry, message["progress"])
                if message["usage"] != entry.usage or entry.gpu_readings:
                    entry.usage = message["usage"]
                    self._measured.add(key)
        except SupervisorGone:
            return await self._recorded_end(key)
        finally:
            entry.supervisor = None
            self._cpu_load.subtract(start["cpus"])
        self._pool.give_back(supervisor)
        ending: ExitRecord = message
        return ending

    async def _recorded_end(self, key: MemberKey) -> ExitRecord | None:
        """How a member ended that has no supervisor any more. Whatever processes it left are killed first."""
        start, ending = self._spool.read_record(key)
        if start and not ending:
            if cgroup := self._specs.cgroup(key):
                await cgroups.kill(cgroup)
            while await asyncio.to_thread(_kill_marked, marker(self._spool, key)):
                await asyncio.sleep(0.02)
            cause = "its supervisor was killed" if self._spool.is_complete else "its node restarted"
            return ExitRecord(outcome="lost", reason=cause)
        return ending

    async def _check_and_finish(self, key: MemberKey, entry: _Entry, ending: ExitRecord) -> None:
        if entry.start:
            self._remove_cgroup(key)
            if self._settings.check_after and "variables" in entry.start:
                await self._check(key, entry, self._settings.check_after, "after", entry.start["variables"])
        self._finish(key, entry, ending)

    def _remove_cgroup(self, key: MemberKey) -> None:
        if cgroup := self._specs.cgroup(key):
            cgroups.remove(cgroup)

    def _finish(self, key: MemberKey, entry: _Entry, ending: ExitRecord) -> None:
        fields: dict[str, Any] = {**ending, "outcome": Outcome(ending["outcome"])}
        self._note_progress(key, entry, fields.pop("progress", None))
        if entry.usage and "cpu_seconds" not in fields:  # Its supervisor was killed.
            fields["cpu_seconds"], fields["peak_memory"] = entry.usage
        entry.result = self._unreported[key] = AttemptResult(
            key[0], key[1], **fields, gpu_utilization=entry.gpu_utilization, failed_checks=tuple(entry.failed_checks)
        )
        self._measured.discard(key)
        self._changed.set()

    def _note_progress(self, key: MemberKey, entry: _Entry, progress: tuple[float, float] | None) -> None:
        if progress and progress != entry.progress:
            entry.progress = progress
            self._progressed.add(key)
            self._changed.set()

    async def _maintain(self) -> None:
        with suppress(OSError):  # The first job will report it.
            self._launcher.start()
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            self._pool.dismiss_idle()
            await self._sample_gpus()

    async def _sample_gpus(self) -> None:
        running = [entry for entry in self._entries.values() if entry.supervisor]
        held = [(entry, uuid) for entry in running if entry.start for uuid in entry.start.get("gpus", ())]
        busy = await asyncio.to_thread(gpus.utilization, {uuid for _, uuid in held}) if held else {}
        for entry, uuid in held:
            if uuid in busy:
                entry.gpu_total += busy[uuid]
                entry.gpu_readings += 1


def _seconds(change: LimitChange) -> float | None:
    return None if change.limit is None else float(change.limit)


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
