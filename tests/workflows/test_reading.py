import json
from pathlib import Path

import pytest

from duetto.platform.errors import InputError
from duetto.platform.topology import Node, Topology
from duetto.platform.workflows.device_table import DeviceTable
from duetto.platform.workflows.hwloc import read_hwloc
from duetto.platform.workflows.profiles import read_cholesky, read_ds3
from duetto.workflows import Task, Variant, Workflow, load, simulate

SAMPLES = Path(__file__).parent / "samples"


def written(tmp_path, text, name="flow.yaml"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        (
            "{name: a, after: c, cpu: {}}, {name: b, after: a, cpu: {}}, {name: c, after: b, cpu: {}}",
            "a -> b -> c -> a",
        ),
        ("{name: a, after: a, cpu: {}}", "cycle: a -> a"),
        ("{name: a, after: [ghost], cpu: {}}", "'a' comes after 'ghost'"),
        ("{name: a, cpu: {}}, {name: a, gpu: {}}", "2 tasks are named 'a'"),
        ("{name: a}", "no device can run task 'a'"),
        ("{name: a, cpu: {estimate: soon}}", "'soon' is not a duration"),
        ("{name: a, cpu: {estimate: -1}}", "not a duration"),
        ("{name: a, cpu: {bitstream: x}}", "only an fpga variant"),
        ("{name: a, cpu: {comand: x}}", "unknown field `comand`"),
        ("{name: a, cpu: {count: 2}}", "a cpu variant takes `cpus`"),
        ("", "length >= 1"),
    ],
)
def test_bad_workflows_are_refused_with_the_cause(tmp_path, tasks, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        load(written(tmp_path, f"tasks: [{tasks}]"))
    assert "flow.yaml" in str(refusal.value)


def test_python_and_yaml_describe_the_same_workflow(tmp_path):
    text = """
    tasks:
      - {name: 1, cpu: {command: [sleep, 1], estimate: 2min}, output: 1K}
      - {name: b, after: {1: 3}, gpu: {command: echo hi, estimates: {3090: 500ms}}}
    """
    tasks = [
        Task("1", cpu=Variant(["sleep", "1"], "2min"), output="1K"),
        Task("b", after={"1": 3}, gpu=Variant("echo hi", estimates={"3090": 0.5})),
    ]
    workflow = load(written(tmp_path, text))
    assert workflow == load(Workflow(tasks, "flow"))
    assert workflow.tasks[0].cpu.estimate == 120
    assert workflow.tasks[1].gpu.argv == ("bash", "-e", "-o", "pipefail", "-c", "echo hi")


def test_a_wfformat_edge_carries_the_files_that_the_child_reads(tmp_path):
    tasks = [
        {"id": "a", "children": ["b"], "outputFiles": ["x", "y"]},
        {"id": "b", "parents": [], "inputFiles": ["x", "z"]},
    ]
    files = [{"id": name, "sizeInBytes": size} for name, size in (("x", 5), ("y", 70), ("z", 900))]
    runs = [{"id": "b", "runtimeInSeconds": 0, "coreCount": 2, "command": {"program": "cat", "arguments": ["x"]}}]
    document = {"workflow": {"specification": {"tasks": tasks, "files": files}, "execution": {"tasks": runs}}}
    first, second = load(written(tmp_path, json.dumps(document), "any.txt")).tasks
    assert first.cpu.estimate is None
    assert (second.after, second.cpus, second.cpu.estimate, second.cpu.argv) == ({"a": 5}, 2, 0, ("cat", "x"))


def test_a_wfformat_sample_is_read_and_planned():
    workflow = load(SAMPLES / "mosaic.json")
    assert [task.kernel for task in workflow.tasks] == ["split", "tile", "tile", "join"]
    cluster = Topology((Node("slow", speed=2), Node("fast", speed=4)), bandwidth=125e6)
    # The smaller tile goes to the slow node, and its input and output take 1 s and 0.5 s to cross.
    assert simulate(workflow, cluster, "heft")["makespan"] == pytest.approx(8 / 4 + 1 + 20 / 2 + 0.5 + 4 / 4)


def test_a_ds3_sample_is_read():
    workflow = read_ds3(SAMPLES / "job_Radio.txt", SAMPLES / "SoC.Radio.txt")
    first = workflow.tasks[1]
    assert workflow.edges["sink"] == {"filter_1": 16, "filter_2": 0}
    assert first.cpu.estimates == pytest.approx({"small": 60e-6, "large": 25e-6})
    assert (first.kernel, first.fpga.bitstream, first.fpga.estimate) == ("filter", "FIR", pytest.approx(5e-6))


def test_a_starpu_sample_is_read():
    workflow = read_cholesky(SAMPLES / "starpu", "sample", tiles=3, tile_width=10)
    gemm = next(task for task in workflow.tasks if task.kernel == "gemm")
    assert len(workflow.tasks) == 3 + 3 + 3 + 1
    assert (gemm.cpu.estimate, gemm.gpu.estimate, gemm.output) == pytest.approx((4000e-6, 200e-6, 400))
    with pytest.raises(InputError, match="no cpu time for operands of 36 bytes"):
        read_cholesky(SAMPLES / "starpu", "sample", tiles=3, tile_width=3)


def test_an_hwloc_sample_is_read():
    topology = read_hwloc(SAMPLES / "workstation.xml")
    (node,), (link,) = topology.nodes, topology.links
    assert (node.cpus, node.memory, [(it.model, it.count) for it in node.devices]) == (4, 16 * 2**30, [("t4", 2)])
    assert [it.cpus or it.gpus for it in node.shared] == [(0, 2), (1, 3), (0, 1, 2, 3), (0, 1)]
    assert (link.between, link.bandwidth) == (("cpu", "t4"), 8e9)


def test_every_public_workflow_is_read(shared):
    sizes = [len(load(path).tasks) for path in (shared / "data/workflows/wfcommons").glob("*.json")]
    assert (len(sizes), min(sizes), max(sizes)) == (15, 5, 902)


def test_profiles_become_workflows(shared):
    data = shared / "data"
    receiver = read_ds3(data / "workflows/ds3/job_WIFI_5RXM.txt", data / "profiles/ds3/SoC.MULTIPLE_BAL.txt")
    decoder = next(task for task in receiver.tasks if task.name == "viterbi_decoder")
    assert len(receiver.tasks) == 34
    assert decoder.cpu.estimates == pytest.approx({"A7": 1828e-6, "A15": 739e-6})
    assert (decoder.fpga.bitstream, decoder.fpga.estimate) == ("VIT", 2e-6)

    cholesky = read_cholesky(data / "profiles/starpu", "sirocco", tiles=4)
    gemm = next(task for task in cholesky.tasks if task.kernel == "gemm")
    assert len(cholesky.tasks) == 4 + 6 + 6 + 4
    assert (gemm.cpu.estimate, gemm.gpu.estimate) == pytest.approx((0.03494, 0.000743), rel=0.02)


def test_hwloc_gives_the_shared_resources(shared):
    power8, dgx2 = (read_hwloc(shared / f"data/devices/hwloc/{n}.xml") for n in ("power8gpudistances", "nvidiaDGX2"))
    node = power8.nodes[0]
    assert (node.cpus, [(group.model, group.count) for group in node.devices]) == (16, [("p100", 4)])
    assert [it.cpus for it in node.shared if it.kind == "core"] == [(n, n + 1) for n in range(0, 16, 2)]
    assert [it.cpus for it in node.shared if it.kind == "memory"] == [tuple(range(8)), tuple(range(8, 16))]
    assert [it.gpus for it in dgx2.nodes[0].shared if it.gpus] == [tuple(range(n, n + 4)) for n in (0, 4, 8, 12)]
    assert DeviceTable.of(dgx2).transfer(0, 15.753846e9)[-1] == pytest.approx(1)


@pytest.mark.parametrize("text", ["", "<html/>", '<topology><object type="PU"/></topology>'])
def test_other_files_are_not_taken_for_hwloc(tmp_path, text):
    with pytest.raises(InputError, match="hwloc"):
        read_hwloc(written(tmp_path, text, "machine.xml"))
