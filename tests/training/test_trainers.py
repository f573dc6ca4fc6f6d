"""The trainers on a toy task, with rollouts in this process."""

import numpy as np
import pytest
import torch
from msgspec import structs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from duetto.platform.errors import DuettoError, InputError
from duetto.policies.files import read_policy_file
from duetto.policies.training import run
from duetto.policies.training.a3c import compute_gradient
from duetto.policies.training.batches import Batch, join
from duetto.policies.training.learner import Learner
from duetto.policies.training.progress import FIRST_TRAINING_SEED
from duetto.policies.training.rollouts import RolloutWorker
from duetto.policies.training.settings import Schedule
from duetto.policies.training.task import Rollout
from duetto.training.planning import plan_resumption

HERE = "trainer.actors=0"
BOTH = pytest.mark.parametrize("trainer", ["trainer=ppo", "trainer=a3c"])


def weights(plan, name="last"):
    return read_policy_file(plan.folder / f"{name}.safetensors").weights


@BOTH
def test_the_learning_curve_rises(plan, train, curve, trainer):
    made = plan(HERE, trainer)
    progress = train(made)
    scores = [score for _, score in curve(made.folder, "validation/score")]
    assert scores[0] > 1.25 > 1.06 > scores[-1]
    assert scores == sorted(scores, reverse=True)

    description = read_policy_file(made.folder / "policy.safetensors", "shortest").description
    assert description.checkpoint["validation"] == progress.best.validation
    assert description.training_data == "random lengths"
    assert description.config["trainer"]["algorithm"] == trainer.removeprefix("trainer=")

    board = EventAccumulator(str(made.folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("validation/score")] == pytest.approx(scores, rel=1e-5)
    assert {"reinforcement/entropy", "reinforcement/explained_variance"} <= set(board.Tags()["scalars"])


@BOTH
def test_steps_bound_the_decisions_of_all_phases(plan, train, curve, trainer, tmp_path):
    made = plan(HERE, trainer, "trainer.steps=130", "trainer.imitation.share=0.3", f"+task.diary={tmp_path}/diary")
    assert train(made).steps == 130
    assert [steps for steps, _ in curve(made.folder, "validation/score")] == [0, 39, 130]
    seeds = [int(line.split()[0]) for line in (tmp_path / "diary").read_text().splitlines()]
    assert len(set(seeds)) == len(seeds) == 2
    assert min(seeds) >= FIRST_TRAINING_SEED


def test_time_bounds_a_run(plan, train):
    assert train(plan(HERE, "trainer.steps=1000000000", "trainer.time=1s", "trainer.validate_first=false")).steps > 0


def test_the_seed_decides_the_weights(plan, train):
    plans = [plan(HERE, "trainer.steps=800", f"seed={seed}") for seed in (1, 1, 2)]
    for made in plans:
        train(made)
    first, same, other = (weights(made)["score.weight"] for made in plans)
    assert first == same != other


@BOTH
@pytest.mark.parametrize("stop_at", [0.1, 0.6])
def test_a_resumed_run_ends_as_an_unbroken_one(plan, train, curve, monkeypatch, trainer, stop_at):
    whole, broken = (plan(HERE, trainer, "trainer.imitation.share=0.3") for _ in range(2))
    train(whole)

    def interrupt(done, result):
        if done >= stop_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(run, "SECONDS_BETWEEN_CHECKPOINTS", 0 if stop_at < 0.3 else 1000)
    with pytest.raises(KeyboardInterrupt):
        train(broken, interrupt)
    train(*plan_resumption(broken.folder, []))
    np.testing.assert_equal(weights(broken), weights(whole))
    assert curve(broken.folder, "rollout/regret") == curve(whole.folder, "rollout/regret")


def test_a_finished_run_can_be_extended(plan, train):
    made = plan(HERE, "trainer.steps=400")
    train(made)
    assert train(*plan_resumption(made.folder, ["trainer.steps=800"])).updates == 2
    (made.folder / "checkpoint.pt").write_bytes(b"PK damaged")
    with pytest.raises(InputError, match="damaged"):
        train(made)


def test_the_best_checkpoint_is_kept_and_not_the_last(plan, train):
    made = plan(HERE, "+task.fault=reverse", "trainer.imitation.share=0.3")
    progress = train(made)
    assert progress.best.phase == "imitation" and progress.best.steps > 0
    np.testing.assert_equal(weights(made, "policy"), weights(made, "imitation"))
    assert weights(made, "policy")["score.weight"] < 0 < weights(made)["score.weight"]


def test_imitation_follows_the_teacher_even_when_it_is_bad(plan, train, curve):
    made = plan(HERE, "+task.teacher=longest", "trainer.imitation.share=1")
    train(made)
    agreement = curve(made.folder, "imitation/teacher_probability")
    assert agreement[-1][1] > 1.5 * agreement[0][1]
    assert weights(made)["score.weight"] > 0.1
    assert not curve(made.folder, "reinforcement/entropy")


def test_a_run_from_a_file_is_never_worse_than_the_file_and_names_it(plan, train):
    parent = plan(HERE)
    score = train(parent).best.score
    child = plan(HERE, f"start_from={parent.folder}/policy.safetensors", "+task.fault=reverse")
    assert train(child).best.score == score
    descriptions = [read_policy_file(made.folder / "policy.safetensors").description for made in (parent, child)]
    assert descriptions[1].parent == descriptions[0]


def test_ppo_stops_an_update_at_its_target_kl(plan, train, curve):
    plans = [plan(HERE, "trainer.steps=400", f"trainer.target_kl={target}") for target in ("null", "1e-9")]
    for made in plans:
        train(made)
    assert [curve(made.folder, "reinforcement/gradient_steps") for made in plans] == [[(400, 8)], [(400, 1)]]
    assert curve(plans[0].folder, "reinforcement/first_kl")[0][1] < 1e-6
    assert curve(plans[0].folder, "reinforcement/kl")[0][1] > 1e-6


def test_the_policy_is_an_average_that_wanders_less_than_the_last_step():
    random = np.random.default_rng(0)
    learner = Learner(torch.nn.Linear(200, 1, bias=False), torch.device("cpu"), 1e9, averaging=0.25)
    for _ in range(400):  # noisy gradients of a bowl whose bottom is at 1
        slope = learner.weights()["weight"] - 1
        learner.apply({"weight": (slope + random.normal(0, 1, slope.shape)).astype(np.float32)}, 0.2)
    last, average = (np.abs(each["weight"] - 1).mean() for each in (learner.weights(), learner.policy_weights()))
    assert average < last / 2


def test_an_actors_gradient_does_not_depend_on_its_minibatches(plan):
    settings = plan("trainer=a3c").settings()
    worker = RolloutWorker(settings.task)
    start = Learner(worker.task.network(), torch.device("cpu"), 1).weights()
    whole, parts = (
        compute_gradient(worker, start, [1, 2], 1000, structs.replace(settings.trainer, minibatch=size)).arrays
        for size in (1000, 7)
    )
    assert whole["score.weight"] != 0
    for name in whole:
        np.testing.assert_allclose(parts[name], whole[name], rtol=1e-4)


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("+task.fault=garbage", "training diverged"),
        ("+task.colour=red", "cannot build the task .*colour"),
        ("task._target_=builtins.dict", "must name a subclass"),
        ("trainer.device=abacus", "trainer.device=abacus cannot be used"),
        ("trainer.steps=0", "trainer.steps: Expected `int` >= 1"),
        ("+trainer.epoch=2", "unknown field `epoch`"),
        ("start_from=nowhere", "nowhere: No such file"),
    ],
)
def test_mistakes_are_named(plan, train, word, cause):
    with pytest.raises(DuettoError, match=cause):
        train(plan(HERE, word))


