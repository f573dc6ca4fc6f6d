"""Three real models behind an endpoint on two idle cores: python -m benchmarks.colocation_serving [contention] [idle]

`contention` compares the endpoint with its own predictions, and with one ONNX Runtime process for each model under the
same load. `idle` compares a busy model beside idle ones with that model alone, and gives the overhead of a request.
Clients, servers and the queue's service all share the two cores.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.colocation_load import Load, LoadTarget, measure
from benchmarks.colocation_peer import SETTINGS, plain_session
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
ROUNDS, SECONDS = 3, 4.5  # The sides take turns, because a virtual machine's speed drifts.
WARM_UP, PEER_WARM_UP = 5.0, 0.7  # The endpoint predicts from the demand of its last four whole seconds.

Latencies = Mapping[str, list[float]]


class ServedMix:
    def __init__(self, service: Service, path: Path) -> None:
        self._path, self._token = path, service.token
        models = {name: open_model(source, name=name) for name, source in SOURCES.items()}
        self.examples = {name: model.example for name, model in models.items()}
        profiles = [colocate.profile(name, model, priority=PRIORITIES[name]) for name, model in models.items()]
        self.alone = {each.name: 2 / sum(block.seconds["cpu-core"] for block in each.kernels) for each in profiles}
        self.networks = [
            each.changed(min_throughput=round(FLOOR_SHARE * self.alone[each.name], 1)) for each in profiles
        ]
        self.planned = {each.name: each.throughput for each in colocate.plan(self.networks).networks}
        colocate.write_mix(self.networks, path)
        self._url = json.loads(service.run("colocate", "serve", path, "--json").stdout)["url"]
        port = int(self._url.rpartition(":")[2])
        self.targets = {name: LoadTarget(port, name, self.examples[name], self._token) for name in SOURCES}

    def plan(self) -> dict[str, Any]:
        request = urllib.request.Request(f"{self._url}/plan", headers={"Authorization": f"Bearer {self._token}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return {network["name"]: network for network in json.load(response)["networks"]}

    def keep_only(self, names: Sequence[str]) -> None:
        if list(self.plan()) != list(names):
            colocate.write_mix([network for network in self.networks if network.name in names], self._path)
            eventually(lambda: list(self.plan()) == list(names))


@contextmanager
def peers(examples: Mapping[str, Any]) -> Iterator[dict[str, dict[str, LoadTarget]]]:
    """Each process has its own session, as a job does, so that the kernel groups both sides' processes alike."""
    with ExitStack() as stack:
        processes = {}
        for name, source in SOURCES.items():
            command = [sys.executable, "-m", "benchmarks.colocation_peer", str(onnx_file(source))]
            processes[name] = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            )
            stack.callback(processes[name].kill)
        ports = {name: int(each.stdout.readline()) for name, each in processes.items()}
        yield {
            setting: {name: LoadTarget(port, setting, examples[name]) for name, port in ports.items()}
            for setting in SETTINGS
        }


def contention(mix: ServedMix) -> None:
    busy = dict.fromkeys(SOURCES, Load(CLIENTS))
    steady = busy | {TOP: Load(rate=round(STEADY_SHARE * mix.alone[TOP]))}
    with peers(mix.examples) as others:
        print(f"Each model has {CLIENTS} clients. From the profile alone, the plan predicts:", _rates(mix.planned))
        _compare(mix, others, busy)
        print(f"\nRequests to {TOP} arrive at random instead, at {steady[TOP].rate:g} a second.")
        _compare(mix, others, steady)


