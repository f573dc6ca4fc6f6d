"""Progress reports, from the job's side and from the worker's, and what they mean for a stopped attempt."""

import os
import signal
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from duetto import job
from duetto.actors.worker.attempts import LaunchedAttempt
from duetto.platform.core.jobs import Outcome, Request, Share
from duetto.platform.launch.messages import AttemptResult, Launch
from duetto.platform.launch.progress import ProgressFile

STOPPED, SUCCEEDED, FAILED = Outcome.STOPPED, Outcome.SUCCEEDED, Outcome.FAILED


def read_after(path, *contents):
    reader = ProgressFile(str(path))
    for content in contents:
        path.write_bytes(content)
        reader.refresh()
    return reader.latest and reader.latest.done


@pytest.mark.parametrize(
    "content", [b"1 4\n", b"  1\t4  \r\n", b"0.25 1\n", b"2.5e2 1e3\n", b"0 4\n1 4\n", b"0 4\r1 4\r", b"1 4\n\n"]
)
def test_a_report_is_read_however_it_is_spelt(tmp_path, content):
    assert read_after(tmp_path / "p", content) == 0.25


@pytest.mark.parametrize(
    "rubbish",
    [b"", b"3", b"10 10", b"nan 4\n", b"1 nan\n", b"inf inf\n", b"5 4\n", b"-1 4\n", b"0 0\n", b"1 2 3\n", b"\xff\0\n"],
)
def test_rubbish_leaves_the_last_good_report(tmp_path, rubbish):
    assert read_after(tmp_path / "p", b"1 4\n", rubbish) == 0.25
    assert read_after(tmp_path / "p", b"1 4\n" + rubbish) == 0.25


def test_a_line_without_an_ending_counts_once_its_total_is_seen_twice(tmp_path):
    assert read_after(tmp_path / "p", b"1 4") is None
    assert read_after(tmp_path / "p", b"1 4", b"2 4") == 0.5


def test_a_line_that_is_too_long_to_read_whole_does_not_count(tmp_path):
    assert read_after(tmp_path / "p", b"9" + b"0" * 5000 + b"1 4\n") is None
    assert read_after(tmp_path / "p", b"0 4\n" * 100_000 + b"3 4\n") == 0.75


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.binary() | st.builds(lambda *two: b"%r %r\n" % two, st.floats(), st.floats()), max_size=4))
def test_whatever_is_written_gives_a_fraction_or_nothing(tmp_path, contents):
    assert 0 <= (read_after(tmp_path / "p", *contents) or 0) <= 1


def test_python_reports_reach_the_reader_and_do_no_harm_elsewhere(tmp_path, monkeypatch):
    monkeypatch.delenv("DUETTO_STOP_SIGNAL", raising=False)
    monkeypatch.setenv("DUETTO_PROGRESS", str(tmp_path / "missing/p"))
    job.progress(1, 2)
    handler = signal.getsignal(signal.SIGTERM)  # Ray installs one in any process that has joined it.
    assert not job.should_stop() and signal.getsignal(signal.SIGTERM) is handler
    monkeypatch.setenv("DUETTO_PROGRESS", str(tmp_path / "p"))
    job.progress(123456789, 1e12)
    job.progress(1, 4)
    assert (tmp_path / "p").read_text() == "1.0 4.0\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_the_stop_signal_does_not_end_a_job_while_python_shuts_down(number):
    code = """
import os
from duetto.job import should_stop
class Late:
    def __del__(self, kill=os.kill, write=os.write, pid=os.getpid(), number=int(os.environ["DUETTO_STOP_SIGNAL"])):
        kill(pid, number)
        write(1, b"alive")
late = Late()
should_stop()
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], env={"DUETTO_STOP_SIGNAL": str(number.value)}) == b"alive"
    )


def test_should_stop_sees_the_signal_keeps_other_handlers_and_lets_a_pool_end():
    code = """
import os, signal, sys
before = set(sys.modules)
from duetto.job import should_stop
assert {name.partition(".")[0] for name in set(sys.modules) - before} <= {"duetto", *sys.stdlib_module_names}
import multiprocessing, time
assert not should_stop()
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply(os.getpid)
    pool.apply_async(time.sleep, [600])
    time.sleep(0.1)
assert not should_stop()
os.kill(os.getpid(), signal.SIGTERM)
assert should_stop()
"""
    own_handler = """
import os, signal
from duetto.job import should_stop
seen = []
signal.signal(signal.SIGTERM, lambda *_: seen.append(True))
should_stop()
os.kill(os.getpid(), signal.SIGTERM)
assert should_stop() and seen
"""
    for program in (code, own_handler):
        subprocess.run([sys.executable, "-c", program], env={**os.environ, "DUETTO_STOP_SIGNAL": "15"}, check=True)


@pytest.mark.parametrize(
    ("done", "members", "outcome"),
    [
        (0.9, [(STOPPED, 0)], STOPPED),
        (0.9, [(STOPPED, 1)], STOPPED),
        (1, [(STOPPED, 0)], SUCCEEDED),
        (1, [(STOPPED, 1)], FAILED),
        (1, [(STOPPED, 143)], STOPPED),
        (1, [(STOPPED, 137)], STOPPED),
        (0.9, [(FAILED, 1), (STOPPED, 0)], STOPPED),
        (0.9, [(SUCCEEDED, 0), (STOPPED, 0)], STOPPED),
        (1, [(STOPPED, 0), (STOPPED, 0)], SUCCEEDED),
    ],
)
def test_an_exit_after_the_signal_is_a_stop_unless_all_the_work_was_done(done, members, outcome):
    launch = Launch(1, 1, Request(), (Share("n", "cpu"),) * len(members), (), b"", {})
    results = {rank: AttemptResult(1, 1, *member) for rank, member in enumerate(members)}
    assert LaunchedAttempt(launch, results=results, progress={0: done}).result().outcome is outcome
