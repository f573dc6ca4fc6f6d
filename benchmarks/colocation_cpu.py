"""Three real networks on two real CPU cores, which should be idle: python -m benchmarks.colocation_cpu"""

import tempfile
import time
from pathlib import Path

import torch

from benchmarks.pipeline_cpu import serving, two_cores
from duetto import colocate
from duetto.cli.colocate_load_generator import LoadGenerator
from duetto.cli.output import print_table
from duetto.policies.colocation.estimator import Estimator
from duetto.policies.colocation.estimator_training import fit_and_validate, load_error
from duetto.policies.colocation.measurements import read_measurements
from duetto.policies.inference.model_loading import load_model

NETWORKS = {"mobilenet": (1, 3), "squeezenet": (2, 3), "googlenet": (3, 3)}  # Each has a priority and a floor.
SECONDS, TRIAL_SECONDS = 8, 2


def main() -> None:
    topology = two_cores()
    torch.set_num_threads(1)
    networks = [
        colocate.profile(name, *load_model(name), topology=topology, priority=priority, min_throughput=floor)
        for name, (priority, floor) in NETWORKS.items()
    ]
    with tempfile.TemporaryDirectory() as folder, serving(topology) as client:
        mix, kept = Path(folder) / "mix.yaml", Path(folder) / "kept.jsonl"
        colocate.write_mix([network.changed(source=network.name) for network in networks], mix)
        load = LoadGenerator(mix, lambda: list(colocate.read_mix(mix)), allow_pickle=False)
        with colocate.Colocation(networks, load.models, keep_in=kept, client=client) as running, load.started(running):
            time.sleep(SECONDS)
            first = running.rates()
            running.settle(TRIAL_SECONDS)
            time.sleep(SECONDS)
            settled = running.rates()
        observed = list(read_measurements(kept))
    rows = [
        [name, *(f"{rate:.1f}" for each in (first, settled) for rate in (each[name].predicted, each[name].measured))]
        for name in NETWORKS
    ]
    print_table(["per second", "predicted", "measured", "predicted after trials", "measured"], rows)
    shipped = Estimator.read()
    print(f"Error in load over {len(observed)} measured periods: analytic {load_error(None, observed):.1%}, ", end="")
    print(f"shipped estimator {load_error(shipped, observed):.1%}")
    _, errors = fit_and_validate(shipped, observed, 200, "")
    print(f"On every third period: {errors['before']:.1%} as shipped, {errors['after']:.1%} after training on the rest")


if __name__ == "__main__":
    main()
