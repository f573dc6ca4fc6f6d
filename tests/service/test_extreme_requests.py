"""Whatever is put into any field of any request, it is served or refused by name, and the queue goes on."""

import asyncio
import json
import math
import sys

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from duetto import DuettoError
from duetto.actors.scheduler.loop import SchedulerLoop
from duetto.actors.scheduler.policies import PolicyChoice, PolicySwitch
from duetto.actors.scheduler.queue import Queue
from duetto.platform.api.access import Authenticator, Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.server import method_name
from duetto.platform.api.spec_changes import CHANGEABLE
from duetto.platform.launch.messages import ProgressReport
from duetto.policies.dual.policy import DualPolicy

FLOATS = [math.nan, math.inf, -math.inf, -1.0, -0.0, 5e-324, 1e-300, 1e-9, 1e-3, 0.5, 1e9, 1e300, sys.float_info.max]
EXTREMES = {
    FieldDescriptor.TYPE_DOUBLE: FLOATS,
    FieldDescriptor.TYPE_INT32: [-(2**31), -1, 0, 1, 2**31 - 1],
    FieldDescriptor.TYPE_ENUM: [-1, 1, 2**31 - 1],
    FieldDescriptor.TYPE_UINT32: [0, 1, 2**32 - 1],
    FieldDescriptor.TYPE_INT64: [-(2**63), -1, 0, 1, 2**62 - 1, 2**63 - 1],
    FieldDescriptor.TYPE_BOOL: [True],
    FieldDescriptor.TYPE_STRING: ["", "\0", "v100", "\U0010ffff", "x" * 5000],
    FieldDescriptor.TYPE_BYTES: [b"", b"\0", b"\xff=", b"x" * 5000],
}
JOB = {"command": [b"work"], "resources": {"gpus": 1}}
CHANGES = {"fields": sorted(CHANGEABLE - {"array.throttle", "held"})}
ORDINARY = {
    "Submit": {"job": JOB},
    "SubmitMany": {"jobs": [JOB]},
    "Wait": {"ids": [1]},
    "Logs": {"id": 1},
    "SetPriority": {"ids": [2]},
    "Update": {"ids": [2], "changes": CHANGES},
    "Rerun": {"id": 1, "changes": CHANGES},
    "Requeue": {"ids": [1]},
    "Signal": {"ids": [2], "signal": 10},
    "FindTasks": {"array": 3, "indices": [{"last": 1}]},
    "Drain": {"name": "one"},
    "CreateToken": {"user": "bob"},
}
METHODS = pb.DESCRIPTOR.services_by_name["Queue"].methods_by_name


def changes(message, path=()):
    """Every field, however deep, with each extreme value of its type."""
    for field in message.fields:
        if field.message_type and field.message_type.GetOptions().map_entry:
            values = EXTREMES[field.message_type.fields_by_name["value"].type]
            yield from (((*path, field), {key: value}) for key in ("", "v100") for value in values)
        elif field.message_type:
            yield from changes(field.message_type, (*path, field))
        else:
            yield from (((*path, field), value) for value in EXTREMES[field.type])


def request_with(method, *chosen):
    request = GetMessageClass(METHODS[method].input_type)(**ORDINARY.get(method, {}))
    for (*parents, field), value in chosen:
        message = request
        for parent in parents:
            message = getattr(message, parent.name)
            if hasattr(message, "add"):
                message = message[0] if message else message.add()
        repeated = hasattr(getattr(message, field.name), "append")
        message.MergeFrom(type(message)(**{field.name: [value] if repeated else value}))
    return request


class NoLogs:
    async def read_log(self, *_):
        return b""


@pytest.fixture
def bench(unstarted):
    """Job 1 has ended, and job 2 and array 3 are held. The policy is not guarded, so that its errors show."""
    unstarted.policy = DualPolicy
    bench = unstarted.start()
    bench.finish(bench.submit())
    bench.submit(held=True)
    bench.submit(held=True, array=2)
    yield bench
    bench.store.close()


def send(bench, method, request):
    async def call():
        loop = SchedulerLoop(pytest.fail)
        loop.attach(bench.scheduler)
        fifo = PolicyChoice("fifo", {"_target_": "duetto.policies.heuristics.greedy.Fifo"})
        policies = PolicySwitch(bench.store, bench.home.policies, fifo, 1, None, "")
        reply = getattr(Queue(loop, NoLogs(), Authenticator({}, 1, float), policies), method_name(method))
        reply = reply(Caller("ann", admin=True), request)
        return [chunk async for chunk in reply] if METHODS[method].server_streaming else await reply

    try:
        asyncio.run(call())
    except DuettoError as error:
        assert str(error)
    bench.scheduler.flush()
    bench.call("list_jobs", pb.ListRequest(newest_first=True, page_size=2, with_commands=True, with_history=True))
    for job, launch in list(bench.launches.items()):
        bench.now += 5
        bench.scheduler.progressed([ProgressReport(job, launch.attempt, 0.5)])
        assert math.isfinite(bench.status(job).expected_end)
        bench.finish(job, seconds=5.0)


def assert_the_queue_goes_on(bench):
    waiting = bench.call("list_jobs", pb.ListRequest(states=[pb.PENDING, pb.RUNNING])).jobs
    for job in waiting:
        bench.call("why", pb.JobId(id=job.id))
    learnt = bench.scheduler.core.policy.memory()
    json.dumps([learnt, bench.scheduler.core.usage(), bench.scheduler.core.learnt()], allow_nan=False)
    with bench.stopped():
        pass
    bench.scheduler.core.policy.recall(learnt)
    bench.scheduler.resume("one")
    for job in list(bench.launches):
        bench.finish(job)
    assert bench.submit("bob", priority=2**31 - 1, gpus=1) in bench.launches


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"SubmitMany", "Shutdown"}))
def test_each_field_alone(bench, method, slow):
    if method == "Rerun" and not slow:
        pytest.skip("needs DUETTO_SLOW=1")
    for change in changes(METHODS[method].input_type):
        send(bench, method, request_with(method, change))
    assert_the_queue_goes_on(bench)


NUMBERS = [
    (path, value) for path, value in changes(METHODS["SubmitMany"].input_type) if not isinstance(value, str | bytes)
]


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.sampled_from(NUMBERS), min_size=2, max_size=3), min_size=5, max_size=5))
def test_several_numbers_together(bench, jobs):
    for chosen in jobs:
        send(bench, "SubmitMany", request_with("SubmitMany", *chosen))
    assert_the_queue_goes_on(bench)
    for job in list(bench.launches):
        bench.finish(job)


@pytest.mark.parametrize("speed", [5e-324, 1e-300, 1e-9])
def test_a_speed_that_is_almost_zero_is_refused(bench, speed):
    with pytest.raises(DuettoError, match="speed on cpu"):
        bench.submit(speeds={"cpu": speed})
