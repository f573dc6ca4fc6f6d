"""A simulation that pauses whenever the dual agents would be asked.

The question comes from deep inside the core's round, so the simulation has a thread of its own, and takes turns with
its caller. Only one of the two ever runs, which keeps an episode deterministic.
"""

import math
import threading
import weakref
from collections.abc import Sequence
from queue import SimpleQueue
from statistics import fmean
from typing import NamedTuple

from duetto.platform.errors import InputError
from duetto.platform.simulation.simulator import Simulation
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.policies.objective import Objective
from duetto.policies.priced.spaces import Actions, Observation
from duetto.policies.priced.trained import AgentPricesPolicy


class Turn(NamedTuple):
    observation: Observation | None  # None once every job has ended
    cost: float  # so far: jobs' time in the system, as mean JCT over mean run time; at the end, the objective's
    metrics: dict[str, float]  # at the end


class Episode:
    def __init__(self, topology: Topology, jobs: Sequence[TraceJob], objective: Objective) -> None:
        self._stand_in = _StandIn()
        self.close = weakref.finalize(self, self._stand_in.answers.put, None)
        threading.Thread(target=self._stand_in.play, args=(topology, jobs, objective), daemon=True).start()
        self.turn = self._next_turn()

    def answer(self, actions: Actions) -> None:
        self._stand_in.answers.put(actions)
        self.turn = self._next_turn()

    def _next_turn(self) -> Turn:
        turn = self._stand_in.turns.get()
        if isinstance(turn, Exception):
            self.turn = Turn(None, 0, {})
            raise turn
        return turn


class _StandIn:
    """Takes the agents' place in the simulation's thread."""

    def __init__(self) -> None:
        self.turns: SimpleQueue[Turn | Exception] = SimpleQueue()
        self.answers: SimpleQueue[Actions | None] = SimpleQueue()
        self._cost = 0.0

    def act(self, observation: Observation) -> Actions:
        self.turns.put(Turn(observation, self._cost, {}))
        if (actions := self.answers.get()) is None:
            raise EOFError("the episode was abandoned")  # unwinds the simulation, and so ends its thread
        return actions

    def play(self, topology: Topology, jobs: Sequence[TraceJob], objective: Objective) -> None:
        try:
            work = sum(entry.runtime for entry in jobs)
            simulation = Simulation(jobs, topology, AgentPricesPolicy(self, objective))
            present, since = 0, simulation.now
            while work and simulation.advance():
                self._cost += present * (simulation.now - since) / work
                simulation.decide()
                present, since = simulation.core.pending + len(simulation.core.running), simulation.now
            metrics = simulation.result().metrics()
            if not metrics["mean_jct"]:
                raise InputError("the workload has no job that takes time and fits the topology")
            cost = objective.cost(metrics, fmean(entry.runtime for entry in jobs))
            self.turns.put(Turn(None, math.exp(cost), metrics))
        except Exception as error:
            self.turns.put(error)
