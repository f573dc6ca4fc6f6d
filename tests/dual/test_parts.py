"""A part of a GPU is ranked by what it keeps from other jobs, which may be far more or less than it asks for."""

import pytest

from duetto.platform.core.jobs import Request
from duetto.platform.topology import Topology
from duetto.policies.dual.policy import DualPolicy
from tests.support.traces import GPU, gpu_node, known, starts

QUARTER = Request(millicpus=100, milligpus=250)
ONE_GPU = Topology((gpu_node("box"),))


def start_times(*jobs):
    placed = starts(known(*jobs), ONE_GPU, DualPolicy())
    return [placed[str(number)][1] for number in range(1, len(jobs) + 1)]


@pytest.mark.parametrize(("parts", "expected"), [(1, [0, 1000]), (4, [2000, 0, 0, 0, 0])])
def test_parts_go_before_a_shorter_whole_job_only_if_they_fill_the_gpu(parts, expected):
    assert start_times((0, 1000, GPU), *[(0, 2000, QUARTER)] * parts) == expected


def test_a_part_joins_one_that_holds_the_gpu_anyway():
    """That delays the shorter whole job by 110 s, where waiting for it would take 12,000 s."""
    assert start_times((0, 10_000, QUARTER), (10, 2000, GPU), (10, 10_100, QUARTER)) == [0, 10_110, 10]
