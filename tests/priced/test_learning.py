import numpy as np
import pytest
import torch
import tree

from duetto.platform.workloads.sessions import Sessions
from duetto.policies.priced.exploration import ExploringAgents, Noise
from duetto.policies.priced.network import Architecture, NetworkAgents, parameter_shapes
from duetto.policies.priced.spaces import CONTEXT_FEATURES, JOB_FEATURES, SITE_FEATURES, Observation
from duetto.policies.priced.task import PricesTask

TOPOLOGY = {"nodes": [{"name": m, "cpus": 8, "devices": [{"kind": "gpu", "model": m, "count": 2}]} for m in "ab"]}


def random_weights(architecture):
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in parameter_shapes(architecture).items()
    }


def random_observation(jobs):
    rng = np.random.default_rng(1)
    shapes = ((jobs, len(JOB_FEATURES)), (3, len(SITE_FEATURES)), len(CONTEXT_FEATURES))
    return Observation(*(rng.normal(size=shape).astype(np.float32) for shape in shapes))


@pytest.mark.parametrize("attention", [True, False])
def test_torch_on_padded_batches_agrees_with_numpy_as_served(attention):
    task = PricesTask(TOPOLOGY, Sessions(jobs=30, load=3), network={"attention": attention})
    weights, network = random_weights(task.architecture), task.network()
    network.load_state_dict(tree.map_structure(torch.from_numpy, weights))
    rollout = task.collect(weights, 5)
    judgement = network(tree.map_structure(torch.from_numpy, rollout.inputs))
    assert rollout.inputs["job_mask"].min() == 0
    assert judgement.log_prob.detach().numpy() == pytest.approx(rollout.log_prob, abs=1e-3)
    assert rollout.value_target[0, 0] == -rollout.value_target[-1, 0] != 0


@pytest.mark.parametrize("attention", [True, False])
def test_jobs_take_account_of_each_other_only_through_attention(attention):
    architecture = Architecture(attention=attention)
    agents, observation = NetworkAgents(random_weights(architecture), architecture), random_observation(5)
    together = agents.act(observation).ordering
    alone = agents.act(observation._replace(jobs=observation.jobs[:1])).ordering
    assert np.allclose(together[0], alone[0], atol=1e-5) != attention
    reversed_order = agents.act(observation._replace(jobs=observation.jobs[::-1])).ordering
    assert reversed_order[::-1] == pytest.approx(together, abs=1e-5)


def test_an_agent_that_is_switched_off_says_nothing():
    weights, observation = random_weights(Architecture()), random_observation(4)
    ordering, placement, sites = NetworkAgents(weights, Architecture(), placement=False).act(observation)
    assert (ordering.any(), placement.any(), sites.any()) == (True, False, False)
    ordering, placement, sites = NetworkAgents(weights, Architecture(), ordering=False).act(observation)
    assert (ordering.any(), placement.any(), sites.any()) == (False, True, True)


def test_the_noise_has_the_deviation_that_the_likelihoods_assume():
    agents, rng = NetworkAgents(random_weights(Architecture()), Architecture()), np.random.default_rng(0)
    observation = random_observation(2)
    drawn = [ExploringAgents(agents, Noise.draw(rng, 0.7)).act(observation).placement for _ in range(1000)]
    assert np.std(drawn - agents.act(observation).placement) == pytest.approx(0.7, rel=0.02)
