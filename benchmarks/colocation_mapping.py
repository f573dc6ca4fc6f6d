"""Mappings of Rock Pi mixes: python -m benchmarks.colocation_mapping [cost] [mixes] [priority] [unseen] [speed]

All but `cost` and `speed` are simulated. Searches get a number of evaluations, so the figures do not depend on the
machine's speed; it is about what the default time budget allows on an idle core.
"""

import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl
from msgspec import structs

from benchmarks.colocation_board import SimulatedBoard, members, unseen_mixes
from duetto.cli.output import print_table
from duetto.platform.chains.kernels import Network
from duetto.platform.chains.rates import MAX_LOAD, best_rates
from duetto.policies.colocation.baselines import greedy_split
from duetto.policies.colocation.estimator import Estimator
from duetto.policies.colocation.exact_solver import best_mapping
from duetto.policies.colocation.planner import REMAP_BUDGET, MixPlan, plan_mix
from duetto.policies.colocation.scoring import Budget

BUDGET = Budget(evaluations=30_000)
BASE_BUDGET = Budget(evaluations=90_000)  # Evaluations are cheaper without the estimator.
GAP = 0.005  # The exact optimum is solved to within this gap.


def cost(board: SimulatedBoard) -> None:
    error = pl.col("predicted") / pl.col("measured") - 1
    table = pl.concat([board.evaluations, board.evaluations.with_columns(network=pl.lit("all"))])
    summary = table.group_by("network", maintain_order=True).agg(
        pl.len(), error.abs().mean().alias("error"), error.mean().alias("bias"), pl.corr("predicted", "measured")
    )
    print("The cost model against the measured latency of Rock Pi mappings")
    rows = [[name, count, f"{mean:.1%}", f"{bias:+.1%}", f"{r:.3f}"] for name, count, mean, bias, r in summary.rows()]
    print_table(["network", "mappings", "mean error", "bias", "correlation"], rows)


def without_transfers(mix: Sequence[Network]) -> list[Network]:
    return [each.changed(kernels=tuple(structs.replace(block, transfers={}) for block in each.kernels)) for each in mix]


def mixes(board: SimulatedBoard) -> None:
    estimator, plans, shortfalls = Estimator.read(), [], []
    values, broken = defaultdict(list), defaultdict(list)
    for mix in unseen_mixes(board):
        base = plan_mix(without_transfers(mix), board.base_pool, budget=BASE_BUDGET)
        exact = best_mapping(base.objective.model, math.inf, GAP)
        shortfalls.append(1 - base.value / exact.bound)
        plan, plain = (plan_mix(mix, board.pool, each, budget=BUDGET) for each in (estimator, None))
        plans.append((plan, plain, None))
        model = plan.objective.model
        mappings = {
            "tree search": plan.mapping,
            "genetic search": plan_mix(mix, board.pool, estimator, method="genetic", budget=BUDGET).mapping,
            "tree search with no estimator": plain.mapping,
            "exact optimum of the base model": exact.mapping,
            "greedy split": greedy_split(model),
            "all on the GPU": model.on_gpu(),
        }
        solution = board.paced(model, np.array(list(mappings.values())))
        for name, value, floor_load in zip(mappings, solution.value, solution.floor_load, strict=True):
            values[name].append(value)
            broken[name].append(floor_load > MAX_LOAD)
        print(len(plans), f"{shortfalls[-1]:.1%}", solution.value.round(1), file=sys.stderr)
    print(
        f"Base model: below the solver's bound by {np.mean(shortfalls):.1%} on average, {max(shortfalls):.1%} at most"
    )
    print(f"Simulated, {len(plans)} unseen mixes: the tree search's weighted throughput over each method's")
    rows = []
    for name in values:
        gains = np.divide(values["tree search"], values[name])
        means = [statistics.geometric_mean(some) for some in (gains, gains[~np.array(broken[name])])]
        rows.append([name, *(f"{gain:.3f}" for gain in (*means, gains.min(), gains.max())), sum(broken[name])])
    print_table(["method", "mean", "where it keeps the floors", "least", "greatest", "mixes with a floor broken"], rows)
    print_errors(board, plans)


