"""Learns the counters' gains and thresholds, by gradient ascent on the probability of their readings."""

from collections.abc import Callable

import numpy as np

from duetto.platform.topology import Node
from duetto.platform.workflows.contention import SimulatedContention
from duetto.platform.workflows.counters import CounterLayout
from duetto.platform.workflows.device_table import DeviceTable, Floats
from duetto.platform.workflows.generator import random_server
from duetto.policies.workflows.counter_network import LEVELS, CounterNetwork, initial_parameters

LOAD_DEVIATION = 0.15
MACHINES = 16
LARGEST = np.array([2, 0.95])[:, None, None]  # gain and threshold


def learn_parameters(
    reports: int = 2500, seed: int = 0, make_layout: Callable[[Node], CounterLayout] = CounterLayout
) -> Floats:
    """It uses simulated machines under test loads that are known only roughly. It never sees a true utilisation."""
    random = np.random.default_rng(seed)
    parameters = initial_parameters()
    machines = [SimulatedContention(DeviceTable.of(random_server(random)), number) for number in range(MACHINES)]
    networks = [CounterNetwork(make_layout(machine.devices.nodes[0]), parameters, samples=32) for machine in machines]
    squares = np.ones_like(parameters)
    for report in range(reports):
        machine, network = machines[report % MACHINES], networks[report % MACHINES]
        kinds = network.layout.kinds
        intended = np.clip(random.uniform(0, 1, 3)[kinds] + random.normal(0, 0.3, len(kinds)), 0, 1)
        prior = np.exp(-0.5 * ((LEVELS - intended[:, None]) / LOAD_DEVIATION) ** 2)
        machine.background[:-1] = LEVELS[(np.log(prior) + random.gumbel(size=prior.shape)).argmax(axis=1)]
        readings = machine.report(0)
        network.set_parameters(parameters)
        gradient = network.gradient(network.infer(prior, readings), readings)
        squares += 0.02 * (gradient**2 - squares)  # RMSProp
        step = 0.02 * (1 - report / reports) * gradient / np.sqrt(squares + 1e-8)
        parameters = np.clip(parameters + step, 0, LARGEST)
    return parameters
