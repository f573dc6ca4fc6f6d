"""Loading a torch model by its built-in name, from the user's code or from a file. Unpickling needs permission."""

import io
import json
import re
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from duetto.platform.errors import InputError
from duetto.policies.inference.builtin_networks import INPUT_SHAPE, NETWORKS, build
from duetto.policies.inference.programs import error_summary, import_object
from duetto.policies.inference.torch_graphs import TorchModel

_WARNING = "which can run any code; if you trust the file, pass --allow-pickle"
# A plain exported program has only these members. One with compiled code or an older layout is not loaded.
_PLAIN_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.+|models/\w+\.json"
    r"|data/weights/(weight_\d+|\w+_weights_config\.json)|data/constants/(tensor_\d+|\w+_constants_config\.json)"
)
_SAMPLE_INPUTS = re.compile(r"data/sample_inputs/\w+\.pt")


def usual_shape(source: str) -> tuple[int, ...]:
    return INPUT_SHAPE if source in NETWORKS else ()


def load_module(source: str, *, allow_pickle: bool = False) -> TorchModel:
    """`source` is a built-in name, a `.pt2` file, or `file.py:name` for a module or a function that returns one."""
    model: object
    if source in NETWORKS:
        model = build(source)
    elif Path(source).is_file() and not source.endswith(".py"):
        model = _read(Path(source), allow_pickle)
    elif ":" in source:
        model = import_object(source)
        if callable(model) and not isinstance(model, nn.Module | ExportedProgram):
            try:
                model = model()
            except Exception as error:
                raise InputError(f"{source} raised {error_summary(error)}") from error
    else:
        raise InputError(f"{source!r} is none of {', '.join(NETWORKS)}, nor a file, hf:ID, timm:ID or file.py:name")
    if not isinstance(model, nn.Module | ExportedProgram):
        raise InputError(f"{source} holds a {type(model).__name__}, not a torch module or an exported program")
    return model


def _read(path: Path, allow_pickle: bool) -> object:
    try:
        if not _is_exported(path):
            if not allow_pickle:
                raise InputError(f"{path} is not an exported program (.pt2). Loading it means unpickling, {_WARNING}")
            return torch.load(path, "cpu", weights_only=False)
        return torch.export.load(io.BytesIO(path.read_bytes()) if allow_pickle else _without_pickles(path))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path}: cannot be loaded ({error_summary(error)})") from error


def _is_exported(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/archive_format") for name in archive.namelist())


def _without_pickles(path: Path) -> io.BytesIO:
    """Copy the archive without its sample inputs, which torch always pickles and which are not needed."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as cleaned:
        for name in archive.namelist():
            member = name.partition("/")[2]
            if _SAMPLE_INPUTS.fullmatch(member):
                cleaned.writestr(name, b"")
                continue
            content = archive.read(name)
            payloads = json.loads(content)["config"].values() if member.endswith("_config.json") else ()
            if not _PLAIN_MEMBER.fullmatch(member) or any(payload["use_pickle"] for payload in payloads):
                raise InputError(f"{path} holds pickled objects or compiled code ({member}), {_WARNING}")
            cleaned.writestr(name, content)
    copy.seek(0)
    return copy
