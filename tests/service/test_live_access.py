"""Tokens, roles and TLS, through a client that knows nothing but what reflection tells it."""

import json
import os
import shutil
import ssl
import stat
import subprocess
import urllib.request

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from duetto import Client, DuettoError, UnauthenticatedError
from duetto.platform.api import limits
from tests.support.service import Service, eventually

ANYONES = {"Submit", "SubmitMany", "Status", "ListJobs", "Wait", "Why", "Info", "Nodes", "Usage", "Speeds"}
ANYONES |= {"FindTasks", "CancelMatching"}  # The second covers only the caller's own jobs.
OWNERS = {"Logs", "Cancel", "Hold", "Release", "SetPriority", "Delete", "Update", "Rerun", "Requeue", "Signal"}
ADMINISTRATORS = {"Drain", "Resume", "CreateToken", "ListTokens", "RevokeToken", "SetPolicy", "SetRules", "Shutdown"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    folder = tmp_path_factory.mktemp("access")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=folder, check=True)
    with Service(folder, "--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem", "-p", "fifo") as service:
        service.certificate = folder / "cert.pem"
        yield service


class Stranger:
    """A gRPC client that imports nothing of Duetto's."""

    def __init__(self, address, certificate):
        self.channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate.read_bytes()))
        described = ProtoReflectionDescriptorDatabase(self.channel)
        pool = DescriptorPool(described)
        services = [pool.FindServiceByName(name) for name in described.get_services() if not name.startswith("grpc.")]
        self.methods = {method.name: method for service in services for method in service.methods}

    def call(self, name, token, raw=None, **fields):
        method = self.methods[name]
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        call = kind(
            f"/{method.containing_service.full_name}/{name}", None, GetMessageClass(method.output_type).FromString
        )
        request = raw or GetMessageClass(method.input_type)(**fields).SerializeToString()
        reply = call(request, metadata=[("authorization", f"Bearer {token}")] if token else [], timeout=120)
        return list(reply) if method.server_streaming else reply

    def code(self, *arguments, **fields):
        try:
            self.call(*arguments, **fields)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"


@pytest.fixture(scope="module")
def stranger(service):
    stranger = Stranger(service.info()["address"], service.certificate)
    yield stranger
    stranger.channel.close()


@pytest.fixture(scope="module")
def tokens(service):
    with service.client() as client:
        return {
            "ann": service.run("token", "create", "ann").stdout.strip(),
            "bob": client.create_token("bob")["secret"],
        }


@pytest.fixture(scope="module")
def anns_job(service, tokens):
    words = ["submit", "--metadata", "note=private-note", "sh", "-c", "echo private-output # private-argument"]
    job = int(service.run(*words, env={"DUETTO_TOKEN": tokens["ann"], "KEY": "private-variable"}).stdout)
    with service.client() as client:
        client.wait(job)
    return job


def test_a_client_built_from_the_proto_alone_runs_a_job(stranger, tokens):
    health = health_pb2_grpc.HealthStub(stranger.channel).Check(
        health_pb2.HealthCheckRequest(service="duetto.v1.Queue")
    )
    assert health.status == health.SERVING
    job = stranger.call("Submit", tokens["bob"], job={"command": [b"/bin/echo", b"hello"]}).id
    assert b"".join(chunk.data for chunk in stranger.call("Logs", tokens["bob"], id=job, follow=True)) == b"hello\n"
    (ended,) = stranger.call("Wait", tokens["bob"], ids=[job]).jobs
    assert (ended.state, ended.exit_code, ended.user) == (
        ended.DESCRIPTOR.file.enum_types_by_name["State"].values_by_name["SUCCEEDED"].number,
        0,
        "bob",
    )


def test_no_rpc_of_any_service_answers_without_a_valid_token(service, stranger):
    with service.client() as client:
        revoked = client.create_token("gone", admin=True)
        client.revoke_token(revoked["id"])
    for token in (None, "wrong", revoked["secret"]):
        assert {stranger.code(name, token) for name in stranger.methods} == {"UNAUTHENTICATED"}


def test_every_rpc_has_a_role_and_keeps_to_it(stranger, tokens, anns_job):
    queue = {name for name, method in stranger.methods.items() if method.containing_service.name == "Queue"}
    assert queue == ANYONES | OWNERS | ADMINISTRATORS, "a new RPC needs a role here"
    for name in queue:
        fields = stranger.methods[name].input_type.fields_by_name
        about = {key: value for key, value in (("id", anns_job), ("ids", [anns_job])) if key in fields}
        assert (stranger.code(name, tokens["bob"], **about) == "PERMISSION_DENIED") == (name not in ANYONES), name
    assert stranger.code("Logs", tokens["ann"], id=anns_job) == "OK"


def test_a_revoked_token_loses_the_stream_that_it_had_open(service):
    with service.client() as admin:
        token = admin.create_token("cat")
        with service.client(token["secret"]) as cat:
            job = cat.submit(["sh", "-c", "while :; do echo more; sleep 0.05; done"])
            stream = cat.stream_logs(job)
            next(stream)
            service.run("token", "revoke", token["id"])
            with pytest.raises(UnauthenticatedError):
                list(stream)
        admin.cancel(job)


def test_what_is_private_is_in_no_listing_and_no_log(service, tokens, anns_job):
    with service.client(tokens["bob"]) as bob, service.client(tokens["ann"]) as ann:
        seen = [bob.status(anns_job), *bob.jobs(), *bob.wait(anns_job)]
        assert "private" not in json.dumps([job.as_dict() for job in seen])
        own = json.dumps(ann.status(anns_job).as_dict())
        assert "private-argument" in own and "private-variable" not in own
    eventually(lambda: '"user": "ann"' in (service.home / "service.log").read_text())
    log = (service.home / "service.log").read_text()
    assert all({"time", "level", "event"} <= json.loads(line).keys() for line in log.splitlines())
    assert "private" not in log
    for path in service.home.rglob("*"):
        if path.is_file():
            content = path.read_bytes()
            assert not any(secret.encode() in content for secret in tokens.values()), path
            assert path.name == "token" or service.token.encode() not in content, path


def test_state_files_are_private(service, anns_job):
    for path in [service.home, *service.home.iterdir()]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_oversized_and_malformed_messages_are_refused(stranger, tokens):
    assert stranger.code("Submit", tokens["bob"], raw=bytes(limits.MESSAGE_BYTES + 1)) == "RESOURCE_EXHAUSTED"
    assert stranger.code("Submit", tokens["bob"], raw=b"\xff\xff\xff") == "INVALID_ARGUMENT"
    assert stranger.code("Cancel", tokens["bob"], ids=range(limits.BATCH + 1)) == "INVALID_ARGUMENT"
    assert stranger.code("Status", tokens["bob"], id=-(2**63)) == "NOT_FOUND"


def test_both_ports_speak_only_tls(service, tokens, tmp_path):
    info = service.info()
    with Client(info["address"], tokens["ann"], home=tmp_path, tls_ca=service.certificate) as remote:
        assert remote.info()["user"] == "ann"
    for address, cause in ((info["address"], "not available"), (f"grpcs://{info['address']}", "DUETTO_TLS_CA")):
        with Client(address, tokens["ann"], home=tmp_path) as remote, pytest.raises(DuettoError, match=cause):
            remote.status(1)
    request = urllib.request.Request(
        f"{info['http_address']}/api/version", headers={"Authorization": f"Bearer {tokens['ann']}"}
    )
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=os.fspath(service.certificate)))
    with urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting).open(request) as reply:
        assert reply.status == 200 and reply.url.startswith("https://")
