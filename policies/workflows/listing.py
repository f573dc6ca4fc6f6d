"""List schedulers: at each event, book the ready tasks in order of priority, and start those booked for now."""

from duetto.platform.workflows.counters import Readings
from duetto.platform.workflows.graph import Step
from duetto.platform.workflows.state import Choice, State, WorkflowPolicy
from duetto.policies.workflows.belief import Belief, CollaborativeBelief
from duetto.policies.workflows.outlook import Bookings, Outlook, shortlist


class BelievingPolicy(WorkflowPolicy):
    """Keeps a belief up to date."""

    belief: Belief

    def new_belief(self, state: State) -> Belief:
        return Belief(state)

    def attach(self, state: State) -> None:
        super().attach(state)
        self.belief = self.new_belief(state)

    def started(self, step: Step, unit: int) -> None:
        self.belief.started(step, unit)

    def ended(self, step: Step, unit: int, succeeded: bool) -> None:
        self.belief.ended(step, unit, succeeded)

    def observe(self, node: int, readings: Readings) -> None:
        self.belief.observe(node, readings)


class EarliestFinish(BelievingPolicy):
    """Each task goes where it would end first, and waits for a busy unit if that is sooner. Blind to contention."""

    def __init__(self, by_arrival: bool = False, harm_weight: float = 0.0) -> None:
        self._by_arrival, self._harm_weight = by_arrival, harm_weight

    def choose(self) -> Choice | None:
        if not (steps := shortlist(self.state, self._by_arrival)):
            return None
        outlook = Outlook(self.state, self.belief, steps, self.belief.free_in())
        return Bookings(outlook, self._harm_weight and self._harm_weight * outlook.harm).first


class Paragon(EarliestFinish):
    """The same, counting the interference that a task would suffer and cause, learnt by collaborative filtering."""

    def __init__(self, by_arrival: bool = False, harm_weight: float = 0.3) -> None:
        super().__init__(by_arrival, harm_weight)

    def new_belief(self, state: State) -> Belief:
        return CollaborativeBelief(state)
