"""Training on a log, and judging a fine-tuned policy."""

import numpy as np
import pytest

from duetto.platform.errors import InputError
from duetto.platform.formats.components import build
from duetto.platform.formats.topologies import load_topology
from duetto.platform.formats.traces.writer import write_trace
from duetto.platform.workloads.sessions import Sessions
from duetto.policies.dual.policy import SHIPPED_WEIGHTS
from duetto.policies.files import PolicyFile, read_policy_file, write_policy_file
from duetto.replay import Inputs
from duetto.training import finetuning, log_source, planning


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "last month.csv"
    with path.open("w") as file:
        write_trace(Sessions(jobs=200, load=1.5).generate(load_topology("cloud"), 1), file)
    return path


def plan_for(log, folder, *words, policy=None):
    source, words = log_source.split_words(Inputs(log, overrides=words), held_out=0.25)
    return source, planning.plan_in(folder, [*finetuning.starting_words(policy), *words], None, source.apply)


def test_training_validation_and_held_out_jobs_follow_each_other_and_never_overlap(log, tmp_path):
    source, plan = plan_for(log, tmp_path, "topology=cloud", "window=25")
    scenario = source.scenario(plan.config)
    place = {entry.id: number for number, entry in enumerate(scenario.jobs)}
    workloads = [build(plan.config["task"][key], "workload") for key in ("workload", "validation_workload")]
    trained, validated = (
        {place[entry.id] for seed in range(100) for entry in workload.generate(scenario.topology, seed)}
        for workload in workloads
    )
    assert len(trained) > 100 and max(trained) < 120
    assert validated == set(range(120, 150))
    assert [place[entry.id] for entry in source.latest(plan.config).jobs] == list(range(150, 200))
    assert repr(workloads[0]) == "jobs 1 to 120 of last month.csv"


def test_the_verdict_tells_a_better_policy_from_a_worse_one(log, tmp_path):
    shipped = read_policy_file(SHIPPED_WEIGHTS)
    random = np.random.default_rng(0)
    scrambled = {name: random.normal(0, 3, array.shape).astype(np.float32) for name, array in shipped.weights.items()}
    write_policy_file(tmp_path / "old.safetensors", PolicyFile(shipped.description, scrambled))
    write_policy_file(tmp_path / "policy.safetensors", shipped)
    source, plan = plan_for(log, tmp_path, "topology=cloud", policy=tmp_path / "old.safetensors")
    verdict = finetuning.judge(plan, source.latest(plan.config), replays=4)
    assert verdict.outcome == "better"
    old, new = verdict.figures["old"], verdict.figures["new"]
    assert finetuning.Verdict({"old": new, "new": old}, verdict.policy).outcome == "worse"
    assert finetuning.Verdict({"old": new, "new": new}, verdict.policy).outcome == "unclear"


@pytest.mark.parametrize(
    ("word", "cause"),
    [("workload=gpu", "cannot be used with a log"), ("task.families.gpu=1", "draws its own"), ("window=0", "window")],
)
def test_mistakes_are_named(log, tmp_path, word, cause):
    with pytest.raises(InputError, match=cause):
        plan_for(log, tmp_path, word)


def test_a_short_log_is_refused(tmp_path):
    (tmp_path / "short.csv").write_text("id,submit,runtime\n1,0,5\n2,0,5\n")
    with pytest.raises(InputError, match="has 2 jobs; training needs at least 20"):
        plan_for(tmp_path / "short.csv", tmp_path)
