import itertools
import math
import random

import pytest

from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Kernel
from duetto.platform.chains.pipeline_cost import Stage, plan_cost
from duetto.platform.errors import InputError
from duetto.platform.topology import DeviceGroup, Link, Node, Topology
from duetto.policies.pipelines import exact_search
from duetto.policies.pipelines.planner import NoPlanError, best_plan, pareto_front


def pool_of(groups, links=()):
    return DevicePool.of(Topology((Node("host", devices=tuple(groups)),), links=tuple(links)))


def instance(seed):
    """Half of them have coarse numbers, for ties; some have latency, imperfect scaling and memory limits."""
    rng = random.Random(seed)
    draw = (lambda: rng.randint(0, 4) / 4) if seed % 2 else (lambda: rng.lognormvariate(-1, 1))
    extras = seed % 3 == 0
    counts = rng.choices([(2, 3), (2, 2), (1, 2), (1, 1, 1), (1, 1, 2), (3,)], [2, 3, 7, 3, 1, 2])[0]
    groups = [
        DeviceGroup(
            "gpu",
            f"m{number}",
            count,
            watts=100 * draw(),
            idle_watts=30 * draw(),
            scaling=rng.choice([1, 0.8, 0.3]) if extras else 1,
            memory=rng.choice([None, 3, 6]) if extras else None,
        )
        for number, count in enumerate(counts)
    ]
    models = [group.model for group in groups]
    links = [
        Link(pair, rng.choice([1, 4, 20]), draw() / 10 * extras)
        for pair in itertools.combinations_with_replacement(models, 2)
        if rng.random() < 0.85
    ]
    kernels = [
        Kernel(f"k{number}", {model: draw() for model in models if rng.random() < 0.93}, draw(), rng.randint(0, 2))
        for number in range(rng.randint(1, 7))
    ]
    return kernels, groups, links


def exhaustive(kernels, groups, links):
    """(period, energy, devices) of every plan, from the definitions and none of the product's code."""
    link_of = {frozenset(link.between): link for link in links}

    def rest(first, left, previous, inward):
        for group in groups if previous is None else [previous[0]]:
            for count in range(1, left[group.model] + 1) if previous is None else [previous[1]]:
                after = {**left, group.model: left[group.model] - count}
                work = memory = 0
                for stop in range(first + 1, len(kernels) + 1):
                    kernel = kernels[stop - 1]
                    memory += kernel.memory
                    if group.model not in kernel.seconds or memory > (group.memory or math.inf):
                        break
                    work += kernel.seconds[group.model] / (1 + group.scaling * (count - 1))
                    if stop == len(kernels):
                        yield [(group, count, work + inward)]
                        continue
                    for following in groups:
                        if link := link_of.get(frozenset((group.model, following.model))):
                            for width in range(1, after[following.model] + 1):
                                outward = (link.latency + kernel.output_bytes / link.bandwidth) / min(count, width)
                                for tail in rest(stop, after, (following, width), outward):
                                    yield [(group, count, work + inward + outward), *tail]

    for stages in rest(0, {group.model: group.count for group in groups}, None, 0):
        period = max(busy for _, _, busy in stages)
        energy = sum(k * (group.watts * busy + group.idle_watts * (period - busy)) for group, k, busy in stages)
        yield period, energy, sum(k for _, k, _ in stages)


def test_plans_equal_exhaustive_search_on_a_thousand_instances(slow):
    solved = 0
    for seed in itertools.count():
        kernels, groups, links = instance(seed)
        pool = pool_of(groups, links)
        if not (plans := list(exhaustive(kernels, groups, links))):
            with pytest.raises(NoPlanError):
                best_plan(kernels, pool)
            continue
        fastest = min(period for period, _, _ in plans)
        for objective, cap in (("throughput", fastest), ("balanced", fastest / 0.7), ("energy", math.inf)):
            plan = best_plan(kernels, pool, objective)
            least = min(energy for period, energy, _ in plans if period <= cap * (1 + 1e-9))
            assert plan.period <= cap * (1 + 1e-9), (seed, objective)
            assert plan.energy == pytest.approx(least, rel=1e-8), (seed, objective)
            assert [stage.first for stage in plan.stages] == [0, *(stage.stop for stage in plan.stages[:-1])]
            assert plan.stages[-1].stop == len(kernels)
            for group in groups:
                assert sum(stage.devices for stage in plan.stages if stage.model == group.model) <= group.count
        if (solved := solved + 1) == (1000 if slow else 200):
            break


