"""Value maps and learning curves. They use no pyplot, so they need no display: call `figure.savefig`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from rlhf.control.gridworld import WALL, GridWorld
from rlhf.control.result import Result
from rlhf.control.validation import check_counts
from rlhf.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_values(grid: GridWorld, values: np.ndarray, actions: np.ndarray | None = None) -> "Figure":
    """The grid coloured by `values` [states], with the arrows of `actions` [states] if given."""
    if np.shape(values) != (len(grid.cells),):
        raise UserError(f"Expected a value for each of {len(grid.cells)} cells, not shape {np.shape(values)}.")
    height, width = grid.shape
    inches = min(0.9, 12 / max(grid.shape))  # a cell's side: large grids shrink to fit a page
    figure = _figure(inches * width + 1.5, inches * height + 0.8)
    axes = figure.subplots()
    limit = np.abs(values).max() or 1.0
    shown = np.ma.masked_array(values, [cell == WALL for cell in grid.cells]).reshape(grid.shape)
    figure.colorbar(axes.imshow(shown, cmap="RdYlGn", vmin=-limit, vmax=limit, alpha=0.7), label="value")
    terminal = grid.mdp.terminal
    for state, symbol in enumerate(grid.cells if actions is None else grid.symbols(actions)):
        label = symbol if terminal[state] else f"{symbol}\n{values[state]:.2f}"
        axes.text(state % width, state // width, label, ha="center", va="center", fontsize=13 * inches)
    axes.set(xticks=[], yticks=[])
    return figure


def plot_learning_curves(results: Mapping[str, Result], window: int = 20) -> "Figure":
    """For each named run, the mean return of the latest `window` training episodes."""
    check_counts(window=window)
    if not results:
        raise UserError("There is no result to plot.")
    figure = _figure(7, 4)
    axes = figure.subplots()
    for name, result in results.items():
        steps, returns = np.reshape(result.curve, (-1, 2)).T
        means = [returns[max(0, end - window) : end].mean() for end in range(1, len(returns) + 1)]
        axes.plot(steps, means, label=name)
    axes.set(xlabel="environment steps", ylabel=f"training return, mean of {window} episodes")
    axes.legend()
    return figure


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and training never needs it

    return Figure(figsize=(width, height), layout="constrained")
