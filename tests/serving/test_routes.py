"""An endpoint's routes over real HTTP, with a stock client. The back end returns its inputs."""

import asyncio
import gzip
import http.client
import json
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from duetto.actors.endpoint import protocol
from duetto.actors.endpoint.app import EndpointRoutes, RequestLimits
from duetto.actors.endpoint.tokens import TokenChecker
from duetto.actors.stages.errors import ItemError
from duetto.platform.api.errors import UnauthenticatedError, UnavailableError
from duetto.platform.chains.signatures import Signature, TensorSpec
from tests.support.service import eventually

TOKEN = {"Authorization": "Bearer right"}
TYPES = ("bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64")
EVERY_TYPE = tuple(TensorSpec(dtype, dtype, ("batch", 2)) for dtype in TYPES)
ONE = (TensorSpec("x", "int8", ("batch", 2)),)
ODD_NAME = 'a "b" é'


class Echo:
    def __init__(self):
        self.signatures = {"types": Signature(EVERY_TYPE, EVERY_TYPE)}
        self.signatures |= dict.fromkeys(("one", "held", "broken", ODD_NAME), Signature(ONE, ONE))
        self.held = []

    def submit(self, name, arrays):
        future = Future()
        if name == "held":
            self.held.append((future, arrays))
        elif name == "broken":
            future.set_exception(ItemError("block-0 raised ValueError"))
        else:
            future.set_result(arrays)
        return future

    def plan(self):
        return {"networks": [{"name": "one", "rate": 2.5, "latency_target": None}]}


def ask_queue(secret):
    if secret != "right":
        raise UnauthenticatedError("the token is unknown")


@pytest.fixture
def backend():
    return Echo()


@pytest.fixture
def address(backend):
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(
        EndpointRoutes(backend, TokenChecker(ask_queue), RequestLimits(100_000, 3)).app(), shutdown_timeout=0.1
    )
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield "{}:{}".format(*runner.addresses[0])
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def call(address, path, body=None, headers=TOKEN):
    connection = http.client.HTTPConnection(address, timeout=120)
    connection.request("GET" if body is None else "POST", path, body, headers)
    response = connection.getresponse()
    content = response.read()
    connection.close()
    return response.status, json.loads(content) if "json" in response.headers["Content-Type"] else content


def one(**changes):
    return json.dumps({"inputs": [{"name": "x", "datatype": "INT8", "shape": [1, 2], "data": [1, 2], **changes}]})


