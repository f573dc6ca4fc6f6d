"""Stopping, moving and resuming jobs at a policy's request."""

import pytest

from duetto.platform.core import events as ev
from duetto.platform.core.jobs import JobState, Outcome
from duetto.platform.core.policy import Policy, Proposal, StopProposal
from duetto.platform.core.reasons import Reason
from duetto.platform.core.rules import LIVE_RULES
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.policies.heuristics.greedy import Fifo, Sjf
from tests.core.rig import Rig, job, node


class Scripted(Fifo):
    """Starts what fits, unless room is being made for it. The tests make its proposals to stop jobs."""

    stops_jobs = True

    def propose(self, view):
        for each in list(view.waiting.by_arrival()):
            if all(kept.job.id != each.id or kept.start for kept in view.reservations()) and (
                sites := view.place(each)
            ):
                yield Proposal(each, sites)


def rig_of(*names, cpus=1, **rules):
    return Rig(*(node(name, cpus=cpus) for name in names), policy=Scripted, **rules)


def propose(rig, *plans):
    """Each plan is a job, its nodes and the jobs to stop. Returns the refusals, each from its job's own turn."""
    answers = {}
    for view in rig.core.tiers():
        for at, (number, names, stops) in enumerate(plans):
            sites = tuple(next(n for n, site in enumerate(view.sites) if site.node.name == name) for name in names)
            turn = view.priority == rig.core.job(number).priority and rig.core.job(number).user in (view.users or [""])
            if turn and at not in answers:
                answers[at] = rig.core.start(StopProposal(rig.core.job(number), sites, tuple(stops)))
    rig.send(decide=False)
    return [answers.get(at, "no turn") for at in range(len(plans))]


def stopped(rig, number, **fields):
    rig.finish(number, Outcome.STOPPED, **fields)


def test_devices_pass_on_only_when_the_stopped_job_has_gone_and_no_retry_is_used():
    rig = rig_of("a")
    old, other, new = rig.submit(resumable=True), rig.submit(), rig.submit()
    assert propose(rig, (new, "a", [old])) == [None]
    rig.wait(30)
    assert rig.running() == [old] and rig.core.why(new).reason is Reason.PREEMPTING
    assert rig.core.why(old).detail == f"it is being stopped on a, to make room for job {new}"
    stopped(rig, old)
    assert rig.running() == [new] and rig.state(other) is JobState.PENDING
    rig.finish(new)
    run = rig.records[old].run
    assert (run.attempt, run.resumed, rig.records[old].failures, rig.core.progress(old).stops) == (2, True, 0, 1)


def test_each_run_lasts_for_min_run():
    rig = rig_of("a", resume={"min_run": 100})
    old, new = rig.submit(resumable=True), rig.submit()
    for _ in range(2):
        assert rig.core.view.stoppable_from(old) == rig.now + 100
        rig.wait(99)
        assert propose(rig, (new, "a", [old])) == [Reason.NOT_STOPPABLE]
        rig.wait(1)
        assert propose(rig, (new, "a", [old])) == [None]
        stopped(rig, old)
        rig.finish(new)
        new = rig.submit()


@pytest.mark.parametrize(
    ("running", "waiting", "reason"),
    [
        ({"resumable": False}, {}, Reason.NOT_STOPPABLE),
        ({"priority": 1}, {}, Reason.PRIORITY),
        ({}, {"priority": 1}, None),
        ({}, {"cpus": 2}, Reason.RESOURCES),
    ],
)
def test_which_stops_are_allowed(running, waiting, reason):
    rig = rig_of("a", cpus=2)
    rig.submit(resumable=True)
    old, new = rig.submit(**{"resumable": True} | running), rig.submit(**waiting)
    assert propose(rig, (new, "a", [old])) == [reason]
    assert (rig.records[old].stopping is None) == (reason is not None)


def test_a_job_on_another_node_is_not_stopped():
    rig = rig_of("a", "b")
    here, there, new = rig.submit(resumable=True), rig.submit(resumable=True), rig.submit()
    assert propose(rig, (new, "a", [here, there])) == [Reason.NOT_STOPPABLE]


def test_a_new_priority_of_a_running_job_counts():
    rig = rig_of("a")
    old, new = rig.submit(resumable=True), rig.submit()
    rig.send(ev.Reprioritised(0, old, 5))
    assert propose(rig, (new, "a", [old])) == [Reason.PRIORITY]
    rig.send(ev.Reprioritised(0, old, -5))
    assert propose(rig, (new, "a", [old])) == [None]


def test_a_user_who_has_had_more_cannot_stop_the_job_of_one_who_has_had_less():
    rig = rig_of("a", cpus=5, fair_share={})
    anns, bos = rig.submit(user="ann", cpus=4, resumable=True), rig.submit(user="bo", resumable=True)
    rig.wait(100)
    ann_waits, bo_waits = rig.submit(user="ann"), rig.submit(user="bo")
    assert propose(rig, (ann_waits, "a", [bos]), (bo_waits, "a", [anns])) == [Reason.FAIR_SHARE, None]


