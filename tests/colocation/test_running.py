"""Mixes on a real service. No test asserts a rate, because the machine may be loaded."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

from duetto import DuettoError, colocate
from duetto.platform.chains.kernels import Kernel, Network
from duetto.policies.colocation.measurements import read_measurements
from duetto.policies.inference import builtin_networks
from tests.support.boards import CPU_OF, NeedsFile, leases, live_board
from tests.support.service import eventually

QUICK = colocate.Budget(evaluations=2000)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with live_board(tmp_path_factory.mktemp("colocation")) as service_and_client:
        yield service_and_client


@pytest.fixture
def client(live):
    yield live[1]
    eventually(lambda: not leases(live[1]))


def declared(name, *models, seconds=0.005, **settings):
    return Network(name, tuple(Kernel(f"k{place}", {model: seconds}) for place, model in enumerate(models)), **settings)


def test_three_torch_networks_run_on_real_cores_and_equal_the_unsplit_models(only_if_slow, live, client, tmp_path):
    models = {
        "squeezenet": builtin_networks.build("squeezenet"),
        "mobilenet": builtin_networks.build("mobilenet")[:5],
        "tracker": nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 64), nn.Tanh(), nn.Linear(64, 4)),
    }
    images = torch.randn(4, 1, 3, 32, 32)
    networks = []
    for name, model in models.items():
        timed = colocate.profile(name, model, images[0], topology=live[0].home.parent / "board.yaml", repeats=1)
        # Each network must cross between the cores, at rates that hold however loaded this machine is.
        ends = {0: ["first"], len(timed.kernels) - 1: ["second"]}
        kernels = (
            Kernel(block.name, dict.fromkeys(ends.get(place, block.seconds), 0.001), layers=block.layers)
            for place, block in enumerate(timed.kernels)
        )
        networks.append(timed.changed(kernels=tuple(kernels), min_throughput=20))
    kept = tmp_path / "kept.jsonl"
    with colocate.Colocation(networks, models, budget=QUICK, keep_in=kept, client=client) as running:
        assert sorted(job.allocation[0].model for job in leases(client)) == ["first", "second"]
        futures = {
            (name, number): running.submit(name, images[number].clone()) for number in range(4) for name in models
        }
        for (name, number), future in futures.items():
            torch.testing.assert_close(future.result(), models[name](images[number]))
        assert [(rate.completed, rate.emulated) for rate in running.rates().values()] == [(4, False)] * 3
    [observed] = read_measurements(kept)
    assert (observed.loads > 0).all()


def test_no_request_is_dropped_as_networks_come_go_and_change_or_a_stage_dies(client, tmp_path):
    def ask(name):
        futures.extend((name, number, running.submit(name, number)) for number in range(8))

    blocks = [lambda number: number + 1, lambda number: (number * 2, os.getpid())]
    first, second = (declared(name, "first", "second", min_throughput=0.01) for name in "ab")
    futures = []
    with colocate.Colocation([first], {"a": blocks}, keep_in=tmp_path / "kept", client=client) as running:
        ask("a")
        running.add(second.changed(priority=2), blocks)
        assert [placement.priority for placement in running.plan.networks] == [1, 2]
        ask("b")
        os.kill(futures[0][2].result()[1], signal.SIGKILL)
        running.set_priority("a", 3)
        assert [placement.priority for placement in running.plan.networks] == [3, 2]
        with pytest.raises(colocate.FloorsError):
            running.add(declared("greedy", "first", min_throughput=201))
        ask("a")
        running.remove("a")
        assert all(future.done() for name, _, future in futures if name == "a")
        assert list(running.rates()) == ["b"]
        ask("b")
    assert [future.result(0)[0] for _, _, future in futures] == [2 * (number + 1) for _, number, _ in futures]


def test_a_network_that_cannot_be_loaded_leaves_the_others_able_to_restart(client, tmp_path):
    with colocate.Colocation(
        [declared("a", "first")], {"a": [lambda _: os.getpid()]}, keep_in=tmp_path / "kept", client=client
    ) as running:
        with pytest.raises(DuettoError, match="could not load its code: FileNotFoundError"):
            running.add(declared("b", "first", "second"), [abs, NeedsFile(tmp_path / "absent", abs)])
        assert list(running.rates()) == ["a"]
        running.add(declared("b", "first"), [abs])
        os.kill(killed := running.submit("a", None).result(), signal.SIGKILL)
        assert running.submit("a", None).result() != killed
        assert running.submit("b", -2).result() == 2


@pytest.mark.parametrize("owed", [-1, 0.2], ids=["ahead of its floor", "behind by less than a block"])
def test_an_urgent_request_interrupts_another_between_its_blocks(client, tmp_path, owed):
    def note(name):
        with (tmp_path / "order").open("a") as file:
            file.write(f"{name} ")

    def slow_head(number):
        note("head")
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return number + 1

    # The long profile keeps `slow` from falling behind its guaranteed rate however long the test waits.
    networks = [declared("slow", "first", "first", seconds=100), declared("urgent", "first", priority=9)]
    models = {"slow": [slow_head, lambda number: note("tail") or number * 2], "urgent": [lambda _: note("urgent")]}
    with colocate.Colocation(networks, models, keep_in=tmp_path / "kept", client=client) as running:
        running._runner._dispatcher._queues["slow"].account("first")._owed = owed
        slow, cancelled = running.submit("slow", 1), running.submit("slow", 5)
        eventually((tmp_path / "order").exists)
        running.submit("urgent", None)
        assert cancelled.cancel()
        (tmp_path / "go").touch()
        assert slow.result() == 4
    assert (tmp_path / "order").read_text().split() == ["head", "urgent", "tail"]


def test_a_limit_holds_and_a_network_moves_off_a_unit_that_is_slower_than_its_profile(client, tmp_path):
    capped = declared("capped", "second", max_throughput=20)
    mobile = Network("mobile", (Kernel("k", {"first": 0.001, "second": 0.002}),))
    slow_unit = {CPU_OF["first"]}
    models = {"capped": [abs], "mobile": [lambda _: time.sleep(0.05 * (os.sched_getaffinity(0) == slow_unit))]}
    with colocate.Colocation([capped, mobile], models, keep_in=tmp_path / "kept", client=client) as running:
        assert running.plan.networks[1].units == ("first",)
        assert running.plan.networks[1].throughput == pytest.approx(1000)
        start = time.monotonic()
        assert [future.result() for future in [running.submit("capped", -1) for _ in range(12)]] == [1] * 12
        assert time.monotonic() - start > 10 / 20

        def has_moved():
            running.submit("mobile", None)
            return running.plan.networks[1].units == ("second",)

        eventually(has_moved)


def test_the_command_follows_edits_to_the_mix(only_if_slow, live, client, tmp_path):
    mix, log = tmp_path / "mix.yaml", tmp_path / "log"
    colocate.write_mix([declared("a", "v100"), declared("b", "v100")], mix)
    command = [sys.executable, "-m", "duetto", "colocate", "run", mix, "--watch", "--duration", "1h", "--trial", "0s"]
    with (
        log.open("w") as errors,
        subprocess.Popen([*command, "--json"], env=live[0].env, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        try:
            eventually(lambda: leases(client))
            colocate.write_mix([declared("b", "v100", priority=2), declared("c", "v100", min_throughput=1)], mix)
            eventually(lambda: "c was added" in log.read_text())
            process.send_signal(signal.SIGINT)
            report = json.loads(process.communicate()[0])
        finally:
            process.kill()
    assert [(each["name"], each["priority"]) for each in report["networks"]] == [("b", 2), ("c", 1)]
    assert all(each["emulated"] for each in report["networks"])
    assert report["failed"] == 0
