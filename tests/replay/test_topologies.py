import tarfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from duetto.platform.errors import InputError
from duetto.platform.formats.hostlists import expand_hosts
from duetto.platform.formats.packaged import packaged_files
from duetto.platform.formats.topologies import load_topology, topology_as_yaml
from duetto.platform.formats.traces.drafting import draft_topology
from duetto.platform.simulation.simulator import simulate
from duetto.policies.heuristics.greedy import Fifo

SINFO = """\
NODELIST|PARTITION|CPUS|MEMORY|GRES
g[08-09]|gpu*|32|1024|gpu:a100:4(S:0-1),gpu:1080:2(S:0,1),mps:400
g08|debug|32|1024|gpu:a100:4(S:0-1),gpu:1080:2(S:0,1),mps:400
old|gpu*|8|1|gpu:2
c1|cpu|64|2048|(null)
"""


def gpus(topology):
    return sum((Counter({group.model: group.count}) for node in topology.machines for group in node.devices), Counter())


@pytest.mark.parametrize("name", packaged_files("topology"))
def test_packaged_topologies_load_and_survive_being_written(write, name):
    topology = load_topology(name)
    assert load_topology(write(topology_as_yaml(topology), "copy.yaml")) == topology


@pytest.mark.parametrize("name", ["cloud", "embedded"])
def test_the_sample_clusters_have_gpus_and_fpgas_with_prices_and_watts(name):
    groups = [group for node in load_topology(name).machines for group in node.devices]
    assert {group.kind for group in groups} >= {"gpu", "fpga"}
    assert all(group.price and group.watts for group in groups)


@pytest.mark.parametrize("separator", ["|", "   "])
def test_sinfo_becomes_a_topology(write, separator):
    topology = load_topology(write("Thu Mar 14 09:00:00 2024\n" + SINFO.replace("|", separator)))
    nodes = [(node.name, node.cpus, node.memory, list(node.labels)) for node in topology.machines]
    assert nodes == [
        ("g08", 32, 1 << 30, ["partition.gpu", "partition.debug"]),
        ("g09", 32, 1 << 30, ["partition.gpu"]),
        ("old", 8, None, ["partition.gpu"]),
        ("c1", 64, 2 << 30, ["partition.cpu"]),
    ]
    assert gpus(topology) == {"a100": 8, "1080": 4, "gpu": 2}


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (SINFO.replace("|64|", "|64+|"), "nodes", r"line 5, CPUS: '64\+' stands for several nodes"),
        ("PARTITION AVAIL NODES NODELIST\ngpu up 2 g[1-2]\n", "nodes", "lacks CPUS or MEMORY; make it with: sinfo"),
        (SINFO.replace("[08-09]", "[1-999999]"), "nodes", "line 2: .* more than the limit"),
        ("nodes:\n  - {name: a, cpu: 4}", "t.yaml", r"t.yaml, at nodes\[0\]: .*unknown field `cpu`"),
        ("nodes:\n  - {name: a, memory: lots}", "t.yaml", r"at nodes\[0\].memory: 'lots' is not a size"),
        ("nodes:\n  - {name: a, count: 2}\n  - {name: a-1}", "t.yaml", "2 nodes are named 'a-1'"),
        (SINFO.splitlines()[0], "nodes", "lists no nodes"),
        (SINFO + "Total||136|4097|", "nodes", "line 6, NODELIST: 'Total' is a sum"),
        (SINFO.replace("2048", "2.048"), "nodes", "line 5, MEMORY: '2.048' may have a mark between its thousands"),
        ("nodes: []", "t.yaml", "at nodes"),
    ],
)
def test_a_bad_topology_names_the_place_and_the_cause(write, content, name, message):
    with pytest.raises(InputError, match=message):
        load_topology(write(content, name))


def test_host_lists():
    assert expand_hosts("r[1-2]n[09-10,7],login") == ["r1n09", "r1n10", "r1n7", "r2n09", "r2n10", "r2n7", "login"]
    for wrong in ("n[1-", "n[3-1]", "n[a]"):
        with pytest.raises(InputError):
            expand_hosts(wrong)


def test_public_node_lists(shared, write):
    traces = shared / "data/traces"
    assert gpus(load_topology(traces / "alibaba-gpu-2023/openb_node_list_all_node.csv")).total() == 6212
    assert gpus(load_topology(traces / "philly/philly_vc.csv")).total() == 352 * 8
    with tarfile.open(traces / "alibaba-gpu-2020/pai_machine_spec.tar.gz") as archive:
        assert gpus(load_topology(write(archive.extractfile("pai_machine_spec.csv").read())))["P100"] == 798 * 2


def test_a_draft_covers_the_recorded_peak_or_else_the_mean_load(read):
    rows = "".join(f"{n},{n * 100},1000,4,0\n" for n in range(101))
    assert gpus(draft_topology(read("id,submit,runtime,gpus,wait\n" + rows)).topology) == {"gpu": 40}
    assert gpus(draft_topology(read("id,submit,runtime,gpus,fpgas\n" + rows)).topology) == {"gpu": 52}  # 40.4 / 0.8


def test_only_as_many_drafted_nodes_have_devices_as_their_jobs_need(read):
    rows = "wide,0,1h,100,0,0,,0\ng,2h,1h,1,2,0,,0\nf,2h,1h,1,0,1,u280,0\n"
    rows += "rare,4h,1h,1,1,0,k80,0\nusual,6h,1h,5,2,0,a100,0\n"
    topology = draft_topology(read("id,submit,runtime,nodes,gpus,fpgas,models,wait\n" + rows)).topology
    assert (len(topology.machines), gpus(topology)) == (100, {"a100": 10, "k80": 2, "u280": 1})


AMOUNT = st.sampled_from([0, 0, 1, 4])
JOB = st.tuples(
    st.integers(1, 5), st.integers(1, 64), AMOUNT, AMOUNT | st.just(0.5), AMOUNT, st.sampled_from(["", "a", "b|a"])
)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(JOB, min_size=1, max_size=6), st.sampled_from(["wait", "priority"]))
def test_every_job_fits_the_drafted_topology(read, jobs, last_column):
    rows = (
        f"{n},{n},9,{nodes},{cpus},{memory}G,{gpus},{fpgas},{models if gpus else ''},0\n"
        for n, (nodes, cpus, memory, gpus, fpgas, models) in enumerate(jobs)
    )
    log = read(f"id,submit,runtime,nodes,cpus,memory,gpus,fpgas,models,{last_column}\n" + "".join(rows))
    topology = draft_topology(log).topology
    assert simulate(log.jobs(topology), topology, Fifo()).skipped == []
