"""`srpt`, `las` and `market`, on cases that can be worked by hand and on generated clusters."""

import pytest
from msgspec.structs import replace

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.rules import LIVE_RULES, NO_RULES
from duetto.platform.simulation.simulator import Simulation, simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.platform.workloads.varied import FAMILIES
from duetto.policies.rounds.rules import Las, Market, Srpt
from duetto.policies.rounds.schedule import LONGEST_PAUSE

GPU = Request(milligpus=1000)
RULES = [Srpt, Las, Market]


def cluster(**speeds):
    return Topology(tuple(Node(m, cpus=4, devices=(DeviceGroup("gpu", m, 1, speed),)) for m, speed in speeds.items()))


def traced(number, submitted, runtime, told=True, request=GPU, **fields):
    fields = {"resumable": True, "restart": 10, "estimate": runtime if told else None} | fields
    return TraceJob(Job(number, request, submitted, **fields), runtime, str(number))


def schedule(trace, topology, policy, rules=NO_RULES):
    rows = simulate(trace, topology, policy, rules).schedule()
    return [(row.id, row.node, round(row.start), round(row.end)) for row in rows]


@pytest.mark.parametrize("policy", [Srpt, Market])
def test_a_short_job_stops_a_long_one_which_keeps_its_work_and_pays_its_restart(policy):
    rows = schedule([traced(1, 0, 1000), traced(2, 100, 50)], cluster(a=1), policy())
    assert rows == [("1", "a", 0, 100), ("1", "a", 150, 1060), ("2", "a", 100, 150)]


@pytest.mark.parametrize("policy", RULES)
def test_a_job_moves_to_a_faster_device_when_that_comes_free(policy):
    rows = schedule([traced(1, 0, 400), traced(2, 0, 4100)], cluster(fast=4, slow=1), policy())
    assert rows == [("1", "fast", 0, 100), ("2", "slow", 0, 100), ("2", "fast", 100, 1110)]


def test_srpt_does_not_move_a_job_that_would_end_sooner_where_it_is():
    rows = schedule([traced(1, 0, 40), traced(2, 0, 100, restart=80)], cluster(fast=4, slow=1), Srpt())
    assert rows == [("1", "fast", 0, 10), ("2", "slow", 0, 100)]


def test_las_lets_the_job_that_has_done_less_go_on_at_the_next_periodic_round():
    rows = schedule([traced(1, 0, 1e5, told=False), traced(2, 1, 1e4, told=False)], cluster(a=1), Las())
    assert rows[0] == ("1", "a", 0, 1 + LONGEST_PAUSE)
    assert rows[-1][:2] == ("2", "a") and rows[-1][3] == rows[0][3] + 10_000


def test_the_market_gives_the_fast_device_to_the_job_that_gains_most_from_it():
    trace = [traced(1, 0, 1000, speeds=(("slow", 0.9),)), traced(2, 0, 1200, speeds=(("slow", 0.2),))]
    assert schedule(trace, cluster(fast=1, slow=0.5), Srpt())[0][:2] == ("1", "fast")
    assert schedule(trace, cluster(fast=1, slow=0.5), Market())[0][:2] == ("1", "slow")


@pytest.mark.parametrize("policy", RULES)
def test_a_job_that_is_not_resumable_is_never_stopped(policy):
    rows = schedule([traced(1, 0, 1e5, resumable=False), traced(2, 100, 50)], cluster(a=1), policy())
    assert rows == [("1", "a", 0, 100_000), ("2", "a", 100_000, 100_050)]


def test_a_new_job_gets_the_device_as_soon_as_the_running_one_has_had_its_least_time():
    rows = schedule([traced(1, 0, 9000), traced(2, 100, 50)], cluster(a=1), Srpt(), LIVE_RULES)
    assert rows[-1][2] == LIVE_RULES.resume.min_run


def test_a_higher_priority_displaces_a_job_and_a_lower_one_does_not():
    for priority, start in ((1, 100), (-1, 1000)):
        trace = [traced(1, 0, 1000), traced(2, 100, 5000 if priority > 0 else 5, priority=priority)]
        assert schedule(trace, cluster(a=1), Srpt())[-1][2] == start


def test_a_gang_stops_and_resumes_as_one():
    trace = [traced(1, 0, 1000, request=Request(nodes=2, milligpus=1000)), traced(2, 100, 50)]
    rows = schedule(trace, cluster(a=1, b=1), Srpt())
    assert [row[2:] for row in rows if row[0] == "1"] == [(0, 100)] * 2 + [(150, 1060)] * 2


@pytest.mark.parametrize("policy", [Srpt, Market])
def test_a_job_that_reports_tries_a_model_that_nothing_is_known_of_and_settles_on_the_faster(policy):
    job = replace(traced(1, 0, 50_000, told=False), speeds=(("a", 0.2), ("b", 1.0)), reports=60)
    simulation = Simulation([job], cluster(a=1, b=1), policy(), LIVE_RULES)
    while simulation.advance():
        simulation.decide()
    assert [row.node for row in simulation.result().schedule()] == ["a", "b"]
    assert {row.model: row.speed for row in simulation.core.learnt_speeds()} == pytest.approx(
        {"a": 0.2, "b": 1}, rel=0.1
    )


@pytest.mark.parametrize("policy", RULES)
@pytest.mark.parametrize(("family", "seed"), [("team", 0), ("team", 3), ("resumable", 3), ("batch", 2)])
def test_every_job_runs_and_the_core_refuses_nothing(policy, family, seed):
    topology, trace = FAMILIES[family](seed, 70)
    for each in trace[::2]:
        each.job.resumable, each.job.restart = True, 5
    simulation = Simulation(trace, topology, policy(), LIVE_RULES)
    while simulation.advance():
        simulation.decide()
    metrics = simulation.result().metrics()
    assert (metrics["jobs"], simulation.core.refused) == (len(trace), 0)
