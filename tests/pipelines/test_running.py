"""Pipelines on a real service. The GPU and the FPGA are emulated; the two CPU units are real."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from duetto import DuettoError
from duetto.actors.stages import sockets
from duetto.pipeline import Chain, OutOfRangeWarning, Pipeline, Program, Step, load_program
from duetto.platform.chains.kernels import FittedKernel
from tests.support.boards import CPU_OF, NeedsFile, leases, live_board
from tests.support.service import eventually


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with live_board(tmp_path_factory.mktemp("pipelines")) as service_and_client:
        yield service_and_client


@pytest.fixture
def client(live):
    yield live[1]
    eventually(lambda: not leases(live[1]))


def even_chain(names, models, seconds=0.002):
    return Chain(tuple(FittedKernel(name, {model: {"constant": seconds} for model in models}) for name in names))


def test_a_gcn_runs_in_two_stages_and_equals_the_unsplit_model(client):
    import torch

    gcn = load_program("gcn")
    items = [
        gcn.make(Path(__file__).with_name("samples") / "citations.txt", {"width": width}) for width in (16, 32, 64, 32)
    ]
    with Pipeline(gcn, even_chain([step.name for step in gcn.steps], ["first", "second"]), client=client) as pipeline:
        assert sorted(job.allocation[0].model for job in leases(client)) == ["first", "second"]
        results = list(pipeline.map(items))
    [switch] = pipeline.switches
    assert [(stage.first, stage.stop) for stage in switch.plan.stages] == [(0, 3), (3, 6)]
    assert switch.emulated == (False, False)
    for result, value in zip(results, items, strict=True):
        for step in gcn.steps:
            value = step.function(value)
        assert value.shape == (9, 8)
        torch.testing.assert_close(result.value, value)


def test_stages_that_cannot_reach_the_callers_memory_get_arrays_by_tcp(client, monkeypatch):
    monkeypatch.setattr(sockets, "_connect_locally", lambda _: None)
    items = [np.full(100_000, index) for index in range(5)]
    steps = {"double": lambda values: values * 2, "negate": lambda values: -values}
    with Pipeline(steps, even_chain(steps, ["first", "second"]), client=client) as pipeline:
        for result, item in zip(pipeline.map(items), items, strict=True):
            np.testing.assert_array_equal(result.value, item * -2)


def test_a_shift_in_sparsity_brings_a_new_plan_and_every_item_once(client):
    sparse_times = {"v100": {"constant": 0.02}, "u280": {"nonzeros": 2e-5}}
    dense_times = {"v100": {"constant": 0.004}, "u280": {"constant": 0.012}}
    kernels = (FittedKernel("spmm", sparse_times), FittedKernel("gemm", dense_times))
    chain = Chain(kernels, ranges={"nonzeros": (50, 1000)})
    steps = {"spmm": lambda item: item[0] @ item[1], "gemm": lambda values: values @ np.eye(4) * 2}
    program = Program(steps, features=lambda item: {"nonzeros": item[0].nnz})
    graphs = [sparse.random_array((100, 100), density=density, rng=0, format="csr") for density in (0.01, 0.3)]
    items = [(graphs[index >= 15], np.full((100, 4), index)) for index in range(60)]
    with (
        Pipeline(program, chain, client=client) as pipeline,
        pytest.warns(OutOfRangeWarning, match="item 15: nonzeros"),
    ):
        results = list(pipeline.map(items))
    before, after = pipeline.switches
    assert [stage.model for stage in before.plan.stages] == ["u280", "v100"]
    assert [stage.model for stage in after.plan.stages] == ["v100", "u280"]
    assert 15 < after.index < 45
    assert after.emulated == (True, True)
    assert [result.index for result in results] == list(range(60))
    for result, (graph, values) in zip(results, items, strict=True):
        np.testing.assert_allclose(result.value, graph @ values * 2)


def test_items_survive_errors_a_killed_stage_and_an_item_that_kills(client):
    def head(number):
        return 1 / (number - 3), number

    def tail(pair):
        if pair[1] == 20:
            if not os.fork():  # The stage must be seen to die although its child lives on.
                time.sleep(600)
            os._exit(1)
        return pair[1], os.getpid(), os.sched_getaffinity(0)

    def source():
        for number in range(30):
            read.append(number)
            yield threading.Lock() if number == 5 else number

    read, results = [], []
    chain = even_chain(["head", "tail"], ["first", "second"])
    with Pipeline({"head": head, "tail": tail}, chain, buffer=1, client=client) as pipeline:
        for result in pipeline.map(source()):
            assert len(read) - len(results) <= 2 * 2 + 1  # Each device has two, and one is being read.
            results.append(result)
            if result.index == 8:
                os.kill(result.value[1], signal.SIGKILL)
    errors = {result.index: result.error for result in results if result.error}
    assert [result.index for result in results] == list(range(30))
    assert all(result.value[0] == result.index for result in results if not result.error)
    assert errors.keys() == {3, 5, 20}
    assert (errors[3].kernel, str(errors[3])) == ("head", "head raised ZeroDivisionError: division by zero")
    assert "cannot be sent" in str(errors[5])
    assert "a stage died" in str(errors[20])
    tail_model = pipeline.switches[0].plan.stages[1].model
    assert results[-1].value[2] == {CPU_OF[tail_model]}


def test_a_device_that_goes_to_another_job_is_planned_around_until_it_returns(client):
    steps = [Step("a", lambda number: number + 1), Step("b", lambda number: number * 2)]
    with Pipeline(steps, even_chain("ab", ["v100", "u280"]), patience=3, client=client) as pipeline:
        assert [result.value for result in pipeline.map([0, 1])] == [2, 4]
        other_job = client.submit(["sleep", "600"], gpus=1, cpus=0.1, priority=1)
        client.cancel([job.id for job in leases(client) if job.allocation[0].model == "v100"])
        eventually(lambda: client.status(other_job).state == "running")
        assert [result.value for result in pipeline.map(range(10))] == [2 * (number + 1) for number in range(10)]
        assert [stage.model for stage in pipeline.switches[-1].plan.stages] == ["u280"]
        client.cancel(other_job)
        eventually(lambda: len(pipeline.switches[-1].plan.stages) == 2)
        assert [result.value for result in pipeline.map([0, 1])] == [2, 4]
    other_job = client.submit(["sleep", "600"], gpus=1, cpus=0.1)
    eventually(lambda: client.status(other_job).state == "running")
    with pytest.raises(DuettoError, match="no v100 came free within 0 s"):
        Pipeline(steps, even_chain("ab", ["v100"]), patience=0, client=client).__enter__()
    client.cancel(other_job)


def test_streams_that_share_a_pipeline_keep_their_items_through_a_switch(client):
    """The large items make the stages swap devices while the small ones are between them."""
    kernels = (
        FittedKernel("head", {"first": {"size": 0.01}, "second": {"constant": 0.02}}),
        FittedKernel("tail", {"first": {"constant": 0.02}, "second": {"size": 0.01}}),
    )
    program = Program({"head": lambda size: size + 1, "tail": lambda size: -size}, lambda size: {"size": size})
    with Pipeline(program, Chain(kernels), client=client) as pipeline, ThreadPoolExecutor() as executor:
        assert [result.value for result in pipeline.map([1])] == [-2]
        small = executor.submit(list, pipeline.map([1] * 20))
        assert [result.value for result in pipeline.map([100] * 30)] == [-101] * 30
        assert [(result.index, result.value) for result in small.result()] == [(index, -2) for index in range(20)]
    assert [switch.plan.stages[0].model for switch in pipeline.switches[:2]] == ["first", "second"]


def test_a_replacement_stage_that_cannot_load_its_code_gives_its_device_back(client, tmp_path):
    (permit := tmp_path / "permit").touch()
    steps = {"a": NeedsFile(permit, lambda _: os.getpid())}
    with Pipeline(steps, even_chain("a", ["v100"]), client=client) as pipeline:
        [result] = pipeline.map([None])
        permit.unlink()
        os.kill(result.value, signal.SIGKILL)
        with pytest.raises(DuettoError, match="a device was lost"):
            list(pipeline.map([None]))
        eventually(lambda: not leases(client))


def test_the_command_marks_emulation_and_its_leases_die_with_it(only_if_slow, live, client, tmp_path):
    service, _ = live
    chain = tmp_path / "chain.yaml"
    chain.write_text("kernels: [{name: a, seconds: {u280: 20ms}}, {name: b, seconds: {v100: 10ms}}]")
    report = json.loads(service.run("pipeline", "run", chain, "--items", 10, "--json").stdout)
    assert (report["items"], report["failed"], report["emulated"]) == (10, [], True)
    assert report["predicted_throughput"] == pytest.approx(50)
    eventually(lambda: not leases(client))
    command = [sys.executable, "-m", "duetto", "pipeline", "run", chain, "--items", "100000", "-o", tmp_path / "out"]
    with subprocess.Popen(command, env=service.env) as owner:
        eventually((tmp_path / "out/0.npz").exists)
        assert len(leases(client)) == 2
        owner.kill()
