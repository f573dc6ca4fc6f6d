"""Workflow policies on what Symphony never trained on: python -m benchmarks.workflow_schedules

Everything is simulated. Ratios are geometric means over paired runs, with their standard errors.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np
from msgspec import structs

from benchmarks.data import DATA
from duetto.cli.output import print_table
from duetto.platform.formats.topologies import load_topology
from duetto.platform.topology import Node, Topology
from duetto.platform.workflows.generator import mixed_stream
from duetto.platform.workflows.hwloc import read_hwloc
from duetto.platform.workflows.planning import TaskStart, WorkflowPolicy
from duetto.platform.workflows.profiles import read_cholesky, read_ds3
from duetto.platform.workflows.simulation import WorkflowScenario, WorkflowSimulation
from duetto.policies.workflows.belief import CounterBelief, TrueBelief
from duetto.policies.workflows.critical_path import CriticalPath
from duetto.policies.workflows.earliest_finish import Paragon
from duetto.policies.workflows.loading import POLICIES, load_policy
from duetto.policies.workflows.observation import Candidates
from duetto.policies.workflows.symphony import WEIGHTS, Symphony
from duetto.workflows import Task, Variant, Workflow, load, simulate

SAGA = {
    "1000genome-chameleon-2ch-100k-001": 355.04,
    "epigenomics-chameleon-hep-1seq-100k-001": 76.86,
    "montage-chameleon-2mass-005d-001": 30.81,
}
SMALL = (*SAGA, "sarek-dirt02-001")
LARGE = (
    "1000genome-chameleon-8ch-250k-001",
    "epigenomics-chameleon-ilmn-2seq-100k-001",
    "montage-chameleon-2mass-015d-001",
)
LOADS = (0.2, 0.5, 0.8)
WORKFLOWS_PER_STREAM = 10
TIME_NOISE = 0.1
HIDDEN_LOADS = {"core": 0.2, "memory": 0.3, "pcie": 0.3}  # as in the packaged server


def wfcommons(name: str) -> Workflow:
    return load(DATA / f"workflows/wfcommons/{name}.json")


def accelerated() -> list[Workflow]:
    receiver = read_ds3(DATA / "workflows/ds3/job_WIFI_5RXM.txt", DATA / "profiles/ds3/SoC.MULTIPLE_BAL.txt")
    return [
        receiver,
        read_cholesky(DATA / "profiles/starpu", "sirocco", 6),
        read_cholesky(DATA / "profiles/starpu", "mirage", 5, 320),
    ]


def with_resources(topology: Topology, change: Callable[[Node], tuple]) -> Topology:
    return structs.replace(topology, nodes=tuple(structs.replace(node, shared=change(node)) for node in topology.nodes))


def unseen_streams(seeds: int) -> Iterator[tuple[float, WorkflowScenario]]:
    power8 = with_resources(
        read_hwloc(DATA / "devices/hwloc/power8gpudistances.xml"),
        lambda node: tuple(structs.replace(it, hidden_load=HIDDEN_LOADS[it.kind]) for it in node.shared),
    )
    machines, pool = [load_topology("server"), power8], [*map(wfcommons, SMALL), *accelerated()]
    for seed, (_, topology, demand) in enumerate(product(range(seeds), machines, LOADS), 10_000):
        random = np.random.default_rng(seed)
        workflows = [pool[index] for index in random.integers(len(pool), size=WORKFLOWS_PER_STREAM)]
        yield demand, WorkflowScenario(mixed_stream(workflows, topology, demand, random), topology, seed, TIME_NOISE)


def undisturbed(scenario: WorkflowScenario) -> WorkflowScenario:
    return scenario._replace(topology=with_resources(scenario.topology, lambda node: ()))


def log_time(scenario: WorkflowScenario, policy: WorkflowPolicy) -> float:
    return float(np.log(WorkflowSimulation(scenario, policy).run().mean_completion_time))


def ratio(logs: np.ndarray) -> str:
    return f"{np.exp(logs.mean()):.3f} ± {logs.std(ddof=1) / len(logs) ** 0.5:.3f}"


def without_contention(_: argparse.Namespace) -> None:
    four = Topology(tuple(Node(f"n{n}", speed=speed) for n, speed in enumerate((1, 1, 2, 4))), bandwidth=125e6)
    quiet_server = with_resources(load_topology("server"), lambda node: ())
    cases = [(wfcommons(name), "four nodes", four) for name in (*SMALL, *LARGE)]
    cases += [(workflow, "server", quiet_server) for workflow in (*map(wfcommons, SMALL), *accelerated())]
    rows = []
    for workflow, name, topology in cases:
        heft, symphony = (simulate(workflow, topology, policy)["makespan"] for policy in ("heft", "symphony"))
        saga = SAGA.get(workflow.name, "") if topology is four else ""
        rows.append([workflow.name, name, saga, f"{heft:.5g}", f"{symphony / heft:.3f}"])
    print_table(["WORKFLOW", "MACHINE", "SAGA'S HEFT, S", "HEFT, S", "SYMPHONY / HEFT"], rows)


class Compared(Symphony):
    """Notes, at each decision, whether `critical-path` would have done the same."""

    agreed: ClassVar[list[bool]] = []

    def act(self, candidates: Candidates) -> int:
        action = super().act(candidates)
        self.agreed.append(action == candidates.rule_action())
        return action


class CriticalPathOracle(CriticalPath):
    sees_truth = True


def with_contention(options: argparse.Namespace) -> None:
    policies: dict[str, Callable[[], WorkflowPolicy]] = {
        **POLICIES,
        "symphony": partial(Compared.load, WEIGHTS / "symphony.safetensors"),
        "critical-path, with no network": partial(CriticalPath, CounterBelief),
        "critical-path, told the truth": partial(CriticalPathOracle, TrueBelief),
        "paragon, in arrival order": partial(Paragon, by_arrival=True),
        **{file: partial(load_policy, file) for file in options.also},
    }
    streams = list(unseen_streams(options.seeds))
    loads = np.array([demand for demand, _ in streams])
    logs, header = {}, ["POLICY", "MEAN COMPLETION, S", "SYMPHONY OVER IT", *(f"AT LOAD {demand}" for demand in LOADS)]
    for name, make in policies.items():
        logs[name] = np.array([log_time(scenario, make()) for _, scenario in streams])
    logs["symphony, were there no contention"] = np.array(
        [log_time(undisturbed(scenario), load_policy("symphony")) for _, scenario in streams]
    )
    gaps = {name: logs["symphony"] - values for name, values in logs.items()}
    rows = (
        [
            name,
            f"{np.exp(logs[name].mean()):.2f}",
            ratio(gap),
            *(f"{np.exp(gap[loads == it].mean()):.3f}" for it in LOADS),
        ]
        for name, gap in gaps.items()
    )
    print(f"{len(streams)} streams of {WORKFLOWS_PER_STREAM} workflows")
    print_table(header, rows)
    print(f"symphony does as critical-path would in {np.mean(Compared.agreed):.0%} of its decisions")


class Timed(Symphony):
    """Times, on the processor's clock, every decision that starts a task."""

    seconds: list[float]

    def choose(self) -> TaskStart | None:
        began = time.process_time()
        if choice := super().choose():
            self.seconds.append(time.process_time() - began)
        return choice


