"""The worker manager on a real Ray cluster of two nodes, with a test in the scheduler's place."""

import asyncio
import functools
import os
import signal
import sys
import time
import uuid

import psutil
import pytest

from duetto.actors import ray_start
from duetto.actors.ray_node import NAME_LABEL
from duetto.actors.worker import worker
from duetto.actors.worker.manager import NodeUnreachable, WorkerManager
from duetto.actors.worker.roles import assign_roles, live_hosts
from duetto.platform.core.jobs import Outcome, Request, Share
from duetto.platform.devices.discovery import Inventory
from duetto.platform.devices.gpus import Card, Gpu
from duetto.platform.devices.sysfs import find_processors
from duetto.platform.launch.messages import Launch, NodeSettings, StopRequest
from duetto.platform.topology import DeviceGroup, Node, Topology

TOPOLOGY = Topology((Node("a"), Node("b"), Node("ghost", devices=(DeviceGroup("fpga", "u280", 99),))))
GPU = Gpu(Card(0, "GPU-real", "v100"), "GPU-real", "v100")
UNTIL_TOLD = "echo $$ >>runs; while [ ! -e go ]; do sleep 0.02; done; exit 7"


class Scheduler:
    def __init__(self, folder):
        self.folder, self.cluster_id = folder, uuid.uuid4().hex

    async def start(self, *underway, **settings):
        self.nodes, self.results = {}, {}
        self.workers = WorkerManager(
            self.folder, self.cluster_id, TOPOLOGY, NodeSettings(**settings), self, {"SHARED": "yes"}
        )
        for launch in underway:
            self.workers.launch(launch)
        await self.workers.start()
        await self.until(lambda: len(self.nodes) == 3)

    def node_up(self, node):
        self.nodes[node.name] = node

    def node_down(self, name, reason):
        del self.nodes[name]

    def ended(self, results):
        for result in results:
            assert result.job not in self.results
            self.results[result.job] = result
            self.workers.acknowledge(result.job, result.attempt)

    def order(self, job, script, *nodes):
        shares = tuple(Share(node, "cpu") for node in nodes)
        command = (b"sh", b"-c", script.encode())
        return Launch(job, 1, Request(nodes=len(nodes)), shares, command, bytes(self.folder), dict(os.environb))

    def launch(self, *arguments):
        self.workers.launch(launch := self.order(*arguments))
        return launch

    async def until(self, condition):
        deadline = time.monotonic() + 120
        while not (value := condition()):
            assert time.monotonic() < deadline
            await asyncio.sleep(0.02)
        return value

    async def result(self, job):
        return await self.until(lambda: self.results.get(job))

    async def log(self, node, job, rank=0):
        return (await self.workers.read_log(node, job, 1, rank, 0, 1 << 20)).decode()

    async def runs(self):
        path = self.folder / "runs"
        return await self.until(lambda: path.exists() and [int(pid) for pid in path.read_text().split()])


@pytest.fixture(scope="module")
def second():
    with ray_start.head(name="a", cpus=1) as head:
        yield head.add_node("b")


def on_a_loop(test):
    @functools.wraps(test)
    def run(scheduler, **fixtures):
        async def session():
            try:
                await test(scheduler, **fixtures)
            finally:
                (scheduler.folder / "go").touch()
                await scheduler.workers.close()

        asyncio.run(session())

    return run


@pytest.fixture
def scheduler(second, tmp_path):
    return Scheduler(tmp_path)


def worker_of(node):
    return next(child for child in psutil.Process(node.pids()["raylet"]).children() if "Worker" in child.cmdline()[0])


@on_a_loop
async def test_jobs_and_gangs_run_on_real_and_emulated_nodes(scheduler):
    await scheduler.start()
    assert {name: node.emulated for name, node in scheduler.nodes.items()} == {"a": False, "b": False, "ghost": True}
    assert scheduler.nodes["ghost"].devices[0].emulated
    for job, node in enumerate(scheduler.nodes):
        scheduler.launch(job, 'echo $DUETTO_NODE $SHARED; test -n "$RAY_ADDRESS"', node)
        assert (await scheduler.result(job)).exit_code == 0
        assert await scheduler.log(node, job) == f"{node} yes\n"
        await scheduler.workers.delete_logs(node, [job])
        assert await scheduler.log(node, job) == ""

    member = (
        "if [ $RANK = 0 ]; then echo $$ >runs; exec sleep 600; fi; while [ ! -s runs ]; do sleep 0.02; done; exit 3"
    )
    scheduler.launch(5, member, "a", "b")
    result = await scheduler.result(5)
    assert (result.outcome, result.exit_code, result.reason) == (Outcome.FAILED, 3, "rank 1 on b: exit status 3")
    assert not psutil.pid_exists(*await scheduler.runs())

    (scheduler.folder / "sum.py").write_text(
        "import torch, torch.distributed as group\n"
        "group.init_process_group('gloo')\n"
        "total = torch.tensor([group.get_rank() + 20])\n"
        "group.all_reduce(total)\n"
        "print('rank', group.get_rank(), 'sum', total.item())\n"
        "group.destroy_process_group()\n"
    )
    scheduler.launch(6, f"GLOO_SOCKET_IFNAME=lo {sys.executable} -m torch.distributed.run sum.py", "b", "a")
    assert (await scheduler.result(6)).outcome is Outcome.SUCCEEDED, await scheduler.log("b", 6)
    assert "rank 0 sum 41" in await scheduler.log("b", 6)
    assert "rank 1 sum 41" in await scheduler.log("a", 6, rank=1)


