"""A shared cluster on two imitated machines, with `run_as=submitter` and the accounts alice and bob.

    @pytest.fixture(scope="module")
    def cluster(tmp_path_factory, only_if_slow):
        with SharedCluster(tmp_path_factory.mktemp("cluster")) as cluster:  # skips the test without root
            yield cluster

    job = cluster.submit("alice", "--nodes", 2, "--", "hostname")
    cluster.wait("alice", job)["state"], cluster.run("alice", "logs", job).stdout

The test's own process cannot reach the service, so everything is a command on one of the machines. The users' home
directories are shared by both nodes, and the test can read them at the same paths.
"""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from duetto.platform.home import Home
from tests.support.namespaces import Hosts
from tests.support.service import eventually

SERVICE_ACCOUNT = "duetto-service"
USERS = ("alice", "bob")
TOPOLOGY = """nodes:
  - {name: head, cpus: 8, memory: 16GiB, devices: [{kind: gpu, model: v100, count: 2}]}
  - {name: far, cpus: 8, memory: 16GiB, devices: [{kind: gpu, model: v100, count: 2}]}
"""
_DUETTO = [sys.executable, "-m", "duetto"]


class SharedCluster:
    """`words` are further options of `duetto serve`. The GPUs are emulated."""

    def __init__(self, folder, *words, topology=TOPOLOGY, tls=False):
        self.folder, self._tls = folder, tls
        self.state = {name: folder / f"state-{name}" for name in ("head", "far")}  # each machine's DUETTO_HOME
        self.address, self.http_address = "head:7470", f"{'https' if tls else 'http'}://head:7471"
        self.certificate = folder / "cert.pem"
        self.tokens, self.uids = {}, {}
        self.service = self.joined = None
        (folder / "topology.yaml").write_text(topology)
        security = ["--tls-cert", self.certificate, "--tls-key", folder / "key.pem"] if tls else ["--insecure"]
        policy = [] if "--policy" in words else ["--policy", "fifo"]
        self._words = ["--listen", "head", *security, "--topology", folder / "topology.yaml", *policy]
        self._words += ["--user", SERVICE_ACCOUNT, "run_as=submitter", *words]

    def __enter__(self):
        with ExitStack() as stack:
            self.hosts = stack.enter_context(Hosts(self.folder))
            stack.callback(self._end)
            self.head, self.far = self.hosts
            for user in (SERVICE_ACCOUNT, *USERS):
                self.uids[user] = self.hosts.add_account(user)
            if self._tls:
                make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=head"
                make += " -addext subjectAltName=DNS:head -keyout key.pem -out cert.pem"
                self.head.shell("root", f"{make}; chown {SERVICE_ACCOUNT} key.pem; chmod 644 cert.pem")
            self.start()
            self.join()
            for user in USERS:
                self.add_token(user)
            self.wait_for_nodes()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def home(self, user):
        return self.head.homes[user]

    def environment(self, user):
        """What lets `user` reach the service. For root, that is the administrator's home."""
        if user == "root":
            return {"DUETTO_HOME": str(self.state["head"])}
        trust = {"DUETTO_TLS_CA": str(self.certificate)} if self._tls else {}
        return {"DUETTO_ADDRESS": self.address, "DUETTO_TOKEN": self.tokens[user], **trust}

    def run(self, user, *words, on="head", env=None, **options):
        """A `duetto` command, in the user's home directory. It must exit with `status` and show no traceback."""
        result = getattr(self, on).run(user, [*_DUETTO, *words], env=self.environment(user) | (env or {}), **options)
        assert "Traceback" not in str(result.stderr), result.stderr
        return result

    def admin(self, *words, **options):
        return self.run("root", *words, **options)

    def shell(self, user, script, on="head", env=None, **options):
        """A bash script, with `duetto` and the tests' `python` on its PATH."""
        return getattr(self, on).shell(user, script, env=self.environment(user) | (env or {}), **options)

    def popen(self, user, words, on="head", env=None, **options):
        return getattr(self, on).popen(user, words, env=self.environment(user) | (env or {}), **options)

    def submit(self, user, *words, **options):
        return int(self.run(user, "submit", *words, **options).stdout)

    def status(self, user, job):
        return json.loads(self.run(user, "status", job, "--json").stdout)

    def wait(self, user, job):
        """Its status, however it ends."""
        try:
            self.run(user, "wait", job, status=None)
        except subprocess.TimeoutExpired:
            status = self.status(user, job)
            outputs = {path.name: path.read_text(errors="replace") for path in self.home(user).glob("*.out")}
            log = self.run(user, "logs", job, status=None).stdout
            pytest.fail("\n".join([f"job {job} did not end: {status}", log, *map(":\n".join, outputs.items())]))
        return self.status(user, job)

    def add_token(self, user):
        self.tokens[user] = self.admin("token", "create", user).stdout.strip()

    def start(self):
        """Start the service. `far` joins it again by itself."""
        self.service = self._daemon(self.head, "serve", *self._words)

        def is_ready():
            assert self.service.poll() is None, (self.folder / "head.txt").read_text()
            endpoint = Home(self.state["head"]).endpoint()
            return endpoint is not None and endpoint.pid == self.service.pid

        eventually(is_ready, 240)

    def stop(self):
        """SIGTERM: running jobs go on."""
        self.service.terminate()
        assert self.service.wait(120) == 0, (self.folder / "head.txt").read_text()

    def restart(self):
        self.stop()
        self.start()
        self.wait_for_nodes()

    def join(self):
        token = self.state["head"] / "ray-token"
        self.joined = self._daemon(
            self.far, "join", "head:6379", "--token-file", token, "--wait", "--user", SERVICE_ACCOUNT
        )

    def leave(self):
        """Stop `duetto join` on `far`. Its running jobs go on."""
        self.joined.terminate()
        self.joined.wait(120)

    def wait_for_nodes(self):
        def both_are_there():
            assert self.joined.poll() is None, (self.folder / "far.txt").read_text()
            nodes = json.loads(self.admin("info", "--json").stdout)["nodes"]
            real = {node["name"] for node in nodes if node["state"] != "down" and not node["emulated"]}
            return real >= {"head", "far"}

        eventually(both_are_there, 240)

    def _daemon(self, host, *words):
        with (self.folder / f"{host.name}.txt").open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return host.popen("root", [*_DUETTO, *words], env={"DUETTO_HOME": str(self.state[host.name])}, **streams)

    def _end(self):
        """Whatever these leave is killed with its machine."""
        for process in filter(None, (self.joined, self.service)):
            process.kill()
            process.wait()