def print_errors(board: SimulatedBoard, plans: Iterable[tuple[MixPlan, MixPlan, str | None]]) -> None:
    """Each plan comes with one made without the estimator, and with the network to look at, or None for all.

    A search favours the mappings that its own model overrates, so the analytic model is judged on both plans.
    A network that the board and the prediction both hold at its floor would flatter the error, and is left out.
    """
    errors = defaultdict(lambda: defaultdict(list))
    for plan, plain, only in plans:
        model = plan.objective.model
        counted = np.array([only in (None, name) for name in members(model.networks)])
        predictors = {
            "estimator": (plan.mapping[None], plan.objective.loads),
            "analytic, on the same mappings": (plan.mapping[None], model.loads),
            "analytic, on its own": (plain.mapping[None], model.loads),
        }
        for name, (mapping, predict) in predictors.items():
            loads, predicted = board.loads(model, mapping), predict(mapping)
            true, solution = best_rates(loads, model.targets), best_rates(predicted, model.targets)
            used = (loads > 0) & counted
            free = (np.maximum(solution.rates, true.rates) > model.targets.floors * MAX_LOAD) & counted
            errors["weighted throughput"][name].append(abs(solution.value[0] / true.value[0] - 1))
            errors["throughput of a network above its floor"][name].extend(abs(solution.rates / true.rates - 1)[free])
            errors["load of a network on a unit"][name].extend(abs(predicted[used] / loads[used] - 1))
    rows = [
        [what, *(f"{np.mean(each):.1%} ({np.median(each):.1%})" for each in by_model.values())]
        for what, by_model in errors.items()
    ]
    print_table(["mean (median) error", *predictors], rows)


def unseen(board: SimulatedBoard) -> None:
    from benchmarks.colocation_estimator import train

    plans = []
    for left_out in board.networks:
        estimator = train(board, left_out)
        for mix in [mix for mix in unseen_mixes(board) if left_out in members(mix)][:20]:
            favoured = [each.changed(priority=10 if left_out in each.name else 1) for each in mix]
            both = (
                plan_mix(favoured, board.pool, each, budget=Budget(evaluations=10_000)) for each in (estimator, None)
            )
            plans.append((*both, left_out))
    print("Simulated: each network is left out of training in turn, and given the highest priority in 20 unseen mixes")
    print_errors(board, plans)


def priority(board: SimulatedBoard) -> None:
    estimator, changes = Estimator.read(), []
    for number, mix in enumerate(unseen_mixes(board, 10)):
        raised, rates = number % len(mix), []
        for factor in (1, 3, 9):
            changed = [each.changed(priority=each.priority * factor) if each is mix[raised] else each for each in mix]
            plan = plan_mix(changed, board.pool, estimator, budget=BUDGET)
            rates.append(board.paced(plan.objective.model, plan.mapping[None]).rates[0, raised])
        changes += list(np.divide(rates[1:], rates[:-1]) - 1)
    rises, falls = (sum(sign * change > 1e-6 for change in changes) for sign in (1, -1))
    print(f"Simulated: {len(changes)} treblings of a priority raise that network's throughput {rises} times", end="")
    print(f" and lower it {falls} times, by {max(0, -min(changes)):.1%} at most")


def speed(board: SimulatedBoard) -> None:
    estimator = Estimator.read()
    mix = next(mix for mix in unseen_mixes(board) if len(mix) == 5)
    start = time.perf_counter()
    plan = plan_mix(mix, board.pool, estimator)
    middle = time.perf_counter()
    again = plan_mix([mix[0].changed(priority=50), *mix[1:]], board.pool, estimator, budget=REMAP_BUDGET, previous=plan)
    print(f"Five networks: search {middle - start:.2f} s ({plan.evaluations:,} mappings), ", end="")
    print(f"re-mapping {time.perf_counter() - middle:.2f} s ({again.evaluations:,})")


PARTS = {part.__name__: part for part in (cost, mixes, priority, unseen, speed)}

if __name__ == "__main__":
    simulated = SimulatedBoard()
    for name in sys.argv[1:] or PARTS:
        PARTS[name](simulated)
        print(flush=True)
