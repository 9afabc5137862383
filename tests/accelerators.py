"""Stand-ins for an accelerator: the meta device under a GPU's rules, and a model that runs out of memory."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")


class _Strict(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim]
        if len({x.device for x in tensors}) > 1 and function is not torch.ops.aten.copy_.default:
            raise RuntimeError(f"{function} got tensors on two devices")
        self.calls.append((function, tensors))
        return function(*args, **kwargs or {})


@contextmanager
def one_device():
    """Refuse an operation that mixes meta tensors with the CPU's, and yield every call with its tensors."""
    autocast = torch.autocast  # which does not know the meta device
    with (
        mock.patch("torch.autocast", lambda _, *args, **options: autocast("cpu", *args, **options)),
        mock.patch("torch.is_autocast_enabled", lambda _="cpu": False),
        _Strict() as mode,
    ):
        yield mode.calls


@contextmanager
def memory_for(tokens):
    """Every model runs out of memory on more than so many tokens at once."""

    def check(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with torch.nn.modules.module.register_module_forward_pre_hook(check):
        yield
