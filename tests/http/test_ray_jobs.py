"""Ray's own, unmodified command line and client, against a real service."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ray.job_submission import JobStatus, JobSubmissionClient

from tests.http.front import archive
from tests.support.service import eventually

USES_RAY = """
import os, ray, helper, library
ray.init()
seen = ray.remote(num_cpus=0)(lambda: (helper.WORD, library.WORD, os.environ["GREETING"], open("helper.py").read(4)))
print("task:", *ray.get(seen.remote()))
"""

WRITTEN_FOR_ITS_OWN_RAY = """
import os, sys, time, ray, sitecustomize
from ray.util import state
ray.init("local", num_cpus=1, object_store_memory=10**8)

@ray.remote(num_cpus=0)
class Speaker:
    def speak(self):
        print("from an actor", file=sys.stderr)

speaker = Speaker.remote()
ray.get([speaker.speak.remote(), ray.remote(num_cpus=0)(lambda: print("from a task")).remote()])
while not state.list_tasks(filters=[("name", "=", "Speaker.speak")]):
    time.sleep(0.1)
print("actors:", len(state.list_actors(filters=[("class_name", "=", "Speaker")])), state.summarize_actors() != {})
print("nodes:", len(state.list_nodes()), "site:", sitecustomize.WHOSE)
"""


@pytest.fixture
def sdk(front, monkeypatch):
    for variable in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        monkeypatch.delenv(variable, raising=False)
    return JobSubmissionClient(front.url, headers=front.headers())


@pytest.fixture
def ray_job(front):
    """Starts `ray job ...` as alice, with her token given the way that Ray documents."""
    env = {
        **front.service.env,
        "RAY_API_SERVER_ADDRESS": front.url,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": front.tokens["alice"],
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONUNBUFFERED": "1",
    }
    command = [Path(sys.executable).with_name("ray"), "job"]
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return lambda *words: subprocess.Popen([*command, *words], **options)


def printed(process, status=0):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == status, output
    return output


def ended(front, name):
    [job] = front.client.wait([job.id for job in front.client.jobs(tag=f"ray:{name}")], timeout=120)
    return job


def test_the_five_commands(front, ray_job, tmp_path):
    (tmp_path / "run.sh").write_text('#!/bin/sh\necho "$GREETING on GPU $CUDA_VISIBLE_DEVICES, $1"; exit 3\n')
    (tmp_path / "run.sh").chmod(0o755)
    options = [
        *("--submission-id", "first", "--working-dir", tmp_path, "--entrypoint-num-gpus", "1"),
        *("--runtime-env-json", json.dumps({"env_vars": {"GREETING": "grüße"}})),
        *("--metadata-json", json.dumps({"priority": "7"})),
    ]
    output = printed(ray_job("submit", *options, "--", "./run.sh", "it's $HOME"), status=1)
    assert "grüße on GPU 0, it's $HOME" in output
    job = ended(front, "first")
    assert (job.user, job.priority, job.exit_code) == ("alice", 7, 3)

    front.submit("sleep 600", submission_id="sleeper")
    others = [ray_job(*words) for words in (["status", "first"], ["logs", "first"], ["stop", "sleeper"], ["list"])]
    status, logs, stop, listed = map(printed, others)
    assert "Job 'first' failed" in status and "exit code 3" in status
    assert "grüße on GPU 0" in logs
    assert "Job 'sleeper' was stopped" in stop
    assert "submission_id='first'" in listed and "grüße" not in listed


def test_the_client_sees_its_job_from_waiting_to_deleted(front, sdk):
    front.client.drain("fpga")
    metadata = {"team": "vision", "duetto.name": "probe", "duetto.time": "2h", "duetto.retries": "2"}
    name = sdk.submit_job(
        entrypoint="echo $DUETTO_FPGAS",
        metadata=metadata,
        entrypoint_num_cpus=2,
        entrypoint_memory=2**30,
        entrypoint_resources={"FPGA": 1},
        entrypoint_label_selector={"zone": "west"},
    )
    waiting = sdk.get_job_info(name)
    [job] = front.client.jobs(tag=f"ray:{name}")
    assert (waiting.status, waiting.metadata, waiting.entrypoint) == ("PENDING", metadata, "echo $DUETTO_FPGAS")
    assert front.client.why(job.id)["message"] in waiting.message
    assert (job.name, job.time_limit) == ("probe", 7200)
    assert {"cpus": 2, "memory": 2**30, "fpgas": 1, "labels": {"zone": "west"}}.items() <= job.resources.items()
    assert sdk.get_job_logs(name) == ""
    with pytest.raises(RuntimeError, match="only a job that has ended"):
        sdk.delete_job(name)
    with pytest.raises(RuntimeError, match="already exists"):
        sdk.submit_job(entrypoint="true", submission_id=name)

    front.client.resume("fpga")
    ended(front, name)
    assert sdk.get_job_status(name) == sdk.get_job_status(str(job.id)) == JobStatus.SUCCEEDED
    assert sdk.get_job_logs(name) == "0\n"
    assert sdk.stop_job(name) is False
    assert sdk.delete_job(name) is True
    with pytest.raises(RuntimeError, match="404"):
        sdk.get_job_status(name)


def test_a_jobs_ray_tasks_get_its_folders_and_variables(front, sdk, tmp_path):
    for name, text in {
        "work/main.py": USES_RAY,
        "work/helper.py": "WORD = 1",
        "library/__init__.py": "WORD = 2",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    runtime_env = {
        "working_dir": str(tmp_path / "work"),
        "py_modules": [str(tmp_path / "library")],
        "env_vars": {"GREETING": "${DUETTO_ATTEMPT}st${UNSET}"},
    }
    name = sdk.submit_job(entrypoint="python main.py", runtime_env=runtime_env)
    assert b"task: 1 2 1st WORD" in front.output(ended(front, name).id)
    assert sdk.get_job_info(name).runtime_env["env_vars"] == {"GREETING": "<hidden>"}


def test_a_script_for_its_own_ray_joins_the_cluster_and_has_its_output_and_state(front, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'mine'")
    job = front.client.submit([sys.executable, "-c", WRITTEN_FOR_ITS_OWN_RAY], env={"PYTHONPATH": str(tmp_path)})
    output = front.output(job).decode()
    for line in ("ignores address", "from an actor", "from a task", "actors: 1 True", "nodes: 1 site: mine"):
        assert line in output
    assert front.request("GET", "/api/v0/actors", "admin").status_code == 403
    assert front.request("GET", "/page/jobs", (front.service.home / "ray-token").read_text()).status_code == 401


def test_an_entrypoint_without_a_gpu_is_told_how_to_get_one(front, ray_job, sdk):
    assert "--entrypoint-num-gpus" in printed(ray_job("submit", "--submission-id", "no-gpu", "--", "true"))
    assert "--entrypoint-num-gpus" in sdk.get_job_info("no-gpu").message
    assert "num-gpus" not in sdk.get_job_info(front.submit("true", entrypoint_num_gpus=1)[0]).message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"runtime_env": {"pip": ["six"]}}, "does not support runtime_env's pip"),
        ({"runtime_env": {"image_uri": "image"}}, "image_uri"),
        ({"runtime_env": {"config": {"setup_timeout_seconds": 5}}}, "config"),
        ({"runtime_env": {"working_dir": "s3://bucket/code.zip"}}, "s3 is not supported"),
        ({"runtime_env": {"working_dir": "gcs://_ray_pkg_0.zip"}}, "has not uploaded"),
        ({"runtime_env": {"env_vars": {"CUDA_VISIBLE_DEVICES": "0,1"}}}, "cannot set CUDA_VISIBLE_DEVICES"),
        ({"entrypoint_resources": {"licence": 1}}, "no resource 'licence'"),
        ({"entrypoint_resources": {"FPGA": 0.5}}, "FPGA must be a whole number"),
        ({"entrypoint_num_gpus": 1, "entrypoint_resources": {"accelerator_type:H100": 0.001}}, "h100"),
        ({"entrypoint_label_selector": {"zone": "!east"}}, "'!east' is not supported"),
        ({"entrypoint_num_gpus": 64}, "(?i)gpu"),
        ({"entrypoint_memory": 2**70}, "400"),
        ({"metadata": {"priority": "high"}}, "priority must be a whole number"),
        ({"metadata": {"duetto.tiem": "1h"}}, "duetto.tiem is unknown"),
        ({"submission_id": "a/b"}, "a submission id has"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(front, sdk, fields, cause):
    before = len(sdk.list_jobs())
    with pytest.raises(RuntimeError, match=cause):
        sdk.submit_job(entrypoint="true", **fields)
    assert len(sdk.list_jobs()) == before


def test_any_bytes_pass_through_and_the_services_secrets_do_not(front, sdk):
    word = os.fsdecode(b"\xff\n$(id)")
    name, job = front.submit(f"printf %s {shlex.quote(word)} $SERVICE_SECRET; yes | head -c 1")
    assert front.output(job) == b"\xff\n$(id)y"  # and `yes` dies quietly of SIGPIPE
    assert sdk.get_job_logs(name) == "\ufffd\n$(id)y"


def test_long_output_arrives_whole_with_its_characters_unsplit(front, sdk):
    name, job = front.submit("python -X utf8 -c \"print('€' * 10**6)\"")
    front.output(job)
    assert sdk.get_job_logs(name) == "€" * 10**6 + "\n"


def test_each_job_gets_a_fresh_copy_which_goes_when_it_ends(front, tmp_path):
    front.request("PUT", "/api/packages/gcs/copy.zip", data=archive({"data": "clean"})).raise_for_status()
    in_copy = {"runtime_env": {"working_dir": "gcs://copy.zip"}}
    _, lasting = front.submit(f"pwd; while [ ! -e {tmp_path}/go ]; do sleep 0.1; done; cat data", **in_copy)
    folder = Path(eventually(lambda: front.client.logs(lasting)).decode().strip())
    assert front.output(front.submit("cat data; echo dirty > data", **in_copy)[1]) == b"clean"
    (tmp_path / "go").touch()
    assert front.output(lasting).endswith(b"clean")
    assert not folder.exists()


def test_a_restart_fails_the_follower_keeps_the_jobs_and_prunes_unneeded_uploads(front, ray_job, tmp_path):
    for name in ("needed", "old", "recent"):
        front.request("PUT", f"/api/packages/gcs/{name}.zip", data=archive({"data": name})).raise_for_status()
    front.client.drain("fpga")
    needs = {"runtime_env": {"working_dir": "gcs://needed.zip"}, "entrypoint_resources": {"FPGA": 1}}
    _, waiting = front.submit("cat data", **needs)
    [folder] = front.service.home.glob("uploads/*")
    for name in ("needed", "old"):
        os.utime(folder / f"{name}.zip", (0, 0))

    script = f"echo begun; while [ ! -e {tmp_path}/go ]; do sleep 0.1; done; echo done"
    following = ray_job("submit", "--submission-id", "lasting", "--", "sh", "-c", script)
    assert "begun\n" in following.stdout
    front.service.stop()
    printed(following, status=1)  # 0 would say that the job had succeeded
    front.service.start()

    eventually(lambda: not (folder / "old.zip").exists())
    assert (folder / "recent.zip").exists()
    front.client.resume("fpga")
    assert front.output(waiting) == b"needed"
    (tmp_path / "go").touch()
    ended(front, "lasting")
    assert front.request("GET", "/api/jobs/lasting/logs").json() == {"logs": "begun\ndone\n"}
