"""Each packaged format, on a few invented rows. The public files themselves are tried where they are present."""

from pathlib import Path

import pytest

from duetto.platform.core.jobs import Request
from duetto.platform.formats.packaged import packaged_files
from duetto.simulation import load_topology, load_trace, simulate

SAMPLES = Path(__file__).with_name("samples")
GIB = 1024**3

# By format: the sample, its second job's run time, limit and request, and the rows skipped. That job comes 90 s later.
LOGS = {
    "philly": ("philly.csv", 7200, None, Request(2, milligpus=8000), 0),
    "helios": ("helios.csv", 4000, None, Request(3, milligpus=8000), 0),
    "alibaba-2023": ("alibaba-2023.csv", 800, None, Request(1, 8000, 4 * GIB, 2000, models=("T4", "A10")), 1),
    "alibaba-2025": ("alibaba-2025.csv", 3600, None, Request(1, 32000, 100 * GIB), 1),
    "thetagpu": ("alcf.csv", 1800, 3600, Request(4, milligpus=8000), 0),
    "mira": ("alcf.csv", 1800, 3600, Request(1, 4000), 0),
    "gavel": ("gavel.trace", 300, None, Request(milligpus=4000), 1),
}


def load(name):
    shares_its_columns = LOGS[name][0] == "alcf.csv"
    throughputs = str(SAMPLES / "gavel-throughputs.json")
    return load_trace(SAMPLES / LOGS[name][0], format=name if shares_its_columns else None, throughputs=throughputs)


@pytest.mark.parametrize("name", [*packaged_files("format"), "gavel"])
def test_a_log_is_recognised_read_and_replayed(name):
    log = load(name)
    first, second = log.jobs()
    skipped = sum(jobs for jobs, _ in log.skipped.values())
    assert (log.format, second.job.submitted - first.job.submitted) == (name, 90)
    assert (second.runtime, second.job.limit, second.job.request, skipped) == LOGS[name][1:]
    assert simulate(log, policy="fifo").as_dict()["jobs"] == 2


def test_gavels_speeds_are_relative_to_a_v100():
    assert [dict(entry.job.speeds) for entry in load("gavel").jobs()] == [
        {"v100": 1, "k80": 0.25},
        {"v100": 1, "k80": 0},
    ]


def test_logs_with_the_same_columns_need_their_format_named(refusal):
    assert "choose --format mira or thetagpu" in refusal((SAMPLES / "alcf.csv").read_bytes())


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("alibaba-2023-nodes.csv", [(48, 64 * GIB, [("T4", 4)]), (16, 32 * GIB, [])]),
        ("alibaba-2020-nodes.csv", [(32, 128 * GIB, []), (48, 256 * GIB, [("T4", 2)])]),
        ("philly-nodes.csv", [(64, None, [("gpu", 8)])] * 4),
    ],
)
def test_a_list_of_nodes_is_a_topology(name, nodes):
    machines = load_topology(SAMPLES / name).machines
    assert [(node.cpus, node.memory, [(g.model, g.count) for g in node.devices]) for node in machines] == nodes


def test_a_job_stays_in_its_virtual_cluster():
    replay = simulate(SAMPLES / "philly.csv", SAMPLES / "philly-nodes.csv", "fifo")
    assert [row.node for row in replay.schedule()] == ["red-0", "blue-0", "blue-1"]
