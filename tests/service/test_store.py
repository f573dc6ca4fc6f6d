import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from duetto import DuettoError, NotFoundError
from duetto.platform.api.access import token_hash
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.jobs import Outcome
from duetto.platform.store import database
from duetto.platform.store.backup import back_up, restore
from duetto.platform.store.store import Store

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("stored", sorted(FIXTURES.glob("store-*.db")), ids=lambda path: path.name)
def test_a_store_of_each_earlier_format_opens_and_its_work_goes_on(unstarted, stored):
    shutil.copy(stored, unstarted.home.store)
    bench = unstarted.start()
    assert bench.store.read("PRAGMA user_version") == [(len(database.MIGRATIONS),)]
    done = bench.status(1)
    assert (done.state, done.name, [one.outcome for one in done.history]) == (
        pb.SUCCEEDED,
        b"caf\xe9",
        ["lost", "succeeded"],
    )
    assert (bench.launches[2].command, bench.launches[2].environment) == ((b"train", b"--fast"), {b"A": b"1"})
    assert [(token.user, token.hash) for token in bench.store.tokens()] == [("bob", token_hash("example"))]
    bench.finish(2)
    assert list(bench.launches) == [4]  # the first task of array 3, which waited for job 2
    assert bench.submit(key="k", command=["train", "--fast"], gpus="v100:2") == 2
    assert bench.submit() == 7
    bench.store.close()


def test_there_is_a_fixture_of_the_present_format():
    assert (FIXTURES / f"store-{len(database.MIGRATIONS)}.db").exists()


def test_a_newer_format_is_refused_by_name(tmp_path):
    Store(tmp_path / "queue.db").close()
    with closing(sqlite3.connect(tmp_path / "queue.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(DuettoError, match="store format 99"):
        Store(tmp_path / "queue.db")


def test_a_migration_that_fails_changes_nothing(tmp_path, monkeypatch):
    Store(tmp_path / "queue.db").close()
    (tmp_path / "next.sql").write_text("DROP TABLE tokens; INSERT INTO nowhere VALUES (1)")
    with monkeypatch.context() as patch, pytest.raises(sqlite3.Error):
        patch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, tmp_path / "next.sql"])
        Store(tmp_path / "queue.db")
    with closing(Store(tmp_path / "queue.db")) as store:
        assert store.tokens() == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: b"not a database" * 500,
        lambda content: content[: len(content) // 2],
        lambda content: content[:20_000] + b"\xff" * 30_000 + content[50_000:],
    ],
    ids=["emptied", "overwritten", "cut", "scribbled"],
)
def test_a_damaged_store_is_reported_and_left_as_it_is(bench, damage):
    bench.submit()
    bench.store.close()
    bench.home.store.write_bytes(damaged := damage(bench.home.store.read_bytes()))
    with pytest.raises(DuettoError, match="queue.db is damaged"):  # noqa: RUF043
        bench.start()
    assert bench.home.store.read_bytes() == damaged


def test_a_missing_store_is_not_replaced_by_an_empty_one(bench):
    bench.submit()
    bench.store.close()
    bench.home.store.unlink()
    with pytest.raises(DuettoError, match="is missing"):
        bench.start()


def test_a_restore_runs_nothing_twice_reuses_no_id_and_keeps_the_old_store(bench, tmp_path):
    done = bench.submit()
    bench.finish(done)
    running, array = bench.submit(cpus=2), bench.submit(array=2)
    back_up(bench.home.store, tmp_path / "copy")
    assert stat.S_IMODE((tmp_path / "copy").stat().st_mode) == 0o600
    later = bench.submit()
    with bench.stopped():
        bench.home.store.write_bytes(b"damaged")
        report = restore(tmp_path / "copy", bench.home)
    assert (report.jobs, report.held, report.replaced.read_bytes()) == (4, 3, b"damaged")
    assert not bench.launches
    assert bench.status(done).state == pb.SUCCEEDED
    assert [attempt.outcome for attempt in bench.status(running).history] == ["lost"]
    bench.call("release", pb.JobIds(ids=[array]))
    assert list(bench.launches) == [array + 1, array + 2]
    assert bench.submit() > later


def test_a_bad_backup_replaces_nothing(bench, tmp_path):
    job = bench.submit()
    (tmp_path / "junk").write_text("junk" * 999)
    (tmp_path / "empty").touch()
    with bench.stopped():
        for name in ("junk", "empty", "absent"):
            with pytest.raises(DuettoError, match=name):
                restore(tmp_path / name, bench.home)
    assert bench.status(job).state == pb.RUNNING


def test_retention_by_age_and_count_leaves_nothing_behind(bench):
    ended = [bench.submit(key=f"k{n}", environment=[b"N=%d" % n], array=2 if n else None, cpus=0.1) for n in range(3)]
    for job in list(bench.launches):
        bench.now += 10
        bench.finish(job, Outcome.FAILED, 1)
    waiting, writer = bench.submit(held=True), bench.scheduler.writer

    assert not writer.expire(before=0, keep=5, most=100)
    assert writer.expire(before=0, keep=3, most=100)  # whole arrays go, or none of their tasks
    with pytest.raises(NotFoundError, match="no longer kept"):
        bench.status(ended[0])
    assert bench.status(ended[1] + 1).state == pb.FAILED

    assert writer.expire(before=bench.now + 1, keep=100, most=100)
    assert [bench.rows(table) for table in ("jobs", "attempts", "environments", "idempotency_keys")] == [1, 0, 1, 0]
    assert len(bench.scheduler.queries.stale_logs("one", 100)) == 5
    assert sum(bench.scheduler.queries.counts().values()) == 1
    assert bench.submit() == waiting + 1