@on_a_loop
async def test_a_job_outlives_its_worker_and_its_scheduler(scheduler, second):
    await scheduler.start()
    launch = scheduler.launch(1, UNTIL_TOLD, "b")
    await scheduler.runs()
    worker_of(second).kill()
    await scheduler.until(lambda: "b" not in scheduler.nodes)
    scheduler.launch(2, "touch cancelled-but-ran", "b")
    scheduler.workers.stop(StopRequest(2, 1))
    assert not (await scheduler.result(2)).ran

    await scheduler.workers.close()
    await scheduler.start(launch, scheduler.order(3, "touch go", "a"))
    assert (await scheduler.result(1)).exit_code == 7
    assert len(await scheduler.runs()) == 1
    assert not (scheduler.folder / "cancelled-but-ran").exists()


@on_a_loop
async def test_an_attempt_on_an_absent_node_is_lost_then_stopped(scheduler, second):
    await scheduler.start(lost_after=0.1)
    scheduler.launch(1, UNTIL_TOLD, "b")
    (pid,) = await scheduler.runs()
    actor, raylet = worker_of(second), second.pids()["raylet"]
    os.kill(raylet, signal.SIGSTOP)  # so that no new worker can be made
    try:
        actor.kill()
        assert (await scheduler.result(1)).outcome is Outcome.LOST
        with pytest.raises(NodeUnreachable, match="node b"):
            await scheduler.log("b", 1)
        assert psutil.pid_exists(pid)
    finally:
        os.kill(raylet, signal.SIGCONT)
    await scheduler.until(lambda: "b" in scheduler.nodes)
    assert not psutil.pid_exists(pid)


def ray_node(node_id, host, cpus=4, **labels):
    place = {"NodeID": node_id, "NodeManagerHostname": host, "NodeManagerAddress": "127.0.0.1"}
    return {**place, "Alive": True, "Labels": labels, "Resources": {"CPU": cpus}}


def roles_by_name(nodes, topology, elsewhere=()):
    roles = assign_roles(live_hosts(nodes, "own"), topology, elsewhere).values()
    return {role.name: ([node.name for node in role.declared], role.discover) for role in roles}


def test_declared_nodes_are_matched_by_host_name_or_label():
    nodes = [
        ray_node("own", "head"),
        ray_node("1", "a.example.org"),
        ray_node("2", "pod", **{NAME_LABEL: "b"}),
        ray_node("3", "stranger"),
        ray_node("4", "pod", **{NAME_LABEL: "joined"}),
    ]
    others = {"a.example.org": (["a"], False), "b": (["b"], False), "joined": ([], True)}
    assert roles_by_name(nodes, TOPOLOGY) == {"head": (["ghost"], False), **others}
    assert roles_by_name(nodes, TOPOLOGY, elsewhere={"ghost"}) == {"head": ([], False), **others}


def test_without_a_topology_every_node_with_cpus_is_used_under_a_name_of_its_own():
    nodes = [ray_node("own", "box"), ray_node("abcdef12", "box"), ray_node("2", "idle-head", cpus=0)]
    assert roles_by_name(nodes, None) == {"box": ([], True), "box-abcdef": ([], True)}


@pytest.mark.parametrize(("reserved", "offered"), [([], 0), (["0"], 1)])
def test_on_a_shared_cluster_only_the_gpus_reserved_from_ray_are_offered(tmp_path, monkeypatch, reserved, offered):
    """Half of one GPU rounds down to none, and Ray hides no GPU from an actor that has none."""
    monkeypatch.setattr(worker, "take_inventory", lambda: Inventory(find_processors(), (GPU,), gpus_installed=1))
    monkeypatch.setattr(worker.ray, "get_gpu_ids", lambda: reserved)
    monkeypatch.setattr(worker.ray_start, "job_environment", lambda run_as: {})
    actor = worker.Worker(tmp_path, "spool")
    _, (node,) = asyncio.run(actor.open(worker.Role("a", discover=True), NodeSettings(ray_share=0.5), {}))
    actor._spool.close()
    assert sum(group.count for group in node.devices if group.kind == "gpu") == offered
