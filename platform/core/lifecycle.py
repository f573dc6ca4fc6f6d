"""A job's life outside its attempts: holds, dependencies, start times and arrays, until it is ready or ends."""

import math
from collections import deque
from collections.abc import Mapping
from heapq import heappop, heappush
from itertools import chain, islice
from typing import Any

from msgspec import structs
from sortedcontainers import SortedDict

from duetto.platform.core.admission import FIXED_WHILE_RUNNING
from duetto.platform.core.ageing import OverdueJobs
from duetto.platform.core.arrays import Array
from duetto.platform.core.events import Ended
from duetto.platform.core.jobs import Dependency, Job, JobState, worst_state
from duetto.platform.core.namesakes import Namesakes
from duetto.platform.core.policy import Policy, View
from duetto.platform.core.reservations import Reservations
from duetto.platform.core.restrictions import overlapped_window
from duetto.platform.core.rules import Rules
from duetto.platform.core.state import Entry, Phase, State

_GATES = frozenset(("after", "held", "throttle", "earliest_start", "singleton"))  # an array's, and not its tasks'
# In one decision, the first jobs of the first shapes are checked against maintenance, and only so many are marked.
_FIRST_SHAPES, _FIRST_JOBS, _MOST_MARKED = 64, 12, 256


def _unmeetable(dependency: Dependency, state: JobState) -> str | None:
    """Why the dependency can never be met, now that its job has ended like this."""
    if dependency.on in ("any", "start") or (dependency.on == "success") == (state is JobState.SUCCEEDED):
        return None
    ending = "was cancelled" if state is JobState.CANCELLED else state.replace("_", " ")
    return f"it depends on the {dependency.on} of job {dependency.job}, which {ending}"


def _sortable(rank: float) -> float:
    return math.inf if math.isnan(rank) else float(rank)  # NaN would corrupt the sorted indexes


