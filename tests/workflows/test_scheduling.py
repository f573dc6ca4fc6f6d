"""The service's own scheduler, store and workflow runner, with a clock and workers that the tests control."""

import asyncio
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from duetto.actors.scheduler.loop import SchedulerLoop
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.actors.workflows.calls import WorkflowCalls
from duetto.platform.api.access import Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.core.core import Core
from duetto.platform.core.jobs import Outcome
from duetto.platform.core.reasons import Reason
from duetto.platform.core.rules import NO_RULES, FairShare, Quota, Rules
from duetto.platform.formats.documents import as_plain_data
from duetto.platform.formats.topologies import as_topology
from duetto.platform.launch.messages import AttemptResult
from duetto.platform.store.store import Store
from duetto.platform.topology import DeviceGroup, Node, SharedResource, Topology
from duetto.policies.heuristics.planner import Planner
from duetto.policies.workflows.heft import Heft
from duetto.workflows import Task, Variant, Workflow, simulate


def node(name, cpus, gpus=0, speed=1.0):
    """Its bus slows nothing, so that its tasks take exactly their estimates in a simulation too."""
    devices = (DeviceGroup("gpu", "g", gpus),) if gpus else ()
    return Node(name, cpus=cpus, speed=speed, devices=devices, shared=(SharedResource("bus", "memory", slowdown=1),))


def task(name, cpu=None, gpu=None, **options):
    """A command is the seconds that it runs for."""
    variants = {kind: seconds for kind, seconds in (("cpu", cpu), ("gpu", gpu)) if seconds}
    return Task(name, **options, **{k: v if isinstance(v, Variant) else timed(v) for k, v in variants.items()})


def timed(seconds, **options):
    return Variant((str(seconds),), seconds, **options)


class Cluster:
    def __init__(self, folder, nodes, rules=NO_RULES):
        self.folder, self.nodes, self.rules = folder, {each.name: each for each in nodes}, rules
        self.now, self.running, self.history, self.errors = 0.0, {}, [], []

    async def __aenter__(self):
        self.loop = SchedulerLoop(self.errors.append)
        self.scheduler = Scheduler(Store(self.folder / "queue.db"), Core(Planner(), self.rules), self, lambda: self.now)
        self.loop.attach(self.scheduler)
        self.scheduler.recover()
        self.calls = WorkflowCalls(self.loop, self, None)
        for each in self.nodes.values():
            self.loop.node_up(each)
        await self.calls.start()
        await self.settle()
        return self

    async def __aexit__(self, *_):
        self.calls.close()
        self.scheduler.pause()
        await asyncio.sleep(0)
        assert not self.errors
        self.scheduler.store.close()

    def launch(self, launch):
        if launch.job not in self.running:
            share = launch.shares[0]
            speed = 1 if share.gpus else self.nodes[share.node].speed
            seconds = int(launch.command[0]) if launch.command[0].isdigit() else 1
            self.running[launch.job] = self.now + seconds / speed, launch
            self.history.append((dict(launch.variables)[b"DUETTO_JOB_NAME"].decode(), self.now, launch))

    def stop(self, stop): ...

    def acknowledge(self, job, attempt): ...

    async def counters(self):
        return {}

    async def settle(self):
        """Waits until every running workflow is in memory, and the scheduler has decided."""
        self.loop.settle()
        while any(it.id not in self.calls._runner._loaded for it in self.calls.records.running()):
            await asyncio.sleep(0.002)
        self.loop.settle()

    async def submit(self, tasks, policy="eft", user="ann"):
        request = wpb.SubmitWorkflowRequest(document=json.dumps(as_plain_data(Workflow(tuple(tasks)))), policy=policy)
        number = (await self.calls.submit_workflow(Caller(user), request)).id
        await self.settle()
        return number

    async def advance(self, outcome=Outcome.SUCCEEDED):
        self.now = min(end for end, _ in self.running.values())
        ended = [self.running.pop(job)[1] for job, (end, _) in list(self.running.items()) if end <= self.now]
        self.loop.ended([AttemptResult(launch.job, launch.attempt, outcome) for launch in ended])
        await self.settle()

    async def finish(self):
        while self.running:
            await self.advance()
        while self.calls.records.running():
            await asyncio.sleep(0.002)
        return {name: start for name, start, _ in self.history}

    def job(self, workflow, name):
        return next(job for job, each in self.calls.records.open_jobs(workflow).items() if each == name)


