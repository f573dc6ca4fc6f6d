"""`duetto pipeline serve` on a real service. Its NPU is real as far as Duetto can tell, and uses the CPU's provider."""

import json
import runpy
import socket
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from duetto import pipeline
from duetto.models import open_model
from duetto.platform.chains.kernels import FittedKernel
from tests.support.boards import leases
from tests.support.onnx_models import assert_same, tokens, uncut, write_encoder
from tests.support.service import Service, eventually

RANKER = Path(__file__).parents[2] / "examples/pipelines/ranker.py"
TOPOLOGY = f"""
nodes:
  - name: {socket.gethostname()}
    cpus: 2
    devices:
      - {{kind: npu, model: card, provider: CPUExecutionProvider}}
      - {{kind: npu, model: absent, provider: QNNExecutionProvider}}
links: [{{between: [card, cpu-core], bandwidth: 1e12}}]
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory, only_if_slow):
    folder = tmp_path_factory.mktemp("serving")
    (folder / "board.yaml").write_text(TOPOLOGY)
    with Service(folder, "--topology", folder / "board.yaml") as started:
        yield started


@pytest.fixture
def serve(service, tmp_path):
    """Gives a function that serves a chain, and returns a function that calls the endpoint."""
    jobs = []

    def start(chain, *words):
        pipeline.write_chain(chain, file := tmp_path / "chain.yaml")
        report = json.loads(service.run("pipeline", "serve", file, "--devices", "cpu-core=1", "--json", *words).stdout)
        jobs.append(report["id"])

        def call(path, body=None):
            headers = {"Authorization": f"Bearer {service.token}"}
            request = urllib.request.Request(report["url"] + path, body and json.dumps(body).encode(), headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=200) as response:
                return json.load(response)

        return call

    yield start
    with service.client() as client:
        for job in jobs:
            client.cancel(job)
        eventually(lambda: not leases(client))


def infer(call, name, arrays):
    inputs = [
        {"name": each, "datatype": "INT64", "shape": array.shape, "data": array.ravel().tolist()}
        for each, array in arrays.items()
    ]
    outputs = call(f"/v2/models/{name}/infer", {"inputs": inputs})["outputs"]
    return {each["name"]: np.array(each["data"], np.float32).reshape(each["shape"]) for each in outputs}


def chain_of(path, seconds):
    model = open_model(path)
    kernels = tuple(FittedKernel(step.name, seconds) for step in model.steps)
    return pipeline.Chain(kernels, str(path), {"sequence": 128}, blocks=model.blocks)


def test_a_model_is_planned_again_when_its_requests_shrink_and_every_answer_is_right(serve, tmp_path):
    path = write_encoder(tmp_path / "encoder.onnx")
    call, whole = serve(chain_of(path, {"card": {"constant": 128.0}, "cpu-core": {"sequence": 1.0}})), uncut(path)
    before = call("/plan")
    assert {(stage["model"], stage["emulated"]) for stage in before["stages"]} == {("card", False), ("cpu-core", False)}
    for number in range(30):
        arrays = tokens(1 + number % 3, 4)
        assert_same(infer(call, "encoder", arrays), whole(arrays))
    assert [stage["model"] for stage in call("/plan")["stages"]] == ["cpu-core"]


def test_a_program_is_served_with_the_signature_of_its_samples(serve):
    import torch

    with torch.random.fork_rng():
        program = runpy.run_path(str(RANKER))["program"]
    chain = pipeline.Chain(tuple(FittedKernel(step.name, {"cpu-core": {"constant": 0.001}}) for step in program.steps))
    call = serve(structs.replace(chain, program=f"{RANKER}:program"), "--name", "ranker")
    ids = np.arange(96).reshape(3, 32)
    expected = torch.nn.Sequential(*(step.function for step in program.steps))(torch.tensor(ids))
    assert_same(infer(call, "ranker", {"input": ids}), {"output": expected.numpy(force=True)})


def test_a_missing_provider_stops_the_endpoint_from_starting(service, tmp_path):
    chain = chain_of(write_encoder(tmp_path / "encoder.onnx"), {"absent": {"constant": 0.001}})
    pipeline.write_chain(chain, tmp_path / "chain.yaml")
    result = service.run("pipeline", "serve", tmp_path / "chain.yaml", status=2)
    assert "'absent' needs QNNExecutionProvider" in result.stderr
