"""Chooses the layers to keep, by how far the model's predictions move without each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from teachercache.batches.batch import Batch
from teachercache.model.head import Head
from teachercache.runtime.terminal import progress
from teachercache.train.shrinking.probing import LayerProbe

SHORTLIST = 3  # layers that are measured again after each drop. All of them would cost the square of the depth


def choose_layers(probe: LayerProbe, batches: Sequence[Batch], number: int) -> list[int]:
    """Drop one layer at a time, each the one that adds least to the KL from the whole model."""
    kept = list(range(len(probe.layers)))
    teacher, costs, so_far = probe.at_targets(batches, kept), dict.fromkeys(kept, 0.0), 0.0
    candidates = kept.copy()
    with progress("Choosing layers", len(kept) - number, "dropped") as advance:
        while len(kept) > number:
            students = [probe.at_targets(batches, set(kept) - {layer}) for layer in candidates]
            for layer, kl in zip(candidates, mean_kls(probe.packed.head, teacher, students), strict=True):
                costs[layer] = kl - so_far
            kept.remove(dropped := min(candidates, key=costs.__getitem__))
            so_far += costs[dropped]
            candidates = sorted(kept, key=costs.__getitem__)[:SHORTLIST]
            advance(1)
    return kept


def mean_kls(head: Head, teacher: Tensor, students: Sequence[Tensor]) -> list[float]:
    """KL(teacher ‖ student) per token, for each student. All are (T, d) states; logits are made a chunk at a time."""
    sums = teacher.new_zeros(len(students), dtype=torch.float32)
    for chunk in head.chunks(len(teacher)):
        logprobs = head.logits(teacher[chunk]).log_softmax(-1)
        probs = logprobs.exp()
        for index, student in enumerate(students):
            sums[index] -= head.logits(student[chunk]).log_softmax(-1).sub_(logprobs).mul_(probs).sum()
    return (sums / len(teacher)).nan_to_num(torch.inf).tolist()
