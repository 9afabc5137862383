"""The targets that have a row for each token, and how a cache stores them.

A field of `TokenTargets` is the one declaration of such a target. Batches, the teacher pass, the store and the loader
all follow from it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

IDS = "ids"  # as a dtype: the narrowest unsigned integer that holds the vocabulary


class Storage(NamedTuple):
    array: str  # its name in a cache. Targets that share an array lie side by side, in the order of their fields
    dtype: str
    columns: Callable[[int], slice | int]  # of the array, given the k of the top k
    batch_dtype: str


def _stored(array: str, dtype: str, columns: Callable[[int], slice | int], batch_dtype: str) -> Any:
    return field(default=None, metadata={"storage": Storage(array, dtype, columns, batch_dtype)})


@dataclass(frozen=True, kw_only=True)
class TokenTargets:
    # (1, T, k): the top k, most likely first. (1, T, m): a priority sample of the other tokens
    top_ids: Tensor | None = _stored("slot_ids", IDS, lambda k: slice(k), "int64")
    tail_ids: Tensor | None = _stored("slot_ids", IDS, lambda k: slice(k, None), "int64")
    top_logprobs: Tensor | None = _stored("slot_logprobs", "float16", lambda k: slice(k), "float32")
    tail_logprobs: Tensor | None = _stored("slot_logprobs", "float16", lambda k: slice(k, None), "float32")
    # (1, T): the log of the mass outside the top k, and log τ of the sample
    tail_logmass: Tensor | None = _stored("tail", "float32", lambda _: 0, "float32")
    tail_threshold: Tensor | None = _stored("tail", "float32", lambda _: 1, "float32")
    # (1, T, d): the input of the teacher's head
    hidden: Tensor | None = _stored("hidden", "float16", lambda _: slice(None), "float16")
    # (1, T, bytes): the same, whitened and quantised. The batch's head then reads these
    hidden_codes: Tensor | None = _stored("hidden_codes", "uint8", lambda _: slice(None), "uint8")


STORAGE: dict[str, Storage] = {each.name: each.metadata["storage"] for each in fields(TokenTargets)}
TOKEN_ARRAYS = {storage.array: storage.dtype for storage in STORAGE.values()}


def join_columns(targets: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Turn (1, T, ...) targets, by their fields' names, into the (T, columns) arrays of a cache."""
    arrays: dict[str, list[np.ndarray]] = {}
    for name in filter(targets.__contains__, STORAGE):
        arrays.setdefault(STORAGE[name].array, []).append(targets[name][0])
    return {array: np.column_stack(columns) for array, columns in arrays.items()}


def split_columns(arrays: Mapping[str, np.ndarray], top_k: int) -> dict[str, np.ndarray]:
    """The inverse of `join_columns`."""
    return {
        name: arrays[storage.array][None, :, storage.columns(top_k)]
        for name, storage in STORAGE.items()
        if storage.array in arrays
    }
