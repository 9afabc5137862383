"""Training a student from a cache or a live teacher, and the losses for a loop of your own."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
