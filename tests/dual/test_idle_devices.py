"""No backlog may keep the agents from using a device that nobody ahead wants."""

from duetto.platform.core.core import Core
from duetto.platform.core.events import Finished, NodeJoined, Submitted
from duetto.platform.core.jobs import Job, Outcome, Request
from duetto.platform.formats.topologies import load_topology
from duetto.platform.simulation.simulator import simulate
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.platform.workloads.sessions import Sessions
from duetto.policies.dual.policy import WINDOW, DualPolicy
from duetto.policies.heuristics.candidates import DEPTH
from tests.support.traces import GPU, gpu_node, known, starts

CPU = Request(millicpus=1000)


def test_jobs_that_wait_for_a_fast_gpu_do_not_hide_a_long_cpu_job():
    topology = Topology((gpu_node("fast"), gpu_node("useless", 1e-5)))
    trace = known(*[(0, 10 + n / 100, GPU) for n in range(2 * WINDOW)], (1, 1e6, CPU))
    placed = starts(trace, topology, DualPolicy())
    assert placed[str(len(trace))][1] == 1
    assert {placed[str(number)][0] for number in range(1, len(trace))} == {"fast"}


def test_a_cpu_job_never_waits_for_a_node_that_has_room_already():
    """Rough estimates make some nodes look faster than the one that spares the GPUs."""
    topology = load_topology("cloud")
    records = simulate(Sessions(jobs=1000, gangs=0.03, parts=0.1).generate(topology, 4), topology, DualPolicy()).records
    waits = [record.wait for record in records if record.job.request.kind == "cpu"]
    assert len(waits) > 100 and max(waits) == 0


def test_a_long_backlog_on_a_large_cluster_leaves_no_gpu_idle():
    core = Core(DualPolicy())
    nodes = [
        Node(model, 70, cpus=4, devices=(DeviceGroup("gpu", model, 1, speed),))
        for model, speed in (("a", 1), ("b", 0.3))
    ]
    core.step(NodeJoined(0, machine) for machine in Topology(tuple(nodes)).machines)
    core.step(Submitted(0, Job(number, GPU, 0, estimate=1000 + number)) for number in range(1, DEPTH + 400))
    assert len(core.running) == 140
    for second in range(1, 100):
        ending = min(core.running)
        core.step([Finished(1000 + second, ending, core.running[ending].attempt, Outcome.SUCCEEDED)])
        assert len(core.running) == 140
