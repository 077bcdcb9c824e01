"""The grid world as text, for a language model to play."""

import re
from typing import Any

from rlhf.control.gridworld import FREE, START, GridWorld

MOVE_WORDS = ("up", "right", "down", "left")  # in the order of the grid's actions
_MOVE = re.compile(rf"\b({'|'.join(MOVE_WORDS)})\b")


class TextGridWorld:
    """An observation is the map, as in `@../.#./X.G`, with `@` at the player and `/` between rows.

    The first of `up`, `right`, `down` and `left` in a reply is its move. A reply with none moves at random, so no
    reply can do better than the best policy of `grid.mdp`.
    """

    def __init__(self, grid: GridWorld | None = None) -> None:
        self.grid = grid or GridWorld("S.. .#. X.G", slip=0.2, max_steps=8, move_cost=0.04)

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        state, info = self.grid.reset(seed=seed)
        return self.observation(state), info

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        moves = self.moves(text)
        state, reward, terminated, truncated, info = self.grid.step(moves[self.grid.np_random.integers(len(moves))])
        return self.observation(state), reward, terminated, truncated, info

    def observation(self, state: int) -> str:
        """It has a line of its own, since raw text has no turns to set it apart."""
        cells, width = self.grid.cells.replace(START, FREE), self.grid.shape[1]
        cells = f"{cells[:state]}@{cells[state + 1 :]}"
        return "\n" + "/".join(cells[at : at + width] for at in range(0, len(cells), width)) + "\n"

    @staticmethod
    def moves(text: str) -> list[int]:
        """The actions that a reply may become, all equally likely."""
        named = _MOVE.search(text.lower())
        return [MOVE_WORDS.index(named[0])] if named else list(range(len(MOVE_WORDS)))
