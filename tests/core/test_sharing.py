"""Priority, fair share, quotas, ageing and preemption, which hold under every policy."""

from collections import Counter
from statistics import fmean

import pytest

from duetto.platform.core import events as ev
from duetto.platform.core import explain
from duetto.platform.core.jobs import JobState, Outcome
from duetto.platform.core.policy import Policy
from duetto.platform.core.reasons import Reason
from duetto.platform.core.rules import LIVE_RULES, NO_RULES
from duetto.platform.core.vacancy import find_opening
from duetto.platform.errors import InputError
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.policies.heuristics.backfilling import Easy
from duetto.policies.heuristics.greedy import Fifo, Sjf
from duetto.policies.heuristics.planner import Planner
from tests.core.rig import Rig, job, node

under_any_policy = pytest.mark.parametrize("policy", [Fifo, Sjf, Planner, Easy])
AGEING = {"least": 60, "stretch": 2, "most": 1000}


class Idle(Policy):
    def propose(self, view):
        return ()


def holders(rig):
    return Counter(run.job.user for run in rig.core.running.values())


def stopping(rig):
    return sorted(number for number, record in rig.records.items() if record.stopping)


@under_any_policy
def test_priority_goes_first_but_a_job_that_cannot_start_blocks_nobody(policy):
    rig = Rig(node(cpus=3), policy=policy)
    first = rig.submit(cpus=2)
    _, urgent = rig.submit(cpus=2, estimate=1), rig.submit(cpus=2, estimate=900, priority=1)
    small = rig.submit(priority=-1)
    assert rig.running() == [first, small]
    rig.finish(first)
    assert rig.running() == [urgent, small]


def test_a_job_that_fits_is_found_below_any_number_of_priorities():
    rig = Rig(node(cpus=3))
    for priority in range(200):
        rig.submit(cpus=2, priority=priority, decide=False)
    assert rig.submit(priority=-1) in rig.running()


@under_any_policy
def test_fair_share_divides_an_empty_cluster_by_weight(policy):
    rig = Rig(node(cpus=40), policy=policy, fair_share={"weights": {"bo": 3}, "tolerance": 1.1})
    rig.submit(user="ann", tasks=100, decide=False)
    for _ in range(40):
        rig.submit(user="bo", decide=False)
    rig.send()
    assert holders(rig)["ann"] in (10, 11) and holders(rig).total() == 40


@pytest.mark.parametrize(("pause", "next_user"), [(0, "bo"), (2000, "ann")])
def test_usage_counts_against_a_user_survives_a_restart_and_decays(pause, next_user):
    rig = Rig(node(cpus=1), fair_share={"half_life": 100})
    for user, seconds, rest in (("ann", 500, pause), ("bo", 10, 0)):
        number = rig.submit(user=user)
        rig.wait(seconds)
        rig.finish(number)
        rig.wait(rest)
    rig.restart()
    for user in ("bo", "ann") if pause else ("ann", "bo"):
        rig.submit(user=user, decide=False)
    rig.send()
    assert holders(rig) == {next_user: 1}


@under_any_policy
def test_a_quota_is_shared_by_its_users_and_holds_nobody_else_up(policy):
    quotas = {"team": {"users": ["ann", "bo"], "gpus": 3}, "*": {"gpus": 2}}
    rig = Rig(node(cpus=16, gpus=8), policy=policy, quotas=quotas)
    for user in ("ann", "ann", "bo", "bo", "cy", "cy", "cy", "di"):
        rig.submit(user=user, gpus=1, limit=50, decide=False)
    rig.send()
    assert holders(rig) == {"ann": 2, "bo": 1, "cy": 2, "di": 1}
    why = rig.core.why(4)
    assert (why.reason, why.expected_start) == (Reason.QUOTA, 50)
    assert why.detail == "the quota 'team' allows 3 GPUs, with 3 GPUs in use"


