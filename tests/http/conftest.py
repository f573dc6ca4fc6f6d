from pathlib import Path

import pytest

from tests.http.front import TOPOLOGY, Front
from tests.support.service import Service


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    """A service with emulated GPUs and an FPGA, and the users alice and bob."""
    folder = tmp_path_factory.mktemp("http")
    (folder / "topology.yaml").write_text(TOPOLOGY)
    words = ["--topology", folder / "topology.yaml", "rules.resume.min_run=0"]
    env = {"SERVICE_SECRET": "hunter2", "PYTHONPATH": str(Path(__file__).parents[2])}
    with Service(folder, *words, env=env) as service, service.client() as client:
        yield Front(service, client)
