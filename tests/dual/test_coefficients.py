"""The learnt numbers inside the agents' inputs, and the evolution strategy that trains them."""

import numpy as np
import pytest

from duetto.platform.core.jobs import Job
from duetto.platform.core.rules import LIVE_RULES, Resume, Rules
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.platform.units import Seconds
from duetto.platform.workloads.sessions import Sessions
from duetto.platform.workloads.varied import FAMILIES
from duetto.policies.dual.coefficients import COEFFICIENTS, Jobs
from duetto.policies.dual.inputs import JOB_INPUTS
from duetto.policies.dual.network import NetworkSize, random_weights
from duetto.policies.dual.policy import SHIPPED_WEIGHTS, AgentsPolicy, DualPolicy
from duetto.policies.dual.training import AgentsTask
from duetto.policies.files import read_policy_file
from duetto.policies.guard import Guarded
from duetto.policies.objective import Objective
from tests.dual.test_learning import MIXED
from tests.dual.test_policy import mean_jct_over_planners
from tests.support.traces import GPU, gpu_node

WITHOUT_COEFFICIENTS = "tests/dual/fixtures/without_coefficients.safetensors"
HOUR = 3600.0


def schedule(weights, scenario):
    topology, trace = scenario
    return list(simulate(trace, topology, AgentsPolicy(weights, Objective()), LIVE_RULES).schedule())


@pytest.mark.parametrize("name", COEFFICIENTS)
def test_each_coefficient_changes_the_schedule_of_the_jobs_that_it_is_trained_on(name):
    topology = Topology((gpu_node("fast", gpus=4), gpu_node("slow", 0.4, 4)))
    habits = {
        Jobs.UNSTOPPABLE: {"parts": 0.2},
        Jobs.KNOWN_LENGTH: {"resumable": 1, "told": "exact"},
        Jobs.UNKNOWN_LENGTH: {"resumable": 1, "told": "nothing"},
    }[COEFFICIENTS[name].jobs]
    if name == "unknown_level":  # It sets these bids against those of jobs whose length is known.
        habits |= {"reports": 600}
    trace = Sessions(jobs=70, load=3, kinds={"gpu": 1}, users=1, **habits).generate(topology, 0)
    shipped = read_policy_file(SHIPPED_WEIGHTS).weights
    is_named = np.array(list(COEFFICIENTS)) == name
    low, high = (shipped | {"coefficients": np.where(is_named, each, shipped["coefficients"])} for each in (-3, 3))
    assert COEFFICIENTS[name].jobs in Jobs.of(trace[0])
    assert schedule(low, (topology, trace)) != schedule(high, (topology, trace))


@pytest.mark.parametrize("seed", range(6))
def test_every_job_runs_whatever_the_coefficients_are(seed):
    topology, trace = FAMILIES["resumable" if seed % 2 else "team"](seed, 40)
    extreme = np.random.default_rng(seed).choice([-1e30, 1e30], len(COEFFICIENTS)).astype(np.float32)
    policy = AgentsPolicy(read_policy_file(SHIPPED_WEIGHTS).weights | {"coefficients": extreme}, Objective())
    metrics = simulate(trace, topology, Guarded(policy), LIVE_RULES).metrics()
    assert (metrics["jobs"], metrics["fallbacks"]) == (len(trace), 0)


@pytest.mark.parametrize(("siblings", "first"), [(0, "ann"), (1, "bo")])
def test_a_job_whose_siblings_were_short_goes_before_one_whose_siblings_were_long(siblings, first):
    weights = {name: 0 * array for name, array in random_weights(NetworkSize().shapes(), 0).items()}
    weights["ordering_skip"][JOB_INPUTS.index("what it gains from a device, over the going price")] = 1
    weights["coefficients"][list(COEFFICIENTS).index("siblings")] = siblings
    # The first two end before they may be stopped, and the last two wait for the second.
    jobs = [("bo", 0, 60), ("ann", 70, 200), ("ann", 80, HOUR), ("bo", 90, HOUR)]
    trace = [
        TraceJob(Job(number, GPU, submitted, user, resumable=True), runtime, str(number))
        for number, (user, submitted, runtime) in enumerate(jobs, 1)
    ]
    rules = Rules(resume=Resume(Seconds(300)))
    records = simulate(trace, Topology((gpu_node("box"),)), AgentsPolicy(weights, Objective()), rules).records
    assert min(records[2:], key=lambda record: record.runs[0].run.started).job.user == first


@pytest.mark.parametrize(
    ("habits", "varied"),
    [
        ({}, Jobs.UNSTOPPABLE),
        ({"resumable": 1}, Jobs.KNOWN_LENGTH),
        ({"resumable": 1, "told": "nothing"}, Jobs.UNKNOWN_LENGTH),
    ],
)
def test_the_evolution_strategy_varies_only_the_weights_that_a_scenario_uses(habits, varied):
    task = AgentsTask(MIXED, Sessions(jobs=30, load=3, **habits))
    scales = task.search_scales(random_weights(task.size.shapes(), 0), 1)
    assert (scales["coefficients"] > 0).tolist() == [each.jobs is varied for each in COEFFICIENTS.values()]
    assert (scales["ordering_skip"][JOB_INPUTS.index("its time left")] > 0) == (varied is Jobs.UNSTOPPABLE)


def test_a_policy_file_without_coefficients_still_beats_the_planner_and_can_be_trained_further():
    assert mean_jct_over_planners(lambda: DualPolicy(WITHOUT_COEFFICIENTS)) < 0.9
    task = AgentsTask(MIXED, Sessions())
    weights = task.upgraded(read_policy_file(WITHOUT_COEFFICIENTS).weights)
    assert {name: array.shape for name, array in weights.items()} == task.size.shapes()
