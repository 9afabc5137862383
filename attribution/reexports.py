"""Names of the core that programs also import from `teachercache.attribution`."""

from teachercache.generation import GenerateConfig, generate

__all__ = ["GenerateConfig", "generate"]
