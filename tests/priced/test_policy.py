from functools import partial
from itertools import chain
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pytest
from msgspec.structs import asdict, replace

from duetto.config import compose
from duetto.platform.core.jobs import Request
from duetto.platform.core.rules import LIVE_RULES, NO_RULES
from duetto.platform.errors import InputError
from duetto.platform.formats.topologies import load_topology
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.simulation.simulator import simulate
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.platform.workloads.sessions import Sessions
from duetto.platform.workloads.varied import FAMILIES, gpu_cluster
from duetto.policies.files import PolicyFile, read_policy_file, write_policy_file
from duetto.policies.guard import Guarded
from duetto.policies.heuristics.planner import Planner
from duetto.policies.loading import build_policy
from duetto.policies.objective import Objective
from duetto.policies.priced.observation import prices_of
from duetto.policies.priced.policy import DEPTH, Priced
from duetto.policies.priced.spaces import MAX_OUTPUT, ORDERING_TERMS, PLACEMENT_TERMS, SITE_TERMS, Actions
from duetto.policies.priced.trained import AgentPricesPolicy, TrainedPricesPolicy
from tests.support.traces import GPU, gpu_node, known

RELEASED_WEIGHTS = Path(__file__).parent / "fixtures" / "released.safetensors"
released = partial(TrainedPricesPolicy, RELEASED_WEIGHTS)


def starts(trace, topology, policy=None):
    return {row.id: (row.node, row.start) for row in simulate(trace, topology, policy or Priced()).schedule()}


class RandomAgents:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def act(self, observation):
        assert all(np.isfinite(part).all() for part in observation)
        assert len(observation.jobs) <= DEPTH
        jobs, sites = len(observation.jobs), len(observation.sites)
        shapes = ((jobs, len(ORDERING_TERMS)), (jobs, len(PLACEMENT_TERMS)), (sites, len(SITE_TERMS)))
        return Actions(*(self.rng.uniform(-MAX_OUTPUT, MAX_OUTPUT, shape).astype(np.float32) for shape in shapes))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_every_job_runs_whatever_the_agents_say(family, seed):
    topology, trace = FAMILIES[family](seed, 90)
    rules = replace(LIVE_RULES, lanes=NO_RULES.lanes) if seed else NO_RULES
    metrics = simulate(trace, topology, Guarded(AgentPricesPolicy(RandomAgents(seed), Objective())), rules).metrics()
    assert (metrics["jobs"], metrics["fallbacks"]) == (len(trace), 0)


@pytest.mark.parametrize("random", [False, True])
def test_a_large_cluster_with_a_long_backlog_runs_every_kind_of_job(random):
    fpgas = Node("fpga", 40, cpus=2, devices=(DeviceGroup("fpga", "u280", reconfiguration=4),))
    topology = Topology((gpu_node("fast", 2, 2, count=70, rack="a"), gpu_node("slow", 1, 4, count=70, rack="b"), fpgas))
    trace = Sessions(jobs=500, load=60, gangs=0.2, parts=0.3).generate(topology, 1)
    policy = AgentPricesPolicy(RandomAgents(0), Objective()) if random else Priced()
    ours = simulate(trace, topology, Guarded(policy)).metrics()
    assert (ours["jobs"], ours["fallbacks"]) == (500, 0)
    assert random or ours["mean_jct"] < 1.05 * simulate(trace, topology, Planner()).metrics()["mean_jct"]


def test_on_a_large_cluster_long_jobs_wait_for_the_fast_model_and_a_deep_backlog_uses_all():
    topology = Topology((gpu_node("fast", 5, 1, count=70), gpu_node("slow", 1, 1, count=70)))
    brief = [(0.0, 2000, GPU)] * 70

    def slow_starts(long_jobs):
        trace = known(*brief, *[(200.0, 500_000, GPU)] * long_jobs)
        records = simulate(trace, topology, Priced()).records[len(brief) :]
        return sum(record.runs[0].run.shares[0].model == "slow" and record.start == 200 for record in records)

    assert slow_starts(30) == 0
    assert slow_starts(1000) == 70


def test_a_short_job_fills_the_gap_before_a_wide_one():
    wide = Request(milligpus=4000)
    trace = known((0, 10_000, GPU), (200, 100, wide), (400, 5000, GPU))
    schedule = starts(trace, Topology((gpu_node("node", gpus=4),)))
    assert (schedule["2"][1], schedule["3"][1]) == (10_000, 400)


def test_a_wide_jobs_wait_does_not_depend_on_how_long_a_stream_of_narrow_ones_lasts():
    def start(narrow):
        stream = ((40.0 * n, 100 + n % 7, Request()) for n in range(narrow))
        trace = known(*stream, (205, 3000, Request(millicpus=4000)))
        return starts(trace, Topology((Node("pool", cpus=4),)))[str(narrow + 1)][1]

    assert start(300) == start(400) < 40 * 300


