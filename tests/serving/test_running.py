"""`duetto colocate serve` on a real service, with real models on two real cores."""

import http.client
import itertools
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from msgspec import structs

from duetto import colocate
from duetto.actors.endpoint import protocol
from duetto.models import open_model
from duetto.policies.inference.hub_models import onnx_file
from tests.support.boards import leases, live_board
from tests.support.onnx_models import assert_same, tokens, uncut, write_encoder
from tests.support.service import eventually
from tests.support.shared_cluster import SharedCluster

pytestmark = pytest.mark.timeout(1200)

HUB_MODELS = {
    "resnet": "timm:timm/resnet18.a1_in1k",
    "minilm": "hf:Xenova/all-MiniLM-L6-v2",
    "distilbert": "hf:distilbert/distilbert-base-uncased",
}


@pytest.fixture(scope="module")
def live(tmp_path_factory, only_if_slow):
    with live_board(tmp_path_factory.mktemp("serving")) as service_and_client:
        yield service_and_client


class Served:
    def __init__(self, live, mix, *words):
        self.service, self.client = live
        report = json.loads(self.service.run("colocate", "serve", mix, *words, "--json", timeout=900).stdout)
        self.job, self.url, self.models = report["id"], report["url"], report["models"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.cancel(self.job)
        self.client.wait(self.job)
        eventually(lambda: not leases(self.client))

    def call(self, path, body=None, token=None, **headers):
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=600)
        headers["Authorization"] = f"Bearer {token or self.service.token}"
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        content = response.read()
        connection.close()
        return response, content

    def infer(self, name, arrays):
        message = protocol.write_request(arrays)
        length = {protocol.HEADER_LENGTH: len(message.header)}
        response, content = self.call(f"/v2/models/{name}/infer", message.joined(), **length)
        assert response.status == 200, content
        start, outputs = int(response.headers[protocol.HEADER_LENGTH]), {}
        for tensor in json.loads(content[:start])["outputs"]:
            values = np.frombuffer(content, np.float32, np.prod(tensor["shape"]), start)
            outputs[tensor["name"]], start = values.reshape(tensor["shape"]), start + values.nbytes
        return outputs

    def plan(self):
        return {each["name"]: each for each in json.loads(self.call("/plan")[1])["networks"]}

    def log(self):
        return self.client.logs(self.job).decode()

    def process(self, job):
        """The main process of one of this service's jobs."""
        wanted = {"DUETTO_HOME": str(self.service.home), "DUETTO_JOB_ID": str(job)}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if "-m" in process.cmdline() and wanted.items() <= process.environ().items():
                    return process
        raise AssertionError(f"job {job} has no process")

    @contextmanager
    def under_load(self, cases):
        """Keep sending each (name, inputs, outputs). Every request must get its own, right answer."""

        def send(name, inputs, outputs):
            while not stopping.is_set():
                assert_same(self.infer(name, inputs), outputs, tolerance=1e-3)
                answered[name] += 1

        def wait_for_more():
            before = dict(answered)
            failed = lambda: any(sender.done() for sender in senders)  # noqa: E731
            eventually(lambda: failed() or all(answered[name] > before[name] + 2 for name in before), 600)

        stopping, answered = threading.Event(), {name: 0 for name, _, _ in cases}
        with ThreadPoolExecutor(len(cases)) as executor:
            senders = [executor.submit(send, *case) for case in cases]
            try:
                yield wait_for_more
            finally:
                stopping.set()
                for sender in senders:
                    sender.result()


def confined(network, *units):
    """Let the network's blocks run only on these units, in turn, so that the plan does not depend on timings."""
    parts = np.array_split(np.arange(len(network.kernels)), len(units))
    chosen = itertools.chain.from_iterable([unit] * len(part) for unit, part in zip(units, parts, strict=True))
    kernels = (
        structs.replace(kernel, seconds={unit: kernel.seconds[unit]}, transfers={})
        for kernel, unit in zip(network.kernels, chosen, strict=True)
    )
    return network.changed(kernels=tuple(kernels))


def profiled(live, name, source):
    topology = live[0].home.parent / "board.yaml"
    return colocate.profile(name, open_model(source, name=name), topology=topology, repeats=1)


