"""Settings of the whole process: the libraries' chatter, and threads."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from unittest.mock import patch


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
def quiet() -> Iterator[None]:
    """`quiet_libraries` for the length of a block."""
    import transformers
    from huggingface_hub.utils.tqdm import progress_bar_states

    with ExitStack() as undo:
        for logger in map(logging.getLogger, ("transformers", "huggingface_hub", "accelerate")):
            undo.callback(logger.setLevel, logger.level)
        undo.enter_context(patch.dict(progress_bar_states))
        if transformers.logging.is_progress_bar_enabled():
            undo.callback(transformers.logging.enable_progress_bar)
        quiet_libraries()
        yield


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Torch's number of threads for the length of a block. None starts with the present number."""
    import torch

    def use(count: int) -> None:
        if count != torch.get_num_threads():  # setting it also empties oneDNN's cache
            torch.set_num_threads(count)

    before = torch.get_num_threads()
    use(count or before)
    try:
        yield
    finally:
        use(before)


def single_threaded() -> AbstractContextManager[None]:
    """For tiny models, where threads spend longer meeting than working."""
    return threads(1)
