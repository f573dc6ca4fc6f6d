"""The same jobs under several policies, in one scenario or several, over perturbed replays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

from duetto.config import Config
from duetto.platform.errors import InputError
from duetto.platform.topology import Topology
from duetto.policies.loading import build_policy
from duetto.replay.groups import JobGroups
from duetto.replay.inputs import Inputs, Jobs, PolicyChoice, TopologyChoice, as_inputs
from duetto.replay.ratios import mean_over_replays
from duetto.replay.scenario import PolicyFactory, Progress, Scenario, load_scenarios, policy_factory, restart_cost
from duetto.replay.summary import DEFAULT_POLICY, Summary, summarise
from duetto.replay.timings import Timings
from duetto.replay.trials import COMPARED, Trial, Trials

DEFAULT_POLICIES = ("fifo", "sjf", "easy", "saf", "planner", DEFAULT_POLICY)
STOPPING_POLICIES = ("srpt", "las", "market")  # compared as well by default, where jobs can be stopped
_USUAL_BASELINE = "easy"  # the nearest to Slurm's backfill


@dataclass(frozen=True)
class Comparison(Trials):
    """What came of `compare`."""

    @cached_property
    def summary(self) -> Summary:
        return summarise(self)

    def as_dict(self) -> dict[str, Any]:
        """What `duetto compare --json` prints."""
        recorded, summary = self.recorded(), self.summary
        return {
            "baseline": self.baseline,
            "replays": self.replays,
            "summary": [summary.headline, *summary.details],
            "ranking": [trial.policy for trial in self.ranked(self.scenarios[0])],
            "results": [result for scenario in self.scenarios for result in self._results(scenario)],
            "recorded": recorded and recorded.figures(),
        }

    def report(self) -> str:
        """One self-contained HTML page."""
        from duetto.replay.report.page import render  # loads matplotlib

        return render(self, self.summary)

    def _results(self, scenario: Scenario) -> list[dict[str, Any]]:
        baseline = self.on(scenario)[self.baseline]
        job_groups = JobGroups(baseline)
        results = []
        for trial in self.on(scenario).values():
            ratios = {figure: trial.over(baseline, figure) for figure in COMPARED}
            across = self.across(trial)
            groups = {} if trial is baseline or trial.failure or baseline.failure else job_groups.under(trial)
            results.append(
                {
                    "policy": trial.policy,
                    "topology": scenario.name,
                    "resumable": scenario.restart,
                    **trial.figures[0],
                    "skipped_reasons": {reason: jobs for reason, (jobs, _) in trial.skipped.items()},
                    "failure": trial.failure,
                    "over_replays": {figure: mean_over_replays(trial.series(figure)) for figure in trial.figures[0]},
                    "over_baseline": {figure: ratio and ratio._asdict() for figure, ratio in ratios.items()},
                    "common_jobs": len(self.common_jobs),
                    "common_mean_jct": next(iter(self.common_jct(trial)), None),
                    "over_first_topology": across and across._asdict(),
                    "groups": {way: [group.as_dict() for group in each] for way, each in groups.items()},
                }
            )
        return results


def compare(
    source: Inputs | Jobs,
    topologies: Sequence[TopologyChoice] | Mapping[str, TopologyChoice] = (),
    policies: Sequence[PolicyChoice] | Mapping[str, PolicyChoice] = (),
    *,
    baseline: str | tuple[str, PolicyChoice] | None = None,
    replays: int = 1,
    resumable: Sequence[float | str] = (),
    progress: Progress | None = None,
) -> Comparison:
    """Replays jobs under each policy on each topology, `replays` times. A mapping gives each choice a name.

    For each cost of a restart in `resumable`, the jobs are also replayed as if every one of them could be stopped.
    `baseline` is the name of a policy, or a name and a policy.
    """
    if replays < 1:
        raise InputError("there must be at least one replay")
    inputs = as_inputs(source)
    places = _named_topologies(topologies) | {name: name for name in inputs.chosen("topology")}
    chosen = _named_policies(policies) | {name: name for name in inputs.chosen("policy")}
    own = [word.partition("=")[2] for word in inputs.overrides if word.lstrip("+").startswith("policy._target_=")]
    named = {name: name for name in [*(chosen or DEFAULT_POLICIES), *own]} | chosen
    if isinstance(baseline, tuple):
        named[baseline[0]], baseline = baseline[1], baseline[0]
    elif baseline:
        named.setdefault(baseline, baseline)
    common = replace(inputs, overrides=[word for word in inputs.overrides if not _is_choice(word)])
    configs = [common.config(place, None) for place in places.values() or [None]]
    factories, unused = _factories(inputs, named)
    costs = [*([resumable] if isinstance(resumable, str | int | float) else resumable), configs[0]["resumable"]]
    restarts = dict.fromkeys([None, *map(restart_cost, costs)])
    if unused and chosen:  # before a long log is read, if no further policy can join
        raise InputError(f"none of the policies has the setting {unused[0]!r}")

    scenarios = load_scenarios(inputs, configs)
    scenarios = [replace(each, name=name) for each, name in zip(scenarios, places, strict=False)] or scenarios
    scenarios = [scenario.made_resumable(restart) for scenario in scenarios for restart in restarts]
    if not chosen and any(entry.job.resumable for entry in scenarios[-1].jobs):
        stopping = {name: name for name in STOPPING_POLICIES}
        factories, unused = _factories(inputs, named | stopping)
    if unused:
        raise InputError(f"none of the policies has the setting {unused[0]!r}")

    trials = _run(scenarios, factories, replays, progress)
    # A policy that failed is no measure for the others.
    failed = {trial.policy for trial in trials if trial.failure}
    candidates = [name for name in (baseline, _USUAL_BASELINE, *factories) if name in factories]
    first_sound = next((trial.policy for trial in trials if trial.scenario is scenarios[0] and not trial.failure), None)
    reference = next((name for name in candidates if name not in failed), first_sound or candidates[0])
    return Comparison(scenarios, trials, str(reference), replays)


def _run(
    scenarios: Sequence[Scenario], factories: Mapping[str, PolicyFactory], replays: int, progress: Progress | None
) -> list[Trial]:
    trials = [Trial(scenario, name) for scenario, name in product(scenarios, factories)]
    done = 0
    for scenario, number in product(scenarios, range(replays)):
        perturbed = scenario.perturbed(number)
        for trial in (trial for trial in trials if trial.scenario is scenario):
            report = _part_of(progress, done, len(trials) * replays)
            result, failure = perturbed.run_guarded(factories[trial.policy], report)
            if not result.records:
                raise InputError(f"no job can run on the topology {scenario.name}; {': '.join(result.skipped[0])}")
            trial.figures.append(scenario.figures(result))
            trial.timings.append(Timings.simulated(result))
            trial.skipped = scenario.skipped(result)
            trial.failure = trial.failure or failure
            done += 1
    return trials


def _part_of(progress: Progress | None, done: int, total: int) -> Progress | None:
    return progress and (lambda part: progress((done + part) / total))


def _named_topologies(given: Sequence[TopologyChoice] | Mapping[str, TopologyChoice]) -> dict[str, TopologyChoice]:
    if isinstance(given, Mapping):
        return dict(given)
    listed = [given] if isinstance(given, str | Path | Topology) else given
    return {f"topology {n}" if isinstance(each, Topology) else str(each): each for n, each in enumerate(listed, 1)}


def _named_policies(given: Sequence[PolicyChoice] | Mapping[str, PolicyChoice]) -> dict[str, PolicyChoice]:
    if isinstance(given, Mapping):
        return dict(given)
    named: dict[str, PolicyChoice] = {}
    for policy in [given] if isinstance(given, str) else given:
        name = str(policy) if isinstance(policy, str | Path) else policy_factory(policy)[0]
        if name in named and not isinstance(policy, str | Path):
            raise InputError(f"two policies would be called {name}; name them in a dict")
        named[name] = policy
    return named


def _is_choice(word: str) -> bool:
    """Whether the override names a topology or concerns a policy, of which there are several here."""
    return word.lstrip("+~").startswith(("topology=", "policy=", "policy."))


def _factories(inputs: Inputs, policies: Mapping[str, PolicyChoice]) -> tuple[dict[str, PolicyFactory], list[str]]:
    """An override such as `policy.depth=64` goes to each policy that has that setting. Also gives the unused ones."""
    common = [word for word in inputs.overrides if not (_is_choice(word) or word.lstrip("+~").startswith("topology."))]
    settings = {
        word: word.lstrip("+~").partition("=")[0].split(".")[1]
        for word in inputs.overrides
        if word.lstrip("+~").startswith("policy.") and "policy._target_=" not in word
    }

    def config_of(policy: str | Path, words: Sequence[str]) -> Config:
        config: Config = replace(inputs, overrides=[*common, *words]).config(None, policy)["policy"]
        return config

    factories: dict[str, PolicyFactory] = {}
    unused = dict(settings)
    for name, policy in policies.items():
        if not isinstance(policy, str | Path):
            factories[name] = policy_factory(policy)[1]
            continue
        config = config_of(policy, [])
        if own := [word for word, key in settings.items() if key in config or word.startswith("+")]:
            config = config_of(policy, own)
            unused = {word: key for word, key in unused.items() if word not in own}
        factories[name] = partial(build_policy, config)
        factories[name]()  # so that a mistake shows before anything has run
    return factories, list(unused.values())