@under_any_policy
def test_what_is_borrowed_goes_back_to_its_owner(policy):
    quotas = {"ann": {"gpus": 2, "borrow": {"gpus": 2}}, "bo": {"gpus": 2}}
    rig = Rig(node(cpus=16, gpus=4), policy=policy, quotas=quotas, preemption=True)
    for _ in range(5):
        rig.submit(user="ann", gpus=1, preemptible=True, priority=5)
    assert rig.running() == [1, 2, 3, 4]
    for _ in range(3):
        rig.submit(user="bo", gpus=1)
    assert stopping(rig) == [3, 4], "only what was borrowed, and only for what the owner's quota allows"
    for victim in (3, 4):
        rig.finish(victim, Outcome.PREEMPTED)
    assert holders(rig) == {"ann": 2, "bo": 2} and not stopping(rig)


@pytest.mark.parametrize("others", [0, 3], ids=["alone", "after other users"])
def test_greedy_users_converge_to_their_weighted_shares_against_the_policy(others):
    weights = {"ann": 1, "bo": 1, "cy": 2, "di": 4}
    lengths = {"ann": 50, "bo": 100, "cy": 100, "di": 200}  # so the policy prefers those who are due least
    rig = Rig(node(cpus=8), policy=Sjf, fair_share={"weights": weights, "tolerance": 1.1, "margin": 10})
    for number in range(others):
        rig.submit(user=f"other-{number}", cpus=8)
        rig.wait(100)
        rig.finish(rig.last_id)
    for user, length in lengths.items():
        rig.submit(user=user, estimate=length, tasks=10_000, decide=False)
    had = Counter()
    for _ in range(100):
        runs = rig.core.running.values()
        due = [run for run in runs if rig.now >= run.started + run.job.estimate]
        rig.send(*(ev.Finished(rig.now, run.job.id, 1, Outcome.SUCCEEDED) for run in due))
        had += holders(rig)
        rig.now += 50
    for user, weight in weights.items():
        assert had[user] / had.total() == pytest.approx(weight / 8, rel=0.2)


@pytest.mark.parametrize(("margin", "next_user"), [(0, "bo"), (100, "ann")])
def test_a_difference_of_a_few_jobs_leaves_the_order_to_the_policy(margin, next_user):
    rig = Rig(node(cpus=1), policy=Sjf, fair_share={"margin": margin})
    for user in ("cy", "di", "ann"):
        rig.submit(user=user)
        rig.wait(100)
        rig.finish(rig.last_id)
    rig.submit(user="ann", estimate=1, decide=False)
    rig.submit(user="bo", estimate=1000)
    assert holders(rig) == {next_user: 1}


@under_any_policy
@pytest.mark.parametrize("gpus", [1, 8])
@pytest.mark.parametrize("history", [0, 30])
@pytest.mark.parametrize("sweepers", [["ann"], ["ann", "cy"]])
def test_a_newcomers_job_starts_within_one_run_of_a_sweep(policy, gpus, history, sweepers):
    def traced(number, submitted, runtime, **fields):
        return TraceJob(job(number, submitted, **fields), runtime, str(number))

    before = [traced(n, 600 * (n - 31), 500, user=f"user-{n % 5}", gpus=8) for n in range(1, history + 1)]
    sweep = [traced(n, 0, 550 + n % 9 * 6, user=sweepers[n % len(sweepers)], gpus=1, limit=900) for n in range(50, 150)]
    wide = traced(200, 700, 100, user="bo", gpus=gpus, limit=86400)
    result = simulate([*before, *sweep, wide], Topology((node(cpus=16, gpus=8),)), policy(), LIVE_RULES)
    assert result.records[-1].wait <= 600


def test_a_user_cannot_be_in_two_quotas():
    with pytest.raises(InputError, match="'ann' is in two quotas"):
        Rig(quotas={"ann": {"gpus": 1}, "team": {"users": ["ann"]}})


def wait_of_a_large_job(policy, large, **rules):
    """Behind an endless stream of small jobs that overlap."""
    rig = Rig(node(cpus=4), policy=policy, **rules)
    rig.submit(estimate=30)
    number = rig.submit(cpus=4, **large)
    while rig.state(number) is JobState.PENDING and rig.now < 1500:
        rig.wait(10)
        rig.submit(estimate=30)
        for run in list(rig.core.running.values()):
            if rig.now >= run.started + 30:
                rig.finish(run.job.id)
    return rig.now


@pytest.mark.parametrize("policy", [Fifo, Sjf, Planner])
def test_a_large_job_starves_only_without_ageing(policy):
    assert wait_of_a_large_job(policy, {"estimate": 100}) == 1500
    assert 200 <= wait_of_a_large_job(policy, {"estimate": 100}, ageing=AGEING) <= 240


