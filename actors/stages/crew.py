"""A stage actor on each leased device, and the passage of items through them."""

import sys
import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from duetto.actors.stages import hatches, leases
from duetto.actors.stages.leases import Lease, LeaseError, Queue
from duetto.actors.stages.stage import ItemError, Key, Parcel, StageActor
from duetto.platform.errors import DuettoError
from duetto.platform.topology import DeviceGroup
from duetto.policies.pipelines.packing import Packed, pack, unpack
from duetto.policies.pipelines.programs import Step, described
from duetto.policies.pipelines.trays import Trays

_STAGE_DIED = (RayError, ConnectionError, EOFError)
_RETRIES = 2
_REPLACEMENT_SECONDS = 10.0  # that a lost device may stay in the queue before the work goes on without it


class DeviceLostError(DuettoError):
    """A stage died and its device could not be leased again. The item was not done, and needs another route."""


@dataclass(eq=False)
class Member:
    """One device and its actor. Both are replaced if the actor dies."""

    group: DeviceGroup
    lease: Lease
    actor: Any
    hatch: str | None  # if this process can reach it
    steps: dict[Key, Step] = field(default_factory=dict)
    gone: bool = False

    def emulates(self, keys: Sequence[Key]) -> bool:
        return not all(self.lease.unit.runs(self.steps[key]) for key in keys)


class Hop(NamedTuple):
    member: Member
    keys: Sequence[Key]
    pace: float  # the least time to take: the profile's if the hop is emulated, otherwise 0


class Delivery(NamedTuple):
    value: Any
    seconds: tuple[float, ...]  # of each hop


