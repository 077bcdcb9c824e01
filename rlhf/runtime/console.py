"""What a run says in the terminal. Text from users and models is never read as markup or escape codes."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from time import monotonic
from typing import Any, Protocol

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from rlhf.printable import printable
from rlhf.runtime.passages import COUNTS, abridge, excerpt, passages

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_SAMPLES = 60
_SECONDS_OF_SILENCE = 30
_SECONDS_BETWEEN_LOOKS = 0.5  # of the heartbeat, at the clock
_CHARACTERS_SHOWN = 200  # of a passage
_PASSAGES_SHOWN = 7


class Advance(Protocol):
    def __call__(self, count: int, metrics: Mapping[str, float], sample: Mapping[str, Any] | None = None) -> None:
        """`count` are done. `sample` is a line of samples.jsonl, which is shown now and then."""


class Terminal:
    """Silent on every process but the main one."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(quiet=quiet, markup=False, emoji=False, highlight=False)
        self._live = self._console.is_terminal or self._console.is_jupyter
        self._spoke = monotonic()
        self._position = ""  # in the progress that is under way

    def say(self, message: str) -> None:
        self._console.print(self._plain(message), soft_wrap=True)
        self._spoke = monotonic()

    def show(self, renderable: RenderableType) -> None:
        self._console.print(renderable)
        self._spoke = monotonic()

    @contextmanager
    def heartbeat(self, title: str) -> Iterator[None]:
        """Writes a line to a piped log whenever this terminal has said nothing for 30 seconds."""
        started, ended = monotonic(), threading.Event()

        def beat() -> None:
            while not (self._live or ended.wait(_SECONDS_BETWEEN_LOOKS)):
                if (now := monotonic()) - max(self._spoke, started) >= _SECONDS_OF_SILENCE - _SECONDS_BETWEEN_LOOKS:
                    self.say(f"{title}: still working after {_duration(now - started)}{self._position}")

        thread = threading.Thread(target=beat, name="rlhf-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    @contextmanager
    def progress(self, title: str, done: int, total: int) -> Iterator[Advance]:
        """A bar on a terminal, and otherwise a line now and then. Validation results get a line that stays."""
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        bar = Progress(*columns, TimeRemainingColumn(), console=self._console, speed_estimate_period=600)
        task, latest = bar.add_task(self._plain(title), total=total, completed=done), Text()
        started, last_line, last_sample = monotonic(), -math.inf, -math.inf

        def advance(count: int, metrics: Mapping[str, float], sample: Mapping[str, Any] | None = None) -> None:
            nonlocal last_line, last_sample
            now, heading, shown = monotonic(), f"{title} {count}/{total}", figures(metrics)
            bar.update(task, completed=count)
            latest.plain, self._position = self._plain("  ".join(shown)), f", at {count}/{total}"
            if not self._live and (now - last_line >= _SECONDS_BETWEEN_LINES or count == total):
                left = (now - started) / max(count - done, 1) * (total - count)
                self.say("  ".join([heading, *shown, f"{_duration(left)} left"]))
                last_line = now
            if validation := {name[5:]: value for name, value in metrics.items() if name.startswith("eval_")}:
                self.say("  ".join([heading, "validation:", *figures(validation, every=True)]))
            if sample and now - last_sample >= _SECONDS_BETWEEN_SAMPLES:
                self.say("\n".join([f"{heading}  {sample_heading(sample)}", *sample_lines(sample)]))
                last_sample = now

        def view() -> RenderableType:
            return Group(bar, latest) if latest else bar

        display = Live(get_renderable=view, console=self._console, refresh_per_second=2)
        earlier, self._position = self._position, f", at {done}/{total}"
        try:
            with display if self._live else nullcontext():
                yield advance
        finally:
            self._position = earlier

    def _plain(self, text: str) -> str:
        """A model may write what the log's encoding cannot hold, which must not end its run."""
        encoding = self._console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def figures(metrics: Mapping[str, float], *, every: bool = False) -> list[str]:
    """The metrics worth watching, in words. With `every`, all the others follow under their own names."""
    parts = {name: name.removeprefix("reward/") for name in metrics if name.startswith("reward/")}
    shown = {} if "reward" in metrics else {"loss": "loss"}  # in RL, the loss says little
    shown |= {"reward": "reward", **parts, "judge": "judge", "accuracy": "accuracy", "kl": "KL", "length": "length"}
    shown |= {"stopped": "cut off"} | {name: words for name, words in COUNTS.items() if metrics.get(name)}
    shown |= {name: name for name in metrics if every and name not in shown}

    def number(name: str, value: float) -> str:
        if name == "stopped":
            return f"{1 - value:.0%}"
        return f"{value:.1f}" if name == "length" else f"{value:.2f}" if name in COUNTS else f"{value:.3f}"

    return [f"{words} {number(name, metrics[name])}" for name, words in shown.items() if name in metrics]


def sample_heading(sample: Mapping[str, Any]) -> str:
    reward = sample.get("reward")
    scored = f"reward {reward:.3f}" if isinstance(reward, int | float) and math.isfinite(reward) else "no reward"
    return f"a completion with {scored}{'' if sample.get('stopped', True) else ', cut off'}:"


def sample_lines(sample: Mapping[str, Any]) -> list[str]:
    """The prompt's last message and the completion, an indented line a passage, so that none passes for ours."""
    labelled = [("prompt", passage.text) for passage in passages(sample["prompt"])[-1:]]
    shown = excerpt(passages(sample["completion"]), _PASSAGES_SHOWN)
    labelled += [(passage.label or "completion", passage.text) for passage in shown]
    lines = [f"{label}: {abridge(text, _CHARACTERS_SHOWN)}" for label, text in labelled]
    return ["    " + printable(line).replace("\n", "\\n") for line in lines]


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
