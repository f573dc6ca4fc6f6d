"""Loading timm and transformers where torchvision is absent, or was built for another torch and does not import.

Both use torchvision to read and prepare images, which an export never does. Only the exporting process calls this.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Placeholder(type):
    """A placeholder can be imported and subclassed, and fails if it is called."""

    def __getattr__(cls, name: str) -> "_Placeholder":
        return _placeholder(name)

    def __call__(cls, *_: Any, **__: Any) -> Any:
        raise ImportError(f"the model uses torchvision's {cls.__name__}; install the torchvision that matches torch")


def _placeholder(name: str) -> _Placeholder:
    if name.startswith("_"):
        raise AttributeError(name)
    return _Placeholder(name, (), {})


class _PlaceholderModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _is_torchvision(name) else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _placeholder


def hide_if_unusable() -> None:
    """transformers works without torchvision, but fails beside a broken one."""
    if not _imports():
        sys.modules["torchvision"] = None  # type: ignore[assignment]


def replace_if_unusable() -> None:
    """timm always imports torchvision, so it gets modules of placeholders."""
    if not _imports():
        sys.meta_path.insert(0, _PlaceholderModules())


def _imports() -> bool:
    try:
        __import__("torchvision")
    except Exception:  # A build for another torch raises RuntimeError.
        for name in list(filter(_is_torchvision, sys.modules)):
            del sys.modules[name]
        return False
    return True


def _is_torchvision(name: str) -> bool:
    return name.partition(".")[0] == "torchvision"
