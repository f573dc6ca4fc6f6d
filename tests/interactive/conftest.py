import pytest

from tests.support.service import Service

TWO_NODES = "nodes: [{name: a, cpus: 8, devices: [{kind: gpu, model: v100, count: 2}]}, {name: b, cpus: 8}]"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    (folder / "two.yaml").write_text(TWO_NODES)
    with Service(folder, "--topology", folder / "two.yaml", "--policy", "fifo", env={"HOME": str(folder)}) as running:
        yield running


@pytest.fixture
def client(service):
    """Each test's jobs end with it."""
    with service.client() as connected:
        yield connected
        left = [job.id for job in connected.jobs(states=["pending", "running"])]
        connected.cancel(left)
        connected.wait(left, timeout=120)
