"""A lock in an object store, which has none: an object that only one writer can create, and that it keeps rewriting.

One that stops changing was left by a dead process. It is taken over by creating the object of the next number, so of
several waiters only one succeeds. No two clocks are compared.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import uuid4

from teachercache.errors import TeacherCacheError
from teachercache.store.remote import Remote
from teachercache.terminal import say

BEAT_SECONDS = 3.0
DEAD_BEATS = 10


@contextmanager
def lease(store: Remote, name: str) -> Iterator["Lease"]:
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
    def __init__(self, store: Remote, name: str) -> None:
        self._store, self._name, self._number = store, name, 0
        while not self._try():
            self._number = self._number + 1 if self._is_dead() else 0

    def renew(self) -> None:
        if self._store.exists(self._file(self._number + 1)) or not self._store.exists(self._file(self._number)):
            raise TeacherCacheError(
                "Another build took over a part while this one was out of reach. Run the same command again."
            )
        self._store.write(self._file(self._number), uuid4().bytes)

    def release(self) -> None:
        if not self._store.exists(self._file(self._number + 1)):
            for number in range(self._number + 1):
                self._store.delete(self._file(number))

    def _try(self) -> bool:
        try:
            self._store.write(self._file(self._number), uuid4().bytes, "create")
        except FileExistsError:
            return False
        return True

    def _is_dead(self) -> bool:
        """Watch the holder until it lets go or stops beating."""
        seen, since, told = None, time.monotonic(), False
        while not self._store.exists(self._file(self._number + 1)):
            try:
                beat = self._store.read(self._file(self._number), 0, 16)
            except FileNotFoundError:
                return False
            if beat != seen:
                seen, since = beat, time.monotonic()
            elif time.monotonic() - since > DEAD_BEATS * BEAT_SECONDS:
                break
            elif not told and time.monotonic() - since > 2 * BEAT_SECONDS:
                say(f"Waiting up to {DEAD_BEATS * BEAT_SECONDS:.0f} s to take over {self._name} from a silent build.")
                told = True
            time.sleep(BEAT_SECONDS / 6)
        return True

    def _file(self, number: int) -> str:
        return f"{self._name}.{number}"
