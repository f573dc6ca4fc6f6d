"""Drives a core as a service would, keeps its own books from the commands alone, and checks every step against them."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from msgspec import structs

from duetto.platform.core import events as ev
from duetto.platform.core.core import Core
from duetto.platform.core.jobs import Dependency, Job, JobState, Outcome, Request, Run, worst_state
from duetto.platform.core.progress import JobHistory
from duetto.platform.core.rules import Rules
from duetto.platform.formats.documents import validate
from duetto.platform.topology import Node
from duetto.policies.heuristics.greedy import Fifo

GIB = 1024**3


def node(name="n", cpus=4, gpus=0, model="v100", gpu_memory=None, speed=1, devices=(), **more):
    group = [{"kind": "gpu", "model": model, "count": gpus, "memory": gpu_memory, "speed": speed}] if gpus else []
    return validate(dict(name=name, cpus=cpus, devices=[*group, *devices], **more), Node, "test")


def job(number, submitted=0.0, cpus=1, gpus=0, after=(), **fields):
    shape = {name: fields.pop(name) for name in Request.__struct_fields__ if name in fields}
    request = Request(millicpus=round(cpus * 1000), milligpus=round(gpus * 1000), **shape)
    after = tuple(Dependency(*each) if isinstance(each, tuple) else Dependency(each) for each in after)
    return Job(number, request, submitted, after=after, **fields)


@dataclass
class Record:
    job: Job
    state: JobState = JobState.PENDING
    detail: str = ""
    attempts: int = 0
    failures: int = 0
    not_before: float = 0.0
    run: Run | None = None
    prefetch_queue: tuple | None = None
    stopping: Outcome | None = None
    recalled: bool = False
    cancelled: bool = False
    history: JobHistory | None = None
    stop_reason: str = ""
    has_begun: bool = False

    @property
    def ended(self):
        return self.state not in (JobState.PENDING, JobState.RUNNING)


class Rig:
    def __init__(self, *nodes, policy=Fifo, **rules):
        self.rules = validate(rules, Rules, "test")
        self.make_policy = policy
        self.core = Core(policy(), self.rules)
        self.now = 0.0
        self.nodes, self.away, self.drained = {}, set(), {}
        self.records = {}
        self.last_id = 0
        self.log = []
        self._failures_kept = {}
        self._reopened = set()  # jobs that have been reopened or changed so that an earlier check may no longer hold
        self._over_quota = set()  # jobs that ran when the quotas were changed
        self.send(*(ev.NodeJoined(0.0, each) for each in nodes))

    def submit(self, decide=True, **fields):
        new = job(self.last_id + 1, self.now, **fields)
        new.limit = self.rules.limits.time_limit(new.limit)
        self.core.check(new, self.settled(new))
        self.last_id += 1 + new.tasks
        self.records[new.id] = Record(new)
        self.send(ev.Submitted(self.now, new, self.settled(new)), decide=decide)
        return new.id

    def change(self, number, **fields):
        """Takes the fields of a job or of its request."""
        former = self.core.job(number) or job(number)
        shape = {name: fields.pop(name) for name in Request.__struct_fields__ if name in fields}
        new = structs.replace(former, request=structs.replace(former.request, **shape), **fields)
        self.core.check_change(new, self.settled(new))
        return self.send(ev.Changed(self.now, new, self.settled(new)))

    def change_rules(self, **rules):
        """The rules that are not named stay as they are."""
        given = validate(rules, Rules, "test")
        new = structs.replace(self.rules, **{name: getattr(given, name) for name in rules})
        self.core.check_rules(new)
        return self.send(ev.RulesChanged(self.now, new))

    def reopen(self, number):
        """For an ended job, or an ended task of an array that has not ended."""
        record = self.records[number]
        self.core.check(record.job, self.settled(record.job))
        others = [each for each in self._family(record.job.array or number)[1:] if each is not record]
        worst = worst_state(each.state for each in others if each.ended)
        self.records[number] = Record(record.job, attempts=record.attempts, has_begun=record.has_begun)
        self._reopened.add(number)
        self._failures_kept.pop(number, None)
        return self.send(ev.Reopened(self.now, record.job, self.settled(record.job), record.attempts, worst=worst))

    def finish(self, number, outcome=Outcome.SUCCEEDED, **fields):
        return self.send(ev.Finished(self.now, number, self.records[number].attempts, outcome, **fields))

    def report(self, number, done):
        self.send(ev.Progressed(self.now, number, self.records[number].attempts, done), decide=False)

    def wait(self, seconds):
        """Let time pass, with the ticks that the core asks for."""
        until = self.now + seconds
        while self.now < until:
            self.now = min(until, self.core.wake_at or until)
            self.send(ev.Tick(self.now))

    def send(self, *events, decide=True):
        commands = []
        for event in events:
            self._note_event(event)
            self.core.apply(event)
            commands += self._take_commands()
        commands += self._take_commands()
        if decide:
            self.core.decide()
            commands += self._take_commands()
            self._check_holdings()
            assert self.core.wake_at is None or self.core.wake_at > self.now
        return commands

    def restart(self):
        """A new core, told only what a store would have."""
        usage, learnt = self.core.usage(), json.loads(json.dumps(self.core.learnt()))
        self.core = Core(self.make_policy(), self.rules)
        self.core.restore_usage(usage)
        self.core.restore_learnt(learnt)
        events = [ev.NodeJoined(self.now, each, ready=name not in self.away) for name, each in self.nodes.items()]
        events += [ev.Drained(self.now, name, reason) for name, reason in self.drained.items()]
        live = [record for _, record in sorted(self.records.items()) if not record.ended]
        for record in live:
            tasks = {number: each for number, each in self.records.items() if each.job.array == record.job.id}
            run = record.run
            events.append(
                ev.Restored(
                    self.now,
                    record.job,
                    self.settled(record.job),
                    record.attempts,
                    record.failures,
                    record.not_before,
                    run
                    and ev.Underway(
                        run.started, run.shares, record.stopping, record.prefetch_queue, record.stop_reason
                    ),
                    taken=set(tasks),
                    worst=worst_state(each.state for each in tasks.values() if each.ended),
                    history=record.history,
                )
            )
        events += [ev.Cancelled(self.now, record.job.id) for record in live if record.cancelled and record.job.tasks]
        return self.send(*events)

    def state(self, number):
        return self.records[number].state

    def running(self):
        return sorted(self.core.running)

    def where(self, number):
        return [share.node for share in self.records[number].run.shares]

    def share(self, number):
        return self.records[number].run.shares[0]

    def settled(self, new):
        records = {each.job: self.records.get(each.job) for each in new.after}
        for array in (each.job for each in new.after if each.on == "task"):
            records.update((number, each) for number, each in self.records.items() if each.job.array == array)
            if array in self.records and self.records[array].ended:  # tasks that it never came to ended with it
                for task in range(array + 1, array + 1 + self.records[array].job.tasks):
                    records.setdefault(task, Record(None, JobState.CANCELLED))
        return {number: record.state for number, record in records.items() if record and record.ended}

    def record(self, number):
        """A task gets its record when it is first mentioned."""
        if number not in self.records:
            parent = self.records[max(each for each, r in self.records.items() if each < number and r.job.tasks)]
            assert number <= parent.job.id + parent.job.tasks
            self.records[number] = Record(parent.job.task(number), cancelled=parent.cancelled)
        return self.records[number]

    def _family(self, number):
        return [self.record(number), *(each for each in self.records.values() if each.job.array == number)]

    def _note_event(self, event):
        if isinstance(event, ev.NodeJoined):
            self.nodes[event.node.name] = event.node
            (self.away.discard if event.ready else self.away.add)(event.node.name)
        elif isinstance(event, ev.NodeLost):
            self.away.add(event.node)
        elif isinstance(event, ev.Drained):
            self.drained[event.node] = event.reason
        elif isinstance(event, ev.Resumed):
            self.drained.pop(event.node, None)
        elif isinstance(event, ev.Cancelled) and event.job in self.core:
            for record in self._family(event.job):
                record.cancelled = True
        elif isinstance(event, ev.Reprioritised) and event.job in self.core:
            for record in self._family(event.job):
                record.job = structs.replace(record.job, priority=event.priority)
        elif isinstance(event, ev.Changed) and event.job.id in self.core:
            self._note_change(event.job)
        elif isinstance(event, ev.RulesChanged):
            if event.rules.quotas != self.rules.quotas:
                self._over_quota = {number for number, record in self.records.items() if record.run}
            self.rules = event.rules
        elif isinstance(event, ev.Held | ev.Released) and event.job in self.core:
            record = self.record(event.job)
            record.job = structs.replace(record.job, held=isinstance(event, ev.Held))

    def _note_change(self, new):
        first, *tasks = self._family(new.id)
        changes = {name: value for name, value in structs.asdict(new).items() if value != getattr(first.job, name)}
        first.job = new
        if "name" in changes or "singleton" in changes:
            self._reopened.add(new.id)
        for task in tasks:
            kept = {"after", "held", "throttle", "earliest_start", "singleton", *(("request",) if task.run else ())}
            task.job = structs.replace(task.job, **{name: changes[name] for name in changes.keys() - kept})

    def _take_commands(self):
        commands = self.core.commands()
        self.log += commands
        for command in commands:
            if isinstance(command, ev.Start):
                self._note_start(command.run, command.prefetch_queue)
            elif isinstance(command, ev.Stop):
                record = self.records.get(command.job)
                if record and record.run and record.attempts == command.attempt:
                    assert command.outcome is not Outcome.PREEMPTED or record.job.preemptible
                    if command.outcome is Outcome.STOPPED and not record.stopping:
                        self._check_stop(record, command.reason)
                    record.stopping, record.stop_reason = command.outcome, command.reason
            elif isinstance(command, ev.Recall):
                assert self.records[command.job].run
                self.records[command.job].recalled = True
            elif isinstance(command, ev.NewLimit):
                record = self.records[command.job]
                assert record.run.attempt == command.attempt
                assert command.limit == record.job.limit or record.run.resumed
            elif isinstance(command, ev.AttemptEnded):
                record = self.records[command.run.job.id]
                assert record.run.attempt == command.run.attempt
                assert record.stopping is not Outcome.REQUEUED or command.outcome is Outcome.REQUEUED
                record.has_begun |= command.outcome is not Outcome.RETURNED
                if command.outcome in (Outcome.STOPPED, Outcome.REQUEUED, Outcome.TIMED_OUT):
                    self._failures_kept[record.job.id] = record.failures
                record.attempts -= command.outcome is Outcome.RETURNED
                record.run, record.prefetch_queue, record.stopping, record.recalled = None, None, None, False
            elif isinstance(command, ev.Requeued):
                record = self.records[command.job]
                assert not record.cancelled and command.failures <= record.job.retries
                assert command.failures == self._failures_kept.pop(command.job, command.failures), "a stop is no retry"
                assert not command.history or command.history.renewals <= self.rules.resume.most_renewals
                record.state, record.failures = JobState.PENDING, command.failures
                record.not_before, record.history = command.not_before, command.history
            elif isinstance(command, ev.Ended):
                record = self.record(command.job)
                assert not record.ended and record.run is None, "a job ends exactly once"
                assert command.state is JobState.CANCELLED or not record.cancelled
                record.state, record.detail = command.state, command.detail
            elif isinstance(command, ev.SetAside):
                self.drained[command.node] = command.reason
        return commands

    def _check_stop(self, record, reason):
        parent = self.records.get(record.job.array, record)
        assert record.job.resumable and not (record.job.held or parent.job.held)
        assert self.now >= record.run.started + self.rules.resume.min_run
        if reason.startswith("to make room"):
            assert self.record(int(reason.split()[-1])).job.priority >= record.job.priority
        else:
            assert reason.startswith("to move it")

    def _note_start(self, run, prefetch_queue):
        record = self.record(run.job.id)
        parent = self.records.get(run.job.array, record)
        assert record.state is JobState.PENDING and run.attempt == record.attempts + 1
        assert not (record.cancelled or record.job.held or parent.job.held) and record.not_before <= self.now
        assert run.job.priority == record.job.priority
        assert (run.job.limit, run.job.request.excluded_hosts) == (record.job.limit, record.job.request.excluded_hosts)
        if not record.attempts:
            assert (parent.job.earliest_start or 0) <= self.now
            self._check_dependencies(record, parent)
        if parent.job.singleton and not (self._reopened or record.attempts):
            earlier = (each for number, each in self.records.items() if number < parent.job.id and not each.job.array)
            assert all(each.ended for each in earlier if (each.job.user, each.job.name) == (run.job.user, run.job.name))
        for window in self.rules.maintenance.values():
            if any(not window.hosts or share.node in window.hosts for share in run.shares):
                assert window.ends <= self.now or self.now + run.setup + (run.limit or math.inf) <= window.begins + 1e-9
        assert len({share.node for share in run.shares}) == len(run.shares) == run.job.request.nodes
        for share in run.shares:
            self._check_suits(run.job, share)
        record.state, record.run, record.prefetch_queue, record.attempts = (
            JobState.RUNNING,
            run,
            prefetch_queue,
            run.attempt,
        )
        if parent.job.throttle:
            assert sum(bool(each.run) for each in self._family(parent.job.id)) <= parent.job.throttle

    def _check_dependencies(self, record, parent):
        for dependency in parent.job.after:
            on, number = dependency.on, dependency.job
            if on == "task":
                on, number = "success", number + record.job.id - parent.job.id + dependency.offset
            other = self.records[number]
            if number in self._reopened or (on == "start" and self._reopened):
                continue
            if on == "start":
                tasks = [self.records.get(number + 1 + at) for at in range(other.job.tasks)] or [other]
                assert other.ended or other.cancelled or all(each.ended or each.has_begun or each.run for each in tasks)
            else:
                assert other.ended
                assert on == "any" or (on == "success") == (other.state is JobState.SUCCEEDED)

    def _devices(self, name, kind):
        return [group for group in self.nodes[name].devices if group.kind == kind for _ in range(group.count)]

    def _check_suits(self, started, share):
        request = started.request
        assert share.node not in self.away and share.node not in self.drained
        assert not request.hosts or share.node in request.hosts
        assert share.node not in request.excluded_hosts and len(set(share.npus)) == request.npus
        assert set(request.labels) <= set(self.nodes[share.node].labels.items())
        assert share.model in (request.models or [share.model]) and dict(started.speeds).get(share.model, 1) > 0
        assert len(set(share.gpus)) == -(-request.milligpus // 1000)
        assert (len(set(share.fpgas)), len(set(share.cpu_units))) == (request.fpgas, request.cpu_units)
        assert all(self._devices(share.node, "gpu")[number].model == share.model for number in share.gpus)

    def _check_holdings(self):
        underway = [(number, each) for number, each in self.records.items() if each.run]
        holders = {
            (each.prefetch_queue or (number, each.attempts), each.run.shares): each.run for number, each in underway
        }
        assert len(holders) == len(self.core.running)
        used, by_user = Counter(), defaultdict(Counter)
        for run in holders.values():
            request = run.job.request
            for share in run.shares:
                held = Counter({"cpus": request.millicpus, "gpus": request.milligpus, share.model: request.milligpus})
                if request.exclusive:
                    assert sum(share.node in [each.node for each in other.shares] for other in holders.values()) == 1
                    models = [group.model for group in self._devices(share.node, "gpu")]
                    held = Counter(1000 * [*models, *["gpus"] * len(models)], cpus=self.nodes[share.node].cpus * 1000)
                if run.job.id not in self._over_quota:
                    by_user[run.job.user].update(held)
                used[share.node, "cpus"] += held["cpus"]
                used[share.node, "memory"] += request.memory
                for number in share.gpus:
                    used[share.node, "gpu", number] += min(request.milligpus, 1000)
                    used[share.node, "gpu memory", number] += request.gpu_memory
                used.update({(share.node, "fpga", number): 1000 for number in share.fpgas})
                used.update({(share.node, "cpu", number): 1000 for number in share.cpu_units})
                used.update({(share.node, "npu", number): 1000 for number in share.npus})
        for (name, resource, *number), amount in used.items():
            if resource == "gpu memory":
                assert amount <= (self._devices(name, "gpu")[number[0]].memory or amount)
            elif number:
                assert amount <= 1000 and number[0] < len(self._devices(name, resource)), "a device is given twice"
            else:
                most = self.nodes[name].cpus * 1000 if resource == "cpus" else self.nodes[name].memory
                assert amount <= (most or amount)
        for status in self.core.nodes():
            assert status.free_millicpus == status.node.cpus * 1000 - used[status.node.name, "cpus"]
        for name, quota in self.rules.quotas.items():
            own, more = ({"cpus": each.cpus, "gpus": each.gpus, **each.gpu_models} for each in (quota, quota.borrow))
            for resource, amount in own.items():
                if amount is not None:
                    held = sum(by_user[user][resource] for user in quota.users or [name])
                    assert held <= 1000 * (amount + (more.get(resource) or 0))
