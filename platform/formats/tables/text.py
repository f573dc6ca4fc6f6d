"""A text file of any length, gzipped or not, read once from top to bottom."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from duetto.platform.errors import InputError
from duetto.platform.units import format_size

BLOCK = 8 * 1024**2  # characters in memory at once
MAX_LINE = 1024**2
MAX_LINES = 100_000_000
_HEAD_LINES = 500
_GZIP_MAGIC = b"\x1f\x8b"


class Block(NamedTuple):
    """Whole lines of a file."""

    line: int  # the number of the first
    text: str


class TextFile:
    """`head` has the first lines, from which the format is detected; `blocks` then gives the file a piece at a time."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.path = path
        self._stream = stream
        self._first = self._read()
        self.head = self._first.split("\n", _HEAD_LINES)[:_HEAD_LINES]
        if self._first[:100].count("\0") > 1:
            raise InputError(f"{path}: not UTF-8 text; if it is a spreadsheet or UTF-16, save it as CSV in UTF-8")
        if not self._first.strip():
            raise InputError(f"{path}: the file is empty")

    def blocks(self, skip: int, *, quoted: bool) -> Iterator[Block]:
        """The lines after the first `skip`."""
        text, line = "".join(self._first.split("\n", skip)[skip:]) or self._read(), skip + 1
        while text:
            if quoted and text.count('"') % 2:
                text += self._rest_of_quotation()
            yield Block(line, text)
            line += text.count("\n")
            if line > MAX_LINES:
                raise InputError(f"{self.path}: longer than the limit of {MAX_LINES:,} lines")
            text = self._read()

    def _read(self) -> str:
        text, rest = self._stream.read(BLOCK), self._stream.readline(MAX_LINE)
        if len(rest) == MAX_LINE:
            raise InputError(f"{self.path}: a line is longer than the limit of {format_size(MAX_LINE)}")
        return text + rest

    def _rest_of_quotation(self) -> str:
        rest = io.StringIO()
        while rest.tell() < MAX_LINE and (line := self._stream.readline(MAX_LINE)):
            rest.write(line)
            if line.count('"') % 2:
                break
        return rest.getvalue()


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """Bytes that are not UTF-8 are kept as escapes: one odd job name should not stop a month's log."""
    try:
        with path.open("rb") as file:
            content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            yield TextFile(path, io.TextIOWrapper(content, encoding="utf-8-sig", errors="backslashreplace"))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged or cut short") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
