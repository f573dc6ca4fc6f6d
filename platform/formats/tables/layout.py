"""Where a table starts in a file, and how its lines divide into cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice

SPACES = " "
"""As a separator: any run of spaces and tabs."""

_SEPARATORS = (",", "|", "\t", ";", SPACES)
_RULER = re.compile(r"(?:-+ +)+-* *")
_LONGEST_HEADER = 20_000
_MOST_TITLE_LINES = 50
_COMMENT = re.compile(r"\s*(?:$|#(?:\s|$)|;[^;]*$|;\s)")


@lru_cache(4096)
def key(name: str) -> str:
    """A name without case, spaces or dashes, so that `Job ID`, `job_id` and `JobID` are one column."""
    return re.sub(r"[\s_-]", "", name).casefold()


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    separator: str
    skip: int  # lines above the first row
    quoted: bool = True  # whether `"` encloses cells, or is text like any other
    spans: tuple[tuple[int, int], ...] = ()  # start and end of each column, in a table of fixed widths

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(map(key, self.names))

    def has(self, *names: str) -> bool:
        return all(key(name) in self.keys for name in names)

    def with_header(self, names: Sequence[str]) -> "Layout":
        """The same table, given that the line taken for its header is really its first row."""
        return replace(self, names=tuple(names), skip=self.skip - 1)


def possible_layouts(head: Sequence[str]) -> Iterator[Layout]:
    """Each line as if it were the header, under each separator. A format picks the first that it recognises."""
    lines = enumerate(head, 1)
    plausible = ((number, line) for number, line in lines if len(line) <= _LONGEST_HEADER and not _COMMENT.match(line))
    for number, line in islice(plausible, _MOST_TITLE_LINES):
        below = head[number] if number < len(head) else ""
        if _RULER.fullmatch(below):
            spans = tuple(dashes.span() for dashes in re.finditer("-+", below))
            yield Layout(tuple(line[start:end].strip() for start, end in spans), SPACES, number + 1, False, spans)
        for separator in _SEPARATORS:
            cells = line.split() if separator == SPACES else next(_reader([line], separator), [])
            if len(cells) > 1:
                # Slurm's tools do not quote, so between bars a quotation mark is text unless the header has some.
                quoted = separator != SPACES and (separator != "|" or line.startswith('"'))
                yield Layout(tuple(cell.strip() for cell in cells), separator, number, quoted)


def _reader(lines: Sequence[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)
