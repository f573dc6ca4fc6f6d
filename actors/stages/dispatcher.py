"""Giving each free stage the most urgent request that it can run, and interrupting a stage for a more urgent one."""

import copy
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from duetto.actors.stages.errors import ItemError
from duetto.actors.stages.leases import StageConnection
from duetto.actors.stages.request_queues import Deliver, Hop, QueuedRequest, RequestQueue
from duetto.actors.stages.routes import StageHandle, StageRoute
from duetto.actors.stages.shared_buffers import SharedBufferPool
from duetto.actors.stages.sockets import DISCONNECTED
from duetto.platform.errors import DuettoError
from duetto.policies.colocation.live_estimates import Activity
from duetto.policies.colocation.ordering import Allowance, Urgency, interrupts
from duetto.policies.inference.programs import error_summary
from duetto.policies.inference.serialisation import Serialised, deserialise, serialise

_MAX_DEATHS = 3  # A request fails when this many stages have died while running it.
_STARTED_PER_STAGE = 2  # This bounds the memory that one queue's intermediate values take.
_REVIEW_SECONDS = 0.05  # Urgencies change with time, so they are compared at least this often while requests wait.


class UnknownQueueError(DuettoError):
    """The network has been removed, or the stages have been closed."""


class _Task(NamedTuple):
    queue: RequestQueue
    request: QueuedRequest
    hop: Hop
    urgency: Urgency


@dataclass(eq=False)
class _LiveStage:
    connection: StageConnection
    tasks: deque[_Task] = field(default_factory=deque)  # The first is running. A second one interrupts it.
    busy_since: float = 0.0


