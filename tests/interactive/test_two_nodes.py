"""Terminals, snapshots, images and logs on another machine, under users' own accounts.

The images are built here from a static busybox, so no registry is asked.
"""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from duetto.actors.worker.log_copies import COPIED_BYTES
from tests.support.service import eventually
from tests.support.shared_cluster import TOPOLOGY, SharedCluster
from tests.support.terminal import Terminal

SAVES_WHEN_TOLD = """
trap 'echo warned' USR1
trap 'echo told; stop=1' TERM
echo "$FROM_IMAGE $OVERRIDDEN gpu=$CUDA_VISIBLE_DEVICES $(cat /etc/image) $(cat input)"
echo 1 2 >"$DUETTO_PROGRESS"
until [ $stop ]; do sleep 0.05 & wait; done
sleep 1
cat /etc/image input >saved
exit 3
"""
AS_A_BROWSER = """
import json, sys, urllib.request, websocket
websocket.create_connection(f"ws://localhost:8888/api/events/subscribe?token={sys.argv[1]}").close()
print(json.load(urllib.request.urlopen(f"http://localhost:8888/api/contents?token={sys.argv[1]}"))["type"])
"""
AS_RAYS_CLIENT = """
import io, json, os, sys, urllib.request, zipfile
with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
    archive.writestr("data", "sent to ")
job = {"entrypoint": "cat data; hostname", "runtime_env": {"working_dir": "gcs://code.zip"}, "submission_id": "far"}
job["entrypoint_label_selector"] = {"place": "far"}
headers = {"Authorization": "Bearer " + os.environ["DUETTO_TOKEN"], "Content-Type": "application/json"}
calls = ("PUT", "packages/gcs/code.zip", content.getvalue()), ("POST", "jobs/", json.dumps(job).encode())
for method, path, data in calls:
    urllib.request.urlopen(urllib.request.Request(f"{sys.argv[1]}/api/{path}", data, headers, method=method))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, only_if_slow):
    topology = TOPOLOGY.replace("name: far,", "name: far, labels: {place: far},")
    with SharedCluster(tmp_path_factory.mktemp("cluster"), topology=topology) as running:
        yield running


@pytest.fixture(scope="module")
def image_files(cluster):
    """A tar file of an image's files."""
    busybox = shutil.which("busybox")
    if not busybox or not subprocess.run(["ldd", busybox], capture_output=True).returncode:
        pytest.skip("needs a static busybox")
    path = cluster.folder / "image.tar"
    with tarfile.open(path, "w") as archive:

        def add(name, content=b"", **fields):
            entry = tarfile.TarInfo(name)
            for field, value in {"size": len(content), "mode": 0o755, **fields}.items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(content))

        for folder in ("bin", "dev", "etc", "proc", "sys", "tmp", ".singularity.d", ".singularity.d/env"):
            add(folder, type=tarfile.DIRTYPE)
        add("bin/busybox", Path(busybox).read_bytes())
        for name in ("sh", "cat", "sleep", "stty", "true"):
            add(f"bin/{name}", type=tarfile.SYMTYPE, linkname="busybox")
        add("etc/image", b"inside")
        add(".singularity.d/env/90-environment.sh", b"export FROM_IMAGE=image OVERRIDDEN=image PYTHONPATH=/image\n")
    path.chmod(0o644)
    return path


