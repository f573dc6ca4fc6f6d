"""Attempts: starting, stopping and ending them, and what follows for the job."""

import math
from collections.abc import Sequence

from msgspec import structs

from duetto.platform.core import progress
from duetto.platform.core.events import (
    AttemptEnded,
    AttemptKey,
    Finished,
    NewLimit,
    Progressed,
    Recall,
    Requeued,
    Start,
    Stop,
    Underway,
)
from duetto.platform.core.jobs import Job, JobState, Outcome, Request, Run, Share
from duetto.platform.core.lifecycle import JobLifecycle
from duetto.platform.core.machines import totals_held
from duetto.platform.core.policy import View
from duetto.platform.core.progress import JobHistory
from duetto.platform.core.reservations import Reservations, ReservedRoom
from duetto.platform.core.state import Attempt, Entry, Phase, State

LONGEST_BACKOFF = 86400.0

_RUN_AGAIN = (Outcome.PREEMPTED, Outcome.STOPPED, Outcome.REQUEUED)  # and use no retry
_ON_REQUEST = (Outcome.CANCELLED, Outcome.REQUEUED)  # these count however the attempt ends
_OWN_FAILURES = (Outcome.FAILED, Outcome.OUT_OF_MEMORY)
_FINAL_STATE = {
    Outcome.SUCCEEDED: JobState.SUCCEEDED,
    Outcome.CANCELLED: JobState.CANCELLED,
    Outcome.TIMED_OUT: JobState.TIMED_OUT,
}


def _new_run(
    entry: Entry, job: Job, started: float, sites: tuple[int, ...], shares: tuple[Share, ...], setup: float = 0.0
) -> Run:
    history = entry.history
    if history is None or not job.resumable:
        return Run(job, entry.attempts, started, sites, shares, setup)
    return Run(job, entry.attempts, started, sites, shares, setup, resumed=True, used=history.used)


