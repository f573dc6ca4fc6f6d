import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import gymnasium
import numpy as np
import pytest
from gymnasium.error import InvalidAction, ResetNeeded
from gymnasium.utils.env_checker import check_env
from msgspec.structs import replace

from duetto.envs import DiscretePolicy, DiscreteSchedulingEnv
from duetto.envs.choices import SPEEDS, WAIT
from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.rules import NO_RULES
from duetto.platform.errors import InputError
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.simulation import LIVE_RULES

BUSY = ["workload.jobs=60", "workload.load=8", "workload.gangs=0.2", "workload.parts=0.2", "workload.urgent=0.2"]
GPU = Request(milligpus=1000)


class RandomAgent(DiscretePolicy):
    def __init__(self, seed):
        super().__init__()
        self.rng, self.seen = np.random.default_rng(seed), []

    def act(self, observation, mask):
        self.seen.append((observation.tobytes(), mask.tobytes()))
        return self.rng.choice(mask.nonzero()[0])


def with_jobs(*jobs, speeds=(2.0, 1.0)):
    """An environment with one GPU of each speed, and jobs given as (submitted, runtime, request)."""
    env = DiscreteSchedulingEnv()
    nodes = (Node(f"n{n}", devices=(DeviceGroup("gpu", f"m{n}", 1, speed),)) for n, speed in enumerate(speeds))
    env.topology = Topology(tuple(nodes))
    trace = [TraceJob(Job(n, request, time), runtime, str(n)) for n, (time, runtime, request) in enumerate(jobs, 1)]
    env.workload.generate = lambda topology, seed: trace
    return env


def allowed(env):
    return env.action_masks().nonzero()[0].tolist()


def test_gymnasiums_checker_passes():
    check_env(gymnasium.make("duetto/DiscreteScheduling-v0", overrides=["workload.jobs=10"]).unwrapped)


@pytest.mark.parametrize("topology", ["cloud", "embedded"])
@pytest.mark.parametrize("rules", [NO_RULES, LIVE_RULES], ids=["no rules", "live"])
def test_an_agent_sees_and_does_the_same_in_the_environment_and_as_a_policy(topology, rules):
    env, trained, served = DiscreteSchedulingEnv(topology, overrides=BUSY, rules=rules), RandomAgent(0), RandomAgent(0)
    observation, rewards, ended = env.reset(seed=3)[0], [], False
    while not ended:
        assert observation in env.observation_space
        observation, reward, ended, _, info = env.step(trained.act(observation, env.action_masks()))
        assert info.pop("allowed")
        rewards.append(reward)

    trace = env.workload.generate(env.topology, 3)
    assert info == simulate(trace, env.topology, served, env.rules).metrics()
    assert served.seen == trained.seen
    assert info["jobs"] == len(trace)
    assert sum(rewards) == pytest.approx(-info["mean_jct"] / fmean(entry.runtime for entry in trace))


@pytest.mark.parametrize(("action", "mean_jct"), [(1, 75), (WAIT, 70)])
def test_a_job_can_take_the_slow_gpu_or_wait_for_the_fast_one(action, mean_jct):
    env = with_jobs((0, 100, GPU), (10, 100, GPU))
    env.reset()
    assert allowed(env) == [0, 1], "with nothing running, it may not wait"
    env.step(0)
    assert allowed(env) == [1, WAIT]
    *_, ended, _, info = env.step(action)
    if not ended:
        *_, info = env.step(0)
    assert info["mean_jct"] == mean_jct


def test_a_gang_can_span_devices_of_every_speed():
    env = with_jobs((0, 100, replace(GPU, nodes=4)), speeds=(4.0, 3.0, 2.0, 1.0))
    env.reset()
    assert allowed(env) == [SPEEDS - 1]
    assert env.step(SPEEDS - 1)[4]["mean_jct"] == 100


def test_the_observation_holds_no_true_run_time():
    short, long = (with_jobs((0, runtime, GPU), (1, runtime, GPU)) for runtime in (100, 100_000))
    assert (short.reset()[0] == long.reset()[0]).all()
    assert (short.step(0)[0] == long.step(0)[0]).all()


def test_mistakes_are_named():
    env = with_jobs((0, 100, GPU))
    with pytest.raises(ResetNeeded):
        env.action_masks()
    env.reset()
    for action in (-1, WAIT + 1, 0.5):
        with pytest.raises(InvalidAction, match="a whole number from 0 to 24"):
            env.step(action)
    info = env.step(WAIT)[4]
    assert (info["allowed"], info["mean_jct"]) == (False, 50)
    with pytest.raises(ResetNeeded):
        env.step(0)
    with pytest.raises(InputError, match="no job"):
        with_jobs((0, 100, Request(fpgas=1))).reset()


def test_the_example_trains_maskable_ppo_and_takes_it_into_compare(only_if_slow, tmp_path):
    example = Path(__file__).parents[2] / "examples/rl/maskable_ppo.py"
    (tmp_path / example.name).write_text(example.read_text())
    options = {"cwd": tmp_path, "check": True, "stdout": subprocess.PIPE, "text": True}
    subprocess.run([sys.executable, example.name, "--steps", "256"], **options)
    arguments = ["--workload", "mixed", "--policy", "maskable_ppo.Agent", "--policy", "fifo", "workload.jobs=40"]
    output = subprocess.run([sys.executable, "-m", "duetto", "compare", "--json", *arguments], **options).stdout
    results = [(each["policy"], each["jobs"], each["fallbacks"]) for each in json.loads(output)["results"]]
    assert results == [("maskable_ppo.Agent", 40, 0), ("fifo", 40, 0)]


def test_maskable_ppo_trains_unchanged_and_takes_only_allowed_actions():
    from sb3_contrib import MaskablePPO

    taken = []

    def note(variables, _):
        taken.extend(info["allowed"] for info in variables["infos"])
        return True

    env = gymnasium.make("duetto/DiscreteScheduling-v0", overrides=["workload.jobs=15"])
    model = MaskablePPO("MlpPolicy", env, n_steps=64, n_epochs=2, seed=0, device="cpu")
    before = model.policy.parameters_to_vector()
    model.learn(128, note)
    assert taken == [True] * 128
    assert model.ep_info_buffer, "no episode ended"
    assert (model.policy.parameters_to_vector() != before).any()
