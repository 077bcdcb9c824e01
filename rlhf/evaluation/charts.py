"""Small line charts as inline SVG.

Titles and legends are left to the page, so no user's text reaches matplotlib, which would read `$`
as mathematics.
"""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from rlhf.evaluation.estimates import Estimate

GREY = "#8a919c"
COLOURS = ("#2f7de1", "#e0791f", "#17a085", "#c455b8", "#b39a00", "#d6524f", "#7a5cf0", "#2bb5d9", "#96633a", "#69a822")
INK = "#010203"  # stands in for the page's text colour, which follows the light or dark theme

STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rlhf",  # the same figures give the same file
    "font.size": 9,
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "grid.color": GREY,
    "grid.alpha": 0.25,
    "xtick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "ytick.left": False,
}
Mark = Literal["line", "faint", "dashed", "dashed-dots", "dots", "diamond"]
MARKS: dict[Mark, dict[str, Any]] = {
    "line": {"linewidth": 1.7},
    "faint": {"linewidth": 1, "alpha": 0.35},
    "dashed": {"linewidth": 1.2, "linestyle": "--"},
    "dashed-dots": {"linewidth": 1.2, "linestyle": "--", "marker": "o", "markersize": 3.5},
    "dots": {"linewidth": 1.5, "marker": "o", "markersize": 3.5},
    "diamond": {"linestyle": "none", "marker": "D", "markersize": 6},
}


@dataclass(frozen=True)
class Series:
    x: ArrayLike
    y: ArrayLike
    colour: str
    mark: Mark = "line"
    interval: tuple[ArrayLike, ArrayLike] | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: str


def palette(count: int) -> list[str]:
    return list(islice(cycle(COLOURS), count))


def estimates(points: Sequence[tuple[float, Estimate]], colour: str, mark: Mark = "dots") -> Series:
    """Points with a bar for each one's interval."""
    x, y, low, high = np.array([(x, y.value, y.low, y.high) for x, y in points]).T
    return Series(x, y, colour, mark, (low, high))


def chart(title: str, caption: str, x_label: str, series: Sequence[Series], whole_x: bool = False) -> Chart:
    from matplotlib import style  # slow to import, and most commands draw nothing
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    # Starting from the defaults keeps a user's matplotlibrc out of the report.
    with style.context(["default", STYLE]):
        figure = Figure(figsize=(3.7, 2.3))
        # Fixed margins: a layout engine would draw each chart twice.
        axes = figure.add_axes((0.15, 0.19, 0.79, 0.74), xlabel=x_label)
        for each in series:
            x, y = np.asarray(each.x, dtype=float), np.asarray(each.y, dtype=float)
            known = np.isfinite(x) & np.isfinite(y)
            mark: Mark = "dots" if each.mark == "line" and known.sum() == 1 else each.mark
            axes.plot(x[known], y[known], color=each.colour, **MARKS[mark])
            if each.interval:
                axes.vlines(x, *each.interval, color=each.colour, linewidth=1.2)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole_x, min_n_ticks=1))
        axes.ticklabel_format(axis="x", style="plain" if whole_x else "sci")
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        file = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=metadata)
    svg = file.getvalue()
    # Group ids would repeat from chart to chart, and a page needs no XML preamble or namespaces.
    svg = re.sub(r'(?<=<g) id="[^"]*"| xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :])
    # A tenth of a point is finer than a screen, and halves the page.
    svg = re.sub(r' d="[^"]*"', lambda path: re.sub(r"(?<=\.\d)\d+|\n", "", path[0]), svg)
    return Chart(title, caption, svg.replace(INK, "currentColor"))
