"""A job's life outside its attempts: holds, dependencies, back-off and arrays, until it is ready or ends."""

import math
from collections import deque
from collections.abc import Mapping
from heapq import heappop, heappush

from msgspec import structs
from sortedcontainers import SortedDict

from duetto.platform.core.ageing import OverdueJobs
from duetto.platform.core.arrays import Array
from duetto.platform.core.events import Ended
from duetto.platform.core.jobs import Dependency, Job, JobState, worst_state
from duetto.platform.core.policy import Policy, View
from duetto.platform.core.reservations import Reservations
from duetto.platform.core.state import Entry, Phase, State


def _unmeetable(dependency: Dependency, state: JobState) -> str | None:
    """Why the dependency can never be met, now that its job has ended like this."""
    if dependency.on == "any" or (dependency.on == "success") == (state is JobState.SUCCEEDED):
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
        self.arrays_to_expand: dict[int, None] = {}  # they may have tasks to let in, or may be over
        self._dependents: dict[int, dict[int, list[Dependency]]] = {}  # by the job awaited, then the job that waits
        self.backoffs: list[tuple[float, int]] = []

    def add(self, entry: Entry, array: Array | None = None) -> None:
        """Enter a job; it stays blocked until `review`."""
        job = entry.job
        self._state.entries[job.id] = entry
        if job.tasks:
            self.arrays[job.id] = array or Array(job)
        elif job.array is not None:
            self.arrays[job.array].made.add(job.id)

    def await_dependencies(self, entry: Entry, settled: Mapping[int, JobState] | None) -> bool:
        """Returns False if one can no longer be met, which ends the job."""
        job = entry.job
        for dependency in job.after:
            if dependency.job != job.id and self.find(dependency.job) is not None:
                self._dependents.setdefault(dependency.job, {}).setdefault(job.id, []).append(dependency)
                entry.unmet += 1
                continue
            # A job that is neither here nor settled was met, and then dropped from the store: `check` saw it.
            state = (settled or {}).get(dependency.job)
            if state and (cause := _unmeetable(dependency, state)):
                self.end(entry, JobState.CANCELLED, detail=cause)
                return False
        return True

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
            self.arrays[array].deferred.add(job)
        return entry

    def _make_task(self, array: int, task: int) -> Entry:
        self.arrays[array].make(task)
        parent = self._state.entries[array]
        entry = self._state.entries[task] = Entry(parent.job.task(task))
        return entry

    def review(self, entry: Entry, since: float | None = None, stopped: bool = False) -> None:
        """Make a blocked job ready, if nothing blocks it any more. A task that was `stopped` keeps its place."""
        job = entry.job
        if entry.phase is not Phase.BLOCKED:
            return
        if job.tasks:
            self.arrays_to_expand[job.id] = None
        elif job.held or entry.unmet:
            return
        elif entry.not_before > self._state.now:
            heappush(self.backoffs, (entry.not_before, job.id))
        elif job.array is not None and not (stopped and not self._state.entries[job.array].job.held):
            self.arrays[job.array].deferred.add(job.id)
            self.arrays_to_expand[job.array] = None
        else:
            self._enqueue(entry, since)

    def end_backoffs(self) -> None:
        while self.backoffs and self.backoffs[0][0] <= self._state.now:
            entry = self._state.entries.get(heappop(self.backoffs)[1])
            if entry is not None:
                self.review(entry)

    def expand_arrays(self) -> bool:
        """Let tasks in, and end the arrays that have none left. Returns whether any job became ready."""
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
        elif not parent.job.held and not parent.unmet:
            while (task := array.next_task()) is not None:
                self._enqueue(self._state.entries.get(task) or self._make_task(parent.job.id, task))

    def rank(self, job: Job) -> float:
        return _sortable(self.policy.rank(job, self._view))

    def revise_rank(self, job: int, rank: float) -> None:
        entry = self._state.entries.get(job)
        if entry is not None and entry.phase is Phase.READY:
            self._state.ready.remove(entry.job)
            self._state.ready.add(entry.job, _sortable(rank))

    def _enqueue(self, entry: Entry, since: float | None = None) -> None:
        job = entry.job
        self._state.ready.add(job, self.rank(job))
        entry.phase = Phase.READY
        entry.ready_at = self._state.now if since is None else since
        if self.overdue:
            self.overdue.add(entry)
        if job.array is not None:
            self.arrays[job.array].ready += 1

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
        array.unmade, array.worst = 0, JobState.CANCELLED
        self.arrays_to_expand[entry.job.id] = None
        return self.tasks_of(entry)

    def set_held(self, entry: Entry, held: bool) -> None:
        if entry.job.held == held:
            return
        for each in (entry, *self.tasks_of(entry)):
            self.withdraw(each)
            if each is entry:
                entry.job = structs.replace(entry.job, held=held)
            self.review(each)

    def set_priority(self, entry: Entry, priority: int) -> None:
        for each in (entry, *self.tasks_of(entry)):
            if each.job.priority != priority:
                was_ready = each.phase is Phase.READY
                if was_ready:
                    self.withdraw(each)
                each.job = structs.replace(each.job, priority=priority)
                if was_ready:
                    self._enqueue(each, each.ready_at)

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
            for task in self.tasks_of(entry):
                self._forget(task, JobState.CANCELLED, None, detail, to_cancel)
            del self.arrays[job.id]
        self.withdraw(entry)
        self._reservations.drop(job.id)  # it may have ended while it was being moved
        del self._state.entries[job.id]
        self._state.commands.append(Ended(job.id, self._state.now, state, exit_code, detail))
        if job.array is not None:
            array = self.arrays[job.array]
            array.made.remove(job.id)
            array.worst = worst_state((array.worst, state))
            self.arrays_to_expand[job.array] = None
        if entry.unmet:
            for dependency in job.after:
                self._dependents.get(dependency.job, {}).pop(job.id, None)
        if job.id in self._dependents:
            self._tell_dependents(job.id, state, to_cancel)

    def _tell_dependents(self, job: int, state: JobState, to_cancel: deque[tuple[Entry, str]]) -> None:
        for dependent, dependencies in self._dependents.pop(job).items():
            entry = self._state.entries[dependent]
            if cause := next(filter(None, (_unmeetable(each, state) for each in dependencies)), None):
                to_cancel.append((entry, cause))
            else:
                entry.unmet -= len(dependencies)
                self.review(entry)
