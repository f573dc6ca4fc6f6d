import pytest

from benchmarks.faults.checker import BrokenPromiseError
from benchmarks.faults.planted import PLANTED
from benchmarks.faults.simulation import run_seed


@pytest.mark.parametrize("seed", range(25))
def test_the_promise_holds(seed):
    assert run_seed(seed).total() > 5


def test_a_seed_always_gives_the_same_run():
    assert run_seed(7) == run_seed(7)


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught_and_the_seed_is_named(bug):
    with PLANTED[bug](), pytest.raises(BrokenPromiseError, match=r"seed \d+: BrokenPromiseError"):
        for seed in range(200):
            run_seed(seed)
