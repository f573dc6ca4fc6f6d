"""Sends the scheduler's launches, stops and acknowledgements to the workers, and brings back what they report.

The manager remembers each attempt until its result is acknowledged. Whenever it connects to a worker, it says what it
expects there. The worker stops the rest, and names those that never started. Only those are sent again.
"""

import asyncio
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import ray
from ray.exceptions import RayError

from duetto.actors.worker.attempts import LaunchedAttempt
from duetto.actors.worker.connection import WorkerConnection
from duetto.actors.worker.log_copies import LogCopies
from duetto.actors.worker.remote_relay import RemoteRelay
from duetto.actors.worker.roles import Host, assign_roles, live_hosts
from duetto.actors.worker.worker import WorkerReply
from duetto.platform.api.errors import UnavailableError
from duetto.platform.core.jobs import Outcome
from duetto.platform.errors import DuettoError
from duetto.platform.home import write_private
from duetto.platform.launch.messages import (
    AttemptResult,
    Launch,
    LimitChange,
    Member,
    NodeSettings,
    ProgressReport,
    SignalRequest,
    StopRequest,
    UsageReport,
)
from duetto.platform.launch.protocol import MemberKey
from duetto.platform.topology import Node, Topology
from duetto.platform.workflows.sampling import Sample

log = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 1.0


class WorkerListener(Protocol):
    def node_up(self, node: Node) -> None:
        """The node can run jobs, for the first time or again."""

    def node_down(self, name: str, reason: str) -> None:
        """The node takes no jobs for now. Its attempts may still be running; if it stays away, they end as lost."""

    def progressed(self, reports: list[ProgressReport]) -> None:
        """An attempt's last report comes before its result."""

    def measured(self, reports: list[UsageReport]) -> None:
        """What running attempts have used so far, on all their nodes."""

    def ended(self, results: list[AttemptResult]) -> None:
        """Each result must be acknowledged once it is stored."""


class NodeUnreachable(DuettoError):
    """The node that holds a log is away."""

    copy_start = 0
    """The offset from which the service has a copy of that log, if it has one."""


