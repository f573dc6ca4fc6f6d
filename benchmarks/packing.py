"""How full a policy packs part-GPU jobs: python -m benchmarks.packing [POLICY ...]

Alibaba's 2023 pods are shuffled, and random ones are added until they ask for 130% of the GPUs of its 1,213 GPU nodes.
They are offered one by one and never leave; a pod that the policy does not start at once is dropped.
"""

import argparse
import csv
import random
from pathlib import Path
from statistics import fmean

from benchmarks.data import TRACES
from duetto.cli.output import print_table
from duetto.config import compose
from duetto.platform.core.core import Core
from duetto.platform.core.events import Cancelled, NodeJoined, Submitted
from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import Policy
from duetto.platform.formats.topologies import load_topology
from duetto.platform.topology import Topology
from duetto.platform.units import MILLI
from duetto.policies.loading import build_policy

DATA = TRACES / "alibaba-gpu-2023"
DEMAND = 1.3
PUBLISHED_FGD = {"default": 95.39, "gpuspec33": 94.55, "multigpu50": 97.18}  # Weng et al., USENIX ATC 2023


def read_pods(path: Path) -> list[Request]:
    with path.open(newline="") as file:
        return [
            Request(
                millicpus=int(row["cpu_milli"]),
                memory=int(row["memory_mib"]) * 1024**2,
                milligpus=int(row["num_gpu"]) * int(row["gpu_milli"]),
                models=tuple(sorted(set(filter(None, row.get("gpu_spec", "").split("|"))))),
            )
            for row in csv.DictReader(file)
        ]


def allocated(policy: Policy, topology: Topology, pods: list[Request], seed: int) -> float:
    """The percentage of GPU capacity that is allocated in the end."""
    rng = random.Random(seed)
    capacity = MILLI * sum(group.count for node in topology.machines for group in node.devices)
    offers = rng.sample(pods, len(pods))
    demand = sum(request.milligpus for request in offers)
    while demand < DEMAND * capacity:
        offers.append(rng.choice(pods))
        demand += offers[-1].milligpus
    while demand - offers[-1].milligpus >= DEMAND * capacity:
        demand -= offers.pop().milligpus
    core = Core(policy)
    core.step(NodeJoined(0.0, node) for node in topology.machines)
    for number, request in enumerate(offers, 1):
        core.step([Submitted(0.0, Job(number, request, 0.0))])
        if number not in core.running:
            core.apply(Cancelled(0.0, number))
    return 100 * sum(run.job.request.milligpus for run in core.running.values()) / capacity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=["fifo", "fgd", "dual"], help="names or policy files")
    parser.add_argument("--pods", nargs="+", default=["default"], choices=PUBLISHED_FGD)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    topology = load_topology(DATA / "openb_node_list_gpu_node.csv")
    rows = []
    for name in options.pods:
        pods = read_pods(DATA / f"openb_pod_list_{name}.csv")
        for policy in options.policies:
            config = compose("simulate", policy=policy)["policy"]
            shares = [allocated(build_policy(config), topology, pods, seed) for seed in range(options.seeds)]
            rows.append((name, policy, *(f"{n:.2f}" for n in (fmean(shares), min(shares), PUBLISHED_FGD[name]))))
    figures = ("allocated, %", "worst seed", "FGD as published")
    print_table(("pods", "policy", *figures), rows, right=figures)


if __name__ == "__main__":
    main()
