"""The policy of the core for workflows' tasks. It asks each workflow's own policy, live and in simulation alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from duetto.platform.core.admission import describe
from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.policy import Policy, Proposal, View
from duetto.platform.errors import DuettoError
from duetto.platform.workflows.graph import TaskGraph, TaskNode
from duetto.platform.workflows.planning import PlanningState

_PAUSE = 1e-3


class TaskDispatcher(Policy):
    """Its caller submits each graph's `due` tasks as jobs before a decision, and tells it of them with `link`."""

    def __init__(
        self, on_failure: Callable[[PlanningState], None] | None = None, most_starts: int | None = None
    ) -> None:
        """A live service gives `on_failure`, which is called in place of raising a policy's error.

        It also bounds the starts of one turn, so that it can answer calls between turns.
        """
        self.states: list[PlanningState] = []
        self._tasks: dict[int, tuple[PlanningState, TaskNode]] = {}  # by job
        self._on_failure, self._most_starts = on_failure, most_starts
        self._was_cut_short = False

    def link(self, state: PlanningState, task: TaskNode, job: Job) -> None:
        """The job, which the core has already, is this task's."""
        self._tasks[job.id], task.job = (state, task), job
        if run := state.view.running.get(job.id):
            self.started(run, state.view)
        elif not job.held:
            self.rank(job, state.view)

    def remove(self, state: PlanningState, graph: TaskGraph) -> None:
        """Stops following the graph. Those of its jobs that still run count as other jobs."""
        for task in graph.tasks:
            if task.job:
                self._tasks.pop(task.job.id, None)
        with self.guarding(state):
            state.remove(graph)

    def propose(self, view: View) -> Iterator[Proposal]:
        for state in self.states.copy():
            if self._is_current(state, view) and any(graph.waiting for graph in state.graphs):
                with self.guarding(state):
                    yield from self._ask(state, view)

    def _ask(self, state: PlanningState, view: View) -> Iterator[Proposal]:
        state.begin_turn()
        starts = 0
        while starts != self._most_starts:
            if (start := state.policy.choose()) is None:
                return
            proposal = state.proposal(start)
            if reason := view.refusal(proposal):
                raise DuettoError(
                    f"the policy chose a start of task {start.task.spec.name!r} that is refused: {reason}"
                )
            yield proposal
            starts += 1
        self._was_cut_short = True

    def wake_at(self, view: View) -> float | None:
        was_cut_short, self._was_cut_short = self._was_cut_short, False
        return view.now + _PAUSE if was_cut_short else None

    def rank(self, job: Job, view: View) -> float:
        if job.id in self._tasks and job.request.alternatives:
            state, task = self._tasks[job.id]
            task.job = job
            if job.request.alternatives != tuple(task.requests):  # It was submitted before the cluster changed.
                task.use_requests(job.request.alternatives)
            state.set_waiting(task, bool(task.requests))
        return 0.0

    def explain(self, job: Job, view: View) -> str:
        if job.id in view.running or not (others := job.request.alternatives[1:]):
            return ""
        return f"Its workflow's policy may also run it with {', or with '.join(map(describe, others))}"

    def withdrawn(self, job: Job, view: View) -> None:
        if job.id in self._tasks:
            state, task = self._tasks[job.id]
            state.set_waiting(task, False)

    def started(self, run: Run, view: View) -> None:
        for state in self.states:
            state.note_bitstream(run)
        if run.job.id in self._tasks:
            state, task = self._tasks[run.job.id]
            if task.run is None and self._is_current(state, view):  # A change of the queue's policy repeats this call.
                with self.guarding(state):
                    state.started(task, run)

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        if run.job.id in self._tasks:
            state, task = self._tasks[run.job.id]
            if succeeded := outcome is Outcome.SUCCEEDED:
                del self._tasks[run.job.id]
            with self.guarding(state):
                state.ended(task, run.started, succeeded)

    @staticmethod
    def _is_current(state: PlanningState, view: View) -> bool:
        """A state is out of date once a new node has joined, and its owner then makes another."""
        return len(state.devices.sites) == len(view.sites)

    @contextmanager
    def guarding(self, state: PlanningState) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self._on_failure is None:
                raise
            self._on_failure(state)
