import numpy as np
import pytest
import torch

from duetto.platform.errors import InputError
from duetto.platform.workflows.simulation import WorkflowSimulation
from duetto.policies.files import Description, PolicyFile, write_policy_file
from duetto.policies.training.batches import Batch
from duetto.policies.training.learner import load_weights
from duetto.policies.workflows.counter_network import initial_parameters
from duetto.policies.workflows.episodes import ExploringSymphony
from duetto.policies.workflows.loading import load_policy
from duetto.policies.workflows.network import SymphonyNetwork
from duetto.policies.workflows.task import SymphonyTask
from duetto.workflows import Task, Variant, Workflow, simulate


def test_torch_and_numpy_agree_over_whole_sequences():
    weights = load_policy("symphony").weights
    batch = Batch.of(SymphonyTask(plays=3).collect(weights, seed=1), torch.device("cpu"))
    network = SymphonyNetwork(initial_parameters(), len(weights["lstm_state"]))
    load_weights(network, weights)
    judgement, real = network(batch.inputs), batch.weight > 0
    assert real.sum() > 50
    assert torch.allclose(judgement.log_prob[real], batch.log_prob[real], atol=1e-3)
    assert torch.allclose(judgement.value[real], (batch.value_target - batch.advantage)[real], atol=1e-3)


def test_examples_for_imitation_follow_the_hand_written_rule():
    weights, scenario = load_policy("symphony").weights, SymphonyTask().scenario(1, short=True)
    agent = ExploringSymphony(weights, "network", np.random.default_rng(0), imitate=True)
    followed, rule = (WorkflowSimulation(scenario, it).run().summary() for it in (agent, load_policy("critical-path")))
    assert followed == rule


@pytest.mark.usefixtures("only_if_slow")
def test_a3c_trains_a_policy_file_that_schedules(duetto, tmp_path):
    settings = "trainer.steps=300", "trainer.rollouts=1", "trainer.validate_first=false", "task.cases=1", "task.plays=2"
    duetto("train", "task=symphony", "trainer.actors=0", *settings, f"hydra.run.dir={tmp_path}")
    assert load_policy(str(tmp_path / "last.safetensors")).weights["lstm_input_bias"].any()  # It starts from zeros.
    workflow = Workflow([Task(name, cpu=Variant(estimate=1)) for name in "abc"])
    assert len(simulate(workflow, "server", str(tmp_path / "policy.safetensors"))["tasks"]) == 3


def test_weights_of_another_shape_are_refused(tmp_path):
    description = Description("symphony", {"belief": "network"})
    write_policy_file(tmp_path / "old.safetensors", PolicyFile(description, {"pair": np.zeros(2, np.float32)}))
    with pytest.raises(InputError, match="do not fit"):
        load_policy(str(tmp_path / "old.safetensors"))