@pytest.mark.parametrize("order", [(1, 2, 3), (3, 2, 1), (2, 1, 3)])
def test_jobs_change_places_in_a_circle_whichever_stops_first(order):
    rig = rig_of("a", "b", "c")
    for _ in range(3):
        rig.submit(resumable=True)
    outsider = rig.submit()
    assert propose(rig, (1, "b", [1, 2]), (2, "c", [3]), (3, "a", [])) == [None] * 3
    for number in order:
        stopped(rig, number)
    assert [rig.where(number) for number in (1, 2, 3)] == [["b"], ["c"], ["a"]]
    assert rig.state(outsider) is JobState.PENDING


def test_two_jobs_that_wait_for_stops_on_one_node_both_get_their_room():
    rig = rig_of("a", cpus=3)
    olds = [rig.submit(resumable=True) for _ in range(3)]
    wide, narrow = rig.submit(cpus=2), rig.submit()
    assert propose(rig, (wide, "a", olds[:2]), (narrow, "a", olds[2:])) == [None, None]
    for number in olds:
        stopped(rig, number)
    assert rig.running() == [wide, narrow]


def test_a_gang_stops_and_resumes_as_one():
    rig = rig_of("a", "b")
    gang, new = rig.submit(nodes=2, resumable=True), rig.submit()
    propose(rig, (new, "a", [gang]))
    assert rig.log[-1].nodes == ("a", "b")
    stopped(rig, gang, node="a")
    assert rig.running() == [gang]
    stopped(rig, gang, node="b")
    assert rig.running() == [new]
    rig.finish(new)
    assert rig.where(gang) == ["a", "b"] and rig.records[gang].run.resumed


def test_a_gang_of_which_a_member_has_finished_is_not_stopped():
    rig = rig_of("a", "b")
    gang, new = rig.submit(nodes=2, resumable=True), rig.submit()
    rig.finish(gang, node="a")
    assert propose(rig, (new, "a", [gang])) == [Reason.NOT_STOPPABLE]


def test_a_moved_task_keeps_its_place_within_its_arrays_throttle():
    rig = rig_of("a", "b")
    task = rig.submit(tasks=3, throttle=1, resumable=True) + 1
    propose(rig, (task, "b", [task]))
    stopped(rig, task)
    assert rig.running() == [task] and rig.where(task) == ["b"]


@pytest.mark.parametrize("tasks", [0, 1])
def test_a_held_job_is_not_stopped_since_it_would_not_start_again(tasks):
    rig = rig_of("a")
    old = rig.submit(resumable=True, tasks=tasks)
    new = rig.submit()
    rig.send(ev.Held(0, old))
    assert propose(rig, (new, "a", [old + tasks])) == [Reason.NOT_STOPPABLE]
    rig.send(ev.Released(0, old))
    assert propose(rig, (new, "a", [old + tasks])) == [None]


def test_no_more_jobs_are_stopped_than_a_quota_lets_start():
    rig = rig_of("a", cpus=2, quotas={"bo": {"cpus": 1}})
    olds = [rig.submit(user="ann", resumable=True) for _ in range(2)]
    news = [rig.submit(user="bo") for _ in range(2)]
    assert propose(rig, (news[0], "a", olds[:1]), (news[1], "a", olds[1:])) == [None, Reason.QUOTA]


def test_a_job_that_fills_its_quota_can_be_moved_but_one_that_borrows_cannot():
    rig = rig_of("a", "b", "c", quotas={"bo": {"cpus": 1, "borrow": {"cpus": 1}}})
    first = rig.submit(user="bo", resumable=True)
    assert propose(rig, (first, "c", [first])) == [None]
    stopped(rig, first)
    assert rig.where(first) == ["c"]
    rig.submit(user="bo")
    assert propose(rig, (first, "b", [first])) == [Reason.QUOTA]


@pytest.mark.parametrize("has_stopped", [False, True])
@pytest.mark.parametrize("event", [ev.Held, ev.Cancelled, lambda *job: ev.Reprioritised(*job, -9)])
def test_the_room_for_a_move_is_given_up_if_the_job_is_held_cancelled_or_demoted(event, has_stopped):
    rig = rig_of("a", "b")
    moved, victim = rig.submit(resumable=True, priority=1), rig.submit(resumable=True, hosts=("b",))
    propose(rig, (moved, "b", [moved, victim]))
    rig.submit(hosts=("a",), priority=2)
    if has_stopped:
        stopped(rig, moved)
    rig.send(event(0, moved))
    if not has_stopped:
        stopped(rig, moved)
    stopped(rig, victim)
    assert rig.where(victim) == ["b"] and not rig.core.view.reservations()


@pytest.mark.parametrize(
    ("outcome", "state"),
    [
        (Outcome.SUCCEEDED, JobState.SUCCEEDED),
        (Outcome.FAILED, JobState.FAILED),
        (Outcome.TIMED_OUT, JobState.TIMED_OUT),
        (Outcome.LOST, JobState.RUNNING),
    ],
)
def test_a_job_that_ends_by_itself_during_a_move(outcome, state):
    rig = rig_of("a", "b")
    moved = rig.submit(resumable=True)
    propose(rig, (moved, "b", [moved]))
    rig.finish(moved, outcome)
    assert rig.state(moved) is state and not rig.core.view.reservations()