@pytest.mark.parametrize(
    ("large", "overdue"),
    [({}, 60), ({"estimate": 400, "priority": 1}, 60), ({"estimate": 5, "priority": -1}, 1000)],
    ids=["like recent jobs", "overtaken by a lower priority", "behind a higher priority"],
)
def test_when_a_job_is_overdue(large, overdue):
    assert overdue <= wait_of_a_large_job(Fifo, large, ageing=AGEING) <= overdue + 100


@pytest.mark.parametrize("told", [{"estimate": 100}, {"limit": 200}, {}])
def test_by_default_a_large_job_waits_a_few_times_the_work_that_is_waiting(told):
    assert 100 <= wait_of_a_large_job(Fifo, told, ageing={}) <= 3 * (200 + 30) + 30


def test_a_long_backlog_makes_nobody_overdue_who_would_have_waited_as_long_in_order_of_arrival():
    trace = [TraceJob(job(n, estimate=3000 - 20 * n), 3000 - 20 * n, str(n)) for n in range(1, 100)]
    cluster = Topology((node(cpus=1),))
    plain, live = (list(simulate(trace, cluster, Sjf(), rules).schedule()) for rules in (NO_RULES, LIVE_RULES))
    assert sum(row in plain for row in live) > 30 and fmean(row.end for row in live) < 1.1 * fmean(r.end for r in plain)


def test_each_kind_of_device_has_its_own_reservation():
    rig = Rig(node("a", cpus=4), node("b", cpus=2, gpus=2), ageing=AGEING)
    rig.submit(limit=900, hosts=("a",)), rig.submit(gpus=1, limit=900)
    waiting = [rig.submit(cpus=4, estimate=1), rig.submit(gpus=2, estimate=1)]
    rig.wait(60)
    assert sorted(each.job.id for each in rig.core.view.reservations()) == waiting


def test_jobs_are_backfilled_around_a_reservation_if_they_cannot_delay_it():
    rig = Rig(node(cpus=8), ageing=AGEING)
    first, large = rig.submit(cpus=4, limit=500), rig.submit(cpus=7, estimate=1)
    rig.wait(60)
    spare, long, short = rig.submit(), rig.submit(limit=441), rig.submit(limit=440)
    assert rig.running() == [first, spare, short]
    assert rig.core.why(long).reason is Reason.RESERVATION and rig.core.why(large).expected_start == 500
    rig.finish(short)
    rig.finish(first)
    assert rig.running() == [large, spare]


def test_an_overdue_job_starts_even_if_the_policy_never_proposes_it():
    rig = Rig(node("slow", gpus=1, model="k80", speed=0.1), node("fast", gpus=1), policy=Idle, ageing=AGEING)
    number = rig.submit(gpus=1, estimate=50)
    assert rig.core.why(number).reason is Reason.POLICY
    rig.wait(1000)
    assert rig.where(number) == ["fast"] and rig.records[number].run.started == 100


def test_jobs_that_cannot_be_reserved_for_do_not_use_up_the_reservation():
    rig = Rig(node("gone"), node("here"), policy=Idle, ageing=AGEING)
    rig.send(ev.NodeLost(0, "gone"))
    for _ in range(40):
        rig.submit(hosts=("gone",), estimate=1, decide=False)
    number = rig.submit(estimate=1)
    rig.wait(70)
    assert rig.running() == [number]


@under_any_policy
def test_preemption_stops_as_few_as_needed_and_keeps_the_room(policy):
    rig = Rig(node(cpus=5), policy=policy, preemption=True)
    fixed, old = rig.submit(), rig.submit(preemptible=True)
    rig.wait(10)
    young = [rig.submit(preemptible=True) for _ in range(3)]
    rig.submit(cpus=2)
    assert not stopping(rig), "equals do not preempt"
    urgent = rig.submit(cpus=2, priority=1)
    assert stopping(rig) == young[1:] and rig.core.why(urgent).reason is Reason.PREEMPTING
    rig.finish(young[1], Outcome.PREEMPTED)
    assert rig.running() == [fixed, old, young[0], young[2]], "the freed CPU is not given back to the victim"
    rig.finish(young[2], Outcome.FAILED)
    assert rig.running() == [fixed, old, young[0], urgent]
    assert [(rig.state(each), rig.records[each].failures) for each in young[1:]] == [(JobState.PENDING, 0)] * 2


