import json
import math
import sys
import time

import pytest

from duetto.platform.core.policy import Proposal
from duetto.platform.simulation.simulator import simulate
from duetto.platform.workloads.varied import gpu_cluster
from duetto.policies.guard import Guarded
from duetto.policies.heuristics.greedy import Fifo
from duetto.policies.heuristics.planner import Planner

TOPOLOGY, TRACE = gpu_cluster(1, 25)


def schedule(policy):
    return list(simulate(TRACE, TOPOLOGY, policy).schedule())


class Raises(Fifo):
    def propose(self, view):
        raise KeyError("oops")


class Exits(Fifo):
    def propose(self, view):
        sys.exit(3)


class Infeasible(Fifo):
    def propose(self, view):
        return [Proposal(next(view.waiting.by_arrival()), (10**6,))]


class Nonsense(Fifo):
    def propose(self, view):
        return ["start it"]


class Late(Fifo):
    def propose(self, view):
        time.sleep(0.002)
        return super().propose(view)


class BrokenHooks(Fifo):
    def rank(self, job, view):
        return math.nan

    def ended(self, run, outcome, view):
        raise ValueError("oops")


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (Raises, "KeyError('oops')"),
        (Exits, "SystemExit(3)"),
        (Infeasible, "it proposed job 1"),
        (Nonsense, "raised"),
        (Late, "deadline"),
    ],
)
def test_planner_takes_the_decision_and_it_is_counted_and_logged(policy, cause, caplog):
    guarded = Guarded(policy(), deadline=0.001 if policy is Late else None)
    assert schedule(guarded) == schedule(Planner()) != schedule(Fifo())
    assert guarded.fallbacks >= len(TRACE) > len(caplog.messages)
    assert cause in caplog.messages[0]


def test_a_sound_policy_is_left_alone():
    guarded = Guarded(Fifo())
    assert schedule(guarded) == schedule(Fifo())
    assert guarded.fallbacks == 0


def test_broken_hooks_stop_nothing(caplog):
    assert schedule(Guarded(BrokenHooks())) == schedule(Fifo())
    assert "not a number" in caplog.text


def test_the_first_failure_is_kept_with_its_traceback():
    schedule(guarded := Guarded(Raises()))
    assert 'raise KeyError("oops")' in guarded.first_failure
    assert Guarded(Fifo()).first_failure is None


@pytest.mark.parametrize(
    "method", ["rank", "revised_ranks", "wake_at", "started", "ended", "memory", "recall", "explain"]
)
@pytest.mark.parametrize("answer", [sys.exit, lambda: "soon", lambda: math.nan, lambda: 10**400, lambda: {1: object()}])
def test_no_answer_of_any_method_stops_the_queue(method, answer):
    guarded = Guarded(type("Odd", (Fifo,), {method: lambda *_: answer()})())
    guarded.recall(json.loads(json.dumps(guarded.memory())))
    assert isinstance(guarded.explain(None, None), str)
    assert schedule(guarded) == schedule(Fifo())


def test_what_a_policy_says_about_stops_is_passed_on():
    class Stopping(Fifo):
        stops_jobs = True

        def revised_ranks(self, view):
            yield 7, 0.5

        def explain(self, job, view):
            return "it waits for a faster GPU"

    guarded = Guarded(Stopping())
    assert (guarded.stops_jobs, Guarded(Fifo()).stops_jobs) == (True, False)
    assert (guarded.revised_ranks(None), guarded.explain(None, None)) == ([(7, 0.5)], "it waits for a faster GPU")


def test_a_method_that_is_always_late_gets_a_tenth_of_the_time(monkeypatch):
    now, calls = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class Slow(Fifo):
        def wake_at(self, view):
            calls.append(now[0])
            now[0] += 2

    guarded = Guarded(Slow(), deadline=0.5)
    while now[0] < 10_000:
        guarded.wake_at(None)
        now[0] += 1
    assert 2 * len(calls) == pytest.approx(1000, rel=0.1)
