"""The child process that exports a transformers or timm model to ONNX. Its last line of output is its answer."""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from duetto.platform.errors import InputError
from duetto.policies.inference import torchvision_imports
from duetto.policies.inference.example_files import read_example
from duetto.policies.inference.onnx_graphs import LIMIT_KEY, OnnxGraph
from duetto.policies.inference.programs import error_summary

_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
_BATCH, _SEQUENCE = 2, 16  # Exporting would fix any dimension of size 1.


class _Named(nn.Module):
    """The exporter wants tensors by position. This passes them by name, and returns only the tensors of the result."""

    def __init__(self, model: nn.Module, names: list[str], options: dict[str, Any] | None) -> None:
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        if self.options is None:
            return {"logits": self.model(*inputs)}
        outputs = self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)
        return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


def export_timm(folder: Path, output: Path, example: dict[str, Tensor]) -> None:
    torchvision_imports.replace_if_unusable()
    import timm

    if not (folder / "model.safetensors").is_file():  # timm would otherwise look for pickled weights.
        raise InputError("it has no model.safetensors")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, exportable=True)
    inputs = example or {"pixel_values": torch.randn(_BATCH, *model.pretrained_cfg["input_size"])}
    _export(_Named(model, list(inputs), None), inputs, output, None)


def export_transformers(folder: Path, output: Path, example: dict[str, Tensor]) -> None:
    """A model keeps its task's head. A head that served only in pretraining is dropped, as `AutoModel` drops it."""
    torchvision_imports.hide_if_unusable()
    import transformers

    if json.loads((folder / "config.json").read_bytes()).get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError("transformers does not have its architecture, and code from a model's repository is never run")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    architecture = (config.architectures or [""])[0]
    loader = getattr(transformers, architecture, None)
    if loader is None or architecture.endswith(_PRETRAINING_HEADS):
        loader = transformers.AutoModel
    model, report = loader.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    for name in sorted(report["missing_keys"]):  # transformers fills missing weights with random numbers.
        if not name.startswith("pooler."):
            raise InputError(f"its files lack the weights {name!r}")
        model.pooler = None
    parameters = inspect.signature(model.forward).parameters
    if unknown := example.keys() - parameters.keys():
        raise InputError(f"the example has {min(unknown)!r}, which the model does not take")
    inputs = example or _usual_inputs(model, config)
    options = {"use_cache": False} if "use_cache" in parameters else {}
    positions = getattr(config, "max_position_embeddings", None) if "input_ids" in inputs else None
    _export(_Named(model, list(inputs), options), inputs, output, positions)


def _usual_inputs(model: Any, config: Any) -> dict[str, Tensor]:
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        return {"pixel_values": torch.randn(_BATCH, getattr(config, "num_channels", 3), *sides)}
    if model.main_input_name != "input_ids":
        raise InputError(f"give an --example with its inputs, such as {model.main_input_name!r}")
    ids = torch.randint(config.vocab_size, (_BATCH, _SEQUENCE))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][0, -2:] = 0
    if getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros_like(ids)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, 3:].clone()
    return inputs


def _export(model: _Named, inputs: dict[str, Tensor], output: Path, positions: int | None) -> None:
    """The batch varies, and so does the length of any input with two dimensions."""
    varying = [
        {0: "batch"} | ({1: "decoder_sequence" if name.startswith("decoder") else "sequence"} if each.ndim == 2 else {})
        for name, each in inputs.items()
    ]
    arguments = _resized(inputs, varying, {"batch": _BATCH})
    with torch.no_grad():
        names = list(model.eval()(*arguments))
        program = torch.onnx.export(
            model,
            arguments,
            input_names=list(inputs),
            output_names=names,
            dynamic_shapes=(tuple(varying),),
            dynamo=True,
            verbose=False,
        )
    assert program
    if positions and positions > 0:
        program.model.metadata_props[f"{LIMIT_KEY}sequence"] = str(positions)
    program.save(output, external_data=True)
    _require_equal(model, output, _resized(inputs, varying, {"batch": 1}))
    _require_equal(model, output, _resized(inputs, varying, {"batch": 3}, shortened=1))


def _resized(
    inputs: dict[str, Tensor], varying: list[dict[int, str]], sizes: dict[str, int], shortened: int = 0
) -> tuple[Tensor, ...]:
    resized = []
    for tensor, axes in zip(inputs.values(), varying, strict=True):
        for axis, name in axes.items():
            size = sizes.get(name, max(tensor.shape[axis] - shortened, 2))
            tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
        resized.append(tensor)
    return tuple(resized)


def _require_equal(model: _Named, path: Path, arguments: tuple[Tensor, ...]) -> None:
    from duetto.policies.inference.backends import Provider

    graph = OnnxGraph(path)
    with torch.no_grad():
        expected = model(*arguments)
    session = Provider().open_session(graph.part(graph.inputs, list(expected)), graph.data_folder)
    arrays = {name: tensor.numpy() for name, tensor in zip(model.names, arguments, strict=True)}
    results = session.run(None, {value.name: arrays[value.name] for value in session.get_inputs()})
    for (name, wanted), found in zip(expected.items(), results, strict=True):
        if found.shape != wanted.shape or not np.allclose(found, wanted.numpy(), 0, 1e-3 * float(wanted.abs().max())):
            raise InputError(f"the exported model gives another {name!r} than the original")


def _default_weights(architecture: str) -> str:
    torchvision_imports.replace_if_unusable()
    import timm

    if not timm.is_model(architecture):
        raise InputError("timm has no such model")
    config: Any = timm.get_pretrained_cfg(architecture)
    if not config or not config.hf_hub_id:
        raise InputError("timm has no trained weights for it")
    return str(config.hf_hub_id)


def main(task: str, *arguments: str) -> None:
    torch.manual_seed(0)
    if task == "default-weights":
        print(_default_weights(*arguments))
        return
    folder, output, *example = map(Path, arguments)
    tensors = {name: torch.tensor(array) for path in example for name, array in read_example(path).items()}
    inputs = {name: each.float() if each.is_floating_point() else each.long() for name, each in tensors.items()}
    {"hf": export_transformers, "timm": export_timm}[task](folder, output, inputs)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        print(f"\n{error}" if isinstance(error, InputError) else f"\n{error_summary(error.__cause__ or error)}")
        raise SystemExit(2) from error