def test_an_endpoint_answers_through_edits_a_killed_stage_and_its_own_restart(live, tmp_path):
    mix, model = tmp_path / "mix.yaml", write_encoder(tmp_path / "encoder.onnx")
    a = confined(profiled(live, "a", model), "first", "second")
    cases = [("a", inputs, uncut(model)(inputs)) for inputs in (tokens(1, 5), tokens(3, 40))]
    colocate.write_mix([a], mix)
    with Served(live, mix) as served:
        assert served.models[0]["outputs"]["pooled"] == [1, 32]
        assert served.client.status(served.job).state == "running"
        with served.under_load(cases) as wait_for_more:
            colocate.write_mix([a.changed(priority=5), a.changed(name="b")], mix)
            eventually(lambda: "b was added" in served.log())
            assert served.plan()["a"]["priority"] == 5
            assert_same(served.infer("b", cases[0][1]), cases[0][2])
            served.process(leases(served.client)[0].id).kill()
            wait_for_more()
            colocate.write_mix([a.changed(min_throughput=1e9)], mix)
            eventually(lambda: "not applied: the floor of 'a' cannot be met" in served.log())
            assert served.call("/v2/models/b/ready")[0].status == 200
            colocate.write_mix([a], mix)
            eventually(lambda: "b was removed" in served.log())
            assert served.call("/v2/models/b/ready")[0].status == 404
            wait_for_more()
        assert 'duetto_model_predicted_rate{model="a"}' in served.call("/metrics")[1].decode()

        token = served.client.create_token("ann")
        assert served.call("/v2", token=token["secret"])[0].status == 200
        served.client.revoke_token(token["id"])
        os.kill(served.process(served.job).pid, signal.SIGKILL)
        eventually(lambda: served.client.status(served.job).attempts == 2 and served.url in served.log())
        assert_same(served.infer("a", cases[1][1]), cases[1][2])
        assert served.call("/v2", token=token["secret"])[0].status == 401


def test_a_floor_that_only_the_profile_allows_is_refused_before_serving(live, tmp_path):
    network = confined(profiled(live, "a", write_encoder(tmp_path / "encoder.onnx")), "first")
    hopeful = tuple(structs.replace(kernel, seconds={"first": 1e-9}) for kernel in network.kernels)
    colocate.write_mix([network.changed(kernels=hopeful, min_throughput=1e6)], tmp_path / "mix.yaml")
    result = live[0].run("colocate", "serve", tmp_path / "mix.yaml", status=2)
    assert "as measured on the board, the floor of 'a' cannot be met" in result.stderr
    eventually(lambda: not list(live[1].jobs(states=["pending", "running"])))


def test_hub_models_equal_the_uncut_ones_before_during_and_after_a_change_of_plan(live, tmp_path):
    inputs = {"minilm": tokens(2, 9, 30_000), "distilbert": tokens(1, 20, 30_000)}
    inputs["minilm"]["token_type_ids"] = np.zeros((2, 9), np.int64)
    inputs["resnet"] = open_model(HUB_MODELS["resnet"]).example
    cases = [(name, inputs[name], uncut(onnx_file(source))(inputs[name])) for name, source in HUB_MODELS.items()]
    # The floors only keep the models in turn, and are low enough for a loaded machine.
    networks = [profiled(live, name, source).changed(min_throughput=0.05) for name, source in HUB_MODELS.items()]
    colocate.write_mix([confined(each, "first", "second") for each in networks], mix := tmp_path / "mix.yaml")
    with Served(live, mix) as served, served.under_load(cases) as wait_for_more:
        wait_for_more()
        assert {each["units"][0] for each in served.plan().values()} == {"first"}
        colocate.write_mix([confined(each, "second", "first", "second") for each in networks], mix)
        eventually(lambda: "distilbert was changed" in served.log(), 600)
        assert {each["units"][0] for each in served.plan().values()} == {"second"}
        wait_for_more()


def test_a_user_of_a_shared_cluster_serves_as_herself_on_another_node(only_if_slow, tmp_path):
    with SharedCluster(tmp_path, topology="nodes: [{name: head, cpus: 1}, {name: far, cpus: 1}]") as cluster:
        write_encoder(cluster.home("alice") / "encoder.onnx").chmod(0o644)
        words = ["encoder.onnx", "--node", "far", "--host", "far", "--insecure", "--json"]
        report = json.loads(cluster.run("alice", "colocate", "serve", *words, timeout=900).stdout)
        jobs = json.loads(cluster.run("alice", "list", "--json").stdout)
        assert [(job["user"], job["allocation"][0]["node"]) for job in jobs] == [("alice", "far")] * 2
        (cluster.home("bob") / "ask.py").write_text(
            "import os, sys, tritonclient.http as triton\n"
            "headers = {'Authorization': 'Bearer ' + os.environ['DUETTO_TOKEN']}\n"
            "print(triton.InferenceServerClient(sys.argv[1]).get_model_metadata('encoder', headers=headers)['name'])\n"
        )
        assert cluster.shell("bob", f"python ask.py {urlsplit(report['url']).netloc}").stdout == "encoder\n"

        # The only free core is now on `head`, so a pipeline that is run on `far` reaches its stage by TCP.
        (cluster.home("bob") / "chain.yaml").write_text("kernels: [{name: a, seconds: {cpu-core: 1ms}}]")
        words = ["chain.yaml", "--devices", "cpu-core=1", "--items", 3, "--json"]
        assert json.loads(cluster.run("bob", "pipeline", "run", *words, on="far").stdout)["failed"] == []
