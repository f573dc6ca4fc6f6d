"""One log, one topology, one policy."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from duetto.platform.formats.traces.log import Skipped
from duetto.platform.simulation.results import ScheduleRow, SimulationResult
from duetto.policies.loading import build_policy
from duetto.replay.inputs import Inputs, Jobs, PolicyChoice, TopologyChoice, as_inputs
from duetto.replay.scenario import Progress, Scenario, load_scenarios, policy_factory, restart_cost
from duetto.replay.timings import Timings


@dataclass(frozen=True)
class Replay:
    """What came of one simulation."""

    scenario: Scenario
    policy: str
    result: SimulationResult
    failure: str | None = None  # the traceback of the policy's first failure, after which `planner` stood in for it

    @cached_property
    def skipped(self) -> dict[str, Skipped]:
        return self.scenario.skipped(self.result)

    def as_dict(self) -> dict[str, Any]:
        """What `duetto simulate --json` prints."""
        recorded = Timings.recorded(self.scenario.log, Timings.simulated(self.result))
        return {
            **self.scenario.figures(self.result),
            "skipped_reasons": {reason: jobs for reason, (jobs, _) in self.skipped.items()},
            "failure": self.failure,
            "recorded": recorded and recorded.figures(),
        }

    def schedule(self) -> Iterator[ScheduleRow]:
        """`id`, `node`, `start` and `end`, for each job, node and run."""
        return self.result.schedule()


def simulate(
    source: Inputs | Jobs,
    topology: TopologyChoice | None = None,
    policy: PolicyChoice | None = None,
    *,
    resumable: float | str | None = None,
    progress: Progress | None = None,
) -> Replay:
    """Replays jobs under one policy. With `resumable`, every job can be stopped, and takes that long to restart."""
    inputs = as_inputs(source)
    if policy is None or isinstance(policy, str | Path):
        config = inputs.config(topology, policy)
        name, factory = config["choices"]["policy"], partial(build_policy, config["policy"])
        factory()  # so that a mistake shows before a long log is read
    else:
        config = inputs.config(topology, None)
        name, made = policy_factory(policy)
        factory = partial(made)
    restart = restart_cost(config["resumable"] if resumable is None else resumable)
    scenario = load_scenarios(inputs, [config])[0].made_resumable(restart)
    return Replay(scenario, name, *scenario.run_guarded(factory, progress))
