import pytest

from duetto.platform.errors import InputError
from duetto.platform.formats.topologies import load_topology
from duetto.platform.simulation.simulator import simulate
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.platform.workloads.sessions import Sessions
from duetto.platform.workloads.varied import FAMILIES
from duetto.policies.heuristics.greedy import Fifo

GPUS = Topology((Node("node", 4, cpus=32, devices=(DeviceGroup("gpu", "v100", 8),)),))


def test_the_seed_decides_the_jobs():
    workload = Sessions(jobs=50)
    assert workload.generate(GPUS, 1) == workload.generate(GPUS, 1) != workload.generate(GPUS, 2)


def test_the_load_and_the_mean_run_time_are_those_asked_for():
    trace = Sessions(jobs=5000, load=0.5, runtime="1h", kinds={"gpu": 1}).generate(GPUS, 0)
    work = sum(each.runtime * each.job.request.milligpus / 1000 for each in trace)
    assert work / 32 / trace[-1].job.submitted == pytest.approx(0.5, rel=0.05)
    assert sum(each.runtime for each in trace) / 5000 == pytest.approx(3600, rel=0.01)


@pytest.mark.parametrize("topology", ["cloud", "embedded"])
@pytest.mark.parametrize("told", ["exact", "noisy", "limits", "nothing"])
def test_every_job_fits_the_cluster_and_every_kind_of_device_has_some(topology, told):
    topology = load_topology(topology)
    trace = Sessions(jobs=300, told=told, gangs=0.2, parts=0.2, crashes=0.1).generate(topology, 3)
    assert simulate(trace, topology, Fifo()).metrics()["jobs"] == 300
    assert {each.job.request.kind for each in trace} == {"cpu", "gpu", "fpga"}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("jobs", [1, 2, 40])
def test_random_clusters_can_run_their_jobs(family, jobs):
    for seed in range(8):
        topology, trace = FAMILIES[family](seed, jobs)
        assert simulate(trace, topology, Fifo()).metrics()["jobs"] == len(trace) >= jobs


@pytest.mark.parametrize(
    ("habits", "message"),
    [({"load": 0}, "at load"), ({"told": "lies"}, "at told"), ({"kinds": {"fpga": 1}}, "no such device")],
)
def test_a_mistake_is_named(habits, message):
    with pytest.raises(InputError, match=message):
        Sessions(**habits).generate(GPUS, 0)
