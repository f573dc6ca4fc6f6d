import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.platform.topology import Node, Topology
from duetto.platform.workflows.contention import SimulatedContention
from duetto.platform.workflows.device_table import DeviceTable
from duetto.platform.workflows.profiles import read_ds3
from duetto.platform.workflows.simulation import WorkflowArrival, WorkflowScenario, WorkflowSimulation
from duetto.policies.workflows.earliest_finish import EarliestFinish
from duetto.policies.workflows.loading import POLICIES
from duetto.workflows import Task, Variant, Workflow, load, simulate

EXAMPLES = Path(__file__).parents[2] / "examples/workflows"
FOUR_NODES = Topology(tuple(Node(f"n{n}", speed=speed) for n, speed in enumerate((1, 1, 2, 4))), bandwidth=125e6)
SAGA = {
    "1000genome-chameleon-2ch-100k-001": 355.04,
    "epigenomics-chameleon-hep-1seq-100k-001": 76.86,
    "montage-chameleon-2mass-005d-001": 30.81,
}


def topology(*nodes, **more):
    return validate({"nodes": nodes, **more}, Topology, "test")


def test_heft_takes_exactly_80_on_the_textbook_graph(duetto, tmp_path):
    words = "workflow", "simulate", EXAMPLES / "textbook.yaml", "-t", EXAMPLES / "textbook-machine.yaml", "-p", "heft"
    result = json.loads(duetto(*words, "--json", "--gantt", tmp_path / "chart.svg").stdout)
    assert result["makespan"] == 80
    assert [task["id"] for task in result["tasks"] if task["node"] == "p3"] == ["t1", "t3", "t5", "t7"]
    assert "t10" in (tmp_path / "chart.svg").read_text()


def test_heft_takes_80_on_ds3s_copy_of_it(shared):
    workflow = read_ds3(shared / "data/workflows/ds3/job_Top.txt", shared / "data/profiles/ds3/SoC.Top.txt")
    nodes = ({"name": name, "devices": [{"kind": "cpu", "model": name}]} for name in ("P1", "P2", "P3"))
    assert simulate(workflow, topology(*nodes, bandwidth=1e6), "heft")["makespan"] == pytest.approx(80e-6)


@pytest.mark.parametrize("name", SAGA)
def test_heft_matches_saga_and_symphony_keeps_up(shared, name):
    workflow = load(shared / f"data/workflows/wfcommons/{name}.json")
    heft, symphony = (simulate(workflow, FOUR_NODES, policy)["makespan"] for policy in ("heft", "symphony"))
    assert heft == pytest.approx(SAGA[name], rel=1e-3)
    assert symphony <= 1.02 * heft


def test_symphony_keeps_up_with_heft_on_a_long_chain_with_side_branches(shared):
    workflow = load(shared / "data/workflows/wfcommons/sarek-dirt02-001.json")
    heft, symphony = (simulate(workflow, FOUR_NODES, policy)["makespan"] for policy in ("heft", "symphony"))
    assert symphony <= 1.02 * heft


@st.composite
def workflows(draw):
    seconds, tasks = st.sampled_from([0, 0, 1, 2, 7.5]), []
    for number in range(draw(st.integers(1, 9))):
        parents = draw(st.sets(st.integers(0, number - 1), max_size=3)) if number else ()
        kinds = draw(st.sets(st.sampled_from(["cpu", "gpu", "fpga"]), min_size=1))
        bitstream = draw(st.sampled_from(["x", "y", None]))
        cpus = draw(st.sampled_from([1, 1, 2, 3]))
        options = {
            "cpu": {"nodes": draw(st.integers(1, 2)) if cpus < 3 else 1},
            "gpu": {"cpus": draw(st.sampled_from([None, 3]))},
            "fpga": {"bitstream": bitstream, "count": draw(st.integers(1, 2))},
        }
        variants = {kind: Variant(estimate=draw(seconds), **options[kind]) for kind in sorted(kinds)}
        after = {str(parent): draw(st.sampled_from([0, 10])) for parent in sorted(parents)}
        tasks.append(Task(str(number), after, cpus=cpus, **variants))
    return Workflow(draw(st.permutations(tasks)))


MIXED = topology(
    {
        "name": "a",
        "cpus": 4,
        "devices": [{"kind": "gpu", "model": "g"}, {"kind": "fpga", "model": "f", "count": 2, "reconfiguration": 1}],
        "shared": [
            {"name": "core", "kind": "core", "cpus": [0, 1]},
            {"name": "bus", "kind": "memory", "cpus": [0, 1, 2, 3], "hidden_load": 0.4},
            {"name": "link", "kind": "pcie", "gpus": [0], "fpgas": [0, 1]},
        ],
    },
    {"name": "b", "cpus": 2, "speed": 2},
    bandwidth=10,
)


