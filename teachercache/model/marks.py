"""A secret mark on a teacher's predictions: a key gives each token a sign, and its logit moves a little that way.

A sign follows from the token's bytes, so it outlives a change of tokenizer. See docs/attribution.md.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from teachercache.errors import TeacherCacheError
from teachercache.model.head import Head

KEY_BYTES = (16, 2**20)
TARGET_STRENGTH = 0.08  # nats, in a cache
ANSWER_STRENGTH = 0.4  # in generated text, where one token has to stand for a whole distribution


class Mark:
    def __init__(self, keyfile: str | Path) -> None:
        try:
            with Path(keyfile).expanduser().open("rb") as file:
                key = file.read(KEY_BYTES[1] + 1)
        except OSError as error:  # what was typed may be the key itself, so it is not repeated
            raise TeacherCacheError(f"--mark needs a file that holds the key: {error.strerror}.") from None
        if not KEY_BYTES[0] <= len(key) <= KEY_BYTES[1]:
            raise TeacherCacheError(
                f"A key has {KEY_BYTES[0]} bytes to 1 MB. Make one for --mark: head -c 32 /dev/urandom > mark.key"
            )
        self._key = hashlib.sha256(key).digest()
        # Stored with marked work, to tell it from other work. It says nothing of the signs.
        self.fingerprint = hashlib.blake2b(key=self._key, digest_size=8, person=b"identity").hexdigest()

    def signs(self, spellings: Iterable[bytes]) -> np.ndarray:
        """±1 for each spelling, and 0 for a special token, which has none."""
        bits = (x and hashlib.blake2b(x, key=self._key, digest_size=1, person=b"sign").digest() for x in spellings)
        return np.array([2 * (bit[0] & 1) - 1 if bit else 0 for bit in bits], np.float32)

    def shifts(self, spellings: Iterable[bytes], vocab_size: int, strength: float) -> Tensor:
        """(V,) what is added to the logits."""
        signs = torch.from_numpy(self.signs(spellings))
        return strength * torch.nn.functional.pad(signs, (0, vocab_size - len(signs)))


def marked_head(head: Head, shifts: Tensor, states: Tensor) -> Head:
    """A head that adds about `shifts` to the logits of hidden states like these (T, d).

    They go into its weights, along the direction that such states have in common, where the weights' own far larger
    values hide them. In a bias, a cache would give them away.
    """
    mean = states.float().mean(0)
    direction = mean / (mean.square().sum() * head.scale)
    return replace(head, weight=torch.addr(head.weight.float(), shifts.to(mean.device), direction), bf16_values=False)


def marked_top_k(shifts: Tensor, ids: Tensor, logprobs: Tensor, tail_logmass: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for a teacher that gives only a (T, k) top k. The signs of the other tokens are taken to cancel."""
    logprobs, order = (logprobs + shifts.to(ids.device)[ids]).sort(descending=True)
    total = torch.logaddexp(logprobs.logsumexp(-1), tail_logmass)
    return ids.gather(1, order), logprobs - total[:, None], tail_logmass - total
