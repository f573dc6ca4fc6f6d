import asyncio
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from duetto import Client
from duetto.actors.scheduler.loop import SchedulerLoop
from duetto.actors.scheduler.queue import Queue
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.client.job_options import job_spec
from duetto.platform.api.access import Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.server import method_name
from duetto.platform.core.core import Core
from duetto.platform.core.jobs import Outcome
from duetto.platform.core.rules import LIVE_RULES
from duetto.platform.home import Home
from duetto.platform.launch.messages import AttemptResult
from duetto.platform.store.store import Store
from duetto.platform.topology import DeviceGroup, Node
from duetto.policies.heuristics.greedy import Fifo

NODE = Node("one", cpus=2, devices=(DeviceGroup("gpu", "v100", 2, price=3.0),))


class Bench:
    """The real scheduler, core and store, with the test in the place of the workers and the clock."""

    def __init__(self, root):
        self.home = Home(root)
        self.home.create()
        self.policy, self.rules, self.nodes = Fifo, LIVE_RULES, [NODE]
        self.now = 1_700_000_000.0

    def start(self):
        self.launches, self.stops, self.acknowledged = {}, [], []
        self.limits, self.signals = [], []
        self.store = Store(self.home.store)
        self.scheduler = Scheduler(self.store, Core(self.policy(), self.rules), self, lambda: self.now)
        self.scheduler.recover()
        for node in self.nodes:
            self.scheduler.node_up(node)
        self.scheduler.flush()
        return self

    @contextmanager
    def stopped(self):
        self.store.close()
        yield
        self.start()

    def launch(self, launch):
        self.launches[launch.job] = launch

    def stop(self, stop):
        self.stops.append(stop)

    def change_limit(self, change):
        self.limits.append(change)

    def send_signal(self, request):
        self.signals.append(request)

    def acknowledge(self, job, attempt):
        self.acknowledged.append(job)

    def submit(self, user="ann", key="", environment=(b"A=1",), command=("work",), **options):
        context = pb.Context(environment=environment)
        (job,) = self.scheduler.submit(user, [job_spec(command, options)], context, key).ids
        self.scheduler.flush()
        return job

    def finish(self, job, outcome=Outcome.SUCCEEDED, exit_code=0, **more):
        self.scheduler.ended([AttemptResult(job, self.launches.pop(job).attempt, outcome, exit_code, **more)])
        self.scheduler.flush()

    def call(self, method, request, user="ann"):
        async def call():
            loop = SchedulerLoop(pytest.fail)
            loop.attach(self.scheduler)
            caller = user if isinstance(user, Caller) else Caller(user, admin=user == "admin")
            queue = Queue(loop, None, None, SimpleNamespace(info=pb.PolicyInfo, warnings=list))
            queue.fixed_info = pb.ServiceInfo()
            try:
                return await getattr(queue, method)(caller, request)
            finally:
                self.scheduler.on_flushed.pop()

        return asyncio.run(call())

    def client(self, user="ann"):
        """The real client, whose calls go straight to the scheduler."""

        def call(method, request, reply, **_):
            return self.call(method_name(method), request, user)

        client = Client(home=self.home.root)
        client._call = client._connection.call = call
        return client

    def status(self, job):
        return self.call("status", pb.JobId(id=job))

    def rows(self, table):
        return self.store.read(f"SELECT count(*) FROM {table}")[0][0]


@pytest.fixture
def unstarted(tmp_path):
    return Bench(tmp_path / "home")


@pytest.fixture
def bench(unstarted):
    yield unstarted.start()
    unstarted.store.close()