def _compare(mix: ServedMix, others: Mapping[str, Mapping[str, LoadTarget]], load: Mapping[str, Load]) -> None:
    """Each round's prediction is read before the time that is measured."""
    rounds: dict[str, list[Latencies]] = defaultdict(list)
    plans: list[dict[str, Any]] = []
    for seed in range(ROUNDS):
        rounds["Duetto"].append(measure(mix.targets, load, WARM_UP, SECONDS, lambda: plans.append(mix.plan()), seed))
        for setting, targets in others.items():
            rounds[f"peer, {setting}"].append(measure(targets, load, PEER_WARM_UP, SECONDS, seed=seed))
    rows = []
    for name in SOURCES:
        rates, floor = [len(each[name]) / SECONDS for each in rounds["Duetto"]], plans[0][name]["min_throughput"]
        predictions = [plan[name]["predicted"] for plan in plans]
        rate, predicted = statistics.fmean(rates), statistics.fmean(predictions)
        errors = " ".join(f"{found / wanted - 1:+.0%}" for found, wanted in zip(rates, predictions, strict=True))
        cells = (f"{predicted:.1f}", f"{rate:.1f}", f"{rate / predicted - 1:+.1%}", errors, f"{rate / floor:.2f}")
        rows.append([name, PRIORITIES[name], floor, *cells])
    print_table(["model", "priority", "floor", "predicted", "measured", "error", "by round", "over floor"], rows)
    _print_comparison(
        {side: {name: [t for each in own for t in each[name]] for name in SOURCES} for side, own in rounds.items()}
    )


def _print_comparison(sides: Mapping[str, Latencies]) -> None:
    rates = {side: {name: len(each[name]) / (ROUNDS * SECONDS) for name in each} for side, each in sides.items()}
    weighted = {side: sum(PRIORITIES[name] * rate for name, rate in each.items()) for side, each in rates.items()}
    p99 = {side: np.percentile(each[TOP], 99) for side, each in sides.items()}
    rows = [
        [
            side,
            *(f"{rate:.1f}" for rate in rates[side].values()),
            *(f"{weighted[side]:.1f}", f"{weighted['Duetto'] / weighted[side]:.2f}"),
            *(f"{1e3 * np.median(each[TOP]):.1f}", f"{1e3 * p99[side]:.1f}", f"{p99['Duetto'] / p99[side]:.2f}"),
        ]
        for side, each in sides.items()
    ]
    print_table(["per second", *SOURCES, "weighted", "ours/its", "top p50, ms", "top p99, ms", "ours/its"], rows)


def _rates(rates: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())


def idle(mix: ServedMix) -> None:
    """The machine's speed drifts, so each model takes turns to run beside the others and alone."""

    def rate(name: str, present: Sequence[str]) -> float:
        mix.keep_only(present)
        return len(measure(mix.targets, {name: Load(CLIENTS)}, 0.4, SECONDS / 2)[name]) / (SECONDS / 2)

    rows = []
    for name in SOURCES:
        rates = [rate(name, [name] if turn % 2 else list(SOURCES)) for turn in range(5)]
        beside, alone = statistics.fmean(rates[::2]), statistics.fmean(rates[1::2])
        direct, served = _latencies(mix, name)
        times = (f"{1e3 * seconds:.1f}" for seconds in (direct, served, served - direct))
        rows.append([name, f"{alone:.1f}", f"{beside:.1f}", f"{beside / alone:.0%}", *times])
    print("\nRequests a second, and the median milliseconds of one request at a time")
    print_table(["model", "alone", "beside idle", "share", "in process", "by the endpoint", "overhead"], rows)


def _latencies(mix: ServedMix, name: str) -> tuple[float, float]:
    """Time the uncut model in this process, and the same request through the endpoint of the whole mix, in turns."""
    session, direct, served = plain_session(onnx_file(SOURCES[name]), 1), [], []

    async def take_turns() -> None:
        deadline = time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < deadline:
            session.run(None, mix.examples[name])
            direct.append((middle := time.perf_counter()) - start)
            await mix.targets[name].ask()
            served.append(time.perf_counter() - middle)
        mix.targets[name].close()

    asyncio.run(take_turns())
    return statistics.median(direct), statistics.median(served)


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as folder, Service(folder) as service:
        mix = ServedMix(service, Path(folder) / "mix.yaml")
        for part in sys.argv[1:] or ("contention", "idle"):
            {"contention": contention, "idle": idle}[part](mix)


if __name__ == "__main__":
    main()
