"""`duetto train` and `duetto finetune` with the dual agents, as a user runs them."""

import json
import shlex
from pathlib import Path

import yaml

from duetto.policies.dual.policy import SHIPPED_WEIGHTS, DualPolicy
from duetto.policies.files import read_policy_file
from tests.support.service import Service

BRIEF = ["trainer.steps=200", "task.validation_cases=1"]


def test_a_sweep_of_both_trainers_is_ranked_and_outlives_a_failed_run(only_if_slow, duetto, tmp_path, curve):
    (tmp_path / "conf/trainer").mkdir(parents=True)
    (tmp_path / "conf/trainer/broken.yaml").write_text("defaults: [ppo, _self_]\ndevice: abacus\n")
    words = ["train", "-m", "trainer=ppo,a3c,broken", "topology=embedded", "workload.jobs=30", *BRIEF]
    words += ["--config-dir", "conf"]
    result = duetto(*words, cwd=tmp_path, status=2)
    assert "trainer.device=abacus cannot be used" in result.stderr and "1 of 3 runs failed" in result.stderr

    (table,) = tmp_path.glob("multirun/*/*/results.csv")
    assert len(table.read_text().splitlines()) == 4
    header, *rows = (line.split() for line in result.stdout.splitlines())
    assert header[:3] == ["rank", "run", "score"]
    assert [row[0] for row in rows] == ["1", "2", "failed"]
    assert float(rows[0][2]) <= float(rows[1][2])
    for row in rows[:2]:
        policy = Path(row[-1])
        assert policy.is_relative_to(tmp_path / "multirun")
        DualPolicy(policy)
        description = read_policy_file(policy).description
        assert description.command == shlex.join(["duetto", *words])
        config = yaml.safe_load((policy.parent / "config.yaml").read_text())
        assert row[1] == f"trainer={config['trainer']['algorithm']}"
        assert curve(policy.parent, "reinforcement/gradient_norm")[-1][0] == 200


def test_a_service_learns_from_its_own_history_and_switches_to_the_result(only_if_slow, tmp_path):
    with Service(tmp_path, "--topology", "embedded") as service, service.client() as client:
        client.wait(client.submit_many([{"command": ["sleep", f"0.0{number % 7}"]} for number in range(40)]))
        words = [*BRIEF, "trainer.actors=0", "--replays", "2", "--json"]
        result = json.loads(service.run("finetune", *words, cwd=tmp_path).stdout)
        assert result["steps"] == 200
        assert {name: figures["jobs"] for name, figures in result["held_out"].items()} == dict.fromkeys(
            ["planner", "old", "new"], 8
        )
        description = read_policy_file(result["policy"]).description
        assert description.training_data == "jobs 1 to 26 of history.csv"
        assert description.parent == read_policy_file(SHIPPED_WEIGHTS).description
        client.set_policy(result["policy"])
        assert client.wait(client.submit(["true"]))[0].state == "succeeded"
        assert "policy.safetensors" in client.info()["policy"]