def test_a_move_to_a_node_that_is_lost_is_given_up():
    rig = rig_of("a", "b")
    moved = rig.submit(resumable=True)
    propose(rig, (moved, "b", [moved]))
    rig.send(ev.NodeLost(0, "b"))
    stopped(rig, moved)
    assert rig.where(moved) == ["a"]


@pytest.mark.parametrize("crash", ["never", "while it stops", "while it waits"])
def test_only_time_at_work_counts_against_the_limit_also_across_a_restart(crash):
    rig = rig_of("a")
    old, new = rig.submit(resumable=True, limit=100, restart=7), rig.submit(priority=1)
    rig.wait(30)
    propose(rig, (new, "a", [old]))
    if crash == "while it stops":
        assert rig.restart() == [ev.Stop(old, 1, ("a",), Outcome.STOPPED, f"to make room for job {new}")]
    stopped(rig, old)
    rig.wait(500)
    if crash == "while it waits":
        rig.restart()
    rig.finish(new)
    assert (rig.records[old].run.attempt, rig.records[old].run.limit) == (2, 70 + 7)


def move_back_and_forth(rig, number, runs, killed):
    """`runs` has each run's first and last report, if any. Returns how often the job could be moved."""
    for count, reports in enumerate(runs):
        for done in reports:
            rig.wait(10)
            rig.report(number, done)
        if propose(rig, (number, "ba"[count % 2], [number])) != [None]:
            return count
        stopped(rig, number, killed=killed)
    return len(runs)


@pytest.mark.parametrize(
    ("runs", "killed", "moves", "words"),
    [
        ([()] * 4, False, 4, ""),
        ([()] * 4, True, 2, "did not exit within its grace period"),
        ([(0.01, 0.2)] * 4, False, 2, "began again from much further back"),
        ([(0.01, 0.2), (0.19, 0.4), (0.38, 0.6), (0.59, 0.8)], True, 4, ""),
    ],
    ids=["saves", "ignores the signal", "starts again", "ignores the signal, but saves often"],
)
def test_a_job_that_keeps_losing_its_work_is_left_alone(runs, killed, moves, words):
    rig = rig_of("a", "b")
    number = rig.submit(resumable=True)
    assert move_back_and_forth(rig, number, runs, killed) == moves
    reason = rig.core.progress(number).not_stoppable
    assert words in reason and bool(reason) == bool(words)


def test_an_overdue_job_is_not_stopped_again_at_once():
    rig = rig_of("a", cpus=2, ageing={"most": 400, "backlog": None})
    first, overdue = rig.submit(limit=400), rig.submit(cpus=2, resumable=True)
    rig.wait(400)
    rig.finish(first)
    assert rig.core.view.stoppable_from(overdue) == 500


def test_a_policy_may_revise_its_ranks():
    class Revising(Sjf):
        def revised_ranks(self, view):
            return [(3, -1.0), (2, float("nan")), (1, 0.0), (99, 0.0)]

    rig = Rig(node(cpus=1), policy=Revising)
    for estimate in (1, 2, 50, 3):
        rig.submit(estimate=estimate)
    for expected in (3, 4, 2):
        rig.finish(rig.running()[0])
        assert rig.running() == [expected]


class AsReleased(Policy):
    """Has only what a policy needed before jobs could be stopped."""

    def propose(self, view):
        assert view.waiting and not view.movable()
        for each in list(view.waiting.by_arrival()):
            if sites := view.place(each):
                yield Proposal(each, sites)


def test_a_policy_that_knows_nothing_of_stops_gives_the_same_schedule_for_resumable_jobs():
    def schedule(**more):
        trace = [TraceJob(job(n, 100 * n, cpus=1 + n % 3, **more), 700, str(n), reports=60) for n in range(1, 30)]
        return list(simulate(trace, Topology((node(),)), AsReleased(), LIVE_RULES).schedule())

    assert schedule(resumable=True, restart=50) == schedule()


class NewestFirst(Scripted):
    def propose(self, view):
        for each in list(view.waiting.by_arrival()):
            if older := [other for other in view.movable() if other < each.id]:
                yield StopProposal(each, (0,), tuple(older))
        yield from super().propose(view)


@pytest.mark.parametrize(("limit", "end", "state"), [(100, 157, JobState.SUCCEEDED), (80, 137, JobState.TIMED_OUT)])
def test_a_simulated_job_keeps_its_work_and_pays_for_its_restart(limit, end, state):
    trace = [TraceJob(job(1, resumable=True, restart=7, limit=limit), 100, "old"), TraceJob(job(2, 30), 50, "new")]
    result = simulate(trace, Topology((node("n", cpus=1),)), NewestFirst())
    assert list(result.schedule()) == [("old", "n", 0, 30), ("old", "n", 80, end), ("new", "n", 30, 80)]
    assert (result.records[0].state, result.records[0].wait, result.metrics()["stops_per_job"]) == (state, 50, 0.5)
