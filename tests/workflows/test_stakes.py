import numpy as np
import pytest

from duetto.platform.topology import Node, SharedResource, Topology
from duetto.platform.workflows.graph import Graph
from duetto.platform.workflows.machine import Machine
from duetto.platform.workflows.state import Choice, State
from duetto.platform.workflows.world import World
from duetto.policies.workflows.stakes import LEAST_STAKE, Stakes, WeighedOutlook
from duetto.policies.workflows.symphony import Teacher
from duetto.workflows import Task, Variant, Workflow, simulate


def task(name, seconds, after=()):
    return Task(name, after, cpu=Variant(estimate=seconds))


class HungryWorld(World):
    def appetite(self, kernel):
        return np.ones(3)


def two_cores_running(first, second, waiting):
    """The outlook of one waiting task, whose free threads are 1, beside `first`, and 3, beside `second`."""
    cores = tuple(SharedResource(f"core-{n}", "core", cpus=(2 * n, 2 * n + 1)) for n in range(2))
    machine = Machine(Topology((Node("node", cpus=4, shared=cores),)))
    state = State(machine, policy := Teacher({}, "truth"), HungryWorld(machine))
    state.admit(graph := Graph(Workflow([task("a", first), task("b", second), task("c", waiting)]), machine))
    state.apply(Choice(graph.by_name["a"], 0))
    state.apply(Choice(graph.by_name["b"], 2))
    ready = [graph.by_name["c"]]
    return WeighedOutlook(state, policy.belief, ready, Stakes(state, policy.belief, ready))


def test_only_harm_to_the_task_that_holds_its_workflow_up_counts_in_full():
    outlook = two_cores_running(100, 10, waiting=1)
    assert outlook.slowdown[0, [1, 3]] == pytest.approx([1.4, 1.4])
    assert outlook.harm[0, [1, 3]] == pytest.approx([0.4 * (1 + LEAST_STAKE), 0.4 * LEAST_STAKE], rel=1e-2)


def test_a_neighbour_slows_a_task_only_while_it_lasts():
    outlook = two_cores_running(100, 3, waiting=10)
    assert outlook.slowdown[0, [1, 3]] == pytest.approx([1.4, 1 + 0.4 * 3 / 12])


def test_a_side_task_leaves_the_fast_node_to_a_task_that_is_about_to_be_ready():
    nodes = Topology((Node("fast", speed=2), Node("slow"), Node("other")))
    tasks = [task("left", 2), task("right", 1.5), task("join", 40, ("left", "right")), task("side", 12, ("left",))]
    assert simulate(Workflow(tasks), nodes, "eft")["makespan"] > 22
    assert simulate(Workflow(tasks), nodes, Teacher({}, "counters"))["makespan"] == 1.5 + 40 / 2
