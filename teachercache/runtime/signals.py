"""Ctrl-C, and the SIGTERM that a scheduler sends before it takes a machine away."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from teachercache.runtime.terminal import say


@contextmanager
def stop_politely() -> Iterator[None]:
    """Either signal unwinds the work, so that drafts and locks are cleaned up, and then says how to go on."""
    received = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    try:
        with _handled(handle):
            yield
    except Exception:
        if received:  # a library that is interrupted as it loads raises an error of its own
            raise KeyboardInterrupt from None
        raise
    finally:
        if received:
            say("Stopped. Finished work is kept: run the same command again to go on.")


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event, so that the step can end and be saved. A second Ctrl-C interrupts."""
    received = threading.Event()

    def handle(number: int, _: object) -> None:
        if received.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.set()

    with _handled(handle):
        yield received


@contextmanager
def _handled(handle: Callable[[int, object], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
