"""A thread for the user's code, whose calls have a time limit."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from rlhf.rewards.function import run_async
from rlhf.runtime.signals import TimeIsUp

_Work = Callable[[], Any]


class CallFailed(Exception):
    """The user's code raised `error`, or with no error, ran out of time."""

    def __init__(self, error: BaseException | None = None) -> None:
        self.error = error


class Worker:
    """All calls run on one thread, as objects such as an SQLite connection need. One that hangs gets it replaced.

    The thread is a daemon, since an executor would wait at exit for a call that hangs.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._thread: threading.Thread | None = None
        self._queue: SimpleQueue[tuple[_Work, Future[Any]] | None] = SimpleQueue()

    def call(self, work: _Work, stopping: Future[None] | None = None) -> Any:
        """What `work` returns, awaited if need be. Raises CallFailed. It is given up early once `stopping` is done."""
        if stopping and stopping.done():
            raise CallFailed
        if self._thread is None:
            self._thread = threading.Thread(target=_serve, args=(self._queue, self._timeout), daemon=True)
            self._thread.start()
        outcome: Future[Any] = Future()
        self._queue.put((work, outcome))
        wait([outcome, *filter(None, [stopping])], min(self._timeout, threading.TIMEOUT_MAX), FIRST_COMPLETED)
        if not outcome.done():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            # A loop that never ends would take the GIL from decoding for the rest of the run.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TimeIsUp))
            self.stop()
            raise CallFailed
        if (error := outcome.exception()) is not None:
            raise CallFailed(None if isinstance(error, TimeIsUp) else error)
        return outcome.result()

    def stop(self) -> None:
        self._queue.put(None)
        self._queue, self._thread = SimpleQueue(), None


def _serve(queue: SimpleQueue[tuple[_Work, Future[Any]] | None], timeout: float) -> None:
    with suppress(TimeIsUp):
        for work, outcome in iter(queue.get, None):
            try:
                result = work()
                outcome.set_result(run_async(_within(timeout, result)) if inspect.isawaitable(result) else result)
            except BaseException as error:
                if not outcome.done():
                    outcome.set_exception(error)


async def _within(seconds: float, awaitable: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await awaitable
    except TimeoutError:
        if limit.expired():
            raise TimeIsUp from None
        raise
