"""A folder in an object store, through fsspec. A request that fails is made again."""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from tenacity import Retrying, retry_if_not_exception_type, stop_after_attempt, stop_after_delay, wait_exponential

from teachercache.cache.store.leases import Lease, lease
from teachercache.errors import TeacherCacheError, gist

T = TypeVar("T")
# On top of the store's own client, which gives up within seconds and leaves some broken replies to its caller.
ATTEMPTS, SECONDS, FIRST_WAIT = 6, 120, 0.5
_ANSWERS = (FileNotFoundError, FileExistsError)


class _Refused(Exception):
    """A failure that retrying would not fix."""


class Remote:
    reads = 3  # of bytes that fail their check, before the stored file is blamed
    _lease: Lease  # while `locked`

    def __init__(self, url: str) -> None:
        self._url = url

    def exists(self, file: str) -> bool:
        """Whether the file is there. On many stores fsspec's `exists` also says no when the request fails."""
        try:
            self._ask(file, lambda fs, path: fs.info(path))
        except FileNotFoundError:
            return False
        return True

    def list(self, folder: str) -> list[str]:
        try:
            entries = self._ask(folder, lambda fs, path: fs.ls(path, detail=False))
        except FileNotFoundError:
            return []
        return [entry.rstrip("/").rpartition("/")[2] for entry in entries]

    def is_file(self) -> bool:
        return False

    def free_bytes(self) -> int | None:
        return None  # an object store does not say

    def whole_folders(self, parent: str, marker: str) -> set[str]:
        """The folders below `parent` that were fully written, which are those with a `marker` file."""
        try:
            files = self._ask(parent, lambda fs, path: [name[len(path) + 1 :] for name in fs.find(path)])
        except FileNotFoundError:
            return set()
        return {file.removesuffix(f"/{marker}") for file in files if file.endswith(f"/{marker}")}

    def is_whole(self, folder: str, marker: str) -> bool:
        return self.exists(f"{folder}/{marker}")

    def touch(self, file: str) -> None:
        self.write(file, b"")

    @contextmanager
    def locked(self, file: str) -> Iterator[None]:
        with lease(self, file) as self._lease:
            yield

    @contextmanager
    def draft(self, name: str, marker: str) -> Iterator[Path]:
        """A store cannot rename a folder, so the `marker` that makes it count is deleted first and uploaded last."""
        with tempfile.TemporaryDirectory() as scratch:
            yield (draft := Path(scratch, name.replace("/", "-")))
            files = [path for path in (draft, *draft.rglob("*")) if path.is_file()]
            self._lease.renew()
            if (draft / marker).exists():
                self.delete(f"{name}/{marker}")
            for path in sorted(files, key=lambda path: path.name == marker):
                if path.name == marker:
                    self._lease.renew()
                self.upload(path, (name / path.relative_to(draft)).as_posix())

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

    def upload(self, source: Path, file: str) -> None:
        self._ask(file, lambda fs, path: fs.put_file(str(source), path), writes=True)

    def delete(self, file: str) -> None:
        try:
            self._ask(file, lambda fs, path: fs.rm_file(path))
        except FileNotFoundError:
            return

    def _ask(self, file: str, request: Callable[[AbstractFileSystem, str], T], writes: bool = False) -> T:
        try:  # each time, because fsspec then gives a forked process a connection of its own
            filesystem, root = url_to_fs(self._url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise TeacherCacheError(f"Cannot open {self._url}: {gist(error)}.") from None

        def attempt() -> Any:
            try:
                return request(filesystem, f"{root}/{file}".rstrip("/"))
            except Exception as error:
                lasting = (
                    isinstance(error, PermissionError | NotImplementedError) or "Credential" in type(error).__name__
                )
                if lasting or (writes and isinstance(error, FileNotFoundError)):
                    raise _Refused(gist(error)) from None
                raise

        retrying = Retrying(
            retry=retry_if_not_exception_type((*_ANSWERS, _Refused, KeyboardInterrupt, SystemExit)),
            stop=stop_after_attempt(ATTEMPTS) | stop_after_delay(SECONDS),
            wait=wait_exponential(FIRST_WAIT),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except _ANSWERS:
            raise
        except _Refused as error:
            raise TeacherCacheError(
                f"{self._url}/{file} was refused: {error}. Check the bucket's name and your credentials."
            ) from None
        except Exception as error:  # each store's client has exceptions of its own
            raise TeacherCacheError(
                f"{self._url}/{file} keeps failing: {gist(error)}. Check the endpoint and the network, then run the "
                "same command again; finished work is kept."
            ) from None
