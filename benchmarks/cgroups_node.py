"""What the unit runs under `benchmarks.cgroups --without-ray`: a node's executor and launcher, with files for a queue.

The file `job-N` holds the number of GPUs for a probe to run as `ann`. Its outcome appears in `result-N`.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from benchmarks.cgroups_guest import PROBE, QUEUE
from duetto.platform.core.jobs import Request, Share
from duetto.platform.devices.discovery import take_inventory
from duetto.platform.launch.executor import Executor
from duetto.platform.launch.launcher_client import as_service_account
from duetto.platform.launch.messages import Launch, Member, NodeSettings
from duetto.platform.launch.spool import Spool


def submitted() -> list[Member]:
    members = []
    for path in QUEUE.glob("job-*"):
        gpus = int(path.read_text())
        request = Request(memory=100 << 20, milligpus=1000 * gpus)
        share = Share("head", "t4" if gpus else "cpu", tuple(range(gpus)))
        command = tuple(map(os.fsencode, (sys.executable, "-S", "-c", PROBE)))
        members.append(Member(Launch(int(path.name[4:]), 1, request, (share,), command, b"", {}, user="ann")))
    return members


async def serve() -> None:
    executor, found = Executor(Spool(QUEUE / "node")), take_inventory()
    executor.configure(found, [found.describe("head")], NodeSettings(run_as="submitter"), {})
    await executor.adopt([member.key for member in submitted()])
    Path(os.environ["RUNTIME_DIRECTORY"], "ready").touch()
    while True:
        for member in submitted():
            executor.launch(member)
        await executor.wait_for_change(2)
        for result in executor.take_results().values():
            status = {"reason": result.reason, "attempts": result.attempt, "gpu_utilization": result.gpu_utilization}
            (QUEUE / "draft").write_text(json.dumps(status))
            (QUEUE / "draft").rename(QUEUE / f"result-{result.job}")


if __name__ == "__main__":
    with as_service_account("duetto", QUEUE):
        asyncio.run(serve())
