import gc
import math
import threading
from pathlib import Path
from statistics import fmean

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test
from pettingzoo.utils import parallel_to_aec

from duetto.envs import DualAgentsEnv, SchedulingEnv
from duetto.platform.errors import InputError
from duetto.platform.simulation.simulator import simulate
from duetto.policies.priced.spaces import Observation
from duetto.policies.priced.trained import TrainedPricesPolicy
from tests.support.service import eventually

SMALL = {"topology": "embedded", "overrides": ["workload.jobs=10"]}


def test_gymnasiums_checker_passes():
    check_env(gymnasium.make("duetto/Scheduling-v0", **SMALL).unwrapped)


@pytest.mark.filterwarnings("ignore::UserWarning")  # its advice on naming agents and against dicts of arrays
def test_pettingzoos_checkers_pass():
    parallel_api_test(DualAgentsEnv(**SMALL), num_cycles=200)
    parallel_seed_test(lambda: DualAgentsEnv(**SMALL), num_cycles=20)
    api_test(parallel_to_aec(DualAgentsEnv(**SMALL)), num_cycles=200)


def test_the_released_agents_do_in_the_environment_what_they_do_in_the_simulator():
    policy = TrainedPricesPolicy(Path(__file__).parents[1] / "priced/fixtures/released.safetensors")
    env = SchedulingEnv("cloud", overrides=["workload.jobs=80"])
    env.objective = policy.objective
    observation, rewards, ended = env.reset(seed=3)[0], [], False
    while not ended:
        assert observation in env.observation_space
        jobs, sites = (observation[f"{name}s"][observation[f"{name}_mask"] == 1] for name in ("job", "site"))
        action = {name: np.zeros(space.shape, np.float32) for name, space in env.action_space.items()}
        for name, outputs in policy.agents.act(Observation(jobs, sites, observation["context"]))._asdict().items():
            action[name][: len(outputs)] = outputs
        observation, reward, ended, _, info = env.step(action)
        rewards.append(reward)

    trace = env.workload.generate(env.topology, 3)
    assert info == simulate(trace, env.topology, policy).metrics()
    mean_runtime = fmean(entry.runtime for entry in trace)
    assert sum(rewards) == pytest.approx(-math.exp(policy.objective.cost(info, mean_runtime)))
    assert max(rewards[:-1]) <= 0 < -sum(rewards[:-1]) <= info["mean_jct"] / mean_runtime
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(action)


def test_mistakes_are_named_and_an_abandoned_episode_leaves_no_thread():
    before = set(threading.enumerate())
    env = SchedulingEnv(**SMALL)
    env.reset()
    with pytest.raises(gymnasium.error.InvalidAction, match="'sites' must be numbers of shape"):
        env.step(env.action_space.sample() | {"sites": np.zeros(3)})
    env.workload.generate = lambda topology, seed: []
    with pytest.raises(InputError, match="no job"):
        env.reset()
    SchedulingEnv(**SMALL).reset()
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
