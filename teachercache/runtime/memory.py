"""How much memory a device has, and going on with a smaller pass when it runs out."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from teachercache.errors import TeacherCacheError
from teachercache.runtime.terminal import count, say

_T = TypeVar("_T")
# MPS, the CPU on Linux and on Windows, and cuBLAS raise a plain RuntimeError.
_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUP = Path("/proc/self/cgroup")


def free_bytes(device: torch.device) -> int:
    """The memory that this process could still take on a device."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    host = min([psutil.virtual_memory().available, *_group_limits()])
    return min(host, torch.mps.recommended_max_memory()) if device.type == "mps" else host


def _group_limits() -> Iterator[int]:
    """The limits of a container or a Slurm job on Linux, which psutil does not see."""
    with suppress(OSError):
        for _, controller, name in (line.split(":", 2) for line in _OWN_GROUP.read_text().splitlines()):
            for group in (Path(name), *Path(name).parents):
                for file in ("memory.max", "memory.limit_in_bytes"):  # cgroups 2 and 1
                    with suppress(OSError, ValueError):  # no such file, or "max"
                        yield int((_GROUPS / controller / group.relative_to("/") / file).read_text())


def is_out_of_memory(error: BaseException) -> bool:
    plain = isinstance(error, RuntimeError) and any(message in str(error) for message in _MESSAGES)
    return plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    """Leave the block if memory runs out. That drops the traceback, which holds the failed pass's tensors."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise


@contextmanager
def out_of_memory_as(message: str) -> Iterator[None]:
    """For work that cannot be made smaller."""
    with _unless_out_of_memory():
        yield
        return
    raise TeacherCacheError(message)


class PassSize:
    """The most tokens in a forward pass. It halves whenever memory runs out, and stays there."""

    def __init__(self, tokens: int, device: torch.device, fix: str) -> None:
        self.tokens = tokens
        self._device = device
        self._fix = fix

    def attempt(self, work: Callable[[int], _T], tokens: int, shortest: int) -> _T:
        """Call `work` with the size until it fits. It has so many `tokens` in all, in rows of `shortest` or more."""
        while True:
            with _unless_out_of_memory():
                return work(self.tokens)
            self.halve(tokens, shortest)

    def once(self, work: Callable[[], _T], tokens: int, rows: int) -> _T | None:
        """Try one pass of so many tokens and rows. None means that the caller must make it again at the new size."""
        with _unless_out_of_memory():
            return work()
        self.halve(tokens, tokens if rows == 1 else 0)
        return None

    def halve(self, tokens: int, shortest: int) -> None:
        tried = min(self.tokens, tokens)
        if tried < 2 * shortest:
            raise TeacherCacheError(f"{self._device} ran out of memory on a single row. {self._fix}")
        self.tokens = max(tried // 2, 1)
        say(f"Warning: {self._device} ran out of memory. Going on with passes of {count(self.tokens, 'token')}.")
        gc.collect()
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()
