"""Measured use, idle GPUs and maintenance, on the page and in the metrics. A stand-in takes the place of NVML."""

import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.http.front import Front
from tests.support.browser import browser, page  # noqa: F401
from tests.support.service import Service, eventually

NVML = """
from types import SimpleNamespace

class NVMLError(Exception): ...

def __getattr__(name):
    def unsupported(*_):
        raise NVMLError(name)
    return unsupported

nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: 2
nvmlDeviceGetHandleByIndex = lambda index: ["GPU-busy", "GPU-idle"][index]
nvmlDeviceGetHandleByUUID = nvmlDeviceGetUUID = lambda handle: handle
nvmlDeviceGetName = lambda handle: {"GPU-busy": "NVIDIA A100", "GPU-idle": "NVIDIA T4"}[handle]
nvmlDeviceGetUtilizationRates = lambda handle: SimpleNamespace(gpu=75 * (handle == "GPU-busy"))
"""
HOLD_MEMORY = [sys.executable, "-c", "import time; held = b'x' * 2**26; time.sleep(600)"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def measured(only_if_slow, tmp_path_factory):
    """A service on which Alice keeps one GPU busy and Bob leaves one idle, with a window of maintenance tomorrow."""
    folder = tmp_path_factory.mktemp("use")
    (folder / "pynvml.py").write_text(NVML)
    env = {"PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}", "CUDA_VISIBLE_DEVICES": "GPU-busy,GPU-idle"}
    with Service(folder, "--policy", "fifo", env=env) as service, service.client() as admin:
        front = Front(service, admin)
        for user, model in (("alice", "a100"), ("bob", "t4")):
            with service.client(front.tokens[user]) as client:
                client.submit(HOLD_MEMORY, name=f"on-{model}", gpus=f"{model}:1", cpus=0.1)
        front.start = round(time.time()) + 86400
        window = {"start": front.start, "duration": 3600, "reason": "<b>new drivers</b>"}
        admin.set_rules({"maintenance": {"firmware": window}})
        eventually(lambda: admin.status(2).gpu_idle_since and admin.status(1).gpu_utilization)
        eventually(lambda: all((admin.status(job).peak_memory or 0) > 2**26 for job in (1, 2)))
        yield front


def test_the_metrics_show_use_idle_gpus_and_maintenance(measured):
    families = text_string_to_metric_families(measured.request("GET", "/metrics").text)
    series = {family.name: {tuple(one.labels.values()): one.value for one in family.samples} for family in families}
    alice, bob = ("1", "alice"), ("2", "bob")
    assert series["duetto_job_gpu_utilization"] == {alice: pytest.approx(0.75), bob: 0}
    assert series["duetto_job_peak_memory_bytes"][alice] > 2**26
    assert series["duetto_job_cpu_seconds"][bob] > 0
    assert list(series["duetto_job_gpu_idle_seconds"]) == [bob]
    assert series["duetto_gpus_idle"] == {("bob",): 1}
    assert series["duetto_maintenance_start_time_seconds"] == {("firmware",): measured.start}
    assert series["duetto_maintenance_end_time_seconds"] == {("firmware",): measured.start + 3600}


def test_the_page_shows_use_idle_gpus_and_maintenance(measured, page):  # noqa: F811
    page.goto(measured.url)
    page.get_by_label("Token").fill(measured.tokens["alice"])
    page.get_by_role("button", name="Sign in").click()
    cells = page.get_by_role("row").filter(has_text="on-a100").get_by_role("cell")
    expect(cells.nth(-1)).to_have_text("75%")
    expect(cells.nth(-2)).to_contain_text("MiB")
    expect(page.get_by_role("alert")).to_contain_text("Maintenance of all nodes in 24 h")

    page.get_by_role("link", name="Idle GPUs").click()
    page.get_by_label("Idle for at least").select_option(label="Idle for 1 hour")
    expect(page.locator(".empty")).to_have_text("No job holds idle GPUs.")
    page.get_by_label("Idle for at least").select_option(label="Idle now")
    expect(page.locator("tbody td:nth-child(-n+4)")).to_have_text(["2", "on-t4", "bob", "1"])
    page.get_by_role("link", name="on-t4").click()
    expect(page.locator("dl")).to_contain_text("GPU use0%")

    page.get_by_role("link", name="Nodes").click()
    expect(page.get_by_role("row").filter(has_text="firmware")).to_contain_text("<b>new drivers</b>")
