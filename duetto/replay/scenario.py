"""Jobs on a topology, ready to be run under any policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from duetto.config import Config
from duetto.platform.core.rules import Rules
from duetto.platform.errors import InputError
from duetto.platform.formats.components import build
from duetto.platform.formats.documents import validate
from duetto.platform.formats.topologies import topology_from_config
from duetto.platform.formats.traces.drafting import draft_topology
from duetto.platform.formats.traces.fitting import fit_log
from duetto.platform.formats.traces.log import JobLog, Skipped
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.simulation.results import Result
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.policies.guard import guarded_in_simulation
from duetto.policies.loading import build_policy
from duetto.replay.inputs import FROM_LOG, Inputs

NUDGE = 0.05
"""A perturbed replay changes each run time, and each gap between submissions, by up to this part."""

Progress = Callable[[float], object]
"""Is told what part of the work is done, from 0 to 1."""


@dataclass(frozen=True)
class Scenario:
    source: str  # names the log or the workload
    name: str  # of the topology
    topology: Topology
    jobs: list[TraceJob]
    rules: Rules
    seed: int
    log: JobLog | None
    notes: list[str]  # what was assumed in putting the jobs on this topology

    def run(self, policy: Config, progress: Progress | None = None) -> Result:
        ended, step = 0, max(len(self.jobs) // 200, 1)

        def count(jobs: int) -> None:
            nonlocal ended
            ended += jobs
            if progress and ended % step == 0:
                progress(ended / len(self.jobs))

        return simulate(self.jobs, self.topology, guarded_in_simulation(build_policy(policy)), self.rules, count)

    def perturbed(self, number: int) -> "Scenario":
        """Replay 0 is the log as it is. Jobs keep their order, and estimates stay as right or wrong as they were."""
        if number == 0:
            return self
        stretches, factors = np.random.default_rng([self.seed, number]).uniform(
            1 - NUDGE, 1 + NUDGE, (2, len(self.jobs))
        )
        submitted = np.array([entry.job.submitted for entry in self.jobs])
        submitted = submitted[0] + np.cumsum(np.diff(submitted, prepend=submitted[0]) * stretches)
        jobs = []
        for entry, time, factor in zip(self.jobs, submitted.tolist(), factors.tolist(), strict=True):
            estimate = entry.job.estimate and entry.job.estimate * factor
            job = structs.replace(entry.job, submitted=time, estimate=estimate)
            jobs.append(structs.replace(entry, job=job, runtime=entry.runtime * factor))
        return replace(self, jobs=jobs)

    def skipped(self, result: Result) -> dict[str, Skipped]:
        """Every job row that did not run, by reason."""
        reasons = dict(self.log.skipped) if self.log else {}
        for job, why in result.skipped:
            reason = "larger than its quota" if "quota" in why else "fits no node"
            before = reasons.get(reason, Skipped(0, f"job {job}: {why}"))
            reasons[reason] = before._replace(jobs=before.jobs + 1)
        return reasons


def load_scenarios(inputs: Inputs, configs: Sequence[Config]) -> list[Scenario]:
    """The same jobs on each config's topology. A workload is generated for the first."""
    first = configs[0]
    rules, seed = inputs.rules(first), validate(first["seed"], int, "seed")
    if seed < 0:
        raise InputError("the seed must not be negative")
    topologies = [topology_from_config(config["topology"]) if "topology" in config else None for config in configs]
    names = [config["choices"]["topology"] or FROM_LOG for config in configs]
    if inputs.trace is not None:
        log = read_trace(inputs.trace, inputs.trace_settings(first))
        return [_of_log(log, name, topology, rules, seed) for name, topology in zip(names, topologies, strict=True)]
    given = [topology for topology in topologies if topology]
    if len(given) < len(topologies):
        raise InputError("a topology can be drafted only from a log; name one with --topology")
    workload = build(first["workload"], "workload")
    if not hasattr(workload, "generate"):
        raise InputError(f"the workload {first['workload']['_target_']} has no method generate(topology, seed)")
    jobs = sorted(workload.generate(given[0], seed), key=lambda entry: entry.job.submitted)
    if not jobs:
        raise InputError("the workload generated no jobs")
    source = f"the generated workload {first['choices']['workload']}, seed {seed}"
    return [Scenario(source, name, each, jobs, rules, seed, None, []) for name, each in zip(names, given, strict=True)]


def _of_log(log: JobLog, name: str, topology: Topology | None, rules: Rules, seed: int) -> Scenario:
    notes = []
    if topology is None:
        topology, basis = draft_topology(log)
        notes.append(f"The topology is {basis}.")
    fitted = fit_log(log, topology)
    return Scenario(log.path.name, name, fitted.topology, fitted.jobs, rules, seed, log, notes + fitted.notes)
