"""How a node of a job's Ray cluster tells leaving from dying."""

import subprocess
import sys

# It runs in a process of its own, because starting Ray changes the environment.
PROGRAM = """
import pathlib, signal, sys
from ray.core.generated import autoscaler_pb2
from duetto.actors import ray_start
from duetto.actors.ray_node import NodeCapacity

folder = pathlib.Path(sys.argv[1])
(folder / "token").write_text("x" * 40)
options = dict(node_address="127.0.0.1", capacity=NodeCapacity(1, 0), labels={}, storage=folder)
with ray_start.job_node(None, folder / "token", **options) as head:
    for is_drained in (True, False):
        with ray_start.job_node(head.address, folder / "token", **options) as node:
            raylet = node._node.all_processes["raylet"][0].process
            if is_drained:
                head.gcs.drain_node(node.node_id, autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION, "test", 0)
            else:
                raylet.kill()
            raylet.wait()
            raylet.returncode = -signal.SIGSEGV
            print("left:", node.has_left())
"""


def test_a_raylet_that_crashes_has_left_in_good_order_only_if_it_was_drained(only_if_slow, tmp_path):
    result = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True)
    answers = [line for line in result.stdout.splitlines() if line.startswith("left:")]
    assert answers == ["left: True", "left: False"], result.stderr
