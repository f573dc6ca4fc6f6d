import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from duetto.platform.errors import InputError
from duetto.platform.topology import Node, Topology
from duetto.platform.workflows.task_cache import TaskFiles, cached_command
from duetto.platform.workflows.task_files import with_file_sizes
from duetto.workflows import Task, Variant, Workflow, simulate
from tests.support.service import eventually


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DUETTO_PYTHON", sys.executable)


def task(name, command="true", **options):
    return Task(name, cpu=Variant(command, 1), **options)


def run(task, **variables):
    return subprocess.run(cached_command(task, "cpu"), capture_output=True, text=True, env=os.environ | variables)


@pytest.mark.parametrize("command", ["false | cat", "false\ntrue", "false; true", "x=$(false | cat)"])
def test_a_command_fails_if_any_part_of_it_does(command):
    assert run(task("t", command)).returncode == 1


def test_files_give_the_edges_and_their_sizes():
    Path("earlier").write_bytes(b"x" * 7)
    tasks = (
        task("all", inputs=["./a", str(Path("earlier").absolute()), "shards", "tree/leaf", "nobody's"]),
        task("first", outputs={"a": 100, "unread": 5, "shards/1": 20}),
        task("second", outputs=["earlier"]),
        task("third", outputs="tree/", output=3),
        task("told", inputs="a", after={"first": 9}),
    )
    edges = with_file_sizes(Workflow(tasks), Path.cwd()).edges
    assert (edges["all"], edges["told"]) == ({"first": 120, "second": 7, "third": 3}, {"first": 9})


def test_a_file_takes_time_to_reach_another_node():
    cluster = Topology((Node("a", cpus=1), Node("b", cpus=1)), bandwidth=10)
    readers = [Task(name, cpu=Variant(estimate=20), inputs="data") for name in "xy"]
    assert simulate(Workflow([task("w", outputs={"data": 50}), *readers]), cluster, "heft")["makespan"] == 1 + 5 + 20


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([("x", "y"), ("y", "x")], "form a cycle"),
        ([((), "x"), ((), "./x")], "both have the output 'x'"),
        ([("x", "x")], "both its inputs and its outputs"),
    ],
)
def test_contradictory_files_are_refused(files, cause):
    with pytest.raises(InputError, match=cause):
        Workflow([task(str(n), inputs=inputs, outputs=outputs) for n, (inputs, outputs) in enumerate(files)])


def test_a_task_runs_again_only_when_its_command_or_a_file_has_changed():
    def runs(command="cat in/* > out/all"):
        Path("ran").unlink(missing_ok=True)
        assert run(task("t", f"touch ran; {command}", inputs="in", outputs="out/all")).returncode == 0
        return Path("ran").exists()

    Path("in").mkdir()
    Path("in/a").write_text("1")
    assert runs()
    Path("in/a").write_text("1")
    assert not runs()
    before = Path("in/a").stat()
    Path("in/a").write_text("2")
    os.utime("in/a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert runs()
    for change in (Path("in/b").touch, Path("out/all").unlink, lambda: Path("out/all").write_text("edited")):
        change()
        assert runs()
    assert runs("sort in/* > out/all")


@pytest.mark.parametrize(
    ("command", "inputs", "status", "message"),
    [("touch out; exit 3", (), 3, ""), ("true", (), 1, "output out: No such"), ("touch out", "in", 1, "input in: No")],
)
def test_a_run_that_failed_is_never_taken_as_done(command, inputs, status, message):
    failing = task("t", command, inputs=inputs, outputs="out")
    result = run(failing)
    assert (result.returncode, message in result.stderr) == (status, True)
    assert not TaskFiles.of(failing).is_up_to_date()


def test_a_task_that_was_stopped_is_not_done_even_if_it_exits_cleanly():
    stopped = task("t", "trap 'exit 0' TERM; touch out; while :; do sleep 0.05 || true; done", outputs="out")
    with subprocess.Popen(cached_command(stopped, "cpu"), start_new_session=True) as process:
        eventually(Path("out").exists)
        os.killpg(process.pid, signal.SIGTERM)
    assert (process.returncode, TaskFiles.of(stopped).is_up_to_date()) == (143, False)


def test_a_gang_is_done_only_when_every_member_has_succeeded():
    gang = Task("t", cpu=Variant("touch out", nodes=2), outputs="out")
    run(gang, DUETTO_RANK="0")
    assert not TaskFiles.of(gang).is_up_to_date()
    run(gang, DUETTO_RANK="1")
    assert TaskFiles.of(gang).is_up_to_date()
