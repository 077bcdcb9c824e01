"""A thread for the user's code, whose calls have a time limit."""

import asyncio
import ctypes
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from rlhf.rewards.event_loop import event_loop
from rlhf.runtime.signals import TimeIsUp

_Work = Callable[[], Any]
_SECONDS_TO_YIELD = 1.0  # for a coroutine that has timed out
_LOOP_LOCK = threading.Lock()  # calls that start together must not each make a loop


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
            self._thread = threading.Thread(target=_serve, args=(self._queue,), daemon=True)
            self._thread.start()
        outcome: Future[Any] = Future()
        deadline = time.monotonic() + self._timeout
        self._queue.put((work, outcome))
        if not _arrives(outcome, deadline, stopping):
            _interrupt(self._thread)  # a loop that never ends would take the GIL from decoding for the rest of the run
            self.stop()
            raise CallFailed
        result = _result(outcome)
        return _awaited(result, deadline, stopping) if inspect.isawaitable(result) else result

    def stop(self) -> None:
        self._queue.put(None)
        self._queue, self._thread = SimpleQueue(), None


def _serve(queue: SimpleQueue[tuple[_Work, Future[Any]] | None]) -> None:
    with suppress(TimeIsUp):
        for work, outcome in iter(queue.get, None):
            with _failure_kept(outcome):
                outcome.set_result(work())


def _awaited(awaitable: Awaitable[Any], deadline: float, stopping: Future[None] | None) -> Any:
    outcome: Future[Any] = Future()
    started: list[tuple[asyncio.Task[Any] | None, threading.Thread]] = []
    given_up = threading.Event()

    async def run() -> None:
        if given_up.is_set():  # it was queued behind a call that blocked, and would have nobody to stop it
            asyncio.ensure_future(awaitable).cancel()
            return
        started.append((asyncio.current_task(), threading.current_thread()))
        with _failure_kept(outcome):
            outcome.set_result(await awaitable)

    with _LOOP_LOCK:
        loop = event_loop()
    running = asyncio.run_coroutine_threadsafe(run(), loop)
    if _arrives(outcome, deadline, stopping):
        return _result(outcome)
    given_up.set()
    running.cancel()
    for task, thread in started:  # one that never awaits cannot be cancelled, and would hold up every later call
        if _blocks(task, loop):
            _interrupt(thread)
            if _blocks(task, loop):
                event_loop.cache_clear()
    raise CallFailed


def _blocks(task: asyncio.Task[Any] | None, loop: asyncio.AbstractEventLoop) -> bool:
    yielded = threading.Event()
    loop.call_soon_threadsafe(yielded.set)
    return not yielded.wait(_SECONDS_TO_YIELD) and asyncio.current_task(loop) is task


def _interrupt(thread: threading.Thread) -> None:
    """Raises TimeIsUp at its next line of Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimeIsUp))


def _arrives(outcome: Future[Any], deadline: float, stopping: Future[None] | None) -> bool:
    seconds = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
    wait([outcome, *filter(None, [stopping])], seconds, FIRST_COMPLETED)
    return outcome.done()


@contextmanager
def _failure_kept(outcome: Future[Any]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if not outcome.done():
            outcome.set_exception(error)


def _result(outcome: Future[Any]) -> Any:
    if (error := outcome.exception()) is not None:
        raise CallFailed(None if isinstance(error, TimeIsUp) else error)
    return outcome.result()
