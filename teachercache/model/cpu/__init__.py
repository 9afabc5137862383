"""Every trick that makes torch faster on a CPU. Each falls back to plain torch where its assumption fails."""

import os


def tricks_enabled() -> bool:
    """Whether to use them. TEACHERCACHE_PLAIN_CPU=1 switches all of them off."""
    return os.environ.get("TEACHERCACHE_PLAIN_CPU", "0") in ("", "0")
