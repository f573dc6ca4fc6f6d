import csv

import pytest

from duetto.platform.core.jobs import Request
from duetto.platform.formats.tables import text
from duetto.platform.formats.topologies import load_topology
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.formats.traces.settings import TraceSettings

SWF = """\
; MaxProcs: 64
; Note: 1 2 3
  1   0  5 100  4 -1 -1  8 200 1024 1  7 1 -1 -1 -1 -1 -1
  2  10 -1  50  2 -1 -1 -1  -1   -1 0 -1 1 -1 -1 -1 -1 -1
  2  10 -1  20  2 -1 -1 -1  -1   -1 2 -1 1 -1 -1 -1 -1 -1
; a remark
  3  20  0  -1  2 -1 -1  2  60   -1 5  7 1 -1 -1 -1 -1 -1
"""
MAPPING = """\
columns:
  submit: {column: queued, unit: ms}
  start: {column: began, unit: ms}
  end: {column: ended, unit: ms}
  total_gpus: cards
  memory: {column: ram, unit: MiB, missing: [-1]}
  cpus: {value: 4}
  user: who
gpus_per_node: 4
"""
MAPPED = "who,queued,began,ended,cards,ram,team\nann,1000,3000,63000,6,512,a\nbo,2000,,,1,-1,a\ncy,0,0,10,1,-1,b\n"


def test_swf_prefers_what_was_asked_for_and_knows_its_machine(read):
    log = read(SWF)
    first, second = log.jobs()
    assert (first.job.request, first.job.limit, first.job.user) == (Request(millicpus=8000, memory=8 << 20), 200, "7")
    assert (second.job.request, second.job.limit, second.job.user) == (Request(millicpus=2000), None, "")
    assert (log.skipped, log.steps, log.machine.nodes[0].cpus) == ({"no run time": (1, "line 7")}, 1, 64)


def test_a_bad_swf_row_is_refused_with_its_line(refusal):
    assert "line 8, job: '4' starts a row of fewer than SWF's 18 fields" in refusal(SWF + "4 30 0 10\n")
    assert "line 3, runtime: 'x' is not a number" in refusal(SWF.replace("5 100", "5 x"))


def test_a_mapping_converts_units_and_derives_what_is_missing(read, write):
    log = read(MAPPED, format=str(write(MAPPING, "mapping.yaml")), where={"Team": ("a",)})
    (entry,) = log.jobs()
    assert (entry.id, entry.job.submitted, entry.runtime, log.table["wait"][0]) == ("1", 1, 60, 2)
    assert entry.job.request == Request(nodes=2, millicpus=4000, memory=512 << 20, milligpus=3000)
    assert log.skipped == {"never started": (1, "line 3"), "Team is not a": (1, "line 4")}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("user: who", "owner: who", "'owner' is not a field"),
        ("user: who", "user: whom", "no column 'whom'; it has who, queued"),
        ("  end: {column: ended, unit: ms}\n", "", "needs `runtime`, or `start` and `end`"),
        ("unit: MiB", "unit: furlongs", "is not a size"),
        (", missing: [-1]", "", "line 3, ram: '-1' is negative"),
    ],
)
def test_a_bad_mapping_is_refused_with_the_cause(refusal, write, old, new, message):
    assert message in refusal(MAPPED, format=str(write(MAPPING.replace(old, new), "mapping.yaml")))


PUBLIC = {
    "philly/philly.csv": ("philly", 82247, 0),
    "helios/helios_venus_2vc_sept.csv": ("helios", 1867, 0),
    "alibaba-gpu-2023/openb_pod_list_gpuspec33.csv": ("alibaba-2023", 7255, 897),
    "alibaba-gpu-2025/disaggregated_DLRM_trace.csv": ("alibaba-2025", 12390, 11481),
    "alcf/data_thetagpu.csv": ("thetagpu", 22606, 0),
    "swf/lublin_256.swf": ("swf", 10000, 0),
    "slurm/pozidriv.log": ("sacct", 11285, 419),
    "slurm/sacct_dump2110.log": ("sacct", 1, 4),
    "slurm/sacct_gpu_sample.txt": ("sacct", 14, 2),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_logs_are_recognised_and_every_row_is_counted(shared, name):
    log = read_trace(shared / "data/traces" / name, TraceSettings(format="thetagpu" if "alcf" in name else None))
    assert (log.format, log.table.height, sum(jobs for jobs, _ in log.skipped.values())) == PUBLIC[name]


def test_the_quirks_of_public_logs_are_minded(shared, refusal):
    traces = shared / "data/traces"
    helios = read_trace(traces / "helios/helios_venus_2vc_sept.csv").jobs()[0]
    assert (helios.job.submitted, helios.job.limit, helios.job.request) == (5835, None, Request(16, milligpus=8000))
    philly = read_trace(traces / "philly/philly.csv", TraceSettings(where={"cluster": ("6214e9",)}))
    entry = philly.jobs(load_topology(traces / "philly/philly_vc.csv"))[0]
    assert entry.job.request.labels == (("partition.6214e9", "yes"),)
    pod = read_trace(traces / "alibaba-gpu-2023/openb_pod_list_default.csv").jobs()[1]
    assert pod.job.request == Request(millicpus=6000, memory=12288 << 20, milligpus=460)
    assert "choose --format mira or thetagpu" in refusal((traces / "alcf/data_mira.csv").read_bytes())
    assert "creation_time" in refusal((traces / "alibaba-gpu-2023/openb_pod_list_multigpu50.csv").read_bytes())


@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        ("gavel/0e4a51.trace", "known-0e4a51-4"),
        ("swf/KTH-SP2-1996-2.1-cln.swf", "log-kth-0"),
        ("alcf/data_mira.csv", "log-mira-0"),
    ],
)
def test_readers_agree_with_the_independently_made_scenarios(shared, scenarios, name, scenario):
    table = str(shared / "data/profiles/gpu/gavel/simulation_throughputs.json")
    settings = TraceSettings(format="mira" if "mira" in name else None, throughputs=table)
    jobs = read_trace(shared / "data/traces" / name, settings).jobs()
    with (scenarios / scenario / "trace.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [min(entry.runtime, entry.job.limit or 1e12) for entry in jobs] == pytest.approx(
        [float(row["runtime"]) for row in rows]
    )
    assert [entry.job.request.amount / 1000 for entry in jobs] == [int(row.get("gpus", row["cpus"])) for row in rows]
    assert [dict(entry.job.speeds).get("k80", 1) for entry in jobs] == [float(row.get("speed.k80", 1)) for row in rows]