@pytest.mark.parametrize(("rules", "cpus"), [({}, 1), ({"preemption": True}, 2)])
def test_nothing_is_preempted_if_that_is_off_or_would_not_help(rules, cpus):
    rig = Rig(node(cpus=2), **rules)
    rig.submit(preemptible=True), rig.submit(), rig.submit(cpus=cpus, priority=1)
    assert not stopping(rig)


def test_an_overdue_job_does_not_take_room_that_is_being_cleared_for_a_more_urgent_one():
    rig = Rig(node(cpus=2), preemption=True, ageing=AGEING)
    victims = [rig.submit(preemptible=True, limit=900) for _ in range(2)]
    rig.submit(estimate=1)
    rig.wait(100)
    urgent = rig.submit(cpus=2, priority=1)
    for victim in victims:
        rig.finish(victim, Outcome.PREEMPTED)
    assert rig.running() == [urgent]


def test_one_victim_makes_room_for_several_and_a_gang_preempts_on_each_node():
    rig = Rig(node("a", cpus=2), node("b", cpus=2), node("c", cpus=2), preemption=True)
    victims = [rig.submit(cpus=2, preemptible=True) for _ in range(3)]
    rig.submit(priority=1), rig.submit(priority=1)
    assert len(stopping(rig)) == 1
    rig.submit(cpus=2, nodes=2, priority=1)
    assert stopping(rig) == victims
    for victim in victims:
        rig.finish(victim, Outcome.PREEMPTED)
    assert rig.running() == [4, 5, 6]


def test_why_counts_the_jobs_ahead_in_its_expected_start():
    rig = Rig(node(gpus=1))
    for priority in (0, 1, 0, 0):
        last = rig.submit(gpus=1, estimate=100, priority=priority)
    why = rig.core.why(last)
    assert (why.reason, why.expected_start) == (Reason.RESOURCES, 300)
    assert why.detail == (
        "it needs 1 GPU, 1 CPU, but no node that suits it has any GPUs free; "
        "ahead of it: 1 of higher priority, 1 in the policy's order"
    )
    assert "has more than 3 CPUs free" in rig.core.why(rig.submit(cpus=4)).detail
    assert rig.core.why(rig.submit(after=[last])).expected_start == 400


@pytest.mark.parametrize("elsewhere", [{"models": ("k80",)}, {"hosts": ("old",)}, {"speeds": (("v100", 0.0),)}])
def test_the_expected_start_leaves_out_jobs_that_need_other_devices(elsewhere):
    rig = Rig(node("new", gpus=1), node("old", gpus=1, model="k80"))
    for _ in range(20):
        rig.submit(gpus=1, estimate=3600, **elsewhere)
    rig.submit(gpus=1, estimate=27, models=("v100",))
    why = rig.core.why(rig.submit(gpus=1, models=("v100",)))
    assert why.expected_start == 27 and "ahead" not in why.detail


@pytest.mark.parametrize(("throttle", "reason"), [(0, Reason.RESOURCES), (2, Reason.THROTTLE)])
def test_an_array_that_has_started_says_why_its_other_tasks_wait(throttle, reason):
    rig = Rig(node(cpus=3))
    array = rig.submit(tasks=10, throttle=throttle, estimate=100)
    assert rig.core.why(array).reason is rig.core.why(array + 10).reason is reason
    rig.send(*(ev.Finished(0, each, 1, Outcome.SUCCEEDED) for each in rig.running()), decide=False)
    assert rig.core.why(array).reason is not Reason.NOT_WAITING


def test_why_follows_only_a_few_of_many_dependencies(monkeypatch):
    rig = Rig(node(cpus=1))
    jobs = [rig.submit(estimate=10, decide=False) for _ in range(300)]
    last = rig.submit(after=jobs)
    searches = []
    monkeypatch.setattr(explain, "find_opening", lambda *given: searches.append(1) or find_opening(*given))
    assert rig.core.why(last).expected_start == pytest.approx(3000) and len(searches) <= 4
    rig.send(ev.Held(0, jobs[100]))
    assert rig.core.why(last).expected_start is None
