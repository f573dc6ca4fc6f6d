"""Writes every stored format with the code of a release, for the tests that later releases open them whole.

    python tests/releases/write_formats.py a0fdb6f tests/releases/0.1.0

It unpacks that commit and runs itself again on top of it. So it may use only names that the release has. Beside the
files, `expected.json` says what the release itself read from them.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

TOPOLOGY = """\
nodes:
  - {name: gpu-node, cpus: 8, labels: {room: cold}, devices: [{kind: gpu, model: v100, count: 2, price: 3600}]}
  - {name: fpga-node, cpus: 2, devices: [{kind: fpga, model: u280}]}
"""
MIX = """\
networks:
  - name: detector
    priority: 3
    min_throughput: 10
    max_throughput: 30
    kernels:
      - {name: stem, seconds: {gpu: 3ms, big: 6ms, little: 15ms}, output_bytes: 1600000}
      - {name: boxes, seconds: {big: 2ms, little: 4ms}}
"""
SLOW = "sleep 10"  # It outlasts the service, and leaves a result on the node that nobody has collected.


def duetto(*words):
    subprocess.run([sys.executable, "-m", "duetto", *words], check=True, stdin=subprocess.DEVNULL)


def write_home(target, scratch):
    """The job store and the node's spool."""
    from duetto.workflows import Task, Variant, Workflow, WorkflowClient

    def workflow(name, first):
        tasks = [
            Task("first", cpu=Variant(["/bin/sh", "-c", first])),
            Task("second", after="first", cpu=Variant("true")),
        ]
        return client.submit_workflow(Workflow(tasks, name=name), policy="heft", inherit_env=False)

    def submit(script, **options):
        return client.submit(["/bin/sh", "-c", script], inherit_env=False, **options)

    home = scratch / "home"
    os.environ["DUETTO_HOME"] = str(home)
    os.chdir("/")
    (target / "topology.yaml").write_text(TOPOLOGY)
    duetto("up", "--topology", target / "topology.yaml", "--port", "0", "--http-port", "0")
    try:
        with WorkflowClient() as client:
            ended = [
                submit("echo try $DUETTO_ATTEMPT; [ $DUETTO_ATTEMPT = 2 ]", name=b"caf\xe9", retries=1, retry_delay=0),
                submit("echo $GREETING", gpus="v100:2", env={"GREETING": "hello"}, tag="t", metadata={"k": "v"}),
                submit("exit 3", fpgas=1, estimate="1h", speeds={"u280": 2}),
                submit("sleep 60", time_limit="100ms", priority=2),
                submit("echo task $DUETTO_ARRAY_INDEX", array="1-5:2%1"),
            ]
            client.wait(ended)
            for name, first in (("succeeded", "true"), ("failed", "false")):
                client.wait_for_workflow(workflow(name, first))
            client.create_token("ann")
            client.set_policy("fifo")
            client.drain("fpga-node", "new fans")
            running = submit(f"echo before; {SLOW}; echo after; exit 7", idempotency_key="slow")
            waiting = submit("echo $GREETING", after_failure=running, env={"GREETING": "later"}, memory="1G")
            held = submit("true", held=True, labels={"room": "cold"})
            unfinished = workflow("unfinished", SLOW)
            while not client.logs(running) or len(list(client.jobs(states=["running"]))) < 2:
                time.sleep(0.05)
            done = [job.id for job in client.jobs() if job.done]
            expected = {
                "jobs": [client.status(job).as_dict() for job in [*done, ended[-1], held]],
                "logs": {job: client.logs(job).decode() for job in done},
                "workflows": [client.workflow_status(one["id"]) for one in client.workflows()[:2]],
                "tokens": client.tokens(),
                "usage": [row for row in client.usage() if row["model"] != "cpu"],
                "running": running,
                "waiting": waiting,
                "unfinished_workflow": unfinished,
            }
    finally:
        duetto("down")
    time.sleep(12)
    with closing(sqlite3.connect(home / "queue.db")) as store:
        store.execute("VACUUM")
    shutil.copytree(home / "nodes", target / "home/nodes", ignore=shutil.ignore_patterns("supervisors"))
    for name in ("queue.db", "queue.ids"):
        shutil.copy(home / name, target / "home")
    return expected


def write_training_run(target, scratch):
    """A policy file, and the checkpoint from which its run can be resumed."""
    from duetto.policies.files import read_policy_file

    os.chdir(scratch)
    settings = ["trainer.steps=200", "trainer.actors=0", "task.validation_cases=1", "workload.jobs=30"]
    duetto("train", "topology=embedded", *settings, "hydra.run.dir=run")
    shutil.copytree(scratch / "run", target / "run", ignore=shutil.ignore_patterns("*tfevents*", "*.log", ".hydra"))
    policy = read_policy_file(target / "run/policy.safetensors")
    return {name: [list(array.shape), float(array.sum())] for name, array in policy.weights.items()}


def write_model_files(target, scratch, source):
    """A chain and a mix."""
    from duetto import colocate, pipeline

    (scratch / "mix.yaml").write_text(MIX)
    pipeline.write_chain(pipeline.read_chain(source / "examples/pipelines/gcn.yaml"), target / "chain.yaml")
    colocate.write_mix(colocate.read_mix(scratch / "mix.yaml"), target / "mix.yaml")


def main():
    revision, target = sys.argv[1], Path(sys.argv[2]).absolute()
    if source := os.environ.get("RELEASE_SOURCE"):
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            expected = write_home(target, scratch) | {"weights": write_training_run(target, scratch)}
            write_model_files(target, scratch, Path(source))
        (target / "expected.json").write_text(json.dumps(expected, sort_keys=True) + "\n")
        return
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.run(["git", "archive", revision], check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        own = {name: value for name, value in os.environ.items() if not name.startswith(("DUETTO_", "RAY_"))}
        environment = own | {"RELEASE_SOURCE": source, "PYTHONPATH": source}
        subprocess.run([sys.executable, "-P", Path(__file__).absolute(), revision, target], env=environment, check=True)


if __name__ == "__main__":
    main()
