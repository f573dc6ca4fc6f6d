"""The scheduling core: events in, commands out, with no I/O and no clock of its own."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from msgspec import structs

from duetto.platform.core import admission
from duetto.platform.core.arrays import Array
from duetto.platform.core.attempts import Attempts
from duetto.platform.core.events import (
    Cancelled,
    Changed,
    Command,
    Drained,
    Event,
    Finished,
    Held,
    NodeJoined,
    NodeLost,
    Progressed,
    PutBack,
    Released,
    Reopened,
    Reprioritised,
    Restored,
    Resumed,
    RulesChanged,
    Submitted,
    Tick,
)
from duetto.platform.core.explain import Explainer
from duetto.platform.core.jobs import Dependency, Job, JobState, Outcome, Run
from duetto.platform.core.lifecycle import JobLifecycle
from duetto.platform.core.nodes import Nodes, NodeStatus, status_of
from duetto.platform.core.policy import Policy, Proposal, StopProposal, View
from duetto.platform.core.preemption import Preempter
from duetto.platform.core.prefetch import Prefetcher
from duetto.platform.core.progress import JobHistory, JobProgress
from duetto.platform.core.reasons import Explanation, Reason
from duetto.platform.core.reservation_planner import ReservationPlanner
from duetto.platform.core.reservations import Reservations
from duetto.platform.core.rules import NO_RULES, Rules
from duetto.platform.core.speeds import LearntSpeed
from duetto.platform.core.state import Entry, Phase, State
from duetto.platform.core.tiers import Tiers
from duetto.platform.core.view import CoreView
from duetto.platform.errors import InputError

_MOST_REFUSALS = 1000  # in one turn, after which a policy is no longer listened to
_MOST_SHAPES_PASSED = 100_000
_SOON = 1e-3


class Core:
    """Apply all that happened at one instant, then `decide`, then store and carry out `commands`."""

    def __init__(
        self, policy: Policy, rules: Rules = NO_RULES, fetch_reports: Callable[[int], object] | None = None
    ) -> None:
        """`fetch_reports` is called with a job's id before a policy reads its progress, and may apply `Progressed`."""
        state = self._state = State(rules)
        reservations = self._reservations = Reservations(state)
        view = self._view = CoreView(state, reservations)
        view.fetch_reports = fetch_reports
        lifecycle = self._lifecycle = JobLifecycle(state, reservations, policy, view)
        attempts = self._attempts = Attempts(state, lifecycle, reservations, view)
        nodes = self._nodes = Nodes(state, attempts)
        self._planner = ReservationPlanner(state, lifecycle.overdue, reservations, attempts, view)
        self._follow_rules()
        self._has_more_to_mark = False
        self._shapes_passed: set[object] = set()
        self._handlers: dict[type[Event], Callable[[Any], None]] = {
            Submitted: self._submit,
            Restored: self._restore,
            Reopened: self._reopen,
            Changed: self._change,
            PutBack: self._put_back,
            RulesChanged: self._change_rules,
            Finished: self._finish,
            Progressed: attempts.report,
            Cancelled: self._cancel,
            Held: self._hold,
            Released: self._hold,
            Reprioritised: self._reprioritise,
            NodeJoined: self._join,
            NodeLost: nodes.lose,
            Drained: nodes.drain,
            Resumed: nodes.resume,
            Tick: lambda _: None,
        }
        self.wake_at: float | None = None
        """When to send a `Tick` if nothing else happens; set by each decision."""
        self.refused = 0
        """Proposals that were turned down."""

    def _follow_rules(self) -> None:
        """Make the parts that read the rules only once."""
        state, lifecycle, reservations, view = self._state, self._lifecycle, self._reservations, self._view
        preempter, lanes = Preempter(state, reservations, self._attempts, view), state.rules.lanes
        self._tiers = Tiers(state, lifecycle, reservations, self._planner, preempter, view)
        self._prefetcher = Prefetcher(state, lanes, lifecycle, reservations, self._attempts) if lanes else None
        self._explainer = Explainer(state, lifecycle, reservations, self._tiers, view)
        self._has_limits = state.rules.limits != NO_RULES.limits

    @property
    def rules(self) -> Rules:
        return self._state.rules

    def check(self, job: Job, settled: Mapping[int, JobState] | None = None, exempt: bool = False) -> None:
        """Raise `InputError` if the job could never run, or asks for more than `rules.limits` and is not `exempt`.

        `settled` has those of its dependencies that have ended.
        """
        admission.check_numbers(job)
        if self._has_limits and not exempt:
            self.rules.limits.check_time(job.limit)
            self.rules.limits.check_priority(job.priority)
        self._check_request(job)
        if job.after:
            self._check_dependencies(job, job.after, settled)

    def check_change(self, job: Job, settled: Mapping[int, JobState] | None = None, exempt: bool = False) -> None:
        """Raise `InputError` unless the job of this id may become `job`. What stays the same is not checked again."""
        former = self.job(job.id)
        if former is None:
            raise InputError(f"job {job.id} has ended")
        changes, entry = admission.changes_between(former, job), self._state.entries.get(job.id) or Entry(former)
        job = structs.replace(former, **changes)
        family = (entry, *self._lifecycle.tasks_of(entry))
        admission.check_change(entry, any(each.attempts for each in family), changes)
        admission.check_numbers(job)
        if "priority" in changes and job.priority > former.priority and not exempt:
            self.rules.limits.check_priority(job.priority)
        if "limit" in changes:
            if not exempt and (job.limit or math.inf) > (former.limit or math.inf):
                self.rules.limits.check_time(job.limit)
            for each in family:
                admission.check_new_limit(self._state, each, job.limit)
        if "request" in changes or "speeds" in changes:
            self._check_request(job)
        self._check_dependencies(job, [each for each in job.after if each not in former.after], settled)

    def check_rules(self, rules: Rules, former: Rules | None = None) -> None:
        """Raise `InputError` if they name a node or model that the cluster lacks, unless the `former` rules did."""
        admission.check_rules(rules, former or self.rules, self._state.cluster.layout)

    def _check_request(self, job: Job) -> None:
        shape = (job.request, job.speeds) if job.speeds else job.request
        if shape not in self._shapes_passed:
            admission.check_shape(job, self._state.cluster.layout)
            if len(self._shapes_passed) >= _MOST_SHAPES_PASSED:
                self._shapes_passed.clear()
            self._shapes_passed.add(shape)
        if self._state.quotas:
            admission.check_quota(job, self._state.quotas, self._state.cluster.layout)

    def _check_dependencies(
        self, job: Job, dependencies: Iterable[Dependency], settled: Mapping[int, JobState] | None
    ) -> None:
        for dependency in dependencies:
            if dependency.job not in self and dependency.job not in (settled or ()):
                raise InputError(f"the job depends on job {dependency.job}, which does not exist")
            if dependency.on == "task":
                admission.check_corresponding(job, self.job(dependency.job), dependency.offset)

    def step(self, events: Iterable[Event]) -> list[Command]:
        for event in events:
            self.apply(event)
        self.decide()
        return self.commands()

    def apply(self, event: Event) -> None:
        state = self._state
        if state.now < event.time < math.inf:
            state.now = self._view.now = event.time
            if state.restricted and state.now >= state.maintenance.next_change:
                state.maintenance.advance(state.now)
                state.review_restricted()
        self._handlers[type(event)](event)

    def decide(self) -> None:
        """Ask the policy which jobs to start, and start those that the rules allow."""
        for job, rank in self._lifecycle.policy.revised_ranks(self._view):
            self._lifecycle.revise_rank(job, rank)
        if self._tiers.open_only_turn():
            try:
                self._ask()
            finally:
                self._tiers.close()
            self._finish_decision()
        else:
            for _ in self.tiers():
                self._ask()

    def _ask(self) -> None:
        refusals = self.refused + _MOST_REFUSALS
        for proposal in self._lifecycle.policy.propose(self._view):
            self.start(proposal)
            if self._tiers.turn_is_over or self.refused >= refusals:
                break

    def tiers(self) -> Iterator[View]:
        """One decision, for a caller that takes the policy's place: `start` jobs of each view, and go on to the end."""
        lifecycle = self._lifecycle
        if lifecycle.delayed:
            lifecycle.end_delays()
        self._has_more_to_mark = bool(self._state.maintenance.windows) and lifecycle.mark_overlapping()
        while True:
            if lifecycle.may_have_begun:
                lifecycle.release_after_starts()
            if lifecycle.arrays_to_expand:
                lifecycle.expand_arrays()
            if self._state.ready.count or self._tiers.may_stop():
                yield from self._tiers.turns()
            if not lifecycle.may_have_begun:
                break
        self._finish_decision()

    def _finish_decision(self) -> None:
        lifecycle, now = self._lifecycle, self._state.now
        times = []
        if self._prefetcher:
            self._prefetcher.review()
            times.append(self._prefetcher.wake_at)
        if lifecycle.overdue:
            times.append(self._planner.wake_at())
        if lifecycle.delayed:
            times.append(lifecycle.delayed[0][0])
        if self._state.restricted:
            times.append(now + _SOON if self._has_more_to_mark else self._state.maintenance.next_change)
        for_policy = lifecycle.policy.wake_at(self._view)
        if for_policy is not None and isinstance(for_policy, (float, Real)):
            times.append(float(for_policy))
        first = math.inf
        for time in times:
            if now < time < first:
                first = time
        self.wake_at = first if first < math.inf else None

    def start(self, proposal: Proposal | StopProposal) -> Reason | None:
        """Start a job of the present tier, or say why not. A refused proposal changes nothing."""
        if reason := self._view.refusal(proposal):
            self.refused += 1
            return reason
        entry, self._state.accepted = self._state.entries[proposal.job.id], None
        if isinstance(proposal, StopProposal):
            self._attempts.start_after_stops(entry, proposal.sites, proposal.stops, proposal.job.request)
            return None
        self._attempts.start(entry, proposal.sites, proposal.part, proposal.job.request)
        if self._view.users is not None:
            self._tiers.note_start(entry.job)
        return None

    @property
    def turn_is_over(self) -> bool:
        """Whether a start has changed whose turn it is, so that a caller of `tiers` should go on to the next view."""
        return self._tiers.turn_is_over

    def commands(self) -> list[Command]:
        """The commands that have been given since the last call."""
        commands, self._state.commands = self._state.commands, []
        return commands

    @property
    def policy(self) -> Policy:
        return self._lifecycle.policy

    def set_policy(self, policy: Policy) -> None:
        """The new policy is told of the running jobs, and ranks the waiting ones."""
        state = self._state
        self._lifecycle.policy = policy
        for run in state.running.values():
            policy.started(run, self._view)
        for entry in state.entries.values():
            if entry.phase is Phase.READY:
                self._lifecycle.revise_rank(entry.job.id, self._lifecycle.rank(entry.job))

    def __contains__(self, job: int) -> bool:
        """Whether the job, array or task has been submitted and has not ended."""
        return job in self._state.entries or self._lifecycle.array_holding(job) is not None

    def job(self, job: int) -> Job | None:
        if entry := self._state.entries.get(job):
            return entry.job.running_past(None)
        array = self._lifecycle.array_holding(job)
        return None if array is None else self._state.entries[array].job.task(job)

    @property
    def view(self) -> View:
        """Outside a decision, its `waiting` is empty."""
        return self._view

    @property
    def running(self) -> Mapping[int, Run]:
        return self._state.running

    @property
    def pending(self) -> int:
        """Jobs and tasks that have not ended and are not running."""
        arrays = self._lifecycle.arrays
        return len(self._state.entries) - len(self.running) + sum(array.unmade - 1 for array in arrays.values())

    def runs_on(self, node: str) -> list[Run]:
        """The attempts that the core takes to be on the node, or on their way to it."""
        return self._attempts.on_node(node)

    def nodes(self) -> list[NodeStatus]:
        return [status_of(machine) for machine in self._state.cluster.machines.values()]

    def why(self, job: int) -> Explanation:
        explanation, entry = self._explainer.why(job), self._state.entries.get(job)
        if (
            entry
            and entry.phase in (Phase.READY, Phase.RUNNING)
            and (more := self.policy.explain(entry.job, self._view))
        ):
            return structs.replace(explanation, detail=f"{explanation.detail}. {more}")
        return explanation

    def progress(self, job: int) -> JobProgress | None:
        """None for a job that has ended, or a task that its array has not come to."""
        entry, run = self._state.entries.get(job), self._state.running.get(job)
        if entry is None:
            return None
        history = entry.history or JobHistory()
        end = self._state.expected_end(run) if run and (entry.job.told or history.lengths) else None
        not_stoppable = ""
        if self._attempts.loses_its_work(entry):
            cause = "did not exit within its grace period" if history.killed else "began again from much further back"
            not_stoppable = f"it is no longer stopped, because it {cause} and lost its work {history.losses} times"
        return JobProgress(history.done, end, history.stops, not_stoppable, history.restart)

    def learnt_speeds(self) -> list[LearntSpeed]:
        return self._state.speeds.table()

    def learnt(self) -> dict[str, Any]:
        """What has been learnt of programs' speeds, as JSON data, for `restore_learnt`."""
        return self._state.speeds.dump()

    def restore_learnt(self, learnt: Mapping[str, Any]) -> None:
        """Raises `ValueError`, and changes nothing, if the data cannot be used."""
        self._state.speeds.load(learnt)

    def usage(self) -> dict[str, list[float]]:
        """What fair share remembers, as JSON data, for `restore_usage`."""
        return self._state.usage.dump(self._state.now) if self._state.usage else {}

    def restore_usage(self, usage: Mapping[str, Iterable[float]]) -> None:
        if self._state.usage:
            self._state.usage.load(usage)

    def _submit(self, event: Submitted) -> None:
        if event.job.id not in self._state.entries:
            entry = Entry(event.job)
            self._lifecycle.add(entry)
            if not event.job.after or self._lifecycle.await_dependencies(entry, event.settled):
                self._lifecycle.review(entry)

    def _restore(self, event: Restored) -> None:
        job = event.job
        if job.id in self._state.entries or (job.array is not None and job.array not in self._lifecycle.arrays):
            return
        entry = Entry(job, attempts=event.attempts, failures=event.failures, not_before=event.not_before or -math.inf)
        entry.history = event.history and structs.replace(event.history, lengths=dict(event.history.lengths))
        self._lifecycle.add(entry, Array(job, event.taken, event.worst) if job.tasks else None)
        if event.attempts or self._lifecycle.await_dependencies(entry, event.settled):
            if event.underway:
                self._attempts.adopt(entry, event.underway)
            else:
                has_waited = not (event.attempts or job.after or job.singleton or isinstance(event, Reopened))
                since = max(job.submitted, job.earliest_start or -math.inf) if has_waited else None
                self._lifecycle.review(entry, since)

    def _reopen(self, event: Reopened) -> None:
        if event.job.id not in self:
            if event.job.array is not None and event.job.array in self._lifecycle.arrays:
                self._lifecycle.arrays[event.job.array].worst = event.worst
            history = event.history and structs.replace(event.history, used=0.0, losses=0, renewals=0)
            self._restore(structs.replace(event, failures=0, not_before=0.0, underway=None, history=history))

    def _finish(self, event: Finished) -> None:
        attempt = self._attempts.awaited(event.job, event.attempt, event.node)
        if attempt is None:
            self._nodes.stale_attempt_ended(event)
            return
        if self._state.rules.set_aside_after:
            self._nodes.note_result(attempt, event)
        if self._prefetcher and not attempt.stopping and event.outcome is not Outcome.RETURNED:
            seconds = self._state.now - attempt.run.started if event.seconds is None else event.seconds
            self._prefetcher.note_runtime(attempt.run.job, seconds)
        self._attempts.finish(attempt, event)

    def _cancel(self, event: Cancelled) -> None:
        entry = self._lifecycle.find(event.job)
        if entry is None:
            return
        for each in self._lifecycle.close_array(entry) if entry.job.tasks else (entry,):
            if each.attempt:
                self._attempts.stop(each, Outcome.CANCELLED)
                self._reservations.drop(each.job.id)
            else:
                self._lifecycle.end(each, JobState.CANCELLED)

    def _put_back(self, event: PutBack) -> None:
        if entry := self._state.entries.get(event.job):
            for each in (entry, *self._lifecycle.tasks_of(entry)):
                if each.attempt:
                    self._attempts.stop(each, Outcome.REQUEUED, "to be put back in the queue")
                    self._reservations.drop(each.job.id)

    def _hold(self, event: Held | Released) -> None:
        held = isinstance(event, Held)
        if (entry := self._lifecycle.find(event.job)) and entry.job.held != held:
            self._apply_changes(entry, {"held": held}, undo_plans=held)

    def _reprioritise(self, event: Reprioritised) -> None:
        entry = self._lifecycle.find(event.job)
        if entry and (entry.job.tasks or entry.job.priority != event.priority):
            self._apply_changes(entry, {"priority": event.priority})

    def _change(self, event: Changed) -> None:
        entry = self._lifecycle.find(event.job.id)
        if entry and (changes := admission.changes_between(entry.job, event.job)):
            self._apply_changes(entry, changes, event.settled)

    def _apply_changes(
        self,
        entry: Entry,
        changes: Mapping[str, Any],
        settled: Mapping[int, JobState] | None = None,
        undo_plans: bool = True,
    ) -> None:
        under_way = [each for each in (entry, *self._lifecycle.tasks_of(entry)) if each.attempt]
        self._lifecycle.change(entry, changes, settled)
        for each in under_way:
            self._attempts.follow_limit(each)
            self._attempts.review_stoppable(each)
            if undo_plans:
                self._attempts.recall(each)
                self._reservations.drop(each.job.id)

    def _change_rules(self, event: RulesChanged) -> None:
        state, lifecycle, former = self._state, self._lifecycle, self.rules
        if event.rules == former:
            return
        overdue = lifecycle.overdue
        lifecycle.set_rules(event.rules)
        self._attempts.count_again()
        if event.rules.quotas != former.quotas:
            state.cluster.layout_changed()  # policies may have kept what the former quotas permitted
        if lifecycle.overdue is not overdue:
            for reservation in list(self._reservations.by_job.values()):
                if not reservation.preempting:
                    self._reservations.drop(reservation.job.id)
            self._planner = ReservationPlanner(state, lifecycle.overdue, self._reservations, self._attempts, self._view)
        if event.rules.set_aside_after != former.set_aside_after:
            self._nodes.reset_health()
        self._follow_rules()

    def _join(self, event: NodeJoined) -> None:
        self._shapes_passed.clear()
        self._nodes.join(event)
