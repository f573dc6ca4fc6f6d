"""Cutting, describing and loading torch models."""

import io
import json
import pickle
import zipfile

import pytest
import torch
from torch import nn

from duetto import InputError, colocate
from duetto.models import UncutWarning
from duetto.policies.inference.model_cutting import cut_module
from duetto.policies.inference.model_loading import load_module
from duetto.policies.inference.torch_graphs import ModuleInputs


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4)
        self.inner, self.outer = nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.Conv2d(4, 4, 1)
        self.head = nn.Linear(4, 2)

    def forward(self, image):
        skip = self.norm(self.stem(image)).relu()
        mixed = self.outer(self.inner(skip)) + skip
        return {"scores": self.head(mixed.mean((2, 3)))}


class DataDependent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, values):
        return self.second(self.first(values)) if values.sum() > 0 else values


class Touches:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


IMAGE = torch.ones(1, 3, 9, 9)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, path = Residual().eval(), tmp_path_factory.mktemp("models") / "residual.pt2"
    torch.export.save(torch.export.export(model, (IMAGE,)), path)
    return model, path


def through(blocks, value):
    for block in blocks:
        value = pickle.loads(pickle.dumps(block))(value)  # A stage receives it this way.
    return value


def test_a_module_and_its_exported_program_are_cut_only_where_one_tensor_crosses(exported):
    model, path = exported
    loaded, example = load_module(str(path)), torch.randn_like(IMAGE)
    for source in (model, loaded):
        blocks = cut_module(source, ModuleInputs({"image": IMAGE}), "residual").blocks
        assert len(blocks) == 3
        torch.testing.assert_close(through(blocks, example), model(example))


def test_a_profile_describes_the_layers_and_survives_its_file(tmp_path):
    network = colocate.profile("residual", Residual(), IMAGE, repeats=1, min_throughput=2)
    kinds = [[layer.kind for layer in block.layers] for block in network.kernels]
    assert kinds == [["conv", "norm", "elementwise"], ["depthwise", "conv", "elementwise", "pool"], ["linear"]]
    stem = network.kernels[0].layers[0]
    assert (stem.output, stem.stride, stem.flops) == ((1, 4, 4, 4), 2, 2 * 64 * 27)
    colocate.write_mix([network], tmp_path / "mix.yaml")
    assert colocate.read_mix(tmp_path / "mix.yaml") == (network,)


def test_a_model_that_cannot_be_cut_runs_whole_and_says_so():
    model = DataDependent()
    with pytest.warns(UncutWarning, match="branching cannot be cut, and runs whole"):
        [block] = cut_module(model, ModuleInputs({"values": torch.ones(2)}), "branching").blocks
    assert block is model


def test_a_pickled_model_is_loaded_only_when_asked_for(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "model.pt")
    torch.save(Touches(tmp_path / "touched"), tmp_path / "other.pt2")
    for name in ("model.pt", "other.pt2"):
        with pytest.raises(InputError, match="--allow-pickle"):
            load_module(str(tmp_path / name))
    assert not (tmp_path / "touched").exists()
    assert isinstance(load_module(str(tmp_path / "model.pt"), allow_pickle=True), nn.Linear)


def test_a_stored_mix_or_model_may_name_the_built_in_networks_by_their_old_module():
    model = load_module("duetto.policies.colocation.zoo:_squeezenet")
    assert len(model) == 10
    assert pickle.loads(b"cduetto.policies.colocation.zoo\n_Branches\n.") is type(model[1][1])


def test_pickles_inside_an_exported_program_are_not_opened(exported, tmp_path):
    def rewritten(change):
        with zipfile.ZipFile(exported[1]) as source, zipfile.ZipFile(tmp_path / "changed.pt2", "w") as target:
            for name in source.namelist():
                target.writestr(name, change(name, source.read(name)))
        return str(tmp_path / "changed.pt2")

    def pickled_weights(name, content):
        if name.endswith("weights_config.json"):
            return json.dumps(
                {"config": {key: {**each, "use_pickle": True} for key, each in json.loads(content)["config"].items()}}
            )
        return payload.getvalue() if "/weight_" in name else content

    torch.save(Touches(tmp_path / "touched"), payload := io.BytesIO())
    load_module(rewritten(lambda name, content: payload.getvalue() if "sample_inputs" in name else content))
    with pytest.raises(InputError, match="holds pickled objects"):
        load_module(rewritten(pickled_weights))
    assert not (tmp_path / "touched").exists()
