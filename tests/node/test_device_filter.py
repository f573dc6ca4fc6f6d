"""The real filter, in a cgroup of the test's own. Limits on memory and CPUs are tried by `benchmarks.cgroups`."""

import asyncio
import os
import secrets
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from duetto.platform.core.jobs import Request, Share
from duetto.platform.devices.discovery import Inventory
from duetto.platform.devices.gpus import Card, Gpu
from duetto.platform.devices.sysfs import find_processors
from duetto.platform.launch import process_specs
from duetto.platform.launch.launcher_client import Launcher
from duetto.platform.launch.messages import NodeSettings
from duetto.platform.topology import Node

ZERO, FULL = (1, 5), (1, 7)  # /dev/zero and /dev/full stand in for two GPUs.


@pytest.fixture
def cgroup(tmp_path):
    mounts = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2"]
    own = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    if os.geteuid() or not mounts or not os.access(Path(mounts[0], own), os.W_OK):
        pytest.skip("needs root, and a cgroup v2 that can be written")
    folder, launcher = Path(mounts[0], own, f"duetto-test-{secrets.token_hex(4)}"), Launcher(tmp_path)
    folder.mkdir()
    try:
        asyncio.run(launcher.deny_devices(str(folder), []))
    except OSError as error:
        if "kernel refused" in str(error) and "Invalid argument" not in str(error):
            pytest.skip(f"needs the right to load BPF programs: {error}")
        raise
    else:
        yield folder
    finally:
        launcher.close()
        folder.rmdir()


def test_a_job_opens_only_its_own_cards_and_leaves_no_cgroup(cgroup, machine, monkeypatch):
    monkeypatch.setattr(process_specs, "delegated_cgroup", lambda: cgroup)
    gpus = tuple(Gpu(Card(0, "", "t4", None, (file,)), f"GPU-{file[1]}", "t4") for file in (ZERO, FULL))
    found = Inventory(find_processors(), gpus, device_files=(ZERO, FULL))
    machine.executor.configure(found, [Node("n")], NodeSettings(), {})
    script = "for name in zero full null; do head -c0 /dev/$name 2>/dev/null && echo $name; done"
    for numbers, opened in [((0,), b"zero"), ((1,), b"full"), ((0, 1), b"zero full"), ((), b"")]:
        _, log = machine.run(script, request=Request(milligpus=1000 * len(numbers)), share=Share("n", "t4", numbers))
        assert log.split() == [*opened.split(), b"null"]
    assert [path for path in cgroup.iterdir() if path.is_dir()] == []


def test_the_launcher_filters_no_cgroup_but_the_services(cgroup, tmp_path):
    os.chown(cgroup, 65534, 65534)
    with closing(Launcher(tmp_path)) as launcher, pytest.raises(OSError, match="not the service's"):
        asyncio.run(launcher.deny_devices(str(cgroup), [ZERO]))
