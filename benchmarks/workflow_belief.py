"""Symphony's belief against the truth, and on this machine: python -m benchmarks.workflow_belief

The simulated part gives every belief the same schedule and the same counters. The real part starts a service.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.workflow_schedules import unseen_streams
from duetto.cli.output import print_table
from duetto.platform.topology import Node
from duetto.platform.workflows.contention import SimulatedContention
from duetto.platform.workflows.counters import CounterLayout, Readings
from duetto.platform.workflows.graph import TaskNode
from duetto.platform.workflows.planning import PlanningState
from duetto.platform.workflows.simulation import WorkflowSimulation
from duetto.policies.workflows.bayesian_belief import BayesianBelief
from duetto.policies.workflows.belief import Belief, CounterBelief
from duetto.policies.workflows.calibration import learn_parameters
from duetto.policies.workflows.counter_network import LEVELS
from duetto.policies.workflows.earliest_finish import EarliestFinish
from duetto.policies.workflows.symphony import shipped_weights
from duetto.workflows import Task, Variant, Workflow, WorkflowClient
from tests.support.service import Service, eventually

CONFIDENCES = (0.5, 0.9)
WORK = """
import numpy, pathlib
data = numpy.ones({length})
pathlib.Path("started-{number}").touch()
while not pathlib.Path("stop").exists():
    data += 1
"""


def rewired(node: Node) -> CounterLayout:
    """Each counter depends on the next resource of the same kind instead of its own."""
    layout = CounterLayout(node)
    for kind in set(layout.kinds):
        layout.weights[:, layout.kinds == kind] = np.roll(layout.weights[:, layout.kinds == kind], 1, axis=1)
    return layout


class BeliefScorer(EarliestFinish):
    """Schedules as `eft` does, and scores several beliefs after each report."""

    contention: SimulatedContention

    def __init__(self, makers: dict[str, Callable[[PlanningState], Belief]], scores: dict[str, list]) -> None:
        super().__init__()
        self._makers, self._scores = makers, scores

    def attach(self, state: PlanningState) -> None:
        super().attach(state)
        self._beliefs = {name: make(state) for name, make in self._makers.items()}

    def started(self, task: TaskNode, device: int) -> None:
        for belief in (self.belief, *self._beliefs.values()):
            belief.started(task, device)

    def ended(self, task: TaskNode, device: int, succeeded: bool) -> None:
        for belief in (self.belief, *self._beliefs.values()):
            belief.ended(task, device, succeeded)

    def observe(self, node: int, readings: Readings) -> None:
        true = self.contention.utilisation()[:-1]
        for name, belief in self._beliefs.items():
            belief.observe(node, readings)
            if isinstance(belief, BayesianBelief):
                marginals = belief.filters[node].utilisation
                self._scores[name].append(
                    [marginals @ LEVELS - true, *(coverage(marginals, true, c) for c in CONFIDENCES)]
                )
            else:
                self._scores[name].append([np.clip(belief.demand()[:-1], 0, 1) - true])


def coverage(marginals: np.ndarray, true: np.ndarray, confidence: float) -> np.ndarray:
    """The share of the true level's probability that lies in the central interval; `confidence` if calibrated."""
    cells = np.arange(len(true)), np.abs(LEVELS - true[:, None]).argmin(axis=1)
    above = marginals.cumsum(axis=1)[cells] + 1e-12
    below = above - marginals[cells] - 1e-12
    return np.maximum(0, np.minimum(above, 0.5 + confidence / 2) - np.maximum(below, 0.5 - confidence / 2)) / (
        above - below
    )


def simulated() -> None:
    shipped = shipped_weights()["counters"].astype(float)
    relearnt = learn_parameters(make_layout=rewired)
    makers: dict[str, Callable[[PlanningState], Belief]] = {
        "the network": lambda state: BayesianBelief(state, shipped),
        "rewired, parameters learnt again": lambda state: BayesianBelief(state, relearnt, rewired),
        "none: raw counters": CounterBelief,
    }
    scores: dict[str, list] = defaultdict(list)
    for _, scenario in unseen_streams(seeds=1):
        simulation = WorkflowSimulation(scenario, scorer := BeliefScorer(makers, scores))
        scorer.contention = simulation.contention
        simulation.run()
    rows = []
    for name, reports in scores.items():
        errors, *covered = np.hstack(reports)
        rows.append([name, f"{np.sqrt(np.mean(errors**2)):.3f}", *([f"{it.mean():.0%}" for it in covered] or ["", ""])])
    print_table(["BELIEF (SIMULATED)", "RMS ERROR", *(f"IN THE {c:.0%} INTERVAL" for c in CONFIDENCES)], rows)


def real() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as top, Service(top) as service, WorkflowClient(home=service.home) as client:
        cpus = int(client.nodes()[0]["cpus"])

        def measure(label: str) -> None:
            reports = [client.utilization() for _ in range(4)]
            for alike in zip(*reports, strict=True):
                mean, deviation = (np.mean([it[key] for it in alike]) for key in ("mean", "deviation"))
                rows.append([label, alike[0]["name"], f"{mean:.0%} ± {deviation:.0%}", ", ".join(alike[0]["counters"])])

        measure("no tasks")
        for label, length in (("tasks within the cache", 4096), ("tasks sweeping 512 MiB", 2**26)):
            folder = Path(top) / str(length)
            folder.mkdir()
            scripts = (
                f"import os; os.chdir({str(folder)!r})" + WORK.format(length=length, number=n) for n in range(cpus)
            )
            tasks = [Task(str(n), cpu=Variant((sys.executable, "-c", script))) for n, script in enumerate(scripts)]
            workflow = client.submit_workflow(Workflow(tuple(tasks)))
            eventually(lambda folder=folder: len(list(folder.glob("started-*"))) == cpus)
            measure(label)
            (folder / "stop").touch()
            client.wait_for_workflow(workflow)
    print_table(["ON THIS MACHINE", "RESOURCE", "INFERRED USE", "FROM"], rows)


def main() -> None:
    parts = {"simulated": simulated, "real": real}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
