"""Settings that torch reads once from the environment. `tc` makes them; a library should not, in another's process."""

import os

SETTINGS = {
    # Huge pages. Without them a third of a step on a CPU goes to page faults in freshly allocated tensors.
    "THP_MEM_ALLOC_ENABLE": "1",
    # oneDNN keeps a kernel for each of the last 1,024 shapes. Packed rows rarely repeat one, so that is 0.7 GB wasted.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


def tune_torch() -> None:
    """Call it before torch is imported. What the user has set stays."""
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
