"""The Gymnasium environment: one agent gives the outputs of both the ordering and the placement agent."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import InvalidAction, ResetNeeded
from gymnasium.spaces import Box, Dict, MultiBinary
from numpy.typing import NDArray

from duetto.config import compose
from duetto.envs.episode import Episode
from duetto.platform.formats.components import build
from duetto.platform.formats.documents import validate
from duetto.platform.formats.topologies import load_topology
from duetto.platform.workloads.sessions import Workload
from duetto.policies.objective import Objective
from duetto.policies.priced import spaces
from duetto.policies.priced.policy import DEPTH
from duetto.policies.priced.site_groups import MOST_COLUMNS

Arrays = dict[str, NDArray[Any]]

_MAX_FEATURE = 2.0


class SchedulingEnv(gymnasium.Env[Arrays, Arrays]):
    """A step is one round of booking. An episode is one seeded trace, to its last job.

    `workload` is a name or a YAML file, which `overrides` such as `workload.jobs=300` change, or any object with
    `generate(topology, seed)`. `objective` has the weights of `task.objective` in training.
    """

    def __init__(
        self,
        topology: str | Path = "cloud",
        workload: str | Path | Workload = "mixed",
        overrides: Sequence[str] = (),
        objective: Mapping[str, float] | None = None,
    ) -> None:
        self.topology = load_topology(topology)
        if isinstance(workload, str | Path):
            self.workload: Workload = build(compose("simulate", overrides, workload=workload)["workload"], "workload")
        else:
            self.workload = workload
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
        self._episode: Episode | None = None
        self._charged = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Arrays, dict[str, Any]]:
        """With a seed, the jobs are those of `duetto simulate seed=N`."""
        super().reset(seed=seed)
        self.close()
        jobs = self.workload.generate(self.topology, int(self.np_random.integers(2**31)) if seed is None else seed)
        self._episode, self._charged = Episode(self.topology, jobs, self.objective), 0.0
        return self._padded(self._episode.turn.observation), {}

    def step(self, action: Arrays) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        """Rewards sum to minus the objective's cost. The last `info` has the figures of `duetto simulate`."""
        if self._episode is None or (seen := self._episode.turn.observation) is None:
            raise ResetNeeded("no episode is under way; call reset()")
        rows = {"ordering": len(seen.jobs), "placement": len(seen.jobs), "sites": len(seen.sites)}
        self._episode.answer(spaces.Actions(**{name: self._outputs(action, name, rows[name]) for name in rows}))
        observation, cost, metrics = self._episode.turn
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
    """Cut, or padded with zeros. A row that the agent could not see thus gets the heuristic's output."""
    resized = np.zeros((rows, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array[:rows]
    return resized
