"""Damage that SQLite does not notice."""

import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from duetto import DuettoError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.jobs import Outcome
from duetto.platform.store.backup import back_up


@contextmanager
def killed(bench, tmp_path):
    """Gives the write-ahead log, with the files as `kill -9` would leave them. The service starts again afterwards."""
    shutil.copytree(bench.home.root, tmp_path / "as-killed")
    with bench.stopped():
        shutil.rmtree(bench.home.root)
        (tmp_path / "as-killed").rename(bench.home.root)
        yield Path(f"{bench.home.store}-wal")


def repairs(bench):
    return " ".join(note for _, note in bench.store.setting("repairs", []))


def test_a_kill_alone_needs_no_repair(bench, tmp_path):
    job = bench.submit()
    with killed(bench, tmp_path):
        pass
    assert (repairs(bench), list(bench.launches), bench.stops, bench.submit()) == ("", [job], [], job + 1)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_lost_commits_are_named_run_nothing_again_and_reuse_no_id(bench, tmp_path, damage):
    ended, running, waiting = bench.submit(), bench.submit(), bench.submit()
    sound = Path(f"{bench.home.store}-wal").stat().st_size
    bench.finish(ended)
    bench.finish(waiting)
    lost = [bench.submit(held=True) for _ in range(2)]
    lost_token = bench.store.add_token(b"lost", "bob", False, bench.now)
    with killed(bench, tmp_path) as log:
        content = bytearray(log.read_bytes())
        content[sound + 100] ^= 1
        log.write_bytes(content[: sound + 50] if damage == "cut" else content)
        with pytest.raises(DuettoError, match="jobs 4 to 5"):
            back_up(bench.home.store, tmp_path / "copy")
    assert "jobs 4 to 5" in repairs(bench)
    assert [(stop.job, stop.only_if_waiting) for stop in bench.stops] == [(ended, True), (running, True)]
    bench.finish(ended, Outcome.RETURNED, None, ran=False)  # Its node has forgotten it, and does not start it.
    bench.finish(running)
    assert not bench.launches
    assert [(bench.status(job).state, bench.status(job).held) for job in (ended, running, waiting)] == [
        (pb.PENDING, True),
        (pb.SUCCEEDED, False),
        (pb.PENDING, True),
    ]
    new = bench.submit()
    assert new > max(lost) and bench.store.add_token(b"new", "eve", False, bench.now) > lost_token
    with bench.stopped():
        pass
    assert len(bench.store.setting("repairs")) == 1 and not bench.status(new).held


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE jobs SET spec = x'ffff' WHERE id = 1",
        "UPDATE jobs SET spec = x'ffff', checksum = NULL WHERE id = 1",
        "UPDATE jobs SET spec = CAST(replace(spec, 'work', 'worm') AS BLOB) WHERE id = 1",
        "UPDATE attempts SET allocation = replace(allocation, 'node', 'nude') WHERE job = 1",
        "UPDATE environments SET content = CAST('A=2' AS BLOB) WHERE content = CAST('A=1' AS BLOB)",
    ],
)
def test_a_damaged_job_is_named_and_fails_alone(bench, tmp_path, damage):
    damaged, other = bench.submit(), bench.submit(environment=[b"B=1"])
    dependant = bench.submit(environment=[b"B=1"], after_any=damaged)
    with bench.stopped():
        with closing(sqlite3.connect(bench.home.store)) as connection, connection:
            connection.execute(damage)
        with pytest.raises(DuettoError, match="job 1 cannot be read"):
            back_up(bench.home.store, tmp_path / "copy")
        assert not (tmp_path / "copy").exists()
    assert "job 1 cannot be read" in repairs(bench)
    assert (bench.status(damaged).state, list(bench.launches)) == (pb.FAILED, [other, dependant])
    assert len(bench.call("list_jobs", pb.ListRequest(with_history=True)).jobs) == 3
    back_up(bench.home.store, tmp_path / "copy")


@pytest.mark.parametrize("value", ["{not json", '"text"', '{"ann": "x"}', "[[NaN]]"])
@pytest.mark.parametrize("name", ["fair_share", "learnt", "program_names"])
def test_the_service_starts_with_learnt_state_that_it_cannot_use(bench, name, value):
    with bench.stopped(), closing(sqlite3.connect(bench.home.store)) as connection, connection:
        connection.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, value))
    assert bench.submit() in bench.launches


def test_a_task_whose_own_spec_is_damaged_fails_alone(bench):
    array = bench.submit(array=2, held=True)
    bench.client().update(array + 1, cpus=2)
    with bench.stopped(), closing(sqlite3.connect(bench.home.store)) as store, store:
        store.execute("UPDATE task_specs SET spec = x'00'")
    assert [bench.status(array + task).state for task in (1, 2)] == [pb.FAILED, pb.PENDING]
    assert f"job {array + 1} " in repairs(bench)
