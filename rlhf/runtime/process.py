"""Settings of the whole process: the libraries' chatter, and threads."""

import logging
import sys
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
def single_threaded() -> Iterator[None]:
    """For tiny models, where threads spend longer meeting than working."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
