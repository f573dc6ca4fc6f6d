import pytest
from msgspec import structs

from duetto.platform.chains.colocation_cost import AnalyticModel
from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Kernel, Network
from duetto.platform.hardware import Links, by_model
from duetto.platform.topology import DeviceGroup


@pytest.fixture(scope="session")
def board(shared):
    """The simulated Rock Pi of the benchmarks."""
    from benchmarks.colocation_board import SimulatedBoard

    return SimulatedBoard(shared / "data/profiles")


@pytest.fixture(scope="session")
def builtin_mix():
    """The built-in networks' layers, with invented times, on a board with contention. It needs no public data."""
    from duetto.policies.inference.layer_tracing import with_builtin_layers

    units = (
        DeviceGroup("cpu", "big", cores=2, contention=0.3),
        DeviceGroup("cpu", "little", cores=4, contention=0.3),
        DeviceGroup("gpu", "gpu", contention=0.2),
    )
    networks = []
    for name, blocks in (("mobilenet", 14), ("squeezenet", 10), ("googlenet", 11)):
        network = with_builtin_layers(Network(name, tuple(Kernel(str(number), {}) for number in range(blocks))))
        kernels = []
        for block in network.kernels:
            cost = sum(layer.estimated_cost for layer in block.layers)
            kernels.append(
                structs.replace(block, seconds={"big": cost / 2e10, "little": cost / 1e10, "gpu": cost / 3e10})
            )
        networks.append(network.changed(kernels=tuple(kernels), min_throughput=3))
    return AnalyticModel(networks, DevicePool(by_model(units), Links()))
