"""Finding the ONNX file for an `hf:` or `timm:` model. One that has only weights is exported once, and then kept."""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from duetto.platform.chains.signatures import Arrays
from duetto.platform.errors import InputError
from duetto.policies.inference.extras import require_extra
from duetto.policies.inference.programs import error_summary

PREFIXES = ("hf:", "timm:")
EXPORTED_FILE = "model.onnx"
_EXPORT_VERSION = 1  # Raising it makes every model be exported again.
_WEIGHTS = ("config.json", "model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
_PUBLISHED_ONNX = ("onnx/model.onnx", "model.onnx")


def onnx_file(source: str, example: Arrays | None = None) -> Path:
    """Only configuration, safetensors and ONNX files are fetched, so no code is run and nothing is unpickled."""
    library, _, name = source.partition(":")
    folder = Path(name).expanduser()
    if not name:
        raise InputError(f"{source!r} names no model")
    if not folder.is_dir():
        if name.startswith(("/", ".", "~")):
            raise InputError(f"{source}: no such folder")
        require_extra(library, source, only="huggingface_hub")
        folder = _download(library, name)
    if _has_weights(folder):
        return _exported(library, folder, example, source)
    if published := next((folder / each for each in _PUBLISHED_ONNX if (folder / each).is_file()), None):
        return published
    raise InputError(
        f"{source} has neither config.json with model.safetensors, nor {' or '.join(_PUBLISHED_ONNX)}. "
        "Pickled weights, such as pytorch_model.bin, are never loaded"
    )


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "duetto" / "models"


def _download(library: str, name: str) -> Path:
    repository, _, revision = name.partition("@")
    if library == "timm" and "/" not in repository:
        if "." not in repository:  # Only timm knows which weights are an architecture's default.
            require_extra(library, f"timm:{name}")
            repository = _run_exporter(["default-weights", repository], f"timm:{name}")
        else:
            repository = f"timm/{repository}"
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(_WEIGHTS)))
        if _has_weights(folder):
            return folder
        patterns = [f"{each}*" for each in _PUBLISHED_ONNX]  # The names of external data begin with the model's.
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # The hub's client passes on the errors of the HTTP library that it uses.
        raise InputError(f"{library}:{name} is no folder, and cannot be downloaded: {error_summary(error)}") from error


def _has_weights(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def _exported(library: str, folder: Path, example: Arrays | None, source: str) -> Path:
    """A child process exports the model, so that this one never loads torch."""
    files = sorted(file.resolve() for pattern in _WEIGHTS for file in folder.glob(pattern))
    versions = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(repr((_EXPORT_VERSION, library, versions, _layout(example))).encode()).hexdigest()
    target = cache_folder() / key[:32]
    if not (target / EXPORTED_FILE).is_file():
        require_extra(library, source)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent, prefix="exporting-") as scratch:
                (output := Path(scratch) / "model").mkdir()
                arguments = [folder, output / EXPORTED_FILE]
                if example:
                    arguments.append(Path(scratch) / "example.npz")
                    np.savez(arguments[-1], allow_pickle=False, **example)
                _run_exporter([library, *arguments], source)
                with suppress(OSError):  # Another process may have finished the same export first.
                    output.rename(target)
        except OSError as error:
            raise InputError(f"cannot keep {source} in {target.parent}: {error.strerror}") from error
    return target / EXPORTED_FILE


def _layout(example: Arrays | None) -> list[tuple[str, tuple[int, ...]]]:
    """An export depends on the example's names and on the size of its images, but not on batch or sequence lengths."""
    return sorted((name, array.shape[1:] if array.ndim > 2 else ()) for name, array in (example or {}).items())


def _run_exporter(arguments: Sequence[str | Path], source: str) -> str:
    command = [sys.executable, "-P", "-m", "duetto.policies.inference.hub_export", *arguments]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment)
    answer = done.stdout.strip().rpartition("\n")[2]
    if done.returncode:
        cause = answer if done.returncode == 2 else f"the exporter ended with status {done.returncode}"
        raise InputError(f"{source} cannot be exported to ONNX: {cause}")
    return answer
