"""The job that holds one device for a stage: `python -m duetto.actors.stages.lease_job`.

The stage connects to the job, and each ends when the other does. Ray ends a stage when its owner dies, so a lease
cannot outlive its owner, and a stage cannot outlive its lease.
"""

import json
import os
import secrets
import socket
import sys
from typing import TypedDict

_CONNECT_TIMEOUT = 60
_DEVICE_VARIABLES = ("CUDA_", "XCL_", "XRT_", "XILINX_", "DUETTO_FPGA")


class LeaseDetails(TypedDict):
    """The job prints these on one line, and the caller reads them from its log."""

    host: str
    socket: str
    cpus: list[int]
    variables: dict[str, str]


if __name__ == "__main__":
    details = LeaseDetails(
        host=socket.gethostname(),
        socket=f"\0duetto-lease-{secrets.token_hex(16)}",
        cpus=sorted(os.sched_getaffinity(0)),
        variables={name: value for name, value in os.environ.items() if name.startswith(_DEVICE_VARIABLES)},
    )
    with socket.create_server(details["socket"], family=socket.AF_UNIX) as server:
        server.settimeout(_CONNECT_TIMEOUT)
        print(json.dumps(details), flush=True)
        try:
            stage, _ = server.accept()
        except TimeoutError:
            sys.exit(f"no stage claimed the device within {_CONNECT_TIMEOUT} s")
    stage.recv(1)
