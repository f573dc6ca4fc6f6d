"""Random histories under every policy and every mix of rules. The rig checks the invariants at each step."""

import math
import random
from contextlib import suppress

import pytest
from msgspec import structs

from duetto.config import compose
from duetto.platform.core import events as ev
from duetto.platform.core.jobs import Dependency, Outcome
from duetto.platform.core.policy import Policy, Proposal, StopProposal
from duetto.platform.core.reasons import Reason
from duetto.platform.errors import InputError
from duetto.policies.heuristics.backfilling import Easy, Saf
from duetto.policies.heuristics.fragmentation import Fgd
from duetto.policies.heuristics.greedy import Fifo, Sjf
from duetto.policies.heuristics.planner import Planner
from duetto.policies.loading import build_policy
from duetto.policies.priced.policy import Priced
from tests.core.rig import GIB, Rig, node
from tests.core.rig import job as new_job

FPGAS = {"kind": "fpga", "model": "u280", "count": 2, "reconfiguration": 3}
NPUS = {"kind": "npu", "model": "edge", "count": 2}
NODES = [
    node("a", cpus=8, gpus=4, gpu_memory=16 * GIB, memory=32 * GIB, rack="r0", labels={"disk": "ssd"}),
    node("b", cpus=6, gpus=2, model="k80", speed=0.3, gpu_memory=12 * GIB, rack="r0", devices=[FPGAS]),
    node("c", cpus=4, gpus=2, rack="r1", devices=[{"kind": "gpu", "model": "k80", "count": 2}]),
    node("d", cpus=2, memory=8 * GIB, devices=[FPGAS, {"kind": "cpu", "model": "big", "count": 2}, NPUS]),
]
SHAPES = [
    *({"cpus": cpus} for cpus in (0.5, 1, 1, 4, 8)),
    *({"gpus": gpus} for gpus in (0.25, 0.6, 1, 2, 4)),
    {"gpus": 0.2, "gpu_memory": 10 * GIB},
    {"gpus": 1, "gpu_memory": 14 * GIB, "memory": 20 * GIB},
    {"gpus": 1, "models": ("k80",), "cpus": 3},
    {"gpus": 1, "speeds": (("k80", 0.0),)},
    {"gpus": 2, "nodes": 2},
    {"gpus": 0.5, "nodes": 3},
    {"cpus": 2, "nodes": 4},
    {"gpus": 1, "fpgas": 1, "bitstream": "x"},
    {"fpgas": 1, "bitstream": "x"},
    {"fpgas": 2, "bitstream": "y"},
    {"cpu_units": 1},
    {"labels": (("disk", "ssd"),)},
    {"hosts": ("c", "d")},
    {"npus": 1},
    {"gpus": 1, "excluded_hosts": ("a",)},
    {"exclusive": True},
    {"gpus": 1, "exclusive": True, "nodes": 2},
]
RULES = {
    "ageing": {"least": 5, "stretch": 1, "most": 80},
    "fair_share": {"half_life": 100},
    "quotas": {"team": {"users": ["ann", "bo"], "gpus": 3, "borrow": {"gpus": 2}}, "cy": {"cpus": 8}},
    "preemption": True,
    "resume": {"min_run": 4},
    "set_aside_after": 3,
    "lanes": {"depth": 3, "short": 30},
    "maintenance": {
        "early": {"start": 40, "duration": 30, "nodes": "a,c"},
        "overlapping": {"start": 60, "end": 90, "nodes": ["a"]},
        "everything": {"start": 130, "duration": 10},
    },
}
RULES["resume"]["most_renewals"] = 2
BY_MODEL = {
    "team": {"users": ["ann", "bo"], "gpus": 5, "gpu_models": {"v100": 2}, "borrow": {"gpu_models": {"v100": 2}}},
    "di": {"gpu_models": {"k80": 0}},
}


class Reckless(Policy):
    """Proposes any job that it has ever seen, anywhere, with nonsense for ranks; now and then, something that fits."""

    def __init__(self):
        self.rng, self.seen = random.Random(0), []

    def rank(self, job, view):
        self.seen.append(job)
        return self.rng.choice([0, -1, float("nan"), float("inf"), self.rng.random()])

    def propose(self, view):
        rng = self.rng
        for job in rng.choices(self.seen, k=4 * bool(self.seen)) + list(view.waiting.by_rank())[:6]:
            sites = tuple(rng.randint(-1, len(view.sites)) for _ in range(job.request.nodes + (rng.random() < 0.1)))
            yield Proposal(job, rng.choice([sites, sites, sites, (), None, ("a",), (0.5,)]), rng.randint(-2, 5))
            fitting = view.fits(job).nonzero()[0].tolist()
            if len(fitting) >= job.request.nodes and (rng.random() < 0.5 or not view.running):
                yield Proposal(job, tuple(rng.sample(fitting, job.request.nodes)), rng.randint(0, 3))

    def wake_at(self, view):
        return view.now + 50


