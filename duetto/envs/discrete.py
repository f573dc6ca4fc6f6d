"""The Gymnasium environment with masked discrete actions, and the policy that serves an agent trained in it."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
from gymnasium.error import InvalidAction, ResetNeeded
from gymnasium.spaces import Box, Discrete
from msgspec.structs import replace
from numpy.typing import NDArray

from duetto.envs.choices import ACTIONS, FEATURES, Choice, ChoiceEncoder, shortest_time
from duetto.envs.problems import NO_JOBS, WorkloadEnv
from duetto.platform.core.jobs import Job
from duetto.platform.core.layout import Mask
from duetto.platform.core.policy import Policy, Proposal, View
from duetto.platform.core.rules import NO_RULES, Rules
from duetto.platform.errors import InputError
from duetto.platform.simulation.simulator import Simulation
from duetto.platform.workloads.sessions import Workload

Features = NDArray[np.float32]


class _RanksOnly(Policy):
    """The ranks decide which jobs of a long backlog an agent is shown."""

    def rank(self, job: Job, view: View) -> float:
        return shortest_time(job, view)

    def propose(self, view: View) -> Iterator[Proposal]:
        return iter(())


class DiscretePolicy(_RanksOnly):
    """Lets an agent of `DiscreteSchedulingEnv` schedule any cluster, simulated or live. A subclass implements `act`."""

    def __init__(self) -> None:
        self._encoder = ChoiceEncoder()

    @abstractmethod
    def act(self, observation: Features, mask: Mask) -> SupportsIndex:
        """The agent's action. `mask` is true for those that are allowed."""

    def propose(self, view: View) -> Iterator[Proposal]:
        while choice := self._encoder.encode(view):
            if not (proposal := choice.proposal(_checked(self.act(choice.observation, choice.mask)))):
                return
            yield proposal


class DiscreteSchedulingEnv(WorkloadEnv[Features, SupportsIndex]):
    """A step starts one job, or waits for the next event. Its Gymnasium id is `duetto/DiscreteScheduling-v0`.

    `reset(seed=N)` gives the jobs of `duetto simulate seed=N`. `overrides` change the workload, and `rules` are the
    scheduler's, such as `LIVE_RULES`. The agent is shown up to eight waiting jobs that fit now: the four oldest, and
    the shortest by what their submitters said. Instants at which no job can start are skipped.

    - Action `3 × job + speed` starts that job on its fastest sites (0), its next fastest (1), or any slower ones (2).
      Action 24 waits, and is allowed only while a job is running. An action that `action_masks()` forbids counts as
      the first one that it allows, and `info["allowed"]` is then false.
    - An observation has 178 numbers between -1 and 1. Each job has 22: whether it is present, its expected length,
      whether its submitter gave that, its width, its age, and whether it needs a GPU or an FPGA; then, for each speed,
      whether the action is allowed, the speed over its best, the share of devices that are free, the time to the next
      expected end there, and the price. The last two are the numbers of waiting and running jobs.
    - The reward is minus the time that jobs have spent in the system since the last step, over the total run time.
    """

    def __init__(
        self,
        topology: str | Path = "cloud",
        workload: str | Path | Workload = "mixed",
        overrides: Sequence[str] = (),
        rules: Rules = NO_RULES,
    ) -> None:
        super().__init__(topology, workload, overrides)
        self.rules = replace(rules, lanes=NO_RULES.lanes)  # A simulated worker has no use for jobs sent in advance.
        self.observation_space = Box(-1, 1, (FEATURES,), np.float32)
        self.action_space: Any = Discrete(ACTIONS)
        self._choice: Choice | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Features, dict[str, Any]]:
        self._choice = None
        jobs = self._draw_jobs(seed)
        self._work, self._job_seconds = sum(entry.runtime for entry in jobs), 0.0
        self._simulation = Simulation(jobs, self.topology, _RanksOnly(), self.rules)
        self._choices = self._play()
        self._choice = next(self._choices, None) if self._work else None
        if self._choice is None:
            raise InputError(NO_JOBS)
        return self._choice.observation, {}

    def step(self, action: SupportsIndex) -> tuple[Features, float, bool, bool, dict[str, Any]]:
        """Rewards sum to minus the mean JCT over the mean run time. The last `info` has `duetto simulate`'s figures."""
        choice, number = self._current(), _checked(action)
        info: dict[str, Any] = {"allowed": bool(choice.mask[number])}
        try:
            self._choice = self._choices.send(choice.proposal(number))
        except StopIteration:
            self._choice = None
        reward, self._job_seconds = -self._job_seconds / self._work, 0.0
        if self._choice is None:
            return np.zeros(FEATURES, np.float32), reward, True, False, info | self._simulation.result().metrics()
        return self._choice.observation, reward, False, False, info

    def action_masks(self) -> Mask:
        """True for each allowed action. sb3-contrib looks for a method of this name."""
        return self._current().mask

    def _current(self) -> Choice:
        if self._choice is None:
            raise ResetNeeded("no episode is under way; call reset()")
        return self._choice

    def _play(self) -> Generator[Choice, Proposal | None, None]:
        simulation, encoder = self._simulation, ChoiceEncoder()
        present, since = 0, simulation.now
        while simulation.advance():
            self._job_seconds += present * (simulation.now - since)
            for view in simulation.tiers():
                while (choice := encoder.encode(view)) and (proposal := (yield choice)):
                    simulation.start(proposal)
                    if simulation.turn_is_over:
                        break
            present, since = simulation.core.pending + len(simulation.core.running), simulation.now


def _checked(action: SupportsIndex) -> int:
    if not Discrete(ACTIONS).contains(action):
        raise InvalidAction(f"an action is a whole number from 0 to {ACTIONS - 1}, and {action!r} is not")
    return int(action)
