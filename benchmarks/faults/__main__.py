"""python -m benchmarks.faults [--seeds 1000 | --seed N]"""

import argparse
import logging
import sys
from collections import Counter

from benchmarks.faults.checker import BrokenPromiseError
from benchmarks.faults.planted import PLANTED
from benchmarks.faults.simulation import run_seed
from duetto.cli.output import print_table, progress_bar


def first_failure(seeds: range) -> str | None:
    try:
        for seed in seeds:
            run_seed(seed)
    except BrokenPromiseError as error:
        if not isinstance(error.__cause__, BrokenPromiseError):
            raise  # A crash shows only that the bug was planted wrongly.
        return str(error).partition("; to see")[0]
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--seed", type=int, help="run this one alone")
    options = parser.parse_args()
    logging.disable(logging.ERROR)
    seeds = range(options.seeds) if options.seed is None else range(options.seed, options.seed + 1)
    faults: Counter[str] = Counter()
    with progress_bar("Simulating", len(seeds)) as advance:
        for done, seed in enumerate(seeds, 1):
            faults += run_seed(seed)
            advance(done)
    print(f"{len(seeds):,} seed(s) passed, through {faults.total():,} faults.\n")
    print_table(["FAULT", "TIMES"], [(fault, f"{times:,}") for fault, times in sorted(faults.items())], right=["TIMES"])
    if options.seed is None:
        caught = {}
        for bug, plant in PLANTED.items():
            with plant():
                caught[bug] = first_failure(range(200))
        print()
        print_table(["PLANTED BUG", "CAUGHT BY"], [(bug, how or "NOTHING") for bug, how in caught.items()])
        sys.exit(not all(caught.values()))


if __name__ == "__main__":
    main()
