"""What each release stored opens whole. `write_formats.py` made the files with that release's own code."""

import json
import shutil
import sqlite3
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from duetto import colocate, old_names, pipeline
from duetto.policies.files import read_policy_file
from duetto.workflows import WorkflowClient
from tests.support.service import Service

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


def only_as_in(old, new):
    """The new value without the fields that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: only_as_in(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [only_as_in(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_a_home_opens_with_its_jobs_logs_and_uncollected_results(release, expected, tmp_path):
    shutil.copytree(release / "home", tmp_path / "home")
    with closing(sqlite3.connect(tmp_path / "home/queue.db")) as store:
        assert store.execute("PRAGMA user_version").fetchone() == (2,)
    (stamp,) = tmp_path.glob("home/nodes/*/boot")
    stamp.write_text(f"{stamp.read_text().split()[0]} {Path('/proc/sys/kernel/random/boot_id').read_text()}")
    words = ["--topology", release / "topology.yaml", "keep_for=36500d"]
    with Service(tmp_path, *words) as service, WorkflowClient(home=service.home) as client:
        found = {
            "jobs": [client.status(job["id"]).as_dict() for job in expected["jobs"]],
            "logs": {job: client.logs(job).decode() for job in expected["logs"]},
            "workflows": [client.workflow_status(workflow["id"]) for workflow in expected["workflows"]],
            "tokens": client.tokens(),
            "usage": [row for row in client.usage() if row["model"] != "cpu"],
        }
        for part, value in found.items():
            assert only_as_in(expected[part], value) == expected[part], part
        info = client.info()
        assert (info["policy"], [node["reason"] for node in info["nodes"]]) == ("fifo", ["", "new fans"])
        assert not [warning for warning in info["warnings"] if "store" in warning]

        ran, waited = client.wait([expected["running"], expected["waiting"]], timeout=120)
        assert (ran.exit_code, ran.attempts, client.logs(ran.id)) == (7, 1, b"before\nafter\n")
        assert (waited.state, client.logs(waited.id)) == ("succeeded", b"later\n")
        assert client.wait_for_workflow(expected["unfinished_workflow"], timeout=120)["state"] == "succeeded"
        assert client.set_policy(release / "run/policy.safetensors")
        assert client.wait(client.submit(["true"]))[0].state == "succeeded"
        assert client.info()["fallbacks"] == 0


def test_a_policy_file_has_its_weights_and_description(release, expected):
    policy = read_policy_file(release / "run/policy.safetensors")
    found = {name: [list(array.shape), pytest.approx(float(array.sum()))] for name, array in policy.weights.items()}
    assert found == expected["weights"]
    assert (policy.description.kind, policy.description.config["trainer"]["steps"]) == ("dual", 200)


def test_a_training_run_goes_on_from_its_checkpoint(release, duetto, tmp_path):
    shutil.copytree(release / "run", tmp_path / "run")
    curves = (tmp_path / "run/curves.csv").read_text()
    result = duetto("train", "--resume", "run", "trainer.steps=400", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["steps"] == 400
    assert (tmp_path / "run/curves.csv").read_text().startswith(curves)


def test_a_chain_and_a_mix_are_read_and_written_back_unchanged(release, tmp_path):
    pipeline.write_chain(pipeline.read_chain(release / "chain.yaml"), tmp_path / "chain.yaml")
    colocate.write_mix(colocate.read_mix(release / "mix.yaml"), tmp_path / "mix.yaml")
    for name in ("chain.yaml", "mix.yaml"):
        old, new = (yaml.safe_load((folder / name).read_text()) | {"version": None} for folder in (release, tmp_path))
        assert only_as_in(old, new) == old


def test_every_old_name_leads_somewhere():
    for old in old_names.MOVED_MODULES:
        assert import_module(old) and import_module(old_names.MOVED_MODULES[old])
    for old in old_names.MOVED_NAMES:
        module, _, name = old.rpartition(".")
        assert hasattr(import_module(module), name), old
    from duetto.client_types import JobStatus

    assert JobStatus is import_module("duetto").JobStatus
