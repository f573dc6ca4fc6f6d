"""Jobs, a topology and rules: all that a replay needs except the policy."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from duetto.config import Config
from duetto.platform.core.policy import Policy
from duetto.platform.core.rules import Rules
from duetto.platform.errors import InputError
from duetto.platform.formats.components import build
from duetto.platform.formats.documents import validate
from duetto.platform.formats.topologies import topology_from_config
from duetto.platform.formats.traces.drafting import draft_topology
from duetto.platform.formats.traces.log import JobLog, Skipped
from duetto.platform.formats.traces.onto_topology import put_on_topology
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.simulation.results import SimulationResult
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.platform.units import Seconds, format_duration
from duetto.policies.guard import Guarded, guarded_in_simulation
from duetto.policies.loading import build_policy
from duetto.replay.inputs import FROM_LOG, Inputs

PERTURBATION = 0.05
"""A perturbed replay changes each run time, and each gap between submissions, by up to this part."""

Progress = Callable[[float], object]
"""Is told what part of the work is done, from 0 to 1."""

PolicyFactory = Callable[[], Policy]


class GuardedResult(NamedTuple):
    result: SimulationResult
    failure: str | None  # the traceback of the policy's first failure, after which `planner` stood in for it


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
    restart: float | None = None  # if every job has been made resumable: what each restart costs

    def run(self, policy: Config | PolicyFactory, progress: Progress | None = None) -> SimulationResult:
        """Logs the policy's first failure, if it has one."""
        result, failure = self.run_guarded(policy, progress)
        if failure:
            logging.getLogger(__name__).warning("the policy failed, and planner stood in for it:\n%s", failure)
        return result

    def run_guarded(self, policy: Config | PolicyFactory, progress: Progress | None = None) -> GuardedResult:
        ended, step = 0, max(len(self.jobs) // 200, 1)

        def count(jobs: int) -> None:
            nonlocal ended
            ended += jobs
            if progress and ended % step == 0:
                progress(ended / len(self.jobs))

        guarded = guarded_in_simulation(policy() if callable(policy) else build_policy(policy))
        with _guard_silenced():
            result = simulate(self.jobs, self.topology, guarded, self.rules, count)
        return GuardedResult(result, guarded.first_failure if isinstance(guarded, Guarded) else None)

    def perturbed(self, number: int) -> "Scenario":
        """Replay 0 is the log as it is. Jobs keep their order, and estimates stay as right or wrong as they were."""
        if number == 0:
            return self
        random = np.random.default_rng([self.seed, number])
        stretches, factors = random.uniform(1 - PERTURBATION, 1 + PERTURBATION, (2, len(self.jobs)))
        submitted = np.array([entry.job.submitted for entry in self.jobs])
        submitted = submitted[0] + np.cumsum(np.diff(submitted, prepend=submitted[0]) * stretches)
        jobs = []
        for entry, time, factor in zip(self.jobs, submitted.tolist(), factors.tolist(), strict=True):
            estimate = entry.job.estimate and entry.job.estimate * factor
            job = structs.replace(entry.job, submitted=time, estimate=estimate)
            jobs.append(structs.replace(entry, job=job, runtime=entry.runtime * factor))
        return replace(self, jobs=jobs)

    def made_resumable(self, restart: float | None) -> "Scenario":
        """The same jobs, if each could be stopped and took `restart` seconds to go on. None changes nothing."""
        if restart is None:
            return self
        jobs = [
            structs.replace(entry, job=structs.replace(entry.job, resumable=True, restart=restart))
            for entry in self.jobs
        ]
        cost = format_duration(restart)
        note = f"Every job is taken to be resumable: a stop loses no work, and a restart takes {cost}."
        return replace(self, jobs=jobs, restart=restart, notes=[*self.notes, note])

    def skipped(self, result: SimulationResult) -> dict[str, Skipped]:
        """Every job row that did not run, by reason."""
        reasons = dict(self.log.skipped) if self.log else {}
        for job, why in result.skipped:
            reason = "larger than its quota" if "quota" in why else "fits no node"
            before = reasons.get(reason, Skipped(0, f"job {job}: {why}"))
            reasons[reason] = before._replace(jobs=before.jobs + 1)
        return reasons

    def figures(self, result: SimulationResult) -> dict[str, float]:
        """The simulation's metrics, with the rows that could not be read counted among the skipped."""
        return result.metrics() | {"skipped": sum(jobs for jobs, _ in self.skipped(result).values())}


@contextmanager
def _guard_silenced() -> Iterator[None]:
    """The guard logs a policy's failures one by one, as a service needs. A replay reports only the first."""
    logger = logging.getLogger(Guarded.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def policy_factory(policy: Policy | PolicyFactory) -> tuple[str, PolicyFactory]:
    """A name for a policy that was given as an object, and a way to get a fresh one for each replay."""
    if isinstance(policy, Policy):
        return type(policy).__name__, partial(deepcopy, policy)

    def checked() -> Policy:
        if not isinstance(made := policy(), Policy):
            raise InputError(f"{policy!r} gave {type(made).__name__}, which is not a subclass of duetto.policy.Policy")
        return made

    if not callable(policy):
        raise InputError(f"a policy is a name, a file, a Policy, or a function that makes one, not {policy!r}")
    return type(checked()).__name__, checked


def restart_cost(given: object) -> float | None:
    """The value of `resumable`, in seconds."""
    return None if given is None else float(validate(given, Seconds, "resumable"))


def load_scenarios(inputs: Inputs, configs: Sequence[Config]) -> list[Scenario]:
    """The same jobs on each config's topology. A workload is generated for the first."""
    first = configs[0]
    rules, seed = inputs.rules(first), validate(first["seed"], int, "seed")
    if seed < 0:
        raise InputError("the seed must not be negative")
    topologies = [_topology(config) for config in configs]
    names = [config["choices"]["topology"] or FROM_LOG for config in configs]
    trace = inputs.trace
    if isinstance(trace, str | Path):
        trace = read_trace(trace, inputs.trace_settings(first))
    if isinstance(trace, JobLog):
        return [_of_log(trace, name, topology, rules, seed) for name, topology in zip(names, topologies, strict=True)]
    given = [topology for topology in topologies if topology]
    if len(given) < len(topologies):
        raise InputError("a topology can be drafted only from a log; name one with --topology")
    source = "the given list"
    if trace is None:
        workload = build(first["workload"], "workload")
        if not hasattr(workload, "generate"):
            raise InputError(f"the workload {first['workload']['_target_']} has no method generate(topology, seed)")
        source, trace = (
            f"the generated workload {first['choices']['workload']}, seed {seed}",
            workload.generate(given[0], seed),
        )
    if not (jobs := sorted(trace, key=lambda entry: entry.job.submitted)):
        raise InputError(f"there are no jobs in {source}")
    return [Scenario(source, name, each, jobs, rules, seed, None, []) for name, each in zip(names, given, strict=True)]


def _topology(config: Config) -> Topology | None:
    given = config.get("topology")
    return given if given is None or isinstance(given, Topology) else topology_from_config(given)


def _of_log(log: JobLog, name: str, topology: Topology | None, rules: Rules, seed: int) -> Scenario:
    notes = []
    if topology is None:
        topology, basis = draft_topology(log)
        notes.append(f"The topology is {basis}.")
    fitted = put_on_topology(log, topology)
    return Scenario(log.path.name, name, fitted.topology, fitted.jobs, rules, seed, log, notes + fitted.notes)
