"""Memory settings for the whole process. `tc` makes them; a library should not, in another's process."""

import ctypes
import os
import platform
from contextlib import suppress

from teachercache.model.cpu import tricks_enabled

SETTINGS = {
    # Huge pages. Without them a third of a step on a CPU goes to page faults in freshly allocated tensors.
    "THP_MEM_ALLOC_ENABLE": "1",
    # oneDNN keeps a kernel for each of the last 1,024 shapes. That is 0.7 GB, and only a few passes' shapes recur.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
    "LRU_CACHE_CAPACITY": "64",
}
# glibc hands freed activations back to the kernel, and each step faults them in again. It has read its variables by
# now, so these are their numbers for `mallopt`.
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_MMAP_MAX_": -4}


def tune_torch() -> None:
    """Apply the settings that the user has not made. Call it before torch is imported."""
    if not tricks_enabled():
        return
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    _set_malloc(MALLOC_TRIM_THRESHOLD_=2**31 - 1, MALLOC_MMAP_THRESHOLD_=2**25)  # keeps blocks under 32 MB


def keep_large_blocks() -> None:
    """Keep large freed blocks too: each pass of a build or of training allocates the same logits again."""
    _set_malloc(MALLOC_MMAP_MAX_=0)


def release_freed_blocks() -> None:
    """Hand back the gaps that weights left when they moved. Aligned blocks of their size would not fit them."""
    with suppress(OSError, AttributeError, TypeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _set_malloc(**settings: int) -> None:
    if tricks_enabled() and platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in _MALLOC):
        with suppress(OSError, AttributeError):  # a static or unusual build of Python
            for name, value in settings.items():
                ctypes.CDLL(None).mallopt(_MALLOC[name], value)
