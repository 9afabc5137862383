"""Run a teacher language model once, then distil any number of students from its cache."""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the exports. They load on first use, because torch takes seconds and `tc --help` must not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
