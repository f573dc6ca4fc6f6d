"""Pipelines that are profiled from a model, and the signatures of programs."""

import json

import numpy as np
import pytest

from duetto import InputError, pipeline
from duetto.platform.chains.fitting import fit_formula
from duetto.policies.inference.program_signatures import ProgramSignature
from tests.models.test_onnx import CORE
from tests.support.onnx_models import assert_same, tokens, uncut, write_encoder


def test_the_command_profiles_a_model_around_its_example_and_the_chain_finds_it_again(duetto, tmp_path):
    path, file = write_encoder(tmp_path / "encoder.onnx", layers=2), tmp_path / "chain.yaml"
    np.savez(example := tmp_path / "example.npz", **tokens(2, 40))
    duetto("pipeline", "profile", f"text={path}", "--example", f"text={example}", "--repeats", 1, "-o", file)
    chain = pipeline.read_chain(file)
    assert (chain.name, chain.typical) == ("text", {"batch": 2, "sequence": 40})
    assert chain.ranges == {"batch": (2, 8), "sequence": (10, 80)}
    # The last block returns two tensors of 32 floats for each token, and one for each sequence.
    assert chain.at({"batch": 16, "sequence": 300})[-1].output_bytes == pytest.approx(16 * 601 * 128, rel=0.02)
    program = pipeline.program_of(chain)
    assert [step.name for step in program.steps] == [kernel.name for kernel in chain.kernels]
    assert_same(CORE.prepare(*program.steps)(tokens(3, 5)), uncut(path)(tokens(3, 5)))
    assert program.features(program.make(example, {"batch": 5})) == {"batch": 5, "sequence": 40}
    assert json.loads(duetto("pipeline", "plan", file, "-f", "batch=4", "--json").stdout)["period"] > 0


def test_noise_cannot_make_a_time_grow_faster_than_the_batch():
    inputs = [{"batch": batch, "sequence": length} for batch in (1, 2, 4) for length in (32, 64)]
    times = [each["batch"] * each["sequence"] * (2 if each["batch"] == 4 else 1) for each in inputs]
    assert any(term.count("batch") > 1 for term in fit_formula(inputs, times))
    assert all(term.count("batch") <= 1 for term in fit_formula(inputs, times, batch="batch"))


def test_a_programs_signature_comes_from_its_samples():
    def samples():
        return ({"left": np.ones((rows, 3)), "right": np.ones(rows, np.int32)} for rows in (2, 5))

    served = ProgramSignature(pipeline.Program([lambda item: item["left"].T * item["right"]], samples=samples))
    assert list(map(str, (*served.signature.inputs, *served.signature.outputs))) == [
        "left: float64[left_0, 3]",
        "right: int32[left_0]",
        "output: float64[3, left_0]",
    ]
    with pytest.raises(InputError, match="items consist of arrays"):
        ProgramSignature(pipeline.Program([str.upper], samples=lambda: ["text"]))