@pytest.fixture(params=["podman", "apptainer"])
def image(request, cluster, image_files):
    """The name of one of alice's images on `far`, and the environment that finds its runtime."""
    if not (program := shutil.which(request.param)):
        pytest.skip(f"needs {request.param}")
    path = {"PATH": f"{cluster.far.environment('alice')['PATH']}:{Path(program).resolve().parent}"}
    if request.param == "podman":
        variables = "-c 'ENV FROM_IMAGE=image' -c 'ENV OVERRIDDEN=image' -c 'ENV PYTHONPATH=/image'"
        cluster.shell("alice", f"podman import {variables} {image_files} localhost/tiny", on="far")
        return "localhost/tiny", path
    if not Path("/dev/fuse").exists():
        pytest.skip("needs FUSE")
    # udev opens this device to all users, but a machine for tests may have no udev. Only `far` sees the change.
    cluster.shell("root", "cp -a /dev/fuse /tmp; chmod 666 /tmp/fuse; mount --bind /tmp/fuse /dev/fuse", on="far")
    build = f"mkdir /tmp/files; tar -xf {image_files} -C /tmp/files; apptainer build /tmp/tiny.sif /tmp/files"
    cluster.shell("alice", build, on="far", env=path)
    return "/tmp/tiny.sif", path


def terminal_of(cluster, user, *words, env=None):
    environment = {**cluster.head.environment(user), **cluster.environment(user), "PS1": "ready> ", **(env or {})}
    return Terminal(cluster.head.command(user, [sys.executable, "-m", "duetto", *words]), env=environment)


def test_a_terminal_on_another_node_is_its_users_alone_and_outlasts_a_restart(cluster):
    with terminal_of(cluster, "alice", "run", "--host", "far", "--", "bash", "--norc") as terminal:
        job = terminal.expect(r"Job (\d+) is running on far")[1]
        terminal.expect("ready> ")
        terminal.type("kept=$((6*7)); echo $(hostname) $(id -un) $(stat -c %U $(tty))\r")
        terminal.expect("far alice alice")
        assert "belongs to alice" in cluster.run("bob", "exec", job, "--", "true", status=2).stderr
        assert cluster.admin("exec", job, "--", "id", "-un").stdout == "alice\n"
        cluster.stop()
        terminal.expect("the connection was lost")
        terminal.resize(50, 90)
        terminal.type("echo $kept $(stty size)\r")
        cluster.start()
        terminal.expect("connected again", 240)
        terminal.expect("42 50 90")
        terminal.type("exit\r")
        assert terminal.wait() == 0
    cluster.wait_for_nodes()
    assert cluster.status("alice", job)["state"] == "succeeded"


@pytest.mark.skipif(not find_spec("jupyter_server"), reason="needs jupyter-server")
def test_jupyter_on_another_node_is_reached_at_its_own_link(cluster):
    jupyter = ["python", "-m", "jupyter_server", "--port", 8888, "--no-browser"]
    with terminal_of(cluster, "bob", "run", "--host", "far", "--forward", 8888, "--", *jupyter) as terminal:
        token = terminal.expect(r"http://localhost:8888/\?token=(\w+)\s", 240)[1]
        reply = cluster.head.run("bob", ["python", "-c", AS_A_BROWSER, token])
        assert reply.stdout == "directory\n"
        terminal.type("\x03")
        terminal.expect("Shut ?down this Jupyter server")
        terminal.type("y\r")
        assert terminal.wait() == 0


def test_a_port_is_left_to_a_job_that_runs_on_the_callers_machine(cluster):
    take_port = "import socket; socket.create_server(('127.0.0.1', 8887))"
    result = cluster.run("bob", "run", "--host", "head", "--forward", 8887, "python", "-c", take_port)
    assert "port 8887 needs no forwarding" in result.stderr


def test_a_snapshot_reaches_a_node_that_lacks_its_directory_and_is_unpacked_as_the_user(cluster):
    cluster.shell("bob", "mkdir /tmp/code; cd /tmp/code; echo old >file; head -c 5000000 /dev/urandom >large")
    script = "cat file; stat -c %U file; md5sum large; hostname >made"
    job = cluster.submit("bob", "--snapshot", "--nodes", 2, "--hold", "--", "sh", "-c", script, cwd="/tmp/code")
    digest = cluster.shell("bob", f"echo new >file; md5sum large; duetto release {job}", cwd="/tmp/code").stdout
    assert cluster.wait("bob", job)["state"] == "succeeded"
    for rank in (0, 1):
        assert cluster.run("bob", "logs", job, "--rank", rank).stdout == "old\nbob\n" + digest
    left = [(path.name, path.read_text()) for path in cluster.home("bob").glob(f"duetto-work/{job}-*/*")]
    assert sorted(left) == [("made", "far\n"), ("made", "head\n")]


