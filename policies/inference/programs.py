"""Programs and their steps, which are the code that a chain of kernels describes."""

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from duetto.platform.chains.files import MAX_KERNELS, require_distinct
from duetto.platform.chains.kernels import Features
from duetto.platform.errors import DuettoError, InputError

BUILT_IN = ("gcn", "gin", "transformer")


@dataclass(frozen=True)
class Step:
    """A step is the code of one kernel. It is a function or torch module that takes the previous step's output."""

    name: str
    function: Callable[[Any], Any] | None = None  # With None, the item is passed on after the profile's time.
    fpga: Callable[[Any, int], Any] | None = None  # On an FPGA this is called instead, with the device's number.


class StepError(DuettoError):
    """A step failed while several ran together. Its own exception is the cause."""

    def __init__(self, step: str, cause: str) -> None:
        super().__init__(step, cause)
        self.step, self.cause = step, cause

    def __str__(self) -> str:
        return f"{self.step} raised {self.cause}"


Steps = Iterable[Step | Callable[[Any], Any]] | Mapping[str, Callable[[Any], Any]]


class Program:
    """A program is a list of steps, with what Duetto needs to know about their inputs.

    `steps` is a list of steps, functions or modules, a `torch.nn.Sequential`, or a dict of them by name. `features`
    describes an item. For the command line, `samples` gives items to profile, and `make` builds an item from a file, if
    there is one, and from the features that were asked for.
    """

    def __init__(
        self,
        steps: Steps,
        features: Callable[[Any], Features] | None = None,
        samples: Callable[[], Iterable[Any]] | None = None,
        make: Callable[[Path | None, Features], Any] | None = None,
    ) -> None:
        self.steps = _named(steps)
        self.features: Callable[[Any], Features] = features or (lambda _: {})
        self.samples = samples
        self.make = make
        if not 0 < len(self.steps) <= MAX_KERNELS:
            raise InputError(f"a program has 1 to {MAX_KERNELS} steps, not {len(self.steps)}")
        require_distinct((step.name for step in self.steps), "steps")


def block_steps(blocks: Sequence[Callable[[Any], Any]]) -> list[Step]:
    """Name the blocks of a model."""
    if len(blocks) == 1:
        return [Step("whole", blocks[0])]
    return [Step(f"block-{number}", block) for number, block in enumerate(blocks)]


def load_program(name: str) -> Program:
    """Load a built-in program, or the `Program` at `module:attribute` or `file.py:attribute`."""
    if name in BUILT_IN:
        name = f"duetto.policies.pipelines.builtin:{name}"
    elif ":" not in name:
        raise InputError(f"{name!r} is none of {', '.join(BUILT_IN)}, nor a program of yours, as in file.py:program")
    found = import_object(name)
    if not isinstance(found, Program):
        raise InputError(f"{name} is a {type(found).__name__}, not a duetto.pipeline.Program")
    return found


def import_object(reference: str) -> Any:
    """Import `module:attribute` or `file.py:attribute`. Its folder is added to `sys.path`, which stages inherit."""
    module, _, attribute = reference.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        if not Path(module).is_file():
            raise InputError(f"{module}: no such file")
        folder, module = Path(module).resolve().parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(f"cannot import {reference}: {error_summary(error)}") from error


def error_summary(error: BaseException) -> str:
    """Return the error's type and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].removesuffix(": ")


def _named(steps: Steps) -> Sequence[Step]:
    if isinstance(steps, Mapping):
        return [Step(name, function) for name, function in steps.items()]
    return [
        step if isinstance(step, Step) else Step(f"{getattr(step, '__name__', type(step).__name__)}-{number}", step)
        for number, step in enumerate(steps, 1)
    ]
