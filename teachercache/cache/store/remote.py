"""A folder in an object store, through fsspec. A request that fails is made again."""

import errno
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from tenacity import Retrying, retry_if_not_exception_type, stop_after_attempt, stop_after_delay, wait_exponential

from teachercache.errors import TeacherCacheError, gist
from teachercache.runtime.terminal import say

T = TypeVar("T")
# On top of the store's own client, which gives up within seconds and leaves some broken replies to its caller.
ATTEMPTS = 6
SECONDS = 120
FIRST_WAIT = 0.5
BEAT_SECONDS = 3.0  # of a lease
DEAD_BEATS = 10
_FINAL = (FileNotFoundError, FileExistsError, TeacherCacheError)  # answers that another try would not change


class Remote:
    reads = 3  # of bytes that fail their check, before the stored file is blamed
    _lease: "Lease"  # while `locked`

    def __init__(self, url: str) -> None:
        self.root = url

    def exists(self, file: str) -> bool:
        """Whether the file is there. On many stores fsspec's `exists` also says no when the request fails."""
        with suppress(FileNotFoundError):
            self._ask(file, lambda fs, path: fs.info(path))
            return True
        return False

    def list(self, folder: str) -> list[str]:
        try:
            entries = self._ask(folder, lambda fs, path: fs.ls(path, detail=False))
        except FileNotFoundError:
            return []
        return [entry.rstrip("/").rpartition("/")[2] for entry in entries]

    def whole_folders(self, parent: str, marker: str) -> set[str]:
        """The folders below `parent` that were fully written, which are those with a `marker` file."""
        try:
            files = self._ask(parent, lambda fs, path: [name[len(path) + 1 :] for name in fs.find(path)])
        except FileNotFoundError:
            return set()
        return {file.removesuffix(f"/{marker}") for file in files if file.endswith(f"/{marker}")}

    def touch(self, file: str) -> None:
        self.write(file, b"")

    @contextmanager
    def locked(self, file: str) -> Iterator[None]:
        lease = self._lease = Lease(self, file)
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(BEAT_SECONDS):
                with suppress(TeacherCacheError):  # `renew` before the next write finds out what became of it
                    lease.renew()

        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            yield
        finally:
            ended.set()
            heart.join()
            with suppress(TeacherCacheError):
                lease.release()

    @contextmanager
    def draft(self, name: str, marker: str) -> Iterator[Path]:
        """A store cannot rename a folder, so the `marker` that makes it count is deleted first and uploaded last."""
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, name.replace("/", "-"))
            yield draft
            files = [path for path in (draft, *draft.rglob("*")) if path.is_file()]
            self._lease.renew()
            if (draft / marker).exists():
                self.delete(f"{name}/{marker}")
            for path in sorted(files, key=lambda path: path.name == marker):
                if path.name == marker:
                    self._lease.renew()
                file = (name / path.relative_to(draft)).as_posix()
                self._ask(file, lambda fs, target: fs.put_file(str(path), target), writes=True)  # noqa: B023 (called here)

    def size(self, file: str) -> int:
        return self._ask(file, lambda fs, path: fs.size(path))

    def read(self, file: str, start: int, stop: int | None) -> bytes:
        def get(fs: AbstractFileSystem, path: str) -> bytes:
            try:  # by keyword, because the second argument of s3fs's is a version
                return fs.cat_file(path, start=start or None, end=stop)
            except OSError as error:
                if error.errno == errno.EINVAL and fs.size(path) <= start:
                    return b""  # where a disk gives nothing past the end of a file, S3 refuses the range
                raise

        return self._ask(file, get)

    def write(self, file: str, data: bytes, mode: str = "overwrite") -> None:
        """Write a whole file. The mode `create` raises FileExistsError where another writer came first."""

        def put(fs: AbstractFileSystem, path: str) -> None:
            try:
                fs.pipe_file(path, data, mode=mode)
            except OSError:
                if mode == "create" and fs.exists(path):  # s3fs knows only AWS's way to say so
                    raise FileExistsError(path) from None
                raise

        self._ask(file, put, writes=True)

    def delete(self, file: str) -> None:
        with suppress(FileNotFoundError):
            self._ask(file, lambda fs, path: fs.rm_file(path))

    def _ask(self, file: str, request: Callable[[AbstractFileSystem, str], T], writes: bool = False) -> T:
        try:  # each time, because fsspec then gives a forked process a connection of its own
            filesystem, root = url_to_fs(self.root, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise TeacherCacheError(f"Cannot open {self.root}: {gist(error)}.") from None

        def attempt() -> Any:
            try:
                return request(filesystem, f"{root}/{file}".rstrip("/"))
            except Exception as error:
                denied = isinstance(error, PermissionError) or "Credential" in type(error).__name__
                no_bucket = writes and isinstance(error, FileNotFoundError)
                if denied or no_bucket or isinstance(error, NotImplementedError):
                    raise TeacherCacheError(
                        f"{self.root}/{file} was refused: {gist(error)}. Check the bucket's name and your credentials."
                    ) from None
                raise

        retrying = Retrying(
            retry=retry_if_not_exception_type((*_FINAL, KeyboardInterrupt, SystemExit)),
            stop=stop_after_attempt(ATTEMPTS) | stop_after_delay(SECONDS),
            wait=wait_exponential(FIRST_WAIT),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except _FINAL:
            raise
        except Exception as error:  # each store's client has exceptions of its own
            raise TeacherCacheError(
                f"{self.root}/{file} keeps failing: {gist(error)}. Check the endpoint and the network, then run the "
                "same command again; finished work is kept."
            ) from None


class Lease:
    """A lock in a store, which has none: an object that only one writer can create, and that it keeps rewriting.

    The object has 16 bytes that name the holder, and 16 that change with each beat. One that stops changing was left by
    a dead process. It is taken over by creating the object of the next number, so of several waiters only one succeeds.
    No two clocks are compared.
    """

    def __init__(self, store: Remote, name: str) -> None:
        self._store = store
        self._name = name
        self._holder = uuid4().bytes
        self._number = 0
        while True:
            with suppress(FileExistsError):
                self._write("create")
                return
            if self._holds():  # it may be our own, from a request whose reply was lost
                return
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

    def _holds(self) -> bool:
        return self._read(self._number)[:16] == self._holder and not self._read(self._number + 1)

    def _wait(self) -> int:
        """Watch the holder until it lets go or stops beating. Gives the number to try next."""
        number = self._number
        seen = b""
        since = time.monotonic()
        told = False
        while beat := self._read(number):
            if self._read(number + 1):
                number += 1
            elif beat != seen:
                seen = beat
                since = time.monotonic()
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
