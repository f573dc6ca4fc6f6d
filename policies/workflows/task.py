"""Symphony as a problem for the shared trainers."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from duetto.platform.errors import InputError
from duetto.platform.workflows import generator
from duetto.platform.workflows.profiles import read_ds3
from duetto.platform.workflows.reading import read_workflow
from duetto.platform.workflows.simulation import WorkflowArrival, WorkflowScenario, WorkflowSimulation
from duetto.policies.training.task import Rollout, TrainingTask, Weights
from duetto.policies.workflows.calibration import learn_parameters
from duetto.policies.workflows.critical_path import CriticalPath
from duetto.policies.workflows.episodes import play_group
from duetto.policies.workflows.layers import DEFAULT_WIDTH
from duetto.policies.workflows.network import SymphonyNetwork
from duetto.policies.workflows.symphony import BELIEFS, KIND, BeliefName, Symphony, belief_maker

TIME_NOISE = 0.1
LOADS = (0.15, 0.8)
UNCONTENDED_EVERY = 4  # One scenario in so many is a single workflow on a cluster with no contention.
APPLICATION_SHARE = 0.2  # of the workflows, if any applications are given

# Every other application in the public data is kept for evaluation.
WFCOMMONS = ("blast-chameleon-small-001", "seismology-chameleon-100p-001", "bacass-dirt02-001")
DS3 = ("WIFI_5TXM", "LAG")

_counter_parameters = cache(learn_parameters)


class SymphonyTask(TrainingTask):
    """It trains on short episodes, and is validated on streams that are several times as large."""

    kind = KIND

    def __init__(
        self,
        belief: BeliefName = "network",
        data: str | None = None,
        workflows: Sequence[str] = (),
        cases: int = 20,
        width: int = DEFAULT_WIDTH,
        plays: int = 8,
    ) -> None:
        if belief not in BELIEFS:
            raise InputError(f"task.belief is {belief!r}; choose from {', '.join(BELIEFS)}")
        if plays < 2 or width < 1:
            raise InputError("task.plays must be at least 2, and task.width at least 1")
        self._belief, self._cases, self._width, self._plays = belief, cases, width, plays
        self._applications = [read_workflow(Path(path)) for path in workflows]
        if data is not None:
            folder = Path(data)
            soc = folder / "profiles/ds3/SoC.MULTIPLE_BAL.txt"
            self._applications += [read_workflow(folder / f"workflows/wfcommons/{name}.json") for name in WFCOMMONS]
            self._applications += [read_ds3(folder / f"workflows/ds3/job_{name}.txt", soc) for name in DS3]
        self._baselines: dict[int, float] = {}

    def network(self) -> SymphonyNetwork:
        return SymphonyNetwork(_counter_parameters(), self._width)

    def scenario(self, seed: int, *, short: bool) -> WorkflowScenario:
        random = np.random.default_rng(seed)
        if seed % UNCONTENDED_EVERY == 0:
            workflow = generator.random_workflow(random, "single", accelerated=False, small=short)
            return WorkflowScenario([WorkflowArrival(0, workflow)], generator.random_cluster(random), seed)
        topology = generator.random_server(random, small=short)
        workflows = [
            self._applications[random.integers(len(self._applications))]
            if self._applications and random.random() < APPLICATION_SHARE
            else generator.random_workflow(random, f"generated-{number}", small=short)
            for number in range(random.integers(1, 4) if short else 4)
        ]
        arrivals = generator.mixed_stream(workflows, topology, random.uniform(*LOADS), random)
        return WorkflowScenario(arrivals, topology, seed, TIME_NOISE)

    def collect(self, weights: Weights, seed: int) -> Rollout:
        return play_group(weights, self._belief, self.scenario(seed, short=True), self._plays)

    def demonstrate(self, weights: Weights, seed: int) -> Rollout:
        """This is used only if `trainer.imitation.share` is set. The shipped weights imitated nothing."""
        return play_group(weights, self._belief, self.scenario(seed, short=True), 2, imitate=True)

    def validation_cases(self) -> int:
        return self._cases

    def validate(self, weights: Weights, case: int) -> dict[str, float]:
        """The baseline is `critical-path` with the Bayesian network, whatever the agent's own belief is."""
        scenario = self.scenario(case, short=False)
        if case not in self._baselines:
            baseline = CriticalPath(belief_maker("network", weights))
            self._baselines[case] = WorkflowSimulation(scenario, baseline).run().mean_completion_time
        seconds = WorkflowSimulation(scenario, Symphony(weights, self._belief)).run().mean_completion_time
        ratio = seconds / self._baselines[case]
        return {"score": ratio, "with_contention" if case % UNCONTENDED_EVERY else "without_contention": ratio}

    def describe(self) -> dict[str, Any]:
        names = [workflow.name for workflow in self._applications]
        return {"network": {"belief": self._belief}, "training_data": ["generated machines and workflows", *names]}
