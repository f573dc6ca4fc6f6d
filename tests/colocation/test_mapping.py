import itertools
import math

import numpy as np
import pytest
from scipy.optimize import linprog

from duetto.platform.chains.colocation_cost import AnalyticModel
from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Kernel, Network
from duetto.platform.chains.rates import MAX_LOAD, RateTargets, best_rates
from duetto.platform.errors import InputError
from duetto.platform.topology import DeviceGroup, Link, Node, Topology
from duetto.policies.colocation.exact_solver import best_mapping
from duetto.policies.colocation.floors import FloorsError
from duetto.policies.colocation.planner import plan_mix
from duetto.policies.colocation.scoring import Budget

UNITS = (DeviceGroup("cpu", "big"), DeviceGroup("cpu", "little"), DeviceGroup("gpu", "gpu"))
BUDGET = Budget(evaluations=12_000)


def pool_of(units=UNITS, links=()):
    return DevicePool.of(Topology((Node("board", devices=units),), links=links))


def whole(name, seconds=0.01, models=("gpu",), **settings):
    return Network(name, (Kernel("all", dict.fromkeys(models, seconds)),), **settings)


def random_mix(seed, networks, blocks):
    """Some blocks cannot run on the GPU, and some networks ask for little."""
    rng = np.random.default_rng(seed)

    def block(number):
        seconds = dict(zip(("big", "little", "gpu"), rng.lognormal(np.log([0.01, 0.02, 0.005]), 0.6), strict=True))
        return Kernel(
            str(number), {unit: time for unit, time in seconds.items() if unit != "gpu" or rng.random() < 0.9}
        )

    return [
        Network(
            f"n{number}",
            tuple(map(block, range(blocks))),
            priority=rng.uniform(1, 5),
            min_throughput=(floor := rng.uniform(0.2, 1) * 120 / networks / blocks),
            max_throughput=3 * floor if rng.random() < 0.3 else math.inf,
        )
        for number in range(networks)
    ]


def test_the_best_rates_equal_a_general_solver():
    rng = np.random.default_rng(0)
    for _ in range(12):
        units, networks = rng.integers(1, 5), rng.integers(1, 7)
        loads = rng.integers(0, 4, (10, units, networks)) / 50  # Coarse numbers give ties and degenerate corners.
        loads[:, 0] += 0.01 * (loads.sum(axis=1) == 0)
        floors = rng.integers(0, 9, networks).astype(float)
        ceilings = np.where(rng.random(networks) < 0.3, floors + rng.integers(0, 9, networks), np.inf)
        targets = RateTargets(rng.integers(0, 4, networks).astype(float), floors, ceilings)
        for load, rates, floor_load, value in zip(loads, *best_rates(loads, targets), strict=True):
            solved = linprog(-targets.priorities, load, np.ones(units), bounds=list(zip(floors, ceilings, strict=True)))
            assert solved.success == (floor_load <= MAX_LOAD)
            assert (load @ rates <= MAX_LOAD).all()
            if solved.success:
                assert value == pytest.approx(-solved.fun)


def test_the_solver_equals_enumeration():
    for seed in range(3):
        mix = random_mix(seed, 2, 3)
        plan = plan_mix(mix, pool_of(), budget=BUDGET)
        assert best_mapping(plan.objective.model, 60).bound == pytest.approx(plan.value, rel=2e-3)


@pytest.mark.parametrize("seed", range(2))
def test_the_search_is_within_three_per_cent_of_the_optimum_and_overloads_nothing(seed):
    mix = random_mix(seed, 4, 8)
    plan = plan_mix(mix, pool_of(), budget=Budget(evaluations=25_000))
    assert plan.value >= 0.97 * best_mapping(plan.objective.model, 120, gap=0.005).bound
    busy = dict.fromkeys(("big", "little", "gpu"), 0.0)
    for network, placement in zip(mix, plan.networks, strict=True):
        assert network.min_throughput <= placement.throughput <= network.max_throughput * MAX_LOAD
        for kernel, unit in zip(network.kernels, placement.units, strict=True):
            busy[unit] += placement.throughput * kernel.seconds[unit]
    assert max(busy.values()) <= MAX_LOAD


