"""The files of one checkpoint: tensors as safetensors, and a `state.json` that holds a hash of each file and of itself.

One rank writes whole tensors, and sharded ranks write their slices through torch's distributed checkpoints. Its reader
takes either into any number of ranks.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed import checkpoint as dcp

from teachercache.errors import TeacherCacheError, gist
from teachercache.storage.migrations import read_checkpoint_fields
from teachercache.storage.work import DamagedWorkError, read_record, write_record

FORMAT_VERSION = 3
STATE = "state.json"


class DamagedCheckpointError(DamagedWorkError):
    def __init__(self, file: Path, fault: str) -> None:
        super().__init__(f"{file} is damaged: {fault}")


def seal(folder: Path, numbers: Mapping[str, Any]) -> None:
    """Write the numbers, with the hash of every other file in the folder."""
    write_record(folder / STATE, {"format_version": FORMAT_VERSION, **numbers}, folder)


def unseal(folder: Path) -> dict[str, Any]:
    """Check every file of a folder, and give its numbers."""
    state = read_record(folder / STATE, folder, parse=read_checkpoint_fields)
    version = state.pop("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TeacherCacheError(f"{folder} has format version {version}. Upgrade teachercache to resume it.")
    return state


def write_whole(folder: Path, weights: dict[str, Tensor], moments: dict[str, Tensor]) -> None:
    safetensors.torch.save_file(weights, folder / "weights.safetensors")
    safetensors.torch.save_file(moments, folder / "optimizer.safetensors")


def write_slices(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Every rank must call it. torch's default writer would store pickles."""
    with _own_errors():
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))


def read_into(folder: Path, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fill the weights, or this rank's slices of them, and give the optimiser's moments, cut in the same way."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    try:
        stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    except SafetensorError as error:
        raise DamagedCheckpointError(folder, gist(error)) from None
    moments = {}
    for key in stored.keys() - weights.keys():
        name, _, moment = key.rpartition("/")
        if name not in weights or moment not in ("step", "exp_avg", "exp_avg_sq", "momentum"):
            raise DamagedCheckpointError(folder, f"its tensor {key!r} is not the student's")
        moments[key] = torch.zeros(()) if moment == "step" else torch.zeros_like(weights[name])
    tensors = weights | moments
    if wrong := [key for key, tensor in tensors.items() if key not in stored or stored[key].size != tensor.shape]:
        raise DamagedCheckpointError(folder, f"its tensor {wrong[0]!r} is missing or misshapen")
    if not moments:
        raise DamagedCheckpointError(folder, "it lacks the optimiser's state")
    with _own_errors(), warnings.catch_warnings(action="ignore"):  # of reading without the other ranks
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return moments


@contextmanager
def _own_errors() -> Iterator[None]:
    """Let a full disk or Ctrl-C through as itself, where torch would wrap it."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
