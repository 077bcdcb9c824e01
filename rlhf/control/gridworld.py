"""The grid world: any layout, optionally slippery, with its exact model attached."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from rlhf.control.mdp import FiniteMDP, MDPEnv, Outcome
from rlhf.control.validation import check_counts, check_fractions
from rlhf.errors import UserError

START, FREE, WALL, GOAL, PIT = "S", ".", "#", "G", "X"
REWARDS = {GOAL: 1.0, PIT: -1.0}  # paid on entering the cell, which ends the episode
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # (rows, columns) of each action
ARROWS = "↑→↓←"
LAYOUT = ("S...", ".X..", "....", "...G")


class GridWorld(MDPEnv):
    """States are cells in row-major order; actions are up, right, down and left.

    A layout is rows of `S` (start), `.` (free), `#` (wall), `G` (+1) and `X` (−1), or those rows in one
    string, separated by white space. With probability `slip` a move goes to its left or right instead,
    equally often. A move into a wall or off the edge leaves the state unchanged. Every move costs `move_cost`.
    """

    def __init__(
        self, layout: str | Sequence[str] = LAYOUT, slip: float = 0.0, max_steps: int = 100, move_cost: float = 0.0
    ) -> None:
        check_fractions(slip=slip)
        rows = layout.split() if isinstance(layout, str) else list(layout)
        self.cells = "".join(rows)
        if len({len(row) for row in rows}) != 1:
            raise UserError(f"A layout needs rows of one length, not {rows}.")
        if unknown := set(self.cells) - {START, FREE, WALL, GOAL, PIT}:
            raise UserError(f"A layout is made of S . # G X, but this one has {sorted(unknown)}.")
        if self.cells.count(START) != 1:
            raise UserError(f"A layout needs exactly one S, but this one has {self.cells.count(START)}.")
        self.shape, self.slip, self.move_cost = (len(rows), len(rows[0])), slip, move_cost
        outcomes = {
            (state, action): self._outcomes(state, action)
            for state, cell in enumerate(self.cells)
            for action in range(len(MOVES))
            if cell in (START, FREE)
        }
        mdp = FiniteMDP.from_outcomes(len(self.cells), len(MOVES), outcomes)
        super().__init__(mdp, self.cells.index(START), max_steps)

    @classmethod
    def of_size(cls, height: int, width: int, slip: float = 0.0, max_steps: int = 100) -> Self:
        """An open grid with the start and the goal in opposite corners."""
        check_counts(height=height, width=width)
        if height * width < 2:
            raise UserError("A grid needs at least two cells, for the start and the goal.")
        cells = START + FREE * (height * width - 2) + GOAL
        return cls([cells[row * width : (row + 1) * width] for row in range(height)], slip, max_steps)

    def symbols(self, actions: np.ndarray) -> list[str]:
        """For each cell, the arrow of its action in `actions` [states], or its letter where nobody acts."""
        self._check_actions(actions)
        return [
            ARROWS[action] if cell in (START, FREE) else cell for cell, action in zip(self.cells, actions, strict=True)
        ]

    def arrows(self, actions: np.ndarray) -> str:
        """The policy `actions` [states] as lines of arrows."""
        return "\n".join(" ".join(row) for row in np.reshape(self.symbols(actions), self.shape))

    def path(self, actions: np.ndarray) -> list[int]:
        """The states that `actions` [states] visits if it never slips, up to an end or the first repeat."""
        self._check_actions(actions)
        path = [self.start]
        while self.cells[path[-1]] not in REWARDS and path[-1] not in path[:-1]:
            path.append(self._neighbour(path[-1], actions[path[-1]]))
        return path

    def _check_actions(self, actions: np.ndarray) -> None:
        if np.shape(actions) != (len(self.cells),) or not np.isin(actions, range(len(MOVES))).all():
            raise UserError(f"Expected an action from 0 to 3 for each of the {len(self.cells)} cells.")

    def _outcomes(self, state: int, action: int) -> list[Outcome]:
        chances = {0: 1 - self.slip, -1: self.slip / 2, 1: self.slip / 2}
        ends = {turn: self._neighbour(state, (action + turn) % len(MOVES)) for turn in chances}
        return [
            Outcome(chances[turn], end, REWARDS.get(self.cells[end], 0.0) - self.move_cost)
            for turn, end in ends.items()
        ]

    def _neighbour(self, state: int, action: int) -> int:
        (height, width), (down, right) = self.shape, MOVES[action]
        row, column = state // width + down, state % width + right
        is_open = 0 <= row < height and 0 <= column < width and self.cells[row * width + column] != WALL
        return row * width + column if is_open else state
