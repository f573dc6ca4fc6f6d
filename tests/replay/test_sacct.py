# ruff: noqa: E501
import pytest

from duetto.platform.core.jobs import Request
from duetto.platform.formats.tables import text
from duetto.platform.formats.topologies import load_topology
from duetto.platform.formats.traces.drafting import draft_topology
from duetto.platform.formats.traces.onto_topology import put_on_topology
from duetto.platform.formats.traces.sacct import COMMAND, XDMOD_FIELDS

GIB = 1024**3
DAY = "2024-03-14T"
HEADER = (
    "JobID|User|JobName|Partition|Submit|Eligible|Start|End|Elapsed|Timelimit|State|ExitCode|ReqTRES|AllocTRES|NodeList"
)
ROWS = """\
10|ann|train|gpu|@09:00:00|@09:00:00|@09:05:00|@11:05:00|02:00:00|1-00:00:00|COMPLETED|0:0|cpu=8,gres/gpu:a100=4,mem=64G,node=2|cpu=16,gres/gpu:a100=4,gres/gpu=4,gres/gpumem=80G,mem=64G,node=2|g[01-02]
10.batch||batch||@09:05:00|@09:05:00|@09:05:00|@11:05:00|02:00:00||COMPLETED|0:0||cpu=8,mem=32G,node=1|g01
11_3|bo|"sweep|gpu|@09:01:00|@09:10:00|@09:10:30|@09:20:30|10:00|UNLIMITED|CANCELLED by 5|0:15|cpu=1,gres/gpu=1,node=1|cpu=2,gres/gpu:a100=1,node=1|g01
11_[4-9%2]|bo|sweep|gpu|@09:01:00|Unknown|Unknown|Unknown|00:00:00|UNLIMITED|PENDING|0:0|cpu=1,node=1||None assigned
12|bo|oops|cpu|@09:02:00|@09:02:00|@09:03:00|@09:03:00|00:00:00|Partition_Limit|CANCELLED by 5|0:0|cpu=1,node=1||None assigned
13|ann|long|cpu|@09:03:00|@09:03:00|@09:03:00|Unknown|05:00:00|08:00:00|RUNNING|0:0|cpu=1,node=1|cpu=1,node=1|c1
""".replace("@", DAY)
LOG = f"{HEADER}\n{ROWS}"
RECORDS = [dict(zip(HEADER.split("|"), row.split("|"), strict=True)) for row in ROWS.splitlines()]


def printed(fields, *, header=True, separator="|", end=""):
    lines = [fields] * header + [[record.get(field, "") for field in fields] for record in RECORDS]
    return "".join(separator.join(line) + end + "\n" for line in lines)


def fixed_width(width):
    lines = [HEADER.split("|"), ["-" * width] * 15, *(record.values() for record in RECORDS)]
    cut = [[cell if len(cell) <= width else cell[: width - 1] + "+" for cell in line] for line in lines]
    return "".join("".join(f"{cell:>{width}} " for cell in line) + "\n" for line in cut)


def test_jobs_steps_and_skipped_rows_are_all_accounted_for(read):
    log = read(LOG)
    gang, task = log.jobs()
    assert (gang.id, gang.runtime, gang.job.limit, gang.job.user) == ("10", 7200, 86400, "ann")
    assert gang.job.request == Request(nodes=2, millicpus=8000, memory=32 * GIB, milligpus=2000, models=("a100",))
    assert (task.id, task.runtime, task.job.limit, task.job.name) == ("11_3", 600, None, '"sweep')
    assert task.job.request == Request(millicpus=2000, milligpus=1000), "a model that was only given does not bind"
    assert log.steps == 1
    assert log.skipped == {
        "still waiting": (1, "line 5"),
        "never started": (1, "line 6"),
        "still running": (1, "line 7"),
    }


def test_a_held_job_arrives_when_it_became_eligible(read):
    assert read(LOG).table.select("submit", "wait").rows() == [(0, 300), (600, 30)]
    assert read(LOG, arrival="submit").table.select("submit", "wait").rows() == [(0, 300), (60, 570)]


