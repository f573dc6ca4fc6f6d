"""Duetto, durable and with `dual` deciding, beside bare spawning, HyperQueue and Ray Jobs, in one run.

    python -m benchmarks.queue_speed [--only speed|shared|backlog|packing] [--burst 3000] [--waiting 1000000]

Needs the `bench` extra, and `unshare` and `ip`: it makes its own loopback-only network namespace. The part
`shared` needs root, and runs only when it is named.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import queue_peers
from benchmarks.isolation import isolate, memory_in_use, other_processes
from duetto import Client
from duetto.cli.output import print_table
from tests.support.service import Service, eventually

Row = tuple[str, str, str, str]
PEERS = {  # how many jobs in one burst, how many bursts, and how many single jobs
    "spawn": (queue_peers.bare_spawn, 3000, 3, 40),
    "hyperqueue": (queue_peers.hyperqueue, 3000, 3, 40),
    "duetto": (queue_peers.duetto, 3000, 3, 40),
    "ray": (queue_peers.ray_jobs, 10, 1, 3),
}


def seconds(action: Callable[[], object], times: int, pause: float = 0.0) -> float:
    """The median."""
    taken = []
    for _ in range(times):
        time.sleep(pause)
        began = time.perf_counter()
        action()
        taken.append(time.perf_counter() - began)
    return median(taken)


def measure(name: str, policy: str, most: int) -> dict[str, float]:
    start, burst, bursts, singles = PEERS[name]
    burst = min(burst, most)
    with tempfile.TemporaryDirectory() as folder:
        probe = queue_peers.StartProbe(Path(folder))
        with start(Path(folder), probe, *(["--policy", policy] if name == "duetto" else [])) as peer:
            peer.run_many(queue_peers.SLOTS)
            figures = {}
            if peer.status_command:
                time.sleep(10)
                figures["memory"] = memory_in_use() / 1e6
                figures["status"] = 1e3 * seconds(peer.status_command, 7)
            figures["rate"] = burst / seconds(lambda: peer.run_many(burst), bursts)
            figures["start"] = 1e3 * seconds(lambda: (peer.submit(probe.command), probe.wait()), singles, pause=0.2)
    eventually(lambda: not other_processes())
    print(name, {key: round(value, 1) for key, value in figures.items()}, file=sys.stderr)
    return figures


def speed(policy: str, peers: list[str], burst: int) -> list[Row]:
    got = {name: measure(name, policy, burst) for name in PEERS if name in peers}
    targets = [
        ("Short jobs per second", "rate", "hyperqueue", "at least", 1),
        ("Short jobs per second", "rate", "spawn", "at least", 1 / 8),
        ("Submit to process start, ms", "start", "hyperqueue", "at most", 3),
        ("Submit to process start, ms", "start", "spawn", "at most", 10),
        ("Status command, ms", "status", "ray", "at most", 1 / 5),
        ("Idle memory (PSS), MB", "memory", "ray", "at most", 1 / 2),
    ]
    return [
        compared(what, got["duetto"][key], f"{peer}'s", got[peer][key], side, target)
        for what, key, peer, side, target in targets
        if peer in got
    ]


def shared(policy: str, burst: int, bursts: int = 3) -> list[Row]:
    """Under `run_as=submitter`. HyperQueue comes first, because it forks this process, which gRPC would disturb."""
    rates = {}
    for name, words in (("hyperqueue", []), ("duetto", ["--policy", policy, "run_as=submitter"])):
        with (
            tempfile.TemporaryDirectory() as folder,
            PEERS[name][0](Path(folder), queue_peers.StartProbe(Path(folder)), *words) as peer,
        ):
            peer.run_many(queue_peers.SLOTS)
            for kind, run in (("identical", peer.run_many), ("different", peer.run_different)):
                rates[name, kind] = burst / seconds(partial(run, burst), bursts)
                print(name, kind, round(rates[name, kind]), file=sys.stderr)
        eventually(lambda: not other_processes())
    return [
        compared(f"Short {kind} jobs per second, as their submitter", ours, "hyperqueue's", theirs, "at least", 1)
        for kind in ("identical", "different")
        for ours, theirs in [(rates["duetto", kind], rates["hyperqueue", kind])]
    ]


def compared(what: str, ours: float, whose: str, theirs: float, side: str, target: float) -> Row:
    ratio = ours / theirs
    met = ratio >= target if side == "at least" else ratio <= target
    return (
        what,
        f"{ours:,.4g}",
        f"{ratio:.3g} × {whose} {theirs:,.4g}",
        f"{side} {target:.3g}: {'met' if met else 'MISSED'}",
    )


def backlog(policy: str, waiting: int) -> list[Row]:
    """Separate jobs of several shapes, not an array. No job is prefetched, so the policy decides each."""
    with tempfile.TemporaryDirectory() as folder:
        topology = queue_peers.two_slot_topology(Path(folder))
        with Service(folder, "-t", topology, "-p", policy, "rules.lanes=null") as service, service.client() as client:
            few, many = _with_backlog(client, 1000), _with_backlog(client, waiting)
            memory = memory_in_use() / 1e6
    rows = [
        compared(f"{what} with {waiting:,} waiting, ms", 1e3 * many[what], "with 1,000,", 1e3 * few[what], "at most", 2)
        for what in few
    ]
    return [*rows, compared(f"Memory with {waiting:,} waiting, MB", memory, "the target,", 2000, "at most", 1)]


def _with_backlog(client: Client, waiting: int) -> dict[str, float]:
    chance = random.Random(waiting)

    def block() -> int:
        blocker = client.submit(["sleep", "1d"], cpus=queue_peers.SLOTS, priority=1)
        eventually(lambda: client.status(blocker).state == "running")
        return blocker

    def job() -> dict[str, object]:
        return {"command": ["true"], "cpus": chance.choice([0.5, 1, 2]), "estimate": chance.randint(1, 100)}

    blocker = block()
    ids = client.submit_many(job() for _ in range(waiting - client.info()["jobs"]["pending"]))
    figures = {
        "Submitting": seconds(lambda: client.submit(**job()), 200, pause=0.005),  # type: ignore[arg-type]
        "Status": seconds(lambda: client.status(chance.choice(ids)), 200, pause=0.005),
    }
    before = client.info()["totals"]
    client.cancel(blocker)
    while (after := client.info()["totals"]).get("succeeded", 0) < before.get("succeeded", 0) + 300:
        time.sleep(0.1)
    figures["Deciding"] = (after["round_seconds"] - before["round_seconds"]) / (after["rounds"] - before["rounds"])
    client.cancel(block())
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["speed", "shared", "backlog", "packing"])
    parser.add_argument("--peers", default="spawn,hyperqueue,ray")
    parser.add_argument("--policy", default="dual")
    parser.add_argument("--burst", type=int, default=3000, help="the most jobs that are submitted at once")
    parser.add_argument("--waiting", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.only == "shared" and os.geteuid():
        sys.exit("--only shared needs root")
    isolate("benchmarks.queue_speed")
    peers = ["duetto", *options.peers.split(",")]
    rows = speed(options.policy, peers, options.burst) if options.only in (None, "speed") else []
    rows += shared(options.policy, options.burst) if options.only == "shared" else []
    rows += backlog(options.policy, options.waiting) if options.only in (None, "backlog") else []
    if rows:
        print_table(["WHAT", "DUETTO", "RATIO", "TARGET"], rows, right=["DUETTO"])
    if options.only in (None, "packing"):
        print(flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks.packing"], check=True)


if __name__ == "__main__":
    main()
