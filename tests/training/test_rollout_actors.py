"""The toy task on real rollout actors and real Ray nodes."""

import json

import numpy as np
import pytest

from duetto.actors import ray_start
from duetto.policies.files import read_policy_file
from tests.training.conftest import CONFIGS, TOY


@pytest.fixture(scope="module")
def head():
    with ray_start.head(cpus=1) as node:
        yield node


@pytest.mark.usefixtures("only_if_slow")
def test_ppo_uses_every_node_and_losing_one_changes_nothing(plan, train, curve, head, tmp_path):
    alone, spread = plan("trainer.actors=0"), plan(f"+task.diary={tmp_path}/diary")
    train(alone)
    doomed = head.add_node("doomed")
    train(spread, lambda done, result: done > 0.3 and doomed.is_alive() and doomed.stop())
    np.testing.assert_equal(*(read_policy_file(made.folder / "last.safetensors").weights for made in (alone, spread)))
    assert curve(spread.folder, "rollout/actors_replaced")[-1][1] >= 1
    used = {line.split()[1] for line in (tmp_path / "diary").read_text().splitlines()}
    assert used == {head.node_id, doomed.node_id}


@pytest.mark.usefixtures("only_if_slow")
def test_a3c_on_a_given_cluster_applies_gradients_from_older_weights_and_learns(duetto, curve, head, tmp_path):
    words = [*TOY, "trainer=a3c", "trainer.actors=2", "--config-dir", CONFIGS, "--ray-address", head.address, "--json"]
    run = json.loads(duetto("train", *words, cwd=tmp_path).stdout)
    assert run["steps"] == 4000
    assert run["best"]["validation"]["score"] < 1.06
    assert max(staleness for _, staleness in curve(run["folder"], "reinforcement/staleness")) >= 1
