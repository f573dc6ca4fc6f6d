"""`hf:` and `timm:` models. The slow tests download three real ones, and compare them with their own libraries."""

import json
import subprocess
import sys

import numpy as np
import pytest

from duetto import DuettoError, InputError
from duetto.models import open_model
from duetto.policies.inference import extras
from duetto.policies.inference.hub_models import onnx_file
from duetto.policies.inference.models import named_source
from tests.models.test_onnx import CORE, block_by_block
from tests.support.onnx_models import assert_same, tokens, uncut, write_encoder

SIZES = ((1, 1), (3, 17), (2, 70))


def test_a_folder_with_an_onnx_file_needs_no_export(tmp_path):
    (tmp_path / "onnx").mkdir()
    path = write_encoder(tmp_path / "onnx/model.onnx")
    assert_same(CORE.prepare(*open_model(f"hf:{tmp_path}").steps)(tokens(2, 3)), uncut(path)(tokens(2, 3)))


@pytest.mark.parametrize("library", ["hf", "timm"])
def test_pickled_weights_are_refused_and_a_missing_library_is_named(library, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match="never loaded"):
        open_model(f"{library}:{tmp_path}", allow_pickle=True)
    (tmp_path / "model.safetensors").touch()
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name in ("timm", "transformers") else name)
    with pytest.raises(DuettoError, match=rf"needs t\w+; install with: pip install 'duetto\[{library}\]'"):
        open_model(f"{library}:{tmp_path}")


def test_a_model_is_named_for_its_repository():
    assert named_source("hf:Xenova/all-MiniLM-L6-v2@main") == ("all-MiniLM-L6-v2", "hf:Xenova/all-MiniLM-L6-v2@main")
    assert named_source("image=timm:resnet18.a1_in1k") == ("image", "timm:resnet18.a1_in1k")


def test_code_in_a_models_folder_is_never_run(only_if_slow, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match="code from a model's repository is never run"):
        open_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()
    assert not list((tmp_path / "cache/duetto/models").iterdir())


def test_minilm_is_cut_from_its_published_onnx_file(only_if_slow):
    source = "hf:Xenova/all-MiniLM-L6-v2"
    run, whole = block_by_block(open_model(source)), uncut(onnx_file(source))
    for size in SIZES:
        arrays = tokens(*size, vocabulary=30_000) | {"token_type_ids": np.zeros(size, np.int64)}
        assert_same(run(arrays), whole(arrays))


@pytest.mark.timeout(900)
def test_distilbert_has_no_large_block_and_gives_the_outputs_of_transformers(only_if_slow):
    import torch
    from transformers import AutoModel

    name = "distilbert/distilbert-base-uncased"
    model, original = open_model(f"hf:{name}"), AutoModel.from_pretrained(name, use_safetensors=True).eval()
    costs = [sum(layer.estimated_cost for layer in layers) for layers in model.layers]
    assert max(costs) < sum(costs) / 8
    run = block_by_block(model)
    for size in SIZES:
        arrays = tokens(*size, vocabulary=30_000)
        with torch.no_grad():
            expected = original(**{each: torch.tensor(array) for each, array in arrays.items()}).last_hidden_state
        assert_same(run(arrays), {"last_hidden_state": expected.numpy()})
    with pytest.raises(InputError, match="sequence is at most 512"):
        run(tokens(1, 513))


@pytest.mark.timeout(900)
def test_resnet18_gives_the_outputs_of_timm(only_if_slow, tmp_path):
    model = open_model("timm:resnet18.a1_in1k")
    images = model.signature.example({"batch": 3})["pixel_values"]
    np.save(tmp_path / "images.npy", images)
    original = """
import numpy, torch
from duetto.policies.inference.torchvision_imports import replace_if_unusable
replace_if_unusable()
import timm
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
numpy.save("logits.npy", model(torch.tensor(numpy.load("images.npy"))).numpy(force=True))
"""
    subprocess.run([sys.executable, "-c", original], cwd=tmp_path, check=True)
    run, expected = block_by_block(model), np.load(tmp_path / "logits.npy")
    for batch in (1, 3):
        assert_same(run({"pixel_values": images[:batch]}), {"logits": expected[:batch]})
    with pytest.raises(InputError, match=r"the model takes \[batch, 3, 224, 224\]"):
        run({"pixel_values": images[:, :, :100]})