def swf_rows(*rows):
    """Each row is a job's number, submission, wait, run time and status."""
    return "".join(
        f"{n} {at} {wait} {ran} 4 -1 -1 4 900 -1 {status} 7 1 -1 -1 -1 -1 -1\n" for n, at, wait, ran, status in rows
    )


@pytest.mark.parametrize("block", [text.BLOCK, 100])
def test_a_preempted_swf_job_counts_once_with_or_without_its_summary(read, monkeypatch, block):
    def parts(job, last):
        return (job, job, 5, 100, 2), (job, -1, 20, 50, 2), (job, -1, 10, 30, last)

    monkeypatch.setattr(text, "BLOCK", block)
    rows = (*parts(1, 3), (2, 2, 35, 180, 1), *parts(2, 3), *parts(3, 4), *parts(4, 1), (5, 5, 35, 180, 1))
    log = read("; Preemption: Yes\n" + swf_rows(*rows))
    assert log.table["id", "submit", "wait", "runtime"].rows() == [(str(n), n, 35, 180) for n in range(1, 6)]
    assert (log.skipped, log.steps) == ({}, len(rows) - 5)


@pytest.mark.parametrize("width", [18, 21])
@pytest.mark.parametrize("header", [True, False])
def test_a_table_of_numbers_is_not_taken_for_swf(refusal, width, header):
    names = ",".join(f"c{n}" for n in range(width)) + "\n"
    row = ",".join(["1" if header else "40"] * width) + "\n"
    assert "not a job log that Duetto knows" in refusal(names * header + row * 3)


def test_swf_is_known_without_its_comments_and_under_its_own_names(read):
    rows = swf_rows((1, 0, 5, 100, 1))
    names = ",".join(["Job Number", "Submit Time", "Wait Time", "Run Time", *"abcdefghijklmn"]) + "\n"
    assert read(names + rows.replace(" ", ",")).jobs() == read(rows).jobs() == read("; Version: 2.2\n" + rows).jobs()


@pytest.mark.parametrize(
    ("header", "values", "request_"),
    [
        ("job_id,user,partition,submit_time,start_time,end_time,state", "1,ann,p,0,60,120,COMPLETED", Request()),
        ("JobID,User,Submit,Start,End,gpus", "1,ann,0,60,120,2", Request(milligpus=2000)),
        ("id,submit,duration,num_nodes,num_cores,mem_mb", "a,0,60,2,8,2", Request(2, 4000, 1 << 20)),
        ("Job Number;Queued At;Elapsed;Owner", "1;0;0:01:00;ann", Request()),
    ],
)
def test_other_columns_get_a_mapping_that_works(read, refusal, write, header, values, request_):
    advice, mapping = refusal(f"{header}\n{values}\n").splitlines()
    assert "--format mapping.yaml" in advice
    (entry,) = read(f"{header}\n{values}\n", format=str(write(mapping, "mapping.yaml"))).jobs()
    assert (entry.runtime, entry.job.request) == (60, request_)


def test_total_cpus_are_divided_among_nodes(read, write):
    mapping = write("columns: {submit: a, runtime: b, total_cpus: c, nodes: d}\ncpus_per_node: 32", "mapping.yaml")
    jobs = read("a,b,c,d\n0,1,96,4\n0,1,48,\n0,1,3,\n", format=str(mapping)).jobs()
    assert [entry.job.request for entry in jobs] == [Request(4, 24000), Request(2, 24000), Request(1, 3000)]
