"""The commands print what real Slurm printed for the same cases."""

import pytest

from tests.slurm.reference.cases import run_case, sections

CASES, ANSWERS = sections("cases.sh"), sections("answers.txt")


@pytest.mark.parametrize("name", CASES)
def test_a_case_prints_what_slurm_did(slurm, name):
    assert run_case(CASES[name], slurm.folder, slurm.env).splitlines() == ANSWERS[name].splitlines()
