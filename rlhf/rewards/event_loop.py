"""The event loop on which async rewards, tools and requests run."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from rlhf.runtime.signals import TimeIsUp

T = TypeVar("T")


def run_async(coroutine: Coroutine[Any, Any, T]) -> T:
    """Waits for it, also under a notebook's own event loop. A stop signal or a time limit cancels it."""
    future = asyncio.run_coroutine_threadsafe(coroutine, event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since clients and semaphores bind to the first that they meet."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt, TimeIsUp):  # these end the loop before a task can report them
                loop.run_forever()

    threading.Thread(target=serve, daemon=True).start()
    return loop