def test_sequences_are_padded_and_the_padding_counts_for_nothing():
    def sequence(length, value):
        full = np.full((1, length), value, np.float32)
        return Rollout({"x": full[..., None]}, full, full, full, np.ones_like(full), decisions=length)

    batch = Batch.of(join([sequence(1, 8), sequence(3, 4)], at_most=10), torch.device("cpu"))
    assert batch.inputs["x"].shape == (2, 3, 1)
    assert batch.mean(batch.advantage.masked_fill(batch.weight == 0, torch.nan)) == 5
    standard = batch.with_advantages("standardize").advantage
    assert (batch.mean(standard).item(), batch.variance(standard).item()) == pytest.approx((0, 1), abs=1e-6)
    assert batch.with_advantages("scale").advantage[0, 0] == pytest.approx(8 / 28**0.5)


def test_the_schedule_warms_up_then_decays():
    points = [0.1, 0.2, 0.4, 1]
    assert [Schedule("linear", 0.2, 0.2).at(done) for done in points] == pytest.approx([0.5, 1, 0.8, 0.2])
    assert [Schedule("cosine", 0.2, 0).at(done) for done in points] == pytest.approx([0.5, 1, 0.85355, 0], abs=1e-5)
    assert Schedule("constant", 0, 0).at(1) == 1


def test_the_evolution_strategy_lowers_the_cost(plan, train, curve):
    made = plan(HERE, "trainer=es", "trainer.steps=80000", "trainer.validate_every=80000")
    train(made)
    scores = [score for _, score in curve(made.folder, "validation/score")]
    assert scores[0] > 1.25 > 1.06 > scores[-1]
