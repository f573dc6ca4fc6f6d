"""Scheduling as an environment for other reinforcement-learning libraries. Needs the `envs` extra."""

import gymnasium

from duetto.envs.discrete import DiscretePolicy, DiscreteSchedulingEnv
from duetto.envs.prices import SchedulingEnv
from duetto.envs.two_agents import DualAgentsEnv

__all__ = ["DiscretePolicy", "DiscreteSchedulingEnv", "DualAgentsEnv", "SchedulingEnv"]

gymnasium.register("duetto/Scheduling-v0", "duetto.envs:SchedulingEnv")
gymnasium.register("duetto/DiscreteScheduling-v0", "duetto.envs:DiscreteSchedulingEnv")
