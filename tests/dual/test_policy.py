"""The shipped agents, and what must hold whatever weights the agents have."""

from functools import partial
from statistics import geometric_mean

import numpy as np
import pytest

from duetto.platform.core.core import Core
from duetto.platform.core.events import NodeJoined, Submitted
from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.rules import LIVE_RULES, NO_RULES
from duetto.platform.errors import InputError
from duetto.platform.simulation.simulator import simulate
from duetto.platform.topology import Topology
from duetto.platform.workloads.sessions import Sessions
from duetto.platform.workloads.varied import FAMILIES
from duetto.policies.dual.network import NetworkSize, random_weights
from duetto.policies.dual.policy import SHIPPED_WEIGHTS, AgentsPolicy, DualPolicy
from duetto.policies.files import PolicyFile, read_policy_file, write_policy_file
from duetto.policies.guard import Guarded
from duetto.policies.heuristics.planner import Planner
from duetto.policies.objective import Objective
from duetto.policies.priced.trained import TrainedPricesPolicy
from tests.support.traces import GPU, gpu_node, known, starts


def random_agents(seed):
    return AgentsPolicy(random_weights(NetworkSize().shapes(), seed), Objective())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(2))
def test_every_job_runs_whatever_the_agents_say(family, seed):
    topology, trace = FAMILIES[family](seed, 60)
    for each in trace[::3]:
        each.job.resumable = True
    metrics = simulate(trace, topology, Guarded(random_agents(seed)), LIVE_RULES if seed else NO_RULES).metrics()
    assert (metrics["jobs"], metrics["fallbacks"]) == (len(trace), 0)


def mean_jct_over_planners(make_policy):
    ratios = []
    for seed in range(4):
        topology, trace = FAMILIES["resumable"](seed, 70)
        ours, theirs = (simulate(trace, topology, each, LIVE_RULES).metrics() for each in (make_policy(), Planner()))
        ratios.append(ours["mean_jct"] / theirs["mean_jct"])
    return geometric_mean(ratios)


def test_the_weights_are_what_beats_the_planner():
    """These seeds are never drawn in training."""
    shipped = mean_jct_over_planners(DualPolicy)
    zeros = {name: 0 * array for name, array in read_policy_file(SHIPPED_WEIGHTS).weights.items()}
    assert shipped < 0.9
    assert mean_jct_over_planners(lambda: AgentsPolicy(zeros, Objective())) > 1.3 * shipped
    for agent in ("ordering_agent", "placement_agent"):
        draws = [partial(DualPolicy, untrained_seed=seed, **{agent: False}) for seed in range(4)]
        assert geometric_mean(map(mean_jct_over_planners, draws)) > 1.1 * shipped


def test_a_large_cluster_with_a_long_backlog_runs_every_kind_of_job():
    topology = Topology((gpu_node("fast", 2, 2, count=70, rack="a"), gpu_node("slow", 1, 4, count=70, rack="b")))
    trace = Sessions(jobs=500, load=60, gangs=0.2, parts=0.3).generate(topology, 1)
    ours = simulate(trace, topology, Guarded(DualPolicy())).metrics()
    assert (ours["jobs"], ours["fallbacks"]) == (500, 0)
    assert ours["mean_jct"] < 1.05 * simulate(trace, topology, Planner()).metrics()["mean_jct"]


def test_the_operators_weight_on_fee_chooses_the_cheaper_device():
    topology, trace = Topology((gpu_node("fast", price=10), gpu_node("cheap", 0.6, price=1))), known((0, 1000, GPU))
    assert starts(trace, topology, DualPolicy(objective={"fee": 0}))["1"][0] == "fast"
    assert starts(trace, topology, DualPolicy(objective={"fee": 2}))["1"][0] == "cheap"


def test_weights_of_another_network_are_refused(tmp_path):
    shipped = read_policy_file(SHIPPED_WEIGHTS)
    write_policy_file(tmp_path / "odd", PolicyFile(shipped.description, shipped.weights | {"job_in": np.zeros(3)}))
    with pytest.raises(InputError, match="odd: the weights do not have the shapes"):
        DualPolicy(tmp_path / "odd")


def test_a_policy_file_of_the_first_format_still_runs_its_own_rule():
    assert isinstance(DualPolicy("tests/priced/fixtures/released.safetensors"), TrainedPricesPolicy)


def test_why_names_the_inputs_that_weighed_most():
    core = Core(DualPolicy())
    core.step([NodeJoined(0, gpu_node("fast")), NodeJoined(0, gpu_node("slow", 0.2))])
    core.step([Submitted(0, Job(1, GPU, 0, estimate=1000))])
    assert "The placement agent chose to start it here, mostly because of the " in core.why(1).detail
    for number, estimate in enumerate((10, 50, 5000, 1e6), 2):
        core.step(
            [Submitted(number, Job(number, Request(milligpus=1000, models=("fast",)), number, estimate=estimate))]
        )
    assert "number 1 of 4 waiting jobs; it is raised by" in core.why(2).detail
    assert (
        "number 4 of 4 waiting jobs" in core.why(5).detail
        and "lowered by the device time that it needs" in core.why(5).detail
    )


def test_no_room_is_kept_idle_for_a_job_of_unknown_length():
    core = Core(DualPolicy())
    core.step([NodeJoined(0, gpu_node("box", gpus=4)), Submitted(0, Job(1, GPU, 0, estimate=100))])
    wide, long = Job(2, Request(milligpus=4000), 1), Job(3, GPU, 1, estimate=1e6)
    core.step([Submitted(1, wide), Submitted(1, long)])
    assert sorted(core.running) == [1, 3]


def test_a_resumed_job_is_never_stopped_before_it_has_got_further():
    topology, trace = FAMILIES["resumable"](0, 30)
    records = simulate(trace, topology, random_agents(0), NO_RULES).records
    resumed = [each for record in records for each in record.runs[1:-1]]
    assert len(resumed) > 100
    assert all(each.end - each.run.started > 1.99 * trace[0].job.restart for each in resumed)
