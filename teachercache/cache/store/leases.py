"""A lock in an object store, which has none: an object that only one writer can create, and that it keeps rewriting.

One that stops changing was left by a dead process. It is taken over by creating the object of the next number, so of
several waiters only one succeeds. No two clocks are compared.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING
from uuid import uuid4

from teachercache.errors import TeacherCacheError
from teachercache.runtime.terminal import say

if TYPE_CHECKING:
    from teachercache.cache.store.remote import Remote

BEAT_SECONDS = 3.0
DEAD_BEATS = 10


@contextmanager
def lease(store: Remote, name: str) -> Iterator[Lease]:
    held = Lease(store, name)
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            with suppress(TeacherCacheError):  # `renew` before the next write finds out what became of it
                held.renew()

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield held
    finally:
        ended.set()
        heart.join()
        with suppress(TeacherCacheError):
            held.release()


class Lease:
    """A held lock. Its object has 16 bytes that name the holder, and 16 that change with each beat."""

    def __init__(self, store: Remote, name: str) -> None:
        self._store, self._name, self._holder, self._number = store, name, uuid4().bytes, 0
        while not self._try():
            self._number = self._wait()

    def renew(self) -> None:
        if not self._holds():
            raise TeacherCacheError(
                "Another build took over a part while this one was out of reach. Run the same command again."
            )
        self._write("overwrite")

    def release(self) -> None:
        if self._holds():
            for number in range(self._number + 1):
                self._store.delete(self._file(number))

    def _try(self) -> bool:
        try:
            self._write("create")
        except FileExistsError:
            return self._holds()  # it may be our own, from a request whose reply was lost
        return True

    def _holds(self) -> bool:
        return self._read(self._number)[:16] == self._holder and not self._read(self._number + 1)

    def _wait(self) -> int:
        """Watch the holder until it lets go or stops beating. Gives the number to try next."""
        number, seen, since, told = self._number, b"", time.monotonic(), False
        while beat := self._read(number):
            if self._read(number + 1):
                number += 1
            elif beat != seen:
                seen, since = beat, time.monotonic()
            elif time.monotonic() - since > DEAD_BEATS * BEAT_SECONDS:
                return number + 1
            elif not told and time.monotonic() - since > 2 * BEAT_SECONDS:
                say(f"Waiting up to {DEAD_BEATS * BEAT_SECONDS:.0f} s to take over from a build that has gone silent.")
                told = True
            time.sleep(BEAT_SECONDS / 6)
        return 0

    def _read(self, number: int) -> bytes:
        try:
            return self._store.read(self._file(number), 0, 32) or b"empty"
        except FileNotFoundError:
            return b""

    def _write(self, mode: str) -> None:
        self._store.write(self._file(self._number), self._holder + uuid4().bytes, mode)

    def _file(self, number: int) -> str:
        return f"{self._name}.{number}"
