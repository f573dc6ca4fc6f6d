"""Files that commands write: checked before the work starts, and opened so that a failure names its cause."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from duetto.platform.errors import InputError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuses an output that cannot be written, or that would replace an input or another output.

    An input may be any word that the user gave, such as a packaged topology's name. Those that name no file are
    ignored, and `inputs` is not read at all unless an output exists already.
    """
    paths = [path for path in outputs if path is not None]
    for number, path in enumerate(paths):
        if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):  # noqa: PTH110, PTH112
            raise InputError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
        if any(_is_same_file(path, other) for other in paths[:number]):
            raise InputError(f"{path} is named for two outputs; give each its own file")
    if existing := [path for path in paths if os.path.isfile(path)]:  # noqa: PTH113
        for source in filter(None, inputs):
            for path in existing:
                if _is_same_file(path, source):
                    also = "" if str(source) == str(path) else f" (as {source})"
                    raise InputError(f"{path} is an input of this command{also}; write to another file")


def _is_same_file(one: Path, other: str | Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):
        return isinstance(other, Path) and os.path.realpath(one) == os.path.realpath(other)


@contextmanager
def output_file(path: Path) -> Iterator[TextIO]:
    """A text file to write to; a failure names the file and the cause."""
    try:
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
