"""Discovery, on snapshots of real machines. NVML is stood in for, with the products and addresses of real servers."""

import asyncio
import os
import re
import subprocess
import tarfile
from collections import Counter
from types import SimpleNamespace
from xml.etree import ElementTree

import pynvml
import pytest

from duetto.platform.core.core import Core
from duetto.platform.core.events import NodeJoined, Submitted
from duetto.platform.core.jobs import Job, Request
from duetto.platform.devices import fpgas, gpus
from duetto.platform.devices.cpus import CpuDriver
from duetto.platform.devices.discovery import Inventory, discover_node, take_inventory
from duetto.platform.devices.gpus import Card, Gpu, GpuDriver
from duetto.platform.devices.models import is_mig_instance, model_name
from duetto.platform.devices.sysfs import Processors, delegated_cgroup, find_processors
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data, validate
from duetto.platform.launch.cgroups import Confinement, confine, control_values
from duetto.platform.launch.limits import MemoryLimit
from duetto.platform.topology import DeviceGroup, Node
from duetto.policies.heuristics.greedy import Fifo

GIB = 2**30
CPU = "sys/devices/system/cpu"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def kinds(found):
    return {cluster.model: list(cluster.cpus) for cluster in found.clusters}


@pytest.mark.parametrize(
    ("archive", "expected"),
    [
        (
            "hwloc/nvidia-dgx-gb10.tar.bz2",
            {"big": [*range(5, 10), *range(15, 20)], "little": [*range(5), *range(10, 15)]},
        ),
        ("hwloc/20em64t-hybrid-1p6c2t+2ca4co1t.tar.bz2", {"big": [*range(12)], "little": [*range(12, 20)]}),
        ("util-linux/arm-A510-A710-A715-X3.tar.gz", {"big": [7], "mid": [3, 4, 5, 6], "little": [0, 1, 2]}),
    ],
)
def test_big_and_little_cores_of_real_machines(shared, tmp_path, archive, expected):
    with tarfile.open(shared / "data/devices" / archive) as snapshot:
        snapshot.extractall(
            tmp_path,
            [member for member in snapshot if member.isfile() or member.name.endswith("cpufreq")],
            filter="data",
        )
    found = find_processors(next(tmp_path.iterdir()))
    assert kinds(found) == expected
    node = Inventory(found).describe("board")
    assert node.cpus == sum(map(len, expected.values()))
    assert validate(as_plain_data(node), Node, "discovered") == node
    driver = CpuDriver(node, found, Counter(), pin=True)
    assert [list(driver.choose(1, [unit])) for unit in range(len(expected))] == list(expected.values())


def test_two_frequency_domains_of_one_kind_are_one_cluster(shared, tmp_path):
    report = (shared / "data/devices/sbc-bench/OrangePi-5-Plus.md").read_text()
    rows = re.findall(r"^ +(\d) +\d +\d +\d+ +(\d+) +Cortex", report, re.MULTILINE)
    write(
        tmp_path, {f"{CPU}/online": "0-7"} | {f"{CPU}/cpu{n}/cpufreq/cpuinfo_max_freq": f"{mhz}000" for n, mhz in rows}
    )
    assert kinds(find_processors(tmp_path)) == {"big": [4, 5, 6, 7], "little": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    "limits",
    [
        {
            "proc/self/cgroup": "0::/pods/mine",
            "sys/fs/cgroup/pods/cpu.max": "250000 100000",
            "sys/fs/cgroup/pods/memory.max": "max",
            "sys/fs/cgroup/pods/mine/cpu.max": "max 100000",
            "sys/fs/cgroup/pods/mine/memory.max": 4 * GIB,
        },
        {  # Docker shows the host's path, but mounts the container's own cgroup at the top
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 250000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
        },
    ],
    ids=["v2", "v1"],
)
def test_a_container_offers_only_its_limits_and_pins_nothing(tmp_path, limits):
    write(tmp_path, {f"{CPU}/online": "0-63", "proc/meminfo": "MemTotal: 268435456 kB", **limits})
    found = find_processors(tmp_path)
    node = Inventory(found).describe("pod")
    assert (node.cpus, node.memory, node.devices) == (2.5, 4 * GIB, ())
    assert CpuDriver(node, found, Counter(), pin=True).choose(1000, []) == {}
    assert delegated_cgroup(tmp_path) is None