class WorkerManager:
    """Use it on one event loop. After a restart, `launch` and `stop` again all that was under way, and then `start`."""

    def __init__(
        self,
        home: Path,
        cluster_id: str,
        topology: Topology | None,
        settings: NodeSettings,
        listener: WorkerListener,
        environment: dict[str, str],
    ) -> None:
        """With no `topology`, every Ray node is used with the devices that it has. Every job gets `environment`."""
        self._connection_arguments = home, cluster_id, settings, environment
        self.cluster_id = cluster_id
        self.log_copies = LogCopies(home / "output-copies.db")
        self._topology = topology
        self._lost_after = settings.lost_after
        self._listener = listener
        self._attempts: dict[tuple[int, int], LaunchedAttempt] = {}
        self._members: dict[str, dict[MemberKey, LaunchedAttempt]] = defaultdict(dict)  # by node, in order of launch
        self._hosts: list[Host] = []
        self._connections: dict[str, WorkerConnection] = {}  # by Ray node id
        self._up: dict[str, WorkerConnection] = {}  # by node
        self._away_since: dict[str, float] = {}
        self._adopting: dict[str, set[MemberKey]] = {}
        self._logs_to_delete: dict[str, list[int]] = defaultdict(list)
        self._machines_file = home / "nodes" / "machines.json"
        self._elsewhere: set[str] = set()
        self._watching: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the nodes that can be reached are up."""
        with suppress(FileNotFoundError):
            self._elsewhere = set(json.loads(self._machines_file.read_bytes()))
        await self._discover_machines()
        self._watching = asyncio.create_task(self._watch())
        await asyncio.gather(*(connection.wait_until_connected() for connection in self._connections.values()))

    async def close(self) -> None:
        """Ends the workers. Jobs keep running."""
        if self._watching:
            self._watching.cancel()
        for connection in self._connections.values():
            connection.cancel()
        await asyncio.gather(*(connection.end_worker() for connection in self._connections.values()))
        await self.log_copies.close()

    def launch(self, launch: Launch) -> None:
        """Call only once the attempt is stored."""
        if (launch.job, launch.attempt) not in self._attempts:
            attempt = self._attempts[launch.job, launch.attempt] = LaunchedAttempt(launch)
            for rank, share in enumerate(launch.shares):
                self._members[share.node][launch.job, launch.attempt, rank] = attempt
                if connection := self._up.get(share.node):
                    connection.launch(self._member(launch, rank))

    def stop(self, stop: StopRequest) -> None:
        attempt = self._attempts.get((stop.job, stop.attempt))
        if not attempt or (stop.only_if_waiting and attempt.stop):
            return
        attempt.stop = stop
        for rank in attempt.unfinished():
            if connection := self._up.get(attempt.launch.shares[rank].node):
                connection.stop((stop.job, stop.attempt, rank), stop)

    def change_limit(self, change: LimitChange) -> None:
        if attempt := self._attempts.get((change.job, change.attempt)):
            attempt.limit = change
            for rank in attempt.unfinished():
                if connection := self._up.get(attempt.launch.shares[rank].node):
                    connection.request((change.job, change.attempt, rank), change)

    def send_signal(self, request: SignalRequest) -> None:
        """A node that is away gets each distinct signal once, when it is back."""
        if attempt := self._attempts.get((request.job, request.attempt)):
            for rank in attempt.unfinished():
                if connection := self._up.get(attempt.launch.shares[rank].node):
                    connection.request((request.job, request.attempt, rank), request)
                elif request not in attempt.unsent_signals.setdefault(rank, []):
                    attempt.unsent_signals[rank].append(request)

    def running(self, job: int, attempt: int) -> Launch | None:
        known = self._attempts.get((job, attempt))
        return known.launch if known and not known.has_ended else None

    def relay_on(self, node: str) -> RemoteRelay:
        if node not in self._up:
            raise UnavailableError(f"node {node} is out of reach")
        return RemoteRelay(self._up[node])

    def address(self, node: str) -> str:
        """It is empty for a node that is away."""
        return self._up[node].host.address if node in self._up else ""

    def acknowledge(self, job: int, attempt: int) -> None:
        """Call only once the result is stored: the nodes forget the attempt."""
        if (known := self._attempts.get((job, attempt))) and known.has_ended:
            del self._attempts[job, attempt]
            for rank, share in enumerate(known.launch.shares):
                del self._members[share.node][job, attempt, rank]
                if connection := self._up.get(share.node):
                    connection.acknowledge((job, attempt, rank))

    async def read_log(self, node: str, job: int, attempt: int, rank: int, offset: int, limit: int) -> bytes:
        """Standard output and error, merged. The service's copy is used if it has that part."""
        copy = (
            None if self._is_unfinished(job, attempt, rank) else await self.log_copies.find((job, attempt, rank), node)
        )
        if copy and offset >= copy.start:
            return copy.content[offset - copy.start :][:limit]
        try:
            content: bytes = await self._up[node].call("read_log", (job, attempt, rank), offset, limit)
        except (KeyError, RayError, TimeoutError) as error:
            unreachable = NodeUnreachable(f"the log of job {job} is on node {node}, which is out of reach")
            unreachable.copy_start = copy.start if copy else 0
            raise unreachable from error
        return content

    async def delete_logs(self, node: str, jobs: Iterable[int]) -> None:
        """If the node is away, this happens when it is back."""
        if jobs := list(jobs):
            await self.log_copies.delete(jobs)
        self._logs_to_delete[node] += jobs
        if connection := self._up.get(node):
            jobs = self._logs_to_delete.pop(node)
            try:
                await connection.call("delete_logs", jobs)
            except (RayError, TimeoutError):
                self._logs_to_delete[node] += jobs

    async def counters(self) -> dict[str, list[Sample]]:
        """How busy the shared resources are, on each node that is up and answers."""
        connections = list(set(self._up.values()))
        replies = await asyncio.gather(
            *(connection.call("counters", seconds=5) for connection in connections), return_exceptions=True
        )
        answered = [
            (connection, reply)
            for connection, reply in zip(connections, replies, strict=True)
            if isinstance(reply, list)
        ]
        return {node.name: samples for connection, samples in answered for node in connection.nodes}

    async def expected_on(self, nodes: list[Node]) -> list[MemberKey]:
        # A worker stops and forgets what is not expected. That is safe only once the loss is stored.
        while any(key[2] in attempt.given_up for node in nodes for key, attempt in self._members[node.name].items()):
            await asyncio.sleep(0.05)
        for node in nodes:
            self._adopting[node.name] = set(self._members[node.name])
        return [key for node in nodes for key in self._members[node.name]]

    def connected(self, connection: WorkerConnection, never_started: list[MemberKey]) -> None:
        unsent = set(never_started)
        self._up.update((node.name, connection) for node in connection.nodes)
        for node in connection.nodes:
            self._away_since.pop(node.name, None)
            members, expected = self._members[node.name], self._adopting.pop(node.name)
            for key in expected - members.keys():
                connection.acknowledge(key)
            for key, attempt in members.items():
                if key[2] not in attempt.results:
                    if key in unsent or key not in expected:
                        connection.launch(self._member(attempt.launch, key[2]))
                    if attempt.stop:
                        connection.stop(key, attempt.stop)
                    for request in filter(None, [attempt.limit, *attempt.unsent_signals.pop(key[2], ())]):
                        connection.request(key, request)
        for node in connection.nodes:
            self._listener.node_up(node)

    def disconnected(self, connection: WorkerConnection) -> None:
        for node in connection.nodes:
            self._adopting.pop(node.name, None)
            if self._up.get(node.name) is connection:
                del self._up[node.name]
                self._listener.node_down(node.name, connection.problem)

    def reported(self, reply: WorkerReply) -> None:
        reports = []
        for (job, number, rank), report in reply.progress.items():
            if (attempt := self._attempts.get((job, number))) and not attempt.has_ended:
                attempt.progress[rank] = report.done
                if rank == min(attempt.progress):  # The lowest rank that reports counts for the gang.
                    reports.append(report)
        if reports:
            self._listener.progressed(reports)
        for key, copy in reply.logs.items():
            if attempt := self._attempts.get(key[:2]):
                self.log_copies.add(key, attempt.launch.shares[key[2]].node, copy)
        self._note_usage(reply.usage)
        self._note_results(reply.results)

    def _note_usage(self, usage: Mapping[MemberKey, UsageReport]) -> None:
        measured = {}
        for (job, number, rank), report in usage.items():
            if (attempt := self._attempts.get((job, number))) and not attempt.has_ended:
                attempt.usage[rank] = report
                measured[job, number] = attempt
        if measured:
            self._listener.measured([attempt.total_usage() for attempt in measured.values()])

    def _note_results(self, results: dict[MemberKey, AttemptResult]) -> None:
        ended = []
        for (job, number, rank), result in results.items():
            attempt = self._attempts.get((job, number))
            if not attempt or rank in attempt.results:
                continue
            attempt.results[rank] = result
            if attempt.has_ended:
                ended.append(attempt.result())
            elif stop := attempt.stop_after(rank):
                self.stop(stop)
        if ended:
            self._listener.ended(ended)

    def _is_unfinished(self, job: int, attempt: int, rank: int) -> bool:
        return (job, attempt) in self._attempts and rank not in self._attempts[job, attempt].results

    def _member(self, launch: Launch, rank: int) -> Member:
        first = launch.shares[0].node
        return Member(launch, rank, self.address(first) or first)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_DISCOVERY_SECONDS)
            try:
                await self._discover_machines()
                self._give_up_on_absent_nodes()
                for node in self._logs_to_delete.keys() & self._up.keys():
                    await self.delete_logs(node, [])
            except Exception:
                log.exception("could not check on the nodes")

    async def _discover_machines(self) -> None:
        own_id = ray.get_runtime_context().get_node_id()
        hosts = live_hosts(await asyncio.to_thread(ray.nodes), own_id, self._hosts)
        if hosts == self._hosts:
            return
        roles = assign_roles(hosts, self._topology, self._elsewhere)
        remote = {
            node.name
            for host in hosts
            if not host.is_own and host.node_id in roles
            for node in roles[host.node_id].declared
        }
        if not remote <= self._elsewhere:
            self._remember_machines(self._elsewhere | remote)
        for node_id, connection in list(self._connections.items()):
            if roles.get(node_id) != connection.role:
                connection.cancel()
                connection.problem = (
                    "a declared node's machine joined" if node_id in roles else "it left the Ray cluster"
                )
                self.disconnected(self._connections.pop(node_id))
                for node in connection.nodes:
                    if node.emulated and node.name in remote:
                        self._give_up(node.name, "its node was emulated, and the real machine joined")
        for host in hosts:
            if host.node_id in roles and host.node_id not in self._connections:
                self._connections[host.node_id] = WorkerConnection(
                    self, host, roles[host.node_id], *self._connection_arguments
                )
        self._hosts = hosts

    def _remember_machines(self, names: set[str]) -> None:
        """After a restart, a machine that has yet to rejoin must be waited for, not emulated."""
        self._machines_file.parent.mkdir(0o700, exist_ok=True)
        write_private(self._machines_file, json.dumps(sorted(names)).encode())
        self._elsewhere = names

    def _give_up_on_absent_nodes(self) -> None:
        now = time.monotonic()
        for node in self._members.keys() - self._up.keys() - self._adopting.keys():
            if now - self._away_since.setdefault(node, now) >= self._lost_after:
                self._give_up(node, f"node {node} was out of reach for {self._lost_after:g} s")

    def _give_up(self, node: str, reason: str) -> None:
        lost = {}
        for key, attempt in self._members[node].items():
            if key[2] not in attempt.results:
                attempt.given_up += (key[2],)
                lost[key] = AttemptResult(key[0], key[1], Outcome.LOST, reason=reason)
        self._note_results(lost)
