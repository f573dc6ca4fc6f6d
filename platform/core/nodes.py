"""Nodes coming, going and being drained, and the fencing of attempts that were given up."""

from typing import Literal

from msgspec import Struct, structs

from duetto.platform.core.attempts import Attempts
from duetto.platform.core.events import Drained, Finished, NodeJoined, NodeLost, Resumed, SetAside, Stop
from duetto.platform.core.health import Health
from duetto.platform.core.jobs import Outcome
from duetto.platform.core.machines import Machine, as_told
from duetto.platform.core.state import Attempt, State
from duetto.platform.topology import Node

NodeState = Literal["up", "draining", "drained", "maintenance", "fenced", "down"]


class NodeStatus(Struct, frozen=True):
    node: Node
    state: NodeState
    reason: str
    free_millicpus: int
    free_memory: int | None  # None: not limited
    free_gpus: tuple[int, ...]  # thousandths of each
    free_fpgas: tuple[int, ...]
    free_cpu_units: tuple[int, ...]
    jobs: tuple[int, ...]
    bitstreams: tuple[str | None, ...]
    free_npus: tuple[int, ...] = ()


def status_of(machine: Machine) -> NodeStatus:
    state: NodeState = "up"
    reason = machine.drained or ""
    if not machine.present:
        state = "down"
    elif machine.drained is not None:
        state = "draining" if machine.holdings else "drained"
    elif machine.maintenance is not None:
        state, reason = "maintenance", machine.maintenance
    elif machine.stale:
        state, reason = "fenced", "attempts that were given up are being stopped"
    free = machine.free
    return NodeStatus(
        machine.node,
        state,
        reason,
        free.cpus,
        None if machine.node.memory is None else free.memory,
        tuple(free.devices.get("gpu", ())),
        tuple(free.devices.get("fpga", ())),
        tuple(free.devices.get("cpu", ())),
        tuple(machine.holdings),
        tuple(machine.bitstreams),
        tuple(free.devices.get("npu", ())),
    )


class Nodes:
    def __init__(self, state: State, attempts: Attempts) -> None:
        self._state = state
        self._cluster = state.cluster
        self._attempts = attempts
        self._fenced: dict[str, Machine] = {}
        self.reset_health()

    def reset_health(self) -> None:
        limit = self._state.rules.set_aside_after
        self._health = Health(limit) if limit else None

    def _add(self, node: Node) -> Machine:
        machine = self._cluster.add(node)
        self._state.maintenance.apply_to(machine, self._state.now)
        return machine

    def join(self, event: NodeJoined) -> None:
        node = as_told(event.node)
        machine = self._cluster.machines.get(node.name)
        if machine is None:
            machine = self._add(node)
        elif machine.node != node:
            machine = self._replace(machine, node)
        was_open = machine.open
        machine.present = event.ready
        if event.bitstreams and len(event.bitstreams) == len(machine.bitstreams):
            machine.bitstreams = list(event.bitstreams)
        machine.stale = {key for key in event.running if not self._attempts.awaited(*key, node.name)}
        self._fenced.pop(node.name, None)
        for job, attempt in sorted(machine.stale):
            self._fenced[node.name] = machine
            self._state.commands.append(Stop(job, attempt, (node.name,), Outcome.LOST))
        if machine.open != was_open:
            self._cluster.layout_changed()

    def _replace(self, former: Machine, node: Node) -> Machine:
        """The node has come back with other resources; its attempts move to its new sites."""
        runs = self._attempts.on_node(node.name)
        machine = self._add(node)
        for job in dict.fromkeys([*former.holdings, *(run.job.id for run in runs)]):
            attempt = self._state.attempt_of(job)
            run = attempt.run
            member = [share.node for share in run.shares].index(node.name)
            pool = machine.pool_of(run.job.request, run.shares[member])
            attempt.run = structs.replace(run, sites=(*run.sites[:member], pool.index, *run.sites[member + 1 :]))
            if job in former.holdings:
                self._cluster.release(run.job, former)
                self._cluster.take(run.job, pool, run.shares[member])
                self._state.running[job] = attempt.run
                if job in self._state.preemptible.get(run.job.priority, ()):
                    self._state.preemptible[run.job.priority][job] = attempt.run
        return machine

    def lose(self, event: NodeLost) -> None:
        if machine := self._cluster.machines.get(event.node):
            machine.present = False
            machine.bitstreams = [None] * len(machine.bitstreams)
            self._cluster.layout_changed()
            for run in reversed(self._attempts.on_node(event.node)):
                lost = Finished(event.time, run.job.id, run.attempt, Outcome.LOST, event.node)
                lost.detail = f"node {event.node} was lost"
                self._attempts.finish(self._state.attempt_of(run.job.id), lost)

    def drain(self, event: Drained) -> None:
        if machine := self._cluster.machines.get(event.node):
            machine.drained = event.reason
            self._cluster.layout_changed()

    def resume(self, event: Resumed) -> None:
        if machine := self._cluster.machines.get(event.node):
            machine.drained = None
            self._cluster.layout_changed()
            if self._health:
                self._health.reset(event.node)

    def stale_attempt_ended(self, event: Finished) -> None:
        for machine in list(self._fenced.values()):
            if event.node in (None, machine.name):
                machine.stale.discard((event.job, event.attempt))
                if not machine.stale:
                    del self._fenced[machine.name]
                    self._cluster.layout_changed()

    def note_result(self, attempt: Attempt, event: Finished) -> None:
        """Count a member's end for or against its node."""
        shares, job = attempt.run.shares, attempt.run.job
        if self._health is None or attempt.stopping:
            return
        failing: list[str] = []
        if event.outcome is Outcome.SUCCEEDED:
            for node in [event.node] if event.node else [share.node for share in shares]:
                failing = self._health.succeeded(node, job)
        elif (event.node or len(shares) == 1) and (event.node_fault or event.outcome is Outcome.FAILED):
            failing = self._health.failed(event.node or shares[0].node, job, self._state.now, event.node_fault)
        for node in failing:
            self._set_aside(self._cluster.machines[node], event)

    def _set_aside(self, machine: Machine, event: Finished) -> None:
        assert self._health is not None
        self._health.reset(machine.name)
        others = (each.open for each in self._cluster.machines.values() if each is not machine)
        if machine.drained is None and any(others):  # with no node left, failing jobs would silently wait instead
            reason = f"set aside after {self._state.rules.set_aside_after} jobs in a row failed there"
            if event.outcome is Outcome.SUCCEEDED:
                reason += " that succeed elsewhere"
            elif event.detail:
                reason += f"; the last: {event.detail}"
            self.drain(Drained(event.time, machine.name, reason))
            self._state.commands.append(SetAside(machine.name, reason))
