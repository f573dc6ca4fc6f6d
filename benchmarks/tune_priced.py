"""Tunes the prices of `priced` for mean JCT: python -m benchmarks.tune_priced

Evolution strategies on generated GPU clusters, from the default prices on. Prints the prices to use instead.
Only those above 0 are tuned, since the search multiplies them.
"""

import argparse
import math

import numpy as np
from msgspec import structs

from duetto.cli.output import print_json, progress_bar
from duetto.platform.simulation.simulator import simulate
from duetto.platform.workloads.varied import gpu_cluster
from duetto.policies.priced.policy import Priced
from duetto.policies.priced.prices import Prices

SPREAD, STEP, LARGEST_GAP = 0.25, 15, 0.1  # all in logarithms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--pairs", type=int, default=48, help="of episodes, for each step")
    parser.add_argument("--jobs", type=int, default=400, help="in an episode")
    options = parser.parse_args()
    shipped = {name: price for name, price in structs.asdict(Prices()).items() if price > 0}
    rng = np.random.default_rng(0)
    logs, history = np.log(list(shipped.values())), []

    def prices(logs: np.ndarray) -> dict[str, float]:
        return dict(zip(shipped, np.exp(logs).round(4).tolist(), strict=True))

    with progress_bar("Tuning", options.steps) as progress:
        for step in range(options.steps):
            gradient = np.zeros(len(logs))
            for _ in range(options.pairs):
                topology, trace = gpu_cluster(int(rng.integers(10**6, 10**9)), options.jobs)
                noise = rng.normal(0, SPREAD, len(logs))
                more, less = (simulate(trace, topology, Priced(prices(logs + n))) for n in (noise, -noise))
                gap = math.log(more.metrics()["mean_jct"] / less.metrics()["mean_jct"])
                gradient += noise * np.clip(gap, -LARGEST_GAP, LARGEST_GAP) / options.pairs
            logs = logs - STEP * gradient
            history.append(logs)
            progress(step + 1)
    print_json(prices(np.mean(history[-20:], axis=0)))


if __name__ == "__main__":
    main()
