"""Why a job waits, and when it is expected to start."""

from collections import Counter
from collections.abc import Sequence
from heapq import nlargest
from itertools import islice
from operator import attrgetter

from duetto.platform.core.accounts import Account, format_amount
from duetto.platform.core.admission import describe
from duetto.platform.core.backlog import JobQueue
from duetto.platform.core.jobs import Job
from duetto.platform.core.lifecycle import JobLifecycle
from duetto.platform.core.machines import Pool
from duetto.platform.core.nodes import status_of
from duetto.platform.core.reasons import Explanation, Reason
from duetto.platform.core.reservations import Reservations
from duetto.platform.core.restrictions import account_by_site, longest_run, permitted_later, site_refusal
from duetto.platform.core.state import Entry, Phase, State
from duetto.platform.core.tiers import Tiers
from duetto.platform.core.vacancy import find_opening
from duetto.platform.core.view import CoreView
from duetto.platform.units import MILLI, format_duration

_MOST_COUNTED = 500  # jobs ahead that are looked at one by one; the rest are taken to be like them
_MOST_NAMED = 5
_MOST_FOLLOWED = 12  # waiting dependencies whose own starts are worked out for one explanation
_MOST_PER_JOB = 4


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


class Explainer:
    def __init__(
        self, state: State, lifecycle: JobLifecycle, reservations: Reservations, tiers: Tiers, view: CoreView
    ) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self._reservations = reservations
        self._tiers = tiers
        self._view = view
        self._ends: dict[int, float | None] = {}  # of the waiting dependencies that this explanation has followed

    def why(self, job_id: int) -> Explanation:
        self._ends.clear()
        return self._why(job_id)

    def _why(self, job_id: int) -> Explanation:
        entry = self._state.entries.get(job_id)
        if entry is None:
            if (array := self._lifecycle.array_holding(job_id)) is None:
                return Explanation(Reason.NOT_WAITING, "it is not in the queue")
            return self._why_array(self._state.entries[array], job_id)
        if entry.attempt is not None:
            nodes = _some([share.node for share in entry.attempt.run.shares])
            doing = "running" if entry.phase is Phase.RUNNING else "next in line behind other short jobs"
            if reason := entry.attempt.stop_reason:
                return Explanation(Reason.NOT_WAITING, f"it is being stopped on {nodes}, {reason}")
            return Explanation(Reason.NOT_WAITING, f"it is {doing} on {nodes}")
        if entry.job.tasks:
            return self._why_array(entry, None)
        if entry.phase is Phase.READY:
            return self._why_ready(entry.job)
        if blocked := self._why_blocked(entry):
            return blocked
        assert entry.job.array is not None
        return self._why_array(self._state.entries[entry.job.array], job_id)

    def _why_blocked(self, entry: Entry) -> Explanation | None:
        job, state = entry.job, self._state
        if job.held:
            return Explanation(Reason.HELD, "it is held until it is released")
        if entry.unmet:
            unmet = self._lifecycle.awaited_by(job)
            to_end = [each.job for each in unmet if each.on != "start"]
            awaited = to_end or [each.job for each in unmet]
            start = self._last_end(to_end) if len(to_end) == len(unmet) else None
            names = [str(each) for each in dict.fromkeys(awaited)]
            which = f"job {names[0]}, which has" if len(names) == 1 else f"jobs {_some(names)}, which have"
            return Explanation(
                Reason.DEPENDENCY, f"it depends on {which} not {'ended' if to_end else 'started'}", start
            )
        if job.earliest_start is not None and job.earliest_start > max(state.now, entry.not_before):
            detail = f"its earliest start is in {format_duration(job.earliest_start - state.now)}"
            return Explanation(Reason.EARLIEST_START, detail, job.earliest_start)
        if entry.not_before > state.now:
            wait = format_duration(entry.not_before - state.now)
            detail = f"attempt {entry.attempts} failed; retry {entry.failures} of {job.retries} is due in {wait}"
            return Explanation(Reason.BACKOFF, detail, entry.not_before)
        namesakes = self._lifecycle.namesakes
        if job.singleton and namesakes and (other := namesakes.next_to_run(job)) != job.id:
            detail = f"jobs named {job.name!r} run one at a time, and job {other} has not ended"
            return Explanation(Reason.SINGLETON, detail, self._last_end([other]))
        return None

    def _last_end(self, jobs: list[int]) -> float | None:
        """Of the jobs that wait, only the latest and the longest are followed, as they are likely to end last."""
        state = self._state
        waiting = [state.entries[each].job for each in jobs if each not in state.running]
        if any(job.held or job.tasks for job in waiting):
            return None
        if len(waiting) > _MOST_PER_JOB:
            half = _MOST_PER_JOB // 2
            waiting = nlargest(half, waiting, key=attrgetter("id")) + nlargest(half, waiting, key=state.expected_work)
        ends = [state.expected_end(state.running[each]) for each in jobs if each in state.running]
        for job in waiting:
            if job.id not in self._ends and len(self._ends) < _MOST_FOLLOWED:
                self._ends[job.id] = None
                if (start := self._why(job.id).expected_start) is not None:
                    self._ends[job.id] = start + state.expected_work(job)
            if (end := self._ends.get(job.id)) is None:
                return None
            ends.append(end)
        return max(ends, default=None)

    def _why_array(self, parent: Entry, task: int | None) -> Explanation:
        """For a task that its array has not yet made ready. With no task, it is for the array's next one."""
        if blocked := self._why_blocked(parent):
            return blocked
        state, job, array = self._state, parent.job, self._lifecycle.arrays[parent.job.id]
        tasks = self._lifecycle.tasks_of(parent)
        ready = next((each.job for each in tasks if each.phase is Phase.READY), None)
        if ready is not None:
            first = self._why_ready(ready)
        elif array.throttled and (array.unmade or array.deferred):
            ends = [state.expected_end(state.running[each.job.id]) for each in tasks if each.job.id in state.running]
            detail = f"its array may run {job.throttle:,} at once, and that many are running"
            first = Explanation(Reason.THROTTLE, detail, min(ends, default=None))
        elif other := next((each for each in tasks if each.attempt is None and each.job.id != task), None):
            return self._why_blocked(other) or Explanation(Reason.POLICY, "it has not been considered yet")
        elif array.unmade and (followed := [str(each.job) for each in job.after if each.on == "task"]):
            return Explanation(
                Reason.DEPENDENCY, f"each task waits for the corresponding task of job {_some(followed)}"
            )
        elif array.unmade or array.deferred:
            return Explanation(Reason.POLICY, "it has not been considered yet")
        else:
            return Explanation(Reason.NOT_WAITING, "all of its tasks have started")
        if task is None or first.expected_start is None:
            return first
        waves = max(task - (array.last - array.unmade), 0) // max(array.running, 1)
        return Explanation(first.reason, first.detail, first.expected_start + waves * state.expected_work(job))

    def _why_ready(self, job: Job) -> Explanation:
        state, request = self._state, job.request
        if reservation := self._reservations.by_job.get(job.id):
            nodes = _some([pool.machine.name for pool in reservation.pools])
            if reservation.preempting:
                return Explanation(Reason.PREEMPTING, f"jobs on {nodes} are being stopped for it", state.now)
            detail = f"it needs {describe(request)}; room is reserved for it on {nodes}"
            return Explanation(Reason.RESOURCES, detail, max(reservation.start, state.now))
        if state.restricted and (restricted := self._why_restricted(job)):
            return restricted
        opening = find_opening(state.cluster, state.running, job, state.now, state.expected_end)
        if opening is None:
            return Explanation(Reason.NO_NODE, self._absent_nodes(job))
        account = state.quotas.account(job.user) if state.quotas else None
        if account and (over_quota := self._why_quota(account, request.totals)):
            return over_quota
        ahead, seconds = self._ahead(job)
        start = opening.start + seconds
        queue = "; ahead of it: " + ", ".join(f"{count:,} {why}" for why, count in ahead.items()) if ahead else ""
        room = self._view.has_room(request) & (self._view.speeds(job) > 0)
        if (count := state.cluster.layout.count_machines(room)) < request.nodes:
            detail = f"it needs {describe(request)}, but {self._shortage(job, count)}{queue}"
            return Explanation(Reason.RESOURCES, detail, start)
        pools = (state.cluster.pools[site] for site in room.nonzero()[0].tolist())
        borrowing = not state.affords(job, False)
        admitted = {pool.machine for pool in pools if self._reservations.admits(job, pool, borrowing)}
        if len(admitted) < request.nodes and self._reservations.by_job:
            reservation = max(self._reservations.by_job.values(), key=lambda each: each.urgency)
            detail = (
                f"the free room is reserved for job {reservation.job.id}; a short enough time limit would let it in"
            )
            return Explanation(
                Reason.RESERVATION, detail, max(start, reservation.start + state.expected_work(reservation.job))
            )
        detail = f"it would fit now, but the policy waits for a better place, or keeps this one for another job{queue}"
        return Explanation(Reason.POLICY, detail, start)

    def _shortage(self, job: Job, nodes_with_room: int) -> str:
        if nodes_with_room:
            return f"that is free on only {nodes_with_room:,}"
        if job.request.exclusive:
            return "every node that suits it has other jobs"
        request, table, usable = job.request, self._state.cluster.table(), self._view.speeds(job) > 0
        for resource, amount, free in (
            ("GPUs", request.milligpus, table.largest),
            ("FPGAs", request.fpgas * MILLI, table.fpgas * MILLI),
            ("NPUs", request.npus * MILLI, table.largest),
            ("CPU units", request.cpu_units * MILLI, table.units * MILLI),
            ("CPUs", request.millicpus, table.cpus),
            ("memory", request.memory, table.memory),
        ):
            if amount > (most := max(int(free[usable].max()), 0)):
                enough = f"more than {format_amount(resource, most)}" if most else f"any {resource}"
                return f"no node that suits it has {enough} free"
        return "no node has all of that free"

    def _absent_nodes(self, job: Job) -> str:
        layout = self._state.cluster.layout
        usable = layout.speeds(job, layout.suited(job.request)).nonzero()[0].tolist()
        machines = dict.fromkeys(layout.pools[site].machine for site in usable)
        absent = [f"{each.name} is {status_of(each).state}" for each in machines if not each.open]
        return f"too few nodes that could hold it are in service: {_some(absent) or 'the cluster has shrunk'}"

    def _why_restricted(self, job: Job) -> Explanation | None:
        """If the job would have room, or enough nodes, but for maintenance or a quota that depends on the site."""
        state, request, layout = self._state, job.request, self._state.cluster.layout
        usable = (layout.pools[site] for site in layout.speeds(job, layout.suited(request)).nonzero()[0].tolist())
        pools = [pool for pool in usable if pool.machine.present and pool.machine.drained is None]
        refusals = {pool: reason for pool in pools if (reason := site_refusal(state, job, pool, borrowing=True))}
        for among in ([pool for pool in pools if pool.machine.free.holds(request, pool)], pools):
            permitted = {pool.machine for pool in among if pool not in refusals}
            if len(permitted) < request.nodes <= len({pool.machine for pool in among}):
                break
        else:
            return None
        refused = [pool for pool in among if pool in refusals]
        account = account_by_site(state, job)
        if account and (pool := next((each for each in refused if refusals[each] is Reason.QUOTA), None)):
            return self._why_quota(account, account.amounts_like(request, pool))
        return self._why_maintenance(job, pools, refused)

    def _why_maintenance(self, job: Job, usable: list[Pool], refused: list[Pool]) -> Explanation:
        state, maintenance, seconds = self._state, self._state.maintenance, longest_run(self._state, job)
        last = max(refused, key=lambda pool: pool.machine.closes_at).machine  # it has the most time left
        window = maintenance.next_on(last)
        assert window is not None
        nodes = _some(list(dict.fromkeys(pool.machine.name for pool in refused if window.covers(pool.machine))))
        if window.begins <= state.now:
            detail = f"{window.description} on {nodes} ends in {format_duration(window.ends - state.now)}"
        else:
            cause = f"its time limit is {format_duration(job.limit)}" if job.limit else "it has no time limit"
            left = format_duration(window.begins - state.now)
            detail = (
                f"{cause}, and {window.description} on {nodes} begins in {left}; "
                "a time limit that ends before then would let it use those nodes"
            )
        gaps = [maintenance.first_gap(each, state.now, seconds) for each in {pool.machine for pool in usable}]
        after_window = sorted(gaps)[job.request.nodes - 1]
        if after_window <= state.now:  # enough nodes have no maintenance ahead, but they are busy
            after_window = min(gap for gap in gaps if gap > state.now)
        permitted = permitted_later(state, job, borrowing=True)
        elsewhere = find_opening(state.cluster, state.running, job, state.now, state.expected_end, 0.0, permitted)
        return Explanation(
            Reason.MAINTENANCE, detail, min(after_window, elsewhere.start) if elsewhere else after_window
        )

    def _why_quota(self, account: Account, amounts: Sequence[int]) -> Explanation | None:
        state, position = self._state, account.excess(amounts, borrowing=True)
        if state.quotas is None or position is None:
            return None
        resource, most = account.resources[position], account.ceiling[position]
        excess, start = account.used[position] + amounts[position] - most, None
        held = {job: each[position] for job, (payer, each) in state.quotas.charges.items() if payer is account}
        for run in sorted(map(state.running.__getitem__, held), key=state.expected_end):
            excess -= held[run.job.id]
            if excess <= 0:
                start = state.expected_end(run)
                break
        used, allowed = format_amount(resource, account.used[position]), format_amount(resource, most)
        return Explanation(Reason.QUOTA, f"the quota {account.name!r} allows {allowed}, with {used} in use", start)

    def _queues_ahead(self, job: Job) -> list[tuple[str, JobQueue, int]]:
        """Why each queue comes before the job, and how many of its jobs do."""
        levels, own_key = self._state.ready.levels, self._state.ready.user_key(job)
        level = levels[job.priority]
        queues = [
            ("of higher priority", queue, len(queue))
            for priority, other in levels.items()
            if priority > job.priority
            for queue in other.values()
        ]
        tiers, mark = self._tiers.order(level), level[own_key].item(job)
        for user, queue in level.items():
            if tiers[user] < tiers[own_key]:
                queues.append(("of users who have had less", queue, len(queue)))
            elif tiers[user] == tiers[own_key]:
                queues.append(("in the policy's order", queue, queue.count_before(mark)))
        return queues

    def _ahead(self, job: Job) -> tuple[Counter[str], float]:
        """The waiting jobs that come before this one and could take its devices, and the time that they will take.

        A job that could also run elsewhere counts by the share of its choices that lie on this one's sites.
        """
        state, queues = self._state, self._queues_ahead(job)
        sizes, speeds = state.cluster.layout.capacity.largest, self._view.speeds(job)
        own_sizes = sizes * (speeds > 0)
        ahead: Counter[str] = Counter()
        work = 0.0
        for why, queue, count in queues:
            sample = list(islice(queue.by_rank(), min(count, _MOST_COUNTED // len(queues) + 1)))
            rivals = 0
            for other in sample:
                if other.request.kind == job.request.kind and (shared := own_sizes @ self._view.speeds(other)):
                    share = float(shared) / float(sizes @ self._view.speeds(other))
                    work += share * state.expected_work(other) * other.request.size * count / len(sample)
                    rivals += 1
            if rivals:
                ahead[why] += round(rivals * count / len(sample))
        return ahead, float(work / (sizes @ speeds))
