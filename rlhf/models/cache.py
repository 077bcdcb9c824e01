"""Keys and values while decoding. Rows with one prompt share a lane, which stores the prompt once."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.data.examples import Ids
from rlhf.models.attention import KEY_MULTIPLE, Layer, Visibility, attend
from rlhf.models.packing import Pack

_STEPS_AHEAD = 16
_PROMPT, _EMPTY = -1, -2


def lane_width(prompt: int, horizon: int) -> int:
    """Rows in a lane. Each computes scores for the whole lane, so a wide one pays only for a long prompt.

    Reading a column costs about as much as four rows' scores for it, and replies average half the horizon.
    """
    return min((1, 2, 4, 8), key=lambda width: (4 + width) * (prompt / width + horizon / 2))


class Prefill(Pack):
    """A pack that keeps each layer's keys and values, [tokens, heads, size]."""

    def __init__(self, sequences: Sequence[Ids], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(sequences, device, dtype)
        self.states: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if layer.index in self.states:
            raise NotImplementedError("layers that attend more than once")  # each time would need its own cache
        self.states[layer.index] = (keys.contiguous(), values.contiguous())
        return super().attend(layer, queries, keys, values)


class LaneCache:
    """The attention layout of a decoding step: one new token for each row that is still going.

    A layer's keys are [lanes, heads, columns, size]. A step appends a column for each row of the lane,
    and `owners` says whose it is. Room is made some steps ahead, and finished rows' columns go then.
    """

    def __init__(self, prefills: Sequence[Prefill], prompt_of_row: Sequence[int], width: int) -> None:
        """`prompt_of_row` counts through the sequences of all the prefills."""
        self.dtype, self._device = prefills[0].dtype, prefills[0].tokens.device
        paths, offset = [], 0
        for prefill in prefills:
            paths += [torch.from_numpy(path) + offset for path in prefill.paths]
            offset += len(prefill.tokens)
        rows_of_prompt = defaultdict(list)
        for row, prompt in enumerate(prompt_of_row):
            rows_of_prompt[prompt].append(row)
        self._lanes = [
            rows[start : start + width] for rows in rows_of_prompt.values() for start in range(0, len(rows), width)
        ]
        lane_paths = [paths[prompt_of_row[lane[0]]] for lane in self._lanes]
        slots = torch.nn.utils.rnn.pad_sequence(lane_paths, batch_first=True, padding_value=-1).to(self._device)
        self._owners = torch.where(slots >= 0, _PROMPT, _EMPTY)
        self._positions = torch.arange(slots.shape[1], device=self._device).repeat(len(slots), 1)
        self._states = {}
        for layer in list(prefills[0].states):
            keys_and_values = zip(*(prefill.states.pop(layer) for prefill in prefills), strict=True)
            self._states[layer] = [torch.cat(parts)[slots].transpose(1, 2).contiguous() for parts in keys_and_values]
        self._end = slots.shape[1]
        self._rows: list[int] = []

    def advance(self, rows: list[int], positions: Tensor) -> None:
        """Prepares the step in which each of `rows` reads a token at its entry of `positions`."""
        if rows != self._rows:
            self._seat(rows)
        if self._end + self._seated.shape[1] > self._owners.shape[1]:
            self._make_room()
            self._seat(rows)
        self._columns = slice(self._end, self._end + self._seated.shape[1])
        self._end = self._columns.stop
        positions = positions[self._seats].view_as(self._seated)
        self._owners[:, self._columns], self._positions[:, self._columns] = self._seated, positions
        allowed = (self._owners[:, None] == self._seated[:, :, None]) | (self._owners[:, None] == _PROMPT)
        self._visibility = Visibility(positions, self._positions, allowed)

    def _seat(self, rows: list[int]) -> None:
        """Lays the rows out as [lanes, width]. An empty seat computes something that nobody reads."""
        self._rows, order = rows, {row: index for index, row in enumerate(rows)}
        self._lanes = [[row for row in lane if row in order] for lane in self._lanes]
        width = max(map(len, self._lanes))
        seated = [row for lane in self._lanes for row in lane + [_EMPTY] * (width - len(lane))]
        seat_of_row = {row: seat for seat, row in enumerate(seated)}
        self._in_order = seated == rows
        self._seated = torch.tensor(seated, device=self._device).view(-1, width)
        self._seats = torch.tensor([order.get(row, 0) for row in seated], device=self._device)
        self._results = torch.tensor([seat_of_row[row] for row in rows], device=self._device)

    def _make_room(self) -> None:
        lanes = torch.tensor([index for index, lane in enumerate(self._lanes) if lane], device=self._device)
        self._lanes = [lane for lane in self._lanes if lane]
        owners, room = self._owners[lanes], _STEPS_AHEAD * self._seated.shape[1]
        needed = (owners == _PROMPT) | torch.isin(owners, self._seated[self._seated >= 0])
        self._end = int(needed.sum(1).max())
        room += -(self._end + room) % KEY_MULTIPLE
        columns = F.pad((~needed).byte().argsort(dim=1, stable=True)[:, : self._end], (0, room))
        self._owners = torch.where(needed, owners, _EMPTY).gather(1, columns)
        self._owners[:, self._end :] = _EMPTY
        self._positions = self._positions[lanes].gather(1, columns)
        for states in self._states.values():
            for index, state in enumerate(states):
                _, heads, length, size = state.shape
                starts = (lanes[:, None] * heads + torch.arange(heads, device=self._device)) * length
                taken = state.view(-1, size).index_select(0, (starts[:, :, None] + columns[:, None]).flatten())
                states[index] = taken.view(len(lanes), heads, -1, size)

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        stored_keys, stored_values = self._states[layer.index]
        stored_keys[:, :, self._columns] = self._by_lane(keys)
        stored_values[:, :, self._columns] = self._by_lane(values)
        mixed = attend(layer, self._by_lane(queries), stored_keys, stored_values, self._visibility)
        mixed = mixed.transpose(1, 2).flatten(0, 1)
        return mixed if self._in_order else mixed.index_select(0, self._results)

    def _by_lane(self, states: Tensor) -> Tensor:
        seated = states if self._in_order else states.index_select(0, self._seats)
        return seated.unflatten(0, self._seated.shape).transpose(1, 2)
