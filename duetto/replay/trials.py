"""The figures of each policy in each scenario, and the ratios between them."""

from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np

from duetto.platform.formats.traces.log import Skipped
from duetto.platform.units import format_duration
from duetto.replay.ratios import Ratio, paired_ratio
from duetto.replay.scenario import Scenario
from duetto.replay.timings import JobNumbers, Timings

COMPARED = ("mean_jct", "p99_jct", "max_wait", "mean_bounded_slowdown", "mean_fee")
"""The figures whose change from the baseline is shown. For each, lower is better."""

RECORDED = "(recorded)"


@dataclass
class Trial:
    """One policy in one scenario. The lists have an entry for each replay; the first is of the jobs as they are."""

    scenario: Scenario
    policy: str
    figures: list[dict[str, float]] = field(default_factory=list)
    timings: list[Timings] = field(default_factory=list)
    skipped: dict[str, Skipped] = field(default_factory=dict)
    failure: str | None = None  # the traceback of the policy's first failure, in any replay

    @property
    def label(self) -> str:
        return policy_label(self.policy, self.failure)

    def series(self, figure: str) -> list[float]:
        return [replay[figure] for replay in self.figures]

    def over(self, other: "Trial", figure: str = "mean_jct") -> Ratio | None:
        """None if either policy failed, since its figures are then partly `planner`'s."""
        return None if self.failure or other.failure else paired_ratio(self.series(figure), other.series(figure))


def policy_label(policy: str, failure: str | None) -> str:
    return f"{policy} (failed; planner stood in)" if failure else policy


@dataclass(frozen=True)
class Trials:
    scenarios: list[Scenario]  # the first is the one that the others are measured from
    trials: list[Trial]  # by scenario, then by policy
    baseline: str
    replays: int
    live_policy: str | None = None  # if the jobs are a service's history: the policy that it runs

    @property
    def recorded_label(self) -> str:
        return f"{self.live_policy} (live, measured)" if self.live_policy else RECORDED

    def on(self, scenario: Scenario) -> dict[str, Trial]:
        """One scenario's trials, by policy."""
        return {trial.policy: trial for trial in self.trials if trial.scenario is scenario}

    def ranked(self, scenario: Scenario) -> list[Trial]:
        """By mean JCT, lowest first, without the policies that failed."""
        sound = (trial for trial in self.on(scenario).values() if not trial.failure)
        return sorted(sound, key=lambda trial: trial.figures[0]["mean_jct"])

    def title(self, scenario: Scenario) -> str:
        """What sets the scenario apart from the others."""
        if all(each.restart is None for each in self.scenarios):
            return scenario.name
        jobs = (
            "jobs as they are"
            if scenario.restart is None
            else f"resumable, {format_duration(scenario.restart)} a restart"
        )
        return jobs if all(each.name == scenario.name for each in self.scenarios) else f"{scenario.name}, {jobs}"

    def recorded(self) -> Timings | None:
        return Timings.recorded(self.scenarios[0].log, self.trials[0].timings[0])

    @cached_property
    def common_jobs(self) -> JobNumbers:
        """Those that ran in every scenario. Topologies are compared on these, so that skipping a job does not pay."""
        return reduce(np.intersect1d, (trial.timings[0].jobs for trial in self.trials))

    def common_jct(self, trial: Trial) -> list[float]:
        """The mean JCT of the common jobs in each replay; empty if there are none."""
        if not len(self.common_jobs):
            return []
        return [float(each.jct[np.isin(each.jobs, self.common_jobs)].mean()) for each in trial.timings]

    def across(self, trial: Trial, reference: Trial | None = None) -> Ratio | None:
        """Of the common jobs' mean JCT, to that of `reference`: by default, the same policy in the first scenario."""
        reference = reference or self.on(self.scenarios[0])[trial.policy]
        if trial.failure or reference.failure or not len(self.common_jobs):
            return None
        return paired_ratio(self.common_jct(trial), self.common_jct(reference))
