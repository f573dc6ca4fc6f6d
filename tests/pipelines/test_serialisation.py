"""Items survive serialisation unchanged."""

import numpy as np
import pytest
import torch

from duetto.policies.inference.serialisation import deserialise, serialise

GRID = torch.arange(12.0).reshape(3, 4)
TENSORS = {
    "plain": GRID,
    "transposed": GRID.T,
    "strided": GRID[::2, 1::2],
    "broadcast": GRID[:1].expand(5, 4),
    "scalar": torch.tensor(3),
    "empty": torch.zeros(0, 4),
    "bfloat16": GRID.bfloat16(),
    "sparse": GRID.to_sparse(),
    "with a gradient": GRID.clone().requires_grad_(),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_arrives_as_it_left(name):
    arrived = deserialise(serialise({"features": TENSORS[name], "label": name}))
    assert arrived["label"] == name
    torch.testing.assert_close(arrived["features"], TENSORS[name], rtol=0, atol=0)


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_large_array_stays_out_of_the_pickle_and_is_the_receivers_own(zeros):
    serialised = serialise(sent := zeros(100_000))
    assert len(serialised.pickled) < 1000 < sent.nbytes <= serialised.size
    deserialise(serialised)[:] = 1
    assert not sent.any()
