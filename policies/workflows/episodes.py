"""One exploring run of the agent, with its decisions and what each cost, cut into sequences for the trainers."""

from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duetto.platform.workflows.graph import Graph
from duetto.platform.workflows.machine import Floats
from duetto.platform.workflows.simulation import Arrival, Simulation
from duetto.platform.workflows.state import Choice
from duetto.platform.workflows.world import World
from duetto.policies.training.task import Rollout, Weights
from duetto.policies.workflows.observation import Decision, teacher_logits
from duetto.policies.workflows.symphony import BeliefName, Symphony

SEQUENCE = 8
DISCOUNT_TASKS = 6.0  # the discount's time constant, in mean task times
TRACE_TASKS = 3.0  # the same for the advantage's eligibility trace
TRACE_PER_DECISION = 0.96
USUAL_SLOWDOWN = 1.3


class Episode(Symphony):
    """Samples its actions, from the network or from the teacher.

    The cost is the time that workflows spend in the system. A potential, the time that they are estimated still to
    need, shapes it so that a slow start costs at once. The potential reads the simulator; the agent never sees it.
    """

    def __init__(
        self, weights: Weights, belief: BeliefName, stream: list[Arrival], world: World, imitate: bool
    ) -> None:
        super().__init__(weights, belief)
        self._imitate = imitate
        self._random = np.random.default_rng(world.seed)
        self._steps: list[dict[str, Any]] = []
        self._rewards: list[float] = []
        self._potential = self._time = 0.0
        self._present: list[Graph] = []
        self._capacity = np.bincount(world.machine.kind_of, world.machine.worth, 3) + 1e-9
        self.simulation = Simulation(stream, world, self)

    def choose(self) -> Choice | None:
        if self.state.graphs != self._present:  # an arrival is no decision's fault
            self._settle([graph for graph in self.state.graphs if graph in self._present])
            self._present = list(self.state.graphs)
            self._potential = self._time_needed(self._present)
        return super().choose()

    def act(self, decision: Decision) -> int:
        self._settle(self._present)
        seen, memory = decision.observe(), {"hidden": self.hidden, "cell": self.cell}
        logits, value = self.think(seen)
        logits = teacher_logits(decision) if self._imitate else logits
        action = int((logits + self._random.gumbel(size=len(logits))).argmax())
        log_prob = logits[action] - np.logaddexp.reduce(logits)
        self._steps.append(
            {"seen": seen, "action": action, **memory, "log_prob": log_prob, "value": value, "time": self.state.now}
        )
        self._rewards.append(0.0)
        return action

    def _settle(self, graphs: list[Graph]) -> None:
        """Charge the latest decision with what has happened since the last settlement."""
        potential = self._time_needed(graphs)
        if self._rewards:
            self._rewards[-1] -= len(self._present) * (self.state.now - self._time) + potential - self._potential
        self._potential, self._time = potential, self.state.now

    def _time_needed(self, graphs: list[Graph]) -> float:
        state, machine, simulation = self.state, self.state.machine, self.simulation
        # Unstarted work is counted as slowed down too, or putting a task off would look like a gain.
        usual = USUAL_SLOWDOWN if machine.resources else 1.0
        waits = np.maximum(0, simulation.starts - state.now)
        lefts = waits + (simulation.ends - state.now - waits) * simulation.world.slowdowns() / simulation.slowdowns
        paths = {graph: [usual * ready[0].tail for ready in graph.ready.values()] or [0.0] for graph in graphs}
        work = {graph: usual * np.array(graph.work_by_kind) for graph in graphs}
        for unit, step in state.running.items():
            if step.graph in paths:
                paths[step.graph].append(lefts[unit] + usual * (step.tail - step.shortest))
                work[step.graph][machine.kind_of[unit]] += lefts[unit] * machine.worth[unit]
        ahead, total = np.zeros(3), 0.0
        for graph in sorted(graphs, key=lambda graph: work[graph].sum()):
            ahead += work[graph] / self._capacity
            total += np.hypot(max(paths[graph]), ahead.max())
        return total

    def rollout(self) -> Rollout:
        self.simulation.run()
        count = len(self._steps)
        if not count:
            raise RuntimeError("the stream left the agent no choice to learn from")
        steps = {key: [step[key] for step in self._steps] for key in self._steps[0]}
        task_time = fmean(graph.typical for graph in self.simulation.graphs) + 1e-12
        values = np.array(steps["value"])
        rewards = np.array(self._rewards) / (DISCOUNT_TASKS * task_time)
        advantage = _advantages(rewards, values, np.diff(steps["time"]) / task_time)
        seen = {name: _sequences([one[name] for one in steps["seen"]]) for name in steps["seen"][0]}
        return Rollout(
            inputs={
                "seen": seen,
                "action": _sequences(steps["action"], np.int64),
                "hidden": np.array(steps["hidden"][::SEQUENCE]),
                "cell": np.array(steps["cell"][::SEQUENCE]),
            },
            log_prob=_sequences(steps["log_prob"]),
            advantage=_sequences(advantage),
            value_target=_sequences(advantage + values),
            weight=_sequences(np.ones(count)),
            decisions=count,
            metrics={"completion_in_task_times": self.simulation.mean_completion_time / task_time},
        )


def _advantages(rewards: Floats, values: Floats, gaps: Floats) -> Floats:
    """Generalised advantage estimation, discounted by elapsed time."""
    discounts = np.append(np.exp(-gaps / DISCOUNT_TASKS), 0)
    traces = TRACE_PER_DECISION * discounts * np.append(np.exp(-gaps / TRACE_TASKS), 0)
    advantage = rewards + discounts * np.append(values[1:], 0) - values
    for index in reversed(range(len(gaps))):
        advantage[index] += traces[index] * advantage[index + 1]
    return np.asarray(advantage)


def _sequences(values: Any, dtype: type = np.float32) -> NDArray[Any]:
    array: NDArray[Any] = np.asarray(values, dtype)
    padding: NDArray[Any] = np.zeros((-len(array) % SEQUENCE, *array.shape[1:]), dtype)
    return np.concatenate([array, padding]).reshape(-1, SEQUENCE, *array.shape[1:])
