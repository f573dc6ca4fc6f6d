"""Torch modules with several inputs, integer inputs and varying shapes."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

from duetto import InputError
from duetto.models import BackendError, open_model
from duetto.platform.chains.kernels import Kernel, Network
from duetto.policies.colocation.profiling import profile_network
from duetto.policies.inference.backends import Backend
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.model_cutting import cut_module
from duetto.policies.inference.models import reopen_model, steps_for
from duetto.policies.inference.profiling import MedianTimer
from duetto.policies.inference.torch_graphs import ModuleInputs
from tests.models.test_onnx import CORE, block_by_block
from tests.support.onnx_models import assert_same, tokens


class Encoder(nn.Module):
    """It looks at its input's shape and makes a tensor on its input's device, so it has to be exported."""

    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(50, 64), nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, input_ids, scale=1.0, attention_mask=None):
        length = input_ids.shape[1]
        hidden = self.embed(input_ids) + torch.arange(length, device=input_ids.device)[:, None] * scale
        if length > 40 or length == 13:
            hidden = -hidden
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh() * attention_mask[..., None]
        return {"hidden": hidden, "pooled": hidden.mean(1)}


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, values):
        return self.second(self.first(values.reshape(len(values), -1)[:, :4])) * values.shape[1]


def answer(module, arrays):
    with torch.no_grad():
        outputs = module(**{name: torch.tensor(array) for name, array in arrays.items()})
    return {name: tensor.numpy() for name, tensor in outputs.items()}


@pytest.fixture(scope="module")
def encoder():
    module = Encoder()
    return module, open_model(module, example=tokens(1, 20))


def test_a_module_of_several_integer_inputs_is_cut_with_its_mask_and_runs_at_other_sizes(encoder):
    module, model = encoder
    assert len(model.steps) >= 4
    assert list(map(str, model.signature.outputs)) == [
        "hidden: float32[batch, sequence, 64]",
        "pooled: float32[batch, 64]",
    ]
    run = block_by_block(model)
    for size in ((1, 20), (3, 2), (2, 40)):
        assert_same(run(tokens(*size)), answer(module, tokens(*size)))


def test_a_size_at_which_the_module_would_take_another_branch_is_refused(encoder):
    run = block_by_block(encoder[1])
    with pytest.raises(InputError, match="sequence is at most 40"):
        run(tokens(1, 41))
    with pytest.raises(RuntimeError, match="assertion failed"):
        run(tokens(1, 13))


def test_an_exported_program_refuses_a_shape_that_it_would_get_wrong(tmp_path):
    program = torch.export.export(Flattening(), (torch.ones(2, 4),))
    torch.export.save(program, path := tmp_path / "model.pt2")
    with pytest.raises(InputError, match=r"has the shape \[4, 2\]; the model takes \[2, 4\]"):
        block_by_block(open_model(path))({"values": np.ones((4, 2), np.float32)})
    released = Network("old", (Kernel("a", {}), Kernel("b", {})), input_shape=(2, 4))
    with pytest.raises(InputError, match=r"has the shape \[4, 2\]"):
        steps_for(released, program)[0].function(torch.ones(4, 2))


def test_blocks_follow_the_device_that_they_are_moved_to():
    class Positions(nn.Sequential):
        def forward(self, values):
            return self[1](self[0](values) + torch.arange(4, device=values.device)).to("cpu") * len(values)

    program = torch.export.export(Positions(nn.Linear(4, 4), nn.Linear(4, 4)), (torch.ones(2, 4),))
    value = torch.ones(2, 4, device="meta")
    for block in cut_module(program, ModuleInputs({"values": torch.ones(2, 4)}), "positions").blocks:
        value = pickle.loads(pickle.dumps(block)).to("meta")(value)
    assert (value.device.type, value.shape) == ("meta", (2, 4))


def test_a_unit_runs_modules_on_its_torch_device_and_a_missing_one_is_an_error():
    [first, *_] = open_model(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), input_shape=(1, 4)).steps
    meta, missing = (LocalDevice("card", "npu", CORE.cpus, backend=Backend(name)) for name in ("meta", "mps"))
    assert meta.prepare(first)({"input": np.ones((3, 4), np.float32)}).device.type == "meta"
    with pytest.raises(BackendError, match="'card' needs the torch device 'mps'"):
        missing.prepare(first)


def test_a_module_of_one_integer_input_can_be_deployed_from_its_profile():
    module, ids = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), torch.tensor([[8, 3]])
    first, second = steps_for(profile_network("ids", module, [CORE], MedianTimer(1), ids), module)
    torch.testing.assert_close(second.function(first.function(ids)), module(ids))


def test_a_released_mix_which_records_no_blocks_is_cut_as_it_was():
    kernels = tuple(Kernel(f"block-{number}", {}) for number in range(18))
    model = reopen_model(Network("old", kernels, source="squeezenet", input_shape=(1, 3, 64, 64)))
    assert CORE.prepare(*model.steps)(model.example)["output"].shape == (1, 1000)
