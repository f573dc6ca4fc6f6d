import pytest


@pytest.fixture(scope="session")
def board(shared):
    """The simulated Rock Pi of the benchmarks."""
    from benchmarks.colocation_board import SimulatedBoard

    return SimulatedBoard(shared / "data/profiles")
