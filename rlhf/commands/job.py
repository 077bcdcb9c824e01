"""`rlhf.online`: an RL run that its caller steps by hand."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from rlhf.commands import rl
from rlhf.config.schema import OnlineSettings
from rlhf.errors import UserError
from rlhf.runs.result import Result
from rlhf.runs.run import Run
from rlhf.runtime.host import borrowed


class Job:
    """Use it in a `with` block, which holds the run's folder and saves the last finished step at its end."""

    def __init__(self, run: Run[OnlineSettings], cleanup: ExitStack) -> None:
        self._run, self._stack = run, cleanup
        self._training: rl.Training | None = None

    def __enter__(self) -> Self:
        with self._stack as stack, borrowed():
            stack.enter_context(self._run)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def training(self) -> rl.Training:
        """The models and the loop, which load at the first use."""
        if self._training is None:
            with borrowed(self._run.settings.seed), self._unfinished():
                self._training = rl.prepare(self._run)
            self._stack.enter_context(self._training.trainer.saving_at_exit())
        return self._training

    def step(self) -> dict[str, float]:
        """Takes one step, and returns its metrics."""
        with borrowed(), self._unfinished():
            return self.training.trainer.step()

    def save(self) -> None:
        """Writes a checkpoint now."""
        if self._training and not self._run.is_done:
            self._training.trainer.save()

    def run(self) -> Result:
        """Takes the remaining steps, and exports the model."""
        with borrowed():
            return self._run.complete(lambda run: rl.finish(run, self.training))

    @contextmanager
    def _unfinished(self) -> Iterator[None]:
        if self._run.is_done:
            raise UserError(f"all steps of {self._run.out} are done: give the run more steps")
        yield