class JobLifecycle:
    def __init__(self, state: State, reservations: Reservations, policy: Policy, view: View) -> None:
        self._state = state
        self._reservations = reservations
        self.policy = policy
        self._view = view
        self.overdue = OverdueJobs(state, state.rules.ageing) if state.rules.ageing else None
        self.arrays: SortedDict[int, Array] = SortedDict()
        self.arrays_to_expand: dict[int, None] = {}  # they may have tasks to make ready, or may have ended
        self._dependents: dict[int, dict[int, list[Dependency]]] = {}  # by the job awaited, then the job that waits
        self._followers: dict[int, list[tuple[int, Dependency]]] = {}  # by array: those that wait for it task by task
        self.start_awaited: set[int] = set()
        self.may_have_begun: dict[int, None] = {}  # those of `start_awaited` to look at before the next turn
        self.namesakes: Namesakes | None = None  # made for the first singleton
        self.delayed: list[tuple[float, int]] = []  # a heap of the jobs that wait for a retry or their earliest start

    def add(self, entry: Entry, array: Array | None = None) -> None:
        """Enter a job; it stays blocked until `review`."""
        job = entry.job
        self._state.entries[job.id] = entry
        if job.tasks:
            self.arrays[job.id] = array or Array(job)
        elif job.array is not None:
            self.arrays[job.array].made.add(job.id)
        if job.singleton or job.request.exclusive or self.namesakes:
            self._note_traits(job)

    def _note_traits(self, job: Job) -> None:
        if self.namesakes:
            self.namesakes.add(job)
        elif job.singleton:
            self.namesakes = Namesakes(entry.job for entry in self._state.entries.values())
        if job.request.exclusive:
            self._state.review_restricted(exclusive=True)

    def await_dependencies(self, entry: Entry, settled: Mapping[int, JobState] | None) -> bool:
        """Returns False if one can no longer be met, which ends the job."""
        job = entry.job
        for dependency in job.after:
            if dependency.on == "task":
                self._follow_array(job, dependency, settled or {})
                continue
            if dependency.job != job.id and (other := self.find(dependency.job)) is not None:
                if dependency.on == "start":
                    if self._has_begun(other):
                        continue
                    self.start_awaited.add(dependency.job)
                self._dependents.setdefault(dependency.job, {}).setdefault(job.id, []).append(dependency)
                entry.unmet += 1
                continue
            # A job that is neither here nor settled was met, and then dropped from the store: `check` saw it.
            state = (settled or {}).get(dependency.job)
            if state and (cause := _unmeetable(dependency, state)):
                self.end(entry, JobState.CANCELLED, detail=cause)
                return False
        return True

    def _follow_array(self, job: Job, dependency: Dependency, settled: Mapping[int, JobState]) -> None:
        """From now on, each task of the array `job` is made when its corresponding task ends."""
        followers, shift = self._followers.get(dependency.job, []), job.id - dependency.job - dependency.offset
        if (job.id, dependency) in followers:
            return
        array, other = self.arrays[job.id], self.arrays.get(dependency.job)
        for task, state in settled.items():
            cause = _unmeetable(Dependency(task), state)
            if cause and job.id < task + shift <= array.last and (entry := self.find(task + shift)):
                self.end(entry, JobState.CANCELLED, detail=cause)
        if other is not None:
            self._followers[dependency.job] = [*followers, (job.id, dependency)]
            if other.unmade:
                array.in_order_until = min(array.in_order_until, other.first_unmade() - 1 + shift)
                for task in other.made_out_of_order():
                    self._make_corresponding(task, job.id, dependency)

    def _make_corresponding(self, task: int, array: int, dependency: Dependency) -> None:
        own = task + array - dependency.job - dependency.offset
        if array in self.arrays and array < own <= self.arrays[array].last:
            self.find(own)
            self.arrays_to_expand[array] = None

    def _make_all_if_followed(self, array: int) -> None:
        """Call before giving up an array's tasks, so that those that depend on each are cancelled with it."""
        if array in self._followers:
            for task in self.arrays[array].unmade_tasks():
                self._make_task(array, task)

    def awaited_by(self, job: Job) -> list[Dependency]:
        """Its dependencies that have not been met."""
        return [each for each in job.after if each in self._dependents.get(each.job, {}).get(job.id, ())]

    def _stop_awaiting(self, entry: Entry) -> None:
        for dependency in entry.job.after:
            self._dependents.get(dependency.job, {}).pop(entry.job.id, None)
        entry.unmet = 0

    def _has_begun(self, entry: Entry) -> bool:
        if not entry.job.tasks:
            return entry.attempts > (entry.phase is Phase.PREFETCHED)
        array = self.arrays[entry.job.id]
        return not array.unmade and all(self._has_begun(self._state.entries[task]) for task in array.made)

    def note_start(self, job: Job) -> None:
        self.may_have_begun.update((each, None) for each in (job.id, job.array or job.id) if each in self.start_awaited)

    def release_after_starts(self) -> None:
        """This is not done as a job starts, because the policy is then in the middle of its turn."""
        jobs, self.may_have_begun = self.may_have_begun, {}
        for job in jobs:
            if job in self.start_awaited and self._has_begun(self._state.entries[job]):
                self.start_awaited.remove(job)
                for dependent, dependencies in list(self._dependents[job].items()):
                    rest = self._dependents[job][dependent] = [each for each in dependencies if each.on != "start"]
                    if len(rest) < len(dependencies):
                        self._state.entries[dependent].unmet -= len(dependencies) - len(rest)
                        self.review(self._state.entries[dependent])
                    if not rest:
                        del self._dependents[job][dependent]

    def note_adopted(self, job: Job) -> None:
        """A singleton that was running before a restart keeps its turn."""
        owner = job if job.array is None else self._state.entries[job.array].job
        if owner.singleton and self.namesakes and (former := self.namesakes.give_turn(owner)) is not None:
            self.withdraw(self._state.entries[former])

    def array_holding(self, task: int) -> int | None:
        """The array in which this task is yet to be made."""
        for array in self.arrays.irange(maximum=task, reverse=True):
            return array if self.arrays[array].is_unmade(task) else None
        return None

    def find(self, job: int) -> Entry | None:
        """The job's entry. A task that is named before its turn gets one."""
        entry = self._state.entries.get(job)
        if entry is None and (array := self.array_holding(job)) is not None:
            entry = self._make_task(array, job)
            if not entry.unmet:
                self.arrays[array].deferred.add(job)
        return entry

    def _make_task(self, array: int, task: int) -> Entry:
        self.arrays[array].make(task)
        parent = self._state.entries[array]
        entry = self._state.entries[task] = Entry(parent.job.task(task))
        if entry.job.after:
            self.await_dependencies(entry, None)
        return entry

    def review(self, entry: Entry, since: float | None = None, stopped: bool = False) -> None:
        """Make a blocked job ready, if nothing blocks it any more. A task that was `stopped` keeps its place."""
        job = entry.job
        if entry.phase is not Phase.BLOCKED:
            return
        if job.tasks:
            self.arrays_to_expand[job.id] = None
        elif self._must_wait(entry):
            return
        elif job.array is not None and not (stopped and not self._state.entries[job.array].job.held):
            self.arrays[job.array].deferred.add(job.id)
            self.arrays_to_expand[job.array] = None
        else:
            self._enqueue(entry, since)

    def _must_wait(self, entry: Entry) -> bool:
        job = entry.job
        if job.held or entry.unmet:
            return True
        due = entry.not_before if job.earliest_start is None else max(entry.not_before, job.earliest_start)
        if due > self._state.now:
            heappush(self.delayed, (due, job.id))
            return True
        if job.singleton and self.namesakes:
            if self.namesakes.next_to_run(job) != job.id:
                return True
            self.namesakes.give_turn(job)
        return False

    def end_delays(self) -> None:
        while self.delayed and self.delayed[0][0] <= self._state.now:
            entry = self._state.entries.get(heappop(self.delayed)[1])
            if entry is not None:
                self.review(entry)

    def expand_arrays(self) -> bool:
        """Make tasks ready, and end the arrays that have none left. Returns whether any job became ready."""
        before = self._state.ready.count
        while self.arrays_to_expand:
            arrays_to_expand, self.arrays_to_expand = self.arrays_to_expand, {}
            for array_id in arrays_to_expand:
                if array_id in self.arrays:
                    self._expand(self._state.entries[array_id], self.arrays[array_id])
        return self._state.ready.count > before

    def _expand(self, parent: Entry, array: Array) -> None:
        if not array.unmade and not array.made:
            self.end(parent, array.worst)
        elif not self._must_wait(parent):
            while (task := array.next_task()) is not None:
                entry = self._state.entries.get(task) or self._make_task(parent.job.id, task)
                if not entry.unmet:
                    self._enqueue(entry)

    def rank(self, job: Job) -> float:
        return _sortable(self.policy.rank(job, self._view))

    def revise_rank(self, job: int, rank: float) -> None:
        entry = self._state.entries.get(job)
        if entry is not None and entry.phase is Phase.READY:
            self._state.ready.remove(entry.job)
            self._state.ready.add(entry.job, _sortable(rank))

    def _enqueue(self, entry: Entry, since: float | None = None) -> None:
        job = entry.job
        if self._state.restricted or job.request.runs_past is not None:
            job = entry.job = job.running_past(self._runs_past(job))
        self._state.ready.add(job, self.rank(job))
        entry.phase = Phase.READY
        entry.ready_at = self._state.now if since is None else since
        if self.overdue:
            self.overdue.add(entry)
        if job.array is not None:
            self.arrays[job.array].ready += 1

    def _runs_past(self, job: Job) -> float | None:
        return None if job.request.alternatives else overlapped_window(self._state, job)

    def mark_overlapping(self) -> bool:
        """Set `Request.runs_past` for the jobs that a policy would see first. Returns whether more may need it."""
        state, marked = self._state, 0
        while marked < _MOST_MARKED:
            queues = [queue for level in state.ready.levels.values() for queue in level.values()]
            outdated = {
                job.id
                for _, shape in islice(state.shapes.with_room(queues), _FIRST_SHAPES)
                for job in chain(islice(shape.by_rank(), _FIRST_JOBS), islice(shape.by_arrival(), _FIRST_JOBS))
                if self._runs_past(job) != job.request.runs_past
            }
            if not outdated:
                return False
            for entry in map(state.entries.__getitem__, sorted(outdated)):
                self.withdraw(entry)
                self._enqueue(entry, entry.ready_at)
            marked += len(outdated)
        return True

    def set_rules(self, rules: Rules) -> None:
        """The backlog is gone through only if ageing changes, or users begin or cease to have queues of their own."""
        state, former, ageing = self._state, self._state.ready, self._state.rules.ageing
        state.set_rules(rules)
        if state.ready is former and rules.ageing == ageing:
            return
        waiting = [item for level in former.levels.values() for queue in level.values() for item in queue.ranked()]
        self.overdue = OverdueJobs(state, rules.ageing) if rules.ageing else None
        for rank, job_id, job in waiting:
            if state.ready is not former:
                state.ready.add(job, rank)
            if self.overdue:
                self.overdue.add(state.entries[job_id])

    def dequeue(self, entry: Entry) -> None:
        job = entry.job
        self._state.ready.remove(job)
        entry.phase = Phase.BLOCKED
        if self.overdue:
            self.overdue.remove(entry)
        if self._reservations.by_job:
            self._reservations.drop(job.id)
        if job.array is not None:
            self.arrays[job.array].ready -= 1
            self.arrays_to_expand[job.array] = None

    def count_running(self, task: Job, change: int) -> None:
        assert task.array is not None
        self.arrays[task.array].running += change
        self.arrays_to_expand[task.array] = None

    def withdraw(self, entry: Entry) -> None:
        if entry.phase is Phase.READY:
            self.dequeue(entry)
            self.policy.withdrawn(entry.job, self._view)
        elif entry.job.array is not None:
            self.arrays[entry.job.array].deferred.discard(entry.job.id)

    def tasks_of(self, entry: Entry) -> list[Entry]:
        """The entries of an array's tasks; none for another job."""
        made = self.arrays[entry.job.id].made if entry.job.tasks else ()
        return [self._state.entries[task] for task in sorted(made)]

    def close_array(self, entry: Entry) -> list[Entry]:
        """Give up the array's unmade tasks, and return the others; it ends, as cancelled, when they have."""
        array = self.arrays[entry.job.id]
        self._make_all_if_followed(entry.job.id)
        array.unmade, array.worst = 0, JobState.CANCELLED
        self.arrays_to_expand[entry.job.id] = None
        return self.tasks_of(entry)

    def change(self, entry: Entry, changes: Mapping[str, Any], settled: Mapping[int, JobState] | None = None) -> None:
        """Give a job these new fields, and an array's tasks too. One that stays ready keeps its time waited."""
        former, keeps_place = entry.job, _GATES.isdisjoint(changes)
        family = [
            (each, each.ready_at if each.phase is Phase.READY else None) for each in (entry, *self.tasks_of(entry))
        ]
        for each, _ in family:
            self.withdraw(each)
        if "after" in changes:
            self._stop_awaiting(entry)
        for each, _ in family:
            kept = (_GATES if each is not entry else frozenset()) | (
                FIXED_WHILE_RUNNING if each.attempt else frozenset()
            )
            each.job = structs.replace(each.job, **{name: changes[name] for name in changes.keys() - kept})
        job = entry.job
        if job.tasks:
            self.arrays[job.id].throttle = job.throttle or job.tasks
        if not changes.keys().isdisjoint(("name", "after", "singleton", "request")):
            self._reindex(entry, former, any(each.attempt for each, _ in family))
        if "after" in changes and not self.await_dependencies(entry, settled):
            return
        for each, since in family:
            self.review(each, since, stopped=keeps_place and since is not None)

    def _reindex(self, entry: Entry, former: Job, is_under_way: bool) -> None:
        first = self.namesakes.remove(former) if self.namesakes else None
        self._note_traits(entry.job)
        if is_under_way:
            self.note_adopted(entry.job)
        if first is not None:
            self._review_singleton(first)

    def end(self, entry: Entry, state: JobState, exit_code: int | None = None, detail: str = "") -> None:
        """End a job that has no attempt under way, and those that can then never run."""
        to_cancel: deque[tuple[Entry, str]] = deque()
        self._forget(entry, state, exit_code, detail, to_cancel)
        while to_cancel:  # not by recursion, since a chain of dependencies may be long
            entry, detail = to_cancel.popleft()
            if entry.job.id in self._state.entries:
                self._forget(entry, JobState.CANCELLED, None, detail, to_cancel)

    def _forget(
        self, entry: Entry, state: JobState, exit_code: int | None, detail: str, to_cancel: deque[tuple[Entry, str]]
    ) -> None:
        job = entry.job
        if job.tasks:
            self._make_all_if_followed(job.id)
            for task in self.tasks_of(entry):
                self._forget(task, JobState.CANCELLED, None, detail, to_cancel)
            del self.arrays[job.id]
            self._followers.pop(job.id, None)
        elif job.array is not None:
            for follower in self._followers.get(job.array, ()):
                self._make_corresponding(job.id, *follower)
        self.withdraw(entry)
        self._reservations.drop(job.id)  # it may have ended while it was being moved
        del self._state.entries[job.id]
        self._state.commands.append(Ended(job.id, self._state.now, state, exit_code, detail))
        if job.array is not None:
            array = self.arrays[job.array]
            array.made.remove(job.id)
            array.worst = worst_state((array.worst, state))
            self.arrays_to_expand[job.array] = None
            if job.array in self.start_awaited:  # its other tasks may all have begun
                self.may_have_begun[job.array] = None
        if entry.unmet:
            self._stop_awaiting(entry)
        if self.namesakes and (first := self.namesakes.remove(job)) is not None:
            self._review_singleton(first)
        if job.id in self._dependents:
            self.start_awaited.discard(job.id)
            self._tell_dependents(job.id, state, to_cancel)

    def _review_singleton(self, job: int) -> None:
        if self._state.entries[job].job.singleton:
            self.review(self._state.entries[job])

    def _tell_dependents(self, job: int, state: JobState, to_cancel: deque[tuple[Entry, str]]) -> None:
        for dependent, dependencies in self._dependents.pop(job).items():
            entry = self._state.entries[dependent]
            if cause := next(filter(None, (_unmeetable(each, state) for each in dependencies)), None):
                to_cancel.append((entry, cause))
            else:
                entry.unmet -= len(dependencies)
                self.review(entry)
