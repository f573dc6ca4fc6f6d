"""A table's rows as polars frames of text, a block at a time, each row with its line number."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from duetto.platform.errors import InputError
from duetto.platform.formats.tables.layout import SPACES, Layout, key
from duetto.platform.formats.tables.text import Block, TextFile

LINE = "#line"
WIDTH = "#width"  # how many cells the row has
RAW = "#raw"  # the line as it was, where the row has more cells than the table has columns


def read_rows(
    file: TextFile,
    layout: Layout,
    columns: Sequence[str],
    *,
    comment: str | None = None,
    blocks: Iterator[Block] | None = None,
) -> Iterator[pl.DataFrame]:
    """The named columns, with cells stripped and empty ones null. Blank rows and repeated headers are left out.

    `blocks` takes the place of the file's own, for a format whose text must be mended first.
    """
    places = {name: layout.keys.index(key(name)) for name in columns}
    for name in places:
        if layout.keys.count(key(name)) > 1:
            raise InputError(f"{file.path}, line {layout.skip}: the column {name!r} is there twice")
    is_header = pl.all_horizontal(pl.col(name).eq_missing(layout.names[at]) for name, at in places.items())
    for first, text in blocks or file.blocks(layout.skip, quoted=layout.quoted):
        if layout.quoted and '"' in text:
            frame = _split_quoted(file, text, first, layout, places)
        else:
            frame = _split_plain(text, first, layout, places, comment)
        if layout.spans or (layout.separator != SPACES and (" " in text or "\t" in text)) or '"' in text:
            stripped = pl.col(*places).str.strip_chars()
            frame = frame.with_columns(pl.when(stripped != "").then(stripped).name.keep())
        yield frame.filter(~is_header)


def refuse_overfull(file: TextFile, layout: Layout, frame: pl.DataFrame) -> None:
    """A row with too many cells has probably had its values shifted into the wrong columns."""
    filled = pl.col(RAW).str.strip_chars_end(layout.separator + " \t").str.count_matches(layout.separator, literal=True)
    overfull = pl.col(RAW).is_not_null() if layout.separator == SPACES else filled >= len(layout.names)
    for line, width in frame.filter(overfull).select(LINE, WIDTH).head(1).iter_rows():
        raise InputError(
            f"{file.path}, line {line}: {width} cells under {len(layout.names)} columns; "
            f"quote values that contain {layout.separator!r}"
        )


def _split_plain(text: str, first: int, layout: Layout, places: Mapping[str, int], comment: str | None) -> pl.DataFrame:
    separator, width = layout.separator, len(layout.names)
    if layout.spans:
        cut = ([line[start:end] for start, end in layout.spans] for line in text.split("\n"))
        separator, text = "\t", "\n".join(map("\t".join, cut))
    elif separator == SPACES:
        text = _single_spaced(text)
    full_row = separator * (width - 1)  # Put around the text, it sets the width and keeps outer blank lines.
    cells = pl.read_csv(
        f"{full_row}\n{text}\n{full_row}".encode(),
        has_header=False,
        separator=separator,
        quote_char=None,
        schema=dict.fromkeys(map(str, range(width)), pl.String),
        columns=sorted(set(places.values())),
        truncate_ragged_lines=True,
    )[1:-1]
    lines = pl.Series(RAW, [text]).str.split("\n").explode()
    widths = lines.str.count_matches(separator, literal=True) + 1
    blank = r"[\s-]*$" if layout.spans else rf"[\s{separator}]*$"
    left_out = lines.str.contains(rf"^(?:{blank}|\s*#(?:[\s#]|$)" + (f"|{comment})" if comment else ")"))
    columns = [
        widths.alias(WIDTH),
        lines.set(widths <= width, None),
        *(cells[str(at)].alias(n) for n, at in places.items()),
    ]
    return pl.DataFrame(columns).with_row_index(LINE, first).filter(~left_out)


def _single_spaced(text: str) -> str:
    text = text.replace("\t", " ")
    for run in ("    ", "  "):
        while len(shorter := text.replace(run, " ")) < len(text):
            text = shorter
    return text.replace("\n ", "\n").replace(" \n", "\n").strip(" ")


def _split_quoted(file: TextFile, text: str, first: int, layout: Layout, places: Mapping[str, int]) -> pl.DataFrame:
    """The standard library's reader is slower than polars', but says on which line a quotation goes wrong."""
    reader = csv.reader(io.StringIO(text), delimiter=layout.separator, skipinitialspace=True, strict=True)
    width, line = len(layout.names), first
    lines, widths, overfull, rows = [], [], [], []
    try:
        for cells in reader:
            if "".join(cells).strip() and not cells[0].startswith("# "):
                lines.append(line)
                widths.append(len(cells))
                overfull.append(layout.separator.join(cells) if len(cells) > width else None)
                rows.append(cells + [""] * (width - len(cells)))
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"{file.path}, line {line}: a quotation is not closed, or is misplaced ({error})") from error
    return pl.DataFrame(
        [
            pl.Series(LINE, lines, pl.UInt32),
            pl.Series(WIDTH, widths, pl.UInt32),
            pl.Series(RAW, overfull, pl.String),
            *(pl.Series(name, [row[at] for row in rows], pl.String) for name, at in places.items()),
        ]
    )
