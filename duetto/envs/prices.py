"""The Gymnasium environment in which an agent sets the order and the prices of the booking rule."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.error import InvalidAction, ResetNeeded
from gymnasium.spaces import Box, Dict, MultiBinary
from numpy.typing import NDArray

from duetto.envs.price_episode import PriceEpisode
from duetto.envs.problems import WorkloadEnv
from duetto.platform.formats.documents import validate
from duetto.platform.workloads.sessions import Workload
from duetto.policies.objective import Objective
from duetto.policies.priced import spaces
from duetto.policies.priced.policy import DEPTH
from duetto.policies.priced.site_groups import MOST_COLUMNS

Arrays = dict[str, NDArray[Any]]

_MAX_FEATURE = 2.0


class SchedulingEnv(WorkloadEnv[Arrays, Arrays]):
    """A step sets the order and the prices of one round of `priced`. Its Gymnasium id is `duetto/Scheduling-v0`.

    `objective` has the weights of `task.objective` in training. `duetto.policies.priced.spaces` names every feature.

    - In an observation, `jobs` and `sites` have a padded row of features for each candidate, with `job_mask` and
      `site_mask`. `context` has features of the whole cluster.
    - In an action, `ordering` and `placement` have a row for each job, and `sites` one for each site. Zeros give
      hand-written prices. Stable-Baselines3 does not accept such dictionaries of actions.
    - The reward is minus the time that jobs have spent in the system, over the total run time. The last step adds the
      rest of the objective.
    """

    def __init__(
        self,
        topology: str | Path = "cloud",
        workload: str | Path | Workload = "mixed",
        overrides: Sequence[str] = (),
        objective: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(topology, workload, overrides)
        self.objective = validate(objective or {}, Objective, "objective")
        self.observation_space: Any = Dict(
            jobs=_box(_MAX_FEATURE, DEPTH, len(spaces.JOB_FEATURES)),
            job_mask=MultiBinary(DEPTH),
            sites=_box(_MAX_FEATURE, MOST_COLUMNS, len(spaces.SITE_FEATURES)),
            site_mask=MultiBinary(MOST_COLUMNS),
            context=_box(_MAX_FEATURE, len(spaces.CONTEXT_FEATURES)),
        )
        self.action_space: Any = Dict(
            ordering=_box(spaces.MAX_OUTPUT, DEPTH, len(spaces.ORDERING_TERMS)),
            placement=_box(spaces.MAX_OUTPUT, DEPTH, len(spaces.PLACEMENT_TERMS)),
            sites=_box(spaces.MAX_OUTPUT, MOST_COLUMNS, len(spaces.SITE_TERMS)),
        )
        self._episode: PriceEpisode | None = None
        self._charged = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Arrays, dict[str, Any]]:
        self.close()
        jobs = self._draw_jobs(seed)
        self._episode, self._charged = PriceEpisode(self.topology, jobs, self.objective), 0.0
        return self._padded(self._episode.pause.observation), {}

    def step(self, action: Arrays) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        """Rewards sum to minus the objective's cost. The last `info` has the figures of `duetto simulate`."""
        if self._episode is None or (seen := self._episode.pause.observation) is None:
            raise ResetNeeded("no episode is under way; call reset()")
        rows = {"ordering": len(seen.jobs), "placement": len(seen.jobs), "sites": len(seen.sites)}
        self._episode.answer(spaces.Actions(**{name: self._outputs(action, name, rows[name]) for name in rows}))
        observation, cost, metrics = self._episode.pause
        reward, self._charged = self._charged - cost, cost
        return self._padded(observation), reward, observation is None, False, dict(metrics)

    def close(self) -> None:
        if self._episode:
            self._episode.close()
        self._episode = None

    def _outputs(self, action: Arrays, name: str, rows: int) -> spaces.Array:
        given, shape = np.asarray(action.get(name, ()), np.float32), self.action_space[name].shape
        if given.shape != shape or np.isnan(given).any():
            raise InvalidAction(f"the action's {name!r} must be numbers of shape {shape}")
        return _resized(given.clip(-spaces.MAX_OUTPUT, spaces.MAX_OUTPUT), rows)

    def _padded(self, seen: spaces.Observation | None) -> Arrays:
        if seen is None:
            return {name: np.zeros(space.shape or (), space.dtype) for name, space in self.observation_space.items()}
        return {
            "jobs": _resized(seen.jobs, DEPTH),
            "job_mask": _resized(np.ones(len(seen.jobs), np.int8), DEPTH),
            "sites": _resized(seen.sites, MOST_COLUMNS),
            "site_mask": _resized(np.ones(len(seen.sites), np.int8), MOST_COLUMNS),
            "context": seen.context.copy(),
        }


def _box(bound: float, *shape: int) -> Box:
    return Box(-bound, bound, shape, np.float32)


def _resized(array: NDArray[Any], rows: int) -> NDArray[Any]:
    """Cut, or padded with zeros. A row that the agent could not see thus gets the base prices."""
    resized = np.zeros((rows, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array[:rows]
    return resized
