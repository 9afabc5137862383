"""The attention loss: which of a student's attention maps is compared with which of its teacher's, and the error."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from teachercache.batches.batch import NO_TARGET, Batch, TeacherShape
from teachercache.errors import TeacherCacheError
from teachercache.model.layouts import cell_positions


def match_layers(student_layers: int, teacher: TeacherShape, rule: str = "spread") -> list[tuple[int, int]]:
    """Pair the student's layers with the teacher's.

    `spread` cuts the deeper stack into equal shares and takes the last layer of each, so the top layers always meet.
    Where the cache has fewer layers than the student, each is paired with the student's at the same relative depth.
    """
    cached = teacher.attention_layers
    if rule != "spread":
        return _pairs("--layer-map", rule, range(student_layers), cached)
    if student_layers <= len(cached):
        return [(layer, cached[_same_depth(layer, student_layers, len(cached))]) for layer in range(student_layers)]
    return [(_same_depth(layer, teacher.layers, student_layers), layer) for layer in cached]


def match_heads(student: Tensor, teacher: Tensor, rule: str = "pool") -> tuple[Tensor, Tensor]:
    """Bring two layers' (C, heads) attention weights to the same number of heads.

    `pool` averages neighbouring heads of whichever side has more, and so leaves equal numbers one to one.
    `mean` averages all heads of each side.
    """
    if rule in ("pool", "mean"):
        heads = min(student.shape[1], teacher.shape[1]) if rule == "pool" else 1
        return _pooled(student, heads), _pooled(teacher, heads)
    ours, theirs = zip(*_pairs("--head-map", rule, range(student.shape[1]), range(teacher.shape[1])), strict=True)
    return torch.stack([student[:, i] for i in ours], 1), torch.stack([teacher[:, i] for i in theirs], 1)


def squared_error(
    maps: Mapping[int, Tensor], layers: int, batch: Batch, layer_map: str = "spread", head_map: str = "pool"
) -> tuple[Tensor, int]:
    """Squared differences, summed over cells and heads and averaged over layers; and the number of heads compared.

    `maps` are those of a student of `layers` layers. Rows of the maps that lie in a prompt do not count.
    """
    assert batch.attention is not None and batch.teacher is not None
    query, _ = cell_positions(batch.position_ids, len(batch.attention))
    counted = batch.labels[0, query] != NO_TARGET
    errors = []
    for ours, theirs in match_layers(layers, batch.teacher, layer_map):
        target = batch.attention[:, batch.teacher.attention_layers.index(theirs)].float()
        if head_map == "similar":
            student = _nearest_heads(
                maps[ours], target, counted, query - batch.position_ids[0, query], batch.labels.numel()
            )
        else:
            student, target = match_heads(maps[ours], target, head_map)
        errors.append(((student - target).square().sum(1) * counted).sum())
    return torch.stack(errors).mean(), student.shape[1]


def _pooled(weights: Tensor, heads: int) -> Tensor:
    """`adaptive_avg_pool1d`, which MPS has only for groups of equal size."""
    if (own := weights.shape[1]) % heads == 0:
        return weights if own == heads else F.adaptive_avg_pool1d(weights, heads)
    return torch.stack([weights[:, i * own // heads : -(-(i + 1) * own // heads)].mean(1) for i in range(heads)], 1)


def _nearest_heads(student: Tensor, teacher: Tensor, counted: Tensor, sequence: Tensor, tokens: int) -> Tensor:
    """For each of the teacher's heads, the student's that is most like it in each sequence, as (C, teacher's heads).

    `sequence` is where each cell's starts in the row. Matching by sequence keeps the loss free of the batching.
    """
    with torch.no_grad():
        errors = ((head[:, None] - teacher).square() * counted[:, None] for head in student.T)
        distances = [teacher.new_zeros(tokens, teacher.shape[1]).index_add_(0, sequence, each) for each in errors]
    return student.gather(1, torch.stack(distances).argmin(0)[sequence])


def _same_depth(layer: int, depth: int, other_depth: int) -> int:
    return -(-(layer + 1) * other_depth // depth) - 1


def _pairs(flag: str, text: str, student: Sequence[int], teacher: Sequence[int]) -> list[tuple[int, int]]:
    matches = [re.fullmatch(r"\s*(\d+):(\d+)\s*", pair) for pair in text.split(",")]
    pairs = [(int(match[1]), int(match[2])) for match in matches if match]
    if len(pairs) < len(matches) or not all(ours in student and theirs in teacher for ours, theirs in pairs):
        raise TeacherCacheError(
            f"{flag} {text}: give STUDENT:TEACHER pairs, as in {student[0]}:{teacher[0]},{student[-1]}:{teacher[-1]}. "
            f"The student has 0 to {student[-1]}, and the targets have {', '.join(map(str, teacher))}."
        )
    return pairs
