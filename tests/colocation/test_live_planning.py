"""The order of service, and planning from measurements, in simulated time."""

import math

import numpy as np
import pytest

from duetto import InputError
from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Kernel, Network
from duetto.platform.hardware import Links, by_model
from duetto.platform.topology import DeviceGroup
from duetto.policies.colocation import live_planning
from duetto.policies.colocation.floors import FloorsError
from duetto.policies.colocation.live_estimates import Activity, NetworkEstimate
from duetto.policies.colocation.live_planning import Conditions, LiveMapping
from duetto.policies.colocation.ordering import BEHIND, WITHIN_PLAN, RateAccount
from duetto.policies.colocation.planner import mix_objective, search_mapping
from duetto.policies.colocation.scoring import Budget

QUICK = Budget(evaluations=2000)


def network(name, seconds, blocks=1, units=("core",), **goals):
    kernels = (Kernel(f"k{place}", dict.fromkeys(units, seconds / blocks)) for place in range(blocks))
    return Network(name, tuple(kernels), **goals)


def mapped(*networks, units=("core",)):
    objective = mix_objective(networks, DevicePool(by_model(DeviceGroup("cpu", unit) for unit in units), Links()))
    return LiveMapping(objective, search_mapping(objective, budget=QUICK).mapping)


def conditions(live, *demand, factor=1.0):
    return Conditions(np.full((len(live.model.units), len(demand)), factor), np.array(demand, float))


def serve(live, planned_for, busy, slowdown=1.0, seconds=150.0):
    """Return the rate of each network that is always busy, on one unit that runs one whole request at a time."""
    allowances = live.allowances(planned_for)
    accounts = {name: RateAccount(allowances[name]) for name in busy}
    times = {
        each.name: taken * slowdown for each, taken in zip(live.model.networks, live.model.least_seconds, strict=True)
    }
    now, done = 0.0, dict.fromkeys(busy, 0)
    while now < seconds:
        name = min(accounts, key=lambda each: accounts[each].urgency(1.0))
        accounts[name].start(1.0)
        for account in accounts.values():
            account.advance(times[name], times[name])
        accounts[name].finish(1.0, 1.0)
        now, done[name] = now + times[name], done[name] + 1
    return {name: count / now for name, count in done.items()}


@pytest.mark.parametrize("seed", range(10))
def test_busy_networks_get_their_planned_rates_and_keep_their_floors_on_a_slower_board(seed):
    random = np.random.default_rng(seed)
    times, shares = random.uniform(0.005, 0.05, 4), random.uniform(0.1, 0.17, 4)
    goals = zip("abcd", times, shares / times, random.uniform(1, 9, 4), strict=True)
    live = mapped(
        *(network(name, time, min_throughput=floor, priority=priority) for name, time, floor, priority in goals)
    )
    unlimited = conditions(live, *[math.inf] * 4)
    planned = [each.throughput for each in live.plan(*unlimited).networks]
    assert list(serve(live, unlimited, "abcd").values()) == pytest.approx(planned, rel=0.05)
    assert (np.array(list(serve(live, unlimited, "abcd", slowdown=1.35).values())) > 0.97 * shares / times).all()


def test_a_network_with_no_floor_is_not_shut_out_and_has_the_board_when_the_others_idle():
    live = mapped(network("top", 0.01, priority=9, min_throughput=80), network("low", 0.02))
    unlimited = conditions(live, math.inf, math.inf)
    assert 0.1 < serve(live, unlimited, ["top", "low"], slowdown=1.2)["low"] < 1
    assert [each.throughput for each in live.plan(*conditions(live, 0, math.inf)).networks] == pytest.approx(
        [0, 50], abs=0.01
    )
    assert (
        live.allowances(conditions(live, 0, math.inf))["top"].planned > 80
    )  # Its next burst need not wait for a plan.


def test_an_idle_network_is_owed_nothing():
    account = RateAccount(
        mapped(network("a", 0.01, min_throughput=50)).allowances(Conditions(np.ones((1, 1)), [0]))["a"]
    )
    account.advance(60, busy_seconds=0)
    assert account.urgency(1.0)[0] == WITHIN_PLAN
    account.advance(1, busy_seconds=1)
    assert account.urgency(1.0)[0] == BEHIND


def test_a_busy_network_is_spread_over_the_units_that_idle_ones_leave():
    units = ("big", "little")
    live = mapped(
        network("low", 0.02, 4, units), network("top", 0.01, 1, units, priority=9, min_throughput=90), units=units
    )
    before, after = conditions(live, math.inf, math.inf), conditions(live, math.inf, 0)
    assert live.differ(before, after)
    assert not live.differ(before, conditions(live, math.inf, math.inf, factor=1.05))
    objective = live_planning.objective_under(live.objective, after)
    found = search_mapping(objective, budget=QUICK)
    assert found.networks[0].throughput == pytest.approx(100, rel=0.01)
    assert live_planning.is_worth_switching(objective, live.mapping, found.mapping)
    assert not live_planning.is_worth_switching(objective, found.mapping, found.mapping)


def test_only_networks_that_can_keep_a_more_urgent_one_waiting_are_cut():
    live = mapped(network("long", 0.08, 16), network("top", 0.04, 16, priority=3))
    assert [(each.first, each.stop) for each in live.segments(1)] == [(0, 16)]
    assert max(each.profiled_seconds for each in live.segments(0)) <= 0.0101
    assert sum(each.fraction for each in live.segments(0)) == pytest.approx(1)
    urgent = mapped(network("long", 0.08, 16, latency_target=0.5), network("top", 0.04, 16, priority=3))
    assert len(urgent.segments(0)) == 1 < len(urgent.segments(1))


def test_promises_are_checked_against_measured_times():
    def check(factor, **goals):
        live = mapped(network("a", 0.01, **goals))
        live_planning.check_promises(live.objective, live.plan(np.ones((1, 1))), np.full((1, 1), factor))

    check(1.0, min_throughput=60, latency_target=0.015)
    with pytest.raises(FloorsError, match=r"a 46\.2"):
        check(2.0, min_throughput=60)
    with pytest.raises(InputError, match="takes 20 ms with nothing else running"):
        check(2.0, latency_target=0.015)


def window(rate, seconds_each, present=None):
    """One second of a network that was predicted to take 10 ms. With `present` requests, it is backlogged."""
    activity = Activity(1.0, rate, rate, present or rate * seconds_each, 1.0 if present else 0.0)
    activity.add_work("core", rate, rate * seconds_each, rate * 0.01)
    return activity


def test_estimates_follow_demand_and_a_shift_in_the_inputs():
    def observe(*windows):
        for each in windows:
            estimate.observe_times(each)
            estimate.observe_demand(each)

    estimate = NetworkEstimate()
    assert (estimate.factors(["core"]), estimate.demand(0.01)) == ([1], math.inf)
    observe(window(18, 0.012), window(22, 0.012))
    assert (*estimate.factors(["core", "other"]), estimate.demand(0.012)) == pytest.approx((1.2, 1.2, 20))
    assert not estimate.misses(50, 0.012)
    observe(*[window(10, 0.04, present=8)] * 4)
    assert (*estimate.factors(["core", "other"]), estimate.demand(0.04)) == pytest.approx((4, 1.5, 200))
    assert estimate.misses(12, 0.04)
    assert not estimate.misses(10, 0.04)
    observe(window(0, 0))
    assert (*estimate.factors(["core"]), estimate.demand(0.04)) == pytest.approx((4, 0))