def decision_time(_: argparse.Namespace) -> None:
    """All of 1,000 tasks are ready at once, in ten kernels that suit different devices."""
    tasks = []
    for number in range(1000):
        kernel, seconds = number % 10, 1 + number % 7
        gpu = Variant(estimate=seconds / (kernel - 0.5)) if kernel % 2 else None
        fpga = Variant(estimate=seconds / 4, bitstream=str(kernel)) if kernel % 3 == 0 else None
        tasks.append(Task(str(number), cpu=Variant(estimate=seconds), gpu=gpu, fpga=fpga, kernel=str(kernel)))
    policy = Timed.load(WEIGHTS / "symphony.safetensors")
    policy.seconds = []
    simulate(Workflow(tuple(tasks)), "server", policy)
    median, p99 = np.percentile(policy.seconds, [50, 99]) * 1000
    print(f"one decision with up to 1,000 ready tasks on server: median {median:.2f} ms, p99 {p99:.2f} ms")


PARTS = {"quiet": without_contention, "contention": with_contention, "decision": decision_time}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=3, help="streams for each machine and load")
    parser.add_argument("--also", nargs="*", default=[], metavar="FILE", help="trained policies to compare")
    options = parser.parse_args()
    for name in [options.only] if options.only else PARTS:
        PARTS[name](options)
        print(flush=True)


if __name__ == "__main__":
    main()
