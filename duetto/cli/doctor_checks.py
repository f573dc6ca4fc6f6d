"""The checks behind `duetto doctor`. Each says what it found and, if that is wrong, what to do."""

import os
import resource
import shutil
import urllib.request
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from duetto.client import Client
from duetto.platform.devices import fpgas, gpus
from duetto.platform.devices.sysfs import ROOT, find_processors, pci_devices
from duetto.platform.errors import DuettoError
from duetto.platform.home import Home
from duetto.platform.logins import Login, with_saved_login
from duetto.platform.units import format_size

Level = Literal["ok", "warning", "problem"]
Results = Iterator[tuple[Level, str]]

_TESTED_RAY = "2.61."
_NVIDIA, _XILINX = 0x10DE, 0x10EE
_DISPLAY_CONTROLLER = 0x03


class Finding(NamedTuple):
    level: Level
    topic: str
    message: str


def examine() -> list[Finding]:
    checks: dict[str, Callable[[], Results]] = {
        "versions": _versions,
        "home": _home,
        "service": _service,
        "accounts": _accounts,
        "environment": _environment,
        "machine": _machine,
        "gpus": check_gpus,
        "fpgas": check_fpgas,
    }
    findings = []
    for topic, check in checks.items():
        try:
            for level, message in check():
                findings.append(Finding(level, topic, message))
        except (DuettoError, OSError) as error:
            findings.append(Finding("problem", topic, str(error)))
    return findings


def _versions() -> Results:
    if version("ray").startswith(_TESTED_RAY):
        yield "ok", f"Duetto {version('duetto')}, Ray {version('ray')}"
    else:
        yield (
            "problem",
            f"Ray is {version('ray')}, but Duetto starts only {_TESTED_RAY}x; pip install 'ray=={_TESTED_RAY}*'",
        )


def _home() -> Results:
    home = Home()
    nearest = next(folder for folder in (home.root, *home.root.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        yield "problem", f"{nearest} is not a folder that you can write to; set DUETTO_HOME to one"
        return
    free = shutil.disk_usage(nearest).free
    level: Level = "ok" if free > 2**30 else "warning" if free > 2**25 else "problem"
    yield level, f"{home.root}, with {format_size(free)} free" + ("" if level == "ok" else "; a full disk refuses jobs")
    for path in (home.root, home.token, home.store, home.root / "ray-token"):
        if path.exists() and path.stat().st_mode & 0o077:
            yield "problem", f"other users have access to {path}; run chmod go-rwx on it"
    if warning := home.network_warning():
        yield "problem", warning
    elif home.file_system() == "tmpfs":
        yield "warning", "it is in memory, so a reboot loses the queue; set DUETTO_HOME to a disk"


def _service() -> Results:
    home = Home()
    if not with_saved_login(Login(os.environ.get("DUETTO_ADDRESS") or None)).address and home.holder() is None:
        if joined := [path.stem[5:] for path in home.root.glob("node-*.lock") if home.holder(path.stem)]:
            yield "ok", f"this machine has joined a cluster as {', '.join(joined)}"
            return
        from duetto.actors.scheduler.settings import load_config

        load_config(home, {}, [], topology=None, policy=None, config=None, config_dir=None)
        yield "ok", "none is running, and its settings are valid; start one with `duetto up`"
        return
    with Client() as client:
        info = client.info()
    yield "ok", f"{info['address']} answers, and knows you as {info['user']}"
    if info["version"] != version("duetto"):
        yield "warning", f"it runs Duetto {info['version']}; restart or upgrade one side"
    for warning in info["warnings"]:
        yield "warning", warning
    if info["fallbacks"]:
        yield "warning", f"policy {info['policy']} fell back to the planner {info['fallbacks']:,} times; see its log"
    for node in info["nodes"]:
        if node["state"] != "up":
            yield "warning", f"node {node['name']} is {node['state'].replace('_', ' ')}: {node['reason']}"
    emulated = [n["name"] for n in info["nodes"] if n["emulated"] or any(group["emulated"] for group in n["devices"])]
    if emulated:
        names = ", ".join(emulated[:5]) + (f" and {len(emulated) - 5} more" if len(emulated) > 5 else "")
        yield (
            "warning",
            f"emulated, in whole or part: {names}; a real node has its machine's host name, or `join --name`",
        )


def _accounts() -> Results:
    """About the service or node that runs in this home, or else one that this user would start."""
    home = Home()
    holders = [home.holder(path.stem) for path in home.root.glob("*.lock") if path.stem != "store"]
    pid = next(filter(None, holders), None)
    is_root = (psutil.Process(pid).uids().effective if pid else os.geteuid()) == 0
    if pid and pid == home.holder():
        with Client(home=home.root) as client:
            is_shared = client.info()["run_as"] == "submitter"
        if is_shared:
            yield "ok", "jobs run as their submitters"
            if is_root:
                yield "warning", "the whole service runs as root; start it with --user and an account of its own"
            if not Path(f"/proc/{pid}/cgroup").read_text().endswith("/service\n"):
                yield "warning", "jobs get no cgroups, so they can use others' devices; run Duetto's systemd unit"
            return
    if is_root:
        yield "warning", "without run_as=submitter, a service that root starts runs every job as root; see --user"


def _environment() -> Results:
    if os.environ.get("DUETTO_JOB_ID"):
        return  # a job is given these on purpose
    for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):
        if os.environ.get(name):
            yield "warning", f"{name} is set, and overrides the --address of `ray job`"
    if "http" in urllib.request.getproxies() and not urllib.request.proxy_bypass("127.0.0.1"):
        yield "warning", "http_proxy would carry `ray job` traffic and its token; add 127.0.0.1 to no_proxy"


def _machine() -> Results:
    found = find_processors()
    kinds = "".join(f", {len(cluster.cpus)} {cluster.model}" for cluster in found.clusters)
    yield "ok", f"{found.quota:g} CPUs{kinds}, {format_size(found.memory or 0)} of memory"
    if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < 8192:
        yield "warning", f"at most {files} files may be open, and Ray wants 8192; raise the hard limit"
    logind = Path("/etc/systemd/logind.conf")
    if logind.exists() and "KillUserProcesses=yes" in logind.read_text().split():
        yield "warning", "logging out kills `duetto up` and its jobs here; run `duetto serve` from systemd"


def check_gpus(root: Path = ROOT) -> Results:
    found, mask = gpus.find_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    usable = gpus.visible(found, mask)
    if not found and (_NVIDIA, _DISPLAY_CONTROLLER) in pci_devices(root):
        yield "warning", "there is an NVIDIA card, but NVML finds no GPU; check the driver with nvidia-smi"
    elif warning := gpus.mask_warning(found, os.environ):
        yield "warning", warning
    elif len(usable) < len(found):
        yield "warning", f"CUDA_VISIBLE_DEVICES={mask} leaves {len(usable)} of {len(found)} GPUs to Duetto"
    else:
        yield "ok", ", ".join(gpu.model for gpu in found) or "none"


def check_fpgas(root: Path = ROOT) -> Results:
    found = fpgas.find_fpgas()
    if not found and any(vendor == _XILINX for vendor, _ in pci_devices(root)):
        advice = "check it with `xrt-smi examine`" if fpgas.xrt_tool() else "install XRT, or source its setup.sh"
        yield "warning", f"there is a Xilinx card, but XRT finds none ready; {advice}"
    else:
        yield "ok", ", ".join(f"{fpga.model} at {fpga.address}" for fpga in found) or "none"
