"""The PettingZoo environment: the ordering and the placement agent act at once, and share one reward."""

from copy import deepcopy
from typing import Any, ClassVar

from gymnasium.spaces import Dict
from pettingzoo import ParallelEnv

from duetto.envs.prices import Arrays, SchedulingEnv

_OUTPUTS = {"ordering": ("ordering",), "placement": ("placement", "sites")}

Infos = dict[str, dict[str, Any]]


class DualAgentsEnv(ParallelEnv):  # type: ignore[misc]
    """`SchedulingEnv` for PettingZoo, with the same arguments and one shared reward.

    The agent `ordering` gives that part of the action, and the agent `placement` gives the other two.
    `pettingzoo.utils.parallel_to_aec` gives the turn-based form.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "duetto_dual_agents_v0", "render_modes": []}
    render_mode = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._env = env = SchedulingEnv(*arguments, **options)
        self.possible_agents = list(_OUTPUTS)
        self.agents: list[str] = []
        self.observation_spaces: dict[str, Dict] = {agent: deepcopy(env.observation_space) for agent in _OUTPUTS}
        self.action_spaces = {
            agent: Dict({name: env.action_space[name] for name in names}) for agent, names in _OUTPUTS.items()
        }

    def observation_space(self, agent: str) -> Dict:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Dict:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict[str, Arrays], Infos]:
        observation, info = self._env.reset(seed=seed, options=options)
        self.agents = list(_OUTPUTS)
        return _for_each(observation), _for_each(info)

    def step(
        self, actions: dict[str, Arrays]
    ) -> tuple[dict[str, Arrays], dict[str, float], dict[str, bool], dict[str, bool], Infos]:
        joint = {name: actions[agent][name] for agent, names in _OUTPUTS.items() for name in names}
        observation, reward, ended, cut, info = self._env.step(joint)
        if ended:
            self.agents = []
        return _for_each(observation), _for_each(reward), _for_each(ended), _for_each(cut), _for_each(info)

    def close(self) -> None:
        self._env.close()


def _for_each(value: Any) -> dict[str, Any]:
    return {agent: deepcopy(value) for agent in _OUTPUTS}
