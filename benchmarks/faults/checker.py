"""Compares what users were told and what machines did with what is on the disk, through a connection of its own."""

import sqlite3
from pathlib import Path

from benchmarks.faults.machines import SimulatedMachine
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.core import Core
from duetto.platform.core.jobs import Outcome
from duetto.platform.launch.messages import AttemptResult, Member
from duetto.platform.launch.protocol import MemberKey

_SATISFIED = {
    pb.Dependency.SUCCESS: {pb.SUCCEEDED},
    pb.Dependency.FAILURE: {pb.FAILED, pb.CANCELLED, pb.TIMED_OUT},
    pb.Dependency.ANY: {pb.SUCCEEDED, pb.FAILED, pb.CANCELLED, pb.TIMED_OUT},
}


class BrokenPromiseError(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise BrokenPromiseError(complaint)


class Checker:
    def __init__(self, store: Path) -> None:
        self._disk = sqlite3.connect(store)
        self.ids: dict[str, int] = {}  # by idempotency key, as acknowledged
        self.may_be_lost: set[tuple[int, int]] = set()  # attempts that may be recorded as lost
        self.last_allowed: dict[tuple[int, str], int] = {}  # the last attempt allowed, after a hold or a cancel
        self.machines: list[SimulatedMachine] = []
        self._started: set[MemberKey] = set()
        self._outcomes: dict[tuple[int, int], set[Outcome]] = {}
        self._final: dict[int, int] = {}

    def close(self) -> None:
        self._disk.close()

    def acknowledged(self, key: str, job: int) -> None:
        require(self.ids.setdefault(key, job) == job, f"key {key} made jobs {self.ids[key]} and {job}")
        require(list(self.ids.values()).count(job) == 1, f"id {job} was given twice")
        self.check_nothing_is_lost()

    def forbid_new_attempts(self, job: int, why: str) -> None:
        for each, last in self._read(
            "SELECT id, (SELECT coalesce(max(number), 0) FROM attempts WHERE job = id) FROM jobs"
            " WHERE (id = ?1 OR parent = ?1) AND ended IS NULL",
            job,
        ):
            self.last_allowed.setdefault((each, why), last)

    def started(self, machine: SimulatedMachine, member: Member) -> None:
        job, attempt, _ = member.key
        require(member.key not in self._started, f"attempt {attempt} of job {job} ran twice")
        self._started.add(member.key)
        outcomes = dict(self._read("SELECT number, outcome FROM attempts WHERE job = ?", job))
        require(attempt in outcomes, f"attempt {attempt} of job {job} ran with no record")
        [(array, stored)] = self._read(
            "SELECT p.id, p.spec FROM jobs j JOIN jobs p ON p.id = coalesce(j.parent, j.id) WHERE j.id = ?", job
        )
        spec = pb.JobSpec.FromString(stored)
        earlier = [outcomes.get(number) for number in range(1, attempt)]
        allowed = {"failed", "lost", "preempted", *["stopped"] * spec.resumable}
        require(set(earlier) <= allowed, f"job {job} ran again after {earlier}")
        require(earlier.count("failed") + earlier.count("lost") <= spec.retries, f"job {job} had more than its retries")
        for other in (other.key for each in self.machines for other in each.running()):
            if other[0] == job and other[1] != attempt:
                require(other[:2] in self.may_be_lost, f"attempts {other[1]} and {attempt} of job {job} ran at once")
        for why in ("cancel", f"hold of {job}", f"hold of {array}"):
            require(attempt <= self.last_allowed.get((job, why), attempt), f"job {job} started after a {why}")
        for dependency in spec.after:
            [(state,)] = self._read("SELECT state FROM jobs WHERE id = ?", dependency.job)
            require(state in _SATISFIED[dependency.on], f"job {job} did not wait for job {dependency.job}")
        if spec.array.throttle:
            tasks = self._read(
                "SELECT 1 FROM attempts a JOIN jobs ON id = job WHERE parent = ? AND a.ended IS NULL", array
            )
            require(len(tasks) <= spec.array.throttle, f"array {array} broke its throttle")
        together = [*machine.running(), member]
        gpus = [gpu for other in together for gpu in other.launch.shares[other.rank].gpus]
        require(len(gpus) == len(set(gpus)), f"job {job} shares a GPU of {machine.node.name}")
        cpus = sum(other.launch.request.millicpus for other in together) / 1000
        require(cpus <= machine.node.cpus, f"job {job} overfills {machine.node.name}")

    def ended(self, result: AttemptResult) -> None:
        self._outcomes.setdefault((result.job, result.attempt), set()).add(result.outcome)

    def check_nothing_is_lost(self) -> None:
        rows = {job: (name, state) for job, name, state in self._read("SELECT id, name, state FROM jobs")}
        for key, job in self.ids.items():
            require(job in rows and rows[job][0] == key.encode(), f"job {job} was acknowledged, and is lost")
        for job, (_, state) in rows.items():
            require(self._final.get(job, state) == state, f"job {job} left its final state")
            if state > pb.RUNNING:
                self._final[job] = state

    def check_stops_are_remembered(self, core: Core) -> None:
        """Call it after a restart."""
        for job, stops in self._read("SELECT id, stops FROM jobs WHERE ended IS NULL AND stops"):
            known = core.progress(job)
            require(known is None or known.stops, f"the {stops} stop(s) of job {job} were forgotten")

    def stops(self) -> int:
        return self._read("SELECT count(*) FROM attempts WHERE outcome = 'stopped'")[0][0]

    def unfinished(self) -> list[int]:
        return [job for (job,) in self._read("SELECT id FROM jobs WHERE ended IS NULL")]

    def check_the_end(self) -> None:
        self.check_nothing_is_lost()
        names = [name for (name,) in self._read("SELECT name FROM jobs WHERE parent IS NULL")]
        require(len(names) == len(set(names)), "one submission made two jobs")
        recorded = {(job, number): how for job, number, how in self._read("SELECT job, number, outcome FROM attempts")}
        require({key[:2] for key in self._started} <= recorded.keys(), "the record of an attempt that ran is gone")
        for (job, attempt), outcome in recorded.items():
            real = self._outcomes.get((job, attempt), set())
            truthful = {
                "succeeded": real == {Outcome.SUCCEEDED},
                "failed": Outcome.FAILED in real,
                "lost": (job, attempt) in self.may_be_lost,
            }
            require(truthful.get(outcome, outcome), f"attempt {attempt} of job {job} was {real}, not {outcome!r}")
        for job, stored in self._read(
            "SELECT j.id, p.spec FROM jobs j JOIN jobs p ON p.id = coalesce(j.parent, j.id)"
            " WHERE j.state = ? AND j.tasks = 0",
            pb.FAILED,
        ):
            failures = sum(key[0] == job and outcome in ("failed", "lost") for key, outcome in recorded.items())
            require(failures > pb.JobSpec.FromString(stored).retries, f"job {job} failed with retries left")
        for job, why in self.last_allowed:
            require(why != "cancel" or self._final[job] == pb.CANCELLED, f"job {job} outlived its cancellation")
        counts = self._read("SELECT state, count(*) FROM jobs WHERE tasks = 0 GROUP BY state")
        require(counts == self._read("SELECT * FROM state_counts WHERE jobs != 0"), "the counts by state are wrong")

    def _read(self, sql: str, *parameters: object) -> list[tuple]:
        return self._disk.execute(sql, parameters).fetchall()
