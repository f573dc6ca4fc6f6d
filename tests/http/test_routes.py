"""What holds for every route, including any added later; and the metrics."""

import asyncio
import re
import socket
import subprocess
import sys
from unittest import mock
from urllib.parse import urlsplit

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from duetto.actors.http.app import build_app
from tests.support.service import eventually

APP = build_app(*[mock.Mock()] * 4)
ROUTES = sorted((route.method, route.resource.canonical) for route in APP.router.routes())
SHARED_FACTS = {"/api/jobs/{id}", "/page/jobs/{id}", "/page/workflows/{id}"}  # for anybody, less the private fields


def fill(path, job):
    return re.sub(r"\{name\}", "code.zip", path).replace("{what}", "actors").replace("{id}", str(job))


@pytest.fixture(scope="module")
def private_job(front):
    """Alice's running job, with something secret in every private field."""
    fields = {"metadata": {"note": "SECRET"}, "runtime_env": {"env_vars": {"A": "VALUE"}}}
    _, job = front.submit("KEY='a SECRET' echo SECRET; sleep 600", **fields)
    eventually(lambda: front.client.logs(job))
    return job


def test_no_route_answers_without_a_valid_token(front, private_job):
    revoked = front.client.create_token("carol")
    front.client.revoke_token(revoked["id"])
    assert len(ROUTES) > 20
    for method, path in [*ROUTES, ("GET", "/unknown")]:
        for token in (None, "wrong", revoked["secret"]):
            reply = front.request(method, fill(path, private_job), token)
            assert reply.status_code == 401, (method, path)
            assert "SECRET" not in reply.text


def test_no_route_lets_a_user_at_anothers_work(front, private_job, tmp_path):
    workflow = front.submit_workflow(tmp_path, "visible", "echo SECRET; sleep 600")
    for method, path in ROUTES:
        reply = front.request(method, fill(path, workflow if "workflows" in path else private_job), "bob")
        assert "SECRET" not in reply.text, (method, path)
        if "{id}" in path:
            allowed = path in SHARED_FACTS and method in ("GET", "HEAD")
            assert reply.status_code == (200 if allowed else 403), (method, path)
    assert front.client.status(private_job).state == "running"
    for user in ("alice", "admin"):
        assert front.request("GET", f"/api/jobs/{private_job}/logs", user).json() == {"logs": "SECRET\n"}


def test_no_reply_or_log_shows_a_token_or_an_environment(front, private_job):
    address = urlsplit(front.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {front.tokens['alice']}\0\r\n\r\n".encode())
        assert b"400" in connection.recv(12)
    mark = front.client.create_token("erin")["user"]
    eventually(lambda: mark in front.service.output.read_text())  # the log has caught up
    replies = [
        front.request("GET", fill(path, private_job), "admin").text for method, path in ROUTES if method == "GET"
    ]
    for text in [*replies, front.service.output.read_text()]:
        assert not any(secret in text for secret in ["VALUE", "hunter2", *front.tokens.values()])


@pytest.mark.parametrize("junk", ["0", "9" * 30, "-1", "²", "%ff", "%00", "x" * 3000])
def test_junk_is_refused_and_never_a_server_error(front, junk):
    query = "&".join(f"{key}={junk}" for key in ("cursor", "name", "user", "node", "offset"))
    for method, path in ROUTES:
        for suffix in ("", f"?{query}", f"?user={junk}&name={junk}&node={junk}"):
            reply = front.request(method, fill(path.replace("{name}", junk), junk) + suffix, data=junk.encode())
            assert reply.status_code < 500, (method, path, suffix[:40])


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"[" * 10**5, 400), (b'{"entrypoint": 1}', 400), (b'{"entrypoint": "a\\u0000"}', 400), (bytes(2**21), 413)],
    ids=["deep", "type", "nul", "large"],
)
def test_a_bad_submission_is_refused(front, body, status):
    assert front.request("POST", "/api/jobs/", data=body).status_code == status


def test_users_may_use_the_same_submission_id(front):
    for user in ("alice", "bob"):
        front.output(front.submit(f"echo {user}", user, submission_id="same")[1])
    for user in ("alice", "bob"):
        assert front.request("GET", "/api/jobs/same/logs", user).json() == {"logs": f"{user}\n"}


def test_revoking_a_token_cuts_off_its_log_stream(front):
    token = front.client.create_token("dave")
    name, job = front.submit("while :; do echo more; sleep 0.05; done", token["secret"])

    async def follow():
        async with aiohttp.ClientSession(headers=front.headers(token["secret"])) as session:
            stream = await session.ws_connect(f"{front.url}/api/jobs/{name}/logs/tail")
            while "more" not in await stream.receive_str():
                pass
            front.client.revoke_token(token["id"])
            async for _ in stream:
                pass
            return stream.close_code

    assert asyncio.run(follow()) == aiohttp.WSCloseCode.ABNORMAL_CLOSURE
    front.client.cancel(job)


def test_a_reader_that_never_reads_holds_nobody_up(front):
    name, job = front.submit("head -c 30000000 /dev/zero")
    front.client.wait(job)
    address = urlsplit(front.url)
    with socket.create_connection((address.hostname, address.port)) as stalled:
        token = front.tokens["alice"]
        stalled.sendall(
            f"GET /api/jobs/{name}/logs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
        )
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert front.output(front.submit("echo next")[1]) == b"next\n"


def test_metrics_follow_the_queue(front):
    def scrape():
        families = text_string_to_metric_families(front.request("GET", "/metrics").text)
        return [sample for family in families for sample in family.samples]

    def total(samples, name, **labels):
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    before = scrape()
    front.client.wait(front.client.submit(["false"]))
    holder = front.client.submit(["sleep", "600"], gpus=0.5)
    eventually(lambda: front.client.status(holder).state == "running")
    after = scrape()
    for name, labels, rise in [
        ("duetto_jobs_submitted_total", {}, 2),
        ("duetto_jobs_ended_total", {"state": "failed"}, 1),
        ("duetto_jobs", {"state": "failed"}, 1),
        ("duetto_devices_allocated", {"model": "v100", "emulated": "true"}, 0.5),
    ]:
        assert total(after, name, **labels) - total(before, name, **labels) == rise, name
    assert (total(after, "duetto_devices", kind="gpu"), total(after, "duetto_nodes", state="up")) == (8, 3)
    assert total(after, "process_resident_memory_bytes") > 0


def test_the_listener_alone_loads_no_web_library():
    code = "import sys, duetto.actors.http.server; sys.exit(bool({'aiohttp', 'prometheus_client'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