FIELDS = HEADER.split("|")
FORMS = {
    "another order": (printed(FIELDS[::-1]), {}),
    "sacct -p": (printed(FIELDS, end="|"), {}),
    "no elapsed": (printed([field for field in FIELDS if field != "Elapsed"]), {}),
    "open xdmod": (printed(XDMOD_FIELDS, header=False), {}),
    "fields named": (printed(FIELDS, header=False), {"fields": tuple(f"{field.lower()}%30" for field in FIELDS)}),
    "tabs": (printed(FIELDS, separator="\t").replace('"sweep', '"""sweep"'), {}),
    "fixed widths": (fixed_width(90), {}),
    "lower case and a prompt": ("$ sacct -P\n" + HEADER.lower() + "\n" + ROWS, {}),
    "other dates": (LOG.replace(DAY, "14/03/2024 "), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_jobs(read, form):
    content, settings = FORMS[form]
    log, clean = read(content, **settings), read(LOG)
    assert (log.format, log.jobs(), log.steps, list(log.skipped)) == ("sacct", clean.jobs(), 1, list(clean.skipped))


def test_bars_in_a_job_name_do_not_shift_the_columns(read):
    log = read(LOG.replace("|train|", "|a|b||c|") + "14|cut|short\n")
    assert [entry.job.name for entry in log.jobs()] == ["a|b||c", '"sweep']
    assert log.jobs()[0].job.request == read(LOG).jobs()[0].job.request
    assert log.skipped["row does not line up with the columns"] == (1, "line 8")


def test_overlapping_exports_count_once_and_a_requeued_job_twice(read):
    again = ROWS.splitlines()[0].replace("09:05:00", "12:00:00")
    log = read(f"{LOG}{LOG}{again}\n")
    assert sorted(log.table["id"]) == ["10", "10#2", "11_3"]
    assert log.skipped["listed twice"].jobs == 2


@pytest.mark.parametrize(
    ("fields", "values", "request_"),
    [
        ("NNodes|NCPUS|ReqMem", "2|8|1Gc", Request(nodes=2, millicpus=4000, memory=4 * GIB)),
        ("NNodes|NCPUS|ReqMem", "2|8|1Gn", Request(nodes=2, millicpus=4000, memory=GIB)),
        ("NNodes|AllocCPUS|ReqMem", "2|8|2048M", Request(nodes=2, millicpus=4000, memory=GIB)),
        ("NNodes|NCPUS|ReqMem", "1K|2048|2147486448Mn", Request(nodes=1024, millicpus=2000)),
        ("NNodes|ReqGRES", "2|gpu:k80:2", Request(nodes=2, milligpus=2000, models=("k80",))),
        ("AllocTRES", "cpu=1,gres/fpga=2,mem=1.5G", Request(memory=3 * GIB // 2, fpgas=2)),
    ],
)
def test_resources_are_per_node_whichever_fields_give_them(read, fields, values, request_):
    (entry,) = read(f"JobID|Submit|ElapsedRaw|TimelimitRaw|{fields}\n1|1700000000|5|2|{values}\n").jobs()
    assert (entry.job.request, entry.job.limit) == (request_, 120)


def test_output_that_cannot_be_replayed_says_how_to_make_it(refusal):
    assert "no column 'Submit'; export the log with: sacct " in refusal(
        "JobID|JobName|State|Elapsed\n1|a|FAILED|00:00:01\n"
    )
    assert "was cut to fit its column; use sacct -P" in refusal(fixed_width(20))
    assert "use sacct -P" in refusal(printed(FIELDS, separator=",").replace('"', ""))
    assert "line 2, Start: 'Ystday 09:05'" in refusal(LOG.replace(f"{DAY}09:05:00", "Ystday 09:05"))


def test_the_drafted_nodes_are_as_large_as_their_fullest_moment(read):
    nodes = draft_topology(read(LOG)).topology.machines
    assert [(n.name, n.cpus, n.memory, n.devices[0].model, n.devices[0].count) for n in nodes] == [
        ("g01", 10, 32 * GIB, "a100", 3),
        ("g02", 8, 32 * GIB, "a100", 2),
    ]
    assert nodes[0].labels == {"partition.gpu": "yes"}


COMMANDS = ["sbatch a.sh", "sbatch --wrap echo one\n\n# two | tee log\n3 + 4\nend", "a | b\nc", "\nlast"]


@pytest.mark.parametrize("block", [text.BLOCK, 30])
@pytest.mark.parametrize("end", ["", "|"])
@pytest.mark.parametrize("place", range(6))
def test_line_breaks_in_a_field_make_no_further_rows(read, monkeypatch, place, end, block):
    def line(cells, free):
        return "|".join([*cells[:place], free, *cells[place:]]) + end + "\n"

    times = [f"{DAY}09:00:00", f"{DAY}09:00:00", f"{DAY}10:00:00"]
    content = line(["JobID", "Submit", "Start", "End", "State"], "JobName")
    content += "".join(line([str(number), *times, "COMPLETED"], free) for number, free in enumerate(COMMANDS))
    last = content.count("\n") + 1
    monkeypatch.setattr(text, "BLOCK", block)
    log = read(content + line(["9", *times, "PENDING"], "x"))
    assert [(entry.id, entry.runtime, entry.job.name.split()) for entry in log.jobs()] == [
        (str(number), 3600, free.split()) for number, free in enumerate(COMMANDS)
    ]
    assert log.skipped == {"still waiting": (1, f"line {last}")}


def test_text_after_the_last_row_does_not_spoil_it(read):
    log = read(LOG + "ann@login:~$ \n")
    assert (log.jobs(), log.skipped["still running"].jobs) == (read(LOG).jobs(), 1)


def jobs_with(*rows):
    """Each row is an id, a partition, AllocTRES and a node list, and may end with a state."""
    times = f"{DAY}09:00:00|{DAY}09:00:00|{DAY}10:00:00"
    lines = ("|".join([times, *row, "COMPLETED"][:6]) + "\n" for row in rows)
    return "Submit|Start|End|JobID|Partition|AllocTRES|NodeList|State\n" + "".join(lines)


def test_the_advised_command_keeps_requeued_runs_and_siblings_elsewhere_are_skipped(read):
    assert "D" in COMMAND.split()[1]
    log = read(jobs_with(("1", "p", "cpu=1", "a", "REQUEUED"), ("2", "p", "cpu=1", "a", "REVOKED")))
    assert (log.table["id"].to_list(), list(log.skipped)) == (["1"], ["ran on another cluster of the federation"])


def test_time_spent_suspended_is_not_run_time(read):
    log = read(f"JobID|Submit|Start|End|Suspended\n1|{DAY}09:00:00|{DAY}09:00:00|{DAY}10:00:00|00:15:00\n")
    assert log.jobs()[0].runtime == 2700


def test_a_job_on_unlike_nodes_fits_the_nodes_that_it_ran_on(read, write):
    nodes = load_topology(write("NODELIST|CPUS|MEMORY|GRES\nbig|64|9000|gpu:4\nsmall|32|9000|gpu:1\n", "nodes"))
    log = read(jobs_with(("1", "", "cpu=96,gres/gpu=5,node=2", "big,small"), ("2", "", "cpu=8,node=2", "big,small")))
    assert "1 jobs had GPUs that do not divide evenly" in log.notes[0]
    fitted = put_on_topology(log, nodes)
    assert [entry.job.request for entry in fitted.jobs] == [Request(2, 32000, milligpus=1000), Request(2, 4000)]
    assert "1 jobs were spread unevenly" in fitted.notes[0]


def test_shards_and_mps_are_parts_of_a_gpu(read, write):
    content = jobs_with(
        ("1", "", "cpu=1,gres/shard=2", "g"),
        ("2", "", "cpu=1,gres/shard:a100=4,gres/shard=4", "g"),
        ("3", "", "cpu=1,gres/mps=30", "g"),
        ("4", "", "cpu=1,gres/gpu=1,gres/gpumem=10G", "g"),
    )

    def amounts(log, topology):
        fitted = put_on_topology(log, topology)
        return [entry.job.request.milligpus for entry in fitted.jobs], len(fitted.notes)

    drafted = draft_topology(read(content)).topology
    assert [(group.model, group.count) for group in drafted.nodes[0].devices] == [("a100", 3)]
    assert amounts(read(content), drafted) == ([500, 1000, 300, 1000], 1), "assumed, and said"
    assert amounts(read(content, shards_per_gpu=8), drafted) == ([250, 500, 300, 1000], 0)
    listed = load_topology(write("NODELIST|CPUS|MEMORY|GRES\ng|8|9000|gpu:a100:2,shard:a100:32(S:0)\n", "nodes"))
    assert amounts(read(content), listed) == ([125, 250, 300, 1000], 0)


def test_a_heterogeneous_job_is_one_job_where_one_request_can_describe_it(read):
    log = read(
        jobs_with(
            ("1+0", "p", "cpu=2,node=1", "a"),
            ("1+0.batch", "", "cpu=2,node=1", "a"),
            ("1+1", "p", "cpu=10,node=2", "b[1-2]"),
            ("3+0", "p", "cpu=2,node=1", "a"),
            ("3+1", "p", "cpu=4,node=1", "a"),
            ("5+0", "p", "cpu=2,node=1", "a"),
            ("5+1", "gpu", "cpu=1,gres/gpu=1,node=1", "g"),
        )
    )
    assert [(entry.id, entry.job.request) for entry in log.jobs()] == [
        ("1", Request(3, 4000)),
        ("3", Request(1, 6000)),
        ("5+0", Request(1, 2000)),
        ("5+1", Request(milligpus=1000)),
    ]
    assert log.steps == 3
    assert "they need not start together" in log.notes[1]


def test_a_drafted_node_has_each_gpu_model_that_it_ran(read):
    log = read(
        jobs_with(
            ("1", "", "gres/gpu=2,gres/gpu:small=2", "g1"),
            ("2", "", "gres/gpu=1,gres/gpu:large=1", "g1"),
            ("3", "", "gres/gpu=1,gres/gpu:v100=1", "g2"),
            ("4", "", "gres/gpu=1", "g2"),
            ("5", "", "gres/gpu=2,gres/gpu:small=1,gres/gpu:v100=1,node=2", "g[1-2]"),
            ("6", "", "cpu=1", "c"),
        )
    )
    models = {node.name: {g.model: g.count for g in node.devices} for node in draft_topology(log).topology.nodes}
    assert models == {"c": {}, "g1": {"large": 1, "small": 3}, "g2": {"v100": 3}}
