import numpy as np
import pytest

from duetto.platform.topology import Node, SharedResource, Topology
from duetto.platform.workflows.contention import SimulatedContention
from duetto.platform.workflows.planning import TaskStart
from duetto.platform.workflows.simulation import WorkflowArrival, WorkflowScenario, WorkflowSimulation
from duetto.policies.workflows.belief import TrueBelief
from duetto.policies.workflows.critical_path import LEAST_CRITICALITY, CriticalPath, WeightedForecast
from duetto.workflows import Task, Variant, Workflow, simulate


def task(name, seconds, after=()):
    return Task(name, after, cpu=Variant(estimate=seconds))


class IntenseKernels(SimulatedContention):
    def intensity(self, kernel):
        return np.ones(3)


class StartsTwo(CriticalPath):
    """Starts `a` on thread 0 and `b` on thread 2, and keeps the forecast for `c` at that moment."""

    sees_truth, forecast = True, None

    def choose(self):
        tasks = self.state.graphs[0].by_name
        for name, thread in (("a", 0), ("b", 2)):
            if tasks[name].is_waiting:
                return TaskStart(tasks[name], thread)
        self.forecast = self.forecast or WeightedForecast(self.state, self.belief, [tasks["c"]])
        return super().choose()


def two_cores_running(first, second, waiting):
    """The forecast for one waiting task, whose free threads are 1, beside `first`, and 3, beside `second`."""
    cores = tuple(SharedResource(f"core-{n}", "core", cpus=(2 * n, 2 * n + 1)) for n in range(2))
    arrival = WorkflowArrival(0, Workflow([task("a", first), task("b", second), task("c", waiting)]))
    policy = StartsTwo(TrueBelief)
    WorkflowSimulation(
        WorkflowScenario([arrival], Topology((Node("node", cpus=4, shared=cores),))), policy, IntenseKernels
    ).run()
    return policy.forecast


def test_only_a_delay_to_the_task_that_holds_its_workflow_up_counts_in_full():
    forecast = two_cores_running(100, 10, waiting=1)
    assert forecast.slowdown[0, [1, 3]] == pytest.approx([1.4, 1.4])
    assert forecast.imposed_delay[0, [1, 3]] == pytest.approx(
        [0.4 * (1 + LEAST_CRITICALITY), 0.4 * LEAST_CRITICALITY], rel=1e-2
    )


def test_a_neighbour_slows_a_task_only_while_it_lasts():
    forecast = two_cores_running(100, 3, waiting=10)
    assert forecast.slowdown[0, [1, 3]] == pytest.approx([1.4, 1 + 0.4 * 3 / 12])


def test_a_side_task_leaves_the_fast_node_to_a_task_that_is_about_to_be_ready():
    nodes = Topology((Node("fast", speed=2), Node("slow"), Node("other")))
    tasks = [task("left", 2), task("right", 1.5), task("join", 40, ("left", "right")), task("side", 12, ("left",))]
    assert simulate(Workflow(tasks), nodes, "eft")["makespan"] > 22
    assert simulate(Workflow(tasks), nodes, "critical-path")["makespan"] == 1.5 + 40 / 2