def scenario(test):
    """Runs a coroutine as a test."""

    def run(tmp_path):
        asyncio.run(asyncio.wait_for(test(tmp_path), 120))

    return run


@pytest.mark.parametrize("policy", ["heft", "eft", "paragon", "critical-path"])
@pytest.mark.parametrize("seed", range(2))
def test_live_and_simulated_schedules_agree_when_tasks_contend_for_cpus_and_gpus(tmp_path, policy, seed):
    random, nodes, tasks = np.random.default_rng(seed), (node("a", 4, 2), node("b", 2, 1, speed=2)), []
    for number in range(24):
        on_cpus = timed(int(random.integers(4, 99)), cpus=int(random.choice([1, 1, 2])))
        shape = [{}, {"cpus": 2}, {"count": 2}, {"nodes": 2}][number % 4]
        on_gpus = timed(int(random.integers(4, 40)), **shape)
        after = tuple(str(parent) for parent in range(number) if random.random() < 0.06)
        tasks.append(
            task(
                str(number),
                on_cpus if number % 5 else None,
                on_gpus if number % 3 or not number % 5 else None,
                after=after,
            )
        )

    async def live():
        async with Cluster(tmp_path, nodes) as cluster:
            await cluster.submit(tasks, policy)
            await cluster.finish()
            return {
                name: (
                    start,
                    {share.node: (launch.request.millicpus // 1000, list(share.gpus)) for share in launch.shares},
                )
                for name, start, launch in cluster.history
            }

    simulated = simulate(Workflow(tuple(tasks)), Topology(nodes), policy)["tasks"]
    assert asyncio.run(live()) == {
        run["id"]: (
            run["start"],
            {name: (len(it["cpus"]), it.get("gpus", [])) for name, it in run["allocation"].items()},
        )
        for run in simulated
    }
    ends = {run["id"]: run["end"] for run in simulated}
    ready = {each.name: max((ends[parent] for parent in each.parents), default=0) for each in tasks}
    assert {run["kind"] for run in simulated if run["start"] > ready[run["id"]]} == {"cpu", "gpu"}


@scenario
async def test_a_task_waits_for_a_gpu_only_if_the_job_on_it_ends_soon_enough(folder):
    for seconds, start in ((5, 5), (500, 0)):
        (folder / str(seconds)).mkdir()
        async with Cluster(folder / str(seconds), [node("a", 2, 1)]) as cluster:
            spec = pb.JobSpec(command=[b"%d" % seconds], estimate=seconds, resources=pb.Resources(gpus=1))
            cluster.scheduler.submit("bob", [spec], pb.Context())
            await cluster.settle()
            workflow = await cluster.submit([task("t", cpu=40, gpu=1)])
            if start:
                why = cluster.scheduler.core.why(cluster.job(workflow, "t"))
                assert (why.reason, why.expected_start) == (Reason.RESOURCES, 5)
                assert why.detail.endswith("may also run it with 1 CPU")
            assert (await cluster.finish())["t"] == start


@scenario
async def test_users_share_the_cluster_fairly(folder):
    async with Cluster(folder, [node("a", 1)], Rules(fair_share=FairShare())) as cluster:
        await cluster.submit([task(f"ann-{n}", 100) for n in range(6)], user="ann")
        await cluster.submit([task(f"bob-{n}", 100) for n in range(6)], user="bob")
        users = [name[:3] for name in await cluster.finish()]
        assert 2 <= users[:6].count("bob") <= 4


@pytest.mark.parametrize("policy", ["heft", "eft", "symphony"])
def test_a_quota_holds_and_a_variant_that_it_forbids_is_left_out(tmp_path, policy):
    async def run():
        async with Cluster(tmp_path, [node("a", 4, 2)], Rules(quotas={"ann": Quota(cpus=2, gpus=0)})) as cluster:
            await cluster.submit([task(str(n), cpu=10, gpu=1) for n in range(4)], policy)
            return sorted((await cluster.finish()).values())

    assert asyncio.run(run()) == [0, 0, 10, 10]


@scenario
async def test_a_retry_may_take_another_variant(folder):
    async with Cluster(folder, [node("a", 1, 1), node("b", 1)]) as cluster:
        await cluster.submit([task("t", cpu=40, gpu=1, retries=1), task("next", 1, after="t")], "heft")
        cluster.scheduler.drain("a", "")
        await cluster.advance(Outcome.FAILED)
        cluster.now += 5
        await cluster.settle()
        await cluster.finish()
        assert [(launch.command, launch.attempt) for *_, launch in cluster.history] == [
            ((b"1",), 1),
            ((b"40",), 2),
            ((b"1",), 1),
        ]


@scenario
async def test_a_held_task_does_not_block_those_planned_behind_it(folder):
    async with Cluster(folder, [node("a", 1)]) as cluster:
        workflow = await cluster.submit([task("first", 30), task("held", 20), task("last", 10)], "heft")
        cluster.scheduler.hold(held := cluster.job(workflow, "held"), True)
        await cluster.advance()
        cluster.scheduler.hold(held, False)
        assert await cluster.finish() == {"first": 0, "last": 30, "held": 40}


@scenario
async def test_a_restart_keeps_the_variant_that_runs_and_a_new_node_is_used(folder):
    cluster = Cluster(folder, [node("a", 2, 1)])
    async with cluster:
        await cluster.submit([task("gpu", gpu=200), task("either", cpu=50, gpu=40), task("waits", 60, after="either")])
    async with cluster:
        assert [run.job.request.kind for run in cluster.scheduler.core.running.values()] == ["gpu", "cpu"]
        cluster.nodes["b"] = node("b", 1, speed=4)
        cluster.loop.node_up(cluster.nodes["b"])
        await cluster.advance()
        while len(cluster.history) < 3:
            await asyncio.sleep(0.01)
        assert await cluster.finish() == {"gpu": 0, "either": 0, "waits": 50}
        assert cluster.history[-1][2].shares[0].node == "b"


@scenario
async def test_a_failed_workflow_of_the_first_release_resumes(folder):
    release = Path(__file__).parents[1] / "releases/0.1.0"
    shutil.copy(release / "home/queue.db", folder)
    cluster = Cluster(folder, as_topology(release / "topology.yaml").machines)
    cluster.now = max(time.time(), json.loads((release / "expected.json").read_text())["workflows"][1]["ended"] + 60)
    async with cluster:
        assert cluster.calls.records.get(2).state == "failed"
        await cluster.calls.resume_workflow(Caller("root", admin=True), wpb.WorkflowId(id=2))
        await cluster.settle()
        await cluster.finish()
        assert [(it.state, it.succeeded) for it in cluster.calls.records.after(0)] == [("succeeded", 2)] * 3


def test_eft_takes_over_from_a_policy_that_raises(tmp_path, monkeypatch, caplog):
    async def run():
        async with Cluster(tmp_path, [node("a", 1)]) as cluster:
            await cluster.submit([task("t", 1)], "heft")
            while not cluster.running:
                await asyncio.sleep(0.01)
            return await cluster.finish()

    monkeypatch.setattr(Heft, "choose", lambda self: 1 / 0)
    assert asyncio.run(run()) == {"t": 0}
    assert "eft takes over" in caplog.text
