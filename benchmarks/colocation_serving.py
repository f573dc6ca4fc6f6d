"""Three real models behind an endpoint on two idle cores: python -m benchmarks.colocation_serving [contention] [idle]

`contention` compares the endpoint with its own predictions, and with one ONNX Runtime process for each model under the
same load. `idle` compares a busy model beside idle ones with that model alone, and gives the overhead of a request.
Clients, servers and the queue's service all share the two cores.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.colocation_load import Load, LoadTarget, measure
from benchmarks.colocation_peer import plain_session
from duetto import colocate
from duetto.cli.output import print_table
from duetto.models import open_model
from duetto.policies.inference.hub_models import onnx_file
from tests.support.service import Service, eventually

SOURCES = {
    "resnet": "timm:timm/resnet18.a1_in1k",
    "minilm": "hf:Xenova/all-MiniLM-L6-v2",
    "distilbert": "hf:distilbert/distilbert-base-uncased",
}
PRIORITIES = {"resnet": 3, "minilm": 2, "distilbert": 1}
TOP = "resnet"
FLOOR_SHARE = 0.15  # Each floor is this part of what the model's profile gives it on both cores.
STEADY_SHARE = 0.25  # In the second load, the top model's requests arrive at this part of that rate.
CLIENTS = 4
PEERS = {"1 thread": (1, 1), "2 threads": (2, 1), "2 workers": (1, 2)}  # Threads of a request, and requests at once.
WARM_UP, PEER_WARM_UP, SECONDS = 5.0, 1.0, float(os.environ.get("SECONDS_MEASURED", 12))


class ServedMix:
    def __init__(self, service: Service, path: Path) -> None:
        self._path, self._token = path, service.token
        models = {name: open_model(source, name=name) for name, source in SOURCES.items()}
        self.examples = {name: model.example for name, model in models.items()}
        profiles = [colocate.profile(name, model, priority=PRIORITIES[name]) for name, model in models.items()]
        self.profiled = {each.name: 2 / sum(block.seconds["cpu-core"] for block in each.kernels) for each in profiles}
        self.networks = [
            each.changed(min_throughput=round(FLOOR_SHARE * self.profiled[each.name], 1)) for each in profiles
        ]
        colocate.write_mix(self.networks, path)
        self._url = json.loads(service.run("colocate", "serve", path, "--json").stdout)["url"]
        port = int(self._url.rpartition(":")[2])
        self.targets = {name: LoadTarget(port, name, self.examples[name], self._token) for name in SOURCES}

    def plan(self) -> dict[str, Any]:
        request = urllib.request.Request(f"{self._url}/plan", headers={"Authorization": f"Bearer {self._token}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return {network["name"]: network for network in json.load(response)["networks"]}

    def keep_only(self, names: Sequence[str]) -> None:
        colocate.write_mix([network for network in self.networks if network.name in names], self._path)
        eventually(lambda: list(self.plan()) == list(names))


@contextmanager
def peers(examples: Mapping[str, Any], threads: int, workers: int) -> Iterator[dict[str, LoadTarget]]:
    """Each process has its own session, as a job does, so that the kernel groups both sides' processes alike."""
    with ExitStack() as stack:
        processes = {}
        for name, source in SOURCES.items():
            command = [
                sys.executable,
                "-m",
                "benchmarks.colocation_peer",
                str(onnx_file(source)),
                str(threads),
                str(workers),
            ]
            processes[name] = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            )
            stack.callback(processes[name].kill)
        yield {name: LoadTarget(int(each.stdout.readline()), name, examples[name]) for name, each in processes.items()}


