"""How quick a command inside a job is, and what copying an ended job's output costs the service.

python -m benchmarks.interactive
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from duetto.actors.worker.log_copies import LogCopies, LogCopy
from tests.support.service import Service, eventually

MIB = 1024**2
STREAMED_MIB = 200
COPIES = 20_000


def median_milliseconds(action, times):
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
        time.sleep(0.02)
    return 1000 * statistics.median(seconds)


def measure_commands(service, client):
    job = client.submit(["sleep", "600"])
    eventually(lambda: client.status(job).state == "running")
    milliseconds = median_milliseconds(lambda: client.exec(job, ["true"]).wait(), 20)
    print(f"`true`, from the call to its status: {milliseconds:.0f} ms")

    with client.exec(job, ["cat"], terminal=(24, 80)) as process:
        echoes = iter(process)
        print(f"the echo of a key: {median_milliseconds(lambda: (process.write(b'x'), next(echoes)), 100):.1f} ms")

    began = time.perf_counter()
    size = sum(len(data) for _, data in client.exec(job, ["head", "-c", f"{STREAMED_MIB}M", "/dev/zero"]))
    print(f"output: {size / MIB / (time.perf_counter() - began):.0f} MiB/s")

    scheduler = psutil.Process(service.info()["scheduler_pid"])
    before = scheduler.memory_info().rss
    unread = [client.exec(job, ["yes"]) for _ in range(20)]
    for process in unread:
        process.wait_started()
    time.sleep(5)
    growth = (scheduler.memory_info().rss - before) / MIB
    print(f"20 endless outputs that nobody reads: the scheduler grows {growth:.0f} MiB")
    print(f"and answers `status` in {median_milliseconds(lambda: client.status(job), 50):.1f} ms")


async def measure_copies(folder):
    copies, began = LogCopies(folder / "copies.db"), time.process_time()
    for job in range(COPIES):
        copies.add((job, 1, 0), "far", LogCopy(0, bytes(100)))
        if job % 200 == 0:  # At 1,000 jobs a second, this many are written together.
            await copies.find((job, 1, 0), "far")
    await copies.close()
    print(f"storing a copy of 100 bytes of output: {(time.process_time() - began) / COPIES * 1e6:.0f} µs of CPU")


def main():
    with tempfile.TemporaryDirectory() as folder:
        with Service(folder, "--policy", "fifo") as service, service.client() as client:
            measure_commands(service, client)
        asyncio.run(measure_copies(Path(folder)))


if __name__ == "__main__":
    main()
