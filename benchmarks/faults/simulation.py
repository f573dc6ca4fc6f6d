"""One seeded run: users, the scheduler and the machines take turns at random, and faults happen in between."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random

from msgspec import structs

from benchmarks.faults.checker import BrokenPromiseError, Checker, require
from benchmarks.faults.machines import SimulatedConnection, SimulatedMachine
from benchmarks.faults.stopping import RandomStops
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.actors.worker.manager import WorkerManager
from duetto.actors.worker.worker import WorkerBatch, WorkerReply
from duetto.platform.api.errors import ExhaustedError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.core import Core
from duetto.platform.core.rules import LIVE_RULES, Prefetch, Resume
from duetto.platform.errors import InputError
from duetto.platform.launch.messages import AttemptResult, NodeSettings
from duetto.platform.store.database import Statement
from duetto.platform.store.store import Store
from duetto.platform.topology import DeviceGroup, Node
from duetto.policies.heuristics.greedy import Fifo, Sjf
from duetto.policies.heuristics.planner import Planner

_STEPS = 500
_MOST_FINAL_ROUNDS = 2000


class Crash(BaseException):
    """`kill -9` of the scheduler: all that is not on the disk is gone."""


class FaultyStore(Store):
    simulation: "FaultSimulation"

    def commit(self, requested: Sequence[Statement] = ()) -> None:
        if self._journal or requested:
            self.simulation.maybe_crash("before a commit")
            if self.simulation.disk_is_full:
                raise ExhaustedError("the disk is full")
            super().commit(requested)
            self.simulation.maybe_crash("after a commit")


class FaultSimulation:
    def __init__(self, seed: int, folder: Path) -> None:
        self.chance = chance = Random(seed)
        self.faults: Counter[str] = Counter()
        self.disk_is_full = self._faults_are_over = False
        self._now = 1e9
        self._path = folder / "queue.db"
        Store(self._path).close()
        self.checker = Checker(self._path)
        gpus = (DeviceGroup("gpu", "g", 2),)
        names = "abc"[: chance.randint(1, 3)]
        self._machines = [SimulatedMachine(Node(name, cpus=2, devices=gpus), self.checker.started) for name in names]
        self.checker.machines = self._machines
        self._policy = chance.choice([Fifo, Sjf, Planner, *[partial(RandomStops, chance)] * 3])
        self._alike = chance.random() < 0.4  # Identical short jobs, which go to workers' prefetch queues.
        self._requests: dict[str, pb.JobSpec] = {}
        self._delayed: list[tuple[SimulatedMachine, int, WorkerBatch]] = []
        self._scheduler: Scheduler | None = None

    def run(self) -> None:
        actions = {
            self._submit: 10,
            self._change_job: 3,
            self._drain_or_resume: 0.5,
            self._flush: 20,
            self._connect: 12,
            self._send: 20,
            self._run_processes: 20,
            self._collect: 20,
            self._inject_fault: 1.5,
        }
        for action in self.chance.choices(list(actions), list(actions.values()), k=_STEPS):
            self._now += self.chance.choice([0.001, 0.01, 0.01, 0.3])
            try:
                self._scheduler = self._scheduler or self._start()
                action(self._scheduler, self.chance.choice(self._machines))
            except Crash:
                self._scheduler = None
                self._store.close()
                self.checker.check_nothing_is_lost()
        self._run_without_faults()

    def close(self) -> None:
        self.checker.close()
        self._store.close()

    def maybe_crash(self, when: str) -> None:
        if not self._faults_are_over and self.chance.random() < 0.01:
            self.faults[f"scheduler killed {when}"] += 1
            raise Crash

    def _start(self) -> Scheduler:
        self._store = FaultyStore(self._path)
        self._store.simulation = self
        self._connections: dict[str, SimulatedConnection] = {}
        self._results: list[AttemptResult] = []
        self._workers = WorkerManager(self._path.parent, "", None, NodeSettings(), self, {})
        core = Core(self._policy(), structs.replace(LIVE_RULES, lanes=Prefetch(depth=3), resume=Resume()))
        scheduler = Scheduler(self._store, core, self._workers, lambda: self._now)
        self.progressed = scheduler.progressed
        self.node_up, self.node_down = scheduler.node_up, scheduler.node_down
        scheduler.recover()
        self.checker.check_stops_are_remembered(scheduler.core)
        return scheduler

    def ended(self, results: list[AttemptResult]) -> None:
        assert self._scheduler
        self._results += [result for result in results if result.ran]
        self._scheduler.ended(results)

    def _submit(self, scheduler: Scheduler, _: SimulatedMachine) -> None:
        """A new job, or a repeat: the reply to the first try may never have arrived."""
        chance = self.chance
        key = chance.choice(list(self._requests)) if self._requests and chance.random() < 0.3 else f"at {self._now}"
        spec = self._requests[key] = self._requests.get(key) or self._new_job(key)
        with suppress(ExhaustedError, InputError):
            job = scheduler.submit("ann" if self._alike else f"user {len(key) % 2}", [spec], pb.Context(), key).ids[0]
            if chance.random() < 0.15:
                self.faults["reply lost"] += 1
            else:
                self.checker.acknowledged(key, job)

    def _new_job(self, key: str) -> pb.JobSpec:
        chance = self.chance
        spec = pb.JobSpec(command=[b"work"], name=key.encode(), retries=chance.choice([0, 0, 2]), retry_delay=0.1)
        spec.resources.gpus = 1 if self._alike else chance.choice([0, 1, 2])
        spec.resumable = chance.random() < 0.6
        if chance.random() < 0.2:
            spec.array.MergeFrom(pb.Array(ranges=[pb.IndexRange(last=5)], throttle=chance.choice([0, 2])))
        if self.checker.ids and chance.random() < 0.15:
            spec.after.add(job=chance.choice(list(self.checker.ids.values())), on=chance.choice([0, 0, 1, 2]))
        if not self._alike:
            spec.resources.nodes = chance.choice([1, 1, 1, 2])
            spec.priority, spec.preemptible = chance.choice([0, 0, 5]), chance.random() < 0.4
        return spec

    def _change_job(self, scheduler: Scheduler, _: SimulatedMachine) -> None:
        scheduler.try_commit()
        if not (unfinished := self.checker.unfinished()):
            return
        (job,) = scheduler.queries.summaries([self.chance.choice(unfinished)]).values()
        change = self.chance.choice(["cancel", "cancel", f"hold of {job.id}", "release", "priority"])
        up_to_date = not scheduler.blocked
        if change == "cancel":
            scheduler.cancel(job, "cancelled")
        elif change == "priority":
            scheduler.set_priority(job.id, self.chance.choice([0, 5]))
        elif change == "release":
            self._release(scheduler, job.id)
        else:
            scheduler.hold(job.id, True)
        scheduler.flush()
        if up_to_date and not scheduler.blocked and change not in ("priority", "release"):
            self.checker.forbid_new_attempts(job.id, change)

    def _release(self, scheduler: Scheduler, job: int) -> None:
        self.checker.last_allowed = {
            key: last for key, last in self.checker.last_allowed.items() if key[1] != f"hold of {job}"
        }
        scheduler.hold(job, False)

    def _drain_or_resume(self, scheduler: Scheduler, machine: SimulatedMachine) -> None:
        if (name := machine.node.name) in scheduler.nodes:
            scheduler.drain(name, "") if self.chance.random() < 0.4 else scheduler.resume(name)

    def _flush(self, scheduler: Scheduler, _: SimulatedMachine) -> None:
        scheduler.flush()

    def _connect(self, _: Scheduler, machine: SimulatedMachine) -> None:
        """One step of three: open a session, say what is expected there, and hear what never started."""
        connection = self._live_connection(machine)
        if connection is None:
            self._connections[machine.node.name] = SimulatedConnection(machine)
        elif connection.expected is None:
            try:
                self._workers.expected_on(connection.nodes).send(None)
            except StopIteration as done:
                connection.expected = done.value
            except RuntimeError:  # It tried to sleep until a loss has been stored.
                pass
        elif not connection.connected:
            connection.connected = True
            if not machine.has_records:
                self.checker.may_be_lost |= {key[:2] for key in connection.expected}
            self._workers.connected(connection, machine.adopt(connection.expected))

    def _live_connection(self, machine: SimulatedMachine) -> SimulatedConnection | None:
        connection = self._connections.get(machine.node.name)
        if connection and connection.session != machine.session:
            self._cut(machine)
        return self._connections.get(machine.node.name)

    def _cut(self, machine: SimulatedMachine) -> None:
        if connection := self._connections.pop(machine.node.name, None):
            self._workers.disconnected(connection)

    def _send(self, _: Scheduler, machine: SimulatedMachine) -> None:
        if (
            (connection := self._live_connection(machine))
            and connection.connected
            and any(batch := connection.take_batch())
        ):
            fault = self._fault(0.15, "orders lost", "orders delayed", "orders repeated")
            if fault == "orders delayed":
                self._delayed.append((machine, connection.session, batch))
            for _repeat in range({"": 1, "orders repeated": 2}.get(fault, 0)):
                machine.apply(connection.session, batch)
            if fault in ("orders lost", "orders delayed"):
                self._cut(machine)
        if self._delayed and self.chance.random() < 0.2:
            late, session, batch = self._delayed.pop(self.chance.randrange(len(self._delayed)))
            late.apply(session, batch)

    def _run_processes(self, _: Scheduler, machine: SimulatedMachine) -> None:
        machine.start_what_can()
        if (self._faults_are_over or self.chance.random() < 0.6) and (result := machine.end_one(self.chance)):
            self.checker.ended(result)

    def _collect(self, scheduler: Scheduler, machine: SimulatedMachine) -> None:
        if (connection := self._live_connection(machine)) and connection.connected:
            connection.replies += machine.unreported.items()
            machine.unreported = {}
            fault = connection.replies and self._fault(0.2, "results lost", "results reordered", "results repeated")
            if fault == "results lost":
                self._cut(machine)
                return
            arrived, connection.replies = connection.replies, []
            if fault == "results reordered":
                self.chance.shuffle(arrived)
                arrived, connection.replies = arrived[1:], arrived[:1]
            self._workers.reported(WorkerReply(machine.progress(self.chance), dict(arrived)))
            if fault == "results repeated" and self._results:
                scheduler.ended([self.chance.choice(self._results)])

    def _inject_fault(self, scheduler: Scheduler, machine: SimulatedMachine) -> None:
        kinds = "scheduler killed", "worker killed", "node rebooted", "node cut off and given up", "disk filled"
        fault = "" if self.disk_is_full else self._fault(1, *kinds)
        self.disk_is_full = fault == "disk filled"
        if fault == "scheduler killed":
            raise Crash
        if fault == "worker killed":
            machine.kill_worker()
        elif fault == "node rebooted":
            machine.reboot()
        elif fault == "node cut off and given up":
            self._cut(machine)
            self.checker.may_be_lost |= {key[:2] for key in self._workers._members[machine.node.name]}
            self._workers._give_up(machine.node.name, "out of reach")

    def _fault(self, probability: float, *kinds: str) -> str:
        if self._faults_are_over or self.chance.random() >= probability:
            return ""
        fault = self.chance.choice(kinds)
        self.faults[fault] += 1
        return fault

    def _run_without_faults(self) -> None:
        """With the faults over, every job must end, and nothing may be left anywhere."""
        self._faults_are_over, self.disk_is_full = True, False
        scheduler = self._scheduler = self._scheduler or self._start()
        scheduler.flush()
        for job in self.checker.unfinished():
            self._release(scheduler, job)
        idle_rounds = 0
        for _ in range(_MOST_FINAL_ROUNDS):
            self._now += 0.1
            for machine in self._machines:
                if scheduler.closed.get(machine.node.name, ("",))[0]:
                    scheduler.resume(machine.node.name)
                for action in (self._connect, self._flush, self._send, self._run_processes, self._collect):
                    action(scheduler, machine)
            idle_rounds = 0 if self.checker.unfinished() else idle_rounds + 1
            if idle_rounds > 5:
                break
        require(not self.checker.unfinished(), f"jobs {self.checker.unfinished()} never ended")
        require(not any(machine.entries for machine in self._machines), "a machine still holds an attempt")
        require(not scheduler.underway() and not scheduler.core.pending, "the scheduler still remembers a job")
        self.checker.check_the_end()
        self.faults["job stopped by the policy"] += self.checker.stops()


def run_seed(seed: int) -> Counter[str]:
    """Returns how often each fault happened. A broken promise, or any other failure, names the seed."""
    with tempfile.TemporaryDirectory() as folder:
        simulation = FaultSimulation(seed, Path(folder))
        try:
            simulation.run()
        except Exception as error:
            again = f"python -m benchmarks.faults --seed {seed}"
            raise BrokenPromiseError(f"seed {seed}: {error!r}; to see it again: {again}") from error
        finally:
            simulation.close()
    return simulation.faults
