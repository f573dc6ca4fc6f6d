"""Machines that keep the worker's contract, and the unreliable connections to them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from types import SimpleNamespace

from duetto.actors.worker.worker import WorkerBatch
from duetto.platform.core.jobs import Outcome
from duetto.platform.launch.messages import AttemptResult, Member, ProgressReport, StopRequest
from duetto.platform.launch.protocol import MemberKey
from duetto.platform.topology import Node


@dataclass
class MemberState:
    member: Member | None
    running: bool = False
    stop: StopRequest | None = None
    result: AttemptResult | None = None


@dataclass
class SimulatedMachine:
    node: Node
    on_start: Callable[["SimulatedMachine", Member], None]
    session: int = 0
    entries: dict[MemberKey, MemberState] = field(default_factory=dict)
    unreported: dict[MemberKey, AttemptResult] = field(default_factory=dict)
    has_records: bool = True

    def running(self) -> list[Member]:
        return [entry.member for entry in self.entries.values() if entry.running and entry.member]

    def adopt(self, expected: list[MemberKey]) -> list[MemberKey]:
        if not self.has_records:
            for key in expected:
                self.entries.setdefault(key, MemberState(None, result=AttemptResult(*key[:2], Outcome.LOST)))
            self.has_records = True
        self.drop_unexpected(expected)
        self.unreported = {key: entry.result for key, entry in self.entries.items() if entry.result}
        return [key for key in expected if key not in self.entries]

    def drop_unexpected(self, expected: list[MemberKey]) -> None:
        self.entries = {key: entry for key, entry in self.entries.items() if key in expected}

    def apply(self, session: int, batch: WorkerBatch) -> None:
        if session != self.session:
            return
        for key in batch.acknowledged:
            if key in self.entries and self.entries[key].result:
                del self.entries[key]
                self.unreported.pop(key, None)
        for member in batch.launches:
            self.entries.setdefault(member.key, MemberState(member))
        for key, stop in batch.stops:
            entry = self.entries.get(key)
            if entry and not entry.result and not entry.running:
                self._finish(key, AttemptResult(*key[:2], stop.outcome, ran=False))
            elif entry and not stop.only_if_waiting:
                entry.stop = stop

    def start_what_can(self) -> None:
        busy = {member.prefetch_queue for member in self.running()}
        for entry in self.entries.values():
            if entry.member and not entry.running and not entry.result and entry.member.prefetch_queue not in busy:
                self.on_start(self, entry.member)
                entry.running = True
                busy.add(entry.member.prefetch_queue)

    def end_one(self, chance: Random) -> AttemptResult | None:
        if not (running := self.running()):
            return None
        key = chance.choice(running).key
        outcome, exit_code = (Outcome.FAILED, 1) if chance.random() < 0.2 else (Outcome.SUCCEEDED, 0)
        if (stop := self.entries[key].stop) and chance.random() < 0.8:
            outcome, exit_code = stop.outcome, 143
        return self._finish(
            key, AttemptResult(*key[:2], outcome, exit_code, seconds=0.01, killed=chance.random() < 0.1)
        )

    def progress(self, chance: Random) -> dict[MemberKey, ProgressReport]:
        """The reports rise and fall at random."""
        return {member.key: ProgressReport(*member.key[:2], chance.random()) for member in self.running()}

    def kill_worker(self) -> None:
        """Its processes and their records live on; what waited in its memory does not."""
        self.session += 1
        self.entries = {key: entry for key, entry in self.entries.items() if entry.running or entry.result}

    def reboot(self) -> None:
        self.session += 1
        self.entries, self.unreported, self.has_records = {}, {}, False

    def _finish(self, key: MemberKey, result: AttemptResult) -> AttemptResult:
        self.entries[key].running = False
        self.entries[key].result = self.unreported[key] = result
        return result


class SimulatedConnection:
    """Stands in for the worker manager's connection to one worker."""

    def __init__(self, machine: SimulatedMachine) -> None:
        machine.session += 1
        self.machine, self.session = machine, machine.session
        self.nodes, self.host, self.problem = [machine.node], SimpleNamespace(address=machine.node.name), "cut off"
        self.expected: list[MemberKey] | None = None  # while it connects
        self.connected = False
        self.replies: list[tuple[MemberKey, AttemptResult]] = []  # on their way to the scheduler
        self._batch = WorkerBatch([], [], [])

    def launch(self, member: Member) -> None:
        self._batch.launches.append(member)

    def stop(self, key: MemberKey, stop: StopRequest) -> None:
        self._drop_stop(key)
        self._batch.stops.append((key, stop))

    def acknowledge(self, key: MemberKey) -> None:
        self._batch.acknowledged.append(key)
        self._drop_stop(key)

    def take_batch(self) -> WorkerBatch:
        batch, self._batch = self._batch, WorkerBatch([], [], [])
        return batch

    def _drop_stop(self, key: MemberKey) -> None:
        self._batch.stops[:] = [(other, stop) for other, stop in self._batch.stops if other != key]
