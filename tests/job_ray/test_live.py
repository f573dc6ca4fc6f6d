"""Jobs' own Ray clusters, on a service with emulated nodes."""

import sys
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from duetto import InputError
from tests.support.service import Service, eventually

TOPOLOGY = """nodes:
  - {name: cpu, cpus: 2, memory: 16GiB}
  - {name: gpu, cpus: 2, memory: 16GiB, devices: [{kind: gpu, model: v100, count: 2}]}
"""
# Trials run until the test lets them end, one for each file that it makes.
SWEEP = """
import os, pathlib, time
from ray import tune

folder = pathlib.Path.cwd()

def trial(config):
    (folder / f"started-{config['n']}").write_text(os.environ["DUETTO_JOB_ID"])
    while not ((folder / f"finish-{config['n']}").exists() or (folder / "finish").exists()):
        time.sleep(0.05)
    return {"square": config["n"] ** 2}

space = {"n": tune.grid_search(range(4))}
config = tune.RunConfig(storage_path=str(folder / "results"), verbose=0)
results = tune.Tuner(tune.with_resources(trial, {"gpu": 1}), param_space=space, run_config=config).fit()
print("squares", sorted(result.metrics["square"] for result in results), results.num_errors, flush=True)
while not (folder / "exit").exists():
    time.sleep(0.05)
"""
CHECKPOINT = """
import signal, sys, time, ray
signal.signal(signal.SIGUSR1, lambda *_: stops.append(1))
stops = []
ray.init()
print("ready", flush=True)
while not stops:
    time.sleep(0.05)
print("saved", ray.get(ray.remote(lambda: __import__("only_here").ANSWER).remote()))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def site(only_if_slow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job-ray")
    (folder / "topology.yaml").write_text(TOPOLOGY)
    with Service(folder, "--topology", folder / "topology.yaml") as service, service.client() as admin:
        ann, bob = (service.client(admin.create_token(user)["secret"]) for user in ("ann", "bob"))
        with ann, bob:
            yield SimpleNamespace(service=service, admin=admin, ann=ann, bob=bob)
            admin.cancel([job.id for job in admin.jobs(states=["pending", "running"])])


def processes_of(site, job):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            variables = process.environ()
            is_ours = variables.get("DUETTO_NODE_HOME") == str(site.service.home)
            found += [process] * (is_ours and variables.get("DUETTO_JOB_ID") == str(job))
    return found


def further_jobs(site, job, *states):
    return list(site.admin.jobs(tag=f"ray-nodes:{job}.1", states=states))


def while_running(site, job, condition):
    def check():
        assert not site.admin.status(job).done, site.admin.logs(job).decode()
        return condition()

    return eventually(check, 240)


@pytest.mark.timeout(900)
def test_a_tune_sweep_grows_gives_way_to_another_user_and_shrinks(site, tmp_path):
    env = {"DUETTO_RAY_IDLE": "2s"}
    sweep = site.ann.submit([sys.executable, "-c", SWEEP], cwd=tmp_path, env=env, ray_max_jobs=2, cpus=0.5)

    def started():
        return {int(path.name[8:]): int(text) for path in tmp_path.glob("started-*") if (text := path.read_text())}

    while_running(site, sweep, lambda: len(started()) == 2)
    first = further_jobs(site, sweep, "running")
    assert [(job.user, job.submitted_by, job.resources["gpus"]) for job in first] == [("ann", sweep, 1)] * 2
    assert set(started().values()) == {job.id for job in first}

    # Two more trials are waiting, so no node would ever be idle.
    other = site.bob.submit(["true"], gpus=1)
    while_running(site, sweep, lambda: b"another user is waiting" in site.ann.logs(sweep))
    for number in started():
        (tmp_path / f"finish-{number}").touch()
    while_running(site, sweep, lambda: site.bob.status(other).done)

    (tmp_path / "finish").touch()
    while_running(site, sweep, lambda: b"squares" in site.ann.logs(sweep))
    assert b"squares [0, 1, 4, 9] 0" in site.ann.logs(sweep)
    while_running(site, sweep, lambda: not further_jobs(site, sweep, "pending", "running"))
    assert not further_jobs(site, sweep, "failed")
    assert b"no job can give" not in site.ann.logs(sweep)
    (tmp_path / "exit").touch()
    assert site.ann.wait(sweep)[0].state == "succeeded"


def test_nothing_is_left_of_a_cluster_whose_job_was_killed(site):
    script = "import ray; ray.init(); ray.get([ray.remote(num_gpus=n)(lambda: __import__('time').sleep(600)).remote()"
    script += " for n in (2, 2, 64)])"
    job = site.ann.submit([sys.executable, "-c", script], ray=True)
    [node] = while_running(site, job, lambda: further_jobs(site, job, "running"))
    while_running(site, job, lambda: b"has joined" in site.ann.logs(node.id) and further_jobs(site, job, "pending"))
    while_running(site, job, lambda: b"refused a further job with 1 CPU, 64 GPU" in site.ann.logs(job))
    [raylet] = [process for process in processes_of(site, job) if process.name() == "raylet"]
    logs = Path(next(word for word in raylet.cmdline() if word.startswith("--log_dir=")).partition("=")[2]).resolve()
    assert logs.exists()

    site.ann.signal(job, "KILL", to="all")
    eventually(lambda: not further_jobs(site, job, "pending", "running"))
    assert site.ann.wait(job)[0].exit_code == 137
    assert not processes_of(site, job) + processes_of(site, node.id)
    eventually(lambda: not logs.exists())


def test_the_cluster_outlasts_a_signal_and_its_tasks_have_the_commands_packages(site, tmp_path):
    venv.create(tmp_path, symlinks=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    (packages / "ray.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "only_here.py").write_text("ANSWER = 42")
    job = site.ann.submit([tmp_path / "bin/python", "-c", CHECKPOINT], ray=True, ray_max_jobs=0)
    while_running(site, job, lambda: b"ready" in site.ann.logs(job))
    [driver] = [process for process in processes_of(site, job) if CHECKPOINT in process.cmdline()[2:3]]
    own_token = Path(driver.environ()["RAY_AUTH_TOKEN_PATH"]).read_text()
    assert own_token != (site.service.home / "ray-token").read_text()
    site.ann.signal(job, "USR1", to="all")
    [ended] = site.ann.wait(job)
    assert (ended.exit_code, b"saved 42" in site.ann.logs(job)) == (7, True), site.ann.logs(job)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"ray_max_jobs": 1001}, "from 0 to 1,000"), ({"image": "x.sif"}, "image"), ({"first_node_only": True}, "first")],
)
def test_a_cluster_that_cannot_work_is_refused(site, options, cause):
    with pytest.raises(InputError, match=cause):
        site.ann.submit(["true"], ray=True, **options)
