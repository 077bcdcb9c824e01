"""Stop signals and time limits, as exceptions that arrive only where it is safe."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from rlhf.errors import Interrupted

T = TypeVar("T")

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_ECHO_SECONDS = 1.0  # under a launcher one Ctrl-C arrives twice: from the terminal, and passed on


@dataclass
class _Stops(threading.local):
    """Handlers run in the main thread, so a job in another thread sees no signal here."""

    received: list[int] = field(default_factory=list)
    holds: int = 0
    raised_at: float = -math.inf

    def interrupt(self) -> None:
        self.raised_at = time.monotonic()
        raise Interrupted("Interrupted.", self.received[-1])


_stops = _Stops()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP raise `Interrupted`. Under nohup, SIGHUP stays ignored."""
    process, _stops.raised_at = os.getpid(), -math.inf

    def receive(number: int, frame: object) -> None:
        if os.getpid() != process:  # a worker that a reward function forked has nothing to save
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        _stops.received.append(number)
        if not _stops.holds and time.monotonic() - _stops.raised_at > _ECHO_SECONDS:
            _stops.interrupt()

    heeded = [each for each in _STOPS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
    before = {number: signal.signal(number, receive) for number in heeded if _in_main_thread()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def unswallowed() -> Iterator[None]:
    """If a stop signal came during the block and no exception left it, as with a bare `except`, it is raised now."""
    count = len(_stops.received)
    yield
    if len(_stops.received) > count and not _stops.holds:
        _stops.interrupt()


@contextmanager
def held() -> Iterator[None]:
    """A stop signal waits for the end of the block."""
    with unswallowed():
        _stops.holds += 1
        try:
            yield
        finally:
            _stops.holds -= 1


def received() -> list[int]:
    """The stop signals so far."""
    return list(_stops.received)


class TimeIsUp(BaseException):
    """Not an `Exception`, which the timed code may well catch."""


def within(seconds: float, work: Callable[[], T]) -> T:
    """Raises `TimeIsUp` if `work` takes longer. It stays in the main thread, where it may set alarms of its own."""
    if not (_in_main_thread() and hasattr(signal, "setitimer")):
        return _within_a_thread(seconds, work)
    expired, running = False, True

    def expire(number: int, frame: object) -> None:
        nonlocal expired
        if running:
            expired = True
            raise TimeIsUp

    # The alarm reaches code that holds the GIL, and repeats for cleanup that hangs too. The timer is for code that
    # has cancelled the alarm.
    timer = threading.Timer(seconds, signal.setitimer, (signal.ITIMER_REAL, 0.001, 1))
    handler = signal.signal(signal.SIGALRM, expire)
    alarm = signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        timer.start()
        result = work()
    finally:
        running = False
        timer.cancel()
        timer.join()
        signal.setitimer(signal.ITIMER_REAL, *alarm)
        signal.signal(signal.SIGALRM, handler)
    if expired:
        raise TimeIsUp
    return result


def _within_a_thread(seconds: float, work: Callable[[], T]) -> T:
    """A daemon thread, since an executor would wait for it at exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        raise TimeIsUp
    return outcome.result()
