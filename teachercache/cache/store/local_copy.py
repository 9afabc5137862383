"""Keeps what was read of a remote cache on a local disk, up to a bound.

It fills and then stays as it is. Every epoch reads each block once, so evicting the oldest would mostly evict what is
needed next. Entries are named by their hashes and checked on every use, so caches and processes can share a folder.
"""

from pathlib import Path

from filelock import FileLock

from teachercache.errors import gist
from teachercache.runtime.hashes import digest
from teachercache.runtime.terminal import say


class LocalCopy:
    def __init__(self, folder: str | Path, max_bytes: int) -> None:
        self._root, self._max_bytes = Path(folder).expanduser().absolute() / "teachercache-copy", max_bytes
        self._root.mkdir(parents=True, exist_ok=True)
        self._filling = True

    def get(self, hashes: str) -> bytes | None:
        try:
            return self._path(hashes).read_bytes()
        except OSError:
            return None

    def put(self, hashes: str, data: bytes) -> None:
        """Written in place: half an entry fails its check like any damage, and is fetched again."""
        path = self._path(hashes)
        try:
            if path.exists() or (self._filling and self._reserve(len(data))):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data)
        except OSError as error:
            self._stop(gist(error))

    def _reserve(self, size: int) -> bool:
        """Counted before it is written, so a kill can only leave the copy below its bound."""
        with FileLock(self._root / "lock"), (self._root / "bytes").open("a+b") as ledger:
            ledger.seek(0)
            used = int.from_bytes(ledger.read(8), "little") + size
            if used <= self._max_bytes:
                with (self._root / "bytes").open("r+b") as file:
                    file.write(used.to_bytes(8, "little"))
                return True
        self._stop("it has reached its bound")
        return False

    def _stop(self, reason: str) -> None:
        if self._filling:
            say(f"The local copy in {self._root} takes no more: {reason}. The rest is streamed.")
        self._filling = False

    def _path(self, hashes: str) -> Path:
        name = digest(hashes.encode())
        return self._root / name[:2] / name
