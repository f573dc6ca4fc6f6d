"""How the exact planner's time grows with kernels, devices and device models: python -m benchmarks.pipeline_speed"""

import itertools
import random
import time
from typing import get_args

from duetto.cli.output import print_table
from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Kernel
from duetto.platform.topology import DeviceGroup, Link, Node, Topology
from duetto.policies.pipelines.planner import Objective, best_plan

SIZES = [(32, (2, 3)), (64, (2, 3)), (128, (2, 3)), (256, (2, 3)), (512, (2, 3))]
SIZES += [(128, (4, 4)), (128, (4, 8)), (128, (2, 3, 2))]
MODELS = [("gpu", "v100", 250, 40), ("fpga", "u280", 60, 25), ("gpu", "t4", 70, 10)]
SEEDS = 3


def instance(size: int, counts: tuple[int, ...], seed: int) -> tuple[list[Kernel], DevicePool]:
    """The times are random, and every link is present and cheap, so that few plans can be ruled out early."""
    rng = random.Random(seed)
    groups = tuple(
        DeviceGroup(kind, model, count, watts=watts, idle_watts=idle)
        for (kind, model, watts, idle), count in zip(MODELS, counts, strict=False)
    )
    models = [group.model for group in groups]
    links = tuple(Link(pair, 12e9) for pair in itertools.combinations_with_replacement(models, 2))
    kernels = [
        Kernel(f"k{number}", {model: rng.uniform(1e-3, 1e-2) for model in models}, rng.uniform(1e6, 8e7))
        for number in range(size)
    ]
    return kernels, DevicePool.of(Topology((Node("host", devices=groups),), links=links))


def cpu_seconds(kernels: list[Kernel], pool: DevicePool, objective: Objective) -> float:
    start = time.process_time()
    best_plan(kernels, pool, objective)
    return time.process_time() - start


def main() -> None:
    print(f"CPU seconds to plan, the worst of {SEEDS} random chains")
    rows = []
    for size, counts in SIZES:
        cases = [instance(size, counts, seed) for seed in range(SEEDS)]
        worst = [max(cpu_seconds(*case, objective) for case in cases) for objective in get_args(Objective)]
        rows.append([size, " + ".join(map(str, counts)), *(f"{seconds:.3f}" for seconds in worst)])
    print_table(["kernels", "devices", *get_args(Objective)], rows, right=["kernels", *get_args(Objective)])


if __name__ == "__main__":
    main()
