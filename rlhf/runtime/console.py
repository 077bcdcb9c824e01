"""What a run says in the terminal. Text from users and models is never read as markup or escape codes."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rlhf.printable import printable

_SHOWN = {"reward": "reward", "kl": "KL", "accuracy": "accuracy"}
_SECONDS_BETWEEN_LINES = 10


class Terminal:
    """Silent on every process but the main one."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(quiet=quiet, markup=False, emoji=False, highlight=False)

    def say(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)

    def show(self, renderable: RenderableType) -> None:
        self._console.print(renderable)

    @contextmanager
    def progress(self, title: str, done: int, total: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
        """A bar on a terminal, and otherwise a line now and then. Yields a function of the count and metrics."""
        live = self._console.is_terminal or self._console.is_jupyter
        columns = title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        started, spoke = time.monotonic(), -math.inf
        bar = Progress(*columns, console=self._console, refresh_per_second=2, speed_estimate_period=600)
        task = bar.add_task("", total=total, completed=done)

        def advance(count: int, metrics: Mapping[str, float]) -> None:
            nonlocal spoke
            shown = _SHOWN if "reward" in metrics else {"loss": "loss"} | _SHOWN
            figures = "  ".join(f"{label} {metrics[name]:.3f}" for name, label in shown.items() if name in metrics)
            bar.update(task, completed=count, description=figures)
            now = time.monotonic()
            if not live and (now - spoke >= _SECONDS_BETWEEN_LINES or count == total):
                left = timedelta(seconds=round((now - started) / max(count - done, 1) * (total - count)))
                self.say("  ".join(filter(None, [f"{title} {count}/{total}", figures, f"{left} left"])))
                spoke = now

        with bar if live else nullcontext():
            yield advance