def test_a_job_gets_idle_whole_cores_near_its_gpu(tmp_path):
    files = {f"{CPU}/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    files |= {"sys/devices/system/node/node0/cpulist": "0-1,4-5", "sys/devices/system/node/node1/cpulist": "2-3,6-7"}
    write(tmp_path, {f"{CPU}/online": "0-7", **files})
    load = Counter()
    driver = CpuDriver(Node("n", cpus=8), find_processors(tmp_path), load, pin=True)
    load.update(first := driver.choose(2000, [], near=[1]))
    load.update(second := driver.choose(500, []))
    assert (first, second) == ({2: 1000, 6: 1000}, {0: 500})
    assert not set(driver.choose(5000, [])) & {0, 2, 6}


def test_a_job_with_more_gpus_than_cpus_is_not_pinned_to_one_cpu():
    driver = CpuDriver(Node("n", cpus=16), Processors(tuple(range(16)), 16, None), Counter(), pin=True)
    assert driver.choose(1000, [], GpuDriver(FOUR, 4).numa(range(8))) == dict.fromkeys(range(8), 125)


@pytest.mark.parametrize(
    ("product", "model"),
    [
        ("Tesla V100-SXM2-16GB", "v100"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H100 NVL MIG 1g.12gb", "h100-nvl-1g.12gb"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "rtx-4090-laptop"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "a100-1g.5gb"),
    ],
)
def test_models_get_their_short_names(product, model):
    assert model_name(product) == model
    assert is_mig_instance(model) == ("MIG" in product)


@pytest.fixture
def install(monkeypatch):
    """Makes NVML report these cards. What a card does not define is not supported."""

    def install(cards):
        def answer(field):
            def query(card, *slot):
                if field not in card or (slot and slot[0] >= len(card[field])):
                    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
                return card[field][slot[0]] if slot else card[field]

            return query

        for field in ("Name", "UUID", "MemoryInfo", "PowerManagementLimit", "PciInfo", "MigMode", "MinorNumber"):
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{field}", answer(field))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", answer("instances"))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda _: 7)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", cards.__getitem__)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(cards))
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


def found_gpus():
    return [(group.model, group.count, group.memory) for group in discover_node().devices if group.kind == "gpu"]


@pytest.mark.parametrize(("machine", "model", "count"), [("nvidiaDGX2", "v100", 16), ("power8gpudistances", "p100", 4)])
def test_gpus_of_real_servers(shared, install, monkeypatch, machine, model, count):
    tree = ElementTree.parse(shared / f"data/devices/hwloc/{machine}.xml")
    listed = [item for item in tree.iter("object") if item.get("name", "").startswith("nvml")]
    facts = [{info.get("name"): info.get("value") for info in item.iter("info")} for item in listed]
    memory = SimpleNamespace(total=16 * GIB)
    install([{"Name": card["GPUModel"], "UUID": card["NVIDIAUUID"], "MemoryInfo": memory} for card in facts])
    assert found_gpus() == [(model, count, 16 * GIB)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"3,{facts[1]['NVIDIAUUID'][:12]}")
    assert found_gpus() == [(model, 2, 16 * GIB)]


def given_to_jobs():
    found = take_inventory()
    return GpuDriver(found.gpus, found.gpus_installed).variables(range(len(found.gpus)))["CUDA_VISIBLE_DEVICES"]


def test_mig_instances_count_as_gpus_and_a_failed_card_does_not(install, monkeypatch):
    instances = [{"Name": "NVIDIA A100-SXM4-40GB MIG 3g.20gb", "UUID": f"MIG-{n}"} for n in range(2)]
    divided = {"Name": "NVIDIA A100-SXM4-40GB", "UUID": "GPU-b", "MigMode": [1, 1], "instances": instances}
    install([{}, divided, {"Name": "NVIDIA GB10", "UUID": "GPU-c"}])
    assert found_gpus() == [("a100-3g.20gb", 2, None), ("gb10", 1, None)]
    assert given_to_jobs() == "MIG-0,MIG-1,GPU-c"
    for mask, given in {"2,1": "GPU-c,MIG-0,MIG-1", "GPU-b": "MIG-0,MIG-1", "MIG-1,2": "MIG-1,GPU-c"}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert given_to_jobs() == given


def test_a_job_never_gets_two_mig_instances():
    divided = Node("divided", cpus=8, devices=(DeviceGroup("gpu", "a100-3g.20gb", 2, speed=9),))
    core, pair = Core(Fifo()), Job(1, Request(milligpus=2000), submitted=0)
    core.apply(NodeJoined(0, divided))
    with pytest.raises(InputError, match="one MIG instance"):
        core.check(pair)
    core.step([NodeJoined(0, Node("whole", cpus=8, devices=(DeviceGroup("gpu", "t4", 2),))), Submitted(0, pair)])
    assert core.running[1].shares[0].node == "whole"


