"""The commands print what real Slurm printed for the same cases."""

import os

import pytest

from tests.slurm.reference.cases import run_case, sections

CASES, ANSWERS = sections("cases.sh"), sections("answers.txt")
QUICK = ("script_is_stored_and_gets_arguments", "step_environment", "sacct", "scontrol")
SLOW = pytest.mark.skipif(not os.environ.get("DUETTO_SLOW"), reason="needs DUETTO_SLOW=1")


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else SLOW) for name in CASES])
def test_a_case_prints_what_slurm_did(slurm, name):
    assert run_case(CASES[name], slurm.folder, slurm.env) == ANSWERS[name]
