"""Options and helpers that `duetto pipeline` and `duetto colocate` share."""

import ctypes
import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from duetto.cli.output import warn
from duetto.platform.errors import InputError

PlotOption = Annotated[Path | None, typer.Option("--plot", help="Draw it in this PNG, SVG or PDF file.")]
RepeatsOption = Annotated[int, typer.Option(min=1, max=1000, help="Timed runs of each, after one to warm up.")]
PatienceOption = Annotated[str, typer.Option(help="How long to wait in the queue for a device.")]
PickleOption = Annotated[bool, typer.Option("--allow-pickle", help="Load model files that could run any code.")]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="[NAME=]1x3x224x224", help="The shape of the first input, for one model or for all."),
]
ExampleOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=FILE.npz", help="A model's typical input, with one array for each input by name."),
]


def example_files(words: Iterable[str] | None, names: Sequence[str]) -> dict[str, Path | None]:
    """Parse `--example NAME=FILE`. The name may be left out if there is only one model."""
    files: dict[str, Path | None] = dict.fromkeys(names)
    for word in words or ():
        name, named, file = word.partition("=")
        if len(names) == 1 and (not named or Path(word).exists()):
            name, file = names[0], word
        if name not in files or not file:
            raise InputError(f"--example {word}: write it as NAME=FILE.npz; the models are {', '.join(names)}")
        if files[name]:
            raise InputError(f"--example {word}: {name} already has an example")
        files[name] = Path(file).expanduser()
    return files


def input_shapes(words: Iterable[str] | None, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Parse `--shape [NAME=]1x3x224x224`. A shape without a name applies to every model that has none of its own."""
    given = {}
    for word in words or ():
        name, _, sizes = word.rpartition("=")
        parts = sizes.lower().replace(",", "x").split("x")
        if not all(part.strip().isdecimal() and len(part) < 12 for part in parts) or len(parts) > 8:
            raise InputError(f"--shape {word}: write it as in 1x3x224x224")
        if name and name not in names:
            raise InputError(f"--shape {word}: no model is named {name!r}")
        given[name] = tuple(map(int, parts))
    return {name: given.get(name, given.get("", ())) for name in names}


def named_numbers(words: Iterable[str] | None, option: str) -> dict[str, list[float]]:
    """Parse words such as `width=64` and `rows=1000,2000`."""
    numbers = {}
    for word in words or ():
        name, _, text = word.rpartition("=")
        try:
            values = [float(value) for value in text.split(",")]
        except ValueError:
            values = [math.nan]
        if not name or not all(0 <= value < math.inf for value in values):
            raise InputError(f"{option} {word}: write it as NAME=NUMBER, with a number that is not negative")
        numbers[name] = values
    return numbers


def one_number_each(words: Iterable[str] | None, option: str) -> dict[str, float]:
    numbers = named_numbers(words, option)
    for name, values in numbers.items():
        if len(values) > 1:
            raise InputError(f"{option} {name}: give one number here, without commas")
    return {name: values[0] for name, values in numbers.items()}


def files_named_by(source: str | None) -> list[str]:
    """List the files that a model or program may be read from, given `FILE`, `file.py:name` or `module:name`."""
    module = (source or "").rpartition(":")[0]
    return [source or "", module, module.replace(".", "/") + ".py"]


def finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None


def ratio(above: float, below: float) -> float | None:
    return finite(above / below) if below else None


def format_gain(gain: float | None) -> str:
    return "-" if gain is None else f"{gain:.2f}x"


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Ray, the solver and users' code print to standard output, which must hold only the command's result."""
    result = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(result, 1)
        os.close(result)