def test_raising_a_priority_does_not_lower_the_throughput():
    first, *others = random_mix(1, 3, 5)
    first = first.changed(max_throughput=math.inf)
    plans = (plan_mix([first.changed(priority=each), *others], pool_of(), budget=BUDGET) for each in (0.1, 1, 4, 30))
    rates = [plan.networks[0].throughput for plan in plans]
    assert all(higher >= 0.98 * lower for lower, higher in itertools.pairwise(rates))
    assert rates[-1] > 1.5 * rates[0]


def test_a_spent_budget_still_gives_a_mapping_that_meets_the_floors():
    plan = plan_mix(random_mix(0, 5, 20), pool_of(), budget=Budget(seconds=1e-9))
    assert plan.meets_floors
    assert plan.evaluations < 10


def test_conflicting_floors_are_named_with_the_nearest_that_hold():
    mix = [
        whole("a", min_throughput=60),
        whole("idle", models=["big"], min_throughput=5),
        whole("b", min_throughput=90),
    ]
    with pytest.raises(FloorsError, match="floors of 'a', 'b' cannot all be met") as refusal:
        plan_mix(mix, pool_of())
    assert refusal.value.nearest == {"a": 40, "idle": 5, "b": 60}


def test_the_nearest_floors_of_a_large_mix_are_accepted():
    mix = [network.changed(min_throughput=25, max_throughput=math.inf) for network in random_mix(2, 3, 6)]
    with pytest.raises(FloorsError) as refusal:
        plan_mix(mix, pool_of(), budget=BUDGET)
    eased = [network.changed(min_throughput=refusal.value.nearest[network.name]) for network in mix]
    assert max(plan_mix(eased, pool_of(), budget=BUDGET).utilization.values()) > 0.97


def test_floors_that_fill_the_board_exactly_are_met():
    mix = [whole(name, models=("big", "gpu"), min_throughput=100) for name in "ab"]
    assert sorted(placement.units for placement in plan_mix(mix, pool_of()).networks) == [("big",), ("gpu",)]


def test_a_network_without_a_floor_is_not_left_with_nothing():
    first, second = plan_mix([whole("a", priority=2), whole("b")], pool_of()).networks
    assert (first.throughput, second.throughput) == pytest.approx((99, 1))
    assert (first.starved, second.starved) == (False, True)


def test_dynamic_priorities_follow_demand():
    plan = plan_mix([whole("light", 0.01), whole("heavy", 0.03, priority=2)], pool_of(), dynamic=True)
    assert [placement.priority for placement in plan.networks] == pytest.approx([0.5, 3])


def test_transfers_contention_and_several_devices_add_to_the_base_model():
    kernels = (Kernel("a", {"big": 0.01}, output_bytes=2e6), Kernel("b", {"gpu": 0.02}))
    units = (DeviceGroup("cpu", "big", contention=0.5), DeviceGroup("gpu", "gpu", count=2))
    model = AnalyticModel([Network("n", kernels)], pool_of(units, (Link(("big", "gpu"), 1e9),)))
    assert model.loads(np.array([[0, 1]])).ravel() == pytest.approx([0.015, 0.011])
    assert not model.is_base
    assert AnalyticModel([Network("n", kernels)], pool_of()).is_base


@pytest.mark.parametrize(
    ("network", "cause"),
    [(whole("n", models=["npu"]), "no device can run kernel 'all' of network 'n'"), (whole("n", 0.0), "takes no time")],
)
def test_a_network_that_cannot_be_planned_is_named(network, cause):
    with pytest.raises(InputError, match=cause):
        plan_mix([network], pool_of())


def test_with_estimated_loads_a_network_is_not_made_to_depend_on_the_little_that_floors_leave():
    """On paper `lead` is faster with its last block on `big`, but 5% more load from `steady` would halve its rate."""
    units = (DeviceGroup("cpu", "big", contention=1e-6), DeviceGroup("gpu", "gpu"))
    lead = Network("lead", (Kernel("a", {"gpu": 0.01}), Kernel("b", {"gpu": 0.002, "big": 0.001})))
    steady = whole("steady", models=["big"], min_throughput=90, max_throughput=90)
    assert plan_mix([lead, steady], pool_of(units)).networks[0].units == ("gpu", "gpu")