@pytest.mark.parametrize("policy", POLICIES)
@settings(max_examples=25)
@given(workflow=workflows(), seed=st.integers(0, 9))
def test_schedules_are_valid(policy, workflow, seed):
    result = simulate(workflow, MIXED, policy, count=2, interval=2, seed=seed)
    runs = {(run["workflow"], run["id"]): run for run in result["tasks"]}
    assert len(runs) == len(result["tasks"]) == 2 * len(workflow.tasks)
    lines = {}
    for number, arrival in enumerate(it["arrival"] for it in result["workflows"]):
        for task in workflow.tasks:
            run = runs[number, task.name]
            variant = task.variants[run["kind"]]
            alone = variant.estimate / (2 if list(run["allocation"]) == ["b"] else 1)
            assert alone - 1e-9 <= run["end"] - run["start"] <= 1.4 * 2.6 * alone + 1e-9
            assert run["start"] >= arrival
            assert len(run["devices"]) == (task.cpus if run["kind"] == "cpu" else variant.count)
            for name, size in task.after.items():
                parent = runs[number, name]
                assert run["start"] >= parent["end"] + size / 10 * (parent["node"] != run["node"]) - 1e-9
            assert len(run["allocation"]) == variant.nodes
            for name, share in run["allocation"].items():
                assert len(share["cpus"]) == (variant.cpus or (task.cpus if run["kind"] == "cpu" else 1))
                for place in ((name, kind, number) for kind, numbers in share.items() for number in numbers):
                    lines.setdefault(place, []).append((run["start"], run["end"]))
    for line in lines.values():
        assert all(first[1] <= second[0] + 1e-9 for first, second in pairwise(sorted(line)))


@pytest.mark.parametrize("policy", POLICIES)
def test_a_gpu_task_holds_a_cpu(policy):
    node = {"name": "n", "cpus": 1, "devices": [{"kind": "gpu", "model": "g", "count": 2}]}
    workflow = Workflow([Task(name, gpu=Variant(estimate=5)) for name in "ab"])
    assert simulate(workflow, topology(node), policy)["makespan"] == 10


def test_heft_plans_a_large_workflow_in_parts(monkeypatch):
    monkeypatch.setattr("duetto.policies.workflows.heft.MOST_PAIRS", 6)
    monkeypatch.setattr("duetto.policies.workflows.heft.LEAST_TASKS", 1)
    tasks = [Task(str(n), after=str(n - 2) if n > 1 else (), cpu=Variant(estimate=1)) for n in range(12)]
    assert 6 <= simulate(Workflow(tasks), topology({"name": "n", "cpus": 2}), "heft")["makespan"] <= 8


class IntenseKernels(SimulatedContention):
    def intensity(self, kernel):
        return np.ones(3)


@pytest.mark.parametrize(
    ("kind", "device", "worst"), [("core", "cpu", 1.4), ("memory", "cpu", 2.6), ("pcie", "gpu", 1.8)]
)
def test_intense_neighbours_slow_each_other_by_the_published_figure_while_they_overlap(kind, device, worst):
    shared = [{"name": "it", "kind": kind, f"{device}s": [0, 1]}]
    node = {"name": "n", "cpus": 2, "devices": [{"kind": "gpu", "model": "g", "count": 2}], "shared": shared}
    workflow = Workflow([Task(str(seconds), **{device: Variant(estimate=seconds)}) for seconds in (1, 10)])
    run = WorkflowSimulation(
        WorkflowScenario([WorkflowArrival(0, workflow)], topology(node)), EarliestFinish(), IntenseKernels
    ).run()
    assert [task.end for task in run.graphs[0].tasks] == pytest.approx([worst, worst + 9])


def test_an_fpga_is_reconfigured_when_the_bitstream_changes():
    board = topology({"name": "n", "devices": [{"kind": "fpga", "model": "f", "reconfiguration": 3}]})
    tasks = [Task("prepare", cpu=Variant(estimate=5))]
    for name, bitstream in (("a", "x"), ("b", "x"), ("c", "y")):
        tasks.append(Task(name, after=tasks[-1].name, fpga=Variant(estimate=1, bitstream=bitstream)))
    assert simulate(Workflow(tasks), board, "eft")["makespan"] == 5 + 3 + 1 + 1 + 3 + 1


@pytest.mark.parametrize("policy", sorted(POLICIES.keys() - {"oracle"}))
def test_hidden_facts_change_no_first_decision(policy):
    def first_choice(hidden_speed, seed):
        cluster = topology({"name": "a", "hidden_speed": hidden_speed}, {"name": "b", "speed": 0.9})
        run = simulate(Workflow([Task("t", cpu=Variant(estimate=1))]), cluster, policy, seed=seed)["tasks"][0]
        return run["node"], run["end"]

    assert (first_choice(1, 0), first_choice(0.1, 1)) == (("a", 1), ("a", 10))


def test_the_same_seed_gives_the_same_stream():
    first, again, other = (
        simulate(EXAMPLES / "genomics.yaml", "server", count=3, interval=5, seed=n) for n in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("task", "needs"),
    [
        (Task("t", fpga=Variant()), "1 FPGA"),
        (Task("t", cpu=Variant(nodes=5)), "1 CPU on each of 5 nodes"),
        (Task("t", cpu=Variant(), cpus=2), "2 CPUs"),
        (Task("t", cpu=Variant(estimates={"big": 1})), "1 CPU of model big"),
    ],
)
def test_a_task_that_no_device_can_run_is_refused(task, needs):
    with pytest.raises(InputError, match=f"no device can run task 't': it needs {needs}"):
        simulate(Workflow([task]), FOUR_NODES)


def test_a_shared_resource_names_devices_that_exist():
    with pytest.raises(InputError, match="'link': the node has no gpu 0"):
        DeviceTable.of(topology({"name": "n", "shared": [{"name": "link", "kind": "pcie", "gpus": [0]}]}))


def test_renaming_a_workflow_does_not_change_its_contention():
    tasks = tuple(Task(f"task-{number}", cpu=Variant(estimate=1 + number % 3)) for number in range(30))
    makespans = {simulate(Workflow(tasks, name), "server", "eft")["makespan"] for name in ("one", "other")}
    assert len(makespans) == 1
