"""The core joined to the store and to the workers. Nothing is acted on, or acknowledged, before it is durable.

It has no event loop, no Ray and no clock of its own, so the fault simulation drives this very code.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from duetto.actors.scheduler.job_tokens import JobTokens
from duetto.actors.scheduler.recorder import AttemptRunner, Recorder
from duetto.actors.scheduler.recovery import restored_jobs
from duetto.actors.scheduler.reports import ReportHandler
from duetto.actors.scheduler.rule_changes import RuleChanges
from duetto.actors.scheduler.submissions import Accepted, SubmissionHandler
from duetto.platform.api.errors import ExhaustedError, NotFoundError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core import events
from duetto.platform.core.core import Core
from duetto.platform.core.jobs import Outcome, Run
from duetto.platform.core.policy import Policy
from duetto.platform.core.routing import Router
from duetto.platform.launch.messages import AttemptResult
from duetto.platform.store.queries import JobRow, JobSummary, Queries
from duetto.platform.store.store import DAY, Store
from duetto.platform.store.writer import JobWriter, storable
from duetto.platform.topology import Node

log = logging.getLogger(__name__)

_FORGET_NODES_AFTER = 7 * DAY


class Scheduler:
    """Tell it what happened, then `flush` once for the whole batch."""

    def __init__(self, store: Store, core: Core, runner: AttemptRunner, clock: Callable[[], float]) -> None:
        self.store = store
        self.core = core
        self.router = Router(core.policy)
        core.set_policy(self.router)
        self.clock = clock
        self.runner = runner
        self.rule_changes = RuleChanges(store, core)
        self.writer = JobWriter(store)
        self.queries = Queries(store)
        self.nodes: dict[str, Node] = {}
        self.away: dict[str, str] = {}  # why each node is out of reach
        self.closed: dict[str, tuple[str, str]] = {}  # `drained` or `set_aside`, and why
        self.paused = False
        self.blocked = ""  # why the last commit failed
        self.on_ended: list[Callable[[list[int]], None]] = []  # after a commit: every job that may have ended
        self.before_decision: list[Callable[[], None]] = []  # may submit jobs, which the decision then sees
        self.on_flushed: list[Callable[[], None]] = []
        self.submissions = SubmissionHandler(store, self.writer, self.queries, core, self.nodes)
        self.spec_checks = self.submissions.checks  # Each gets a user and a spec, and may raise `InputError`.
        self._recorder = Recorder(store, self.writer, self.queries, self.nodes, runner)
        self.totals = self._recorder.totals  # since it started
        self.on_changes = self._recorder.on_changes  # after a commit
        self.use = self._recorder.use  # what each running job has used so far in its attempt
        self.gpu_idleness = self._recorder.gpu_idleness
        self.open_run = self._recorder.open_run
        self._reports = ReportHandler(core, self._recorder, self.queries, clock)
        self.progressed, self.measured = self._reports.progressed, self._reports.measured
        self.program_names = self._reports.program_names

    @property
    def reports_taken(self) -> int:
        return self._reports.taken

    def give_tokens(self, tokens: JobTokens) -> None:
        """From now on, each attempt is launched with a token of its own."""
        self._recorder.job_tokens = tokens

    def recover(self, *, same_topology: bool = True) -> None:
        """Rebuild the core from the store, and hand every open attempt to the runner to adopt."""
        now = self.clock()
        self.core.apply(events.RulesChanged(now, self.rule_changes.restore()))
        for stored in self.store.nodes():
            self.store.mark_away(stored.node.name, now)
        self.store.forget_nodes(now - _FORGET_NODES_AFTER if same_topology else now + 1)
        self.try_commit()
        for node, closed, reason in self.store.nodes():
            self.nodes[node.name], self.away[node.name] = node, "not seen since the service started"
            self.core.apply(events.NodeJoined(now, node, ready=False))
            if closed:
                self.closed[node.name] = (closed, reason)
                self.core.apply(events.Drained(now, node.name, reason))
        self._restore_learnt("fair_share", self.core.restore_usage)
        self._restore_learnt("learnt", self.core.restore_learnt)
        self._restore_learnt(
            "program_names", lambda saved: self.program_names.update(msgspec.convert(saved, dict[str, str]))
        )
        open_attempts = {attempt.job: attempt for attempt in self.queries.open_attempts()}
        runs = {}
        for event in restored_jobs(self.queries, open_attempts, now):
            self.core.apply(event)
            if not isinstance(event, events.Restored):
                continue
            if event.job.tasks:
                self._recorder.arrays[event.job.id] = event.job.tasks
            if event.underway:
                shares = event.underway.shares
                # An attempt in a prefetch queue may have begun at any time since the job was submitted.
                run = Run(event.job.holding(shares[0]), event.attempts, event.job.submitted, (), shares)
                runs[event.job.id] = self.core.running.get(event.job.id, run)
        for job, attempt in open_attempts.items():
            self._recorder.adopt(runs[job], attempt)
        self._recorder.act()
        self._record()

    def submit(
        self, user: str, jobs: Sequence[pb.JobSpec], context: pb.Context, key: str = "", submitted_by: int | None = None
    ) -> Accepted:
        """The jobs are durable when this returns."""
        self.store.commit()
        accepted = self.submissions.accept(user, jobs, context, key, self.clock(), submitted_by)
        self._recorder.arrays.update((event.job.id, event.job.tasks) for event in accepted.events if event.job.tasks)
        self.totals["submitted"] += sum(event.job.tasks or 1 for event in accepted.events)
        self.apply(*accepted.events)
        return accepted

    def apply(self, *happened: events.Event) -> None:
        """Tell the core, and record what follows. The caller stores the events themselves."""
        for event in happened:
            self.core.apply(event)
        self._record()

    def reopen(self, job: JobRow, tasks: Sequence[int], happened: Sequence[events.Reopened]) -> None:
        """An ended job, or these ended tasks of an array, wait again."""
        self.writer.reopen([job.id, *tasks], self.clock())
        if job.tasks:
            self._recorder.arrays[job.id] = job.tasks
        self.apply(*happened)

    def cancel(self, job: JobSummary | JobRow, reason: str) -> None:
        now = self.clock()
        self.writer.cancelling(job.id, reason)
        self._recorder.drop_waiting_tasks(job.id, now, reason)
        self.apply(events.Cancelled(now, job.id))

    def hold(self, job: int, held: bool) -> None:
        self.writer.set_held(job, held, self.clock())
        self.apply((events.Held if held else events.Released)(self.clock(), job))

    def set_priority(self, job: int, priority: int) -> None:
        self.writer.set_priority(job, priority)
        self.apply(events.Reprioritised(self.clock(), job, priority))

    def set_policy(self, policy: Policy) -> None:
        self.router.job_policy = policy
        self.core.set_policy(self.router)

    def drain(self, name: str, reason: str) -> None:
        self._close(name, "drained", reason)
        self.apply(events.Drained(self.clock(), name, reason))

    def resume(self, name: str) -> None:
        self._close(name, "", "")
        self.apply(events.Resumed(self.clock(), name))

    def pause(self) -> None:
        """Start nothing more, and take back what waits at the workers."""
        self.paused = True
        self._recorder.recall_all()

    def node_up(self, node: Node) -> None:
        if self.nodes.get(node.name) == node and node.name not in self.away:
            return
        log.info("node up", extra={"node": node.name})
        self.nodes[node.name] = node
        self.away.pop(node.name, None)
        self.store.save_node(node)
        self.apply(events.NodeJoined(self.clock(), node))

    def node_down(self, name: str, reason: str) -> None:
        """Its attempts stay open: the runner reports them as lost, if it comes to that."""
        if name in self.nodes:
            log.warning("node down", extra={"node": name, "reason": reason})
            self.away[name] = reason
            self.store.mark_away(name, self.clock())
            self.apply(events.NodeJoined(self.clock(), self.nodes[name], ready=False))

    def ended(self, results: Sequence[AttemptResult]) -> None:
        """Results may be stale or repeated; the core ignores those."""
        now = self.clock()
        for result in results:
            finished = events.Finished(
                now,
                result.job,
                result.attempt,
                self._after_failed_checks(result) if result.failed_checks else result.outcome,
                exit_code=result.exit_code,
                detail=result.reason,
                seconds=result.seconds or None,
                node_fault=result.node_fault,
                killed=result.killed,
            )
            self.core.apply(finished)
            self._record(result)

    def flush(self) -> None:
        """Decide, commit, and only then act. While commits fail, nothing new is decided."""
        if self.blocked and not self.try_commit():
            self._recorder.send_stops()
            return
        began = self.clock()
        self.core.apply(events.Tick(began))
        if not self.paused:
            for prepare in self.before_decision:
                prepare()
            self.core.decide()
        self.totals["rounds"] += 1
        self.totals["round_seconds"] += self.clock() - began
        self._record()
        if not self.try_commit():
            self._recorder.send_stops()
            return
        ended = self._recorder.act()
        for listener in self.on_ended if ended else ():
            listener(ended)
        for watcher in self.on_flushed:
            watcher()

    def try_commit(self) -> bool:
        try:
            self.store.commit()
        except ExhaustedError as error:
            if not self.blocked:
                log.error("starting no jobs until the store can be written", extra={"reason": str(error)})
            self.blocked = str(error)
            return False
        if self.blocked:
            log.info("the store can be written again")
        self.blocked = ""
        return True

    def underway(self) -> list[int]:
        """Jobs that a worker has been given, and that have not been seen to end."""
        return list(self._recorder.queue_of)

    def prefetched(self) -> set[int]:
        """The jobs that a worker has been given in advance, and that still wait there behind another."""
        return self._recorder.queue_of.keys() - self._recorder.began.keys()

    def save_learnt(self) -> None:
        """It is durable after the next commit."""
        self.store.save("fair_share", self.core.usage())
        self.store.save("learnt", self.core.learnt())
        self.store.save("program_names", self.program_names)

    def began_at(self, job: int) -> float | None:
        return self._recorder.began.get(job)

    def _after_failed_checks(self, result: AttemptResult) -> Outcome:
        """Drain the nodes, and give the outcome for the core. A job that a node turned away uses no retry."""
        run = self.open_run(result.job)
        if run is None or run.attempt != result.attempt:  # The administrator may have taken the node back since.
            return result.outcome
        for node, reason in result.failed_checks:
            if node in self.nodes:
                log.warning("node drained", extra={"node": node, "reason": reason})
                self.drain(node, storable(reason))
        if result.outcome is Outcome.LOST and result.ran:  # The rest of its gang had begun.
            self.apply(events.PutBack(self.clock(), result.job))
        return Outcome.RETURNED if result.outcome is Outcome.LOST and not result.ran else result.outcome

    def _restore_learnt(self, name: str, restore: Callable[[Any], None]) -> None:
        try:
            if saved := self.store.setting(name):
                restore(saved)
        except Exception:
            log.exception("what had been learnt cannot be used, and is learnt afresh", extra={"saved_as": name})

    def _record(self, result: AttemptResult | None = None) -> None:
        commands = self.core.commands()
        self._recorder.record(commands, result)
        for command in commands:
            if isinstance(command, events.SetAside):
                log.warning("node set aside", extra={"node": command.node, "reason": command.reason})
                self._close(command.node, "set_aside", command.reason)

    def _close(self, name: str, closed: str, reason: str) -> None:
        if name not in self.nodes:
            raise NotFoundError(f"there is no node {name!r}")
        self.store.close_node(name, closed, reason)
        self.closed[name] = (closed, reason)
