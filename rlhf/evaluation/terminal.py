"""The short summary in the terminal. Every string goes through `Text`, so none is read as markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from rlhf.evaluation.table import TableRow
from rlhf.printable import printable

STYLES = {"good": "bold green", "unsure": "bold yellow", "bad": "bold red"}


def text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def table(columns: Sequence[str], rows: Sequence[TableRow]) -> Table:
    """Past two columns, intervals would wrap, and are left to the page."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in ("", *columns):
        grid.add_column(text(name), overflow="fold")
    for row in rows:
        cells = [text(cell.value) for cell in row.cells]
        for shown, cell in zip(cells, row.cells, strict=True):
            if cell.interval and len(columns) <= 2:
                shown.append(f" ({cell.interval})", "dim")
        grid.add_row(text(row.label), *cells)
    return grid


def conclusion(headline: str, tone: str, reasons: Sequence[str]) -> Group:
    bullets = Table.grid(padding=(0, 1))
    for reason in reasons:
        bullets.add_row(" -", text(reason))
    return Group(Text(), text(headline, STYLES[tone]), bullets)
