import json
import sqlite3
from contextlib import closing

import pytest

from duetto import InputError, NotFoundError, PermissionDeniedError
from duetto.platform.home import Home
from duetto.workflows import Task, Variant, Workflow, WorkflowClient
from tests.support.service import Service, eventually

TOPOLOGY = """
nodes:
  - {name: a, cpus: 2, devices: [{kind: gpu, model: v100, count: 2}]}
  - {name: b, cpus: 1, speed: 0.5}
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workflows")
    (folder / "topology.yaml").write_text(TOPOLOGY)
    with Service(folder, "--topology", folder / "topology.yaml", "--policy", "fifo") as service:
        yield service


@pytest.fixture
def client(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with WorkflowClient(home=service.home) as client:
        yield client


def logged(name, then="true", **options):
    return Task(name, cpu=Variant(f"echo {name} >> ran; {then}", 1), **options)


def until(file):
    return f"until [ -e {file} ]; do sleep 0.05; done"


def states(client, workflow):
    return {task["name"]: task["state"] for task in client.workflow_status(workflow)["tasks"]}


@pytest.mark.parametrize("policy", ["symphony", "heft"])
def test_the_policy_picks_the_device_and_so_the_command(client, tmp_path, policy):
    def either(name, on_cpu, on_gpu, **options):
        cpu, gpu = Variant(f"echo {name}-cpu >> ran", on_cpu), Variant(f"echo {name}-gpu >> ran", on_gpu)
        return Task(name, cpu=cpu, gpu=gpu, fpga=Variant("false", 0.001), **options)

    workflow = Workflow([either("first", 50, 1), either("second", 1, 50, after="first")])
    ended = client.wait_for_workflow(client.submit_workflow(workflow, policy=policy), 120)
    assert ended["state"] == "succeeded"
    assert (tmp_path / "ran").read_text().split() == ["first-gpu", "second-cpu"]
    assert [task["device"][:3] for task in ended["tasks"]] == ["gpu", "cpu"]


def test_a_workflow_survives_a_crash_in_the_middle(service, client, tmp_path):
    tasks = [logged("before"), logged("during", until("go"), after="before"), logged("after", after="during")]
    workflow = client.submit_workflow(Workflow(tasks))
    eventually(lambda: states(client, workflow)["during"] == "running")
    service.kill()
    # As if the crash had come after the job was stored, but before the workflow had noted its id.
    with closing(sqlite3.connect(Home(service.home).store, timeout=60)) as store, store:
        store.execute("UPDATE workflow_tasks SET state = 'waiting', job = NULL WHERE name = 'during'")
    service.start()
    (tmp_path / "go").touch()
    assert client.wait_for_workflow(workflow, 120)["state"] == "succeeded"
    assert (tmp_path / "ran").read_text().split() == ["before", "during", "after"]


def test_a_failed_workflow_resumes_without_repeating_finished_tasks(service, client, tmp_path):
    tasks = [logged("first"), logged("flaky", "test -e fixed", after="first"), logged("last", after="flaky")]
    workflow = client.submit_workflow(Workflow([*tasks, logged("aside", after="first")]), policy="heft")
    assert "flaky" in service.run("workflow", "wait", workflow, status=1).stderr
    assert states(client, workflow) == {
        "first": "succeeded",
        "flaky": "failed",
        "last": "waiting",
        "aside": "succeeded",
    }
    client.delete([task["job"] for task in client.workflow_status(workflow)["tasks"] if task["job"]])
    (tmp_path / "fixed").touch()
    client.resume_workflow(workflow)
    assert client.wait_for_workflow(workflow, 120)["succeeded"] == 4
    assert sorted((tmp_path / "ran").read_text().split()) == ["aside", "first", "flaky", "flaky", "last"]


def test_resume_runs_the_file_as_it_has_been_mended(service, client, tmp_path):
    def describe(*tasks):
        lines = [
            {"name": name, "after": after, "cpu": {"command": f"echo {name} >> ran; {more}"}}
            for name, after, more in tasks
        ]
        (tmp_path / "flow.yaml").write_text(json.dumps({"tasks": lines}))
        (tmp_path / "ran").write_text("")

    same = ("same", [], ""), ("child", ["edited"], "")
    describe(*same, ("edited", [], "true"), ("broken", ["same"], "false | cat"), ("dropped", ["broken"], ""))
    workflow = client.submit_workflow("flow.yaml", policy="eft")
    assert client.wait_for_workflow(workflow, 120)["reason"] == "these tasks did not succeed: broken"
    describe(*same, ("edited", [], ":"), ("broken", ["same"], "true | cat"), ("added", ["broken"], ""))
    assert service.run("workflow", "resume", workflow, "--wait").stderr == ""
    assert sorted((tmp_path / "ran").read_text().split()) == ["added", "broken", "child", "edited"]
    assert states(client, workflow) == dict.fromkeys(["same", "child", "edited", "broken", "added"], "succeeded")
    assert client.workflow_status(workflow)["succeeded"] == 5


def test_tasks_whose_commands_and_inputs_are_unchanged_are_not_run_again(client, tmp_path):
    def run(text):
        (tmp_path / "words").write_text(text)
        (tmp_path / "ran").write_text("")
        count = logged("count", "wc -l < sorted > count", inputs="sorted", outputs="count")
        workflow = Workflow([count, logged("sort", "sort words > sorted", inputs="words", outputs="sorted")])
        ended = client.wait_for_workflow(client.submit_workflow(workflow, policy="eft"), 120)
        assert (ended["state"], ended["succeeded"]) == ("succeeded", 2)
        return (tmp_path / "ran").read_text().split(), sum(task["job"] is not None for task in ended["tasks"])

    assert run("b\na\n") == (["sort", "count"], 2)
    assert run("b\na\n") == ([], 0)
    assert run("a\nb\n") == (["sort"], 2)


def test_tasks_take_several_gpus_or_nodes_and_their_jobs_say_why_they_wait(client, tmp_path):
    tasks = [
        Task("both", gpu=Variant(until("go"), 9, count=2)),
        Task("either", cpu=Variant("true", 900), gpu=Variant("true", 1), cpus=2, after="brief"),
        Task("brief", cpu=Variant("true", 0.001)),
        Task("gang", cpu=Variant("echo $DUETTO_NODE >> nodes", 1, nodes=2), after="both"),
    ]
    workflow = client.submit_workflow(Workflow(tasks), policy="eft")
    eventually(lambda: states(client, workflow)["either"] == "pending")
    both, either = (task["job"] for task in client.workflow_status(workflow)["tasks"][:2])
    assert client.status(both).allocation[0].gpus == (0, 1)
    assert "GPU" in client.why(either)["message"]
    (tmp_path / "go").touch()
    assert client.wait_for_workflow(workflow, 120)["state"] == "succeeded"
    assert sorted((tmp_path / "nodes").read_text().split()) == ["a", "b"]


def test_only_its_owner_cancels_a_workflow(service, client):
    workflow = client.submit_workflow(Workflow([logged("long", until("never")), logged("next", after="long")]))
    eventually(lambda: states(client, workflow)["long"] == "running")
    with WorkflowClient(token=client.create_token("other")["secret"], home=service.home) as other:
        with pytest.raises(PermissionDeniedError):
            other.cancel_workflow(workflow)
        with pytest.raises(InputError, match="not one of"):
            other.submit_workflow(Workflow([logged("a")]), policy="mine.safetensors")
    client.cancel_workflow(workflow)
    eventually(lambda: states(client, workflow) == {"long": "cancelled", "next": "waiting"})
    assert client.workflows()[-1]["state"] == "cancelled"


def test_a_retry_leaves_a_node_that_was_drained(client, tmp_path):
    task = logged("moves", f"[ $DUETTO_NODE = b ] || {{ {until('go')}; false; }}", retries=1)
    workflow = client.submit_workflow(Workflow([task]), policy="eft")
    eventually(lambda: states(client, workflow)["moves"] == "running")
    client.drain("a")
    try:
        (tmp_path / "go").touch()
        ended = client.wait_for_workflow(workflow, 120)
    finally:
        client.resume("a")
    assert (ended["state"], ended["tasks"][0]["node"]) == ("succeeded", "b")


def test_bad_submissions_are_refused_and_repeats_add_nothing(client):
    count = len(client.workflows())
    for task, policy, cause in [
        (Task("t", fpga=Variant("true")), "eft", "no device can run task 't'"),
        (Task("t", cpu=Variant("true"), cpus=3), "eft", "no device can run task 't'"),
        (Task("t", cpu=Variant()), "eft", "task 't', on a CPU: the job has no command"),
        (logged("t"), "oracle", "only in simulation"),
        (logged("t"), "fifo", "one of symphony"),
    ]:
        with pytest.raises(InputError, match=cause):
            client.submit_workflow(Workflow([task]), policy=policy)
    with pytest.raises(NotFoundError):
        client.workflow_status(999)
    workflow = Workflow([logged("t", outputs="ran")])
    client.wait_for_workflow(first := client.submit_workflow(workflow, idempotency_key="once"), 120)
    again = client.submit_workflow(workflow, idempotency_key="once")
    assert (again, len(client.workflows())) == (first, count + 1)


def test_nodes_shows_the_belief_from_real_counters(service):
    node = next(node for node in json.loads(service.run("nodes", "--json").stdout) if node["name"] == "a")
    shared = {resource["name"]: resource for resource in node["shared"]}
    assert "busy" in shared["cores"]["counters"]
    assert "pcie_traffic" in shared["pcie-1"]["missing"]
    assert shared["cores"]["deviation"] < shared["pcie-1"]["deviation"]
