"""The check at load: a speed-up stays on only if the model still agrees with transformers' own forward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.data.examples import Ids
from rlhf.kernels import private

EXACT = 2e-3  # the relative error that fp32 may show

Speedup = Callable[[ExitStack], None]
"""Changes a model, and leaves on the stack what undoes that."""

_WINDOW = 5
_TEXT = "The museum opens at nine, and the first tour of the day starts in the hall with the old maps of the city."
_HALVES = (torch.bfloat16, torch.float16)
_MOST_UPCAST = 2**22  # weights at a time
_MOST_PLAIN_EXCESS = 5


def probe_sequences(tokenizer: Any, context: int) -> list[Ids]:
    """Real text, in three sequences of different lengths, of which the first two share a third of the first."""
    ids = tuple(tokenizer(_TEXT)["input_ids"] * 24)[: min(24, context)]
    if len(set(ids)) <= 2:  # a vocabulary without these words would give states that are all alike
        ids = tuple(place * place // 3 % len(tokenizer) for place in range(len(ids)))
    third = len(ids) // 3
    return [ids, ids[:third] + ids[-third:], ids[third + 1 :]]


def relative_error(measured: Tensor, expected: Tensor) -> float:
    """Relative to how the rows differ from each other: some models add a huge constant to every state."""
    error = (measured.float() - expected).norm() / (expected - expected.mean(0)).norm().clamp(min=1e-12)
    return float(torch.nan_to_num(error, nan=torch.inf))


def keep_passing(
    speedups: Mapping[str, Speedup], excess: Callable[[], float], undo: ExitStack, report: Callable[[str, str], None]
) -> dict[str, Speedup]:
    """Applies the speed-ups that pass the check together, and reports each of the others with the reason.

    `excess` measures the model's error as a multiple of what is allowed. If the model is near that limit with no
    speed-up at all, rounding is to blame, and the limit moves. If it is far past it, this raises.
    """
    limit, pending, kept = 1.0, list(speedups), {}

    def failure(names: list[str]) -> str:
        with ExitStack() as trial:
            try:
                for name in names:
                    speedups[name](trial)
                if not excess() <= limit:
                    return "it changes the results"
            except Exception as error:  # an unforeseen architecture, card or compiler can fail in any way
                return reason(error)
            undo.push(trial.pop_all())
            kept.update({name: speedups[name] for name in names})
            return ""

    if not failure(pending):
        return kept
    if not (plain := excess()) <= _MOST_PLAIN_EXCESS:
        raise NotImplementedError("its results differ from those of transformers")
    limit = max(limit, 1.5 * plain)
    while pending:
        if why := failure([name := pending.pop(0)]):
            report(name, why)
            if pending and not failure(pending):
                break
    return kept


def reason(error: Exception) -> str:
    """One line for the user."""
    line = next(iter(str(error).strip().splitlines()), "")[:200].rstrip(".")
    return line if isinstance(error, NotImplementedError) and line else f"it raises {type(error).__name__}: {line}"


def patch(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Sets an attribute until `undo` closes."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


@contextmanager
def short_window(config: Any) -> Iterator[None]:
    """Narrows any sliding window to less than the probe's length, or the probe would never meet it."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = _WINDOW
    try:
        yield
    finally:
        if window:
            config.sliding_window = window


def in_fp32(model: nn.Module) -> AbstractContextManager[Any]:
    """Runs a model that is stored in 16 bits as if it were in fp32, with one weight upcast at a time."""
    return _Upcasting() if any(weight.dtype in _HALVES for weight in model.parameters()) else nullcontext()


class _Upcasting(private.DispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.is_view:  # autograd would keep each upcast view of a weight
            return operator(*args, **kwargs or {})
        if operator is torch.ops.aten.embedding.default:
            return operator(*args, **kwargs or {}).float()
        if operator is torch.ops.aten.mm.default and args[1].numel() > _MOST_UPCAST:  # a vocabulary head
            parts = args[1].chunk(-(-args[1].numel() // _MOST_UPCAST), 1)
            return torch.cat([args[0].float() @ part.float() for part in parts], 1)
        args, kwargs = private.tree_map(_upcast, (args, kwargs or {}))
        return operator(*args, **kwargs)


def _upcast(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value
