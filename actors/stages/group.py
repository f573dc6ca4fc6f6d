"""The stages of one pipeline or mix: leasing their devices, loading their code, and replacing those that die."""

import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import cloudpickle

from duetto.actors.stages.dispatcher import Dispatcher
from duetto.actors.stages.leases import Lease, QueueClient, StageConnection, StillQueuedError
from duetto.actors.stages.routes import StageHandle, StageRoute
from duetto.actors.stages.sockets import DISCONNECTED
from duetto.actors.stages.stage import SegmentKey
from duetto.platform.errors import DuettoError
from duetto.platform.topology import DeviceGroup
from duetto.policies.inference.programs import Step, error_summary

_REPLACEMENT_SECONDS = 10.0  # If a dead stage's device is not back by then, the work goes on without it.
_SLOW_POLL_SECONDS = 1.0


class StageGroup:
    """The group is thread-safe. `timeout` is the number of seconds to wait in the queue for each device.

    `on_change` is called, on a thread of the group's own, when a device has been lost or has come back.
    """

    def __init__(self, queue: QueueClient, name: str, timeout: float, hosts: Sequence[str] = ()) -> None:
        self._queue, self._name, self._timeout, self._hosts = queue, name, timeout, hosts
        self._changed = threading.Condition()
        self._replacing: set[StageHandle] = set()
        self._replacement_jobs: set[int] = set()
        self._closed = False
        self.handles: list[StageHandle] = []
        self.dispatcher = Dispatcher(self._stage_died)
        self.on_change: Callable[[], None] = lambda: None

    def lease(self, groups: Sequence[DeviceGroup]) -> None:
        """Lease every device of the groups, or none of them."""
        leases: list[Lease] = []
        try:
            for group in groups:
                leases.extend(Lease(self._queue, group, self._name, self._hosts) for _ in range(group.count))
            started = [StageHandle(lease.group, lease.connect(self._timeout)) for lease in leases]
        except BaseException:
            self._queue.cancel([lease.job for lease in leases])
            raise
        with self._changed:
            for stage in started:
                self._add(stage)

    def counts(self) -> Counter[str]:
        return Counter(stage.group.model for stage in self.handles)

    def load(self, routes: Sequence[StageRoute]) -> None:
        """Give every stage the segments that these routes need of it."""
        wanted: dict[StageHandle, dict[SegmentKey, Sequence[Step]]] = {}
        for segment in (segment for route in routes for segment in route):
            for stage in segment.stages:
                wanted.setdefault(stage, {})[segment.key] = segment.steps
        with self._changed:
            for _ in range(2):
                self._changed.wait_for(lambda: self._replacing.isdisjoint(wanted))
                if self._load_missing({stage: segments for stage, segments in wanted.items() if not stage.lost}):
                    return
        raise DuettoError("a stage died twice while it was loading its code")

    def unload_except(self, routes: Sequence[StageRoute]) -> None:
        """Drop the segments that neither these routes nor any started request needs."""
        with self._changed:
            routes = [*routes, *self.dispatcher.routes_in_use()]
            needed = {(stage, segment.key) for route in routes for segment in route for stage in segment.stages}
            for stage in self.handles:
                if unwanted := [key for key in stage.segments if (stage, key) not in needed]:
                    stage.segments = {key: steps for key, steps in stage.segments.items() if key not in unwanted}
                    with suppress(*DISCONNECTED):
                        stage.connection.code.send(({}, unwanted))
                        stage.connection.code.receive()

    def close(self) -> None:
        """Give the devices back. Requests that have not finished fail."""
        self._closed = True
        self.dispatcher.close()
        for stage in self.handles:
            stage.connection.disconnect()
        with self._changed:
            waiting = list(self._replacement_jobs)
        if waiting:
            self._queue.cancel(waiting)

    def _add(self, stage: StageHandle) -> None:
        self.handles = [*self.handles, stage]
        self._attach(stage)

    def _attach(self, stage: StageHandle) -> None:
        if stage.connection.tasks.is_local:
            _allow_cpus(stage.connection.device.cpus)
        self.dispatcher.attach(stage)

    def _load_missing(self, wanted: Mapping[StageHandle, Mapping[SegmentKey, Sequence[Step]]]) -> bool:
        """The stages load side by side. Return whether all of them lived through it."""
        new = {stage: {key: wanted[stage][key] for key in wanted[stage] - stage.segments.keys()} for stage in wanted}
        messages = {stage: (_pickled(segments), ()) for stage, segments in new.items() if segments}
        for stage, message in messages.items():
            with suppress(*DISCONNECTED):
                stage.connection.code.send(message)
        causes, lived = [], True
        for stage in messages:
            try:
                cause, _ = stage.connection.code.receive()
            except DISCONNECTED:
                self._stage_died(stage, stage.connection)
                lived = False
                continue
            if cause:
                causes.append(cause)
            else:
                stage.segments |= new[stage]
        if causes:
            raise DuettoError(f"a stage could not load its code: {causes[0]}")
        return lived

    def _stage_died(self, stage: StageHandle, connection: StageConnection) -> None:
        connection.disconnect()
        with self._changed:
            if connection is stage.connection and not (stage in self._replacing or stage.lost or self._closed):
                self._replacing.add(stage)
                threading.Thread(target=self._replace, args=(stage,), name="duetto-replacement", daemon=True).start()

    def _replace(self, stage: StageHandle) -> None:
        """Lease the device again. If that takes long, report it as lost, and as a new stage once it does come."""
        try:
            with self._changed:
                self._require_open()
                lease = Lease(self._queue, stage.group, self._name, self._hosts)
                self._replacement_jobs.add(lease.job)
            try:
                self._resume(stage, lease.connect(min(self._timeout, _REPLACEMENT_SECONDS)))
            except StillQueuedError:
                self._give_up(stage)
                returned = StageHandle(stage.group, lease.connect(math.inf, _SLOW_POLL_SECONDS))
                with self._changed:
                    self._require_open()
                    self._add(returned)
                self.on_change()
            self._replacement_jobs.discard(lease.job)
        except (DuettoError, ValueError, *DISCONNECTED):  # gRPC raises ValueError once the client has been closed.
            self._give_up(stage)

    def _resume(self, stage: StageHandle, connection: StageConnection) -> None:
        with self._changed:
            try:
                self._require_open()
                connection.code.send((_pickled(stage.segments), ()))
                if cause := connection.code.receive()[0]:
                    raise DuettoError(cause)
            except BaseException:
                connection.disconnect()
                raise
            stage.connection = connection
            self._attach(stage)
            self._replacing.remove(stage)
            self._changed.notify_all()

    def _give_up(self, stage: StageHandle) -> None:
        with self._changed:
            was_lost, stage.lost = stage.lost, True
            self.handles = [each for each in self.handles if each is not stage]
            self._replacing.discard(stage)
            self._changed.notify_all()
        if not (was_lost or self._closed):
            self.on_change()

    def _require_open(self) -> None:
        if self._closed:
            raise DuettoError("the stages have been closed")


def _allow_cpus(cpus: Sequence[int]) -> None:
    """An owner that is itself a pinned job may also run on the cores that it leases.

    It can then prepare a stage's next task on the core that this stage has just left idle.
    """
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread may have ended.
            os.sched_setaffinity(int(thread.name), os.sched_getaffinity(int(thread.name)) | set(cpus))


def _pickled(segments: Mapping[SegmentKey, Sequence[Step]]) -> dict[SegmentKey, bytes]:
    pickled = {}
    for key, steps in segments.items():
        try:
            pickled[key] = cloudpickle.dumps(steps)
        except Exception as error:
            names = steps[0].name if len(steps) == 1 else f"a step from {steps[0].name} to {steps[-1].name}"
            raise DuettoError(f"{names} cannot be sent to a stage: {error_summary(error)}") from error
    return pickled
