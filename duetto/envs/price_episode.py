"""A simulation that pauses whenever the booking rule needs prices.

That happens in the middle of the core's decision, so the simulation has a thread of its own, and takes turns with
its caller. Only one of the two ever runs, which keeps an episode deterministic.
"""

import math
import threading
import weakref
from collections.abc import Sequence
from queue import SimpleQueue
from statistics import fmean
from typing import NamedTuple

from duetto.envs.problems import NO_JOBS
from duetto.platform.errors import InputError
from duetto.platform.simulation.simulator import Simulation
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.policies.objective import Objective
from duetto.policies.priced.spaces import Actions, Observation
from duetto.policies.priced.trained import AgentPricesPolicy


class Pause(NamedTuple):
    observation: Observation | None  # None once every job has ended
    cost: float  # so far: jobs' time in the system, as mean JCT over mean run time; at the end, the objective's
    metrics: dict[str, float]  # at the end


class PriceEpisode:
    def __init__(self, topology: Topology, jobs: Sequence[TraceJob], objective: Objective) -> None:
        self._agents = _WaitingAgents()
        self.close = weakref.finalize(self, self._agents.answers.put, None)
        threading.Thread(target=self._agents.play, args=(topology, jobs, objective), daemon=True).start()
        self.pause = self._next_pause()

    def answer(self, actions: Actions) -> None:
        self._agents.answers.put(actions)
        self.pause = self._next_pause()

    def _next_pause(self) -> Pause:
        pause = self._agents.pauses.get()
        if isinstance(pause, Exception):
            self.pause = Pause(None, 0, {})
            raise pause
        return pause


class _WaitingAgents:
    """Agents that wait, in the simulation's thread, for the caller's actions."""

    def __init__(self) -> None:
        self.pauses: SimpleQueue[Pause | Exception] = SimpleQueue()
        self.answers: SimpleQueue[Actions | None] = SimpleQueue()
        self._cost = 0.0

    def act(self, observation: Observation) -> Actions:
        self.pauses.put(Pause(observation, self._cost, {}))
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
                raise InputError(NO_JOBS)
            cost = objective.cost(metrics, fmean(entry.runtime for entry in jobs))
            self.pauses.put(Pause(None, math.exp(cost), metrics))
        except Exception as error:
            self.pauses.put(error)