def contention(mix: ServedMix) -> None:
    busy = dict.fromkeys(SOURCES, Load(CLIENTS))
    steady = busy | {TOP: Load(rate=round(STEADY_SHARE * mix.profiled[TOP]))}
    loads = {f"{CLIENTS} clients each": busy, f"{TOP} at {steady[TOP].rate:g}/s, at random": steady}
    results: dict[str, dict[str, dict[str, list[float]]]] = {title: {} for title in loads}
    plans: list[dict[str, Any]] = []
    for title, load in loads.items():
        results[title]["Duetto"] = measure(mix.targets, load, WARM_UP, SECONDS, lambda: plans.append(mix.plan()))
    for peer, settings in PEERS.items():
        with peers(mix.examples, *settings) as targets:
            for title, load in loads.items():
                results[title][f"peer, {peer}"] = measure(targets, load, PEER_WARM_UP, SECONDS)
    for (title, sides), plan in zip(results.items(), plans, strict=True):
        print(f"\n{title}. The prediction was read before the {SECONDS:g} s that were measured.")
        rows = []
        for name, latencies in sides["Duetto"].items():
            rate, predicted, floor = len(latencies) / SECONDS, plan[name]["predicted"], plan[name]["min_throughput"]
            rows.append(
                [name, PRIORITIES[name], floor, f"{predicted:.1f}", f"{rate:.1f}", f"{rate / predicted - 1:+.1%}"]
            )
            rows[-1].append(f"{rate / floor:.2f}")
        print_table(["model", "priority", "floor", "predicted", "measured", "error", "over floor"], rows)
        _print_comparison(sides)


def _print_comparison(sides: Mapping[str, Mapping[str, list[float]]]) -> None:
    weighted = {
        side: sum(PRIORITIES[name] * len(each[name]) for name in each) / SECONDS for side, each in sides.items()
    }
    p99 = {side: np.percentile(each[TOP], 99) for side, each in sides.items()}
    rows = [
        [
            side,
            *(f"{len(latencies) / SECONDS:.1f}" for latencies in each.values()),
            *(f"{weighted[side]:.1f}", f"{weighted['Duetto'] / weighted[side]:.2f}"),
            *(f"{1e3 * np.median(each[TOP]):.1f}", f"{1e3 * p99[side]:.1f}", f"{p99['Duetto'] / p99[side]:.2f}"),
        ]
        for side, each in sides.items()
    ]
    print_table(["per second", *SOURCES, "weighted", "ours/its", "top p50, ms", "top p99, ms", "ours/its"], rows)


def idle(mix: ServedMix) -> None:
    """The machine's speed drifts, so each model runs beside the others both before and after it runs alone."""
    rows = []
    for name in SOURCES:
        rates = []
        for names in (list(SOURCES), [name], list(SOURCES)):
            mix.keep_only(names)
            rates.append(len(measure(mix.targets, {name: Load(CLIENTS)}, 1.0, SECONDS / 3)[name]) / (SECONDS / 3))
        beside, alone = (rates[0] + rates[2]) / 2, rates[1]
        direct, served = _latencies(mix, name)
        times = (f"{1e3 * seconds:.2f}" for seconds in (direct, served, served - direct))
        rows.append([name, f"{alone:.1f}", f"{beside:.1f}", f"{beside / alone:.1%}", *times])
    print("\nRequests a second, and the median milliseconds of one request at a time")
    print_table(["model", "alone", "beside idle", "share", "in process", "by the endpoint", "overhead"], rows)


def _latencies(mix: ServedMix, name: str) -> tuple[float, float]:
    """Time the uncut model in this process, and the same request through the endpoint of the whole mix, in turns."""
    session, direct, served = plain_session(onnx_file(SOURCES[name]), 1), [], []
    for _ in range(4):
        deadline = time.perf_counter() + SECONDS / 24
        while (start := time.perf_counter()) < deadline:
            session.run(None, mix.examples[name])
            direct.append(time.perf_counter() - start)
        served += measure(mix.targets, {name: Load(1)}, 0.05, SECONDS / 24)[name]
    return statistics.median(direct), statistics.median(served)


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as folder, Service(folder) as service:
        mix = ServedMix(service, Path(folder) / "mix.yaml")
        for part in sys.argv[1:] or ("contention", "idle"):
            {"contention": contention, "idle": idle}[part](mix)


if __name__ == "__main__":
    main()
