"""A running service, as its HTTP clients see it."""

import io
import json
import zipfile

import requests

from duetto.workflows import WorkflowClient

TOPOLOGY = """
nodes:
  - {name: gpu, count: 2, cpus: 8, memory: 32GiB, labels: {zone: east},
     devices: [{kind: gpu, model: v100, count: 4, memory: 16GiB}]}
  - {name: fpga, cpus: 4, memory: 16GiB, labels: {zone: west}, devices: [{kind: fpga, model: u280, count: 2}]}
"""


class Front:
    def __init__(self, service, client):
        self.service, self.client = service, client
        self.url = client.info()["http_address"]
        self.tokens = {user: client.create_token(user)["secret"] for user in ("alice", "bob")}
        self.tokens["admin"] = service.token

    def headers(self, user="alice"):
        """A name that is no user's is sent as the token itself."""
        return {"Authorization": f"Bearer {self.tokens.get(user, user)}"} if user else {}

    def request(self, method, path, user="alice", **options):
        with requests.Session() as session:
            session.trust_env = False  # never through a proxy
            return session.request(method, self.url + path, headers=self.headers(user), timeout=120, **options)

    def submit(self, entrypoint, user="alice", **fields):
        """The submission id, and Duetto's id."""
        reply = self.request("POST", "/api/jobs/", user, json={"entrypoint": entrypoint, **fields})
        assert reply.status_code == 200, reply.text
        name = reply.json()["submission_id"]
        return name, max(job.id for job in self.client.jobs(tag=f"ray:{name}"))

    def submit_workflow(self, folder, name, command):
        """Alice's, of two tasks in a row that both run the command."""
        task = {"cpu": {"command": command, "estimate": 1}}
        tasks = [{"name": name, **task}, {"name": "second", "after": name, **task}]
        (folder / "workflow.json").write_text(json.dumps({"name": name, "tasks": tasks}))
        with WorkflowClient(token=self.tokens["alice"], home=self.service.home) as client:
            return client.submit_workflow(folder / "workflow.json", policy="heft")

    def output(self, job):
        [ended] = self.client.wait(job, timeout=120)
        output = self.client.logs(job)
        assert ended.state == "succeeded", output
        return output


def archive(files, compression=zipfile.ZIP_DEFLATED):
    """A zip file's bytes, from contents by name or by `ZipInfo`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as file:
        for name, content in files.items():
            file.writestr(name, content)
    return buffer.getvalue()
