"""Package exports that load on first use. Importing torch and transformers takes seconds; `tc --help` must not."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def exporter(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """A module-level `__getattr__`. `homes` maps each public name to the submodule that defines it."""

    def export(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return export
