"""Keeps other libraries from fetching compiled kernels from the Hub, which is remote code, on our behalf.

bitsandbytes asks for one as peft imports it, and transformers as some models load or first run. No setting stops both.
"""

import logging
import os
import traceback
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from teachercache.errors import TeacherCacheError


class HubKernelError(TeacherCacheError, FileNotFoundError):
    """transformers takes a FileNotFoundError as its cue to fall back to plain torch, where it can."""


def hub_kernels_allowed() -> bool:
    """Whether the user has set transformers' own variable. Unlike transformers, we take its absence as a no."""
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


@cache
def guard_hub_kernels() -> None:
    if find_spec("kernels"):
        for name, function in ("kernels", "get_kernel"), ("transformers.integrations.hub_kernels", "get_kernel_hub"):
            if fetch := getattr(import_module(name), function, None):
                setattr(import_module(name), function, partial(_guarded, fetch))
        layers = import_module("kernels").LayerRepository  # which transformers loads for some GGUF files
        layers.load = lambda self, load=layers.load: _guarded(load, self)
        # bitsandbytes has a kernel of its own, and would advise installing what is installed.
        logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda x: "USE_HUB_KERNELS" not in x.getMessage())


def _guarded(fetch: Callable[..., Any], repo_id: str, *arguments: Any, **options: Any) -> Any:
    """Refuse a call that comes through our code. A program that imports us may fetch what it likes for itself."""
    callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)} - {__name__}
    if any(name.startswith("teachercache.") for name in callers) and not hub_kernels_allowed():
        raise HubKernelError(f"This model needs code from the Hub, {repo_id}. If you trust it, set USE_HUB_KERNELS=1.")
    return fetch(repo_id, *arguments, **options)
