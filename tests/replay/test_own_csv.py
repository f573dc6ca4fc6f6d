import gzip
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from duetto.platform.core.jobs import Job, Request
from duetto.platform.formats.tables import text
from duetto.platform.formats.traces.writer import RecordedRun, write_trace
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceGroup, Node, Topology

CLEAN = """\
id,submit,runtime,gpus,memory,user,limit,speed.v100
007,0,1200.5,0.5,1024,ann,,2
b,30,60,2,,bo,7200,0
"""


def test_every_column_means_what_the_format_says(read):
    first, second = read(CLEAN).jobs()
    assert first == TraceJob(
        Job(1, Request(memory=1024, milligpus=500), 0, user="ann", speeds=(("v100", 2),)), 1200.5, "007"
    )
    assert second == TraceJob(
        Job(2, Request(milligpus=2000), 30, user="bo", limit=7200, speeds=(("v100", 0),)), 60, "b"
    )


SAVED_AS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".5", ",5"),
    "german thousands": CLEAN.replace(",", ";")
    .replace("1200.5", "1.200,5")
    .replace("0.5", "0,5")
    .replace("7200", "7.200"),
    "english thousands": CLEAN.replace("7200", '"7,200"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padding": CLEAN.replace(",", " , "),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "title": "Jobs, March\n\n" + CLEAN,
    "comments": "# made by hand\n" + CLEAN + "# the end, really\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "capitals": CLEAN.replace("id,submit,runtime,gpus", "ID,Submit,Run Time,GPUs"),
    "header repeated": CLEAN.replace("\nb,", "\n" + CLEAN.splitlines()[0] + "\nb,"),
    "units": CLEAN.replace("7200", "2h").replace("1024", "1KiB").replace(",60,", ",0:01:00,"),
    "words for nothing": CLEAN.replace("ann,,", "ann,UNLIMITED,").replace("2,,bo", "2,N/A,bo"),
    "unsorted": "\n".join(CLEAN.splitlines()[line] for line in (0, 2, 1)),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, way):
    assert read(SAVED_AS[way]).jobs() == read(CLEAN).jobs()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-03-13T23:59:30", "2024-03-14T00:01:00"),
        ("2024-03-13 23:59:30.25", "2024-03-14 00:01:00.25"),
        ("2024-03-13T23:59:30Z", "2024-03-14T02:01:00+02:00"),
        ("2024/03/13 23:59:30", "2024/03/14 00:01"),
        ("13/03/2024 23:59:30", "14/03/2024 0:01:00"),
        ("3/13/24 11:59:30 PM", "3/14/24 12:01:00 AM"),
        ("01.03.2024 23:59:30", "02.03.2024 00:01:00"),
        ("13 Mar 2024 23:59:30", "14-Mar-2024 00:01:00"),
    ],
)
def test_dates_become_seconds_from_the_first_submission(read, first, second):
    assert read(f"id,submit,runtime\na,{first},1\nb,{second},1\n").table["submit"].to_list() == [0, 90]


def test_what_is_ambiguous_is_asked_about_and_can_be_answered(read, refusal):
    dates = "id,submit,runtime\na,01/02/2024 00:00,1\nb,02/02/2024 00:00,1\n"
    assert "line 2, submit: '01/02/2024 00:00' has its day or its month first" in refusal(dates)
    assert read(dates, day_first=True).table["submit"][1] == 86400
    assert read(dates, date_format="%m/%d/%Y %H:%M").table["submit"][1] == 31 * 86400
    days = "id,submit,runtime\na,45355.25,1\nb,45355.75,1\n"
    assert "may be a spreadsheet's dates" in refusal(days)
    assert [read(days, time_unit=unit).table["submit"].diff()[1] for unit in "ds"] == [43200, 0.5]
    numbers = "id;submit;runtime\na;0;1.234\n"
    assert "line 2, runtime: '1.234' has a decimal mark or a thousands mark" in refusal(numbers)
    assert [read(numbers, decimal=mark).table["runtime"][0] for mark in ("point", "comma")] == [1.234, 1234]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c,0,soon", "line 5, runtime: 'soon' is not a duration"),
        ("c,0,-1", "line 5, runtime: '-1' is negative"),
        ("c,0,nan", "line 5, runtime: 'nan' is missing"),
        ("c,0,inf", "line 5, runtime: 'inf' is too large"),
        ("c,0", "line 5, runtime: is missing"),
        (",0,1", "line 5, id: is missing"),
        ("c,1700000000000,1", "line 5, submit: '1700000000000' is too large; set trace.time_unit=ms"),
        ("c,2024-01-01,1", "line 5, submit: '2024-01-01' is not a number of seconds"),
        ("c,0,1,1.5", "line 5, gpus: '1.5' is neither whole nor part of one GPU"),
        ("c,0,1,1,lots", "line 5, memory: 'lots' is not a size"),
        ("c,0,1,1,1,ann,0", "line 5, limit: '0' must be above 0"),
        ("c,0,1,1,1,Lee, Ann,60,1", "line 5: 9 cells under 8 columns"),
        ('c,0,1,1,1,"ann', "line 5: a quotation is not closed"),
        ("Total,30,1260.5", "line 5: 'Total' is a sum, not a job"),
        ("b,0,1", "line 5, id: 'b' is a duplicate"),
    ],
)
def test_a_bad_row_is_refused_with_its_line_column_and_cause(refusal, row, message):
    assert f"log, {message}" in refusal(f"{CLEAN}\n{row}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("id,submit,runtime\n", "no jobs"),
        ("id,submit,length\n1,2,3\n", "no column 'runtime'"),
        ("id,submit,runtime,RunTime\n1,2,3,4\n", "is there twice"),
        ("a,b\n1,2\n", "not a job log that Duetto knows"),
        ('{"jobs": []}', "JSON is not read"),
        (CLEAN.encode("utf-16"), "save it as CSV in UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged or cut short"),
        pytest.param(gzip.compress(b"x" * 10_000_000, mtime=0), "a line is longer than the limit", id="endless line"),
    ],
)
def test_a_file_that_is_not_a_trace_is_refused_with_the_cause(refusal, content, message):
    assert message in refusal(content)


