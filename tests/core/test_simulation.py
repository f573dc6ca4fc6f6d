"""The simulator's world and figures."""

import pytest

from duetto.platform.core.jobs import JobState
from duetto.platform.core.policy import Policy, Proposal
from duetto.platform.core.rules import Ageing, Quota, Rules
from duetto.platform.errors import DuettoError
from duetto.platform.simulation.simulator import Simulation, simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.policies.heuristics.greedy import Fifo
from tests.core.rig import job, node


def traced(number, runtime, submitted=0.0, **fields):
    return TraceJob(job(number, submitted, **fields), runtime, f"j{number}")


def run(trace, *nodes, **rules):
    return simulate(trace, Topology(nodes), Fifo(), Rules(**rules))


def test_figures_of_a_schedule_worked_by_hand():
    gpu = {"kind": "gpu", "model": "v100", "count": 2, "speed": 2, "price": 36}
    trace = [traced(1, 100, gpus=2), traced(2, 2, 10, gpus=1, speeds=(("v100", 1.0),)), traced(3, 1, gpus=9)]
    result = run(trace, node(devices=[gpu], hidden_speed=0.5))
    assert list(result.schedule()) == [("j1", "n", 0, 100), ("j2", "n", 100, 104)]
    assert result.skipped == [("j3", "the job asks for 9 GPUs, but no node has more than 2 of one model")]
    assert result.metrics() == pytest.approx(
        {
            "jobs": 2,
            "skipped": 1,
            "mean_jct": 97,
            "p99_jct": 100,
            "max_wait": 90,
            "mean_bounded_slowdown": (1 + 9.4) / 2,
            "mean_fee": (2 + 0.04) / 2,
            "stops_per_job": 0,
            "utilization": 204 / 208,
            "fallbacks": 0,
        }
    )


def test_an_empty_trace_has_figures_of_zero():
    assert not any(run([], node()).metrics().values())


def test_a_run_is_cut_at_its_limit_and_succeeds_exactly_there():
    records = run([traced(1, 10, limit=10), traced(2, 11, limit=10)], node()).records
    assert [(record.state, record.end) for record in records] == [(JobState.SUCCEEDED, 10), (JobState.TIMED_OUT, 10)]


def test_a_gang_goes_at_its_slowest_members_pace():
    result = run([traced(1, 10, nodes=2)], node("a"), node("b", hidden_speed=0.25))
    assert list(result.schedule()) == [("j1", "a", 0, 40), ("j1", "b", 0, 40)]


def test_a_bitstream_is_paid_for_only_when_it_changes():
    trace = [traced(n, 10, fpgas=1, bitstream=name) for n, name in enumerate("xxy", 1)]
    result = run(trace, node(devices=[{"kind": "fpga", "model": "u280", "reconfiguration": 3}]))
    assert [record.end for record in result.records] == [13, 23, 36]


def test_a_preempted_job_has_a_row_for_each_run():
    trace = [traced(1, 100, preemptible=True), traced(2, 5, 30, priority=1)]
    result = run(trace, node(cpus=1), preemption=True)
    assert list(result.schedule()) == [("j1", "n", 0, 30), ("j1", "n", 35, 135), ("j2", "n", 30, 35)]
    assert result.records[0].wait == 5
    assert run(trace, node(cpus=1)).records[1].start == 100


def test_jobs_that_wait_for_a_quota_do_not_keep_the_clock_ticking():
    trace = [traced(1, 1e7, user="ann"), *(traced(n, 1, user="ann", estimate=1) for n in range(2, 22))]
    rules = Rules(ageing=Ageing(), quotas={"ann": Quota(cpus=1)})
    simulation, instants = Simulation(trace, Topology((node(),)), Fifo(), rules), 0
    while simulation.advance():
        simulation.decide()
        instants += 1
    assert len(simulation.ended) == 21 and instants < 100


def test_arrays_and_dependencies():
    trace = [traced(1, 10, tasks=3, throttle=2), traced(5, 1, 50, after=[1]), traced(6, 1, after=[(1, "failure")])]
    result = run(trace, node())
    assert {record.id: record.end for record in result.records} == {"j1_0": 10, "j1_1": 10, "j1_2": 20, "j5": 51}
    assert result.skipped == [("j6", "it depends on the failure of job 1, which succeeded")]


def test_stepping_from_outside_gives_what_the_policy_would():
    trace = [traced(n, 7 * n % 23 + 1, n // 3, cpus=n % 4 + 1, priority=n % 2) for n in range(1, 40)]
    simulation = Simulation(trace, Topology((node(hidden_speed=0.5),)), Fifo())
    while simulation.advance():
        for view in simulation.tiers():
            assert {site.node.hidden_speed for site in view.sites} == {1}
            for waiting in list(view.waiting.by_arrival()):
                if sites := view.place(waiting):
                    assert simulation.start(Proposal(waiting, sites)) is None
    assert simulation.result() == run(trace, node(hidden_speed=0.5))


def test_a_policy_that_leaves_a_job_waiting_for_ever_is_reported():
    class Idle(Policy):
        def propose(self, view):
            return ()

    with pytest.raises(DuettoError, match="job j1: it would fit now"):
        simulate([traced(1, 1)], Topology((node(),)), Idle())
