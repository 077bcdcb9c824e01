"""Delimited text becomes a table in which every cell is text."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from rlhf.data.tables import MAX_ROW_CHARACTERS, Table, check_size, column_name, column_names, table_of
from rlhf.errors import UserError

_MOST_TITLE_LINES = 5
_QUOTED = re.compile(r' ?"(?:[^"]|"")*"')


def is_spreadsheet(lines: list[str], known: Collection[str]) -> bool:
    """Whether lines of a .txt file are a table: they have a header, or all have the same number of tabs."""
    tabs = [line.strip().count("\t") for line in lines if not line.isspace()]
    if len(tabs) > 1 and min(tabs) == max(tabs) > 0:
        return True
    names = [column_name(cell) for cell in _cells(lines[_header_line(lines, known)])] if tabs else []
    return len(names) > 1 and 2 * sum(name in known for name in names) > len(names)


def read_spreadsheet(source: str, lines: list[str], known: Collection[str], *, tabs: bool) -> Table:
    """`known` are column names, by which the header is told from a title above it."""
    start = _header_line(lines, known)
    unused = dict.fromkeys(f"the title {line.strip()!r:.40}" for line in lines[:start] if _cells(line))
    first = "".join(lines[start : start + 1])
    delimiter = max("\t,;|" if tabs else ",;\t|", key=first.count)
    if first.lower().startswith("sep="):  # Excel's way to state the delimiter
        delimiter, start = first[4:5] or delimiter, start + 1
    rows = _split(source, lines[start:], start, delimiter)
    place, header = next(rows, (source, [""]))
    names = column_names(place, header)
    while names and not names[-1]:
        names.pop()
    nameless = {f"column_{number}": "" for number, name in enumerate(names, 1) if not name}
    header = [cell.strip() or f"column_{number}" for number, cell in enumerate(header[: len(names)], 1)]

    def records() -> Iterator[tuple[str, dict[str, str]]]:
        for place, cells in rows:
            if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                raise UserError(
                    f"{place}: {len(cells)} cells under a header of {len(names)} ({', '.join(names)}). "
                    f"A cell that holds {delimiter!r} must be quoted."
                )
            if len(names) > 1 and [cell.strip("\ufeff ") for cell in cells] == header:  # where files were joined
                unused["the repeats of the header"] = None
            else:
                yield place, dict(zip(header, cells, strict=False))

    table = table_of(source, records(), spreadsheet=True)
    return replace(table, headers=table.headers | nameless, unused=tuple(unused))


def _cells(line: str) -> list[str]:
    return [cell for cell in re.split(r'[,;\t|"\n]', line) if cell.strip()]


def _header_line(lines: list[str], known: Collection[str]) -> int:
    """The first line with any text, unless that is a title: narrower, and with fewer known names, than a later line."""
    filled = [(number, cells) for number, cells in enumerate(map(_cells, lines[:1000])) if cells][:_MOST_TITLE_LINES]
    if not filled or lines[filled[0][0]].lower().startswith("sep="):
        return filled[0][0] if filled else 0
    best, header = max(filled, key=lambda each: sum(column_name(cell) in known for cell in each[1]))
    titled = all(len(cells) < max(len(header), 2) for number, cells in filled if number < best)
    return best if titled else filled[0][0]


def _split(source: str, lines: list[str], skipped: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """The place and cells of each row that has any text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    # A leading space is part of a reply, unless the header too has one after every delimiter.
    top = (re.sub(f'{re.escape(delimiter)}?"[^"]*"', "", line) for line in lines[:2])
    spaced = all(0 < line.count(delimiter) == line.count(delimiter + " ") for line in top)
    quote = None if delimiter == "\t" and _quotes_are_text(source, lines, skipped) else '"'
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, quotechar=quote, strict=True)
    while True:
        place = f"{source}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(f"{place}: {error}. Quote the cell, and double each quote inside it.") from None
        if cells is None:
            return
        check_size(place, sum(map(len, cells)))
        if any(map(str.strip, cells)):
            yield place, cells


def _quotes_are_text(source: str, lines: list[str], skipped: int) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV. Other programs write a row a line, and quote nothing."""
    if len({line.count("\t") for line in lines if not line.isspace()}) > 1:
        return False
    cells = (cell for line in lines for cell in line.rstrip("\n").split("\t"))
    if all(_QUOTED.fullmatch(cell) for cell in cells if '"' in cell):
        return False
    try:
        quoted = list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return True
    for number, row in enumerate(quoted, skipped + 1):
        if any("\n" in cell for cell in row):
            raise UserError(
                f"{source}, line {number}: a quotation mark may be text, or may open a cell of several lines. "
                "Save the file as CSV or JSON Lines, where that is not in doubt."
            )
    return True
