"""What the core learns from jobs' reports of their progress."""

import math

import pytest

from duetto.platform.core import events as ev
from duetto.platform.core.jobs import Outcome
from duetto.platform.core.policy import StopProposal
from duetto.platform.core.speeds import PRIOR_DEVIATION
from duetto.platform.simulation.simulator import Simulation
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.policies.heuristics.greedy import Fifo
from tests.core.rig import Rig, job, node
from tests.core.test_stops import Scripted


def two_models():
    return Rig(node("a", gpus=1, model="fast"), node("b", gpus=1, model="slow"), policy=Scripted)


def reports(rig, number, *steps):
    for seconds, done in steps:
        rig.wait(seconds)
        rig.report(number, done)


def run_on_both(rig, name="train", slow=0.25):
    """A job of 1,000 s on the fast model, with 40 s to resume. It is left running on the slow one."""
    number = rig.submit(gpus=1, resumable=True, name=name)
    reports(rig, number, (100, 0.1), (100, 0.2))
    for _ in rig.core.tiers():
        assert rig.core.start(StopProposal(rig.core.job(number), (3,), (number,))) is None
    rig.send()
    rig.finish(number, Outcome.STOPPED)
    reports(rig, number, (40 + 100 / slow, 0.3), (100 / slow, 0.4))
    return number


def test_the_expected_end_follows_the_reports_and_leaves_out_the_start_up():
    rig = two_models()
    number = rig.submit(gpus=1)
    assert rig.core.progress(number).expected_end is None
    reports(rig, number, (150, 0.1), (100, 0.2))
    assert rig.core.progress(number).done == 0.2 and rig.core.progress(number).expected_end == pytest.approx(1050)
    reports(rig, number, (800, 1.0))
    rig.wait(5)
    assert rig.core.progress(number).expected_end == pytest.approx(1060), "it is only tidying up"


def test_the_expected_end_is_within_the_limit():
    rig = two_models()
    number = rig.submit(gpus=1, limit=500)
    reports(rig, number, (100, 0.1))
    assert rig.core.progress(number).expected_end == 500


@pytest.mark.parametrize(
    ("time", "attempt", "done"),
    [
        *((300, 1, done) for done in (math.nan, math.inf, -0.1, 1.1, 0.15, 0.2)),
        *((time, 1, 0.9) for time in (math.nan, math.inf, -math.inf)),
        (300, 2, 0.9),
    ],
)
def test_a_report_that_cannot_be_true_changes_nothing(time, attempt, done):
    rig = two_models()
    number = rig.submit(gpus=1, resumable=True)
    reports(rig, number, (100, 0.1), (100, 0.2))
    before = rig.core.progress(number)
    rig.core.step([ev.Progressed(time, number, attempt, done), ev.Progressed(200, 99, 1, 0.5)])
    assert rig.core.progress(number) == before and rig.core.view.now <= 300


@pytest.mark.parametrize("time", [200, 199.9, 50])
@pytest.mark.parametrize("done", [0.9, 1.0])
def test_further_progress_that_is_dated_no_later_counts_but_measures_no_speed(time, done):
    rig = two_models()
    number = rig.submit(gpus=1, resumable=True)
    reports(rig, number, (100, 0.1), (100, 0.2))
    rig.core.step([ev.Progressed(time, number, 1, done)])
    progress = rig.core.view.progress(rig.core.job(number))
    assert (progress.done, progress.work_left) == (done, pytest.approx((1 - done) * 1000))
    assert [each for view in rig.core.tiers() for each in view.movable()] == ([number] if done < 1 else [])


def test_vanishing_progress_gives_no_endless_time():
    rig = two_models()
    number = rig.submit(gpus=1, resumable=True, retries=1, restart=9)
    rig.finish(number, Outcome.FAILED)
    reports(rig, number, (10, 0.0), (10, 5e-324))
    progress = rig.core.view.progress(rig.core.job(number))
    assert (progress.work_left, progress.restart) == (None, 9)


def test_a_job_measures_its_speed_on_each_model_and_the_cost_of_resuming():
    rig = two_models()
    number = run_on_both(rig)
    progress = rig.core.view.progress(rig.core.job(number))
    assert progress.factors["slow"] / progress.factors["fast"] == pytest.approx(0.25)
    assert progress.restart == rig.core.progress(number).restart == pytest.approx(40)
    assert rig.core.progress(number).expected_end == pytest.approx(rig.now + 0.6 * 4000)


def test_a_programs_speeds_grow_surer_serve_its_next_job_and_survive_a_restart():
    rig, deviations = two_models(), []
    for _ in range(3):
        rig.finish(run_on_both(rig))
        fast, slow = rig.core.learnt_speeds()
        deviations.append(slow.deviation)
    assert (fast.model, fast.speed, slow.model, slow.jobs) == ("fast", 1, "slow", 3)
    assert slow.speed == pytest.approx(0.25, rel=0.02) and deviations == sorted(set(deviations), reverse=True)
    rig.finish(run_on_both(rig, name="other", slow=0.8))
    rig.restart()
    known, unknown = (rig.core.view.progress(job(99, gpus=1, name=name)) for name in ("train", "new"))
    assert known.factors["slow"] / known.factors["fast"] == pytest.approx(0.25, rel=0.03) and known.deviation < 0.1
    assert 0.26 < unknown.factors["slow"] / unknown.factors["fast"] < 0.8 and unknown.deviation == PRIOR_DEVIATION


@pytest.mark.parametrize(
    "learnt",
    [
        {"programs": "rubbish"},
        {"nominal": {"fast": 0}},
        *(
            {"programs": [{"user": "", "name": "x", "amount": 1, "jobs": {"1": lengths}}]}
            for lengths in ({"fast": 1}, {"fast": 1, "slow": math.nan}, {"fast": 1, "slow": 1e300})
        ),
    ],
)
def test_learnt_data_that_cannot_be_used_is_refused_whole(learnt):
    rig = two_models()
    run_on_both(rig)
    before = rig.core.learnt_speeds()
    with pytest.raises(ValueError, match=r"Expected|out of range"):
        rig.core.restore_learnt(learnt)
    assert rig.core.learnt_speeds() == before


@pytest.mark.parametrize(("period", "done", "left"), [(60, 0.24, 1520), (None, None, None)])
def test_a_simulated_job_shows_only_what_it_has_reported(period, done, left):
    hidden = TraceJob(job(1, gpus=1), 1000, "hidden", speeds=(("v100", 0.5),), reports=period)
    simulation = Simulation([hidden, TraceJob(job(2, 500), 1, "later")], Topology((node(gpus=1),)), Fifo())
    while simulation.now < 500:
        simulation.advance()
        simulation.decide()
    progress = simulation.core.view.progress(hidden.job)
    assert (progress.done, progress.work_left) == pytest.approx((done, left))