def test_the_operators_weight_on_fee_chooses_the_cheaper_device():
    topology, trace = Topology((gpu_node("fast", price=10), gpu_node("cheap", 0.6, price=1))), known((0, 1000, GPU))
    assert starts(trace, topology, Priced(objective={"fee": 0}))["1"][0] == "fast"
    assert starts(trace, topology, Priced(objective={"fee": 2}))["1"][0] == "cheap"


def test_weights_of_another_network_are_refused(tmp_path):
    shipped = read_policy_file(RELEASED_WEIGHTS)
    write_policy_file(tmp_path / "odd", PolicyFile(shipped.description, shipped.weights | {"job_in": np.zeros(3)}))
    with pytest.raises(InputError, match="odd: the weights do not have the shapes"):
        TrainedPricesPolicy(tmp_path / "odd")


def test_a_file_of_format_1_sets_other_prices_than_the_constants():
    topology, trace = gpu_cluster(4, 60)
    switched_off = released(ordering_agent=False, placement_agent=False)
    schedules = [starts(trace, topology, policy) for policy in (released(), switched_off, Priced())]
    assert all(len(each) == len(trace) for each in schedules)
    assert schedules[1] != schedules[0] != schedules[2]


def test_each_output_of_a_network_sets_the_price_that_it_is_named_for():
    terms = (ORDERING_TERMS, PLACEMENT_TERMS, SITE_TERMS)
    renamed = {
        "place": {"order_shift"}, "width": {"order_width"}, "cheapest": {"order_capacity"}, "brevity": {"order_delay"},
        "age": {"order_age"}, "queue": {"behind"}, "idle": {"idle_behind", "idle_arrivals"}, "rivals": {"contention"},
        "caution": {"length_margin"}, "doubt": {"speed_margin"},
    }  # fmt: skip

    def prices(raised):
        return asdict(prices_of(Actions(*(np.array([[t.name == raised for t in each]], float) for each in terms))))

    for term in chain(*terms):
        changed = {name for name, value in prices(term.name).items() if value != prices(None)[name]}
        assert changed == renamed.get(term.name, {term.name})


def test_the_released_config_keys_still_work_and_those_without_a_term_are_named(caplog):
    topology = Topology((gpu_node("fast", 1, 4, count=2), gpu_node("slow", 0.5, 4)))
    rng = np.random.default_rng(0)
    trace = known(*((200.0 * n, rng.uniform(100, 4000), Request(milligpus=1000 << n % 3)) for n in range(40)))

    def schedule(*overrides):
        return starts(trace, topology, build_policy(compose("simulate", overrides, policy="priced")["policy"]))

    usual = schedule()
    for name in ("order_width", "worth", "wait", "behind", "arrivals", "idle_behind", "idle_arrivals", "drain"):
        assert starts(trace, topology, Priced({name: 9})) != usual, name
    assert schedule("policy.depth=1") != usual
    assert not caplog.records
    retired = [f"policy.prices.{name}" for name in ("memory", "width", "horizon", "busy")]
    assert schedule(*(f"+{key}=2" for key in retired), "policy.penalty=1", "policy.default_runtime=60") == usual
    assert [record.getMessage().split()[0] for record in caplog.records] == [*retired, "policy.penalty"]
    with pytest.raises(InputError, match=r"policy\.prices.*dran"):
        schedule("+policy.prices.dran=1")


@pytest.mark.parametrize("policy", [Priced, released])
def test_it_beats_the_planner_on_traces_that_its_prices_never_saw(only_if_slow, scenarios, policy):
    def mean_jct(policy):
        figures = []
        for name in ("known-11cb48-4", "uncertain-11cb48-4"):
            topology = load_topology(scenarios / name / "topology.yaml")
            trace = read_trace(scenarios / name / "trace.csv").jobs(topology)
            figures.append(simulate(trace, topology, policy()).metrics()["mean_jct"])
        return geometric_mean(figures)

    assert mean_jct(policy) < 0.95 * mean_jct(Planner)


def test_the_priced_planner_leaves_the_fast_device_to_the_jobs_that_gain_most_from_it():
    """Alone, the first job would take the fast device, and the planner gives it that."""
    topology = Topology((gpu_node("fast"), gpu_node("slow", 0.5)))
    trace = known((0, 100, GPU), *[(0, 110, GPU)] * 6)
    trace[0].job.speeds = (("slow", 0.9),)
    assert starts(trace, topology, Planner())["1"] == ("fast", 0)
    assert starts(trace, topology, Priced())["1"] == ("slow", 0)
