"""Settings of the whole process: the libraries' chatter, signals and threads."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def quiet_libraries() -> None:
    """What matters among their warnings, such as missing weights, is checked and reported by this package."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.logging.set_verbosity_error()
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars("huggingface_hub.http_get")


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that a run can finish its step and save. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received and not launched():
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def launched() -> bool:
    """Under a launcher, one Ctrl-C can arrive twice: from the terminal, and passed on by the launcher."""
    return "LOCAL_RANK" in os.environ


@contextmanager
def single_threaded() -> Iterator[None]:
    """For tiny models, where threads spend longer meeting than working."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