class Dispatcher:
    """It is thread-safe. Stages hold no queue, so an interrupted request can go on at any stage that has its code."""

    def __init__(self, on_death: Callable[[StageHandle, StageConnection], None]) -> None:
        self._on_death = on_death
        self._progress = threading.Condition()
        self._queues: dict[str, RequestQueue] = {}
        self._stages: dict[StageHandle, _LiveStage] = {}
        self._buffers = SharedBufferPool()
        self._ended: list[tuple[RequestQueue, QueuedRequest, DuettoError | None]] = []
        self._review_at, self._review_sooner = math.inf, threading.Event()
        self._closed = False
        threading.Thread(target=self._review_periodically, name="duetto-dispatcher", daemon=True).start()

    def attach(self, stage: StageHandle) -> None:
        with self._changing():
            self._stages[stage] = live = _LiveStage(stage.connection)
        threading.Thread(target=self._read_replies, args=(stage, live), name="duetto-replies", daemon=True).start()

    def open_queue(self, name: str) -> None:
        with self._changing() as now:
            self._queues[name] = RequestQueue(now)

    def close_queue(self, name: str) -> None:
        """Refuse further requests, and return when the accepted ones have finished."""
        with self._changing():
            if (queue := self._queues.get(name)) is None:  # Another thread has closed it.
                return
            queue.closing = True
        with self._progress:
            self._progress.wait_for(lambda: not (queue.waiting or queue.started or queue.undelivered))
            self._queues.pop(name, None)

    def allow(self, allowances: Mapping[str, Allowance]) -> None:
        with self._changing():
            for name in allowances.keys() & self._queues.keys():
                self._queues[name].allow(allowances[name])

    def submit(
        self,
        name: str,
        item: Any,
        choose_route: Callable[[], StageRoute],
        deliver: Deliver = lambda complete: complete(),
        max_waiting: float = math.inf,
    ) -> Future[Any]:
        """Return a future of the output. This blocks while `max_waiting` of the queue's requests have not started.

        `choose_route` is called when the request is about to start, or to start again, and must not block. If it raises
        a `DuettoError`, the request fails.
        """
        try:
            serialised = serialise(item)
        except Exception as error:
            refused: Future[Any] = Future()
            refused.set_exception(ItemError(f"it cannot be sent to a stage: {error_summary(error)}"))
            return refused
        request = QueuedRequest(serialised, choose_route, deliver, value=serialised)
        with self._changing(lambda: len(self._queue(name).waiting) < max_waiting):
            queue = self._queue(name)
            queue.waiting.append(request)
            queue.activity.arrived += 1
        request.future.add_done_callback(lambda future: self._withdraw(queue, request) if future.cancelled() else None)
        return request.future

    def reroute(self) -> None:
        """Make the requests that have not started, and those whose routes have lost a device, choose again."""
        with self._changing():
            for queue in self._queues.values():
                for request in queue.waiting:
                    request.restart()
                for request in queue.started:
                    if not request.running and _is_broken(request):
                        request.restart()

    def routes_in_use(self) -> list[StageRoute]:
        with self._progress:
            return [request.route for queue in self._queues.values() for request in queue.started]

    def activity(self) -> dict[str, Activity]:
        """Return each queue's totals so far."""
        with self._changing():
            return {name: copy.deepcopy(queue.activity) for name, queue in self._queues.items()}

    def close(self) -> None:
        with self._changing():
            self._closed = True
            self._stages = {}
            for queue in self._queues.values():
                for request in [*queue.started, *queue.waiting]:
                    self._end(queue, request, DuettoError("the stages were closed before the request finished"))
            self._queues = {}
        self._review_sooner.set()
        self._buffers.close()

    @contextmanager
    def _changing(self, is_ready: Callable[[], bool] | None = None) -> Iterator[float]:
        """Hold the lock for a change, and then dispatch. Futures run their callbacks only after it is released."""
        with self._progress:
            if is_ready:
                self._progress.wait_for(is_ready)
            now = time.monotonic()
            for queue in self._queues.values():
                queue.advance(now)
            yield now
            while self._dispatch_one(now):
                pass
            self._schedule_review(now)
            ended, self._ended = self._ended, []
            self._progress.notify_all()
        for queue, request, error in ended:
            request.deliver(partial(self._complete, queue, request, error))

    def _queue(self, name: str) -> RequestQueue:
        if (queue := self._queues.get(name)) is None or queue.closing:
            raise UnknownQueueError(f"{name!r} is not running")
        return queue

    def _dispatch_one(self, now: float) -> bool:
        """Send at most one task to a stage, and return whether anything changed."""
        tasks = []
        for queue in self._queues.values():
            for request in queue.ready(now, _STARTED_PER_STAGE * max(len(self._stages), 1)):
                try:
                    hop = request.next_hop()
                except DuettoError as error:
                    self._end(queue, request, error)
                    return True
                account = queue.account(hop.unit)
                if account.behind:  # Nothing interrupts such a task, so it does only enough to catch up.
                    hop = hop.first_part(account.behind)
                tasks.append(_Task(queue, request, hop, account.urgency(hop.fraction)))
        for task in sorted(tasks, key=lambda each: each.urgency):
            if stage := self._stage_for(task):
                self._send(task, stage, now)
                return True
        return False

    def _stage_for(self, task: _Task) -> StageHandle | None:
        """Choose a free stage, or else the one with the least urgent task, if that can be interrupted."""
        chosen, least_urgent = None, task.urgency
        for stage in task.hop.segments[0].stages:
            if (live := self._stages.get(stage)) is None:
                continue
            if not live.tasks:
                return stage
            running = live.tasks[0]
            can_stop = len(live.tasks) == 1 and len(running.hop.segments) > 1 and running.queue is not task.queue
            if can_stop and interrupts(least_urgent, running.urgency):
                chosen, least_urgent = stage, running.urgency
        return chosen

    def _send(self, task: _Task, stage: StageHandle, now: float) -> None:
        queue, request, hop, _ = task
        if request not in queue.started:
            if not request.future.set_running_or_notify_cancel():
                queue.waiting.popleft()
                return
            queue.start_next(now)
        live = self._stages[stage]
        work = [(each.key, each.profiled_seconds if stage in each.emulating else 0.0) for each in hop.segments]
        if live.connection.tasks.is_local:
            request.buffer = request.buffer or self._buffers.take()
            if request.value is not None:
                request.buffer.write(request.value)
            live.connection.tasks.post((work, None), request.buffer.descriptor)
        else:
            live.connection.tasks.post((work, _value_of(request)))
        request.running = True
        queue.account(hop.unit).start(hop.fraction)
        if not live.tasks:
            live.busy_since = now
        live.tasks.append(task)

    def _read_replies(self, stage: StageHandle, live: _LiveStage) -> None:
        with suppress(*DISCONNECTED):
            while True:
                (done, output), _ = live.connection.tasks.receive()
                with self._changing() as now:
                    if not self._closed:
                        self._finish_task(live, done, output, now)
        with self._changing():
            if self._stages.get(stage) is live:
                del self._stages[stage]
            if not self._closed:
                self._restart_tasks(live)
        self._on_death(stage, live.connection)

    def _finish_task(self, live: _LiveStage, done: int, output: Serialised | ItemError | None, now: float) -> None:
        """The time runs from dispatch to reply, so it includes the copies and whatever else took the stage's core."""
        queue, request, hop, _ = live.tasks.popleft()
        seconds, live.busy_since, request.running = now - live.busy_since, now, False
        if isinstance(output, ItemError):
            queue.account(hop.unit).finish(hop.fraction, hop.fraction)
            self._end(queue, request, output)
            return
        fraction = sum(segment.fraction for segment in hop.segments[:done])
        queue.account(hop.unit).finish(hop.fraction, fraction)
        queue.activity.add_work(
            hop.unit, fraction, seconds, sum(each.predicted_seconds for each in hop.segments[:done])
        )
        request.position, request.hop, request.value = request.position + done, None, output
        if request.position == len(request.route):
            queue.activity.completed += 1
            self._end(queue, request, None)
        elif _is_broken(request):
            request.restart()

    def _restart_tasks(self, live: _LiveStage) -> None:
        """Only the running task can have killed the stage, so only its request is counted towards the limit."""
        for place, (queue, request, hop, _) in enumerate(live.tasks):
            queue.account(hop.unit).finish(hop.fraction, 0.0)
            if request.buffer:
                request.buffer.close()  # The stage might still write to it, so it must not be reused.
            request.buffer, request.running = None, False
            request.deaths += place == 0
            request.restart()
            if request.deaths == _MAX_DEATHS:
                self._end(queue, request, ItemError(f"a stage died each of the {_MAX_DEATHS} times that it was tried"))

    def _end(self, queue: RequestQueue, request: QueuedRequest, error: DuettoError | None) -> None:
        (queue.started if request in queue.started else queue.waiting).remove(request)
        queue.undelivered += 1
        self._ended.append((queue, request, error))

    def _complete(self, queue: RequestQueue, request: QueuedRequest, error: Exception | None) -> None:
        value = None
        try:
            value = None if error else deserialise(_value_of(request))
        except Exception as failure:
            error = ItemError(f"its result cannot be read: {error_summary(failure)}")
        if request.buffer:
            self._buffers.give_back(request.buffer)
        with suppress(InvalidStateError):  # A request that never started may have been cancelled.
            request.future.set_exception(error) if error else request.future.set_result(value)
        with self._progress:
            queue.undelivered -= 1
            if queue.closing:
                self._progress.notify_all()

    def _withdraw(self, queue: RequestQueue, request: QueuedRequest) -> None:
        with self._changing():
            if request in queue.waiting:
                queue.waiting.remove(request)
                request.future.set_running_or_notify_cancel()

    def _schedule_review(self, now: float) -> None:
        due = math.inf
        for queue in self._queues.values():
            if queue.waiting and queue.next_start > now:
                due = min(due, queue.next_start)
            elif len(self._queues) > 1 and (queue.waiting or not all(each.running for each in queue.started)):
                due = min(due, now + _REVIEW_SECONDS)
        if due < self._review_at:
            self._review_at = due
            self._review_sooner.set()

    def _review_periodically(self) -> None:
        while not self._closed:
            delay = self._review_at - time.monotonic()
            self._review_sooner.wait(None if math.isinf(delay) else delay)
            self._review_sooner.clear()
            if time.monotonic() >= self._review_at:
                with self._changing():
                    self._review_at = math.inf


def _value_of(request: QueuedRequest) -> Serialised:
    if request.value is not None:
        return request.value
    assert request.buffer
    return request.buffer.read()


def _is_broken(request: QueuedRequest) -> bool:
    return any(all(stage.lost for stage in segment.stages) for segment in request.route[request.position :])