def test_the_front_equals_exhaustive_search_in_small_chunks_too(monkeypatch):
    monkeypatch.setattr(exact_search, "_CHUNK", 16)
    for seed in range(0, 80, 2):
        kernels, groups, links = instance(seed)
        plans = {(round(period, 9), round(energy, 7), k) for period, energy, k in exhaustive(kernels, groups, links)}
        expected = []
        for plan in sorted(plans):
            if not any(other[1] <= plan[1] and other[2] <= plan[2] for other in expected):
                expected.append(plan)
        if plans:
            front = pareto_front(kernels, pool_of(groups, links))
            assert [(round(plan.period, 9), round(plan.energy, 7), plan.devices) for plan in front] == expected


def test_keeping_one_best_prefix_would_fail():
    """Two prefixes do `a` and `b` on one GPU and one FPGA. The faster ends on the GPU, far from the last device."""
    pool = pool_of(
        [DeviceGroup("gpu", "gpu"), DeviceGroup("fpga", "fpga", 2, scaling=0.5)],
        [Link(("gpu", "fpga"), 1), Link(("fpga", "fpga"), 100)],
    )
    kernels = [
        Kernel("a", {"gpu": 5, "fpga": 4}, 0),
        Kernel("b", {"gpu": 4, "fpga": 5}, 10),
        Kernel("c", {"fpga": 5.5}),
    ]
    faster, slower = [Stage(0, 1, "fpga", 1), Stage(1, 2, "gpu", 1)], [Stage(0, 1, "gpu", 1), Stage(1, 2, "fpga", 1)]
    assert plan_cost(faster, kernels[:2], pool).period < plan_cost(slower, kernels[:2], pool).period
    assert plan_cost([*faster, Stage(2, 3, "fpga", 1)], kernels, pool).period == 15.5
    plan = best_plan(kernels, pool)
    assert plan.stages == (*slower, Stage(2, 3, "fpga", 1))
    assert plan.period == pytest.approx(5.6)


GPU, FPGA = DeviceGroup("gpu", "v100", memory=100), DeviceGroup("fpga", "u280")
BOTH_WAYS = [Link(("v100", "u280"), 1)]


@pytest.mark.parametrize(
    ("kernels", "links", "cause"),
    [
        ([Kernel("fft", {"tpu": 1})], [], "no device can run kernel 'fft'"),
        ([Kernel("a", {"v100": 1}), Kernel("b", {"u280": 1})], [], "no link between 'v100' and 'u280'.*'a' to 'b'"),
        ([Kernel("big", {"v100": 1}, memory=200)], [], "'big' cannot fit in memory"),
        ([Kernel(name, {"v100": 1}, memory=60) for name in "ab"], [], "stage from 'a' to 'b' needs 120 B"),
        (
            [Kernel("a", {"v100": 1}), Kernel("b", {"u280": 1}), Kernel("c", {"v100": 1})],
            BOTH_WAYS,
            "too few devices.*'b', 'c'",
        ),
    ],
)
def test_the_obstacle_is_named(kernels, links, cause):
    with pytest.raises(NoPlanError, match=cause):
        best_plan(kernels, pool_of([GPU, FPGA], links))


def test_too_many_devices_are_refused_at_once():
    with pytest.raises(InputError, match="--devices"):
        best_plan([Kernel("a", {"v100": 1})], pool_of([DeviceGroup("gpu", "v100", 1000)]))
