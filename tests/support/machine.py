"""An executor with real supervisors, without Ray."""

import asyncio
import os
import time
import uuid

from msgspec import structs

from duetto.platform.core.jobs import Request, Share
from duetto.platform.devices.discovery import Inventory
from duetto.platform.devices.sysfs import find_processors
from duetto.platform.launch.executor import Executor
from duetto.platform.launch.messages import Launch, Member, NodeSettings, StopRequest
from duetto.platform.launch.spool import Spool
from duetto.platform.topology import Node


class Machine:
    def __init__(self, folder):
        # A spool's name marks its jobs' processes, so it must differ from those of tests that run at the same time.
        self.folder, self.state = folder, folder / "state" / f"{'deep' * 30}-{uuid.uuid4().hex}"
        self.loop = asyncio.new_event_loop()
        self.executor, self.results = None, {}

    def start(self, expected=(), **settings):
        """Like a new worker; the one before it vanishes."""
        self.close()
        self.spool = Spool(self.state)
        self.executor, self.results, self.progress = Executor(self.spool), {}, {}
        found = Inventory(find_processors())
        self.executor.configure(found, [Node("n", cpus=found.processors.quota)], NodeSettings(**settings), {})
        return self.loop.run_until_complete(self.executor.adopt([(job, 1, 0) for job in expected]))

    def close(self):
        if self.executor:
            self.executor.close()
            self.executor = None
            self.loop.run_until_complete(asyncio.sleep(0.01))

    def launch(self, job, command, request=Request(), share=Share("n", "cpu"), member=None, **fields):  # noqa: B008
        words = ("sh", "-c", command) if isinstance(command, str) else command
        launch = Launch(
            job, 1, request, (share,), tuple(map(os.fsencode, words)), bytes(self.folder), dict(os.environb)
        )
        self.loop.call_soon(self.executor.launch, Member(structs.replace(launch, **fields), **member or {}))

    def stop(self, job, rank=0, **fields):
        self.loop.call_soon(self.executor.stop, (job, 1, rank), StopRequest(job, 1, **fields))

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.loop.run_until_complete(self.executor.wait_for_change(0.01))
            self.progress |= {key[0]: report.done for key, report in self.executor.take_progress().items()}
            self.results |= {key[0]: result for key, result in self.executor.take_results().items()}

    def result(self, job):
        self.until(lambda: job in self.results)
        return self.results[job]

    def run(self, command, **fields):
        job = len(self.results) + 1
        self.launch(job, command, **fields)
        return self.result(job), self.log(job)

    def log(self, job):
        return self.spool.read_log((job, 1, 0), 0, 1 << 30)

    def text(self, name):
        path = self.folder / name
        self.until(lambda: path.exists() and path.read_text().endswith("\n"))
        return path.read_text().strip()