class Restless(Reckless):
    """Also proposes to stop and move jobs: those that it is offered, any others, and nonsense."""

    stops_jobs = True

    def propose(self, view):
        rng = self.rng
        for _ in range(4):
            offered = [*view.movable(), *view.displaceable()]
            jobs = [view.running[each].job for each in view.movable()] + list(view.waiting.by_rank())[:4]
            job = rng.choice(jobs or self.seen or [None])
            usable = view.speeds(job).nonzero()[0].tolist() if job else []
            if job is None or len(usable) < job.request.nodes:
                continue
            sites = tuple(rng.sample(usable, job.request.nodes))
            names = {view.sites[site].node.name for site in sites}
            there = [each for each, run in view.running.items() if names & {share.node for share in run.shares}]
            stops = tuple(each for each in offered if each in there or each == job.id)
            yield StopProposal(job, sites, rng.choice([stops] * 5 + [tuple(there), (), None, ([],), ("a", 1.5)]))
        # Like the shipped policies, it leaves a job to the core once room is kept for it.
        promised = {each.job.id for each in view.reservations() if each.start is None}
        yield from (proposal for proposal in super().propose(view) if proposal.job.id not in promised)


def market():
    return build_policy(compose("simulate", policy="market")["policy"])


def dual():
    return build_policy({"_target_": "duetto.policies.dual.policy.DualPolicy"})


def submit(rig, rng, shapes, resumable):
    known = list(rig.records)
    on = rng.choice(["success", "failure", "any", "any", "start", "start"])
    fields = dict(
        rng.choice(shapes),
        user=rng.choice(["ann", "bo", "cy", "di"] if len(shapes) > 1 else ["ann"]),
        program=rng.choice("ppq"),
        priority=rng.choice([0, 0, 0, 1, -1] if len(shapes) > 1 else [0] * 20 + [1]),
        limit=rng.choice([None, 10, 60]),
        estimate=rng.choice([None, 0, 5, 20]),
        retries=rng.choice([0, 2]),
        retry_delay=rng.choice([0, 4]),
        preemptible=rng.random() < 0.6,
        resumable=resumable and rng.random() < 0.8,
        held=rng.random() < 0.05,
        after=[(each, on) for each in rng.choices(known, k=rng.randint(1, 2))] if known and rng.random() < 0.15 else [],
    )
    fields.update(
        name=rng.choice("xy"), singleton=rng.random() < 0.08, renewable=fields["resumable"] and rng.random() < 0.5
    )
    if rng.random() < 0.08:
        fields["earliest_start"] = rig.now + rng.choice([-5, 3, 40])
    if rng.random() < 0.2:
        fields.update(tasks=rng.randint(1, 9), throttle=rng.choice([0, 1, 3]))
        arrays = [record.job for record in rig.records.values() if record.job.tasks >= fields["tasks"]][-3:]
        for other in rng.choices(arrays, k=rng.choice([0, 1, 1, 2])) if arrays else ():
            fields["after"].append((other.id, "task", rng.randint(0, other.tasks - fields["tasks"])))
    try:
        rig.submit(decide=rng.random() < 0.5, **fields)
    except InputError as error:
        assert "quota" in str(error) or "does not exist" in str(error)


def end_one(rig, rng):
    if underway := [record for record in rig.records.values() if record.run]:
        record = rng.choice(underway)
        outcome = rng.choice([Outcome.SUCCEEDED] * 5 + [Outcome.FAILED, Outcome.LOST, Outcome.TIMED_OUT])
        if record.recalled and record.job.id not in rig.core.running:
            outcome = Outcome.RETURNED
        member = rng.choice([None, *rig.where(record.job.id)])
        if record.stopping and (record.stopping is not Outcome.STOPPED or rng.random() < 0.8):
            outcome = record.stopping
        killed = outcome is Outcome.STOPPED and rng.random() < 0.2
        rig.finish(record.job.id, outcome, node=member, node_fault=outcome is Outcome.LOST, killed=killed)


def disturb(rig, rng):
    number, each = rng.randint(1, rig.last_id + 1), rng.choice(NODES)
    rig.send(
        rng.choice(
            [
                ev.Cancelled(rig.now, number),
                ev.Held(rig.now, number),
                ev.Released(rig.now, number),
                ev.Reprioritised(rig.now, number, rng.randint(-1, 2)),
                ev.Finished(rig.now - 5, number, rng.choice([0, 99]), Outcome.FAILED),
                rng.choice([ev.NodeLost, ev.Drained, ev.Resumed, ev.Resumed])(rig.now, each.name),
                ev.NodeJoined(rig.now, each, ready=rng.random() < 0.8),
            ]
        )
    )


