"""The short summary in the terminal. Every string goes through `Text`, so none is read as markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from rlhf.evaluation.table import Row
from rlhf.printable import printable

STYLES = {"good": "bold green", "unsure": "bold yellow", "bad": "bold red"}


def table(columns: Sequence[str], rows: Sequence[Row]) -> Table:
    """Past two columns, intervals would wrap, and are left to the page."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in ("", *columns):
        grid.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        cells = [Text(cell.value) for cell in row.cells]
        for text, cell in zip(cells, row.cells, strict=True):
            if cell.interval and len(columns) <= 2:
                text.append(f" ({cell.interval})", "dim")
        grid.add_row(Text(printable(row.label)), *cells)
    return grid


def conclusion(headline: str, tone: str, reasons: Sequence[str]) -> Group:
    bullets = Table.grid(padding=(0, 1))
    for reason in reasons:
        bullets.add_row(" -", Text(printable(reason)))
    return Group(Text(), Text(printable(headline), STYLES[tone]), bullets)