def test_a_number_counts_cards_in_pci_order_and_is_questioned_on_mixed_machines(install, monkeypatch):
    buses = {"Tesla T4": 0x81, "NVIDIA L4": 0x02}
    pci = {name: SimpleNamespace(domain=0, bus=bus, device=0) for name, bus in buses.items()}
    install([{"Name": name, "UUID": f"GPU-{name[-2:]}", "PciInfo": pci[name]} for name in buses])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert (given_to_jobs(), gpus.mask_warning(gpus.find_gpus(), os.environ)) == ("GPU-L4", None)
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    assert "give UUIDs" in gpus.mask_warning(gpus.find_gpus(), os.environ)


FOUR = [Gpu(Card(number, f"GPU-a{number}ff", "t4"), f"GPU-a{number}ff", "t4") for number in range(4)]


@pytest.mark.parametrize(
    ("mask", "shown"),
    [(None, "0123"), ("", ""), ("2,1", "21"), ("0,2,-1,1", "02"), ("GPU-a3, 0", "30"), ("GPU-a", ""), ("1,9,2", "1")],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(mask, shown):
    assert "".join(str(gpu.card.number) for gpu in gpus.visible(FOUR, mask)) == shown


def test_a_job_is_never_given_a_hidden_gpu():
    driver = GpuDriver(gpus.visible(FOUR, "3,1"), installed=4)
    assert driver.variables([0, 1, 2])["CUDA_VISIBLE_DEVICES"] == "GPU-a3ff,GPU-a1ff,4"


def test_fpgas_from_xrt(shared, tmp_path, monkeypatch):
    page = (shared / "data/devices/xilinx/identifying-a-deployment-platform.rst").read_text()
    write(tmp_path, {"report": page.replace("(inst=132)  Yes", "(inst=132)  No")})
    write(tmp_path, {"xrt-smi": f'#!/bin/sh\ntest "$1" = examine && /bin/cat {tmp_path}/report'})
    (tmp_path / "xrt-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [(group.model, group.count) for group in discover_node().devices if group.kind == "fpga"] == [("u50lv", 5)]
    driver = fpgas.FpgaDriver(fpgas.find_fpgas(), (), tmp_path / "mark")
    assert driver.variables([1]) == {"XILINX_VISIBLE_DEVICES": "2", "DUETTO_FPGA_ADDRESSES": "0000:86:00.1"}
    (step,) = driver.setup([1], "k.xclbin", b"/")
    assert step["command"][1:] == b"program --device 0000:86:00.1 --user k.xclbin".split()


def test_declared_devices_that_are_missing_are_marked():
    groups = [
        DeviceGroup("gpu", "t4", 4),
        DeviceGroup("gpu", "v100"),
        DeviceGroup("fpga", "u280"),
        DeviceGroup("cpu", "left", cores=2, cpu_ids=(0, 1)),
        DeviceGroup("cpu", "big", cores=4),
    ]
    node = Inventory(Processors((0, 1), 2, None), tuple(FOUR)).confirm(Node("n", devices=tuple(groups)))
    assert [group.emulated for group in node.devices] == [False, True, True, False, True]


def test_the_files_of_a_cgroup_are_written_and_read(tmp_path):
    """On a plain folder: a test cannot count on being given a real cgroup."""
    asyncio.run(confine(str(tmp_path), Confinement(GIB, 500, [3, 1], []), None))
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    memory = {"memory.max": str(GIB), "memory.oom.group": "1", "memory.swap.max": "0"}
    assert written == {**memory, "cpuset.cpus": "1,3", "cpu.weight": "50"}
    assert control_values(Confinement(0, 1500, [], [])) == {"cpu.weight": 150, "cpu.max": "150000 100000"}
    limit = MemoryLimit(GIB, str(tmp_path))
    for limit_reached, kills in [(0, 0), (1, 0), (0, 2), (1, 2)]:  # (0, 2): the whole machine ran out of memory
        write(tmp_path, {"memory.events": f"max 40\noom {limit_reached}\noom_kill {kills}\noom_group_kill 0"})
        assert limit.exceeded() == bool(limit_reached and kills)


def test_a_job_is_still_limited_after_its_cgroup_has_lost_the_limit(tmp_path):
    write(tmp_path, {"memory.max": 1024})
    limit = MemoryLimit(1024, str(tmp_path))
    with subprocess.Popen(["sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert not limit.exceeded()
        write(tmp_path, {"memory.max": "max"})
        assert limit.exceeded()
