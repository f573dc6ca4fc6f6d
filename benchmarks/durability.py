"""Memory over many jobs run, and the time to come back from `kill -9` with a large store.

python -m benchmarks.durability [--run 200000] [--stored 100000]
"""

import argparse
import json
import tempfile
import time
from datetime import datetime
from pathlib import Path

from benchmarks.isolation import isolate, memory_in_use
from benchmarks.queue_peers import two_slot_topology
from duetto.cli.output import print_table, progress_bar
from tests.support.service import Service

_SAMPLES = 20


def memory_while_running(service: Service, jobs: int) -> None:
    batch, rows = jobs // _SAMPLES, []
    with service.client() as client, progress_bar("Running jobs", jobs) as advance:
        for done in range(batch, jobs + 1, batch):
            ended = client.wait(client.submit_many({"command": ["true", str(n)]} for n in range(done - batch, done)))
            assert all(job.state == "succeeded" for job in ended)
            (scheduler,) = service.processes("SchedulerActor")
            rows.append((f"{done:,}", round(memory_in_use() / 1e6), round(scheduler.memory_full_info().uss / 1e6)))
            advance(done)
    header = ["JOBS RUN", "ALL PROCESSES, MB PSS", "SCHEDULER, MB USS"]
    print_table(header, rows, right=header)


def restart(service: Service, jobs: int) -> None:
    """All of the stored jobs are waiting and differ, which is the slowest case: ended ones are not read at all."""
    with service.client() as client:
        client.drain(client.nodes()[0]["name"])
        client.submit_many({"command": ["true", str(n)], "estimate": 1 + n % 100} for n in range(jobs))
        service.kill()
        service.start()
        assert client.info()["jobs"]["pending"] == jobs
        answered = time.time()
    lines = map(json.loads, (service.home / "service.log").read_text().splitlines())
    ray_up = datetime.fromisoformat([line for line in lines if line["event"] == "Ray is up"][-1]["time"]).timestamp()
    print(f"With {jobs:,} jobs waiting, the service answered {answered - ray_up:.1f} s after Ray was up.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", type=int, default=200_000, help="0 skips this part")
    parser.add_argument("--stored", type=int, default=100_000, help="0 skips this part")
    options = parser.parse_args()
    isolate("benchmarks.durability")
    with tempfile.TemporaryDirectory() as folder, Service(folder, "-t", two_slot_topology(Path(folder))) as service:
        if options.run:
            memory_while_running(service, options.run)
        if options.stored:
            restart(service, options.stored)


if __name__ == "__main__":
    main()