class Attempts:
    def __init__(self, state: State, lifecycle: JobLifecycle, reservations: Reservations, view: View) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self._reservations = reservations
        self._view = view
        # The first job of each prefetch queue is running, and the rest wait behind it.
        self.prefetch_queues: dict[AttemptKey, list[int]] = {}

    def start(
        self,
        entry: Entry,
        sites: Sequence[int],
        part: int | None = None,
        chosen: Request | None = None,
        protected_until: float = -math.inf,
    ) -> None:
        """Start a ready job on sites that are known to hold it."""
        state, job = self._state, entry.job.taking(chosen)
        request, shares, setup = job.request, [], 0.0
        for site in sites:
            pool = state.cluster.pools[site]
            device = pool.numbers[int(part)] if part is not None and part in range(len(pool.numbers)) else None
            shares.append(pool.machine.free.choose(request, pool, device))
            if request.bitstream is not None:
                setup = max(setup, pool.machine.setup(request, shares[-1]))
        self._lifecycle.dequeue(entry)
        entry.attempts += 1
        run = _new_run(entry, job, state.now, tuple(map(int, sites)), tuple(shares), setup)
        self._open(entry, Attempt(run, protected_until=protected_until))
        state.commands.append(Start(run))
        if self._reservations.by_job:
            self._reservations.note_start(run)
        if self._lifecycle.overdue:
            self._lifecycle.overdue.note_start(job)
        self._occupy(entry, run)

    def start_after_stops(self, entry: Entry, sites: Sequence[int], stops: Sequence[int], chosen: Request) -> None:
        """Carry out a `StopProposal` that has been checked."""
        state, job = self._state, entry.job.taking(chosen)
        pools = [state.cluster.pools[site] for site in sites]
        for other in stops:
            if other == job.id:
                reason = f"to move it to {pools[0].site.model} on {', '.join(pool.machine.name for pool in pools)}"
            else:
                reason = f"to make room for job {job.id}"
            self.stop(state.entries[other], Outcome.STOPPED, reason)
        leaving = {each for pool in pools for each in pool.machine.holdings if each in state.stopping}
        if leaving or entry.attempt:
            self._reservations.add(
                ReservedRoom(job, pools, -math.inf, leaving, job.priority, preempting=True, proposed=True)
            )
        else:
            self.start(entry, sites, chosen=chosen)

    def prefetch(self, entry: Entry, leader: Attempt) -> None:
        """Send a ready job to wait behind a running one with the same request."""
        if leader.prefetch_queue is None:
            leader.prefetch_queue = (leader.run.job.id, leader.run.attempt)
            self.prefetch_queues[leader.prefetch_queue] = [leader.run.job.id]
        self._lifecycle.withdraw(entry)
        entry.attempts += 1
        run = _new_run(entry, entry.job, self._state.now, leader.run.sites, leader.run.shares)
        self._open(entry, Attempt(run, prefetch_queue=leader.prefetch_queue))
        self.prefetch_queues[leader.prefetch_queue].append(entry.job.id)
        self._state.commands.append(Start(run, leader.prefetch_queue))

    def adopt(self, entry: Entry, underway: Underway) -> None:
        """Take over an attempt from before a restart."""
        state, job = self._state, entry.job.holding(underway.shares[0])
        machines = [state.cluster.machines.get(share.node) for share in underway.shares]
        pairs = zip(machines, underway.shares, strict=True)
        sites = tuple(machine.pool_of(job.request, share).index for machine, share in pairs if machine)
        attempt = Attempt(_new_run(entry, job, underway.started, sites, underway.shares))
        self._open(entry, attempt)
        if None in machines:
            attempt.stopping = underway.stopping
            attempt.outcome, attempt.detail = Outcome.LOST, "its node is no longer known"
            self._end(entry, attempt, None)
            return
        self._lifecycle.note_adopted(job)
        self._rejoin_prefetch_queue(attempt, underway.prefetch_queue)
        if attempt.prefetch_queue is None or self.prefetch_queues[attempt.prefetch_queue][0] == job.id:
            self._occupy(entry, attempt.run)
        if underway.stopping:
            self.stop(entry, underway.stopping, underway.stop_reason)

    def _rejoin_prefetch_queue(self, attempt: Attempt, stored: AttemptKey | None) -> None:
        """A queue is named after its first attempt, which was stored with no queue and may be restored after others."""
        run, queues = attempt.run, self.prefetch_queues
        key = stored or (run.job.id, run.attempt)
        if stored and stored not in queues:
            queues[stored] = []
            first = self._state.running.get(stored[0])
            if first and (first.attempt, first.shares) == (stored[1], run.shares):
                self._state.attempt_of(stored[0]).prefetch_queue = stored
                queues[stored].append(stored[0])
        # An attempt with the queue's name but another share began after the first attempt was returned.
        if stored or (key in queues and self._state.attempt_of(queues[key][0]).run.shares == run.shares):
            attempt.prefetch_queue = key
            queues[key].append(run.job.id)

    def _open(self, entry: Entry, attempt: Attempt) -> None:
        entry.attempt = attempt
        entry.phase = Phase.PREFETCHED  # until it occupies its share
        if entry.job.array is not None:
            self._lifecycle.count_running(entry.job, 1)

    def _occupy(self, entry: Entry, run: Run) -> None:
        state, job = self._state, run.job
        entry.phase = Phase.RUNNING
        for member, site in enumerate(run.sites):
            state.cluster.take(job, state.cluster.pools[site], run.shares[member])
        state.running[job.id] = run
        if state.counts_runs:
            self._count(run)
        if job.resumable:
            self.review_stoppable(entry)
        if self._lifecycle.start_awaited:
            self._lifecycle.note_start(job)
        self._lifecycle.policy.started(run, self._view)

    def _count(self, run: Run) -> None:
        state, job = self._state, run.job
        if state.quotas:
            state.quotas.charge(job, state.pools_of(run))
        if state.usage:
            totals = totals_held(job.request, state.pools_of(run)) if job.request.exclusive else job.request.totals
            state.usage.started(job, totals, state.cluster.size, state.now)
        if job.preemptible and state.rules.preemption:
            state.preemptible.setdefault(job.priority, {})[job.id] = run

    def count_again(self) -> None:
        """Call after `State.set_rules`. What was sent in advance under the former rules is taken back."""
        for job, run in self._state.running.items():
            self._count(run)
            self.review_stoppable(self._state.entries[job])
        for jobs in self.prefetch_queues.values():
            for follower in jobs[1:]:
                self.recall(self._state.entries[follower])

    def follow_limit(self, entry: Entry) -> None:
        """Give the present attempt its job's limit, if that has changed."""
        state, attempt = self._state, entry.attempt
        if attempt is None or attempt.run.job.limit == entry.job.limit:
            return
        run = attempt.run = structs.replace(attempt.run, job=structs.replace(attempt.run.job, limit=entry.job.limit))
        nodes = tuple(share.node for share in run.shares if share.node not in attempt.done)
        state.commands.append(NewLimit(run.job.id, run.attempt, nodes, run.limit))
        if entry.phase is Phase.RUNNING:
            state.running[run.job.id] = run
            if run.job.id in state.preemptible.get(run.job.priority, ()):
                state.preemptible[run.job.priority][run.job.id] = run
            self._lifecycle.policy.limit_changed(run, self._view)

    def _vacate(self, run: Run) -> None:
        state, job = self._state, run.job
        for site in run.sites:
            state.cluster.release(job, state.cluster.pools[site].machine)
        del state.running[job.id]
        state.stoppable.discard(job.id)
        if state.quotas:
            state.quotas.release(job.id)
        if state.usage:
            state.usage.ended(job, run.started, state.now)
        if job.preemptible and state.rules.preemption:
            del state.preemptible[job.priority][job.id]
            if not state.preemptible[job.priority]:
                del state.preemptible[job.priority]

    def review_stoppable(self, entry: Entry) -> None:
        """Call when a job starts, and when its hold or priority changes. A held job would not start again."""
        state, job, attempt = self._state, entry.job, entry.attempt
        if attempt is None or not job.resumable or entry.phase is not Phase.RUNNING:
            return
        is_held = job.held or (job.array is not None and state.entries[job.array].job.held)
        is_ending = attempt.stopping or attempt.done or (attempt.reports and attempt.reports.done == 1)
        if is_held or is_ending or self.loses_its_work(entry):
            state.stoppable.discard(job.id)
        else:
            state.stoppable.add(job, max(attempt.run.started + state.rules.resume.min_run, attempt.protected_until))

    def loses_its_work(self, entry: Entry) -> bool:
        return entry.history is not None and entry.history.losses >= self._state.rules.resume.most_losses

    def report(self, event: Progressed) -> None:
        state, attempt = self._state, self.awaited(event.job, event.attempt, None)
        if attempt is None or event.job not in state.running:
            return
        entry, run = state.entries[event.job], attempt.run
        history = entry.history = entry.history or JobHistory()
        # A report that was delayed on its way seems newer than it is, so the next one may be dated before it.
        is_later = attempt.reports is None or event.time > attempt.reports.time
        if reports := progress.take_report(history, attempt.reports, event.time, event.done):
            if attempt.reports is None:
                for site in run.sites:
                    state.speeds.note_model(state.cluster.sites[site].model, state.cluster.sites[site].speed)
            attempt.reports = reports
            if is_later:
                progress.measure(history, reports, run, state.pace(run), state.speeds)
            if self.loses_its_work(entry) or event.done == 1:
                state.stoppable.discard(event.job)

    def stop(self, entry: Entry, outcome: Outcome, reason: str = "") -> None:
        """Ask for the attempt to be stopped, once. A user's request overrides an earlier reason, except a cancel."""
        attempt = entry.attempt
        assert attempt is not None
        if attempt.stopping is None or (
            outcome in _ON_REQUEST and attempt.stopping not in (outcome, Outcome.CANCELLED)
        ):
            attempt.stopping, attempt.stop_reason = outcome, reason
            self._state.stopping.add(entry.job.id)
            self._state.stoppable.discard(entry.job.id)
            nodes = tuple(share.node for share in attempt.run.shares if share.node not in attempt.done)
            self._state.commands.append(Stop(entry.job.id, entry.attempts, nodes, outcome, reason))

    def recall(self, entry: Entry) -> None:
        attempt = entry.attempt
        if entry.phase is Phase.PREFETCHED and attempt and not attempt.recalled and not attempt.stopping:
            attempt.recalled = True
            self._state.commands.append(Recall(entry.job.id, entry.attempts, attempt.run.shares[0].node))

    def awaited(self, job: int, number: int, node: str | None) -> Attempt | None:
        """The attempt, if it is the job's present one and has a member on that node that has not finished."""
        entry = self._state.entries.get(job)
        if entry is None or entry.attempt is None or entry.attempts != number:
            return None
        attempt = entry.attempt
        if node is None or (node not in attempt.done and any(share.node == node for share in attempt.run.shares)):
            return attempt
        return None

    def finish(self, attempt: Attempt, event: Finished) -> None:
        entry = self._state.entries[event.job]
        attempt.killed |= event.killed
        if attempt.outcome is Outcome.SUCCEEDED:
            attempt.outcome, attempt.exit_code, attempt.detail = event.outcome, event.exit_code, event.detail
        if event.node is not None and len(attempt.done) + 1 < len(attempt.run.shares):
            attempt.done += (event.node,)
            self._state.stoppable.discard(event.job)
            if event.outcome is not Outcome.SUCCEEDED:
                self.stop(entry, event.outcome)
        else:
            if event.node is None and attempt.stopping is Outcome.STOPPED and event.outcome in _OWN_FAILURES:
                attempt.stopping = None  # the executor has found that the signal did not cause this
            self._end(entry, attempt, event.seconds)

    def _end(self, entry: Entry, attempt: Attempt, seconds: float | None) -> None:
        state, run, outcome = self._state, attempt.run, attempt.outcome
        # Unless a user asked for the stop, an attempt that finished its work before the signal came has succeeded.
        if attempt.stopping and (attempt.stopping in _ON_REQUEST or outcome is not Outcome.SUCCEEDED):
            outcome = attempt.stopping
        if outcome is Outcome.STOPPED and attempt.outcome is Outcome.TIMED_OUT:
            outcome = Outcome.TIMED_OUT  # another run would have no time left
        elif outcome in _RUN_AGAIN:
            attempt.detail = attempt.stop_reason or attempt.detail
        state.stopping.discard(run.job.id)
        occupied = entry.phase is Phase.RUNNING
        if occupied:
            self._vacate(run)
        entry.attempt = None
        entry.phase = Phase.BLOCKED
        if entry.job.array is not None:
            self._lifecycle.count_running(entry.job, -1)
        state.commands.append(AttemptEnded(run, state.now, outcome, attempt.exit_code, attempt.detail))
        if attempt.prefetch_queue:
            self._leave_prefetch_queue(attempt.prefetch_queue, run.job.id, occupied)
        if occupied:
            if seconds is not None:  # policies learn from `now - started`, which would include delays in reporting
                run = structs.replace(run, started=state.now - seconds)
            if outcome is Outcome.SUCCEEDED:
                state.note_runtime(state.now - run.started + run.used)
                if self._lifecycle.overdue:
                    self._lifecycle.overdue.work.note_success(run.job, state.now - run.started + run.used)
            elif (run.job.resumable or entry.history) and outcome is not Outcome.RETURNED:
                history = entry.history = entry.history or JobHistory()
                progress.close_run(history, attempt.reports, run, state.pace(run), state.now, outcome, attempt.killed)
            self._lifecycle.policy.ended(run, outcome, self._view)
        self._follow_up(entry, outcome, attempt)

    def _leave_prefetch_queue(self, key: AttemptKey, job: int, led: bool) -> None:
        jobs = self.prefetch_queues[key]
        jobs.remove(job)
        if not jobs:
            del self.prefetch_queues[key]
        elif led:
            attempt = self._state.attempt_of(jobs[0])
            attempt.run = structs.replace(attempt.run, started=self._state.now)
            self._occupy(self._state.entries[jobs[0]], attempt.run)

    def _follow_up(self, entry: Entry, outcome: Outcome, attempt: Attempt) -> None:
        job, now = entry.job, self._state.now
        if outcome is Outcome.RETURNED:
            entry.attempts -= 1
        elif job.renewable and outcome is Outcome.TIMED_OUT and self._may_renew(entry, attempt):
            entry.history = entry.history or JobHistory()
            entry.history.renewals += 1
        elif outcome not in _RUN_AGAIN:
            may_retry = entry.failures < job.retries and (outcome is Outcome.LOST or not job.retry_lost_only)
            if outcome in _FINAL_STATE or not may_retry:
                self._lifecycle.end(
                    entry, _FINAL_STATE.get(outcome, JobState.FAILED), attempt.exit_code, attempt.detail
                )
                return
            doubled = job.retry_delay * 2.0 ** min(entry.failures, 60)
            entry.not_before = now + min(doubled, max(job.retry_delay, LONGEST_BACKOFF))
            entry.failures += 1
        history = entry.history and structs.replace(entry.history, lengths=dict(entry.history.lengths))
        self._state.commands.append(Requeued(job.id, entry.failures, max(entry.not_before, now), history))
        self._lifecycle.review(entry, stopped=outcome is Outcome.STOPPED)
        if entry.phase is not Phase.READY:
            self._reservations.drop(job.id)  # it may have been on its way to other sites

    def _may_renew(self, entry: Entry, attempt: Attempt) -> bool:
        """Whether a job that has reached its limit goes back in the queue. If not, the attempt's detail says why."""
        most, reports = self._state.rules.resume.most_renewals, attempt.reports
        if (entry.history.renewals if entry.history else 0) >= most:
            cause = f"it may go back in the queue only {most} times"
        elif reports and reports.done <= reports.done_before:
            cause = "it does not go back in the queue, because this run reported no further progress"
        else:
            return True
        attempt.detail = f"{attempt.detail}; {cause}" if attempt.detail else cause
        return False

    def on_node(self, name: str) -> list[Run]:
        """Attempts with an unfinished member on the node; those of a prefetch queue in the order sent."""
        machine = self._state.cluster.machines.get(name)
        attempts = []
        for job in machine.holdings if machine else ():
            key = self._state.attempt_of(job).prefetch_queue
            attempts += [self._state.attempt_of(each) for each in (self.prefetch_queues[key] if key else (job,))]
        return [attempt.run for attempt in attempts if name not in attempt.done]