class Crew:
    """Threads may share it."""

    def __init__(self, queue: Queue, name: str, patience: float, hosts: Sequence[str] = ()) -> None:
        self._queue, self._name, self._patience, self._hosts = queue, name, patience, hosts
        self._lock = threading.RLock()
        self._ray = ExitStack()
        self._ray.enter_context(leases.SharedRay.joined(queue))
        self._trays = Trays()
        self.members: list[Member] = []

    def hire(self, groups: Sequence[DeviceGroup]) -> None:
        """Lease every device of the groups, or none."""
        wanted = [group for group in groups for _ in range(group.count)]
        with self._lock:
            started = self._start(wanted, self._patience)
            self.members += [Member(group, *each) for group, each in zip(wanted, started, strict=True)]

    def counts(self) -> Counter[str]:
        return Counter(member.group.model for member in self.members)

    def of(self, model: str) -> list[Member]:
        return [member for member in self.members if member.group.model == model]

    def load(self, steps: Mapping[Member, Mapping[Key, Step]], *, exactly: bool) -> None:
        """Give members their steps. With `exactly`, they drop all others, which no item on its way may need."""
        with self._lock:
            calls = []
            for member in self.members:
                wanted = steps.get(member, {})
                new = {key: step for key, step in wanted.items() if key not in member.steps}
                unwanted = member.steps.keys() - wanted.keys() if exactly else set()
                if new or unwanted:
                    calls.append(member.actor.load.remote(_packed(new), unwanted))
                    member.steps = {key: step for key, step in (member.steps | new).items() if key not in unwanted}
            try:
                _check_loaded(calls)
            except RayError:
                self._repair()

    def unload(self, keys: Collection[Key]) -> None:
        with self._lock:
            kept = {each: {key: each.steps[key] for key in each.steps.keys() - set(keys)} for each in self.members}
            self.load(kept, exactly=True)

    def carry(self, route: Sequence[Hop], item: Any) -> Delivery:
        """The item's result, exactly once: if a stage is lost, the item starts again from its input."""
        try:
            packed = pack(item)
        except Exception as error:
            raise ItemError(f"it cannot be sent to a stage: {described(error)}") from error
        with suppress(*_STAGE_DIED):
            return self._send(route, packed)
        # One at a time, so that an item that kills its stage does not take the blame or the others with it.
        with self._lock:
            for _ in range(_RETRIES):
                self._repair()
                with suppress(*_STAGE_DIED):
                    return self._send(route, packed)
            self._repair()
        raise ItemError(f"a stage died each of the {_RETRIES + 1} times that it was tried")

    def close(self) -> None:
        members, self.members = self.members, []
        for member in members:
            member.gone = True
            ray.kill(member.actor)  # which ends its holder
        self._trays.close()
        self._ray.close()

    def _send(self, route: Sequence[Hop], packed: Packed) -> Delivery:
        """The item's data goes from stage to stage, and never back through this process."""
        if lost := next((hop.member for hop in route if hop.member.gone), None):
            raise DeviceLostError(f"a {lost.group.model} was lost, and the queue has no other")
        addresses = [hop.member.hatch for hop in route if hop.member.hatch]
        if len(addresses) == len(route):
            result = self._through_hatches(route, addresses, packed)
        else:
            passed: Any = Parcel(packed)
            for member, keys, pace in route:
                passed = member.actor.run.remote(keys, pace, passed)
            result = ray.get(passed)
        if result.error:
            raise result.error
        return Delivery(unpack(result.packed), result.seconds)

    def _through_hatches(self, route: Sequence[Hop], addresses: Sequence[str], packed: Packed) -> Parcel:
        with self._trays.borrowed() as tray:
            tray.put(packed)
            parcel = Parcel()
            for address, (_, keys, pace) in zip(addresses, route, strict=True):
                parcel = Parcel(*hatches.hand_over(address, tray, (keys, pace, parcel)))
                if parcel.error:
                    return parcel
            return parcel._replace(packed=tray.take())

    def _start(self, groups: Sequence[DeviceGroup], patience: float) -> list[tuple[Lease, Any, str | None]]:
        jobs: list[int] = []
        started: list[tuple[Lease, Any]] = []
        try:
            for group in groups:
                jobs.append(leases.request(self._queue, group, self._name, self._hosts))
            for job, group in zip(jobs, groups, strict=True):
                lease = leases.granted(self._queue, job, group, patience)
                actor = ray.remote(StageActor).options(
                    num_cpus=0,
                    scheduling_strategy=NodeAffinitySchedulingStrategy(lease.ray_node, soft=False),
                    allow_out_of_order_execution=True,  # an item that is still upstream must not hold up the rest
                )
                started.append((lease, actor.remote(lease.unit, lease.offer, sys.path)))
            addresses = ray.get([actor.hatch.remote() for _, actor in started])
        except BaseException as error:
            self._queue.cancel(jobs)
            if isinstance(error, RayError):
                raise LeaseError(f"a stage did not start: {described(error)}") from error
            raise
        return [
            (lease, actor, address if hatches.is_near(address) else None)
            for (lease, actor), address in zip(started, addresses, strict=True)
        ]

    def _repair(self) -> None:
        for member in self.members:
            with suppress(RayError):
                ray.get(member.actor.hatch.remote())
                continue
            try:
                [(lease, actor, hatch)] = self._start([member.group], min(self._patience, _REPLACEMENT_SECONDS))
                _check_loaded([actor.load.remote(_packed(member.steps), ())])
                member.lease, member.actor, member.hatch = lease, actor, hatch  # only now may items come
            except (DuettoError, RayError):
                member.gone = True  # a new actor that failed ends with its last handle
        self.members = [member for member in self.members if not member.gone]


def _packed(steps: Mapping[Key, Step]) -> dict[Key, bytes]:
    packed = {}
    for key, step in steps.items():
        try:
            packed[key] = cloudpickle.dumps(step)
        except Exception as error:
            raise DuettoError(f"{step.name} cannot be sent to a stage: {described(error)}") from error
    return packed


def _check_loaded(calls: list[Any]) -> None:
    if cause := next(filter(None, ray.get(calls)), None):
        raise DuettoError(f"a stage could not load its code: {cause}")
