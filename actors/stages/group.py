"""The stage actors of one pipeline or mix: starting them, replacing dead ones, and sending items through them."""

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

from duetto.actors.stages import leases, sockets
from duetto.actors.stages.actor import ItemError, StageActor, StaleRouteError, StepKey
from duetto.actors.stages.leases import LeaseError, QueueClient
from duetto.actors.stages.shared_buffers import SharedBufferPool
from duetto.platform.errors import DuettoError
from duetto.platform.topology import DeviceGroup
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.programs import Step, error_summary
from duetto.policies.inference.serialisation import Serialised, deserialise, serialise

_STAGE_DIED = (RayError, ConnectionError, EOFError)
_RETRIES = 2
_REPLACEMENT_TIMEOUT = 10.0  # After waiting this many seconds for a lost device, the work goes on without it.


@dataclass(eq=False)
class StageHandle:
    """The caller's record of one leased device and its actor. Both are replaced if the actor dies."""

    group: DeviceGroup
    device: LocalDevice
    actor: Any
    address: str | None = None  # It is None if this process cannot reach the stage's socket.
    steps: dict[StepKey, Step] = field(default_factory=dict)
    lost: bool = False

    def emulates(self, keys: Sequence[StepKey]) -> bool:
        return not all(self.device.runs(self.steps[key]) for key in keys)


class StageCall(NamedTuple):
    """One part of an item's route. An emulated stage takes at least `min_seconds`, which is the profile's time."""

    stage: StageHandle
    keys: Sequence[StepKey]
    min_seconds: float


class StageGroup:
    """The group is thread-safe. `timeout` is the number of seconds to wait in the queue for each device."""

    def __init__(self, queue: QueueClient, name: str, timeout: float, hosts: Sequence[str] = ()) -> None:
        self._queue, self._name, self._timeout, self._hosts = queue, name, timeout, hosts
        self._lock = threading.RLock()
        self._ray = ExitStack()
        self._ray.enter_context(leases.SharedRayConnection.joined(queue))
        self._buffers = SharedBufferPool()
        self.handles: list[StageHandle] = []

    def lease(self, groups: Sequence[DeviceGroup]) -> None:
        """Lease every device of the groups, or none of them."""
        with self._lock:
            self.handles += self._start([group for group in groups for _ in range(group.count)], self._timeout)

    def counts(self) -> Counter[str]:
        return Counter(stage.group.model for stage in self.handles)

    def load(self, steps: Mapping[StageHandle, Mapping[StepKey, Step]], unload: Collection[StepKey] = ()) -> None:
        """Give each stage its steps. The steps in `unload` are dropped from all the other stages."""
        with self._lock:
            calls, causes, died = [], [], False
            for stage in self.handles:
                wanted = steps.get(stage, {})
                new = {key: step for key, step in wanted.items() if key not in stage.steps}
                unwanted = (stage.steps.keys() & unload) - wanted.keys()
                if new or unwanted:
                    calls.append((stage, new, stage.actor.load.remote(_pickled(new), unwanted)))
                    stage.steps = {key: step for key, step in stage.steps.items() if key not in unwanted}
            for stage, new, call in calls:
                try:
                    if cause := ray.get(call):
                        causes.append(cause)
                        continue
                except RayError:
                    died = True  # The replacement will be given the new steps too.
                stage.steps = stage.steps | new
            if died:
                self._replace_dead_stages()
            if causes:
                raise DuettoError(f"a stage could not load its code: {causes[0]}")

    def run(self, route: Sequence[StageCall], item: Any) -> tuple[Any, list[float]]:
        """Return the item's result and the seconds that each stage took. If a stage dies, the item starts again."""
        try:
            serialised = serialise(item)
        except Exception as error:
            raise ItemError(f"it cannot be sent to a stage: {error_summary(error)}") from error
        with suppress(*_STAGE_DIED):
            return self._send(route, serialised)
        # Items are retried one at a time, so that an item that kills its stage does not make the others fail too.
        with self._lock:
            for _ in range(_RETRIES):
                self._replace_dead_stages()
                with suppress(*_STAGE_DIED):
                    return self._send(route, serialised)
            self._replace_dead_stages()
        raise ItemError(f"a stage died each of the {_RETRIES + 1} times that it was tried")

    def close(self) -> None:
        handles, self.handles = self.handles, []
        for stage in handles:
            stage.lost = True
            ray.kill(stage.actor)  # This also ends its lease job.
        self._buffers.close()
        self._ray.close()

    def _send(self, route: Sequence[StageCall], item: Serialised) -> tuple[Any, list[float]]:
        """The item's data goes from stage to stage, and never back through this process."""
        if lost := next((call.stage for call in route if call.stage.lost), None):
            raise StaleRouteError(f"a {lost.group.model} was lost, and the queue has no other")
        output: Any = item
        seconds = []
        addresses = [call.stage.address for call in route if call.stage.address]
        if len(addresses) == len(route):
            with self._buffers.borrow() as buffer:
                buffer.write(item)
                for address, call in zip(addresses, route, strict=True):
                    error, taken = sockets.call_stage(address, buffer, (call.keys, call.min_seconds))
                    seconds.append(taken)
                    if error:
                        break
                output = error or buffer.read()
        else:
            for stage, keys, min_seconds in route:
                output, taken = stage.actor.run.options(num_returns=2).remote(keys, min_seconds, output)
                seconds.append(taken)
            output, *seconds = ray.get([output, *seconds])
        if isinstance(output, DuettoError):
            raise output
        return deserialise(output), seconds

    def _start(self, groups: Sequence[DeviceGroup], timeout: float) -> list[StageHandle]:
        jobs, started = [], []
        try:
            for group in groups:
                jobs.append(leases.request(self._queue, group, self._name, self._hosts))
            for job, group in zip(jobs, groups, strict=True):
                device, details, ray_node = leases.wait_for(self._queue, job, group, timeout)
                actor = ray.remote(StageActor).options(
                    num_cpus=0,
                    scheduling_strategy=NodeAffinitySchedulingStrategy(ray_node, soft=False),
                    allow_out_of_order_execution=True,  # An item that is still upstream must not hold up the rest.
                )
                started.append(StageHandle(group, device, actor.remote(device, details, sys.path)))
            for stage in started:
                address = ray.get(stage.actor.address.remote())
                stage.address = address if sockets.is_reachable(address) else None
        except BaseException as error:
            self._queue.cancel(jobs)
            if isinstance(error, RayError):
                raise LeaseError(f"a stage did not start: {error_summary(error)}") from error
            raise
        return started

    def _replace_dead_stages(self) -> None:
        for stage in self.handles:
            with suppress(RayError):
                ray.get(stage.actor.address.remote())
                continue
            stage.lost = not self._replace(stage)
        self.handles = [stage for stage in self.handles if not stage.lost]

    def _replace(self, stage: StageHandle) -> bool:
        with suppress(DuettoError, RayError), ExitStack() as on_failure:
            [new] = self._start([stage.group], min(self._timeout, _REPLACEMENT_TIMEOUT))
            on_failure.callback(ray.kill, new.actor)
            if not ray.get(new.actor.load.remote(_pickled(stage.steps), ())):
                on_failure.pop_all()
                stage.device, stage.actor, stage.address = new.device, new.actor, new.address
                return True
        return False


def _pickled(steps: Mapping[StepKey, Step]) -> dict[StepKey, bytes]:
    pickled = {}
    for key, step in steps.items():
        try:
            pickled[key] = cloudpickle.dumps(step)
        except Exception as error:
            raise DuettoError(f"{step.name} cannot be sent to a stage: {error_summary(error)}") from error
    return pickled
