"""The errors that a user can act on."""


class UserError(Exception):
    """Bad input or settings. The message names the cause, and commands print it without a traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a job. The message says what was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class StopTraining(Exception):
    """Raised by a callback, it makes this step the run's last. The model is exported as usual."""
