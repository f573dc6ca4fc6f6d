import csv
from pathlib import Path

import pytest

from duetto.platform.errors import InputError
from duetto.policies.training.plans import TrainingPlan
from duetto.policies.training.progress import TrainingProgress, Validation
from duetto.training.planning import plan_resumption, plan_run, plan_sweep
from tests.training.conftest import CONFIGS, TOY


def test_a_sweep_is_the_product_of_its_words_and_its_config(tmp_path):
    words = [
        *TOY,
        "trainer=ppo,a3c",
        "sweep=two_seeds",
        f"hydra.sweep.dir={tmp_path}",
        "+task.teacher='a,b'",
    ]
    plans = plan_sweep(words, CONFIGS)
    assert [plan.folder for plan in plans] == [tmp_path / str(number) for number in range(4)]
    assert plans[3].label == "trainer=a3c seed=1"
    assert (plans[3].config["trainer"]["algorithm"], plans[3].config["seed"]) == ("a3c", 1)
    assert plans[3].config["task"]["teacher"] == "a,b"


def test_a_topology_file_travels_inside_the_task(plan, tmp_path):
    (tmp_path / "my lab.yaml").write_text("nodes: [{name: lab, cpus: 3}]")
    assert plan(f"topology={tmp_path}/my lab.yaml").config["task"]["topology"]["nodes"][0]["name"] == "lab"


@pytest.mark.parametrize(
    ("planner", "words", "cause"),
    [
        (plan_run, ["trainer=ppo,a3c"], "add -m"),
        (plan_run, ["sweep=seeds"], "add -m"),
        (plan_run, ["trainer=sarsa"], "choose from a3c, es, ppo$"),
        (plan_run, ["trainer.stpes=3"], "stpes"),
        (plan_sweep, ["seed=range(1000000000)"], "at most 1,000 runs"),
        (plan_sweep, ["seed=1,2", "hydra.sweep.subdir=same"], "the same folder"),
    ],
)
def test_mistakes_are_named(planner, words, cause):
    with pytest.raises(InputError, match=cause):
        planner([*TOY, *words], CONFIGS)


def test_a_run_is_never_overwritten(plan):
    folder = plan().folder
    (folder / "policy.safetensors").touch()
    with pytest.raises(InputError, match="already holds a training run"):
        plan_run([*TOY, f"hydra.run.dir={folder}"], CONFIGS)


def test_resuming_needs_a_run_and_keeps_its_task(plan, tmp_path):
    with pytest.raises(InputError, match="holds no training run"):
        plan_resumption(tmp_path, [])
    with pytest.raises(InputError, match="only settings of its trainer"):
        plan_resumption(plan().folder, ["topology=embedded"])


@pytest.mark.parametrize("task", [[], ["task=dual"], ["task=finetune"], ["task=general"]])
def test_a_policy_file_of_the_first_release_is_trained_by_the_task_that_made_it(task):
    old = Path(__file__).parents[1] / "releases/0.1.0/run/policy.safetensors"
    config = plan_run([*task, f"start_from='{old}'", "task.exploration=2", "trainer.steps=7"], None).config
    assert (config["choices"]["task"], config["task"]["exploration"], config["trainer"]["steps"]) == ("prices", 2, 7)


def test_a_sweeps_table_says_which_runs_kept_their_starting_weights(tmp_path, capsys):
    from duetto.cli.training_output import print_ranking
    from duetto.training import running

    outcomes = {
        "seed=0": TrainingProgress(best=Validation("reinforcement", 9, {"score": 0.9})),
        "seed=1": TrainingProgress(best=Validation("start", 0, {"score": 1.0})),
        "seed=2": InputError("no such device"),
    }
    runs = [running._summary(TrainingPlan(tmp_path, {}, "", label), outcome) for label, outcome in outcomes.items()]
    assert [run.get("improved") for run in runs] == [True, False, None]
    print_ranking(runs)
    assert ["did not improve" in line for line in capsys.readouterr().out.splitlines()[1:]] == [False, True, False]
    rows = csv.DictReader(running.save_ranking(tmp_path, runs).read_text().splitlines())
    assert [(row["seed"], row["score"], row["note"], row["error"]) for row in rows] == [
        ("0", "0.9", "", ""),
        ("1", "1", "did not improve on its starting weights", ""),
        ("2", "", "", "no such device"),
    ]
