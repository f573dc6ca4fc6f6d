"""Nodes that come and go, restarts, and short jobs that are handed over ahead of time."""

from duetto.platform.core import events as ev
from duetto.platform.core.core import Core
from duetto.platform.core.jobs import JobState, Outcome, Share
from duetto.platform.core.reasons import Reason
from duetto.policies.heuristics.greedy import Fifo
from duetto.policies.heuristics.planner import Planner
from tests.core.rig import Rig, job, node


def states(rig):
    return [status.state for status in rig.core.nodes()]


def test_a_drained_node_finishes_its_jobs_and_stays_drained_when_it_comes_back():
    rig = Rig(node())
    first = rig.submit()
    rig.send(ev.Drained(0, "n", "new disk"))
    second = rig.submit()
    assert states(rig) == ["draining"]
    why = rig.core.why(second)
    assert why.reason is Reason.NO_NODE and "n is draining" in why.detail
    rig.finish(first)
    rig.send(ev.NodeLost(0, "n"), ev.NodeJoined(0, node()))
    assert states(rig) == ["drained"] and not rig.running()
    rig.send(ev.Resumed(0, "n"))
    assert rig.running() == [second]


def test_a_lost_nodes_jobs_follow_their_retry_rule_and_its_stale_attempts_are_fenced():
    rig = Rig(node("a", cpus=2), node("b", cpus=1))
    rig.submit(hosts=("b",))
    retried, once = rig.submit(retries=1), rig.submit()
    rig.finish(1)
    rig.send(ev.NodeLost(0, "a"))
    assert rig.where(retried) == ["b"]
    assert (rig.state(once), rig.records[once].detail) == (JobState.FAILED, "node a was lost")
    waiting = rig.submit()
    commands = rig.send(ev.NodeJoined(0, rig.nodes["a"], running=[(retried, 1)]))
    assert commands == [ev.Stop(retried, 1, ("a",), Outcome.LOST)] and states(rig) == ["fenced", "up"]
    rig.send(ev.Finished(0, retried, 1, Outcome.SUCCEEDED, "a"))
    assert rig.running() == [retried, waiting], "the stale attempt's end frees the node, and does not end the job"


def test_a_node_may_come_back_with_other_resources_and_keep_its_jobs():
    rig = Rig(node(gpus=2), policy=Planner)
    first, second = rig.submit(gpus=2), rig.submit(gpus=2)
    rig.send(ev.NodeJoined(0, node(gpus=4), running=[(first, 1)]))
    assert rig.share(second).gpus == (2, 3)
    rig.finish(first)
    assert rig.share(rig.submit(gpus=2)).gpus == (0, 1)


def test_a_node_that_fails_what_succeeds_elsewhere_is_set_aside():
    rig = Rig(node("bad"), node("good"), set_aside_after=3)
    earlier = rig.submit(program="train", hosts=("good",))
    for _ in range(5):
        rig.finish(rig.submit(program="train", hosts=("bad",)), Outcome.FAILED)
    rig.finish(rig.submit(program="other", hosts=("good",)))
    assert not rig.drained, "the program may be at fault"
    rig.wait(60)
    rig.finish(rig.submit(program="train", hosts=("good",)))
    assert not rig.drained, "it may have been fixed since"
    rig.finish(earlier)
    assert rig.drained == {"bad": "set aside after 3 jobs in a row failed there that succeed elsewhere"}


def test_faults_of_a_node_set_it_aside_unless_it_is_the_last():
    rig = Rig(node("a"), node("b"), set_aside_after=2)
    for name, outcomes in (("a", "xoxo"), ("b", "xx"), ("a", "xxx")):
        for outcome in outcomes:
            ending = Outcome.LOST if outcome == "x" else Outcome.SUCCEEDED
            rig.finish(rig.submit(hosts=(name,)), ending, node_fault=outcome == "x", detail="no space")
    assert list(rig.drained) == ["b"] and "no space" in rig.drained["b"]


def test_a_restart_keeps_allocations_back_offs_stops_and_arrays():
    rig = Rig(node(gpus=3))
    running, flaky, cancelled = rig.submit(gpus=1), rig.submit(retries=1, retry_delay=50), rig.submit(gpus=1)
    rig.finish(flaky, Outcome.FAILED)
    array = rig.submit(gpus=1, tasks=3)
    rig.finish(array + 1, Outcome.FAILED)
    rig.send(ev.Cancelled(0, cancelled))
    assert rig.restart() == [ev.Stop(cancelled, 1, ("n",), Outcome.CANCELLED)]
    assert rig.running() == [running, cancelled, array + 2] and rig.core.wake_at == 50
    rig.finish(array + 2)
    rig.finish(array + 3)
    assert rig.state(array) is JobState.FAILED


def test_a_restored_attempt_on_a_node_that_is_no_longer_known_is_lost():
    core = Core(Fifo())
    restored = ev.Restored(5, job(1), attempts=1, underway=ev.Underway(0, (Share("gone", "cpu"),)))
    assert core.step([ev.NodeJoined(5, node()), restored])[-1].state is JobState.FAILED


def rig_with_a_prefetch_queue(jobs=6):
    rig = Rig(node(cpus=1), lanes={"depth": 3, "short": 1})
    for _ in range(jobs):
        rig.submit(program="true")
    assert len(rig.core.runs_on("n")) == 1, "nothing is handed ahead until the program has proved short"
    rig.finish(1, seconds=0.01)
    return rig


def recalled(rig):
    return [number for number, record in rig.records.items() if record.recalled]


def test_short_jobs_wait_in_a_prefetch_queue_and_take_over_its_share_in_turn():
    rig = rig_with_a_prefetch_queue()
    assert [run.job.id for run in rig.core.runs_on("n")] == [2, 3, 4, 5] and rig.running() == [2]
    rig.restart()
    for number in range(2, 7):
        assert rig.running() == [number]
        rig.finish(number, seconds=0.01)
    assert not recalled(rig) and rig.core.pending == 0


def test_a_more_urgent_job_empties_the_prefetch_queue_and_goes_first():
    rig = rig_with_a_prefetch_queue()
    urgent = rig.submit(priority=1)
    assert recalled(rig) == [3, 4, 5]
    for number in recalled(rig):
        rig.finish(number, Outcome.RETURNED)
    rig.finish(2, seconds=0.01)
    assert rig.running() == [urgent] and rig.records[3].attempts == 0


def test_jobs_do_not_stay_behind_one_that_turns_out_slow():
    rig = rig_with_a_prefetch_queue()
    rig.wait(5)
    assert recalled(rig) == [3, 4, 5]


def test_an_idle_node_gets_the_jobs_that_wait_in_a_prefetch_queue():
    rig = rig_with_a_prefetch_queue(jobs=3)
    rig.send(ev.NodeJoined(0, node("idle")))
    assert recalled(rig) == [3]
    rig.finish(3, Outcome.RETURNED)
    assert rig.where(3) == ["idle"]
