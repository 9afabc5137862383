"""Going on with a smaller pass when a device runs out of memory."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from teachercache.errors import TeacherCacheError
from teachercache.runtime.terminal import say

_T = TypeVar("_T")
_MESSAGES = ("out of memory", "can't allocate memory", "ALLOC_FAILED")  # MPS, the CPU and cuBLAS raise RuntimeError


def is_out_of_memory(error: BaseException) -> bool:
    plain = isinstance(error, RuntimeError) and any(message in str(error) for message in _MESSAGES)
    return plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


class PassSize:
    """The most tokens in a forward pass. It halves whenever memory runs out, and stays there."""

    def __init__(self, tokens: int, device: torch.device, fix: str) -> None:
        self.tokens, self._device, self._fix = tokens, device, fix

    def attempt(self, work: Callable[[int], _T], tokens: int, shortest: int) -> _T:
        """Call `work` with the size until it fits. It has so many `tokens` in all, in rows of `shortest` or more."""
        while True:
            try:
                return work(self.tokens)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.halve(tokens, shortest)  # outside the handler, whose traceback holds the pass's tensors

    def halve(self, tokens: int, shortest: int) -> None:
        if (tried := min(self.tokens, tokens)) < 2 * shortest:
            raise TeacherCacheError(f"{self._device} ran out of memory on a single row. {self._fix}")
        self.tokens = tried // 2
        say(f"Warning: {self._device} ran out of memory. Going on with passes of {self.tokens:,} tokens.")
        gc.collect()
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()
