"""Naming the optional library that is missing, and the command that installs it."""

from importlib.util import find_spec

from duetto.platform.errors import DuettoError

_LIBRARIES = {
    "onnx": ("onnx", "onnxruntime"),
    "hf": ("onnx", "onnxruntime", "huggingface_hub", "transformers", "onnxscript"),
    "timm": ("onnx", "onnxruntime", "huggingface_hub", "timm", "onnxscript"),
}


def require_extra(extra: str, purpose: str, only: str | None = None) -> None:
    """Check for every library of the extra, or for `only` one, without importing any."""
    if missing := [name for name in ([only] if only else _LIBRARIES[extra]) if find_spec(name) is None]:
        raise DuettoError(f"{purpose} needs {' and '.join(missing)}; install with: pip install 'duetto[{extra}]'")