def test_any_restart_cost_makes_a_job_resumable_and_is_written_back(read, refusal):
    content = "id,submit,runtime,restart,reports,speed.a,speed.b,true_speed.a\n"
    jobs = read(content + "1,0,9,2m,60,,0,3\n2,0,9,0,,,,\n3,0,9,,1m,,,\n").jobs()
    assert [(entry.job.resumable, entry.job.restart, entry.reports) for entry in jobs] == [
        (True, 120, 60),
        (True, 0, None),
        (False, 0, 60),
    ]
    assert (jobs[0].job.speeds, jobs[0].speeds, jobs[0].job.estimate) == ((("b", 0),), (("a", 3),), None)
    for some in (jobs, jobs[1:2]):
        file = io.StringIO()
        write_trace(some, file)
        assert [entry.job.resumable for entry in read(file.getvalue()).jobs()] == [e.job.resumable for e in some]
    assert "line 2, reports: '0' must be above 0" in refusal(content + "1,0,9,0,0,,,\n")
    assert "line 2, restart: '-5' is negative" in refusal(content + "1,0,9,-5,,,,\n")


def test_an_exported_history_keeps_each_run_and_where_a_job_may_run(read, refusal):
    request = Request(milligpus=1000, labels=(("disk", "ssd"),), hosts=("a", "b"))
    jobs = [TraceJob(Job(1, request, 5, resumable=True), 300, "7"), TraceJob(Job(2, Request(), 6), 1, "8")]
    file = io.StringIO()
    write_trace(jobs, file, runs={"7": [RecordedRun(10, 70, "k80"), RecordedRun(200, 260.5, "v100", "succeeded", 1)]})
    log = read(file.getvalue())
    assert log.jobs() == jobs
    assert log.table.select("wait", "held", "stops", "ran_on").rows() == [(135, 120.5, 1, "v100"), (None,) * 4]
    for wrong in ("soon", "9-3@a", "0-10|5-20"):
        assert f"line 2, runs: '{wrong}' is not a list of runs" in refusal(f"id,submit,runtime,runs\n1,0,1,{wrong}\n")


def test_a_misspelt_column_is_reported(read):
    assert read("id,submit,runtime,gpu\n1,0,1,4\n").ignored_columns == ["gpu"]


def test_models_are_matched_whatever_their_case(read):
    topology = Topology((Node("n", devices=(DeviceGroup("gpu", "v100"),)),))
    (entry,) = read("id,submit,runtime,models,SPEED.V100\n1,0,1,V100,3\n").jobs(topology)
    assert (entry.job.speeds, entry.job.request.models) == ((("v100", 3),), ("v100",))


def test_blocks_do_not_change_jobs_or_line_numbers(read, refusal, monkeypatch):
    content = "id,submit,runtime,name\n" + "".join(f'{n},{n},1,"two\nlines"\n' for n in range(9))
    whole = read(content).jobs()
    monkeypatch.setattr(text, "BLOCK", 40)
    assert read(content).jobs() == whole
    assert whole[8].job.name == "two\nlines"
    assert "line 20, runtime" in refusal(content + "x,0,bad,\n")


WORDS = st.text("=+-@',\";|#é<\n ab", max_size=6).map(str.strip)
TIMES = st.floats(0, 1e9)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(WORDS, TIMES, st.none() | TIMES, st.sampled_from([0, 250, 4000])), min_size=1, max_size=4))
def test_a_written_trace_reads_back_the_same_and_holds_no_formula(read, rows):
    jobs = [
        TraceJob(
            Job(n, Request(milligpus=gpus, models=("a", "b")), n, name=name, estimate=estimate, speeds=(("a", 0),)),
            runtime,
            f"-{n}",
        )
        for n, (name, runtime, estimate, gpus) in enumerate(rows, 1)
    ]
    file = io.StringIO()
    write_trace(jobs, file, {"-1": 2.5})
    log = read(file.getvalue())
    assert log.jobs() == jobs
    assert log.table["wait"][0] == 2.5
    assert file.getvalue().splitlines()[1].startswith("'-1,")