def test_a_stock_client_reads_metadata_and_gets_every_type_back(address):
    result = subprocess.run([sys.executable, Path(__file__).with_name("stock_client.py"), address], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("path", ["/v2", "/v2/models/one", "/v2/models/one/infer", "/metrics", "/plan", "/absent"])
@pytest.mark.parametrize("header", ["", "Bearer ", "Bearer wrong", "Basic right"])
def test_only_health_needs_no_token(address, path, header):
    assert call(address, path, one() if "infer" in path else None, {"Authorization": header})[0] == 401


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "not an inference request"),
        ("[" * 50_000, "not an inference request"),
        (b'{"inputs": [{"name": "\xff"}]}', "not an inference request"),
        ('{"inputs": []}', "the model takes 'x'"),
        (one(name="y"), "the model takes 'x'"),
        (one(datatype="FP32"), "the model takes INT8"),
        (one(shape=[2]), "the model takes [batch, 2]"),
        (one(shape=[0, 2], data=[]), "batch is at least 1"),
        (one(shape=[-1, 2]), "not an inference request"),
        (one(shape=[10**12, 2]), "do not fill its shape"),
        (one(data=[1, 2.5]), "does not hold INT8"),
        (one(data=[1, 128]), "does not hold INT8"),
        (one(data=None), "does not hold INT8"),
        (one(data=[[1], [2]]), "do not fill its shape"),
        (one(data=[[1, 2], [3]]), "does not hold INT8"),
        (one(parameters={"binary_data_size": 2}), "either `data` or `binary_data_size`"),
        (one(parameters={"shared_memory_region": "a"}), "not offered"),
        (one()[:-1] + ', "outputs": [{"name": "y"}]}', "no output 'y'"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_request_that_does_not_fit_is_refused_with_the_cause(address, body, cause):
    status, answer = call(address, "/v2/models/one/infer", body)
    assert status == 400
    assert cause in answer["error"]


def test_binary_data_must_have_its_stated_length(address):
    message = protocol.write_request({"x": np.ones((2, 2), np.int8)})
    body, length = message.joined(), len(message.header)
    for content, stated, status in ((body, length, 200), (body[:-1], length, 400), (body + b"x", length, 400)):
        assert call(address, "/v2/models/one/infer", content, TOKEN | {protocol.HEADER_LENGTH: stated})[0] == status
    for stated in ("-1", "many", len(body) + 1):
        assert call(address, "/v2/models/one/infer", body, TOKEN | {protocol.HEADER_LENGTH: stated})[0] == 400


def test_nested_values_are_read_and_values_that_are_not_finite_are_written(address):
    assert call(address, "/v2/models/one/infer", one(data=[[1, 2]]))[1]["outputs"][0]["data"] == [1, 2]
    request = protocol.InferenceRequest(None, {}, {"x": False})
    header = protocol.write_response("m", request, {"x": np.array([np.inf, 1], np.float32)}).header
    assert json.loads(header)["outputs"][0]["data"] == [np.inf, 1]


def test_a_request_over_the_limit_is_refused_however_it_is_sent(address):
    path, large = "/v2/models/one/infer", one().encode() + b" " * 100_000
    assert call(address, path, large)[0] == 413
    assert call(address, path, iter([large[:60_000], large[60_000:]]))[0] == 413
    assert call(address, path, gzip.compress(large), TOKEN | {"Content-Encoding": "gzip"})[0] == 413
    assert call(address, path, b"not gzip", TOKEN | {"Content-Encoding": "gzip"})[0] == 400


def test_an_overloaded_model_refuses_more_and_the_others_go_on(address, backend):
    with ThreadPoolExecutor() as executor:
        try:
            accepted = [executor.submit(call, address, "/v2/models/held/infer", one()) for _ in range(3)]
            eventually(lambda: len(backend.held) == 3)
            assert call(address, "/v2/models/held/infer", one())[0] == 429
            assert call(address, "/v2/models/one/infer", one())[0] == 200
            assert call(address, "/v2/models/broken/infer", one()) == (500, {"error": "block-0 raised ValueError"})
            families = text_string_to_metric_families(call(address, "/metrics")[1].decode())
        finally:
            for future, arrays in backend.held:
                future.set_result(arrays)
    assert [each.result()[0] for each in accepted] == [200] * 3
    metrics = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert metrics["duetto_model_requests_total", "held", "429"] == 1
    assert metrics["duetto_model_requests_in_progress", "held"] == 3
    assert metrics["duetto_model_requests_in_progress", ODD_NAME] == 0
    assert metrics["duetto_model_latency_seconds_count", "one"] == 1
    assert metrics["duetto_model_rate", "one"] == 2.5


def test_a_token_outlasts_an_outage_of_the_queue_but_not_its_revocation():
    def ask(secret):
        asked.append(secret)
        if failure:
            raise failure

    async def check():
        nonlocal failure, now
        tokens = TokenChecker(ask, lambda: now)
        await asyncio.gather(*(tokens.require("known") for _ in range(20)))
        assert asked == ["known"]
        failure, now = UnavailableError("the service is away"), 100
        await tokens.require("known")
        with pytest.raises(UnavailableError):
            await tokens.require("new")
        failure, now = UnauthenticatedError("revoked"), 110
        for _ in range(2):
            with pytest.raises(UnauthenticatedError):
                await tokens.require("known")

    asked, failure, now = [], None, 0
    asyncio.run(check())
