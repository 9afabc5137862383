"""What a cache keeps of each distribution: its top k, and a priority sample of the rest.

Priority sampling (Duffield, Lund and Thorup, 2007) draws u uniformly for each tail token and keeps the m largest p/u.
With τ the next largest, max(p, τ) for a kept token and 0 for the others is an unbiased estimate of p.
"""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from teachercache.batches.batch import Batch
from teachercache.batches.ragged import position_ids
from teachercache.model.cpu.matmul import aligned, slabs
from teachercache.model.head import Head
from teachercache.runtime.devices import send
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.fast_paths import noise, trusted

SAMPLER = "the fast sampler"
WINDOWS = 2**22
GROUP = 32  # columns that `largest` rules out together


class Sampler:
    """Reduces a distribution to what is stored.

    A fresh u for every token at every position would add a sixth to GPT-2's time. So each position takes a window,
    keyed on seed, record and position, into one long table. Its draws are independent, and the same on every device.
    """

    def __init__(self, head: Head, top_k: int, samples: int, seed: int, fast: bool | None = None) -> None:
        """Unless `fast` says which path to take, the fast one is checked on the head's device first."""
        self._head = head
        self._top_k = top_k
        self._samples = samples
        self._seed = seed
        device = head.weight.device
        self._fast = trusted(SAMPLER, device, partial(check_sampler, device)) if fast is None else fast
        self._noise = _noise_table(seed, WINDOWS + max(aligned(len(head.weight)), 2**18)).to(device)

    def __call__(self, hidden: Tensor, windows: Tensor) -> dict[str, Tensor]:
        """The top k and the tail for (T, d) hidden states and their `windows`, by their names in a `Batch`."""
        head = self._head
        logits = head.aligned_logits if self._fast else head.logits
        chunks = []
        for run in head.chunks(len(hidden)):
            values = logits(hidden[run])
            chunks += [self.choose(values[rows], windows[run][rows]) for rows in slabs(values)]
            del values  # before the next are made
        return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def windows(self, batch: Batch) -> Tensor:
        """(T,) where each position's draws start."""
        lengths = batch.lengths.numpy()
        keys = draw(Use.TAIL_OFFSET, self._seed, np.repeat(batch.indices.numpy(), lengths), position_ids(lengths))
        return send(torch.from_numpy((keys % WINDOWS).astype(np.int64)), self._noise.device)

    def choose(self, logits: Tensor, windows: Tensor) -> dict[str, Tensor]:
        """Choose the top k and the sample from (T, V) logits, which are overwritten."""
        logprobs = torch.log_softmax(logits, -1, out=logits) if self._fast else logits.log_softmax(-1)
        topk = largest if self._fast else Tensor.topk
        top, top_ids = topk(logprobs, self._top_k)
        tail = logprobs.scatter_(1, top_ids, -torch.inf)
        tail_ids = top_ids[:, :0]
        threshold = torch.full_like(top[:, 0], -torch.inf)
        if self._samples:
            priorities, ids = topk(self._draws(windows, tail.shape[1]).add_(tail), self._samples + 1)
            tail_ids = ids[:, :-1]
            threshold = priorities[:, -1]
        drawn = tail.gather(1, tail_ids)
        # Summed, because 1 minus the top's mass has no digits left where the teacher is sure.
        logmass = tail.exp_().sum(-1).log()
        last = len(self._head.weight) - 1  # a spare column has p = 0
        return {
            "top_ids": top_ids.clamp_max(last),
            "tail_ids": tail_ids.clamp_max(last),
            "top_logprobs": top,
            "tail_logprobs": drawn,
            "tail_logmass": logmass,
            "tail_threshold": threshold,
        }

    def _draws(self, windows: Tensor, width: int) -> Tensor:
        """(T, width) values of −log u."""
        if self._fast and (windows.is_cpu or windows.is_cuda):  # MPS would copy the whole view: 844 GB for GPT-2
            return self._noise.unfold(0, width, 1).index_select(0, windows)
        return self._noise[windows[:, None] + torch.arange(width, device=windows.device)]


@lru_cache(2)  # the check's and a build's, which are most often the same
def _noise_table(seed: int, size: int) -> Tensor:
    table = np.empty(size, np.float32)
    for places in np.array_split(np.arange(size), size // 2**13):  # pieces that stay in the CPU's cache
        table[places] = -np.log(((draw(Use.TAIL_NOISE, seed, places) >> 12) + 0.5) / 2**52)
    return torch.from_numpy(table)


def check_sampler(device: torch.device) -> bool:
    """Whether the fast sampler keeps the same tokens, with the same values, as the plain one does on this device."""
    vocab_size = 5003  # odd, and wide enough for `largest` to work in groups
    tokens = 24
    # Multiples of 1/8 multiply exactly, even in TF32, so rounding cannot reorder the tokens. The bias breaks ties.
    weight, hidden = (noise(n, 16, device=device, seed=n).mul(4).round() / 8 for n in (vocab_size, tokens))
    head = Head(weight, noise(vocab_size, device=device))
    windows = torch.arange(tokens, device=device) * vocab_size
    fast, plain = (Sampler(head, 8, 8, 0, fast)(hidden, windows) for fast in (True, False))
    return all(torch.allclose(fast[name].float(), plain[name].float(), rtol=0, atol=1e-3) for name in plain)


def largest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.topk(k)` for wide rows. The k largest lie in the k groups of columns with the largest maxima."""
    groups = values.shape[1] // GROUP
    if groups < 4 * k:
        return values.topk(k)
    best = values[:, : GROUP * groups].unflatten(1, (GROUP, groups)).amax(1).topk(k, sorted=False).indices
    columns = torch.arange(values.shape[1], device=values.device)
    members = (best[:, None] + columns[: GROUP * groups : groups, None]).flatten(1)
    candidates = torch.cat([members, columns[GROUP * groups :].expand(len(values), -1)], 1)
    top, places = values.gather(1, candidates).topk(k)
    return top, candidates.gather(1, places)
