"""List schedulers: at each event, they book the waiting tasks in order of rank, and start those booked for now."""

from collections.abc import Callable

from duetto.platform.workflows.counters import Readings
from duetto.platform.workflows.graph import TaskNode
from duetto.platform.workflows.planning import PlanningState, TaskStart, WorkflowPolicy
from duetto.policies.workflows.belief import Belief, CollaborativeBelief
from duetto.policies.workflows.bookings import TaskBookings, TaskForecast, shortlist

BeliefMaker = Callable[[PlanningState], Belief]

PARAGON_DELAY_WEIGHT = 0.3
"""How much a second's delay to a neighbour counts, against a second of the task's own."""


class BeliefPolicy(WorkflowPolicy):
    """Keeps a belief about contention up to date."""

    def __init__(self, make_belief: BeliefMaker = Belief) -> None:
        self._make_belief = make_belief

    def attach(self, state: PlanningState) -> None:
        super().attach(state)
        self.belief = self._make_belief(state)

    def started(self, task: TaskNode, device: int) -> None:
        self.belief.started(task, device)

    def ended(self, task: TaskNode, device: int, succeeded: bool) -> None:
        self.belief.ended(task, device, succeeded)

    def observe(self, node: int, readings: Readings) -> None:
        self.belief.observe(node, readings)


class EarliestFinish(BeliefPolicy):
    """Each task goes where it would end first, and waits for a busy device if that is sooner."""

    def choose(self) -> TaskStart | None:
        if not (tasks := shortlist(self.state)):
            return None
        return TaskBookings(TaskForecast(self.state, self.belief, tasks, self.belief.free_in())).first


class Paragon(BeliefPolicy):
    """The same, counting the slowdown that a task would suffer and cause, as learnt by collaborative filtering."""

    def __init__(self, by_arrival: bool = False) -> None:
        super().__init__(CollaborativeBelief)
        self._by_arrival = by_arrival

    def choose(self) -> TaskStart | None:
        if not (tasks := shortlist(self.state, self._by_arrival)):
            return None
        forecast = TaskForecast(self.state, self.belief, tasks, self.belief.free_in())
        return TaskBookings(forecast, PARAGON_DELAY_WEIGHT * forecast.imposed_delay).first