def test_the_working_directory_of_a_ray_job_reaches_another_node(cluster):
    cluster.head.run("bob", ["python", "-c", AS_RAYS_CLIENT, cluster.http_address], env=cluster.environment("bob"))
    (job,) = json.loads(cluster.run("bob", "list", "--all", "--tag", "ray:far", "--json").stdout)
    assert cluster.run("bob", "logs", "--follow", job["id"]).stdout == "sent to far\n"


def test_a_job_in_an_image_has_its_files_devices_progress_terminal_and_each_signal_once(cluster, image):
    name, path = image
    folder = cluster.shell("alice", "mktemp -d '/tmp/a, \"b\" $c.XXXX'").stdout.strip()
    cluster.shell("alice", "printf given >input", cwd=folder)
    options = ["--image", name, "--snapshot", "--host", "far", "--gpus", 1, "--grace", "5m", "--env", "OVERRIDDEN=$a"]
    options += ["--env", "DUETTO_WORK_ROOT=" + str(work := cluster.home("alice") / Path(folder).name)]
    job = cluster.submit("alice", *options, "--", "sh", "-c", SAVES_WHEN_TOLD, cwd=folder, env=path)
    eventually(lambda: (status := cluster.status("alice", job))["progress"] or status["exit_code"] is not None)
    assert cluster.run("alice", "logs", job).stdout == "image $a gpu=0 inside given\n"
    if name.startswith("localhost"):  # Only podman keeps a record of the container, which must still be removed.
        cluster.restart()
    with terminal_of(cluster, "alice", "exec", job) as terminal:
        terminal.type("echo $(cat /etc/image input) $(stty size) $PYTHONPATH; sh -c 'echo sleep$((2)); sleep 600'\r")
        terminal.expect(r"insidegiven 24 80 /\S+/job_site:/image\r\nsleep2")
        terminal.type("\x03")
        terminal.expect(r"\^C")
        terminal.type("exit 5\r")
        assert terminal.wait() == 5
    cluster.run("alice", "signal", "USR1", job)
    eventually(lambda: "warned" in cluster.run("alice", "logs", job).stdout)
    cluster.run("alice", "cancel", job)
    assert cluster.wait("alice", job)["exit_code"] == 3
    assert cluster.run("alice", "logs", job).stdout.splitlines()[1:] == ["warned", "told"]
    (saved,) = work.glob(f"{job}-*/*")
    assert (saved.name, saved.read_text(), saved.stat().st_uid) == ("saved", "insidegiven", cluster.uids["alice"])
    if name.startswith("localhost"):
        assert cluster.shell("alice", "podman ps --all --quiet", on="far").stdout == ""
        missing = cluster.run("alice", "run", "--image", "localhost/absent", "--host", "far", "true", status=126)
        assert "podman cannot use the image localhost/absent on node far" in missing.stderr


def test_the_output_of_ended_jobs_is_read_while_their_node_is_down(cluster):
    scripts = ["echo short", "true", f"head -c {COPIED_BYTES} /dev/zero; echo long"]
    short, empty, long = (cluster.submit("alice", "--host", "far", "--", "sh", "-c", script) for script in scripts)
    cluster.run("alice", "wait", short, empty, long)
    cluster.leave()
    try:
        assert [cluster.run("alice", "logs", job).stdout for job in (short, empty)] == ["short\n", ""]
        notice, _, rest = cluster.run("alice", "logs", long).stdout.partition("\n")
        assert "out of reach; the service has all but its first 5 bytes" in notice
        assert rest == "\0" * (COPIED_BYTES - 5) + "long\n"
        cluster.run("bob", "logs", short, status=2)
    finally:
        cluster.join()
        cluster.wait_for_nodes()