def change_job(rig, rng, shapes):
    number = rng.randint(max(rig.last_id - 25, 1), rig.last_id + 1)
    record = rig.records.get(number)
    if record and record.ended and not record.job.tasks:
        array = rig.records.get(record.job.array)
        if not (array and (array.ended or array.cancelled)):
            with suppress(InputError):  # the quotas may have changed
                rig.reopen(number)
    elif rng.random() < 0.3:
        rig.send(ev.PutBack(rig.now, rng.choice([number, *rig.running()])))
    else:
        earlier = [each for each in rig.records if each < number]
        changes = [
            {"limit": rng.choice([None, 5, 100])},
            {"limit": 20, "name": rng.choice("xy"), "priority": rng.randint(-1, 1)},
            {"request": new_job(0, **rng.choice(shapes)).request},
            {"earliest_start": rng.choice([None, rig.now + 10])},
            {"singleton": rng.random() < 0.5},
            {"after": tuple(Dependency(each, rng.choice(["any", "start"])) for each in earlier[-rng.randint(1, 2) :])},
        ]
        fields = rng.choice(changes)
        if "request" in fields:
            fields = structs.asdict(fields["request"])
        before = rig.core.job(number)
        try:
            rig.change(number, **fields)
        except InputError:
            assert rig.core.job(number) == before


def change_rule(rig, rng):
    name = rng.choice([*RULES, "quotas", "maintenance"])
    choices = [RULES[name], {"quotas": {}, "maintenance": {}, "resume": RULES["resume"], "preemption": False}.get(name)]
    if name == "quotas":
        choices.append(BY_MODEL)
    elif name == "maintenance":
        choices[0] = {"soon": {"start": rig.now + rng.choice([0, 8, 30]), "duration": 20, "nodes": rng.choice("abcd")}}
    rig.change_rules(**{name: rng.choice(choices)})


def play(policy, seed, steps=150, resumable=False):
    rng = random.Random(seed)
    rules = {name: rule for name, rule in RULES.items() if rng.random() < 0.6}
    rig = Rig(*NODES, policy=policy, **rules | ({"quotas": BY_MODEL} if seed % 3 == 1 else {}))
    shapes = SHAPES if seed % 4 else [{"gpus": 2}]  # a uniform backlog is what prefetch queues are for
    for _ in range(steps):
        draw = rng.random()
        if draw < 0.4:
            submit(rig, rng, shapes, resumable)
        elif resumable and draw < 0.48 and rig.running():
            rig.report(rng.choice(rig.running()), rng.choice([rng.random(), rng.random(), 1e-300, 1, -1, math.nan]))
        elif draw < 0.7:
            end_one(rig, rng)
        elif draw < 0.8:
            disturb(rig, rng)
        elif draw < 0.87 and seed % 5:
            change_job(rig, rng, shapes)
        elif draw < 0.89 and seed % 5:
            change_rule(rig, rng)
        elif draw < 0.98:
            rig.send()
            rig.wait(rng.choice([1, 5, 30]))
            assert rig.core.why(rng.randint(1, rig.last_id + 1)).detail
        else:
            rig.send()
            rig.restart()

    rig.send(*(event for each in NODES for event in (ev.NodeJoined(rig.now, each), ev.Resumed(rig.now, each.name))))
    if seed % 5:
        rig.change_rules(quotas={})  # a job may have been accepted under other quotas than the latest
    rig.send(*(ev.Released(rig.now, number) for number in range(1, rig.last_id + 1)))
    for _ in range(600):
        if all(record.ended for record in rig.records.values()):
            break
        end_one(rig, rng)
        if not rig.core.running:
            rig.send(*(ev.Resumed(rig.now, name) for name in list(rig.drained)))
            rig.wait(10)
    waiting = {number: rig.core.why(number) for number, record in rig.records.items() if not record.ended}
    assert not waiting, "every job ends"
    assert rig.core.pending == 0 and not any(number in rig.core for number in range(rig.last_id + 2))
    assert all(status.free_millicpus == status.node.cpus * 1000 and not status.jobs for status in rig.core.nodes())
    assert not rig.core.view.reservations()
    assert rig.core.why(1).reason is Reason.NOT_WAITING
    return rig


@pytest.mark.parametrize("seed", range(16))
def test_a_reckless_policy_cannot_break_a_rule(seed):
    play(Reckless, seed)


@pytest.mark.parametrize("seed", range(16))
def test_a_policy_that_stops_jobs_at_random_cannot_break_a_rule(seed):
    log = play(Restless, seed, resumable=True).log
    assert any(isinstance(command, ev.Stop) and command.outcome is Outcome.STOPPED for command in log)


@pytest.mark.parametrize("seed", range(200, 204))
def test_a_shipped_policy_that_stops_jobs_finishes_every_job(seed):
    assert play(market, seed, resumable=True).core.refused == 0


@pytest.mark.parametrize("seed", range(100, 103))
@pytest.mark.parametrize("policy", [Fifo, Sjf, Planner, Priced, Easy, Saf, Fgd, dual])
def test_shipped_policies_finish_every_job_and_are_never_refused(policy, seed):
    assert play(policy, seed).core.refused == 0


@pytest.mark.parametrize("policy", [Fifo, Planner, Easy, Saf])
def test_a_policy_that_sees_only_part_of_the_backlog_does_too(policy):
    assert play(lambda: policy(depth=2), 7).core.refused == 0


def test_the_same_history_gives_the_same_commands():
    assert play(Planner, 1).log == play(Planner, 1).log
