"""Choosing a pipeline's plan for an objective, its Pareto front, and the baselines to compare it with."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, get_args

from msgspec import structs

from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Chain, Kernel
from duetto.platform.chains.pipeline_cost import Plan, Stage, memory_limit, plan_cost
from duetto.platform.errors import InputError
from duetto.platform.hardware import Links
from duetto.platform.topology import Link
from duetto.platform.units import format_size
from duetto.policies.pipelines.exact_search import TOLERANCE, PlanSearch

Objective = Literal["throughput", "energy", "balanced"]
DEFAULT_BALANCE = 0.7


class NoPlanError(InputError):
    """The chain cannot run on these devices."""


def best_plan(
    kernels: Sequence[Kernel], pool: DevicePool, objective: Objective = "throughput", balance: float = DEFAULT_BALANCE
) -> Plan:
    """Return the optimal plan. `balanced` means the least energy with at least `balance` of the best throughput.

    Ties are broken by whichever of period and energy is not the objective, and then by fewer devices.
    """
    if objective not in get_args(Objective):
        raise InputError(f"the objective {objective!r} is none of {', '.join(get_args(Objective))}")
    if not 0 < balance <= 1:
        raise InputError(f"the balance is a share of the best throughput, above 0 and at most 1, not {balance}")
    search, fastest = _prepared(kernels, pool)
    cap = {"throughput": fastest, "balanced": fastest / balance, "energy": math.inf}[objective]
    candidates = search.candidates("energy", fastest, cap)
    least = min(candidate.energy for candidate in candidates)
    candidates = [candidate for candidate in candidates if candidate.energy <= least + abs(least) * (TOLERANCE - 1)]
    shortest = min(candidate.period for candidate in candidates)
    chosen = min((each for each in candidates if each.period <= shortest * TOLERANCE), key=lambda each: each.devices)
    return plan_cost(search.stages(chosen), kernels, pool)


def pareto_front(kernels: Sequence[Kernel], pool: DevicePool) -> list[Plan]:
    """Return every plan that no other matches in period, energy and devices at once, fastest first."""
    search, fastest = _prepared(kernels, pool)
    least_energy: dict[int, float] = {}
    front = []
    candidates = search.candidates("front", fastest)
    for candidate in sorted(candidates, key=lambda each: (float(f"{each.period:.11g}"), each.energy, each.devices)):
        energies = (energy for devices, energy in least_energy.items() if devices <= candidate.devices)
        if all(candidate.energy * TOLERANCE < energy for energy in energies):
            least_energy[candidate.devices] = candidate.energy
            front.append(plan_cost(search.stages(candidate), kernels, pool))
    return front


def baselines(
    chain: Chain, kernels: Sequence[Kernel], pool: DevicePool, objective: Objective, balance: float = DEFAULT_BALANCE
) -> dict[str, Plan | None]:
    """Return the best plans on GPUs alone and on FPGAs alone, and a static plan. None stands for one that cannot run.

    The static plan is the best for the chain's typical input. A chain of fixed times has only one input, so its static
    plan is the split that needs no profile, with equal numbers of kernels for each device.
    """

    def planned(costs: Sequence[Kernel], devices: DevicePool) -> Plan | None:
        try:
            plan = best_plan(costs, devices, objective, balance)
        except NoPlanError:
            return None
        return plan_cost(plan.stages, kernels, pool)

    plans = {
        f"{kind}_only": planned(kernels, pool.only(model for model, group in pool.groups.items() if group.kind == kind))
        for kind in ("gpu", "fpga")
    }
    if not chain.features:
        plans["static"] = _even_split(kernels, pool.for_kernels(kernels))
    else:
        plans["static"] = planned(chain.at(), pool) if chain.typical.keys() >= set(chain.features) else None
    return {name: plan if plan and math.isfinite(plan.period) else None for name, plan in plans.items()}


def _even_split(kernels: Sequence[Kernel], pool: DevicePool) -> Plan:
    """Give each model one stage, in proportion to its number of devices, and put the models in the fastest order."""
    total = sum(pool.counts.values())
    plans = []
    for groups in itertools.islice(itertools.permutations(pool.groups.values()), 720):
        ends = [round(len(kernels) * done / total) for done in itertools.accumulate(group.count for group in groups)]
        spans = zip([0, *ends], ends, groups, strict=False)
        stages = [Stage(first, stop, group.model, group.count) for first, stop, group in spans if stop > first]
        plans.append(plan_cost(stages, kernels, pool))
    return min(plans, key=lambda plan: plan.period)


def _prepared(kernels: Sequence[Kernel], pool: DevicePool) -> tuple[PlanSearch, float]:
    """Return the search and the shortest period."""
    try:
        pool = pool.for_kernels(kernels)
    except InputError as error:
        raise NoPlanError(str(error)) from error
    search = PlanSearch(kernels, pool)
    if not (candidates := search.candidates("period")):
        raise NoPlanError(_reason_for_no_plan(kernels, pool))
    return search, min(candidate.period for candidate in candidates)


def _reason_for_no_plan(kernels: Sequence[Kernel], pool: DevicePool) -> str:
    """Find the reason by lifting one limit after another until there is a plan."""
    for kernel in kernels:
        most = max(memory_limit(pool.groups[model]) for model in kernel.seconds if model in pool.groups)
        if kernel.memory > most:
            return (
                f"kernel {kernel.name!r} cannot fit in memory: it needs {format_size(kernel.memory)}, "
                f"and the largest device that can run it has {format_size(most)}"
            )
    pairs = itertools.combinations_with_replacement(pool.groups, 2)
    # The added links are so slow that a plan takes as few of them as it can.
    linked = DevicePool(pool.groups, Links([*(Link(pair, 1e-9) for pair in pairs), *pool.links.described]))
    stages = _any_stages(kernels, linked)
    for before, after in itertools.pairwise(stages):
        if pool.transfer_seconds(kernels[before.stop - 1], before.model, after.model) is None:
            return (
                f"the topology has no link between {before.model!r} and {after.model!r}, which the chain needs "
                f"to go from kernel {kernels[before.stop - 1].name!r} to {kernels[after.first].name!r}"
            )
    for stage in _any_stages([structs.replace(kernel, memory=0.0) for kernel in kernels], linked):
        needed = sum(kernel.memory for kernel in kernels[stage.first : stage.stop])
        if needed > (most := memory_limit(pool.groups[stage.model])):
            return (
                f"no split fits in memory: the stage from {kernels[stage.first].name!r} to "
                f"{kernels[stage.stop - 1].name!r} needs {format_size(needed)}, and a {stage.model!r} has "
                f"{format_size(most)}"
            )
    changes = [
        f"{after.name!r}"
        for before, after in itertools.pairwise(kernels)
        if pool.groups.keys().isdisjoint(before.seconds.keys() & after.seconds.keys())
    ]
    where = f" (at kernel {', '.join(changes[:5])})" if changes else ""
    return f"too few devices ({pool}): the chain must change model{where}, and each stage needs its own"


def _any_stages(kernels: Sequence[Kernel], pool: DevicePool) -> tuple[Stage, ...]:
    search = PlanSearch(kernels, pool)
    candidates = search.candidates("period")
    return search.stages(min(candidates, key=lambda candidate: candidate.period)) if candidates else ()
