import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.machine import Machine


@pytest.fixture(scope="session")
def namespaces():
    """Skips the test where private network namespaces cannot be made."""
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs unshare, ip and the right to make network namespaces")


@pytest.fixture
def two_machines(namespaces):
    """Commands that enter two private network namespaces, which a veth pair joins. Neither has a route out."""
    with ExitStack() as stack:
        holders = []
        for _ in range(2):
            hold = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
            holders.append(stack.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)))
            holders[-1].stdout.readline()
        first, second = (["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders)
        pair = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        if subprocess.run([*first, *pair.split()]).returncode:
            pytest.skip("needs veth devices")
        for enter, address in ((first, "10.0.0.1"), (second, "10.0.0.2")):
            subprocess.run(
                [*enter, "sh", "-ec", f"ip address add {address}/24 dev wire; ip link set wire up"], check=True
            )
        yield first, second


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    machine.start()
    yield machine
    machine.start()  # fences whatever a failed test left
    machine.close()
    machine.loop.run_until_complete(machine.loop.shutdown_default_executor())
    machine.loop.close()
