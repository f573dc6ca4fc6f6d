"""A live service whose node has two real one-core units, `first` and `second`, and an emulated GPU and FPGA."""

import os
import socket
from contextlib import contextmanager

from tests.support.service import Service

CPU_OF = {"first": min(os.sched_getaffinity(0)), "second": max(os.sched_getaffinity(0))}
TOPOLOGY = f"""
nodes:
  - name: {socket.gethostname()}
    cpus: 2
    devices:
      - {{kind: cpu, model: first, cpu_ids: [{CPU_OF["first"]}]}}
      - {{kind: cpu, model: second, cpu_ids: [{CPU_OF["second"]}]}}
      - {{kind: gpu, model: v100}}
      - {{kind: fpga, model: u280}}
links:
  - {{between: [first, second], bandwidth: 1e10}}
  - {{between: [v100, u280], bandwidth: 1e10}}
"""


@contextmanager
def live_board(folder):
    """Gives the service and a client."""
    (folder / "board.yaml").write_text(TOPOLOGY)
    with (
        Service(folder, "--topology", folder / "board.yaml", env={"CUDA_VISIBLE_DEVICES": ""}) as service,
        service.client() as client,
    ):
        yield service, client


def leases(client):
    return list(client.jobs(tag="lease", states=["pending", "running"]))


class NeedsFile:
    """A step's function that a stage can load only while the file exists."""

    def __init__(self, path, function):
        self.path, self.function = path, function

    def __reduce__(self):
        return lambda path, function: path.stat() and function, (self.path, self.function)
